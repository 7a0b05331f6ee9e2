"""Every command that takes `--device`, on a simulated one, against the same command on the CPU."""

import io
import json
import shutil
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from unittest import mock

import numpy as np
import pytest
import simulated_device
import soundfile
import torch
from children import CONTEXT
from conftest import SYNTHETIC, TINY, as_flags
from idx import write_idx_directory
from matplotlib.figure import Figure
from workload import reduce_workload

import cpc_audio
from cpc_audio.cli import COMMANDS, main
from cpc_audio.runs.directory import RunDirectory
from cpc_audio.training.executors.eager import EagerExecutor

LABELS = SYNTHETIC / "alignments"
TRAINING = "--steps 2 --wandb disabled --precision fp32 --out {out}"
NETWORK = " ".join(as_flags(TINY | {"context_width": 32}))  # wide enough for a speaker projection
NARROW = "--widths 8 8 8 8 8 --context-width 8 --batch-size 2 --window-frames 16"
RECOGNISER = "--model {run} --head-width 8 --head-blocks 1 --batch-seconds 5"
CLASSIFIER = "--model {run} --head-width 4 --batch-size 4 --stride 20 --dropout 0"
# Each command, and the entry of its result that must agree.
CASES = {
    f"train {{audio}} {TRAINING} {NETWORK}": "loss",
    f"train {{audio}} {TRAINING} {NARROW} --preset modified": "loss",
    f"ebm --data {{digits}} {TRAINING} --width 8 --depth 1 --batch-size 8": "test_bits_per_dim",
    f"ebm --data {{digits}} {TRAINING} --width 8 --preset tutorial": "test_bits_per_dim",
    "extract {audio} --out {out} --model {run}": "features",
    "extract {audio} --out {out} --model mfcc": "features",
    f"probe {{features}} --target phone --labels {LABELS}": "accuracy",
    "probe {features} --target speaker --hidden 8": "accuracy",
    f"abx {{features}} --labels {LABELS}": "across",
    f"ctc {{audio}} --test {{audio}} {TRAINING} {RECOGNISER}": "character_error_rate",
    f"ctc {{audio}} --test {{audio}} {TRAINING} {RECOGNISER} --frozen": "character_error_rate",
    "transcribe {audio} --model {recogniser}": "transcripts",
    f"train-classifier {{clips}} {TRAINING} {CLASSIFIER} --background {{audio}}": "threshold",
    f"train-classifier {{clips}} {TRAINING} {CLASSIFIER} --fine-tune": "held_out_accuracy",
    "classify {clips} --model {detector}": "labels",
    "detect {clips} --model {detector} --threshold 1e-6": "threshold",
    "align {audio} --model {recogniser} --out {out}": "aligned",
}


def initialise_worker():
    torch.set_num_threads(1)
    simulated_device.install()
    reduce_workload(pytest.MonkeyPatch())
    Figure.savefig = lambda *_, **__: None


def run_command(arguments):
    """Return the command's result and its count of operations on the simulated device."""
    before = simulated_device.Simulated.operations
    with redirect_stdout(io.StringIO()) as stdout:
        try:
            main([*arguments, "--json"])
        except SystemExit as stop:
            raise RuntimeError(f"status {stop.code}") from None
    return json.loads(stdout.getvalue()), simulated_device.Simulated.operations - before


def trace_training_steps(arguments):
    """Return the device operations of each training step of a command."""
    traces, run_step = [], EagerExecutor.run_step

    def run_traced_step(*step_arguments):
        assert torch.are_deterministic_algorithms_enabled()
        traces.append([])
        with mock.patch.object(simulated_device.Simulated, "trace", traces[-1]):
            return run_step(*step_arguments)

    with mock.patch.object(EagerExecutor, "run_step", run_traced_step):
        run_command(arguments)
    assert not torch.are_deterministic_algorithms_enabled()
    return traces


@pytest.fixture(scope="module")
def worker():
    with ProcessPoolExecutor(1, CONTEXT, initialise_worker) as process:
        yield process


