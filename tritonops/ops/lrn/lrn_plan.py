"""Local response normalisation in Triton, or through cuDNN with Triton's repair."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton

from tritonops.cudnn_bridge.calls import LrnCall
from tritonops.engines.axes import SAME, ceil_div, extents_of, merged, type_tag
from tritonops.engines.gather_plan import add_copy, made_dense
from tritonops.engines.indexing import Rule
from tritonops.engines.patch_kernels import Patch
from tritonops.engines.patch_plan import ProgramBuilder, make_patch
from tritonops.ops.lrn.lrn_kernels import LrnSpec, lrn_kernel, lrn_repair_kernel, lrn_scan_kernel
from tritonops.runtime.buffers import Buffer, dense_strides, memory_order
from tritonops.runtime.launch import Divisor, Multiple, strides_for
from tritonops.runtime.plan import Plan, config

MAX_UNROLLED_SIZE = 33

# CHANNELS: per lane. BYTES: the widest access.
CONFIGS = [
    config(warps, CHANNELS=channels, BYTES=size)
    for channels in (4, 8, 16, 32)
    for size in (16, 8, 4)
    for warps in (2, 4)
]
# A scan of few PROGRAMS keeps pace with cuDNN's kernel, which leaves a third of the bandwidth unused.
SCAN_CONFIGS = [config(PROGRAMS=programs) for programs in (64, 128, 192, 256, 384, 512, 1024)]


class Norm(NamedTuple):
    size: int
    alpha: float
    beta: float
    k: float
    channels_last: bool


def window_reach(size: int, channels: int) -> tuple[int, int]:
    """How many real channels a window can hold before and after its own."""
    return min(size // 2, channels - 1), min((size - 1) // 2, channels - 1)


@functools.lru_cache(256)
def _spec(
    tile: tuple[int, int, int], rank: int, axis: int, reach: tuple[int, int], positive: bool, backward: bool
) -> LrnSpec:
    """tile: (lanes per program, channels per lane, the width of an access)."""
    (block, run, width), (behind, ahead), split = tile, reach, axis == rank - 1

    def patch(channels: Sequence[int], width: int = width) -> Patch:
        step = [run if other == axis else width if other == rank - 1 else 1 for other in range(rank)]
        offsets = [channels if other == axis else [0] for other in range(rank)]
        return make_patch(offsets, step, width, split, [other == axis for other in range(rank)])

    def places(patch: Patch) -> dict[int, int]:
        return {cell[axis]: i for i, cell in enumerate(patch.cells)}

    scaled = range(-ahead, run + behind) if backward else range(run)
    x, grad = patch(range(scaled[0] - behind, scaled[-1] + ahead + 1)), patch(scaled)
    squares, spread = ProgramBuilder(len(x.cells)), ProgramBuilder(len(scaled))
    square_sums = squares.reduce(places(x), [range(j - behind, j + ahead + 1) for j in scaled])
    spread_windows = [range(c - ahead, c + behind + 1) for c in range(run * backward)]
    spread_sums = spread.reduce({j: i for i, j in enumerate(scaled)}, spread_windows)
    x_cells, grad_cells = (tuple(places(part)[j] for j in scaled) for part in (x, grad))
    programs = squares.program(square_sums), spread.program(spread_sums)
    # Narrow stores go as one run, which Triton shuffles so that a warp writes whole sectors.
    patches = x, grad, patch(range(run), run if split and width < 4 else width)
    return LrnSpec(block, axis, positive, *patches, tuple(scaled), x_cells, grad_cells, *programs, -scaled[0])


def _launch(plan: Plan, axis: int, buffers: Sequence[Any], attrs: Norm, scans: Sequence[Buffer | None] = ()) -> None:
    """buffers: (x, grad or None, target). With `scans` this is the repair, whose lanes walk all channels."""
    target, backward = buffers[2], buffers[1] is not None
    itemsize, split = target.dtype.itemsize, axis == len(target.shape) - 1
    vector = max(1, min(buffer.vector for buffer in buffers if buffer is not None)) if split else target.vector
    reach = window_reach(attrs.size, target.shape[axis])

    def width_of(sizes: dict[str, int]) -> int:
        return max(1, min(vector, sizes["BYTES"] // itemsize, sizes["CHANNELS"] if split else vector))

    def fits(choice: triton.Config) -> bool:
        sizes = choice.kwargs
        values = (sizes["CHANNELS"] + sum(reach) * (1 + backward)) * (1 if split else width_of(sizes))
        return values * (1 + backward) <= 160 and (sizes["BYTES"] == 16 or sizes["BYTES"] < vector * itemsize)

    run = 16 if vector == 1 and sum(reach) > 4 and not split else 8
    choice = config(CHANNELS=run, BYTES=16 if split or vector == 1 else 8 if sum(reach) <= 8 else 4)
    if not scans:  # a repair's speed depends on the data, so a sweep cannot tell it
        name = f"{'backward' if backward else 'forward'} {'channels-last' if split else 'planar'}"
        choice = plan.choose(
            "lrn", f"{name} size={attrs.size} {type_tag(target)} vector={vector}", CONFIGS, choice, fits
        )
    width, positive = width_of(choice.kwargs), attrs.k > 1e-30 and attrs.alpha >= 0 and attrs.beta != 0
    run, block = min(choice.kwargs["CHANNELS"], triton.next_power_of_2(target.shape[axis])), 32 * choice.num_warps
    if target.shape[axis] <= 4 and not scans:  # a thread with so few channels takes several lanes
        block *= max(1, (4 if backward else 8) // (run if split else run * width))
    spec = _spec((block, run, width), len(target.shape), axis, reach, positive, backward)
    counts = [ceil_div(size, step) for size, step in zip(target.shape, spec.target.step, strict=True)]
    if scans:
        del counts[axis]
    lanes, sizes = math.prod(counts), (*target.shape[:-1], Multiple(target.shape[-1], width))
    strides = tuple(strides_for(buffer, width) for buffer in buffers)
    arguments = (lanes, extents_of(counts), sizes, strides, attrs.alpha / attrs.size, attrs.beta, attrs.k)
    kernel = lrn_repair_kernel if scans else lrn_kernel
    plan.launch(kernel, ceil_div(lanes, spec.block), choice.num_warps, (*buffers, *scans), arguments, spec)


def add_lrn(plan: Plan, x: Buffer, grad: Buffer | None, target: Buffer, attrs: Norm) -> None:
    order, channel = memory_order(len(x.shape), attrs.channels_last), Rule("window")
    buffers = [buffer and buffer.permute(order) for buffer in (x, grad, target)]
    rules, buffers = merged([channel if axis == 1 else SAME for axis in order], buffers)
    _launch(plan, rules.index(channel), buffers, attrs)


def _add_scan(plan: Plan, source: Buffer, measures: Buffer, backward: bool) -> None:
    _, channels, pixels = source.shape
    name = f"{'backward' if backward else 'forward'} {type_tag(source)}"
    choice = plan.choose("lrn_scan", name, SCAN_CONFIGS, config(PROGRAMS=256))
    programs = min(ceil_div(measures.numel, 128), choice.kwargs["PROGRAMS"])
    plan.overlap_next_two()
    arguments = (measures.numel, channels, Divisor(pixels))
    plan.launch(lrn_scan_kernel, programs, 4, (source, measures), arguments, (128, backward))


def add_cudnn_lrn(plan: Plan, buffers: Sequence[Any], peaks: Buffer, attrs: Norm) -> None:
    """buffers: (x, y, grad, target); the forward has no y or grad."""
    target, backward = buffers[3], buffers[2] is not None
    # Staging through a planar copy costs far less than cuDNN's channels-last kernel, at 11 times.
    result = target if target.is_dense else plan.empty(target.shape, target.dtype)
    shape = (*target.shape[:2], math.prod(target.shape[2:]))
    x, y, grad, flat = (b and made_dense(plan, b).view(shape, dense_strides(shape)) for b in (*buffers[:3], result))
    peaks, contrasts = made_dense(plan, peaks), plan.empty(peaks.shape, peaks.dtype) if backward else None
    _add_scan(plan, grad or x, contrasts or peaks, backward)
    plan.steps.append(LrnCall((x, y, grad, flat), attrs.size, attrs.alpha, attrs.beta, attrs.k))
    _launch(plan, 1, (x, grad, flat), attrs, (peaks, contrasts))
    if result is not target:
        add_copy(plan, result.in_memory_order(True), target.in_memory_order(True))
