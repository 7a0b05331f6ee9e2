"""Check every command and recipe on a GPU against the CPU, time it, and print one Markdown table.

Each check runs in its own process, so one failure does not hide the others. The exit status is 1
if any check fails. Nothing is downloaded, and `download` is the only command that is not run.
"""

import argparse
import importlib.util
import io
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gpu_cases import CASES, PREPARATION, REPEATED_COMMANDS, TIMED_COMMANDS, Case
from jobs import JobError, run_jobs

ROOT = Path(__file__).resolve().parent.parent
TIME_LIMIT_SECONDS = 450
# The timings need an idle device, so they run last, one at a time, in this part of the limit.
_TIMING_FRACTION = 0.35
_TINY_MODEL = shlex.quote(str(ROOT / "tests" / "stored" / "v1" / "run"))
_FULL_SIZE = {
    "steps": 10,
    "timed_budget": "--minutes 0.12",
    "paper_batch_size": 64,
    "head": "",
    "classifier": "",
}
_SMALL_SIZE = {
    "steps": 2,
    "timed_budget": "--steps 3",
    "paper_batch_size": 1,
    "head": f"--model {_TINY_MODEL} --head-width 8 --head-blocks 1 --batch-seconds 5",
    "classifier": f"--model {_TINY_MODEL} --head-width 8 --batch-size 2",
}


class Row(NamedTuple):
    """One row of the table. `failure` is empty if the check passed."""

    check: str
    device_value: str = ""
    reference: str = ""
    comparison: str = ""
    failure: str = ""


def run_job(job: Callable[..., Any], fields: Mapping[str, Any], is_small: bool) -> Any:
    """Configure this process, and return `job(fields)`."""
    import torch

    torch.set_num_threads(fields["thread_count"])
    Path(fields["out"]).mkdir(parents=True)
    os.environ.update(XDG_CACHE_HOME=str(fields["inputs"] / "cache"), WANDB_MODE="disabled")
    if is_small:
        sys.path.append(str(ROOT / "tests"))
        importlib.import_module("workload").shrink_everything()
    return job(fields)


def run_commands(commands: str, fields: Mapping[str, Any]) -> str:
    """Run the command lines of a `Case` in this process, and return the last one's stdout."""
    import torch

    from cpc_audio.cli import main as run_cli

    for command in commands.format_map(fields).split("&&"):
        tokens = shlex.split(command)
        with redirect_stdout(io.StringIO()) as stdout:
            if tokens[0].startswith("recipes/"):
                sys.path.insert(0, str(ROOT / "recipes"))
                sys.argv = tokens
                runpy.run_path(str(ROOT / tokens[0]), run_name="__main__")
            else:
                run_cli([*tokens, "--json"])
    if fields["device"] != "cpu" and "{device}" in commands:
        assert torch.cuda.max_memory_allocated() > 1024, "the command did not use the GPU"
    return stdout.getvalue()


def measure_case(case: Case, fields: Mapping[str, Any]) -> Any:
    """Run `case` and return its measure: a flat array, or a string."""
    import numpy as np

    stdout, output_directory = run_commands(case.commands, fields), Path(fields["out"])
    if case.measure == "stdout":
        assert stdout, "the command printed nothing"
        return stdout
    if case.measure.endswith(".npy"):
        paths = sorted(output_directory.glob(case.measure))
        return np.concatenate([np.load(path).ravel() for path in paths])
    pattern, _, key_path = case.measure.rpartition(":")
    paths = sorted(output_directory.glob(pattern)) if pattern else []
    values = [json.loads(path.read_bytes()) for path in paths] if pattern else [json.loads(stdout)]
    for key in key_path.split("."):
        if key == "*":
            groups = (value.values() if isinstance(value, dict) else value for value in values)
            values = [child for group in groups for child in group]
        else:
            values = [value[key] for value in values if key in value]
    assert values, f"the output has no {case.measure}"
    return "\n".join(values) if isinstance(values[0], str) else np.array(values, float).ravel()


