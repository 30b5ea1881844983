"""Which elements each result of a linear or cubic resize reads along one axis, and with what weights.

The transpose evaluates the same functions, so it is exact. A window has a fixed number of taps, and those that only
fill it up have the weight -0.0, which no real tap has.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tritonops.engines.arithmetic import INTERPRETED
from tritonops.engines.hopper import await_inputs

_LOAD_FOUR = tl.constexpr("ld.global.v4.f32 {$0, $1, $2, $3}, [$4];")


@dataclass(frozen=True)
class Filter:
    cubic: bool
    antialias: bool
    align_corners: bool
    transposed: bool
    box: str = ""  # "sum" or "mean": the transpose of pooling, whose windows each axis's Box gives
    by_result: bool = False  # in the table of weights a result's taps lie together, or else a tap's results


class Box(NamedTuple):
    """Result i pools the elements from (i * stride - before) // divisor up to (i * stride + after) // divisor."""

    stride: int = 0
    before: int = 0
    after: int = 0
    divisor: int = 1
    scale: float = 1.0


class AxisMap(NamedTuple):
    """One resized axis, as run-time values. In a table, `group` neighbouring results share a window."""

    length: int  # before resizing, in either direction
    size: int  # and after
    step: float
    taps: int  # of a window
    group: int
    run: int  # a window starts at a multiple of this
    pitch: int  # results in the table, a whole number of groups
    starts_at: int  # where its tables begin
    weights_at: int
    totals_at: int
    box: Box


@triton.jit
def position_of(resized: tl.tensor, step: tl.tensor, FILTER: tl.constexpr) -> tl.tensor:
    """Where a resized element lies among the original ones, by torch's rule."""
    place = resized.to(step.dtype)
    if FILTER.antialias:
        position = step * (place + 0.5)
    elif FILTER.align_corners:
        position = step * place
    else:
        position = tl.fma(place + 0.5, step, tl.full([], -0.5, step.dtype))
    return position


@triton.jit
def reads_of(resized: tl.tensor, axis: tl.tuple, FILTER: tl.constexpr) -> tl.tuple:
    """The original elements [first, end) that a resized one reads."""
    RADIUS: tl.constexpr = 2 if FILTER.cubic else 1
    position = position_of(resized, axis.step, FILTER)
    if FILTER.box != "":
        box = axis.box
        first = tl.maximum(resized * box.stride - box.before, 0) // box.divisor
        end = (resized * box.stride + box.after) // box.divisor
    elif FILTER.antialias:
        support = tl.maximum(axis.step, 1.0) * RADIUS
        first, end = (position - support + 0.5).to(resized.dtype), (position + support + 0.5).to(resized.dtype)
    else:
        floor = tl.floor(position).to(resized.dtype)
        first, end = floor + (1 - RADIUS), floor + (1 + RADIUS)
    return tl.minimum(tl.maximum(first, 0), axis.length - 1), tl.maximum(tl.minimum(end, axis.length), 1)


