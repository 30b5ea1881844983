"""Small fixed windows and their transposes, unrolled over a patch of outputs per lane."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.arithmetic import (
    INTERPRETED,
    Reduction,
    beats,
    finish_sum,
    power,
    signed_power,
    split_code,
    summand,
    widen,
)
from tritonops.engines.hopper import await_inputs, beats_in_pairs, where_in_pairs
from tritonops.engines.indexing import Rule, mean_weight, program_lanes, unravel
from tritonops.engines.patch_kernels import Patch, Program, load_patch, origin_of, store_patch, window_sums
from tritonops.runtime.compat import has_hopper


@dataclass(frozen=True)
class StencilSpec:
    block: int
    reduction: Reduction
    transposed: bool
    rules: tuple[Rule, ...]
    fill: float
    source: Patch
    target: Patch
    program: Program
    # "max": tap numbers count from the origin, for each source cell and for each window's first tap.
    source_tags: tuple[int, ...] = ()
    target_tags: tuple[int, ...] = ()
    # "max": per step, (axis, offset) of the first operand's last tap; below 0 it is all padding.
    guards: tuple[tuple[int, int], ...] = ()
    # "unpool": per target cell, (source cell, the tap that the target is in that source's window).
    terms: tuple[tuple[tuple[int, int], ...], ...] = ()


@triton.jit
def _weighted(
    values: tl.tuple, coords: tl.tuple, lengths: tl.tuple, PATCH: tl.constexpr, RULES: tl.constexpr
) -> tl.tuple:
    """Pooled values, each divided by the size of its window."""
    origin = origin_of(coords, PATCH)
    results = ()
    for i in tl.static_range(len(values)):
        weight = tl.full([], 1, values[0].dtype)
        for axis in tl.static_range(len(coords)):
            if RULES[axis].kind == "window":
                weight *= mean_weight(
                    origin[axis] + PATCH.cells[i][axis], lengths[axis], RULES[axis], RULES[axis], weight.dtype
                )
        results += (values[i] * weight,)
    return results


@triton.jit
def stencil_sums(
    terms: tl.tuple,
    coords: tl.tuple,
    source_sizes: tl.tuple,
    target_sizes: tl.tuple,
    SPEC: tl.constexpr,
    OPAQUE: tl.constexpr = False,
) -> tl.tuple:
    """Each window's sum or, where windows differ in size, its mean."""
    if SPEC.reduction.mean and SPEC.transposed:
        terms = _weighted(terms, coords, target_sizes, SPEC.source, SPEC.rules)
    sums = window_sums(terms, SPEC.program, OPAQUE)
    if SPEC.reduction.mean and not SPEC.transposed:
        sums = _weighted(sums, coords, source_sizes, SPEC.target, SPEC.rules)
    return sums


