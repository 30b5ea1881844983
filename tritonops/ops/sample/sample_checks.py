"""The sampling functions: each checks its arguments and names a source of coordinates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops.ops.arguments import (
    MAX_ELEMENTS,
    ArgumentError,
    UnsupportedError,
    check_addressable,
    check_dtype,
    check_not_empty,
    check_rank,
    integer,
    integers,
    is_sequence,
    one_of,
)
from tritonops.ops.sample.sample_ops import Affine, affine_grid, sample, widening_sample
from tritonops.ops.sample.sample_tiles import Sampling
from tritonops.runtime.buffers import HALVES, is_channels_last
from tritonops.runtime.call import Call, in_fp32
from tritonops.runtime.devices import autocasts


def _rank_of(input: Tensor) -> int:
    check_rank("input", input, (4, 5))
    check_not_empty(input, input.dim() - 2)
    return input.dim() - 2


def check_coordinates(name: str, where: Tensor, data: Tensor) -> None:
    """They have the data's dtype, or fp32 beside 16-bit data. Under autocast any mix below fp64 will do."""
    if where.device != data.device:
        raise ArgumentError(f"{name} must be on the input's device {data.device}, got {where.device}")
    is_half, is_mixed = data.dtype in HALVES, where.dtype in HALVES and autocasts(data) and data.dtype != torch.float64
    if where.dtype != data.dtype and not (is_half and where.dtype == torch.float32) and not is_mixed:
        raise UnsupportedError(
            f"{name} must have the dtype {data.dtype}{' or torch.float32' if is_half else ''}, got {where.dtype}"
        )


def _sampling(
    input: Tensor, source: str, where: Tensor, size: Sequence[int], mode: str, padding_mode: str, align_corners: bool
) -> Call:
    one_of("mode", mode, ("bilinear", "nearest", "bicubic"))
    one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    check_dtype("input", input)
    check_coordinates(source, where, input)
    promotes = autocasts(input) and where.dtype != input.dtype
    check_addressable(source if source == "grid" else "size", input.shape[:2], size)
    last, orders = is_channels_last(input), (0,) * len(size)
    attrs = Sampling(tuple(size), last, source, mode, padding_mode, bool(align_corners), orders)
    if promotes and where.dtype in HALVES:
        return in_fp32(Call(sample, attrs), input, where)
    return Call(widening_sample if promotes else sample, attrs)


def check_grid_sample(input: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> Call:
    rank = _rank_of(input)
    if grid.dim() != input.dim() or grid.shape[0] != input.shape[0] or grid.shape[-1] != rank:
        expected = f"({input.shape[0]}, {'D, ' * (rank - 2)}H, W, {rank})"
        raise ArgumentError(
            f"grid must have shape {expected} for an input of shape {tuple(input.shape)}, got {tuple(grid.shape)}"
        )
    return _sampling(input, "grid", grid, grid.shape[1:-1], mode, padding_mode, align_corners)


def check_spatial_transformer(
    input: Tensor, theta: Tensor, size: Any, mode: str, padding_mode: str, align_corners: bool
) -> Call:
    rank = _rank_of(input)
    matrix, flat = (input.shape[0], rank, rank + 1), (input.shape[0], rank * (rank + 1))
    if tuple(theta.shape) != (flat if theta.dim() == 2 else matrix):
        raise ArgumentError(f"theta must have shape {matrix} or {flat} for this input, got {tuple(theta.shape)}")
    size = input.shape[2:] if size is None else integers("size", size, rank, most=MAX_ELEMENTS)
    call = _sampling(input, "theta", theta, size, mode, padding_mode, align_corners)
    if theta.dim() == 2:
        return call._replace(compose=lambda x, rows: call.perform(x, rows.unflatten(1, (rank, rank + 1))))
    return call


def check_warp(input: Tensor, flow: Tensor, mode: str, padding_mode: str) -> Call:
    expected = (input.shape[0], _rank_of(input), *input.shape[2:])
    if tuple(flow.shape) != expected:
        raise ArgumentError(
            f"flow must have shape {expected} for an input of shape {tuple(input.shape)}, got {tuple(flow.shape)}"
        )
    return _sampling(input, "flow", flow, input.shape[2:], mode, padding_mode, True)


def check_affine_grid(theta: Tensor, size: Any, align_corners: bool) -> Call:
    check_dtype("theta", theta)
    if not is_sequence(size) or len(size) not in (4, 5):
        raise UnsupportedError(f"size must be (N, C, H, W) or (N, C, D, H, W), got {size!r}")
    size = (integer("size", size[0], None, MAX_ELEMENTS), *integers("size", size[1:], len(size) - 1, most=MAX_ELEMENTS))
    rank = len(size) - 2
    if tuple(theta.shape) != (size[0], rank, rank + 1):
        raise ArgumentError(
            f"theta must have shape {(size[0], rank, rank + 1)} for size {size}, got {tuple(theta.shape)}"
        )
    check_addressable("size", (size[0], rank), size[2:])
    return in_fp32(Call(affine_grid, Affine(size[2:], bool(align_corners))), theta)
