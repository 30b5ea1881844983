"""Linear and cubic resizing and its transpose: each result gathers a window of its source, axis by axis."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.arithmetic import narrow, widen, widen_vectors
from tritonops.engines.filter_taps import Filter, group_weights, is_real, tap_weight, window_start
from tritonops.engines.hopper import await_inputs, prefetch
from tritonops.engines.indexing import offset_of, program_lanes, unravel
from tritonops.engines.patch_kernels import columns_of


@dataclass(frozen=True)
class ResizeSpec:
    """A lane owns `rows` neighbouring results along one axis, which share the source rows that they read.

    The tile is [block lanes, vector] if the last axis is not resized and holds whole vectors, or else flat: [block].
    """

    filter: Filter
    block: int
    vector: int
    is_flat: bool
    rows: int
    resizes_rows: bool
    unroll: int  # source rows per turn of the loop
    taps: tuple[int, ...]  # per other axis; 0 where it is not resized
    run: int  # neighbouring taps along the last axis that one load takes
    saturates: bool  # uint8 data, after each axis, as in torch


@dataclass(frozen=True)
class LongResizeSpec:
    """The tile is [block results, taps]."""

    filter: Filter
    block: int
    taps: int
    axis: int
    saturates: bool


@triton.jit
def _number(value: tl.tensor) -> tl.tensor:
    return widen(value) if value.dtype.is_floating() else value.to(tl.float32)


@triton.jit
def _saturated(value: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0), 255) if SPEC.saturates else value


@triton.jit
def _store(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor, SPEC: tl.constexpr) -> None:
    value = _saturated(value, SPEC)
    if pointers.dtype.element_ty == tl.uint8:
        value += 0.5
    tl.store(pointers, narrow(value, pointers.dtype.element_ty), mask)


@triton.jit
def _row_taps(
    coords: tl.tuple,
    strides: tl.tuple,
    axes: tl.tuple,
    starts: tl.tensor,
    weights: tl.tensor,
    totals: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """(the offset of each lane's window within a row, its taps as (offset from that, weight, whether it is real))."""
    origin = ()
    taps = ((tl.zeros([], coords[0].dtype), tl.full([], 1, axes[0].step.dtype), tl.full([], 1, tl.int1)),)
    for axis in tl.static_range(len(coords)):
        if SPEC.taps[axis] == 0:
            origin += (coords[axis],)
        else:
            start, wider = window_start(coords[axis], axes[axis], starts, SPEC.filter), ()
            own = ()
            for tap in tl.static_range(SPEC.taps[axis]):
                own += (tap_weight(coords[axis], start, tap, axes[axis], weights, totals, SPEC.filter),)
            for i in tl.static_range(len(taps)):
                for tap in tl.static_range(len(own)):
                    wider += (
                        (taps[i][0] + tap * strides[axis], taps[i][1] * own[tap], taps[i][2] & is_real(own[tap])),
                    )
            origin += (start,)
            taps = wider
    return offset_of(origin, strides), taps


@triton.jit
def _resized_row(
    window: tl.tensor, offset: tl.tensor, taps: tl.tuple, CAREFUL: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    BYTES: tl.constexpr = SPEC.run * window.dtype.element_ty.primitive_bitwidth // 8
    row, values = tl.multiple_of(window + offset, BYTES) if SPEC.run > 1 else window + offset, ()
    for i in tl.static_range(0, len(taps), SPEC.run):
        if SPEC.run == 1:
            found = tl.load(row + taps[i][0])
            values += (found if SPEC.is_flat else widen_vectors(found),)
        else:
            run = columns_of(widen_vectors(tl.load((row + taps[i][0])[:, None] + tl.arange(0, SPEC.run)[None, :])))
            for j in tl.static_range(SPEC.run):
                values += (tl.reshape(run[j], window.shape),)
    for i in tl.static_range(len(taps)):
        value = tl.where(taps[i][2], _number(values[i]), 0) if CAREFUL else _number(values[i])
        total = value * taps[i][1] if i == 0 else total + value * taps[i][1]  # noqa: F821
    return _saturated(total, SPEC)


@triton.jit
def _resized_rows(
    window: tl.tensor,
    taps: tl.tuple,
    group: tl.tensor,
    rows: tl.tuple,
    starts: tl.tensor,
    weights: tl.tensor,
    totals: tl.tensor,
    CAREFUL: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    axis, count, stride = rows
    results = ()
    if SPEC.resizes_rows:
        UNROLL: tl.constexpr = 1 if CAREFUL else SPEC.unroll
        start, done = window_start(group, axis, starts, SPEC.filter), tl.zeros_like(group)
        for _ in tl.static_range(SPEC.rows):
            results += (tl.zeros(window.shape, axis.step.dtype),)
        while done < axis.taps:
            values = ()
            for turn in tl.static_range(UNROLL):
                row = tl.minimum(start + done + turn, count - 1)
                values += (_resized_row(window, row * stride, taps, CAREFUL, SPEC),)
            for turn in tl.static_range(UNROLL):
                added = ()
                shares = group_weights(group, start, done + turn, axis, weights, totals, SPEC.rows, SPEC.filter)
                for i in tl.static_range(SPEC.rows):
                    value = tl.where(is_real(shares[i]), values[turn], 0) if CAREFUL else values[turn]
                    added += (results[i] + value * shares[i],)
                results = added
            done += UNROLL
    else:
        for i in tl.static_range(SPEC.rows):
            results += (
                _resized_row(window, tl.minimum(group * SPEC.rows + i, count - 1) * stride, taps, CAREFUL, SPEC),
            )
    return results


@triton.jit
def _resize_strip(
    source: tl.tensor,
    target: tl.tensor,
    coords: tl.tuple,
    strip: tl.tuple,
    strides: tl.tuple,
    axes: tl.tuple,
    rows: tl.tuple,
    target_rows: tl.tuple,
    starts: tl.tensor,
    weights: tl.tensor,
    totals: tl.tensor,
    CAREFUL: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """Stores the groups of rows [first, end), and returns the sum of the results."""
    origin, taps = _row_taps(coords, strides[0], axes, starts, weights, totals, SPEC)
    group, end = strip
    place, total = offset_of(coords, strides[1]), tl.zeros(origin.shape, axes[0].step.dtype)
    while group < end:
        results = _resized_rows(source + origin, taps, group, rows, starts, weights, totals, CAREFUL, SPEC)
        first = place + group * SPEC.rows * target_rows[1]
        if SPEC.is_flat:
            first = tl.max_contiguous(tl.multiple_of(first, SPEC.vector), SPEC.vector)
        for i in tl.static_range(SPEC.rows):
            _store(target + first + i * target_rows[1], results[i], group * SPEC.rows + i < target_rows[0], SPEC)
            total += results[i]
        group += 1
    return total


@triton.jit
def resize_kernel(
    source: tl.tensor,
    target: tl.tensor,
    starts: tl.tensor,
    weights: tl.tensor,
    totals: tl.tensor,
    lanes: tl.tensor,  # in one row of the target: its vectors or, if flat, its elements
    neighbours: tl.tuple,  # as a divisor: the strips of one block of lanes or, if rows are copies, the reverse
    groups: tl.tuple,  # of rows: (in a strip, in all). A strip spreads the cost of its lanes' weights
    extents: tl.tuple,
    strides: tl.tuple,  # of both tensors, within a row
    axes: tl.tuple,
    rows: tl.tuple,  # (their AxisMap, how many the source has, its stride)
    target_rows: tl.tuple,  # (how many, their stride)
    slices: tl.tuple,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(lanes.dtype)
    prefetch(source, slices, program)  # while the tables are made; the cache is coherent, so early is safe
    await_inputs(has_next)
    block, number = unravel(program, (neighbours,))
    if not SPEC.resizes_rows:
        block, number = number, block
    first, lane = number * groups[0], block * SPEC.block + tl.arange(0, SPEC.block)
    strip = first, tl.minimum(first + groups[0], groups[1])
    # Spare lanes repeat the last vector: they store the same bits, and nothing needs a lane mask.
    if SPEC.is_flat:
        coords = unravel(tl.where(lane < lanes, lane, lanes - SPEC.vector + (lane & (SPEC.vector - 1))), extents)
    else:
        LAST: tl.constexpr = len(extents)
        coords = unravel(tl.minimum(lane, lanes - 1)[:, None], extents)
        coords = coords[:LAST] + (coords[LAST] * SPEC.vector + tl.arange(0, SPEC.vector)[None, :],)
    # Masks would double the work, so at first a filler tap adds 0 times its value. Only an inf or a NaN shows that.
    total = _resize_strip(
        source, target, coords, strip, strides, axes, rows, target_rows, starts, weights, totals, False, SPEC
    )
    if not SPEC.saturates:
        doubts = (total != total).to(tl.int32)
        if tl.max(doubts if SPEC.is_flat else tl.max(doubts, 1), 0) != 0:
            _resize_strip(
                source, target, coords, strip, strides, axes, rows, target_rows, starts, weights, totals, True, SPEC
            )


@triton.jit
def long_resize_kernel(
    source: tl.tensor,
    target: tl.tensor,
    starts: tl.tensor,
    weights: tl.tensor,
    totals: tl.tensor,
    lanes: tl.tensor,
    extents: tl.tuple,
    strides: tl.tuple,  # of both tensors
    axis: tl.tuple,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Long windows along one axis that is the innermost, or nearly: neighbouring threads share a result."""
    await_inputs(has_next)
    coords = unravel(tl.minimum(program_lanes(lanes, SPEC.block), lanes - 1)[:, None], extents)
    result = coords[SPEC.axis]
    start = window_start(result, axis, starts, SPEC.filter)
    window = source + offset_of(coords, strides[0]) + (start - result) * strides[0][SPEC.axis]
    total, done = tl.zeros((SPEC.block, SPEC.taps), axis.step.dtype), tl.zeros_like(lanes)
    while done < axis.taps:
        tap = done + tl.arange(0, SPEC.taps)[None, :]
        weight = tap_weight(result, start, tap, axis, weights, totals, SPEC.filter)
        value = tl.load(tl.max_contiguous(window + tap * strides[0][SPEC.axis], (1, 2)), is_real(weight), 0)
        total += _number(value) * weight
        done += SPEC.taps
    _store(target + offset_of(coords, strides[1]), tl.sum(total, 1, keep_dims=True), None, SPEC)
