"""Padding and its transpose, in Triton or through cuDNN."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.cudnn_bridge.build import bridge_failure
from tritonops.cudnn_bridge.calls import PadCall
from tritonops.cudnn_bridge.support import pad_shape_refusal
from tritonops.engines.axes import SAME, per_axis
from tritonops.engines.gather_kernel import AxisSizes
from tritonops.engines.gather_plan import add_gather, made_dense
from tritonops.engines.indexing import Rule
from tritonops.engines.task import COPY, SUM, Task
from tritonops.runtime.buffers import VECTOR_BYTES, Buffer
from tritonops.runtime.launch import Multiple
from tritonops.runtime.op import LinearOp, Tensors
from tritonops.runtime.plan import Plan


def _joined(source: Buffer, target: Buffer, before: Sequence[int]) -> tuple[Buffer, Buffer, list[int]]:
    """Merges each unpadded axis into the one before it: constant padding is then of longer rows."""
    before = list(before)
    for axis in reversed(range(len(before) - 1)):
        inner = source.shape[axis + 1]
        if before[axis + 1] == 0 and inner == target.shape[axis + 1] and source.can_merge(axis):
            before[axis : axis + 2] = [before[axis] * inner]
            source, target = source.merge(axis), target.merge(axis)
    return source, target, before


def add_constant_pad(plan: Plan, source: Buffer, target: Buffer, before: Sequence[int], value: float) -> None:
    source, target, before = _joined(source, target, before)
    vector = VECTOR_BYTES // source.dtype.itemsize
    aligned = source.vector == vector and before[-1] % vector == 0
    rules, sizes = [], []
    for axis, (length, size, shift) in enumerate(zip(source.shape, target.shape, before, strict=True)):
        rules.append(SAME if shift == 0 and length == size else Rule("constant"))
        if rules[-1] != SAME:
            of = vector if aligned and axis == len(before) - 1 else 1
            sizes.append(AxisSizes(Multiple(length, of), before=Multiple(shift, of)))
    fill = torch.full((), value, dtype=source.dtype, device="cpu").view(source.as_bits().dtype).item()
    reach = 2 * max(map(abs, before))
    add_gather(plan, Task(rules, source, target), sizes, aligned_rows=aligned, fill=int(fill), reach=reach)


def _add_cudnn_pad(plan: Plan, source: Buffer, target: Buffer, before: Sequence[int]) -> None:
    # As planar and of the lowest rank: channels-last is 2.7 times slower, and rank 5 is slower than 4.
    source, target, before = _joined(made_dense(plan, source), target, before)
    axes = zip(source.shape, target.shape, before, strict=True)
    overlap = [min(length, size - shift) + min(shift, 0) for length, size, shift in axes]
    if min(overlap) <= 0:  # cuDNN refuses to crop an axis away
        plan.zero(target)
        return
    if source.shape == target.shape and any(before):
        # Between equal shapes cuDNN copies and ignores the pads, so crop first and then pad.
        kept = plan.empty(overlap, source.dtype)
        plan.steps.append(PadCall(source, kept, [min(shift, 0) for shift in before]))
        source, before = kept, [max(shift, 0) for shift in before]
    plan.steps.append(PadCall(source, target, before))


def _add_border_pad(
    plan: Plan, source: Buffer, target: Buffer, before: Sequence[int], mode: str, transposed: bool
) -> None:
    """The modes that copy from the input: reflect, replicate and circular."""
    original, padded = (target, source) if transposed else (source, target)
    rules: list[Rule] = []
    sizes: list[AxisSizes] = []
    counts = []
    for length, size, ahead in zip(original.shape, padded.shape, before, strict=True):
        behind = size - length - ahead
        rules.append(Rule(mode) if ahead or behind else SAME)
        if rules[-1] == SAME:
            continue
        kept = (max(-ahead, 0), length - max(-behind, 0)) if mode == "circular" else None  # it crops, then wraps
        sizes.append(AxisSizes(*((size, length) if transposed else (length, size)), None, ahead, kept))
        if mode == "replicate":
            most = size if length == 1 else max(ahead, behind, 0) + 1
            counts.append(2 if most <= 2 else 0)
        else:
            counts.append(2 if ahead + behind < length - 1 and min(ahead, behind) >= 0 else 3)
    add_gather(plan, Task(rules, source, target, SUM if transposed else COPY), sizes, counts if transposed else None)


class Padding(NamedTuple):
    size: tuple[int, ...]
    channels_last: bool
    before: tuple[int, ...]
    mode: str = "constant"
    value: float = 0.0
    cudnn: bool = False
    transposed: bool = False
    value_remainder: int = 0  # what a float cannot hold of a 64-bit integer

    @property
    def exact_value(self) -> float:
        return int(self.value) + self.value_remainder if self.value_remainder else self.value


class Pad(LinearOp):
    Attrs = Padding
    optional = ("value_remainder",)

    def build(self, plan: Plan, attrs: Padding) -> None:
        source, target = (buffer.in_memory_order(attrs.channels_last) for buffer in (*plan.inputs, *plan.outputs))
        before = per_axis(attrs.before, 0, len(source.shape), attrs.channels_last)
        if attrs.mode != "constant":
            _add_border_pad(plan, source, target, before, attrs.mode, attrs.transposed)
        elif attrs.cudnn and not (pad_shape_refusal(source.shape, target.shape) or bridge_failure()):
            _add_cudnn_pad(plan, source, target, before)
        else:
            add_constant_pad(plan, source, target, before, attrs.exact_value)

    def plain(self, attrs: Padding, *tensors: Tensor) -> Tensors:
        (x,) = tensors
        axes = zip(x.shape[::-1], attrs.size[::-1], attrs.before[::-1], strict=False)
        amounts = [amount for length, size, ahead in axes for amount in (ahead, size - length - ahead)]
        if attrs.mode == "constant":
            return (torch.constant_pad_nd(x, amounts, attrs.exact_value),)
        return (F.pad(x, amounts, attrs.mode),)

    def adjoint(self, attrs: Padding, input_shape: Sequence[int]) -> Padding:
        adjoint = super().adjoint(self.linear_part(attrs), input_shape)
        if attrs.mode == "constant":
            return adjoint._replace(before=tuple(-pad for pad in attrs.before), transposed=False)
        return adjoint

    def linear_part(self, attrs: Padding) -> Padding:
        return attrs._replace(value=0.0)


pad_op = Pad("pad")
