"""The sum and max pooling primitives, and their derivatives."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops.plans.axes import SAME, adaptive_taps, per_axis
from tritonops.plans.pooling import Windows, pooling_task, window_rules
from tritonops.plans.window_gathers import MAX_BIN_TAPS
from tritonops.plans.windows import add_windows, add_winners
from tritonops.runtime.buffers import Buffer, Layout
from tritonops.runtime.op import LinearOp, Op, Tensors
from tritonops.runtime.plan import Plan


def _add(plan: Plan, attrs: Windows, kind: str, *codes: Buffer | None) -> None:
    if plan.inputs[0].numel == 0:
        plan.zero(plan.outputs[0])
    else:
        add_windows(plan, pooling_task(attrs, kind, plan.inputs[0], plan.outputs[0], *codes))


def _add_winners(plan: Plan, attrs: Windows, lengths: Sequence[int], codes: Buffer, source: Buffer | None) -> None:
    rank, last = len(codes.shape), attrs.channels_last
    rules = per_axis(window_rules(attrs, lengths, codes.shape[rank - len(lengths) :]), SAME, rank, last)
    buffers: Any = (buffer and buffer.in_memory_order(last) for buffer in (codes, source, plan.outputs[0]))
    add_winners(plan, rules, per_axis(lengths, 1, rank, last), *buffers)


class WindowSum(LinearOp):
    Attrs = Windows

    def build(self, plan: Plan, attrs: Windows) -> None:
        _add(plan, attrs, "sum")


class WindowMax(Op):
    """Values alone, for when no gradient is in sight."""

    Attrs = Windows

    def build(self, plan: Plan, attrs: Windows) -> None:
        _add(plan, attrs, "max", None, *plan.outputs[1:])

    def save(self, attrs: Windows, inputs: Tensors, outputs: Tensors) -> Tensors:
        # An exported graph or an outer transform may want a gradient after all.
        return outputs[1:] or window_argmax(attrs, inputs[0].detach())[1:]

    @property
    def transpose(self) -> Op:
        return unpool

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        return pick_winners(ctx.site.attrs, tangents[0], saved[0])


class WindowArgmax(WindowMax):
    """Values, and each winner's tap number in the narrowest type that holds it."""

    outputs = 2

    def results(self, attrs: Windows, *tensors: Any) -> Sequence[Layout]:
        (values,) = super().results(attrs, *tensors)
        lengths = tensors[0].shape[len(values.shape) - len(attrs.size) :]
        sizes = zip(lengths, attrs.size, strict=True)
        taps = attrs.kernel or [adaptive_taps(length, count) for length, count in sizes if count]
        # Long adaptive windows have few codes, and one type for them all compiles fewer kernels.
        fits_byte = math.prod(taps) <= 2**8 and (attrs.kernel or all(count <= MAX_BIN_TAPS for count in taps))
        dtype = torch.uint8 if fits_byte else torch.int32 if math.prod(taps) <= 2**31 else torch.int64
        return values, values._replace(dtype=dtype)


class _ThroughWinners(Op):
    """Linear in its first input, given the winners' codes. `unpool` and `pick_winners` are adjoint."""

    Attrs = Windows
    inputs = ("input", "codes")

    def build(self, plan: Plan, attrs: Windows) -> None:
        if attrs.transposed:
            _add(plan, attrs, "unpool", plan.inputs[1])
        else:
            source, codes = plan.inputs
            _add_winners(plan, attrs, source.shape[len(source.shape) - len(attrs.size) :], codes, source)

    def save(self, attrs: Windows, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs[1:]

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        adjoint = pick_winners if ctx.site.attrs.transposed else unpool
        return adjoint(ctx.site.adjoint, grads[0], saved[0])[0], None

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        return self(ctx.site.attrs, tangents[0], saved[0])


class WinnerIndices(Op):
    """torch's indices from the codes. `size` is the input plane's."""

    Attrs = Windows
    inputs = ("codes",)
    differentiable = 0

    def results(self, attrs: Windows, *tensors: Any) -> Sequence[Layout]:
        return (Layout(tuple(tensors[0].shape), torch.int64, attrs.channels_last),)

    def build(self, plan: Plan, attrs: Windows) -> None:
        _add_winners(plan, attrs, attrs.size, plan.inputs[0], None)


window_sum = WindowSum("window_sum")
window_max = WindowMax("window_max")
window_argmax = WindowArgmax("window_argmax")
unpool = _ThroughWinners("unpool")
pick_winners = _ThroughWinners("pick_winners")
winner_indices = WinnerIndices("winner_indices")
