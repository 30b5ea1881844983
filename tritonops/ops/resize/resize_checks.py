"""The resizing functions. Whole nearest scales are pooling windows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.ops.arguments import (
    FLOATS,
    MAX_ELEMENTS,
    MOVABLE,
    ArgumentError,
    UnsupportedError,
    check_addressable,
    check_dtype,
    check_not_empty,
    check_rank,
    each_axis,
    integer,
    integers,
    keeps_channels_last,
    one_of,
    real,
)
from tritonops.ops.pool.pool_checks import summed
from tritonops.ops.pool.pool_ops import window_sum
from tritonops.ops.pool.pool_plan import Windows
from tritonops.ops.resize.filter_ops import Filtering, filtered_resize
from tritonops.ops.resize.nearest import Resize, nearest
from tritonops.runtime.buffers import HALVES
from tritonops.runtime.call import Call, in_fp32
from tritonops.runtime.devices import autocasts

FILTERED = {"linear": (1,), "bilinear": (2,), "bicubic": (2,), "trilinear": (3,)}
MODE_RANKS = {"nearest": (1, 2, 3), "nearest-exact": (1, 2, 3), "area": (1, 2, 3), **FILTERED}
_TORCHS_OWN = ("lanczos", "inter-area")  # of newer releases
TYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in (*FLOATS, torch.uint8)}


def _scaled(length: int, factor: float) -> int:
    if not 0 < factor < math.inf:
        raise ArgumentError(f"scale_factor must be positive and finite, got {factor}")
    if factor > MAX_ELEMENTS:
        raise ArgumentError(f"scale_factor {factor} gives an output too large to address")
    count = length * int(factor) if factor == int(factor) else torch.sym_int(length * factor)
    if count < 1:
        raise ArgumentError(f"scale_factor {factor} leaves nothing of an axis of length {length}")
    return count


def check_interpolate(input: Tensor, *arguments: Any) -> Call:
    def torchs(x: Tensor) -> Tensor:
        return F.interpolate(x, *arguments)

    if (mode := arguments[2]) in _TORCHS_OWN:
        return Call(None, None, torchs, route="torch", reason=f"mode {mode!r} is torch's")
    if mode not in MODE_RANKS:
        raise UnsupportedError(f"mode must be one of {', '.join(map(repr, MODE_RANKS))}, got {mode!r}")
    return _interpolate(input, *arguments)._replace(torchs=torchs)


def _interpolate(
    input: Tensor, size: Any, scale_factor: Any, mode: str, align_corners: Any, recompute: Any, antialias: bool
) -> Call:
    if align_corners is not None and mode not in FILTERED:
        raise ArgumentError(f"align_corners can only be set with the interpolating modes, not {mode!r}")
    if antialias and (mode not in ("bilinear", "bicubic") or input.dim() != 4):
        raise ArgumentError(
            f"antialias needs the bilinear or bicubic mode and a 4-D input, got {mode!r} and {input.dim()}-D"
        )
    if (size is None) == (scale_factor is None):
        raise ArgumentError("exactly one of size and scale_factor should be defined")
    check_rank("input", input, (3, 4, 5), UnsupportedError)
    rank, how = input.dim() - 2, (mode, bool(align_corners), bool(antialias))
    if rank not in MODE_RANKS[mode]:
        raise UnsupportedError(
            f"mode {mode!r} needs a {MODE_RANKS[mode][0] + 2}-D input, got shape {tuple(input.shape)}"
        )
    if size is not None:
        if recompute:
            raise ArgumentError("recompute_scale_factor is not meaningful with an explicit size")
        return resizing(input, size, (0.0,) * rank, *how)
    factors = [real("scale_factor", factor) for factor in each_axis("scale_factor", scale_factor, rank)]
    check_not_empty(input, rank + 1)
    size = [_scaled(length, factor) for length, factor in zip(input.shape[2:], factors, strict=True)]
    check_addressable("scale_factor", input.shape[:2], size)
    return resizing(input, size, (0.0,) * rank if recompute else factors, *how)


def resizing(
    input: Tensor, size: Any, factors: Sequence[float], mode: str, align_corners: bool = False, antialias: bool = False
) -> Call:
    """A factor of 0 leaves the step to the two sizes."""
    rank, lengths = input.dim() - 2, input.shape[2:]
    check_not_empty(input, rank + 1)
    size, last = integers("size", size, rank, most=MAX_ELEMENTS), keeps_channels_last(input, rank)
    check_addressable("size", input.shape[:2], size)
    if mode == "area":
        return summed(input, Windows(size, last, mean=True))
    if mode in FILTERED:
        check_dtype("input", input, (*FLOATS, torch.uint8))
        name = TYPE_NAMES.get(input.dtype, "")
        types = name, "float32" if input.dtype in HALVES and autocasts(input) else name
        return Call(
            filtered_resize, Filtering(size, last, tuple(factors), mode == "bicubic", antialias, align_corners, *types)
        )
    check_dtype("input", input, MOVABLE)
    # In 2-D alone, torch's CUDA kernel copies an axis that keeps its length.
    factors = [0.0 if rank == 2 and 1 < factors[i] < 2 and size[i] == lengths[i] else factors[i] for i in range(rank)]
    return in_fp32(Call(nearest, Resize(size, last, tuple(factors), mode)), input)


def _blocks(input: Tensor, scale: Any, up: bool) -> Windows:
    if input.dim() < 2:
        raise ArgumentError(f"input must have at least 2 dimensions, got shape {tuple(input.shape)}")
    scale = integer("scale", scale)
    size = tuple(length * scale if up else length // scale for length in input.shape[-2:])
    if not up and any(0 < length < scale for length in input.shape[-2:]):
        raise ArgumentError(f"scale {scale} is larger than the input's last two axes {tuple(input.shape[-2:])}")
    check_addressable("scale", input.shape[:-2], size)
    return Windows(
        size, keeps_channels_last(input, 2), (scale, scale), (scale, scale), (1, 1), (0, 0), (0, 0), transposed=up
    )


def check_upscale(input: Tensor, scale: Any) -> Call:
    check_dtype("input", input, MOVABLE)
    return in_fp32(Call(window_sum, _blocks(input, scale, True)), input)


def check_downscale(input: Tensor, scale: Any, mode: str) -> Call:
    one_of("mode", mode, ("sum", "mean", "nearest"))
    blocks = _blocks(input, scale, False)
    if mode != "nearest":
        return in_fp32(summed(input, blocks._replace(mean=mode == "mean")), input)
    check_dtype("input", input, MOVABLE)
    return in_fp32(Call(window_sum, blocks._replace(kernel=(1, 1))), input)
