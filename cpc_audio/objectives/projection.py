"""Linear projections, fitted without labels, that keep either the phones or the speaker.

A frame's nearest neighbour from another speaker is usually the same phone, so directions in which
such neighbours agree are phonetic. Directions in which two windows of one recording agree describe
the speaker.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from cpc_audio.kernels import linear

_SEARCH_DIMS = 40
_SEARCH_OFFSETS = (-4, 0, 4)  # frames stacked for the search, so neighbours also match in context
_CLUSTER_SIZE = 2500  # frames
_RIDGE = 1e-2
_MIN_CORRELATION = 0.02
# The weight of `frame_covariance` in the noise covariance. It limits the distortion of ABX scores.
_FRAME_VARIANCE_WEIGHT = 0.04
_SPEAKER_WHITENING_POWER = 0.4  # at 0.5, every direction would have the same variance


def fit_phonetic_projection(features: Tensor, speaker_ids: Tensor, output_dims: int) -> Tensor:
    """Run linear discriminant analysis with nearest-neighbour pairs in place of classes.

    Args:
        features: (windows, frames, dims), centred, on the CPU.
        speaker_ids: (windows,).
        output_dims: The number of directions. Any beyond `dims` are zero.

    Returns:
        (dims, output_dims), ordered by neighbour correlation and weighted by its square root. The
        projected features have a mean variance of 1.
    """
    frames = features.flatten(0, 1)
    differences = frames[::2] - frames[_find_neighbours(features, speaker_ids)[::2]]
    total, within = compute_covariance(frames[::3]), compute_covariance(differences) / 2
    correlations, directions = _solve_generalised_eigenproblem(total - within, total)
    directions *= correlations.clamp(min=_MIN_CORRELATION).sqrt()
    return _scale_to_unit_variance(F.pad(directions, (0, output_dims - len(total))), total)


def fit_speaker_projection(means: Tensor, frame_covariance: Tensor, output_dims: int) -> Tensor:
    """Run linear discriminant analysis with pairs of windows in place of classes.

    Args:
        means: (2 * pairs, dims), each window's mean frame, centred. Rows 2i and 2i + 1 are a pair.
        frame_covariance: (dims, dims), the covariance of the frames within a window.
        output_dims: The number of directions, at most `dims`.

    Returns:
        (dims, output_dims). The projected `means` have a mean variance of 1.
    """
    total, within = compute_covariance(means), compute_covariance(means[::2] - means[1::2]) / 2
    noise = within + _FRAME_VARIANCE_WEIGHT * frame_covariance
    ratios, directions = _solve_generalised_eigenproblem(total, noise)
    directions /= ratios.clamp(min=1) ** _SPEAKER_WHITENING_POWER
    return _scale_to_unit_variance(directions[:, :output_dims], total)


def _solve_generalised_eigenproblem(signal: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return descending variance ratios, and their directions as columns that whiten `noise`."""
    variances, axes = _decompose_symmetric(noise)
    whitening = axes / (variances + _RIDGE * variances.mean()).sqrt()
    ratios, rotation = _decompose_symmetric(whitening.T @ signal @ whitening)
    return ratios, whitening @ rotation


def _scale_to_unit_variance(directions: Tensor, covariance: Tensor) -> Tensor:
    mean_variance = (directions * (covariance @ directions)).sum(0).mean()
    return (directions / (mean_variance + 1e-12).sqrt()).float()


def compute_covariance(centred_rows: Tensor) -> Tensor:
    """Map (rows, dims) with zero mean to (dims, dims), in float64."""
    columns = centred_rows.contiguous().T
    return linear(columns, columns).double() / len(centred_rows)


def _decompose_symmetric(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return positive eigenvalues in descending order, and the eigenvectors as columns."""
    values, vectors = torch.linalg.eigh(matrix)
    return values.flip(0).clamp(min=1e-12), vectors.flip(1)


def _find_neighbours(features: Tensor, speaker_ids: Tensor) -> Tensor:
    """Return each flattened frame's nearest frame from another speaker, or else another window."""
    frames = (features - features.mean(1, keepdim=True)).flatten(0, 1)
    variances, axes = _decompose_symmetric(compute_covariance(frames[::3]))
    points = F.normalize(frames @ (axes / variances**0.25)[:, :_SEARCH_DIMS].float(), dim=1)
    stacked = torch.cat([points.roll(-offset, 0) for offset in _SEARCH_OFFSETS], 1)
    window_ids = torch.arange(len(features)).repeat_interleave(features.shape[1])
    # Searching within clusters keeps the cost linear in the number of frames.
    clusters = _assign_clusters(points, math.ceil(len(points) / _CLUSTER_SIZE))
    neighbours = torch.arange(len(points))
    for members in clusters.argsort(stable=True).split(clusters.bincount().tolist()):
        for indices in members.split(2 * _CLUSTER_SIZE) if len(members) else ():
            similarity = linear(stacked[indices], stacked[indices]).numpy()
            for ids in (window_ids[indices].numpy(), speaker_ids[window_ids[indices]].numpy()):
                similarity -= (ids[:, None] == ids) * similarity.dtype.type(10)
            neighbours[indices] = indices[similarity.argmax(1)]
    return neighbours


def _assign_clusters(points: Tensor, cluster_count: int) -> Tensor:
    """Run five iterations of spherical k-means."""
    centroids = points[:: len(points) // cluster_count][:cluster_count]
    for _ in range(5):
        clusters = torch.from_numpy(linear(points, centroids).numpy().argmax(1))
        centroids = F.normalize((1e-3 * centroids).index_add(0, clusters, points), dim=1)
    return clusters
