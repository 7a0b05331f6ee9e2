"""The sections `extract`, `sources`, `models` and `stream`, all in fp32."""

import importlib.util
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import flops
import inputs
import textbook
from calls import CHUNK_SECONDS
from inputs import CorpusSpec
from processes import Measurement, measure_api, measure_call, measure_command, measure_self_timed
from suite import Row, Suite

from cpc_audio.frames import SAMPLE_RATE


def _measure_textbook(function: str, *arguments: object, **options: object) -> Measurement:
    return measure_call(f"textbook:{function}", *arguments, **options)


def _measure_extraction(
    suite: Suite,
    case: str,
    corpus: CorpusSpec,
    *,
    source: Path | None = None,
    measure: Callable[..., Measurement] = measure_command,
    baseline: Row | None = None,
    peak_seconds: float | None = None,
    **options: Any,
) -> Row:
    """Measure `extract` on `corpus`, or on `source`, a manifest of it. "{}" in `case` names it."""
    audio, output_directory = source or suite.get_corpus(corpus), suite.create_path()
    measurement = measure("extract", audio, out=output_directory, device=suite.device, **options)
    shutil.rmtree(output_directory)
    seconds = corpus.total_seconds
    return Row(case.format(corpus), measurement, seconds, "audio s", baseline, peak_seconds)


def _measure_cold_cache(suite: Suite, model: str) -> Row:
    """Measure the first run of `model`, which exports the ONNX graph that later runs load."""
    suite.clear_graph_cache()
    return _measure_extraction(suite, f"{model}: {{}}, cold cache", CorpusSpec(1, 3), model=model)


def benchmark_extract(suite: Suite) -> Iterator[Row]:
    """Yield rows for the pretrained models, on files and on a clip in memory."""
    name, config = textbook.MODEL_NAME, textbook.load_config()
    peak_seconds = flops.count_extraction_flops(config) / suite.peak_flops["fp32"]

    def measure_row(
        measure: Callable[..., Measurement], corpus: CorpusSpec, baseline: Row | None = None
    ) -> Row:
        options: dict[str, Any] = {} if measure is _measure_textbook else {"model": name}
        case = options.get("model", "textbook") + ": {}"
        return _measure_extraction(
            suite,
            case,
            corpus,
            measure=measure,
            baseline=baseline,
            peak_seconds=peak_seconds,
            **options,
        )

    default_corpus = CorpusSpec(suite.scale_count(300), 12)
    long_seconds = max(60, suite.scale_count(3600))
    yield _measure_cold_cache(suite, name)
    for corpus in (
        CorpusSpec(1, 3),
        default_corpus,
        CorpusSpec(suite.scale_count(3000), 1),
        CorpusSpec(suite.scale_count(100), 12, 44_100),
    ):
        yield (baseline := measure_row(_measure_textbook, corpus))
        yield measure_row(measure_api, corpus, baseline)
        yield measure_row(measure_command, corpus)  # no ratio: the baseline excludes startup

    case, arguments = "3 s in memory", (suite.device, 3, suite.scale_count(50))
    measurement = measure_self_timed("textbook:time_clip", *arguments)
    yield (baseline := Row(f"textbook: {case}", measurement, 3, "audio s"))
    measurement = measure_self_timed("calls:time_clip", name, *arguments)
    yield Row(f"{name}: {case}", measurement, 3, "audio s", baseline)

    for model in "shipped", "offline":
        yield _measure_cold_cache(suite, model)
        for corpus in CorpusSpec(1, 3), default_corpus, CorpusSpec(1, long_seconds):
            yield _measure_extraction(suite, model + ": {}", corpus, model=model)
        measurement = measure_self_timed("calls:time_clip", model, *arguments)
        yield Row(f"{model}: {case}", measurement, 3, "audio s")
    ultrasound = CorpusSpec(suite.scale_count(30), 5, 192_000)
    yield _measure_extraction(suite, "shipped: {}, not resampled", ultrasound, sample_rate=192_000)


