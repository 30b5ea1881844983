"""Launches of the stencil kernel: how many outputs a lane owns, and how wide its accesses are."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton

from tritonops.engines.arithmetic import Reduction
from tritonops.engines.axes import SAME, ceil_div, extent_of, extents_of, type_tag
from tritonops.engines.indexing import Rule
from tritonops.engines.stencil_kernel import StencilSpec, stencil_kernel
from tritonops.engines.stencil_spec import Tile, make_spec
from tritonops.engines.task import Task
from tritonops.runtime.buffers import HALVES, VECTOR_BYTES
from tritonops.runtime.launch import Divisor, Multiple, strides_for
from tritonops.runtime.plan import Plan, config

_TILES = [(1, 1), (2, 1), (4, 1), (7, 1), (1, 2), (2, 2), (4, 2), (1, 4), (2, 4), (4, 4), (1, 8)]
# ROWS and COLS: windows per lane along the last two pooled axes (COLS in whole vectors if planar).
# BYTES: the widest access. TRANSPOSE: unaligned rows are stored through a shuffle.
CONFIGS = [
    config(warps, ROWS=rows, COLS=cols, BYTES=size, TRANSPOSE=transpose)
    for rows, cols in _TILES
    for size, transpose in ((16, 0), (8, 0), (16, 1))
    for warps in ((4, 8) if rows * cols == 1 else (4,))
]
CONFIGS += [config(ROWS=4, COLS=cols, BYTES=4, TRANSPOSE=0) for cols in (2, 4)]

MAX_TAPS = 32  # of overlapping windows; disjoint ones may have twice as many
MAX_STRIDED = 8  # taps on an axis with a stride. Longer ones tend to follow the image's size, and so vary
MAX_VALUES = 256  # that a thread loads or stores: past this it spills


def fits_stencil(rules: Sequence[Rule], transposed: bool) -> bool:
    if any(rule.kind not in ("window", "same") for rule in rules):
        return False
    if any(rule.stride > 1 and rule.kernel > MAX_STRIDED for rule in rules):
        return False
    disjoint = all(rule.kernel <= rule.stride for rule in rules)
    area = math.prod(max(rule.kernel, rule.stride * transposed) for rule in rules)
    return area <= MAX_TAPS * (1 + disjoint)


def compile_seconds(accesses: int, *specs: StencilSpec) -> float:
    """Roughly. Triton 3.6 walks the whole kernel once per operation for every load and store."""
    steps = sum(len(spec.program.steps) + sum(map(len, spec.terms)) for spec in specs)
    return accesses * (12 * accesses + 3 * steps) ** 2 / 1e8


class Geometry(NamedTuple):
    """All that a tile depends on. Sizes are not here, so new sizes compile nothing."""

    rules: tuple[Rule, ...]
    reduction: Reduction
    transposed: bool
    sources: int  # tensors on each side
    targets: int
    itemsize: int
    vector: int  # of the unpooled rows; of the result, if the last axis is not pooled
    pooled_aligned: bool  # the pooled rows allow the matching vector

    def tile(self, choice: triton.Config) -> Tile:
        sizes, last = choice.kwargs, self.rules[-1]
        vector = max(1, min(self.vector, sizes["BYTES"] // self.itemsize))
        windows = [1] * len(self.rules)
        column = max(axis for axis, rule in enumerate(self.rules) if rule != SAME)
        windows[column] = sizes["COLS"]
        if column > 0:
            windows[column - 1] = sizes["ROWS"]
        if last == SAME:
            return Tile(tuple(windows), vector, vector, True)
        per_vector = vector // math.gcd(vector, last.stride)
        windows[-1] *= per_vector
        pooled = per_vector if self.pooled_aligned else 1
        source, target = (pooled, vector) if self.transposed else (vector, pooled)
        stored = windows[-1] * (last.stride if self.transposed else 1)
        if sizes["TRANSPOSE"] and target == 1 and stored % 2 == 0:
            return Tile(tuple(windows), source, stored & -stored, False)
        return Tile(tuple(windows), source, target, True)

    def values(self, tile: Tile) -> int:
        """How many unpooled elements one thread handles."""
        spans = (
            min((count - 1) * rule.stride + max(extent_of(rule), rule.stride), count * max(rule.kernel, rule.stride))
            for count, rule in zip(tile.windows, self.rules, strict=True)
        )
        return math.prod(spans) * (tile.source_width if self.rules[-1] == SAME else 1)

    def compile_seconds(self, tile: Tile) -> float:
        spec = make_spec(128, self.rules, tile, self.reduction, self.transposed, 0)
        return compile_seconds(len(spec.source.widths) * self.sources + len(spec.target.widths) * self.targets, spec)

    def fits(self, choice: triton.Config) -> bool:
        tile, rows, cols, size = self.tile(choice), *(choice.kwargs[name] for name in ("ROWS", "COLS", "BYTES"))
        pooled, planar = [rule for rule in self.rules if rule != SAME], self.rules[-1] != SAME
        overlapping, row_bytes = any(rule.kernel > rule.stride for rule in pooled), self.vector * self.itemsize
        pointless = (
            choice.kwargs["TRANSPOSE"] and tile.target_aligned,
            VECTOR_BYTES > size >= row_bytes,
            size == 4 and (planar or math.prod(rule.kernel for rule in pooled) <= 9),
            cols == 8 and max(rule.kernel for rule in pooled) <= 5,
            rows > 1 and len(pooled) == 1 and (not planar or rows == 7),
            not overlapping and (rows == 7 or (cols > 1 and row_bytes >= 8)),
            cols > 1 and planar and (row_bytes * cols > 32 or size < VECTOR_BYTES),
        )
        most = MAX_VALUES if overlapping else MAX_VALUES // 4
        return not any(pointless) and self.values(tile) <= most and self.compile_seconds(tile) <= 3


@functools.lru_cache(1024)
def _rule_of_thumb(geometry: Geometry) -> triton.Config:
    """Enough windows per lane to share halos and keep loads in flight, within the registers."""
    pooled = [rule for rule in geometry.rules if rule != SAME]
    planar, row_bytes = geometry.rules[-1] != SAME, geometry.vector * geometry.itemsize
    halo = max(rule.kernel / rule.stride for rule in pooled)
    compares = geometry.reduction.kind in ("max", "unpool")
    taps = 0 if geometry.transposed else math.prod(rule.kernel for rule in pooled)  # that one output loads
    # (ROWS, COLS, BYTES), best first
    if halo <= 1 and taps > (2 if len(pooled) == 3 else 9) and (row_bytes < 8 or taps > MAX_TAPS):
        tiles = [(1, 1, 16 if row_bytes < 16 else 8)]  # one window has loads enough
    elif planar and row_bytes < 8:  # scalar accesses: rows keep enough of them in flight
        wide = halo >= 2 and not (compares and len(pooled) > 1)
        rows = 8 // max(geometry.itemsize, 2) if geometry.transposed else 4
        tiles = [(4, 2, 16)] * wide + [(rows, 1, 16), (2, 1, 16)]
        tiles = [(2, 4, 16), (1, 4, 16)] if len(pooled) == 1 and halo > 5 else tiles
    elif halo < 2:
        half = not geometry.transposed and (not geometry.pooled_aligned if planar else halo > 1)
        tiles = [(4, 1, 16), (2, 1, 16)] if row_bytes < 8 else [(1, 1, 8 if half else 16)]
        tiles = [(2, 1, 16)] if planar and row_bytes == 8 and 0 < taps <= 4 else tiles
    elif len(pooled) == 1:
        long = halo > 5 and geometry.reduction.kind != "unpool"
        tiles = [(1, 1, 16)] if planar else [(1, 8, 8), (1, 4, 8)] if long else [(1, 4, 16), (1, 4, 8), (1, 2, 8)]
    elif planar:
        tiles = [(4, 1, 16), (4, 1, 8), (2, 1, 16), (2, 1, 8)]
    else:
        tiles = [(4, 2, 16)] * (not compares) + [(4, 4, 4)] * (halo > 3) + [(4, 2, 8), (2, 2, 8), (2, 1, 8)]
    for rows, cols, size in (*tiles, (1, 1, 16), (1, 1, 8)):
        transpose = int(planar and size == 16 and row_bytes < 8)
        warps = 8 if rows == cols == 1 and taps <= MAX_TAPS else 4
        choice = config(warps, ROWS=rows, COLS=cols, BYTES=size, TRANSPOSE=transpose)
        tile = geometry.tile(choice)
        if geometry.values(tile) <= MAX_VALUES * 3 // 4 and geometry.compile_seconds(tile) <= 1.5:
            break
    return choice


def geometry_of(task: Task) -> Geometry:
    rules = tuple(task.rules)
    sides = (*task.buffers[:2], task.lp_result), (*task.buffers[2:], task.lp_input)
    sources, targets = (list(filter(None, side)) for side in sides)
    itemsize = max(buffer.dtype.itemsize for buffer in sources + targets)
    if rules[-1] == SAME:
        vector, aligned = min(task.target.vector, VECTOR_BYTES // itemsize), True
    else:
        unpooled, pooled = (targets, sources) if task.transposed else (sources, targets)
        vector = max(1, min(VECTOR_BYTES // itemsize, *(buffer.vector for buffer in unpooled)))
        aligned = max(1, min(buffer.vector for buffer in pooled)) >= vector // math.gcd(vector, rules[-1].stride)
    return Geometry(rules, task.reduction, task.transposed, len(sources), len(targets), itemsize, vector, aligned)


def shape_class_of(task: Task, geometry: Geometry) -> str:
    rules, reduction = task.rules, task.reduction
    window = "x".join("-" if rule == SAME else f"{rule.kernel}/{rule.stride}" for rule in rules)
    window += " dilated" * any(rule.dilation > 1 for rule in rules)
    name = f"{'lp' if reduction.power or reduction.root else reduction.kind}{'.T' * task.transposed} {window}"
    types = type_tag(*task.buffers, task.lp_result, task.lp_input)
    return f"{name} {types} vector={geometry.vector}{' ragged' * (not geometry.pooled_aligned)}"


def accesses_of(task: Task, tile: Tile) -> tuple[list[Any], tuple[Any, ...]]:
    """(the sizes of the source and the target, the strides of all six tensors), with the tile's alignments."""
    widths = tile.source_width, tile.target_width if tile.target_aligned else 1
    buffers = *task.buffers, task.lp_result, task.lp_input
    sizes = [
        (*b.shape[:-1], Multiple(b.shape[-1], width))
        for b, width in zip((task.source, task.target), widths, strict=True)
    ]
    return sizes, tuple(
        strides_for(buffer, widths[side]) for buffer, side in zip(buffers, (0, 0, 1, 1, 0, 1), strict=True)
    )


