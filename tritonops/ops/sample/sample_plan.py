"""Launches of the sampler and of affine_grid."""

import math
from collections.abc import Sequence
from typing import Any

from tritonops.engines.axes import SAME, WHOLE, ceil_div, extents_of
from tritonops.engines.reduce_plan import add_reduce
from tritonops.engines.restage import add_restage, flat_image
from tritonops.engines.task import SUM, Task
from tritonops.ops.sample.coordinates import Coordinates, affine_grid_kernel
from tritonops.ops.sample.sample_kernels import SamplerSpec, sample_backward_kernel, sample_kernel
from tritonops.ops.sample.sample_tiles import Sampling, choose_tile
from tritonops.ops.sample.scatter import Sums
from tritonops.ops.sample.taps import WEIGHTS, interpolant_of
from tritonops.runtime.buffers import VECTOR_BYTES, Buffer, compute_dtype, dense_strides, is_channels_last_strides
from tritonops.runtime.launch import Divisor, Multiple, Static, strides_for
from tritonops.runtime.plan import Plan

_ENOUGH_PROGRAMS = 2048


def _pixel_layout(
    where: Coordinates, samples: int, size: Sequence[int], per_sample: bool
) -> tuple[tuple[Any, ...], int]:
    """(what `lane_pixels` reads, programs). With `per_sample` no program spans two samples."""
    counts = [*size[:-2], ceil_div(size[-2], where.rows), size[-1]]
    used = math.prod(counts)
    pitch = ceil_div(used, where.block) * where.block if per_sample else used
    return (samples, Divisor(pitch), used, extents_of(counts), tuple(size)), ceil_div(samples * pitch, where.block)


def _coordinate_strides(buffer: Buffer | None, source: str, written: bool = False) -> tuple[Any, ...] | None:
    if buffer is None or (source == "theta" and written):
        return None
    if source == "grid" and written:
        return strides_for(buffer, 2 if buffer.shape[-1] == 2 else 1)
    return buffer.in_memory_order(source == "flow").strides


