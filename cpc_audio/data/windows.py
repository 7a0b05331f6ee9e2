"""Sampling training windows, which are read from disk on demand so that memory stays constant."""

import logging
import mmap
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from cpc_audio.audio.resampling import Samples
from cpc_audio.cache.audio import AudioCache
from cpc_audio.corpus.recordings import Corpus
from cpc_audio.data.augmentation import stack_rows
from cpc_audio.data.splits import MAX_SEGMENT_LENGTH, Segments, split_for_pretraining
from cpc_audio.errors import AudioError, DataError
from cpc_audio.logs import ALL_RANKS
from cpc_audio.runtime.distributed import all_gather
from cpc_audio.runtime.prefetch import prefetch

logger = logging.getLogger(__name__)

MAX_UNREADABLE_FRACTION = 0.25
_MAX_FAILED_READS = 200  # per batch


class UnreadableFiles:
    """Logs each unreadable recording of `corpus` once, and stops the run if there are too many.

    Raises:
        DataError: More than `MAX_UNREADABLE_FRACTION` of the recordings are unreadable.
    """

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._file_count = len(corpus.recordings) + len(corpus.unreadable)
        # In shared memory, so that forked loader workers update the same mask.
        self._is_unreadable = np.frombuffer(mmap.mmap(-1, max(1, self._file_count)), bool)
        self._messages = list(corpus.unreadable.values())
        self._check_fraction()
        for message in self._messages:
            logger.warning(f"Skipping a file. {message}")

    def add(self, index: int, error: AudioError) -> None:
        """Record that reading the recording at `index` raised `error`."""
        if not self._is_unreadable[index]:
            self._is_unreadable[index] = True
            self._messages.append(str(error))
            self._check_fraction()
            hint = "Do so after this run has finished, because --resume needs the same corpus."
            logger.warning(f"Skipping a file. {error} {hint}", extra=ALL_RANKS)

    def count_across_ranks(self) -> int:
        """Return the number of files that any rank has skipped."""
        for indices in all_gather(np.flatnonzero(self._is_unreadable)):
            self._is_unreadable[indices] = True
        return self._count_files()

    def create_error(self) -> DataError:
        """Return an error that lists the unreadable files."""
        heading = f"{self._count_files()} of the {self._file_count} files in {self._corpus}"
        return DataError("\n".join([f"{heading} cannot be read:", *self._messages]))

    def _count_files(self) -> int:
        return len(self._corpus.unreadable) + int(np.count_nonzero(self._is_unreadable))

    def _check_fraction(self) -> None:
        if self._count_files() > MAX_UNREADABLE_FRACTION * self._file_count:
            raise self.create_error()


