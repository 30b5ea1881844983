"""Reading max pooling's winners back from their codes.

A code is the winner's tap number within its window, counted in row-major order.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.kernels.hopper import await_inputs
from tritonops.kernels.indexing import Rule, divide, offset_of, program_lanes, unravel, window_of


@dataclass(frozen=True)
class WinnersSpec:
    block: int
    rules: tuple[Rule, ...]


@triton.jit
def winners_kernel(
    codes: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,  # dense
    count: tl.tensor,
    extents: tl.tuple,
    code_strides: tl.tuple,
    strides: tl.tuple,
    facts: tl.tuple,  # per axis: (input length, pooled length as a divisor, taps as a divisor)
    SPEC: tl.constexpr,
) -> None:
    """Stores the source's value at each winner or, with no source, the winner's offset."""
    await_inputs()
    lane = program_lanes(count, SPEC.block)
    coords = unravel(tl.minimum(lane, count - 1), extents)
    code = tl.load(codes + offset_of(coords, code_strides)).to(count.dtype)
    offset, real = tl.zeros_like(code), lane < count
    for axis in tl.static_range(len(coords) - 1, -1, -1):
        position = coords[axis]
        if SPEC.rules[axis].kind != "same":
            start, first, end = window_of(position, facts[axis][0], facts[axis][1], SPEC.rules[axis])
            outer = divide(code, facts[axis][2])
            position = start + (code - outer * facts[axis][2][0]) * SPEC.rules[axis].dilation
            position = tl.minimum(tl.maximum(position, 0), facts[axis][0] - 1)
            real &= first < end
            code = outer
        offset += position * strides[axis]
    if source is None:
        tl.store(target + lane, offset, lane < count)
    else:
        tl.store(target + lane, tl.load(source + offset, real, 0), lane < count)
