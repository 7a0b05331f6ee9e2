"""Batched, chunked inference over many recordings. Does not import torch.

The GRU is sequential in time, so throughput comes from batching recordings of similar length.
"""

import math
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import batched, chain
from typing import Any, NamedTuple

import numpy as np

from cpc_audio.audio.resampling import Samples, compute_resampled_length, resample_blocks
from cpc_audio.audio.samples import trim_zero_padding
from cpc_audio.errors import AudioError
from cpc_audio.inference import framing
from cpc_audio.inference.backend import InferenceBackend
from cpc_audio.runtime.prefetch import count_cores, read_ahead

BATCH_SIZE = 32
MIN_THREADED_SAMPLE_COUNT = 240_000  # less audio finishes before threads repay their startup
_MAX_OPEN_RECORDINGS = 64  # each may use three file descriptors, and macOS allows 256
_MAX_THREAD_COUNT = 8  # more threads would make the batches too small
_QUEUE_SIZE_PER_THREAD = 16  # a recogniser consumes chunks in bursts


class AudioSource(NamedTuple):
    """One lazily read mono recording at the model's sample rate.

    Attributes:
        length: Sample count, used to batch recordings of similar length.
        blocks: Consecutive arrays of samples. Iteration may raise `AudioError`.
    """

    length: int
    blocks: Iterable[Samples]


class Chunk(NamedTuple):
    """Describes consecutive frames of one recording.

    Attributes:
        source_index: Index of the recording in `sources`.
        frame_count: Number of frames, possibly 0.
        is_last: Whether this chunk ends the recording.
        error: The decoding error that ended the recording, if any.
    """

    source_index: int
    frame_count: int
    is_last: bool
    error: AudioError | None = None


_Batch = tuple[list[Chunk], Any]
"""Chunks with their samples, prepared inputs or features, depending on the pipeline stage."""


def create_resampled_source(
    backend: InferenceBackend,
    blocks: Iterable[Samples],
    sample_count: int,
    rate: int,
    *,
    trim: bool = False,
) -> AudioSource:
    """Wrap mono audio at any sample rate as an `AudioSource`.

    Args:
        backend: The backend whose sample rate the audio is resampled to.
        blocks: Consecutive arrays of samples.
        sample_count: Total length of `blocks`.
        rate: Sample rate of `blocks` in Hz.
        trim: Whether to remove leading and trailing zeros. This precedes resampling, so that the
            number of zeros does not change the resampler's phase.
    """
    if trim:
        frame_size = backend.hop + (backend.margins[1] if backend.padding is None else 0)
        blocks = trim_zero_padding(blocks, math.ceil(frame_size * rate / backend.sample_rate))
    length = compute_resampled_length(sample_count, rate, backend.sample_rate)
    return AudioSource(length, resample_blocks(blocks, rate, backend.sample_rate))


def run_steps(
    backend: InferenceBackend, sources: Sequence[AudioSource]
) -> Generator[tuple[Chunk, Samples]]:
    """Compute the features of `sources` with `backend`, in bounded memory.

    Yields:
        Each chunk with its float32 features, shape (frame_count, dims). The chunks of one
        recording are in order, and those of different recordings are interleaved.
    """
    with closing(_run_batches(backend, sources)) as batches:
        for chunks, features in batches:
            for chunk, rows in zip(chunks, features, strict=True):
                yield chunk, rows[: chunk.frame_count]


def pool_features(
    backend: InferenceBackend, sources: Sequence[AudioSource]
) -> tuple[Samples, Samples, np.ndarray]:
    """Compute statistics over time of the features of each of `sources`.

    Returns:
        The mean and the standard deviation, each of shape (sources, dims), and the frame counts.

    Raises:
        AudioError: A recording cannot be decoded.
    """
    sums, frame_counts = np.zeros((2, len(sources), backend.dims)), np.zeros(len(sources), int)
    for chunk, features in run_steps(backend, sources):
        if chunk.error:
            raise chunk.error
        upcast = features.astype(np.float64)
        sums[:, chunk.source_index] += upcast.sum(0), np.square(upcast).sum(0)
        frame_counts[chunk.source_index] += chunk.frame_count
    mean, mean_square = sums / frame_counts.clip(1)[:, None]
    std = np.sqrt((mean_square - mean**2).clip(0))
    return mean.astype(np.float32), std.astype(np.float32), frame_counts


