"""The CTC training task: loss, validation and model selection."""

import copy
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_audio.audio.resampling import Samples
from cpc_audio.config import FeatureLayer
from cpc_audio.data.augmentation import apply_augmentation
from cpc_audio.data.windows import UnreadableFiles
from cpc_audio.inference.backend import InferenceBackend
from cpc_audio.inference.batching import AudioSource
from cpc_audio.inference.waveforms import extract_features
from cpc_audio.models.base import FeatureModel
from cpc_audio.models.cpc import CPC
from cpc_audio.recognition.batches import Batch, BatchSampler
from cpc_audio.recognition.language_model import LanguageModel
from cpc_audio.recognition.recogniser import Recogniser
from cpc_audio.recognition.scoring import compute_error_rates, count_errors, decode_all
from cpc_audio.recognition.settings import CTCConfig
from cpc_audio.recognition.text import BLANK
from cpc_audio.recognition.utterances import UtteranceSplit
from cpc_audio.training.task import Task

_WINDOW_FRAMES = 96
_FEATURE_CACHE_BYTES = 1 << 30
_MAX_FLOAT16 = torch.finfo(torch.float16).max
_STANDARDISATION_FRAMES = 6000
_NOISE_WARMUP_EPOCHS = 5
_TOLERANCE_STANDARD_DEVIATIONS = 2.0


class BestModelTracker(nn.Module):
    """Holds the recogniser in training (`latest`) and the best one so far (`chosen`).

    Attribute names are checkpoint keys.
    """

    step: Tensor
    fewest_edits: Tensor

    def __init__(self, latest: Recogniser) -> None:
        super().__init__()
        self.latest, self.chosen = latest, copy.deepcopy(latest).requires_grad_(False)
        self.register_buffer("step", torch.tensor(0))
        self.register_buffer("fewest_edits", torch.tensor(torch.iinfo(torch.int64).max))

    def update(self, step: int, edit_count: int) -> None:
        """Select the weights of `step`, unless an earlier `edit_count` was significantly lower."""
        minimum = min(edit_count, int(self.fewest_edits))
        self.fewest_edits.fill_(minimum)
        if edit_count <= minimum + _TOLERANCE_STANDARD_DEVIATIONS * math.sqrt(minimum + 1):
            self.chosen.load_state_dict(self.latest.state_dict())
            self.step.fill_(step)


