"""Two gloo ranks on the CPU. One test starts torchrun; the others fork, which saves the imports."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from children import CONTEXT
from conftest import TINY, as_flags
from torch.testing import assert_close
from workload import reduce_workload

import cpc_audio
from cpc_audio.cli import main
from cpc_audio.config import Config
from cpc_audio.corpus.index import index_corpus
from cpc_audio.corpus.recordings import Recording
from cpc_audio.data.windows import create_samplers
from cpc_audio.features import extract
from cpc_audio.models.cpc import CPC
from cpc_audio.objectives.stages import WindowBatch
from cpc_audio.objectives.task import CPCTask
from cpc_audio.runs.directory import RunDirectory
from cpc_audio.runtime import distributed
from cpc_audio.runtime.storage import lock_directory
from cpc_audio.runtime.tensorfile import load_tensors
from cpc_audio.store.provenance import read_log
from cpc_audio.training import loop
from cpc_audio.training.executors import eager
from cpc_audio.training.loader import load_in_workers
from cpc_audio.training.optimiser import Optimiser

FLAGS = [*as_flags(TINY), "--wandb", "disabled", "--device", "cpu", "--precision", "fp32"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "MASTER_ADDR": "127.0.0.1"}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_rank(rank, environment, arguments, prepare, directory):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    reduce_workload(pytest.MonkeyPatch(), "cpc_audio.objectives.")
    if prepare:
        prepare(rank)
    with (
        (directory / f"out{rank}").open("w", buffering=1) as out,
        (directory / f"err{rank}").open("w", buffering=1) as err,
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        main(arguments)


@pytest.fixture
def two_ranks(tmp_path_factory):
    """Run a command in two ranks. Unlike torchrun it kills neither, so a hang fails the test."""

    def run(*arguments, prepare=None):
        directory = tmp_path_factory.mktemp("ranks")
        job = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "MASTER_PORT": find_free_port()}
        shared = os.environ | LOOPBACK | job, [str(item) for item in arguments], prepare, directory
        ranks = [CONTEXT.Process(target=run_rank, args=(rank, *shared)) for rank in (0, 1)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(60)
        statuses = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
        out, err, *second = (
            (directory / name).read_text() for name in ("out0", "err0", "out1", "err1")
        )
        return SimpleNamespace(statuses=statuses, out=out, err=err, rank_one_output="".join(second))

    return run


def call_before_step(step, action):
    """Call `action` before this process's optimiser step with index `step`."""
    original_step, calls = Optimiser.step, iter(range(10**6))

    def step_with_action(*arguments):
        if next(calls) == step:
            action()
        original_step(*arguments)

    Optimiser.step = step_with_action


def record_gradients(directory, rank):
    compute_metrics, recorded = CPCTask.loss_and_metrics, {}

    def record_batch(task, batch, **options):
        recorded.setdefault("batch", (batch.samples, batch.targets))
        return compute_metrics(task, batch, **options)

    def save_gradients(parameters, _):
        torch.save(
            (recorded["batch"], [item.grad for item in parameters]), directory / f"{rank}.pt"
        )

    CPCTask.loss_and_metrics, torch.nn.utils.clip_grad_norm_ = record_batch, save_gradients


def test_two_ranks_match_single_process_gradients(two_ranks, speech, tmp_path):
    settings = {
        "negatives": "mixed",
        "negative_count": 20,
        "steps": 1,
        "distil_share": 0,
        "readout_width": 0,
    }
    arguments = ["train", speech, "--out", tmp_path / "run", *FLAGS, *as_flags(settings)]
    assert two_ranks(*arguments, prepare=partial(record_gradients, tmp_path)).statuses == [0, 0]
    (first, gradients), (second, others) = (torch.load(tmp_path / f"{n}.pt") for n in (0, 1))

    config = Config().replace_settings(**TINY | settings)
    model = CPC(config.model)
    task = CPCTask(
        model, create_samplers(index_corpus(speech)), config, torch.device("cpu"), torch.float32
    )
    batch = task.transform_batch(task.batch(0))
    assert_close(first, (batch.samples, batch.targets), atol=0, rtol=0)
    assert not any(map(torch.equal, first[:2], second[:2]))
    frames = TINY["batch_size"] * TINY["window_frames"]
    both = WindowBatch(
        torch.cat([first[0], second[0]]), None, torch.cat([first[1], second[1] + frames])
    )
    loss = task.loss_and_metrics(both)["loss"]
    assert_close(gradients, torch.autograd.grad(loss, list(model.parameters())))
    assert_close(gradients, others, atol=0, rtol=0)
    assert RunDirectory(tmp_path / "run").read_metrics()[0]["train/loss"] == pytest.approx(
        loss.item()
    )


