"""The sections `align`, `recognise` and `classify`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import soundfile
from inputs import SYNTHETIC, CorpusSpec, write_chirp_classes
from processes import measure_api, measure_command, measure_self_timed
from suite import NEW_PATH, Row, Suite


def _measure_alignment(suite: Suite, label: str, **options: Any) -> Iterator[Row]:
    paths = sorted(suite.speech.rglob("*.opus"))
    for audio, files in (paths[0], paths[:1]), (suite.speech, paths):
        seconds = sum(soundfile.info(path).duration for path in files)
        case = label + ": {aligned} of {files} utterances aligned"
        yield from suite.measure_both(
            case, seconds, "audio s", "align", audio, out=NEW_PATH, **options
        )


def _measure_inference(
    suite: Suite, command: str, run: Path, *corpora: CorpusSpec
) -> Iterator[Row]:
    """Yield rows for `command` on a short file with a cold cache, and then on each corpus."""
    options, short = {"model": run, "device": suite.device}, CorpusSpec(1, 3)
    suite.clear_graph_cache()
    measurement = measure_command(command, suite.get_corpus(short), **options)
    yield Row(f"{command} {short}, cold cache", measurement, short.total_seconds, "audio s")
    for corpus in short, *corpora:
        case, audio = f"{command} {corpus}", suite.get_corpus(corpus)
        yield from suite.measure_both(
            case, corpus.total_seconds, "audio s", command, audio, **options
        )


def _measure_loaded_model(suite: Suite, loader: str, run: Path, method: str) -> Iterator[Row]:
    """Yield rows for `method` and the stream of the object that `loader` returns, and `export`."""
    long_seconds = max(6, suite.scale_count(300))
    for seconds in 3, long_seconds:
        measurement = measure_self_timed("calls:time_task_method", loader, run, method, seconds)
        yield Row(f"{loader}().{method}, {seconds} s in memory", measurement, seconds, "audio s")
    measurement = measure_self_timed("calls:time_task_stream", loader, run, long_seconds)
    yield Row(f"{loader}().stream, {long_seconds} s", measurement, long_seconds, "audio s")
    out = suite.create_path().with_suffix(".onnx")
    yield Row("export", measure_command("export", model=run, out=out))


def benchmark_align(suite: Suite) -> Iterator[Row]:
    """Yield rows for the English aligner on one file and on a corpus."""
    return _measure_alignment(suite, "pocketsphinx")


def benchmark_recognise(suite: Suite) -> Iterator[Row]:
    """Yield rows for `ctc`, frozen and fine-tuned, and for each use of the recogniser."""
    step_count = 2 + suite.scale_count(30)
    options: dict[str, Any] = {"steps": step_count, "device": suite.device, "wandb": "disabled"}
    for measure, note, extra in (
        (measure_api, ", frozen", {"frozen": True}),
        (measure_command, "", {}),
    ):
        training = measure("ctc", suite.speech, out=(run := suite.create_path()), **options | extra)
        yield Row(f"ctc{note}: {step_count} steps, with validation", training)
        step = training._replace(seconds=1 / training.result["audio_seconds_per_second"])
        yield Row("  one second of audio in a step", step, 1, "audio s")
    corpus = CorpusSpec(suite.scale_count(300), 12)
    hour = CorpusSpec(1, max(60, suite.scale_count(3600)))
    yield from _measure_inference(suite, "transcribe", run, corpus, hour)
    text = SYNTHETIC.parent / "sentences.txt"
    for note, decoding in ("greedy", {"greedy": True}), ("extra text", {"language_model": text}):
        audio = suite.get_corpus(corpus)
        measurement = measure_command(
            "transcribe", audio, model=run, device=suite.device, **decoding
        )
        yield Row(f"transcribe {corpus}, {note}", measurement, corpus.total_seconds, "audio s")
    yield from _measure_alignment(suite, "align --model", model=run, device=suite.device)
    yield from _measure_loaded_model(suite, "load_recogniser", run, "transcribe")


def benchmark_classify(suite: Suite) -> Iterator[Row]:
    """Yield rows for `train-classifier`, for `classify`, and for `detect` beside `extract`."""
    step_count = 2 + suite.scale_count(498)
    options: dict[str, Any] = {"steps": step_count, "device": suite.device, "wandb": "disabled"}
    fine_tuning = {"fine_tune": True, "steps": 2 + suite.scale_count(48)}
    for measure, size, note, extra in (
        (measure_command, 20, "", {}),
        (measure_api, 200, "", {}),
        (measure_api, 20, ", fine-tuned", fine_tuning),
        (measure_command, 100, ", with background", {"background": suite.speech}),
    ):
        clips, run, clip_count = suite.create_path(), suite.create_path(), suite.scale_count(size)
        write_chirp_classes(clips, clip_count := max(5, clip_count))
        training = measure("train-classifier", clips, out=run, **(settings := options | extra))
        case = f"train-classifier{note}: {2 * clip_count} clips, {settings['steps']} steps"
        yield Row(case, training)
    hour = CorpusSpec(1, max(60, suite.scale_count(3600)))
    yield from _measure_inference(suite, "classify", run, CorpusSpec(suite.scale_count(3000), 1))
    yield from _measure_inference(suite, "detect", run, hour)
    for corpus in CorpusSpec(1, 3), hour:  # the first run fills the graph cache
        audio, out = suite.get_corpus(corpus), suite.create_path()
        measurement = measure_command("extract", audio, out=out, device=suite.device)
    yield Row(f"  extract {hour}, for comparison", measurement, hour.total_seconds, "audio s")
    yield from _measure_loaded_model(suite, "load_classifier", run, "predict")
