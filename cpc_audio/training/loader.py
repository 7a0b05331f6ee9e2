"""Prefetching a task's batches and moving them to the training device."""

import itertools
import os
import pickle
import sys
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from cpc_audio.errors import UserError
from cpc_audio.runtime.prefetch import count_cores, prefetch
from cpc_audio.training.interrupts import ignore_stop_signals

_MAX_WORKER_COUNT = 12
_MAX_THREAD_COUNT = 8


def load_batches(
    get_batch: Callable[[int], Any], first_step: int, device: torch.device
) -> Generator[Any]:
    """Yield `get_batch(step)` on `device` for every step from `first_step`, without end."""
    if device.type == "cuda" and sys.platform == "linux":
        yield from load_in_workers(get_batch, first_step, device, get_worker_count())
        return
    thread_count = 1 if device.type == "cpu" else min(_MAX_THREAD_COUNT, torch.get_num_threads())
    with closing(prefetch(get_batch, itertools.count(first_step), thread_count)) as batches:
        for batch in batches:
            yield move_batch(batch, device)


def move_batch(batch: Any, device: torch.device) -> Any:
    """Return `batch` with every tensor in it moved to `device`."""
    is_async = device.type == "cuda"
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=is_async), batch)


def get_worker_count() -> int:
    """Return the number of cores available to this rank, minus one for launching kernels."""
    core_count = count_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(_MAX_WORKER_COUNT, core_count - 1))


def load_in_workers(
    get_batch: Callable[[int], Any], first_step: int, device: torch.device, worker_count: int
) -> Generator[Any]:
    """Like `load_batches`, in forked processes, which do not compete for the trainer's GIL."""
    loader = DataLoader(
        _StepDataset(get_batch),
        batch_size=None,
        collate_fn=lambda batch: batch,
        sampler=itertools.count(first_step),
        num_workers=worker_count,
        pin_memory=device.type == "cuda",
        worker_init_fn=ignore_stop_signals,
        multiprocessing_context="fork",  # shares the corpus, and scripts need no main guard
        generator=torch.Generator(),  # leaves the global generator untouched
    )
    batches: Any = iter(loader)
    try:
        for received in batches:
            batch = pickle.loads(received.data) if isinstance(received, _PickledBatch) else received
            if isinstance(batch, UserError):
                raise batch
            yield move_batch(batch, device)
    finally:
        batches._shutdown_workers()  # they ignore the SIGTERM that Python sends at exit


@dataclass
class _PickledBatch:
    data: bytes

    def pin_memory(self) -> Any:
        """Unpickle and pin the batch. DataLoader calls this on its pinning thread."""
        return tree_map_only(Tensor, Tensor.pin_memory, pickle.loads(self.data))


class _StepDataset(Dataset):
    """Pickles batches itself, because DataLoader hangs when pickling fails on its queue thread."""

    def __init__(self, get_batch: Callable[[int], Any]) -> None:
        self._get_batch, self._has_shared_memory = get_batch, True

    def __getitem__(self, step: int) -> _PickledBatch:
        try:
            batch = self._get_batch(step)
        except UserError as error:  # DataLoader would add a traceback to the message
            batch = error
        if self._has_shared_memory:
            try:
                return _PickledBatch(bytes(ForkingPickler.dumps(batch)))
            except (OSError, RuntimeError):  # /dev/shm is full, or TMPDIR is too long for a socket
                self._has_shared_memory = False
        return _PickledBatch(pickle.dumps(batch))
