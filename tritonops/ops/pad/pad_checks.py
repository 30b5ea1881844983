"""`pad` and `pad_transform`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops.cudnn_bridge.support import pad_refusal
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
    why_triton,
)
from tritonops.ops.pad.pad_ops import Padding, pad_op
from tritonops.runtime.buffers import is_channels_last
from tritonops.runtime.call import Call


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
    return Call(pad_op, padding, route="cudnn" if padding.cudnn else "triton", reason=reason)


def _filled(x: Tensor, padding: Padding, value: Tensor) -> Tensor:
    plane = torch.ones(x.shape[x.dim() - len(padding.size) :], dtype=torch.bool, device=x.device)
    inside = _call(plane, padding._replace(channels_last=False)).perform(plane)
    return torch.where(inside, _call(x, padding).perform(x), value.to(x).reshape(()))


def check_pad(input: Tensor, pad: Any, mode: str, value: Any) -> Call:
    amounts = _amounts("pad", pad)
    if len(amounts) % 2:
        raise ArgumentError(
            f"pad must hold a (before, after) pair per axis, so its length must be divisible by 2: got {pad!r}"
        )
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise UnsupportedError(f"mode must be one of 'constant', 'reflect', 'replicate', 'circular', got {mode!r}")
    before, after = amounts[::2][::-1], amounts[1::2][::-1]
    padding = _padding("pad", input, before, after, mode in ("constant", "circular"))._replace(mode=mode)
    if mode == "constant" and isinstance(value, Tensor):  # it may need a gradient
        return Call(pad_op, padding, lambda x: _filled(x, padding, value))
    fill = 0.0 if value is None else real("value", value)
    if mode == "constant":
        is_exact = isinstance(value, int) and input.dtype in (torch.int64, torch.uint64)
        return _call(input, padding._replace(value=fill, value_remainder=value - int(fill) if is_exact else 0))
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


def check_pad_transform(input: Tensor, before: Any, after: Any, backend: str | None, cudnn_enabled: bool) -> Call:
    ahead, behind = _amounts("before", before), _amounts("after", after)
    if len(ahead) != len(behind):
        raise ArgumentError(f"before and after must have the same length, got {len(ahead)} and {len(behind)}")
    padding = _padding("before and after", input, ahead, behind)
    reason = why_triton(
        backend, pad_refusal(input, (*input.shape[: input.dim() - len(ahead)], *padding.size), cudnn_enabled)
    )
    return _call(input, padding._replace(cudnn=reason is None), reason or "")
