"""Large sliding windows in one pass. A lane walks down the outermost pooled axis.

Each step pools a few new rows along the other axes, and then pools along the walk from the rows that it still holds in
registers. Both halves are stencils.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.hopper import await_inputs
from tritonops.engines.indexing import divide, unravel
from tritonops.engines.patch_kernels import Patch, load_patch, store_patch
from tritonops.engines.stencil_kernel import StencilSpec, apply_stencil, first_values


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
    source_codes: tl.tensor,
    target: tl.tensor,
    target_codes: tl.tensor,
    lanes: tl.tensor,
    extents: tl.tuple,
    strips: tl.tuple,  # as a divisor. A program walks one
    steps: tl.tuple,  # (in a strip, in all, the first that reads more than padding)
    source_sizes: tl.tuple,
    target_sizes: tl.tuple,
    strides: tl.tuple,  # of the four tensors
    radix: tl.tuple,  # how many codes the other axes take up
    scale: tl.tensor,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    await_inputs(has_next)
    KIND: tl.constexpr = SPEC.across.reduction.kind
    NEW: tl.constexpr = len(SPEC.target.cells)
    program = tl.program_id(0).to(lanes.dtype)
    block = divide(program, strips)
    first = (program - block * strips[0]) * steps[0]
    coords = unravel(
        tl.minimum(block * SPEC.across.block + tl.arange(0, SPEC.across.block), lanes - 1)[:, None], extents
    )
    blank, blank_code = first_values(source, SPEC.across)
    held, held_codes = (), ()
    for _ in tl.static_range(len(SPEC.down.source.cells) - NEW):
        held, held_codes = held + (blank,), held_codes + (blank_code,)
    step, end = tl.maximum(first, steps[2]), tl.minimum(first + steps[0], steps[1]) + SPEC.lead
    while step < end:
        here = _at_step(coords, step, SPEC.axis)
        values = load_patch(source, strides[0], source_sizes, here, SPEC.across.source, SPEC.across.fill)
        if KIND == "unpool":
            winners = load_patch(source_codes, strides[1], source_sizes, here, SPEC.across.source, 0)
            new, new_codes = apply_stencil(values, winners, here, source_sizes, target_sizes, radix, SPEC.across)
        else:
            new, new_codes = apply_stencil(values, None, here, source_sizes, target_sizes, None, SPEC.across)
        rows, codes = held + new, held_codes
        for i in tl.static_range(NEW):
            codes += (new_codes[i].to(blank_code.dtype),)
        if step >= first + SPEC.lead:
            there = _at_step(coords, step - SPEC.lead, SPEC.axis)
            if target_codes is not None:
                results, found = apply_stencil(rows, codes, there, source_sizes, target_sizes, radix, SPEC.down)
                store_patch(target_codes, strides[3], target_sizes, there, SPEC.target, found)
            elif KIND == "unpool":
                results, found = apply_stencil(rows, codes, there, source_sizes, target_sizes, None, SPEC.down)
            else:
                results, found = apply_stencil(rows, None, there, source_sizes, target_sizes, None, SPEC.down)
            if scale is not None:
                results = [result * scale for result in results]
            store_patch(target, strides[2], target_sizes, there, SPEC.target, results)
        held, held_codes = rows[NEW:], codes[NEW:]
        step += 1
