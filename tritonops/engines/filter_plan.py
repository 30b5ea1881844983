"""Launches of linear and cubic resizing: one for all axes where windows are short, or else one per axis."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from tritonops.engines.axes import SAME, ceil_div, extents_of, merged, slices_of, type_tag
from tritonops.engines.filter_kernels import LongResizeSpec, ResizeSpec, long_resize_kernel, resize_kernel
from tritonops.engines.filter_taps import AxisMap, Box, Filter, filter_tables_kernel, filter_totals_kernel
from tritonops.engines.gather_plan import add_copy
from tritonops.engines.indexing import Rule
from tritonops.runtime.buffers import VECTOR_BYTES, Buffer, compute_dtype
from tritonops.runtime.launch import WIDE_FROM, Divisor, Multiple, Static, strides_for
from tritonops.runtime.plan import Plan, config

# A thread holds at most VECTOR elements in each of ROWS rows, and loads UNROLL source rows at a time.
# It takes up to STRIP such groups of rows, one after another.
CONFIGS = [
    config(VECTOR=vector, ROWS=rows, UNROLL=unroll, STRIP=strip)
    for vector in (8, 4, 2, 1)
    for rows, unroll in ((1, 2), (1, 8), (2, 2), (4, 2), (4, 4), (8, 2), (8, 4))
    for strip in (1, 4)
    if vector > 1 or rows >= 4
]
MOST_TAPS, MOST_VECTOR_TAPS = 24, 16  # within a row, whose weights stay in registers
_UNROLLED_TAPS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, MOST_TAPS)  # few choices, so few kernels
_PREFETCHED_BYTES = 24 << 10  # per program; twice that where many taps leave room for few programs
WORTH_TABLES = 1 << 19  # elements; below this, a launch for the tables costs more than it saves


class Axis(NamedTuple):
    """One resized axis."""

    length: int  # before resizing
    size: int
    step: float
    filter: Filter
    box: Box = Box()

    @classmethod
    def of(cls, length: int, size: int, factor: float, filter: Filter, dtype: torch.dtype) -> "Axis":
        real = np.float64 if dtype == torch.float64 else np.float32
        if filter.align_corners:
            return cls(length, size, float(real(length - 1) / real(size - 1)) if size > 1 else 0.0, filter)
        return cls(length, size, float(real(1 / factor) if factor else real(length) / real(size)), filter)

    @property
    def read(self) -> int:
        return self.size if self.filter.transposed else self.length

    @property
    def written(self) -> int:
        return self.length if self.filter.transposed else self.size

    def taps(self, group: int = 1) -> int:
        """A bound on the elements that `group` neighbouring results read."""
        if self.filter.box:
            stride, before, after, divisor, _ = self.box
            return min(ceil_div(before + after + (group - 1) * divisor, stride), self.read)
        width = (4 if self.filter.cubic else 2) * (max(self.step, 1) if self.filter.antialias else 1)
        is_exact = self.step * 1024 % 1 == 0 and max(self.length, self.size) < 1 << 12
        rounding = 0 if is_exact else max(self.length, self.size * self.step) * 2**-21
        if self.filter.transposed:
            # Antialiasing with aligned corners shifts every window, so that the last element can be read by more.
            overhang = self.step if self.filter.antialias and self.filter.align_corners else 0
            bound = (width + group - 1 + rounding + overhang) / self.step if self.step else math.inf
        else:
            bound = width + (group - 1) * self.step + rounding * (group > 1 or self.filter.antialias)
        return math.ceil(min(bound, self.read))


def add_tables(plan: Plan, windows: Sequence[tuple[Axis, int, int, int]], elements: int) -> Any:
    """((starts, weights, totals), an AxisMap for each (axis, taps, results per window, run)).

    Tables are made anew on the GPU for each call, since kept ones would belong to one stream and one CUDA graph.
    """
    maps, starts_at, weights_at, totals_at = [], 0, 0, 0
    for axis, taps, group, run in windows:
        pitch = ceil_div(axis.written, group) * group
        maps.append(AxisMap(*axis[:3], taps, group, run, pitch, starts_at, weights_at, totals_at, axis.box))
        starts_at, totals_at = starts_at + pitch // group, totals_at + axis.size
        weights_at += ceil_div(pitch * taps, 4) * 4  # each axis's weights are loaded four at a time
    filter, dtype = windows[0][0].filter, compute_dtype(plan.inputs[0].dtype)
    reach = 4 * max(weights_at, *(max(axis.length, axis.size) for axis, *_ in windows))
    starts = weights = totals = None
    if filter.antialias:
        totals = plan.empty((totals_at,), dtype)
        grid = ceil_div(max(axis.size for axis in maps), 16), len(maps)
        plan.launch(filter_totals_kernel, grid, 4, (totals,), (tuple(maps),), filter, reach=reach)
    if elements >= max(WORTH_TABLES, 4 * weights_at):
        starts = plan.empty((starts_at,), torch.int64 if reach >= WIDE_FROM else torch.int32)
        weights = plan.empty((weights_at,), dtype)
        grid = ceil_div(max(axis.pitch * axis.taps for axis in maps), 128), len(maps)
        plan.launch(filter_tables_kernel, grid, 4, (starts, weights, totals), (tuple(maps),), filter, reach=reach)
    return (starts, weights, None if weights else totals), maps


def _row_axis(axes: dict[int, Axis], target: Buffer) -> int:
    """The outermost resized axis, unless too little lies inside it: then a lane's rows are just copies."""
    first = min(axes)
    return first if len(axes) > 1 or math.prod(target.shape[first + 1 :]) >= 32 else first - 1


