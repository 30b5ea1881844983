"""From a pooling call's windows to the cheapest rules that say the same."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from tritonops.kernels.arithmetic import Reduction
from tritonops.kernels.indexing import Rule
from tritonops.plans.axes import SAME, WHOLE, extent_of, per_axis
from tritonops.plans.task import COPY, Task
from tritonops.runtime.buffers import Buffer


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
    return all(kernel == 1 or (attrs.transposed and kernel <= step and gap == 1) for kernel, step, gap in axes)


def _is_cut(rule: Rule, length: int, bins: int) -> bool:
    """Whether some window counts fewer taps than another."""
    end = (bins - 1) * rule.stride - rule.before + extent_of(rule)
    overhangs = rule.before > rule.counted[0] or end > length + rule.counted[1]
    return rule.kind == "adaptive" or (rule.kind == "window" and overhangs)


def window_rules(attrs: Windows, lengths: Sequence[int], bins: Sequence[int]) -> list[Rule]:
    """One for each pooled axis."""
    axes = list(zip(lengths, bins, strict=True))
    if attrs.kernel:
        counted = zip(attrs.before, attrs.after, strict=True) if attrs.count_padding else [(0, 0)] * len(axes)
        fields = zip(attrs.kernel, attrs.stride, attrs.dilation, attrs.before, counted, strict=True)
        spans_all = attrs.kernel == tuple(lengths) and {*attrs.dilation, *bins} == {1} and not any(attrs.before)
        if spans_all and math.prod(lengths) > 16 and not _is_copy(attrs):
            return [WHOLE] * len(axes)
        return [Rule("window", *axis) for axis in fields]
    if any(all(length == factor * count > factor for length, count in axes) for factor in (2, 4)):
        return [Rule("window", length // count, length // count) for length, count in axes]
    # Where a square result matches just one side, that is chance, and not worth kernels of its own.
    resized = {count for length, count in axes if count != length}
    return [WHOLE if count == 1 else Rule("adaptive" if count in resized else "window") for count in bins]


def pooling_task(attrs: Windows, kind: str, source: Buffer, target: Buffer, *beside: Buffer | None) -> Task:
    unpooled, pooled = (target, source) if attrs.transposed else (source, target)
    lengths, bins = (buffer.shape[len(buffer.shape) - len(attrs.size) :] for buffer in (unpooled, pooled))
    axes = list(zip(window_rules(attrs, lengths, bins), lengths, bins, strict=True))
    # Where every window has one divisor, that goes into the scale.
    varies = attrs.mean and any(_is_cut(*axis) for axis in axes)
    divisor = math.prod(length if rule == WHOLE else 1 if varies else rule.kernel for rule, length, _ in axes)
    scale = attrs.scale / (divisor if attrs.mean else 1)
    rules = [rule if varies else dataclasses.replace(rule, counted=(0, 0)) for rule, *_ in axes]
    untouched = [rule == Rule("window") and axis[1] == axis[2] for rule, axis in zip(rules, axes, strict=True)]
    untouched[-1] &= not all(untouched)  # a copy still needs an axis to work on
    rules = [SAME if same else rule for rule, same in zip(rules, untouched, strict=True)]
    p, last = attrs.p or None, attrs.channels_last
    reduction = COPY if kind == "sum" and _is_copy(attrs) else Reduction(kind, varies, p, p, attrs.norm)
    rules = per_axis(rules, SAME, len(source.shape), last)
    task = Task(rules, source.in_memory_order(last), target.in_memory_order(last), reduction, attrs.transposed)
    read, written = (buffer and buffer.in_memory_order(last) for buffer in (*beside, None, None)[:2])
    return task._replace(beside_source=read, beside_target=written, scale=None if scale == 1 else scale)
