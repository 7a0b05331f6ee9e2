"""The speaker network: a running embedding of the current speaker. It is not in the paper."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_audio import kernels
from cpc_audio.config import ModelConfig
from cpc_audio.frames import HOP, SAMPLE_RATE
from cpc_audio.models.custom import CustomEncoder
from cpc_audio.models.encoder import INPUT_GAIN, Encoder

TIME_CONSTANT_FRAMES = 400
"""The time constant of the exponentially decaying sums."""

_FILTER_COUNT, _MAX_TAP_COUNT = 96, 3
_LOWEST_FREQUENCY, _HIGHEST_FREQUENCY = 50, 7800
_SPECTRAL_FLOOR = 1e-4  # relative to the frame's mean power
_POWER_EPSILON = 1e-20
_FEATURE_RMS = 0.3  # relative to the phonetic dimensions; more would distort their distances
_SCAN_BLOCK_FRAMES = 64  # the length of a chunk in a full inference batch, so none is padded


class SpeakerNetwork(nn.Module):
    """Maps a waveform to one embedding per frame, which summarises the preceding seconds.

    A fixed strided convolution gives each frame's log spectrum, relative to its own level. Two MLPs
    read it: one as it is, and one minus its running mean, which cancels the microphone and the
    room. Each MLP's outputs are summed over time, weighted by loudness. Gain scales all weights
    equally, so it does not change a sum's direction.

    Args:
        config: Sets the hidden size of each MLP, and the number of output dimensions.
        encoder: The encoder that reads the same input, and so defines its margins and padding.

    Attributes:
        dims: The number of output dimensions.
        state_size: The number of values that `forward` carries from one chunk to the next.
    """

    filters: Tensor
    band_weights: Tensor

    def __init__(self, config: ModelConfig, encoder: Encoder | CustomEncoder) -> None:
        super().__init__()
        width, dims = config.speaker_width, config.speaker_network_dims
        self.dims, self.state_size = dims, _FILTER_COUNT + 1 + dims
        self._margin_size, self._has_nan_padding = sum(encoder.margins), math.isnan(encoder.padding)
        self._tap_count = min(_MAX_TAP_COUNT, 1 + self._margin_size // HOP)
        filters, band_weights = _create_filterbank(self._tap_count * HOP)
        self.register_buffer("filters", torch.from_numpy(filters))
        self.register_buffer("band_weights", torch.from_numpy(band_weights))
        self.absolute, self.relative = (
            nn.Sequential(
                kernels.Linear(_FILTER_COUNT, width),
                nn.ReLU(),
                kernels.Linear(width, width),
                nn.ReLU(),
                kernels.Linear(width, dims // 2),
            )
            for _ in range(2)
        )

    def forward(
        self, samples: Tensor, state: Tensor | None, dtype: torch.dtype, frame_stride: int = 1
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compute each frame's own embedding, and the running sums.

        Args:
            samples: (batch, 160 * frames + both margins).
            state: (batch, `state_size`), from an earlier call; zeros by default.
            dtype: The compute dtype of the MLPs. Spectra and sums use at least float32.
            frame_stride: The step between computed frames. Training uses more than 1, to save time.

        Returns:
            The frames' embeddings and their running sums, each (batch, frames, dims), and the
            running sums of the input. Concatenated, a frame of the last two is a `state`.
        """
        spectra, weights = self._compute_spectra(samples, dtype, frame_stride)
        if state is None:
            state = spectra.new_zeros(spectra.shape[0], self.state_size)
        output_state, input_state = state.split([self.dims, _FILTER_COUNT + 1], 1)
        input_sums = compute_decaying_sums(torch.cat([spectra * weights, weights], 2), input_state)
        spectrum_sums, weight_sums = input_sums.split([_FILTER_COUNT, 1], 2)
        deviations = spectra - spectrum_sums / weight_sums
        halves = [self.absolute(spectra.to(dtype)), self.relative(deviations.to(dtype))]
        embeddings = torch.cat(halves, 2)
        return embeddings, compute_decaying_sums(embeddings * weights, output_state), input_sums

    def compute_features(self, embeddings: Tensor, sums: Tensor, speaker_dims: int) -> Tensor:
        """Add the directions of `embeddings` and their `sums`, each (batch, frames, dims).

        The sums alone change so slowly that a classifier of frames overfits to its few speakers.
        The model's `speaker_dims` sets the length of the directions.
        """
        shape, length = (-1, self.dims // 2), _FEATURE_RMS * (speaker_dims // 2) ** 0.5
        frame_directions, sum_directions = (
            F.normalize(vectors.to(sums.dtype).reshape(shape)) for vectors in (embeddings, sums)
        )
        features = (frame_directions + sum_directions) * length
        return features.reshape(sums.shape[0], -1, self.dims).to(embeddings.dtype)

    def _compute_spectra(
        self, samples: Tensor, dtype: torch.dtype, frame_stride: int
    ) -> tuple[Tensor, Tensor]:
        """Return scaled log spectra, (batch, frames, bands), and loudness, (batch, frames, 1)."""
        dtype = torch.promote_types(dtype, torch.float32)
        crop_size = self._margin_size - (self._tap_count - 1) * HOP
        samples = samples[:, crop_size // 2 : samples.shape[1] - (crop_size + 1) // 2].to(dtype)
        if self._has_nan_padding:
            samples = samples.masked_fill(samples.isnan(), 0)
        blocks = samples.reshape(samples.shape[0], -1, HOP)
        with torch.autocast(samples.device.type, enabled=False):
            squares = kernels.convolve(blocks, self.filters, None, frame_stride).to(dtype).square()
        powers = squares[..., :_FILTER_COUNT] + squares[..., _FILTER_COUNT:]
        relative_powers = powers / (powers.mean(2, keepdim=True) + _POWER_EPSILON)
        total_powers = (powers * self.band_weights).sum(2, keepdim=True) + _POWER_EPSILON
        # The scale and offset give speech roughly zero mean and unit variance.
        return 0.5 * (relative_powers + _SPECTRAL_FLOOR).log() + 1.5, total_powers.sqrt().sqrt()


def compute_decaying_sums(values: Tensor, initial: Tensor) -> Tensor:
    """Compute `sums[t] = exp(-1 / TIME_CONSTANT_FRAMES) * sums[t - 1] + values[t]` for all t.

    Args:
        values: (batch, frames, dims).
        initial: (batch, dims), the sums before the first frame.

    Returns:
        (batch, frames, dims).
    """
    (batch_size, frame_count, dims), size = values.shape, _SCAN_BLOCK_FRAMES
    block_count = (frame_count + size - 1) // size
    padded = F.pad(values, (0, 0, 0, block_count * size - frame_count))
    # Undoing the decay turns the recurrence into a cumulative sum, but overflows over many frames.
    offsets = torch.arange(1, size + 1, dtype=values.dtype, device=values.device)[:, None]
    decays = (offsets / -TIME_CONSTANT_FRAMES).exp()
    local_sums = (padded.reshape(batch_size, block_count, size, dims) / decays).cumsum(2)
    block_sums = local_sums[:, :-1, -1] * math.exp(-size / TIME_CONSTANT_FRAMES)
    indices = torch.arange(block_count, device=values.device).to(values.dtype)
    lags = indices[:, None] - indices
    block_decays = (lags.abs() * (-size / TIME_CONSTANT_FRAMES)).exp() * (lags >= 0)
    with torch.autocast(values.device.type, enabled=False):
        carried = block_decays @ torch.cat([initial[:, None].to(values.dtype), block_sums], 1)
    sums = (local_sums + carried[:, :, None]) * decays
    return sums.reshape(batch_size, -1, dims)[:, :frame_count]


def _create_filterbank(kernel_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return mel-spaced Gabor filters, (2 * bands, kernel_size), and the inverse of their tilt."""
    lowest, highest = math.log1p(_LOWEST_FREQUENCY / 700), math.log1p(_HIGHEST_FREQUENCY / 700)
    mels = np.linspace(lowest, highest, _FILTER_COUNT)
    frequencies = 700 * np.expm1(mels)[:, None]
    times = (np.arange(kernel_size) - (kernel_size - 1) / 2) / SAMPLE_RATE
    spacings = (frequencies + 700) * (mels[1] - mels[0])
    durations = np.minimum(2 / spacings, kernel_size / SAMPLE_RATE)
    windows = np.cos(np.pi * times / durations) ** 2 * (abs(times) < durations / 2)
    carriers = np.exp(2j * np.pi * frequencies * times)
    carriers -= (carriers * windows).sum(1, keepdims=True) / windows.sum(1, keepdims=True)  # no DC
    pre_emphasis = 2 * np.sin(np.pi * frequencies / SAMPLE_RATE)
    gains = INPUT_GAIN * pre_emphasis / np.linalg.norm(windows, axis=1, keepdims=True)
    filters = carriers * windows * gains
    band_weights = spacings / spacings.sum() / pre_emphasis**2
    return np.concatenate([filters.real, filters.imag], dtype="f4"), band_weights[:, 0].astype("f4")