class WindowSampler:
    """Samples windows uniformly over the duration of `segments`.

    Each speaker's segments are concatenated into a ring, and a window may start anywhere on it.
    Files shorter than a window are therefore used as much as any other audio.

    Args:
        segments: The audio to sample from.
        unreadable: Records read errors.
        min_ring_length: Speakers with fewer samples share one ring, so that a window does not
            repeat its own audio.
    """

    def __init__(
        self, segments: Segments, unreadable: UnreadableFiles, min_ring_length: int = 0
    ) -> None:
        speakers = np.array(segments.recordings.speakers, object)[segments.files]
        ids = _assign_ids(speakers)
        speaker_ids = np.where(speakers.astype(bool), ids, len(ids) + segments.files)
        speakers[np.bincount(ids, segments.lengths)[ids] < min_ring_length] = None
        ring_ids = _assign_ids(speakers)
        order = ring_ids.argsort(kind="stable")
        self._segments, self._speaker_ids = segments.select(order), speaker_ids[order].astype("i4")
        self._segment_offsets = np.cumulative_sum(self._segments.lengths, include_initial=True)
        first_segments = np.cumulative_sum(np.bincount(ring_ids), include_initial=True)
        self._ring_offsets = self._segment_offsets[first_segments]
        self._cache: AudioCache | None = None
        self.unreadable, self.sample_count = unreadable, int(self._segment_offsets[-1])

    def enable_cache(self) -> None:
        """Decode each segment once. For lossy codecs, the samples differ slightly from a seek's."""
        self._cache = AudioCache()

    def sample_windows(
        self, lengths: Sequence[int], rng: Generator, *, one_speaker: bool = False
    ) -> tuple[list[Samples], list[int]]:
        """Read one window for each of `lengths`. A window that cannot be read is resampled.

        Args:
            lengths: The number of samples in each window.
            rng: The source of all randomness.
            one_speaker: Whether all windows must come from the ring of the first.

        Returns:
            The windows, and an id for each one's speaker, or for its recording if that is unknown.

        Raises:
            DataError: Too many recordings are unreadable.
        """
        windows: list[Samples] = []
        speaker_ids: list[int] = []
        bounds = 0, self.sample_count
        for _ in range(len(lengths) + _MAX_FAILED_READS):
            offset = int(rng.integers(*bounds))
            try:
                windows.append(self._read_window(offset, lengths[len(windows)]))
            except AudioError:
                continue
            speaker_ids.append(int(self._speaker_ids[self._find_segment(offset)]))
            if len(windows) == len(lengths):
                return windows, speaker_ids
            if one_speaker:
                bounds = self._find_ring_bounds(offset)
        raise self.unreadable.create_error()

    def sample_window(self, length: int, rng: Generator) -> Samples:
        """Read one window of `length` samples, as `sample_windows` does."""
        return self.sample_windows([length], rng)[0][0]

    def sample_pairs(self, lengths: Sequence[int], rng: Generator) -> list[Samples]:
        """Read two windows from one segment for each of `lengths`, the samples in each window.

        The windows of a pair overlap only if the segment is shorter than both together.

        Raises:
            DataError: Too many recordings are unreadable.
        """
        windows: list[Samples] = []
        for _ in range(len(lengths) + _MAX_FAILED_READS):
            length = lengths[len(windows) // 2]
            index = self._find_segment(int(rng.integers(self.sample_count)))
            start, stop = self._segment_offsets[index : index + 2].tolist()
            offsets = start, max(start, stop - length)
            if (slack := stop - start - 2 * length) > 0:
                first_shift, second_shift = sorted(rng.integers(slack + 1, size=2).tolist())
                offsets = start + first_shift, start + length + second_shift
            try:
                windows += [self._read_window(offset, length) for offset in offsets]
            except AudioError:
                continue
            if len(windows) == 2 * len(lengths):
                return windows
        raise self.unreadable.create_error()

    def stack_windows(self, windows: list[Samples], width: int) -> Tensor:
        """Return a CPU tensor, with one row per window, from which `load_rows` gives samples."""
        return stack_rows(windows, width)

    def load_rows(self, rows: Tensor, width: int) -> Tensor:
        """Map the result of `stack_windows` to zero-padded samples, (windows, `width`)."""
        return rows

    def _find_segment(self, offset: int) -> int:
        return int(np.searchsorted(self._segment_offsets, offset, "right")) - 1

    def _find_ring_bounds(self, offset: int) -> tuple[int, int]:
        index = np.searchsorted(self._ring_offsets, offset, "right")
        return int(self._ring_offsets[index - 1]), int(self._ring_offsets[index])

    def _list_spans(self, offset: int, length: int) -> Iterator[tuple[int, int, int]]:
        """Yield the segment index, start and sample count of each part of a window."""
        ring_start, ring_stop = self._find_ring_bounds(offset)
        while length:
            index = self._find_segment(offset)
            count = min(length, int(self._segment_offsets[index + 1]) - offset)
            yield index, offset - int(self._segment_offsets[index]), count
            length, offset = length - count, offset + count
            if offset == ring_stop:
                offset = ring_start

    def _read_window(self, offset: int, length: int) -> Samples:
        chunks = []
        for index, start, count in self._list_spans(offset, length):
            decode = partial(self._segments.read, index, on_error=self.unreadable.add)
            if self._cache:
                decode_all = partial(decode, 0, MAX_SEGMENT_LENGTH)
                chunks.append(self._cache.read(index, decode_all, start, start + count))
            else:
                chunks.append(decode(start, count))
        return np.concatenate(chunks)


class DeviceWindowSampler(WindowSampler):
    """Samples the windows of `source` from a decoded copy of its audio on `device`.

    A window is only a location until `load_rows`, so a loader reads no files and uses no device.
    """

    def __init__(self, source: WindowSampler, device: torch.device) -> None:
        vars(self).update(vars(source))
        self._samples = torch.zeros(self.sample_count, device=device)
        self._errors: dict[int, AudioError] = {}

        def decode_segment(index: int) -> Samples:
            try:
                return self._segments.read(index, 0, MAX_SEGMENT_LENGTH, self.unreadable.add)
            except AudioError as error:
                self._errors[index] = error
                return np.zeros(0, np.float32)

        offsets = self._segment_offsets[:-1].tolist()
        segments = prefetch(decode_segment, range(len(offsets)), torch.get_num_threads())
        for offset, samples in zip(offsets, segments, strict=True):
            self._samples[offset : offset + len(samples)].copy_(torch.from_numpy(samples))

    def stack_windows(self, windows: list[Samples], width: int) -> Tensor:
        """Return (windows, 4): the ring's start and length, the offset in it, and the length."""
        return torch.from_numpy(np.stack(windows))

    def load_rows(self, rows: Tensor, width: int) -> Tensor:
        ring_starts, ring_lengths, offsets, lengths = rows.split(1, 1)
        positions = torch.arange(width, device=rows.device)
        samples = self._samples[ring_starts + (offsets + positions) % ring_lengths]
        return samples * (positions < lengths)

    def _read_window(self, offset: int, length: int) -> np.ndarray:
        for index, _, _ in self._list_spans(offset, length):
            if index in self._errors:
                raise AudioError(str(self._errors[index]))
        ring_start, ring_stop = self._find_ring_bounds(offset)
        return np.array([ring_start, ring_stop - ring_start, offset - ring_start, length], np.int64)


def create_samplers(
    corpus: Corpus,
    valid: Corpus | None = None,
    min_ring_length: int = 0,
    *,
    keep_units: bool = True,
) -> tuple[WindowSampler, WindowSampler]:
    """Return a training and a validation `WindowSampler`, split by `split_for_pretraining`."""
    unreadable = UnreadableFiles(corpus)
    training, validation = split_for_pretraining(
        corpus, valid, unreadable.add, keep_units=keep_units
    )
    return (
        WindowSampler(training, unreadable, min_ring_length),
        WindowSampler(validation, UnreadableFiles(valid) if valid else unreadable, min_ring_length),
    )


def _assign_ids(speakers: np.ndarray) -> NDArray[np.intp]:
    """Number the distinct speakers in order of first appearance."""
    ids: dict[str | None, int] = {}
    return np.fromiter((ids.setdefault(speaker, len(ids)) for speaker in speakers), np.intp)
