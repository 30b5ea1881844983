"""Launches of the reduction kernel: long, adaptive and global windows along one axis."""

import math
from dataclasses import replace

import triton

from tritonops.kernels.indexing import Rule
from tritonops.kernels.reduce import ReduceSpec, reduce_kernel
from tritonops.plans.axes import WHOLE, ceil_div, extents_of, taps_of, type_tag
from tritonops.plans.task import Task
from tritonops.runtime.buffers import VECTOR_BYTES, compute_dtype
from tritonops.runtime.launch import Divisor, Multiple, strides_for
from tritonops.runtime.plan import Plan, config

# TAPS: how many taps of a window a program reads at once. HELD: elements per thread.
CONFIGS = [
    config(warps, TAPS=taps, HELD=held)
    for taps in (1, 4, 16, 32, 64, 256, 512, 1024)
    for held, warps in ((4, 4), (8, 4), (16, 4), (4, 8), (8, 8), (8, 16))
    if 32 * warps * held >= taps
]

_WAVE = 1 << 18  # threads that a large GPU runs at once
_MOST_TURNS = 128  # of a thread's loop: past this, its running sum would lose accuracy


def _pieces(threads: int, turns: int, is_partial: bool) -> int:
    """How many to reduce a whole axis in first. A second launch costs as much as three turns of the loop."""
    if threads < _WAVE // 4 and turns > (8 if is_partial else 3):
        return max(min(turns, _WAVE // threads), ceil_div(turns, _MOST_TURNS))
    if threads < 4 * _WAVE and turns > 16:  # or else the last wave's few threads would run long
        return max(min(turns // 4, ceil_div(4 * _WAVE, threads)), ceil_div(turns, _MOST_TURNS))
    return ceil_div(turns, _MOST_TURNS)


def _choose_spec(plan: Plan, task: Task, longest: int, is_partial: bool) -> tuple[ReduceSpec, int, int]:
    """(spec, warps, the width of aligned loads)."""
    axes, (rules, source, target, reduction) = task.axes, task[:4]
    rule, full = rules[axes[0]], VECTOR_BYTES // source.dtype.itemsize
    innermost = axes[-1] == len(rules) - 1
    # Adaptive windows change with every shape, so they get fewer classes, and compile fewer kernels.
    adaptive = rule.kind == "adaptive"
    bounds = ((64, 512, 2048) if adaptive else (16, 256, 2048)) if innermost else (64, 64) if adaptive else (16, 256)
    size_class, ragged = sum(longest > bound for bound in bounds), 0
    if innermost and is_partial:  # too short a time to be worth more than one kernel
        size_class, vector, width, few, default = 1, 1, 1, True, config(TAPS=64, HELD=4)
    elif innermost:
        starts_aligned = rule == WHOLE or (rule == Rule("window", rule.kernel, rule.kernel) and rule.kernel % full == 0)
        vector, width = 1, full if source.vector == full and starts_aligned and longest >= 64 and len(axes) == 1 else 1
        if width == 1 and size_class >= 2 and len(axes) == source.strides[-1] == rule.dilation == 1:
            ragged = full * source.aligned
        few = False
        default = config(TAPS=(4, 16, 256, 1024)[size_class], HELD=8 if size_class >= 2 else 4)
    else:
        vector = width = 1 if adaptive and target.shape[-1] % full else math.gcd(full, target.shape[-1])
        few = target.numel < full << 15 and (size_class > 0 or not adaptive)
        default = config(8 if few and size_class == 2 else 4, TAPS=(4, 32, 32)[size_class] if few else 1, HELD=4)

    def block_of(choice: triton.Config) -> int:
        return int(32 * choice.num_warps * choice.kwargs["HELD"] // (choice.kwargs["TAPS"] * vector))

    def fits(choice: triton.Config) -> bool:
        least = max(ragged, 0 if rule == WHOLE else longest / (4 * _MOST_TURNS))
        return block_of(choice) >= 1 and least <= choice.kwargs["TAPS"] < 2 * longest

    place = f"{'inner' if innermost else 'outer'}{' few' * few}{' sliced' * (len(axes) > 1)}"
    name = f"{reduction.kind} {rule.kind} {place} {type_tag(*task.buffers)} vector={width}{' ragged' * bool(ragged)}"
    shape_class = f"{name} length={('tiny', 'short', 'long', 'huge')[size_class]}"
    choice = plan.choose("reduce", shape_class, CONFIGS, default, fits)
    taps = choice.kwargs["TAPS"]
    unroll = 4 if adaptive or size_class + few >= 2 or taps == 1 else 1
    spec = ReduceSpec(block_of(choice), taps, vector, unroll, ragged, axes[0], rule, reduction, task.fill)
    return spec, choice.num_warps, width


def add_reduce(plan: Plan, task: Task, is_partial: bool = False) -> None:
    """Reduces one axis or, if they are all "whole", several neighbouring ones."""
    axes, (rules, source, target, reduction) = task.axes, task[:4]
    axis, rule, lengths = axes[0], rules[axes[0]], [source.shape[axis] for axis in axes]
    length, bins = math.prod(lengths), target.shape[axis]
    longest = min(taps_of(rule, length, bins), length)
    spec, warps, width = _choose_spec(plan, task, longest, is_partial)
    per_turn, rest = spec.taps * spec.unroll, None
    threads, turns = ceil_div(target.numel * 32 * warps, spec.block * spec.vector), ceil_div(longest, per_turn)
    if rule == WHOLE and (pieces := _pieces(threads, turns, is_partial)) > 1:
        longest = ceil_div(ceil_div(turns, pieces) * per_turn, width) * width
        shape = (*target.shape[:axis], ceil_div(length, longest), *target.shape[axis + 1 :])
        target = plan.empty(shape, source.dtype if reduction.kind == "max" else compute_dtype(source.dtype))
        codes, radix = task.beside_target and plan.empty(shape, task.beside_target.dtype), (task.radix or 1) * longest
        rest = task._replace(source=target, beside_source=codes, reduction=replace(reduction, power=None), radix=radix)
        task = task._replace(target=target, beside_target=codes, scale=None)
        spec = replace(spec, reduction=replace(reduction, root=None))

    counts, of = [*target.shape[:-1], target.shape[-1] // spec.vector], width // spec.vector
    lanes, adaptive = math.prod(counts), rule.kind == "adaptive"
    windows = Divisor(bins) if adaptive else Multiple(longest, of) if rule == WHOLE else None
    window = extents_of(lengths), Multiple(length, of), windows, ceil_div(longest, spec.taps)
    radix = task.beside_source and task.radix
    arguments = (lanes, extents_of(counts), strides_for(source, width), *window, radix, task.scale)
    reach = (length + 1) * (bins + 1) if adaptive else longest * (task.radix or 1)
    plan.launch(reduce_kernel, ceil_div(lanes, spec.block), warps, task.buffers, arguments, spec, reach=reach)
    if rest is not None:
        add_reduce(plan, rest.merged(), True)