def _taps_in_row(axes: dict[int, Axis], row: int, source: Buffer) -> tuple[dict[int, int], int]:
    """(taps by axis, how many along the last one load takes). Wide loads keep a shrinking row off the cache's limit."""
    taps, run = {}, 1
    for place, axis in axes.items():
        if place != row:
            count, ratio = axis.taps(), axis.read / axis.written
            many_taps = count >= 12 or axis.filter.antialias or (len(axes) == 3 and source.dtype.itemsize < 4)
            if place == len(source.shape) - 1 and ratio >= 1.5 and many_taps:
                run = max(1, min(source.vector, 1 << round(math.log2(ratio))))
            count += run - 1  # an aligned window starts up to a run early
            rounded = next((n for n in _UNROLLED_TAPS if n >= count and n % run == 0), count)
            taps[place] = min(axis.read, rounded)
    return taps, run


def _default(target: Buffer, is_flat: bool, taps: int, rows: Axis | None, shrinks: bool) -> triton.Config:
    """More rows per lane share more loads and cost more multiplications, so the ratio along the rows decides."""
    ratio = max(rows.read / rows.written, rows.written / rows.read) if rows else 1
    if rows and rows.taps(2) >= 2 * rows.taps():  # neighbouring rows share nothing
        return config(VECTOR=1 if is_flat else 8, ROWS=1, UNROLL=2, STRIP=4 if is_flat else 1)
    if shrinks and taps == 1 and ratio >= 8:
        return config(VECTOR=1 if is_flat else 8, ROWS=1, UNROLL=8, STRIP=1)
    if not is_flat and shrinks:
        return config(VECTOR=8, ROWS=2 if taps > 8 else 8 if ratio >= 3 else 4, UNROLL=2, STRIP=1)
    if not is_flat:
        return config(VECTOR=8, ROWS=4, UNROLL=2, STRIP=4)
    if shrinks and not rows:
        return config(VECTOR=1, ROWS=4, UNROLL=2, STRIP=4)
    if shrinks and taps >= 16 and (ratio >= 6 or ratio < 3):
        return config(VECTOR=1, ROWS=8, UNROLL=4 if 2 < ratio < 3 else 2, STRIP=1)
    if shrinks:
        return config(VECTOR=1, ROWS=4, UNROLL=4, STRIP=1)
    if target.dtype.itemsize >= 4:
        return config(
            VECTOR=2 if taps <= 12 else 1,
            ROWS=8 if ratio >= 3 or taps <= 2 else 4,
            UNROLL=2,
            STRIP=1 if taps <= 2 else 4,
        )
    if taps >= 4:
        return config(VECTOR=2 if taps <= 12 else 1, ROWS=8, UNROLL=2, STRIP=4)
    return config(VECTOR=4, ROWS=8 if ratio >= 3 else 4, UNROLL=2, STRIP=4)


