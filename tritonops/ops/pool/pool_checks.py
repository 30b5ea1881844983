"""The pooling functions: from a call's arguments to its windows and its primitive."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.engines.axes import ceil_div
from tritonops.ops.arguments import (
    MAX_ELEMENTS,
    MAX_WINDOW,
    ORDERED,
    ArgumentError,
    check_addressable,
    check_dtype,
    check_not_empty,
    check_rank,
    each_axis,
    integer,
    integers,
    is_sequence,
    keeps_channels_last,
    one_of,
    real,
)
from tritonops.ops.pool.lp_ops import window_lp
from tritonops.ops.pool.pool_ops import trailing, window_argmax, window_max, window_sum, winner_indices
from tritonops.ops.pool.pool_plain import norms
from tritonops.ops.pool.pool_plan import Windows
from tritonops.runtime.buffers import is_known
from tritonops.runtime.call import Call, Check, in_fp32

_ANY = 2**63 - 1  # for a stride or a dilation, until we know that it is used


def _pooled_length(length: int, extent: int, stride: int, before: int, after: int, convention: str) -> int:
    if convention == "same":
        return ceil_div(length, stride)
    room = length + before + after - extent
    if convention == "valid":
        return room // stride + 1
    count = ceil_div(room, stride) + 1
    # "ceil" drops a last window that would start past the input.
    return count - 1 if convention == "ceil" and (count - 1) * stride >= length + before else count


def fixed_windows(
    input: Tensor, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int], pads: Any, convention: str
) -> Windows:
    """`pads` is a (before, after) pair per axis, "same_upper" or "same_lower"."""
    rank = len(kernel)
    size, steps, befores, afters = [], [], [], []
    dilation = [1 if is_known(taps == 1) else gap for taps, gap in zip(kernel, dilation, strict=True)]
    for axis, length in enumerate(input.shape[input.dim() - rank :]):
        extent = dilation[axis] * (kernel[axis] - 1) + 1
        if is_known(extent > MAX_WINDOW):
            raise ArgumentError(f"kernel_size and dilation span {extent} elements, past the limit of {MAX_WINDOW}")
        if isinstance(pads, str):
            count = ceil_div(length, stride[axis])
            total = max((count - 1) * stride[axis] + extent - length, 0)
            before = total // 2 if pads == "same_upper" else total - total // 2
            after = total - before
        else:
            before, after = pads[axis]
            count = _pooled_length(length, extent, stride[axis], before, after, convention)
        if count < 1:
            raise ArgumentError(
                f"kernel_size {tuple(kernel)} with dilation {tuple(dilation)} is too large for an input of shape "
                f"{tuple(input.shape)} and its padding: the output size would be too small"
            )
        size.append(count)
        steps.append(1 if is_known(stride[axis] > MAX_WINDOW) and count == 1 else integer("stride", stride[axis]))
        befores.append(before)
        afters.append(after)
    check_addressable("padding", input.shape[: input.dim() - rank], size)
    fields = map(tuple, (kernel, steps, dilation, befores, afters))
    return Windows(tuple(size), keeps_channels_last(input, rank), *fields)  # type: ignore[arg-type]


def torch_windows(
    input: Tensor, rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> Windows:
    check_rank("input", input, (rank + 1, rank + 2))
    check_not_empty(input, rank + 1)
    kernel = integers("kernel_size", kernel_size, rank, stretch=True)
    defaulted = stride is None or (is_sequence(stride) and len(stride) == 0)
    steps = kernel if defaulted else integers("stride", stride, rank, stretch=True, most=_ANY)
    pads = integers("padding", padding, rank, 0, stretch=True)
    if any(pad > size // 2 for pad, size in zip(pads, kernel, strict=True)):
        raise ArgumentError(
            f"padding {pads} should be at most half of kernel_size {kernel}; tritonops.pool takes any padding"
        )
    spacing = integers("dilation", dilation, rank, stretch=True, most=_ANY)
    return fixed_windows(input, kernel, steps, spacing, [(pad, pad) for pad in pads], "ceil" if ceil_mode else "valid")


def adaptive_windows(input: Tensor, rank: int, output_size: Any) -> Windows:
    check_rank("input", input, (rank + 1, rank + 2))
    check_not_empty(input, rank)
    sizes = zip(each_axis("output_size", output_size, rank), input.shape[input.dim() - rank :], strict=True)
    size = tuple(length if count is None else integer("output_size", count, 0, MAX_ELEMENTS) for count, length in sizes)
    check_addressable("output_size", input.shape[: input.dim() - rank], size)
    return Windows(size, keeps_channels_last(input, rank))


def pool_windows(input: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, convention: str) -> Windows:
    check_rank("input", input, (3, 4, 5))
    one_of("convention", convention, ("valid", "ceil", "full", "same"))
    rank = input.dim() - 2
    check_not_empty(input, rank)
    if isinstance(padding, str):
        one_of("padding", padding, ("same_upper", "same_lower"))
        pads, padded = padding, True
    else:
        pads = [integers("padding", pad, 2, 0) for pad in each_axis("padding", padding, rank)]  # type: ignore[assignment]
        padded = any(pair != (0, 0) for pair in pads)
    spacing = integers("dilation", dilation, rank, most=_ANY)
    steps = None if stride is None else integers("stride", stride, rank, most=_ANY)
    if kernel_size is None:
        if padded or spacing != (1,) * rank:
            raise ArgumentError("global pooling (kernel_size=None) takes no padding or dilation")
        return adaptive_windows(input, rank, 1)
    if padded and convention == "same":
        raise ArgumentError(f'convention="same" takes no padding, got {padding!r}')
    kernel = integers("kernel_size", kernel_size, rank)
    return fixed_windows(input, kernel, steps or kernel, spacing, pads, convention)


def _max(input: Tensor, windows: Windows, return_indices: bool = False) -> Call:
    check_dtype("input", input, ORDERED)
    if not return_indices:
        return Call(window_argmax if input.requires_grad and torch.is_grad_enabled() else window_max, windows)

    def with_indices(x: Tensor) -> tuple[Tensor, Tensor]:
        values, codes = window_argmax(windows, x)
        return values, winner_indices(plane, codes)[0]

    plane = windows._replace(size=trailing(input.shape, windows))
    return Call(window_argmax, windows, with_indices)


def summed(input: Tensor, windows: Windows) -> Call:
    check_dtype("input", input)
    return Call(window_sum, windows)


def _lp(input: Tensor, windows: Windows, name: str, p: Any, norm: str) -> Call:
    check_dtype("input", input)
    # torch scales a partial window up to a whole one.
    sums = windows._replace(mean=True, scale=float(math.prod(windows.kernel))) if norm == "torch" else windows
    if isinstance(p, Tensor):  # it may need a gradient, or differ by channel

        def composed(x: Tensor) -> Tensor:
            dtype = torch.promote_types(x.dtype, p.dtype) if p.dim() else x.dtype
            return norms(lambda powers: window_sum(sums, powers)[0], x, p, norm).to(dtype)

        return in_fp32(Call(window_sum, sums, composed), input)
    order = real(name, p)
    if not (order > 0 or (order < 0 and norm == "torch")):
        raise ArgumentError(f"{name} must be {'a non-zero value' if norm == 'torch' else 'positive'}, got {p}")
    if norm == "signed" and order % 1 != 0:
        raise ArgumentError(f"{name} must be a whole number with signed=True, got {p}")
    if order in (math.inf, -math.inf):
        largest, sign = _max(input, windows), 1 if order > 0 else -1
        return Call(largest.op, windows, lambda x: sign * largest.perform(sign * x.abs()))
    return in_fp32(Call(window_lp, sums._replace(p=order, norm=norm)), input)


def _max_pool(rank: int, input: Tensor, *arguments: Any) -> Call:
    *window, return_indices = arguments
    return _max(input, torch_windows(input, rank, *window), return_indices)


def _avg_pool(rank: int, input: Tensor, *arguments: Any) -> Call:
    kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override = (*arguments, None)[:6]
    windows = torch_windows(input, rank, kernel_size, stride, padding, 1, ceil_mode)
    if rank == 3 and any(length < size for length, size in zip(input.shape[-3:], windows.kernel, strict=True)):
        raise ArgumentError(f"input of shape {tuple(input.shape)} is smaller than kernel_size {windows.kernel}")
    if divisor_override is None:
        return summed(input, windows._replace(mean=True, count_padding=bool(count_include_pad)))
    divisor = integer("divisor_override", divisor_override, None, 2**62)
    if divisor == 0:
        raise ArgumentError("divisor_override must be not zero")
    return summed(input, windows._replace(scale=1 / divisor))


def _lp_pool(rank: int, input: Tensor, norm_type: Any, kernel_size: Any, stride: Any, ceil_mode: bool) -> Call:
    return _lp(input, torch_windows(input, rank, kernel_size, stride, 0, 1, ceil_mode), "norm_type", norm_type, "torch")


def _adaptive_avg_pool(rank: int, input: Tensor, output_size: Any) -> Call:
    return summed(input, adaptive_windows(input, rank, output_size)._replace(mean=True))


def _adaptive_max_pool(rank: int, input: Tensor, output_size: Any, return_indices: bool) -> Call:
    return _max(input, adaptive_windows(input, rank, output_size), return_indices)


def check_pool(input: Tensor, kind: str, *arguments: Any) -> Call:
    *window, count_include_pad, p, signed = arguments
    one_of("kind", kind, ("max", "avg", "sum", "lp"))
    windows = pool_windows(input, *window)
    if kind == "max":
        return _max(input, windows)
    if kind == "lp":
        return _lp(input, windows, "p", p, "signed" if signed else "norm")
    return summed(input, windows._replace(mean=kind == "avg", count_padding=bool(count_include_pad)))


def _torch_pool(name: str, check: Callable[..., Call]) -> Check:
    rank = int(name[-2])

    def checked(input: Tensor, *arguments: Any) -> Call:
        call = check(rank, input, *arguments)
        if (
            name.startswith("lp") and isinstance(arguments[0], float) and abs(arguments[0]) == math.inf
        ):  # which torch 2.11 gets wrong
            return call
        return call._replace(torchs=lambda x: getattr(F, name)(x, *arguments))

    checked.__name__ = f"check_{name}"
    return checked


_STEMS: dict[str, Callable[..., Call]] = {
    "max_pool": _max_pool, "avg_pool": _avg_pool, "lp_pool": _lp_pool,
    "adaptive_avg_pool": _adaptive_avg_pool, "adaptive_max_pool": _adaptive_max_pool,
}  # fmt: skip
TORCH_POOLS = {f"{stem}{n}d": _torch_pool(f"{stem}{n}d", check) for stem, check in _STEMS.items() for n in (1, 2, 3)}
