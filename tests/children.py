"""Runs commands in child processes, forked from a server that has already imported torch."""

import multiprocessing
import os
import resource
import signal
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
from tqdm import tqdm
from workload import reduce_workload

from cpc_audio.cli import main

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *("pytest", "hypothesis", "matplotlib.figure", "sklearn.linear_model", "sklearn.manifold"),
        *("onnx", "onnxruntime", "torch._dynamo", "torch.onnx", "torchaudio", "conftest"),
        *(f"cpc_audio.{name}" for name in ("demo", "alignment.align", "recognition.ctc")),
    ]
)


def _run_command(arguments, log_path, file_bytes, more_memory, md5):
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # the default semaphore would leak when the child is killed
    monkeypatch = pytest.MonkeyPatch()
    reduce_workload(monkeypatch, "cpc_audio.objectives.")
    if arguments[0] == "extract":  # so that a small corpus is written in several batches
        monkeypatch.setattr("cpc_audio.inference.batching.BATCH_SIZE", 4)
    if md5 and arguments[0] == "download":
        monkeypatch.setattr(
            "cpc_audio.corpus.downloads.LIBRISPEECH_PARTS", {"dev-clean-2": (31, md5)}
        )
    for descriptor in (1, 2):
        os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    if file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))
    if more_memory and (statm := Path("/proc/self/statm")).exists():
        limit = int(statm.read_text().split()[0]) * resource.getpagesize() + more_memory
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    main(arguments)


class Child:
    """A `cpc-audio` command that runs in a child process.

    Args:
        *arguments: The command line.
        file_bytes: The maximum size of a file that the child can write.
        more_memory: The bytes of address space that the child can add to its initial size.
        md5: The checksum that `download` expects of dev-clean-2.
    """

    def __init__(self, *arguments, file_bytes=None, more_memory=None, md5=None):
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        options = list(map(str, arguments)), self._log.name, file_bytes, more_memory, md5
        self._process = CONTEXT.Process(target=_run_command, args=options, daemon=True)
        self._process.start()

    def wait_for(self, condition):
        """Block until `condition()` is true or the child has exited."""
        while self._process.is_alive() and not condition():
            time.sleep(0.005)

    def send(self, signal_number):
        """Send a signal to the child, unless it has exited."""
        if self._process.is_alive():
            os.kill(self._process.pid, signal_number)

    def result(self):
        """Wait for the child, and return its exit status and its stdout and stderr combined."""
        self._process.join(100)
        self._process.kill()
        with self._log:
            output = self._log.read()
        assert "Traceback" not in output, output
        return self._process.exitcode, output
