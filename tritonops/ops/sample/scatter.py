"""Adding the sampler's taps into its input's gradient."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonops.engines.fixed_point import magnitude_bits, to_fixed_point
from tritonops.engines.indexing import along_first_axis
from tritonops.engines.restage import add_restage
from tritonops.runtime.buffers import Buffer, compute_dtype, dense_strides
from tritonops.runtime.plan import Plan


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
            bits = magnitude_bits(value)
            tl.atomic_max(image_pointers(peaks, channel, offset, ACROSS), bits, mask & (bits > peak), sem="relaxed")
        else:
            scaled, votes = to_fixed_point(value, peak, precision)
            tl.atomic_add(image_pointers(sums, channel, offset, ACROSS), scaled + votes, mask, sem="relaxed")


class Sums(NamedTuple):
    """Where atomics add up an image's gradient; see `add_tap`."""

    sums: Buffer | None = None
    peaks: Buffer | None = None
    precision: int | None = None
    gradient: Buffer | None = None

    @classmethod
    def zeroed(cls, plan: Plan, gradient: Buffer, channels_last: bool, deterministic: bool, terms: int) -> "Sums":
        """`terms` bounds what can land on one element, whose fixed-point sum must fit an int64."""
        if deterministic:
            sums, peaks = (plan.zero(plan.empty(gradient.shape, t, channels_last)) for t in (torch.int64, torch.int32))
            return cls(sums, peaks, 62 - terms.bit_length(), gradient)
        dtype = compute_dtype(gradient.dtype)
        if dtype == gradient.dtype and gradient.strides == dense_strides(gradient.shape, channels_last):
            return cls(plan.zero(gradient))
        return cls(plan.zero(plan.empty(gradient.shape, dtype, channels_last)), gradient=gradient)

    def finish(self, plan: Plan) -> None:
        if self.sums and self.gradient:
            add_restage(plan, self.sums, self.gradient, self.peaks, self.precision)
