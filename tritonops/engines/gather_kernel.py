"""Each element of a dense result reads its own few sources.

This is padding and nearest scaling, and the transpose of those and of any pooling rule. Lanes run
over the flat result, so stores are full vectors whatever the width of a row.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.engines.arithmetic import Reduction, beats, narrow, split_code, widen
from tritonops.engines.hopper import await_inputs, beats_in_pairs, where_in_pairs
from tritonops.engines.indexing import Rule, divide, mean_weight, program_lanes, unravel, window_of
from tritonops.runtime.compat import has_hopper


class AxisSizes(NamedTuple):
    """What an axis's rule reads at run time."""

    source: Any = None  # its length in the source
    target: int | None = None  # and in the target
    by_target: Any = None  # that as a divisor
    before: Any = None  # padding
    kept: tuple[int, int] | None = None  # "circular": the range that cropping leaves
    ratio: float | None = None  # of nearest scaling
    window: Any = None  # pooling's transpose: what `window_of` reads
    taps: int | None = None  # of the longest window: for "bins", and to unpool several axes at once
    radix: int | None = None  # "bins": how many codes the axes inside take up


@dataclass(frozen=True)
class GatherSpec:
    """The tile is [block lanes, vector]."""

    block: int
    vector: int
    rows: int  # that a vector can touch: 1 or 2, whose outer coordinates it shares, or 0 for any number
    rules: tuple[Rule, ...]
    ranged: bool  # an element has a range of sources, as in a transposed rule; or else just one
    counts: tuple[int, ...]  # per axis, sources to unroll; 0 loops at run time
    reduction: Reduction
    search_steps: int
    eviction: str  # of the source from the cache
    pairs: bool  # a maximum of 16-bit floats with no codes, which sm_90 compares two at a time


@triton.jit
def _unsigned(index: tl.tensor) -> tl.tensor:
    return index.to(tl.uint64 if index.dtype == tl.int64 else tl.uint32)


