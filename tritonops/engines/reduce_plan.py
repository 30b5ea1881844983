"""Launches of the reduction kernel: long, adaptive and global windows."""

import math
from dataclasses import replace

import triton

from tritonops.engines.axes import WHOLE, ceil_div, compiled_part, extents_of, run_time_part, taps_of, type_tag
from tritonops.engines.reduce_kernel import ReduceSpec, reduce_kernel
from tritonops.engines.reduce_tiles import CONFIGS, UNROLL, along_rows, down_columns
from tritonops.engines.task import Task
from tritonops.runtime.buffers import compute_dtype
from tritonops.runtime.launch import Multiple, strides_for
from tritonops.runtime.plan import Plan

_WAVE = 1 << 18  # threads that a large GPU runs at once
_MOST_TURNS = 128  # of a thread's loop: past this, its running sum would lose accuracy


def _pieces(threads: int, turns: int, is_partial: bool) -> int:
    """How many to reduce a whole axis in first. A second launch costs as much as four turns of the loop."""
    least = ceil_div(turns, _MOST_TURNS)
    if threads < _WAVE // 4 and turns > (8 if is_partial else 5):
        return max(least, min(turns, _WAVE // threads))
    if threads < 4 * _WAVE and turns > 16:  # or else the last wave's few threads would run long
        return max(least, min(turns // 4, ceil_div(4 * _WAVE, threads)))
    return least


def _choose_spec(plan: Plan, task: Task, longest: int, is_partial: bool) -> tuple[ReduceSpec, triton.Config, int]:
    """(spec, its config, the width of aligned loads)."""
    axes, rule, reduction = task.axes, task.rules[task.axes[0]], task.reduction
    innermost = axes[-1] == len(task.rules) - 1
    tile = along_rows(task, rule, longest, is_partial) if innermost else down_columns(task, rule, longest)

    def block_of(choice: triton.Config) -> int:
        return int(32 * choice.num_warps * choice.kwargs["HELD"] // (choice.kwargs["TAPS"] * tile.vector))

    def fits(choice: triton.Config) -> bool:
        least = max(tile.ragged, 0 if rule == WHOLE else longest / (UNROLL * _MOST_TURNS))
        return block_of(choice) >= 1 and least <= choice.kwargs["TAPS"] < 2 * longest

    name = f"{reduction.kind} {rule.kind} {tile.place}{' sliced' * (len(axes) > 1)} {type_tag(*task.buffers)}"
    shape_class = f"{name} vector={tile.ragged or tile.width} length={tile.length}"
    choice = plan.choose("reduce", shape_class, CONFIGS, tile.default, fits)
    sizes = block_of(choice), choice.kwargs["TAPS"], tile.vector, choice.kwargs.get("UNROLL", UNROLL), tile.ragged
    columns = 0 if innermost else tile.vector if task.source.vector >= tile.vector else 1
    columns *= columns != 2  # the layout hint would tie with that
    return ReduceSpec(*sizes, axes[0], compiled_part(rule), reduction, task.fill, columns), choice, tile.width


def add_reduce(plan: Plan, task: Task, is_partial: bool = False) -> None:
    """Reduces one axis or, if they are all "whole", several neighbouring ones."""
    axes, (rules, source, target, reduction) = task.axes, task[:4]
    axis, rule, lengths = axes[0], rules[axes[0]], [source.shape[axis] for axis in axes]
    length, bins = math.prod(lengths), target.shape[axis]
    longest = min(taps_of(rule, length, bins), length)
    spec, choice, width = _choose_spec(plan, task, longest, is_partial)
    # A longer turn takes no longer, unless its elements are wide.
    warps, per_turn, rest = choice.num_warps, spec.taps * (spec.unroll if source.dtype.itemsize < 4 else UNROLL), None
    span = longest  # the most taps of one output: a window's, or else a piece's
    threads, turns = ceil_div(target.numel * 32 * warps, spec.block * spec.vector), ceil_div(longest, per_turn)
    if rule == WHOLE and (pieces := _pieces(threads, turns, is_partial)) > 1:
        span = ceil_div(ceil_div(turns, pieces) * per_turn, width) * width
        shape = (*target.shape[:axis], ceil_div(length, span), *target.shape[axis + 1 :])
        target = plan.empty(shape, source.dtype if reduction.kind == "max" else compute_dtype(source.dtype))
        codes, radix = task.target_codes and plan.empty(shape, task.target_codes.dtype), (task.radix or 1) * span
        rest = task._replace(source=target, source_codes=codes, reduction=replace(reduction, power=False), radix=radix)
        task = task._replace(target=target, target_codes=codes, scale=task.scale and 1.0)  # None is a new kernel
        spec = replace(spec, reduction=replace(reduction, root=False))

    counts, of = [*target.shape[:-1], target.shape[-1] // spec.vector], width // spec.vector  # a row's alignment
    lanes, adaptive = math.prod(counts), rule.kind == "adaptive"
    windows = Multiple(span, of) if rule == WHOLE else run_time_part(rule, bins)
    window = extents_of(lengths), Multiple(length, of), windows, ceil_div(span, spec.taps)
    inner_codes, p = task.source_codes and task.radix, task.run_time_p
    arguments = (lanes, extents_of(counts), strides_for(source, width), *window, inner_codes, task.scale, p)
    reach = (length + 1) * (bins + 1) if adaptive else span * (task.radix or 1)
    programs, registers = ceil_div(lanes, spec.block), choice.kwargs.get("REGISTERS")
    plan.launch(reduce_kernel, programs, warps, task.buffers, arguments, spec, reach=reach, registers=registers)
    if rest is not None:
        add_reduce(plan, rest.merged(), True)