def test_rank_zero_rng_equals_default_rng():
    key = 0, 7, 2**40
    assert distributed.create_rank_rng(*key).random() == np.random.default_rng(key).random()


def signal_self(target, numbers, rank):
    def send():
        for number in numbers:
            signal.raise_signal(number)

    if rank == target:
        call_before_step(2, send)


def stop_with_loader_workers(rank):
    """Use the GPU loader, and signal twice, as when torchrun forwards Slurm's signal."""
    eager.load_batches = partial(load_in_workers, worker_count=1)
    signal_self(1, [signal.SIGTERM] * 2, rank)


def test_killed_and_stopped_ranks_resume_bit_exactly(two_ranks, speech, tmp_path):
    arguments = ["train", speech, "--steps", 9, "--checkpoint-every", 2, "--resume", *FLAGS]
    uninterrupted, interrupted = tmp_path / "whole", tmp_path / "broken"
    assert two_ranks(*arguments, "--out", uninterrupted).statuses == [0, 0]
    rerun = partial(two_ranks, *arguments, "--out", interrupted)

    killed = rerun(prepare=partial(signal_self, 1, [signal.SIGKILL]))
    assert killed.statuses == [2, -signal.SIGKILL] and "lost its connection" in killed.err
    stopped = rerun(prepare=stop_with_loader_workers)
    assert stopped.statuses == [130, 130] and not stopped.rank_one_output
    assert "Resuming at step 2" in stopped.err and "at step 5. Continue" in stopped.err
    assert rerun(prepare=partial(signal_self, 0, [signal.SIGKILL])).statuses == [-signal.SIGKILL, 2]
    assert "Resuming at step 6" in rerun().err
    assert (
        len({(run / "model.safetensors").read_bytes() for run in (uninterrupted, interrupted)}) == 1
    )


def skew_clocks(rank):
    loop.CHECKPOINT_SECONDS = 2.0
    ticks = iter(range(10**6))
    loop.RunningClock.__enter__ = lambda clock: clock  # its polling thread would consume ticks
    loop.RunningClock.read = lambda _: next(ticks) * (0.1, 0.5)[rank]


def test_ranks_with_different_clocks_stop_together(two_ranks, cli, speech, tmp_path):
    arguments = ["train", speech, "--out", tmp_path, *FLAGS, "--json"]
    outcome = two_ranks(*arguments, "--minutes", 0.2, prepare=skew_clocks)
    assert outcome.statuses == [0, 0] and not outcome.rank_one_output
    result = json.loads(outcome.out)
    assert result["seconds"] >= 12 and 4 < result["steps"] < 24  # the slow clock would allow more
    newest = max((tmp_path / "checkpoints").iterdir())
    position = load_tensors(newest, "a training checkpoint")[1]["position"]
    audio = 2 * (result["steps"] - 2) * TINY["batch_size"] * TINY["window_frames"] / 100
    assert result["audio_seconds_per_second"] == pytest.approx(audio / position["steady_seconds"])

    single_process = cli(*arguments, "--resume", "--steps", 30)
    assert (
        single_process.json()["steps"] == 30
        and "processes was 2 and is now 1" in single_process.err
    )


def fail_to_load(rank):
    load_batch = CPCTask.batch

    def raise_error(task, step):
        if (rank, step) == (1, 3):
            raise cpc_audio.UserError("The audio is missing.")
        return load_batch(task, step)

    CPCTask.batch = raise_error


def fail_to_log(rank):
    def raise_error(*_):
        raise OSError("The disk is full")

    RunDirectory.append_metrics = raise_error


