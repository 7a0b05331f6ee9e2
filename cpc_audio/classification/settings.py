"""The configuration of `train-classifier`. Importing it does not load torch."""

from dataclasses import dataclass
from typing import ClassVar

from cpc_audio.config.fields import Settings, setting
from cpc_audio.config.run import CORPUS_OPTIONS, Budget, OptimiserConfig, OptionTypes, RunConfig


@dataclass(frozen=True)
class HeadConfig(Settings):
    """The head, and whether the feature model is trained with it. Weights files store it."""

    fine_tune: bool = setting(False, "train the feature model as well as the head")
    model_rate: float = setting(0.05, "learning rate multiplier of the feature model")
    head_width: int = setting(64, "channels of the head's convolutions")
    stride: int = setting(5, "feature frames averaged into one output step")
    dropout: float = setting(0.2, "dropout probability in the head")
    # The default applies to stored heads that lack this setting. The preset overrides it.
    template_states: int = setting(0, "maximum number of states in a class's template; 0 for none")

    def __post_init__(self) -> None:
        self.require_positive("model_rate")
        self.require("head_width", 1 <= self.head_width <= 4096, "1 to 4096")
        self.require("stride", 1 <= self.stride <= 100, "1 to 100")
        self.require("dropout", 0 <= self.dropout < 1, "0 or more, and below 1")
        self.require(
            "template_states",
            self.template_states in (0, *range(3, 100, 2)),
            "0, or odd and 3 to 99",
        )


@dataclass(frozen=True)
class ClipBatchConfig(Settings):
    """The size and augmentation of a training batch."""

    batch_size: int = setting(32, "clips per step; a detector adds as many negatives")
    speed_change: float = setting(0.1, "speed perturbation: factors from exp(-X) to exp(X)")
    equaliser_db: float = setting(4.0, "standard deviation of a random equaliser, in dB")
    harsh_share: float = setting(
        0.25, "probability of acoustic augmentation (noise, reverberation, band-pass)"
    )

    def __post_init__(self) -> None:
        self.require_positive("batch_size")
        self.require_fraction("speed_change", "harsh_share")
        self.require("equaliser_db", 0 <= self.equaliser_db <= 40, "0 to 40")


@dataclass(frozen=True)
class ClassifierConfig(RunConfig):
    """The configuration of a classifier run."""

    command = "train-classifier"
    options: ClassVar[OptionTypes] = {
        "target": (str,),
        "test": (str, list),
        "background": (str, list),
        "layer": (str, int),
        "sample_rate": (int,),
        "speaker_level": (int, str),
        **CORPUS_OPTIONS,
    }
    model: HeadConfig
    batch: ClipBatchConfig


CLASSIFIER_PRESETS = {
    "default": ClassifierConfig(
        HeadConfig(template_states=21),
        ClipBatchConfig(),
        OptimiserConfig(optimiser="adam", learning_rate=5e-3, weight_decay=0.05, warmup_share=0.05),
        Budget(steps=300),
    )
}
