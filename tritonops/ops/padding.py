"""`pad` and `pad_transform`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.cudnn_bridge.support import pad_refusal, pad_shape_refusal
from tritonops.ops import plain
from tritonops.ops.arguments import (
    MAX_ELEMENTS,
    ArgumentError,
    ArgumentTypeError,
    UnsupportedError,
    check_addressable,
    check_not_empty,
    integer,
    is_sequence,
    real,
)
from tritonops.ops.backends import why_triton
from tritonops.plans.axes import per_axis
from tritonops.plans.padding import add_border_pad, add_constant_pad, add_cudnn_pad
from tritonops.runtime.buffers import is_channels_last
from tritonops.runtime.dispatch import Call, Operator
from tritonops.runtime.op import LinearOp
from tritonops.runtime.plan import Plan


class Padding(NamedTuple):
    size: tuple[int, ...]
    channels_last: bool
    before: tuple[int, ...]
    mode: str = "constant"
    value: float = 0.0
    cudnn: bool = False
    transposed: bool = False


class Pad(LinearOp):
    Attrs = Padding

    def build(self, plan: Plan, attrs: Padding) -> None:
        source, target = (buffer.in_memory_order(attrs.channels_last) for buffer in (*plan.inputs, *plan.outputs))
        before = per_axis(attrs.before, 0, len(source.shape), attrs.channels_last)
        if attrs.mode != "constant":
            add_border_pad(plan, source, target, before, attrs.mode, attrs.transposed)
        elif attrs.cudnn and not pad_shape_refusal(source.shape, target.shape):
            add_cudnn_pad(plan, source, target, before)
        else:
            add_constant_pad(plan, source, target, before, attrs.value)

    def adjoint(self, attrs: Padding, size: tuple[int, ...]) -> Padding:
        if attrs.mode == "constant":
            return attrs._replace(size=size, before=tuple(-pad for pad in attrs.before), value=0.0)
        return super().adjoint(attrs, size)

    def linear_part(self, attrs: Padding) -> Padding:
        return attrs._replace(value=0.0)


pad_op = Pad("pad")


def _amounts(name: str, values: Any) -> list[int]:
    if not is_sequence(values):
        raise ArgumentTypeError(f"{name} must be a sequence of integers, got {values!r}")
    return [integer(name, value, None, MAX_ELEMENTS) for value in values]


def _padding(
    name: str, input: Tensor, before: Sequence[int], after: Sequence[int], crops_first: bool = True
) -> Padding:
    if len(before) > input.dim():
        raise ArgumentError(f"{name} names {len(before)} axes, but input has shape {tuple(input.shape)}")
    leading, size = input.dim() - len(before), []
    for length, ahead, behind in zip(input.shape[leading:], before, after, strict=True):
        left = length + min(ahead, 0) + min(behind, 0) if crops_first else length + ahead + behind - 1
        if left < 0:
            raise ArgumentError(f"{name} crops more than an axis holds: ({ahead}, {behind}) on a length of {length}")
        size.append(length + ahead + behind)
    check_addressable(name, input.shape[:leading], size)
    # Code that pads a transposed (N, L, C) tensor counts on torch's contiguous result.
    return Padding(tuple(size), input.dim() in (4, 5) and is_channels_last(input), tuple(before))


def _call(input: Tensor, padding: Padding, reason: str = "") -> Call:
    if input.dim() == 0:
        return Call(pad_op, padding, lambda x: pad_op(padding, x[None])[0][0].clone())
    if input.is_complex():  # as two real tensors, whose sums the gradient can take
        imaginary = padding._replace(value=0.0)
        return Call(pad_op, padding, lambda x: torch.complex(pad_op(padding, x.real)[0], pad_op(imaginary, x.imag)[0]))
    return Call(pad_op, padding, None, "cudnn" if padding.cudnn else "triton", reason)


def _pad(input: Tensor, pad: Any, mode: str, value: Any) -> Call:
    amounts = _amounts("pad", pad)
    if len(amounts) % 2:
        raise ArgumentError(
            f"pad must hold a (before, after) pair per axis, so its length must be divisible by 2: got {pad!r}"
        )
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise UnsupportedError(f"mode must be one of 'constant', 'reflect', 'replicate', 'circular', got {mode!r}")
    before, after = amounts[::2][::-1], amounts[1::2][::-1]
    fill = 0.0 if value is None else real("value", value)
    padding = _padding("pad", input, before, after, mode in ("constant", "circular"))._replace(mode=mode, value=fill)
    if mode == "constant":
        return _call(input, padding)
    if fill != 0:
        raise ArgumentError(f"padding mode {mode!r} takes no value, got {value}")
    rank = len(before)
    if not 1 <= rank <= 3 or input.dim() - rank not in (1, 2):
        raise UnsupportedError(
            f"mode {mode!r} pads 1 to 3 axes after 1 or 2 others; got {rank} pad pairs for a {input.dim()}-D input"
        )
    check_not_empty(input, rank + 1)
    for length, ahead, behind in zip(input.shape[input.dim() - rank :], before, after, strict=True):
        most = length - 1 if mode == "reflect" else length + min(ahead, 0) + min(behind, 0)
        if mode != "replicate" and (ahead > most or behind > most):
            raise ArgumentError(
                f"pad ({ahead}, {behind}) is too large for mode {mode!r} on a length of {length}: the most is {most}"
            )
    return _call(input, padding)


def _pad_transform(input: Tensor, before: Any, after: Any, backend: str | None, cudnn_enabled: bool) -> Call:
    ahead, behind = _amounts("before", before), _amounts("after", after)
    if len(ahead) != len(behind):
        raise ArgumentError(f"before and after must have the same length, got {len(ahead)} and {len(behind)}")
    padding = _padding("before and after", input, ahead, behind)
    reason = why_triton(
        backend, pad_refusal(input, (*input.shape[: input.dim() - len(ahead)], *padding.size), cudnn_enabled)
    )
    return _call(input, padding._replace(cudnn=reason is None), reason or "")


PAD = Operator("pad", _pad, F.pad)
PAD_TRANSFORM = Operator("pad_transform", _pad_transform, plain.pad_transform)
