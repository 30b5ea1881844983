"""`roi_align`: its checks, its primitive and its plans. Given the boxes it is linear, and its own transpose."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from tritonops.engines.axes import ceil_div, extents_of, type_tag
from tritonops.engines.restage import add_restage, flat_image
from tritonops.ops.arguments import (
    ArgumentError,
    check_addressable,
    check_dtype,
    check_not_empty,
    check_rank,
    finite,
    integer,
    integers,
)
from tritonops.ops.sample.roi_kernels import RoiSpec, roi_align_backward_kernel, roi_align_kernel
from tritonops.ops.sample.sample_checks import check_coordinates
from tritonops.ops.sample.scatter import Sums
from tritonops.ops.sample.taps import interpolant_of
from tritonops.runtime.buffers import VECTOR_BYTES, Buffer, Layout, compute_dtype, is_channels_last, is_known
from tritonops.runtime.call import Call
from tritonops.runtime.launch import Divisor, Multiple, strides_for
from tritonops.runtime.op import Op, Tensors
from tritonops.runtime.plan import Plan, config

MOST_BINS, MOST_SAMPLES = 4096, 64  # per axis: of a box, and of a bin
MOST_BOXES = 2**27  # what one grid of programs can cover
_PIXELS_PER_BIN = 8  # a channels-last copy of the images pays only if the boxes read a fair part of them
_ENOUGH_PROGRAMS, _MOST_SPLITS = 8192, 4096
_INTERPOLANT = interpolant_of("bilinear", "border", (0, 0), in_pixels=True)
# PARTS threads share a bin or a pixel, and each holds a vector in each of TILES tiles of channels. One part
# is for planar data, where threads lie along bins or pixels.
CONFIGS = [
    config(warps, PARTS=parts, TILES=tiles)
    for parts in (1, 4, 8, 16)
    for tiles in (1, 2, 4, 8)
    for warps in (2, 4)
    if parts * tiles <= 64
]


class Boxes(NamedTuple):
    size: tuple[int, ...]  # of a box's bins
    channels_last: bool
    images: tuple[int, ...]  # (how many, height, width)
    scale: float
    ratio: int  # 0 where the box's size sets it
    aligned: bool
    transposed: bool = False
    deterministic: bool = False


def _is_planar(attrs: Boxes, source: Buffer, count: int) -> bool:
    """Whether threads lie along bins or pixels, on the tensors as they are."""
    if attrs.channels_last and (attrs.transposed or source.strides[1] == 1):
        return False
    is_sparse = _PIXELS_PER_BIN * count * math.prod(attrs.size) < math.prod(attrs.images)
    return is_sparse or source.shape[1] < 4 or (flat_image(source) is None and not attrs.transposed)


def _channels_together(plan: Plan, image: Buffer) -> Buffer:
    if image.strides[1] == 1 or image.shape[1] < 4 or flat_image(image) is None:
        return image
    add_restage(plan, image, staged := plan.empty(image.shape, image.dtype, channels_last=True))
    return staged


def _choose(plan: Plan, attrs: Boxes, source: Buffer, vector: int, across: bool) -> triton.Config:
    parts = 8 if across else 1
    needed = min(triton.next_power_of_2(ceil_div(source.shape[1], parts * vector)), 8)
    name = f"{'backward' if attrs.transposed else 'forward'} {type_tag(source)} vector={vector} tiles={needed}"
    name += " channels-last" * attrs.channels_last + " sparse" * (not across)
    default = config(PARTS=parts, TILES=min(needed, 8 if attrs.transposed and source.dtype.itemsize < 4 else 4))

    def fits(choice: triton.Config) -> bool:
        return (choice.kwargs["PARTS"] > 1) == across and math.prod(choice.kwargs.values()) <= parts * needed

    return plan.choose("roi_align", name, CONFIGS, default, fits)


def _add_roi_align(plan: Plan, attrs: Boxes) -> None:
    (source, boxes), (target,), back = plan.inputs, plan.outputs, attrs.transposed
    channels, count = source.shape[1], boxes.shape[0]
    across = not _is_planar(attrs, source, count)
    source = _channels_together(plan, source) if across else source
    itemsize = (compute_dtype(source.dtype) if back else source.dtype).itemsize
    vector = math.gcd(channels, VECTOR_BYTES // itemsize) if across else min(4, triton.next_power_of_2(channels))
    choice = _choose(plan, attrs, source, vector, across)
    parts, tiles = choice.kwargs["PARTS"], choice.kwargs["TILES"]
    block, width = 32 * choice.num_warps // parts, parts * vector
    spec = RoiSpec(_INTERPOLANT, block, width, tiles, attrs.aligned, attrs.ratio == 0, across, attrs.channels_last)
    sums = Sums.zeroed(plan, target, across, attrs.deterministic, count) if back else Sums(target)
    images = [image and image.in_memory_order(True) for image in (source, sums.sums)]
    strides = [strides_for(image, vector) if across else image and image.strides for image in images]
    sizes = attrs.images[0], attrs.images[1:], attrs.size, attrs.ratio
    shared = sizes, Multiple(channels, vector if across else 1), (strides[0], boxes.strides, strides[1]), attrs.scale
    if back:
        shares = max(12, min(64, _ENOUGH_PROGRAMS // count))
        for written in [None] * bool(sums.peaks) + [sums.sums]:
            buffers, numbers = (source, boxes, written, sums.peaks), (*shared, Divisor(shares), sums.precision)
            plan.launch(roi_align_backward_kernel, count * shares, choice.num_warps, buffers, numbers, spec)
        sums.finish(plan)
    else:
        lanes = count * math.prod(attrs.size)
        most = _ENOUGH_PROGRAMS * block // lanes if across else _MOST_SPLITS
        splits = max(1, min(ceil_div(channels, width * tiles), most))
        grid, arguments = (ceil_div(lanes, block), splits), (lanes, extents_of((count, *attrs.size)), *shared)
        plan.launch(roi_align_kernel, grid, choice.num_warps, (source, boxes, target), arguments, spec)


def _axis_weights(attrs: Boxes, start: Tensor, end: Tensor, bins: int, size: int) -> Tensor:
    """(boxes, bins, pixels), from the samples that lie within a pixel of each pixel."""
    length = ((end - start) if attrs.aligned else (end - start).clamp(min=1))[:, None, None, None] / bins
    grid = length.ceil().clamp(min=0) if attrs.ratio == 0 else torch.full_like(length, attrs.ratio)
    bin, pixel, number = (torch.arange(n, device=start.device) for n in (bins, size, attrs.ratio or 6))
    origin, spacing = start[:, None, None, None] + bin[:, None, None] * length, length / grid.clamp(min=1)
    if attrs.ratio == 0:
        number = number + ((pixel[:, None] - 1 - origin) / spacing - 0.5).floor().nan_to_num().clamp(min=0)
    position = origin + (number + 0.5) * spacing
    weights = (1 - (position.clamp(0, size - 1) - pixel[:, None]).abs()).clamp(min=0) / grid.clamp(min=1)
    return torch.where((number < grid) & (position >= -1) & (position <= size), weights, 0).sum(3)


class RoiAlign(Op):
    Attrs = Boxes
    inputs = ("input", "boxes")
    batching = "none"

    def results(self, attrs: Boxes, *tensors: Any) -> Sequence[Layout]:
        count, *size = attrs.images if attrs.transposed else (tensors[1].shape[0], *attrs.size)
        return (Layout((count, tensors[0].shape[1], *size), tensors[0].dtype, attrs.channels_last),)

    def build(self, plan: Plan, attrs: Boxes) -> None:
        if plan.inputs[0].numel == 0:
            plan.zero(plan.outputs[0])
        else:
            _add_roi_align(plan, attrs)

    def plain(self, attrs: Boxes, *tensors: Tensor) -> Tensors:
        x, boxes = (tensor.to(compute_dtype(tensors[0].dtype)) for tensor in (tensors[0], tensors[1].detach()))
        corners, image = boxes[:, 1:] * attrs.scale - 0.5 * attrs.aligned, boxes[:, 0]
        is_sound = (image > -1) & (image < attrs.images[0]) & corners.isfinite().all(1)
        down, along = (
            _axis_weights(attrs, corners[:, 1 - i], corners[:, 3 - i], attrs.size[i], attrs.images[1 + i])
            for i in (0, 1)
        )
        down, along = (torch.where(is_sound[:, None, None], weights, 0) for weights in (down, along))
        each = zip(down, torch.where(is_sound, image, 0).long(), along, strict=True)
        parts = [rows @ x.index_select(0, index[None]) @ columns.T for rows, index, columns in each]
        return (torch.cat([x.new_empty(0, x.shape[1], *attrs.size), *parts]),)

    def save(self, attrs: Boxes, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs[1:]

    def adjoint(self, attrs: Boxes, input_shape: Sequence[int]) -> Boxes:
        return attrs._replace(transposed=not attrs.transposed)

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        adjoint = ctx.adjoint._replace(deterministic=torch.are_deterministic_algorithms_enabled())
        return self(adjoint, grads[0], saved[0].detach())[0], None

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        return self(ctx.attrs, tangents[0], saved[0].detach())


roi_align_op = RoiAlign("roi_align")


def numbered_boxes(boxes: Sequence[Tensor]) -> Tensor:
    """(K, 5) from a (k, 4) per image."""
    if not boxes or not all(isinstance(part, Tensor) and part.dim() == 2 and part.shape[1] == 4 for part in boxes):
        raise ArgumentError("boxes must be a (K, 5) tensor, or a list of one (k, 4) tensor per image")
    dtype = compute_dtype(boxes[0].dtype)  # 16 bits cannot count many images
    return torch.cat(
        [torch.nn.functional.pad(part.to(dtype), (1, 0), value=number) for number, part in enumerate(boxes)]
    )


def check_roi_align(input: Tensor, boxes: Tensor, output_size: Any, scale: Any, ratio: Any, aligned: Any) -> Call:
    check_rank("input", input, (4,))
    check_dtype("input", input)
    check_not_empty(input, 2)
    if boxes.dim() != 2 or boxes.shape[1] != 5:
        raise ArgumentError(f"boxes must have shape (K, 5), as (image, x1, y1, x2, y2), got {tuple(boxes.shape)}")
    if is_known(boxes.shape[0] > MOST_BOXES):
        raise ArgumentError(f"boxes is past the limit of {MOST_BOXES} rows: got {boxes.shape[0]}")
    check_coordinates("boxes", boxes, input)
    size = integers("output_size", output_size, 2, most=MOST_BINS)
    check_addressable("output_size", (boxes.shape[0], input.shape[1]), size)
    samples = max(integer("sampling_ratio", ratio, None, MOST_SAMPLES), 0)
    images = (input.shape[0], *input.shape[2:])
    attrs = Boxes(size, is_channels_last(input), images, finite("spatial_scale", scale), samples, bool(aligned))
    return Call(roi_align_op, attrs)
