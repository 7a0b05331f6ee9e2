"""Building fixed-length training examples from clips and background audio.

A classifier's example is a clip, cropped or padded. A detector's example is a clip embedded in
background audio, or a hard negative: the same clip with its sound scrambled or replaced. Hard
negatives share the recording conditions of the positives, so the head cannot rely on those.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from cpc_audio.audio.resampling import Samples
from cpc_audio.cache.audio import AudioCache
from cpc_audio.classification.dataset import ClipDataset
from cpc_audio.classification.settings import ClassifierConfig
from cpc_audio.data.augmentation import Augmentation, Augmenter, stack_rows
from cpc_audio.data.windows import WindowSampler
from cpc_audio.frames import HOP

_MIN_CLIP_LENGTH, _MAX_CLIP_LENGTH = 20 * HOP, 300 * HOP  # longer clips are cropped
_BACKGROUND_CONTEXT_LENGTH = 70 * HOP
_ACTIVE_RANGE_DB, _MIN_DYNAMIC_RANGE_DB, _MAX_PAUSE_FRAMES = 30, 15, 20
_MIN_CONTEXT_LENGTH = 25 * HOP
_PAUSE_LENGTH, _PAUSE_SEARCH_LENGTH = 50 * HOP, 400 * HOP
_MAX_ANALYSED_CLIPS = 50  # per class
_MIN_ORDER_VARIANCE_RATIO, _MIN_ORDER_DB = 0.1, 1.5


class Examples(NamedTuple):
    """A batch of examples."""

    inputs: Tensor
    """Waveforms, (batch, samples), or the head's pooled input, (batch, steps, dims)."""
    augmentation: Augmentation | None
    """The augmentation that has yet to be applied to the waveforms."""
    targets: Tensor
    """(batch, classes), boolean. A negative has no class."""
    step_mask: Tensor
    """(batch, steps): the steps over which an example's classes are pooled."""
    fold_mask: Tensor
    """(batch, folds): the folds that may train on each example."""
    spans: Tensor
    """(batch, 2): the start and stop of each example's sound, in fractional steps."""

    def select(self, indices: Tensor) -> "Examples":
        """Return the examples at `indices`. They must have no pending augmentation."""
        inputs, _, *labels = self
        return Examples(inputs[indices], None, *(tensor[indices] for tensor in labels))


def concatenate_examples(parts: list[Examples]) -> Examples:
    """Join batches that have no pending augmentation."""
    columns = zip(*parts, strict=True)
    return Examples._make(None if column[0] is None else torch.cat(column) for column in columns)


def find_active_span(samples: Samples) -> tuple[int, int]:
    """Return the [start, stop) samples of a clip's sound, without the quiet frames at its ends."""
    frames = np.pad(samples, (0, -len(samples) % HOP)).reshape(-1, HOP)
    # Differencing emphasises fricatives over hum.
    decibels = 10 * np.log10(np.convolve(np.diff(frames).var(1), np.ones(3))[1:-1] + 1e-12)
    floor, peak = np.quantile(decibels, 0.1), decibels.max()
    if peak - floor < _MIN_DYNAMIC_RANGE_DB:  # a stationary sound fills its clip
        return 0, len(samples)
    active = np.flatnonzero(decibels >= max(peak - _ACTIVE_RANGE_DB, floor + (peak - floor) / 3))
    # A click or a breath that is separated from the loudest part is not part of the sound.
    runs = np.split(active, np.flatnonzero(np.diff(active) > _MAX_PAUSE_FRAMES) + 1)
    run = max(runs, key=lambda indices: (decibels[indices] - floor).sum())
    return int(run[0]) * HOP, min(len(samples), (int(run[-1]) + 1) * HOP)


def has_temporal_order(sounds: list[Samples]) -> bool:
    """Return whether the spectra of a class's `sounds` change over time in a consistent way.

    Words and chirps do, so reversing one gives a negative. Rain and tones do not.
    """
    patterns = []
    for sound in sounds:
        frames = np.pad(sound, (0, -len(sound) % (4 * HOP))).reshape(4, -1, HOP)
        power = np.square(abs(np.fft.rfft(frames * np.hanning(HOP))))[..., 1:].mean(1)
        bands = power.reshape(4, 16, -1).sum(2)
        decibels = 10 * np.log10(bands + 1e-3 * bands.max() + 1e-20)
        patterns.append(decibels - decibels.mean(0))
    # The variance of the mean pattern, less the part that is explained by sampling noise.
    shared = np.mean(patterns, 0).var() - np.var(patterns, 0, ddof=1).mean() / len(patterns)
    return bool(shared > max(_MIN_ORDER_VARIANCE_RATIO * np.var(patterns), _MIN_ORDER_DB**2))


