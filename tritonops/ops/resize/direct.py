"""Resizing where each result works out its own taps: no tables, and no loads shared between results.

That wins where a call is too small to pay for tables, and where it shrinks so that neighbours have little to share.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.arithmetic import narrow, widen_vectors
from tritonops.engines.axes import ceil_div, extents_of, type_tag
from tritonops.engines.filter_plan import Axis, in_order_of, vector_of
from tritonops.engines.filter_taps import Filter, position_of
from tritonops.engines.hopper import await_inputs
from tritonops.engines.indexing import offset_of, program_lanes, unravel
from tritonops.ops.sample.taps import Interpolant, axis_taps, interpolant_of, interpolate
from tritonops.runtime.buffers import Buffer
from tritonops.runtime.launch import strides_for
from tritonops.runtime.plan import Plan, config

# A lane takes the same place in IMAGES planes or samples, which share the work on taps.
CONFIGS = [config(warps, IMAGES=images) for images in (1, 2, 4, 8) for warps in (4, 8)]
_MOST_LOADS = 12 << 20
_MOST_HELD = 128  # values per lane
_ENOUGH_LANES = 1 << 17


@dataclass(frozen=True)
class DirectSpec:
    """The tile is [block lanes, vector]."""

    filter: Filter
    interpolant: Interpolant
    block: int
    vector: int
    images: int
    resized: tuple[bool, ...]


@triton.jit
def direct_resize_kernel(
    source: tl.tensor,
    target: tl.tensor,
    lanes: tl.tensor,
    extents: tl.tuple,
    lengths: tl.tuple,  # of the source
    steps: tl.tuple,
    strides: tl.tuple,  # of both tensors
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    LAST: tl.constexpr = len(extents)
    coords = unravel(tl.minimum(program_lanes(lanes, SPEC.block), lanes - 1)[:, None], extents)
    coords = coords[:LAST] + (coords[LAST] * SPEC.vector + tl.arange(0, SPEC.vector)[None, :],)
    axes, offsets = (), (tl.zeros_like(coords[0]),)
    for axis in tl.static_range(1, LAST + 1):
        indices, wider = (coords[axis],), ()
        if SPEC.resized[axis]:
            taps = axis_taps(position_of(coords[axis], steps[axis], SPEC.filter), lengths[axis], 0, SPEC.interpolant)
            axes, indices = axes + (taps,), [tl.minimum(index, lengths[axis] - 1) for index in taps[0]]
        for i in tl.static_range(len(offsets)):
            for tap in tl.static_range(len(indices)):
                wider += (offsets[i] + indices[tap] * strides[0][axis],)
        offsets = wider
    await_inputs(has_next)
    images, results = (), ()
    for i in tl.static_range(SPEC.images):  # spare ones repeat the last, and store the same bits
        images += (tl.minimum(coords[0] * SPEC.images + i, lengths[0] - 1),)
        image = source + images[i] * strides[0][0]
        results += (interpolate([widen_vectors(tl.load(image + offset)) for offset in offsets], axes, -1),)
    for i in tl.static_range(SPEC.images):
        place = offset_of((images[i],) + coords[1:], strides[1])
        tl.store(target + place, narrow(results[i], target.dtype.element_ty))


def wins(axes: dict[int, Axis], loads: int) -> bool:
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
