"""Compare this checkout's speed with another's, using the other's weights and training settings.

    git worktree add /tmp/previous COMMIT
    python benchmarks/compare.py /tmp/previous

The two checkouts run alternately, and the best round of each is reported.
"""

import argparse
import compileall
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from inputs import SYNTHETIC, CorpusSpec, write_random_features, write_segment_table
from processes import Measurement, measure_api, measure_call, measure_command, measure_process
from suite import Workspace, add_workspace_flags

BENCHMARKS = Path(__file__).resolve().parent
_ROW_FORMAT = "{:<68}{:>10}{:>10}{:>9}"


class Comparison(Workspace):
    """Measures each case in both checkouts. The `compare_*` methods yield lines of the table."""

    def __init__(self, directory: Path, options: argparse.Namespace) -> None:
        super().__init__(directory, options)
        self._other, self._round_count = options.other.resolve(), options.rounds
        compileall.compile_dir(self._other / "cpc_audio", quiet=2)
        self._has_one_core = options.one_core
        # The other checkout's default model: the last version of `small`.
        self._weights = max((self._other / "cpc_audio" / "models").glob("s*.safetensors"))

    def _run_in[Result](self, checkout: Path, measure: Callable[[], Result]) -> Result:
        inherited = filter(None, [os.environ.get("PYTHONPATH")])  # set by avx2/hold
        path = os.pathsep.join(map(str, (checkout, BENCHMARKS, *inherited)))
        with mock.patch.dict(os.environ, PYTHONPATH=path, PYTHONSAFEPATH="1"):
            return measure()

    def _measure_best(self, *variants: tuple[Path, Callable[[], float]]) -> list[float]:
        rounds = [
            [self._run_in(*variant) for variant in variants] for _ in range(self._round_count)
        ]
        return [min(values) for values in zip(*rounds, strict=True)]

    def _compare(self, case: str, measure: Callable[[], float]) -> str:
        values = self._measure_best((self._other, measure), (BENCHMARKS.parent, measure))
        return _format_row(case, *values)

    def compare_training(
        self, command: str, step_count: int, name: str, **settings: Any
    ) -> Iterator[str]:
        """Time `command`. For `train`, this checkout gets the config.json that the other wrote."""
        step_count, runs = self.scale_count(step_count), []
        audio = self.audio or SYNTHETIC / "audio"
        if command == "train" and not self.audio:
            audio = self.get_corpus(CorpusSpec(self.scale_count(300), 12))
        if settings.get("distil_share"):
            settings["teacher"] = self._weights
        if command == "ctc":
            settings["model"] = self._weights

        def measure(**options: Any) -> float:
            runs.append(self.create_path())
            options |= settings | {"steps": 2 + step_count, "device": "cpu", "wandb": "disabled"}
            result = measure_command(command, audio, out=runs[-1], **options).result
            return 1000 / result["audio_seconds_per_second"]

        def measure_this() -> float:
            if command == "ctc":  # its config.json would also fix the head's architecture
                return measure()
            return measure(config=runs[0] / "config.json", speaker_share=0)

        def measure_this_on_one_core() -> float:
            cores = os.sched_getaffinity(0)
            os.sched_setaffinity(0, {max(cores)})
            try:
                with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
                    return measure_this()
            finally:
                os.sched_setaffinity(0, cores)

        variants: list[tuple[Path, Callable[[], float]]]
        variants = [(self._other, measure), (BENCHMARKS.parent, measure_this)]
        variants += [(BENCHMARKS.parent, measure_this_on_one_core)] * self._has_one_core
        other, all_cores, *one_core = self._measure_best(*variants)
        yield _format_row(f"{name}, {step_count} steps, ms per second of audio", other, all_cores)
        for value in one_core:
            yield _format_row("  this checkout, on one core and on all cores", value, all_cores)

    def _compare_command(self, case: str, command: str, *arguments: Any, **options: Any) -> str:
        """Time a complete command, after a run on a short file that fills the graph cache."""

        def measure() -> float:
            for audio in self.get_corpus(CorpusSpec(1, 3)), *arguments:
                out = {"out": self.create_path()} if command == "extract" else {}
                seconds = measure_command(command, audio, device="cpu", **options, **out).seconds
                for path in out.values():
                    shutil.rmtree(path)
            return seconds

        return self._compare(f"`{command}` on {case}, complete command, s", measure)

    def compare_extraction(self, corpus: CorpusSpec, as_segments: bool = False) -> Iterator[str]:
        """Time `extract` on `corpus`, or on a table of the segments of its only file."""
        source = self.get_corpus(corpus)
        if as_segments:
            (path,), source = source.rglob("*.*"), self.create_path().with_suffix(".csv")
            write_segment_table(path, corpus.seconds, source)
        case = f"{corpus}{' in segments' * as_segments}"
        yield self._compare_command(case, "extract", source, model=self._weights)

    def compare_transcription(self) -> Iterator[str]:
        """Time `transcribe` with a recogniser that the other checkout trained."""
        options = {"out": (run := self.create_path()), "steps": 2, "wandb": "disabled"}
        self._run_in(self._other, partial(measure_command, "ctc", self.speech, **options))
        for corpus in CorpusSpec(1, 3), CorpusSpec(self.scale_count(300), 12):
            yield self._compare_command(
                str(corpus), "transcribe", self.get_corpus(corpus), model=run
            )

    def compare_evaluations(self) -> Iterator[str]:
        """Time the Python calls of the commands that read features."""
        features, labels = self.write_labelled_features(1)
        write_random_features(noise := self.create_path(), max(40, self.scale_count(4000)))
        calls: dict[str, Callable[[], Measurement]] = {
            "probe": lambda: measure_api("probe", features, "phone", labels, device="cpu"),
            "abx": lambda: measure_api("abx", features, labels, device="cpu"),
            "verify": lambda: measure_api("verify", noise),
            "units": lambda: measure_api("units", features, self.create_path()),
        }
        for name, call in calls.items():
            yield self._compare(f"`{name}` from Python, s", partial(_get_seconds, call))

    def compare_startup(self) -> Iterator[str]:
        """Time `--help`, and loading the model in a new process."""
        code = f"import cpc_audio; cpc_audio.load_model({str(self._weights)!r})"
        for case, *arguments in (
            ("`--help`", "-m", "cpc_audio", "--help"),
            ("`load_model`", "-c", code),
        ):
            call = partial(measure_process, *arguments)
            yield self._compare(f"{case} with imports, s", partial(_get_seconds, call))

    def compare_call(self, case: str, factor: float, function: str, *args: object) -> Iterator[str]:
        """Compare `factor` times the result of a function of calls.py."""
        call = partial(measure_call, f"calls:{function}", self._weights, *args)
        yield self._compare(case, lambda: factor * call().result)