def inject_nan(rank):
    load_batch = CPCTask.batch
    if rank:
        CPCTask.batch = lambda task, step: WindowBatch(
            task.transform_batch(load_batch(task, step)).samples * np.nan, None, None
        )


def hide_checkpoints(rank):
    restore = loop.restore_checkpoint
    if rank:
        loop.restore_checkpoint = lambda directory, **parts: restore(directory / "empty", **parts)


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (fail_to_load, "Rank 1: The audio is missing."),
        (fail_to_log, "The disk is full"),
        (inject_nan, "diverged"),
    ],
)
def test_failure_in_one_rank_ends_both_with_one_message(
    two_ranks, speech, tmp_path, prepare, cause
):
    outcome = two_ranks("train", speech, "--out", tmp_path, "--steps", 6, *FLAGS, prepare=prepare)
    assert (
        outcome.statuses == [2, 2] and outcome.err.count(cause) == 1 and not outcome.rank_one_output
    )


def test_startup_errors_are_reported_once(two_ranks, speech, tiny_run, tmp_path):
    resume = ["train", speech, "--out", shutil.copytree(tiny_run, tmp_path / "run"), "--resume"]
    with lock_directory(tmp_path / "run"):
        outcomes = {"Another process is writing": two_ranks(*resume)}
    outcomes["all the machines share"] = two_ranks(*resume, prepare=hide_checkpoints)
    outcomes["without torchrun"] = two_ranks("ebm", "--out", tmp_path / "e", "--data", tmp_path)
    for cause, outcome in outcomes.items():
        assert (
            outcome.statuses == [2, 2]
            and outcome.err.count(cause) == 1
            and not outcome.rank_one_output
        )


def record_reads(directory, rank):
    read = Recording.read_blocks
    extract.BATCH_SIZE = 2  # so that a few files need several reports

    def read_and_record(recording):
        (directory / f"{recording.path.stem}.{rank}").touch()
        return read(recording)

    Recording.read_blocks = read_and_record


def test_two_rank_extraction_matches_single_process(two_ranks, cli, speech, tiny_run, tmp_path):
    audio = shutil.copytree(speech, tmp_path / "audio")
    soundfile.write(audio / "nan.wav", np.full(1600, np.nan), 16000, subtype="FLOAT")
    arguments = ["extract", audio, "--model", tiny_run, "--device", "cpu", "--json", "--out"]
    one, two = tmp_path / "one", tmp_path / "two"
    assert cli(*arguments, one).status == 2
    outcome = two_ranks(*arguments, two, prepare=partial(record_reads, tmp_path))
    assert (
        outcome.statuses == [2, 2]
        and outcome.err.count("nan.wav") == 1
        and not outcome.rank_one_output
    )
    assert [len(list(tmp_path.glob(f"*.{rank}"))) for rank in (0, 1)] == [7, 6]

    names, others = ({item.relative_to(root) for item in root.rglob("*.*")} for root in (one, two))
    assert names == others
    for name in names:
        if name.suffix == ".npy":
            np.testing.assert_allclose(np.load(one / name), np.load(two / name), atol=1e-5)
        elif name.suffix == ".jsonl":  # a file under 3 s old has no signature
            first, second = (
                {
                    key: entry | {"stamp": None, "written": None}
                    for key, entry in read_log(root / name).items()
                }
                for root in (one, two)
            )
            assert first == second
        else:
            assert (one / name).read_bytes() == (two / name).read_bytes()
    (audio / "nan.wav").unlink()
    assert cli(*arguments, two).json()["written"] == 0


def test_torchrun_termination_saves_checkpoint(speech, tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = ["train", speech, "--out", tmp_path, "--minutes", 2, *FLAGS]
    command = [sys.executable, *launch, f"--master-port={find_free_port()}", "-m", "cpc_audio"]
    process = subprocess.Popen(
        [*command, *map(str, arguments)],
        env=os.environ | LOOPBACK,
        stderr=subprocess.PIPE,
        text=True,
    )
    run = RunDirectory(tmp_path)
    while process.poll() is None and not run.read_metrics():
        time.sleep(0.2)
    process.terminate()
    message = process.communicate(timeout=120)[1]
    assert message.count("Training for") == message.count("Continue with --resume") == 1
    assert run.weights.exists() and run.read_config()["processes"] == 2
