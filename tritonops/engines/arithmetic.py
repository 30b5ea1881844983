"""Element-wise maths that the kernels share."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.indexing import divide
from tritonops.runtime import compat

INTERPRETED = tl.constexpr(compat.INTERPRETED)
_WIDEN_PAIR = tl.constexpr(
    "{.reg .b32 a, b; shl.b32 a, $2, 16; and.b32 b, $2, 0xffff0000; mov.b32 $0, a; mov.b32 $1, b;}"
)


@dataclass(frozen=True)
class Reduction:
    """What one launch does with the taps of each window.

    kind: "copy" (at most one tap, bit for bit), "sum", "max" or "unpool" (the gradient of "max").
    A sum is root(scale * weight * sum(power(x))), where each part is optional, so that a chain of
    launches can take the power in the first and the root in the last. Their exponent is a run-time
    value `p`, which is None for 2.
    """

    kind: str
    mean: bool = False
    power: bool = False
    root: bool = False
    norm: str = "norm"  # "norm" takes |x|; "signed" keeps the sum's sign; "torch" does neither


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """`x` in the type that we compute in."""
    if x.dtype.is_floating() and x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x


@triton.jit
def widen_vectors(x: tl.tensor) -> tl.tensor:
    """`widen` for [lanes, vector]. Triton takes three instructions for two bf16 numbers, where two will do."""
    if not INTERPRETED and x.dtype == tl.bfloat16 and x.shape[len(x.shape) - 1] > 1:
        x = tl.inline_asm_elementwise(_WIDEN_PAIR, "=f,=f,r", [x], tl.float32, True, 2)
    return widen(x)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`x` rounded to nearest in the type that we store."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        # The interpreter's own conversion truncates.
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        rounded = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        x = rounded.to(tl.uint16).to(DTYPE, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def opaque_sum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a + b, hidden from LLVM. Triton 3.9's crashes as it vectorises chains of sums that a loop carries."""
    if INTERPRETED:
        total = a + b
    elif a.dtype == tl.float64:
        total = tl.inline_asm_elementwise("add.f64 $0, $1, $2;", "=d,d,d", [a, b], tl.float64, True, 1)
    else:
        total = tl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1)
    return total


@triton.jit
def beats(later: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """Whether a tap replaces an earlier maximum: ties go to the first, and a NaN to the last."""
    return (later > earlier) | (later != later)


@triton.jit
def _special(INSTRUCTION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """One instruction, good to 2^-22, where tl.log2 takes about twenty."""
    return tl.inline_asm_elementwise(INSTRUCTION, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    return tl.log2(x) if INTERPRETED or x.dtype == tl.float64 else _special("lg2.approx.f32 $0, $1;", x)


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x) if INTERPRETED or x.dtype == tl.float64 else _special("ex2.approx.ftz.f32 $0, $1;", x)


@triton.jit
def power_and_reciprocal(x: tl.tensor, p: tl.tensor, NORMAL: tl.constexpr) -> tl.tuple:
    """(x ** p, 1 / x). If x is known to be a positive NORMAL number, most of the work goes."""
    if NORMAL and not INTERPRETED and x.dtype == tl.float32:
        result = _special("ex2.approx.ftz.f32 $0, $1;", _special("lg2.approx.ftz.f32 $0, $1;", x) * p)
        reciprocal = _special("rcp.approx.ftz.f32 $0, $1;", x)
    else:
        result, reciprocal = power(x, p), 1.0 / x
    return result, reciprocal


@triton.jit
def power(x: tl.tensor, p: tl.tensor) -> tl.tensor:
    """x ** p by the rules of C's pow: a negative base needs a whole exponent."""
    sign = tl.where(tl.floor(p) != p, float("nan"), tl.where(tl.floor(p * 0.5) * 2 == p, 1.0, -1.0))
    size = tl.exp2(log2(tl.abs(x)) * p)
    return tl.where(p == 0, 1, tl.where(p == 1, x, tl.where(x < 0, sign * size, size)))


@triton.jit
def signed_power(x: tl.tensor, p: tl.tensor) -> tl.tensor:
    """sign(x) |x| ** p, which is 0 at 0."""
    size = power(tl.abs(x), p)
    return tl.where(x == 0, 0, tl.where(x < 0, -size, size))


@triton.jit
def summand(x: tl.tensor, p: tl.tensor, REDUCTION: tl.constexpr) -> tl.tensor:
    x = widen(x)
    if REDUCTION.power:
        x = x * x if p is None else power(tl.abs(x) if REDUCTION.norm == "norm" else x, p)
    return x


@triton.jit
def finish_sum(total: tl.tensor, scale: tl.tensor, p: tl.tensor, REDUCTION: tl.constexpr) -> tl.tensor:
    if scale is not None:
        total *= scale
    if REDUCTION.root:
        if p is None:
            total = tl.sqrt(total)
        else:
            total = signed_power(total, 1 / p) if REDUCTION.norm == "signed" else power(total, 1 / p)
    return total


@triton.jit
def split_code(code: tl.tensor, radix: tl.tuple) -> tl.tuple:
    """A winner's code as (its tap on this launch's axes, its code on the axes inside them)."""
    code = code.to(radix[0].dtype)
    tap = divide(code, radix)
    return tap, code - tap * radix[0]
