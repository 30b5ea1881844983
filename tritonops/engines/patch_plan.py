"""Building the register patches and straight-line programs that `patch_kernels` runs."""

import itertools
from collections.abc import Sequence

from tritonops.engines.patch_kernels import Patch, Program


def make_patch(
    offsets: Sequence[Sequence[int]], step: Sequence[int], width: int, split: bool, checked: Sequence[bool]
) -> Patch:
    """The patch that covers a box of offsets with aligned runs of at most `width` elements."""
    runs = [(0, width)]
    if split:
        runs = []
        for _, group in itertools.groupby(offsets[-1], lambda offset: offset // width):
            needed = list(group)
            size = 1 << (needed[0] ^ needed[-1]).bit_length()  # a halo takes a narrow load
            runs.append((needed[0] - needed[0] % size, size))
    rows = list(itertools.product(*offsets[:-1]))
    return Patch(
        step=tuple(step),
        corners=tuple((*row, start) for row in rows for start, _ in runs),
        widths=tuple(size for _ in rows for _, size in runs),
        cells=tuple((*row, start + i) for row in rows for start, size in runs for i in range(size if split else 1)),
        checked=tuple(checked),
        split=split,
    )


class ProgramBuilder:
    """Reduces windows of a patch so that overlapping ones share their partial results.

    Operands keep their order, which max pooling's rule for ties needs.
    """

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self._steps: dict[tuple[int, int], int] = {}
        self.guards: list[tuple[int, int]] = []  # see StencilSpec

    def _combine(self, first: int, second: int, guard: tuple[int, int]) -> int:
        if (first, second) not in self._steps:
            self._steps[first, second] = self._inputs + len(self._steps)
            self.guards.append(guard)
        return self._steps[first, second]

    def reduce(self, values: dict[int, int], windows: Sequence[Sequence[int]], axis: int = 0) -> list[int]:
        """One value per window, or -1 for an empty one. `values` maps an offset to its value.

        Windows that hold a common pivot are folded outwards from it (van Herk's method), so n
        windows of k taps take about k + 2n steps, with no subtraction to spread an inf.
        """
        pivots: set[int] = set()
        results = []
        for number, window in enumerate(windows):
            if not window or values[window[0]] < 0:
                results.append(-1)
                continue
            if pivots.isdisjoint(window):
                pivots.add(max(later[0] for later in windows[number:] if later and later[0] in window))
            pivot = next(i for i, offset in enumerate(window) if offset in pivots)
            result = values[window[pivot]]
            for i in range(pivot + 1, len(window)):
                result = self._combine(result, values[window[i]], (axis, window[i - 1]))
            if pivot:
                head = values[window[pivot - 1]]
                for offset in reversed(window[: pivot - 1]):
                    head = self._combine(values[offset], head, (axis, offset))
                result = self._combine(head, result, (axis, window[pivot - 1]))
            results.append(result)
        return results

    def reduce_box(self, cells: Sequence[tuple[int, ...]], windows: Sequence[Sequence[Sequence[int]]]) -> list[int]:
        """The same over every axis, innermost first. Results are in row-major order."""
        values = {cell: i for i, cell in enumerate(cells)}
        for axis in reversed(range(len(windows))):
            lines: dict[tuple[tuple[int, ...], tuple[int, ...]], dict[int, int]] = {}
            for cell, value in values.items():
                lines.setdefault((cell[:axis], cell[axis + 1 :]), {})[cell[axis]] = value
            values = {
                (*outer, i, *inner): value
                for (outer, inner), line in lines.items()
                for i, value in enumerate(self.reduce(line, windows[axis], axis))
            }
        return [values[cell] for cell in sorted(values)]

    def program(self, results: Sequence[int]) -> Program:
        return Program(tuple(self._steps), tuple(results))
