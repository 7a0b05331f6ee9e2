"""Calibration, the detection threshold, and the metrics and plots of a classifier run."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cpc_audio.runtime.plotting import Figure, create_figure, styled_png

TARGET_FALSE_ALARMS_PER_HOUR = 1.0
MIN_THRESHOLD = 0.5
_TAIL_SIZE = 20
_MAX_THRESHOLD_LOGIT = 15.0


def fit_calibration(logits: Tensor, targets: Tensor, *, is_softmax: bool) -> tuple[Tensor, float]:
    """Fit a gain and an offset for held-out logits, by Platt scaling.

    The targets get Laplace smoothing, so a few separable examples do not give
    probabilities of exactly 0 or 1.

    Args:
        logits: (examples, classes) if `is_softmax`, and otherwise any shape. On the CPU.
        targets: A boolean tensor of the same shape.
        is_softmax: Whether the classes are exclusive. The offset then has no effect.

    Returns:
        The positive gain and the offset, shape (2,), and the cross-entropy that they give.
    """
    if is_softmax:
        smoothing = 1 / (len(logits) + 2)
        smoothed = (1 - smoothing) * targets + smoothing / logits.shape[1]
    else:
        smoothed = torch.where(targets, 1 - 1 / (targets.sum() + 2), 1 / ((~targets).sum() + 2))
    compute_loss = F.cross_entropy if is_softmax else F.binary_cross_entropy_with_logits
    parameters = torch.zeros(2, requires_grad=True)
    optimiser = torch.optim.LBFGS([parameters], max_iter=50, line_search_fn="strong_wolfe")

    def get_gain() -> Tensor:
        return (2 * parameters[0].tanh()).exp()  # bounded, so that chance results stay finite

    def compute_gradient() -> Tensor:
        optimiser.zero_grad()
        loss = compute_loss(logits * get_gain() + parameters[1], smoothed, reduction="sum")
        loss.backward()
        return loss

    optimiser.step(compute_gradient)
    return torch.stack([get_gain(), parameters[1]]).detach(), compute_gradient().item()


def estimate_threshold(peak_logits: np.ndarray, hours: float, positive_logits: np.ndarray) -> float:
    """Return the probability that background audio is expected to exceed once an hour per class.

    An hour of audio holds too few such peaks to count, so the highest peaks are extrapolated
    with an exponential tail. That is unreliable with little background, so it may raise the
    threshold at most halfway from the highest peak to the median positive. The result is at least
    `MIN_THRESHOLD`.

    Args:
        peak_logits: (peaks,), the calibrated local maxima of the held-out background's logits.
        hours: The duration of that background times the number of classes.
        positive_logits: The calibrated logits of the held-out clips for their own classes.
    """
    allowed_count = TARGET_FALSE_ALARMS_PER_HOUR * hours
    tail = np.sort(peak_logits)[::-1][: max(_TAIL_SIZE, math.ceil(4 * allowed_count))]
    logit = tail[-1] + (tail.mean() - tail[-1]) * math.log(len(tail) / allowed_count)
    logit = min(logit, max(tail[0], (tail[0] + np.median(positive_logits)) / 2))
    return max(MIN_THRESHOLD, 1 / (1 + math.exp(-np.clip(logit, 0, _MAX_THRESHOLD_LOGIT))))


def compute_metrics(
    references: Sequence[Sequence[str]], predictions: Sequence[Sequence[str]], classes: list[str]
) -> dict[str, Any]:
    """Compare each clip's predicted labels with its reference labels.

    A clip is correct if the two sets are equal, so an unknown reference label, or a missing
    prediction, counts as an error.

    Returns:
        `accuracy`; `precision` and `recall` by class, which are None where undefined; and
        `confusion`, the counts of each true class (rows) with each predicted class (columns).
    """
    actual, predicted = (
        np.array([[name in row for name in classes] for row in rows], int)
        for rows in (references, predictions)
    )
    hits = (actual * predicted).sum(0).tolist()

    def divide_hits(totals: np.ndarray) -> dict[str, float | None]:
        triples = zip(classes, hits, totals.tolist(), strict=True)
        return {name: hit_count / total if total else None for name, hit_count, total in triples}

    pairs = zip(references, predictions, strict=True)
    return {
        "accuracy": sum(set(reference) == set(labels) for reference, labels in pairs) / len(actual),
        "precision": divide_hits(predicted.sum(0)),
        "recall": divide_hits(actual.sum(0)),
        # A correct label of a multi-label clip is not a confusion with its other labels.
        "confusion": (actual.T @ (predicted * (1 - actual)) + np.diag(hits)).tolist(),
    }


@styled_png
def plot_detection_tradeoff(
    positive_scores: np.ndarray, peak_scores: np.ndarray, hours: float, threshold: float
) -> Figure:
    """Plot the miss rate against false alarms per hour, and mark the default `threshold`.

    Args:
        positive_scores: The probabilities of the held-out clips for their own classes.
        peak_scores: The probabilities of the peaks in the held-out background.
        hours: The duration of that background times the number of classes.
        threshold: The default threshold.
    """
    thresholds = np.append(np.sort(peak_scores)[-1000:], [1.0, threshold])
    misses = 100 * (positive_scores[:, None] < thresholds).mean(0)
    false_alarms = (peak_scores[:, None] >= thresholds).sum(0) / hours
    figure = create_figure(5, 3.5)
    axes = figure.add_subplot(xlabel="false alarms per hour and class", ylabel="missed clips, %")
    axes.set_xscale("symlog", linthresh=1)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.step(false_alarms[:-1], misses[:-1], where="post")
    axes.plot(false_alarms[-1], misses[-1], "o", label=f"default threshold, {threshold:.3f}")
    axes.legend()
    return figure
