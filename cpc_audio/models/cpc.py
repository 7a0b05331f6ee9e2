"""The CPC network: encoder g_enc, autoregressive context g_ar and predictors W_k."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_audio.config import FeatureLayer, ModelConfig
from cpc_audio.errors import ConfigError
from cpc_audio.frames import HOP
from cpc_audio.models.base import FeatureModel
from cpc_audio.models.context import BLOCK_FRAMES, LOOK_AHEAD_FRAMES, Context
from cpc_audio.models.custom import CustomContext, CustomEncoder
from cpc_audio.models.encoder import Encoder
from cpc_audio.models.predictor import Predictor
from cpc_audio.models.readout import Readout
from cpc_audio.models.speaker import SpeakerNetwork
from cpc_audio.runtime.tensorfile import save_tensors

WEIGHTS_KIND = "CPC weights"


class Encoded(NamedTuple):
    """The representations of a batch of training windows.

    Attributes:
        frames: z, shape (batch, time, encoder width).
        contexts: c, shape (batch, time, directions * context width), forward direction first.
    """

    frames: Tensor
    contexts: Tensor


class CPC(FeatureModel):
    """A Contrastive Predictive Coding network.

    Args:
        config: The architecture. By default the `small` preset without a readout.
        seed: Seed of the initial weights. The global random state is not affected.
        encoder: A custom module to copy and use instead of the encoder in `config`.
        context: A custom module to copy and use instead of the context network in `config`.

    Raises:
        ConfigError: `config` requires a custom module that was not passed.
        ModelError: A custom module has the wrong output shape, or is not causal.
    """

    is_trainable = True

    def __init__(
        self,
        config: ModelConfig | None = None,
        seed: int = 0,
        *,
        encoder: nn.Module | None = None,
        context: nn.Module | None = None,
    ) -> None:
        super().__init__()
        config = config or ModelConfig(readout_width=0)
        for name, module in (("encoder", encoder), ("context", context)):
            if getattr(config, name) == "custom" and module is None:
                raise ConfigError(f"--{name} custom needs a module. Pass it in Python, as {name}=.")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.encoder = Encoder(config) if encoder is None else CustomEncoder(encoder)
            if isinstance(self.encoder, CustomEncoder):
                config = self.encoder.update_config(config)
            self.context = Context(config) if context is None else CustomContext(context)
            if isinstance(self.context, CustomContext):
                config = self.context.update_config(config)
            self.predictor = Predictor(config)
            if config.directions == 2:
                self.backward_context, self.backward_predictor = Context(config), Predictor(config)
            self.readout = Readout(config) if config.readout_width else nn.Identity()
            self.speaker = SpeakerNetwork(config, self.encoder) if config.speaker_dims else None
        self.config = config
        self.margins, self.padding = self.encoder.margins, self.encoder.padding
        if config.directions == 2:
            self.causal, self.block = False, BLOCK_FRAMES
            self.margins = self.margins[0], self.margins[1] + LOOK_AHEAD_FRAMES * HOP

    def encode(self, windows: Tensor, dtype: torch.dtype, unscored_count: int = 0) -> Encoded:
        """Compute z and c for training, starting each window from a zero state.

        Args:
            windows: Shape (batch, 160 * frames + both of the encoder's margins).
            dtype: Compute dtype.
            unscored_count: Number of final frames for which a causal network omits c, because
                their targets z_{t+k} lie beyond the window.
        """
        frames = self.encoder(windows, dtype)
        is_shortened = unscored_count and self.causal
        contexts, _ = self.context(frames[:, :-unscored_count] if is_shortened else frames)
        if not self.causal:
            contexts = torch.cat([contexts, self.backward_context(frames.flip(1))[0].flip(1)], 2)
        return Encoded(frames, contexts)

    def step(
        self, samples: Tensor, state: Tensor | None, layer: FeatureLayer, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        frames = self.encoder(samples, dtype)
        output_frames = frames if self.causal else frames[:, :-LOOK_AHEAD_FRAMES]
        if layer in ("encoder", 0):
            return output_frames, None
        # A custom context network has no `layer_count` argument, so it is passed only if needed.
        depth: Any = () if layer in ("context", self.layer_count) else (layer,)
        has_speaker, speaker_state = self.speaker is not None and layer == "context", None
        if has_speaker and state is not None:
            assert isinstance(self.context, Context)
            row_count = self.context.get_state_row_count()
            state, speaker_state = state[:row_count].to(dtype), state[row_count:]
        contexts, state = self.context(output_frames, state, *depth)
        if not self.causal:
            backward_contexts = self.backward_context.run_reversed_blocks(frames, *depth)
            contexts = torch.cat([contexts, backward_contexts], 2)
        features = self.readout(contexts) if layer == "context" else contexts
        if not has_speaker:
            return features, state
        embeddings, speaker_state = self._step_speaker(samples, speaker_state, dtype)
        return torch.cat([features, embeddings], 2), torch.cat([state, speaker_state])

    def _step_speaker(
        self, samples: Tensor, state: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Run the speaker network, with its state shaped as the context's: (rows, batch, width)."""
        assert self.speaker is not None
        size, width = self.speaker.state_size, self.config.context_width
        if state is not None:
            state = state.transpose(0, 1).flatten(1)[:, :size]
        embeddings, sums, input_sums = self.speaker(samples, state, dtype)
        last_index = -1 if self.causal else -1 - LOOK_AHEAD_FRAMES
        state = torch.cat([sums[:, last_index], input_sums[:, last_index]], 1)
        rows = F.pad(state, (0, -size % width)).reshape(-1, math.ceil(size / width), width)
        if not self.causal:  # every frame of a block gets the sum after its look-ahead
            final_sums = sums[:, BLOCK_FRAMES + LOOK_AHEAD_FRAMES - 1 :: BLOCK_FRAMES, None]
            sums = final_sums.repeat(1, 1, BLOCK_FRAMES, 1).flatten(1, 2)
            embeddings = embeddings[:, :-LOOK_AHEAD_FRAMES]
        features = self.speaker.compute_features(embeddings, sums, self.config.speaker_dims)
        return features, rows.transpose(0, 1)

    @property
    def sample_rate(self) -> int:
        """The input rate in Hz. It is stored in `config`, and so in weights files."""
        return self.config.sample_rate

    @sample_rate.setter
    def sample_rate(self, sample_rate: int) -> None:
        self.config = replace(self.config, sample_rate=sample_rate)

    @property
    def layer_count(self) -> int:
        return 1 if self.config.context == "custom" else self.config.context_layers

    def dims(self, layer: FeatureLayer = "context") -> int:
        config = self.config
        if layer in ("encoder", 0):
            return config.widths[-1]
        has_readout = layer == "context" and config.readout_width
        return config.context_width * (1 if has_readout else config.directions)

    def feature_layers(self) -> nn.Module:
        """Return the submodules to fine-tune, under their own names.

        The predictors do not affect the features. The speaker network does, but it would overfit
        to a task's few speakers.
        """
        names = "encoder", "context", "backward_context", "readout"
        return nn.ModuleDict(
            {name: child for name, child in self.named_children() if name in names}
        )

    def expand_to(self, config: ModelConfig, seed: int) -> "CPC":
        """Copy the weights into a network with another readout, speaker network or direction count.

        Args:
            config: The new architecture. An added backward direction copies the forward one.
            seed: Seed of the weights of a new readout or speaker network.

        Returns:
            The new network, or `self` if `config` is unchanged.
        """
        if config == self.config:
            return self
        custom_modules: Any = {
            name: child.module for name, child in self.named_children() if hasattr(child, "module")
        }
        expanded = CPC(config, seed, **custom_modules)
        for name, child in expanded.named_children():
            if name not in ("readout", "speaker"):
                source = getattr(self, name, None) or getattr(self, name.removeprefix("backward_"))
                child.load_state_dict(source.state_dict())
        old = self.config
        speaker_shapes = {(c.speaker_width, c.speaker_network_dims) for c in (old, config)}
        if expanded.speaker and self.speaker and len(speaker_shapes) == 1:
            expanded.speaker.load_state_dict(self.speaker.state_dict())
        if (config.directions, config.readout_width) == (old.directions, old.readout_width) and (
            config.speaker_dims >= old.speaker_dims
        ):
            # Distillation orders the outputs by importance, so the last ones are dropped.
            expanded_state = expanded.readout.state_dict()
            for name, tensor in self.readout.state_dict().items():
                expanded_state[name][: len(tensor)] = tensor[: len(expanded_state[name])]
        return expanded

    def save(self, path: str | Path) -> None:
        """Write the weights and the config to `path`, as a safetensors file for `load_model`."""
        save_tensors(Path(path), WEIGHTS_KIND, self.state_dict(), config=asdict(self.config))

    def serialize_network(self) -> Iterator[bytes]:
        # Listed explicitly, so that a new config field does not change existing fingerprints.
        config = self.config
        settings = [config.encoder, config.strides, config.first_kernel, float(config.pre_emphasis)]
        yield json.dumps(settings).encode()
        tensors = self.feature_layers().state_dict()
        if self.speaker is not None:
            tensors |= self.speaker.state_dict(prefix="speaker.")
        for _, tensor in sorted(tensors.items()):
            yield tensor.float().cpu().numpy().tobytes()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Migrate pickles that predate the readout or the speaker network."""
        super().__setstate__(state)
        if not hasattr(self, "speaker"):
            self.speaker = None
        if not hasattr(self, "readout"):
            self.config, self.readout = ModelConfig.from_json(vars(self.config)), nn.Identity()
