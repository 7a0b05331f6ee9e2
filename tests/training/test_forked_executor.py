"""The forked executor against the eager one.

Each check runs in a fresh process, because autograd cannot be forked after `torch.compile`.
"""

import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from children import CONTEXT
from conftest import TINY
from torch import nn
from torch.testing import assert_close
from workload import reduce_workload

import cpc_audio
from cpc_audio.config.run import OptimiserConfig
from cpc_audio.errors import UserError
from cpc_audio.training.executors import select_executor
from cpc_audio.training.executors.eager import EagerExecutor
from cpc_audio.training.executors.forked import ForkedExecutor
from cpc_audio.training.optimiser import Optimiser
from cpc_audio.training.task import Task

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.accelerator.device_count() > 0,
    reason="steps are forked only on Linux without a GPU",
)


class RegressionTask(Task):
    """Its 13 examples split unevenly, have two target rows each, and are compared in its loss."""

    is_separable = True

    def __init__(self, algorithm="muon"):
        torch.manual_seed(0)
        self.module = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 2))
        config = OptimiserConfig(optimiser=algorithm, gradient_clip=0.8)  # clips some steps
        self.optimiser = Optimiser(self.module, config, self.dtype)

    def batch(self, step):
        values = torch.randn(13, 8, generator=torch.Generator().manual_seed(step))
        return values[:, :6], values[:, 6:].flatten(), None

    def loss_and_metrics(self, batch):
        errors = self.module(batch[0]) - batch[1].view(-1, 2)
        loss = (1 + self.progress) * errors.square().mean()
        return {
            "loss": loss + self.gather_examples(errors).diff(dim=0).std(),
            "bias": errors.mean(),
        }

    def run_steps(self, steps, expected_type=ForkedExecutor):
        executor, rows = select_executor(self, self.optimiser, torch.device("cpu"), 0), []
        assert type(executor) is expected_type
        with executor.start(steps.start):
            for step in steps:
                self.progress = step / 10
                rows.append(executor.run_step(step, 0.01))
        return rows

    def get_state(self):
        return self.module.state_dict(), self.optimiser.state_dict()


@pytest.fixture(scope="module")
def run_with_three_threads():
    with ProcessPoolExecutor(1, CONTEXT, torch.set_num_threads, (3,)) as pool:
        yield lambda *arguments: pool.submit(*arguments).result()
        assert pool.submit(torch.get_num_threads).result() == 3


def compare_with_eager(algorithm):
    forked, eager = RegressionTask(algorithm), RegressionTask(algorithm)
    eager.is_separable = False
    assert_close(forked.run_steps(range(5)), eager.run_steps(range(5), EagerExecutor))
    assert_close(forked.get_state(), eager.get_state())


@pytest.mark.parametrize("algorithm", ["muon", "adam"])
def test_uneven_shards_match_eager_step(run_with_three_threads, algorithm):
    run_with_three_threads(compare_with_eager, algorithm)


def compare_resumed_cpc_run(speech, directory):
    run_step, executed_steps, stop_steps = ForkedExecutor.run_step, [], []

    def run_step_or_stop(executor, step, learning_rate):
        if step in stop_steps:
            stop_steps.remove(step)
            raise UserError("stopped")
        executed_steps.append(step)
        return run_step(executor, step, learning_rate)

    def train(name, **options):
        options |= TINY | {"batch_size": 12, "steps": 8, "checkpoint_every": 1, "wandb": "disabled"}
        options |= {"context_width": 32, "distil_share": 0.7, "speaker_share": 0.5}
        cpc_audio.train(speech, directory / name, **options)
        return cpc_audio.load_model(directory / name).state_dict()

    with pytest.MonkeyPatch.context() as patch:
        reduce_workload(patch, "cpc_audio.objectives")
        patch.setattr(ForkedExecutor, "run_step", run_step_or_stop)
        expected = train("uninterrupted")
        assert executed_steps == list(range(8))
        stop_steps += [2, 4, 7]
        for resume in False, True, True:
            with pytest.raises(UserError, match="stopped"):
                train("interrupted", resume=resume)
        assert_close(train("interrupted", resume=True), expected, atol=0, rtol=0)


def test_cpc_resumes_bit_exactly_in_each_stage(run_with_three_threads, speech, tmp_path):
    run_with_three_threads(compare_resumed_cpc_run, speech, tmp_path)


def fail_in_child(cause):
    class FailingTask(RegressionTask):
        def batch(self, step):
            if step == 4 and os.getpid() != parent_pid:
                if cause == "has died":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise UserError("A bad file")
            return super().batch(step)

    parent_pid = os.getpid()
    FailingTask().run_steps(range(6))


@pytest.mark.parametrize("cause", ["A bad file", "has died"])
def test_child_failure_is_raised_in_parent(run_with_three_threads, cause):
    with pytest.raises(UserError, match=cause):
        run_with_three_threads(fail_in_child, cause)
