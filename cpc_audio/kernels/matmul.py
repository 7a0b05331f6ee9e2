"""Matrix multiplication, dispatched to oneDNN or MKL by processor and problem size."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cpc_audio.kernels.dispatch import is_eager_cpu

_CAPABILITIES = torch.cpu.get_capabilities()
_HAS_ONEDNN_AVX512 = (
    torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")  # both operators are private
    and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    and bool(_CAPABILITIES.get("avx512_f"))
)
# PyTorch sends fp32 matmuls to MKL, which does not use AVX-512 on AMD processors. oneDNN does, and
# is about twice as fast there. MKL is faster on Intel processors, and with AVX2 only.
PREFER_ONEDNN = _HAS_ONEDNN_AVX512 and "Intel" not in _CAPABILITIES.get("cpu_name", "")
MIN_ONEDNN_MULTIPLY_ADDS = 1 << 22  # oneDNN's call overhead dominates smaller matmuls
MIN_PACKED_MULTIPLY_ADDS = 1 << 20
_MIN_PACKED_CALL_COUNT = 16  # packing a weight costs as much as several matmuls
_MIN_MKL_COLUMN_COUNT = 16  # MKL is many times slower on narrower outputs


def _linear_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not weight.T.is_contiguous():  # a strided weight selects a kernel 1,000 times slower
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _linear_onednn(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        return (
            linear(grad, weight.T) if ctx.needs_input_grad[0] else None,
            linear(grad.T, inputs.T) if ctx.needs_input_grad[1] else None,
            grad.sum(0) if ctx.needs_input_grad[2] else None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` in the dtype of `inputs`.

    Args:
        inputs: Shape (..., in_features).
        weight: Shape (out_features, in_features).
        bias: Shape (out_features,), or None.

    Returns:
        Shape (..., out_features).
    """
    weight = weight.to(inputs.dtype)
    bias = None if bias is None else bias.to(inputs.dtype)
    tensors = (inputs, weight) if bias is None else (inputs, weight, bias)
    if inputs.dtype != torch.float32 or not is_eager_cpu(*tensors):
        return F.linear(inputs, weight, bias)
    if (
        PREFER_ONEDNN
        and inputs.numel() * len(weight) >= MIN_ONEDNN_MULTIPLY_ADDS
        and not torch.is_autocast_enabled("cpu")
    ):
        kernel = _OneDnnLinear.apply if torch.is_grad_enabled() else _linear_onednn
        output = kernel(inputs.flatten(0, -2), weight, bias)
        return output if inputs.ndim == 2 else output.unflatten(0, inputs.shape[:-1])
    if weight.shape[1] < _MIN_MKL_COLUMN_COUNT:
        weight = weight.T.contiguous().T  # column-major, so its gradient is computed transposed
    return F.linear(inputs, weight, bias)


def normalize(vectors: Tensor) -> Tensor:
    """Scale `vectors`, shape (..., dims), to unit L2 norm.

    Equivalent to `F.normalize(vectors, dim=-1)`, which is five times slower on short bf16 vectors.
    """
    upcast = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
    inverse_norm = (upcast * upcast).sum(-1, keepdim=True).clamp(min=1e-24).rsqrt()
    return (upcast * inverse_norm).to(vectors.dtype)


def create_matmul_accumulator(
    weight: Tensor, row_count: int, call_count: int
) -> Callable[[Tensor, Tensor], Tensor]:
    """Prepare a weight for repeated matmuls on the CPU, without gradients.

    `addmm` repacks the weight on every call, which for a recurrent layer's few rows takes as long
    as the multiplication. This packs it once.

    Args:
        weight: Shape (out_features, in_features).
        row_count: Number of input rows in each call.
        call_count: Expected number of calls.

    Returns:
        A function of `(output, inputs)` that adds `inputs @ weight.T` to `output` in place.
    """
    use_onednn = {torch.float32: PREFER_ONEDNN, torch.bfloat16: _HAS_ONEDNN_AVX512}
    if (
        use_onednn.get(weight.dtype)
        and call_count >= _MIN_PACKED_CALL_COUNT
        and row_count * weight.numel() >= MIN_PACKED_MULTIPLY_ADDS
    ):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), row_count)
        kernel = torch.ops.mkldnn._linear_pointwise.default.op  # skips three Python wrappers
        return lambda output, inputs: output.add_(kernel(inputs, packed, None, "none", [], ""))
    # MKL multiplies few rows by a row-major matrix up to twice as fast as by a transposed view.
    transposed = weight.T.contiguous() if call_count >= _MIN_PACKED_CALL_COUNT else weight.T
    return lambda output, inputs: output.addmm_(inputs, transposed)
