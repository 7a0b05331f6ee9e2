"""Checks that the benchmarks run and measure what they report. No test asserts a speed."""

import importlib
import json
import os
import platform
import re
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from conftest import ROOT, TINY, as_flags
from torch.utils.flop_counter import FlopCounterMode

from cpc_audio.cli import COMMANDS
from cpc_audio.config import ModelConfig


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    importlib.import_module("children")  # configures the fork server that all tests share
    monkeypatch.setattr("multiprocessing.forkserver.set_forkserver_preload", lambda _: None)
    return importlib.import_module


@pytest.mark.parametrize(("context", "layers"), [("gru", 1), ("lstm", 2)])
def test_flop_count_equals_torch_counter_on_textbook_network(import_benchmark, context, layers):
    sizes = {"strides": (20, 4, 2), "widths": (8, 12, 16), "first_kernel": 60, "context_width": 24}
    config = ModelConfig(**sizes, context=context, context_layers=layers)
    network = import_benchmark("textbook").Network(config)
    # In fp32 the LSTM is a single oneDNN operation, which the counter does not support.
    with FlopCounterMode(display=False) as counter:
        network.double()(torch.zeros(1, 16_000).double())
    assert import_benchmark("flops").count_extraction_flops(config) == counter.get_total_flops()


def test_peak_memory_excludes_parent_process(import_benchmark):
    measure = import_benchmark("processes").measure_process
    idle, large = (measure("-c", f"b'x' * ({size} << 20)").megabytes for size in (0, 100))
    assert idle < 50  # this process has imported torch, and is far larger
    assert large - idle == pytest.approx(100, abs=10)


def test_benchmark_section_prints_its_rows(import_benchmark, capsys):
    with mock.patch.dict(os.environ):
        import_benchmark("run").main(["verify", "--scale=0.001", "--cpu-time"])
    *_, heading, first, last = capsys.readouterr().out.splitlines()
    assert heading.split()[:3] == ["VERIFY", "interface", "seconds"]
    assert first.startswith("40 files of 1 s") and " CLI " in first and " Python " in last


def test_scale_benchmark_measures_training(import_benchmark, cli, tmp_path, monkeypatch):
    def run_in_process(command, *arguments, **options):
        start_time = time.perf_counter()
        result = cli(command, *arguments, *as_flags(options | TINY), "--json").json()
        return SimpleNamespace(result=result, seconds=time.perf_counter() - start_time, megabytes=1)

    scale = import_benchmark("scale")
    monkeypatch.setattr(scale, "measure_command", run_in_process)  # tested with run.py, above
    scale.write_linked_corpus(tmp_path / "audio", 10)
    assert min(scale.measure_training(tmp_path / "audio", 3).values()) > 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 needs x86")
def test_avx2_wrapper_hides_bf16():
    code = """
import json, sys
is_lazy = "torch" not in sys.modules
import torch
from cpc_audio.runtime.device import has_bf16
print(json.dumps([is_lazy, torch.backends.cpu.get_cpu_capability(), has_bf16(torch.device("cpu"))]))
"""
    command = [ROOT / "benchmarks" / "avx2" / "hold", sys.executable, "-c", code]
    assert json.loads(subprocess.check_output(command)) == [True, "AVX2", False]


def test_gpu_check_passes_on_cpu_at_small_size(import_benchmark, capsys):
    with pytest.raises(SystemExit) as exit_request:
        import_benchmark("gpu_check").main(["--device=cpu", "--small", "--time-limit=3000"])
    output = capsys.readouterr()
    assert exit_request.value.code == 0, output.out + output.err
    passed = re.findall(r"^\| (.*?) \|.*\| passed \|$", output.out, re.MULTILINE)
    assert import_benchmark("gpu_cases").CASES.keys() - passed == {
        "demo",
        "recipes/mutual_information.py",
    }
    assert {"train twice with one seed", "speed of extract"} <= set(passed)


def test_gpu_check_covers_every_command_and_recipe(import_benchmark):
    cases = import_benchmark("gpu_cases").CASES.values()
    programs = {command.split()[0] for case in cases for command in case.commands.split("&&")}
    recipes = [path for path in ROOT.glob("recipes/*.py") if b"__main__" in path.read_bytes()]
    assert programs == {*COMMANDS, *(f"recipes/{path.name}" for path in recipes)} - {"download"}


@pytest.mark.parametrize(
    ("actual", "expected", "passes"),
    [
        (np.array([0.501]), np.array([0.5]), True),
        (np.array([0.52]), np.array([0.5]), False),
        (np.array([100.5]), np.array([100.0]), True),
        (np.array([np.nan]), np.array([0.5]), False),
        (np.array([0.5, 0.5]), np.array([0.5]), False),
        ("a cat", "a cut", False),
    ],
)
def test_gpu_check_fails_results_outside_tolerance(import_benchmark, actual, expected, passes):
    case = import_benchmark("gpu_cases").Case("", "loss", 0.01)
    row = import_benchmark("gpu_check").compare_measures("check", case, actual, expected)
    assert (not row.failure) == passes


def test_failed_crashed_and_hung_jobs_do_not_affect_others(import_benchmark, tmp_path):
    run_jobs = partial(import_benchmark("jobs").run_jobs, directory=tmp_path, process_count=2)
    jobs = {"raises": partial(int, "x"), "exits": partial(os._exit, 9), "returns": partial(abs, -3)}
    results = run_jobs(jobs, timeout=100, deadline=time.monotonic() + 100)
    assert "ValueError" in str(results["raises"]) and "status 9" in str(results["exits"])
    assert results["returns"] == 3
    results = run_jobs({"hangs": partial(time.sleep, 99)}, timeout=0.1, deadline=float("inf"))
    assert str(results["hangs"]) == "timed out"
