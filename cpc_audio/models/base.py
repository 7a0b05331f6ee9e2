"""The base class of every model that maps waveforms to frames of features."""

import functools
import hashlib
import itertools
import numbers
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_audio.audio.resampling import validate_rate
from cpc_audio.config import FeatureLayer
from cpc_audio.errors import ConfigError, DataError, ModelError
from cpc_audio.frames import SAMPLE_RATE
from cpc_audio.inference.backend import InferenceBackend
from cpc_audio.inference.framing import FrameGeometry
from cpc_audio.inference.selection import select_backend
from cpc_audio.inference.stream import Stream
from cpc_audio.inference.waveforms import extract_features

InputRate = int | Literal["model"]
"""The sample rate of a caller's waveform in Hz, or "model" if it equals the model's."""


class FeatureModel(nn.Module, FrameGeometry):
    """A feature extractor. Files, batches, streams and ONNX graphs all run its `step` method.

    Attributes:
        causal: Whether the model can stream.
        is_trainable: Whether it can be fine-tuned.
        source: The weights file that it was loaded from, if any.
    """

    causal: bool = True
    is_trainable: bool = False
    source: Path | None = None

    def step(
        self, samples: Tensor, state: Tensor | None, layer: FeatureLayer, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        """Compute the features of one batch of chunks.

        Args:
            samples: Shape (batch, hop * frames + both margins).
            state: State returned for the previous chunks, or None at the start. For ONNX export,
                zeros must be equivalent to None.
            layer: Layer to compute.
            dtype: Compute dtype.

        Returns:
            Features of shape (batch, frames, dims), and the next state: None, or a tensor with
            the batch on axis 1.
        """
        raise NotImplementedError

    def dims(self, layer: FeatureLayer = "context") -> int:
        """Return the feature dimension of `layer`."""
        raise NotImplementedError

    def serialize_network(self) -> Iterator[bytes]:
        """Yield the settings and weights that determine the output of `step`."""
        raise NotImplementedError

    def serialize_identity(self) -> Iterator[bytes]:
        """Yield everything that determines the features of a recording."""
        yield from self.serialize_network()
        if self.sample_rate != SAMPLE_RATE:  # stored 16 kHz fingerprints do not include the rate
            yield f"sample_rate={self.sample_rate}".encode()

    def fingerprint(self) -> str:
        """Return a 16-digit hexadecimal hash of everything that determines the features."""
        digest = hashlib.sha256()
        for part in self.serialize_identity():
            digest.update(part)
        return digest.hexdigest()[:16]

    @property
    def device(self) -> torch.device:
        """The device of the model's tensors."""
        return next(itertools.chain(self.parameters(), self.buffers())).device

    @property
    def layer_count(self) -> int:
        """The depth of the context network, and thus the largest numbered `layer`."""
        return 0

    def validate_layer(self, layer: Any) -> FeatureLayer:
        """Return `layer` as a name or an int, or raise `ConfigError` if the model lacks it."""
        if layer in ("context", "encoder"):
            return layer
        is_integer = isinstance(layer, numbers.Integral) and not isinstance(layer, bool)
        if is_integer and self.layer_count and 0 <= layer <= self.layer_count:
            return int(layer)
        choices = f"context, encoder or 0 to {self.layer_count}" if self.layer_count else "context"
        raise ConfigError(f"--layer {layer} is not a layer of this model. Use {choices}.")

    def resolve_rate(self, rate: InputRate) -> int:
        """Return `rate` in Hz, or raise `ConfigError` if it is invalid."""
        is_default = isinstance(rate, str) and rate == "model"
        return self.sample_rate if is_default else validate_rate(rate)

    def get_backend(
        self, layer: FeatureLayer, dtype: torch.dtype = torch.float32
    ) -> InferenceBackend:
        """Return the fastest backend that computes `layer` in `dtype` with the current weights."""
        return select_backend(self, self.validate_layer(layer), dtype)

    def forward(
        self, waveforms: Tensor, layer: FeatureLayer = "context", dtype: torch.dtype | None = None
    ) -> Tensor:
        """Compute features with gradients.

        Args:
            waveforms: Floats at the model's sample rate, shape (batch, samples).
            layer: Layer to compute.
            dtype: Compute dtype; by default that of the parameters.

        Returns:
            Shape (batch, count_frames(samples), dims).

        Raises:
            DataError: `waveforms` is not a 2-D floating-point tensor.
        """
        layer = self.validate_layer(layer)
        validate_waveforms(waveforms)
        frame_count = self.count_frames(waveforms.shape[1])
        if not frame_count:
            return waveforms.new_empty(len(waveforms), 0, self.dims(layer))
        # This is also traced for export, so nothing below may branch on the length.
        block_size, (left, right) = self.block * self.hop, self.margins
        padded_size = left + (frame_count + self.block - 1) // self.block * block_size + right
        if self.padding == "reflect":  # `F.pad` cannot reflect more than the input's length
            last_index = waveforms.shape[1] - 1
            indices = torch.arange(padded_size, device=waveforms.device) - left + last_index
            waveforms = waveforms[:, (indices.abs() % (2 * last_index) - last_index).abs()]
        elif self.padding is not None:
            padding_sizes = left, right + block_size - self.hop
            waveforms = F.pad(waveforms, padding_sizes, value=self.padding)[:, :padded_size]
        dtype = dtype or next(self.parameters(), waveforms).dtype
        return self.step(waveforms, None, layer, dtype)[0][:, :frame_count]

    def extract(
        self,
        waveform: Any,
        rate: InputRate = "model",
        *,
        lengths: Any = None,
        layer: FeatureLayer = "context",
    ) -> Any:
        """Compute float32 features, without gradients.

        Args:
            waveform: Array or tensor of floats or integers, of shape (samples,) or with an axis
                of one or two channels; or a list of such waveforms.
            rate: Sample rate of `waveform` in Hz; by default `self.sample_rate`.
            lengths: If given, `waveform` is a padded batch of shape (recordings, samples), and
                these are the sample counts of its rows.
            layer: Layer to compute.

        Returns:
            Shape (frames, dims): an array for an array, a tensor on the same device for a tensor,
            and a list for a list. With `lengths`, a zero-padded (recordings, frames, dims).

        Raises:
            DataError: `waveform` or `lengths` is invalid.
            ConfigError: `rate` or `layer` is invalid.
        """
        return extract_features(self.get_backend(layer), waveform, self.resolve_rate(rate), lengths)

    def stream(
        self, rate: InputRate = "model", *, layer: FeatureLayer = "context", bits: int | None = None
    ) -> Stream:
        """Start streaming extraction: `push` chunks of any size, then `flush`.

        Args:
            rate: Sample rate of the chunks in Hz; by default `self.sample_rate`.
            layer: Layer to compute.
            bits: Bit depth of int32 chunks: 16, 24 or 32. Inferring it can delay the first frames.

        Raises:
            ModelError: The model is not causal.
            ConfigError: `rate`, `layer` or `bits` is invalid.
        """
        if not self.causal:
            raise ModelError(
                "This model cannot stream: it is not causal, so its frames depend on the audio "
                "after them. Call `extract` on complete recordings, or load the model `shipped`."
            )
        return Stream(functools.partial(self.get_backend, layer), self.resolve_rate(rate), bits)


def validate_waveforms(waveforms: Tensor) -> None:
    """Raise `DataError` unless `waveforms` is a floating-point tensor of shape (batch, samples)."""
    if not (torch.is_tensor(waveforms) and waveforms.ndim == 2 and waveforms.is_floating_point()):
        raise DataError(
            "waveforms must be a floating-point tensor of shape (batch, samples). "
            "Use `extract` for other input types."
        )
