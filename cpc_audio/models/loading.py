"""Resolving a model name, path or Hub URI, and loading the model.

A recogniser or classifier is stored as one weights file that contains a feature model and a head.
The model's tensors have the prefix `model.`, the header's `model` describes its architecture, and
all other tensors and header fields belong to the head. `load_model` returns the feature model.
"""

import copy
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cpc_audio.audio.resampling import validate_rate
from cpc_audio.config import ModelConfig
from cpc_audio.errors import ModelError
from cpc_audio.models.base import FeatureModel
from cpc_audio.models.baselines import MFCC, LogMel
from cpc_audio.models.cpc import CPC, WEIGHTS_KIND
from cpc_audio.models.cpc_audio_checkpoints import load_cpc_audio_checkpoint
from cpc_audio.models.hub import download_hub_file, is_hub_uri
from cpc_audio.models.wav2vec2 import Wav2Vec2Features, load_transformers_checkpoint
from cpc_audio.runtime.device import choose_device
from cpc_audio.runtime.storage import WEIGHTS_NAME, resolve_weights_path
from cpc_audio.runtime.tensorfile import (
    check_finite,
    load_tensors,
    read_kind,
    save_tensors,
    wrap_load_errors,
)

BUNDLED_MODELS = (
    "small-v2",
    "small-v3",
    "small-v4",
    "small-v5",
    "offline-v1",
    "offline-v2",
    "offline-v3",
)
"""Permanent names of the pretrained models. Each has the same weights in every release."""
LATEST_MODELS = {"shipped": "small-v5", "offline": "offline-v3"}
RECOGNISER_KIND, CLASSIFIER_KIND = "a CTC recogniser", "a classifier"
"""The `kind` in the header of each type of weights file that has a head."""
_MODEL_PREFIX = "model."
_BASELINES = {"mfcc": MFCC, "logmel": LogMel}
_MODEL_NAMES = (*LATEST_MODELS, *BUNDLED_MODELS, *_BASELINES, "untrained")


class StoredModelWithHead(NamedTuple):
    """The result of `load_model_with_head`.

    Attributes:
        model: The feature model, on the CPU.
        head_tensors: The `head_tensors` that were saved. They have not been validated.
        header: The header fields.
        path: The weights file.
    """

    model: FeatureModel
    head_tensors: dict[str, Tensor]
    header: dict[str, Any]
    path: Path


def load_model(
    model: str | Path | FeatureModel | None = None,
    device: str | torch.device = "cpu",
    *,
    sample_rate: int | None = None,
    encoder: nn.Module | None = None,
    context: nn.Module | None = None,
) -> FeatureModel:
    """Load a feature model.

    Args:
        model: A pretrained model's name (`shipped` by default); `mfcc`, `logmel` or `untrained`;
            a run directory, weights file or CPC_audio checkpoint; `hf://OWNER/REPOSITORY`; or a
            loaded model, which is copied. The run of a recogniser or classifier gives its
            fine-tuned feature model. A repository or directory may also contain a wav2vec 2.0,
            HuBERT or WavLM checkpoint.
        device: Device to move the model to.
        sample_rate: Rate in Hz at which the model reads audio; by default the one it was trained
            at. The weights are unchanged, so a higher rate is time expansion.
        encoder: The custom encoder that the weights were trained with. It is copied.
        context: The custom context network that the weights were trained with. It is copied.

    Returns:
        The model, in training mode: no built-in layer depends on the mode, and cuDNN's GRU has
        no backward pass in eval mode.

    Raises:
        UserError: The model cannot be found, downloaded or read, or `device` is unavailable.
    """
    device = choose_device(device)
    name = "shipped" if model is None else model
    loaded = _resolve_model(name, {"encoder": encoder, "context": context})
    if sample_rate is not None:
        loaded.sample_rate = validate_rate(sample_rate)
    return loaded.to(device)


def load_network(model: str | Path | FeatureModel | None, **options: Any) -> CPC:
    """Call `load_model(model, **options)`, and raise `ModelError` unless it is a CPC network."""
    if not isinstance(network := load_model(model, **options), CPC):
        raise ModelError(f"{model} is not a CPC network. Use a CPC model, shipped or untrained.")
    return network


def resolve_permanent_name(model: str | Path) -> str:
    """Return a name for `model` that is independent of the working directory and the release.

    Raises:
        ModelError: `model` is both a pretrained model's alias and a run directory.
    """
    if model in LATEST_MODELS and Path(model, WEIGHTS_NAME).is_file():
        raise ModelError(
            f"'{model}' names both a pretrained model and the run {Path(model).resolve()}. "
            f"Use {LATEST_MODELS[str(model)]} for the former, or ./{model} for the latter."
        )
    if model in _MODEL_NAMES or is_hub_uri(model):
        return LATEST_MODELS.get(str(model), str(model))
    return str(Path(model).resolve())


def load_weights(path: Path, **custom_modules: Any) -> FeatureModel:
    """Load a model from the local file system onto the CPU.

    Args:
        path: A run directory, a weights file or a CPC_audio checkpoint.
        **custom_modules: `encoder` and `context`, as for `load_model`.

    Raises:
        UserError: The file is missing, corrupt or incompatible.
    """
    path = resolve_weights_path(path)
    if not path.is_file():
        raise ModelError(
            f"There is no model at {path}. Pass a run directory that has a checkpoint, a weights "
            f"file, hf://OWNER/REPOSITORY, or one of {', '.join(_MODEL_NAMES)}."
        )
    if path.suffix.lower() in (".pt", ".pth"):
        return _finish_loading(path, load_cpc_audio_checkpoint(path))
    if (kind := read_kind(path)) in (RECOGNISER_KIND, CLASSIFIER_KIND):
        return load_model_with_head(path, kind, **custom_modules).model
    tensors, header = load_tensors(path, WEIGHTS_KIND)
    return _finish_loading(path, _build_cpc(path, header.get("config"), tensors, custom_modules))


