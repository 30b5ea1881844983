"""One sampler for grid_sample, the spatial transformer and warp. Tiles are [pixels, channels].

The grid's second axis shares out the channels, where pixels alone would not fill the GPU.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.arithmetic import narrow, widen
from tritonops.engines.hopper import await_inputs
from tritonops.engines.indexing import offset_of
from tritonops.ops.sample.coordinates import Coordinates, lane_pixels, load_coordinates, store_coordinates
from tritonops.ops.sample.scatter import add_tap, image_pointers, merge_across, regroup, take_from_above
from tritonops.ops.sample.taps import Interpolant, axis_taps, interpolate, spread, tap_places


@dataclass(frozen=True)
class SamplerSpec:
    where: Coordinates
    interpolant: Interpolant
    channels: int  # per tile
    across: bool  # threads lie across channels, and not along pixels
    samples_across: bool  # the same in the result or its gradient, whose layout may differ
    merge: bool  # taps that meet are added up before the atomics


@triton.jit
def _pixel_taps(
    coordinates: tl.tensor,
    strides: tl.tuple,
    pixel: tl.tuple,
    layout: tl.tuple,
    sizes: tl.tuple,
    like: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    point = load_coordinates(coordinates, strides, pixel, layout, SPEC.where, SPEC.where.source)
    axes = ()
    for axis in tl.static_range(len(point)):
        axes += (axis_taps(point[axis].to(like.dtype), sizes[axis], axis, SPEC.interpolant),)
    return axes


@triton.jit
def _load_taps(
    x: tl.tensor, places: tl.tuple, channel_offset: tl.tensor, real: tl.tensor, ACROSS: tl.constexpr
) -> tl.tuple:
    return [widen(tl.load(image_pointers(x, channel_offset, place[0], ACROSS), place[1] & real, 0)) for place in places]


@triton.jit
def sample_kernel(
    x: tl.tensor,
    coordinates: tl.tensor,
    target: tl.tensor,
    layout: tl.tuple,
    sizes: tl.tuple,
    channels: tl.tensor,
    strides: tl.tuple,  # of the three tensors; images list (sample, *spatial, channel)
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    await_inputs(has_next)
    CHANNEL: tl.constexpr = SPEC.where.rank + 1
    pixels = lane_pixels(layout, SPEC.where)
    like = widen(tl.zeros([], x.dtype.element_ty))
    taps = [_pixel_taps(coordinates, strides[1], pixel, layout, sizes, like, SPEC) for pixel in pixels]
    done = tl.program_id(1).to(layout[0].dtype)
    while done * SPEC.channels < channels:
        channel = done * SPEC.channels + tl.arange(0, SPEC.channels)[None, :]
        real = channel < channels
        results = ()
        for row in tl.static_range(len(pixels)):  # every load comes before the first store
            places = tap_places(taps[row], pixels[row], sizes, strides[0])
            results += (
                interpolate(_load_taps(x, places, channel * strides[0][CHANNEL], real, SPEC.across), taps[row], -1),
            )
        for row in tl.static_range(len(pixels)):
            place = image_pointers(
                target, channel * strides[2][CHANNEL], offset_of(pixels[row][0], strides[2]), SPEC.samples_across
            )
            tl.store(place, narrow(results[row], target.dtype.element_ty), pixels[row][1] & real)
        done += tl.num_programs(1)


@triton.jit
def _scatter(
    grads: tl.tuple,
    taps: tl.tuple,
    pixels: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    channel: tl.tensor,
    real: tl.tensor,
    tensors: tl.tuple,  # (sums, peaks, precision)
    SPEC: tl.constexpr,
) -> None:
    MERGE_ACROSS: tl.constexpr = SPEC.merge and not SPEC.across
    channel_offset = channel * strides[SPEC.where.rank + 1]
    places, offsets, shares = (), (), ()
    for row in tl.static_range(len(pixels)):
        places += (tap_places(taps[row], pixels[row], sizes, strides),)
        row_offsets = [tl.where(place[1], place[0], -1) for place in places[row]]
        row_shares = spread(grads[row], taps[row])
        if MERGE_ACROSS:
            row_offsets, row_shares = merge_across(row_offsets, row_shares)
        if SPEC.merge and row > 0:
            row_shares = take_from_above(offsets[row - 1], shares[row - 1], row_offsets, row_shares)
        offsets += (row_offsets,)
        shares += (row_shares,)
    for row in tl.static_range(len(pixels)):
        kept, values = (), shares[row]
        for tap in tl.static_range(len(values)):
            offset = offsets[row][tap]
            if SPEC.merge and row + 1 < len(pixels) and tap % 4 >= 2:
                offset = tl.where(offset == offsets[row + 1][tap - 2], -1, offset)
            kept += (offset,)
        if MERGE_ACROSS:
            paired, paired_values = (), ()
            for tap in tl.static_range(0, len(values), 2):
                paired += regroup(kept[tap], kept[tap + 1])
                paired_values += regroup(values[tap], values[tap + 1])
            kept, values = paired, paired_values
        for tap in tl.static_range(len(values)):
            offset = kept[tap] if MERGE_ACROSS else places[row][tap][0]  # whose alignment Triton knows
            add_tap(
                tensors[0],
                tensors[1],
                channel_offset,
                offset,
                values[tap],
                (kept[tap] >= 0) & real,
                tensors[2],
                SPEC.across,
            )


@triton.jit
def sample_backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,  # only for the coordinates' gradient
    coordinates: tl.tensor,
    sums: tl.tensor,  # the input's gradient, zeroed
    coordinates_grad: tl.tensor,
    peaks: tl.tensor,  # for a deterministic sum, laid out as `sums`
    layout: tl.tuple,
    sizes: tl.tuple,
    channels: tl.tensor,
    strides: tl.tuple,  # of the first five tensors
    share_stride: tl.tensor,  # from one share of the channels to the next, in `coordinates_grad`
    precision: tl.tensor,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    await_inputs(has_next)
    RANK: tl.constexpr = SPEC.where.rank
    pixels = lane_pixels(layout, SPEC.where)
    zero = widen(tl.zeros((SPEC.where.block, SPEC.channels), grad.dtype.element_ty))
    taps = [_pixel_taps(coordinates, strides[2], pixel, layout, sizes, zero, SPEC) for pixel in pixels]
    pulls = ()  # [row * RANK + axis]
    for _ in tl.static_range(len(pixels) * RANK):
        pulls += (zero,)
    done = tl.program_id(1).to(layout[0].dtype)
    while done * SPEC.channels < channels:
        channel = done * SPEC.channels + tl.arange(0, SPEC.channels)[None, :]
        real = channel < channels
        grads = ()
        for row in tl.static_range(len(pixels)):
            place = image_pointers(
                grad, channel * strides[0][RANK + 1], offset_of(pixels[row][0], strides[0]), SPEC.samples_across
            )
            grads += (widen(tl.load(place, pixels[row][1] & real, 0)),)
        if coordinates_grad is not None:
            added = ()
            for row in tl.static_range(len(pixels)):
                places = tap_places(taps[row], pixels[row], sizes, strides[1])
                values = _load_taps(x, places, channel * strides[1][RANK + 1], real, SPEC.across)
                for axis in tl.static_range(RANK):
                    added += (pulls[row * RANK + axis] + grads[row] * interpolate(values, taps[row], axis),)
            pulls = added
        if sums is not None or peaks is not None:
            _scatter(grads, taps, pixels, sizes, strides[3], channel, real, (sums, peaks, precision), SPEC)
        done += tl.num_programs(1)
    if coordinates_grad is not None:
        totals = ()
        for row in tl.static_range(len(pixels)):
            per_axis = ()
            for axis in tl.static_range(RANK):
                per_axis += (tl.sum(pulls[row * RANK + axis], 1, keep_dims=True),)
            totals += (per_axis,)
        coordinates_grad += tl.program_id(1) * share_stride
        store_coordinates(coordinates_grad, strides[4], pixels, totals, layout, SPEC.where, SPEC.where.source)
