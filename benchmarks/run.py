"""Measure time, peak memory, speed relative to a textbook baseline, and fraction of peak FLOPS.

A CLI row times a complete command. A Python row times one call, excluding imports.
See docs/reference/performance.md.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import evaluation
import extraction
import tasks
import torch
import training
from processes import measure_process
from suite import Row, Suite, add_workspace_flags, format_heading
from timing import describe_machine

import cpc_audio


def benchmark_startup(suite: Suite) -> Iterator[Row]:
    """Yield process startup times: the faster of two runs, so that the page cache is warm."""
    for case, interface, arguments in (
        ("cpc-audio --help", "CLI", ("-m", "cpc_audio", "--help")),
        ("import cpc_audio", "Python", ("-c", "import cpc_audio")),
        ("import torch", "Python", ("-c", "import torch")),
        ("load the default model", "Python", ("-c", "import cpc_audio; cpc_audio.load_model()")),
    ):
        fastest = min((measure_process(*arguments) for _ in range(2)), key=lambda run: run.seconds)
        yield Row(case, fastest._replace(interface=interface))


SECTIONS = {
    "startup": benchmark_startup,
    "train": training.benchmark_train,
    "extract": extraction.benchmark_extract,
    "sources": extraction.benchmark_sources,
    "models": extraction.benchmark_models,
    "stream": extraction.benchmark_stream,
    "probe": evaluation.benchmark_probe,
    "abx": evaluation.benchmark_abx,
    "verify": evaluation.benchmark_verify,
    "units": evaluation.benchmark_units,
    "align": tasks.benchmark_align,
    "recognise": tasks.benchmark_recognise,
    "classify": tasks.benchmark_classify,
    "ebm": training.benchmark_ebm,
    "report": training.benchmark_report,
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)")
    add("--device", default="auto", help="cpu, cuda or mps (default: cuda if available)")
    add_workspace_flags(parser)
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"Unknown section {unknown[0]!r}. Choose from {', '.join(SECTIONS)}.")
    if not options.scale > 0:
        parser.error(f"--scale must be positive, got {options.scale}.")
    with cpc_audio.reported(), tempfile.TemporaryDirectory() as directory:
        suite = Suite(Path(directory), options)
        print(describe_machine(torch.device(suite.device)))
        for name in options.sections or SECTIONS:
            print(f"\n{format_heading(name.upper())}")
            for row in SECTIONS[name](suite):
                print(row, flush=True)
        for precision, flops in vars(suite).get("peak_flops", {}).items():  # if a section used it
            print(f"Peak matmul speed in {precision}: {flops / 1e9:,.0f} GFLOPS")


if __name__ == "__main__":
    main()
