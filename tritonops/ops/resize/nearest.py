"""Nearest scaling by torch's float32 rule, and its exact transpose."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritonops.engines.axes import SAME, per_axis
from tritonops.engines.gather_kernel import AxisSizes
from tritonops.engines.gather_plan import add_gather
from tritonops.engines.indexing import Rule
from tritonops.engines.stencil_plan import MAX_STRIDED, fits_stencil
from tritonops.engines.task import COPY, SUM, Task
from tritonops.ops.pool.pool_plan import add_windows
from tritonops.runtime.buffers import Buffer
from tritonops.runtime.op import LinearOp, Tensors
from tritonops.runtime.plan import Plan

_LONGEST_MAPPED = 1 << 20  # longer axes are not worth mapping on the host


class Resize(NamedTuple):
    size: tuple[int, ...]
    channels_last: bool
    factors: tuple[float, ...]  # 0 where the two sizes set the ratio
    mode: str
    transposed: bool = False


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
    is_strided = np.array_equal(sources, sources[0] + index * step)
    down = Rule("window", 1, step, before=-int(sources[0])) if is_strided else None
    # A reader lies within 0.5 / ratio of the guess, which leaves float32's error the rest of 0.5.
    thins = unclamped[-1] < length and resized < (1 - 1 / ratio) * _LONGEST_MAPPED
    return _Axis(float(ratio), most, up, down, bool(thins))


def _add_nearest(plan: Plan, source: Buffer, target: Buffer, attrs: Resize) -> None:
    rank, mode, transposed, last = len(source.shape), attrs.mode, attrs.transposed, attrs.channels_last
    original, resized = (target, source) if transposed else (source, target)
    lengths, sizes = (buffer.shape[rank - len(attrs.size) :] for buffer in (original, resized))
    axes = [_study(*axis, mode) for axis in zip(lengths, sizes, attrs.factors, strict=True)]
    ups, downs = [axis.up for axis in axes], [axis.down for axis in axes]
    ends = zip(*((sizes, lengths) if transposed else (lengths, sizes)), axes, strict=True)
    axis_sizes = [AxisSizes(read, written, ratio=axis.ratio) for read, written, axis in ends]

    def task(rules: Sequence[Any], sums: bool = False, transposed: bool = False) -> Task:
        buffers = source.in_memory_order(last), target.in_memory_order(last)
        return Task(per_axis(rules, SAME, rank, last), *buffers, SUM if sums else COPY, transposed)

    if all(ups):
        add_windows(plan, task(ups, transposed, not transposed))
    elif (
        all(downs)
        and max(rule.stride for rule in downs if rule) <= MAX_STRIDED
        and fits_stencil(task(downs).rules, transposed)
    ):
        add_windows(plan, task(downs, False, transposed))
    elif not transposed:
        add_gather(plan, task([Rule(mode)] * len(axes)), axis_sizes)
    elif all(axis.thins for axis in axes):
        add_gather(plan, task([Rule(f"{mode}.T")] * len(axes)), axis_sizes)
    else:
        counts = [2 if all(1 <= axis.most_readers <= 2 for axis in axes) else 0] * len(axes)
        # The search starts from a float32 guess, whose error grows with the axis.
        steps = 2 if max(sizes) < 1 << 20 else max(*sizes, *lengths).bit_length() - 17
        add_gather(plan, task([Rule(mode)] * len(axes), True), axis_sizes, counts, search_steps=steps)


class Nearest(LinearOp):
    Attrs = Resize

    def build(self, plan: Plan, attrs: Resize) -> None:
        _add_nearest(plan, plan.inputs[0], plan.outputs[0], attrs)

    def plain(self, attrs: Resize, *tensors: Tensor) -> Tensors:
        (x,) = tensors
        for axis, size, factor in zip(range(-len(attrs.size), 0), attrs.size, attrs.factors, strict=True):
            one = torch.ones((), dtype=torch.float32, device=x.device)
            ratio = one * (1 / factor) if factor else (one * x.shape[axis]) / (one * size)
            position = torch.arange(size, dtype=one.dtype, device=x.device) + 0.5 * (attrs.mode == "nearest-exact")
            x = x.index_select(axis, (position * ratio).long().clamp(max=x.shape[axis] - 1))
        return (x,)


nearest = Nearest("nearest")
