"""Deformable attention. A lane holds one vector of one query's channels, and a program near queries of one head."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.arithmetic import narrow, widen
from tritonops.engines.hopper import await_inputs
from tritonops.engines.indexing import unravel
from tritonops.engines.patch_kernels import columns_of
from tritonops.ops.sample.scatter import add_tap
from tritonops.ops.sample.taps import Interpolant, axis_taps, interpolate, spread, tap_places


@dataclass(frozen=True)
class DeformableSpec:
    interpolant: Interpolant
    queries: int  # per program
    parts: int  # lanes per query
    vector: int
    run: int  # points whose locations and weights one load takes


@triton.jit
def _lanes(sizes: tl.tuple, extents: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """(sample, head, each lane's place among all (sample, query, head), its channels, whether they are real)."""
    queries, heads, channels, _ = sizes
    sample, head, block = unravel(tl.program_id(0).to(queries.dtype), extents)
    lane = tl.arange(0, SPEC.queries * SPEC.parts)[:, None]
    query, channel = block * SPEC.queries + lane // SPEC.parts, lane % SPEC.parts * SPEC.vector
    real = (query < queries) & (channel < channels)
    row = (sample * queries + tl.minimum(query, queries - 1)) * heads + head
    return sample, head, row, channel + tl.arange(0, SPEC.vector)[None, :], real


@triton.jit
def _load_run(pointers: tl.tensor, COUNT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """COUNT neighbouring numbers for each lane, in loads that keep them in its own registers."""
    WIDTH: tl.constexpr = min(COUNT, 128 // pointers.dtype.element_ty.primitive_bitwidth)
    numbers = ()
    for first in tl.static_range(0, COUNT, WIDTH):
        numbers += columns_of(tl.load(pointers + first + tl.arange(0, WIDTH)[None, :]).to(DTYPE))
    return numbers


@triton.jit
def _level_of(point: tl.tensor, levels: tl.tuple) -> tl.tuple:
    """(height, width, first pixel), from each level's (first point, height, width, first pixel)."""
    _, height, width, first = levels[0]
    for i in tl.static_range(1, len(levels)):
        is_later = point >= levels[i][0]
        height, width = tl.where(is_later, levels[i][1], height), tl.where(is_later, levels[i][2], width)
        first = tl.where(is_later, levels[i][3], first)
    return height, width, first


@triton.jit
def _point_taps(x: tl.tensor, y: tl.tensor, level: tl.tuple, real: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """(the taps along each axis, each tap's (pixel among all levels', whether it is inside))."""
    height, width, first = level
    down = axis_taps(y * height.to(y.dtype) - 0.5, height, 0, SPEC.interpolant)
    axes = down, axis_taps(x * width.to(x.dtype) - 0.5, width, 1, SPEC.interpolant)
    return axes, tap_places(axes, ((first,), real), (height, width), (1, width, 1))


@triton.jit
def deformable_kernel(
    value: tl.tensor,
    locations: tl.tensor,  # dense, as are the next two
    weights: tl.tensor,
    target: tl.tensor,
    sizes: tl.tuple,  # (queries, heads, channels, points)
    extents: tl.tuple,  # of the programs
    strides: tl.tuple,  # of the value
    levels: tl.tuple,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    await_inputs(has_next)
    sample, head, row, channel, real = _lanes(sizes, extents, SPEC)
    pixels = value + sample * strides[0] + head * strides[2] + channel * strides[3]
    total, point = widen(tl.zeros(channel.shape, value.dtype.element_ty)), tl.zeros_like(sample)
    while point < sizes[3]:
        first = tl.multiple_of(row * sizes[3] + point, (SPEC.run, SPEC.run))
        places = _load_run(locations + 2 * first, 2 * SPEC.run, total.dtype)
        shares = _load_run(weights + first, SPEC.run, total.dtype)
        for i in tl.static_range(SPEC.run):
            axes, taps = _point_taps(places[2 * i], places[2 * i + 1], _level_of(point + i, levels), real, SPEC)
            factors = spread(shares[i], axes)
            for tap in tl.static_range(4):
                total += widen(tl.load(pixels + taps[tap][0] * strides[1], taps[tap][1], 0)) * factors[tap]
        point += SPEC.run
    tl.store(target + row * sizes[2] + channel, narrow(total, target.dtype.element_ty), real)


@triton.jit
def _store_sum(pointers: tl.tensor, parts: tl.tensor, mask: tl.tensor, SPEC: tl.constexpr) -> None:
    """Adds up each query's lanes, the first of which stores that."""
    each = tl.reshape(parts, (SPEC.queries, SPEC.parts))
    total = tl.broadcast_to(tl.sum(each, 1, keep_dims=True), each.shape)
    tl.store(pointers, narrow(tl.reshape(total, parts.shape), pointers.dtype.element_ty), mask)


@triton.jit
def deformable_backward_kernel(
    grad: tl.tensor,  # dense, as is all but the value
    value: tl.tensor,
    locations: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,  # the value's gradient, zeroed
    peaks: tl.tensor,  # for a deterministic sum
    locations_grad: tl.tensor,
    weights_grad: tl.tensor,
    sizes: tl.tuple,
    extents: tl.tuple,
    strides: tl.tuple,
    levels: tl.tuple,
    pixel_count: tl.tensor,
    precision: tl.tensor,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    await_inputs(has_next)
    sample, head, row, channel, real = _lanes(sizes, extents, SPEC)
    pulled = widen(tl.load(grad + row * sizes[2] + channel, real, 0))
    is_first = real & (tl.arange(0, SPEC.queries * SPEC.parts)[:, None] % SPEC.parts == 0)
    summed = (sample * pixel_count * sizes[1] + head) * sizes[2] + channel
    point = tl.zeros_like(sample)
    while point < sizes[3]:
        first = tl.multiple_of(row * sizes[3] + point, (SPEC.run, SPEC.run))
        places = _load_run(locations + 2 * first, 2 * SPEC.run, pulled.dtype)
        shares = _load_run(weights + first, SPEC.run, pulled.dtype)
        for i in tl.static_range(SPEC.run):
            level = _level_of(point + i, levels)
            axes, taps = _point_taps(places[2 * i], places[2 * i + 1], level, real, SPEC)
            if locations_grad is not None or weights_grad is not None:
                pixels, products = value + sample * strides[0] + head * strides[2] + channel * strides[3], ()
                for tap in tl.static_range(4):
                    found = widen(tl.load(pixels + taps[tap][0] * strides[1], taps[tap][1], 0))
                    products += (tl.sum(found * pulled, 1, keep_dims=True),)
                if weights_grad is not None:
                    _store_sum(weights_grad + first + i, interpolate(products, axes, -1), is_first, SPEC)
                if locations_grad is not None:
                    for axis in tl.static_range(2):
                        slope = interpolate(products, axes, axis) * shares[i] * level[axis].to(pulled.dtype)
                        _store_sum(locations_grad + 2 * (first + i) + (1 - axis), slope, is_first, SPEC)
            if sums is not None or peaks is not None:
                factors = spread(shares[i], axes)
                for tap in tl.static_range(4):
                    offset = taps[tap][0] * sizes[1] * sizes[2]
                    add_tap(sums, peaks, summed, offset, pulled * factors[tap], taps[tap][1], precision, True)
        point += SPEC.run
