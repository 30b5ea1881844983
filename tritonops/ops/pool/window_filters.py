"""The gradient of planar averages whose windows do not line up with vectors, as resizing with a box filter."""

from tritonops.engines import filter_plan
from tritonops.engines.filter_plan import Axis, add_resize
from tritonops.engines.filter_taps import Box, Filter
from tritonops.engines.indexing import Rule
from tritonops.engines.stencil_plan import MAX_STRIDED
from tritonops.engines.task import Task
from tritonops.runtime.plan import Plan

_LONGEST = 1 << 14  # so that a place times a length is a 32-bit number


def _box_of(rule: Rule, length: int, bins: int, scale: float) -> Box | None:
    if max(length, bins, rule.kernel, rule.stride) > _LONGEST:
        return None
    if rule.kind == "adaptive":
        # Longer bins would need a kernel for each length, and the others read them well.
        return Box(length, 0, length + bins - 1, bins, scale) if bins < length <= 3 * bins else None
    has_taps = rule.before < rule.kernel and (bins - 1) * rule.stride - rule.before < length
    is_plain = rule.kind == "window" and rule.dilation == 1 and rule.kernel <= MAX_STRIDED and rule.counted == (0, 0)
    return Box(rule.stride, rule.before, rule.kernel - rule.before, 1, scale) if is_plain and has_taps else None


def add_box_filter(plan: Plan, task: Task) -> bool:
    """For a transposed task. Returns whether it applies."""
    rules, source, target, reduction = task[:4]
    last = rules[task.axes[-1]]
    is_planar, is_sum = task.axes[-1] == len(rules) - 1, reduction.kind == "sum" and not reduction.power
    is_uneven = is_planar and (last.kind == "adaptive" or last.stride.bit_count() > 1)
    if not (is_sum and is_uneven and task.axes[0] > 0 and target.numel >= filter_plan.WORTH_TABLES):
        return False
    filter, axes = Filter(False, False, False, True, box="mean" if reduction.mean else "sum"), dict[int, Axis]()
    for axis in task.axes:
        length, bins = target.shape[axis], source.shape[axis]
        scale = 1.0 if axes or task.scale is None else task.scale  # the first axis carries it
        if (box := _box_of(rules[axis], length, bins, scale)) is None:
            return False
        axes[axis] = Axis(length, bins, box.stride / box.divisor, filter, box)
    add_resize(plan, axes, source, target)
    return True
