"""The pooling primitives and their derivatives."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.kernels.arithmetic import Reduction
from tritonops.kernels.indexing import Rule
from tritonops.plans.axes import SAME, WHOLE, adaptive_taps, merged, per_axis
from tritonops.plans.gather import COPY
from tritonops.plans.stencil import add_stencil, fits_stencil
from tritonops.plans.windows import add_windows, add_winners
from tritonops.runtime.buffers import Buffer, Layout, compute_dtype
from tritonops.runtime.op import LinearOp, Op, Tensors, resized, wants_higher_order
from tritonops.runtime.plan import Plan


class Windows(NamedTuple):
    """Windows over the trailing axes. With no `kernel` they are adaptive."""

    size: tuple[int, ...]  # of the result
    channels_last: bool
    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    mean: bool = False
    count_padding: bool = False
    scale: float = 1.0
    p: float = 0.0
    norm: str = "norm"  # see Reduction
    transposed: bool = False


def _is_copy(attrs: Windows) -> bool:
    if not attrs.kernel or attrs.mean or attrs.scale != 1 or attrs.p:
        return False
    axes = zip(attrs.kernel, attrs.stride, attrs.dilation, strict=True)
    return all(
        kernel == 1 or (attrs.transposed and kernel <= stride and dilation == 1) for kernel, stride, dilation in axes
    )


def _rules(attrs: Windows, lengths: Sequence[int], bins: Sequence[int]) -> tuple[list[Rule], bool, float]:
    """The cheapest equivalent: (a rule per pooled axis, whether divisors vary, one scale for all)."""
    axes = list(zip(lengths, bins, strict=True))
    if attrs.kernel:
        counted = zip(attrs.before, attrs.after, strict=True) if attrs.count_padding else [(0, 0)] * len(axes)
        rules = [
            Rule("window", *axis)
            for axis in zip(attrs.kernel, attrs.stride, attrs.dilation, attrs.before, counted, strict=True)
        ]
        spans_all = all(
            (rule.kernel, rule.dilation, rule.before, count) == (length, 1, 0, 1)
            for rule, (length, count) in zip(rules, axes, strict=True)
        )
        if spans_all and math.prod(lengths) > 16 and not _is_copy(attrs):
            rules = [WHOLE] * len(axes)
    elif any(all(length == factor * count > factor for length, count in axes) for factor in (2, 4)):
        rules = [Rule("window", length // count, length // count) for length, count in axes]
    else:
        rules = [WHOLE if count == 1 else Rule("window" if count == length else "adaptive") for length, count in axes]

    def is_cut(rule: Rule, length: int, count: int) -> bool:
        end = (count - 1) * rule.stride - rule.before + rule.dilation * (rule.kernel - 1)
        return rule.kind == "adaptive" or (
            rule.kind == "window" and (rule.before > rule.counted[0] or end >= length + rule.counted[1])
        )

    varies = attrs.mean and any(is_cut(rule, *axis) for rule, axis in zip(rules, axes, strict=True))
    divisor = math.prod(
        length if rule == WHOLE else 1 if varies else rule.kernel for rule, length in zip(rules, lengths, strict=True)
    )
    if not varies:
        rules = [Rule(rule.kind, rule.kernel, rule.stride, rule.dilation, rule.before) for rule in rules]
    return rules, varies, attrs.scale / (divisor if attrs.mean else 1)


def _laid_out(attrs: Windows, source: Buffer, target: Buffer) -> tuple[list[Rule], bool, float | None]:
    """`_rules` for every axis in memory order, with untouched axes marked so."""
    unpooled, pooled = (target, source) if attrs.transposed else (source, target)
    lengths, bins = (buffer.shape[len(buffer.shape) - len(attrs.size) :] for buffer in (unpooled, pooled))
    rules, varies, scale = _rules(attrs, lengths, bins)
    kept = [
        SAME if rule == Rule("window") and length == count else rule
        for rule, length, count in zip(rules, lengths, bins, strict=True)
    ]
    if all(rule == SAME for rule in kept):
        kept[-1] = rules[-1]
    return per_axis(kept, SAME, len(source.shape), attrs.channels_last), varies, None if scale == 1 else scale


def _build(plan: Plan, attrs: Windows, kind: str, codes: Buffer | None = None) -> None:
    source, target = plan.inputs[0], plan.outputs[0]
    if source.numel == 0:
        plan.zero(target)
        return
    rules, varies, scale = _laid_out(attrs, source, target)
    reduction = Reduction(kind, varies, attrs.p or None, attrs.p or None, attrs.norm)
    if kind == "sum" and _is_copy(attrs):
        reduction, source, target = COPY, source.as_bits(), target.as_bits()
    elif source.dtype == torch.bool:
        source, target = source.as_bits(), target.as_bits()
    source, target = source.in_memory_order(attrs.channels_last), target.in_memory_order(attrs.channels_last)
    add_windows(
        plan,
        rules,
        source,
        target,
        reduction,
        attrs.transposed,
        codes and codes.in_memory_order(attrs.channels_last),
        scale,
    )


class WindowSum(LinearOp):
    Attrs = Windows

    def build(self, plan: Plan, attrs: Windows) -> None:
        _build(plan, attrs, "sum")


class WindowMax(Op):
    """Values alone, for when no gradient is in sight."""

    Attrs = Windows

    def results(self, attrs: Windows, *tensors: Any) -> Sequence[Layout]:
        return (resized(tensors[0], attrs),)

    def build(self, plan: Plan, attrs: Windows) -> None:
        _build(plan, attrs, "max", *plan.outputs[1:])

    def save(self, attrs: Windows, inputs: Tensors, outputs: Tensors) -> Tensors:
        # An exported graph or an outer transform may want a gradient after all.
        return outputs[1:] or window_argmax(attrs, inputs[0].detach())[1:]

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        return unpool(ctx.site.adjoint, grads[0], saved[0])

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        return pick_winners(ctx.site.attrs, tangents[0], saved[0])


class WindowArgmax(WindowMax):
    """Values, and each winner's tap number in the narrowest type that holds it."""

    outputs = 2

    def results(self, attrs: Windows, *tensors: Any) -> Sequence[Layout]:
        values = resized(tensors[0], attrs)
        lengths = tensors[0].shape[len(values.shape) - len(attrs.size) :]
        taps = math.prod(
            attrs.kernel
            or [adaptive_taps(length, count) for length, count in zip(lengths, attrs.size, strict=True) if count]
        )
        dtype = torch.uint8 if taps <= 2**8 else torch.int32 if taps <= 2**31 else torch.int64
        return values, values._replace(dtype=dtype)


