"""Launches of the reduction kernel: long, adaptive and global windows along one axis."""

import dataclasses
import math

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
    for taps in (1, 4, 16, 32, 64, 256, 512)
    for held, warps in ((4, 4), (8, 4), (16, 4), (4, 8), (8, 8), (8, 16))
]

_LONGEST_SUM = 1 << 17  # past this, one thread's running sum would lose accuracy


def _chunk(rows: int, length: int, innermost: bool) -> int:
    """The pieces to reduce a row in first, or 0. Few rows cannot keep enough loads in flight."""
    chunk, few_rows = (2048, 4096) if innermost else (256, 16384)
    return chunk if length >= (4 * chunk if rows < few_rows else _LONGEST_SUM) else 0


def _add_in_chunks(plan: Plan, task: Task, chunk: int) -> None:
    (axis,), source, reduction = task.axes, task.source, task.reduction
    shape = (*source.shape[:axis], ceil_div(source.shape[axis], chunk), *source.shape[axis + 1 :])
    partial = plan.empty(shape, source.dtype if reduction.kind == "max" else compute_dtype(source.dtype))
    codes = task.beside_target and plan.empty(shape, task.beside_target.dtype)
    chunks = [Rule("window", chunk, chunk) if rule == WHOLE else rule for rule in task.rules]
    first, rest = dataclasses.replace(reduction, root=None), dataclasses.replace(reduction, power=None)
    add_reduce(plan, task._replace(rules=chunks, target=partial, beside_target=codes, reduction=first, scale=None))
    radix = (task.radix or 1) * chunk
    add_reduce(plan, task._replace(source=partial, beside_source=codes, reduction=rest, radix=radix))


def add_reduce(plan: Plan, task: Task) -> None:
    (axis,), (rules, source, target, reduction) = task.axes, task[:4]
    rule, length, bins = rules[axis], source.shape[axis], target.shape[axis]
    innermost = axis == len(rules) - 1
    longest = min(taps_of(rule, length, bins), length)
    if rule == WHOLE and (chunk := _chunk(target.numel, length, innermost)):
        _add_in_chunks(plan, task, chunk)
        return

    # Adaptive windows change with every shape, so they get fewer classes, and compile fewer kernels.
    adaptive = rule.kind == "adaptive"
    full = VECTOR_BYTES // source.dtype.itemsize
    if innermost:
        starts_aligned = rule == WHOLE or (rule == Rule("window", rule.kernel, rule.kernel) and rule.kernel % full == 0)
        vector, width = 1, full if source.vector == full and starts_aligned and longest >= 64 else 1
    else:
        vector = width = 1 if adaptive and target.shape[-1] % full else math.gcd(full, target.shape[-1])
    counts = [*target.shape[:-1], target.shape[-1] // vector]
    lanes = math.prod(counts)

    def block_of(choice: triton.Config) -> int:
        return int(32 * choice.num_warps * choice.kwargs["HELD"] // (choice.kwargs["TAPS"] * vector))

    size_class = sum(longest > bound for bound in ((64, 64) if adaptive else (16, 256)))
    few = not innermost and lanes < 1 << 15 and (size_class > 0 or not adaptive)
    if innermost:
        default = config(TAPS=(4, 16, 64 if task.beside_target else 256)[size_class], HELD=4)
    else:
        default = config(8 if few and size_class == 2 else 4, TAPS=(4, 32, 32)[size_class] if few else 1, HELD=4)

    def fits(choice: triton.Config) -> bool:
        return block_of(choice) >= 1 and longest / 512 <= choice.kwargs["TAPS"] < 2 * longest

    name = f"{reduction.kind} {rule.kind} {'inner' if innermost else 'outer'}{' few' * few} {type_tag(*task.buffers)}"
    shape_class = f"{name} vector={width} length={('tiny', 'short', 'long')[size_class]}"
    choice = plan.choose("reduce", shape_class, CONFIGS, default, fits)
    unroll = 4 if adaptive or size_class + few >= 2 or choice.kwargs["TAPS"] == 1 else 1
    spec = ReduceSpec(block_of(choice), choice.kwargs["TAPS"], vector, unroll, axis, rule, reduction, task.fill)
    radix, rounds = task.beside_source and task.radix, ceil_div(longest, spec.taps)
    window = Multiple(length, width if innermost else 1), Divisor(bins) if adaptive else None, rounds
    arguments = (lanes, extents_of(counts), strides_for(source, width), *window, radix, task.scale)
    reach = (length + 1) * (bins + 1) if adaptive else longest * (task.radix or 1)
    programs = ceil_div(lanes, spec.block)
    plan.launch(reduce_kernel, programs, choice.num_warps, task.buffers, arguments, spec, reach=reach)
