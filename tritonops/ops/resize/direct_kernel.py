"""Linear and cubic resizing where each result works out its own taps."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.arithmetic import narrow, widen_vectors
from tritonops.engines.filter_taps import Filter, position_of
from tritonops.engines.hopper import await_inputs
from tritonops.engines.indexing import offset_of, program_lanes, unravel
from tritonops.ops.sample.taps import Interpolant, axis_taps, interpolate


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
