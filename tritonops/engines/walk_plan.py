"""Launches of the walk kernel."""

import functools
import math
from dataclasses import replace

import triton

from tritonops.engines.axes import SAME, ceil_div, extents_of
from tritonops.engines.indexing import Rule
from tritonops.engines.stencil_plan import Geometry, accesses_of, compile_seconds, geometry_of, shape_class_of
from tritonops.engines.stencil_spec import Tile, make_spec
from tritonops.engines.task import Task
from tritonops.engines.walk_kernel import WalkSpec, walk_kernel
from tritonops.runtime.buffers import VECTOR_BYTES
from tritonops.runtime.launch import Divisor
from tritonops.runtime.plan import Plan, config

# As the stencil's; ROWS are those of one step.
CONFIGS = [
    config(2, ROWS=rows, COLS=cols, BYTES=size, TRANSPOSE=0)
    for rows in (4, 2, 8)
    for cols in (4, 2, 1)
    for size in (16, 8, 4)
    if rows * cols <= 16 or size == 16
]
_MOST_TAPS = 16  # per axis
_MOST_REGISTERS = 176  # for held rows
_ENOUGH_THREADS = 1 << 17


@functools.lru_cache(1024)
def _spec_of(geometry: Geometry, tile: Tile, block: int) -> WalkSpec:
    rules, reduction, transposed = geometry[:3]
    axis = next(axis for axis, rule in enumerate(rules) if rule != SAME)
    walked, rows = rules[axis], tile.windows[axis]
    lead = ceil_div(walked.kernel - 1, rows)
    # A step's last new row is the last that the results of `lead` steps earlier read.
    ahead = (walked.before if transposed else walked.kernel - 1 - walked.before) - lead * rows
    shifted = Rule("window", before=ahead if transposed else -ahead)
    across = make_spec(block, (*rules[:axis], shifted, *rules[axis + 1 :]), tile, reduction, transposed, 0)
    others = tuple(
        walked if place == axis else rule if rule == SAME else Rule("window") for place, rule in enumerate(rules)
    )
    width = tile.target_width if rules[-1] == SAME else 1
    down = make_spec(block, others, Tile(tile.windows, width, width, True), reduction, transposed, 0)
    return WalkSpec(across, down, across.target, axis, lead)


def _fits(geometry: Geometry, choice: triton.Config) -> bool:
    tile, size, planar = geometry.tile(choice), choice.kwargs["BYTES"], geometry.rules[-1] != SAME
    row_bytes = geometry.vector * geometry.itemsize
    if VECTOR_BYTES > size >= row_bytes or (planar and size < VECTOR_BYTES and choice.kwargs["COLS"] > 1):
        return False
    if not 4 <= math.prod(tile.windows) * (1 if planar else tile.source_width) <= 32:  # results per step
        return False
    each = (1 if planar else tile.source_width) * max(geometry.itemsize // 4, 1)
    kernel, rows = next((r.kernel, n) for r, n in zip(geometry.rules, tile.windows, strict=True) if r != SAME)
    if (kernel - 1 + rows) * math.prod(tile.windows) // rows * each > _MOST_REGISTERS:
        return False
    spec = _spec_of(geometry, tile, 32 * choice.num_warps)
    accesses = len(spec.across.source.widths) + len(spec.target.widths)
    return compile_seconds(accesses, spec.across, spec.down) <= 2


@functools.lru_cache(1024)
def _rule_of_thumb(geometry: Geometry) -> triton.Config | None:
    return next((choice for choice in CONFIGS if _fits(geometry, choice)), None)


def _channels_in_rows(task: Task) -> Task:
    """A few channels make poor vectors, so a sum takes them into the width, as a dilation."""
    rules, source, target, reduction = task[:4]
    width, channels = len(rules) - 2, source.shape[-1]
    is_plain = not reduction.mean and rules[-1] == SAME and channels < 4
    if not (is_plain and source.can_merge(width) and target.can_merge(width)):
        return task
    rule = replace(rules[width], dilation=rules[width].dilation * channels, before=rules[width].before * channels)
    return task._replace(rules=[*rules[:width], rule], source=source.merge(width), target=target.merge(width))


def add_walk(plan: Plan, task: Task) -> bool:
    """Sums over 2-D windows with no stride. Returns whether it applies.

    Maxima and longer windows hold so many registers that two passes are as fast.
    """
    rules = [task.rules[axis] for axis in task.axes]
    slides = all(
        rule.kind == "window" and rule.stride == rule.dilation == 1 and rule.kernel <= _MOST_TAPS for rule in rules
    )
    if not (slides and len(rules) == 2 and task.reduction.kind == "sum" and not task.reduction.power):
        return False
    geometry = geometry_of(task := _channels_in_rows(task))
    fits = functools.partial(_fits, geometry)
    if (default := _rule_of_thumb(geometry)) is None:
        return False
    choice = plan.choose("walk", shape_class_of(task, geometry), CONFIGS, default, fits)
    tile, block = geometry.tile(choice), 32 * choice.num_warps
    spec = _spec_of(geometry, tile, block)
    counts = [ceil_div(size, step) for size, step in zip(task.target.shape, spec.target.step, strict=True)]
    steps, counts[spec.axis], rows = counts[spec.axis], 1, tile.windows[spec.axis]
    lanes = math.prod(counts)
    # Each strip repeats `lead` steps, so they are cut only to fill the GPU.
    strip = ceil_div(steps, max(1, min(ceil_div(_ENOUGH_THREADS, lanes), steps // (2 * spec.lead or 1))))
    strips = ceil_div(steps, strip)
    padding = min(spec.lead, max(0, -spec.across.source.cells[0][spec.axis]) // rows)
    sizes, strides = accesses_of(task, tile)
    arguments = lanes, extents_of(counts), Divisor(strips), (strip, steps, padding), *sizes, strides[:3:2], task.scale
    plan.launch(walk_kernel, strips * ceil_div(lanes, block), choice.num_warps, task.buffers[::2], arguments, spec)
    return True
