"""The configuration and presets of CPC training."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar, Literal, Self

from cpc_audio.config.fields import Settings, setting
from cpc_audio.config.run import CORPUS_OPTIONS, Budget, OptimiserConfig, OptionTypes, RunConfig
from cpc_audio.frames import HOP, SAMPLE_RATE

TRANSFORMER_HEADS = 8
DEFAULT_SPEAKER_WIDTH = 160
_SHORT_RUN_STEPS, _SHORT_RUN_SECONDS = 100, 15


class Negatives(StrEnum):
    """The five negative sampling strategies of the CPC paper."""

    mixed = "mixed"
    same_speaker = "same-speaker"
    mixed_others = "mixed-others"
    same_speaker_others = "same-speaker-others"
    own_window = "own-window"

    @property
    def needs_one_speaker(self) -> bool:
        """Whether all windows of a batch must come from one speaker."""
        return self in (Negatives.same_speaker, Negatives.same_speaker_others)

    @property
    def excludes_own_window(self) -> bool:
        """Whether a window's negatives come only from the other windows."""
        return self in (Negatives.mixed_others, Negatives.same_speaker_others)

    def count_pool_frames(self, window_count: int, frame_count: int) -> int:
        """Return the number of frames in a batch that one window's negatives are sampled from."""
        if self is Negatives.own_window:
            return frame_count
        return (window_count - self.excludes_own_window) * frame_count


