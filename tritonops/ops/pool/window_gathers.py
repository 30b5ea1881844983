"""The pooling launches that run on the gather kernel."""

import math
from collections.abc import Sequence

from tritonops.engines.arithmetic import Reduction
from tritonops.engines.axes import SAME, adaptive_taps, ceil_div, compiled_part, extent_of, run_time_part, taps_of
from tritonops.engines.gather_kernel import AxisSizes
from tritonops.engines.gather_plan import add_gather
from tritonops.engines.indexing import Rule
from tritonops.engines.stencil_plan import MAX_STRIDED
from tritonops.engines.task import COPY, Task
from tritonops.runtime.launch import Divisor
from tritonops.runtime.plan import Plan

_MAX_UNROLLED_SOURCES = 3
MAX_BIN_TAPS = 8  # per axis, of an adaptive window that one launch takes


def add_spread(plan: Plan, task: Task) -> None:
    """The transpose of pooling: each element reads the windows that hold it."""
    sizes: list[AxisSizes] = []
    counts, reach, codes = [], 0, task.radix or 1
    for axis in task.axes:
        rule, bins, length = task.rules[axis], task.source.shape[axis], task.target.shape[axis]
        taps, count = taps_of(rule, length, bins), ceil_div(extent_of(rule), rule.stride)
        if rule.kind == "adaptive":
            count, reach = 2 if bins <= length else 0, max(reach, (length + 1) * (bins + 1))
        window = run_time_part(rule, bins)
        sizes.append(AxisSizes(bins, length, Divisor(length), window=window, taps=taps if sizes else None))
        counts.append(count if count <= _MAX_UNROLLED_SOURCES else 0)
        codes *= taps
    task = task._replace(rules=[compiled_part(rule) for rule in task.rules])
    add_gather(plan, task, sizes, counts, reach=max(reach, codes * (task.reduction.kind == "unpool")))


def add_repeat(plan: Plan, task: Task) -> bool:
    """The transpose of tiling windows, unless the stencil does better. Returns whether it applies."""
    rules, source, target, reduction = task[:4]
    tiles = all(rule in (SAME, Rule("window", rule.stride, rule.stride)) for rule in rules)
    if reduction.mean or reduction.kind == "unpool" or not tiles or any(rule.stride > MAX_STRIDED for rule in rules):
        return False
    # The stencil needs a lane's stores to fill whole vectors, or it leaves sectors half written.
    row_bytes, planar = target.vector * target.dtype.itemsize, rules[-1] != SAME
    fills_vectors = row_bytes >= 8 and target.vector % rules[-1].stride == 0 and all(rule.stride <= 4 for rule in rules)
    if fills_vectors and (reduction != COPY or (planar and target.dtype.itemsize < 4)):
        return False
    repeats = [rule if rule == SAME else Rule("repeat", stride=rule.stride) for rule in rules]
    if not planar and target.shape[-1] < 8 and row_bytes < 8 and source.can_merge(len(rules) - 2):
        # A few channels make poor rows, so a row takes in the width too.
        repeats[-2:] = [Rule("repeat", target.shape[-1], rules[-2].stride)]
        source, target = source.merge(len(rules) - 2), target.merge(len(rules) - 2)
    task = task._replace(rules=repeats, source=source, target=target)
    exact = all(source.shape[axis] * repeats[axis].stride == target.shape[axis] for axis in task.axes)
    add_gather(plan, task, [AxisSizes(None if exact else source.shape[axis]) for axis in task.axes])
    return True


def add_bins(plan: Plan, task: Task, counts: Sequence[int]) -> None:
    """An adaptive mean or maximum in one launch. `counts` are the taps to unroll on each axis, or 0 for a loop."""
    sizes = [(task.source.shape[axis], task.target.shape[axis]) for axis in task.axes]
    taps = [adaptive_taps(*pair) for pair in sizes]
    axes = [
        AxisSizes(*pair, Divisor(pair[1]), taps=taps[i], radix=math.prod(taps[i + 1 :])) for i, pair in enumerate(sizes)
    ]
    bins = [rule if rule == SAME else Rule("bins") for rule in task.rules]
    reach = max(math.prod(taps), *((length + 1) * (count + 1) for length, count in sizes))
    add_gather(plan, task._replace(rules=bins, reduction=Reduction(task.reduction.kind)), axes, counts, reach=reach)


def add_small_bins(plan: Plan, task: Task) -> bool:
    """`add_bins`, where every window is small. Returns whether it applies."""
    if any(task.rules[axis].kind != "adaptive" for axis in task.axes):
        return False
    longest = max(adaptive_taps(task.source.shape[axis], task.target.shape[axis]) for axis in task.axes)
    if longest > MAX_BIN_TAPS:
        return False
    count = next(count for count in (3, 5, MAX_BIN_TAPS) if count >= longest)  # few choices, so few kernels
    add_bins(plan, task, [0, count if count < MAX_BIN_TAPS else 0, count][-len(task.axes) :])
    return True
