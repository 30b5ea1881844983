"""Long, uneven or global windows: several threads share each output."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.arithmetic import Reduction, beats, finish_sum, narrow, summand, widen
from tritonops.engines.hopper import await_inputs
from tritonops.engines.indexing import Rule, along_first_axis, mean_weight, offset_of, program_lanes, unravel, window_of


@dataclass(frozen=True)
class ReduceSpec:
    """The tile is [block lanes, taps, vector]; the vector lies along the last axis."""

    block: int
    taps: int
    vector: int
    unroll: int  # tiles loaded before the first is used
    ragged: int  # the width of loads from rows that start anywhere, or 0
    axis: int
    rule: Rule
    reduction: Reduction
    fill: float
    columns: int  # down columns, how many neighbours a lane reads at once; or 0, to leave the layout to Triton


@triton.jit
def _winning_tap(best: tl.tensor, tap: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Across the tile's taps: the last NaN, or else the first maximum."""
    is_nan = best != best
    peak = tl.max(tl.where(is_nan, float("inf"), best) if best.dtype.is_floating() else best, 1, keep_dims=True)
    # One reduction serves both rules: a NaN ranks below zero, the later the lower.
    rank = tl.min(tl.where(is_nan, -1 - tap, tl.where(best == peak, tap, end)), 1, keep_dims=True)
    return tl.where(rank < 0, -1 - rank, rank)


