"""The pooling functions: each checks its arguments and names a primitive."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.ops import plain
from tritonops.ops.arguments import ORDERED, ArgumentError, check_dtype, integer, one_of, real
from tritonops.ops.geometry import adaptive_windows, pool_windows, torch_windows
from tritonops.ops.lp import window_lp
from tritonops.ops.windows import window_argmax, window_max, window_sum, winner_indices
from tritonops.plans.pooling import Windows
from tritonops.runtime.dispatch import Call, Operator, perform


def _max(input: Tensor, windows: Windows, return_indices: bool = False) -> Call:
    check_dtype("input", input, ORDERED)
    if not return_indices:
        return Call(window_argmax if input.requires_grad and torch.is_grad_enabled() else window_max, windows)
    plane = windows._replace(size=tuple(input.shape[input.dim() - len(windows.size) :]))

    def with_indices(x: Tensor) -> tuple[Tensor, Tensor]:
        values, codes = window_argmax(windows, x)
        return values, winner_indices(plane, codes)[0]

    return Call(window_argmax, windows, with_indices)


def summed(input: Tensor, windows: Windows) -> Call:
    check_dtype("input", input)
    return Call(window_sum, windows)


def _lp(input: Tensor, windows: Windows, name: str, p: Any, norm: str) -> Call:
    check_dtype("input", input)
    p = real(name, p)
    if not (p > 0 or (p < 0 and norm == "torch")):
        raise ArgumentError(f"{name} must be {'a non-zero value' if norm == 'torch' else 'positive'}, got {p}")
    if norm == "signed" and p % 1 != 0:
        raise ArgumentError(f"{name} must be a whole number with signed=True, got {p}")
    if p in (math.inf, -math.inf):
        largest, sign = _max(input, windows), 1 if p > 0 else -1
        return Call(largest.op, windows, lambda x: sign * perform(largest, sign * x.abs()))
    if norm == "torch":  # it scales a partial window up to a whole one
        windows = windows._replace(mean=True, scale=float(math.prod(windows.kernel)))
    return Call(window_lp, windows._replace(p=p, norm=norm))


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


def _pool(input: Tensor, kind: str, *arguments: Any) -> Call:
    *window, count_include_pad, p, signed = arguments
    one_of("kind", kind, ("max", "avg", "sum", "lp"))
    windows = pool_windows(input, *window)
    if kind == "max":
        return _max(input, windows)
    if kind == "lp":
        return _lp(input, windows, "p", p, "signed" if signed else "norm")
    return summed(input, windows._replace(mean=kind == "avg", count_padding=bool(count_include_pad)))


def _per_rank(stem: str, check: Callable[..., Call], autocast: str | None = None) -> dict[str, Operator]:
    def operator(name: str, rank: int) -> Operator:
        return Operator(name, lambda *arguments: check(rank, *arguments), getattr(F, name), autocast)

    return {f"{stem}{rank}d": operator(f"{stem}{rank}d", rank) for rank in (1, 2, 3)}


TORCH_POOLS = {
    **_per_rank("max_pool", _max_pool),
    **_per_rank("avg_pool", _avg_pool),
    **_per_rank("lp_pool", _lp_pool, "fp32"),
    **_per_rank("adaptive_avg_pool", _adaptive_avg_pool),
    **_per_rank("adaptive_max_pool", _adaptive_max_pool),
}
POOL = Operator("pool", _pool, plain.pool)
POOL_LP = Operator("pool", _pool, plain.pool, "fp32")
