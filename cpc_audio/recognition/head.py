"""The CTC head: the layers that map a model's features to log-probabilities."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_audio.audio.resampling import Samples
from cpc_audio.inference.torch_backend import exact_fp32
from cpc_audio.kernels import LayerNorm, Linear
from cpc_audio.recognition.settings import HeadConfig

_KERNEL_SIZE = 5
_LINEAR_CONTEXT_RADIUS = 1
_MASK_LENGTH = 3  # outputs
_CHUNK_LENGTH_MULTIPLE = 32  # outputs
_MIN_RELATIVE_STD = 0.1  # keeps standardisation from amplifying a nearly constant feature


class Head(nn.Module):
    """Standardises features, pools `stride` frames into one output, and classifies each output.

    The classifier is a stack of convolutional blocks or, if `config.frozen`, one linear layer.
    Either depends on `context_radius` outputs to each side, so long recordings can be processed
    in chunks. Attribute names are keys of the weights file.

    Args:
        feature_dims: The dimension of the input features.
        class_count: The number of symbols plus one for the blank.
        config: The head's hyperparameters.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, feature_dims: int, class_count: int, config: HeadConfig) -> None:
        super().__init__()
        self.config, self.stride = config, config.stride
        self.register_buffer("mean", torch.zeros(feature_dims))
        self.register_buffer("scale", torch.ones(feature_dims))
        pooled_dims = feature_dims * (1 if config.averages_frames else config.stride)
        if config.frozen:
            self.context_radius = _LINEAR_CONTEXT_RADIUS
            self.last = Linear((2 * self.context_radius + 1) * pooled_dims, class_count)
            nn.init.zeros_(self.last.weight)
        else:
            self.context_radius = config.head_blocks * (_KERNEL_SIZE // 2)
            self.first = Linear(pooled_dims, config.head_width)
            self.blocks = nn.Sequential(*(_ConvBlock(config) for _ in range(config.head_blocks)))
            self.norm = LayerNorm(config.head_width)
            self.last = Linear(config.head_width, class_count)
        self.context_frames = self.context_radius * self.stride

    def fit_standardisation(self, features: Tensor) -> None:
        """Set `mean` and `scale` from a sample of features, (frames, dims).

        If `features` lacks the final dimensions, they get a scale of 0, so the head ignores them.
        """
        std, padding = features.std(0, correction=0), (0, len(self.mean) - features.shape[1])
        scale = 1 / std.clamp(min=_MIN_RELATIVE_STD * std.mean().item() + 1e-6)
        self.mean.copy_(F.pad(features.mean(0), padding))
        self.scale.copy_(F.pad(scale, padding))

    def score_batch(
        self, features: Tensor, frame_counts: Tensor | None = None, noise_scale: float = 0.0
    ) -> Tensor:
        """Compute the log-probabilities of a padded batch of complete recordings.

        Args:
            features: (batch, frames, dims).
            frame_counts: (batch,), the number of valid frames in each row. None means all.
            noise_scale: The factor, 0 to 1, on `feature_dropout` and `feature_mixing`.

        Returns:
            (batch, ceil(frames / stride), classes).
        """
        standardised, context = self._standardise(features), self.context_frames
        if frame_counts is not None:
            positions = torch.arange(features.shape[1], device=frame_counts.device)
            standardised = standardised * (positions < frame_counts[:, None])[..., None]
        padded = F.pad(standardised, (0, 0, context, context + self.stride - 1))
        return self._classify(
            padded[:, : padded.shape[1] // self.stride * self.stride], noise_scale
        )

    @torch.no_grad()
    def score_chunk(self, features: Samples) -> Samples:
        """Run `forward` on a NumPy array, in full float32 precision."""
        output_count = len(features) // self.stride - 2 * self.context_radius
        # Compiling the kernels for a new length takes longer than computing the padding.
        padding = -output_count % _CHUNK_LENGTH_MULTIPLE * (output_count > self.context_radius)
        tensor = torch.from_numpy(features).to(self.mean.device)
        with exact_fp32(tensor.device):
            return (
                self(F.pad(tensor, (0, 0, 0, padding * self.stride)))[:output_count].cpu().numpy()
            )

    def forward(self, features: Tensor) -> Tensor:
        """Map (stride * outputs + 2 * context_frames, dims) to (outputs, classes)."""
        return self._classify(self._standardise(features)[None])[0]

    def _standardise(self, features: Tensor) -> Tensor:
        return (features - self.mean.to(features.dtype)) * self.scale.to(features.dtype)

    def _classify(self, standardised: Tensor, noise_scale: float = 0.0) -> Tensor:
        """Classify a batch of standardised features that include the context on both sides."""
        radius = self.context_radius
        frames = standardised.reshape(standardised.shape[0], -1, self.stride, len(self.mean))
        hidden = frames.mean(2) if self.config.averages_frames else frames.flatten(2)
        if self.config.frozen:
            output_count = hidden.shape[1] - 2 * radius
            shifts = range(2 * radius + 1)
            hidden = torch.cat([hidden[:, shift : shift + output_count] for shift in shifts], 2)
        else:
            hidden = self._add_noise(hidden, noise_scale) if noise_scale else hidden
            # The context is cropped last, so that all blocks share kernels compiled for one length.
            hidden = self.blocks(self._mask_time(self.first(hidden)))
            hidden = self.norm(hidden[:, radius : hidden.shape[1] - radius])
        return self.last(hidden).float().log_softmax(2)

    def _add_noise(self, pooled: Tensor, scale: float) -> Tensor:
        """Add a fraction of another row to each row of (batch, outputs, dims), then drop values."""
        gains = torch.rand(len(pooled), 1, 1, device=pooled.device).to(pooled.dtype)
        # With the time shift, a batch of one row receives different speech too.
        others = pooled.detach().roll((1, pooled.shape[1] // 2), (0, 1))
        mixture = pooled + others * (gains * (scale * self.config.feature_mixing))
        return _apply_dropout(mixture, scale * self.config.feature_dropout)

    def _mask_time(self, hidden: Tensor) -> Tensor:
        """In training mode, zero random spans of `_MASK_LENGTH` outputs."""
        if not self.training:
            return hidden
        noise = torch.rand(len(hidden), hidden.shape[1] + _MASK_LENGTH - 1, device=hidden.device)
        keep_mask = noise.unfold(1, _MASK_LENGTH, 1).amin(2) >= self.config.masking / _MASK_LENGTH
        return hidden * keep_mask[..., None]


class ExportableHead(nn.Module):
    """A head for a batch of complete recordings of equal length, in a form that can be traced."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head

    def forward(self, features: Tensor) -> Tensor:
        """Map (batch, frames, dims) to (batch, ceil(frames / stride), classes)."""
        return self.head.score_batch(features)


def _apply_dropout(inputs: Tensor, probability: float) -> Tensor:
    """Compute `F.dropout` from uniform samples, which a CPU draws faster than Bernoulli samples."""
    if not probability:
        return inputs
    keep_mask = torch.rand(inputs.shape, device=inputs.device) >= probability
    return inputs * (keep_mask / (1 - probability)).to(inputs.dtype)


class _ConvBlock(nn.Module):
    """The convolution module of a Conformer (Gulati et al., 2020), without batch norm."""

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        width = config.head_width
        self.norm = LayerNorm(width)
        self.widen, self.mix = Linear(width, 2 * width), Linear(width, width)
        # Depthwise filters, stored as a vector because Muon orthogonalises every matrix.
        self.filters = nn.Parameter(torch.empty(width * _KERNEL_SIZE).uniform_(-0.75, 0.75))
        self._dropout = config.dropout

    def forward(self, hidden: Tensor) -> Tensor:
        """Map (batch, outputs, width) to the same shape."""
        filters = self.filters.view(-1, 1, 1, _KERNEL_SIZE)
        # The depthwise backward pass is slower in bf16, and only conv2d supports channels-last.
        gated = F.glu(self.widen(self.norm(hidden))).to(filters.dtype).transpose(1, 2).unsqueeze(2)
        filtered = F.conv2d(gated, filters, padding=(0, _KERNEL_SIZE // 2), groups=len(filters))
        activated = F.silu(filtered.squeeze(2).transpose(1, 2))
        residual = self.mix(activated.to(hidden.dtype))
        return hidden + _apply_dropout(residual, self._dropout * self.training)
