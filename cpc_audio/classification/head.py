"""The classifier head: an ensemble of small convolutional networks and class templates."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_audio.classification.settings import HeadConfig
from cpc_audio.classification.templates import Templates

_DILATIONS = 1, 2, 4
_INITIAL_GAIN = 0.2
_NETWORK_CONTEXT_STEPS = sum(_DILATIONS)


class ClassifierHead(nn.Module):
    """Maps features to class logits, with one output step per `config.stride` frames.

    Each ensemble member is trained without one fold of the data, which then calibrates it.

    Args:
        config: The width, stride, dropout and number of template states.
        feature_dims: The feature dimension.
        class_count: The number of classes.
        member_count: The number of ensemble members.
        is_detector: Whether a recording's score is the maximum over its steps, or else the mean.

    Attributes:
        templates: The class templates, or None.
        context_steps: The number of steps on each side that an output step depends on.
    """

    mean: Tensor
    scale: Tensor
    calibration: Tensor
    """(2,): the gain and the offset of the logits."""

    def __init__(
        self,
        config: HeadConfig,
        feature_dims: int,
        class_count: int,
        member_count: int,
        *,
        is_detector: bool,
    ) -> None:
        super().__init__()
        self.stride, self.dropout, width = config.stride, config.dropout, config.head_width
        self.register_buffer("mean", torch.zeros(feature_dims))
        self.register_buffer("scale", torch.ones(feature_dims))
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))
        sizes = [
            (feature_dims, width),
            *[(3 * width, width)] * len(_DILATIONS),
            (width, class_count),
        ]
        # Batched matrices, because grouped convolutions this small are several times slower.
        self.weights = nn.ParameterList(
            torch.randn(member_count, inputs, outputs) * inputs**-0.5 for inputs, outputs in sizes
        )
        with torch.no_grad():  # small residual branches and outputs train faster
            for weight in self.weights[1:]:
                weight *= _INITIAL_GAIN
        self.biases = nn.ParameterList(torch.zeros(member_count * outputs) for _, outputs in sizes)
        state_count, self.templates = config.template_states, None
        if state_count:
            self.templates = Templates(state_count, member_count, class_count, feature_dims)
        # A template matches at one step, so a mean over steps needs its local maximum.
        self._peak_radius = 0 if is_detector else state_count // 2
        self.context_steps = max(_NETWORK_CONTEXT_STEPS, state_count - 1 + self._peak_radius)

    def forward(self, features: Tensor) -> Tensor:
        """Map (stride * (steps + 2 * context_steps), dims) to (steps, classes) logits."""
        standardised = (features - self.mean) * self.scale
        return self.score_steps(F.avg_pool1d(standardised.T[None], self.stride).transpose(1, 2))[0]

    def pool_frames(self, features: Tensor) -> Tensor:
        """Standardise (batch, frames, dims), and average it into (batch, steps, dims)."""
        standardised = ((features - self.mean) * self.scale).transpose(1, 2)
        return F.avg_pool1d(F.pad(standardised, (0, self.stride - 1)), self.stride).transpose(1, 2)

    def pad_steps(self, steps: Tensor) -> Tensor:
        """Add `context_steps` zeros, the mean feature, at both ends of (batch, steps, dims)."""
        return F.pad(steps, (0, 0, self.context_steps, self.context_steps))

    def score_steps(self, padded_steps: Tensor) -> Tensor:
        """Return the calibrated mean of `score_members`, (batch, steps, classes)."""
        return self.score_members(padded_steps).mean(0) * self.calibration[0] + self.calibration[1]

    def score_members(self, padded_steps: Tensor, member: int | None = None) -> Tensor:
        """Map the output of `pad_steps` to raw logits, (members, batch, steps, classes).

        `member` selects a single member, and the default is all of them.
        """
        members = slice(None) if member is None else slice(member, member + 1)
        excess = self.context_steps - _NETWORK_CONTEXT_STEPS
        logits = self._run_network(padded_steps[:, excess : -excess or None], members)
        if self.templates is None:
            return logits
        matches = self._match_templates(padded_steps, members)
        matches = matches[:, :, self.context_steps : -self.context_steps]
        return logits + self.templates.mixing_weight * (matches - logits)

    def score_branches(self, steps: Tensor, noise: float) -> list[Tensor]:
        """Return the logits of the network and of any templates, which have separate losses.

        Args:
            steps: (batch, steps, dims), without padding.
            noise: The standard deviation of Gaussian noise added to the network's input.

        Returns:
            Tensors of shape (members, batch, steps, classes).
        """
        inputs = steps + noise * torch.randn_like(steps) if noise else steps
        inputs = F.pad(inputs, (0, 0, _NETWORK_CONTEXT_STEPS, _NETWORK_CONTEXT_STEPS))
        logits = self._run_network(inputs, slice(None))
        return (
            [logits]
            if self.templates is None
            else [logits, self._match_templates(steps, slice(None))]
        )

    def _match_templates(self, steps: Tensor, members: slice) -> Tensor:
        assert self.templates
        logits = self.templates(steps, members)
        if radius := self._peak_radius:
            return F.max_pool2d(logits, (2 * radius + 1, 1), 1, (radius, 0))
        return logits

    def _run_network(self, padded_steps: Tensor, members: slice) -> Tensor:
        def apply_layer(index: int, inputs: Tensor) -> Tensor:
            weight = self.weights[index]
            bias = self.biases[index].view(weight.shape[0], 1, -1)
            outputs = inputs.flatten(1, 2) @ weight[members] + bias[members]
            return outputs.view(
                outputs.shape[0], inputs.shape[1], inputs.shape[2], outputs.shape[2]
            )

        inputs = self._apply_dropout(padded_steps)
        hidden = apply_layer(0, inputs[None]).relu()
        for index, dilation in enumerate(_DILATIONS, 1):
            centre = hidden[:, :, dilation:-dilation]
            taps = hidden[:, :, : -2 * dilation], centre, hidden[:, :, 2 * dilation :]
            hidden = centre + apply_layer(index, torch.cat(taps, 3)).relu()
        return apply_layer(-1, self._apply_dropout(hidden))

    def _apply_dropout(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return inputs
        # On the CPU, `F.dropout` samples its mask several times more slowly.
        return inputs * torch.rand_like(inputs).ge_(self.dropout).div_(1 - self.dropout)
