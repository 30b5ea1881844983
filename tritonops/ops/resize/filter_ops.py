"""Linear and cubic resizing as one linear primitive, which is also its own transpose."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.engines.axes import SAME
from tritonops.engines.filter_plan import Axis, add_resize, order_in_memory
from tritonops.engines.filter_taps import Filter
from tritonops.engines.indexing import Rule
from tritonops.engines.task import SUM, Task
from tritonops.ops.pool.pool_plan import add_windows
from tritonops.ops.resize.direct_plan import add_direct
from tritonops.runtime.buffers import Layout, compute_dtype
from tritonops.runtime.op import LinearOp, Tensors
from tritonops.runtime.plan import Plan


class Filtering(NamedTuple):
    size: tuple[int, ...]
    channels_last: bool
    factors: tuple[float, ...]  # 0 where the two sizes set the step
    cubic: bool
    antialias: bool
    align_corners: bool
    # The names of the types before and after resizing. The kernels read any type as it is.
    original_type: str
    resized_type: str
    transposed: bool = False


def resized_axes(attrs: Filtering, lengths: Sequence[int], sizes: Sequence[int], dtype: torch.dtype) -> list[Axis]:
    filter = Filter(attrs.cubic, attrs.antialias, attrs.align_corners, attrs.transposed)
    return [Axis.of(*axis, filter, dtype) for axis in zip(lengths, sizes, attrs.factors, strict=True)]


def _halves(axis: Axis) -> bool:
    """Whether it is the mean of each pair, which pooling's kernels do at the floor."""
    is_plain = not (axis.filter.cubic or axis.filter.antialias or axis.filter.align_corners)
    return is_plain and axis.step == 2 and 2 * axis.size <= axis.length < 1 << 23


class FilteredResize(LinearOp):
    Attrs = Filtering
    tags = (torch.Tag.flexible_layout,)

    def results(self, attrs: Filtering, *tensors: Any) -> Sequence[Layout]:
        dtype = getattr(torch, attrs.original_type if attrs.transposed else attrs.resized_type)
        return (super().results(attrs, *tensors)[0]._replace(dtype=dtype),)

    def build(self, plan: Plan, attrs: Filtering) -> None:
        (source,), (target,), first = plan.inputs, plan.outputs, len(plan.inputs[0].shape) - len(attrs.size)
        original, resized = (target, source) if attrs.transposed else (source, target)
        axes = resized_axes(attrs, original.shape[first:], resized.shape[first:], source.dtype)
        # As in torch, a call that keeps every size is a copy, whatever its scale factors.
        kept = [a.length == a.size and (a.step == 1 or a.size == 1 or source.shape == target.shape) for a in axes]
        changed = {first + i: axis for i, axis in enumerate(axes) if not kept[i]}
        if changed and all(map(_halves, changed.values())) and source.dtype == target.dtype != torch.uint8:
            order = order_in_memory(target)
            pairs = [Rule("window", 2, 2) if place in changed else SAME for place in order]
            task = Task(pairs, source.permute(order), target.permute(order), SUM, attrs.transposed)
            add_windows(plan, task._replace(scale=0.5 ** len(changed)))
        elif not (changed and add_direct(plan, changed, source, target)):
            add_resize(plan, changed, source, target)

    def plain(self, attrs: Filtering, *tensors: Tensor) -> Tensors:
        (x,), rank = tensors, len(attrs.size)
        name = "bicubic2d" if attrs.cubic else ("linear1d", "bilinear2d", "trilinear3d")[rank - 1]
        function = getattr(torch.ops.aten, f"_upsample_{name}_aa" if attrs.antialias else f"upsample_{name}")
        data = x.to(compute_dtype(x.dtype))
        y = function(data, attrs.size, attrs.align_corners, *(factor or None for factor in attrs.factors))
        return (y if x.is_floating_point() else y.round().clamp(0, 255),)


filtered_resize = FilteredResize("filtered_resize")
