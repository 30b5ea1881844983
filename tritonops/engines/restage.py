"""Copies between a kernel's working layout and type and the caller's."""

import math
from typing import Any

import triton
import triton.language as tl

from tritonops.engines.arithmetic import narrow, widen
from tritonops.engines.axes import ceil_div
from tritonops.engines.fixed_point import read_fixed_point
from tritonops.engines.hopper import await_inputs
from tritonops.engines.indexing import divide
from tritonops.runtime.buffers import Buffer
from tritonops.runtime.launch import Divisor, Multiple, Static, strides_for
from tritonops.runtime.plan import Plan


@triton.jit
def restage_kernel(
    source: tl.tensor,
    peaks: tl.tensor,  # given if the source holds fixed-point sums
    target: tl.tensor,
    sizes: tl.tuple,  # (pixels, channels)
    tiles: tl.tuple,  # along each of those, as divisors
    strides: tl.tuple,  # (sample, pixel, channel) of the source and of the target
    precision: tl.tensor,
    has_next: tl.tensor,
    SPEC: tl.constexpr,  # the tile: (pixels, channels)
) -> None:
    await_inputs(has_next)
    program = tl.program_id(0).to(sizes[0].dtype)
    row = divide(program, tiles[1])
    sample = divide(row, tiles[0])
    pixel = (row - sample * tiles[0][0]) * SPEC[0] + tl.arange(0, SPEC[0])[:, None]
    channel = (program - row * tiles[1][0]) * SPEC[1] + tl.arange(0, SPEC[1])[None, :]
    inside = (pixel < sizes[0]) & (channel < sizes[1])
    offset = sample * strides[0][0] + pixel * strides[0][1] + channel * strides[0][2]
    value = tl.load(source + offset, inside)
    if peaks is not None:
        dtype_of = widen(tl.zeros([], target.dtype.element_ty))
        value = read_fixed_point(value, tl.load(peaks + offset, inside, 0), precision, dtype_of.dtype)
    offset = sample * strides[1][0] + pixel * strides[1][1] + channel * strides[1][2]
    tl.store(target + offset, narrow(value, target.dtype.element_ty), inside)


def flat_image(image: Buffer) -> Buffer | None:
    """(sample, pixel, channel), if the spatial axes merge."""
    image = image.in_memory_order(True)
    while len(image.shape) > 3:
        if not image.can_merge(1):
            return None
        image = image.merge(1)
    return image


def add_restage(
    plan: Plan, source: Buffer, target: Buffer, peaks: Buffer | None = None, precision: int | None = None
) -> None:
    images = [flat_image(source), flat_image(target)]
    assert images[0] is not None
    samples, pixels, channels = images[0].shape
    tile = (256, 4) if channels <= 4 else (64, 32)
    tiles = ceil_div(pixels, tile[0]), ceil_div(channels, tile[1])

    def strides(image: Any) -> tuple[Any, ...]:
        if image.strides[2] == 1:
            hinted: Any = strides_for(image, 8)
            return *hinted[:2], Static(1)
        if image.strides[1] != 1:
            return image.strides
        swapped: Any = strides_for(image.permute((0, 2, 1)), 1 if pixels % 8 else 8)
        return swapped[0], Static(1), swapped[1]

    is_planar = any(image and image.strides[2] != 1 for image in images)  # or else the hint only adds a kernel
    sizes = Multiple(pixels, 8 if is_planar and pixels % 8 == 0 else 1), Multiple(channels, 1 if channels % 8 else 8)
    arguments = (sizes, tuple(map(Divisor, tiles)), tuple(map(strides, images)), precision)
    plan.launch(restage_kernel, samples * math.prod(tiles), 4, (source, peaks, target), arguments, tile)
