"""Adding the sampler's taps into its input's gradient."""

import triton
import triton.language as tl

from tritonops.engines.indexing import along_first_axis

# In the fixed-point sum, what a negative infinity adds; a positive one adds 1.
NEGATIVE_INFINITY = tl.constexpr(1 << 32)


@triton.jit
def image_pointers(image: tl.tensor, channel: tl.tensor, pixel: tl.tensor, ACROSS: tl.constexpr) -> tl.tensor:
    """[pixels, channels] pointers from the two offsets. Threads lie ACROSS channels, or along pixels."""
    return image + channel + pixel if ACROSS else along_first_axis(image + channel, pixel, None)


@triton.jit
def _from_lane(x: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """x[i + SHIFT] within each group of 32 lanes, wrapping round: a warp shuffle."""
    groups = tl.reshape(x, (x.shape[0] // 32, 32, x.shape[1]))
    lanes = tl.broadcast_to(((tl.arange(0, 32) + (32 + SHIFT)) % 32)[None, :, None], groups.shape)
    return tl.reshape(tl.gather(groups, lanes, 1), x.shape)


@triton.jit
def merge_across(offsets: tl.tuple, values: tl.tuple) -> tl.tuple:
    """Hands each right-hand bilinear tap to the next lane where that is its left-hand tap, as it
    mostly is on a smooth grid. An offset of -1 marks a tap with nothing to add."""
    kept_offsets, kept_values = (), ()
    for tap in tl.static_range(0, len(offsets), 2):
        takes = _from_lane(offsets[tap + 1], -1) == offsets[tap]
        gives = _from_lane(offsets[tap], 1) == offsets[tap + 1]
        kept_offsets += (offsets[tap], tl.where(gives, -1, offsets[tap + 1]))
        kept_values += (tl.where(takes, values[tap] + _from_lane(values[tap + 1], -1), values[tap]), values[tap + 1])
    return kept_offsets, kept_values


@triton.jit
def regroup(left: tl.tensor, right: tl.tensor) -> tl.tuple:
    """Two taps of 32 lanes, as both taps of the first 16 and both taps of the other 16.

    An atomic costs per sector that it touches, and a pixel's two taps mostly share one.
    """
    first_half = (tl.arange(0, left.shape[0]) % 32 < 16)[:, None]
    right = _from_lane(right, 16)
    return tl.where(first_half, left, right), tl.where(first_half, right, left)


@triton.jit
def take_from_above(upper_offsets: tl.tuple, upper_values: tl.tuple, offsets: tl.tuple, values: tl.tuple) -> tl.tuple:
    """The same within a lane: a row's upper taps take the matching lower taps of the row above."""
    merged = ()
    for tap in tl.static_range(len(offsets)):
        value = values[tap]
        if tap % 4 < 2:
            value = tl.where(upper_offsets[tap + 2] == offsets[tap], value + upper_values[tap + 2], value)
        merged += (value,)
    return merged


@triton.jit
def _magnitude_bits(value: tl.tensor) -> tl.tensor:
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
def add_tap(
    sums: tl.tensor,
    peaks: tl.tensor,
    channel: tl.tensor,
    offset: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
    precision: tl.tensor,
    ACROSS: tl.constexpr,
) -> None:
    """Adds in floating point or, given `peaks`, in an order-free way that takes two launches.

    The first has no `sums`, and finds each element's largest term. The second adds integers scaled
    to that term, so that tiny and huge gradients side by side keep their accuracy.
    """
    if peaks is None:
        tl.atomic_add(image_pointers(sums, channel, offset, ACROSS), value, mask, sem="relaxed")
    else:
        peak = tl.load(image_pointers(peaks, channel, offset, ACROSS), mask, 0)
        if sums is None:
            bits = _magnitude_bits(value)
            tl.atomic_max(image_pointers(peaks, channel, offset, ACROSS), bits, mask & (bits > peak), sem="relaxed")
        else:
            exponent, finite = _fixed_point(peak, precision, value.dtype)
            scaled = _times_power_of_two(tl.where(finite, value, 0), exponent).to(tl.int64)
            votes = (value == float("inf")).to(tl.int64) + (value == float("-inf")).to(tl.int64) * NEGATIVE_INFINITY
            tl.atomic_add(image_pointers(sums, channel, offset, ACROSS), scaled + votes, mask, sem="relaxed")


@triton.jit
def read_fixed_point(total: tl.tensor, peak: tl.tensor, precision: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    exponent, finite = _fixed_point(peak, precision, DTYPE)
    rising, falling = (total & (NEGATIVE_INFINITY - 1)) != 0, total >= NEGATIVE_INFINITY
    is_nan = (peak > _magnitude_bits(tl.full([], float("inf"), DTYPE))) | (rising & falling)
    special = tl.where(is_nan, float("nan"), tl.where(rising, float("inf"), float("-inf")))
    return tl.where(finite, _times_power_of_two(total.to(DTYPE), -exponent), special)
