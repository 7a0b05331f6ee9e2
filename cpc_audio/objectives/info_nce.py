"""The CPC objective: identify future frames among negatives, with InfoNCE."""

import torch
from numpy.random import Generator
from torch import Tensor

from cpc_audio import nce
from cpc_audio.config import BatchConfig, Negatives
from cpc_audio.data.augmentation import Augmenter
from cpc_audio.data.windows import WindowSampler
from cpc_audio.frames import HOP
from cpc_audio.models.cpc import CPC, Encoded
from cpc_audio.models.objective import sample_candidates, score_futures
from cpc_audio.objectives.stages import Objective, WindowBatch

_TRAINING_ACCURACY_STRIDE = 8  # to save time, training accuracy samples every 8th position


class InfoNCEObjective(Objective):
    """InfoNCE on randomly placed windows, with speed and filter augmentation.

    Args:
        model: The model being trained.
        config: The batch size, negatives and augmentation.

    Attributes:
        window_length: The number of samples in a window, including the encoder's margins.
        uses_whole_window: Whether the candidates are exactly the frames of the window itself.
    """

    def __init__(self, model: CPC, config: BatchConfig) -> None:
        self._model, self._config = model, config
        self._augmenter = Augmenter(config.speed_change, config.filter_change)
        self.unscored_frame_count = model.config.last_step
        self.window_length = config.window_frames * HOP + sum(model.encoder.margins)
        self.source_length = self._augmenter.get_max_source_length(self.window_length)
        self.uses_whole_window = (
            config.negatives is Negatives.own_window
            and config.candidate_count == config.window_frames
        )

    def sample_batch(
        self, sampler: WindowSampler, rng: Generator, *, augment: bool = True
    ) -> WindowBatch:
        """Load a batch whose targets are the result of `sample_candidates`."""
        augmenter, length = self._augmenter if augment else Augmenter(), self.window_length
        source_lengths = augmenter.sample_source_lengths(length, self._config.batch_size, rng)
        one_speaker = self._config.negatives.needs_one_speaker
        windows, _ = sampler.sample_windows(source_lengths.tolist(), rng, one_speaker=one_speaker)
        return WindowBatch(
            sampler.stack_windows(windows, augmenter.get_max_source_length(length)),
            augmenter.sample(source_lengths, length, rng) if augment else None,
            self.sample_candidates(rng),
        )

    def sample_candidates(self, rng: Generator) -> Tensor | None:
        """Return (batch, N) indices into the flattened frames, or None if `uses_whole_window`."""
        if self.uses_whole_window:
            return None
        config = self._config
        shape = config.batch_size, config.window_frames
        return torch.from_numpy(
            sample_candidates(config.negatives, config.candidate_count, *shape, rng)
        )

    def compute_losses(self, encoded: Encoded, targets: Tensor | None) -> dict[str, Tensor]:
        """Return `loss`, `bound` and `accuracy`, averaged and for each step ahead (`loss_k4`)."""
        scores, positives = score_futures(self._model, encoded, targets)
        losses = nce.info_nce(scores, positives, reduction="none").mean((0, 1))
        positions = slice(None, None, _TRAINING_ACCURACY_STRIDE if scores.requires_grad else 1)
        predictions = scores.detach()[:, positions].max(-1).indices  # 4x faster than argmax
        by_step = {
            "loss": losses,
            "bound": nce.mutual_information_bound(losses.detach(), scores.shape[-1]),
            "accuracy": (predictions == positives[..., positions, :]).float().mean((0, 1)),
        }
        metrics = {name: values.mean() for name, values in by_step.items()}
        for name, values in by_step.items():
            pairs = zip(self._model.config.steps_ahead, values.detach(), strict=True)
            metrics |= {f"{name}_k{step}": value for step, value in pairs}
        return metrics
