"""Local response normalisation: y = x * base ** -beta, with base = k + alpha / size * sum(x ** 2)."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from tritonops.cudnn_bridge.build import bridge_failure
from tritonops.cudnn_bridge.support import lrn_refusal, lrn_shape_refusal
from tritonops.ops.arguments import ArgumentError, check_dtype, finite_or_tensor, integer, why_triton
from tritonops.ops.lrn.lrn_plan import MAX_UNROLLED_SIZE, Norm, add_cudnn_lrn, add_lrn, window_reach
from tritonops.ops.pool.pool_ops import window_sum
from tritonops.ops.pool.pool_plan import Windows
from tritonops.runtime.buffers import Layout, compute_dtype, is_channels_last
from tritonops.runtime.call import Call, in_fp32
from tritonops.runtime.op import Op, Tensors, wants_higher_order
from tritonops.runtime.plan import Plan


def _channel_sums(attrs: Norm, x: Tensor, transposed: bool = False) -> Tensor:
    behind, ahead = window_reach(attrs.size, x.shape[1])
    ones, zeros = (1,) * (x.dim() - 1), (0,) * (x.dim() - 2)
    kernel, before, after = (behind + ahead + 1, *ones[1:]), (behind, *zeros), (ahead, *zeros)
    windows = Windows(tuple(x.shape[1:]), attrs.channels_last, kernel, ones, ones, before, after, transposed=transposed)
    return window_sum(windows, x)[0]


def _widened(attrs: Norm, x: Tensor) -> tuple[Tensor, Tensor]:
    """(x, base), from pieces that autograd can differentiate to any order."""
    x = x.to(compute_dtype(x.dtype))
    return x, _channel_sums(attrs, x * x) * (attrs.alpha / attrs.size) + attrs.k


def _from_pieces(attrs: Norm, input: Tensor) -> Tensor:
    x, base = _widened(attrs, input)
    return (x * base**-attrs.beta).to(input.dtype)


def _derivative(attrs: Norm, input: Tensor, vector: Tensor, transposed: bool) -> Tensor:
    """The Jacobian, or its transpose, times `vector`."""
    x, base = _widened(attrs, input)
    gain = base**-attrs.beta
    slope = x * gain / base * (2 * attrs.beta * attrs.alpha / attrs.size)
    pull = x * _channel_sums(attrs, vector * slope, True) if transposed else slope * _channel_sums(attrs, vector * x)
    return (vector * gain - pull).to(input.dtype)


def _cudnn_serves(plan: Plan) -> bool:
    """vmap or a dynamic shape may have grown the input, and an exported program may be on another machine."""
    return not (lrn_shape_refusal(plan.inputs[0].shape) or bridge_failure())


class _OnChannels(Op):
    Attrs = Norm
    batching = "first axis"

    def results(self, attrs: Norm, *tensors: Any) -> Sequence[Layout]:
        return (Layout(tuple(tensors[0].shape), tensors[0].dtype, attrs.channels_last),)


class Lrn(_OnChannels):
    def build(self, plan: Plan, attrs: Norm) -> None:
        add_lrn(plan, plan.inputs[0], None, plan.outputs[0], attrs)

    def plain(self, attrs: Norm, *tensors: Tensor) -> Tensors:
        x = tensors[0].to(compute_dtype(tensors[0].dtype)).contiguous()  # squares overflow fp16
        peaks = [x.detach().abs().amax(1).flatten(1) for _ in range(1, self.outputs)]
        return F.local_response_norm(x, *attrs[:4]), *peaks

    def save(self, attrs: Norm, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        if wants_higher_order():
            return (_derivative(ctx.attrs, saved[0], grads[0], True),)
        if len(saved) > 1:
            return cudnn_lrn_backward(ctx.attrs, *saved, grads[0])
        return lrn_backward(ctx.attrs, saved[0], grads[0])

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        return (_derivative(ctx.attrs, saved[0], tangents[0], False),)


class CudnnLrn(Lrn):
    """Also returns each pixel's largest magnitude, so that the backward's repair need not read x."""

    outputs = 2

    def results(self, attrs: Norm, *tensors: Any) -> Sequence[Layout]:
        x = tensors[0]
        return *super().results(attrs, x), Layout((x.shape[0], math.prod(x.shape[2:])), compute_dtype(x.dtype))

    def save(self, attrs: Norm, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs[0], outputs[1], outputs[0].clone()  # the result is the caller's to overwrite

    def build(self, plan: Plan, attrs: Norm) -> None:
        if _cudnn_serves(plan):
            add_cudnn_lrn(plan, (plan.inputs[0], None, None, plan.outputs[0]), plan.outputs[1], attrs)
        else:
            plan.zero(plan.outputs[1])
            super().build(plan, attrs)


class LrnBackward(_OnChannels):
    inputs: ClassVar[tuple[str, ...]] = ("input", "grad")
    differentiable = 0

    def build(self, plan: Plan, attrs: Norm) -> None:
        add_lrn(plan, plan.inputs[0], plan.inputs[-1], plan.outputs[0], attrs)


class CudnnLrnBackward(LrnBackward):
    inputs = ("input", "peaks", "result", "grad")

    def build(self, plan: Plan, attrs: Norm) -> None:
        if _cudnn_serves(plan):
            x, peaks, y, grad = plan.inputs
            add_cudnn_lrn(plan, (x, y, grad, plan.outputs[0]), peaks, attrs)
        else:
            super().build(plan, attrs)


lrn = Lrn("lrn")
lrn_backward = LrnBackward("lrn_backward")
cudnn_lrn = CudnnLrn("cudnn_lrn")
cudnn_lrn_backward = CudnnLrnBackward("cudnn_lrn_backward")


def check_local_response_norm(
    input: Tensor, size: Any, alpha: Any, beta: Any, k: Any, backend: str | None, cudnn_enabled: bool
) -> Call:
    if input.dim() < 3:
        raise ArgumentError(f"input must have 3 or more dimensions, got shape {tuple(input.shape)}")
    check_dtype("input", input)
    numbers = finite_or_tensor("alpha", alpha), finite_or_tensor("beta", beta), finite_or_tensor("k", k)
    attrs = Norm(integer("size", size), *numbers, is_channels_last(input))
    has_tensors = any(isinstance(number, Tensor) for number in numbers)
    refusal = (
        "cuDNN takes no tensor as alpha, beta or k" if has_tensors else lrn_refusal(input, *attrs[:4], cudnn_enabled)
    )
    reason = why_triton(backend, refusal, "cuDNN is slow on channels-last" if attrs.channels_last else None)
    if reason is None:
        return in_fp32(Call(cudnn_lrn, attrs, route="cudnn"), input)
    if has_tensors or (
        attrs.size > MAX_UNROLLED_SIZE and sum(window_reach(attrs.size, input.shape[1])) >= MAX_UNROLLED_SIZE
    ):
        return in_fp32(Call(window_sum, attrs, lambda x: _from_pieces(attrs, x), reason=reason), input)
    return in_fp32(Call(lrn, attrs, reason=reason), input)
