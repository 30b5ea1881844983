"""Launches of the resizing cross entropy."""

import dataclasses
import math
from typing import NamedTuple

from tritonops.engines.axes import ceil_div, extents_of, type_tag
from tritonops.engines.filter_plan import Axis, add_tables
from tritonops.engines.filter_taps import Filter
from tritonops.engines.gather_plan import made_dense
from tritonops.engines.restage import add_restage, flat_image
from tritonops.ops.resize.loss_kernels import LossSpec, loss_gradient_kernel, loss_kernel, loss_total_kernel
from tritonops.runtime.buffers import Buffer, compute_dtype, dense_strides
from tritonops.runtime.launch import Bits
from tritonops.runtime.plan import Plan, config

# A lane takes at most ROWS labels of a column, and CLASSES classes, at once.
CONFIGS = [config(ROWS=rows, CLASSES=classes) for rows in (8, 4, 2) for classes in (8, 4)]
_LONGEST_STRIP, _ENOUGH_LANES = 16, 1 << 17


class Loss(NamedTuple):
    ignore_index: int
    reduction: str
    smoothing: float
    align_corners: bool
    weighted: bool
    channels_last: bool


def cells_of(axis: Axis) -> Axis:
    """An axis whose transposed windows start where the cells do: from cell -1 to an empty one past the end."""
    return axis._replace(length=axis.length + 2, size=axis.size + 1)


def _as_volume(buffer: Buffer, leading: int, rank: int) -> Buffer:
    shape, strides = buffer.shape, buffer.strides
    if rank == 3:
        return buffer
    return buffer.view((*shape[:leading], 1, *shape[leading:]), (*strides[:leading], 0, *strides[leading:]))


class _Launches:
    """What both directions share."""

    def __init__(self, plan: Plan, attrs: Loss) -> None:
        logits, labels, weights = plan.inputs[:3]
        self.rank, self.classes = len(labels.shape) - 1, logits.shape[1]
        self.logits, self.labels = _as_volume(logits, 2, self.rank), _as_volume(labels, 1, self.rank)
        self.weights = made_dense(plan, weights) if attrs.weighted else None
        filter, real = Filter(False, False, attrs.align_corners, True), compute_dtype(logits.dtype)
        sizes = zip(self.logits.shape[2:], self.labels.shape[1:], strict=True)
        axes = [Axis.of(length, size, 0, filter, real) for length, size in sizes]
        # A window of no results is one cell wide.
        self.most = tuple(1 if axis.length == axis.size else axis.taps(0) for axis in axes)
        tables, maps = add_tables(plan, [(cells_of(axis), 1, 1, 1) for axis in axes], labels.numel)
        self.starts, self.axes = tables[0], tuple(maps)
        self.rule = self.classes, Bits(attrs.ignore_index), attrs.smoothing
        self.label_strides = self.labels.strides, dense_strides(self.labels.shape, False)

        name = f"{plan.name.partition('::')[2]} {type_tag(logits)} last={attrs.channels_last}"
        name += f" rows={min(self.most[1], 8)} classes={min(self.classes, 64).bit_length()}"
        choice = plan.choose("loss", name, CONFIGS, config(ROWS=4, CLASSES=8)).kwargs
        rows = min(choice["ROWS"], 1 << (self.most[1] - 1).bit_length())
        classes = ceil_div(self.classes, ceil_div(self.classes, choice["CLASSES"]))
        blends = [axis.length != axis.size for axis in axes]
        self.spec = LossSpec(filter, 128, rows, classes, blends[0], any(blends[1:]), attrs.smoothing > 0)


def add_loss(plan: Plan, attrs: Loss) -> None:
    call, (loss, log_sums, factors) = _Launches(plan, attrs), plan.outputs
    logits, spec, (batch, depth, height, width) = call.logits, call.spec, call.labels.shape
    if attrs.channels_last and call.classes > 8 and spec.rows > 1 and flat_image(plan.inputs[0]):
        planar = plan.empty(plan.inputs[0].shape, logits.dtype)  # or each load would touch a cache line per pixel
        add_restage(plan, plan.inputs[0], planar)
        logits = _as_volume(planar, 2, call.rank)
    groups = (height, 1) if spec.rows == 1 else (logits.shape[3] + 1, ceil_div(call.most[1], spec.rows))
    counts = batch, depth, *groups, width
    programs, reduces = ceil_div(math.prod(counts), spec.block), attrs.reduction != "none"
    partials = plan.empty((programs, 2), loss.dtype) if reduces else None
    buffers = logits, call.labels, call.weights, call.starts, log_sums, None if reduces else loss, partials
    arguments = math.prod(counts), extents_of(counts), call.axes, (logits.strides, *call.label_strides), call.rule
    plan.launch(loss_kernel, programs, 4, buffers, arguments, spec, reach=math.prod(counts))
    buffers_of_total = partials, call.weights, loss if reduces else None, factors
    plan.launch(loss_total_kernel, 1, 16, buffers_of_total, (programs, call.classes), attrs.reduction)


def add_loss_gradient(plan: Plan, attrs: Loss) -> None:
    call, (log_sums, factors, grad) = _Launches(plan, attrs), plan.inputs[3:]
    result, (batch, _, depth, height, width) = _as_volume(plan.outputs[0], 2, call.rank), call.logits.shape
    spec = dataclasses.replace(call.spec, classes_last=attrs.channels_last)
    across = [ceil_div(call.classes, spec.classes), width][:: -1 if spec.classes_last else 1]
    # Each strip takes one row of cells more than it has pixels.
    strips = ceil_div(height, max(1, min(_LONGEST_STRIP, batch * depth * height * math.prod(across) // _ENOUGH_LANES)))
    counts, grads = (batch, depth, strips, *across), _as_volume(grad, 1, call.rank) if grad.shape else None
    buffers = (
        call.logits, call.labels, call.weights, call.starts, made_dense(plan, log_sums), made_dense(plan, factors),
        None if grads else grad, grads, result,
    )  # fmt: skip
    arguments = (
        math.prod(counts), extents_of(counts), call.axes, call.most, ceil_div(height, strips),
        (call.logits.strides, *call.label_strides, result.strides), grads and grads.strides, call.rule,
    )  # fmt: skip
    plan.launch(loss_gradient_kernel, ceil_div(math.prod(counts), spec.block), 4, buffers, arguments, spec)
