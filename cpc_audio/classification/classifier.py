"""`Classifier`: a feature model and a head, with prediction, streaming, export and storage."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cpc_audio.audio.resampling import Samples
from cpc_audio.classification.head import ClassifierHead
from cpc_audio.classification.runner import (
    ClassifierRunner,
    Event,
    OutputFormat,
    RecordingScores,
    ScoreAccumulator,
)
from cpc_audio.classification.settings import HeadConfig
from cpc_audio.config import FeatureLayer
from cpc_audio.corpus.index import index_corpus
from cpc_audio.errors import AudioError, DataError
from cpc_audio.features.export import export_model_with_head
from cpc_audio.inference.batching import AudioSource
from cpc_audio.inference.heads import HeadStream, ModelWithHead
from cpc_audio.inference.torch_backend import exact_fp32
from cpc_audio.inference.waveforms import create_source, is_waveform_list
from cpc_audio.models.base import FeatureModel, InputRate
from cpc_audio.models.loading import CLASSIFIER_KIND, load_model_with_head, save_model_with_head
from cpc_audio.runtime.device import choose_device
from cpc_audio.runtime.tensorfile import wrap_load_errors


class Classifier(nn.Module):
    """A clip classifier or, if it was trained with background audio, a sound event detector.

    Args:
        model: The feature model.
        layer: The layer of `model` that the head reads.
        config: The head's settings.
        output_format: The classes, and how to interpret the logits.
        member_count: The size of the head's ensemble.
    """

    def __init__(
        self,
        model: FeatureModel,
        layer: FeatureLayer,
        config: HeadConfig,
        output_format: OutputFormat,
        member_count: int,
    ) -> None:
        super().__init__()
        self.model, self.layer, self.config = model, layer, config
        self.output_format, class_count = output_format, len(output_format.class_names)
        self.head = ClassifierHead(
            config,
            model.dims(layer),
            class_count,
            member_count,
            is_detector=self.threshold is not None,
        ).eval()

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the probabilities."""
        return self.output_format.class_names

    @property
    def threshold(self) -> float | None:
        """A detector's default probability threshold, or None for a clip classifier."""
        return self.output_format.threshold

    def predict_proba(self, audio: Any, rate: InputRate = "model") -> np.ndarray:
        """Compute class probabilities.

        Args:
            audio: A file path or a waveform as for `FeatureModel.extract`, or a list of either.
            rate: The sample rate of waveforms in Hz. The default is the model's.

        Returns:
            (classes,) for one recording, or (recordings, classes) for a list.

        Raises:
            DataError: A recording is invalid, unreadable or shorter than one frame.
        """
        is_list, results = self._score_audio(audio, rate)
        rows = np.array([result.probabilities for result in results], np.float32)
        return rows.reshape(-1, len(self.classes)) if is_list else rows[0]

    def predict(self, audio: Any, rate: InputRate = "model") -> Any:
        """Return the most probable class of `audio`, or a list of them for a list of recordings.

        A multi-label classifier gives each recording a list of classes, and a detector gives None
        if no class reaches its threshold. See `predict_proba` for the arguments and errors.
        """
        probabilities, select = self.predict_proba(audio, rate), self.output_format.select_labels
        return (
            select(probabilities) if probabilities.ndim == 1 else list(map(select, probabilities))
        )

    def detect(self, audio: Any, rate: InputRate = "model", threshold: float | None = None) -> Any:
        """Return the list of `Event`s in `audio`, or one such list per recording for a list.

        `threshold` overrides the default. See `predict_proba` for the other arguments.

        Raises:
            ModelError: The classifier was trained without background audio.
        """
        self.output_format.require_detector()
        is_list, results = self._score_audio(audio, rate, threshold)
        return [result.events for result in results] if is_list else results[0].events

    def stream(self, rate: InputRate = "model", threshold: float | None = None) -> "EventStream":
        """Start scoring live audio at `rate` Hz. `threshold` overrides a detector's default.

        Raises:
            ModelError: The feature model is not causal.
        """
        return EventStream(self, self.model.resolve_rate(rate), threshold)

    def export(self, out: str | Path) -> dict[str, Any]:
        """Write one ONNX graph from `samples`, (batch, samples), to class probabilities.

        Its outputs are `probabilities`, (batch, classes), and `step_probabilities`, (batch, steps,
        classes). Its metadata holds the fields of `OutputFormat`.

        Returns:
            `path`, `largest_error` against PyTorch, and the metadata.

        Raises:
            ModelError: The model cannot be exported, or the graph does not match PyTorch.
        """
        return export_model_with_head(
            out,
            self.model,
            _ProbabilityHead(self.head, self.output_format),
            output_names=["probabilities", "step_probabilities"],
            metadata=asdict(self.output_format),
            layer=self.layer,
        )

    def save(self, path: str | Path) -> None:
        """Write the feature model and the head to one file, which `load_classifier` reads."""
        save_model_with_head(
            Path(path),
            CLASSIFIER_KIND,
            self.model,
            self.state_dict(),
            layer=self.layer,
            head=asdict(self.config),
            output_format=asdict(self.output_format),
        )

    def create_runner(self) -> ClassifierRunner:
        """Return a runner that uses the current weights, with the head in PyTorch."""
        head = self.head

        def run_head(features: Samples) -> Samples:
            with torch.no_grad(), exact_fp32(head.mean.device):
                return head(torch.from_numpy(features).to(head.mean.device)).cpu().numpy()

        metadata = {
            "output_format": asdict(self.output_format),
            "padding_frame": head.mean.tolist(),
            "context_frames": head.context_steps * head.stride,
            "stride": head.stride,
        }
        return ClassifierRunner(
            ModelWithHead(self.model.get_backend(self.layer), run_head, metadata)
        )

    def _score_audio(
        self, audio: Any, rate: InputRate, threshold: float | None = None
    ) -> tuple[bool, list[RecordingScores]]:
        runner, sources = self.create_runner(), []
        is_sequence = isinstance(audio, list | tuple)
        is_list = (is_sequence and all(map(_is_path, audio))) or is_waveform_list(audio)
        for item in audio if is_list else [audio]:
            if not _is_path(item):
                sources.append(create_source(runner.backend, item, self.model.resolve_rate(rate)))
                continue
            corpus = index_corpus(item, sample_rate=self.model.sample_rate)
            if corpus.unreadable or len(corpus.recordings) != 1:
                hint = f"{item} is not a single recording. Use `cpc_audio.classify` for a corpus."
                raise DataError(next(iter(corpus.unreadable.values()), hint))
            sources.append(
                AudioSource(corpus.recordings[0].length, corpus.recordings[0].read_blocks())
            )
        results = []
        for index, result in sorted(runner.score(sources, threshold), key=lambda pair: pair[0]):
            if result is None or isinstance(result, AudioError):
                raise result or DataError(f"Recording {index} is shorter than one frame.")
            results.append(result)
        return is_list, results


