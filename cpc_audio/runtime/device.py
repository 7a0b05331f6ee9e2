"""Selecting the device and precision, and controlling PyTorch's threads and generators."""

import functools
import logging
import os
from contextlib import AbstractContextManager
from typing import Any, get_args

import torch

from cpc_audio.config import Precision
from cpc_audio.errors import ConfigError, is_out_of_memory
from cpc_audio.runtime.distributed import create_rank_rng, get_world_size

logger = logging.getLogger(__name__)


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device `name`. `auto` selects a working CUDA GPU, and otherwise the CPU.

    `auto` never selects MPS, which has no GRU kernel and is slower than the CPU.

    Raises:
        ConfigError: The name is invalid, or PyTorch cannot run on that device.
    """
    if name == "auto":
        if not _count_devices("cuda"):
            return torch.device("cpu")
        if problem := _diagnose_kernel_launch(torch.device("cuda")):
            logger.warning(f"Using the CPU. {problem}")
        return torch.device("cpu" if problem else "cuda")
    device_type, colon, index = str(name).partition(":")
    if device_type not in ("cpu", "cuda", "mps") or (colon and not index.isdecimal()):
        raise ConfigError(f"'{name}' is not a device. Use auto, cpu, cuda, cuda:N or mps.")
    if int(index or 0) >= (device_count := _count_devices(device_type)):
        available = f"only {device_count}" if device_count else "no"
        raise ConfigError(
            f"--device {name} is unavailable: PyTorch {torch.__version__} finds {available} "
            f"{device_type.upper()} GPU on this machine. Omit --device, or use --device cpu."
        )
    if device_type == "cuda" and (problem := _diagnose_kernel_launch(torch.device(name))):
        raise ConfigError(f"{problem} Or use --device cpu.")
    return torch.device(name)


def _count_devices(device_type: str) -> int:
    if device_type == "cuda":
        return torch.cuda.device_count() if torch.cuda.is_available() else 0
    return int(device_type == "cpu" or torch.backends.mps.is_available())


def _diagnose_kernel_launch(device: torch.device) -> str | None:
    """Describe why a kernel fails. `is_available` is also true for an unsupported GPU."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0]
        return (
            f"PyTorch {torch.__version__} finds a GPU but cannot run on {device} ({cause}). "
            "Install a build that supports this GPU: see pytorch.org/get-started."
        )
    return None


def choose_rank_device(name: str) -> torch.device:
    """Like `choose_device`, but give each torchrun rank the GPU of its local rank."""
    if get_world_size() > 1 and name != "cpu" and (name != "auto" or _count_devices("cuda")):
        if name not in ("auto", "cuda"):
            raise ConfigError(
                f"Several ranks cannot share {name}. Use --device cuda or --device cpu, and "
                "select GPUs with CUDA_VISIBLE_DEVICES."
            )
        local_rank, gpu_count = int(os.environ["LOCAL_RANK"]), _count_devices("cuda")
        if 0 < gpu_count <= local_rank:
            raise ConfigError(
                f"This machine has more ranks than its {gpu_count} GPUs. Use --nproc-per-node gpu."
            )
        name = f"cuda:{local_rank}" if gpu_count else "cuda"
    device = choose_device(name)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device.index)  # otherwise pinning memory opens a context on GPU 0
    return device


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bf16 instructions. Emulation is far slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the dtype of activations for `precision` on `device`. Weights stay in fp32.

    Raises:
        ConfigError: `precision` is invalid, or is `bf16` on a device without bf16 instructions.
    """
    if precision not in get_args(Precision):
        raise ConfigError(f"--precision must be auto, fp32 or bf16, not '{precision}'.")
    if precision == "bf16" and not has_bf16(device):
        raise ConfigError(
            f"This machine's {device.type} has no bf16 instructions. Use --precision auto or fp32."
        )
    return torch.bfloat16 if precision != "fp32" and has_bf16(device) else torch.float32


def get_preload_capacity(device: torch.device) -> int:
    """Return the bytes of training data that may be held on `device`; 0 for the CPU."""
    if device.type == "cuda":  # not its free memory, so that a resumed run decides the same way
        return torch.cuda.get_device_properties(device).total_memory // 4
    return 0 if device.type == "cpu" else 1 << 30


def limit_local_threads(thread_count: int) -> AbstractContextManager[object]:
    """Limit OpenMP in this thread only. `torch.set_num_threads` affects later threads too."""
    return _get_openmp_controller().limit(limits=thread_count)


@functools.cache
def _get_openmp_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="openmp")


def fork_torch_rng(device: torch.device) -> AbstractContextManager[None]:
    """Return a context that restores the CPU's and `device`'s generator state on exit."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")


def seed_torch(device: torch.device, *key: int) -> None:
    """Seed PyTorch's generators from `key` and the rank, so that dropout repeats on resume."""
    seed = int(create_rank_rng(*key).integers(2**63))
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
