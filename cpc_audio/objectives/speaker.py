"""The last stage: learn the speaker dimensions from pairs of windows of one recording."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_audio import nce
from cpc_audio.config import Config
from cpc_audio.data.augmentation import Augmenter
from cpc_audio.data.windows import WindowSampler
from cpc_audio.frames import HOP
from cpc_audio.models.cpc import CPC
from cpc_audio.models.readout import Readout
from cpc_audio.objectives.projection import compute_covariance, fit_speaker_projection
from cpc_audio.objectives.stages import (
    Objective,
    WindowBatch,
    count_calibration_windows,
    sample_mixed_speed_lengths,
)
from cpc_audio.training.loader import move_batch

LEARNING_RATE_FACTOR = 2.5
"""The speaker network's learning rate, relative to that of the rest of the model."""

_COSINE_SCALE = 12.0  # the inverse temperature
# The network is small, so this many pairs take about as long as a step of distillation.
_PAIRS_PER_WINDOW = 3
_WINDOW_FACTOR = 1.4
_FRAME_STRIDE = 3  # adjacent frames overlap, and add little to a sum
# Multiplies --harsh-share. Stronger augmentation raises the equal error rate on clean audio.
_ACOUSTIC_PROBABILITY_FACTOR = 0.5
_BABBLE_PROBABILITY = 0.2
_MAX_CALIBRATION_PAIRS, _CALIBRATION_BATCH_PAIRS = 4096, 16
_CALIBRATION_STREAM = 3  # distinguishes this generator from the other stages'
_PROJECTION_RMS = 0.6  # relative to the phonetic dimensions


class ProjectionState(nn.Module):
    """Records, in checkpoints, which context network the speaker projection was fitted to.

    A resumed run then keeps its projection, unless a larger budget returned it to distillation.
    """

    context_bias: Tensor

    def __init__(self, model: CPC) -> None:
        super().__init__()
        self.register_buffer("context_bias", torch.zeros_like(_get_context_bias(model)))


def _get_context_bias(model: CPC) -> Tensor:
    """Return a small parameter that changes in every step of the earlier stages."""
    return list(model.context.parameters())[-1].detach()


class SpeakerObjective(Objective):
    """Identifies each window's partner, which has the same speed and independent acoustics.

    Args:
        model: The model whose speaker dimensions are trained. Its other outputs do not change.
        config: The run's configuration.
        augmenter: Samples the speed and the acoustic conditions.
        dtype: The precision of the forward pass.
        gather_examples: `Task.gather_examples`.

    Attributes:
        projection_state: To be stored in checkpoints; None if the model has no speaker projection.
    """

    uses_encoder = False

    def __init__(
        self,
        model: CPC,
        config: Config,
        augmenter: Augmenter,
        dtype: torch.dtype,
        gather_examples: Callable[[Tensor], Tensor] = lambda examples: examples,
    ) -> None:
        self._model, self._dtype, self._gather_examples = model, dtype, gather_examples
        self._config = config
        has_projection = model.config.speaker_projection_dims > 0
        self.projection_state = ProjectionState(model) if has_projection else None
        self._augmenter = replace(
            augmenter,
            acoustic_probability=_ACOUSTIC_PROBABILITY_FACTOR * augmenter.acoustic_probability,
            babble_probability=_BABBLE_PROBABILITY,
            zero_probability=0.0,
        )
        self._pair_count = _PAIRS_PER_WINDOW * config.batch.batch_size
        frame_count = round(_WINDOW_FACTOR * config.batch.window_frames)
        self._window_length = frame_count * HOP + sum(model.encoder.margins)
        self.source_length = augmenter.get_max_source_length(self._window_length)

    def sample_batch(self, sampler: WindowSampler, rng: Generator) -> WindowBatch:
        """Load pairs of windows. Rows 2i and 2i + 1 come from one recording."""
        return self._sample_pairs(sampler, self._pair_count, rng)

    def _sample_pairs(self, sampler: WindowSampler, pair_count: int, rng: Generator) -> WindowBatch:
        length = self._window_length
        # Speed changes the apparent speaker, so both windows of a pair get the same speed.
        source_lengths = sample_mixed_speed_lengths(self._augmenter, length, pair_count, rng)
        windows = sampler.sample_pairs(source_lengths.tolist(), rng)
        samples = sampler.stack_windows(windows, self.source_length)
        augmentation = self._augmenter.sample(source_lengths.repeat(2), length, rng)
        return WindowBatch(samples, augmentation, None)

    def compute_losses(self, samples: Tensor, targets: None) -> dict[str, Tensor]:
        """Return `loss`, the mean InfoNCE of the embedding's two halves, also as `speaker`."""
        assert self._model.speaker is not None
        _, sums, _ = self._model.speaker(samples, None, self._dtype, _FRAME_STRIDE)
        # Scored together, the channel-dependent half would minimise the loss alone.
        halves = self._gather_examples(sums[:, -1].float()).chunk(2, 1)
        loss = torch.stack([compute_pair_loss(half) for half in halves]).mean()
        return {"loss": loss, "speaker": loss}

    @torch.no_grad()
    def prepare(self, sampler: WindowSampler) -> None:
        """Fit the readout's speaker projection in closed form, to the frozen context network."""
        model, config, state = self._model, self._config, self.projection_state
        if state is None or torch.equal(state.context_bias, _get_context_bias(model)):
            return
        state.context_bias.copy_(_get_context_bias(model))
        rng = np.random.default_rng([_CALIBRATION_STREAM, config.seed])
        pair_count = min(_MAX_CALIBRATION_PAIRS, count_calibration_windows(config) / 4)
        means, covariances = [], []
        for _ in range(math.ceil(pair_count / _CALIBRATION_BATCH_PAIRS)):
            batch = self._sample_pairs(sampler, _CALIBRATION_BATCH_PAIRS, rng)
            samples = self.augment_batch(move_batch(batch, model.device)).samples
            contexts = model.encode(samples, self._dtype).contexts.float()
            means.append(contexts.mean(1).cpu())
            deviations = (contexts - contexts.mean(1, keepdim=True)).flatten(0, 1)
            covariances.append(compute_covariance(deviations[::8].cpu()))
        window_means = torch.cat(means)
        mean = window_means.mean(0)
        frame_covariance = torch.stack(covariances).mean(0)
        dims = model.config.speaker_projection_dims
        weight = fit_speaker_projection(window_means - mean, frame_covariance, dims)
        weight = _PROJECTION_RMS * weight.T
        assert isinstance(model.readout, Readout)
        model.readout.set_linear_map(weight, -weight @ mean)


def compute_pair_loss(embeddings: Tensor) -> Tensor:
    """Return the InfoNCE of finding row `i ^ 1` from row `i` of (2 * pairs, dims), by cosine."""
    directions = F.normalize(embeddings, dim=1)
    scores = (_COSINE_SCALE * directions @ directions.T).fill_diagonal_(-torch.inf)
    return nce.info_nce(scores, torch.arange(len(scores), device=scores.device) ^ 1)
