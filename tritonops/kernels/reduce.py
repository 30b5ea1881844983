"""Long or uneven windows along one axis: several threads share each output."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.kernels.arithmetic import Reduction, beats, finish_sum, narrow, summand, widen
from tritonops.kernels.hopper import await_inputs
from tritonops.kernels.indexing import Rule, mean_weight, program_lanes, unravel, window_of


@dataclass(frozen=True)
class ReduceSpec:
    """The tile is [block lanes, taps, vector]; the vector lies along the last axis."""

    block: int
    taps: int
    vector: int
    unroll: int  # tiles loaded before the first is used
    axis: int
    rule: Rule
    reduction: Reduction
    fill: float


@triton.jit
def _winning_tap(best: tl.tensor, tap: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Across the tile's taps: the last NaN, or else the first maximum."""
    is_nan = best != best
    peak = tl.max(tl.where(is_nan, float("inf"), best) if best.dtype.is_floating() else best, 1, keep_dims=True)
    # One reduction serves both rules: a NaN ranks below zero, the later the lower.
    rank = tl.min(tl.where(is_nan, -1 - tap, tl.where(best == peak, tap, end)), 1, keep_dims=True)
    return tl.where(rank < 0, -1 - rank, rank)


@triton.jit
def _fold(source: tl.tensor, window: tl.tuple, INTO: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """Each thread's "sum", "peak" or "winner" of its taps, and the round that a winner came in."""
    offset, tap_stride, first_taps, end, longest = window
    SHAPE: tl.constexpr = (SPEC.block, SPEC.taps, SPEC.vector)
    held = tl.full(SHAPE, 0 if INTO == "sum" else SPEC.fill, widen(tl.zeros([], source.dtype.element_ty)).dtype)
    rounds, done = tl.zeros(SHAPE, longest.dtype), tl.zeros_like(longest)
    while done < longest:
        values = ()
        for i in tl.static_range(SPEC.unroll):
            tap = first_taps + (done + i) * SPEC.taps
            values += (tl.load(source + (offset + tap * tap_stride), tap < end, SPEC.fill),)
        for i in tl.static_range(SPEC.unroll):
            if INTO == "sum":
                held += summand(values[i], SPEC.reduction)
            elif INTO == "peak":
                held = tl.maximum(held, widen(values[i]), tl.PropagateNan.ALL)
            else:
                wins = beats(widen(values[i]), held)
                held, rounds = tl.where(wins, widen(values[i]), held), tl.where(wins, done + i, rounds)
        done += SPEC.unroll
    return held, rounds


@triton.jit
def reduce_kernel(
    source: tl.tensor,
    source_codes: tl.tensor,  # from an earlier pass, laid out as the source
    target: tl.tensor,  # dense
    target_codes: tl.tensor,
    lanes: tl.tensor,
    extents: tl.tuple,
    strides: tl.tuple,
    length: tl.tensor,
    bins: tl.tuple,
    longest: tl.tensor,
    radix: tl.tensor,
    scale: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    await_inputs()
    REDUCTION: tl.constexpr = SPEC.reduction
    lane = tl.minimum(program_lanes(lanes, SPEC.block), lanes - 1)[:, None, None]
    coords = unravel(lane, extents)
    along = tl.arange(0, SPEC.vector)[None, None, :]
    start, first, end = window_of(coords[SPEC.axis], length, bins, SPEC.rule)
    offset = start * strides[SPEC.axis]
    for axis in tl.static_range(len(coords)):
        if axis != SPEC.axis:
            if axis == len(coords) - 1:
                offset += (coords[axis] * SPEC.vector + along) * strides[axis]
            else:
                offset += coords[axis] * strides[axis]
    first_taps = first + tl.arange(0, SPEC.taps)[None, :, None]
    window = (offset, strides[SPEC.axis] * SPEC.rule.dilation, first_taps, end, longest)

    place = lane * SPEC.vector + along
    if REDUCTION.kind == "sum":
        total = tl.sum(_fold(source, window, "sum", SPEC)[0], 1, keep_dims=True)
        if REDUCTION.mean:
            total *= mean_weight(coords[SPEC.axis], length, bins, SPEC.rule, total.dtype)
        tl.store(target + place, narrow(finish_sum(total, scale, REDUCTION), target.dtype.element_ty))
    else:
        unsettled = True
        if target_codes is None and SPEC.rule.kind == "whole" and source.dtype.element_ty.is_floating():
            # Which tap wins shows only in a zero or a NaN, and not asking takes a quarter of the comparisons.
            held = _fold(source, window, "peak", SPEC)[0]
            peak = tl.max(tl.where(held != held, float("inf"), held), 1, keep_dims=True)
            doubts = ((peak == 0) | (peak == float("inf"))).to(tl.int32)
            unsettled = tl.max(tl.max(tl.max(doubts, 2), 1), 0) != 0  # all at once would change the layout
            if not unsettled:
                tl.store(target + place, narrow(peak, target.dtype.element_ty))
        if unsettled:
            best, rounds = _fold(source, window, "winner", SPEC)
            tap = _winning_tap(best, first_taps + rounds * SPEC.taps, end)
            # Reading the winner again keeps its sign of zero.
            tl.store(target + place, tl.load(source + (offset + tap * window[1]), tap < end, SPEC.fill))
            if target_codes is not None:
                code = tl.minimum(tap, tl.maximum(end - 1, 0))
                if source_codes is not None:
                    code = code * radix + tl.load(source_codes + (offset + tap * window[1]), tap < end, 0)
                tl.store(target_codes + place, code)
