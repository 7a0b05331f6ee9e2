"""The `ctc` command: train a recogniser, tune its language model and measure its error rates."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cpc_audio.config import FeatureLayer
from cpc_audio.corpus.index import index_corpus
from cpc_audio.corpus.recordings import Corpus
from cpc_audio.corpus.sources import ColumnMapping, Sources
from cpc_audio.data.windows import UnreadableFiles
from cpc_audio.errors import AudioError, ConfigError
from cpc_audio.models.base import FeatureModel
from cpc_audio.models.cpc import CPC
from cpc_audio.models.loading import load_model
from cpc_audio.recognition.decoding import join_words
from cpc_audio.recognition.language_data import LanguageData
from cpc_audio.recognition.language_model import LanguageModelWeights
from cpc_audio.recognition.recogniser import load_recogniser
from cpc_audio.recognition.scoring import compute_error_rates, decode_all, tune_weights
from cpc_audio.recognition.settings import CTC_PRESETS, create_presets
from cpc_audio.recognition.task import CTCTask
from cpc_audio.recognition.text import NORMALISATION_VERSION
from cpc_audio.recognition.utterances import (
    Utterance,
    UtteranceSplit,
    create_unreadable_test_error,
    split_utterances,
)
from cpc_audio.runtime.distributed import distributed_context, run_on_rank_zero
from cpc_audio.runtime.storage import write_json_lines
from cpc_audio.training.trainer import Trainer

logger = logging.getLogger(__name__)

TEST_TRANSCRIPTS_NAME = "test.jsonl"


@distributed_context()
def ctc(
    audio: Sources,
    out: str | Path,
    *,
    test: Sources | None = None,
    model: str | Path | None = None,
    layer: FeatureLayer | None = None,
    from_scratch: bool | None = None,
    language_model: str | Path | None = None,
    channel: int | None = None,
    column: ColumnMapping = None,
    tier: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a speech recogniser on transcribed audio.

    Args:
        audio: The transcribed training audio.
        out: The run directory.
        test: Transcribed audio that is scored once, after training, and affects no choice.
        model: The feature model, named as for `load_model`. The default is `shipped`.
        layer: With `frozen`, the layer to read: `context` (default), `encoder` or a number.
        from_scratch: Use the model's architecture with random weights.
        language_model: A text file to add to the training transcripts, or an ARPA file.
        channel: The channel to read. By default the channels are averaged.
        column: Table column mappings such as `["start=tmin", "end=to:ms"]`.
        tier: Read segments and their text from this tier of TextGrid or ELAN files.
        options: `frozen`, `symbols`, `language` and the other fields in
            `cpc_audio.recognition.settings`; `steps`, `minutes`, `resume` and so on as for `train`.

    Returns:
        For the test set, `character_error_rate` and `word_error_rate`, or `phone_error_rate`,
        each with an `_interval`. The prefix `greedy_` gives a rate without the language model,
        and `held_out_` a rate on the held-out audio. Also `language_model_weights`,
        `test_sentences_in_language_model` and the counts of excluded utterances.

    Raises:
        UserError: If an argument, the corpus or the run directory is invalid.
    """
    # The model selects the presets, and may itself come from a config file or the resumed run.
    trainer = Trainer(out, kind="ctc", presets=CTC_PRESETS, **options)
    model = trainer.resolve_option("init_from", model) or "shipped"
    from_scratch = bool(trainer.resolve_option("from_scratch", from_scratch))
    feature_model = _load_feature_model(trainer, model, from_scratch)
    presets = create_presets(
        feature_model.frame_rate,
        is_trainable=feature_model.is_trainable,
        is_untrained=from_scratch or model == "untrained",
    )
    trainer = Trainer(out, kind="ctc", presets=presets, init_from=model, **options)
    config, test = trainer.config, trainer.resolve_option("test", test)
    if (
        language_model := trainer.resolve_option("language_model", language_model)
    ) and config.model.frozen:
        raise ConfigError(
            "--frozen measures features with greedy decoding, so it takes no --language-model. "
            "Remove one of the two flags."
        )
    arguments = {"channel": channel, "column": column, "tier": tier}
    corpus_options = {
        name: trainer.resolve_option(name, value) for name, value in arguments.items()
    }
    resumed = trainer.resumed_config
    version = resumed.get("normalisation_version", 1) if resumed else NORMALISATION_VERSION
    layer = trainer.resolve_option("layer", layer)
    layer = feature_model.validate_layer("context" if layer is None else layer)
    if not config.model.frozen and (layer != "context" or feature_model.padding is None):
        raise ConfigError(
            f"--model {model} with --layer {layer} cannot be fine-tuned. Add --frozen."
        )

    def load_corpus(sources: Sources) -> Corpus:
        return run_on_rank_zero(
            lambda: index_corpus(
                sources, infer_tier=True, sample_rate=feature_model.sample_rate, **corpus_options
            )
        )

    corpus, test_corpus = load_corpus(audio), None if test is None else load_corpus(test)
    unreadable = UnreadableFiles(corpus)
    split = run_on_rank_zero(
        lambda: split_utterances(corpus, test_corpus, config.model, feature_model, version=version)
    )
    statistics, language_data = dict(split.statistics), None
    # A run of release 0.3.0 stays greedy unless it is given a language model.
    if language_model or (version > 1 and not config.model.frozen):
        language_data = run_on_rank_zero(lambda: LanguageData(language_model, split.alphabet))
    task = CTCTask(feature_model, layer, split, config, trainer.dtype, unreadable)
    if language_data:
        transcripts = _get_texts(split.training + split.held_out)
        task.language_model = run_on_rank_zero(lambda: language_data.build_model(transcripts))
        statistics["test_sentences_in_language_model"] = run_on_rank_zero(
            lambda: _count_test_sentences(language_data, transcripts, split.test)
        )

    def score_best_model(result: dict[str, Any]) -> dict[str, Any]:
        # The last validation's rates must not appear under the names of the test set's rates.
        for name in [name for name in result if name.endswith("_error_rate")]:
            del result[name]
        return {
            **run_on_rank_zero(
                lambda: _tune_and_score_held_out(trainer, task, split, language_data)
            ),
            **run_on_rank_zero(lambda: _score_test(trainer, split.test)),
            "chosen_step": run_on_rank_zero(lambda: int(task.module.step)),
            "training_utterances": len(split.training),
            "held_out_utterances": len(split.held_out),
            "test_utterances": len(split.test),
            "unreadable_files": unreadable.count_across_ranks(),
            **statistics,
        }

    minutes = sum(u.recording.length for u in split.training) / corpus.sample_rate / 60
    return trainer.fit(
        task,
        data=f"{minutes:.1f} minutes of audio in {len(split.training)} utterances, with "
        f"{len(split.alphabet.symbols)} symbols",
        fixed={
            "transcripts": _compute_split_digest(split),
            "corpus_identity": run_on_rank_zero(lambda: corpus.identity),
            "from_scratch": from_scratch,
            "layer": layer,
            "normalisation_version": version,
        },
        free={
            "corpus": corpus.summary(),
            "audio": [str(path.resolve()) for path in corpus.sources],
            "test": test_corpus and [str(path.resolve()) for path in test_corpus.sources],
            "language_model": language_model and str(Path(language_model).resolve()),
            **corpus_options,
        },
        conclude=score_best_model,
    )


