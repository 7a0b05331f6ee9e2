"""Turning a head's logits into clip probabilities and events. Does not import torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpc_audio.audio.resampling import Samples
from cpc_audio.errors import AudioError, ConfigError, ModelError
from cpc_audio.inference.batching import AudioSource
from cpc_audio.inference.heads import (
    ChunkedHead,
    LoadedHead,
    ModelWithHead,
    open_model_with_head,
    run_head_in_chunks,
)
from cpc_audio.runtime.storage import resolve_weights_path


class Event(NamedTuple):
    """A detected sound: its times in seconds, its class and its highest probability."""

    start: float
    end: float
    label: str
    score: float


@dataclass(frozen=True)
class OutputFormat:
    """How to interpret a head's logits. It is stored with cached and exported graphs.

    Attributes:
        class_names: The class of each output.
        is_multi_label: Whether a clip can have several classes.
        threshold: A detector's default probability threshold, or None for a clip classifier.
        event_seconds: Each class's typical duration, which is the minimum for its events.
        step_seconds: The duration of one output step.
    """

    class_names: list[str]
    is_multi_label: bool
    threshold: float | None
    event_seconds: list[float]
    step_seconds: float

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Map (..., classes) logits to probabilities: independent ones, or else a softmax."""
        if self.is_multi_label or self.threshold is not None:
            return np.exp(-np.logaddexp(0, -logits))
        return np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))

    def require_detector(self) -> None:
        """Raise `ModelError` unless the head was trained to reject background audio."""
        if self.threshold is None:
            raise ModelError(
                "This classifier was trained without --background, so it assigns a class to any "
                "audio and cannot detect events. Use `classify`, or train it with --background."
            )

    def select_labels(self, probabilities: np.ndarray) -> Any:
        """Return the most probable class, or None if it is below a detector's threshold.

        If multi-label, return the list of classes that reach that threshold, or else 0.5.
        """
        if self.is_multi_label:
            indices = np.flatnonzero(probabilities >= (self.threshold or 0.5))
            return [self.class_names[index] for index in indices]
        is_detected = probabilities.max() >= (self.threshold or 0)
        return self.class_names[probabilities.argmax()] if is_detected else None

    def list_labels(self, probabilities: np.ndarray) -> list[str]:
        """Return the result of `select_labels` as a list, which may be empty."""
        labels = self.select_labels(probabilities)
        return [labels] if isinstance(labels, str) else labels or []


def validate_threshold(threshold: float | None) -> None:
    """Raise `ConfigError` unless `threshold` is None, or between 0 and 1."""
    if threshold is not None and not 0 < threshold < 1:
        raise ConfigError(f"--threshold must be above 0 and below 1, but is {threshold}.")


