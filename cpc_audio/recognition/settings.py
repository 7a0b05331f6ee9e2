"""The configuration of `ctc`. This module does not import torch."""

import re
from dataclasses import dataclass
from typing import ClassVar, Literal

from cpc_audio.config.fields import Settings, setting
from cpc_audio.config.run import CORPUS_OPTIONS, Budget, OptimiserConfig, OptionTypes, RunConfig
from cpc_audio.errors import ConfigError
from cpc_audio.frames import FRAME_RATE

SymbolKind = Literal["characters", "verbatim", "phones"]

_MAX_STRIDE = 16
# Unicode tailors Turkish and Azerbaijani; the Latin alphabets of the others have the same letters.
_TURKIC_LANGUAGES = {"tr", "tur", "az", "aze", "azj", "crh", "gag", "tt", "tat"}


def is_turkic_language(language: str | None) -> bool:
    """Return whether a language pairs I with the dotless i.

    Raises:
        ConfigError: If `language` is neither empty nor an ISO 639 code with optional subtags.
    """
    if not language:
        return False
    if not (match := re.fullmatch(r"([a-z]{2,3})([-_]\w+)*", str(language).lower(), re.ASCII)):
        raise ConfigError(
            f"--language must be an ISO 639 code such as en, tr or az-Latn, but is {language!r}."
        )
    return match[1] in _TURKIC_LANGUAGES


@dataclass(frozen=True)
class HeadConfig(Settings):
    """The hyperparameters of the CTC head, which are stored in the weights file.

    A field's default applies to files that predate it. `CTC_PRESETS` has those of a new run.
    """

    frozen: bool = setting(False, "train one linear layer on fixed features, without augmentation")
    model_rate: float = setting(0.1, "learning rate factor of the model; 0.5 if it is untrained")
    model_interval: int = setting(
        1, "steps per update of the model; the head is updated at every step. 1 if it is untrained"
    )
    symbols: SymbolKind = setting(
        "characters",
        "output symbols: characters (case and punctuation removed), verbatim (characters as "
        "written) or phones (space-separated tokens)",
    )
    language: str = setting(
        "", "ISO 639 code of the transcripts, such as tr; selects the case mapping of I and i"
    )
    stride: int = setting(
        3, "feature frames per output, scaled with the frame rate; lower it for fast speech"
    )
    pooling: Literal["mean", "stack"] = setting(
        "stack", "how an output's frames are combined; --frozen and spectral features use stack"
    )
    head_width: int = setting(192, "number of channels in the head's convolutional blocks")
    head_blocks: int = setting(8, "number of blocks; each adds 2 outputs of look-ahead")
    dropout: float = setting(0.15, "dropout probability in each block")
    masking: float = setting(0.1, "fraction of outputs that time masking zeroes in training")
    feature_dropout: float = setting(0.0, "dropout probability of the head's input features")
    feature_mixing: float = setting(0.0, "maximum gain of other speech's features added to them")

    def __post_init__(self) -> None:
        self.require_choices()
        is_turkic_language(self.language)  # validates the code
        self.require_positive("head_width", "model_rate", "model_interval")
        self.require("stride", 1 <= self.stride <= _MAX_STRIDE, f"1 to {_MAX_STRIDE}")
        self.require("head_blocks", 0 <= self.head_blocks <= 64, "0 to 64")
        for name in ("dropout", "masking", "feature_dropout", "feature_mixing"):
            self.require(name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")

    @property
    def averages_frames(self) -> bool:
        """Whether an output's input is the mean of its frames rather than their concatenation."""
        return self.pooling == "mean" and not self.frozen


@dataclass(frozen=True)
class UtteranceBatchConfig(Settings):
    """The size and augmentation of a training batch."""

    batch_seconds: float = setting(24.0, "seconds of audio per batch (at least one utterance)")
    speed_change: float = setting(0.15, "speed perturbation: the factor is within exp(+-X)")
    equaliser_db: float = setting(6.0, "standard deviation of the random equaliser's gains")

    def __post_init__(self) -> None:
        self.require_positive("batch_seconds")
        self.require("speed_change", 0 <= self.speed_change <= 1, "0 to 1")
        self.require("equaliser_db", 0 <= self.equaliser_db <= 40, "0 to 40")


@dataclass(frozen=True)
class CTCConfig(RunConfig):
    """The complete configuration of a `ctc` run."""

    command = "ctc"
    options: ClassVar[OptionTypes] = CORPUS_OPTIONS | {
        "test": (str, list),
        "from_scratch": (bool,),
        "language_model": (str,),
        "tier": (str,),
        "layer": (str, int),
    }
    model: HeadConfig
    batch: UtteranceBatchConfig


CTC_PRESETS = {
    "default": CTCConfig(
        HeadConfig(model_interval=2, pooling="mean", feature_dropout=0.2, feature_mixing=0.6),
        UtteranceBatchConfig(),
        OptimiserConfig(learning_rate=4e-3, decay_share=0.7),
        Budget(minutes=10),
    )
}


def create_presets(
    frame_rate: float, *, is_trainable: bool, is_untrained: bool
) -> dict[str, CTCConfig]:
    """Return `CTC_PRESETS` adapted to a feature model.

    Args:
        frame_rate: The model's frames per second.
        is_trainable: Whether it has weights that can be fine-tuned.
        is_untrained: Whether those weights are random.
    """
    default = CTC_PRESETS["default"]
    # An output lasts no longer than at the default frame rate, so that fast speech still fits.
    stride = min(max(1, int(default.model.stride * frame_rate / FRAME_RATE)), _MAX_STRIDE)
    config = default.replace_settings(stride=stride)
    if is_untrained:  # a high learning rate degrades pretrained weights, but random weights need it
        config = config.replace_settings(model_rate=0.5, model_interval=1)
    if not is_trainable:  # a spectral frame, unlike a context vector, omits its neighbours' content
        config = config.replace_settings(pooling="stack")
    return {"default": config}
