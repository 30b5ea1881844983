"""Multi-scale deformable attention: its checks, primitives and plans."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from tritonops.engines.axes import ceil_div, extents_of, type_tag
from tritonops.engines.gather_plan import made_dense
from tritonops.ops.arguments import (
    ArgumentError,
    check_addressable,
    check_dtype,
    check_rank,
    integer,
    integers,
    is_sequence,
)
from tritonops.ops.sample.deformable_kernels import DeformableSpec, deformable_backward_kernel, deformable_kernel
from tritonops.ops.sample.deformable_windows import TILE_WIDTH, WindowSpec, deformable_window_kernel
from tritonops.ops.sample.sample_checks import check_coordinates
from tritonops.ops.sample.sample_ops import sample
from tritonops.ops.sample.sample_tiles import Sampling
from tritonops.ops.sample.scatter import Sums
from tritonops.ops.sample.taps import interpolant_of
from tritonops.runtime.buffers import VECTOR_BYTES, Buffer, Layout, compute_dtype, is_known
from tritonops.runtime.call import Call
from tritonops.runtime.compat import forward_ad_level
from tritonops.runtime.launch import Multiple, strides_for
from tritonops.runtime.op import Op, Tensors, wants_higher_order
from tritonops.runtime.plan import Plan, config

MOST_LEVELS = 64
MOST_CHANNELS = 4096  # per head: one program holds them all, and takes longer to compile with each
_INTERPOLANT = interpolant_of("bilinear", "zeros", (0, 0), in_pixels=True)
# A lane holds at most VECTORS vectors of BYTES. RUN: points per turn of the loop.
CONFIGS = [
    config(warps, BYTES=size, VECTORS=vectors, RUN=run)
    for size, vectors in ((16, 2), (16, 1), (8, 1))
    for run in (2, 4)
    for warps in (4, 8)
]
# One warp takes a tile of queries, and ROWS of their window at once. A second costs more in barriers than it saves.
WINDOW_CONFIGS = [config(1, ROWS=rows, REGISTERS=most) for rows in (1, 2) for most in (168, 255)]


class Levels(NamedTuple):
    heights: tuple[int, ...]
    widths: tuple[int, ...]
    points: tuple[int, ...]
    wants_value: bool = False
    wants_locations: bool = False
    wants_weights: bool = False
    deterministic: bool = False


def _composed(
    sampler: Callable[..., Tensor], attrs: Levels, value: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    """From a `grid_sample` of each level, for other devices and for higher derivatives."""
    (batch, _, heads, channels), dtype = value.shape, compute_dtype(value.dtype)
    images = value.to(dtype).permute(0, 2, 3, 1).flatten(0, 1)
    images = images.split([height * width for height, width in zip(attrs.heights, attrs.widths, strict=True)], 2)
    grids = (2 * locations.to(dtype) - 1).transpose(1, 2).flatten(0, 1).split(list(attrs.points), 2)
    samples = [
        sampler(image.unflatten(2, size), grid) for image, grid, *size in zip(images, grids, *attrs[:2], strict=True)
    ]
    total = (torch.cat(samples, 3) * weights.to(dtype).transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
    return total.view(batch, heads * channels, locations.shape[1]).transpose(1, 2).contiguous().to(value.dtype)


def _from_samples(attrs: Levels, *tensors: Tensor) -> Tensor:
    def sampler(image: Tensor, grid: Tensor) -> Tensor:
        sampling = Sampling(tuple(grid.shape[1:3]), False, "grid", "bilinear", "zeros", False, (0, 0))
        return sample(sampling, image, grid)[0]

    return _composed(sampler, attrs, *tensors)


def _levels(attrs: Levels, tile: tuple[int, int]) -> tuple[tuple[tuple[int, ...], ...], int]:
    """(what `level_of` reads, how many tiles of this height and width cover all levels)."""
    sizes = list(zip(attrs.heights, attrs.widths, strict=True))
    tiles = [math.prod(map(ceil_div, size, tile)) for size in sizes]
    firsts = [itertools.accumulate(counts, initial=0) for counts in (attrs.points, map(math.prod, sizes), tiles)]
    return tuple(zip(firsts[0], attrs.heights, attrs.widths, *firsts[1:], strict=False)), sum(tiles)


def _suits_windows(attrs: Levels, value: Buffer, queries: int) -> bool:
    is_narrow = value.dtype != torch.float64 and value.shape[3] <= 64 and max(*attrs.heights, *attrs.widths) < 2**22
    return is_narrow and queries == value.shape[1] and min(attrs.points) == max(attrs.points) <= 8


class _Launches:
    """What the launches of one call share."""

    def __init__(self, plan: Plan, attrs: Levels, inputs: Sequence[Buffer], scatters: bool) -> None:
        self.plan, self.attrs, (self.value, *coordinates) = plan, attrs, inputs
        self.coordinates = [made_dense(plan, buffer) for buffer in coordinates]
        (batch, pixels, heads, channels), (_, queries, _, points) = self.value.shape, coordinates[1].shape
        self.has_windows = scatters and _suits_windows(attrs, self.value, queries)
        scatters_all = scatters and not self.has_windows
        # An atomic takes 16 bytes of fp32 sums, and a wider vector would touch each sector twice.
        itemsize = (compute_dtype(self.value.dtype) if scatters_all else self.value.dtype).itemsize
        widest = math.gcd(channels, VECTOR_BYTES // itemsize)
        name = f"{plan.name.partition('::')[2]} {type_tag(self.value)} vector={widest} run={math.gcd(points, 4)}"
        name += " pixels" * (queries == pixels)
        vectors = 2 if channels * itemsize >= 128 and not scatters_all else 1
        choice = plan.choose("deformable", name, CONFIGS, config(BYTES=16, VECTORS=vectors, RUN=4))
        vector, run = max(1, min(widest, choice.kwargs["BYTES"] // itemsize)), math.gcd(points, choice.kwargs["RUN"])
        parts, self.warps = triton.next_power_of_2(channels // vector), choice.num_warps
        vectors = min(parts, choice.kwargs["VECTORS"]) if parts * vector == channels else 1
        count = max(1, 32 * self.warps * vectors // parts)
        self.spec = DeformableSpec(_INTERPOLANT, count, parts // vectors, vectors, vector, run)
        self.counts, levels = (batch, heads, ceil_div(queries, count)), _levels(attrs, (1, 1))[0]
        sizes = queries, heads, Multiple(channels, vector), points
        self.arguments = sizes, extents_of(self.counts), strides_for(self.value, vector), levels

    def launch(self, kernel: Any, buffers: Sequence[Buffer | None], *arguments: Any) -> None:
        self.plan.launch(kernel, math.prod(self.counts), self.warps, buffers, (*self.arguments, *arguments), self.spec)

    def launch_windows(self, grad: Buffer, sums: Buffer | None, scattered: Sums, taken: Buffer) -> None:
        choice = self.plan.choose("deformable_window", type_tag(grad), WINDOW_CONFIGS, config(1, ROWS=1, REGISTERS=168))
        queries, points = 32 * choice.num_warps, self.attrs.points[0]
        levels, tiles = _levels(self.attrs, (queries // TILE_WIDTH.value, TILE_WIDTH.value))
        channels, counts = max(16, triton.next_power_of_2(self.value.shape[3])), (*self.counts[:2], tiles, len(levels))
        spec = WindowSpec(queries, points, math.gcd(points, 4), channels, choice.kwargs["ROWS"])
        buffers = grad, *self.coordinates, sums, scattered.peaks, taken
        arguments = self.arguments[0], extents_of(counts), levels, scattered.precision
        programs, most = math.prod(counts), choice.kwargs["REGISTERS"]
        self.plan.launch(deformable_window_kernel, programs, choice.num_warps, buffers, arguments, spec, registers=most)


class Deformable(Op):
    Attrs = Levels
    inputs = ("value", "locations", "weights")
    batching = "first axis"

    def results(self, attrs: Levels, *tensors: Any) -> Sequence[Layout]:
        batch, _, heads, channels = tensors[0].shape
        return (Layout((batch, tensors[1].shape[1], heads * channels), tensors[0].dtype),)

    def build(self, plan: Plan, attrs: Levels) -> None:
        launches = _Launches(plan, attrs, plan.inputs, False)
        launches.launch(deformable_kernel, (launches.value, *launches.coordinates, plan.outputs[0]))

    def plain(self, attrs: Levels, *tensors: Tensor) -> Tensors:
        return (_composed(lambda image, grid: F.grid_sample(image, grid, align_corners=False), attrs, *tensors),)

    def save(self, attrs: Levels, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        if wants_higher_order():
            return torch.func.vjp(lambda *inputs: _from_samples(ctx.attrs, *inputs), *saved)[1](grads[0])
        wants = ctx.needs_input_grad[-3:]
        attrs = Levels._make((*ctx.attrs[:3], *wants, torch.are_deterministic_algorithms_enabled()))
        gradients = deformable_backward(attrs, grads[0], *saved)
        return [gradient if wanted else None for gradient, wanted in zip(gradients, wants, strict=True)]


class DeformableBackward(Op):
    """The three gradients. One that is not wanted comes back empty."""

    Attrs = Levels
    inputs = ("grad", "value", "locations", "weights")
    outputs, differentiable, batching = 3, 0, "first axis"

    def results(self, attrs: Levels, *tensors: Any) -> Sequence[Layout]:
        pairs = zip(tensors[1:], attrs[3:6], strict=True)
        return [Layout(tuple(t.shape) if wanted else (t.shape[0], 0), t.dtype) for t, wanted in pairs]

    def build(self, plan: Plan, attrs: Levels) -> None:
        if plan.inputs[0].numel == 0:
            for output in plan.outputs:
                plan.zero(output)
            return
        launches, grad = _Launches(plan, attrs, plan.inputs[1:], attrs.wants_value), made_dense(plan, plan.inputs[0])
        (batch, pixels, heads, channels), sums = launches.value.shape, Sums()
        if attrs.wants_value:
            image = plan.outputs[0].view(
                (batch, heads * channels, pixels), (pixels * heads * channels, 1, heads * channels)
            )
            sums = Sums.zeroed(plan, image, True, attrs.deterministic, 4 * grad.shape[1] * sum(attrs.points))
        moves = [buffer if buffer.numel else None for buffer in plan.outputs[1:]]
        taken = plan.empty(launches.coordinates[1].shape, torch.int8) if launches.has_windows else None
        for sum_buffer, written in [(None, [None, None])] * bool(sums.peaks) + [(sums.sums, moves)]:
            if taken:
                launches.launch_windows(grad, sum_buffer, sums, taken)
            value = launches.value if any(written) else None
            buffers = grad, value, *launches.coordinates, sum_buffer, sums.peaks, taken, *written
            launches.launch(deformable_backward_kernel, buffers, pixels, sums.precision)
        sums.finish(plan)


deformable = Deformable("deformable_attention")
deformable_backward = DeformableBackward("deformable_attention_backward")


def check_deformable_attention(value: Tensor, locations: Tensor, weights: Tensor, shapes: Any, points: Any) -> Call:
    check_rank("value", value, (4,))
    check_dtype("value", value)
    if not is_sequence(shapes) or not 1 <= len(shapes) <= MOST_LEVELS or not all(map(is_sequence, shapes)):
        raise ArgumentError(
            f"shapes must list (height, width) for each of 1 to {MOST_LEVELS} levels, got {shapes!r:.200}"
        )
    sizes = [integers("shapes", size, 2) for size in shapes]
    (batch, pixels, heads, channels), count = value.shape, len(sizes)
    if is_known(channels > MOST_CHANNELS):
        raise ArgumentError(f"value is past the limit of {MOST_CHANNELS} channels per head: got {channels}")
    if (area := sum([height * width for height, width in sizes])) != pixels:
        raise ArgumentError(
            f"shapes {sizes} hold {area} pixels, but value has shape {tuple(value.shape)}, with {pixels}"
        )
    check_rank("locations", locations, (6,) if points is None else (5,))
    each = (integer("points", locations.shape[4]),) * count if points is None else integers("points", points, count)
    expected = (batch, locations.shape[1], heads, *((count, each[0]) if points is None else (sum(each),)))
    for name, tensor, shape in (("locations", locations, (*expected, 2)), ("weights", weights, expected)):
        check_coordinates(name, tensor, value)
        if tuple(tensor.shape) != shape:
            raise ArgumentError(
                f"{name} must have shape {shape} for this value and these levels, got {tuple(tensor.shape)}"
            )
    check_addressable("locations", (batch, heads, channels), expected[1:2])
    attrs = Levels(tuple(size[0] for size in sizes), tuple(size[1] for size in sizes), each)

    def flattened(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        tensors = value, locations.flatten(3, -2), weights.flatten(3)
        return _from_samples(attrs, *tensors) if forward_ad_level() >= 0 else deformable(attrs, *tensors)[0]

    return Call(deformable, attrs, flattened)
