"""Any pooling, or its transpose, as one unrolled launch or as a pass per axis."""

import dataclasses
import math
from collections.abc import Sequence

from tritonops.kernels.indexing import Rule
from tritonops.kernels.winners import WinnersSpec, winners_kernel
from tritonops.plans.axes import SAME, WHOLE, ceil_div, extents_of, taps_of
from tritonops.plans.reduce import add_reduce
from tritonops.plans.stencil import add_stencil, fits_stencil
from tritonops.plans.task import Task
from tritonops.plans.window_gathers import add_repeat, add_small_bins, add_spread
from tritonops.runtime.buffers import Buffer, compute_dtype, dense_strides
from tritonops.runtime.launch import Divisor
from tritonops.runtime.plan import Plan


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
    # Row-major ties need a maximum to start with the innermost axis. A sum meets its large tensor
    # along the outermost, where whole rows move as vectors.
    return passes[::-1] if kind == "max" or (kind != "unpool" and task.transposed) else passes


def add_windows(plan: Plan, task: Task) -> None:
    task = task.merged()
    if (add_repeat if task.transposed else add_small_bins)(plan, task):
        return
    rules, source, target, reduction, transposed, source_codes = task[:6]
    unpooled, pooled = (target, source) if transposed else (source, target)
    taps = [taps_of(*axis) for axis in zip(rules, unpooled.shape, pooled.shape, strict=True)]
    passes, codes = _passes(task), source_codes or task.beside_target
    for group in passes:
        part = task._replace(source=source, beside_source=source_codes)
        power, root = reduction.power if group is passes[0] else None, reduction.root
        if group is not passes[-1]:
            shape = [target.shape[axis] if axis in group else size for axis, size in enumerate(source.shape)]
            source = plan.empty(
                shape, target.dtype if reduction.kind in ("max", "copy") else compute_dtype(target.dtype)
            )
            source_codes, root = codes and plan.empty(shape, codes.dtype), None
            part = part._replace(target=source, beside_target=source_codes, scale=None)
        mean = reduction.mean and any(rules[axis] != WHOLE for axis in group)
        part = part._replace(
            rules=[rule if axis in group else SAME for axis, rule in enumerate(rules)],
            reduction=dataclasses.replace(reduction, power=power, root=root, mean=mean),
            radix=math.prod(taps[group[-1] + 1 :]) if part.beside_source and group[-1] != task.axes[-1] else None,
        ).merged()
        (add_stencil if fits_stencil(part.rules, transposed) else add_spread if transposed else add_reduce)(plan, part)


def add_winners(
    plan: Plan, rules: Sequence[Rule], lengths: Sequence[int], codes: Buffer, source: Buffer | None, target: Buffer
) -> None:
    """Fills `target` with the source's value at each winner or, with no source, its index."""
    axes = list(zip(rules, lengths, codes.shape, strict=True))
    facts = tuple(None if axis[0] == SAME else (axis[1], Divisor(axis[2]), Divisor(taps_of(*axis))) for axis in axes)
    plane_strides = [stride * (rule != SAME) for stride, rule in zip(dense_strides(lengths), rules, strict=True)]
    reach = max((length + 1) * (bins + 1) * (rule.kind == "adaptive") for rule, length, bins in axes)
    spec, strides = WinnersSpec(512, tuple(rules)), source.strides if source else tuple(plane_strides)
    arguments = (target.numel, extents_of(target.shape), codes.strides, strides, facts)
    programs, reach = ceil_div(target.numel, spec.block), max(reach, math.prod(lengths))
    plan.launch(winners_kernel, programs, 4, (codes, source, target), arguments, spec, reach=reach)
