"""Local response normalisation in Triton, or through cuDNN with Triton's repair."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import triton

from tritonops.cudnn_bridge.calls import LrnCall
from tritonops.kernels.indexing import Rule
from tritonops.kernels.lrn import LrnSpec, lrn_kernel, lrn_repair_kernel, lrn_scan_kernel
from tritonops.kernels.patches import Patch
from tritonops.plans.axes import SAME, ceil_div, extents_of, merged, type_tag
from tritonops.plans.gather import add_copy, made_dense
from tritonops.plans.patches import ProgramBuilder, make_patch
from tritonops.runtime.buffers import Buffer, memory_order
from tritonops.runtime.launch import Multiple, strides_for
from tritonops.runtime.plan import Plan, config

MAX_UNROLLED_SIZE = 33
_OVERLAP_FROM = 1 << 22
TRY = dict(programs=1 << 30, first=False, overlap=True)

# CHANNELS: per lane. BYTES: the widest access.
CONFIGS = [
    config(warps, CHANNELS=channels, BYTES=size)
    for channels in (4, 8, 16, 32)
    for size in (16, 8, 4)
    for warps in (2, 4)
]


def window_reach(size: int, channels: int) -> tuple[int, int]:
    """How many real channels a window can hold before and after its own."""
    return min(size // 2, channels - 1), min((size - 1) // 2, channels - 1)


@functools.lru_cache(256)
def _spec(
    block: int,
    rank: int,
    axis: int,
    run: int,
    width: int,
    reach: tuple[int, int],
    beta: float,
    positive: bool,
    backward: bool,
) -> LrnSpec:
    behind, ahead = reach
    split = axis == rank - 1

    def patch(channels: Sequence[int]) -> Patch:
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
    return LrnSpec(
        block,
        axis,
        beta,
        positive,
        x,
        grad,
        patch(range(run)),
        tuple(scaled),
        x_cells,
        grad_cells,
        *programs,
        -scaled[0],
    )


def _launch(plan: Plan, axis: int, buffers: Sequence[Any], attrs: Any, peaks: Buffer | None = None) -> None:
    """buffers: (x, grad or None, target). With `peaks` a lane walks all of its pixel's channels."""
    target, backward = buffers[2], buffers[1] is not None
    itemsize, split = target.dtype.itemsize, axis == len(target.shape) - 1
    vector = max(1, min(buffer.vector for buffer in buffers if buffer is not None)) if split else target.vector
    reach = window_reach(attrs.size, target.shape[axis])

    def width_of(choice: triton.Config) -> int:
        return max(
            1, min(vector, int(choice.kwargs["BYTES"]) // itemsize, choice.kwargs["CHANNELS"] if split else vector)
        )

    def fits(choice: triton.Config) -> bool:
        values = (choice.kwargs["CHANNELS"] + sum(reach) * (1 + backward)) * (1 if split else width_of(choice))
        return values * (1 + backward) <= 160 and (
            choice.kwargs["BYTES"] == 16 or choice.kwargs["BYTES"] < vector * itemsize
        )

    default = (
        config(CHANNELS=8, BYTES=16)
        if split
        else config(
            CHANNELS=16 if vector == 1 and (peaks or sum(reach) > 4) else 8,
            BYTES=16 if vector == 1 else 8 if sum(reach) <= 8 else 4,
        )
    )
    name = f"{'backward' if backward else 'forward'} {'channels-last' if split else 'planar'}"
    shape_class = f"{name} size={attrs.size} {type_tag(target)} vector={vector}"
    choice = plan.choose("lrn" if peaks is None else "lrn_repair", shape_class, CONFIGS, default, fits)
    choice = TRY.get("config", choice)
    width = width_of(choice)
    spec = _spec(
        32 * choice.num_warps,
        len(target.shape),
        axis,
        choice.kwargs["CHANNELS"],
        width,
        reach,
        attrs.beta,
        attrs.k > 1e-30 and attrs.alpha >= 0,
        backward,
    )
    counts = [ceil_div(size, step) for size, step in zip(target.shape, spec.target.step, strict=True)]
    if peaks is not None:
        del counts[axis]
    lanes = math.prod(counts)
    launch = functools.partial(plan.launch, programs=ceil_div(lanes, spec.block), warps=choice.num_warps, spec=spec)
    where = lanes, extents_of(counts), (*target.shape[:-1], Multiple(target.shape[-1], width))
    strides = tuple(strides_for(buffer, width) for buffer in buffers)
    arguments = (*where, strides, attrs.alpha / attrs.size, attrs.k)
    P, W = ceil_div(lanes, spec.block), choice.num_warps
    if peaks is None:
        plan.launch(lrn_kernel, P, W, buffers, arguments, spec)
        return
    contrasts = plan.empty(peaks.shape, peaks.dtype) if backward else None
    plan.launch(
        lrn_scan_kernel,
        min(P, TRY["programs"]),
        W,
        (buffers[backward], contrasts or peaks),
        (*where, strides[backward]),
        spec,
    )
    if TRY["first"]:
        plan.steps[-2:] = plan.steps[-1], plan.steps[-2]
    if target.numel >= _OVERLAP_FROM and TRY["overlap"]:
        plan.overlap()
    plan.launch(lrn_repair_kernel, P, W, (*buffers, peaks, contrasts), arguments, spec)


def add_lrn(plan: Plan, x: Buffer, grad: Buffer | None, target: Buffer, attrs: Any) -> None:
    order = memory_order(len(x.shape), attrs.channels_last)
    channel = Rule("window")
    rules, buffers = merged(
        [channel if axis == 1 else SAME for axis in order], [b and b.permute(order) for b in (x, grad, target)]
    )
    _launch(plan, rules.index(channel), buffers, attrs)


def add_cudnn_lrn(
    plan: Plan, x: Buffer, y: Buffer | None, grad: Buffer | None, target: Buffer, peaks: Buffer, attrs: Any
) -> None:
    """Forward, or with `y` and `grad` backward."""
    # Staging through a planar copy costs far less than cuDNN's channels-last kernel, at 11 times.
    result = target if target.is_dense else plan.empty(target.shape, target.dtype)
    shape = (*x.shape[:2], math.prod(x.shape[2:]))
    dense = [
        buffer and made_dense(plan, buffer).view(shape, (shape[1] * shape[2], shape[2], 1))
        for buffer in (x, y, grad, result)
    ]
    peaks = made_dense(plan, peaks)
    plan.steps.append(LrnCall(dense, attrs.size, attrs.alpha, attrs.beta, attrs.k))
    _launch(plan, 1, (dense[0], dense[2], dense[3]), attrs, peaks)
    if result is not target:
        add_copy(plan, result.in_memory_order(True), target.in_memory_order(True))