def locate_weights(source: str | Path) -> Path:
    """Return the weights file of a run directory, path or Hub URI, downloading it if necessary."""
    if is_hub_uri(source):
        return download_hub_file(str(source), WEIGHTS_NAME)
    return resolve_weights_path(source)


def save_model_with_head(
    path: Path, kind: str, model: FeatureModel, head_tensors: Mapping[str, Tensor], /, **header: Any
) -> None:
    """Atomically write a feature model and a head to one safetensors file.

    Args:
        path: Output file.
        kind: `RECOGNISER_KIND` or `CLASSIFIER_KIND`.
        model: Any result of `load_model`, possibly fine-tuned. Its sample rate is stored too.
        head_tensors: The remaining tensors. Keys that start with `model.` are replaced by the
            model's, so this can be the state dict of a module with `model` and `head` attributes.
        **header: JSON-compatible fields, under 64 kB in total. `model` and `sample_rate` are
            reserved.
    """
    description: Any
    if isinstance(model, CPC):
        description = asdict(model.config)
    elif isinstance(model, Wav2Vec2Features):
        description = model.to_json()
    else:
        description = {baseline: name for name, baseline in _BASELINES.items()}[type(model)]
    tensors = {**head_tensors, **model.state_dict(prefix=_MODEL_PREFIX)}
    save_tensors(path, kind, tensors, model=description, sample_rate=model.sample_rate, **header)


def load_model_with_head(
    source: str | Path, kind: str, **custom_modules: Any
) -> StoredModelWithHead:
    """Read a file written by `save_model_with_head`.

    Args:
        source: A run directory, weights file or Hub URI.
        kind: The expected kind of file.
        **custom_modules: `encoder` and `context`, as for `load_model`.

    Raises:
        UserError: The file is missing, corrupt, incompatible or of another kind.
    """
    if not (path := locate_weights(source)).is_file():
        raise ModelError(
            f"{path} does not exist. Pass the run directory of {kind}, after its first checkpoint."
        )
    head_tensors, header = load_tensors(path, kind)
    keys = [key for key in head_tensors if key.startswith(_MODEL_PREFIX)]
    tensors = {key.removeprefix(_MODEL_PREFIX): head_tensors.pop(key) for key in keys}
    description: Any = header.get("model")
    model: FeatureModel
    if isinstance(description, dict) and "transformers" not in description:
        model = _build_cpc(path, description, tensors, custom_modules)
    else:
        with wrap_load_errors(f"{path} does not match this release's model", "Upgrade cpc-audio"):
            if isinstance(description, str):
                model = _BASELINES[description]()
            else:
                with torch.device("meta"):
                    model = Wav2Vec2Features.from_json(description)
            model.load_state_dict(tensors, assign=True)
            model.sample_rate = validate_rate(header.get("sample_rate", model.sample_rate))
    return StoredModelWithHead(_finish_loading(path, model), head_tensors, header, path)


def _finish_loading(path: Path, model: FeatureModel) -> FeatureModel:
    check_finite(path, filter(Tensor.is_floating_point, model.state_dict().values()))
    model.source = path.resolve()
    return model


def _resolve_model(name: str | Path | FeatureModel, custom_modules: dict[str, Any]) -> FeatureModel:
    if isinstance(name, FeatureModel):
        return copy.deepcopy(name)
    if name == "untrained":
        return CPC(ModelConfig(readout_width=0), **custom_modules)
    if name in _BASELINES:
        return _BASELINES[str(name)]()
    if name in (*LATEST_MODELS, *BUNDLED_MODELS):
        name = Path(__file__).with_name(f"{resolve_permanent_name(name)}.safetensors")
    return load_transformers_checkpoint(name) or load_weights(
        locate_weights(name), **custom_modules
    )


def _build_cpc(
    path: Path, config_values: Any, tensors: dict[str, Tensor], custom_modules: dict[str, Any]
) -> CPC:
    mismatch = f"{path} does not match this release's model", "Upgrade cpc-audio"
    with wrap_load_errors(*mismatch):
        config = ModelConfig.from_json(config_values)
    for name in ("encoder", "context"):
        is_custom = getattr(config, name) == "custom"
        if not is_custom and custom_modules.get(name) is not None:
            raise ModelError(f"{path} has no custom {name}. Omit {name}=.")
        if is_custom and custom_modules.get(name) is None:
            raise ModelError(
                f"{path} has a custom {name}, and weights files contain no code. In Python, "
                f"construct that module and call load_model(path, {name}=module)."
            )
    if config.is_custom:
        mismatch = f"{path} does not match the custom module", "Construct it as for training"
    with wrap_load_errors(*mismatch):
        # On the meta device, the header cannot allocate memory before the shapes are validated.
        with torch.device("cpu" if config.is_custom else "meta"):
            model = CPC(config, **custom_modules)
        model.load_state_dict(tensors, assign=not config.is_custom)
    return model
