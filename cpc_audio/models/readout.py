"""The readout from context vectors to output features. It is not in the paper."""

import torch
from torch import Tensor, nn

from cpc_audio.config import ModelConfig
from cpc_audio.kernels import Linear


class Readout(nn.Module):
    """A one-hidden-layer MLP with a linear skip connection, initialized to the identity.

    Distillation trains it. InfoNCE scores the contexts directly.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        in_features = config.directions * config.context_width
        out_features = config.context_width - config.speaker_network_dims
        self.direct = Linear(in_features, out_features)
        self.hidden = Linear(in_features, config.readout_width)
        self.output = Linear(config.readout_width, out_features, bias=False)
        if not self.direct.weight.is_meta:
            self.pass_through()

    def forward(self, contexts: Tensor) -> Tensor:
        """Map (batch, time, directions * width) to (batch, time, width - speaker network dims)."""
        hidden = self.hidden(contexts).relu()
        return self.direct(contexts) + self.output(hidden)

    def pass_through(self) -> None:
        """Reset to the identity, or for a bidirectional context to the mean of both directions."""
        out_features, in_features = self.direct.weight.shape
        direction_count = in_features // out_features  # speaker dims are at most a quarter
        identity = torch.eye(out_features, in_features // direction_count)
        weight = identity.repeat(1, direction_count) / direction_count
        self.set_linear_map(weight, torch.zeros(out_features))

    @torch.no_grad()
    def set_linear_map(self, weight: Tensor, bias: Tensor) -> None:
        """Make the last `len(weight)` outputs a linear map of the contexts, without the MLP."""
        rows = slice(-len(weight), None)
        self.direct.weight[rows].copy_(weight)
        self.direct.bias[rows].copy_(bias)
        self.output.weight[rows].zero_()