def _get_texts(utterances: Sequence[Utterance]) -> list[str]:
    return [utterance.text for utterance in utterances]


def _load_feature_model(trainer: Trainer, name: str | Path, from_scratch: bool) -> FeatureModel:
    if trainer.run.weights.exists():  # the initial weights are not needed, and may be missing
        return load_recogniser(trainer.run.weights, trainer.device).model
    model = load_model(name, trainer.device)
    if not from_scratch:
        return model
    if not isinstance(model, CPC):
        raise ConfigError(f"--model {name} has no trainable weights. Remove --from-scratch.")
    return CPC(model.config, trainer.config.seed).to(trainer.device)


def _compute_split_digest(split: UtteranceSplit) -> str:
    """Hash the training and held-out utterances, independently of the corpus's location."""
    digest = hashlib.sha256()
    for _, recording, text in split.training + split.held_out:
        segment = recording.id, recording.length, recording.span, recording.channel
        digest.update(ascii((segment, text)).encode())
    return digest.hexdigest()[:16]


def _count_test_sentences(
    data: LanguageData, transcripts: Sequence[str], test: Sequence[Utterance]
) -> int:
    references = _get_texts(test)
    known = data.find_in_text(references, transcripts) | data.find_in_arpa(references)
    if leaked := [utterance for utterance in test if utterance.text in known]:
        logger.warning(
            f"The language model has seen {len(leaked)} of the {len(test)} test sentences, such as "
            f"that of {leaked[0].recording}, so the beam search's error rates are optimistic for "
            "new sentences. Remove them from --language-model and from the training transcripts."
        )
    return len(leaked)


