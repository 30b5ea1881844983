"""The public functions. Those with torch's names take exactly torch's arguments."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops.ops.lrn.lrn_ops import check_local_response_norm
from tritonops.ops.pad.pad_checks import check_pad, check_pad_transform
from tritonops.ops.pool.pool_checks import TORCH_POOLS, check_pool
from tritonops.ops.resize.loss_ops import check_interpolate_cross_entropy
from tritonops.ops.resize.resize_checks import check_downscale, check_interpolate, check_upscale
from tritonops.ops.sample.deformable import check_deformable_attention
from tritonops.ops.sample.roi import check_roi_align, numbered_boxes
from tritonops.ops.sample.sample_checks import (
    check_affine_grid,
    check_grid_sample,
    check_spatial_transformer,
    check_warp,
)
from tritonops.runtime.call import dispatch

Ints = int | Sequence[int]
OutputSize = int | Sequence[int | None]

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "affine_grid",
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "downscale", "grid_sample", "interpolate",
    "local_response_norm", "lp_pool1d", "lp_pool2d", "lp_pool3d", "max_pool1d", "max_pool2d", "max_pool3d",
    "pad", "pad_transform", "pool", "spatial_transformer", "upscale", "warp", "deformable_attention", "roi_align",
    "interpolate_cross_entropy",
]  # fmt: skip


def max_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool1d`."""
    arguments = (kernel_size, stride, padding, dilation, ceil_mode, return_indices)
    return dispatch(TORCH_POOLS["max_pool1d"], (input,), arguments)


