"""The value's gradient where queries are the levels' pixels: neighbours sample the same places, so sum on chip first.

A program takes a tile of queries, 8 wide, and one level. Their taps in a window round their mean make a matrix of
[pixels, queries], whose product with the queries' gradients needs one atomic per pixel, and not per tap.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.arithmetic import INTERPRETED, widen
from tritonops.engines.hopper import await_inputs
from tritonops.engines.indexing import unravel
from tritonops.engines.patch_kernels import run_of
from tritonops.ops.sample.deformable_kernels import level_of, load_run
from tritonops.ops.sample.scatter import add_tap

TILE_WIDTH = tl.constexpr(8)
_SIDE = tl.constexpr(16)
_TAME = tl.constexpr(1e18)  # past this a product could overflow, and an inf would spread over the window as NaN


@dataclass(frozen=True)
class WindowSpec:
    queries: int
    points: int  # per level
    run: int
    channels: int  # padded to a tile
    rows: int  # of the window, per product


@triton.jit
def _tile_queries(tile: tl.tensor, levels: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    """(the query at each place of a tile, whether there is one)."""
    _, height, width, first_pixel, first_tile = level_of(tile, levels, 4)
    number, across, place = tile - first_tile, tl.cdiv(width, TILE_WIDTH), tl.arange(0, COUNT)[:, None]
    y = number // across * (COUNT // TILE_WIDTH) + place // TILE_WIDTH
    x = number % across * TILE_WIDTH + place % TILE_WIDTH
    real = (y < height) & (x < width)
    return tl.where(real, first_pixel + y * width + x, 0), real


@triton.jit
def _hat(distance: tl.tensor) -> tl.tensor:
    return tl.maximum(1 - tl.abs(distance), 0)


@triton.jit
def _pieces(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """bf16 numbers that add up to the first 8 * COUNT bits of x. Masks are four times as fast as conversions."""
    pieces = ()
    for i in tl.static_range(COUNT):
        bits = x.to(tl.int32, bitcast=True) + (0x8000 if i == COUNT - 1 else 0)
        piece = (bits & -0x10000).to(tl.float32, bitcast=True)
        # The interpreter cannot multiply bf16.
        pieces += (piece if INTERPRETED else (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True),)
        x -= piece
    return pieces


@triton.jit
def _product(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """Of the first matrix transposed and the second, both in pieces. Small terms come first."""
    total = tl.zeros((right[0].shape[1], left[0].shape[1]), tl.float32)
    for i in tl.static_range(len(left) - 1, -1, -1):
        for j in tl.static_range(min(len(right), len(left) - i)):
            total = tl.dot(tl.trans(right[j]), left[i], total)
    return tl.trans(total)


@triton.jit
def deformable_window_kernel(
    grad: tl.tensor,  # dense, as are all
    locations: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    taken: tl.tensor,  # per sample: whether it was summed here
    sizes: tl.tuple,
    extents: tl.tuple,
    levels: tl.tuple,
    precision: tl.tensor,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    await_inputs(has_next)
    queries, heads, channels, points = sizes
    sample, head, block, number = unravel(tl.program_id(0).to(queries.dtype), extents)
    query, real = _tile_queries(block, levels, SPEC.queries)
    row, channel = (sample * queries + query) * heads + head, tl.arange(0, SPEC.channels)[None, :]
    _, height, width, first_pixel, _ = level_of(number * SPEC.points, levels, 0)
    first = tl.multiple_of(row * points + number * SPEC.points, (SPEC.run, SPEC.run))
    pulled = widen(tl.load(grad + row * channels + channel, real & (channel < channels), 0))
    places, shares = (), ()
    for i in tl.static_range(0, SPEC.points, SPEC.run):
        places += load_run(locations + 2 * (first + i), 2 * SPEC.run, tl.float32)
        shares += load_run(weights + first + i, SPEC.run, tl.float32)

    xs, ys, usable = (), (), ()
    count, x_sum, y_sum = tl.zeros(row.shape, tl.float32), 0.0, 0.0
    for i in tl.static_range(SPEC.points):
        x, y = places[2 * i] * width.to(tl.float32) - 0.5, places[2 * i + 1] * height.to(tl.float32) - 0.5
        lands = real & (x > -1) & (x < width) & (y > -1) & (y < height) & (tl.abs(shares[i]) < _TAME)
        xs, ys, usable = xs + (tl.where(lands, x, 0),), ys + (tl.where(lands, y, 0),), usable + (lands,)
        count, x_sum, y_sum = count + lands.to(tl.float32), x_sum + xs[i], y_sum + ys[i]
    count = tl.maximum(tl.sum(count), 1)
    left = tl.maximum(tl.floor(tl.sum(x_sum) / count) - (_SIDE // 2 - 1), -1)
    top = tl.maximum(tl.floor(tl.sum(y_sum) / count) - (_SIDE // 2 - 1), -1)
    is_tame = tl.sum(tl.abs(pulled)) < _TAME
    caught, highest, lowest, count = (), tl.full(row.shape, _SIDE, tl.float32), 0.0, 0
    for i in tl.static_range(SPEC.points):
        x, y = xs[i] - left, ys[i] - top
        caught += (usable[i] & (x >= 0) & (x < _SIDE - 1) & (y >= 0) & (y < _SIDE - 1),)
        highest = tl.minimum(highest, tl.where(caught[i], y, _SIDE))
        lowest, count = tl.maximum(lowest, tl.where(caught[i], y, 0)), count + caught[i].to(tl.int32)
    pays = is_tame & (tl.sum(count) >= SPEC.queries // 8 * SPEC.points)
    for i in tl.static_range(0, SPEC.points, SPEC.run):
        flags = ()
        for j in tl.static_range(SPEC.run):
            flags += ((caught[i + j] & pays).to(tl.int8),)
        tl.store(taken + first + i + tl.arange(0, SPEC.run)[None, :], run_of(flags), real)

    done, end = tl.min(highest).to(tl.int32), tl.where(pays, tl.max(lowest).to(tl.int32) + 2, 0)
    cell = tl.arange(0, SPEC.rows * _SIDE)
    down, along = (cell // _SIDE).to(tl.float32)[None, :], (cell % _SIDE).to(tl.float32)[None, :]
    DATA: tl.constexpr = grad.dtype.element_ty
    grads = _pieces(pulled, 3 if tl.float32 == DATA else 2 if tl.float16 == DATA else 1)
    while done < end:
        matrix = tl.zeros((SPEC.queries, SPEC.rows * _SIDE), tl.float32)
        for i in tl.static_range(SPEC.points):
            share = tl.where(caught[i], shares[i], 0)
            matrix += _hat(ys[i] - (top + done) - down) * share * _hat(xs[i] - left - along)
        total = _product(_pieces(matrix, 3 if tl.float32 == DATA else 2), grads)
        pixel_y = top.to(width.dtype) + done + (cell // _SIDE)[:, None]
        pixel_x = left.to(width.dtype) + (cell % _SIDE)[:, None]
        is_inside = (pixel_y >= 0) & (pixel_y < height) & (pixel_x >= 0) & (pixel_x < width)
        is_reached = is_inside & (tl.max(tl.abs(total), 1, keep_dims=True) > 0)
        offset = ((sample * queries + first_pixel + pixel_y * width + pixel_x) * heads + head) * channels
        add_tap(sums, peaks, channel, offset, total, is_reached & (channel < channels), precision, True)
        done += SPEC.rows