def benchmark_sources(suite: Suite) -> Iterator[Row]:
    """Yield rows for the default model on other audio formats, and on manifests."""
    yield _measure_cold_cache(suite, "shipped")
    file_count, seconds = suite.scale_count(100), max(60, suite.scale_count(1200))
    for suffix, rate in ("wav", 16_000), ("mp3", 44_100), ("m4a", 44_100), ("webm", 48_000):
        yield _measure_extraction(suite, "{}", CorpusSpec(file_count, 12, rate, suffix))

    corpus, path_list = CorpusSpec(file_count, 12), suite.create_path().with_suffix(".txt")
    inputs.write_path_list(suite.get_corpus(corpus), path_list)
    yield _measure_extraction(suite, "a list of {}", corpus, source=path_list, measure=measure_api)

    segments = f"its {inputs.SEGMENT_SECONDS} s segments"
    for suffix in "flac", "mp3", "m4a":
        corpus = CorpusSpec(1, seconds, suffix=suffix)
        (path,) = suite.get_corpus(corpus).rglob(f"*.{suffix}")
        yield _measure_extraction(suite, "{}", corpus, source=path)
        inputs.write_segment_table(path, seconds, table := suite.create_path().with_suffix(".csv"))
        yield _measure_extraction(suite, f"  a table of {segments}", corpus, source=table)
        if suffix == "flac":
            inputs.write_kaldi_directory(path, seconds, kaldi := suite.create_path())
            case = f"  a Kaldi directory of {segments}"
            yield _measure_extraction(suite, case, corpus, source=kaldi)


def benchmark_models(suite: Suite) -> Iterator[Row]:
    """Yield rows for other models, layers and output formats, the adapters and `export`."""
    short, corpus = CorpusSpec(1, 3), CorpusSpec(suite.scale_count(100), 12)
    variants: dict[str, dict[str, Any]] = {
        "mfcc": {"model": "mfcc"},
        "logmel": {"model": "logmel"},
        "encoder layer": {"layer": "encoder"},
        **{f"{name} format": {"format": name} for name in ("npy", "pt", "txt", "kaldi")},
    }
    for name, options in variants.items():
        first_run = f"{name}: {{}}, first run"
        yield _measure_extraction(suite, first_run, short, **options)
        yield _measure_extraction(suite, f"{name}: {{}}", corpus, measure=measure_api, **options)
    if importlib.util.find_spec("transformers"):
        measure_call("inputs:write_wav2vec2", checkpoint := suite.create_path())
        for measure, item in (
            (measure_command, short),
            (measure_api, CorpusSpec(suite.scale_count(10), 12)),
        ):
            case = "wav2vec 2.0 base, layer 6: {}"
            yield _measure_extraction(suite, case, item, measure=measure, model=checkpoint, layer=6)
    for name in "CPCFeatures", "hear":
        for clip_count in sorted({1, suite.scale_count(1000)}):
            measurement = measure_self_timed("calls:time_adapter", name, clip_count)
            yield Row(f"{name}: {clip_count:,} x 1 s in memory", measurement, clip_count, "audio s")
    for model in "shipped", "offline":
        out = suite.create_path().with_suffix(".onnx")
        yield Row(f"export {model}", measure_command("export", out=out, model=model))


def benchmark_stream(suite: Suite) -> Iterator[Row]:
    """Yield the latency of one chunk of a stream, at three sample rates."""
    case = f"a chunk of {1000 * CHUNK_SECONDS:g} ms on one thread"
    repeat_count, sample_count = suite.scale_count(1000), round(SAMPLE_RATE * CHUNK_SECONDS)
    chunk = measure_self_timed("textbook:time_chunk", suite.device, sample_count, repeat_count)
    yield (baseline := Row(f"textbook: {case}", chunk, CHUNK_SECONDS, "audio s"))
    for model, rate, reference in (
        (textbook.MODEL_NAME, SAMPLE_RATE, baseline),
        *(("shipped", rate, None) for rate in (SAMPLE_RATE, 44_100, 48_000)),
    ):
        chunk = measure_self_timed("calls:time_chunk", model, suite.device, rate, repeat_count)
        yield Row(
            f"{model}: {case}, {rate / 1000:g} kHz", chunk, CHUNK_SECONDS, "audio s", reference
        )
