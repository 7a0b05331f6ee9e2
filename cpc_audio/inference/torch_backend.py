"""Inference with PyTorch, independent of the caller's autocast, precision and training mode."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cpc_audio.audio.resampling import Samples
from cpc_audio.config import FeatureLayer
from cpc_audio.inference.backend import InferenceBackend

_CUDA_BYTES_PER_FRAME = 2**21  # 32 times the largest activation of the `paper` preset

_lock = threading.Lock()
_shared_contexts: dict[Hashable, tuple[int, ExitStack]] = {}


class TorchBackend(InferenceBackend):
    """Calls a model's `step` in eval mode, without gradients.

    Args:
        model: A `FeatureModel`.
        layer: Layer to compute.
        dtype: Compute dtype. The features are always float32.
    """

    def __init__(self, model: Any, layer: FeatureLayer, dtype: torch.dtype) -> None:
        self._model, self._layer, self._dtype = model, layer, dtype
        self.margins, self.padding, self.block = model.margins, model.padding, model.block
        self.hop, self.sample_rate, self.dims = model.hop, model.sample_rate, model.dims(layer)
        self.is_accelerated = model.device.type != "cpu"
        if model.device.type == "cuda":
            # Free memory would make the batches, and so the rounding, depend on other programs.
            total_bytes = torch.cuda.get_device_properties(model.device).total_memory
            self.max_batch_frames = total_bytes // _CUDA_BYTES_PER_FRAME

    def step(self, prepared: Samples, state: Tensor | None) -> tuple[Samples, Tensor | None]:
        model, device = self._model, self._model.device
        with (
            torch.no_grad(),
            exact_fp32(device),
            _share_context(id(model), lambda: _set_eval_mode(model)),
        ):
            samples = torch.from_numpy(prepared).to(device)
            features, state = model.step(samples, state, self._layer, self._dtype)
        return features.float().cpu().numpy(), state


@contextmanager
def exact_fp32(device: torch.device) -> Iterator[None]:
    """Disable autocast and TF32 or bf16 rounding on `device`. cuDNN uses TF32 by default."""
    with ExitStack() as stack:
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(_share_context(device.type, lambda: _set_ieee_precision(device.type)))
        yield


@contextmanager
def _share_context(
    key: Hashable, create_context: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """Reference-count a context that changes process-wide state, so that threads can share it."""
    with _lock:
        reference_count, stack = _shared_contexts.get(key, (0, ExitStack()))
        if not reference_count:
            stack.enter_context(create_context())
        _shared_contexts[key] = reference_count + 1, stack
    try:
        yield
    finally:
        with _lock:
            reference_count, _ = _shared_contexts.pop(key)
            if reference_count > 1:
                _shared_contexts[key] = reference_count - 1, stack
            else:
                stack.close()


@contextmanager
def _set_ieee_precision(device_type: str) -> Iterator[None]:
    backends: Any = torch.backends
    if device_type == "cpu":
        operators = backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
    else:
        operators = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    reduced = [(op, op.fp32_precision) for op in operators if op.fp32_precision in ("tf32", "bf16")]
    for operator, _ in reduced:
        operator.fp32_precision = "ieee"
    try:
        yield
    finally:
        for operator, previous in reduced:
            operator.fp32_precision = "none"  # an inherited setting must stay inherited
            if operator.fp32_precision != previous:
                operator.fp32_precision = previous


@contextmanager
def _set_eval_mode(model: nn.Module) -> Iterator[None]:
    """Disable dropout and batch statistics, which custom modules may use."""
    training_modules = [module for module in model.modules() if module.training]
    for module in training_modules:
        module.training = False
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True