@dataclass(frozen=True)
class ModelConfig(Settings):
    """The architecture of a CPC model. It is stored in every weights file."""

    encoder: Literal["level-blind", "cpc-audio", "custom"] = setting(
        "level-blind",
        "level-blind is gain-invariant; cpc-audio matches CPC_audio; custom is a Python module",
    )
    strides: tuple[int, ...] = setting((10, 4, 2, 2), "convolution strides, with a product of 160")
    widths: tuple[int, ...] = setting((48, 96, 128, 128), "output channels of each convolution")
    first_kernel: int = setting(60, "size of the first kernel; the others are twice their stride")
    pre_emphasis: float = setting(1.0, "coefficient of the pre-emphasis filter; 0 disables it")
    context: Literal["gru", "lstm", "custom"] = setting("gru", "type of context network")
    context_width: int = setting(256, "hidden size of the context network")
    context_layers: int = setting(1, "number of layers in the context network")
    directions: int = setting(1, "1 is causal; 2 is bidirectional and cannot stream")
    readout_width: int = setting(
        384, "hidden size of the readout from context to features; 0 omits it unless distilling"
    )
    speaker_width: int = setting(
        0, "hidden size of the speaker network; 0 omits it unless --speaker-share trains one"
    )
    speaker_projection_dims: int = setting(
        0, "speaker dimensions projected from the context; 0 selects 3/8 of them in a new model"
    )
    predictor: Literal["linear", "transformer"] = setting("linear", "type of prediction head")
    score: Literal["cosine", "dot"] = setting("cosine", "similarity of predictions and frames")
    score_width: int = setting(16, "dimension of the scoring space; 0 uses the encoder's width")
    first_step: int = setting(4, "nearest future frame to predict")
    last_step: int = setting(9, "farthest future frame to predict")
    sample_rate: int = setting(SAMPLE_RATE, "rate in Hz that audio is resampled to for the model")

    def __post_init__(self) -> None:
        strides, widths, depth = self.strides, self.widths, len(self.strides)
        self.require_choices()
        self.require("strides", math.prod(strides) == HOP and min(strides) > 1, "factors of 160")
        self.require("widths", len(widths) == depth and min(widths) > 1, f"{depth} numbers above 1")
        self.require("first_kernel", self.first_kernel >= strides[0], "at least the first stride")
        self.require_fraction("pre_emphasis")
        self.require_positive("context_width", "first_step")
        self.require("context_layers", 1 <= self.context_layers <= 64, "1 to 64")
        self.require("directions", self.directions in (1, 2), "1 or 2")
        if self.context == "custom" or self.encoder == "cpc-audio":
            self.require("directions", self.directions == 1, "1 for this encoder and context")
        self.require("sample_rate", 1000 <= self.sample_rate <= 768_000, "1000 to 768000")
        self.require("readout_width", self.readout_width >= 0, "0 or more")
        self.require("speaker_width", self.speaker_width >= 0, "0 or more")
        if self.speaker_width:
            expected = "0 if a module is custom or --context-width is below 8"
            self.require("speaker_width", self.supports_speaker_network, expected)
        dims, limit = self.speaker_projection_dims, max(1, self.context_width // 8 * 2)
        expected = f"an even number from 0 to below {limit}, a quarter of --context-width"
        self.require("speaker_projection_dims", 0 <= dims < limit and dims % 2 == 0, expected)
        self.require("score_width", self.score_width >= 0, "0 or more")
        self.require("last_step", self.first_step <= self.last_step <= 1000, "--first-step to 1000")
        if self.predictor == "transformer":
            width = self.score_width or widths[-1]
            is_valid = self.context_width == width and width % TRANSFORMER_HEADS == 0
            expected = f"the scoring width ({width}) and a multiple of {TRANSFORMER_HEADS}"
            self.require("context_width", is_valid, f"{expected}, for a transformer predictor")

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Build an instance from parsed JSON. Files that predate a field keep their meaning."""
        return super().from_json({"score": "dot", "readout_width": 0} | stored)

    @property
    def is_custom(self) -> bool:
        """Whether the encoder or the context network is a user-defined module."""
        return "custom" in (self.encoder, self.context)

    @property
    def supports_speaker_network(self) -> bool:
        """Whether the features are wide enough, and the state has a known shape."""
        return self.context_width >= 8 and not self.is_custom

    @property
    def speaker_dims(self) -> int:
        """The number of final features that describe the speaker. Without a readout it is 0."""
        return self.context_width // 8 * 2 if self.speaker_width and self.readout_width else 0

    @property
    def speaker_network_dims(self) -> int:
        """The number of `speaker_dims` that the speaker network computes."""
        return self.speaker_dims and self.speaker_dims - self.speaker_projection_dims

    @property
    def steps_ahead(self) -> range:
        """The offsets, in frames, of the future frames that are predicted."""
        return range(self.first_step, self.last_step + 1)


@dataclass(frozen=True)
class BatchConfig(Settings):
    """The size, negative sampling and augmentation of a training batch."""

    batch_size: int = setting(16, "windows per step")
    window_frames: int = setting(128, "frames per window; a frame is 10 ms at 16 kHz")
    negatives: Negatives = setting(Negatives.own_window, "negative sampling strategy")
    negative_count: int = setting(127, "maximum number of negatives per prediction")
    speed_change: float = setting(0.2, "speed perturbation: factors from exp(-X) to exp(X)")
    filter_change: float = setting(0.4, "maximum outer coefficient of a random 3-tap filter")

    def __post_init__(self) -> None:
        self.require("negatives", self.negatives in list(Negatives), " or ".join(Negatives))
        object.__setattr__(self, "negatives", Negatives(self.negatives))
        self.require_positive("batch_size", "window_frames", "negative_count")
        self.require(
            "batch_size", self.candidate_count > 0, f"2 or more for {self.negatives} negatives"
        )
        self.require_fraction("speed_change", "filter_change")

    @property
    def candidate_count(self) -> int:
        """The N of InfoNCE: one positive plus its negatives."""
        pool_size = self.negatives.count_pool_frames(self.batch_size, self.window_frames)
        return min(self.negative_count + 1, pool_size)


@dataclass(frozen=True)
class DistillationConfig(Settings):
    """The stages on augmented audio: predicting clean features, then identifying the speaker."""

    distil_share: float = setting(0.4, "final fraction of the budget, used for distillation")
    speaker_share: float = setting(
        0.2, "final fraction of --distil-share that trains the speaker network instead"
    )
    teacher: str = setting("", "teacher model; by default, the result of the first stage")
    harsh_share: float = setting(
        0.8, "probability of acoustic augmentation (noise, babble, reverberation, band-pass)"
    )
    noise: str = setting("", "noise recordings for augmentation; by default, synthetic noise")

    def __post_init__(self) -> None:
        self.require_fraction("distil_share", "speaker_share", "harsh_share")
        if self.teacher or self.noise:
            self.require("distil_share", self.distil_share > 0, "above 0 for --teacher or --noise")


@dataclass(frozen=True)
class Config(RunConfig):
    """The configuration of a CPC run. The defaults are the `small` preset."""

    command = "train"
    options: ClassVar[OptionTypes] = {
        "valid": (str, list),
        "speaker_level": (int, str),
        **CORPUS_OPTIONS,
    }
    model: ModelConfig = field(default_factory=ModelConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    optimiser: OptimiserConfig = field(default_factory=OptimiserConfig)
    budget: Budget = field(default_factory=lambda: Budget(minutes=10))
    distillation: DistillationConfig = field(default_factory=DistillationConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        is_valid = self.batch.window_frames > self.model.last_step
        self.batch.require("window_frames", is_valid, "above --last-step")

    @property
    def is_short_run(self) -> bool:
        """Whether the budget is too small to relearn a pretrained model's readout."""
        return self.budget.compute_progress(_SHORT_RUN_STEPS, _SHORT_RUN_SECONDS) >= 1

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Build an instance from a parsed config.json. Runs of 0.2.0 have no distillation."""
        return super().from_json({"distillation": {"distil_share": 0.0}} | stored)


_PAPER = Config(
    ModelConfig(
        encoder="level-blind",
        strides=(5, 4, 2, 2, 2),
        widths=(512,) * 5,
        first_kernel=10,
        pre_emphasis=0.0,
        context="gru",
        context_width=256,
        context_layers=1,
        directions=1,
        readout_width=0,
        predictor="linear",
        score="dot",
        score_width=0,
        first_step=1,
        last_step=12,
    ),
    BatchConfig(
        batch_size=8,
        window_frames=128,
        negatives=Negatives.mixed,
        negative_count=128,
        speed_change=0.0,
        filter_change=0.0,
    ),
    OptimiserConfig(
        optimiser="adam",
        learning_rate=2e-4,
        weight_decay=0.0,
        warmup_share=0.0,
        decay_share=0.0,
        gradient_clip=0.0,
    ),
    Budget(steps=300_000),
    distillation=DistillationConfig(distil_share=0.0),
)

PRESETS = {
    "small": Config(),
    "offline": Config().replace_settings(directions=2, readout_width=768, minutes=30),
    "paper": _PAPER,
    # CPC_audio's default network.
    "modified": _PAPER.replace_settings(
        encoder="cpc-audio",
        widths=(256,) * 5,
        context="lstm",
        predictor="transformer",
        negatives=Negatives.same_speaker,
    ),
}