@triton.jit
def _maxima(values: tl.tuple, inner: tl.tuple, radix: tl.tuple, coords: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Each window's maximum and its winner's code. `inner` holds an earlier pass's codes."""
    origin = origin_of(coords, SPEC.source)
    # Comparisons bound this kernel, and vectors of 16-bit floats can take them two at a time.
    HALVES: tl.constexpr = values[0].dtype == tl.float16 or values[0].dtype == tl.bfloat16
    PAIRS: tl.constexpr = not INTERPRETED and has_hopper() and HALVES and values[0].shape[1] > 1 and inner is None
    if not PAIRS:
        values = [widen(value) for value in values]
    tags = ()
    for i in tl.static_range(len(values)):
        tag = tl.full(values[0].shape, SPEC.source_tags[i], tl.int16 if PAIRS else tl.int32)
        if inner is not None:
            tag = tag * radix[0] + inner[i].to(radix[0].dtype)
        tags += (tag,)
    STEPS: tl.constexpr = SPEC.program.steps
    for i in tl.static_range(len(STEPS)):
        if PAIRS:
            later = beats_in_pairs(values[STEPS[i][1]], values[STEPS[i][0]])
            values += (where_in_pairs(later, values[STEPS[i][1]], values[STEPS[i][0]]),)
            tag = where_in_pairs(later, tags[STEPS[i][1]], tags[STEPS[i][0]])
            if SPEC.guards[i][1] < 0:
                padding = origin[SPEC.guards[i][0]] + SPEC.guards[i][1] < 0
                tag = where_in_pairs(-padding.to(tl.int16), tags[STEPS[i][1]], tag)
        else:
            later = beats(values[STEPS[i][1]], values[STEPS[i][0]])
            values += (tl.where(later, values[STEPS[i][1]], values[STEPS[i][0]]),)
            if SPEC.guards[i][1] < 0:  # padding ties with -inf, and must lose
                later |= origin[SPEC.guards[i][0]] + SPEC.guards[i][1] < 0
            tag = tl.where(later, tags[STEPS[i][1]], tags[STEPS[i][0]])
        tags += (tag,)
    maxima, codes = (), ()
    for i in tl.static_range(len(SPEC.program.results)):
        maxima += (values[SPEC.program.results[i]],)
        if inner is not None:
            codes += (tags[SPEC.program.results[i]] - SPEC.target_tags[i] * radix[0],)
        else:
            codes += (tags[SPEC.program.results[i]] - SPEC.target_tags[i],)
    return maxima, codes


@triton.jit
def _unpooled(grads: tl.tuple, codes: tl.tuple, radix: tl.tuple, TERMS: tl.constexpr) -> tl.tuple:
    """Each cell's sum over the windows that it won, and the code that they leave for inner axes."""
    taps, inner = (), ()
    for i in tl.static_range(len(codes)):
        if radix is None:
            tap, rest = codes[i].to(tl.int32), codes[i]
        else:
            tap, rest = split_code(codes[i], radix)
        taps += (tap,)
        inner += (rest,)
    totals, passed = (), ()
    for i in tl.static_range(len(TERMS)):
        total, code = tl.zeros_like(grads[0]), tl.zeros_like(inner[0])
        for j in tl.static_range(len(TERMS[i])):
            won, grad = taps[TERMS[i][j][0]] == TERMS[i][j][1], grads[TERMS[i][j][0]]
            total = tl.where(won, grad if j == 0 else total + grad, total)
            if radix is not None:  # windows that chose one row chose the same place in it
                code = tl.where(won, code | inner[TERMS[i][j][0]], code)
        totals += (total,)
        passed += (code,)
    return totals, passed


@triton.jit
def _lp_pooled_factor(grad: tl.tensor, result: tl.tensor, p: tl.tensor) -> tl.tensor:
    size = tl.abs(widen(result))
    return tl.where(result == 0, 0, widen(grad) * (1.0 / size if p is None else power(size, 1 - p)))


@triton.jit
def _lp_input_factor(x: tl.tensor, p: tl.tensor, REDUCTION: tl.constexpr) -> tl.tensor:
    if p is not None:
        x = signed_power(x, p - 1) if REDUCTION.norm == "norm" else power(x, p - 1)
    return x


@triton.jit
def stencil_kernel(
    source: tl.tensor,
    source_codes: tl.tensor,
    target: tl.tensor,
    target_codes: tl.tensor,
    lp_result: tl.tensor,
    lp_input: tl.tensor,
    lanes: tl.tensor,
    extents: tl.tuple,
    source_sizes: tl.tuple,
    target_sizes: tl.tuple,
    strides: tl.tuple,  # of the six tensors
    radix: tl.tuple,
    scale: tl.tensor,
    p: tl.tensor,
    reverse_order: tl.tensor,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    await_inputs(has_next)
    REDUCTION: tl.constexpr = SPEC.reduction
    # Spare lanes repeat the last one: they store the same bits, and nothing needs a lane mask.
    coords = unravel(tl.minimum(program_lanes(lanes, SPEC.block, reverse_order), lanes - 1)[:, None], extents)
    values = load_patch(source, strides[0], source_sizes, coords, SPEC.source, SPEC.fill)
    earlier_codes = None
    if source_codes is not None:
        earlier_codes = load_patch(source_codes, strides[1], source_sizes, coords, SPEC.source, 0)

    if REDUCTION.kind == "copy":
        results = window_sums(values, SPEC.program)
    elif REDUCTION.kind == "sum":
        if lp_result is not None:
            pooled = load_patch(lp_result, strides[4], source_sizes, coords, SPEC.source, 0)
            inputs = load_patch(lp_input, strides[5], target_sizes, coords, SPEC.target, 0)
            terms = ()
            for i in tl.static_range(len(values)):
                terms += (_lp_pooled_factor(values[i], pooled[i], p),)
        else:
            terms = [summand(value, p, REDUCTION) for value in values]
        sums = stencil_sums(terms, coords, source_sizes, target_sizes, SPEC)
        results = ()
        for i in tl.static_range(len(sums)):
            result = finish_sum(sums[i], scale, p, REDUCTION)
            if lp_result is not None:
                result *= _lp_input_factor(widen(inputs[i]), p, REDUCTION)
            results += (result,)
    else:
        if REDUCTION.kind == "max":
            results, codes = _maxima(values, earlier_codes, radix, coords, SPEC)
        else:
            results, codes = _unpooled([widen(value) for value in values], earlier_codes, radix, SPEC.terms)
        if target_codes is not None:
            store_patch(target_codes, strides[3], target_sizes, coords, SPEC.target, codes)
    store_patch(target, strides[2], target_sizes, coords, SPEC.target, results)
