"""Any pooling, or its transpose, as one launch or as a pass per axis."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tritonops.engines.arithmetic import Reduction
from tritonops.engines.axes import SAME, WHOLE, extent_of, per_axis, taps_of
from tritonops.engines.indexing import Rule
from tritonops.engines.reduce_plan import add_reduce
from tritonops.engines.stencil_plan import add_stencil, fits_stencil
from tritonops.engines.task import COPY, Task
from tritonops.engines.walk_plan import add_walk
from tritonops.ops.pool.window_filters import add_box_filter
from tritonops.ops.pool.window_gathers import add_bins, add_repeat, add_small_bins, add_spread
from tritonops.runtime.buffers import Buffer, compute_dtype
from tritonops.runtime.plan import Plan

_MOST_GROWTH = 4  # of an intermediate, over the larger tensor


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


def pooling_task(attrs: Windows, kind: str, source: Buffer, target: Buffer, **others: Buffer | None) -> Task:
    """`others` are the Task's other buffers."""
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
    is_lp, last = attrs.p != 0, attrs.channels_last
    reduction = COPY if kind == "sum" and _is_copy(attrs) else Reduction(kind, varies, is_lp, is_lp, attrs.norm)
    rules = per_axis(rules, SAME, len(source.shape), last)
    task = Task(rules, source.in_memory_order(last), target.in_memory_order(last), reduction, attrs.transposed)
    ordered: Any = {name: buffer and buffer.in_memory_order(last) for name, buffer in others.items()}
    return task._replace(scale=None if scale == 1 else scale, p=attrs.p, **ordered)


def _passes(task: Task) -> list[list[int]]:
    """The axes that each launch pools."""
    rules, axes, kind = task.rules, task.axes, task.reduction.kind
    # A maximum over a cube of overlapping taps is bound by instructions, and takes 10 s to compile.
    too_deep = kind in ("max", "unpool") and sum(rule.kernel > rule.stride for rule in rules) == 3
    is_global = all(rule == WHOLE for rule in rules[axes[0] : axes[-1] + 1]) and not task.transposed
    if is_global or (fits_stencil(rules, task.transposed) and not too_deep):
        return [axes]
    in_two = len(axes) == 3 and fits_stencil(rules[axes[1] :], task.transposed)
    passes = [axes[:1], axes[1:]] if in_two else [[axis] for axis in axes]
    if kind == "sum":  # an axis with more bins than elements goes last, or the intermediate would outgrow both tensors
        unpooled, pooled = task.sides
        growing = {i for i in axes if rules[i].kind == "adaptive" and pooled.shape[i] > unpooled.shape[i]}
        passes.sort(key=growing.issuperset)
    # Row-major ties need a maximum to start with the innermost axis. A sum meets its large tensor
    # along the outermost, where whole rows move as vectors.
    return passes[::-1] if kind == "max" or (kind != "unpool" and task.transposed) else passes


def _outgrows_tensors(task: Task) -> bool:
    """Whether an adaptive maximum, whose passes keep their order, grows an inner axis far before it shrinks another."""
    if task.reduction.kind not in ("max", "unpool") or any(rule.kind == "window" for rule in task.rules):
        return False
    unpooled, pooled = task.sides
    largest = max(math.prod((*unpooled.shape[:axis], *pooled.shape[axis:])) for axis in task.axes)
    return largest > _MOST_GROWTH * max(unpooled.numel, pooled.numel)


def add_windows(plan: Plan, task: Task) -> None:
    task = task.merged()
    if any(add(plan, task) for add in ((add_repeat, add_box_filter) if task.transposed else (add_small_bins,))):
        return
    if _outgrows_tensors(task):
        return add_spread(plan, task) if task.transposed else add_bins(plan, task, [0] * len(task.axes))
    passes = _passes(task)
    if len(passes) > 1 and add_walk(plan, task):
        return
    rules, source, target, reduction, transposed, source_codes = task[:6]
    unpooled, pooled = task.sides
    taps = [taps_of(*axis) for axis in zip(rules, unpooled.shape, pooled.shape, strict=True)]
    codes = source_codes or task.target_codes
    for group in passes:
        part = task._replace(source=source, source_codes=source_codes)
        power, root = reduction.power and group is passes[0], reduction.root
        if group is not passes[-1]:
            shape = [target.shape[axis] if axis in group else size for axis, size in enumerate(source.shape)]
            source = plan.empty(
                shape, target.dtype if reduction.kind in ("max", "copy") else compute_dtype(target.dtype)
            )
            source_codes, root = codes and plan.empty(shape, codes.dtype), False
            part = part._replace(target=source, target_codes=source_codes, scale=None)
        mean = reduction.mean and any(rules[axis] != WHOLE for axis in group)
        part = part._replace(
            rules=[rule if axis in group else SAME for axis, rule in enumerate(rules)],
            reduction=dataclasses.replace(reduction, power=power, root=root, mean=mean),
            radix=math.prod(taps[group[-1] + 1 :]) if part.source_codes and group[-1] != task.axes[-1] else None,
        ).merged()
        (add_stencil if fits_stencil(part.rules, transposed) else add_spread if transposed else add_reduce)(plan, part)
