"""The sum and max pooling primitives, and their derivatives."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops.engines.axes import adaptive_taps
from tritonops.ops.pool import pool_plain
from tritonops.ops.pool.pool_plan import Windows, add_windows, pooling_task
from tritonops.ops.pool.window_gathers import MAX_BIN_TAPS
from tritonops.ops.pool.winners import add_winners
from tritonops.runtime.buffers import Buffer, Layout
from tritonops.runtime.op import LinearOp, Op, Tensors
from tritonops.runtime.plan import Plan


def _add(plan: Plan, attrs: Windows, kind: str, **codes: Buffer | None) -> None:
    if plan.inputs[0].numel == 0:
        plan.zero(plan.outputs[0])
    else:
        add_windows(plan, pooling_task(attrs, kind, plan.inputs[0], plan.outputs[0], **codes))


def _code_dtype(attrs: Windows, plane: Sequence[int], pooled: Sequence[int]) -> torch.dtype:
    """The narrowest type that holds a tap's number."""
    taps = attrs.kernel or [adaptive_taps(length, count) for length, count in zip(plane, pooled, strict=True) if count]
    # Long adaptive windows have few codes, and one type for them all compiles fewer kernels.
    fits_byte = math.prod(taps) <= 2**8 and (attrs.kernel or all(count <= MAX_BIN_TAPS for count in taps))
    return torch.uint8 if fits_byte else torch.int32 if math.prod(taps) <= 2**31 else torch.int64


def trailing(shape: Sequence[int], attrs: Windows) -> tuple[int, ...]:
    return tuple(shape[len(shape) - len(attrs.size) :])


class WindowSum(LinearOp):
    Attrs = Windows

    def build(self, plan: Plan, attrs: Windows) -> None:
        _add(plan, attrs, "sum")

    def plain(self, attrs: Windows, *tensors: Tensor) -> Tensors:
        return (pool_plain.sums(attrs, tensors[0]),)


class WindowMax(WindowSum):
    """Values alone, for when no gradient is in sight."""

    def build(self, plan: Plan, attrs: Windows) -> None:
        _add(plan, attrs, "max", target_codes=plan.outputs[1] if self.outputs > 1 else None)

    def plain(self, attrs: Windows, *tensors: Tensor) -> Tensors:
        return pool_plain.maxima(attrs, tensors[0])[: self.outputs]

    def save(self, attrs: Windows, inputs: Tensors, outputs: Tensors) -> Tensors:
        # An exported graph or an outer transform may want a gradient after all.
        return outputs[1:] or window_argmax(attrs, inputs[0].detach())[1:]

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        return unpool(ctx.adjoint, grads[0], saved[0])

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        return pick_winners(ctx.attrs, tangents[0], saved[0])


class WindowArgmax(WindowMax):
    """Values, and each winner's code."""

    outputs = 2

    def results(self, attrs: Windows, *tensors: Any) -> Sequence[Layout]:
        (values,) = super().results(attrs, *tensors)
        return values, values._replace(dtype=_code_dtype(attrs, trailing(tensors[0].shape, attrs), attrs.size))


class _ThroughWinners(LinearOp):
    """Linear in its first input, given the winners' codes. `unpool` and `pick_winners` are adjoint."""

    Attrs = Windows
    inputs = ("input", "codes")

    def build(self, plan: Plan, attrs: Windows) -> None:
        source, codes = plan.inputs
        if attrs.transposed:
            _add(plan, attrs, "unpool", source_codes=codes)
        else:
            add_winners(plan, attrs, trailing(source.shape, attrs), codes, plan.outputs[0], source)

    def save(self, attrs: Windows, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs[1:]

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        return (pick_winners if ctx.attrs.transposed else unpool)(ctx.adjoint, grads[0], saved[0])[0], None

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        return self(ctx.attrs, tangents[0], saved[0])


class WinnerIndices(Op):
    """torch's indices from the codes. `size` is the input plane's."""

    Attrs = Windows
    inputs = ("codes",)
    differentiable = 0

    def results(self, attrs: Windows, *tensors: Any) -> Sequence[Layout]:
        return (Layout(tuple(tensors[0].shape), torch.int64, attrs.channels_last),)

    def build(self, plan: Plan, attrs: Windows) -> None:
        add_winners(plan, attrs, attrs.size, plan.inputs[0], plan.outputs[0])

    def plain(self, attrs: Windows, *tensors: Tensor) -> Tensors:
        return (pool_plain.indices(attrs, tensors[0]),)


class IndexedMax(Op):
    """Max pooling as aten has it, under torch's own autograd node: values and int64 indices."""

    Attrs = Windows
    outputs, differentiable = 2, 0

    def results(self, attrs: Windows, *tensors: Any) -> Sequence[Layout]:
        (values,) = super().results(attrs, *tensors)
        return values, values._replace(dtype=torch.int64)

    def build(self, plan: Plan, attrs: Windows) -> None:
        plane, indices = trailing(plan.inputs[0].shape, attrs), plan.outputs[1]
        codes = plan.empty(indices.shape, _code_dtype(attrs, plane, attrs.size), attrs.channels_last)
        _add(plan, attrs, "max", target_codes=codes)
        add_winners(plan, attrs, plane, codes, indices)


class IndexedUnpool(Op):
    """The gradient of that."""

    Attrs = Windows
    inputs = ("grad", "input", "indices")
    differentiable = 0

    def build(self, plan: Plan, attrs: Windows) -> None:
        indices = plan.inputs[2]
        dtype = _code_dtype(attrs, attrs.size, trailing(indices.shape, attrs))
        codes = plan.empty(indices.shape, dtype, attrs.channels_last)
        add_winners(plan, attrs, attrs.size, indices, codes, encodes=True)
        _add(plan, attrs, "unpool", source_codes=codes)


window_sum = WindowSum("window_sum")
window_max = WindowMax("window_max")
window_argmax = WindowArgmax("window_argmax")
unpool = _ThroughWinners("unpool")
pick_winners = _ThroughWinners("pick_winners")
winner_indices = WinnerIndices("winner_indices")
indexed_max = IndexedMax("indexed_max")
indexed_unpool = IndexedUnpool("indexed_unpool")