@triton.jit
def _profile(distance: tl.tensor, FILTER: tl.constexpr) -> tl.tensor:
    x = tl.abs(distance)
    if FILTER.cubic:
        A: tl.constexpr = -0.5 if FILTER.antialias else -0.75
        near, far = ((A + 2) * x - (A + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * A
        weight = tl.where(x < 1, near, tl.where(x < 2, far, 0))
    else:
        weight = tl.maximum(1 - x, 0)
    return weight


@triton.jit
def raw_weight(resized: tl.tensor, original: tl.tensor, axis: tl.tuple, FILTER: tl.constexpr) -> tl.tensor:
    """Before antialiasing's normalisation. Without that, an edge also gets the taps that lie beyond it."""
    distance = original.to(axis.step.dtype) - position_of(resized, axis.step, FILTER)
    if FILTER.antialias:
        weight = _profile((distance + 0.5) / tl.maximum(axis.step, 1.0), FILTER)
    else:
        weight = _profile(distance, FILTER)
        for beyond in tl.static_range(1, 3 if FILTER.cubic else 2):
            weight += tl.where(original == 0, _profile(distance - beyond, FILTER), 0)
            weight += tl.where(original == axis.length - 1, _profile(distance + beyond, FILTER), 0)
    return weight


@triton.jit
def first_reader(original: tl.tensor, axis: tl.tuple, FILTER: tl.constexpr) -> tl.tensor:
    """The first resized element that reads `original` or a later one: bisection on the forward rule itself."""
    found, span = tl.zeros_like(original), axis.size
    while span > 1:
        half = span >> 1
        found += tl.where(reads_of(found + (half - 1), axis, FILTER)[1] <= original, half, 0)
        span -= half
    return found


@triton.jit
def _computed_start(result: tl.tensor, axis: tl.tuple, FILTER: tl.constexpr) -> tl.tensor:
    first = first_reader(result, axis, FILTER) if FILTER.transposed else reads_of(result, axis, FILTER)[0]
    return tl.minimum(first & -axis.run, tl.maximum((axis.size if FILTER.transposed else axis.length) - axis.taps, 0))


@triton.jit
def _computed_weight(
    result: tl.tensor, read: tl.tensor, axis: tl.tuple, totals: tl.tensor, FILTER: tl.constexpr
) -> tl.tensor:
    resized, original = tl.broadcast(read, result) if FILTER.transposed else tl.broadcast(result, read)
    first, end = reads_of(resized, axis, FILTER)
    real = (original >= first) & (original < end) & (resized < axis.size)
    if FILTER.box != "":
        weight = axis.box.scale / (end - first if FILTER.box == "mean" else tl.full(end.shape, 1, end.dtype))
    else:
        weight = raw_weight(resized, original, axis, FILTER)
    if FILTER.antialias:
        weight /= tl.load(totals + axis.totals_at + resized, real, 1)
    filler = tl.full([], 1 << 31, tl.uint32).to(tl.float32, bitcast=True).to(weight.dtype)
    return tl.where(real, tl.where(weight == 0, 0, weight), filler)


@triton.jit
def is_real(weight: tl.tensor) -> tl.tensor:
    return weight.to(tl.float32).to(tl.uint32, bitcast=True) != 1 << 31


@triton.jit
def window_start(group: tl.tensor, axis: tl.tuple, starts: tl.tensor, FILTER: tl.constexpr) -> tl.tensor:
    """From the table or, for a call that is too small to pay for one, on the spot."""
    if starts is None:
        start = _computed_start(group * axis.group, axis, FILTER)
    else:
        start = tl.load(starts + axis.starts_at + group).to(group.dtype)
    return start


@triton.jit
def _weight_offset(result: tl.tensor, tap: tl.tensor, axis: tl.tuple, FILTER: tl.constexpr) -> tl.tensor:
    return axis.weights_at + (result * axis.taps + tap if FILTER.by_result else tap * axis.pitch + result)


@triton.jit
def tap_weight(
    result: tl.tensor,
    start: tl.tensor,
    tap: tl.tensor,
    axis: tl.tuple,
    weights: tl.tensor,
    totals: tl.tensor,
    FILTER: tl.constexpr,
) -> tl.tensor:
    if weights is None:
        weight = _computed_weight(result, start + tap, axis, totals, FILTER)
    else:
        weight = tl.load(weights + _weight_offset(result, tap, axis, FILTER))
    return weight


@triton.jit
def group_weights(
    group: tl.tensor,
    start: tl.tensor,
    tap: tl.tensor,
    axis: tl.tuple,
    weights: tl.tensor,
    totals: tl.tensor,
    COUNT: tl.constexpr,
    FILTER: tl.constexpr,
) -> tl.tuple:
    """One tap's weight in each of a group's results, as scalars. Triton would load those one by one."""
    found = ()
    if not INTERPRETED and weights is not None and COUNT % 4 == 0 and axis.step.dtype == tl.float32:
        for i in tl.static_range(0, COUNT, 4):
            first = weights + _weight_offset(group * COUNT + i, tap, axis, FILTER)
            a, b, c, d = tl.inline_asm_elementwise(
                _LOAD_FOUR, "=f,=f,=f,=f,l", [first], (tl.float32, tl.float32, tl.float32, tl.float32), False, 1
            )
            found += (a, b, c, d)
    else:
        for i in tl.static_range(COUNT):
            found += (tap_weight(group * COUNT + i, start, tap, axis, weights, totals, FILTER),)
    return found


@triton.jit
def filter_totals_kernel(totals: tl.tensor, axes: tl.tuple, has_next: tl.tensor, SPEC: tl.constexpr) -> None:
    """What antialiasing divides each resized element's weights by. The tile is [16 elements, 32 taps]."""
    await_inputs(has_next)
    for number in tl.static_range(len(axes)):
        axis = axes[number]
        resized = tl.program_id(0).to(axis.size.dtype) * 16 + tl.arange(0, 16)[:, None]
        if (tl.program_id(1) == number) & (tl.program_id(0) * 16 < axis.size):
            first, end = reads_of(resized, axis, SPEC)
            total, done = tl.zeros((16, 32), axis.step.dtype), tl.zeros_like(axis.size)
            while done <= tl.maximum(axis.step, 1.0) * (4 if SPEC.cubic else 2) + 1:
                original = first + done + tl.arange(0, 32)[None, :]
                total += tl.where(original < end, raw_weight(resized, original, axis, SPEC), 0)
                done += 32
            total_of_each = tl.sum(total, 1, keep_dims=True)
            tl.store(
                totals + axis.totals_at + resized, tl.where(total_of_each == 0, 1, total_of_each), resized < axis.size
            )


@triton.jit
def filter_tables_kernel(
    starts: tl.tensor, weights: tl.tensor, totals: tl.tensor, axes: tl.tuple, has_next: tl.tensor, SPEC: tl.constexpr
) -> None:
    """A lane takes one tap of one result, on the axis that the grid's second number names."""
    await_inputs(has_next)
    for number in tl.static_range(len(axes)):
        axis = axes[number]
        lane = tl.program_id(0).to(axis.size.dtype) * 128 + tl.arange(0, 128)
        if (tl.program_id(1) == number) & (tl.program_id(0).to(axis.size.dtype) * 128 < axis.pitch * axis.taps):
            tap, result = lane // axis.pitch, lane % axis.pitch
            group = result // axis.group
            start = window_start(group, axis, None, SPEC)
            tl.store(starts + axis.starts_at + group, start, (tap == 0) & (result == group * axis.group))
            place = _weight_offset(result, tap, axis, SPEC)
            tl.store(weights + place, tap_weight(result, start, tap, axis, None, totals, SPEC), tap < axis.taps)
