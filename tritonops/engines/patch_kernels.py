"""Register patches: each lane holds a small box of a tensor as a tuple of [lanes, vector] values.

The host lists the box's loads and stores, so that every one is as wide as alignment allows and
neighbouring outputs share what they read.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.arithmetic import narrow, opaque_sum
from tritonops.engines.indexing import offset_of


@dataclass(frozen=True)
class Patch:
    step: tuple[int, ...]  # per axis, from one lane's origin to the next
    corners: tuple[tuple[int, ...], ...]  # where each run starts, from the origin
    widths: tuple[int, ...]  # each run's length along the last axis
    cells: tuple[tuple[int, ...], ...]  # where each value lies, from the origin
    checked: tuple[bool, ...]  # the axes on which a run may leave the tensor
    split: bool  # a run is one value per element, or else one vector value


@dataclass(frozen=True)
class Program:
    """Straight-line reductions. Step (a, b) appends values[a] combined with values[b]."""

    steps: tuple[tuple[int, int], ...]
    results: tuple[int, ...]


@triton.jit
def origin_of(coords: tl.tuple, PATCH: tl.constexpr) -> tl.tuple:
    origin = ()
    for axis in tl.static_range(len(coords)):
        origin += (coords[axis] * PATCH.step[axis],)
    return origin


@triton.jit
def _past_start(origin: tl.tensor, corner: tl.tensor) -> tl.tensor:
    return (corner >= 0) | (origin + corner >= 0)  # the first test folds the second away


@triton.jit
def _locate(
    pointer: tl.tensor,
    strides: tl.tuple,
    sizes: tl.tuple,
    origin: tl.tuple,
    corner: tl.tuple,
    WIDTH: tl.constexpr,
    CHECKED: tl.constexpr,
) -> tl.tuple:
    """Pointers and mask of one run. `corner` comes as values so that Triton traces this once."""
    LAST: tl.constexpr = len(origin) - 1
    offset = offset_of(origin, strides)
    inside = tl.full(offset.shape, 1, tl.int1)
    for axis in tl.static_range(LAST):
        offset += corner[axis] * strides[axis]
        if CHECKED[axis]:
            inside &= _past_start(origin[axis], corner[axis]) & (origin[axis] + corner[axis] < sizes[axis])
    along = corner[LAST] + tl.arange(0, WIDTH)[None, :]
    if CHECKED[LAST]:
        inside &= _past_start(origin[LAST], corner[LAST]) & (origin[LAST] + along < sizes[LAST])
    # Added to the pointer, a constant column becomes the instruction's immediate.
    return pointer + offset + along.to(offset.dtype) * strides[LAST], inside


@triton.jit
def columns_of(run: tl.tensor) -> tl.tuple:
    if run.shape[1] == 1:
        columns = (run,)
    else:
        even, odd = tl.split(tl.reshape(run, (run.shape[0], run.shape[1] // 2, 2)))
        evens, odds = columns_of(even), columns_of(odd)
        columns = ()
        for i in tl.static_range(len(evens)):
            columns += (evens[i], odds[i])
    return columns


@triton.jit
def run_of(columns: tl.tuple) -> tl.tensor:
    """A power of two of [lanes, 1] values side by side, each lane's staying in its registers."""
    if len(columns) == 1:
        run = columns[0]
    else:
        evens, odds = (), ()
        for i in tl.static_range(0, len(columns), 2):
            evens += (columns[i],)
            odds += (columns[i + 1],)
        pairs = tl.join(run_of(evens), run_of(odds))
        run = tl.reshape(pairs, (pairs.shape[0], len(columns)))
    return run


@triton.jit
def load_patch(
    pointer: tl.tensor, strides: tl.tuple, sizes: tl.tuple, coords: tl.tuple, PATCH: tl.constexpr, FILL: tl.constexpr
) -> tl.tuple:
    origin = origin_of(coords, PATCH)
    values = ()
    for i in tl.static_range(len(PATCH.widths)):
        corner = ()
        for axis in tl.static_range(len(coords)):
            corner += (tl.full([], PATCH.corners[i][axis], tl.int32),)
        pointers, inside = _locate(pointer, strides, sizes, origin, corner, PATCH.widths[i], PATCH.checked)
        run = tl.load(pointers, inside, FILL)
        if PATCH.split:
            values += columns_of(run)
        else:
            values += (run,)
    return values


@triton.jit
def store_patch(
    pointer: tl.tensor, strides: tl.tuple, sizes: tl.tuple, coords: tl.tuple, PATCH: tl.constexpr, values: tl.tuple
) -> None:
    """Stores one value per cell. The runs of a stored patch all have one width."""
    origin = origin_of(coords, PATCH)
    PER_RUN: tl.constexpr = len(values) // len(PATCH.widths)
    for i in tl.static_range(len(PATCH.widths)):
        corner, columns = (), ()
        for axis in tl.static_range(len(coords)):
            corner += (tl.full([], PATCH.corners[i][axis], tl.int32),)
        for j in tl.static_range(PER_RUN):
            columns += (values[i * PER_RUN + j],)
        pointers, inside = _locate(pointer, strides, sizes, origin, corner, PATCH.widths[i], PATCH.checked)
        tl.store(pointers, narrow(run_of(columns), pointer.dtype.element_ty), inside)


@triton.jit
def window_sums(values: tl.tuple, PROGRAM: tl.constexpr, OPAQUE: tl.constexpr = False) -> tl.tuple:
    """Runs PROGRAM with addition. A result of -1 is a window with no tap."""
    for i in tl.static_range(len(PROGRAM.steps)):
        a, b = values[PROGRAM.steps[i][0]], values[PROGRAM.steps[i][1]]
        values += (opaque_sum(a, b) if OPAQUE else a + b,)
    sums = ()
    for i in tl.static_range(len(PROGRAM.results)):
        if PROGRAM.results[i] < 0:
            sums += (tl.zeros_like(values[0]),)
        else:
            sums += (values[PROGRAM.results[i]],)
    return sums