@pytest.fixture(scope="module")
def run_on(worker, tiny_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    paths = {
        name: directory / name
        for name in ("audio", "features", "digits", "recogniser", "clips", "detector")
    } | {"run": tiny_run}
    paths["audio"].mkdir()
    for speaker in ("101", "102"):
        for path in (SYNTHETIC / "audio" / speaker / "1").iterdir():
            if path.stem.endswith(("0000", "0001", "trans")):
                shutil.copy(path, paths["audio"])
    for index in range(4):
        (class_directory := paths["clips"] / f"class{index % 2}").mkdir(parents=True, exist_ok=True)
        soundfile.write(
            class_directory / f"{index}.wav", np.sin(np.arange(4000) / (2 + index)), 16_000
        )
    cpc_audio.extract(paths["audio"], paths["features"], "mfcc")
    images = np.random.default_rng(0).integers(256, size=(12, 3, 3), dtype=np.uint8)
    write_idx_directory(paths["digits"], images, images)

    def run(device, command, out):
        arguments = [argument.format(out=out, **paths) for argument in command.split()]
        result, operations = worker.submit(run_command, [*arguments, "--device", device]).result()
        assert (operations > 0) == (device == "sim")
        return result

    run("cpu", f"ctc {{audio}} {TRAINING} {RECOGNISER}", paths["recogniser"])
    command = f"train-classifier {{clips}} {TRAINING} {CLASSIFIER} --background {{audio}}"
    run("cpu", command, paths["detector"])
    return run


@pytest.mark.parametrize("command", CASES, ids=[f"{n}-{c.split()[0]}" for n, c in enumerate(CASES)])
def test_command_result_matches_cpu(run_on, tmp_path, command):
    def get_result(device):
        result = run_on(device, command, tmp_path / device)
        if CASES[command] != "features":
            return result[CASES[command]]
        return np.concatenate([np.load(path) for path in sorted((tmp_path / device).glob("*.npy"))])

    assert get_result("sim") == pytest.approx(get_result("cpu"), abs=2e-3)


def test_run_resumes_across_devices(run_on, tmp_path):
    command = next(iter(CASES))
    for steps, device in enumerate(["cpu", "sim", "cpu"], 1):
        assert run_on(device, f"{command} --resume --steps {steps}", tmp_path)["steps"] == steps


@pytest.mark.parametrize(
    "stage",
    [
        "--distil-share 0",
        "--distil-share 1 --teacher {run} --speaker-share 0",
        "--distil-share 1 --speaker-share 1",
    ],
)
def test_training_step_has_static_shapes_and_never_blocks(
    worker, speech, tiny_run, tmp_path, stage
):
    command = f"train {speech} {TRAINING} {NETWORK} {stage} --steps 4 --device sim"
    arguments = command.format(out=tmp_path, run=tiny_run).split()
    _, *traces = worker.submit(trace_training_steps, arguments).result()  # step 0 allocates state
    assert traces[0] == traces[1] == traces[2]
    names = {name for name, _, _ in traces[0]}
    assert "aten.lerp_.Tensor" in names  # speed perturbation runs on the device
    assert [name for name, _, is_blocking in traces[0] if is_blocking] == []


def test_recurring_corpus_is_read_from_device(worker, run_on, tmp_path):
    audio = tmp_path / "noise.wav"
    soundfile.write(audio, np.random.default_rng(0).uniform(-1, 1, 30_000), 16_000)
    command = f"train {audio} {TRAINING} {NETWORK} --steps 3 --distil-share 0.7 --speaker-share 0.5"
    arguments = [*command.format(out=tmp_path / "sim").split(), "--device", "sim"]
    for trace in worker.submit(trace_training_steps, arguments).result():
        assert any(name.startswith("aten.remainder") for name, _, _ in trace)
    run_on("cpu", command, tmp_path / "cpu")
    actual, expected = (RunDirectory(tmp_path / name).read_metrics() for name in ("sim", "cpu"))
    for name in "train/loss", "valid/loss":
        assert [row.get(name, 0) for row in actual] == pytest.approx(
            [row.get(name, 0) for row in expected], abs=0.02
        )


def test_every_device_command_has_a_case(cli):
    with_device = {name for name in COMMANDS if "--device" in cli(name, "--help").out}
    # The demo only calls the others.
    assert with_device - {"demo"} == {command.split()[0] for command in CASES}