class ScoreAccumulator:
    """Reduces one recording's logits, chunk by chunk, to clip probabilities and events.

    An event is a run of steps whose probability reaches the threshold, with gaps no longer than
    the class's typical duration. A run shorter than that duration is widened about its centre.

    Args:
        output_format: Describes the logits.
        threshold: Overrides a detector's default threshold.

    Raises:
        ConfigError: `threshold` is not between 0 and 1.
    """

    def __init__(self, output_format: OutputFormat, threshold: float | None = None) -> None:
        validate_threshold(threshold)
        self._format, class_count = output_format, len(output_format.class_names)
        self._threshold = output_format.threshold and (threshold or output_format.threshold)
        self._sums, self._maxima = np.zeros(class_count), np.full(class_count, -np.inf)
        self._open_runs: dict[int, tuple[int, int, float]] = {}  # first step, last step, score
        self.step_count = 0

    @property
    def probabilities(self) -> np.ndarray:
        """(classes,), from a detector's maximum or a classifier's mean logit over the steps."""
        if not self.step_count:
            return np.zeros(len(self._sums), np.float32)
        logits = self._maxima if self._threshold else self._sums / self.step_count
        return self._format.compute_probabilities(logits).astype(np.float32)

    def push(self, logits: Samples, duration: float | None = None) -> list[Event]:
        """Consume (steps, classes) logits, and return the events that they complete.

        Args:
            logits: The next steps.
            duration: The recording's length in seconds, if these are its last steps.
        """
        first_step, self.step_count = self.step_count, self.step_count + len(logits)
        self._sums += logits.sum(0, np.float64)
        self._maxima = np.maximum(self._maxima, logits.max(0, initial=-np.inf))
        if not self._threshold:
            return []
        probabilities, runs = self._format.compute_probabilities(logits.astype(np.float64)), []
        for offset, index in np.argwhere(probabilities >= self._threshold).tolist():
            step, score = first_step + offset, float(probabilities[offset, index])
            runs += self._close_runs(step)
            first, _, max_score = self._open_runs.get(index, (step, step, score))
            self._open_runs[index] = first, step, max(max_score, score)
        runs += self._close_runs(self.step_count if duration is None else np.inf)
        return [self._create_event(*run, duration or np.inf) for run in runs]

    def _close_runs(self, next_step: float) -> list[tuple[int, int, int, float]]:
        """Remove and return the runs that `next_step` is too late to extend."""
        step_seconds, closed = self._format.step_seconds, []
        for index, (first, last, score) in list(self._open_runs.items()):
            if (next_step - last - 1) * step_seconds > self._format.event_seconds[index]:
                closed.append((index, first, last, score))
                del self._open_runs[index]
        return closed

    def _create_event(
        self, index: int, first: int, last: int, score: float, duration: float
    ) -> Event:
        start, end = first * self._format.step_seconds, (last + 1) * self._format.step_seconds
        margin = max(0.0, self._format.event_seconds[index] - (end - start)) / 2
        start, end = max(0.0, start - margin), min(duration, end + margin)
        return Event(round(start, 6), round(end, 6), self._format.class_names[index], score)


class RecordingScores(NamedTuple):
    """One recording's class probabilities, (classes,), and its events in order of start time."""

    probabilities: np.ndarray
    events: list[Event]


class ClassifierRunner:
    """Runs a feature model and a classifier head over recordings, in bounded memory.

    Args:
        network: The model and the head, with the metadata of `Classifier.create_runner`.
    """

    def __init__(self, network: ModelWithHead) -> None:
        self.network, self.backend, metadata = network, network.backend, network.metadata
        self.output_format = OutputFormat(**metadata["output_format"])
        self.head = ChunkedHead(
            network.run_head,
            np.array(metadata["padding_frame"], np.float32),
            metadata["context_frames"],
            metadata["stride"],
            len(self.output_format.class_names),
        )

    def score(
        self, sources: Sequence[AudioSource], threshold: float | None = None
    ) -> Iterator[tuple[int, RecordingScores | AudioError | None]]:
        """Yield each source's index and result, in order of completion.

        The result is the decoding error if there is one, and None if there is no complete frame.
        """
        active: dict[int, tuple[ScoreAccumulator, list[Event]]] = {}
        for chunk, logits in run_head_in_chunks(self.backend, self.head, sources):
            if (index := chunk.source_index) not in active:
                active[index] = ScoreAccumulator(self.output_format, threshold), []
            accumulator, events = active[index]
            frame_count = self.backend.count_frames(sources[index].length)
            duration = frame_count / self.backend.frame_rate if chunk.is_last else None
            events += accumulator.push(logits, duration)
            if chunk.is_last:
                del active[index]
                scores = RecordingScores(accumulator.probabilities, sorted(events))
                yield index, chunk.error or (scores if accumulator.step_count else None)


def open_runner(model: str | Path, device: str) -> ClassifierRunner:
    """Return a runner for `load_classifier(model, device)`, from the graph cache if possible."""

    def load() -> LoadedHead:
        from cpc_audio.classification.classifier import load_classifier

        classifier = load_classifier(model, device)
        runner, rng = classifier.create_runner(), np.random.default_rng(0)
        _, mean, context_frames, stride, _ = runner.head
        shapes = [(2 * context_frames + count * stride, len(mean)) for count in (2, 23)]
        examples = [mean + 0.1 * rng.standard_normal(shape, "f4") for shape in shapes]
        return LoadedHead(runner.network, classifier.head, examples)

    weights_path = resolve_weights_path(model)
    return ClassifierRunner(open_model_with_head(weights_path, "classifier", device, load))
