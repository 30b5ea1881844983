"""The cross entropy of resized logits: its checks and primitives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.ops.arguments import (
    FLOATS,
    ArgumentError,
    UnsupportedError,
    check_dtype,
    check_not_empty,
    check_rank,
    integer,
    integers,
    one_of,
    real,
)
from tritonops.ops.resize.loss_plan import Loss, add_loss, add_loss_gradient
from tritonops.ops.resize.resize_checks import resizing
from tritonops.runtime.buffers import Layout, compute_dtype, is_channels_last
from tritonops.runtime.call import Call
from tritonops.runtime.compat import forward_ad_level
from tritonops.runtime.op import Op, Tensors, wants_higher_order
from tritonops.runtime.plan import Plan

LONGEST_SIDE = 2**22  # fp32 positions still tell the cells apart


def _resized(attrs: Loss, logits: Tensor, labels: Tensor) -> Tensor:
    wide = logits.to(compute_dtype(logits.dtype))
    return resizing(wide, labels.shape[1:], (0.0,) * (labels.dim() - 1), "linear", attrs.align_corners).perform(wide)


def _entropy(attrs: Loss, resized: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    weight = weights.to(resized.dtype) if attrs.weighted else None
    options: dict[str, Any] = {"reduction": attrs.reduction, "label_smoothing": attrs.smoothing}
    return F.cross_entropy(resized, labels.long(), weight, ignore_index=attrs.ignore_index, **options)


def _composed(attrs: Loss, labels: Tensor, weights: Tensor) -> Callable[[Tensor], Tensor]:
    """With the resized logits stored, for higher derivatives."""
    return lambda logits: _entropy(attrs, _resized(attrs, logits, labels), labels, weights)


class ResizedCrossEntropy(Op):
    """(the loss, each label's log-sum-exp in bits, the gradient's factors). `weight` is read only if `weighted`."""

    Attrs = Loss
    inputs = ("input", "target", "weight")
    outputs, batching = 3, "none"

    def results(self, attrs: Loss, *tensors: Any) -> Sequence[Layout]:
        shape, dtype = tuple(tensors[1].shape), compute_dtype(tensors[0].dtype)
        return Layout(shape if attrs.reduction == "none" else (), dtype), Layout(shape, dtype), Layout((2,), dtype)

    def build(self, plan: Plan, attrs: Loss) -> None:
        add_loss(plan, attrs)

    def plain(self, attrs: Loss, *tensors: Tensor) -> Tensors:
        """Torch differentiates this, so the two saved outputs are not needed."""
        logits, labels, weights = tensors
        mode, wide = "bilinear" if logits.dim() == 4 else "trilinear", logits.to(compute_dtype(logits.dtype))
        resized = F.interpolate(wide, labels.shape[1:], mode=mode, align_corners=attrs.align_corners)
        return _entropy(attrs, resized, labels, weights), wide.new_zeros(()).expand(labels.shape), wide.new_zeros(2)

    def save(self, attrs: Loss, inputs: Tensors, outputs: Tensors) -> Tensors:
        return *inputs, *outputs[1:]

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        if wants_higher_order():
            return torch.func.vjp(_composed(ctx.attrs, *saved[1:3]), saved[0])[1](grads[0])[0], None, None
        return resized_cross_entropy_backward(ctx.attrs, *saved, grads[0])[0], None, None


class ResizedCrossEntropyBackward(Op):
    Attrs = Loss
    inputs = ("input", "target", "weight", "log_sums", "factors", "grad")
    differentiable, batching = 0, "none"

    def results(self, attrs: Loss, *tensors: Any) -> Sequence[Layout]:
        return (Layout(tuple(tensors[0].shape), tensors[0].dtype, attrs.channels_last),)

    def build(self, plan: Plan, attrs: Loss) -> None:
        add_loss_gradient(plan, attrs)


resized_cross_entropy = ResizedCrossEntropy("interpolate_cross_entropy")
resized_cross_entropy_backward = ResizedCrossEntropyBackward("interpolate_cross_entropy_backward")


def _check_weight(weight: Tensor, input: Tensor) -> None:
    if tuple(weight.shape) != (input.shape[1],):
        raise ArgumentError(f"weight must have shape ({input.shape[1]},), one per class, got {tuple(weight.shape)}")
    check_dtype("weight", weight, FLOATS if input.dtype == torch.float64 else FLOATS[:3])
    if weight.requires_grad and torch.is_grad_enabled():
        raise ArgumentError("weight gets no gradient, so it must not require one")


def check_interpolate_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    weighted: bool,
    ignore_index: Any,
    reduction: str,
    label_smoothing: Any,
    align_corners: Any,
) -> Call:
    check_rank("input", input, (4, 5))
    check_dtype("input", input)
    check_not_empty(input, input.dim() - 1)
    check_rank("target", target, (input.dim() - 1,))
    if target.shape[0] != input.shape[0]:
        raise ArgumentError(f"target must have the input's batch of {input.shape[0]}, got shape {tuple(target.shape)}")
    if target.dtype not in (torch.int64, torch.uint8):
        raise UnsupportedError(f"target must hold class numbers, as int64 or uint8, got {target.dtype}")
    for name, sides in (("a side of input", input.shape[2:]), ("a side of target", target.shape[1:])):
        integers(name, tuple(sides), len(sides), most=LONGEST_SIDE)
    if weighted:
        _check_weight(weight, input)
    one_of("reduction", reduction, ("mean", "sum", "none"))
    if not 0 <= (smoothing := real("label_smoothing", label_smoothing)) <= 1:
        raise ArgumentError(f"label_smoothing must be between 0 and 1, got {smoothing}")
    ignored = integer("ignore_index", ignore_index, None, 2**63 - 1)
    attrs = Loss(ignored, reduction, smoothing, bool(align_corners), weighted, is_channels_last(input))
    if forward_ad_level() >= 0:
        return Call(resized_cross_entropy, attrs, lambda logits, *rest: _composed(attrs, *rest)(logits))
    return Call(resized_cross_entropy, attrs)
