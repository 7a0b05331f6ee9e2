"""`train_classifier`: from labelled clips to a calibrated classifier or detector."""

import logging
from pathlib import Path
from typing import Any

from cpc_audio.classification.classifier import load_classifier
from cpc_audio.classification.dataset import ClipDataset, build_dataset
from cpc_audio.classification.predict import score_recordings
from cpc_audio.classification.scoring import compute_metrics, plot_detection_tradeoff
from cpc_audio.classification.settings import CLASSIFIER_PRESETS
from cpc_audio.classification.task import ClassifierTask
from cpc_audio.config import FeatureLayer
from cpc_audio.corpus.index import index_corpus, warn_about_resampling
from cpc_audio.corpus.recordings import Corpus
from cpc_audio.corpus.sources import ColumnMapping, Sources
from cpc_audio.corpus.speakers import SpeakerLevel
from cpc_audio.errors import AudioError, ConfigError, DataError
from cpc_audio.models.cpc import CPC
from cpc_audio.models.loading import load_model
from cpc_audio.runtime.distributed import require_single_process
from cpc_audio.runtime.plotting import plot_confusion
from cpc_audio.runtime.storage import atomic_write
from cpc_audio.training.trainer import Trainer

logger = logging.getLogger(__name__)


def train_classifier(
    audio: Sources,
    out: str | Path,
    *,
    target: str | None = None,
    test: Sources | None = None,
    background: Sources | None = None,
    model: str | Path | None = None,
    layer: FeatureLayer | None = None,
    sample_rate: int | None = None,
    channel: int | None = None,
    speaker_level: SpeakerLevel = None,
    column: ColumnMapping = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a clip classifier or, with `background`, a sound event detector.

    Args:
        audio: The labelled clips: directories with one subdirectory per class, or tables.
        out: The run directory.
        target: The table column with the labels. `;` separates several labels in one cell.
        test: Labelled clips that are scored after training, and affect nothing else.
        background: Audio that contains none of the classes.
        model: The feature model, named as for `load_model`. The default is `shipped`.
        layer: The layer of the model that the head reads. The default is `context`.
        sample_rate: The rate in Hz at which the model reads audio. The default is the model's.
        channel: The channel to read, counted from 0. By default, the channels are averaged.
        speaker_level: The depth of the speaker directories, if there are any.
        column: Table column mappings, such as `["start=tmin"]`.
        options: `fine_tune`, `steps` or `minutes`, `seed`, the other fields of
            `ClassifierConfig`, and `config`, `resume`, `wandb`, `device` and `precision` as for
            `train`.

    Returns:
        `steps`, `model`, `class_names`, `held_out_by`, clip counts, and `held_out_accuracy`,
        `held_out_precision`, `held_out_recall` and `held_out_confusion`. With test clips, the
        same four without the prefix. For a detector, `threshold`, and the held-out `miss_rate`
        and `false_alarms_per_hour` (per class) at that threshold.

    Raises:
        UserError: A setting or the data is invalid, or `out` cannot be used.
    """
    require_single_process("train-classifier")
    trainer = Trainer(out, kind="classifier", presets=CLASSIFIER_PRESETS, **options)
    name = trainer.resolve_option("init_from", model) or "shipped"
    trainer = Trainer(out, kind="classifier", presets=CLASSIFIER_PRESETS, init_from=name, **options)
    arguments = {"channel": channel, "speaker_level": speaker_level, "column": column}
    corpus_options = {key: trainer.resolve_option(key, value) for key, value in arguments.items()}
    target, layer = (
        trainer.resolve_option("target", target),
        trainer.resolve_option("layer", layer) or "context",
    )
    test, background = (
        trainer.resolve_option("test", test),
        trainer.resolve_option("background", background),
    )
    # After the first checkpoint the initial model is not needed, and may be missing.
    source = trainer.run.weights if trainer.run.weights.exists() else name
    features = load_model(
        source, trainer.device, sample_rate=trainer.resolve_option("sample_rate", sample_rate)
    )
    layer, rate = features.validate_layer(layer), features.sample_rate
    if trainer.config.model.fine_tune and not isinstance(features, CPC):
        raise ConfigError(f"--fine-tune needs a CPC model, and --model {name} is not one.")

    corpus = index_corpus(audio, sample_rate=rate, **corpus_options)
    if target is None and corpus.speaker_ambiguity:
        if len(corpus.sources) > 1:
            raise DataError(corpus.speaker_ambiguity)
        # The first directory level holds the classes, so the second holds speakers or sessions.
        nested_options: dict[str, Any] = corpus_options | {"speaker_level": 2}
        corpus = index_corpus(audio, sample_rate=rate, **nested_options)
    test_corpus = index_corpus(test, sample_rate=rate, **corpus_options) if test else None
    background_corpus = None
    if background:
        background_corpus = index_corpus(
            background, sample_rate=rate, channel=corpus_options["channel"]
        )
    warn_about_resampling(corpus)
    dataset = build_dataset(
        corpus,
        test_corpus,
        background_corpus,
        target,
        features,
        # Members share a fine-tuned model, so no member could be independent of its fold.
        single_fold=trainer.config.model.fine_tune,
        out=Path(out),
    )
    task = ClassifierTask(features, layer, dataset, trainer.config, trainer.dtype)
    return trainer.fit(
        task,
        data=f"{len(dataset.clips)} clips of {len(dataset.class_names)} classes",
        fixed={
            "corpus_identity": corpus.identity,
            "dataset_digest": dataset.compute_digest(),
            "background_identity": background_corpus and background_corpus.identity,
            "target": target,
            "layer": layer,
            "sample_rate": rate,
        },
        free={
            "audio": _get_source_paths(corpus),
            "test": _get_source_paths(test_corpus),
            "background": _get_source_paths(background_corpus),
            **corpus_options,
        },
        conclude=lambda _: _evaluate_run(trainer, task, dataset),
    )


def _get_source_paths(corpus: Corpus | None) -> list[str] | None:
    return [str(source.resolve()) for source in corpus.sources] if corpus else None


def _evaluate_run(trainer: Trainer, task: ClassifierTask, dataset: ClipDataset) -> dict[str, Any]:
    """Compute the held-out and test metrics, and write the plots."""
    output_format, classes, held_out = task.module.output_format, dataset.class_names, task.held_out

    metrics = task.compute_held_out_metrics()
    result = {f"held_out_{key}": value for key, value in metrics.items()} | {
        "class_names": classes,
        "held_out_by": dataset.held_out_by,
        "clips": len(dataset.clips),
        "held_out_clips": len(held_out.clip_targets),
        "test_clips": len(dataset.test_clips),
        "skipped_clips": dataset.skipped_count,
    }
    plots = {}
    if threshold := output_format.threshold:
        probabilities = output_format.compute_probabilities(held_out.clip_logits)
        positives, hours = probabilities[held_out.clip_targets], held_out.class_hours
        peaks = output_format.compute_probabilities(held_out.peak_logits)
        plots["detection"] = plot_detection_tradeoff(positives, peaks, hours, threshold)
        result |= {
            "threshold": threshold,
            "miss_rate": float((positives < threshold).mean()),
            "false_alarms_per_hour": float((peaks >= threshold).sum() / hours),
            "held_out_background_hours": hours / len(classes),
        }
    if dataset.test_clips:
        runner = load_classifier(trainer.run.weights, trainer.device).create_runner()
        predictions: list[list[str]] = []
        for clip, scores in zip(
            dataset.test_clips, score_recordings(runner, dataset.test_clips), strict=True
        ):
            if scores is None or isinstance(scores, AudioError):
                logger.warning(
                    f"{scores or f'{clip} is shorter than one frame.'} It counts as an error."
                )
                predictions.append([])
            else:
                predictions.append(output_format.list_labels(scores.probabilities))
        if unseen := sorted({label for row in dataset.test_labels for label in row} - set(classes)):
            logger.warning(
                f"The test labels {', '.join(unseen)} were never seen in training. Their clips "
                "count as errors."
            )
        metrics = compute_metrics(dataset.test_labels, predictions, classes)
        result |= metrics | {"unseen_labels": unseen}
    plots["confusion"] = plot_confusion(metrics["confusion"], classes)
    for name, png in plots.items():
        with atomic_write(trainer.run.path / "pictures" / f"{name}.png") as file:
            file.write(png)
    return result