@triton.jit
def _tap_offset(tap: tl.tensor, window: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    offset, start, extents, strides = window[0]
    return offset + offset_of(unravel(start + tap * SPEC.rule.dilation, extents), strides)


@triton.jit
def _folded(
    held: tl.tuple, value: tl.tensor, number: tl.tensor, p: tl.tensor, INTO: tl.constexpr, SPEC: tl.constexpr
) -> tl.tuple:
    """(each thread's "sum", "peak" or "winner", the round that a winner came in), after round `number`."""
    so_far, rounds = held
    if INTO == "sum":
        so_far += summand(value, p, SPEC.reduction)
    elif INTO == "peak":
        so_far = tl.maximum(so_far, widen(value), tl.PropagateNan.ALL)
    else:
        wins = beats(widen(value), so_far)
        so_far, rounds = tl.where(wins, widen(value), so_far), tl.where(wins, number, rounds)
    return so_far, rounds


@triton.jit
def _fold(source: tl.tensor, window: tl.tuple, p: tl.tensor, INTO: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """Each thread's "sum", "peak" or "winner" of its taps, and the winner's tap."""
    _, first, end, longest = window  # (where its taps lie, the first, the end, rounds)
    SHAPE: tl.constexpr = (SPEC.block, SPEC.taps, SPEC.vector)
    so_far = tl.full(SHAPE, 0 if INTO == "sum" else SPEC.fill, widen(tl.zeros([], source.dtype.element_ty)).dtype)
    held, done = (so_far, tl.zeros(SHAPE, longest.dtype)), tl.zeros_like(longest)
    along, origin, strides = tl.arange(0, SPEC.taps)[None, :, None], first, window[0][3]
    if SPEC.ragged:  # whole vectors, between a head in round -1 and a tail
        unaligned = _tap_offset(first, window, SPEC)
        aligned = (unaligned + (SPEC.ragged - 1)) // SPEC.ragged * SPEC.ragged
        origin += aligned - unaligned
        count = tl.maximum(end - origin, 0) // SPEC.ragged * SPEC.ragged
        before, after = along - SPEC.taps, count // SPEC.taps * SPEC.taps + along
        head = tl.load(source + (aligned + before), (origin + before >= first) & (origin + before < end), SPEC.fill)
        tail = tl.load(source + (aligned + after), (after >= count) & (origin + after < end), SPEC.fill)
    while done < longest:
        values, lead = (), along + done * SPEC.taps
        # Along a row one address serves a turn. Down columns that is slower, by up to 15%.
        leading = source + (aligned + lead if SPEC.ragged else _tap_offset(first + lead, window, SPEC))
        for i in tl.static_range(SPEC.unroll):
            if len(strides) == 1:
                step, pointers = lead + i * SPEC.taps, leading + i * SPEC.taps * (SPEC.rule.dilation * strides[0])
            else:
                step = along + (done + i) * SPEC.taps
                offset = _tap_offset(first + step, window, SPEC)
                pointers = along_first_axis(source, offset, SPEC.columns) if SPEC.columns else source + offset
            values += (tl.load(pointers, step < count if SPEC.ragged else first + step < end, SPEC.fill),)
        for i in tl.static_range(SPEC.unroll):
            held = _folded(held, values[i], done + i, p, INTO, SPEC)
        done += SPEC.unroll
    if SPEC.ragged:  # only now, so that the loop's loads do not wait for the head
        held = _folded(held, tail, count // SPEC.taps, p, INTO, SPEC)
        if INTO == "winner":
            held = _folded((widen(head), tl.full(SHAPE, -1, longest.dtype)), held[0], held[1], p, INTO, SPEC)
        else:
            held = _folded(held, head, -1, p, INTO, SPEC)
    return held[0], tl.maximum(origin + along + held[1] * SPEC.taps, first)


@triton.jit
def reduce_kernel(
    source: tl.tensor,
    source_codes: tl.tensor,  # from an earlier pass, laid out as the source
    target: tl.tensor,  # dense
    target_codes: tl.tensor,
    lanes: tl.tensor,
    extents: tl.tuple,
    strides: tl.tuple,
    tap_extents: tl.tuple,  # of the axes after the reduced one that a "whole" window spans too
    length: tl.tensor,
    bins: tl.tuple,  # what `window_of` reads or, if "whole", the length of each piece
    longest: tl.tensor,
    radix: tl.tensor,
    scale: tl.tensor,
    p: tl.tensor,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    await_inputs(has_next)
    REDUCTION: tl.constexpr = SPEC.reduction
    lane = tl.minimum(program_lanes(lanes, SPEC.block), lanes - 1)[:, None, None]
    coords = unravel(lane, extents)
    along = tl.arange(0, SPEC.vector)[None, None, :]
    start, first, end = window_of(coords[SPEC.axis], length, bins, SPEC.rule)
    if SPEC.rule.kind == "whole":
        start = coords[SPEC.axis] * bins
        end = tl.minimum(length - start, bins)
    AFTER: tl.constexpr = SPEC.axis + len(tap_extents) + 1
    offset = tl.zeros_like(lane)
    for axis in tl.static_range(len(coords)):
        if axis < SPEC.axis or axis >= AFTER:
            if axis == len(coords) - 1:
                offset += (coords[axis] * SPEC.vector + along) * strides[axis]
            else:
                offset += coords[axis] * strides[axis]
    window = ((offset, start, tap_extents, strides[SPEC.axis :]), first, end, longest)

    place = lane * SPEC.vector + along
    if REDUCTION.kind == "sum":
        total = tl.sum(_fold(source, window, p, "sum", SPEC)[0], 1, keep_dims=True)
        if REDUCTION.mean:
            total *= mean_weight(coords[SPEC.axis], length, bins, SPEC.rule, total.dtype)
        tl.store(target + place, narrow(finish_sum(total, scale, p, REDUCTION), target.dtype.element_ty))
    else:
        unsettled = True
        if target_codes is None and SPEC.rule.kind == "whole" and source.dtype.element_ty.is_floating():
            # Which tap wins shows only in a zero or a NaN, and not asking takes a quarter of the comparisons.
            held = _fold(source, window, p, "peak", SPEC)[0]
            peak = tl.max(tl.where(held != held, float("inf"), held), 1, keep_dims=True)
            doubts = ((peak == 0) | (peak == float("inf"))).to(tl.int32)
            unsettled = tl.max(tl.max(tl.max(doubts, 2), 1), 0) != 0  # all at once would change the layout
            if not unsettled:
                tl.store(target + place, narrow(peak, target.dtype.element_ty))
        if unsettled:
            best, taps = _fold(source, window, p, "winner", SPEC)
            tap = _winning_tap(best, taps, end)
            winner = _tap_offset(tap, window, SPEC)
            # Reading the winner again keeps its sign of zero.
            tl.store(target + place, tl.load(source + winner, tap < end, SPEC.fill))
            if target_codes is not None:
                code = tl.minimum(tap, tl.maximum(end - 1, 0))
                if source_codes is not None:
                    code = code * radix + tl.load(source_codes + winner, tap < end, 0)
                tl.store(target_codes + place, code)