def compare_measures(name: str, case: Case, actual: Any, expected: Any) -> Row:
    """Return the row that compares the device's measure, `actual`, with the CPU's."""
    import numpy as np
    from rapidfuzz.distance import Levenshtein

    for location, result in ("CPU", expected), ("device", actual):
        if isinstance(result, JobError):
            return Row(name, failure=f"on the {location}, {result}")
    if isinstance(expected, str):
        difference = Levenshtein.normalized_distance(actual, expected)
        summaries = [f"{len(text)} characters" for text in (actual, expected)]
    elif actual.shape != expected.shape:
        return Row(name, failure=f"{actual.size} values, but {expected.size} on the CPU")
    else:
        difference = float(np.abs(actual - expected).max() / max(1, np.abs(expected).max()))
        label = re.findall(r"[^*.:/]+", case.measure.removesuffix(".npy"))[-1]
        label = f"{label}, mean of {expected.size:,}:" if expected.size > 1 else label
        summaries = [f"{label} {actual.mean():.4g}", f"CPU: {expected.mean():.4g}"]
    failure = "" if difference <= case.tolerance else f"exceeds the tolerance {case.tolerance:g}"
    return Row(name, summaries[0], summaries[1], f"difference {difference:.1e}", failure)


def train_weights(commands: str, fields: Mapping[str, Any]) -> Any:
    """Run a training command, and return all of its weights as one flat array."""
    import torch
    from safetensors.torch import load_file

    run_commands(commands, fields)
    tensors = load_file(Path(fields["out"], "run", "model.safetensors"))
    return torch.cat([tensors[name].flatten().double() for name in sorted(tensors)]).numpy()


def compare_weights(name: str, first: Any, second: Any) -> Row:
    """Return the row that says whether two seeded runs wrote identical weights."""
    check = f"{name} twice with one seed"
    if errors := [result for result in (first, second) if isinstance(result, JobError)]:
        return Row(check, failure=str(errors[0]))
    difference = abs(first - second).max()
    failure = "the weights differ" if difference else ""
    return Row(check, f"{first.size:,} weights", "", f"difference {difference:.1e}", failure)


def run_gpu_tests(fields: Mapping[str, Any]) -> str:
    """Run tests/test_gpu.py, and return pytest's summary line."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/test_gpu.py"]
    environment = os.environ | {"OMP_NUM_THREADS": str(fields["thread_count"])}
    process = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    print(process.stdout, flush=True)
    if process.returncode:
        sys.exit(process.returncode)
    return process.stdout.splitlines()[-1]


def time_training(commands: str, fields: Mapping[str, Any]) -> float:
    """Return a training command's throughput in seconds of audio per second."""
    return json.loads(run_commands(commands, fields))["audio_seconds_per_second"]


def time_textbook_training(fields: Mapping[str, Any]) -> float:
    """Return the throughput of the textbook implementation of the paper's training step."""
    import textbook

    batch_size = fields["paper_batch_size"]
    audio_seconds = batch_size * textbook.PRESETS["paper"].batch.window_frames / 100
    return audio_seconds / textbook.time_paper_step(fields["device"], batch_size, fields["steps"])


def time_extraction(model: str, fields: Mapping[str, Any]) -> float:
    """Return the throughput of `extract` with `model` or "textbook", after a warm-up run."""
    import textbook

    import cpc_audio

    extract = textbook.extract if model == "textbook" else partial(cpc_audio.extract, model=model)
    corpus, output_directory = Path(fields["inputs"], "flac"), Path(fields["out"])
    extract(corpus / "0", output_directory / "warm-up", device=fields["device"])
    start_time = time.perf_counter()
    extract(corpus, output_directory / "features", device=fields["device"])
    seconds = time.perf_counter() - start_time
    shutil.rmtree(output_directory)
    return fields["flac_seconds"] / seconds


