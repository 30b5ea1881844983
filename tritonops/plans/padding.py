"""Padding and its transpose, in Triton or through cuDNN."""

from collections.abc import Sequence
from typing import Any

import torch

from tritonops.cudnn_bridge.calls import PadCall
from tritonops.kernels.indexing import Rule
from tritonops.plans.axes import SAME
from tritonops.plans.gather import add_gather, made_dense
from tritonops.plans.task import COPY, SUM, Task
from tritonops.runtime.buffers import VECTOR_BYTES, Buffer
from tritonops.runtime.launch import Multiple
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
    rules, facts = [], []
    for axis, (length, size, shift) in enumerate(zip(source.shape, target.shape, before, strict=True)):
        rules.append(SAME if shift == 0 and length == size else Rule("constant"))
        if rules[-1] != SAME:
            of = vector if aligned and axis == len(before) - 1 else 1
            facts.append((Multiple(length, of), Multiple(shift, of)))
    fill = torch.full((), value, dtype=source.dtype, device="cpu").view(source.as_bits().dtype).item()
    reach = 2 * max(map(abs, before))
    add_gather(plan, Task(rules, source, target), facts, aligned_rows=aligned, fill=int(fill), reach=reach)


def add_cudnn_pad(plan: Plan, source: Buffer, target: Buffer, before: Sequence[int]) -> None:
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


def add_border_pad(
    plan: Plan, source: Buffer, target: Buffer, before: Sequence[int], mode: str, transposed: bool
) -> None:
    """The modes that copy from the input: reflect, replicate and circular."""
    original, padded = (target, source) if transposed else (source, target)
    rules: list[Rule] = []
    facts: list[tuple[Any, ...]] = []
    counts = []
    for length, size, ahead in zip(original.shape, padded.shape, before, strict=True):
        behind = size - length - ahead
        rules.append(Rule(mode) if ahead or behind else SAME)
        if rules[-1] == SAME:
            continue
        kept = (max(-ahead, 0), length - max(-behind, 0)) if mode == "circular" else ()  # it crops, then wraps
        facts.append((size, length, ahead, *kept) if transposed else (length, ahead, *kept))
        if mode == "replicate":
            most = size if length == 1 else max(ahead, behind, 0) + 1
            counts.append(2 if most <= 2 else 0)
        else:
            counts.append(2 if ahead + behind < length - 1 and min(ahead, behind) >= 0 else 3)
    add_gather(plan, Task(rules, source, target, SUM if transposed else COPY), facts, counts if transposed else None)
