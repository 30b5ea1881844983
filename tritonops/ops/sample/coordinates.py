"""Where the sampler looks: a stored grid, an affine map or a flow, and the gradient of each.

Tuples run over the spatial axes in tensor order (depth, height, width). Grids, thetas and flows
list their components the other way round, x first.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.arithmetic import narrow, widen
from tritonops.engines.hopper import await_inputs
from tritonops.engines.indexing import divide, offset_of, program_lanes, program_number, unravel
from tritonops.engines.patch_kernels import run_of


@dataclass(frozen=True)
class Coordinates:
    """A lane owns `rows` output pixels down a column."""

    source: str  # "grid" | "theta" | "flow"
    rank: int
    align_corners: bool
    block: int
    rows: int
    reverse_order: bool = False


@triton.jit
def lane_pixels(layout: tl.tuple, WHERE: tl.constexpr) -> tl.tuple:
    """Per row of each lane: ((sample, *output position), whether it exists), all [block, 1].

    layout: (samples, lanes per sample as a divisor, lanes in use of those, extents, output sizes).
    """
    samples, pitch, used, extents, sizes = layout
    lane = program_lanes(samples, WHERE.block, WHERE.reverse_order)[:, None]
    sample = divide(lane, pitch)
    lane -= sample * pitch[0]
    strip = unravel(lane, extents)
    pixels = ()
    for row in tl.static_range(WHERE.rows):
        y = strip[WHERE.rank - 2] * WHERE.rows + row
        live = (sample < samples) & (lane < used) & (y < sizes[WHERE.rank - 2])
        if WHERE.rank == 3:
            pixels += (((sample, strip[0], y, strip[2]), live),)
        else:
            pixels += (((sample, y, strip[1]), live),)
    return pixels


@triton.jit
def _base_grid(index: tl.tensor, size: tl.tensor, ALIGN_CORNERS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    span = tl.maximum(size - 1, 1) if ALIGN_CORNERS else size
    return (2 * index + 1 - size).to(DTYPE) * (1.0 / span.to(DTYPE))


@triton.jit
def load_coordinates(
    pointer: tl.tensor, strides: tl.tuple, pixel: tl.tuple, layout: tl.tuple, WHERE: tl.constexpr, SOURCE: tl.constexpr
) -> tl.tuple:
    """One coordinate per axis: in [-1, 1] from a grid or a theta, in pixels from a flow.

    strides: (sample, *spatial, component), or (sample, row, column) for a theta.
    """
    RANK: tl.constexpr = WHERE.rank
    index, live = pixel
    coordinates = ()
    for axis in tl.static_range(RANK):
        if SOURCE == "theta":  # a program stays within one sample, so these loads are scalar
            sample = divide(program_number(layout[0], WHERE.reverse_order) * WHERE.block, layout[1])
            row = pointer + sample * strides[0] + (RANK - 1 - axis) * strides[1]
            value = widen(tl.load(row + RANK * strides[2]))
            for other in tl.static_range(RANK - 1, -1, -1):
                base = _base_grid(index[1 + other], layout[4][other], WHERE.align_corners, value.dtype)
                value += widen(tl.load(row + (RANK - 1 - other) * strides[2])) * base
        else:
            place = pointer + offset_of(index, strides) + (RANK - 1 - axis) * strides[RANK + 1]
            value = widen(tl.load(place, live, 0))
            if SOURCE == "flow":
                value += index[1 + axis].to(value.dtype)
        coordinates += (value,)
    return coordinates


@triton.jit
def store_coordinates(
    pointer: tl.tensor,
    strides: tl.tuple,
    pixels: tl.tuple,
    values: tl.tuple,
    layout: tl.tuple,
    WHERE: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    """The transpose of `load_coordinates`, for values[row][axis]. A theta gets one partial sum per
    program, dense, which a second launch adds up."""
    RANK: tl.constexpr = WHERE.rank
    if TARGET == "theta":
        entries = ()
        for axis in tl.static_range(RANK - 1, -1, -1):
            for column in tl.static_range(RANK + 1):
                total = tl.zeros_like(values[0][0])
                for row in tl.static_range(WHERE.rows):
                    term = tl.where(pixels[row][1], values[row][axis], 0)
                    if column < RANK:
                        index, size = pixels[row][0][RANK - column], layout[4][RANK - 1 - column]
                        term *= _base_grid(index, size, WHERE.align_corners, term.dtype)
                    total += term
                entries += (total,)
        entry = tl.arange(0, 8 * RANK - 8)  # one reduction for all, so one barrier
        for _ in tl.static_range(8 * RANK - 8 - len(entries)):
            entries += (entries[0],)
        first = program_number(layout[0], WHERE.reverse_order) * (RANK * (RANK + 1))
        tl.store(pointer + first + entry, tl.sum(run_of(entries), 0), entry < RANK * (RANK + 1))
    else:
        for row in tl.static_range(WHERE.rows):
            index, live = pixels[row]
            place = pointer + offset_of(index, strides)
            if TARGET == "grid":  # components are neighbours in memory: one store takes them all
                component = tl.arange(0, 2 * RANK - 2)[None, :]
                value = values[row][0]
                for axis in tl.static_range(1, RANK):
                    value = tl.where(component == RANK - 1 - axis, values[row][axis], value)
                if RANK == 3:
                    live &= component < RANK
                tl.store(place + component, narrow(value, pointer.dtype.element_ty), live)
            else:
                for axis in tl.static_range(RANK):
                    value = narrow(values[row][axis], pointer.dtype.element_ty)
                    tl.store(place + (RANK - 1 - axis) * strides[RANK + 1], value, live)


@triton.jit
def affine_grid_kernel(
    source: tl.tensor, target: tl.tensor, layout: tl.tuple, strides: tl.tuple, has_next: tl.tensor, SPEC: tl.constexpr
) -> None:
    """From a theta to its grid, or from a grid's gradient to the theta's."""
    await_inputs(has_next)
    pixels = lane_pixels(layout, SPEC)
    values = [load_coordinates(source, strides[0], pixel, layout, SPEC, SPEC.source) for pixel in pixels]
    store_coordinates(target, strides[1], pixels, values, layout, SPEC, "grid" if SPEC.source == "theta" else "theta")
