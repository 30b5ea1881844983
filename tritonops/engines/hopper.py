"""Instructions of sm_90 and later."""

import triton
import triton.language as tl

from tritonops.engines.arithmetic import INTERPRETED
from tritonops.runtime.compat import has_hopper

_PREFETCH = tl.constexpr(
    "{.reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;"
    " @first cp.async.bulk.prefetch.L2.global [$1], $2;}"
)


@triton.jit
def await_inputs(has_next: tl.tensor) -> None:
    """Every kernel starts with this, since its launch may overlap the end of the kernel before it.

    Only our own next launch may start early: another library's kernel might read before it waits.
    """
    if not INTERPRETED and has_hopper():
        tl.extra.cuda.gdc_wait()
        # Earlier programs give the signal by ending. If all gave it here, programs would start at half the rate.
        if (has_next != 0) & (tl.num_programs(0) - tl.program_id(0) <= 2048):
            tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(source: tl.tensor, slices: tl.tuple, program: tl.tensor) -> None:
    """Asks for a program's whole slice at once, where its loads would wait for memory in turn. See `axes.slices_of`."""
    if not INTERPRETED and has_hopper():
        start = program * slices[0]
        size = tl.minimum(slices[0], slices[1] - start).to(tl.int32) * (source.dtype.element_ty.primitive_bitwidth // 8)
        if size > 0:
            tl.inline_asm_elementwise(_PREFETCH, "=&r,l,r", [source + start, size], tl.int32, False, 1)


@triton.jit
def beats_in_pairs(later: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """`beats` on two 16-bit floats at once, as a mask of all ones or all zeros."""
    TYPE: tl.constexpr = "bf16x2" if later.dtype == tl.bfloat16 else "f16x2"
    CODE: tl.constexpr = (
        "{.reg .b32 a, b; set.gt.u32." + TYPE + " a, $1, $2; set.nan.u32." + TYPE + " b, $1, $1; or.b32 $0, a, b;}"
    )
    return tl.inline_asm_elementwise(CODE, "=r,r,r", [later, earlier], tl.int16, True, 2)


@triton.jit
def where_in_pairs(mask: tl.tensor, chosen: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xCA;", "=r,r,r,r", [mask, chosen, other], other.dtype, True, 2
    )