class _ThroughWinners(Op):
    """Linear in its first input, given the winners' codes. `unpool` and `pick_winners` are adjoint."""

    Attrs = Windows
    inputs = ("input", "codes")

    def results(self, attrs: Windows, *tensors: Any) -> Sequence[Layout]:
        return (resized(tensors[0], attrs),)

    def build(self, plan: Plan, attrs: Windows) -> None:
        if attrs.transposed:
            _build(plan, attrs, "unpool", plan.inputs[1])
        else:
            source, codes = plan.inputs
            _build_winners(
                plan,
                attrs,
                source.shape[len(source.shape) - len(attrs.size) :],
                codes,
                source.in_memory_order(attrs.channels_last),
            )

    def save(self, attrs: Windows, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs[1:]

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        adjoint = pick_winners if ctx.site.attrs.transposed else unpool
        return adjoint(ctx.site.adjoint, grads[0], saved[0])[0], None

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        return self(ctx.site.attrs, tangents[0], saved[0])


def _build_winners(plan: Plan, attrs: Windows, lengths: Sequence[int], codes: Buffer, source: Buffer | None) -> None:
    rank, last = len(codes.shape), attrs.channels_last
    rules = per_axis(_rules(attrs, lengths, codes.shape[rank - len(lengths) :])[0], SAME, rank, last)
    add_winners(
        plan,
        rules,
        per_axis(lengths, 1, rank, last),
        codes.in_memory_order(last),
        source,
        plan.outputs[0].in_memory_order(last),
    )


class WinnerIndices(Op):
    """torch's indices from the codes. `size` is the input plane's."""

    Attrs = Windows
    inputs = ("codes",)
    differentiable = 0

    def results(self, attrs: Windows, *tensors: Any) -> Sequence[Layout]:
        return (Layout(tuple(tensors[0].shape), torch.int64, attrs.channels_last),)

    def build(self, plan: Plan, attrs: Windows) -> None:
        _build_winners(plan, attrs, attrs.size, plan.inputs[0], None)


def _lp_slopes(attrs: Windows, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The two factors of dy/dx. Zeros are stepped round so that derivatives of these stay finite."""
    x, y = x.to(compute_dtype(x.dtype)), y.to(compute_dtype(x.dtype))
    outer = torch.where(y == 0, 0, torch.where(y == 0, 1, y).abs() ** (1 - attrs.p))
    if attrs.norm != "norm" or attrs.p % 2 == 0:
        return x ** (attrs.p - 1), outer
    return x.sign() * torch.where(x == 0, 1, x).abs() ** (attrs.p - 1), outer


class WindowLp(WindowSum):
    reuses_result = True

    def save(self, attrs: Windows, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        (x, y), attrs = saved, ctx.site.adjoint
        again = wants_higher_order()
        if again or y is None:
            (y,) = self(ctx.site.attrs, x)
        windows = [Rule("window", kernel, stride) for kernel, stride in zip(attrs.kernel, attrs.stride, strict=True)]
        if not again and windows and math.prod(attrs.kernel) <= 16 and fits_stencil(windows, True):
            return window_lp_backward(attrs, grads[0], y, x)
        inner, outer = _lp_slopes(attrs, x, y)
        return ((window_sum(attrs._replace(p=0.0), grads[0] * outer)[0] * inner).to(x.dtype),)

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        x = saved[0]
        inner, outer = _lp_slopes(ctx.site.attrs, x, self(ctx.site.attrs, x)[0])
        return ((window_sum(ctx.site.attrs._replace(p=0.0), tangents[0] * inner)[0] * outer).to(x.dtype),)


class WindowLpBackward(Op):
    """`WindowLp.backward` in one launch, for small windows."""

    Attrs = Windows
    inputs = ("grad", "result", "input")
    differentiable = 0

    def results(self, attrs: Windows, *tensors: Any) -> Sequence[Layout]:
        return (resized(tensors[0], attrs),)

    def build(self, plan: Plan, attrs: Windows) -> None:
        (grad, y, x), (target,) = plan.inputs, plan.outputs
        rules, varies, scale = _laid_out(attrs, grad, target)
        rules, buffers = merged(rules, [buffer.in_memory_order(attrs.channels_last) for buffer in (grad, y, target, x)])
        add_stencil(plan, rules, buffers, Reduction("sum", varies, attrs.p, None, attrs.norm), True, scale=scale)


window_sum = WindowSum("window_sum")
window_max = WindowMax("window_max")
window_argmax = WindowArgmax("window_argmax")
unpool = _ThroughWinners("unpool")
pick_winners = _ThroughWinners("pick_winners")
winner_indices = WinnerIndices("winner_indices")
window_lp = WindowLp("window_lp")
window_lp_backward = WindowLpBackward("window_lp_backward")
