"""`train`: pretrain a CPC model on unlabelled audio."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from cpc_audio.cache.audio import should_cache
from cpc_audio.config import PRESETS, Config, ModelConfig, Precision, WandbMode
from cpc_audio.config.cpc import DEFAULT_SPEAKER_WIDTH
from cpc_audio.corpus.index import index_corpus, warn_about_resampling
from cpc_audio.corpus.recordings import Corpus
from cpc_audio.corpus.sources import ColumnMapping, Sources
from cpc_audio.corpus.speakers import SpeakerLevel
from cpc_audio.data.splits import create_segments
from cpc_audio.data.windows import UnreadableFiles, WindowSampler, create_samplers
from cpc_audio.errors import DataError
from cpc_audio.frames import HOP
from cpc_audio.models.cpc import CPC
from cpc_audio.models.loading import load_network, resolve_permanent_name
from cpc_audio.objectives.task import CHANCE_BOUND, Augment, CPCTask, LossTerm
from cpc_audio.runtime.distributed import distributed_context, run_on_rank_zero
from cpc_audio.training.trainer import Trainer

logger = logging.getLogger(__name__)

_MIN_WINDOW_COUNT = 4
_TYPICAL_STEPS_PER_MINUTE = 1000
_EXPANDABLE_SETTINGS = (  # --init-from allows these to differ from its model's
    "readout_width",
    "speaker_width",
    "speaker_projection_dims",
    "directions",
    "sample_rate",
)


@distributed_context()
def train(
    audio: Sources | Dataset,
    out: str | Path,
    *,
    valid: Sources | Dataset | None = None,
    channel: int | None = None,
    speaker_level: SpeakerLevel = None,
    column: ColumnMapping = None,
    preset: str | None = None,
    config: str | Path | None = None,
    resume: bool = False,
    init_from: str | Path | None = None,
    checkpoint_every: int | None = None,
    wandb: WandbMode | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    losses: Mapping[str, LossTerm] | None = None,
    augment: Augment | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train a CPC model. Under torchrun, every rank calls this and loads its own batches.

    Args:
        audio: One or more files, directories, lists, tables or Kaldi directories, or a map-style
            dataset of waveforms.
        out: The run directory.
        valid: Validation audio, in the same forms. By default, 3% of `audio` is held out.
        channel: The channel to read, counted from 0. By default, the channels are averaged.
        speaker_level: The depth of the speaker directories, if the layout is ambiguous.
        column: Table column mappings, such as `["start=tmin"]` or `{"speaker": "who"}`.
        preset: `small` (the default), `offline`, `paper` or `modified`.
        config: A TOML file of settings, or a run's config.json. Other arguments override it.
        resume: Whether to continue the run in `out`, if there is one, with its stored settings.
        init_from: A model, named as for `load_model`, that supplies the architecture and weights.
        checkpoint_every: Steps between checkpoints. The default is one checkpoint per minute.
        wandb: `auto` (the default) is online when logged in, and offline otherwise.
        device: `auto` (the default), `cpu`, `cuda`, `cuda:N` or `mps`.
        precision: `auto` (the default), `fp32` or `bf16`.
        losses: Terms to add to the objective, keyed by the names to log them under.
        augment: A transform to apply to each training window after the built-in ones.
        settings: `steps` or `minutes`, `seed`, `sample_rate`, and any other field of the groups in
            `cpc_audio.config`. `encoder` and `context` may also be modules.

    Returns:
        `steps`, `seconds`, `audio_seconds_per_second`, the validation `loss`, `bound` and
        `accuracy`, `at_chance`, `unreadable_files` and the `model` path.

    Raises:
        UserError: A setting or the corpus is invalid, `out` cannot be used, or training diverged.
    """
    custom_modules = {
        name: settings.pop(name)
        for name in ("encoder", "context")
        if isinstance(settings.get(name), nn.Module)
    }
    trainer = Trainer(
        out,
        kind="cpc",
        presets=PRESETS,
        load=partial(load_network, **custom_modules),
        may_change=_EXPANDABLE_SETTINGS,
        preset=preset,
        config=config,
        resume=resume,
        init_from=init_from,
        checkpoint_every=checkpoint_every,
        wandb=wandb,
        device=device,
        precision=precision,
        **settings,
    )
    corpus_options = {
        "channel": trainer.resolve_option("channel", channel),
        "speaker_level": trainer.resolve_option("speaker_level", speaker_level),
        "column": trainer.resolve_option("column", column),
    }
    index = partial(_index_once, sample_rate=trainer.config.model.sample_rate)
    corpus, valid = index(audio, **corpus_options), trainer.resolve_option("valid", valid)
    valid_corpus = None if valid is None else index(valid, **corpus_options)
    source, seed = trainer.initial_model, trainer.config.seed
    architecture = _add_readout(trainer.config)
    if not trainer.resumed_config and not custom_modules:
        architecture = _configure_speaker_dims(replace(trainer.config, model=architecture), source)
    elif stored := trainer.resumed_config.get("model"):  # 0 selects the stored value
        names = "speaker_width", "speaker_projection_dims"
        resolved = {name: getattr(architecture, name) or stored.get(name, 0) for name in names}
        architecture = replace(architecture, **resolved)
    model = (
        source.expand_to(architecture, seed)
        if source
        else CPC(architecture, seed, **custom_modules)
    )
    teacher, noise = trainer.config.distillation.teacher, trainer.config.distillation.noise
    trainer.config = replace(trainer.config, model=model.config).replace_settings(
        teacher=teacher and resolve_permanent_name(teacher), noise=noise and Path(noise).resolve()
    )
    noise_corpus = index(noise) if noise else None

    resumed, batch = trainer.resumed_config, trainer.config.batch
    window_length = batch.window_frames * HOP + sum(model.encoder.margins)
    _check_corpus(corpus, trainer.config, window_length)
    # A run from before 0.4.0 must keep the validation split that it started with.
    keep_units = resumed.get("splits_by_unit", not resumed)
    min_ring_length = 0 if batch.negatives.needs_one_speaker else 2 * window_length
    samplers = create_samplers(corpus, valid_corpus, min_ring_length, keep_units=keep_units)
    # A resumed run keeps its choice, because cached and seeked samples can differ slightly.
    uses_cache = bool(resumed.get("keeps_decoded"))
    budget = trainer.config.budget
    step_count = budget.steps or _TYPICAL_STEPS_PER_MINUTE * budget.minutes
    # A dataset's items may differ on every read, so they never recur.
    read_count = step_count * batch.batch_size * window_length if corpus.sources else 0
    if not resumed:
        uses_cache = run_on_rank_zero(lambda: should_cache(samplers[0].sample_count, read_count))
    if uses_cache:
        samplers[0].enable_cache()

    task = CPCTask(
        model,
        samplers,
        trainer.config,
        trainer.device,
        trainer.dtype,
        noise_sampler=_create_noise_sampler(noise_corpus) if noise_corpus else None,
        losses=losses,
        augment=augment,
        may_preload=samplers[0].sample_count <= read_count,
    )
    summary = corpus.summary()
    return trainer.fit(
        task,
        data=f"{float(summary['seconds']) / 60:.1f} minutes of audio in {summary['files']} files",
        fixed={
            "corpus": _summarise_corpus(corpus),
            "validation": valid_corpus and _summarise_corpus(valid_corpus),
            "noises": noise_corpus and _summarise_corpus(noise_corpus),
            "corpus_identity": run_on_rank_zero(lambda: corpus.identity),
            "validation_identity": valid_corpus and run_on_rank_zero(lambda: valid_corpus.identity),
            "losses": sorted(losses or ()) or None,
            "augment": True if augment else None,
        },
        free={
            "corpus": summary,
            "audio": _get_source_paths(corpus),
            "valid": _get_source_paths(valid_corpus),
            "keeps_decoded": uses_cache,
            "splits_by_unit": keep_units,
            **corpus_options,
        },
        conclude=lambda result: {
            "at_chance": result["bound"] < CHANCE_BOUND,
            "unreadable_files": samplers[0].unreadable.count_across_ranks(),
        },
    )


