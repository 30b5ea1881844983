"""Sums over large sliding windows in one pass. A lane walks down the outermost pooled axis.

Each step pools a few new rows along the other axes, and then pools along the walk from the rows that it still holds in
registers. Both halves are stencils.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.arithmetic import widen
from tritonops.engines.hopper import await_inputs
from tritonops.engines.indexing import divide, unravel
from tritonops.engines.patch_kernels import Patch, load_patch, store_patch
from tritonops.engines.stencil_kernel import StencilSpec, stencil_sums


@dataclass(frozen=True)
class WalkSpec:
    across: StencilSpec
    down: StencilSpec
    target: Patch
    axis: int
    lead: int  # steps before the first result


@triton.jit
def _at_step(coords: tl.tuple, step: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    return coords[:AXIS] + (tl.zeros_like(coords[0]) + step,) + coords[AXIS + 1 :]


@triton.jit
def walk_kernel(
    source: tl.tensor,
    target: tl.tensor,
    lanes: tl.tensor,
    extents: tl.tuple,
    strips: tl.tuple,  # as a divisor. A program walks one
    steps: tl.tuple,  # (in a strip, in all, the first that reads more than padding)
    source_sizes: tl.tuple,
    target_sizes: tl.tuple,
    strides: tl.tuple,  # of both tensors
    scale: tl.tensor,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    await_inputs(has_next)
    NEW: tl.constexpr = len(SPEC.target.cells)
    program = tl.program_id(0).to(lanes.dtype)
    block = divide(program, strips)
    first = (program - block * strips[0]) * steps[0]
    coords = unravel(
        tl.minimum(block * SPEC.across.block + tl.arange(0, SPEC.across.block), lanes - 1)[:, None], extents
    )
    WIDTH: tl.constexpr = 1 if SPEC.target.split else SPEC.target.widths[0]
    held = ()
    for _ in tl.static_range(len(SPEC.down.source.cells) - NEW):
        held += (widen(tl.zeros((SPEC.across.block, WIDTH), source.dtype.element_ty)),)
    step, end = tl.maximum(first, steps[2]), tl.minimum(first + steps[0], steps[1]) + SPEC.lead
    while step < end:
        here = _at_step(coords, step, SPEC.axis)
        values = [widen(value) for value in load_patch(source, strides[0], source_sizes, here, SPEC.across.source, 0)]
        rows = held + stencil_sums(values, here, source_sizes, target_sizes, SPEC.across, OPAQUE=True)
        if step >= first + SPEC.lead:
            there = _at_step(coords, step - SPEC.lead, SPEC.axis)
            results = stencil_sums(rows, there, source_sizes, target_sizes, SPEC.down, OPAQUE=True)
            if scale is not None:
                results = [result * scale for result in results]
            store_patch(target, strides[1], target_sizes, there, SPEC.target, results)
        held = rows[NEW:]
        step += 1
