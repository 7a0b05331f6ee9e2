"""Strided 1-D convolution in channels-last layout.

Reshaping each `stride` input steps into one block turns a kernel of size `2 * stride` into a
stride-1 convolution with two taps. The CPU kernels here are specialized for that case.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cpc_audio.kernels import dispatch
from cpc_audio.kernels.matmul import linear

# Below these sizes, and with AMX, Winograd's extra memory traffic outweighs the matmul it saves.
MIN_WIDE_CHANNEL_COUNT = 256
MIN_WINOGRAD_BLOCK_COUNT = 128
_HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))


def convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Compute an unpadded convolution in the dtype of `inputs`.

    Args:
        inputs: Shape (batch, time, in_channels).
        weight: Shape (out_channels, kernel_size * in_channels): the weight of `nn.Conv1d`, with
            its last two axes swapped and flattened.
        bias: Shape (out_channels,), or None.
        stride: Input steps between consecutive outputs.

    Returns:
        Shape (batch, (time - kernel_size) // stride + 1, out_channels).
    """
    weight = weight.to(inputs.dtype)
    bias = None if bias is None else bias.to(inputs.dtype)
    batch_size, length, in_channels = inputs.shape
    kernel_size = weight.shape[1] // in_channels
    if not inputs.is_cpu:  # cuDNN would round to TF32, and its gradients are nondeterministic
        return convolve_im2col(inputs, weight, bias, stride)
    if not dispatch.is_eager_cpu(inputs, weight) or length % stride or kernel_size % stride:
        return _convolve_native(inputs, weight, bias, stride)
    blocks = inputs.reshape(batch_size, length // stride, stride * in_channels)
    if len(weight) >= MIN_WIDE_CHANNEL_COUNT and in_channels == 1:
        return convolve_im2col(inputs, weight, bias, stride)
    if kernel_size != 2 * stride or torch.is_autocast_enabled("cpu"):
        return _convolve_native(blocks, weight, bias)
    if _should_use_winograd(blocks, len(weight)):
        output = _WinogradConvolution.apply(blocks, *map(Tensor.contiguous, weight.chunk(2, 1)))
    else:
        output = _TwoTapConvolution.apply(blocks, weight)
    return output if bias is None else output.add_(bias)


def convolve_im2col(inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Compute `convolve`, with the same arguments, as one matmul over unfolded windows."""
    windows = inputs.flatten(1).unfold(1, weight.shape[1], stride * inputs.shape[2])
    return linear(windows.contiguous(), weight, bias)


def _should_use_winograd(blocks: Tensor, out_channels: int) -> bool:
    return (
        out_channels >= MIN_WIDE_CHANNEL_COUNT
        and blocks.shape[:2].numel() >= MIN_WINOGRAD_BLOCK_COUNT
        and not (_HAS_AMX and blocks.dtype == torch.bfloat16)
    )


def _convolve_native(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1
) -> Tensor:
    """Call `conv2d` on a channels-last image of height 1, which oneDNN handles without a copy."""
    in_channels = int(inputs.shape[2])  # a constant, so that ONNX export folds the permutation
    filters = weight.reshape(len(weight), 1, -1, in_channels).permute(0, 3, 1, 2)
    if dispatch.is_capturing_graph():  # onnxruntime cancels these transposes between layers
        image = inputs.transpose(1, 2).unsqueeze(2)
        return F.conv2d(image, filters, bias, (1, stride)).squeeze(2).transpose(1, 2)
    image = inputs.unsqueeze(1).permute(0, 3, 1, 2)
    output = F.conv2d(image, filters, bias, (1, stride)).permute(0, 2, 3, 1)
    # After an in-place ReLU, autograd would copy the gradient of a tracked view five times.
    return torch.ops.aten._unsafe_view(output, output[:, 0].shape)


def _compute_weight_gradient(grad: Tensor, inputs: Tensor) -> Tensor:
    """Contract (batch, time, a) with (batch, time, b) to (a, b)."""
    return linear(grad.flatten(0, 1).T, inputs.flatten(0, 1).T)


class _TwoTapConvolution(torch.autograd.Function):
    """oneDNN's forward pass, with a backward pass of two matmuls that is faster than oneDNN's."""

    @staticmethod
    def forward(ctx: Any, blocks: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(blocks, weight)
        return _convolve_native(blocks, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if dispatch.needs_autograd_fallback(grad):
            return dispatch.compute_reference_gradients(_convolve_native, ctx.saved_tensors, grad)
        blocks, weight = ctx.saved_tensors
        # Block t contributes to output t through tap 0, and to output t - 1 through tap 1.
        grad_by_tap = grad.new_empty(*blocks.shape[:2], 2 * len(weight))
        grad_tap0, grad_tap1 = grad_by_tap.chunk(2, 2)
        grad_tap0[:, :-1], grad_tap0[:, -1] = grad, 0
        grad_tap1[:, 1:], grad_tap1[:, 0] = grad, 0
        grad_weight = torch.cat(_compute_weight_gradient(grad_by_tap, blocks).chunk(2), 1)
        return linear(grad_by_tap, torch.cat(weight.chunk(2, 1)).T), grad_weight


class _WinogradConvolution(torch.autograd.Function):
    """Winograd's F(2, 2), which computes two outputs with three matmuls instead of four.

    For taps A and B, y0 = (x0 - x1) A + x1 (A + B) and y1 = (x2 - x1) B + x1 (A + B). Each output
    depends only on its two input blocks, so rounding errors do not cross frames.
    """

    @staticmethod
    def forward(ctx: Any, blocks: Tensor, tap0: Tensor, tap1: Tensor) -> Tensor:
        transformed = _transform_winograd_inputs(blocks)
        ctx.save_for_backward(*transformed, blocks, tap0, tap1)
        return _compute_winograd_outputs(*transformed, tap0, tap1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        centre, left_delta, right_delta, blocks, tap0, tap1 = ctx.saved_tensors
        if dispatch.needs_autograd_fallback(grad):
            return dispatch.compute_reference_gradients(_apply_taps, [blocks, tap0, tap1], grad)
        grad_even, grad_odd = grad[:, ::2].contiguous(), grad[:, 1::2].contiguous()
        grad_pair = grad_even + F.pad(grad_odd, (0, 0, 0, grad_even.shape[1] - grad_odd.shape[1]))
        grad_shared = _compute_weight_gradient(grad_pair, centre)
        # The input gradient is the same convolution with the taps transposed and swapped.
        transformed_grad = _transform_winograd_inputs(F.pad(grad, (0, 0, 1, 1)))
        return (
            _compute_winograd_outputs(*transformed_grad, tap1.T, tap0.T),
            _compute_weight_gradient(grad_even, left_delta).add_(grad_shared),
            _compute_weight_gradient(grad_odd, right_delta).add_(grad_shared),
        )


def _apply_taps(blocks: Tensor, tap0: Tensor, tap1: Tensor) -> Tensor:
    return linear(blocks[:, :-1], tap0) + linear(blocks[:, 1:], tap1)


def _transform_winograd_inputs(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return x1, x0 - x1 and x2 - x1 for each pair of outputs."""
    centre, right = blocks[:, 1::2].contiguous(), blocks[:, 2::2]
    return centre, blocks[:, :-1:2] - centre, right - centre[:, : right.shape[1]]


def _compute_winograd_outputs(
    centre: Tensor, left_delta: Tensor, right_delta: Tensor, tap0: Tensor, tap1: Tensor
) -> Tensor:
    shared, odd_count = linear(centre, tap0 + tap1), right_delta.shape[1]
    output = shared.new_empty(len(shared), left_delta.shape[1] + odd_count, len(tap0))
    torch.add(linear(left_delta, tap0), shared, out=output[:, ::2])
    torch.add(linear(right_delta, tap1), shared[:, :odd_count], out=output[:, 1::2])
    return output
