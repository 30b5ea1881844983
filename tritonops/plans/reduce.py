"""Launches of the reduction kernel: long, adaptive and global windows along one axis."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import triton

from tritonops.kernels.arithmetic import Reduction
from tritonops.kernels.indexing import Rule
from tritonops.kernels.reduce import ReduceSpec, reduce_kernel
from tritonops.plans.axes import WHOLE, ceil_div, extents_of, taps_of, type_tag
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


def add_reduce(
    plan: Plan,
    rules: Sequence[Rule],
    buffers: Sequence[Any],  # source, its codes, target, its codes
    reduction: Reduction,
    fill: float = 0,
    radix: int | None = None,
    scale: float | None = None,
) -> None:
    source, source_codes, target, target_codes = buffers
    axis = next(axis for axis, rule in enumerate(rules) if rule.kind != "same")
    rule, length, bins = rules[axis], source.shape[axis], target.shape[axis]
    innermost = axis == len(rules) - 1
    longest = min(taps_of(rule, length, bins), length)

    if rule == WHOLE and (chunk := _chunk(target.numel, length, innermost)):
        shape = (*source.shape[:axis], ceil_div(length, chunk), *source.shape[axis + 1 :])
        partial = plan.empty(shape, source.dtype if reduction.kind == "max" else compute_dtype(source.dtype))
        codes = target_codes and plan.empty(shape, target_codes.dtype)
        chunks = [*rules[:axis], Rule("window", chunk, chunk), *rules[axis + 1 :]]
        add_reduce(
            plan, chunks, (source, source_codes, partial, codes), dataclasses.replace(reduction, root=None), fill, radix
        )
        rest = dataclasses.replace(reduction, power=None)
        add_reduce(
            plan,
            rules,
            (partial, codes, target, target_codes),
            rest,
            fill if rest.kind == "max" else 0,
            (radix or 1) * chunk,
            scale,
        )
        return

    full = VECTOR_BYTES // source.dtype.itemsize
    if innermost:
        starts_aligned = rule == WHOLE or (
            rule.kind == "window" and rule == Rule("window", rule.kernel, rule.kernel) and rule.kernel % full == 0
        )
        vector, width = 1, full if source.vector == full and starts_aligned and longest >= 64 else 1
    else:
        vector = width = math.gcd(full, target.shape[-1])
    counts = [*target.shape[:-1], target.shape[-1] // vector]
    lanes = math.prod(counts)

    def block_of(choice: triton.Config) -> int:
        return int(32 * choice.num_warps * choice.kwargs["HELD"] // (choice.kwargs["TAPS"] * vector))

    size_class = sum(longest > bound for bound in (16, 256))
    few = not innermost and lanes < 1 << 15
    if innermost:
        default = config(TAPS=(4, 16, 256)[size_class], HELD=4)
    else:
        default = config(8, TAPS=(4, 16, 64)[size_class], HELD=8) if few else config(TAPS=1, HELD=4)
    name = f"{reduction.kind} {rule.kind} {'inner' if innermost else 'outer'}{' few' * few}"
    choice = plan.choose(
        "reduce",
        f"{name} {type_tag(*buffers)} vector={width} length={('tiny', 'short', 'long')[size_class]}",
        CONFIGS,
        default,
        lambda choice: block_of(choice) >= 1 and longest / 512 <= choice.kwargs["TAPS"] < 2 * longest,
    )
    unroll = 4 if size_class == 2 or choice.kwargs["TAPS"] == 1 else 1
    spec = ReduceSpec(block_of(choice), choice.kwargs["TAPS"], vector, unroll, axis, rule, reduction, fill)
    arguments = (
        lanes,
        extents_of(counts),
        strides_for(source, width),
        Multiple(length, width if innermost else 1),
        Divisor(bins) if rule.kind == "adaptive" else None,
        ceil_div(longest, spec.taps),
        radix if source_codes is not None else None,
        scale,
    )
    reach = (length + 1) * (bins + 1) if rule.kind == "adaptive" else longest * (radix or 1)
    plan.launch(reduce_kernel, ceil_div(lanes, spec.block), choice.num_warps, buffers, arguments, spec, reach=reach)
