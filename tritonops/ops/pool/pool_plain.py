"""The pooling primitives in plain torch, one axis at a time."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.engines.axes import adaptive_taps
from tritonops.ops.pool.pool_plan import Windows
from tritonops.runtime.buffers import compute_dtype


def _taps(windows: Windows, axis: int, length: int, bins: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where each window's taps lie, and which are real. `axis` counts from the end."""
    pooled = torch.arange(bins, device=device)[:, None]
    if not windows.kernel:
        taps = pooled * length // bins + torch.arange(adaptive_taps(length, bins), device=device)
        return taps, taps * bins < (pooled + 1) * length
    offsets = torch.arange(windows.kernel[axis], device=device) * windows.dilation[axis] - windows.before[axis]
    taps = pooled * windows.stride[axis] + offsets
    return taps, (taps >= 0) & (taps < length)


def sums(windows: Windows, x: Tensor) -> Tensor:
    if windows.transposed:  # `upscale`
        *leading, height, width = x.shape
        blocks = x[..., :, None, :, None].expand(*leading, height, windows.stride[0], width, windows.stride[1])
        return blocks.clone(memory_format=torch.contiguous_format).view(*leading, *windows.size)
    is_copy = set(windows.kernel) == {1} and not any(windows.before + windows.after) and windows.scale == 1
    for axis in range(-1, -1 - len(windows.size), -1):
        length = x.shape[axis]
        taps, real = _taps(windows, axis, length, windows.size[axis], x.device)
        values = x.movedim(axis, -1)[..., taps.clamp(0, length - 1)].masked_fill(~real, 0)
        x = values[..., 0] if is_copy else values.sum(-1, dtype=compute_dtype(x.dtype))
        if windows.mean and not is_copy:
            counted = taps < length + windows.after[axis] if windows.count_padding and windows.kernel else real
            x = x / counted.sum(1).clamp(min=1)
        x = x.movedim(-1, axis)
    return x if windows.scale == 1 else x * windows.scale


def maxima(windows: Windows, x: Tensor) -> tuple[Tensor, Tensor]:
    """(values, the winners' codes)."""
    lowest = -math.inf if x.is_floating_point() else 0 if x.dtype == torch.bool else torch.iinfo(x.dtype).min
    x, codes, radix = x.float() if x.dtype == torch.bool else x, None, 1
    for axis in range(-1, -1 - len(windows.size), -1):
        length = x.shape[axis]
        taps, real = _taps(windows, axis, length, windows.size[axis], x.device)
        # A tap in the padding repeats the nearest real one, so it never wins.
        first, last = torch.where(real, taps, length - 1).amin(1, True), torch.where(real, taps, 0).amax(1, True)
        places, count = taps.clamp(first, last), taps.shape[1]
        values = x.movedim(axis, -1)[..., places]
        best, tap = (
            part.reshape(values.shape[:-1])
            for part in F.max_pool2d(values.reshape(-1, 1, 1, count), (1, count), return_indices=True)
        )
        inner = 0 if codes is None else codes.movedim(axis, -1)[..., places].gather(-1, tap[..., None])[..., 0]
        x = best.masked_fill(~real.any(1), lowest).movedim(-1, axis)
        tap = tap.clamp((taps < first).sum(1), (taps <= last).sum(1) - 1)
        codes, radix = (tap * radix + inner).movedim(-1, axis), radix * count
    assert codes is not None
    return x, codes


def indices(windows: Windows, codes: Tensor) -> Tensor:
    """torch's indices from `maxima`'s codes. `size` is the input plane's."""
    codes, index, stride = codes.long(), torch.zeros_like(codes, dtype=torch.int64), 1
    for axis in range(-1, -1 - len(windows.size), -1):
        length, bins = windows.size[axis], codes.shape[axis]
        taps, _ = _taps(windows, axis, length, bins, codes.device)
        pooled = torch.arange(bins, device=codes.device).view(-1, *[1] * (-1 - axis))
        index = index + taps[pooled, codes % taps.shape[1]].clamp(0, length - 1) * stride
        codes, stride = codes // taps.shape[1], stride * length
    return index


def _safe_power(x: Tensor, p: float | Tensor) -> Tensor:
    """Steps round 0, so that derivatives stay finite."""
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x) ** p)


def norms(summed: Callable[[Tensor], Tensor], x: Tensor, p: float | Tensor, norm: str) -> Tensor:
    """Lp pooling round any sum of windows."""
    x = x.to(compute_dtype(x.dtype))
    total = summed(_safe_power(x.abs(), p) if norm == "norm" else x**p)
    return total.sign() * _safe_power(total.abs(), 1 / p) if norm == "signed" else _safe_power(total, 1 / p)