class CTCTask(Task):
    """Trains a CTC head on `model`, and fine-tunes `model` unless the config freezes it.

    Args:
        model: The feature model, on the training device.
        layer: The layer that the head reads. It must be `context` unless the model is frozen.
        split: The alphabet and the training and held-out utterances.
        config: The run's configuration.
        dtype: The precision of the forward pass.
        unreadable: Collects the recordings that fail to decode.
    """

    module: BestModelTracker
    language_model: LanguageModel | None = None
    """Saved with the weights. It takes no part in training or validation."""
    unit = "audio_seconds"

    def __init__(
        self,
        model: FeatureModel,
        layer: FeatureLayer,
        split: UtteranceSplit,
        config: CTCConfig,
        dtype: torch.dtype,
        unreadable: UnreadableFiles,
    ) -> None:
        self.dtype, self._held_out, self._unreadable = dtype, split.held_out, unreadable
        is_frozen = config.model.frozen
        model.requires_grad_(False)
        if isinstance(model, CPC) and not is_frozen:
            model.feature_layers().requires_grad_()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            self._recogniser = Recogniser(model, split.alphabet, config.model, layer).to(
                model.device
            )
        self._sampler = BatchSampler(split.training, split.alphabet, model, config, unreadable)
        self._frozen_backend = model.get_backend(layer) if is_frozen else None
        self._feature_cache, self._free_cache_bytes = dict[int, Tensor](), _FEATURE_CACHE_BYTES
        self.units_per_step = self._sampler.get_seconds_per_step()
        self.has_batch_shards = not is_frozen  # each process would refill the feature cache
        self._model_interval = 1 if is_frozen else config.model.model_interval
        self.has_unused_parameters = self._model_interval > 1
        # The square root keeps the variance of the accumulated updates independent of the interval.
        model_rate = config.model.model_rate * math.sqrt(self._model_interval)
        self.learning_rate_factors = {"latest.model.": model_rate}
        self._fit_standardisation()
        self.module = BestModelTracker(self._recogniser)

    @torch.no_grad()
    def _fit_standardisation(self) -> None:
        step, features = 0, list[Tensor]()
        while sum(map(len, features)) < _STANDARDISATION_FRAMES:
            batch = self.transform_batch(self.batch(step))
            rows = zip(*self._compute_features(batch), strict=True)
            features += [row[:frame_count].float() for row, frame_count in rows]
            step += 1
        self._recogniser.head.fit_standardisation(torch.cat(features))

    def batch(self, step: int) -> Batch:
        return self._sampler.load_batch(step)

    def get_batch_shard(self, step: int, shard_index: int, shard_count: int) -> Batch:
        self.units_per_step = self._sampler.get_seconds_per_step(shard_count)
        return self._sampler.load_batch(step, shard_index, shard_count)

    def transform_batch(self, batch: Batch) -> Batch:
        if batch.augmentation is None:
            return batch
        samples = apply_augmentation(batch.samples, batch.augmentation)
        return batch._replace(samples=samples, augmentation=None)

    def loss_and_metrics(self, batch: Batch) -> dict[str, Tensor]:
        """Return the CTC `loss` in nats per symbol."""
        head, updates_model = self._recogniser.head, batch.step % self._model_interval == 0
        with torch.set_grad_enabled(updates_model and torch.is_grad_enabled()):
            features, frame_counts = self._compute_features(batch)
        features = F.pad(features, (0, len(head.mean) - features.shape[2]))
        # Noise slows learning, and prevents overfitting only once utterances have been repeated.
        noise_scale = min(1.0, batch.epoch / _NOISE_WARMUP_EPOCHS)
        scores = head.score_batch(features, frame_counts, noise_scale).transpose(0, 1)
        output_counts = (frame_counts + head.stride - 1) // head.stride
        # CUDA's backward pass of this loss is nondeterministic, so it is computed on the CPU.
        lengths = output_counts.cpu(), batch.label_counts.cpu()
        loss = F.ctc_loss(scores.cpu(), batch.labels.cpu(), *lengths, BLANK, "sum")
        return {"loss": loss.to(scores.device) / batch.label_counts.sum()}

    def _compute_features(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return padded features, (batch, frames, dims), and each row's frame count."""
        if self._frozen_backend:
            return self._extract_frozen_features(batch, self._frozen_backend)
        model, config = self._recogniser.model, self._recogniser.head.config
        # One frame per output replaces their mean. That skips most of the readout's cost, and the
        # varying offset is a time-shift augmentation.
        stride = config.stride if config.averages_frames else 1
        frames = slice(batch.step // self._model_interval % stride, None, stride)
        samples, frame_counts = batch.samples.to(model.device), batch.sample_counts // model.hop
        features = compute_windowed_features(model, samples, self.dtype, frames)
        features = features[:, :, None].expand(-1, -1, stride, -1).flatten(1, 2)
        # Cropping skips the last window's padding. An offset past the last frame needs padding.
        frame_count = samples.shape[1] // model.hop
        return F.pad(features, (0, 0, 0, frame_count - features.shape[1])), frame_counts

    def _extract_frozen_features(
        self, batch: Batch, backend: InferenceBackend
    ) -> tuple[Tensor, Tensor]:
        model = self._recogniser.model
        rows, indices = [], batch.corpus_indices.tolist()
        for index, samples, count in zip(indices, batch.samples, batch.sample_counts, strict=True):
            # Utterances are not batched, so that a resumed run rounds their features identically.
            if (row := self._feature_cache.get(index)) is None:
                row = extract_features(backend, samples[:count], model.sample_rate, None)
                row = row.clamp(-_MAX_FLOAT16, _MAX_FLOAT16).half()
                # Epochs are shuffled, so eviction would not raise the hit rate.
                if row.nbytes <= self._free_cache_bytes:
                    self._feature_cache[index] = row
                    self._free_cache_bytes -= row.nbytes
            rows.append(row.to(model.device))
        frame_counts = torch.tensor(list(map(len, rows)), device=model.device)
        return nn.utils.rnn.pad_sequence(rows, batch_first=True).float(), frame_counts

    def validate(self, step: int) -> dict[str, float]:
        """Return the greedy error rates on the held-out utterances, and update the best model."""
        recogniser, references = self._recogniser, [u.text for u in self._held_out]
        scores, alphabet = self.score_held_out(recogniser), recogniser.alphabet
        hypotheses = decode_all(scores, alphabet, None, recogniser.output_rate)
        edit_counts, _ = next(iter(count_errors(references, hypotheses, alphabet.kind).values()))
        self.module.update(step, int(edit_counts.sum()))
        return compute_error_rates(references, hypotheses, alphabet.kind)

    def score_held_out(self, recogniser: Recogniser) -> list[Samples]:
        """Return each held-out utterance's log-probabilities, (outputs, classes).

        A recording that fails to decode has no outputs, so all its symbols count as errors.
        """
        sources = [
            AudioSource(u.recording.length, u.recording.read_blocks()) for u in self._held_out
        ]
        chunks: list[list[Samples]] = [[] for _ in sources]
        for (index, _, _, error), scores in recogniser.create_runner().compute_log_probabilities(
            sources
        ):
            chunks[index].append(scores)
            if error:
                self._unreadable.add(self._held_out[index].corpus_index, error)
                chunks[index] = [scores[:0]]
        return [np.concatenate(arrays) for arrays in chunks]

    def save_weights(self, path: Path) -> None:
        recogniser = self.module.chosen if self.module.step else self._recogniser
        recogniser.language_model = self.language_model
        recogniser.save(path)


def compute_windowed_features(
    model: FeatureModel, samples: Tensor, dtype: torch.dtype, frames: slice = slice(None)
) -> Tensor:
    """Compute features in short windows, resetting the recurrent state at both ends of each.

    A recurrent network trains much faster on many short sequences than on a few long ones. CPC
    pretraining uses the same kind of window, while inference has context beyond it.

    Args:
        model: The feature model.
        samples: (batch, samples).
        dtype: The precision of the forward pass.
        frames: The frames to return. A readout is computed for these only.

    Returns:
        (batch, frames, dims), selected from a frame count that is a multiple of the window. A
        speaker embedding in the final dimensions is omitted: it needs more than one window.
    """
    window_length = _WINDOW_FRAMES * model.hop
    margins = model.encoder.margins if isinstance(model, CPC) else model.margins
    if model.padding == "reflect":
        padded = F.pad(samples, margins, "reflect")
    else:
        padded = F.pad(samples, margins, value=model.padding)
    padded = F.pad(padded, (0, -samples.shape[1] % window_length))
    windows = padded.unfold(1, window_length + sum(margins), window_length).flatten(0, 1)

    def select_frames(vectors: Tensor) -> Tensor:
        return vectors.reshape(len(samples), -1, vectors.shape[2])[:, frames]

    if isinstance(model, CPC):
        contexts = select_frames(model.encode(windows, dtype).contexts).contiguous()
        return model.readout(contexts)[..., : model.dims() - model.config.speaker_dims]
    return select_frames(model.step(windows, None, "context", dtype)[0])