class Checker:
    """Writes the inputs, then runs the checks that `options` selects."""

    def __init__(self, options: argparse.Namespace, directory: Path) -> None:
        import inputs

        self._options, self._directory, self._start_time = options, directory, time.monotonic()
        self._logs = options.logs or directory / "logs"
        self._logs.mkdir(parents=True, exist_ok=True)
        self._core_count = len(os.sched_getaffinity(0))
        root, is_small = directory / "inputs", options.small
        corpus = inputs.CorpusSpec(4, 3) if is_small else inputs.CorpusSpec(1000, 12)
        corpus.write(root / "flac")
        inputs.copy_speech(root / "speech", 2 if is_small else 4, slice(2 if is_small else 6))
        inputs.copy_speech(root / "other-speech", 2, slice(8, 9))
        inputs.write_chirp_classes(root / "classes", 6 if is_small else 20)
        inputs.write_digits(root / "digits", *((24, 8, 4) if is_small else (1500, 50, 8)))
        self._fields = (_SMALL_SIZE if is_small else _FULL_SIZE) | {
            "inputs": root,
            "labels": inputs.ALIGNMENTS,
            "flac_seconds": corpus.total_seconds,
        }

    def _run(
        self, jobs: Mapping[tuple[str, str], Callable[..., Any]], *, is_timed: bool = False
    ) -> dict[tuple[str, str], Any]:
        """Call each job with its fields. A key is a name and "cpu" or a label of a device run."""
        thread_count = 1 if self._options.small else self._core_count if is_timed else 2
        process_count = max(1, self._core_count // thread_count)
        names = {key: re.sub(r"\W+", "-", " ".join(key)) for key in jobs}
        bound_jobs = {}
        for key, job in jobs.items():
            fields = self._fields | {
                "device": "cpu" if key[1] == "cpu" else self._options.device,
                "out": self._directory / "outputs" / names[key],
                "thread_count": thread_count,
            }
            bound_jobs[names[key]] = partial(run_job, job, fields, self._options.small)
        limit = self._options.time_limit
        results = run_jobs(
            bound_jobs,
            self._logs,
            process_count=process_count,
            timeout=limit / (10 if is_timed else 3),
            deadline=self._start_time + limit * (1 if is_timed else 1 - _TIMING_FRACTION),
        )
        for name, result in results.items():
            if isinstance(result, JobError) and (log := self._logs / f"{name}.log").exists():
                tail = "\n".join(log.read_text(errors="replace").splitlines()[-12:])
                print(f"--- {name}: {result}\n{tail}", file=sys.stderr, flush=True)
        return {key: results[name] for key, name in names.items()}

    def _select[Value](self, items: Mapping[str, Value]) -> dict[str, Value]:
        return {name: item for name, item in items.items() if re.search(self._options.only, name)}

    def check_results(self) -> Iterator[Row]:
        """Yield the comparisons with the CPU, the repeatability checks and the GPU tests."""
        is_gpu = self._options.device != "cpu"
        cases = self._select(CASES)
        if self._options.small:
            for name in "demo", "recipes/mutual_information.py":  # their sizes are fixed
                cases.pop(name, None)
        repeated = self._select(REPEATED_COMMANDS)
        self._run(
            {
                (f"prepare {name}", "cpu"): partial(run_commands, commands)
                for name, commands in PREPARATION.items()
                if any(f"{{inputs}}/{name}" in case.commands for case in cases.values())
            }
        )
        jobs: dict[tuple[str, str], Callable[..., Any]] = {}
        if is_gpu and self._select({"tests/test_gpu.py": None}):
            jobs["tests/test_gpu.py", "device"] = run_gpu_tests
        # The slowest cases start first.
        for name, case in sorted(cases.items(), key=lambda item: not re.match("demo|rec", item[0])):
            for label in ("device", "cpu") if is_gpu else ("cpu",):
                jobs[name, label] = partial(measure_case, case)
        for name, commands in repeated.items():
            for label in "first", "second":
                jobs[name, label] = partial(train_weights, commands)
        results = self._run(jobs)
        for name, case in sorted(cases.items()):
            expected = results[name, "cpu"]
            row = compare_measures(name, case, results.get((name, "device"), expected), expected)
            yield row if is_gpu else row._replace(reference="", comparison="")
        for name in repeated:
            yield compare_weights(name, results[name, "first"], results[name, "second"])
        if summary := results.get(("tests/test_gpu.py", "device")):
            column = "failure" if isinstance(summary, JobError) else "device_value"
            yield Row("tests/test_gpu.py", **{column: str(summary)})

    def check_speed(self) -> Iterator[Row]:
        """Yield the throughput of training and extraction, with the textbook's where it has one."""
        from textbook import MODEL_NAME

        timers: dict[str, Callable[..., float]] = {
            "textbook train --preset paper": time_textbook_training,
            f"textbook extract --model {MODEL_NAME}": partial(time_extraction, "textbook"),
            f"extract --model {MODEL_NAME}": partial(time_extraction, MODEL_NAME),
            "extract": partial(time_extraction, "shipped"),
            **{name: partial(time_training, line) for name, line in TIMED_COMMANDS.items()},
            "extract --model offline": partial(time_extraction, "offline"),
        }
        timers = self._select({f"speed of {name}": timer for name, timer in timers.items()})
        results = self._run({(name, "timed"): job for name, job in timers.items()}, is_timed=True)
        for (name, _), speed in results.items():
            baseline_name = name.replace("speed of", "speed of textbook").removesuffix(", fp32")
            baseline = results.get((baseline_name, "timed"))
            if isinstance(speed, JobError):
                yield Row(name, failure=str(speed))
            elif isinstance(baseline, float):
                reference, ratio = f"textbook, fp32: {baseline:,.0f}", f"{speed / baseline:.2f}x"
                yield Row(name, f"{speed:,.0f} audio s/s", reference, ratio)
            elif "textbook" not in name:
                yield Row(name, f"{speed:,.0f} audio s/s")


def format_table(rows: list[Row], device: str) -> str:
    """Return `rows` as a Markdown table."""
    lines = [("Check", f"On {device}", "Reference", "Comparison", "Result"), ("---",) * 5]
    for row in rows:
        result = f"**failed**: {row.failure[:200]}".replace("|", "/") if row.failure else "passed"
        lines.append((row.check, row.device_value, row.reference, row.comparison, result))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="cuda (default), or cpu to test this script")
    add("--small", action="store_true", help="use tiny networks and inputs")
    add("--only", default="", metavar="REGEX", help="run the checks whose names match")
    add("--logs", type=Path, metavar="DIRECTORY", help="keep each check's output here")
    add("--time-limit", type=float, default=TIME_LIMIT_SECONDS, help="seconds for all checks")
    options = parser.parse_args(arguments)
    if not importlib.util.find_spec("torch"):
        if shutil.which("nvidia-smi"):
            sys.exit(f"Nothing was checked: {sys.executable} has no PyTorch. Run `make setup`.")
        print("Nothing was checked: this machine has neither nvidia-smi nor PyTorch.")
        return
    import torch
    from timing import describe_machine

    if options.device != "cpu" and not torch.cuda.is_available():
        print(f"Nothing was checked: PyTorch {torch.__version__} finds no CUDA GPU.")
        return
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        checker = Checker(options, Path(directory))
        rows = [*checker.check_results(), *checker.check_speed()]
    if not rows:
        parser.error(f"--only {options.only!r} matches no check.")
    failure_count = sum(bool(row.failure) for row in rows)
    print(
        f"{describe_machine(torch.device(options.device))}: {len(rows) - failure_count} of "
        f"{len(rows)} checks passed in {time.monotonic() - start_time:.0f} s.\n"
    )
    print(format_table(rows, options.device))
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
