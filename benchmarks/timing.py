"""Timing functions that the benchmarks share."""

import statistics
from collections.abc import Callable

import torch
from processes import read_clock

from cpc_audio.kernels.matmul import linear


def measure_median_seconds(
    function: Callable[[], object], device: torch.device, repeat_count: int
) -> float:
    """Return the median seconds of `repeat_count` calls, after one warm-up call."""
    durations = []
    for _ in range(repeat_count + 1):
        start_time = read_clock()
        function()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        durations.append(read_clock() - start_time)
    return statistics.median(durations[1:])


def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOPS of one large matrix product, with the kernel that the models use."""
    size = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device).to(dtype)
    return 2 * size**3 / measure_median_seconds(lambda: linear(matrix, matrix), device, 7)


def describe_machine(device: torch.device) -> str:
    """Return the hardware and the PyTorch version, for the heading of a table."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    kernels = torch.backends.cpu.get_cpu_capability()
    return (
        f"{name}, {kernels} kernels, {torch.get_num_threads()} threads, torch {torch.__version__}"
    )
