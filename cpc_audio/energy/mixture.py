"""The mixture components of `PixelEnergy`, which determine the global shape of a digit.

A component is a k-means cluster of training images. Running the network once per component would
make the exact likelihood hundreds of times slower, so components enter only in the output layer.
The grey levels are divided into a few bins, and a component adds one energy to all levels of a
bin: its negative log-probability under stick-breaking, where sigmoid gate g is the probability
that the bin is above g, given that it is at least g. A gate's logit is the dot product of a query,
which the network computes from the preceding pixels, and a key, which encodes the component's mean
image around the pixel.
"""

import math
import warnings

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_audio.kernels import linear

_BIN_EDGES = (0.25, 0.6, 0.9)  # as fractions of the level count; level 0 has its own bin
_PATCH_RADIUS = 4
_MAX_LOGIT = 80.0  # keeps exp() finite in float32
_KEY_HIDDEN_SIZE, _KEY_SIZE = 64, 24
_PIXELS_PER_BLOCK = 384
_PCA_DIMENSIONS, _KMEANS_ITERATIONS = 40, 30
_MIN_IMAGES_PER_COMPONENT = 50  # on average; a smaller cluster would memorise its images


class Mixture(nn.Module):
    """The component priors, and the energy that each component adds to each bin.

    Attributes:
        means: (components, rows, columns), the mean image of each cluster, in [0, 1].
        priors: (components,), the fraction of training images in each cluster. Can be 0.
        level_bins: (levels,), the bin of each grey level.
        bin_sizes: The number of levels in each bin.
    """

    means: Tensor
    priors: Tensor
    level_bins: Tensor
    gate_signs: Tensor

    def __init__(self, count: int, shape: tuple[int, int], levels: int, width: int) -> None:
        super().__init__()
        edges = sorted({0, 1, levels, *(math.ceil(edge * levels) for edge in _BIN_EDGES)})
        self.bin_sizes: list[int] = np.diff(edges).tolist()
        bins = torch.arange(len(self.bin_sizes))[:, None]
        gates = bins.T[:, :-1]
        level_bins = np.repeat(range(len(bins)), self.bin_sizes).tolist()
        self.level_bins = nn.Buffer(torch.tensor(level_bins), persistent=False)
        # (bins, gates): 1 if the bin is above the gate's index, -1 if equal, 0 if below.
        signs = (gates < bins).float() - (gates == bins).float()
        self.gate_signs = nn.Buffer(signs, persistent=False)
        self.means = nn.Buffer(torch.zeros(count, *shape))
        self.priors = nn.Buffer(torch.full((count,), 1 / count))
        self.key_hidden = nn.Linear((2 * _PATCH_RADIUS + 1) ** 2, _KEY_HIDDEN_SIZE)
        self.key_output = nn.Linear(_KEY_HIDDEN_SIZE, _KEY_SIZE - 1)
        self.query = nn.Linear(width, gates.numel() * _KEY_SIZE)
        for parameter in self.query.parameters():
            nn.init.zeros_(parameter)

    def fit_clusters(self, images: np.ndarray, seed: int) -> None:
        """Set `means` and `priors` by k-means on the principal components of the images.

        Args:
            images: (n, rows, columns) in uint8. Few images leave some components with prior 0.
            seed: Seeds the clustering.
        """
        pixels = torch.from_numpy(images).flatten(1) / (len(self.level_bins) - 1)
        count = min(len(self.priors), len(images) // _MIN_IMAGES_PER_COMPONENT)
        labels = torch.zeros(len(images), dtype=torch.long)
        if count > 1:
            from sklearn.cluster import KMeans
            from sklearn.exceptions import ConvergenceWarning

            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                axes = torch.pca_lowrank(pixels, min(_PCA_DIMENSIONS, *pixels.shape))[2]
            kmeans = KMeans(count, max_iter=_KMEANS_ITERATIONS, random_state=seed % 2**32)
            # Duplicate images can leave clusters empty, which is harmless: their prior is 0.
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                labels = torch.from_numpy(kmeans.fit_predict((pixels @ axes).numpy())).long()
        sizes = labels.bincount(minlength=len(self.priors))
        sums = torch.zeros(len(sizes), pixels.shape[1]).index_add_(0, labels, pixels)
        self.means.copy_((sums / sizes.clamp(min=1)[:, None]).view(self.means.shape))
        self.priors.copy_(sizes / len(images))

    def assign_components(self, images: Tensor) -> Tensor:
        """Map images (n, rows, columns) to the index (n,) of the nearest mean."""
        means, pixels = self.means.flatten(1), images.flatten(1) / (len(self.level_bins) - 1)
        scores = linear(pixels, means) - means.square().sum(1) / 2
        return scores.masked_fill(self.priors == 0, -math.inf).argmax(1)

    def compute_queries(self, hidden: Tensor) -> Tensor:
        """Map the network's last hidden layer (n, width) to queries (n, gates, key size)."""
        queries = linear(hidden, self.query.weight, self.query.bias)
        return queries.float().unflatten(1, (-1, _KEY_SIZE))

    def compute_keys(self, components: Tensor, positions: Tensor) -> Tensor:
        """Map component indices (n,) and raster positions (n,) to keys (n, key size)."""
        side, columns = 2 * _PATCH_RADIUS + 1, self.means.shape[2]
        windows = F.pad(self.means, [_PATCH_RADIUS] * 4).unfold(1, side, 1).unfold(2, side, 1)
        patches = windows[components, positions // columns, positions % columns].flatten(1)
        keys = self.key_output(self.key_hidden(2 * patches).relu())
        return F.pad(keys, (0, 1), value=1.0)  # the constant gives each gate a bias

    def compute_bin_energies(
        self, queries: Tensor, components: Tensor, positions: Tensor
    ) -> Tensor:
        """Map the queries, components (n,) and positions (n,) of n pixels to energies (n, bins)."""
        logits = (queries * self.compute_keys(components, positions)[:, None]).sum(2)
        terms = F.softplus(-logits[:, None] * self.gate_signs)
        return (terms * self.gate_signs.abs()).sum(2)

    def compute_log_joint(self, queries: Tensor, values: Tensor, log_masses: Tensor) -> Tensor:
        """Return log prior - sum over pixels of (bin energy + log Z), (n, components).

        Args:
            queries: (n, pixels, gates, key size), for the first pixels in raster order.
            values: (n, pixels), their grey levels.
            log_masses: (n, pixels, bins), the log of each bin's sum of exp(-shared energy).
        """
        components = self.priors.nonzero()[:, 0]
        offsets = log_masses.amax(2, keepdim=True)
        masses = (log_masses - offsets).exp()
        totals = queries.new_zeros(len(values), len(components))
        # A small batch scores several positions per iteration, to amortise Python's overhead.
        block_size = max(1, _PIXELS_PER_BLOCK // max(1, len(values)))
        for positions in torch.arange(values.shape[1], device=values.device).split(block_size):
            keys = self.compute_keys(
                components.repeat(len(positions)), positions.repeat_interleave(len(components))
            ).unflatten(0, (len(positions), -1))
            block_queries, block_values, block_masses = (
                tensor.transpose(0, 1).index_select(0, positions)
                for tensor in (queries, values, masses)
            )
            logits = block_queries.flatten(1, 2) @ keys.mT
            logits = logits.view(-1, queries.shape[2], len(components))  # one row for each pixel
            signs = self.gate_signs[self.level_bins[block_values.flatten().long()]]
            rows, gates = signs.nonzero(as_tuple=True)  # most pixels reach only the first gate
            terms = F.logsigmoid(logits[rows, gates] * signs[rows, gates, None])
            totals.index_add_(0, rows % len(values), terms)
            # Z is the expected mass of the bin that the gates select, evaluated from the last gate.
            odds, block_masses = logits.clamp_(max=_MAX_LOGIT).exp_(), block_masses.flatten(0, 1)
            z = block_masses[:, -1:]
            for gate in reversed(range(odds.shape[1])):
                z = block_masses[:, gate, None].addcmul(odds[:, gate], z)
                z /= odds[:, gate].add_(1)
            totals -= z.log_().view(len(positions), *totals.shape).sum(0)
        totals -= offsets.sum(1)
        return self.priors.log().repeat(len(values), 1).index_add_(1, components, totals)
