"""Any pooling, or its transpose, as one unrolled launch or as a pass per axis."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from tritonops.kernels.arithmetic import Reduction
from tritonops.kernels.indexing import Rule
from tritonops.kernels.winners import WinnersSpec, winners_kernel
from tritonops.plans.axes import SAME, WHOLE, ceil_div, extents_of, merged, taps_of
from tritonops.plans.reduce import add_reduce
from tritonops.plans.stencil import add_stencil, fits_stencil
from tritonops.plans.window_gathers import add_repeat, add_small_bins, add_spread
from tritonops.runtime.buffers import Buffer, compute_dtype
from tritonops.runtime.launch import Divisor
from tritonops.runtime.plan import Plan


def fill_for(reduction: Reduction, dtype: torch.dtype) -> float:
    """What a tap in the padding reads as, so that it changes nothing."""
    if reduction.kind == "max":
        return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    return math.inf if (reduction.power or 0) < 0 else 0


def _passes(rules: Sequence[Rule], transposed: bool, compares: bool) -> list[list[int]]:
    """The axes that each launch pools, outermost first."""
    axes = [axis for axis, rule in enumerate(rules) if rule != SAME]
    # A maximum over a cube of overlapping taps is bound by instructions, and takes 10 s to compile.
    too_deep = compares and sum(rule.kernel > rule.stride for rule in rules) == 3
    if fits_stencil(rules, transposed) and not too_deep:
        return [axes]
    if len(axes) == 3 and fits_stencil(rules[axes[1] :], transposed):
        return [axes[:1], axes[1:]]
    return [[axis] for axis in axes]


def add_windows(
    plan: Plan,
    rules: Sequence[Rule],
    source: Buffer,
    target: Buffer,
    reduction: Reduction,
    transposed: bool = False,
    codes: Buffer | None = None,  # written by "max", read by "unpool"
    scale: float | None = None,
) -> None:
    rules, (source, target, codes) = merged(rules, (source, target, codes))
    if transposed and codes is None and add_repeat(plan, rules, source, target, reduction, scale):
        return
    if not transposed and add_small_bins(plan, rules, (source, None, target, codes), reduction, scale):
        return
    unpooled, pooled = (target.shape, source.shape) if transposed else (source.shape, target.shape)
    taps = [taps_of(*axis) for axis in zip(rules, unpooled, pooled, strict=True)]
    axes = [axis for axis, rule in enumerate(rules) if rule != SAME]
    passes = _passes(rules, transposed, reduction.kind in ("max", "unpool"))
    # Row-major ties need a maximum to start with the innermost axis. A sum meets its large tensor
    # along the outermost, where whole rows move as vectors.
    if reduction.kind == "max" or (reduction.kind != "unpool" and transposed):
        passes.reverse()

    source_codes = codes if reduction.kind == "unpool" else None
    for number, group in enumerate(passes):
        first, last = number == 0, number == len(passes) - 1
        shape = [target.shape[axis] if axis in group else size for axis, size in enumerate(source.shape)]
        exact = reduction.kind in ("max", "copy")
        result = target if last else plan.empty(shape, target.dtype if exact else compute_dtype(target.dtype))
        if last:
            result_codes = codes if reduction.kind == "max" else None
        else:
            result_codes = codes and plan.empty(shape, codes.dtype)
        part = dataclasses.replace(
            reduction,
            power=reduction.power if first else None,
            root=reduction.root if last else None,
            mean=reduction.mean and any(rules[axis] != WHOLE for axis in group),
        )
        inner_codes = source_codes is not None and group[-1] != axes[-1]
        options = {"radix": math.prod(taps[group[-1] + 1 :]) if inner_codes else None, "scale": scale if last else None}
        part_rules, buffers = merged(
            [rule if axis in group else SAME for axis, rule in enumerate(rules)],
            (source, source_codes, result, result_codes),
        )
        if fits_stencil(part_rules, transposed):
            add_stencil(plan, part_rules, buffers, part, transposed, fill_for(part, source.dtype), **options)  # type: ignore[arg-type]
        elif transposed:
            add_spread(plan, part_rules, buffers, part, **options)
        else:
            add_reduce(plan, part_rules, buffers, part, fill_for(part, source.dtype), **options)  # type: ignore[arg-type]
        source, source_codes = result, result_codes


def add_winners(
    plan: Plan, rules: Sequence[Rule], lengths: Sequence[int], codes: Buffer, source: Buffer | None, target: Buffer
) -> None:
    """Fills `target` with the source's value at each winner or, with no source, its index."""
    facts = tuple(
        None if rule == SAME else (length, Divisor(bins), Divisor(taps_of(rule, length, bins)))
        for rule, length, bins in zip(rules, lengths, codes.shape, strict=True)
    )
    plane = [1 if rule == SAME else length for rule, length in zip(rules, lengths, strict=True)]
    strides = (
        source.strides
        if source
        else tuple(math.prod(plane[axis + 1 :]) * (rule != SAME) for axis, rule in enumerate(rules))
    )
    reach = max(
        math.prod(plane),
        *(
            (length + 1) * (bins + 1)
            for rule, length, bins in zip(rules, lengths, codes.shape, strict=True)
            if rule.kind == "adaptive"
        ),
        0,
    )
    spec = WinnersSpec(512, tuple(rules))
    arguments = (target.numel, extents_of(target.shape), codes.strides, strides, facts)
    plan.launch(
        winners_kernel, ceil_div(target.numel, spec.block), 4, (codes, source, target), arguments, spec, reach=reach
    )
