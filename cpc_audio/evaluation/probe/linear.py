"""Linear probes: multinomial logistic regression by preconditioned L-BFGS, and ridge regression.

The logistic regression has the optimum of scikit-learn's `StandardScaler` and `LogisticRegression`
with default settings. It needs far fewer passes over the data, because the first pass estimates
the Hessian. Small tensors are float64 on the CPU, since MPS has no float64.
"""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cpc_audio.data.splits import assign_folds
from cpc_audio.evaluation.probe.examples import (
    CachedExamples,
    ExampleReader,
    Standardiser,
    fit_standardiser,
)
from cpc_audio.evaluation.probe.splits import ProbeSplit
from cpc_audio.kernels.matmul import linear
from cpc_audio.runtime.progress import create_progress_bar

logger = logging.getLogger(__name__)

MAX_ITERATIONS = 1000
RIDGE_PENALTIES = torch.logspace(-2, 6, 17, dtype=torch.float64)
_RIDGE_FOLD_COUNT = 5
_HISTORY_SIZE = 30
_CONVERGENCE_WINDOW = 4  # iterations
_MAX_BACKTRACKS = 20
_CURVATURE = 0.5  # the sum of p(1 - p) for a fitted class, divided by its example count
_TOLERANCE = 1e-3  # nats per example
_LARGE_DATASET_SIZE = 100_000  # Below this, passes are cheap, so the tolerance is tightened.


@dataclass(frozen=True)
class LinearClassifier:
    """Maps (examples, dims) raw features to (examples, classes) logits."""

    standardise: Standardiser
    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return linear(self.standardise(features), self.weight, self.bias)


