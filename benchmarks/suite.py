"""The state that the sections of run.py share, and the table rows that they yield."""

import argparse
import compileall
import itertools
import math
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import inputs
from processes import CPU_TIME_VARIABLE, Measurement, measure_api, measure_command
from timing import measure_peak_flops

from cpc_audio.config import Precision
from cpc_audio.runtime.device import choose_device, choose_dtype, has_bf16

ROOT = Path(__file__).resolve().parent.parent
NEW_PATH: Any = object()
"""As an option of `Suite.measure_both`, it is replaced by an unused path in each run."""
_ROW_FORMAT = "{:<58}{:<10}{:>9}{:>11} {:<11}{:>8}{:>10}{:>9}"


@dataclass(frozen=True)
class Row:
    """One line of the benchmark table.

    Attributes:
        case: The description of the input.
        measurement: The time and the memory.
        amount: The work done in the measured time, in `unit`.
        unit: The unit of work, such as "audio s". Without it, no throughput is printed.
        baseline: The row of the textbook implementation, for the speed ratio.
        peak_seconds: The time for the matrix products of one unit at the device's peak FLOPS.
    """

    case: str
    measurement: Measurement
    amount: float = 1.0
    unit: str = ""
    baseline: "Row | None" = None
    peak_seconds: float | None = None

    @property
    def throughput(self) -> float:
        """Units of work per second."""
        return self.amount / self.measurement.seconds

    def __str__(self) -> str:
        return _ROW_FORMAT.format(
            self.case,
            self.measurement.interface,
            _format_number(self.measurement.seconds),
            *((_format_number(self.throughput), f"{self.unit}/s") if self.unit else ("", "")),
            f"{self.measurement.megabytes:,.0f}",
            f"{self.throughput / self.baseline.throughput:.2f}x" if self.baseline else "",
            f"{self.throughput * self.peak_seconds:.0%}" if self.peak_seconds else "",
        ).rstrip()


def format_heading(section: str) -> str:
    """Return the column headings of a section."""
    columns = "interface", "seconds", "speed", "", "peak MB", "textbook", "of peak"
    return _ROW_FORMAT.format(section, *columns)


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def add_workspace_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `Workspace` reads."""
    add = parser.add_argument
    add("--scale", type=float, default=1.0, help="factor on input sizes and budgets (default: 1)")
    add("--audio", type=Path, help="the corpus to train on (default: synthetic speech)")
    add("--cpu-time", action="store_true", help="report CPU time, except for training steps")


class Workspace:
    """A temporary directory of generated inputs, each written once.

    Args:
        directory: An empty directory.
        options: The flags of `add_workspace_flags`.

    Attributes:
        scale: The factor by which `scale_count` multiplies input sizes.
        audio: The user's corpus to train on, if any.
        device: The name of the device.
    """

    device = "cpu"

    def __init__(self, directory: Path, options: argparse.Namespace) -> None:
        self._paths = (directory / str(index) for index in itertools.count())
        self._corpora: dict[inputs.CorpusSpec, Path] = {}
        self.scale, self.audio = options.scale, options.audio
        os.environ[CPU_TIME_VARIABLE] = "1" if options.cpu_time else ""
        compileall.compile_dir(ROOT / "cpc_audio", quiet=2)  # as pip does on installation
        os.environ["XDG_CACHE_HOME"] = str(directory)  # leaves the user's cache untouched
        self._graph_cache = directory / "cpc-audio" / "graphs"

    def clear_graph_cache(self) -> None:
        """Delete the cached ONNX graphs, so that the next command traces its model."""
        shutil.rmtree(self._graph_cache, ignore_errors=True)

    def scale_count(self, count: int) -> int:
        """Return `count` times the scale, rounded up."""
        return math.ceil(count * self.scale)

    def create_path(self) -> Path:
        """Return an unused path in the directory."""
        return next(self._paths)

    def get_corpus(self, spec: inputs.CorpusSpec) -> Path:
        """Return the directory of the corpus `spec`, writing it on first use."""
        if spec not in self._corpora:
            self._corpora[spec] = self.create_path()
            spec.write(self._corpora[spec])
        return self._corpora[spec]

    @cached_property
    def speech(self) -> Path:
        """A directory of synthetic speech with transcripts."""
        directory = self.create_path()
        inputs.copy_speech(directory, max(2, self.scale_count(16)))  # a speaker probe needs two
        return directory

    @cached_property
    def features(self) -> Path:
        """A directory of the default model's features of `speech`."""
        directory = self.create_path()
        measure_command("extract", self.speech, out=directory, device=self.device)
        return directory

    def write_labelled_features(self, copy_count: int) -> tuple[Path, Path]:
        """Return directories with `copy_count` copies of `features` and of their TextGrids."""
        features, labels = self.create_path(), self.create_path()
        inputs.write_copies(self.features, ".npy", features, copy_count)
        inputs.write_copies(inputs.ALIGNMENTS, ".TextGrid", labels, copy_count)
        return features, labels


class Suite(Workspace):
    """A workspace for the device that `options.device` names."""

    def __init__(self, directory: Path, options: argparse.Namespace) -> None:
        super().__init__(directory, options)
        self.device = str(choose_device(options.device))

    @cached_property
    def peak_flops(self) -> dict[Precision, float]:
        """FLOPS for each supported precision, with the training default first."""
        device = choose_device(self.device)
        precisions: list[Precision] = ["bf16", "fp32"] if has_bf16(device) else ["fp32"]
        return {item: measure_peak_flops(device, choose_dtype(item, device)) for item in precisions}

    def measure_both(
        self, case: str, amount: float, unit: str, /, *arguments: Any, **options: Any
    ) -> Iterator[Row]:
        """Yield the rows of a command and of its Python function.

        Args:
            case: A format string over the keys of the command's result.
            amount: See `Row`.
            unit: See `Row`.
            *arguments: The command's name and its positional arguments.
            **options: Its flags or keywords. A value may be `NEW_PATH`.
        """
        description = None
        for measure in measure_command, measure_api:
            paths = {key: self.create_path() for key in options if options[key] is NEW_PATH}
            keywords: dict[str, Any] = options | paths
            measurement = measure(*arguments, **keywords)
            for path in paths.values():
                shutil.rmtree(path)
            description = description or case.format_map(measurement.result)
            yield Row(description, measurement, amount, unit)
