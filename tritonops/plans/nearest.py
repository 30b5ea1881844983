"""Nearest scaling by torch's float32 rule, and its exact transpose."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tritonops.kernels.arithmetic import Reduction
from tritonops.kernels.indexing import Rule
from tritonops.plans.axes import SAME, per_axis
from tritonops.plans.gather import COPY, add_gather
from tritonops.plans.stencil import fits_stencil
from tritonops.plans.windows import add_windows
from tritonops.runtime.buffers import Buffer
from tritonops.runtime.plan import Plan

_SUM = Reduction("sum")
_LONGEST_MAPPED = 1 << 20  # longer axes are not worth mapping on the host


class _Axis(NamedTuple):
    ratio: float
    most_readers: int  # of one source element; 0 if unknown
    up: Rule | None  # the window whose transpose this map is
    down: Rule | None  # the window that this map is
    thins: bool = False  # no element has two readers, and rounding finds the one


def _study(length: int, resized: int, factor: float, mode: str) -> _Axis:
    ratio = np.float32(1 / factor) if factor else np.float32(length) / np.float32(resized)
    if resized > _LONGEST_MAPPED:
        return _Axis(float(ratio), 0, None, None)
    index = np.arange(resized)
    position = index.astype(np.float32) + np.float32(0.5 if mode == "nearest-exact" else 0)
    unclamped = (position * ratio).astype(np.int64)
    sources = np.minimum(unclamped, length - 1)
    most = int(np.unique(sources, return_counts=True)[1].max())
    up = Rule("window", most, most) if np.array_equal(sources, index // most) else None
    step = max(1, round(float(ratio)))
    down = (
        Rule("window", 1, step, before=-int(sources[0])) if np.array_equal(sources, sources[0] + index * step) else None
    )
    # A reader lies within 0.5 / ratio of the guess, which leaves float32's error the rest of 0.5.
    thins = unclamped[-1] < length and resized < (1 - 1 / ratio) * _LONGEST_MAPPED
    return _Axis(float(ratio), most, up, down, bool(thins))


def add_nearest(
    plan: Plan,
    source: Buffer,
    target: Buffer,
    factors: Sequence[float],
    mode: str,
    transposed: bool,
    channels_last: bool,
) -> None:
    """`factors` has one scale per trailing axis, or 0 where the sizes set it."""
    rank = len(source.shape)
    original, resized = (target, source) if transposed else (source, target)
    lengths, sizes = original.shape[rank - len(factors) :], resized.shape[rank - len(factors) :]
    axes = [_study(length, size, factor, mode) for length, size, factor in zip(lengths, sizes, factors, strict=True)]
    source, target = source.in_memory_order(channels_last), target.in_memory_order(channels_last)

    for windows, is_up in (([axis.up for axis in axes], True), ([axis.down for axis in axes], False)):
        periodic = [window for window in windows if window is not None]
        if len(periodic) < len(axes):
            continue
        rules = per_axis(periodic, SAME, rank, channels_last)
        sums = is_up and transposed
        if not sums:
            if not (is_up or fits_stencil(rules, transposed)):
                break
            source, target = source.as_bits(), target.as_bits()
        add_windows(plan, rules, source, target, _SUM if sums else COPY, transposed != is_up)
        return

    rules = per_axis([Rule(mode)] * len(axes), SAME, rank, channels_last)
    buffers = (source, None, target, None)
    if not transposed:
        add_gather(plan, rules, [(length, axis.ratio) for length, axis in zip(lengths, axes, strict=True)], buffers)
        return
    if all(axis.thins for axis in axes):
        thinned = per_axis([Rule(f"{mode}.T")] * len(axes), SAME, rank, channels_last)
        add_gather(plan, thinned, [(size, axis.ratio) for size, axis in zip(sizes, axes, strict=True)], buffers)
        return
    most = max(axis.most_readers or _LONGEST_MAPPED for axis in axes)
    facts = [(size, length, axis.ratio) for size, length, axis in zip(sizes, lengths, axes, strict=True)]
    # The search starts from a float32 guess, whose error grows with the axis.
    steps = 2 if max(sizes) < 1 << 20 else max(*sizes, *lengths).bit_length() - 17
    add_gather(plan, rules, facts, buffers, _SUM, [2 if most <= 2 else 0] * len(axes), search_steps=steps)