def _index_once(audio: Any, **options: Any) -> Corpus:
    """Index files on rank 0 for all ranks. Each rank indexes its own copy of a dataset."""
    index = partial(index_corpus, audio, **options)
    return index() if isinstance(audio, Dataset) else run_on_rank_zero(index)


def _add_readout(config: Config) -> ModelConfig:
    if config.distillation.distil_share and not config.model.readout_width:
        return replace(config.model, readout_width=Config().model.readout_width)
    return config.model


def _configure_speaker_dims(config: Config, source: CPC | None) -> ModelConfig:
    """Add speaker dimensions if a stage trains them. Without distillation there are none."""
    model, stages = config.model, config.distillation
    source_config = source.config if source else ModelConfig()
    width = model.speaker_width or source_config.speaker_width
    projection_dims = model.speaker_projection_dims or source_config.speaker_projection_dims
    if not (source and config.is_short_run and model.readout_width):
        if not stages.distil_share or not model.supports_speaker_network:
            width = 0
        elif stages.speaker_share and not source_config.speaker_width:
            width = width or DEFAULT_SPEAKER_WIDTH
            projection_dims = projection_dims or model.context_width * 3 // 64 * 2
    return replace(model, speaker_width=width, speaker_projection_dims=width and projection_dims)


def _check_corpus(corpus: Corpus, config: Config, window_length: int) -> None:
    lengths, sample_rate = corpus.recordings.lengths, config.model.sample_rate
    if corpus.unreadable and not len(lengths):
        raise UnreadableFiles(corpus).create_error()
    if lengths.sum() < _MIN_WINDOW_COUNT * window_length:
        raise DataError(
            f"{corpus} holds {lengths.sum() / sample_rate:.1f} s of audio, and training needs at "
            f"least {_MIN_WINDOW_COUNT * window_length / sample_rate:.1f} s. Add more."
        )
    if config.batch.negatives.needs_one_speaker:
        corpus.require_speakers(f"--negatives {config.batch.negatives}")
    warn_about_resampling(corpus)
    if short_count := (lengths < window_length).sum():
        logger.info(
            f"{short_count} of {len(lengths)} files are shorter than a window "
            f"({window_length / sample_rate:.2f} s). They are concatenated with adjacent files."
        )


def _create_noise_sampler(corpus: Corpus) -> WindowSampler:
    unreadable = UnreadableFiles(corpus)
    if not corpus.recordings.lengths.sum():
        raise DataError(f"--noise {corpus} holds no samples. Pass recordings of noise.")
    return WindowSampler(create_segments(corpus.recordings), unreadable)


def _summarise_corpus(corpus: Corpus) -> dict[str, Any]:
    """Return the totals that must not change on resume. The speaker count may."""
    return {name: value for name, value in corpus.summary().items() if name != "speakers"}


def _get_source_paths(corpus: Corpus | None) -> str | list[str] | None:
    paths = [str(source.resolve()) for source in corpus.sources] if corpus else []
    return paths[0] if len(paths) == 1 else paths or None
