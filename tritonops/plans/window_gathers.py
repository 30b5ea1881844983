"""The pooling launches that run on the gather kernel."""

import math
import os
from collections.abc import Sequence
from typing import Any

from tritonops.kernels.arithmetic import Reduction
from tritonops.kernels.indexing import Rule
from tritonops.plans.axes import SAME, adaptive_taps, ceil_div, taps_of
from tritonops.plans.gather import COPY, add_gather
from tritonops.plans.stencil import fits_stencil
from tritonops.runtime.buffers import VECTOR_BYTES, Buffer
from tritonops.runtime.launch import Divisor
from tritonops.runtime.plan import Plan

_MAX_UNROLLED_SOURCES = 3


def add_spread(plan: Plan, rules: Sequence[Rule], buffers: Sequence[Any], reduction: Reduction, **options: Any) -> None:
    """The transpose of pooling along one axis: each element reads the windows that hold it."""
    axis = next(axis for axis, rule in enumerate(rules) if rule != SAME)
    rule, bins, length = rules[axis], buffers[0].shape[axis], buffers[2].shape[axis]
    facts: tuple[Any, ...] = (bins, length, None, None)
    reach = 0
    if rule.kind == "adaptive":
        facts, reach = (bins, length, Divisor(length), Divisor(bins)), (length + 1) * (bins + 1)
        count = 2 if bins <= length else 0
    else:
        count = ceil_div(rule.dilation * (rule.kernel - 1) + 1, rule.stride)
    if reduction.kind == "unpool":
        reach = max(reach, taps_of(rule, length, bins) * (options["radix"] or 1))
    add_gather(
        plan,
        rules,
        [facts],
        buffers,
        reduction,
        [count if count <= _MAX_UNROLLED_SOURCES else 0],
        reach=reach,
        **options,
    )


def add_repeat(
    plan: Plan, rules: Sequence[Rule], source: Buffer, target: Buffer, reduction: Reduction, scale: float | None
) -> bool:
    """The transpose of tiling windows, unless the stencil does better. Returns whether it applies."""
    if reduction.mean or any(rule not in (SAME, Rule("window", rule.stride, rule.stride)) for rule in rules):
        return False
    # The stencil needs a lane's stores to fill whole vectors, or it leaves sectors half written.
    row_bytes, planar = target.vector * target.dtype.itemsize, rules[-1] != SAME
    fills_vectors = row_bytes >= 8 and target.vector % rules[-1].stride == 0 and all(rule.stride <= 4 for rule in rules)
    if os.environ.get("STENCIL") and fits_stencil(rules, True):
        return False
    if fills_vectors and (reduction != COPY or (planar and row_bytes == VECTOR_BYTES and target.dtype.itemsize < 4)):
        return False
    repeats = [rule if rule == SAME else Rule("repeat", stride=rule.stride) for rule in rules]
    if not planar and target.shape[-1] < 8 and row_bytes < 8 and source.can_merge(len(rules) - 2):
        # A few channels make poor rows, so a row takes in the width too.
        repeats[-2:] = [Rule("repeat", target.shape[-1], rules[-2].stride)]
        source, target = source.merge(len(rules) - 2), target.merge(len(rules) - 2)
    facts = [(length,) for length, rule in zip(source.shape, repeats, strict=True) if rule != SAME]
    add_gather(plan, repeats, facts, (source, None, target, None), reduction, scale=scale)
    return True


def add_small_bins(
    plan: Plan, rules: Sequence[Rule], buffers: Sequence[Any], reduction: Reduction, scale: float | None
) -> bool:
    """An adaptive mean or maximum over small windows, in one launch. Returns whether it applies."""
    axes = [axis for axis in zip(rules, buffers[0].shape, buffers[2].shape, strict=True) if axis[0] != SAME]
    taps = [adaptive_taps(length, bins) for _, length, bins in axes]
    if any(rule.kind != "adaptive" for rule, *_ in axes) or max(taps) > 8:
        return False
    facts = [
        (length, bins, Divisor(bins), taps[i], math.prod(taps[i + 1 :])) for i, (_, length, bins) in enumerate(axes)
    ]
    counts = [0] * (len(axes) - 1) + [next(count for count in (3, 5, 8) if count >= taps[-1])]
    bins = [rule if rule == SAME else Rule("bins") for rule in rules]
    reach = max((length + 1) * (count + 1) for _, length, count in axes)
    add_gather(plan, bins, facts, buffers, Reduction(reduction.kind), counts, scale=scale, reach=reach)
    return True
