"""`classify` and `detect`: apply a trained classifier to recordings. Does not import torch."""

import logging
from pathlib import Path
from typing import Any, Literal, get_args

from cpc_audio.audio.decoding import read_header
from cpc_audio.classification.runner import (
    ClassifierRunner,
    Event,
    RecordingScores,
    open_runner,
    validate_threshold,
)
from cpc_audio.corpus.index import index_corpus
from cpc_audio.corpus.recordings import Corpus, Recording
from cpc_audio.corpus.sources import ColumnMapping, Sources
from cpc_audio.errors import AudioError, ConfigError, DataError, StorageError
from cpc_audio.inference.batching import AudioSource
from cpc_audio.labels.tables import write_table
from cpc_audio.runtime.outputs import check_output_path
from cpc_audio.runtime.progress import create_progress_bar
from cpc_audio.runtime.storage import atomic_write

logger = logging.getLogger(__name__)

EventFormat = Literal["raven", "audacity"]
_EVENT_SUFFIXES = {"raven": ".selections.txt", "audacity": ".labels.txt"}
_RAVEN_HEADER = (
    "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)\t"
    "Begin File\tAnnotation\tScore\n"
)


def classify(
    audio: Sources,
    model: Any,
    *,
    out: str | Path | None = None,
    channel: int | None = None,
    column: ColumnMapping = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Classify each recording.

    Args:
        audio: One or more files, directories, lists or tables.
        model: A run directory of `train_classifier`, its weights file, or a `Classifier`.
        out: A CSV file to write the labels and probabilities to.
        channel: The channel to read, counted from 0. By default, the channels are averaged.
        column: Table column mappings, such as `["start=tmin"]`.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.

    Returns:
        `labels`, each recording's class by name (a list if multi-label, and None if a
        detector finds nothing);
        `probabilities`, a map from class to probability for each recording; `classes`; and
        `unreadable`, a message for each skipped recording.

    Raises:
        UserError: The model cannot be loaded, or no recording can be scored.
    """
    runner, corpus = _open_inputs(audio, model, channel, column, device)
    check_output_path(out, "--out", corpus.sources, (r.path for r in corpus.recordings))
    results, problems = _score_corpus(runner, corpus, None)
    class_names, select_labels = (
        runner.output_format.class_names,
        runner.output_format.select_labels,
    )
    labels = {r.id: select_labels(scores.probabilities) for r, scores in results.items()}
    rows = {r.id: scores.probabilities.tolist() for r, scores in results.items()}
    if out:
        body = ([name, join_labels(labels[name]), *row] for name, row in rows.items())
        write_table(Path(out), [["name", "label", *class_names], *body])
    return {
        "labels": labels,
        "probabilities": {
            name: dict(zip(class_names, row, strict=True)) for name, row in rows.items()
        },
        "classes": class_names,
        "unreadable": problems,
    }


def detect(
    audio: Sources,
    model: Any,
    *,
    threshold: float | None = None,
    out: str | Path | None = None,
    format: EventFormat | None = None,
    channel: int | None = None,
    column: ColumnMapping = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Find the events in recordings of any length.

    Args:
        audio: One or more files, directories, lists or tables.
        model: A run of `train_classifier` with `background`, its weights file, or a `Classifier`.
        threshold: The probability that an event must reach. The default is stored in the model.
        out: A directory that receives one annotation file for each recording.
        format: The format of those files: `raven` (the default) or `audacity`.
        channel: The channel to read, counted from 0. By default, the channels are averaged.
        column: Table column mappings, such as `["start=tmin"]`.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.

    Returns:
        `events`, a list of `name`, `start`, `end`, `label` and `score`, with times in seconds from
        the start of the recording; `threshold`; and `unreadable`, a message for each skipped
        recording.

    Raises:
        UserError: The model is not a detector, no recording can be scored, or a file in `out`
            exists with different content.
    """
    if format and (format not in get_args(EventFormat) or not out):
        raise ConfigError(
            f"--format {format} must be raven or audacity, and needs --out DIRECTORY."
        )
    validate_threshold(threshold)
    runner, corpus = _open_inputs(audio, model, channel, column, device)
    runner.output_format.require_detector()
    results, problems = _score_corpus(runner, corpus, threshold)
    if out:
        _write_annotations(Path(out), format or "raven", results)
    return {
        "events": [
            {"name": recording.id, **event._asdict()}
            for recording, scores in results.items()
            for event in scores.events
        ],
        "threshold": threshold or runner.output_format.threshold,
        "unreadable": problems,
    }


