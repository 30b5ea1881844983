"""Local response normalisation: y = x * base ** -beta, with base = k + alpha / size * sum(x ** 2)."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from tritonops.cudnn_bridge.support import lrn_refusal, lrn_shape_refusal
from tritonops.ops import plain
from tritonops.ops.arguments import ArgumentError, check_dtype, finite, integer
from tritonops.ops.backends import why_triton
from tritonops.ops.windows import window_sum
from tritonops.plans.lrn import MAX_UNROLLED_SIZE, add_cudnn_lrn, add_lrn, window_reach
from tritonops.plans.pooling import Windows
from tritonops.runtime.buffers import Layout, compute_dtype, is_channels_last
from tritonops.runtime.dispatch import Call, Operator
from tritonops.runtime.op import Op, Tensors, wants_higher_order
from tritonops.runtime.plan import Plan


class Norm(NamedTuple):
    size: int
    alpha: float
    beta: float
    k: float
    channels_last: bool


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


class _OnChannels(Op):
    Attrs = Norm
    per_sample = True

    def results(self, attrs: Norm, *tensors: Any) -> Sequence[Layout]:
        return (Layout(tuple(tensors[0].shape), tensors[0].dtype, attrs.channels_last),)


class Lrn(_OnChannels):
    def build(self, plan: Plan, attrs: Norm) -> None:
        add_lrn(plan, plan.inputs[0], None, plan.outputs[0], attrs)

    def save(self, attrs: Norm, inputs: Tensors, outputs: Tensors) -> Tensors:
        return *inputs, *outputs[1:]

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        if wants_higher_order():
            return (_derivative(ctx.site.attrs, saved[0], grads[0], True),)
        if self.reuses_result and saved[-1] is not None:
            return cudnn_lrn_backward(ctx.site.attrs, *saved, grads[0])
        return lrn_backward(ctx.site.attrs, saved[0], grads[0])

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        return (_derivative(ctx.site.attrs, saved[0], tangents[0], False),)


class CudnnLrn(Lrn):
    """Also returns each pixel's largest magnitude, so that the backward's repair need not read x."""

    outputs = 2
    reuses_result = True

    def results(self, attrs: Norm, *tensors: Any) -> Sequence[Layout]:
        x = tensors[0]
        return *super().results(attrs, x), Layout((x.shape[0], math.prod(x.shape[2:])), compute_dtype(x.dtype))

    def build(self, plan: Plan, attrs: Norm) -> None:
        if not lrn_shape_refusal(plan.inputs[0].shape):  # vmap or a dynamic shape may have grown it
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
        if not lrn_shape_refusal(plan.inputs[0].shape):  # vmap or a dynamic shape may have grown it
            x, peaks, y, grad = plan.inputs
            add_cudnn_lrn(plan, (x, y, grad, plan.outputs[0]), peaks, attrs)
        else:
            super().build(plan, attrs)


lrn = Lrn("lrn")
lrn_backward = LrnBackward("lrn_backward")
cudnn_lrn = CudnnLrn("cudnn_lrn")
cudnn_lrn_backward = CudnnLrnBackward("cudnn_lrn_backward")


def _local_response_norm(
    input: Tensor, size: Any, alpha: Any, beta: Any, k: Any, backend: str | None, cudnn_enabled: bool
) -> Call:
    if input.dim() < 3:
        raise ArgumentError(f"input must have 3 or more dimensions, got shape {tuple(input.shape)}")
    check_dtype("input", input)
    attrs = Norm(
        integer("size", size), finite("alpha", alpha), finite("beta", beta), finite("k", k), is_channels_last(input)
    )
    refusal = lrn_refusal(input, attrs.size, attrs.alpha, attrs.beta, attrs.k, cudnn_enabled)
    reason = why_triton(backend, refusal, "cuDNN is slow on channels-last" if attrs.channels_last else None)
    if reason is None:
        return Call(cudnn_lrn, attrs, route="cudnn")
    if attrs.size > MAX_UNROLLED_SIZE and sum(window_reach(attrs.size, input.shape[1])) >= MAX_UNROLLED_SIZE:
        return Call(window_sum, attrs, lambda x: _from_pieces(attrs, x), reason=reason)
    return Call(lrn, attrs, reason=reason)


LOCAL_RESPONSE_NORM = Operator("local_response_norm", _local_response_norm, plain.local_response_norm, "fp32")
