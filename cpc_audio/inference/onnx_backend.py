"""Inference with onnxruntime. Does not import torch.

On a single recording, PyTorch's per-operation overhead dominates the GRU's run time.
"""

import json
import os
import sys
from typing import Any

import numpy as np

from cpc_audio.audio.resampling import Samples
from cpc_audio.inference.backend import InferenceBackend
from cpc_audio.runtime.prefetch import count_cores


class OnnxBackend(InferenceBackend):
    """Runs a model as two graphs, so that encoding a chunk overlaps the previous chunk's GRU.

    Each graph runs only on the calling thread, so the backend also works after a fork.

    Args:
        stateless_graph: Serialized graph of the operations that depend only on the samples.
        stateful_graph: Serialized graph of the remaining operations, with the model's metadata.

    Attributes:
        parts: The constructor's arguments.
        metadata: The graph's metadata, decoded from JSON.
    """

    def __init__(self, stateless_graph: bytes, stateful_graph: bytes) -> None:
        self.parts = stateless_graph, stateful_graph
        self._stateless_session, self._stateful_session = map(create_session, self.parts)
        self._prepared_names = [output.name for output in self._stateless_session.get_outputs()]
        properties = dict(self._stateful_session.get_modelmeta().custom_metadata_map)
        self.padding = float(properties.pop("padding"))
        self.metadata = {key: json.loads(value) for key, value in properties.items()}
        self.margins, self.block = tuple(self.metadata["margins"]), self.metadata["block"]
        self.dims, self.sample_rate = self.metadata["dims"], self.metadata["sample_rate"]

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxBackend, self.parts

    def prepare(self, samples: Samples) -> dict[str, Samples]:
        values = self._stateless_session.run(self._prepared_names, {"samples": samples})
        layer_count, _, width = self.metadata["state_shape"]
        initial_state = np.zeros((layer_count, len(samples), width), np.float32)
        return dict(zip(self._prepared_names, values, strict=True), state=initial_state)

    def step(self, prepared: dict[str, Samples], state: Samples | None) -> tuple[Samples, Samples]:
        inputs = prepared if state is None else prepared | {"state": state}
        features, next_state = self._stateful_session.run(["features", "next_state"], inputs)
        return features, next_state

    def get_thread_count(self) -> int:
        """Return PyTorch's thread count, or its default if torch has not been imported."""
        if torch := sys.modules.get("torch"):
            return torch.get_num_threads()
        if (requested := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            return max(1, int(requested))
        return count_cores()


def create_session(graph: bytes, thread_count: int = 1) -> Any:
    """Return a CPU `onnxruntime.InferenceSession`.

    Args:
        graph: Serialized ONNX model.
        thread_count: Number of intra-op threads.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # official builds enable it by default
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # cores are shared
    options.log_severity_level = 4  # errors are also raised as exceptions
    options.enable_mem_pattern = False  # it caches a memory plan for every input length
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
