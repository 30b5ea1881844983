"""Launches of the stencil kernel: how many outputs a lane owns, and how wide its accesses are."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton

from tritonops.kernels.arithmetic import Reduction
from tritonops.kernels.indexing import Rule
from tritonops.kernels.stencil import StencilSpec, stencil_kernel
from tritonops.plans.axes import SAME, ceil_div, extents_of, type_tag
from tritonops.plans.patches import ProgramBuilder, make_patch
from tritonops.runtime.buffers import VECTOR_BYTES, Buffer
from tritonops.runtime.launch import Divisor, Multiple, strides_for
from tritonops.runtime.plan import Plan, config

_TILES = [
    (1, rows, cols) for rows, cols in [(1, 1), (2, 1), (4, 1), (7, 1), (1, 2), (2, 2), (4, 2), (1, 4), (4, 4), (1, 8)]
]
_TILES += [(2, 2, 1), (2, 4, 1), (2, 2, 2), (2, 4, 2)]
# DEPTH, ROWS and COLS: windows per lane along the last three pooled axes (COLS in whole vectors if planar).
# BYTES: the widest access. TRANSPOSE: unaligned rows are stored through a shuffle.
CONFIGS = [
    config(warps, DEPTH=depth, ROWS=rows, COLS=cols, BYTES=size, TRANSPOSE=transpose)
    for depth, rows, cols in _TILES
    for size in (16, 8, 4)
    for transpose in (0, 1)
    for warps in ((4, 8) if rows * cols == 1 else (4,))
]

MAX_TAPS = 32  # of overlapping windows; disjoint ones may have twice as many
MAX_VALUES = 256  # that a thread loads or stores: past this it spills


def fits_stencil(rules: Sequence[Rule], transposed: bool) -> bool:
    if any(rule.kind not in ("window", "same") for rule in rules):
        return False
    disjoint = all(rule.kernel <= rule.stride for rule in rules)
    area = math.prod(max(rule.kernel, rule.stride * transposed) for rule in rules)
    return area <= MAX_TAPS * (1 + disjoint)


class _Tile(NamedTuple):
    windows: tuple[int, ...]  # per axis and lane
    source_width: int
    target_width: int
    target_aligned: bool


def _taps(rule: Rule, cell: int, transposed: bool) -> list[tuple[int, int]]:
    """(source offset, tap number) for the output at `cell` from the lane's origin, in source order."""
    reaches = [(tap * rule.dilation - rule.before, tap) for tap in range(rule.kernel)]
    if not transposed:
        return [(cell * rule.stride + reach, tap) for reach, tap in reaches]
    return [
        ((cell - reach) // rule.stride, tap) for reach, tap in reversed(reaches) if (cell - reach) % rule.stride == 0
    ]


@functools.lru_cache(1024)
def _spec(
    block: int, rules: tuple[Rule, ...], tile: _Tile, reduction: Reduction, transposed: bool, fill: float
) -> StencilSpec:
    split = rules[-1] != SAME
    source_step, target_step = (
        list(tile.windows),
        [count * rule.stride for count, rule in zip(tile.windows, rules, strict=True)],
    )
    if not transposed:
        source_step, target_step = target_step, source_step
    taps = [
        [_taps(rule, cell, transposed) for cell in range(count)] for rule, count in zip(rules, target_step, strict=True)
    ]
    windows = [[[offset for offset, _ in cell] for cell in axis] for axis in taps]
    checked = [rule != SAME or count > 1 for rule, count in zip(rules, tile.windows, strict=True)]
    cells = [range(count) for count in target_step]
    if not split:
        source_step[-1] = target_step[-1] = tile.target_width
    source = make_patch(
        [sorted(set().union(*axis)) for axis in windows], source_step, tile.source_width, split, checked
    )
    target = make_patch(cells, target_step, tile.target_width, split, checked)

    radices = [
        math.prod(rule.kernel for rule in rules[axis + 1 :]) * (rules[axis] != SAME) for axis in range(len(rules))
    ]
    builder = ProgramBuilder(len(source.cells))
    extras: dict[str, Any] = {}
    if reduction.kind == "unpool":
        index = {cell: i for i, cell in enumerate(source.cells)}
        extras["terms"] = tuple(
            tuple(
                (
                    index[tuple(offset for offset, _ in term)],
                    sum(tap * radix for (_, tap), radix in zip(term, radices, strict=True)),
                )
                for term in itertools.product(*cell)
            )
            for cell in itertools.product(*taps)
        )
        results = []
    else:
        results = builder.reduce_box(source.cells, windows)
    if reduction.kind == "max":

        def tag(cell: Sequence[int]) -> int:
            return sum(
                offset // rule.dilation * radix for offset, rule, radix in zip(cell, rules, radices, strict=True)
            )

        extras["source_tags"] = tuple(map(tag, source.cells))
        extras["target_tags"] = tuple(tag([window[0] for window in cell]) for cell in itertools.product(*windows))
        extras["guards"] = tuple(builder.guards)
    return StencilSpec(block, reduction, transposed, rules, fill, source, target, builder.program(results), **extras)


class _Geometry(NamedTuple):
    """All that a tile depends on. Sizes are not here, so new sizes compile nothing."""

    rules: tuple[Rule, ...]
    transposed: bool
    itemsize: int
    vector: int  # of the unpooled rows; of the result, if the last axis is not pooled
    pooled_aligned: bool  # the pooled rows allow the matching vector

    def tile(self, choice: triton.Config) -> _Tile:
        sizes, last = choice.kwargs, self.rules[-1]
        vector = max(1, min(self.vector, sizes["BYTES"] // self.itemsize))
        windows = [1] * len(self.rules)
        column = max(axis for axis, rule in enumerate(self.rules) if rule != SAME)
        windows[column] = sizes["COLS"]
        if column > 0:
            windows[column - 1] = sizes["ROWS"]
        if column > 1:
            windows[column - 2] = sizes["DEPTH"]
        if last == SAME:
            return _Tile(tuple(windows), vector, vector, True)
        per_vector = vector // math.gcd(vector, last.stride)
        windows[-1] *= per_vector
        pooled = per_vector if self.pooled_aligned else 1
        source, target = (pooled, vector) if self.transposed else (vector, pooled)
        stored = windows[-1] * (last.stride if self.transposed else 1)
        if sizes["TRANSPOSE"] and target == 1 and stored % 2 == 0:
            return _Tile(tuple(windows), source, stored & -stored, False)
        return _Tile(tuple(windows), source, target, True)

    def values(self, tile: _Tile) -> int:
        """How many unpooled elements one thread handles."""
        spans = (
            (count - 1) * rule.stride + max(rule.kernel, rule.stride)
            for count, rule in zip(tile.windows, self.rules, strict=True)
        )
        return math.prod(spans) * (tile.source_width if self.rules[-1] == SAME else 1)

    def fits(self, choice: triton.Config) -> bool:
        tile, sizes = self.tile(choice), choice.kwargs
        overlapping = any(rule.kernel > rule.stride for rule in self.rules)
        pooled, taps = [rule for rule in self.rules if rule != SAME], math.prod(rule.kernel for rule in self.rules)
        useful = (
            (not sizes["TRANSPOSE"] or not tile.target_aligned)
            and (sizes["BYTES"] == VECTOR_BYTES or self.vector * self.itemsize > sizes["BYTES"])
            and (sizes["BYTES"] > 4 or (taps > 9 and self.rules[-1] == SAME and self.values(tile) > MAX_VALUES // 3))
            and (sizes["COLS"] < 8 or max(rule.kernel for rule in self.rules) > 5)
            and (sizes["DEPTH"] == 1 or (overlapping and len(pooled) == 3))
            and (sizes["ROWS"] == 1 or len(pooled) > 1 or (self.rules[-1] != SAME and sizes["ROWS"] < 7))
            and (overlapping or sizes["ROWS"] < 7 and (sizes["COLS"] == 1 or self.vector * self.itemsize < 8))
            and (
                sizes["COLS"] == 1
                or self.rules[-1] == SAME
                or self.vector * self.itemsize * sizes["COLS"] <= 32
                and sizes["BYTES"] == 16
            )
        )
        # Triton's compile time grows with the cube of the number of accesses.
        accesses = self.values(tile) // max(tile.source_width, tile.target_width * tile.target_aligned)
        return useful and accesses <= 64 and self.values(tile) <= (MAX_VALUES if overlapping else MAX_VALUES // 4)

    def rule_of_thumb(self, carries_codes: bool) -> triton.Config:
        """Enough windows per lane to share halos and keep loads in flight, within the registers."""
        pooled = [rule for rule in self.rules if rule != SAME]
        overlapping = any(rule.kernel > rule.stride for rule in pooled)
        planar = self.rules[-1] != SAME
        if not overlapping:
            shapes = [(1, 1)] if self.vector * self.itemsize >= 8 else [(4, 1), (2, 1), (1, 1)]
        elif len(pooled) == 1:
            shapes = [(1, 8), (1, 4), (1, 2), (1, 1)][(0 if pooled[0].kernel > 5 else 1) :]
            if planar:
                shapes = [(1, 1)] if self.vector >= 4 else [(2, 4 // self.vector), (1, 1)]
        else:
            shapes = [(4, 1), (2, 1), (1, 1)] if planar else [(4, 2), (2, 2), (2, 1), (1, 1)]
        budget = MAX_VALUES // 2 if carries_codes else MAX_VALUES * 3 // 4
        for rows, cols in shapes:
            for size in (16, 8):
                choice = config(DEPTH=1, ROWS=rows, COLS=cols, BYTES=size, TRANSPOSE=0)
                if self.values(self.tile(choice)) <= budget:
                    return choice
        return choice


def add_stencil(
    plan: Plan,
    rules: Sequence[Rule],
    buffers: Sequence[Any],  # source, beside_source, target, beside_target
    reduction: Reduction,
    transposed: bool,
    fill: float = 0,
    radix: int | None = None,
    scale: float | None = None,
) -> None:
    source, target = buffers[0], buffers[2]
    itemsize = max(buffer.dtype.itemsize for buffer in buffers if buffer is not None)
    sources, targets = ([buffer for buffer in side if buffer is not None] for side in (buffers[:2], buffers[2:]))
    if rules[-1] == SAME:
        vector, pooled_aligned = min(target.vector, VECTOR_BYTES // itemsize), True
    else:
        unpooled, pooled = (targets, sources) if transposed else (sources, targets)
        vector = max(1, min(VECTOR_BYTES // itemsize, *(buffer.vector for buffer in unpooled)))
        pooled_aligned = max(1, min(buffer.vector for buffer in pooled)) >= vector // math.gcd(vector, rules[-1].stride)
    geometry = _Geometry(tuple(rules), transposed, itemsize, vector, pooled_aligned)

    window = "x".join("-" if rule == SAME else f"{rule.kernel}/{rule.stride}" for rule in rules)
    name = f"{'lp' if reduction.power or reduction.root else reduction.kind}{'.T' * transposed}"
    shape_class = f"{name} {window} {type_tag(*buffers)} vector={vector}{'' if pooled_aligned else ' ragged'}"
    choice = plan.choose(
        "stencil", shape_class, CONFIGS, geometry.rule_of_thumb(len(sources + targets) > 2), geometry.fits
    )
    tile = geometry.tile(choice)
    spec = _spec(32 * choice.num_warps, geometry.rules, tile, reduction, transposed, fill)

    def sizes(buffer: Buffer, width: int) -> tuple[Any, ...]:
        return (*buffer.shape[:-1], Multiple(buffer.shape[-1], width))

    target_width = tile.target_width if tile.target_aligned else 1
    strides = [strides_for(buffer, tile.source_width) for buffer in buffers[:2]]
    strides += [strides_for(buffer, target_width) for buffer in buffers[2:]]
    counts = [ceil_div(size, step) for size, step in zip(target.shape, spec.target.step, strict=True)]
    lanes = math.prod(counts)
    arguments = (
        lanes,
        extents_of(counts),
        sizes(source, tile.source_width),
        sizes(target, target_width),
        tuple(strides),
    )
    reach = max(step * count for step, count in zip(spec.source.step, counts, strict=True)) + (radix or 1) * MAX_VALUES
    programs = ceil_div(lanes, spec.block)
    plan.launch(
        stencil_kernel,
        programs,
        choice.num_warps,
        buffers,
        (*arguments, radix and Divisor(radix), scale),
        spec,
        reach=reach,
    )