CASES: dict[str, Callable[[Comparison], Iterator[str]]] = {
    # Too few steps to repeat any audio, as on a large corpus.
    "train": lambda run: run.compare_training("train", 80, "InfoNCE", distil_share=0),
    # Enough steps to enable the cache of decoded audio.
    "epochs": lambda run: run.compare_training("train", 800, "InfoNCE", distil_share=0),
    "distil": lambda run: run.compare_training("train", 300, "distillation", distil_share=1),
    "paper": lambda run: run.compare_training("train", 12, "`paper`", preset="paper"),
    "ctc": lambda run: run.compare_training("ctc", 60, "`ctc` with its defaults"),
    "short": lambda run: run.compare_extraction(CorpusSpec(1, 3)),
    "corpus": lambda run: run.compare_extraction(CorpusSpec(run.scale_count(600), 12)),
    "long": lambda run: run.compare_extraction(CorpusSpec(1, run.scale_count(7200))),
    "m4a": lambda run: run.compare_extraction(CorpusSpec(run.scale_count(100), 12, 44_100, "m4a")),
    "segments": lambda run: run.compare_extraction(CorpusSpec(1, run.scale_count(1200)), True),
    "transcribe": Comparison.compare_transcription,
    "evaluate": Comparison.compare_evaluations,
    "startup": Comparison.compare_startup,
    "clip": lambda run: run.compare_call("`extract` on 3 s, ms", 1e3, "time_clip", "cpu", 3, 50),
    "stream": lambda run: run.compare_call(
        "a 20 ms chunk, ms", 1e3, "time_chunk", "cpu", 16_000, 1000
    ),
    "memory": lambda run: run.compare_call(
        "peak memory over result size", 1, "measure_memory_ratio", run.scale_count(3600)
    ),
}


def _get_seconds(measure: Callable[[], Measurement]) -> float:
    return measure().seconds


def _format_row(case: str, other: float, this: float) -> str:
    return _ROW_FORMAT.format(case, f"{other:#.3g}", f"{this:#.3g}", f"{other / this:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("other", type=Path, help="the other checkout")
    add("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)} (default: all)")
    add("--rounds", type=int, default=3, help="repetitions of each case (default: 3)")
    add("--one-core", action="store_true", help="also train this checkout on one core")
    add_workspace_flags(parser)
    options = parser.parse_args()
    if not (options.other / "cpc_audio" / "__init__.py").is_file():
        parser.error(f"{options.other} is not a checkout: it has no cpc_audio package.")
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"Unknown case {unknown[0]!r}. Choose from {', '.join(CASES)}.")
    if not (options.scale > 0 and options.rounds > 0):
        parser.error("--scale and --rounds must be positive.")
    with tempfile.TemporaryDirectory() as directory:
        comparison = Comparison(Path(directory), options)
        print(_ROW_FORMAT.format("", "other", "this", "ratio"))
        for name in options.cases or CASES:
            for row in CASES[name](comparison):
                print(row, flush=True)


if __name__ == "__main__":
    main()
