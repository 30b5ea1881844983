"""The sampling functions: each checks its arguments and names a source of coordinates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops.ops import plain
from tritonops.ops.arguments import (
    MAX_ELEMENTS,
    ArgumentError,
    UnsupportedError,
    check_addressable,
    check_dtype,
    check_not_empty,
    check_rank,
    integers,
    is_sequence,
    one_of,
)
from tritonops.ops.sampler import Affine, Sampling, affine_grid, sample, widening_sample
from tritonops.runtime.buffers import HALVES, is_channels_last
from tritonops.runtime.dispatch import Call, Operator, autocasts, is_ours, perform


def _rank_of(input: Tensor) -> int:
    check_rank("input", input, (4, 5))
    check_not_empty(input, input.dim() - 2)
    return input.dim() - 2


def _sampling(
    input: Tensor, source: str, where: Tensor, size: Sequence[int], mode: str, padding_mode: str, align_corners: bool
) -> Call:
    one_of("mode", mode, ("bilinear", "nearest", "bicubic"))
    one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    if mode == "bicubic" and len(size) != 2:
        raise ArgumentError(f"mode 'bicubic' needs a 4-D input, got shape {tuple(input.shape)}")
    if where.device != input.device:
        raise ArgumentError(f"{source} must be on the input's device {input.device}, got {where.device}")
    check_dtype("input", input)
    is_half = input.dtype in HALVES
    if where.dtype != input.dtype and not (is_half and where.dtype == torch.float32) and is_ours(input):
        raise UnsupportedError(
            f"{source} must have the dtype {input.dtype}{' or torch.float32' if is_half else ''}, got {where.dtype}"
        )
    check_addressable(source if source == "grid" else "size", input.shape[:2], size)
    last, orders = is_channels_last(input), (0,) * len(size)
    op = widening_sample if where.dtype != input.dtype and autocasts(input) else sample
    return Call(op, Sampling(tuple(size), last, source, mode, padding_mode, bool(align_corners), orders))


def _grid_sample(input: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> Call:
    rank = _rank_of(input)
    if grid.dim() != input.dim() or grid.shape[0] != input.shape[0] or grid.shape[-1] != rank:
        expected = f"({input.shape[0]}, {'D, ' * (rank - 2)}H, W, {rank})"
        raise ArgumentError(
            f"grid must have shape {expected} for an input of shape {tuple(input.shape)}, got {tuple(grid.shape)}"
        )
    return _sampling(input, "grid", grid, grid.shape[1:-1], mode, padding_mode, align_corners)


def _grid_sample_as_torch(*arguments: Any) -> Call:
    """With torch's contiguous result, which a model's own code may `view`."""
    call = _grid_sample(*arguments)
    return Call(call.op, call.attrs._replace(channels_last=False))


def _spatial_transformer(
    input: Tensor, theta: Tensor, size: Any, mode: str, padding_mode: str, align_corners: bool
) -> Call:
    rank = _rank_of(input)
    matrix, flat = (input.shape[0], rank, rank + 1), (input.shape[0], rank * (rank + 1))
    if tuple(theta.shape) != (flat if theta.dim() == 2 else matrix):
        raise ArgumentError(f"theta must have shape {matrix} or {flat} for this input, got {tuple(theta.shape)}")
    size = input.shape[2:] if size is None else integers("size", size, rank, most=MAX_ELEMENTS)
    call = _sampling(input, "theta", theta, size, mode, padding_mode, align_corners)
    if theta.dim() == 2:
        return Call(call.op, call.attrs, lambda x, rows: perform(call, x, rows.unflatten(1, (rank, rank + 1))))
    return call


def _warp(input: Tensor, flow: Tensor, mode: str, padding_mode: str) -> Call:
    expected = (input.shape[0], _rank_of(input), *input.shape[2:])
    if tuple(flow.shape) != expected:
        raise ArgumentError(
            f"flow must have shape {expected} for an input of shape {tuple(input.shape)}, got {tuple(flow.shape)}"
        )
    return _sampling(input, "flow", flow, input.shape[2:], mode, padding_mode, True)


def _affine_grid(theta: Tensor, size: Any, align_corners: bool) -> Call:
    check_dtype("theta", theta)
    if not is_sequence(size) or len(size) not in (4, 5):
        raise UnsupportedError(f"size must be (N, C, H, W) or (N, C, D, H, W), got {size!r}")
    size = integers("size", size, len(size), most=MAX_ELEMENTS)
    rank = len(size) - 2
    if tuple(theta.shape) != (size[0], rank, rank + 1):
        raise ArgumentError(
            f"theta must have shape {(size[0], rank, rank + 1)} for size {size}, got {tuple(theta.shape)}"
        )
    check_addressable("size", (size[0], rank), size[2:])
    return Call(affine_grid, Affine(size[2:], bool(align_corners)))


GRID_SAMPLE = Operator("grid_sample", _grid_sample, plain.grid_sample, "promote")
GRID_SAMPLE_AS_TORCH = Operator("grid_sample", _grid_sample_as_torch, plain.grid_sample, "promote")
SPATIAL_TRANSFORMER = Operator("spatial_transformer", _spatial_transformer, plain.spatial_transformer, "promote")
WARP = Operator("warp", _warp, plain.warp, "promote")
AFFINE_GRID = Operator("affine_grid", _affine_grid, plain.affine_grid, "fp32")
