"""Linear and cubic resizing as one linear primitive, which is also its own transpose."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.ops.resize.filter_plan import Axis, add_resize
from tritonops.ops.resize.filter_taps import Filter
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
        add_resize(plan, {first + i: axis for i, axis in enumerate(axes) if not kept[i]}, source, target)

    def plain(self, attrs: Filtering, *tensors: Tensor) -> Tensors:
        (x,), rank = tensors, len(attrs.size)
        name = "bicubic2d" if attrs.cubic else ("linear1d", "bilinear2d", "trilinear3d")[rank - 1]
        function = getattr(torch.ops.aten, f"_upsample_{name}_aa" if attrs.antialias else f"upsample_{name}")
        data = x.to(compute_dtype(x.dtype))
        y = function(data, attrs.size, attrs.align_corners, *(factor or None for factor in attrs.factors))
        return (y if x.is_floating_point() else y.round().clamp(0, 255),)


filtered_resize = FilteredResize("filtered_resize")
