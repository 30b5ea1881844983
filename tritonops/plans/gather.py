"""Launches of the gather kernel."""

import math
from collections.abc import Sequence
from typing import Any

import triton

from tritonops.kernels.arithmetic import Reduction
from tritonops.kernels.gather import GatherSpec, gather_kernel
from tritonops.kernels.indexing import Rule
from tritonops.plans.axes import SAME, ceil_div, extents_of, merged, type_tag
from tritonops.runtime.buffers import VECTOR_BYTES, Buffer
from tritonops.runtime.launch import Bits, Divisor, strides_for
from tritonops.runtime.plan import Plan, config

COPY = Reduction("copy")

# BYTES: of one store. VECTORS: stores per thread.
CONFIGS = [
    config(warps, BYTES=size, VECTORS=vectors)
    for size, vectors in ((16, 1), (16, 2), (16, 4), (8, 1), (8, 2), (8, 4), (4, 2), (4, 4), (4, 8))
    for warps in (4, 8)
    if warps == 4 or size * vectors <= 16
]


def add_gather(
    plan: Plan,
    rules: Sequence[Rule],
    facts: Sequence[Any],  # for each axis that is not SAME, what its rule reads at run time
    buffers: Sequence[Any],  # source, its codes, target, its codes
    reduction: Reduction = COPY,
    counts: Sequence[int] | None = None,  # likewise, its sources; not given where there is just one
    *,
    aligned_rows: bool = False,  # the last axis is shifted by whole vectors
    fill: int = 0,
    radix: int | None = None,
    scale: float | None = None,
    search_steps: int = 2,
    reach: int = 0,
) -> None:
    rules, buffers = merged(rules, buffers)
    if reduction == COPY:
        buffers = [buffer and buffer.as_bits() for buffer in buffers]
    source, source_codes, target, _ = buffers
    itemsize = target.dtype.itemsize
    full = VECTOR_BYTES // itemsize
    row_vector = math.gcd(full, target.shape[-1])
    in_rows = row_vector == full or (rules[-1] == SAME and row_vector > 1)
    widest = row_vector if in_rows else full
    contiguous = in_rows and (rules[-1] == SAME or aligned_rows)

    def vector_of(choice: triton.Config) -> int:
        return max(1, min(widest, int(choice.kwargs["BYTES"]) // itemsize))

    def spread(values: Sequence[Any], default: Any) -> tuple[Any, ...]:
        remaining = iter(values)
        return tuple(default if rule == SAME else next(remaining) for rule in rules)

    kinds = "x".join(
        "-" if rule == SAME else f"repeat{rule.stride}" if rule.kind == "repeat" else rule.kind for rule in rules
    )
    access = "vectors" if contiguous else "rows" if in_rows else "flat"
    shape_class = f"{reduction.kind}{'' if counts is None else '.T'} {kinds} {type_tag(*buffers)} {access}={widest}"
    default = config(BYTES=16, VECTORS=1 if widest == full and source_codes is None else 2)
    if Rule("bins") in rules and not contiguous:  # narrow stores keep neighbouring lanes' loads close
        default = config(BYTES=max(4, itemsize), VECTORS=2)
    choice = plan.choose("gather", shape_class, CONFIGS, default, lambda choice: choice.kwargs["BYTES"] >= itemsize)
    vector = vector_of(choice)
    block = 32 * choice.num_warps * choice.kwargs["VECTORS"]
    one_source_row = source_codes is None and (counts is None or all(rule == SAME for rule in rules[:-1]))
    rows = 1 if in_rows else 2 if len(rules) > 1 and target.shape[-1] >= full and one_source_row else 0
    # A small source that many programs read should outlast the stream of stores in the cache.
    eviction = "evict_last" if target.numel >= 16 * source.numel else ""
    spec = GatherSpec(
        block,
        vector,
        rows,
        tuple(rules),
        counts is not None,
        spread(counts or [1] * len(rules), 1),
        reduction,
        search_steps,
        eviction,
    )

    def strides(buffer: Buffer | None) -> tuple[Any, ...] | None:
        # Without a unit stride Triton keeps a thread's loads with its store, and converts nothing.
        return strides_for(buffer, vector) if contiguous else buffer and buffer.strides

    extents = [*target.shape[:-1], target.shape[-1] // vector] if in_rows else target.shape
    arguments = (math.prod(extents), extents_of(extents), strides(source), strides(source_codes), spread(facts, None))
    numbers = (source_codes and Divisor(radix or 1), Bits(fill), scale)
    plan.launch(
        gather_kernel,
        ceil_div(target.numel, block * vector),
        choice.num_warps,
        buffers,
        (*arguments, *numbers),
        spec,
        reach=reach,
    )


def add_copy(plan: Plan, source: Buffer, target: Buffer) -> Buffer:
    """Copies any strides into a dense `target`, and returns it."""
    add_gather(plan, [SAME] * len(source.shape), (), (source, None, target, None))
    return target


def made_dense(plan: Plan, source: Buffer) -> Buffer:
    return (
        source if source.is_dense and source.aligned else add_copy(plan, source, plan.empty(source.shape, source.dtype))
    )