def fit_logistic(examples: CachedExamples, class_count: int) -> LinearClassifier:
    """Minimise the summed cross-entropy plus half the squared norm of the weights.

    Args:
        examples: the standardised training examples.
        class_count: the number of logits. A class without examples gets minus infinity.
    """
    counts, sums, gram_matrix = _compute_moments(examples, class_count)
    example_count, is_present = counts.sum().item(), counts > 0
    counts = counts.clamp(min=1e-3)[:, None]
    means = sums / counts
    within_class_covariance = (gram_matrix - 0.9 * means.T @ (counts * means)) / example_count
    variances, axes = torch.linalg.eigh(within_class_covariance)

    # Parameters and gradients are (classes, dims + 1), with the bias in the last column.
    def precondition(gradient: Tensor) -> Tensor:
        """Approximate each class's Hessian from its mean and the pooled covariance."""
        weight_gradient, bias_gradient = gradient[:, :-1], gradient[:, -1:]
        curvature = _CURVATURE * counts * variances.clamp(min=0) + 1
        weight = ((weight_gradient - bias_gradient * means) @ axes / curvature) @ axes.T
        bias = bias_gradient / (_CURVATURE * counts + 1) - (weight * means).sum(1, keepdim=True)
        return torch.cat([weight, bias], 1)

    def unpack_parameters(parameters: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = parameters[:, :-1], parameters[:, -1].masked_fill(~is_present, -torch.inf)
        return weight.float().to(examples.device), bias.float().to(examples.device)

    def compute_loss(parameters: Tensor) -> tuple[float, Tensor]:
        loss, gradient = _compute_cross_entropy(examples, *unpack_parameters(parameters))
        # The mean over classes affects no prediction and is 0 at the optimum: do not penalise it.
        weight = (parameters[:, :-1] - parameters[is_present, :-1].mean(0)) * is_present[:, None]
        gradient[:, :-1] += weight
        return (loss + weight.square().sum() / 2).item(), gradient

    initial = torch.cat([torch.zeros_like(means), counts.log()], 1)
    tolerance = _TOLERANCE * example_count * min(1, example_count / _LARGE_DATASET_SIZE) ** 2
    parameters = _minimise_loss(compute_loss, initial, precondition, tolerance)
    return LinearClassifier(examples.standardise, *unpack_parameters(parameters))


def _compute_moments(examples: CachedExamples, class_count: int) -> list[Tensor]:
    """Return each class's example count and feature sum, and the features' Gram matrix."""
    dims = len(examples.standardise.mean)
    counts, sums, gram_matrix = (
        torch.zeros(shape, dtype=torch.float64)
        for shape in (class_count, (class_count, dims), (dims, dims))
    )
    for features, classes in examples:
        counts += torch.bincount(classes, minlength=class_count).cpu()
        sums += features.new_zeros(class_count, dims).index_add_(0, classes, features).cpu()
        gram_matrix += linear(features.T, features.T).cpu()
    return [counts, sums, gram_matrix]


def _compute_cross_entropy(
    examples: CachedExamples, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the summed loss and its (classes, dims + 1) gradient."""
    losses, weight_gradient, bias_gradient = [], torch.zeros_like(weight), torch.zeros_like(bias)
    for features, classes in examples:
        # Both matrix products and the softmax are fastest in the (classes, examples) layout.
        log_probabilities = linear(weight, features).add_(bias[:, None]).log_softmax(0)
        losses.append(-log_probabilities.gather(0, classes[None]).sum())
        residuals = log_probabilities.clamp_(min=-50).exp_()  # denormals are slow to multiply
        residuals.scatter_add_(0, classes[None], residuals.new_full((1, len(classes)), -1))
        weight_gradient += linear(residuals, features.T)
        bias_gradient += residuals.sum(1)
    gradient = torch.cat([weight_gradient, bias_gradient[:, None]], 1)
    return torch.stack(losses).cpu().double().sum(), gradient.cpu().double()


def _minimise_loss(
    compute_loss: Callable[[Tensor], tuple[float, Tensor]],
    parameters: Tensor,
    precondition: Callable[[Tensor], Tensor],
    tolerance: float,
) -> Tensor:
    """Run L-BFGS until `_CONVERGENCE_WINDOW` iterations reduce the loss by less than `tolerance`.

    `torch.optim.LBFGS` has no preconditioner, and with this stopping rule it would evaluate some
    points twice, at the cost of a pass over the data each.
    """
    loss, gradient = compute_loss(parameters)
    losses = deque([loss], _CONVERGENCE_WINDOW + 1)
    history: deque[tuple[Tensor, Tensor]] = deque(maxlen=_HISTORY_SIZE)
    for _ in create_progress_bar("probe", iter(range(MAX_ITERATIONS)), unit=" passes", leave=False):
        step = -_apply_inverse_hessian(gradient, history, precondition)
        for _ in range(_MAX_BACKTRACKS):
            loss, new_gradient = compute_loss(parameters + step)
            if loss <= losses[-1] + 1e-4 * _dot(gradient, step):
                break
            step /= 3
        else:
            return parameters  # Any further decrease is below the rounding error.
        if _dot(step, new_gradient - gradient) > 0:
            history.append((step, new_gradient - gradient))
        parameters, gradient = parameters + step, new_gradient
        losses.append(loss)
        if len(losses) > _CONVERGENCE_WINDOW and losses[0] - loss <= tolerance:
            return parameters
    logger.warning(f"the probe did not converge in {MAX_ITERATIONS} iterations.")
    return parameters


def _apply_inverse_hessian(
    vector: Tensor, history: deque[tuple[Tensor, Tensor]], precondition: Callable[[Tensor], Tensor]
) -> Tensor:
    """Run the two-loop recursion over past (step, gradient change) pairs."""
    weights = []
    for step, change in reversed(history):
        weights.append(_dot(step, vector) / _dot(step, change))
        vector = vector.sub(change, alpha=weights[-1])
    vector = precondition(vector)
    if history:
        step, change = history[-1]
        vector = vector * (_dot(step, change) / _dot(change, precondition(change)))
    for (step, change), weight in zip(history, reversed(weights), strict=True):
        vector.add_(step, alpha=weight - _dot(change, vector) / _dot(step, change))
    return vector


def _dot(first: Tensor, second: Tensor) -> float:
    return torch.dot(first.flatten(), second.flatten()).item()


def fit_ridge(features: Tensor, targets: Tensor) -> Callable[[Tensor], Tensor]:
    """Fit (examples, dims) features to (examples,) targets for each of `RIDGE_PENALTIES`.

    Returns:
        A function from (examples, dims) features to (examples, penalties) predictions.
    """
    standardise, mean = fit_standardiser([features]), targets.mean()
    standardised = standardise(features)
    eigenvalues, axes = torch.linalg.eigh(standardised.T @ standardised)
    projections = axes.T @ (standardised.T @ (targets - mean))
    weights = axes @ (projections[:, None] / (eigenvalues[:, None] + RIDGE_PENALTIES))
    return lambda test_features: standardise(test_features) @ weights + mean


def predict_by_ridge(reader: ExampleReader, split: ProbeSplit) -> Tensor:
    """Return (test files,) predictions, with the penalty cross-validated on the training split."""
    features, test_features = (
        next(reader.read_blocks(files, len(files)))[0].double()
        for files in (split.training, split.test)
    )
    targets = torch.tensor([file.value for file in split.training], dtype=torch.float64)
    # New speakers need a larger penalty than new recordings, so use the test split's units.
    columns = split.unit_columns or ["speaker"] * (split.has_overlap("speaker") is False)
    candidates = [split.find_training_units(columns)[0], split.find_training_units([])[0]]
    candidates.append(split.training_audio.merge_overlaps())
    units = next((units for units in candidates if units.any()), candidates[0])
    fold_count = min(_RIDGE_FOLD_COUNT, len(set(units.tolist())))
    folds = torch.from_numpy(assign_folds(units, [[0]] * len(units), fold_count, split.config.seed))
    errors = torch.zeros_like(RIDGE_PENALTIES)
    for fold in range(fold_count) if fold_count > 1 else ():
        predict = fit_ridge(features[folds != fold], targets[folds != fold])
        errors += (predict(features[folds == fold]) - targets[folds == fold, None]).square().sum(0)
    return fit_ridge(features, targets)(test_features)[:, errors.argmin()]