def vector_of(axes: dict[int, Axis], source: Buffer, target: Buffer) -> int:
    """The elements along the last axis that one access can take, or 0 if that axis is resized or strided."""
    full = VECTOR_BYTES // max(source.dtype.itemsize, target.dtype.itemsize)
    return 0 if len(target.shape) - 1 in axes else min(source.vector, math.gcd(full, target.shape[-1]))


def _add_rows(plan: Plan, axes: dict[int, Axis], source: Buffer, target: Buffer, saturates: bool) -> None:
    row, last = _row_axis(axes, target), len(target.shape) - 1
    (taps, run), rows, shrinks = _taps_in_row(axes, row, source), axes.get(row), source.numel > target.numel
    per_row, widest = math.prod(taps.values()), vector_of(axes, source, target)
    if is_flat := widest < 2:
        row_length = math.prod(target.shape[row + 1 :])
        widest = math.gcd(VECTOR_BYTES // target.dtype.itemsize, row_length) if target.is_dense and run == 1 else 1

    def fits(choice: triton.Config) -> bool:
        vector, count, unroll = (choice.kwargs[name] for name in ("VECTOR", "ROWS", "UNROLL"))
        if not is_flat:
            return vector == widest and per_row * unroll <= 36
        is_suited = vector <= widest and (vector > 1 or shrinks or widest == 1) and vector * per_row <= 40
        return is_suited and count >= 4 and (unroll == 2 or (rows is not None and shrinks))

    growth = math.log2(target.numel / source.numel) / len(axes)
    name = f"{'flat' if is_flat else 'vectors'}={widest} taps={per_row}/{run} {type_tag(source, target)}"
    name += " box" * bool(next(iter(axes.values())).filter.box)
    name += f" rows={min(rows.taps(), 32)} growth={max(-4, min(round(growth), 3))}" if rows else ""
    choice = plan.choose("resize", name, CONFIGS, _default(target, is_flat, per_row, rows, shrinks), fits)
    vector, group, unroll = min(widest, choice.kwargs["VECTOR"]), choice.kwargs["ROWS"], choice.kwargs["UNROLL"]
    block = 32 * choice.num_warps * (vector if is_flat else 1)

    windows = [(axes[place], count, 1, run if place == last else 1) for place, count in taps.items()]
    windows += [(rows, ceil_div(rows.taps(group), unroll) * unroll, group, 1)] if rows else []
    tables, maps = add_tables(plan, windows, max(source.numel, target.numel))
    others = [place for place in range(last + 1) if place != row]
    counts = [target.shape[place] // (vector if place == last and not is_flat else 1) for place in others]
    if is_flat:  # a short stride between taps becomes the loads' immediate
        source_strides: Any = [Static(s) if place in taps and s <= 4 else s for place, s in enumerate(source.strides)]
        source_strides = strides_for(source, run) if run > 1 else source_strides
        target_strides: Any = list(target.strides)
        target_strides[row] = Multiple(target.strides[row] * (target.shape[row] > 1), vector)  # one row has any stride
    else:
        source_strides, target_strides = strides_for(source, vector), strides_for(target, vector)
    by_place = dict(zip(taps, maps, strict=False))
    groups, lanes = ceil_div(target.shape[row], group), math.prod(counts)
    strip = max(1, min(choice.kwargs["STRIP"], groups * ceil_div(lanes, block) // 2048))
    strips, blocks = ceil_div(groups, strip), ceil_div(lanes, block)
    reads_all = all(axis.taps() * axis.written >= axis.read for axis in axes.values())
    slices = slices_of(
        source, strips * blocks, reads_all * (_PREFETCHED_BYTES if per_row < 16 else 2 * _PREFETCHED_BYTES)
    )
    arguments = (
        lanes, Divisor(strips if rows else blocks), (ceil_div(groups, strips), groups), extents_of(counts),
        tuple(tuple(strides[place] for place in others) for strides in (source_strides, target_strides)),
        tuple(by_place.get(place, maps[0]) for place in others),
        (maps[-1], source.shape[row], source_strides[row]), (target.shape[row], target_strides[row]), slices,
    )  # fmt: skip
    each = tuple(taps.get(place, 0) for place in others)
    spec = ResizeSpec(
        windows[0][0].filter, block, vector, is_flat, group, rows is not None, unroll, each, run, saturates
    )
    programs, reach = strips * blocks, (target.shape[row] + group) * target.strides[row]
    plan.launch(resize_kernel, programs, choice.num_warps, (source, target, *tables), arguments, spec, reach=reach)


def _add_long(plan: Plan, place: int, axis: Axis, source: Buffer, target: Buffer, saturates: bool) -> None:
    count, axis = axis.taps(), axis._replace(filter=dataclasses.replace(axis.filter, by_result=True))
    taps = 8 if count <= 48 else 32 if count <= 1024 else 512
    tables, maps = add_tables(plan, [(axis, ceil_div(count, taps) * taps, 1, 1)], source.numel)
    spec = LongResizeSpec(axis.filter, 512 // taps, taps, place, saturates)
    arguments = target.numel, extents_of(target.shape), (source.strides, target.strides), maps[0]
    plan.launch(long_resize_kernel, ceil_div(target.numel, spec.block), 4, (source, target, *tables), arguments, spec)


def order_in_memory(buffer: Buffer) -> list[int]:
    """The batch stays outermost, so a resized axis is never the first."""
    return [
        0,
        *sorted(range(1, len(buffer.shape)), key=lambda place: (buffer.shape[place] > 1, -buffer.strides[place])),
    ]


def in_order_of(
    model: Buffer, axes: dict[int, Axis], source: Buffer, target: Buffer
) -> tuple[dict[int, Axis], Buffer, Buffer]:
    """The last three, with their axes as `model` has them in memory, and untouched neighbours joined."""
    order = order_in_memory(model)
    rules = [Rule("resize", place) if place in axes else SAME for place in order]
    rules, (read, written) = merged(rules, [source.permute(order), target.permute(order)])
    return {place: axes[rule.kernel] for place, rule in enumerate(rules) if rule != SAME}, read, written


def add_resize(plan: Plan, axes: dict[int, Axis], source: Buffer, target: Buffer) -> None:
    """`axes` holds those that change, by their places in the tensors' shapes."""
    saturates = plan.inputs[0].dtype == torch.uint8
    if not axes:
        order = order_in_memory(target)
        add_copy(plan, source.permute(order), target.permute(order), converts=source.dtype != target.dtype)
        return
    # Lanes follow the larger tensor through memory.
    larger = source if source.numel > target.numel and 0 not in source.strides else target
    order, (changed, read, written) = order_in_memory(larger), in_order_of(larger, axes, source, target)
    taps, _ = _taps_in_row(changed, _row_axis(changed, written), read)
    in_torchs_order = not saturates or list(changed.values()) == list(axes.values())
    most = MOST_TAPS if len(read.shape) - 1 in changed else MOST_VECTOR_TAPS
    if math.prod(taps.values()) <= most and in_torchs_order:
        _add_rows(plan, changed, read, written, saturates)
    elif len(axes) == 1:
        _add_long(plan, *next(iter(changed.items())), read, written, saturates)
    else:
        # The first pass shrinks the data, and if it can along an outer axis, where whole rows move as vectors.
        shrinking = [place for place in order if place in axes and axes[place].read >= 2 * axes[place].written]
        first = max(axes) if saturates else (shrinking or [max(axes, key=lambda place: axes[place].taps())])[0]
        shape = [target.shape[place] if place == first else source.shape[place] for place in order]
        between = plan.empty(shape, compute_dtype(source.dtype)).permute([order.index(n) for n in range(len(order))])
        add_resize(plan, {first: axes[first]}, source, between)
        add_resize(plan, {place: axis for place, axis in axes.items() if place != first}, between, target)
