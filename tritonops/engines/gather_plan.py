"""Launches of the gather kernel."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from tritonops.engines.axes import SAME, ceil_div, extents_of, type_tag
from tritonops.engines.gather_kernel import AxisSizes, GatherSpec, gather_kernel
from tritonops.engines.indexing import Rule
from tritonops.engines.task import COPY, SUM, Task
from tritonops.runtime.buffers import HALVES, VECTOR_BYTES, Buffer
from tritonops.runtime.compat import INTERPRETED
from tritonops.runtime.launch import Bits, Divisor, strides_for
from tritonops.runtime.plan import Plan, config

# BYTES: of one store. VECTORS: stores per thread.
CONFIGS = [
    config(warps, BYTES=size, VECTORS=vectors)
    for size, vectors in (*itertools.product((16, 8, 4), (1, 2, 4)), (4, 8))
    for warps in (4, 8)
    if warps == 4 or size * vectors <= 16
]


def _rule_name(rule: Rule) -> str:
    return "-" if rule == SAME else f"repeat{rule.stride}" if rule.kind == "repeat" else rule.kind


def add_gather(
    plan: Plan,
    task: Task,
    sizes: Sequence[AxisSizes | None] = (),  # for each axis that changes
    counts: Sequence[int] | None = None,  # likewise, its sources; not given where there is just one
    *,
    aligned_rows: bool = False,  # the last axis is shifted by whole vectors
    fill: int = 0,
    search_steps: int = 2,
    reach: int = 0,
) -> None:
    task = task.merged()
    rules, target, has_codes = tuple(task.rules), task.target, task.source_codes is not None
    itemsize = target.dtype.itemsize
    full = VECTOR_BYTES // itemsize
    row_vector = math.gcd(full, target.shape[-1])
    varies = any(rule.kind in ("adaptive", "window") for rule in rules)  # with every shape, so it gets fewer kernels
    if rules[-1] == SAME:
        in_rows = row_vector > 1 and (not varies or 2 * row_vector >= full)
    else:
        in_rows = row_vector == full and not varies
    widest = row_vector if in_rows else full
    contiguous = in_rows and (rules[-1] == SAME or aligned_rows)

    name = f"{task.reduction.kind}{'' if counts is None else '.T'} {'x'.join(map(_rule_name, rules))}"
    access = "vectors" if contiguous else "rows" if in_rows else "flat"
    # 4 KB per program: with much less, the GPU cannot start programs as fast as they end.
    size = max(4, widest * itemsize)
    warps = 8 if in_rows or itemsize > 2 else 4  # flat 16-bit programs last longer, on index arithmetic
    default = config(warps, BYTES=16, VECTORS=1) if size == 16 else config(BYTES=size, VECTORS=32 // size)
    if Rule("bins") in rules:  # narrow stores keep neighbouring lanes' loads close
        default = config(BYTES=8 if contiguous else max(4, itemsize), VECTORS=1)
    shape_class = f"{name} {type_tag(*task.buffers)} {access}={widest}"
    choice = plan.choose("gather", shape_class, CONFIGS, default, lambda choice: choice.kwargs["BYTES"] >= itemsize)
    vector = max(1, min(widest, choice.kwargs["BYTES"] // itemsize))
    block = 32 * choice.num_warps * choice.kwargs["VECTORS"]

    def on_axes(values: Sequence[Any], default: Any) -> tuple[Any, ...]:
        remaining = iter(values)
        return tuple(default if rule == SAME else next(remaining) for rule in rules)

    one_source_row = not has_codes and (counts is None or all(rule == SAME for rule in rules[:-1]))
    rows = 1 if in_rows else 2 if len(rules) > 1 and target.shape[-1] >= full and one_source_row else 0
    # A small source that many programs read should outlast the stream of stores in the cache.
    eviction = "evict_last" if target.numel >= 16 * task.source.numel and not varies else ""
    sources = on_axes(counts or [1] * len(rules), 1)
    pairs = task.reduction.kind == "max" and target.dtype in HALVES and not task.target_codes and not INTERPRETED
    how = task.reduction, search_steps, eviction, pairs and vector > 1
    spec = GatherSpec(block, vector, rows, rules, counts is not None, sources, *how)

    # Without a unit stride Triton keeps a thread's loads with its store, and converts nothing.
    strides = [strides_for(buffer, vector) if contiguous else buffer and buffer.strides for buffer in task.buffers[:2]]
    extents = [*target.shape[:-1], target.shape[-1] // vector] if in_rows else target.shape
    radix = Divisor(task.radix or 1) if has_codes else None
    arguments = (math.prod(extents), extents_of(extents), *strides, on_axes(sizes, None), radix, Bits(fill), task.scale)
    programs = ceil_div(target.numel, block * vector)
    plan.launch(gather_kernel, programs, choice.num_warps, task.buffers, arguments, spec, reach=reach)


def add_copy(plan: Plan, source: Buffer, target: Buffer, converts: bool = False) -> Buffer:
    """Copies any strides into a dense `target`, and returns it."""
    add_gather(plan, Task([SAME] * len(source.shape), source, target, SUM if converts else COPY))
    return target


def made_dense(plan: Plan, source: Buffer) -> Buffer:
    if source.is_dense and source.aligned:
        return source
    return add_copy(plan, source, plan.empty(source.shape, source.dtype))
