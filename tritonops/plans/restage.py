"""Copies between the sampler's working layout and type and the caller's."""

import math
from typing import Any

from tritonops.kernels.scatter import restage_kernel
from tritonops.plans.axes import ceil_div
from tritonops.runtime.buffers import Buffer
from tritonops.runtime.launch import Divisor, Static
from tritonops.runtime.plan import Plan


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
        return tuple(Static(1) if stride == 1 and axis else stride for axis, stride in enumerate(image.strides))

    arguments = ((pixels, channels), tuple(map(Divisor, tiles)), tuple(map(strides, images)), precision)
    plan.launch(restage_kernel, samples * math.prod(tiles), 4, (source, peaks, target), arguments, tile)