def _theta_partials(plan: Plan, theta_grad: Buffer, programs: int) -> Buffer:
    samples, rows, columns = theta_grad.shape
    return plan.empty((samples, programs // samples, rows * columns), compute_dtype(theta_grad.dtype))


def _add_sum(plan: Plan, partials: Buffer, total: Buffer, groups: int) -> None:
    """Adds up (groups, any, entries) to (groups, entries)."""
    shapes = [(groups, buffer.numel // total.numel, total.numel // groups) for buffer in (partials, total)]
    source, target = (b.view(shape, dense_strides(shape)) for b, shape in zip((partials, total), shapes, strict=True))
    add_reduce(plan, Task((SAME, WHOLE, SAME), source, target, SUM))


def add_affine_grid(plan: Plan, source: Buffer, target: Buffer, align_corners: bool, transposed: bool) -> None:
    grid = source if transposed else target
    if grid.numel == 0:
        plan.zero(target)
        return
    where = Coordinates("grid" if transposed else "theta", grid.shape[-1], align_corners, 128, 4)
    layout, programs = _pixel_layout(where, grid.shape[0], grid.shape[1:-1], True)
    written = _theta_partials(plan, target, programs) if transposed else target
    strides = (source.strides, _coordinate_strides(target, "theta" if transposed else "grid", True))
    plan.launch(
        affine_grid_kernel, programs, 4, (source, written), (layout, strides), where, reach=programs * where.block
    )
    if transposed:
        _add_sum(plan, written, target, target.shape[0])


class _Launches:
    """The choices that one call's launches share."""

    def __init__(self, plan: Plan, x: Buffer, samples: Buffer, attrs: Sampling, name: str, scatters: bool) -> None:
        self.plan = plan
        self.samples, self.channels, *self.input_size = x.shape
        vector = math.gcd(self.channels, VECTOR_BYTES // x.dtype.itemsize)
        last = is_channels_last_strides(x.shape, x.strides)
        rank = len(attrs.size)
        taps, density = len(WEIGHTS[attrs.mode]) ** rank, math.prod(attrs.size) / math.prod(self.input_size)
        # A thin grid is a list of points, and so not smooth. Random taps read whole sectors if channels lie together,
        # which soon pays for a transposed copy; a smooth grid needs more samples than pixels.
        is_list = attrs.source == "grid" and (
            1 in attrs.size or 8 * min(attrs.size) <= max(attrs.size) and min(attrs.size) < 8
        )
        dense = density * taps >= (0.05 if scatters else 0.125) * x.dtype.itemsize if is_list else density >= 2
        self.staged = not last and dense and self.channels >= 8 and vector >= 4 and flat_image(x) is not None
        layout = "staged" if self.staged else "channels-last" if last else "planar"
        layout = "scattered" if layout == "planar" and is_list and self.channels > 4 else layout
        self.choice = choose_tile(plan, x, layout, name, attrs, taps, scatters)
        sizes = self.choice.kwargs
        self.across = "PIXELS" in sizes
        self.width = min(vector, sizes["CHANNELS"]) if self.across else 1
        lanes = sizes.get("PIXELS", 32 * self.choice.num_warps)
        where = Coordinates(attrs.source, rank, attrs.align_corners, lanes, sizes["ROWS"], reverse_order=scatters)
        interpolant = interpolant_of(
            attrs.mode, attrs.padding, attrs.orders, attrs.align_corners, attrs.source == "flow"
        )
        samples_across = self.across and samples.strides[1] == 1
        tile = sizes["CHANNELS"], self.across, samples_across, bool(sizes["MERGE"])
        self.spec = SamplerSpec(where, interpolant, *tile)
        self.layout, self.programs = _pixel_layout(where, self.samples, attrs.size, attrs.source == "theta")
        # Shares cost a backward its partial sums. A planar forward gains from them for longer.
        enough = _ENOUGH_PROGRAMS * (4 if name == "forward" and not self.across else 1)
        self.shares = max(1, min(enough // self.programs, self.channels // (2 * sizes["CHANNELS"])))

    def stage(self, x: Buffer) -> Buffer:
        if not self.staged:
            return x
        staged = self.plan.empty(x.shape, x.dtype, channels_last=True)
        add_restage(self.plan, x, staged)
        return staged

    def strides(self, image: Buffer | None) -> tuple[Any, ...] | None:
        if image is None:
            return None
        image = image.in_memory_order(True)
        return strides_for(image, self.width) if self.across else image.strides

    def launch(self, kernel: Any, buffers: Sequence[Buffer | None], *arguments: Any) -> None:
        channels = Static(self.channels) if self.channels <= 4 else Multiple(self.channels, self.width)
        arguments = (self.layout, tuple(self.input_size), channels, *arguments)
        reach = self.programs * self.spec.where.block
        self.plan.launch(
            kernel, (self.programs, self.shares), self.choice.num_warps, buffers, arguments, self.spec, reach=reach
        )


def add_sample(plan: Plan, attrs: Sampling) -> None:
    (x, coordinates), (target,) = plan.inputs, plan.outputs
    launches = _Launches(plan, x, target, attrs, "forward", False)
    x = launches.stage(x)
    strides = (launches.strides(x), _coordinate_strides(coordinates, attrs.source), launches.strides(target))
    launches.launch(sample_kernel, (x, coordinates, target), strides)


def add_sample_backward(plan: Plan, attrs: Sampling) -> None:
    (grad, x, coordinates), (x_grad, coordinates_grad) = plan.inputs, plan.outputs
    if grad.numel == 0:
        plan.zero(x_grad)
        plan.zero(coordinates_grad)
        return
    deterministic = attrs.deterministic and attrs.wants_input
    only = "-input" if not attrs.wants_coordinates else "" if attrs.wants_input else "-coordinates"
    launches = _Launches(plan, x, grad, attrs, f"backward{only}{'-exact' * deterministic}", attrs.wants_input)

    read = written = shares = None
    scattered = Sums()
    if attrs.wants_input:
        # Lanes along pixels need planar sums to share sectors.
        last = launches.staged or (
            is_channels_last_strides(x.shape, x.strides) and (launches.across or not launches.spec.merge)
        )
        terms = math.prod(attrs.size) * len(WEIGHTS[attrs.mode]) ** len(attrs.size)
        scattered = Sums.zeroed(plan, x_grad, last, deterministic, terms)
    sums, peaks, precision, _ = scattered
    if attrs.wants_coordinates:
        is_theta = attrs.source == "theta"
        written = shares = _theta_partials(plan, coordinates_grad, launches.programs) if is_theta else coordinates_grad
        read = launches.stage(x)
        if launches.shares > 1:
            shares = plan.empty((launches.shares * written.shape[0], *written.shape[1:]), compute_dtype(written.dtype))
    share_stride = written and Multiple(written.numel, math.gcd(len(attrs.size), 2))

    def launch(read: Buffer | None, sums: Buffer | None, shares: Buffer | None) -> None:
        where, moves = _coordinate_strides(coordinates, attrs.source), _coordinate_strides(shares, attrs.source, True)
        strides = (launches.strides(grad), launches.strides(read), where, launches.strides(sums or peaks), moves)
        buffers = (grad, read, coordinates, sums, shares, peaks)
        launches.launch(sample_backward_kernel, buffers, strides, share_stride, precision)

    if deterministic:
        launch(None, None, None)
    launch(read, sums, shares)
    if shares and written and shares is not written:
        _add_sum(plan, shares, written, 1)
    scattered.finish(plan)
    if written and written is not coordinates_grad:
        _add_sum(plan, written, coordinates_grad, x.shape[0])
