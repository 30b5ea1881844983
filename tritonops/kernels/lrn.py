"""Local response normalisation: a lane owns a run of channels, with its halo, in registers."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.kernels.arithmetic import power_and_reciprocal, widen
from tritonops.kernels.indexing import program_lanes, unravel
from tritonops.kernels.patches import Patch, Program, load_patch, store_patch, window_sums

# cuDNN's running sum is off by about this many roundings before we recompute.
TOLERATED = tl.constexpr(4.0)


@dataclass(frozen=True)
class LrnSpec:
    """`scaled` lists the channels, from the origin, whose denominator a lane needs."""

    block: int
    axis: int
    beta: float
    positive: bool  # the denominator's base cannot be tiny or negative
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
        gain, reciprocal = power_and_reciprocal(sums[j] * alpha + k, -SPEC.beta, SPEC.positive)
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
        factor = tl.full([], 2 * SPEC.beta, pulls[0].dtype) * alpha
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
    k: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    coords = unravel(tl.minimum(program_lanes(lanes, SPEC.block), lanes - 1)[:, None], extents)
    _normalise(x, grad, target, coords, sizes, strides, alpha, k, SPEC)


@triton.jit
def _run_peak(
    pointer: tl.tensor, strides: tl.tuple, sizes: tl.tuple, coords: tl.tuple, PATCH: tl.constexpr
) -> tl.tensor:
    """The largest magnitude in a lane's run of channels; a NaN counts as infinite."""
    values = load_patch(pointer, strides, sizes, coords, PATCH, 0)
    peak = tl.abs(widen(values[0]))
    for i in tl.static_range(1, len(values)):
        peak = tl.maximum(peak, tl.abs(widen(values[i])), tl.PropagateNan.ALL)
    return tl.where(peak != peak, float("inf"), peak)


@triton.jit
def lrn_scan_kernel(
    source: tl.tensor,  # x, or the gradient
    measures: tl.tensor,
    lanes: tl.tensor,
    extents: tl.tuple,
    sizes: tl.tuple,  # (batch, channels, pixels)
    strides: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    """Each pixel's largest magnitude or, of a gradient, that over the peak of its quietest run of channels."""
    VECTOR: tl.constexpr = SPEC.target.step[2]
    first = tl.program_id(0).to(lanes.dtype) * SPEC.block
    while first < lanes:
        lane = tl.minimum(first + tl.arange(0, SPEC.block), lanes - 1)[:, None]
        sample, pixel = unravel(lane, extents)
        peak = widen(tl.zeros((SPEC.block, VECTOR), source.dtype.element_ty))
        quietest = peak + float("inf")
        run = tl.zeros([], lanes.dtype)
        while run * SPEC.target.step[1] < sizes[1]:
            here = _run_peak(source, strides, sizes, (sample, tl.zeros_like(sample) + run, pixel), SPEC.target)
            peak, quietest = tl.maximum(peak, here), tl.minimum(quietest, tl.where(here > 0, here, quietest))
            run += 1
        if len(SPEC.spread.results):
            peak = tl.where(peak < float("inf"), peak / quietest, peak)
        tl.store(measures + lane * VECTOR + tl.arange(0, VECTOR)[None, :], peak)
        first += tl.num_programs(0) * SPEC.block


@triton.jit
def lrn_repair_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    target: tl.tensor,
    peaks: tl.tensor,  # the scan of x
    contrasts: tl.tensor,  # and of the gradient
    lanes: tl.tensor,
    extents: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    alpha: tl.tensor,
    k: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Recomputes cuDNN's result for this program's pixels if one of them holds an outlier.

    cuDNN slides a running sum along the channels, so the rounding of one huge term stays in every
    later channel. Going backward the terms hold the gradient too.
    """
    lane = tl.minimum(program_lanes(lanes, SPEC.block), lanes - 1)[:, None]
    place = lane * SPEC.target.step[2] + tl.arange(0, SPEC.target.step[2])[None, :]
    peak = tl.load(peaks + place)
    error = peak * peak * alpha
    if grad is not None:
        error *= tl.maximum(tl.load(contrasts + place) * (2 * SPEC.beta), 1.0)
    if tl.min((error <= k * TOLERATED).to(tl.int32)) == 0:  # a NaN fails the test too
        sample, pixel = unravel(lane, extents)
        run = tl.zeros([], lanes.dtype)
        while run * SPEC.target.step[1] < sizes[1]:
            _normalise(x, grad, target, (sample, tl.zeros_like(sample) + run, pixel), sizes, strides, alpha, k, SPEC)
            run += 1
