"""Runs each benchmark case in a new process, which has its own peak memory and allocator state."""

import importlib
import json
import os
import pkgutil
import resource
import subprocess
import sys
import time
from typing import Any, NamedTuple

# A child inherits its parent's peak RSS, so a minimal interpreter launches and measures it.
_LAUNCHER = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
status = subprocess.call(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(status)
"""
RSS_UNITS_PER_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10
CPU_TIME_VARIABLE = "BENCHMARK_CPU_TIME"
"""If this environment variable is set, times are CPU times, which other programs affect less."""
_FUNCTION_NAMES = {"report": "write_report", "train-classifier": "train_classifier"}


class Measurement(NamedTuple):
    """The cost and the result of one case.

    Attributes:
        interface: "CLI" or "Python".
        seconds: The wall time, or the CPU time if `CPU_TIME_VARIABLE` is set.
        megabytes: The peak RSS of the largest process.
        result: What the case returned or printed.
    """

    interface: str
    seconds: float
    megabytes: float
    result: Any


def read_clock() -> float:
    """Return the wall time in seconds, or the CPU time of this process and its exited children."""
    if not os.environ.get(CPU_TIME_VARIABLE):
        return time.perf_counter()
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure_process(*arguments: object) -> Measurement:
    """Measure `python ARGUMENTS` from start to exit. The result is its stdout."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *command], capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(f"{process.stderr}\nThis case failed: {' '.join(command)}")
    *output_lines, last_line = process.stdout.splitlines()
    wall_seconds, cpu_seconds, peak_rss = map(float, last_line.split())
    seconds = cpu_seconds if os.environ.get(CPU_TIME_VARIABLE) else wall_seconds
    megabytes = peak_rss / RSS_UNITS_PER_MEGABYTE
    return Measurement("Python", seconds, megabytes, "\n".join(output_lines))


def measure_command(command: str, *arguments: object, **options: object) -> Measurement:
    """Measure a `cpc-audio` command, including its startup. The result is its JSON output."""
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
    ]
    measurement = measure_process("-m", "cpc_audio", command, *arguments, *flags, "--json")
    return measurement._replace(interface="CLI", result=json.loads(measurement.result))


def measure_call(function: str, *arguments: object, **options: object) -> Measurement:
    """Measure one call of "module:function", excluding imports. Paths are passed as strings."""
    request = json.dumps([function, arguments, options], default=str)
    measurement = measure_process(__file__, request)
    seconds, result = json.loads(measurement.result)
    return measurement._replace(seconds=seconds, result=result)


def measure_api(command: str, *arguments: object, **options: object) -> Measurement:
    """Measure the Python equivalent of `measure_command`."""
    return measure_call(f"cpc_audio:{_FUNCTION_NAMES.get(command, command)}", *arguments, **options)


def measure_self_timed(function: str, *arguments: object) -> Measurement:
    """Like `measure_call`, for a function that times itself and returns the seconds."""
    measurement = measure_call(function, *arguments)
    return measurement._replace(seconds=measurement.result)


def _call_and_print(name: str, arguments: list[Any], options: dict[str, Any]) -> None:
    function = pkgutil.resolve_name(name)
    # These functions import their backends lazily, and imports must not be timed.
    if name.removeprefix("cpc_audio:") in ("extract", "transcribe", "classify", "detect"):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        for module in "onnxruntime", "cpc_audio.models.loading":
            importlib.import_module(module)
    start_time = read_clock()
    result = function(*arguments, **options)
    print(json.dumps([read_clock() - start_time, result], default=str))


if __name__ == "__main__":
    _call_and_print(*json.loads(sys.argv[1]))