def _tune_and_score_held_out(
    trainer: Trainer, task: CTCTask, split: UtteranceSplit, data: LanguageData | None
) -> dict[str, Any]:
    """Tune the weights with a model that has not seen the held-out transcripts, and save them."""
    alphabet, references = split.alphabet, _get_texts(split.held_out)
    recogniser = task.module.chosen.eval()
    scores, output_rate = task.score_held_out(recogniser), recogniser.output_rate
    hypotheses = greedy = decode_all(scores, alphabet, None, output_rate)
    result: dict[str, Any] = {}
    if data and task.language_model:
        model = data.build_model(_get_texts(split.training), excluded_sentences=set(references))
        known = data.find_in_arpa(references)
        if rows := [row for row, text in enumerate(references) if text not in known]:
            logger.info(f"Tuning the language model's weights on {len(rows)} held-out utterances.")
            examples = [scores[row] for row in rows], [references[row] for row in rows]
            weights = tune_weights(model, *examples, output_rate)
        else:
            weights = LanguageModelWeights()
        if known:
            logger.warning(
                f"The ARPA model has seen {len(known)} of the {len(references)} held-out "
                "transcripts, so tuning skips them. Give --language-model the text instead."
            )
        task.language_model = replace(task.language_model, weights=weights)
        task.save_weights(trainer.run.weights)
        hypotheses = decode_all(scores, alphabet, replace(model, weights=weights), output_rate)
        result["language_model_weights"] = asdict(weights)
    rates = _compute_rates(references, hypotheses, greedy, trainer, with_intervals=False)
    return result | {f"held_out_{name}": rate for name, rate in rates.items()}


def _score_test(trainer: Trainer, test: Sequence[Utterance]) -> dict[str, Any]:
    """Score the saved weights, exactly as `transcribe` runs them."""
    path = trainer.run.path / TEST_TRANSCRIPTS_NAME
    path.unlink(missing_ok=True)  # it would describe the weights from before a resume
    if not test:
        return {}
    runner = load_recogniser(trainer.run.weights, trainer.device).create_runner()
    recordings = [utterance.recording for utterance in test]
    results = runner.decode_recordings(recordings, runner.language_model, None)
    if errors := [str(result) for result in results if isinstance(result, AudioError)]:
        hint = f"{trainer.run.path} is trained: fix the files, then score it by adding --resume."
        raise create_unreadable_test_error(errors, hint)
    texts = [list(map(join_words, result)) for result in results if isinstance(result, list)]
    write_json_lines(
        path,
        (
            {"name": u.recording.id, "reference": u.text, "transcript": text, "greedy": greedy}
            for u, (text, greedy) in zip(test, texts, strict=True)
        ),
    )
    hypotheses, greedy = zip(*texts, strict=True)
    rates = _compute_rates(_get_texts(test), hypotheses, greedy, trainer, with_intervals=True)
    return rates | {"test_transcripts": str(path)}


def _compute_rates(
    references: Sequence[str],
    hypotheses: Sequence[str],
    greedy_hypotheses: Sequence[str],
    trainer: Trainer,
    *,
    with_intervals: bool,
) -> dict[str, Any]:
    kind = trainer.config.model.symbols
    return {
        prefix + name: rate
        for prefix, texts in (("", hypotheses), ("greedy_", greedy_hypotheses))
        for name, rate in compute_error_rates(
            references, texts, kind, with_intervals=with_intervals
        ).items()
    }