def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool2d`."""
    arguments = (kernel_size, stride, padding, dilation, ceil_mode, return_indices)
    return dispatch(TORCH_POOLS["max_pool2d"], (input,), arguments)


def max_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool3d`."""
    arguments = (kernel_size, stride, padding, dilation, ceil_mode, return_indices)
    return dispatch(TORCH_POOLS["max_pool3d"], (input,), arguments)


def avg_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """As `torch.nn.functional.avg_pool1d`."""
    return dispatch(TORCH_POOLS["avg_pool1d"], (input,), (kernel_size, stride, padding, ceil_mode, count_include_pad))


def avg_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """As `torch.nn.functional.avg_pool2d`."""
    arguments = (kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    return dispatch(TORCH_POOLS["avg_pool2d"], (input,), arguments)


def avg_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """As `torch.nn.functional.avg_pool3d`."""
    arguments = (kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    return dispatch(TORCH_POOLS["avg_pool3d"], (input,), arguments)


def lp_pool1d(
    input: Tensor, norm_type: float, kernel_size: Ints, stride: Ints | None = None, ceil_mode: bool = False
) -> Tensor:
    """As `torch.nn.functional.lp_pool1d`."""
    return dispatch(TORCH_POOLS["lp_pool1d"], (input,), (norm_type, kernel_size, stride, ceil_mode))


def lp_pool2d(
    input: Tensor, norm_type: float, kernel_size: Ints, stride: Ints | None = None, ceil_mode: bool = False
) -> Tensor:
    """As `torch.nn.functional.lp_pool2d`."""
    return dispatch(TORCH_POOLS["lp_pool2d"], (input,), (norm_type, kernel_size, stride, ceil_mode))


def lp_pool3d(
    input: Tensor, norm_type: float, kernel_size: Ints, stride: Ints | None = None, ceil_mode: bool = False
) -> Tensor:
    """As `torch.nn.functional.lp_pool3d`."""
    return dispatch(TORCH_POOLS["lp_pool3d"], (input,), (norm_type, kernel_size, stride, ceil_mode))


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """As `torch.nn.functional.adaptive_avg_pool1d`."""
    return dispatch(TORCH_POOLS["adaptive_avg_pool1d"], (input,), (output_size,))


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """As `torch.nn.functional.adaptive_avg_pool2d`."""
    return dispatch(TORCH_POOLS["adaptive_avg_pool2d"], (input,), (output_size,))


def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """As `torch.nn.functional.adaptive_avg_pool3d`."""
    return dispatch(TORCH_POOLS["adaptive_avg_pool3d"], (input,), (output_size,))


def adaptive_max_pool1d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """As `torch.nn.functional.adaptive_max_pool1d`."""
    return dispatch(TORCH_POOLS["adaptive_max_pool1d"], (input,), (output_size, return_indices))


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """As `torch.nn.functional.adaptive_max_pool2d`."""
    return dispatch(TORCH_POOLS["adaptive_max_pool2d"], (input,), (output_size, return_indices))


def adaptive_max_pool3d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """As `torch.nn.functional.adaptive_max_pool3d`."""
    return dispatch(TORCH_POOLS["adaptive_max_pool3d"], (input,), (output_size, return_indices))


def pool(
    input: Tensor,
    kind: str,
    kernel_size: Ints | None = None,
    stride: Ints | None = None,
    padding: Ints | Sequence[Ints] | str = 0,
    *,
    dilation: Ints = 1,
    convention: str = "valid",
    count_include_pad: bool = True,
    p: float = 2,
    signed: bool = False,
) -> Tensor:
    """Pools `(N, C, *spatial)` over 1 to 3 axes.

    kind: "max", "avg", "sum" or "lp".
    kernel_size: None pools globally. `stride` defaults to it.
    padding: an int, an int or a (before, after) pair per axis, "same_upper" or "same_lower".
    convention: "valid" (floor), "ceil" (torch, ONNX), "full" or "same" (MXNet).
    p, signed: "lp" is the true p-norm; `signed` sums plain powers and keeps the sign in the root.
    """
    arguments = (kind, kernel_size, stride, padding, dilation, convention, count_include_pad, p, signed)
    return dispatch(check_pool, (input,), arguments)


def interpolate(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """As `torch.nn.functional.interpolate`. The linear and cubic modes also take uint8."""
    arguments = (size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    return dispatch(check_interpolate, (input,), arguments)


def upscale(input: Tensor, scale: int = 2) -> Tensor:
    """Repeats each element `scale` times along each of the last two axes."""
    return dispatch(check_upscale, (input,), (scale,))


def downscale(input: Tensor, scale: int = 2, mode: str = "sum") -> Tensor:
    """Each whole block of the last two axes becomes its "sum", its "mean" or its first element ("nearest")."""
    return dispatch(check_downscale, (input,), (scale, mode))


def _corners(align_corners: bool | None) -> bool:
    if align_corners is None and not torch.compiler.is_compiling():
        warnings.warn(
            "Default grid_sample and affine_grid behavior is align_corners=False; pass it to silence this.",
            stacklevel=3,
        )
    return bool(align_corners)


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """As `torch.nn.functional.grid_sample`. fp16 and bf16 data may also come with an fp32 grid."""
    return dispatch(check_grid_sample, (input, grid), (mode, padding_mode, _corners(align_corners)))


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """As `torch.nn.functional.affine_grid`, but never in TF32, and in fp32 under autocast."""
    return dispatch(check_affine_grid, (theta,), (size, _corners(align_corners)))


def spatial_transformer(
    input: Tensor,
    theta: Tensor,
    size: Ints | None = None,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """`grid_sample` on `affine_grid(theta)`, with no grid stored.

    theta: (N, 2, 3), (N, 6), (N, 3, 4) or (N, 12).
    size: the output's spatial size; the input's by default.
    """
    return dispatch(check_spatial_transformer, (input, theta), (size, mode, padding_mode, align_corners))


def warp(input: Tensor, flow: Tensor, mode: str = "bilinear", padding_mode: str = "zeros") -> Tensor:
    """Samples each pixel at its own position plus `flow`: (N, 2, H, W) or (N, 3, D, H, W), in pixels, x first."""
    return dispatch(check_warp, (input, flow), (mode, padding_mode))


def deformable_attention(
    value: Tensor,
    shapes: Sequence[Sequence[int]] | Tensor,
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int] | None = None,
) -> Tensor:
    """Multi-scale deformable attention: (N, Q, heads * D), each query's weighted sum of bilinear samples.

    value: (N, S, heads, D), the levels' pixels one after another. shapes: each level's (H, W).
    locations: (N, Q, heads, L, P, 2), x first, where 0 and 1 are a level's edges. weights: (N, Q, heads, L, P).
    points: a count per level, in which case L and P are one axis of their sum.
    """
    return dispatch(check_deformable_attention, (value, locations, weights), (shapes, points))


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """As `torchvision.ops.roi_align`. fp16 and bf16 data may also come with fp32 boxes."""
    rows = numbered_boxes(boxes) if isinstance(boxes, list | tuple) else boxes
    return dispatch(check_roi_align, (input, rows), (output_size, spatial_scale, sampling_ratio, aligned))  # type: ignore[arg-type]


def interpolate_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    align_corners: bool = False,
) -> Tensor:
    """`cross_entropy` of `input` resized linearly to the size of `target`, without storing the resized logits."""
    if weight is not None and not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a Tensor or None, got {type(weight).__name__}")
    arguments = weight is not None, ignore_index, reduction, label_smoothing, align_corners
    return dispatch(check_interpolate_cross_entropy, (input, target, target if weight is None else weight), arguments)


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, *, backend: str | None = None
) -> Tensor:
    """As `torch.nn.functional.local_response_norm`. `backend` is None, "cudnn" or "triton"."""
    return dispatch(check_local_response_norm, (input,), (size, alpha, beta, k, backend, torch.backends.cudnn.enabled))


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """As `torch.nn.functional.pad`."""
    return dispatch(check_pad, (input,), (pad, mode, value))


def pad_transform(input: Tensor, before: Sequence[int], after: Sequence[int], *, backend: str | None = None) -> Tensor:
    """Zero padding per axis, in axis order; shorter lists name the trailing axes, and negative values crop.

    `backend` is None, "cudnn" or "triton".
    """
    return dispatch(check_pad_transform, (input,), (before, after, backend, torch.backends.cudnn.enabled))
