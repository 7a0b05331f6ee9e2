"""The interface between the training loop and the model, data and loss that it trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cpc_audio.runtime.tensorfile import save_tensors

VALIDATION_INTERVAL = 250
"""Training steps between validations."""


class Task(ABC):
    """A training problem. A subclass must define `module`, `batch` and `loss_and_metrics`.

    Attributes:
        module: The `torch.nn.Module` to train. Checkpoints store its `state_dict`.
        dtype: The precision of the forward pass. Muon iterates in the same precision.
        unit: The unit in which throughput is reported, such as `audio_seconds`.
        units_per_step: The size of one batch, in that unit.
        learning_rate_factors: Learning rate multipliers, keyed by a prefix of parameter names.
        has_unused_parameters: Whether a step may leave a trainable parameter without a gradient.
        loads_quickly: Whether `batch` takes under a millisecond, so prefetching does not pay.
        is_separable: Whether a batch may be split along axis 0 and its shards' metrics averaged.
            All tensors must then have a fixed shape with the examples on axis 0, in one or
            several consecutive rows each, and `loss_and_metrics` must be stateless and
            deterministic. A loss that compares examples must get them from `gather_examples`.
        has_batch_shards: Whether `get_batch_shard` is implemented. Shards may differ in shape,
            and `loss_and_metrics` may use PyTorch's random number generator.
        gather_examples: Maps a tensor computed from a shard, (shard size, ...), to the same
            tensor for the whole batch, (batch size, ...). The loop sets it.
        progress: The fraction of the budget used, 0 to 1. The loop sets it before each step.
    """

    module: Any
    dtype: torch.dtype = torch.float32
    unit: str = "steps"
    units_per_step: float = 1.0
    learning_rate_factors: Mapping[str, float] = {}
    has_unused_parameters: bool = False
    loads_quickly: bool = False
    is_separable: bool = False
    has_batch_shards: bool = False
    gather_examples: Callable[[Tensor], Tensor] = staticmethod(lambda examples: examples)
    progress: float = 0.0

    @abstractmethod
    def batch(self, step: int) -> Any:
        """Load the batch for `step`: CPU tensors, alone or in tuples, lists or dicts.

        It must depend only on the step and the rank, because checkpoints store no loader state.
        It runs ahead of training in another thread or process, so use a local generator such as
        `numpy.random.default_rng(step)`.
        """

    def prepare(self) -> None:  # noqa: B027
        """Do slow setup before the first step. It is not charged to a `--minutes` budget."""

    def transform_batch(self, batch: Any) -> Any:
        """Return the input of `loss_and_metrics`, given a batch that is on the training device.

        Override it for deterministic tensor operations, such as applying sampled augmentation.
        """
        return batch

    @abstractmethod
    def loss_and_metrics(self, batch: Any) -> dict[str, Tensor]:
        """Compute named scalars, including `loss`, from a batch on the training device.

        The loop minimises `objective` if it is present, and `loss` otherwise.
        """

    def get_batch_shard(self, step: int, shard_index: int, shard_count: int) -> Any:
        """Load one of `shard_count` equally expensive parts of the batch for `step`."""
        raise NotImplementedError

    def change_stage(self) -> bool:
        """Start the next training stage if it is due, and return whether one started.

        Every rank calls it before each step and before that step's checkpoint. It may overwrite
        parameters and buffers. When it returns True, prefetched batches are loaded again.
        """
        return False

    def get_stage_progress(self, progress: float) -> float:
        """Map the run's `progress` to a position in the learning rate schedule, both 0 to 1."""
        return progress

    def should_validate(self, step: int) -> bool:
        """Return whether to validate after `step` steps."""
        return step % VALIDATION_INTERVAL == 0

    def validate(self, step: int) -> dict[str, float]:
        """Return metrics on held-out data. The module is in eval mode and gradients are off."""
        return {}

    def save_weights(self, path: Path) -> None:
        """Write the run's model.safetensors to `path`. The loop calls it at every checkpoint."""
        save_tensors(path, "a task's weights", self.module.state_dict())


def average_metrics(rows: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
    """Return the mean of each metric over `rows`, with a single device synchronisation."""
    table = torch.stack([row[name] for row in rows for name in rows[0]]).view(len(rows), -1)
    return dict(zip(rows[0], table.mean(0).tolist(), strict=True))