class ExampleBuilder:
    """Builds augmented examples from `dataset`.

    Args:
        dataset: The clips and any background.
        config: The augmentation settings and the head's stride.
        hop: The feature model's samples per frame.

    Attributes:
        step_count: The number of head steps in an example.
        sound_lengths: (classes,), the median length in samples of each class's sound.
        is_ordered: (classes,), the result of `has_temporal_order` for each class.
    """

    def __init__(self, dataset: ClipDataset, config: ClassifierConfig, hop: int) -> None:
        self._dataset, self._cache, batch = dataset, AudioCache(), config.batch
        self._augmenter = Augmenter(
            speed_change=batch.speed_change,
            equaliser_db=batch.equaliser_db,
            acoustic_probability=batch.harsh_share,
            babble_probability=0,  # it would add other clips' classes without their labels
        )
        typical_length = np.quantile([clip.length for clip in dataset.clips], 0.9)
        length = int(np.clip(1.1 * typical_length, _MIN_CLIP_LENGTH, _MAX_CLIP_LENGTH))
        self._step_length = config.model.stride * hop
        self._background_samplers: dict[int, WindowSampler] = {}
        self.sound_lengths = np.zeros(len(dataset.class_names))
        self.is_ordered = np.zeros(len(dataset.class_names), bool)
        for index, is_member in enumerate(dataset.targets.T):
            rows = np.flatnonzero(is_member)[:_MAX_ANALYSED_CLIPS].tolist()
            sounds = [clip[slice(*find_active_span(clip))] for clip in map(self.read_clip, rows)]
            self.sound_lengths[index] = np.median(list(map(len, sounds)))
            self.is_ordered[index] = has_temporal_order(sounds)
        if background := dataset.background:
            for fold in np.unique(background.folds).tolist():
                segments = background.segments.select(background.folds == fold)
                self._background_samplers[fold] = WindowSampler(segments, background.unreadable)
            length = min(length, int(2 * self.sound_lengths.max())) + _BACKGROUND_CONTEXT_LENGTH
        self.step_count = -(-length // self._step_length)

    def read_clip(self, row: int) -> Samples:
        """Return the samples of `dataset.clips[row]`."""
        return self._cache.read(row, self._dataset.clips[row].read)

    def build(self, rows: list[int], is_negative: list[bool], rng: Generator) -> Examples:
        """Build one example from each of the clips at `rows`.

        Args:
            rows: Indices into `dataset.clips`.
            is_negative: Whether to turn each clip into a hard negative. This needs a background.
            rng: The source of all randomness.
        """
        dataset, width = self._dataset, self.step_count * self._step_length
        source_lengths = self._augmenter.sample_source_lengths(width, len(rows), rng)
        targets = dataset.targets[rows] & ~np.array(is_negative)[:, None]
        fold_mask, step_mask = (
            dataset.is_training[rows],
            np.zeros((len(rows), self.step_count), bool),
        )
        waveforms, spans = [], np.zeros((len(rows), 2), np.float32)
        for index, (row, length) in enumerate(zip(rows, source_lengths.tolist(), strict=True)):
            if dataset.background:
                # Use background from the clip's validation fold, and mask that fold's member.
                fold = int(dataset.validation_folds[row])
                if fold not in self._background_samplers:
                    fold = int(rng.choice([key for key in self._background_samplers if key]))
                fold_mask[index, fold : fold + 1] = False
                waveform, sound = self._embed_clip(row, is_negative[index], fold, length, rng)
                quarter = (sound[1] - sound[0]) // 4
                span = sound[0] + quarter, sound[1] - quarter
            else:
                waveform, span = _crop_or_pad(self.read_clip(row), length, rng)
                sound = find_active_span(waveform)
            waveforms.append(waveform)
            spans[index] = np.multiply(sound, self.step_count / length)
            first_step, last_step = (
                offset * self.step_count // length for offset in (span[0], span[1] - 1)
            )
            step_mask[index, first_step : last_step + 1] = True
        return Examples(
            stack_rows(waveforms, self._augmenter.get_max_source_length(width)),
            self._augmenter.sample(source_lengths, width, rng),
            *map(torch.from_numpy, (targets, step_mask, fold_mask, spans)),
        )

    def _embed_clip(
        self, row: int, is_negative: bool, fold: int, length: int, rng: Generator
    ) -> tuple[Samples, tuple[int, int]]:
        """Return a clip within background audio, and the [start, stop) samples of its sound."""
        clip, sampler = self.read_clip(row).copy(), self._background_samplers[fold]
        start, stop = find_active_span(clip)
        level = _compute_rms(clip[start:stop])
        if is_negative:
            other = sampler.sample_window(stop - start, rng)
            is_ordered = self.is_ordered[self._dataset.targets[row]].all()
            clip[start:stop] = _corrupt_sound(
                clip[start:stop], other * (level / _compute_rms(other)), is_ordered, rng
            )
        placement = rng.choice(["alone", "pause", "inserted", "mixed"], p=[0.15, 0.4, 0.3, 0.15])
        # A sound that is longer than the window covers it.
        low, high = sorted([0, length - (stop - start)])
        margin = 0 if placement == "alone" else min(_MIN_CONTEXT_LENGTH, (high - low) // 2)
        offset = int(rng.integers(low + margin, high - margin + 1)) - start
        first, last = max(0, offset), min(length, offset + len(clip))
        background = sampler.sample_window(length + _PAUSE_SEARCH_LENGTH, rng)
        background = background * (level * 10 ** rng.uniform(-0.5, 0.3) / _compute_rms(background))
        if placement in ("pause", "inserted"):
            before, after = first, length - last
            split = before
            if placement == "pause":
                split += _find_pause(background[before : len(background) - after])
            silence = np.zeros(last - first, np.float32)
            waveform = np.concatenate(
                [background[split - before : split], silence, background[split : split + after]]
            )
        else:
            gain = 0 if placement == "alone" else 10 ** rng.uniform(-1.5, -0.5)
            waveform = background[:length] * gain
        waveform[first:last] += clip[first - offset : last - offset]
        return waveform, (max(0, offset + start), min(length, offset + stop))


def _find_pause(samples: Samples) -> int:
    """Return the centre of the `_PAUSE_LENGTH` samples that have the least energy."""
    energy = np.square(samples, dtype=np.float64).cumsum()
    return int((energy[_PAUSE_LENGTH:] - energy[:-_PAUSE_LENGTH]).argmin()) + _PAUSE_LENGTH // 2


def _crop_or_pad(clip: Samples, length: int, rng: Generator) -> tuple[Samples, tuple[int, int]]:
    """Return at most `length` samples of `clip`, and the span that represents the clip."""
    if len(clip) > length:  # favour the loud parts, which are more likely to hold the class
        energy = np.square(clip, dtype=np.float64).cumsum()
        centre = np.searchsorted(energy, rng.random() * energy[-1])
        start = int(np.clip(centre - rng.uniform(0.2, 0.8) * length, 0, len(clip) - length))
        return clip[start : start + length], (0, length)
    head, tail = rng.integers(len(clip) // 12 + 1, size=2).tolist()
    clip = clip[head : len(clip) - tail]
    if rng.random() < 0.25:  # zero padding must not change the class
        return np.pad(clip, (int(rng.integers(length - len(clip) + 1)), 0)), (0, length)
    return clip, (0, len(clip))


def _corrupt_sound(sound: Samples, other: Samples, is_ordered: bool, rng: Generator) -> Samples:
    """Return `sound` changed so that it is not of its class, using `other` of the same length."""
    method = rng.choice(["replace", "reverse", "shuffle", "splice"], p=[0.15, 0.15, 0.25, 0.45])
    if not is_ordered or method == "replace":
        return other
    if method == "reverse":
        return sound[::-1]
    if method == "shuffle":
        quarters = np.array_split(sound, 4)
        order = rng.choice([[2, 3, 0, 1], [3, 2, 1, 0], [1, 0, 3, 2], [2, 0, 3, 1], [1, 3, 0, 2]])
        return np.concatenate([quarters[index] for index in order])
    retained = int(rng.uniform(0.25, 0.5) * len(sound))
    if rng.random() < 0.5:
        return np.concatenate([sound[:retained], other[retained:]])
    return np.concatenate([other[: len(sound) - retained], sound[len(sound) - retained :]])


def _compute_rms(samples: Samples) -> float:
    return float(np.sqrt(np.square(samples).mean())) + 1e-9
