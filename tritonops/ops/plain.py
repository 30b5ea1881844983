"""Our functions in plain torch, for other devices and for ONNX. Arguments are already checked."""

import math
from typing import Any

import torch
from torch import Tensor

# Bound now, since `accelerate` swaps these names while a model runs.
from torch.nn.functional import affine_grid as torch_affine_grid
from torch.nn.functional import grid_sample as torch_grid_sample
from torch.nn.functional import local_response_norm as torch_local_response_norm
from torch.nn.functional import max_pool2d, pad

from tritonops.ops.arguments import integers
from tritonops.ops.geometry import keeps_channels_last, pool_windows
from tritonops.plans.pooling import Windows
from tritonops.runtime.buffers import HALVES, compute_dtype


def _laid_out_as(input: Tensor, result: Tensor, rank: int) -> Tensor:
    if keeps_channels_last(input, rank):
        return result.movedim(1, -1).contiguous().movedim(-1, 1)
    return result.contiguous()


def _pool_axis(x: Tensor, windows: Windows, axis: int, kind: str) -> Tensor:
    x = x.movedim(2 + axis, -1)
    length, kernel = x.shape[-1], windows.kernel[axis]
    starts = torch.arange(windows.size[axis], device=x.device) * windows.stride[axis] - windows.before[axis]
    taps = starts[:, None] + torch.arange(kernel, device=x.device) * windows.dilation[axis]
    real = (taps >= 0) & (taps < length)
    if kind == "max":
        # A tap in the padding repeats the nearest real one, so it never wins.
        first, last = torch.where(real, taps, length - 1).amin(1, True), torch.where(real, taps, 0).amax(1, True)
        values = x[..., taps.clamp(first, last)]
        best = max_pool2d(values.reshape(-1, 1, 1, kernel), (1, kernel)).reshape(values.shape[:-1])
        result = best.masked_fill(~real.any(1), -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min)
    else:
        result = x[..., taps.clamp(0, length - 1)].masked_fill(~real, 0).sum(-1)
        if kind == "avg":
            counted = taps < length + windows.after[axis] if windows.count_padding else real
            result = result / counted.sum(1).clamp(min=1)
    return result.movedim(-1, 2 + axis)


def pool(input: Tensor, kind: str, kernel_size: Any, *arguments: Any) -> Tensor:
    *window, count_include_pad, p, signed = arguments
    whole = tuple(input.shape[2:]) if kernel_size is None else kernel_size
    windows = pool_windows(input, whole, *window)._replace(count_padding=count_include_pad)
    x = input if kind == "max" and input.dtype != torch.bool else input.to(compute_dtype(input.dtype))
    if kind == "lp" and p == math.inf:
        x, kind = x.abs(), "max"
    elif kind == "lp":
        x = x**p if signed else torch.where(x == 0, 0, torch.where(x == 0, 1, x).abs() ** p)
    for axis in reversed(range(len(windows.size))):
        x = _pool_axis(x, windows, axis, kind)
    if kind == "lp":
        x = torch.where(x == 0, 0, x.sign() * torch.where(x == 0, 1, x).abs() ** (1 / p))
    return _laid_out_as(input, x > 0 if input.dtype == torch.bool else x.to(input.dtype), input.dim() - 2)


def upscale(input: Tensor, scale: int) -> Tensor:
    *leading, height, width = input.shape
    blocks = input[..., :, None, :, None].expand(*leading, height, scale, width, scale)
    rows = blocks.clone(memory_format=torch.contiguous_format).view(*leading, height * scale, width * scale)
    return _laid_out_as(input, rows, 2)


def downscale(input: Tensor, scale: int, mode: str) -> Tensor:
    height, width = input.shape[-2] // scale, input.shape[-1] // scale
    blocks = input[..., : height * scale, : width * scale].unflatten(-1, (width, scale)).unflatten(-3, (height, scale))
    if mode == "nearest":
        return _laid_out_as(input, blocks[..., 0, :, 0].clone(), 2)
    return _laid_out_as(input, blocks.sum((-3, -1)) if mode == "sum" else blocks.mean((-3, -1)), 2)


def affine_grid(theta: Tensor, size: Any, align_corners: bool) -> Tensor:
    return torch_affine_grid(theta, list(size), align_corners)


def grid_sample(input: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> Tensor:
    if input.dtype in HALVES and grid.dtype == torch.float32:  # torch refuses the mix
        return torch_grid_sample(input.float(), grid, mode, padding_mode, align_corners).to(input.dtype)
    return torch_grid_sample(input, grid, mode, padding_mode, align_corners)


def spatial_transformer(
    input: Tensor, theta: Tensor, size: Any, mode: str, padding_mode: str, align_corners: bool
) -> Tensor:
    rank = input.dim() - 2
    size = input.shape[2:] if size is None else integers("size", size, rank)
    matrices = theta.reshape(-1, rank, rank + 1).to(compute_dtype(theta.dtype))
    return grid_sample(
        input, affine_grid(matrices, (*input.shape[:2], *size), align_corners), mode, padding_mode, align_corners
    )


def warp(input: Tensor, flow: Tensor, mode: str, padding_mode: str) -> Tensor:
    flow = flow.to(compute_dtype(flow.dtype))
    components = []
    for component, length in enumerate(reversed(input.shape[2:])):
        if length == 1:  # normalised coordinates cannot leave such an axis, so give it a neighbour
            dim = input.dim() - 1 - component
            input = torch.cat([input, torch.zeros_like(input) if padding_mode == "zeros" else input], dim)
        index = torch.arange(length, device=flow.device).view(-1, *[1] * component)
        components.append((flow[:, component] + index) * (2 / max(length - 1, 1)) - 1)
    return grid_sample(input, torch.stack(components, -1), mode, padding_mode, True)


def local_response_norm(input: Tensor, size: int, alpha: float, beta: float, k: float, *_route: Any) -> Tensor:
    x = input.to(compute_dtype(input.dtype)) if input.is_floating_point() else input  # squares overflow fp16
    return _laid_out_as(input, torch_local_response_norm(x.contiguous(), size, alpha, beta, k).to(input.dtype), 1)


def pad_transform(input: Tensor, before: Any, after: Any, *_route: Any) -> Tensor:
    return pad(input, [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair])