def join_labels(labels: str | list[str] | None) -> str:
    """Format a recording's class, or its list of classes, as one table cell."""
    return labels if isinstance(labels, str) else ";".join(labels or ())


def score_recordings(
    runner: ClassifierRunner, recordings: list[Recording], threshold: float | None = None
) -> list[RecordingScores | AudioError | None]:
    """Return the results of `ClassifierRunner.score` in the order of `recordings`."""
    sources = [AudioSource(recording.length, recording.read_blocks()) for recording in recordings]
    results = runner.score(sources, threshold)
    by_index = dict(create_progress_bar("classify", results, total=len(sources), unit="file"))
    return [by_index[index] for index in range(len(sources))]


def _open_inputs(
    audio: Sources, model: Any, channel: int | None, column: ColumnMapping, device: str
) -> tuple[ClassifierRunner, Corpus]:
    is_loaded = hasattr(model, "output_format")
    runner = model.create_runner() if is_loaded else open_runner(model, device)
    corpus = index_corpus(
        audio, channel=channel, column=column, sample_rate=runner.backend.sample_rate
    )
    corpus.check_names("result")
    return runner, corpus


def _score_corpus(
    runner: ClassifierRunner, corpus: Corpus, threshold: float | None
) -> tuple[dict[Recording, RecordingScores], list[str]]:
    recordings, problems, results = list(corpus.recordings), list(corpus.unreadable.values()), {}
    for recording, result in zip(
        recordings, score_recordings(runner, recordings, threshold), strict=True
    ):
        if isinstance(result, RecordingScores):
            results[recording] = result
        else:
            problems.append(str(result or f"{recording} is shorter than one frame."))
    if not results:
        raise DataError("\n".join(problems))
    for problem in problems:
        logger.warning(f"Skipped a file. {problem}")
    return results, problems


def _write_annotations(
    directory: Path, event_format: EventFormat, results: dict[Recording, RecordingScores]
) -> None:
    contents = {
        directory / (recording.id + _EVENT_SUFFIXES[event_format]): _format_events(
            recording, scores.events, event_format
        ).encode()
        for recording, scores in results.items()
    }
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:  # it may have been corrected by hand
            raise StorageError(f"{path} exists with different content. Choose another --out.")
    for path, content in contents.items():
        with atomic_write(path) as file:
            file.write(content)


def _format_events(recording: Recording, events: list[Event], event_format: EventFormat) -> str:
    """Format a table that opens over the audio file, so a segment's times are shifted into it."""
    needs_file_rate = events and (recording.span or event_format == "raven")
    file_rate = read_header(recording.path).rate if needs_file_rate else recording.sample_rate
    offset, lines = recording.span[0] / file_rate if recording.span else 0, []
    for number, (start, end, label, score) in enumerate(events, 1):
        times, label = f"{offset + start:.6f}\t{offset + end:.6f}", " ".join(label.split())
        if event_format == "audacity":
            lines.append(f"{times}\t{label}\n")
        else:
            lines.append(
                f"{number}\tSpectrogram 1\t{max(recording.channel or 0, 0) + 1}\t{times}\t0\t"
                f"{min(file_rate, recording.sample_rate) / 2:g}\t{recording.path.name}\t"
                f"{label}\t{score:.4f}\n"
            )
    return (_RAVEN_HEADER if event_format == "raven" else "") + "".join(lines)
