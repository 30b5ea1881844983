"""Nearest scaling. Whole scales are pooling windows; torch's float32 rule is a primitive of its own."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.ops import plain
from tritonops.ops.arguments import (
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
    one_of,
    real,
)
from tritonops.ops.geometry import keeps_channels_last
from tritonops.ops.pooling import summed
from tritonops.ops.windows import window_sum
from tritonops.plans.nearest import add_nearest
from tritonops.plans.pooling import Windows
from tritonops.runtime.dispatch import Call, Operator
from tritonops.runtime.op import LinearOp
from tritonops.runtime.plan import Plan


class Resize(NamedTuple):
    size: tuple[int, ...]
    channels_last: bool
    factors: tuple[float, ...]  # 0 where the two sizes set the ratio
    mode: str
    transposed: bool = False


class Nearest(LinearOp):
    Attrs = Resize

    def build(self, plan: Plan, attrs: Resize) -> None:
        add_nearest(plan, plan.inputs[0], plan.outputs[0], attrs)


nearest = Nearest("nearest")


def _scaled(length: int, factor: float) -> int:
    if not 0 < factor < math.inf:
        raise ArgumentError(f"scale_factor must be positive and finite, got {factor}")
    if factor > MAX_ELEMENTS:
        raise ArgumentError(f"scale_factor {factor} gives an output too large to address")
    count = length * int(factor) if factor == int(factor) else torch.sym_int(length * factor)
    if count < 1:
        raise ArgumentError(f"scale_factor {factor} leaves nothing of an axis of length {length}")
    return count


def _interpolate(
    input: Tensor, size: Any, scale_factor: Any, mode: str, align_corners: Any, recompute: Any, antialias: bool
) -> Call:
    if mode not in ("nearest", "nearest-exact", "area"):
        return Call(None, route="torch", reason=f"mode {mode!r} is torch's")
    if align_corners is not None:
        raise ArgumentError(f"align_corners can only be set with the interpolating modes, not {mode!r}")
    if antialias:
        raise ArgumentError(f"antialias is restricted to the bilinear and bicubic modes, not {mode!r}")
    if (size is None) == (scale_factor is None):
        raise ArgumentError("exactly one of size and scale_factor should be defined")
    check_rank("input", input, (3, 4, 5), UnsupportedError)
    rank, lengths = input.dim() - 2, input.shape[2:]
    check_not_empty(input, rank + 1)
    factors = (0.0,) * rank
    if size is not None:
        if recompute:
            raise ArgumentError("recompute_scale_factor is not meaningful with an explicit size")
        resized = integers("size", size, rank, most=MAX_ELEMENTS)
    else:
        given = [real("scale_factor", factor) for factor in each_axis("scale_factor", scale_factor, rank)]
        resized = tuple(_scaled(length, factor) for length, factor in zip(lengths, given, strict=True))
        if not recompute:
            # In 2-D alone, torch's CUDA kernel copies an axis that keeps its length.
            factors = tuple(
                0.0 if rank == 2 and 1 < given[i] < 2 and resized[i] == lengths[i] else given[i] for i in range(rank)
            )
    check_addressable("scale_factor" if size is None else "size", input.shape[:2], resized)
    last = keeps_channels_last(input, rank)
    if mode == "area":
        return summed(input, Windows(resized, last, mean=True))
    check_dtype("input", input, MOVABLE)
    return Call(nearest, Resize(resized, last, factors, mode))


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


def _upscale(input: Tensor, scale: Any) -> Call:
    check_dtype("input", input, MOVABLE)
    return Call(window_sum, _blocks(input, scale, True))


def _downscale(input: Tensor, scale: Any, mode: str) -> Call:
    one_of("mode", mode, ("sum", "mean", "nearest"))
    blocks = _blocks(input, scale, False)
    if mode != "nearest":
        return summed(input, blocks._replace(mean=mode == "mean"))
    check_dtype("input", input, MOVABLE)
    return Call(window_sum, blocks._replace(kernel=(1, 1)))


INTERPOLATE = Operator("interpolate", _interpolate, F.interpolate)
INTERPOLATE_NEAREST = Operator("interpolate", _interpolate, F.interpolate, "fp32")
UPSCALE = Operator("upscale", _upscale, plain.upscale, "fp32")
DOWNSCALE = Operator("downscale", _downscale, plain.downscale, "fp32")
