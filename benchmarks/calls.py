"""Self-timing calls that run in a child process. They use only the documented API."""

import resource
import statistics
import timeit
from collections.abc import Callable

import numpy as np
import torch
from processes import RSS_UNITS_PER_MEGABYTE, read_clock

import cpc_audio

CHUNK_SECONDS = 0.02
_SAMPLE_RATE = 16_000


def _generate_noise(sample_count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(sample_count, np.float32)


def _measure_median_seconds(function: Callable[[], object], repeat_count: int) -> float:
    durations = timeit.repeat(function, timer=read_clock, number=1, repeat=repeat_count + 1)
    return statistics.median(durations[1:])


def time_clip(model_name: str | None, device: str, seconds: int, repeat_count: int) -> float:
    """Return the median seconds of `model.extract` on a clip of `seconds`."""
    model, clip = cpc_audio.load_model(model_name, device), _generate_noise(seconds * _SAMPLE_RATE)
    return _measure_median_seconds(lambda: model.extract(clip), repeat_count)


def time_chunk(model_name: str | None, device: str, rate: int, repeat_count: int) -> float:
    """Return the median seconds that a stream at `rate` takes for one chunk, on one thread."""
    torch.set_num_threads(1)
    stream = cpc_audio.load_model(model_name, device).stream(rate)
    chunk = _generate_noise(round(rate * CHUNK_SECONDS))
    return _measure_median_seconds(lambda: stream.push(chunk), repeat_count)


def time_task_stream(loader: str, run: str, seconds: int) -> float:
    """Return the time to push `seconds` of audio, in chunks, to `cpc_audio.loader(run)`."""
    model = getattr(cpc_audio, loader)(run)
    chunks = _generate_noise(seconds * _SAMPLE_RATE).reshape(-1, int(_SAMPLE_RATE * CHUNK_SECONDS))
    return _measure_median_seconds(lambda: list(map(model.stream(_SAMPLE_RATE).push, chunks)), 1)


def time_task_method(loader: str, run: str, method: str, seconds: int) -> float:
    """Return the seconds of `method` of `cpc_audio.loader(run)` on a waveform of `seconds`."""
    function = getattr(getattr(cpc_audio, loader)(run), method)
    waveform = _generate_noise(seconds * _SAMPLE_RATE)
    return _measure_median_seconds(lambda: function(waveform, _SAMPLE_RATE), 1)


def time_adapter(name: str, clip_count: int) -> float:
    """Return the seconds to pool `clip_count` clips of 1 s with "CPCFeatures" or "hear"."""
    clips = _generate_noise(clip_count * _SAMPLE_RATE).reshape(clip_count, -1)
    if name == "hear":
        arguments = torch.from_numpy(clips), cpc_audio.hear.load_model()
        return _measure_median_seconds(lambda: cpc_audio.hear.get_scene_embeddings(*arguments), 1)
    transformer = cpc_audio.CPCFeatures().fit(list(clips))
    return _measure_median_seconds(lambda: transformer.transform(list(clips)), 1)


def time_energy_method(run: str, method: str, image_count: int) -> float:
    """Return the seconds of an energy model's `sample` or `log_prob` on `image_count` images."""
    model = cpc_audio.load_energy_model(run)
    start_time = read_clock()
    images = model.sample(image_count, seed=0)
    if method == "log_prob":
        start_time = read_clock()
        model.log_prob(images)
    return read_clock() - start_time


def measure_memory_ratio(model_name: str | None, seconds: int) -> float:
    """Return the growth of peak RSS in `model.extract`, divided by the size of its result."""
    model, waveform = cpc_audio.load_model(model_name), _generate_noise(seconds * _SAMPLE_RATE)
    model.extract(waveform[:_SAMPLE_RATE])
    initial_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    features = model.extract(waveform)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_rss
    return growth / RSS_UNITS_PER_MEGABYTE * 2**20 / features.nbytes
