"""Between max pooling's codes and its winners. A code is the winner's tap number in its window, in row-major order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.engines.axes import SAME, ceil_div, compiled_part, extents_of, per_axis, run_time_part, taps_of
from tritonops.engines.hopper import await_inputs
from tritonops.engines.indexing import Rule, divide, offset_of, program_lanes, unravel, window_of
from tritonops.ops.pool.pool_plan import Windows, window_rules
from tritonops.runtime.buffers import Buffer, dense_strides
from tritonops.runtime.launch import Divisor
from tritonops.runtime.plan import Plan


@dataclass(frozen=True)
class WinnersSpec:
    block: int
    rules: tuple[Rule, ...]
    encodes: bool  # from torch's indices to codes


class PooledAxis(NamedTuple):
    length: Divisor  # of the input
    window: Any  # what `window_of` reads
    taps: Divisor


@triton.jit
def winners_kernel(
    known: tl.tensor,  # codes or, to encode, indices
    source: tl.tensor,
    target: tl.tensor,  # dense
    count: tl.tensor,
    extents: tl.tuple,
    known_strides: tl.tuple,
    strides: tl.tuple,
    axes: tl.tuple,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Stores each winner's code or offset or, given a source, its value there."""
    await_inputs(has_next)
    lane = program_lanes(count, SPEC.block)
    coords = unravel(tl.minimum(lane, count - 1), extents)
    rest = tl.load(known + offset_of(coords, known_strides)).to(count.dtype)
    found, real, radix = tl.zeros_like(rest), lane < count, tl.full([], 1, count.dtype)
    for axis in tl.static_range(len(coords) - 1, -1, -1):
        position = coords[axis]
        if SPEC.rules[axis].kind != "same":
            length, taps = axes[axis].length, axes[axis].taps
            start, first, end = window_of(position, length[0], axes[axis].window, SPEC.rules[axis])
            outer = divide(rest, length if SPEC.encodes else taps)
            if SPEC.encodes:
                tap = (rest - outer * length[0] - start) // SPEC.rules[axis].dilation
                found += tl.minimum(tl.maximum(tap, first), end - 1) * radix
                radix *= taps[0]
            else:
                position = start + (rest - outer * taps[0]) * SPEC.rules[axis].dilation
                position = tl.minimum(tl.maximum(position, 0), length[0] - 1)
            real &= first < end
            rest = outer
        if not SPEC.encodes:
            found += position * strides[axis]
    tl.store(target + lane, found if source is None else tl.load(source + found, real, 0), lane < count)


def add_winners(
    plan: Plan,
    attrs: Windows,
    plane: Sequence[int],
    known: Buffer,
    target: Buffer,
    source: Buffer | None = None,
    encodes: bool = False,
) -> None:
    """`plane` is the input's size on the pooled axes."""
    rank, last = len(known.shape), attrs.channels_last
    rules = per_axis(window_rules(attrs, plane, known.shape[rank - len(plane) :]), SAME, rank, last)
    lengths, target = per_axis(plane, 1, rank, last), target.in_memory_order(last)
    known, source = known.in_memory_order(last), source and source.in_memory_order(last)
    each = list(zip(rules, lengths, known.shape, strict=True))
    axes = tuple(
        None
        if rule == SAME
        else PooledAxis(Divisor(length), run_time_part(rule, bins), Divisor(taps_of(rule, length, bins)))
        for rule, length, bins in each
    )
    plane_strides = tuple(stride * (rule != SAME) for stride, rule in zip(dense_strides(lengths), rules, strict=True))
    reach = max(
        math.prod(plane), *((length + 1) * (bins + 1) * (rule.kind == "adaptive") for rule, length, bins in each)
    )
    arguments = (
        target.numel,
        extents_of(target.shape),
        known.strides,
        source.strides if source else plane_strides,
        axes,
    )
    spec = WinnersSpec(512, tuple(map(compiled_part, rules)), encodes)
    plan.launch(
        winners_kernel, ceil_div(target.numel, spec.block), 4, (known, source, target), arguments, spec, reach=reach
    )
