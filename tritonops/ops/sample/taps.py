"""The taps round a point, their weights and the weights' derivatives, for every sampler."""

from dataclasses import dataclass

import triton
import triton.language as tl

Polynomials = tuple[tuple[float, ...], ...]

_A = -0.75  # the bicubic kernel's parameter
WEIGHTS: dict[str, Polynomials] = {
    "nearest": ((1.0,),),
    "bilinear": ((-1.0, 1.0), (1.0, 0.0)),
    "bicubic": (
        (_A, -2 * _A, _A, 0.0),
        (_A + 2, -_A - 3, 0.0, 1.0),
        (-_A - 2, 2 * _A + 3, -_A, 0.0),
        (-_A, _A, 0.0, 0.0),
    ),
}


def _derivative(polynomials: Polynomials, order: int) -> Polynomials:
    for _ in range(order):
        polynomials = tuple(tuple(c * (len(p) - 1 - i) for i, c in enumerate(p[:-1])) or (0.0,) for p in polynomials)
    return polynomials


@dataclass(frozen=True)
class Interpolant:
    mode: str
    padding: str
    align_corners: bool
    in_pixels: bool  # are the coordinates, and not in [-1, 1]
    orders: tuple[int, ...]  # per axis, which derivative is sampled
    # Per axis and tap, the weight as a polynomial in the fraction, highest power first.
    weights: tuple[Polynomials, ...]
    slopes: tuple[Polynomials, ...]  # their derivatives


def interpolant_of(
    mode: str, padding: str, orders: tuple[int, ...], align_corners: bool = True, in_pixels: bool = False
) -> Interpolant:
    weights, slopes = (tuple(_derivative(WEIGHTS[mode], order + n) for order in orders) for n in (0, 1))
    return Interpolant(mode, padding, align_corners, in_pixels, orders, weights, slopes)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """A NaN goes to `low`."""
    return tl.where(x > low, tl.where(x < high, x, high), low)


@triton.jit
def _pad(position: tl.tensor, size: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """(the position after border or reflection padding, its derivative)."""
    slope = tl.full(position.shape, 1, position.dtype)
    last = (size - 1).to(position.dtype)
    if SPEC.padding == "reflection":
        MARGIN: tl.constexpr = 0.0 if SPEC.align_corners else 0.5
        period = tl.maximum(2 * last + 4 * MARGIN, 1)
        position += MARGIN
        position -= period * tl.floor(position / period + 0.5)
        slope = tl.where(position < 0, -slope, slope)
        position = tl.abs(position) - MARGIN
    if SPEC.padding != "zeros":
        slope = tl.where((position > 0) & (position < last), slope, 0)
        position = clamp(position, tl.zeros_like(last), last)
    return position, slope


@triton.jit
def _evaluate(fraction: tl.tensor, slope: tl.tensor, POLYNOMIALS: tl.constexpr, ORDER: tl.constexpr) -> tl.tuple:
    weights = ()
    for tap in tl.static_range(len(POLYNOMIALS)):
        weight = tl.full(fraction.shape, POLYNOMIALS[tap][0], fraction.dtype)
        for term in tl.static_range(1, len(POLYNOMIALS[tap])):
            weight = weight * fraction + POLYNOMIALS[tap][term]
        for _ in tl.static_range(ORDER):
            weight *= slope
        weights += (weight,)
    return weights


@triton.jit
def axis_taps(coordinate: tl.tensor, size: tl.tensor, AXIS: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """Along one axis: (the taps' indices, their weights, the weights' derivatives)."""
    FAR: tl.constexpr = 2.0**30 if size.dtype == tl.int32 else 2.0**62  # outside, and still an integer
    position, slope = coordinate, tl.full(coordinate.shape, 1, coordinate.dtype)
    if not SPEC.in_pixels:
        span = (size - 1 if SPEC.align_corners else size).to(coordinate.dtype)
        position = (coordinate + 1) * (span * 0.5) - (0.0 if SPEC.align_corners else 0.5)
        slope *= span * 0.5
    if SPEC.mode != "bicubic":
        position, padded_slope = _pad(position, size, SPEC)
        slope *= padded_slope
    else:
        slope = tl.where(tl.abs(position) < FAR, slope, 0)
    if SPEC.mode == "bicubic" or SPEC.padding == "zeros":
        position = clamp(position, tl.full([], -FAR, position.dtype), tl.full([], FAR, position.dtype))
    floor = tl.floor(position)
    fraction = position - floor
    first = floor.to(size.dtype)
    if SPEC.mode == "nearest":
        indices = (first + ((fraction > 0.5) | ((fraction == 0.5) & (first & 1 == 1))).to(size.dtype),)
    elif SPEC.mode == "bilinear":
        indices = (first, first + 1)
    else:  # bicubic pads each tap on its own
        indices = ()
        for tap in tl.static_range(-1, 3):
            indices += ((_pad(floor + tap, size, SPEC)[0]).to(size.dtype),)
    weights = _evaluate(fraction, slope, SPEC.weights[AXIS], SPEC.orders[AXIS])
    return indices, weights, _evaluate(fraction, slope, SPEC.slopes[AXIS], SPEC.orders[AXIS] + 1)


@triton.jit
def tap_places(axes: tl.tuple, pixel: tl.tuple, sizes: tl.tuple, strides: tl.tuple) -> tl.tuple:
    """(offset, whether it is inside the input) of every tap, in row-major order."""
    places = ((pixel[0][0] * strides[0], pixel[1]),)
    for axis in tl.static_range(len(axes)):
        wider = ()
        for i in tl.static_range(len(places)):
            for tap in tl.static_range(len(axes[axis][0])):
                index = axes[axis][0][tap]
                inside = (index >= 0) & (index < sizes[axis])
                wider += ((places[i][0] + index * strides[1 + axis], places[i][1] & inside),)
        places = wider
    return places


@triton.jit
def interpolate(values: tl.tuple, axes: tl.tuple, DERIVATIVE: tl.constexpr) -> tl.tensor:
    """Weighs the taps, innermost axis first, with the derivative's weights on axis DERIVATIVE."""
    for axis in tl.static_range(len(axes) - 1, -1, -1):
        weights = axes[axis][2 if axis == DERIVATIVE else 1]
        fewer = ()
        for first in tl.static_range(0, len(values), len(weights)):
            total = values[first] * weights[0]
            for tap in tl.static_range(1, len(weights)):
                total += values[first + tap] * weights[tap]
            fewer += (total,)
        values = fewer
    return values[0]


@triton.jit
def spread(grad: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """The transpose of `interpolate`: what each tap receives."""
    shares = (grad,)
    for axis in tl.static_range(len(axes)):
        wider = ()
        for i in tl.static_range(len(shares)):
            for tap in tl.static_range(len(axes[axis][1])):
                wider += (shares[i] * axes[axis][1][tap],)
        shares = wider
    return shares
