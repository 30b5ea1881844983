"""Element-wise maths that the kernels share."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.kernels.indexing import divide

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@dataclass(frozen=True)
class Reduction:
    """What one launch does with the taps of each window.

    kind: "copy" (at most one tap, bit for bit), "sum", "max" or "unpool" (the gradient of "max").
    A sum is root(scale * weight * sum(power(x))), where each part is optional, so that a chain of
    launches can take the power in the first and the root in the last.
    """

    kind: str
    mean: bool = False
    power: float | None = None
    root: float | None = None
    norm: str = "norm"  # "norm" takes |x|; "signed" keeps the sum's sign; "torch" does neither


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """`x` in the type that we compute in."""
    if x.dtype.is_floating() and x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x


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
def power_and_reciprocal(x: tl.tensor, P: tl.constexpr, NORMAL: tl.constexpr) -> tl.tuple:
    """(x ** P, 1 / x). If x is known to be a positive NORMAL number, a third of the work goes."""
    if NORMAL and not INTERPRETED and x.dtype == tl.float32 and P != 0:
        result = _special("ex2.approx.ftz.f32 $0, $1;", _special("lg2.approx.ftz.f32 $0, $1;", x) * P)
        reciprocal = _special("rcp.approx.ftz.f32 $0, $1;", x)
    else:
        result, reciprocal = power(x, P), 1.0 / x
    return result, reciprocal


@triton.jit
def power(x: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """x ** P by the rules of C's pow: a negative base needs a whole exponent."""
    if P == 0:
        result = tl.full(x.shape, 1, x.dtype)
    elif P == 1:
        result = x
    elif P == 2:
        result = x * x
    elif P == 3:
        result = x * x * x
    elif P == -1:
        result = 1.0 / x
    elif P == 0.5:
        result = tl.sqrt(x)
    elif P % 1 == 0:
        result = tl.exp2(log2(tl.abs(x)) * tl.full([], P, x.dtype))
        if P % 2 == 1:
            result = tl.where(x < 0, -result, result)
    else:
        result = tl.exp2(log2(x) * tl.full([], P, x.dtype))
    return result


@triton.jit
def signed_power(x: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """sign(x) |x| ** P, which is 0 at 0."""
    size = power(tl.abs(x), P)
    return tl.where(x == 0, 0, tl.where(x < 0, -size, size))


@triton.jit
def summand(x: tl.tensor, REDUCTION: tl.constexpr) -> tl.tensor:
    x = widen(x)
    if REDUCTION.power is not None:
        if REDUCTION.norm == "norm":
            x = tl.abs(x)
        x = power(x, REDUCTION.power)
    return x


@triton.jit
def finish_sum(total: tl.tensor, scale: tl.tensor, REDUCTION: tl.constexpr) -> tl.tensor:
    if scale is not None:
        total *= scale
    if REDUCTION.root is not None:
        if REDUCTION.norm == "signed":
            total = signed_power(total, 1 / REDUCTION.root)
        else:
            total = power(total, 1 / REDUCTION.root)
    return total


@triton.jit
def split_code(code: tl.tensor, radix: tl.tuple) -> tl.tuple:
    """A winner's code as (its tap on this launch's axes, its code on the axes inside them)."""
    code = code.to(radix[0].dtype)
    tap = divide(code, radix)
    return tap, code - tap * radix[0]
