"""Local response normalisation: a lane owns a run of channels, with its halo, in registers."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.arithmetic import power_and_reciprocal, widen
from tritonops.engines.hopper import await_inputs
from tritonops.engines.indexing import divide, program_lanes, unravel
from tritonops.engines.patch_kernels import Patch, Program, load_patch, store_patch, window_sums

# cuDNN's running sum is off by about this many roundings before we recompute.
TOLERATED = tl.constexpr(4.0)


@dataclass(frozen=True)
class LrnSpec:
    """`scaled` lists the channels, from the origin, whose denominator a lane needs."""

    block: int
    axis: int
    positive: bool  # the denominator's base cannot be tiny or negative, and beta is not 0
    x: Patch
    grad: Patch
    target: Patch
    scaled: tuple[int, ...]
    x_cells: tuple[int, ...]  # for each of `scaled`, its place in the patch
    grad_cells: tuple[int, ...]
    squares: Program  # from x's cells to `scaled`
    spread: Program  # from `scaled` to the target's cells
    own: int  # where the target's cells begin in `scaled`


@triton.jit
def _normalise(
    x: tl.tensor,
    grad: tl.tensor,
    target: tl.tensor,
    coords: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    alpha: tl.tensor,
    beta: tl.tensor,
    k: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """One patch of the result or, given `grad`, of the gradient. `alpha` is already over size."""
    inputs = load_patch(x, strides[0], sizes, coords, SPEC.x, 0)
    if grad is not None:
        grads = load_patch(grad, strides[1], sizes, coords, SPEC.grad, 0)
    inputs = [widen(value) for value in inputs]
    sums = window_sums([value * value for value in inputs], SPEC.squares)
    direct, shared = (), ()
    for j in tl.static_range(len(sums)):
        gain, reciprocal = power_and_reciprocal(sums[j] * alpha + k, -beta, SPEC.positive)
        if grad is None:
            direct += (inputs[SPEC.x_cells[j]] * gain,)
        else:
            direct += (widen(grads[SPEC.grad_cells[j]]) * gain,)
            channel = coords[SPEC.axis] * SPEC.target.step[SPEC.axis] + SPEC.scaled[j]
            real = (channel >= 0) & (channel < sizes[SPEC.axis])
            shared += (tl.where(real, direct[j] * inputs[SPEC.x_cells[j]] * reciprocal, 0),)
    if grad is None:
        results = direct
    else:
        pulls = window_sums(shared, SPEC.spread)
        factor = 2 * beta * alpha
        results = ()
        for i in tl.static_range(len(pulls)):
            results += (direct[SPEC.own + i] - factor * inputs[SPEC.x_cells[SPEC.own + i]] * pulls[i],)
    store_patch(target, strides[2], sizes, coords, SPEC.target, results)


@triton.jit
def lrn_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    target: tl.tensor,
    lanes: tl.tensor,
    extents: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    alpha: tl.tensor,
    beta: tl.tensor,
    k: tl.tensor,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    await_inputs(has_next)
    coords = unravel(tl.minimum(program_lanes(lanes, SPEC.block), lanes - 1)[:, None], extents)
    _normalise(x, grad, target, coords, sizes, strides, alpha, beta, k, SPEC)


@triton.jit
def lrn_scan_kernel(
    source: tl.tensor,  # dense (batch, channels, pixels)
    measures: tl.tensor,
    lanes: tl.tensor,
    channels: tl.tensor,
    pixels: tl.tuple,
    has_next: tl.tensor,
    SPEC: tl.constexpr,  # (block, whether the source is a gradient)
) -> None:
    """Each pixel's largest magnitude or, of a gradient, that over the peak of its quietest run of channels."""
    await_inputs(has_next)
    first = tl.program_id(0).to(lanes.dtype) * SPEC[0]
    while first < lanes:
        lane = tl.minimum(first + tl.arange(0, SPEC[0]), lanes - 1)
        column = source + lane + divide(lane, pixels) * (channels - 1) * pixels[0]
        peak = widen(tl.zeros(lane.shape, source.dtype.element_ty))
        quietest, done = peak + float("inf"), tl.zeros_like(channels)
        while done < channels:
            here = tl.zeros_like(peak)
            for i in tl.static_range(16):
                value = tl.load(column + tl.minimum(done + i, channels - 1) * pixels[0])
                here = tl.maximum(here, tl.abs(widen(value)), tl.PropagateNan.ALL)
            peak = tl.maximum(peak, here, tl.PropagateNan.ALL)
            quietest = tl.where((here > 0) & (here < quietest), here, quietest)
            done += 16
        tl.store(measures + lane, peak / quietest if SPEC[1] else peak)
        first += tl.num_programs(0) * SPEC[0]


@triton.jit
def lrn_repair_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    target: tl.tensor,
    peaks: tl.tensor,  # the scan of x
    contrasts: tl.tensor,  # and of the gradient
    lanes: tl.tensor,
    extents: tl.tuple,
    sizes: tl.tuple,  # (batch, channels, pixels)
    strides: tl.tuple,
    alpha: tl.tensor,
    beta: tl.tensor,
    k: tl.tensor,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Recomputes cuDNN's result for this program's pixels if one of them holds an outlier.

    cuDNN slides a running sum along the channels, so the rounding of one huge term stays in every
    later channel. Going backward the terms hold the gradient too.
    """
    await_inputs(has_next)
    lane = tl.minimum(program_lanes(lanes, SPEC.block), lanes - 1)[:, None]
    place = lane * SPEC.target.step[2] + tl.arange(0, SPEC.target.step[2])[None, :]
    peak = tl.load(peaks + place)
    error = peak * peak * alpha
    if grad is not None:
        error *= tl.maximum(tl.load(contrasts + place) * (2 * beta), 1.0, tl.PropagateNan.ALL)
    if tl.min((error <= k * TOLERATED).to(tl.int32)) == 0:  # a NaN fails the test too
        sample, pixel = unravel(lane, extents)
        run = tl.zeros([], lanes.dtype)
        while run * SPEC.target.step[1] < sizes[1]:
            _normalise(
                x, grad, target, (sample, tl.zeros_like(sample) + run, pixel), sizes, strides, alpha, beta, k, SPEC
            )
            run += 1
