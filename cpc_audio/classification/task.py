"""Training a classifier head, and optionally its feature model, on the shared loop.

With a frozen model, the features of a fixed set of augmented examples are computed once, and
each step samples from that cache. Fine-tuning builds new examples for every step.
"""

import itertools
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from cpc_audio.classification.classifier import Classifier
from cpc_audio.classification.dataset import ClipDataset
from cpc_audio.classification.examples import ExampleBuilder, Examples, concatenate_examples
from cpc_audio.classification.runner import OutputFormat
from cpc_audio.classification.scoring import (
    MIN_THRESHOLD,
    compute_metrics,
    estimate_threshold,
    fit_calibration,
)
from cpc_audio.classification.settings import ClassifierConfig
from cpc_audio.classification.templates import DEFAULT_MIXING_WEIGHT, Templates
from cpc_audio.config import FeatureLayer
from cpc_audio.data.augmentation import apply_augmentation
from cpc_audio.inference.batching import AudioSource, run_steps
from cpc_audio.models.base import FeatureModel
from cpc_audio.models.cpc import CPC
from cpc_audio.runtime.progress import create_progress_bar
from cpc_audio.training.loader import move_batch
from cpc_audio.training.task import Task

_CACHED_FRAMES = 300_000  # the cache's default size: 50 minutes of audio at 16 kHz
_MAX_CACHED_FRAMES = 10_000_000  # beyond this, each clip is cached only once
_MAX_COPIES_PER_CLIP = 48
_BUILD_BATCH_SIZE = 64
_CHAINED_EXAMPLE_COUNT = 4
_BACKGROUND_OVERSAMPLING = 3  # without templates, a step keeps the hardest third of its background
_MAX_BACKGROUND_FRAMES = 3_600_000  # 10 hours at 16 kHz
_MINED_WINDOW_COUNT = 200  # per class
_MINING_CHUNK_STEPS = 4000
_MAX_TEMPLATE_CLASSES = 40  # training time is proportional to the number of templates
_TEMPLATE_CONTEXT_STEPS = 2  # a detector's templates also cover the audio around the sound
_TEMPLATE_RATE_FACTORS = {"directions": 0.3, "margins": 0.4, "log_gains": 2.0, "biases": 5.0}
# The network outweighs the templates only if that clearly lowers the held-out loss.
_MIXING_WEIGHT_LOSS_FACTORS = {DEFAULT_MIXING_WEIGHT: 1.0, 1 - DEFAULT_MIXING_WEIGHT: 1.15}
_INITIALISATION_EXAMPLES_PER_CLASS = 64
_STATISTICS_CLIP_COUNT = 200
# Standard deviations of feature noise, relative to that of the features.
_DETECTOR_NOISE, _TEMPLATE_CLASSIFIER_NOISE = 0.7, 1.2
_PEAK_WEIGHTS = 0.5, 1.0  # of a positive's peak against its mean, for the network and the templates
_LABEL_SMOOTHING = 0.1
_CACHE_STREAM, _STEP_STREAM = 0, 1  # distinguish the two random generators


class HeldOutScores(NamedTuple):
    """Calibrated logits, each from the ensemble member that did not train on that audio."""

    clip_logits: np.ndarray
    """(held-out clips, classes)."""
    clip_targets: np.ndarray
    """(held-out clips, classes), boolean."""
    peak_logits: np.ndarray
    """(peaks,): each class's maximum in each block of held-out background."""
    class_hours: float
    """The duration of that background times the number of classes."""


