"""Launches of the direct resize, which makes no tables and shares no loads between results."""

import math

import triton

from tritonops.engines.axes import ceil_div, extents_of, type_tag
from tritonops.engines.filter_plan import Axis, in_order_of, vector_of
from tritonops.ops.resize.direct_kernel import DirectSpec, direct_resize_kernel
from tritonops.ops.sample.taps import interpolant_of
from tritonops.runtime.buffers import Buffer
from tritonops.runtime.launch import strides_for
from tritonops.runtime.plan import Plan, config

# A lane takes the same place in IMAGES planes or samples, which share the work on taps.
CONFIGS = [config(warps, IMAGES=images) for images in (1, 2, 4, 8) for warps in (4, 8)]
_MOST_LOADS = 12 << 20
_MOST_HELD = 128  # values per lane
_ENOUGH_LANES = 1 << 17


def wins(axes: dict[int, Axis], loads: int) -> bool:
    """Where a call is too small to pay for tables, or shrinks so that neighbours have little to share."""
    return loads <= _MOST_LOADS or all(axis.step >= 1.4 for axis in axes.values())


def add_direct(plan: Plan, axes: dict[int, Axis], source: Buffer, target: Buffer) -> bool:
    """Returns whether it applies."""
    filter = next(iter(axes.values())).filter
    if filter.transposed or filter.antialias or not source.dtype.is_floating_point or max(source.shape[2:]) >= 1 << 23:
        return False
    axes, source, target = in_order_of(target, axes, source, target)
    vector, taps = max(1, vector_of(axes, source, target)), (4 if filter.cubic else 2) ** len(axes)
    if not wins(axes, target.numel // vector * taps):
        return False

    def fits(choice: triton.Config) -> bool:
        return choice.kwargs["IMAGES"] <= min(target.shape[0], _MOST_HELD // (taps * vector))

    several = config(IMAGES=4)
    default = several if fits(several) and target.numel >= 4 * vector * _ENOUGH_LANES else config(IMAGES=1)
    choice = plan.choose(
        "direct_resize", f"vector={vector} taps={taps} {type_tag(source, target)}", CONFIGS, default, fits
    )
    images, places = choice.kwargs["IMAGES"], range(len(target.shape))
    counts = [ceil_div(target.shape[0], images), *target.shape[1:-1], target.shape[-1] // vector]
    interpolant = interpolant_of("bicubic" if filter.cubic else "bilinear", "border", (0,), in_pixels=True)
    spec = DirectSpec(filter, interpolant, 32 * choice.num_warps, vector, images, tuple(p in axes for p in places))
    steps = tuple(axes[place].step if place in axes else None for place in places)
    strides = strides_for(source, vector), strides_for(target, vector)
    lanes = math.prod(counts)
    arguments = lanes, extents_of(counts), source.shape, steps, strides
    plan.launch(direct_resize_kernel, ceil_div(lanes, spec.block), choice.num_warps, (source, target), arguments, spec)
    return True
