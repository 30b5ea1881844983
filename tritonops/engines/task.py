"""What the stencil, reduce and gather kernels are asked to do."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tritonops.engines.arithmetic import Reduction
from tritonops.engines.axes import SAME, merged
from tritonops.engines.indexing import Rule
from tritonops.runtime.buffers import Buffer

COPY, SUM = Reduction("copy"), Reduction("sum")


class Task(NamedTuple):
    """Fill `target` from `source` by one rule per axis. Axes are in the target's memory order."""

    rules: Sequence[Rule]
    source: Buffer
    target: Buffer
    reduction: Reduction = COPY
    transposed: bool = False
    source_codes: Buffer | None = None  # max pooling's winners, to read
    target_codes: Buffer | None = None  # and to write
    scale: float | None = None
    radix: int | None = None  # how many codes the axes inside this task's take up
    p: float = 2.0  # of the reduction's power and root
    lp_result: Buffer | None = None  # for Lp pooling's gradient: shaped as the source
    lp_input: Buffer | None = None  # and as the target

    @property
    def buffers(self) -> tuple[Buffer | None, ...]:
        return self.source, self.source_codes, self.target, self.target_codes

    @property
    def sides(self) -> tuple[Buffer, Buffer]:
        """(unpooled, pooled), whichever way the task goes."""
        return (self.target, self.source) if self.transposed else (self.source, self.target)

    @property
    def run_time_p(self) -> float | None:
        return self.p if self.p != 2 and (self.reduction.power or self.reduction.root) else None

    @property
    def axes(self) -> list[int]:
        """Those that the task changes."""
        return [axis for axis, rule in enumerate(self.rules) if rule != SAME]

    @property
    def fill(self) -> float:
        """What a tap in the padding reads as, so that it changes nothing."""
        if self.reduction.kind == "max":
            return -math.inf if self.source.dtype.is_floating_point else torch.iinfo(self.source.dtype).min
        return math.inf if self.reduction.power and self.p < 0 and not self.transposed else 0

    def merged(self) -> "Task":
        """With as few axes as strides allow. A copy moves bits, and bools compare as integers."""
        names = "source", "source_codes", "target", "target_codes", "lp_result", "lp_input"
        rules, buffers = merged(self.rules, [getattr(self, name) for name in names])
        task = self._replace(rules=rules, **dict(zip(names, buffers, strict=True)))
        if self.reduction == COPY or self.source.dtype == torch.bool:
            return task._replace(source=task.source.as_bits(), target=task.target.as_bits())
        return task
