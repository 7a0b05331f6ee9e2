"""Running each step on a whole batch, in one process or in each torchrun rank."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from cpc_audio.runtime.device import seed_torch
from cpc_audio.runtime.distributed import barrier
from cpc_audio.training.executors.base import StepExecutor
from cpc_audio.training.loader import load_batches
from cpc_audio.training.optimiser import Optimiser
from cpc_audio.training.task import Task


class _LossModule(nn.Module):
    """Exposes a task's loss as `forward`, which DistributedDataParallel requires."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.module, self._compute_metrics = task.module, task.loss_and_metrics

    def forward(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        metrics = self._compute_metrics(batch)
        objective = metrics.get("objective", metrics["loss"])
        return objective, {name: value.detach() for name, value in metrics.items()}


@contextmanager
def _use_deterministic_algorithms() -> Iterator[None]:
    """Replace a GPU's atomic additions, whose order varies, so that a seeded run repeats."""
    if torch.are_deterministic_algorithms_enabled():
        yield
        return
    settings: Any = torch.utils.deterministic
    previous_fill = settings.fill_uninitialized_memory
    settings.fill_uninitialized_memory = False  # it would launch a kernel for each allocation
    torch.use_deterministic_algorithms(True, warn_only=True)  # a custom task may use any operation
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = previous_fill


class EagerExecutor(StepExecutor):
    """Runs steps in the calling process, with batches prefetched in the background."""

    def __init__(self, task: Task, optimiser: Optimiser, device: torch.device, seed: int) -> None:
        super().__init__(task, optimiser, device, seed)
        self._loss_module: nn.Module = _LossModule(task)

    @contextmanager
    def start(self, first_step: int) -> Iterator[None]:
        if self.task.loads_quickly and self.device.type == "cpu":
            self._batches = (self.task.batch(step) for step in itertools.count(first_step))
        else:
            self._batches = load_batches(self.task.batch, first_step, self.device)
        algorithms = nullcontext() if self.device.type == "cpu" else _use_deterministic_algorithms()
        with closing(self._batches), algorithms:
            self._next_batch = next(self._batches)
            yield

    def run_step(self, step: int, learning_rate: float) -> dict[str, Tensor]:
        seed_torch(self.device, step, self.seed)
        objective, metrics = self._loss_module(self.task.transform_batch(self._next_batch))
        self.optimiser.step(objective, learning_rate)
        # Loading now lets the next collective report a load error before any rank awaits gradients.
        self._next_batch = next(self._batches)
        return metrics


class DistributedExecutor(EagerExecutor):
    """Averages gradients over torchrun ranks, each of which loads a batch of its own."""

    def __init__(self, task: Task, optimiser: Optimiser, device: torch.device, seed: int) -> None:
        super().__init__(task, optimiser, device, seed)
        barrier()
        self._loss_module = nn.parallel.DistributedDataParallel(
            self._loss_module,
            process_group=_get_gradient_group("nccl" if device.type == "cuda" else "gloo"),
            gradient_as_bucket_view=True,
            find_unused_parameters=task.has_unused_parameters,
        )


@functools.cache
def _get_gradient_group(backend: str) -> Any:
    return torch.distributed.new_group(backend=backend)