@triton.jit
def _nearest_source(index: tl.tensor, ratio: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    """torch's float32 rule, before the clamp at the far end."""
    position = index.to(tl.float32)
    if RULE.kind == "nearest-exact" or RULE.kind == "nearest-exact.T":
        position += 0.5
    return (position * tl.full([], ratio, tl.float32)).to(index.dtype)


@triton.jit
def _first_reader(index: tl.tensor, ratio: tl.tensor, RULE: tl.constexpr, STEPS: tl.constexpr) -> tl.tensor:
    """The first position whose nearest source is `index` or later: a guess, then bisection on the
    forward rule itself, which makes the transpose exact."""
    guess = (index.to(tl.float32) / tl.full([], ratio, tl.float32)).to(index.dtype)
    first = tl.maximum(guess - ((1 << STEPS - 1) - 1), 0)
    for bit in tl.static_range(STEPS - 1, -1, -1):
        first += tl.where(_nearest_source(first + ((1 << bit) - 1), ratio, RULE) < index, 1 << bit, 0)
    return first


@triton.jit
def _only_source(index: tl.tensor, sizes: tl.tuple, RULE: tl.constexpr) -> tl.tuple:
    """Forward rules: (position, whether it exists)."""
    exists = tl.full([], 1, tl.int1)
    if RULE.kind == "same":
        source = index
    elif RULE.kind == "repeat":
        place = _unsigned(index)  # a signed division takes twice the instructions
        source = (place // (RULE.stride * RULE.kernel) * RULE.kernel + place % RULE.kernel).to(index.dtype)
        if sizes.source is not None:  # the result runs past the repeats
            exists = source < sizes.source
    elif RULE.kind == "nearest" or RULE.kind == "nearest-exact":
        source = tl.minimum(_nearest_source(index, sizes.ratio, RULE), sizes.source - 1)
    elif RULE.kind == "nearest.T" or RULE.kind == "nearest-exact.T":  # a downscale reads an element at most once
        centre = (index.to(tl.float32) + 0.5) * (1.0 / tl.full([], sizes.ratio, tl.float32))
        source = (centre + (0.5 if RULE.kind == "nearest.T" else 0.0)).to(index.dtype)
        exists = (source < sizes.source) & (_nearest_source(source, sizes.ratio, RULE) == index)
    else:
        source = index - sizes.before
        if RULE.kind == "constant":  # unsigned, one comparison tests both ends
            exists = _unsigned(source) < _unsigned(sizes.source)
        elif RULE.kind == "replicate":
            source = tl.minimum(tl.maximum(source, 0), sizes.source - 1)
        elif RULE.kind == "reflect":
            source = sizes.source - 1 - tl.abs(sizes.source - 1 - tl.abs(source))
        elif RULE.kind == "circular":
            period = sizes.kept[1] - sizes.kept[0]
            source += tl.where(source < sizes.kept[0], period, tl.where(source >= sizes.kept[1], -period, 0))
    return source, exists


@triton.jit
def _row_start(coords: tl.tuple, sizes: tl.tuple, strides: tl.tuple, RULES: tl.constexpr) -> tl.tuple:
    """(offset, mask) of the source row, where every axis but the last has one source."""
    offset, inside = tl.zeros_like(coords[0]), tl.full(coords[0].shape, 1, tl.int1)
    for axis in tl.static_range(len(coords) - 1):
        position, exists = _only_source(coords[axis], sizes[axis], RULES[axis])
        offset += position * strides[axis]
        inside &= exists
    return offset, inside


@triton.jit
def _reader_range(index: tl.tensor, sizes: tl.tuple, RULE: tl.constexpr, STEPS: tl.constexpr) -> tl.tuple:
    """Transposed rules: the positions [first, end) that read `index` in the forward direction."""
    if RULE.kind == "whole":
        first = tl.zeros([], index.dtype)
        end = first + 1
    elif RULE.kind == "adaptive" or RULE.kind == "bins":  # forward and transposed are one formula
        first = divide(index * sizes.source, sizes.by_target)
        end = divide((index + 1) * sizes.source + sizes.target - 1, sizes.by_target)
    elif RULE.kind == "window":
        window = sizes.window
        reach = index + (window.before - RULE.dilation * (window.kernel - 1))
        first = divide(tl.maximum(reach, 0) + (window.stride - 1), window.by_stride)
        end = tl.minimum(divide(index + window.before, window.by_stride) + 1, sizes.source)
    else:
        if RULE.kind == "replicate":
            first = tl.where(index == 0, 0, tl.maximum(index + sizes.before, 0))
            end = index + sizes.before + 1
        else:
            first = _first_reader(index, sizes.ratio, RULE, STEPS)
            end = _first_reader(index + 1, sizes.ratio, RULE, STEPS)
        end = tl.where(index == sizes.target - 1, sizes.source, tl.minimum(end, sizes.source))
    return first, end


@triton.jit
def _image(index: tl.tensor, sizes: tl.tuple, RULE: tl.constexpr, J: tl.constexpr) -> tl.tuple:
    """Transposed reflection and wrapping: `index` itself, then its images in the padding. The
    second place holds whichever image exists; only a short axis needs the third."""
    if RULE.kind == "reflect":
        left, right = sizes.before - index, sizes.before + 2 * (sizes.target - 1) - index
        exists = tl.full(index.shape, 1, tl.int1)
        has_left, has_right = index > 0, index < sizes.target - 1
    else:
        left = sizes.before + index - (sizes.kept[1] - sizes.kept[0])
        right = sizes.before + index + (sizes.kept[1] - sizes.kept[0])
        exists = (index >= sizes.kept[0]) & (index < sizes.kept[1])
        has_left, has_right = exists, exists
    has_left &= left >= 0
    if J == 0:
        position = index + sizes.before
    elif J == 1:
        position, exists = tl.where(has_left, left, right), has_left | has_right
    else:
        position, exists = right, has_left & has_right
    return position, exists & (position >= 0) & (position < sizes.source)


@triton.jit
def _gather_at(
    tensors: tl.tuple,
    place: tl.tuple,
    position: tl.tensor,
    exists: tl.tensor,
    coords: tl.tuple,
    sizes: tl.tuple,
    AXIS: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Fixes the source's `position` on AXIS, and gathers over the axes inside it."""
    RULE: tl.constexpr = SPEC.rules[AXIS]
    offset, code_offset, inside, tap = place
    offset += position * tensors[2][AXIS]
    if SPEC.reduction.kind == "unpool":
        code_offset += position * tensors[3][AXIS]
    if RULE.kind == "window" or RULE.kind == "adaptive" or RULE.kind == "whole":
        tap = coords[AXIS] - window_of(position, sizes[AXIS].target, sizes[AXIS].window, RULE)[0]
        if RULE.dilation > 1:
            exists &= tap % RULE.dilation == 0
            tap = tap // RULE.dilation
        if sizes[AXIS].taps is not None:
            tap += place[3] * sizes[AXIS].taps
    value, code = _gather(tensors, (offset, code_offset, inside & exists, tap), coords, sizes, AXIS + 1, SPEC)
    if SPEC.reduction.mean and RULE.kind != "same":
        value *= mean_weight(position, sizes[AXIS].target, sizes[AXIS].window, RULE, value.dtype)
    return value, code


@triton.jit
def _with_next(
    held: tl.tuple, new: tl.tuple, exists: tl.tensor, number: tl.tensor, sizes: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """(value, code) after source `number` of a range."""
    if SPEC.pairs and has_hopper():  # a missing source is -inf
        value, code = where_in_pairs(beats_in_pairs(new[0], held[0]), new[0], held[0]), held[1]
    elif SPEC.reduction.kind == "max":
        wins = beats(new[0], held[0]) & exists
        value, code = tl.where(wins, new[0], held[0]), tl.where(wins, new[1] + number * sizes.radix, held[1])
    else:
        value, code = held[0] + new[0], held[1] | new[1]
    return value, code


@triton.jit
def _gather(
    tensors: tl.tuple, place: tl.tuple, coords: tl.tuple, sizes: tl.tuple, AXIS: tl.constexpr, SPEC: tl.constexpr
) -> tl.tuple:
    """(sum of the sources over AXIS and the axes inside it, the code that they pass on).

    tensors: (source, codes, source strides, code strides, radix, fill).
    place: (source offset, code offset, mask, tap number), as far as the outer axes fix them.
    """
    if len(coords) == AXIS:
        offset, code_offset, inside, tap = place
        offset, inside = tl.broadcast(offset, inside)
        fill = float("-inf") if SPEC.pairs else tensors[5].to(tensors[0].dtype.element_ty)
        value = tl.load(tensors[0] + offset, inside, fill, eviction_policy=SPEC.eviction)
        code = tl.zeros_like(offset) if SPEC.reduction.kind == "max" else tl.zeros([], tl.int32)
        if SPEC.reduction.kind != "copy" and not (SPEC.pairs and has_hopper()):
            value = widen(value)
        if SPEC.reduction.kind == "unpool":
            code_offset, inside = tl.broadcast(code_offset, inside)
            winner, code = split_code(tl.load(tensors[1] + code_offset, inside, 0), tensors[4])
            value, code = tl.where(winner == tap, value, 0), tl.where(winner == tap, code, 0)
    else:
        RULE: tl.constexpr = SPEC.rules[AXIS]
        index = coords[AXIS]
        if RULE.kind == "same" or not SPEC.ranged:
            position, exists = _only_source(index, sizes[AXIS], RULE)
            value, code = _gather_at(tensors, place, position, exists, coords, sizes, AXIS, SPEC)
        elif RULE.kind == "reflect" or RULE.kind == "circular":
            for j in tl.static_range(SPEC.counts[AXIS]):
                position, exists = _image(index, sizes[AXIS], RULE, j)
                part, code = _gather_at(tensors, place, position, exists, coords, sizes, AXIS, SPEC)
                value = part if j == 0 else value + part
        else:
            first, end = _reader_range(index, sizes[AXIS], RULE, SPEC.search_steps)
            value, code = _gather_at(tensors, place, first, first < end, coords, sizes, AXIS, SPEC)
            for j in tl.static_range(1, SPEC.counts[AXIS]):
                new = _gather_at(tensors, place, first + j, first + j < end, coords, sizes, AXIS, SPEC)
                value, code = _with_next((value, code), new, first + j < end, j, sizes[AXIS], SPEC)
            if SPEC.counts[AXIS] == 0:
                most = sizes[AXIS].taps if RULE.kind == "bins" else tl.max(end - first)
                done = tl.full([], 1, most.dtype)
                while done < most:
                    new = _gather_at(tensors, place, first + done, first + done < end, coords, sizes, AXIS, SPEC)
                    value, code = _with_next((value, code), new, first + done < end, done, sizes[AXIS], SPEC)
                    done += 1
            if RULE.kind == "bins" and SPEC.reduction.kind == "sum":
                value *= 1.0 / (end - first).to(value.dtype)
    return value, code


@triton.jit
def gather_kernel(
    source: tl.tensor,
    source_codes: tl.tensor,
    target: tl.tensor,  # dense
    target_codes: tl.tensor,
    count: tl.tensor,  # of vectors if each lies in one row, or else of elements
    extents: tl.tuple,
    strides: tl.tuple,
    code_strides: tl.tuple,
    sizes: tl.tuple,  # AxisSizes, or None where an axis needs none
    radix: tl.tuple,
    fill: tl.tensor,
    scale: tl.tensor,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    await_inputs(has_next)
    lane = program_lanes(count, SPEC.block)[:, None]
    along = tl.arange(0, SPEC.vector)[None, :]
    LAST: tl.constexpr = len(extents)
    zero = tl.zeros(lane.shape, count.dtype)
    offset, inside = zero, zero == 0
    if SPEC.rows == 1:
        lane = tl.minimum(lane, count - 1)
        coords = unravel(lane, extents)
        column = coords[LAST] * SPEC.vector
        RULE: tl.constexpr = SPEC.rules[LAST]
        if RULE.kind != "repeat" or RULE.kernel > 1 or RULE.stride % SPEC.vector != 0:
            column += along  # or else one load serves the whole vector
    elif SPEC.rows == 2:
        coords = unravel(tl.minimum(lane * SPEC.vector, count - 1), extents)
        ends = unravel(tl.minimum(lane * SPEC.vector + (SPEC.vector - 1), count - 1), extents)
        upper, lower = _row_start(coords, sizes, strides, SPEC.rules), _row_start(ends, sizes, strides, SPEC.rules)
        wraps = along >= extents[LAST - 1][0] - coords[LAST]
        column = tl.where(wraps, coords[LAST] - extents[LAST - 1][0], coords[LAST]) + along
        offset, inside = tl.where(wraps, lower[0], upper[0]), tl.where(wraps, lower[1], upper[1])
    else:
        coords = unravel(tl.minimum(lane * SPEC.vector + along, count - 1), extents)
        column = coords[LAST]
    tensors = (source, source_codes, strides, code_strides, radix, fill)
    FIRST: tl.constexpr = LAST if SPEC.rows == 2 else 0
    value, code = _gather(tensors, (offset, zero, inside, zero), coords[:LAST] + (column,), sizes, FIRST, SPEC)
    if scale is not None:
        value *= scale

    place = lane * SPEC.vector + along
    value = tl.broadcast_to(narrow(value, target.dtype.element_ty), place.shape)
    if SPEC.rows == 1:
        tl.store(target + place, value)
    elif (tl.program_id(0).to(count.dtype) + 1) * (SPEC.block * SPEC.vector) <= count:
        tl.store(target + place, value)  # a mask would split the vectors
    else:
        tl.store(target + place, value, place < count)
    if target_codes is not None:
        tl.store(target_codes + place, code, None if SPEC.rows == 1 else place < count)
