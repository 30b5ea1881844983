"""What the stencil, reduce and gather kernels are asked to do."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tritonops.kernels.arithmetic import Reduction
from tritonops.kernels.indexing import Rule
from tritonops.plans.axes import SAME, merged
from tritonops.runtime.buffers import Buffer

COPY, SUM = Reduction("copy"), Reduction("sum")


class Task(NamedTuple):
    """Fill `target` from `source` by one rule per axis. Axes are in the target's memory order."""

    rules: Sequence[Rule]
    source: Buffer
    target: Buffer
    reduction: Reduction = COPY
    transposed: bool = False
    beside_source: Buffer | None = None  # winners' codes to read, or the Lp result for its gradient
    beside_target: Buffer | None = None  # winners' codes to write, or the Lp input for its gradient
    scale: float | None = None
    radix: int | None = None  # how many codes the axes inside this task's take up

    @property
    def buffers(self) -> tuple[Buffer | None, ...]:
        return self.source, self.beside_source, self.target, self.beside_target

    @property
    def axes(self) -> list[int]:
        """Those that the task changes."""
        return [axis for axis, rule in enumerate(self.rules) if rule != SAME]

    @property
    def fill(self) -> float:
        """What a tap in the padding reads as, so that it changes nothing."""
        if self.reduction.kind == "max":
            return -math.inf if self.source.dtype.is_floating_point else torch.iinfo(self.source.dtype).min
        return math.inf if (self.reduction.power or 0) < 0 and not self.transposed else 0

    def merged(self) -> "Task":
        """With as few axes as strides allow. A copy moves bits, and bools compare as integers."""
        rules, (source, beside_source, target, beside_target) = merged(self.rules, self.buffers)
        if self.reduction == COPY or source.dtype == torch.bool:
            source, target = source.as_bits(), target.as_bits()
        return Task(rules, source, target, self.reduction, self.transposed, beside_source, beside_target, *self[-2:])