class EventStream:
    """Scores live audio. Chunks of any size give the same results as the whole recording.

    Attributes:
        probabilities: (classes,), as `predict_proba` gives for the audio that has been scored.
        step_probabilities: (steps, classes), for the steps that the last call completed.
    """

    def __init__(self, classifier: Classifier, rate: int, threshold: float | None) -> None:
        self._features = classifier.model.stream(rate, layer=classifier.layer)
        self._runner, self._threshold = classifier.create_runner(), threshold
        self._reset()
        self.probabilities = self._accumulator.probabilities
        self.step_probabilities = np.empty((0, len(self.probabilities)), np.float32)

    @property
    def latency(self) -> float:
        """The seconds of audio after the end of a step that are needed to score it."""
        context_seconds = self._runner.head.context_frames / self._runner.backend.frame_rate
        return self._features.latency + context_seconds

    def push(self, chunk: Any) -> list[Event]:
        """Append a waveform of any length, and return the events that it completes.

        A clip classifier has no events; read `probabilities` instead.
        """
        return self._score_features(self._features.push(chunk), is_last=False)

    def flush(self) -> list[Event]:
        """End the recording and return its remaining events. The next `push` starts a new one."""
        events = self._score_features(self._features.flush(), is_last=True)
        self._reset()
        return events

    def _reset(self) -> None:
        self._head, self._frame_count = HeadStream(self._runner.head), 0
        self._accumulator = ScoreAccumulator(self._runner.output_format, self._threshold)

    def _score_features(self, features: Any, *, is_last: bool) -> list[Event]:
        self._frame_count += len(features)
        logits = self._head.push(torch.as_tensor(features).cpu().numpy(), is_last=is_last)
        duration = self._frame_count / self._runner.backend.frame_rate if is_last else None
        events = self._accumulator.push(logits, duration)
        self.probabilities = self._accumulator.probabilities
        self.step_probabilities = self._runner.output_format.compute_probabilities(logits)
        return events


class _ProbabilityHead(nn.Module):
    """The head and `ScoreAccumulator.probabilities` as one traceable module."""

    def __init__(self, head: ClassifierHead, output_format: OutputFormat) -> None:
        super().__init__()
        self.head, self.is_detector = head, output_format.threshold is not None
        is_independent = self.is_detector or output_format.is_multi_label
        self.activation = nn.Sigmoid() if is_independent else nn.Softmax(-1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.head.score_steps(self.head.pad_steps(self.head.pool_frames(features)))
        pooled = logits.amax(1) if self.is_detector else logits.mean(1)
        return self.activation(pooled), self.activation(logits)


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def load_classifier(model: str | Path, device: str | torch.device = "cpu") -> Classifier:
    """Load the result of `train_classifier`.

    Args:
        model: The run directory, its weights file, or an `hf://` address.
        device: `cpu`, `cuda`, `cuda:N`, `mps` or `auto`.

    Raises:
        UserError: The file is missing or corrupt, or is not a classifier.
    """
    chosen_device = choose_device(device)
    features, tensors, header, path = load_model_with_head(model, CLASSIFIER_KIND)
    with wrap_load_errors(f"{path} does not match this release's classifier", "Upgrade cpc-audio"):
        config, output_format = (
            HeadConfig(**header["head"]),
            OutputFormat(**header["output_format"]),
        )
        member_count = len(tensors["head.weights.0"])
        with torch.device("meta"):  # allocates nothing until the shapes have been checked
            classifier = Classifier(features, header["layer"], config, output_format, member_count)
        head_tensors = {key.removeprefix("head."): tensor for key, tensor in tensors.items()}
        classifier.head.load_state_dict(head_tensors, assign=True)
    return classifier.to(chosen_device)
