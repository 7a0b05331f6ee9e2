"""Data-parallel steps on a few CPU cores, with one forked process per core.

Intra-op threads gain little on a small network and slow its GRU. Here each process computes the
gradient of one shard of the batch. The gradients are summed in a fixed order, and each process
updates a subset of the parameters, which are in shared memory.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from cpc_audio.runtime.device import seed_torch
from cpc_audio.training.executors.base import StepExecutor
from cpc_audio.training.executors.process_group import (
    ForkedProcessGroup,
    can_fork_autograd,
    copy_to_shared_memory,
)
from cpc_audio.training.task import Task

_MAX_PROCESS_COUNT = 4  # with more cores, threads beat ever smaller shards
_MIN_SHARD_SIZE = 4
_UPDATE_OVERHEAD = 2e7  # the fixed cost of one optimiser call, in multiply-adds


def should_fork(task: Task) -> bool:
    """Return whether `ForkedExecutor` can run `task` here, and is faster than threads."""
    process_count = torch.get_num_threads()
    return (
        1 < process_count <= _MAX_PROCESS_COUNT
        and sys.platform == "linux"
        and not torch.accelerator.device_count()  # autograd then has threads, which fork loses
        and (task.has_batch_shards or (task.is_separable and _can_shard_batch(task.batch(0))))
        and can_fork_autograd()
    )


def _can_shard_batch(batch: Any) -> bool:
    process_count, row_count = torch.get_num_threads(), max(map(len, _list_tensors(batch)))
    return _count_examples(batch) >= process_count and row_count >= process_count * _MIN_SHARD_SIZE


class ForkedExecutor(StepExecutor):
    """Splits each batch among as many processes as PyTorch has threads."""

    @contextmanager
    def start(self, first_step: int) -> Iterator[None]:
        task, process_count = self.task, torch.get_num_threads()
        shared_tensors = [*task.module.parameters(), *self.optimiser.get_muon_buffers().values()]
        torch.set_num_threads(1)
        try:
            task.gather_examples = self._gather_examples
            for tensor in shared_tensors:
                tensor.data = copy_to_shared_memory(tensor)
            template = None if task.has_batch_shards else self._load_batch(first_step)
            self._batch_buffers = [
                tree_map_only(Tensor, copy_to_shared_memory, template) for _ in range(process_count)
            ]
            self._buffered_steps = range(0)
            self._gradients = {
                p: copy_to_shared_memory(p.new_zeros(process_count, *p.shape))
                for p in self.optimiser.parameters
            }
            with closing(ForkedProcessGroup()) as self._group:
                self._group.start(process_count, lambda: self.run_step(-1, math.nan))
                yield
        finally:
            del task.gather_examples
            for tensor in shared_tensors:
                tensor.data = tensor.data.clone()
            torch.set_num_threads(process_count)

    def run_step(self, step: int, learning_rate: float) -> dict[str, Tensor]:
        task, group = self.task, self._group
        # The children receive the arguments from rank 0.
        arguments = group.all_gather((step, learning_rate, task.progress))
        step, learning_rate, task.progress = arguments[0]
        shard, weight = self._get_shard(step)
        metrics = task.loss_and_metrics(shard)
        (metrics.get("objective", metrics["loss"]) * weight).backward()
        parameters = [p for p in self._gradients if p.grad is not None]
        for parameter in parameters:
            self._gradients[parameter][group.rank] = cast(Tensor, parameter.grad)
            parameter.grad = None
        rows = group.all_gather([value.item() * weight for value in metrics.values()])
        self._update_parameters(self._partition_parameters(parameters)[group.rank], learning_rate)
        return dict(zip(metrics, torch.tensor(rows).sum(0), strict=True))

    def _gather_examples(self, local: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # validation, which rank 0 runs alone on whole batches
            return local
        constant = local.detach()
        shards = list(map(torch.from_numpy, self._group.all_gather(constant.numpy())))
        # Every rank computes the whole-batch term but differentiates only its own rows, so their
        # gradient must cancel the shard's weight in the mean.
        inverse_weight = sum(map(len, shards)) / len(local)
        shards[self._group.rank] = constant + (local - constant) * inverse_weight
        return torch.cat(shards)

    def _partition_parameters(self, parameters: list[Tensor]) -> list[list[Tensor]]:
        """Balance the update cost over the ranks. Adam's state is private to rank 0."""
        muon_buffers = self.optimiser.get_muon_buffers()
        partitions: list[list[Tensor]] = [[] for _ in range(self._group.size)]
        partitions[0] += [p for p in parameters if p not in muon_buffers]
        costs = [_UPDATE_OVERHEAD] + [0.0] * (self._group.size - 1)
        matrices = [p for p in parameters if p in muon_buffers]
        for matrix in sorted(matrices, key=_estimate_muon_cost, reverse=True):
            least_loaded_rank = costs.index(min(costs))
            partitions[least_loaded_rank].append(matrix)
            costs[least_loaded_rank] += _estimate_muon_cost(matrix)
        return partitions

    def _update_parameters(self, parameters: list[Tensor], learning_rate: float) -> None:
        squared_norms = []
        for parameter in parameters:
            first, *others = self._gradients[parameter]
            parameter.grad = sum(others, first)
            squared_norms.append(torch.vdot(flat := parameter.grad.flatten(), flat).item())
        # fsum is exact, so the norm does not depend on the partition.
        total = math.fsum(value for row in self._group.all_gather(squared_norms) for value in row)
        self.optimiser.apply_gradients(learning_rate, torch.tensor(total**0.5))
        self._group.all_gather()

    def _get_shard(self, step: int) -> tuple[Any, float]:
        """Return this rank's shard of the batch, and its weight in the mean."""
        task, rank, size = self.task, self._group.rank, self._group.size
        if task.has_batch_shards:
            seed_torch(self.device, step * size + rank, self.seed)
            return task.transform_batch(task.get_batch_shard(step, rank, size)), 1 / size
        if step not in self._buffered_steps:  # each rank loads one of the next `size` batches
            loaded = _list_tensors(self._load_batch(step + rank))
            for buffer, tensor in zip(
                _list_tensors(self._batch_buffers[rank]), loaded, strict=True
            ):
                buffer.copy_(tensor)
            self._buffered_steps = range(step, step + size)
            self._group.all_gather()
        batch = self._batch_buffers[step - self._buffered_steps.start]
        example_count = _count_examples(batch)

        def select_shard_rows(tensor: Tensor) -> Tensor:
            return tensor.unflatten(0, (example_count, -1)).tensor_split(size)[rank].flatten(0, 1)

        shard = tree_map_only(Tensor, select_shard_rows, batch)
        return shard, _count_examples(shard) / example_count

    def _load_batch(self, step: int) -> Any:
        return self.task.transform_batch(self.task.batch(step))


def _estimate_muon_cost(matrix: Tensor) -> float:
    short, long = sorted([len(matrix), matrix.numel() // len(matrix)])
    return short**2 * (short + 2 * long) + 200 * matrix.numel() + _UPDATE_OVERHEAD


def _list_tensors(batch: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]


def _count_examples(batch: Any) -> int:
    return min(map(len, _list_tensors(batch)))
