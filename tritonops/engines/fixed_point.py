"""Sums that come out the same in any order: integers, scaled to the largest term of each."""

import triton
import triton.language as tl

# In the fixed-point sum, what a negative infinity adds; a positive one adds 1.
NEGATIVE_INFINITY = tl.constexpr(1 << 32)


@triton.jit
def magnitude_bits(value: tl.tensor) -> tl.tensor:
    """The top 32 bits of |value|, which order as the magnitudes do, with NaN above infinity."""
    if value.dtype == tl.float64:
        bits = (value.to(tl.int64, bitcast=True) >> 32).to(tl.int32)
    else:
        bits = value.to(tl.int32, bitcast=True)
    return bits & 0x7FFFFFFF


@triton.jit
def _times_power_of_two(value: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """In two factors, since the power alone may lie outside the type's range."""
    half = exponent >> 1
    if value.dtype == tl.float64:
        low = ((half + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)
        high = ((exponent - half + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)
    else:
        low = ((half + 127) << 23).to(tl.float32, bitcast=True)
        high = ((exponent - half + 127) << 23).to(tl.float32, bitcast=True)
    return value * low * high


@triton.jit
def _fixed_point(peak: tl.tensor, precision: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """(the exponent that takes a term as large as `peak` to `precision` bits, whether it is finite)."""
    if tl.float64 == DTYPE:
        exponent, finite = precision.to(tl.int32) + 1022 - (peak >> 20), peak < 0x7FF00000
    else:
        exponent, finite = precision.to(tl.int32) + 126 - (peak >> 23), peak < 0x7F800000
    return exponent, finite


@triton.jit
def to_fixed_point(value: tl.tensor, peak: tl.tensor, precision: tl.tensor) -> tl.tuple:
    """The two terms to add: (a finite value, scaled; the vote of an infinite one)."""
    exponent, finite = _fixed_point(peak, precision, value.dtype)
    scaled = _times_power_of_two(tl.where(finite, value, 0), exponent).to(tl.int64)
    votes = (value == float("inf")).to(tl.int64) + (value == float("-inf")).to(tl.int64) * NEGATIVE_INFINITY
    return scaled, votes


@triton.jit
def read_fixed_point(total: tl.tensor, peak: tl.tensor, precision: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    exponent, finite = _fixed_point(peak, precision, DTYPE)
    rising, falling = (total & (NEGATIVE_INFINITY - 1)) != 0, total >= NEGATIVE_INFINITY
    is_nan = (peak > magnitude_bits(tl.full([], float("inf"), DTYPE))) | (rising & falling)
    special = tl.where(is_nan, float("nan"), tl.where(rising, float("inf"), float("-inf")))
    return tl.where(finite, _times_power_of_two(total.to(DTYPE), -exponent), special)