def _run_batches(backend: InferenceBackend, sources: Sequence[AudioSource]) -> Generator[_Batch]:
    is_short = sum(source.length for source in sources) <= MIN_THREADED_SAMPLE_COUNT
    thread_count = min(backend.get_thread_count(), _MAX_THREAD_COUNT, len(sources))
    thread_count = 1 if is_short else thread_count
    batch_size = _MAX_OPEN_RECORDINGS // thread_count
    batch_size = batch_size if backend.is_accelerated else min(BATCH_SIZE, batch_size)
    batch_size = min(batch_size, math.ceil(len(sources) / thread_count)) or 1
    if backend.padding is None:  # padding to a common length would change the features
        batch_size = 1
    indices = sorted(range(len(sources)), key=lambda index: -sources[index].length)
    decoders = ThreadPoolExecutor(min(count_cores(), _MAX_THREAD_COUNT))  # started on first use
    map_readers = decoders.map if backend.is_accelerated and not is_short else map
    groups = (
        _read_batches(backend, sources, group, map_readers)
        for group in batched(indices, batch_size)
    )
    if thread_count > 1:  # each thread runs all three stages on its groups
        pipelines = (_step_batches(backend, _prepare_batches(backend, group)) for group in groups)
        yield from _interleave(pipelines, thread_count)
    elif is_short:
        yield from _step_batches(backend, _prepare_batches(backend, chain.from_iterable(groups)))
    else:  # one thread for each stage
        with (
            decoders,
            closing(read_ahead(chain.from_iterable(groups))) as decoded,
            closing(read_ahead(_prepare_batches(backend, decoded))) as prepared,
        ):
            yield from _step_batches(backend, prepared)


def _read_batches(
    backend: InferenceBackend,
    sources: Sequence[AudioSource],
    indices: Sequence[int],
    map_readers: Callable[..., Iterator[tuple[Chunk, Samples]]],
) -> Iterator[_Batch]:
    """Yield zero-padded batches. Finished recordings drop out, and the others keep their order."""
    readers = [(index, iter(sources[index].blocks), backend.create_framer()) for index in indices]
    while readers:
        max_frame_count = min(framing.MAX_CHUNK_FRAMES, backend.max_batch_frames // len(readers))
        read_chunk = partial(_read_chunk, backend.round_down_to_blocks(max_frame_count))
        chunks, rows = zip(*map_readers(read_chunk, *zip(*readers, strict=True)), strict=True)
        samples = np.zeros((len(rows), max(map(len, rows))), np.float32)
        for padded_row, row in zip(samples, rows, strict=True):
            padded_row[: len(row)] = row
        yield list(chunks), samples
        readers = [readers[row] for row, chunk in enumerate(chunks) if not chunk.is_last]


def _read_chunk(
    max_frame_count: int, index: int, blocks: Iterator[Samples], framer: framing.Framer
) -> tuple[Chunk, Samples]:
    empty = np.empty(0, np.float32)
    try:
        while framer.ready_frame_count < max_frame_count and not framer.is_closed:
            block = next(blocks, None)
            framer.close() if block is None else framer.push(block)
    except AudioError as error:
        return Chunk(index, 0, is_last=True, error=error), empty
    is_last = framer.is_closed and framer.ready_frame_count <= max_frame_count
    frame_count = min(max_frame_count, framer.ready_frame_count)
    return Chunk(index, frame_count, is_last), framer.take(frame_count) if frame_count else empty


def _prepare_batches(backend: InferenceBackend, batches: Iterator[_Batch]) -> Iterator[_Batch]:
    for chunks, samples in batches:
        yield chunks, backend.prepare(samples) if samples.size else None


def _step_batches(backend: InferenceBackend, batches: Iterator[_Batch]) -> Generator[_Batch]:
    state = None
    for chunks, prepared in batches:
        if prepared is None:
            features = np.empty((len(chunks), 0, backend.dims), np.float32)
        else:
            features, state = backend.step(prepared, state)
        yield chunks, features
        active_rows = [row for row, chunk in enumerate(chunks) if not chunk.is_last]
        state = state[:, active_rows] if active_rows and state is not None else None


def _interleave(generators: Iterable[Generator[_Batch]], thread_count: int) -> Generator[_Batch]:
    """Run `generators` on a thread pool, and yield their items in order of completion."""
    results: queue.SimpleQueue[Any] = queue.SimpleQueue()
    free_slots = threading.Semaphore(_QUEUE_SIZE_PER_THREAD * thread_count)
    stop_event = threading.Event()

    def enqueue_items(generator: Generator[_Batch]) -> None:
        with closing(generator):
            for item in generator:
                free_slots.acquire()
                if stop_event.is_set():
                    return
                results.put(item)

    pool, pending_count = ThreadPoolExecutor(thread_count), 0
    try:
        for generator in generators:
            pool.submit(enqueue_items, generator).add_done_callback(results.put)
            pending_count += 1
        while pending_count:
            if isinstance(item := results.get(), Future):
                item.result()
                pending_count -= 1
            else:
                free_slots.release()
                yield item
    finally:
        stop_event.set()
        pool.shutdown(wait=False, cancel_futures=True)
        free_slots.release(thread_count)
        pool.shutdown()
