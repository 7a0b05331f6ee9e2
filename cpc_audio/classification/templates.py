"""Class templates: sequences of states that are aligned to the features by dynamic time warping.

A template has few parameters and tolerates changes of tempo by construction, so it generalises
from a few dozen clips better than a convolutional network does.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

DEFAULT_MIXING_WEIGHT = 0.8
_MARGIN, _SHARPNESS, _GAIN = 0.25, 10.0, 20.0
_INITIAL_BIAS = -2.5
_WARP_PENALTY = 0.05
_NORM_EPSILON = 0.01
_ALIGNMENT_ITERATIONS = 2
_MAX_EXAMPLES_PER_CLASS = 200
_MAX_STATE_SPACING = 1.5
_COVARIANCE_SHRINKAGE = 0.3


class Templates(nn.Module):
    """One left-to-right template for each ensemble member and class.

    A state scores a step by a saturating function of a linear projection. A poor match therefore
    costs more than a good one gains, and a part of the sound cannot score like the whole.

    Args:
        state_count: The number of states in a template, which is odd.
        member_count: The number of ensemble members.
        class_count: The number of classes.
        feature_dims: The feature dimension.
    """

    mixing_weight: Tensor
    """A scalar from 0 to 1: the weight of these logits in those of the head."""

    def __init__(
        self, state_count: int, member_count: int, class_count: int, feature_dims: int
    ) -> None:
        super().__init__()
        shape = state_count, member_count, class_count
        self.directions = nn.Parameter(torch.zeros(*shape, feature_dims))
        self.margins = nn.Parameter(torch.full(shape, _MARGIN))
        self.log_gains = nn.Parameter(torch.zeros(shape))
        self.biases = nn.Parameter(torch.full((member_count * class_count,), _INITIAL_BIAS))
        self.register_buffer("mixing_weight", torch.tensor(DEFAULT_MIXING_WEIGHT))

    def forward(self, steps: Tensor, members: slice = slice(None)) -> Tensor:
        """Map (batch, steps, dims) to logits, (members, batch, steps, classes).

        A logit scores the best alignment that has the central state at that step. It depends on
        `state_count - 1` steps on each side, and is unchanged by padding `steps` with zeros.
        """
        margins = self.margins[:, members, :, None, None]
        similarities = _project(_normalise(steps), self.directions[:, members])
        scores = F.softplus(margins, _SHARPNESS) - F.softplus(margins - similarities, _SHARPNESS)
        gains = self.log_gains[:, members, :, None, None].exp() * (_GAIN / len(self.directions))
        biases = self.biases.view(self.margins.shape[1], -1, 1, 1)[members]
        return (score_alignments(scores * gains) + biases).permute(0, 2, 3, 1)

    @torch.no_grad()
    def initialise(self, steps: Tensor, spans: Tensor, targets: Tensor, fold_mask: Tensor) -> None:
        """Estimate the states by Viterbi training, followed by linear discriminant analysis.

        Args:
            steps: The examples, (batch, steps, dims), on the CPU.
            spans: (batch, 2), the start and stop in steps of what each template should cover.
            targets: (batch, classes), boolean.
            fold_mask: (batch, members), the members that may train on each example.
        """
        state_count, _, _, dims = self.directions.shape
        for member, is_training in enumerate(fold_mask.T):
            means, scatter = (
                torch.zeros(state_count, targets.shape[1], dims),
                torch.zeros(dims, dims),
            )
            for index, is_target in enumerate(targets.T):
                rows = (is_target & is_training).nonzero()[:, 0]
                if len(rows := rows[:: len(rows) // _MAX_EXAMPLES_PER_CLASS + 1]):
                    states = _align_examples(
                        _normalise(steps[rows].float()), spans[rows], state_count
                    )
                    means[:, index] = states.mean(0)
                    residuals = (states - means[:, index]).flatten(0, 1)
                    scatter += residuals.T @ residuals
            covariance = scatter / (scatter.diagonal().mean() + 1e-12)
            covariance = covariance.lerp(torch.eye(dims), _COVARIANCE_SHRINKAGE)
            directions = means @ torch.linalg.inv(covariance)
            scales = directions.norm(dim=2, keepdim=True).mean(0) + 1e-12
            self.directions[:, member] = directions / scales


def score_alignments(scores: Tensor) -> Tensor:
    """Map state scores, (states, ..., steps), to the best sum over the states, (..., steps).

    The central state is at the output's step, and each state is 0, 1 or 2 steps after the previous
    one, where 0 and 2 cost `_WARP_PENALTY`. Steps beyond the ends score 0.
    """
    rows, centre = scores.flatten(1, -2).unbind(), len(scores) // 2
    total = rows[centre]
    for states, padding in (rows[:centre], (2, 0)), (rows[:centre:-1], (0, 2)):
        best: Tensor | int = 0
        for state in states:  # from the outermost state to the centre
            padded = F.pad(state + best, padding)
            warped = F.max_pool1d(padded[None], 3, 1)[0] - _WARP_PENALTY
            best = torch.maximum(padded[:, 1:-1], warped)
        total = total + best
    return total.view(scores.shape[1:])


def _normalise(steps: Tensor) -> Tensor:
    """Scale each step of standardised features to unit length. Zero padding stays zero."""
    return steps * (steps.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()


def _project(steps: Tensor, directions: Tensor) -> Tensor:
    """Map (batch, steps, dims) and (..., dims) to their dot products, (..., batch, steps)."""
    products = directions.flatten(0, -2) @ steps.flatten(0, 1).T
    return products.view(*directions.shape[:-1], steps.shape[0], steps.shape[1])


def _align_examples(steps: Tensor, spans: Tensor, state_count: int) -> Tensor:
    """Return the step of each example that aligns with each state, (batch, states, dims)."""
    centres, lengths = spans.mean(1, keepdim=True), spans.diff(dim=1)
    lengths = lengths.clamp(0.7 * lengths.median(), 1.4 * lengths.median())
    spacings = (lengths / state_count).clamp(max=_MAX_STATE_SPACING)
    positions = centres + spacings * (torch.arange(state_count) - state_count // 2)
    indices = positions.long().clamp(0, steps.shape[1] - 1)
    states = steps[torch.arange(len(steps))[:, None], indices]
    distances = (torch.arange(steps.shape[1]) + 0.5 - centres).abs()
    is_central = distances <= (lengths / 4).clamp(min=1)
    for _ in range(_ALIGNMENT_ITERATIONS):
        scores = _project(steps, F.normalize(states.mean(0))).requires_grad_()
        with torch.enable_grad():  # the gradient of the best score is 1 on its path
            best = score_alignments(scores).where(is_central, -torch.inf).max(1).values
            (alignment,) = torch.autograd.grad(best.sum(), scores)
        states = alignment.transpose(0, 1) @ steps
    return states
