"""From a tile of windows to the loads, steps and stores that the stencil kernel unrolls."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tritonops.engines.arithmetic import Reduction
from tritonops.engines.axes import SAME
from tritonops.engines.indexing import Rule
from tritonops.engines.patch_plan import ProgramBuilder, make_patch
from tritonops.engines.stencil_kernel import StencilSpec


class Tile(NamedTuple):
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
def make_spec(
    block: int, rules: tuple[Rule, ...], tile: Tile, reduction: Reduction, transposed: bool, fill: float
) -> StencilSpec:
    split = rules[-1] != SAME
    source_step = list(tile.windows)
    target_step = [count * rule.stride for count, rule in zip(tile.windows, rules, strict=True)]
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