class ClassifierTask(Task):
    """Trains a `Classifier` on `dataset`. Each validation also recalibrates it.

    Args:
        model: The feature model, on the training device.
        layer: The layer of `model` that the head reads.
        dataset: The clips, their folds and any background.
        config: The run's configuration.
        dtype: The precision of `model` on training examples. The head and validation use fp32.

    Attributes:
        held_out: The scores from the latest validation.
    """

    module: Classifier
    held_out: HeldOutScores
    unit = "clips"

    def __init__(
        self,
        model: FeatureModel,
        layer: FeatureLayer,
        dataset: ClipDataset,
        config: ClassifierConfig,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.dtype = dtype
        self._dataset, self._config, self._device = dataset, config, model.device
        self._builder = ExampleBuilder(dataset, config, model.hop)
        self._is_frozen, self._is_detector = not config.model.fine_tune, bool(dataset.background)
        self._is_softmax = not (self._is_detector or dataset.is_multi_label)
        self._fold_count = dataset.is_training.shape[1]
        self._background_indices: list[int] = []
        self._background_folds: list[int] = []
        if background := dataset.background:  # fine-tuning extracts only the held-out part
            order = np.random.default_rng(0).permutation(len(background.folds))
            order = order[self._is_frozen | (background.folds[order] < self._fold_count)]
            order = order[
                background.segments.lengths[order].cumsum() <= _MAX_BACKGROUND_FRAMES * model.hop
            ]
            self._background_indices = order.tolist()
            self._background_folds = background.folds[order].tolist()
        self.loads_quickly, self.units_per_step = self._is_frozen, config.batch.batch_size
        self.learning_rate_factors = {"model.": config.model.model_rate} | {
            f"head.templates.{name}": factor for name, factor in _TEMPLATE_RATE_FACTORS.items()
        }
        model.requires_grad_(False)
        if isinstance(model, CPC) and not self._is_frozen:
            model.feature_layers().requires_grad_()
        output_format = OutputFormat(
            dataset.class_names,
            dataset.is_multi_label,
            MIN_THRESHOLD if self._is_detector else None,
            (self._builder.sound_lengths / model.sample_rate).tolist(),
            config.model.stride / model.frame_rate,
        )
        head_config = replace(config.model, template_states=self._count_template_states(model.hop))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            self.module = Classifier(model, layer, head_config, output_format, self._fold_count)
        self.module.to(self._device)
        self._rows = np.flatnonzero(dataset.is_training.any(1))
        rows = np.random.default_rng(0).permutation(self._rows)[:_STATISTICS_CLIP_COUNT].tolist()
        clips = [self._builder.read_clip(row)[: 1000 * model.hop] for row in rows]
        frames = torch.from_numpy(np.concatenate(model.extract(clips, layer=layer)))
        # Scaled per dimension, but without amplifying those that barely vary in these clips.
        variances = frames.var(0, correction=0)
        self.module.head.mean.copy_(frames.mean(0))
        self.module.head.scale.copy_((variances + 0.1 * variances.mean() + 1e-12).rsqrt())
        self._validation_features: tuple[list[Tensor], list[Tensor]] | None = None

    def _count_template_states(self, hop: int) -> int:
        """Return enough states for the longest class, or 0 if templates do not suit the classes."""
        is_ordered, config = self._builder.is_ordered, self._config.model
        if is_ordered.mean() < 0.5 or len(is_ordered) > _MAX_TEMPLATE_CLASSES:
            return 0
        sound_steps = self._builder.sound_lengths.max() / (config.stride * hop)
        return min(config.template_states, math.ceil(sound_steps + 2 * _TEMPLATE_CONTEXT_STEPS) | 1)

    def prepare(self) -> None:
        """Initialise the templates, and cache the examples of a frozen model."""
        rng = np.random.default_rng([_CACHE_STREAM, self._config.seed])
        if self._is_frozen:
            self._fill_cache(rng)
        elif self.module.head.templates and not self.module.head.templates.directions.any():
            count = _INITIALISATION_EXAMPLES_PER_CLASS * len(self._dataset.class_names)
            rows = self._sample_balanced_rows(count, rng)
            self._initialise_templates(self._compute_examples(rows, [False] * count, rng))

    def _fill_cache(self, rng: Generator) -> None:
        """Cache augmented clips, then a detector's hard negatives, background and mined windows."""
        clip_count = len(self._rows)
        example_frames = self._builder.step_count * self._config.model.stride
        size = max(_CACHED_FRAMES // example_frames, 2 * clip_count)
        size = min(size, _MAX_COPIES_PER_CLIP * clip_count, _MAX_CACHED_FRAMES // example_frames)
        if steps := self._config.budget.steps:  # a short run would not use more
            size = min(size, steps * self._config.batch.batch_size)
        # Every clip appears once, and rare classes get more of the remaining copies.
        rows = self._rows.tolist() + self._sample_balanced_rows(max(0, size - clip_count), rng)
        negative_rows = self._sample_balanced_rows(self._is_detector * (len(rows) // 3 + 1), rng)
        is_negative = [False] * len(rows) + [True] * len(negative_rows)
        parts = [self._compute_examples(rows + negative_rows, is_negative, rng)]
        templates = self._initialise_templates(parts[0])
        if self._is_detector:
            parts.append(self._cut_background())
            if templates:
                parts.append(self._mine_background(parts[1], templates))
        self._cache = concatenate_examples(parts)
        self._class_indices = [np.flatnonzero(column) for column in self._cache.targets.numpy().T]
        part_stops = itertools.accumulate(len(part.inputs) for part in parts)
        self._negative_bounds = [len(rows), *part_stops]

    @torch.no_grad()
    def _compute_examples(
        self, rows: list[int], is_negative: list[bool], rng: Generator
    ) -> Examples:
        """Return the examples of `ExampleBuilder.build`, with pooled features as their inputs."""
        parts = []
        for start in create_progress_bar("augment", range(0, len(rows), _BUILD_BATCH_SIZE)):
            group = slice(start, start + _BUILD_BATCH_SIZE)
            batch = self._builder.build(rows[group], is_negative[group], rng)
            features = self._compute_head_input(move_batch(batch, self._device))
            parts.append(batch._replace(inputs=features.half().cpu(), augmentation=None))
        return concatenate_examples(parts)

    def _initialise_templates(self, examples: Examples) -> Templates | None:
        """Return initial templates, and copy them into the head unless the run is resumed."""
        if (trained := self.module.head.templates) is None:
            return None
        templates = Templates(*trained.directions.shape)
        context = _TEMPLATE_CONTEXT_STEPS * self._is_detector
        spans = examples.spans + torch.tensor([-context, context])
        templates.initialise(examples.inputs, spans, examples.targets, examples.fold_mask)
        if not trained.directions.any():
            trained.load_state_dict(templates.state_dict())
        return templates

    @torch.no_grad()
    def _mine_background(self, background: Examples, templates: Templates) -> Examples:
        """Return the windows of `background` that are centred on the best matches of `templates`.

        Most of a background is trivial to reject, so uniform sampling would rarely find these.
        """
        _, step_count, dims = background.inputs.shape
        steps = background.inputs.view(-1, dims)
        chunks = steps[None].split(_MINING_CHUNK_STEPS, 1)
        scores = torch.cat([templates(chunk.float()).mean(0)[0] for chunk in chunks]).T
        peaks, centres = F.max_pool1d(scores, -(-step_count // 2), return_indices=True)
        best = peaks.topk(min(_MINED_WINDOW_COUNT, peaks.shape[1])).indices
        starts = centres.gather(1, best).flatten() - step_count // 2
        starts = starts.clamp(0, len(steps) - step_count)
        mined = background.select(starts // step_count)
        return mined._replace(
            inputs=steps[starts[:, None] + torch.arange(step_count)],
            # A window may continue into a segment of another fold.
            fold_mask=mined.fold_mask & background.fold_mask[(starts - 1) // step_count + 1],
        )

    def _sample_balanced_rows(self, count: int, rng: Generator) -> list[int]:
        """Sample indices of training clips, with all classes equally likely."""
        targets = self._dataset.targets[self._rows]
        weights = (targets / targets.sum(0)).sum(1)
        return rng.choice(self._rows, count, p=weights / weights.sum()).tolist()

    def _cut_background(self) -> Examples:
        """Cut the background's features, which are computed as for a stream, into windows."""
        step_count, windows, folds = self._builder.step_count, [], []
        segment_features = self._get_validation_features()[1]
        for features, fold in zip(segment_features, self._background_folds, strict=True):
            padded = F.pad(features, (0, 0, 0, -len(features) % step_count))
            windows.append(padded.view(-1, step_count, features.shape[1]))
            folds += [fold] * len(windows[-1])
        return Examples(
            torch.cat(windows),
            None,
            torch.zeros(len(folds), len(self._dataset.class_names), dtype=torch.bool),
            torch.ones(len(folds), step_count, dtype=torch.bool),
            torch.tensor(folds)[:, None] != torch.arange(self._fold_count),
            torch.zeros(len(folds), 2),
        )

    def batch(self, step: int) -> Examples:
        """Sample class-balanced positives, then a detector's hard negatives and background."""
        rng = np.random.default_rng([_STEP_STREAM, step, self._config.seed])
        size = self._config.batch.batch_size
        if not self._is_frozen:  # the context around each clip serves as the background
            is_negative = [False] * size + [True] * (self._is_detector * size)
            rows = self._sample_balanced_rows(len(is_negative), rng)
            return self._builder.build(rows, is_negative, rng)
        classes = rng.integers(len(self._class_indices), size=size)
        indices = [int(rng.choice(self._class_indices[index])) for index in classes]
        if self._is_detector:
            bounds, background_count = self._negative_bounds, size - size // 3
            if self.module.head.templates:
                uniform_count = background_count // 3  # the others are mined windows
                counts = [size // 3, uniform_count, background_count - uniform_count]
            else:
                counts = [size // 3, _BACKGROUND_OVERSAMPLING * background_count]
            for (start, stop), count in zip(itertools.pairwise(bounds), counts, strict=True):
                indices += rng.integers(start, stop, count).tolist()
        return self._cache.select(torch.tensor(indices))

    def _compute_head_input(self, examples: Examples) -> Tensor:
        """Return pooled features, (batch, steps, dims), for examples that hold waveforms."""
        assert examples.augmentation
        samples = apply_augmentation(examples.inputs, examples.augmentation)
        batch_size, step_count = examples.step_mask.shape
        # In a stream, the model's state depends on earlier audio. If only the background had
        # such a state, a detector would learn to recognise the initial state.
        chain_length = math.gcd(batch_size, _CHAINED_EXAMPLE_COUNT) if self._is_detector else 1
        samples = samples.reshape(batch_size // chain_length, -1)
        frames = self.module.model(samples, self.module.layer, self.dtype)
        features = self.module.head.pool_frames(frames.float())
        features = F.pad(features, (0, 0, 0, chain_length * step_count - features.shape[1]))
        features = features.reshape(batch_size, step_count, -1)
        # At inference, a clip is followed by the head's padding.
        return features if self._is_detector else features * examples.step_mask[..., None]

    def loss_and_metrics(self, batch: Examples) -> dict[str, Tensor]:
        """Return the cross-entropy, averaged over the members that may train on each example."""
        if self._is_frozen and self._is_detector and not self.module.head.templates:
            batch = self._select_hardest_background(batch)
        features = batch.inputs.float() if self._is_frozen else self._compute_head_input(batch)
        if self.module.head.templates and self._is_softmax:
            noise = torch.randn_like(features) * batch.step_mask[..., None]
            features = features + _TEMPLATE_CLASSIFIER_NOISE * noise
        branches = self.module.head.score_branches(features, _DETECTOR_NOISE * self._is_detector)
        losses = map(partial(self._compute_loss, batch), branches, _PEAK_WEIGHTS)
        return {"loss": torch.stack(list(losses)).mean()}

    def _compute_loss(self, batch: Examples, logits: Tensor, peak_weight: float) -> Tensor:
        """Return the loss of `logits`, (members, batch, steps, classes)."""
        mask = batch.step_mask[..., None]
        pooled, targets = (
            (logits * mask).sum(2) / mask.sum(1),
            batch.targets.expand(len(logits), -1, -1),
        )
        if self._is_detector:  # a class must peak within its sound, and be absent at every step
            peaks = logits.where(mask, -torch.inf).amax(2)
            pooled = torch.where(targets, pooled.lerp(peaks, peak_weight), logits.amax(2))
        if self._is_softmax:
            smoothed = (1 - _LABEL_SMOOTHING) * targets + _LABEL_SMOOTHING / targets.shape[2]
            losses = -pooled.log_softmax(2) * smoothed
        else:
            smoothed = (1 - _LABEL_SMOOTHING / 2) * targets
            losses = F.binary_cross_entropy_with_logits(pooled, smoothed, reduction="none")
        weights = batch.fold_mask.T
        return (losses.sum(2) * weights).sum() / weights.sum().clamp(min=1)

    @torch.no_grad()
    def _select_hardest_background(self, batch: Examples) -> Examples:
        """Keep the background windows that the members training on them score highest."""
        head, size = self.module.head, self._config.batch.batch_size
        first = size + size // 3
        scores = head.eval().score_branches(batch.inputs[first:].float(), 0)[0].amax((2, 3))
        head.train()
        scores = scores.where(batch.fold_mask[first:].T, -torch.inf).amax(0)
        hardest = first + scores.topk(size - size // 3).indices
        return batch.select(torch.cat([torch.arange(first, device=hardest.device), hardest]))

    def _get_validation_features(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the pooled features of the held-out clips and of the background segments."""
        if not (self._is_frozen and self._validation_features):
            clips = [
                AudioSource(self._dataset.clips[row].length, map(self._builder.read_clip, [row]))
                for row in np.flatnonzero(self._dataset.validation_folds >= 0).tolist()
            ]
            background = self._open_background()
            self._validation_features = (
                self._extract_features(clips),
                self._extract_features(background),
            )
        return self._validation_features

    def _open_background(self) -> list[AudioSource]:
        if not (background := self._dataset.background):
            return []
        read = partial(background.segments.read, on_error=background.unreadable.add)
        pairs = (
            (index, int(background.segments.lengths[index])) for index in self._background_indices
        )
        # `map` defers reading until the batch needs the segment.
        return [AudioSource(length, map(read, [index], [0], [length])) for index, length in pairs]

    def _extract_features(self, sources: list[AudioSource]) -> list[Tensor]:
        """Return (steps, dims) in fp16 for each source. An unreadable one has no steps."""
        head, pending = self.module.head, dict[int, list[np.ndarray]]()
        results = [torch.zeros(0, len(head.mean), dtype=torch.half)] * len(sources)
        for chunk, features in run_steps(self.module.model.get_backend(self.module.layer), sources):
            pending.setdefault(chunk.source_index, []).append(features)
            if chunk.is_last and len(frames := np.concatenate(pending.pop(chunk.source_index))):
                pooled = head.pool_frames(torch.from_numpy(frames)[None].to(self._device))
                results[chunk.source_index] = pooled[0].half().cpu()
        return results

    def _score_held_out(self, features: Tensor, fold: int) -> Tensor:
        """Return the raw logits, (steps, classes), of the member that did not train on `fold`."""
        padded = self.module.head.pad_steps(features[None].to(self._device).float())
        return self.module.head.score_members(padded, fold)[0, 0].cpu()

    def validate(self, step: int) -> dict[str, float]:
        """Fit the mixing weight, the calibration and a detector's threshold to held-out audio."""
        classifier, features = self.module, self._get_validation_features()
        if templates := classifier.head.templates:
            losses = {}
            for weight, factor in _MIXING_WEIGHT_LOSS_FACTORS.items():
                templates.mixing_weight.fill_(weight)
                losses[weight] = factor * self._calibrate(*features)
            templates.mixing_weight.fill_(min(losses, key=losses.__getitem__))
        self._calibrate(*features)
        if self._is_detector:
            logits, targets, peaks, hours = self.held_out
            threshold = estimate_threshold(peaks, hours, logits[targets])
            classifier.output_format = replace(classifier.output_format, threshold=threshold)
        return {"held_out_accuracy": self.compute_held_out_metrics()["accuracy"]}

    def _calibrate(self, clip_features: list[Tensor], background_features: list[Tensor]) -> float:
        """Update the head's calibration and `held_out`, and return the calibrated loss."""
        dataset, classifier = self._dataset, self.module
        is_held_out = dataset.validation_folds >= 0
        clips = map(
            self._score_held_out, clip_features, dataset.validation_folds[is_held_out].tolist()
        )
        logits = torch.stack(
            [rows.amax(0) if self._is_detector else rows.mean(0) for rows in clips]
        )
        targets, peaks, hours = torch.from_numpy(dataset.targets[is_held_out]), torch.zeros(0), 0.0
        if self._is_detector:
            pairs = zip(background_features, self._background_folds, strict=True)
            held_out = [
                (rows, fold) for rows, fold in pairs if len(rows) and fold < self._fold_count
            ]
            stream = torch.cat(list(itertools.starmap(self._score_held_out, held_out)))
            peaks = F.max_pool1d(stream.T, self._builder.step_count, ceil_mode=True).flatten()
            hours = stream.numel() * classifier.output_format.step_seconds / 3600
        with torch.enable_grad():
            calibration, loss = fit_calibration(
                logits if self._is_softmax else torch.cat([logits.flatten(), peaks]),
                targets if self._is_softmax else F.pad(targets.flatten(), (0, len(peaks))),
                is_softmax=self._is_softmax,
            )
        gain, offset = calibration
        classifier.head.calibration.copy_(calibration)
        logits, peaks = logits * gain + offset, peaks * gain + offset
        self.held_out = HeldOutScores(logits.numpy(), targets.numpy(), peaks.numpy(), hours)
        return loss

    def compute_held_out_metrics(self) -> dict[str, Any]:
        """Return `scoring.compute_metrics` for the held-out clips at the latest validation."""
        output_format, classes = self.module.output_format, self._dataset.class_names
        probabilities = output_format.compute_probabilities(self.held_out.clip_logits)
        references = [list(itertools.compress(classes, row)) for row in self.held_out.clip_targets]
        return compute_metrics(
            references, list(map(output_format.list_labels, probabilities)), classes
        )

    def save_weights(self, path: Path) -> None:
        """Save the classifier with the calibration from the latest validation."""
        self.module.save(path)
