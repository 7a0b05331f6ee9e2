"""The autoregressive model g_ar, which summarizes the frames z_<=t in a context vector c_t."""

import torch
from torch import Tensor, nn

from cpc_audio import kernels
from cpc_audio.config import ModelConfig

# At inference, a backward context restarts for each block, from `LOOK_AHEAD_FRAMES` past the
# block's end. That bounds memory use, and matches the length of a training window.
BLOCK_FRAMES = 96
LOOK_AHEAD_FRAMES = 32


class Context(nn.Module):
    """A unidirectional GRU or LSTM with the sizes in `config`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        network_class = nn.GRU if config.context == "gru" else nn.LSTM
        self.network = network_class(config.widths[-1], config.context_width, config.context_layers)

    def forward(
        self, frames: Tensor, state: Tensor | None = None, layer_count: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Compute the context vectors, in the dtype of `frames`.

        Args:
            frames: Shape (batch, time, encoder width).
            state: Shape (layers, batch, width); zeros by default. An LSTM's cell states follow
                its hidden states on axis 0.
            layer_count: If given, run only this many layers.

        Returns:
            Contexts of shape (batch, time, width), and the next state.
        """
        network = self.network
        if state is None:
            row_count = self.get_state_row_count(layer_count)
            state = frames.new_zeros(row_count, frames.shape[0], network.hidden_size)
        contexts, next_state = kernels.run_gru(network, frames.transpose(0, 1), state, layer_count)
        return contexts.transpose(0, 1), next_state

    def get_state_row_count(self, layer_count: int | None = None) -> int:
        """Return the size of the state's axis 0, for `layer_count` layers or by default all."""
        states_per_layer = 2 if isinstance(self.network, nn.LSTM) else 1
        return (layer_count or self.network.num_layers) * states_per_layer

    def run_reversed_blocks(self, frames: Tensor, layer_count: int | None = None) -> Tensor:
        """Run backward in time over each block of `BLOCK_FRAMES` frames and its look-ahead.

        Args:
            frames: Shape (batch, blocks * BLOCK_FRAMES + LOOK_AHEAD_FRAMES, encoder width).
            layer_count: If given, run only this many layers.

        Returns:
            Contexts in forward time order, shape (batch, blocks * BLOCK_FRAMES, width).
        """
        batch_size, frame_count, input_width = frames.shape
        window_size, device = BLOCK_FRAMES + LOOK_AHEAD_FRAMES, frames.device
        starts = torch.arange(0, frame_count - LOOK_AHEAD_FRAMES, BLOCK_FRAMES, device=device)
        offsets = torch.arange(window_size - 1, -1, -1, device=device)
        windows = frames.index_select(1, (starts[:, None] + offsets).flatten())
        contexts, _ = self(windows.reshape(-1, window_size, input_width), None, layer_count)
        contexts = contexts[:, LOOK_AHEAD_FRAMES:].flip(1)
        return contexts.reshape(batch_size, -1, self.network.hidden_size)