def add_stencil(plan: Plan, task: Task) -> None:
    geometry, (rules, source, target, reduction, transposed) = geometry_of(task), task[:5]
    choice = plan.choose("stencil", shape_class_of(task, geometry), CONFIGS, _rule_of_thumb(geometry), geometry.fits)
    tile, buffers = geometry.tile(choice), (*task.buffers, task.lp_result, task.lp_input)
    spec = make_spec(32 * choice.num_warps, geometry.rules, tile, reduction, transposed, task.fill)
    sizes, strides = accesses_of(task, tile)
    counts = [ceil_div(size, step) for size, step in zip(target.shape, spec.target.step, strict=True)]
    lanes, radix = math.prod(counts), task.radix and Divisor(task.radix)
    reverse_order = len(plan.steps) % 2  # each pass starts where the last one ended
    arguments = (lanes, extents_of(counts), *sizes, strides, radix, task.scale, task.run_time_p, reverse_order)
    reach = max(map(operator.mul, spec.source.step, counts)) + (task.radix or 1) * MAX_VALUES
    # Triton 3.9's assembler makes a small planar maximum's loads wait for each other, to save five registers.
    is_tight = reduction.kind == "max" and rules[-1].kernel > rules[-1].stride and len(spec.source.cells) <= 40
    options = {
        "reach": reach,
        "registers": 64 if is_tight and not task.target_codes and source.dtype in HALVES else None,
    }
    plan.launch(stencil_kernel, ceil_div(lanes, spec.block), choice.num_warps, buffers, arguments, spec, **options)
