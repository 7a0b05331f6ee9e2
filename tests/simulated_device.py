"""A device that is not the CPU, on machines that have no GPU. `--device sim` selects it.

Its data is stored on the CPU, but like a GPU it rejects mixed devices, `.numpy()` and (like MPS)
float64, and a task's `batch` cannot use it. It does not simulate bf16, cuDNN, pinned memory or
NCCL. Registering a backend cannot be undone, so call `install` in a process of its own.
"""

import pickle
import sys
import threading

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from cpc_audio.runtime import device as devices
from cpc_audio.training.executors import eager
from cpc_audio.training.loader import load_batches

aten = torch.ops.aten
CPU = torch.device("cpu")
# These take tensors of two devices on a GPU too.
_CROSS_DEVICE_OPERATIONS = {
    aten.copy_.default,
    aten._to_copy.default,
    aten.index.Tensor,
    aten.index_put_.default,
    aten._index_put_impl_.default,
}
_BLOCKING_OPERATIONS = {
    aten._ctc_loss.Tensor,
    aten._local_scalar_dense.default,
    aten.masked_select.default,
    aten.nonzero.default,
}
_FACTORIES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
)
_thread_state = threading.local()
_libraries = []  # kernels are unregistered when their library is garbage-collected


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    operations = 0
    trace = None  # if a list, it receives (operation, input shapes, whether a GPU would block)

    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("float64 on the simulated device")
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device="sim:0")
        tensor.on_cpu = values
        return tensor

    def tolist(self):
        return self.on_cpu.tolist()

    def __repr__(self):
        return f"Simulated({self.on_cpu})"

    def __deepcopy__(self, memo):
        copy = Simulated(self.on_cpu.clone())
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        if getattr(_thread_state, "is_loader", False):
            raise RuntimeError(f"{operation} ran in a loader, where a forked worker has no GPU")
        Simulated.operations += 1
        kwargs = dict(kwargs or {})
        tensors = [
            tensor for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, torch.Tensor)
        ]
        cpu_tensors = [
            tensor for tensor in tensors if tensor.ndim and not isinstance(tensor, Simulated)
        ]
        if cpu_tensors and operation not in _CROSS_DEVICE_OPERATIONS:
            raise RuntimeError(f"{operation} was given tensors of two devices")
        goes_to_cpu = kwargs.get("device") == CPU
        if cls.trace is not None:
            has_mask = operation is aten.index.Tensor and any(
                t.dtype == torch.bool for t in tensors
            )
            is_blocking = goes_to_cpu or has_mask or operation in _BLOCKING_OPERATIONS
            cls.trace.append((str(operation), [tuple(t.shape) for t in tensors], is_blocking))
        if kwargs.get("device"):
            kwargs["device"] = CPU
        # Inside a dispatch, PyTorch would otherwise ignore that a tensor is conjugated.
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Conjugate, False):
            result = operation(*tree_map(_unwrap, args), **tree_map(_unwrap, kwargs))
        changed_in_place = {id(_unwrap(tensor)): tensor for tensor in tensors}

        def wrap_output(value):
            if goes_to_cpu or not isinstance(value, torch.Tensor):
                return value
            return changed_in_place[id(value)] if id(value) in changed_in_place else cls(value)

        is_tensor = isinstance(result, torch.Tensor)  # `tree_map` is slow
        return wrap_output(result) if is_tensor else tree_map(wrap_output, result)


def _unwrap(value):
    return value.on_cpu if isinstance(value, Simulated) else value


def _wrap_factory(operation):
    return lambda *args, **kwargs: Simulated(operation(*args, **kwargs | {"device": CPU}))


def _copy(source, target, non_blocking=False):
    _unwrap(target).copy_(_unwrap(source))
    return target


class _Transfer(torch.autograd.Function):
    """Wraps a CPU tensor or unwraps a simulated one, differentiably and without an operation."""

    @staticmethod
    def forward(ctx, tensor):
        is_simulated = isinstance(tensor, Simulated)
        return tensor.on_cpu.detach() if is_simulated else Simulated(tensor.detach())

    @staticmethod
    def backward(ctx, grad):
        return _Transfer.forward(ctx, grad)


def _wrap_recurrent_layer(operation):
    """Run a whole sequence as one operation, as cuDNN does."""

    def unwrap_input(tensor):
        if not isinstance(tensor, Simulated):
            raise RuntimeError(f"{operation} was given tensors of two devices")
        return _Transfer.apply(tensor)

    def run_layer(*arguments):
        outputs = operation(*tree_map_only(torch.Tensor, unwrap_input, arguments))
        return tuple(map(_Transfer.apply, outputs))

    return run_layer


def _load_batches_like_workers(get_batch, first_step, device):
    def get_pickled_batch(step):
        _thread_state.is_loader = True
        return pickle.loads(pickle.dumps(get_batch(step)))

    return load_batches(get_pickled_batch, first_step, device)


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def install():
    backend_registration._setup_privateuseone_for_python_backend("sim", _Backend())
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for operation in _FACTORIES:
        library.impl(operation, _wrap_factory(operation), "PrivateUse1")
    library.impl("_copy_from", _copy, "PrivateUse1")
    for operation in aten.gru.input, aten.lstm.input:
        library.impl(operation, _wrap_recurrent_layer(operation), "AutogradPrivateUse1")
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)

    eager.load_batches = _load_batches_like_workers
    choose = devices.choose_device

    def choose_simulated(name="auto"):
        return torch.device("sim:0") if str(name).startswith("sim") else choose(name)

    # In the modules that have imported it already, too.
    for name, module in list(sys.modules.items()):
        if name.startswith("cpc_audio") and vars(module).get("choose_device") is choose:
            module.choose_device = choose_simulated
