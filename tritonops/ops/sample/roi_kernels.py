"""`roi_align`. Tiles are [bins or pixels, channels].

A box's weights are separable: along each axis a bin takes `grid` evenly spaced samples. Going back, each pixel of a
box first gathers from the bins that sampled it, and so needs one atomic.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.arithmetic import narrow, widen, widen_vectors
from tritonops.engines.hopper import await_inputs
from tritonops.engines.indexing import program_lanes, unravel
from tritonops.ops.sample.scatter import add_tap, image_pointers
from tritonops.ops.sample.taps import Interpolant, axis_taps, clamp, spread, tap_places

_FAR = tl.constexpr(2.0**29)  # further than any image reaches, and still an integer


@dataclass(frozen=True)
class RoiSpec:
    interpolant: Interpolant
    block: int
    channels: int  # per tile
    tiles: int  # of channels, which share the work on weights
    aligned: bool
    adaptive: bool  # the box's size sets the grid
    across: bool  # threads lie across channels, and not along bins or pixels
    bins_across: bool  # the same in the result, whose layout may differ


@triton.jit
def _box(pointer: tl.tensor, stride: tl.tensor, scale: tl.tensor, sizes: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """(its image, whether it is sound, per axis (start, a bin's length, samples per bin))."""
    images, bins, ratio = sizes[0], sizes[2], sizes[3]
    image = tl.load(pointer).to(scale.dtype)
    is_sound, axes = (image > -1) & (image < images), ()
    for axis in tl.static_range(2):
        start = tl.load(pointer + (2 - axis) * stride).to(scale.dtype) * scale - (0.5 if SPEC.aligned else 0.0)
        extent = tl.load(pointer + (4 - axis) * stride).to(scale.dtype) * scale - (0.5 if SPEC.aligned else 0.0) - start
        is_sound &= tl.abs(extent) < float("inf")
        if not SPEC.aligned:
            extent = tl.maximum(extent, 1.0)
        # Rounded as torchvision's is, since a box of 14 pixels over 7 bins must not get a third sample.
        length = (
            extent / bins[axis].to(scale.dtype)
            if scale.dtype == tl.float64
            else tl.div_rn(extent, bins[axis].to(scale.dtype))
        )
        grid = tl.ceil(length) if SPEC.adaptive else tl.zeros_like(length) + ratio.to(scale.dtype)
        axes += ((start, length, grid),)
    return tl.where(is_sound, image, 0).to(images.dtype), is_sound, axes


@triton.jit
def _sample_at(bin: tl.tensor, number: tl.tensor, axis: tl.tuple, size: tl.tensor) -> tl.tuple:
    """(its position, whether it counts). One further than a pixel outside does not, and a nearer one is clamped."""
    start, length, grid = axis
    position = start + bin.to(start.dtype) * length + (number + 0.5) * (length / grid)
    return position, (number < grid) & (position >= -1) & (position <= size.to(start.dtype))


@triton.jit
def _samples_between(bin: tl.tensor, low: tl.tensor, high: tl.tensor, axis: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """(the first of a bin's samples that can lie in [low, high], a bound on their count)."""
    start, length, grid = axis
    first, count = tl.zeros_like(bin).to(start.dtype), grid
    if SPEC.adaptive:  # samples are at least half a pixel apart, however huge the box
        first = clamp(tl.floor((low - start - bin.to(start.dtype) * length) * (grid / length) - 0.5), 0.0, grid)
        count = clamp(grid, 0.0, 2 * (high - low) + 2)
    return first, count


@triton.jit
def _channel_tiles(number: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    tiles = ()
    for i in tl.static_range(SPEC.tiles):
        tiles += ((number * SPEC.tiles + i) * SPEC.channels + tl.arange(0, SPEC.channels)[None, :],)
    return tiles


@triton.jit
def _with_weighted(
    totals: tl.tuple,
    image: tl.tensor,
    pixel: tl.tuple,  # (its offset, whether it counts)
    tiles: tl.tuple,
    channels: tl.tuple,  # (how many, their stride)
    weight: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    added = ()
    for i in tl.static_range(len(tiles)):
        if SPEC.across:  # a tile's offset then becomes the load's immediate
            found = widen_vectors(
                tl.load(image + pixel[0] + tiles[i] * channels[1], pixel[1] & (tiles[i] < channels[0]), 0)
            )
        else:
            found = widen(
                tl.load(
                    image_pointers(image, tiles[i] * channels[1], pixel[0], False),
                    pixel[1] & (tiles[i] < channels[0]),
                    0,
                )
            )
        added += (totals[i] + found * weight,)
    return added


@triton.jit
def roi_align_kernel(
    x: tl.tensor,
    boxes: tl.tensor,
    target: tl.tensor,
    lanes: tl.tensor,
    extents: tl.tuple,  # of the bins
    sizes: tl.tuple,  # (images, their (height, width), a box's bins likewise, the sampling ratio)
    channels: tl.tensor,
    strides: tl.tuple,  # of the three tensors; images list (sample, *spatial, channel)
    scale: tl.tensor,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    await_inputs(has_next)
    lane = program_lanes(lanes, SPEC.block)[:, None]
    number, row, column = unravel(tl.minimum(lane, lanes - 1), extents)
    image, is_sound, axes = _box(boxes + number * strides[1][0], strides[1][1], scale, sizes, SPEC)
    height, width = sizes[1]
    top, rows = _samples_between(row, -1.0, height.to(scale.dtype), axes[0], SPEC)
    left, columns = _samples_between(column, -1.0, width.to(scale.dtype), axes[1], SPEC)
    rows = tl.max(tl.max(tl.where(is_sound, rows, 0), 1), 0)
    columns = tl.max(tl.max(tl.where(is_sound, columns, 0), 1), 0)
    share = tl.where(is_sound, 1.0 / tl.maximum(axes[0][2] * axes[1][2], 1.0), 0)
    done = tl.program_id(1).to(lanes.dtype)
    while done * (SPEC.channels * SPEC.tiles) < channels:
        tiles, down = _channel_tiles(done, SPEC), tl.zeros_like(rows)
        totals = [tl.zeros((SPEC.block, SPEC.channels), scale.dtype) for _ in tiles]
        while down < rows:
            y, y_counts = _sample_at(row, top + down, axes[0], height)
            y_taps, along = axis_taps(y, height, 0, SPEC.interpolant), tl.zeros_like(columns)
            while along < columns:
                position, x_counts = _sample_at(column, left + along, axes[1], width)
                taps = y_taps, axis_taps(position, width, 1, SPEC.interpolant)
                places = tap_places(taps, ((image,), is_sound & y_counts & x_counts), sizes[1], strides[0])
                factors = spread(share, taps)
                for tap in tl.static_range(4):
                    totals = _with_weighted(
                        totals, x, places[tap], tiles, (channels, strides[0][3]), factors[tap], SPEC
                    )
                along += 1
            down += 1
        place = number * strides[2][0] + row * strides[2][1] + column * strides[2][2]
        for i in tl.static_range(SPEC.tiles):
            pointers = image_pointers(target, tiles[i] * strides[2][3], place, SPEC.bins_across)
            tl.store(pointers, narrow(totals[i], target.dtype.element_ty), tiles[i] < channels)
        done += tl.num_programs(1)


@triton.jit
def _pixels_under(axis: tl.tuple, bins: tl.tensor, size: tl.tensor) -> tl.tuple:
    """(the first pixel that the box's samples can reach, how many)."""
    start, length, grid = axis
    inset, last = 0.5 * length / tl.maximum(grid, 1.0), (size - 1).to(start.dtype)
    ends = start + inset, start + length * bins.to(start.dtype) - inset
    first = clamp(tl.floor(tl.minimum(ends[0], ends[1]) - 1e-3), 0.0, last).to(size.dtype)
    return first, clamp(tl.floor(tl.maximum(ends[0], ends[1]) + 1e-3) + 1, 0.0, last).to(size.dtype) + 1 - first


@triton.jit
def _bins_near(pixel: tl.tensor, axis: tl.tuple, bins: tl.tensor) -> tl.tuple:
    """The bins [first, end) whose samples can reach `pixel`."""
    start, length, grid = axis
    place, reach = pixel.to(start.dtype) - start, 1.001 - 0.5 * length / tl.maximum(grid, 1.0)
    # Bins of no length, or that run backward, are rare: then all are tried.
    first = tl.where(length > 0, clamp(tl.floor((place - reach) / length), 0.0, _FAR), 0).to(bins.dtype)
    end = tl.where(length > 0, clamp(tl.floor((place + reach) / length) + 1, 0.0, _FAR), _FAR).to(bins.dtype)
    return first, tl.minimum(end, bins)


@triton.jit
def _weight(bin: tl.tensor, pixel: tl.tensor, axis: tl.tuple, size: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Of `pixel` in `bin`, along one axis."""
    place, last = pixel.to(axis[0].dtype), (size - 1).to(axis[0].dtype)
    first, count = _samples_between(bin, place - 1, place + 1, axis, SPEC)
    count, total, done = tl.minimum(axis[2], 6.0) if SPEC.adaptive else count, tl.zeros_like(place), tl.zeros_like(last)
    while done < count:
        position, counts = _sample_at(bin, first + done, axis, size)
        total += tl.where(counts, tl.maximum(1 - tl.abs(clamp(position, 0.0, last) - place), 0), 0)
        done += 1
    return total / tl.maximum(axis[2], 1.0)


@triton.jit
def roi_align_backward_kernel(
    grad: tl.tensor,
    boxes: tl.tensor,
    sums: tl.tensor,  # the images' gradient, zeroed
    peaks: tl.tensor,  # for a deterministic sum
    sizes: tl.tuple,
    channels: tl.tensor,
    strides: tl.tuple,
    scale: tl.tensor,
    shares: tl.tuple,  # programs per box, as a divisor
    precision: tl.tensor,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """A box's programs run together, so that one image's sums at a time pass through the cache."""
    await_inputs(has_next)
    number, share = unravel(tl.program_id(0).to(channels.dtype), (shares,))
    bins = sizes[2]
    height, width = sizes[1]
    image, is_sound, axes = _box(boxes + number * strides[1][0], strides[1][1], scale, sizes, SPEC)
    top, rows = _pixels_under(axes[0], bins[0], height)
    left, columns = _pixels_under(axes[1], bins[1], width)
    count, done = tl.where(is_sound, rows * columns, 0), share * SPEC.block
    while done < count:
        lane = done + tl.arange(0, SPEC.block)[:, None]
        y, x = top + lane // columns, left + lane % columns
        first_row, end_row = _bins_near(y, axes[0], bins[0])
        first_column, end_column = _bins_near(x, axes[1], bins[1])
        most_rows = tl.max(tl.max(end_row - first_row, 1), 0)
        most_columns = tl.max(tl.max(end_column - first_column, 1), 0)
        turn = tl.zeros_like(channels)
        while turn * (SPEC.channels * SPEC.tiles) < channels:
            tiles, down, is_reached = _channel_tiles(turn, SPEC), tl.zeros_like(most_rows), lane < 0
            totals = [tl.zeros((SPEC.block, SPEC.channels), scale.dtype) for _ in tiles]
            while down < most_rows:
                row, along = first_row + down, tl.zeros_like(most_columns)
                y_weight = tl.where((row < end_row) & (lane < count), _weight(row, y, axes[0], height, SPEC), 0)
                while along < most_columns:
                    column = first_column + along
                    weight = y_weight * tl.where(column < end_column, _weight(column, x, axes[1], width, SPEC), 0)
                    place = number * strides[0][0] + row * strides[0][1] + column * strides[0][2]
                    totals = _with_weighted(
                        totals, grad, (place, weight != 0), tiles, (channels, strides[0][3]), weight, SPEC
                    )
                    is_reached |= weight != 0
                    along += 1
                down += 1
            offset = image * strides[2][0] + y * strides[2][1] + x * strides[2][2]
            for i in tl.static_range(SPEC.tiles):
                mask = is_reached & (tiles[i] < channels)
                add_tap(sums, peaks, tiles[i] * strides[2][3], offset, totals[i], mask, precision, SPEC.across)
            turn += 1
        done += shares[0] * SPEC.block
