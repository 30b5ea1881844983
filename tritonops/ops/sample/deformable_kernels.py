"""Deformable attention. A lane holds one vector of one query's channels, and a program near queries of one head."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.arithmetic import narrow, widen, widen_vectors
from tritonops.engines.hopper import await_inputs
from tritonops.engines.indexing import unravel
from tritonops.engines.patch_kernels import columns_of, run_of
from tritonops.ops.sample.scatter import add_tap
from tritonops.ops.sample.taps import Interpolant, axis_taps, interpolate, spread, tap_places


@dataclass(frozen=True)
class DeformableSpec:
    interpolant: Interpolant
    queries: int  # per program
    parts: int  # lanes per query
    vectors: int  # per lane, which share the work on taps
    vector: int
    run: int  # points whose locations and weights one load takes


@triton.jit
def level_of(number: tl.tensor, levels: tl.tuple, FIELD: tl.constexpr) -> tl.tuple:
    """The level that holds a point or a tile. Each is (first point, height, width, first pixel, first tile)."""
    found = levels[0]
    for i in tl.static_range(1, len(levels)):
        later = ()
        for j in tl.static_range(len(found)):
            later += (tl.where(number >= levels[i][FIELD], levels[i][j], found[j]),)
        found = later
    return found


@triton.jit
def _lanes(sizes: tl.tuple, extents: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """(sample, head, each lane's place among all (sample, query, head), its vectors' first channels, if it is real)."""
    queries, heads, channels, _ = sizes
    sample, head, block = unravel(tl.program_id(0).to(queries.dtype), extents)
    lane = tl.arange(0, SPEC.queries * SPEC.parts)[:, None]
    query, firsts = block * SPEC.queries + lane // SPEC.parts, ()
    for i in tl.static_range(SPEC.vectors):  # neighbouring queries start in different banks of the cache
        firsts += (((query + i) % SPEC.vectors * SPEC.parts + lane % SPEC.parts) * SPEC.vector,)
    row = (sample * queries + tl.minimum(query, queries - 1)) * heads + head
    return sample, head, row, firsts, (query < queries) & (firsts[0] < channels)


@triton.jit
def load_run(pointers: tl.tensor, COUNT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """COUNT neighbouring numbers for each lane, in loads that keep them in its own registers."""
    WIDTH: tl.constexpr = min(COUNT, 128 // pointers.dtype.element_ty.primitive_bitwidth)
    numbers = ()
    for first in tl.static_range(0, COUNT, WIDTH):
        numbers += columns_of(tl.load(pointers + first + tl.arange(0, WIDTH)[None, :]).to(DTYPE))
    return numbers


@triton.jit
def _point_taps(x: tl.tensor, y: tl.tensor, level: tl.tuple, real: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """(the taps along each axis, each tap's (pixel among all levels', whether it is inside))."""
    _, height, width, first, _ = level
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
    sample, head, row, firsts, real = _lanes(sizes, extents, SPEC)
    channels = [start + tl.arange(0, SPEC.vector)[None, :] for start in firsts]
    zero, point = widen(tl.zeros(channels[0].shape, value.dtype.element_ty)), tl.zeros_like(sample)
    totals = [zero for _ in channels]
    pixels = [value + sample * strides[0] + head * strides[2] + channel * strides[3] for channel in channels]
    while point < sizes[3]:
        first = tl.multiple_of(row * sizes[3] + point, (SPEC.run, SPEC.run))
        places = load_run(locations + 2 * first, 2 * SPEC.run, zero.dtype)
        shares = load_run(weights + first, SPEC.run, zero.dtype)
        for i in tl.static_range(SPEC.run):
            axes, taps = _point_taps(places[2 * i], places[2 * i + 1], level_of(point + i, levels, 0), real, SPEC)
            factors = spread(shares[i], axes)
            for tap in tl.static_range(4):
                added = ()
                for j in tl.static_range(SPEC.vectors):
                    found = widen_vectors(tl.load(pixels[j] + taps[tap][0] * strides[1], taps[tap][1], 0))
                    added += (totals[j] + found * factors[tap],)
                totals = added
        point += SPEC.run
    for j in tl.static_range(SPEC.vectors):
        tl.store(target + row * sizes[2] + channels[j], narrow(totals[j], target.dtype.element_ty), real)


@triton.jit
def _query_sum(parts: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    each = tl.reshape(parts, (SPEC.queries, SPEC.parts))
    return tl.reshape(tl.broadcast_to(tl.sum(each, 1, keep_dims=True), each.shape), parts.shape)


@triton.jit
def _store_run(pointers: tl.tensor, numbers: tl.tuple, mask: tl.tensor) -> None:
    WIDTH: tl.constexpr = min(len(numbers), 128 // pointers.dtype.element_ty.primitive_bitwidth)
    for first in tl.static_range(0, len(numbers), WIDTH):
        run = narrow(run_of(numbers[first : first + WIDTH]), pointers.dtype.element_ty)
        tl.store(pointers + first + tl.arange(0, WIDTH)[None, :], run, mask)


@triton.jit
def deformable_backward_kernel(
    grad: tl.tensor,  # dense, as is all but the value
    value: tl.tensor,
    locations: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,  # the value's gradient, zeroed
    peaks: tl.tensor,  # for a deterministic sum
    taken: tl.tensor,  # the samples that `deformable_windows` has summed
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
    sample, head, row, firsts, real = _lanes(sizes, extents, SPEC)
    channels = [start + tl.arange(0, SPEC.vector)[None, :] for start in firsts]
    pulled = [widen(tl.load(grad + row * sizes[2] + channel, real, 0)) for channel in channels]
    REAL: tl.constexpr = pulled[0].dtype
    is_first = real & (tl.arange(0, SPEC.queries * SPEC.parts)[:, None] % SPEC.parts == 0)
    ATOMIC: tl.constexpr = min(SPEC.vector, 4)  # the most that one takes
    summed, pulls = (sample * pixel_count * sizes[1] + head) * sizes[2], [columns_of(part) for part in pulled]
    point = tl.zeros_like(sample)
    while point < sizes[3]:
        first = tl.multiple_of(row * sizes[3] + point, (SPEC.run, SPEC.run))
        places = load_run(locations + 2 * first, 2 * SPEC.run, REAL)
        shares = load_run(weights + first, SPEC.run, REAL)
        if taken is not None:
            flags = load_run(taken + first, SPEC.run, tl.int8)
        weight_grads, place_grads = (), ()
        for i in tl.static_range(SPEC.run):
            level = level_of(point + i, levels, 0)
            axes, taps = _point_taps(places[2 * i], places[2 * i + 1], level, real, SPEC)
            if locations_grad is not None or weights_grad is not None:
                pixels, products = value + sample * strides[0] + head * strides[2], ()
                for tap in tl.static_range(4):
                    for j in tl.static_range(SPEC.vectors):
                        found = tl.load(pixels + channels[j] * strides[3] + taps[tap][0] * strides[1], taps[tap][1], 0)
                        terms = widen_vectors(found) * pulled[j] if j == 0 else terms + widen_vectors(found) * pulled[j]  # noqa: F821
                    products += (tl.sum(terms, 1, keep_dims=True),)
                weight_grads += (_query_sum(interpolate(products, axes, -1), SPEC),)
                for axis in tl.static_range(1, -1, -1):
                    slope = interpolate(products, axes, axis) * shares[i] * level[1 + axis].to(REAL)
                    place_grads += (_query_sum(slope, SPEC),)
            if sums is not None or peaks is not None:
                factors = spread(shares[i], axes)
                for tap in tl.static_range(4):
                    offset = taps[tap][0] * (sizes[1] * sizes[2])
                    is_left = taps[tap][1] if taken is None else taps[tap][1] & (flags[i] == 0)
                    for j in tl.static_range(SPEC.vectors):
                        for k in tl.static_range(0, SPEC.vector, ATOMIC):
                            place = summed + firsts[j] + k + tl.arange(0, ATOMIC)[None, :]
                            term = run_of(pulls[j][k : k + ATOMIC]) * factors[tap]
                            add_tap(sums, peaks, place, offset, term, is_left, precision, True)
        if weights_grad is not None:
            _store_run(weights_grad + first, weight_grads, is_first)
        if locations_grad is not None:
            _store_run(locations_grad + 2 * first, place_grads, is_first)
        point += SPEC.run
