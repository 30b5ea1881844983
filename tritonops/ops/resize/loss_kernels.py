"""Cross entropy of linearly resized logits, which exist only in registers.

Along an axis, cell c holds the labels between pixels c and c + 1, for c from -1 to the last pixel. A lane loads a
cell's corners once for many labels. Both directions blend them by the same operations, so a probability never passes
1. Logits are in bits: the exponential is then one instruction.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops.engines.arithmetic import exp2, log2, narrow, widen
from tritonops.engines.filter_taps import Filter, position_of, window_start
from tritonops.engines.hopper import await_inputs
from tritonops.engines.indexing import offset_of, program_lanes, unravel

_LOWEST = tl.constexpr(-1e30)  # stands for -inf, which a blend would turn into NaN
_HOPELESS = tl.constexpr(1e20)  # a loss past this came from _LOWEST


@dataclass(frozen=True)
class LossSpec:
    filter: Filter
    block: int
    rows: int  # of labels, that a lane takes at once
    classes: int  # likewise
    blends_depth: bool
    blends_plane: bool
    smooths: bool
    classes_last: bool = False  # among the lanes


@triton.jit
def _last_pixel(axis: tl.tuple) -> tl.tensor:
    return axis.length - 3  # see loss_plan.cells_of


@triton.jit
def _cell_of(label: tl.tensor, axis: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    return tl.floor(position_of(label, axis.step, SPEC.filter)).to(label.dtype)


@triton.jit
def _fraction(label: tl.tensor, cell: tl.tensor, axis: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """The weight of the cell's second pixel. The maximum keeps the compiler from fusing, in one kernel only."""
    fraction = tl.maximum(position_of(label, axis.step, SPEC.filter), -1) - cell.to(axis.step.dtype)
    return tl.where(cell < 0, 1, tl.where(cell < _last_pixel(axis), fraction, 0))


@triton.jit
def _sides(cell: tl.tensor, axis: tl.tuple, stride: tl.tensor) -> tl.tuple:
    last = _last_pixel(axis)
    return tl.minimum(tl.maximum(cell, 0), last) * stride, tl.minimum(cell + 1, last) * stride


@triton.jit
def _planes(label: tl.tensor, axis: tl.tuple, stride: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """(the offsets of the two planes that a label lies between, the second one's weight)."""
    if SPEC.blends_depth:
        cell = _cell_of(label, axis, SPEC)
        found = _sides(cell, axis, stride) + (_fraction(label, cell, axis, SPEC),)
    else:
        found = (label * stride,)
    return found


@triton.jit
def _blend(first: tl.tensor, second: tl.tensor, fraction: tl.tensor) -> tl.tensor:
    return tl.fma(fraction, second - first, first)


@triton.jit
def _pixel(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    value = widen(tl.load(pointer, mask, float("-inf")))
    return tl.maximum(value * tl.full([], 1.4426950408889634, value.dtype), _LOWEST, tl.PropagateNan.ALL)


@triton.jit
def _corners(
    logits: tl.tensor, planes: tl.tuple, rows: tl.tuple, columns: tl.tuple, mask: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    found = ()
    for corner in tl.static_range(4 if SPEC.blends_plane else 1):
        offset = rows[corner // 2] + columns[corner % 2]
        value = _pixel(logits + (planes[0] + offset), mask)
        if SPEC.blends_depth:
            value = _blend(value, _pixel(logits + (planes[1] + offset), mask), planes[2])
        found += (value,)
    return found


@triton.jit
def _line(corners: tl.tuple, across: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """A class's logits down one column of a cell, as (the top one, their rise)."""
    if SPEC.blends_plane:
        top = _blend(corners[0], corners[1], across)
        line = top, _blend(corners[2], corners[3], across) - top
    else:
        line = corners[0], tl.zeros_like(corners[0])
    return line


@triton.jit
def _logit(line: tl.tuple, down: tl.tensor) -> tl.tensor:
    return tl.fma(down, line[1], line[0])


@triton.jit
def _class_weight(weights: tl.tensor, number: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return mask.to(DTYPE) if weights is None else tl.load(weights + number, mask, 0).to(DTYPE)


@triton.jit
def _label(pointer: tl.tensor, inside: tl.tensor, weights: tl.tensor, rule: tl.tuple) -> tl.tuple:
    """(its class, whether it counts, its weight). A label outside the classes weighs NaN."""
    classes, ignored, smoothing = rule
    label = tl.load(pointer, inside, 0).to(tl.int64)
    counts, known = inside & (label != ignored), label.to(tl.uint64) < classes.to(tl.uint64)
    number = tl.where(known, label.to(classes.dtype), 0)
    weight = tl.where(known, _class_weight(weights, number, counts, smoothing.dtype), float("nan"))
    return number, counts, tl.where(counts, weight, 0)


@triton.jit
def loss_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    log_sums: tl.tensor,
    losses: tl.tensor,
    partials: tl.tensor,
    lanes: tl.tensor,
    extents: tl.tuple,
    axes: tl.tuple,
    strides: tl.tuple,
    rule: tl.tuple,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """A lane takes some labels of one column of one cell, through all classes, with a running softmax."""
    await_inputs(has_next)
    logit_strides, label_strides, dense_strides = strides
    classes, _, smoothing = rule
    REAL: tl.constexpr = smoothing.dtype
    lane = program_lanes(lanes, SPEC.block)
    image, z, group, part, x = unravel(tl.minimum(lane, lanes - 1), extents)
    if SPEC.rows == 1:
        cell, first, end = _cell_of(group, axes[1], SPEC), group, group + 1
    else:
        cell, first = group - 1, window_start(group, axes[1], starts, SPEC.filter) + part * SPEC.rows
        end = window_start(group + 1, axes[1], starts, SPEC.filter)
    column = _cell_of(x, axes[2], SPEC)
    planes, across = _planes(z, axes[0], logit_strides[2], SPEC), _fraction(x, column, axes[2], SPEC)
    rows, columns = _sides(cell, axes[1], logit_strides[3]), _sides(column, axes[2], logit_strides[4])
    logits += image * logit_strides[0]

    zero, downs, peaks, sums = tl.zeros(lane.shape, REAL), (), (), ()
    for row in tl.static_range(SPEC.rows):
        downs += (_fraction(first + row, cell, axes[1], SPEC),)
        peaks, sums = peaks + (zero + _LOWEST,), sums + (zero,)
    weighted, all_weights, done = (zero, zero), tl.zeros_like(smoothing), tl.zeros_like(classes)
    while done < classes:
        lines = ()
        for k in tl.static_range(SPEC.classes):
            exists = done + k < classes
            corners = _corners(logits + (done + k) * logit_strides[1], planes, rows, columns, exists, SPEC)
            lines += (_line(corners, across, SPEC),)
            if SPEC.smooths:
                share = _class_weight(weights, done + k, exists, REAL)
                weighted = weighted[0] + share * lines[k][0], weighted[1] + share * lines[k][1]
                all_weights += share
        new_peaks, new_sums = (), ()
        for row in tl.static_range(SPEC.rows):
            peak = peaks[row]
            for k in tl.static_range(SPEC.classes):
                peak = tl.maximum(peak, _logit(lines[k], downs[row]))
            total = sums[row] * exp2(peaks[row] - peak)
            for k in tl.static_range(SPEC.classes):
                total += exp2(_logit(lines[k], downs[row]) - peak)
            new_peaks, new_sums = new_peaks + (peak,), new_sums + (total,)
        peaks, sums = new_peaks, new_sums
        done += SPEC.classes

    lane_loss, lane_weight = zero, zero
    for row in tl.static_range(SPEC.rows):
        place, inside = (image, z, first + row, x), (lane < lanes) & (first + row < end)
        number, counts, weight = _label(labels + offset_of(place, label_strides), inside, weights, rule)
        own = _line(_corners(logits + number * logit_strides[1], planes, rows, columns, counts, SPEC), across, SPEC)
        spread = log2(sums[row])
        loss = weight * (peaks[row] - _logit(own, downs[row]) + spread)
        if SPEC.smooths:
            others = all_weights * (peaks[row] + spread) - _logit(weighted, downs[row])
            loss = (1 - smoothing) * loss + smoothing / classes.to(REAL) * others
        loss = tl.where(loss > _HOPELESS, float("inf"), loss * tl.full([], 0.6931471805599453, REAL))
        loss, offset = tl.where(counts, loss, 0), offset_of(place, dense_strides)
        tl.store(log_sums + offset, peaks[row] + spread, inside)
        if losses is not None:
            tl.store(losses + offset, loss, inside)
        lane_loss, lane_weight = lane_loss + loss, lane_weight + weight
    if partials is not None:
        pair = partials + 2 * tl.program_id(0).to(lanes.dtype)
        tl.store(pair, tl.sum(lane_loss))
        tl.store(pair + 1, tl.sum(lane_weight))


@triton.jit
def _sum_of(values: tl.tensor, count: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    total, done = tl.zeros((4096,), tl.float64), tl.zeros_like(count)
    while done < count:
        index = done + tl.arange(0, 4096)
        total += widen(tl.load(values + index * STRIDE, index < count, 0)).to(tl.float64)
        done += 4096
    return tl.sum(total)


@triton.jit
def loss_total_kernel(
    partials: tl.tensor,
    weights: tl.tensor,
    loss: tl.tensor,
    factors: tl.tensor,
    count: tl.tensor,
    classes: tl.tensor,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """The reduction that SPEC names, and the gradient's factors: the sum's divisor, and the mean class weight."""
    await_inputs(has_next)
    REAL: tl.constexpr = factors.dtype.element_ty
    divisor = _sum_of(partials + 1, count, 2) if SPEC == "mean" else tl.full([], 1, tl.float64)
    if SPEC != "none":
        tl.store(loss, (_sum_of(partials, count, 2) / divisor).to(REAL))
    tl.store(factors, divisor.to(REAL))
    tl.store(factors + 1, 1 if weights is None else (_sum_of(weights, classes, 1) / classes.to(tl.float64)).to(REAL))


@triton.jit
def _add_column(
    sums: tl.tuple,
    lines: tl.tuple,
    share: tl.tensor,
    place: tl.tuple,
    cell: tl.tuple,
    data: tl.tuple,
    grad: tl.tensor,
    grad_strides: tl.tuple,
    weights: tl.tensor,
    axis: tl.tuple,
    own_classes: tl.tuple,
    rule: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Adds what one column of a cell's labels gives the pixels above and below. `share` is its weight in both."""
    uppers, lowers = sums
    image, z, x, column_inside = place
    number_of_cell, first, end, most = cell
    labels, label_strides, log_sums, dense_strides, mean_weight = data
    first_class, smoothed = own_classes
    smoothing, done = rule[2], tl.zeros_like(most)
    while done < most:
        for row in tl.static_range(SPEC.rows):
            y = first + done + row
            at, inside = (image, z, y, x), column_inside & (y < end)
            number, counts, weight = _label(labels + offset_of(at, label_strides), inside, weights, rule)
            log_sum = tl.load(log_sums + offset_of(at, dense_strides), inside, float("inf"))
            scale = share if grad is None else share * tl.load(grad + offset_of(at, grad_strides), inside, 0)
            scale = tl.where(counts, scale, 0)
            pull = scale * (weight * (1 - smoothing) if SPEC.smooths else weight)
            push = pull + scale * (smoothing * mean_weight) if SPEC.smooths else pull
            down, number = _fraction(y, number_of_cell, axis, SPEC), number - first_class
            new_uppers, new_lowers = (), ()
            for k in tl.static_range(SPEC.classes):
                change = push * exp2(_logit(lines[k], down) - log_sum) - tl.where(number == k, pull, 0)
                if SPEC.smooths:
                    change -= scale * smoothed[k]
                new_uppers += (uppers[k] + (1 - down) * change,)
                new_lowers += (lowers[k] + down * change,)
            uppers, lowers = new_uppers, new_lowers
        done += SPEC.rows
    return uppers, lowers


@triton.jit
def loss_gradient_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    log_sums: tl.tensor,
    factors: tl.tensor,
    one_grad: tl.tensor,
    grads: tl.tensor,
    result: tl.tensor,
    lanes: tl.tensor,
    extents: tl.tuple,
    axes: tl.tuple,
    most: tl.tuple,
    strip: tl.tensor,
    strides: tl.tuple,
    grad_strides: tl.tuple,
    rule: tl.tuple,
    has_next: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """A lane walks down a strip of one column of pixels, for a few classes, and gathers from the cells on both sides.

    most: labels in a cell, per axis. There is `one_grad` for a reduced loss, or else `grads`.
    """
    await_inputs(has_next)
    logit_strides, label_strides, dense_strides, result_strides = strides
    classes, _, smoothing = rule
    REAL: tl.constexpr = smoothing.dtype
    REACH: tl.constexpr = 1 if SPEC.blends_plane else 0  # cells before a pixel's own
    lane = program_lanes(lanes, SPEC.block)
    if SPEC.classes_last:
        image, depth, part, column, group = unravel(tl.minimum(lane, lanes - 1), extents)
    else:
        image, depth, part, group, column = unravel(tl.minimum(lane, lanes - 1), extents)
    first_class, zeros, smoothed = group * SPEC.classes, (), ()
    for k in tl.static_range(SPEC.classes):
        zeros += (tl.zeros(lane.shape, REAL),)
        own_weight = _class_weight(weights, first_class + k, first_class + k < classes, REAL)
        smoothed += (own_weight * (smoothing / classes.to(REAL)),)
    logits += image * logit_strides[0] + first_class * logit_strides[1]
    scale = (1 if one_grad is None else tl.load(one_grad)) / tl.load(factors)
    first_z, end_z = depth, depth + 1
    if SPEC.blends_depth:
        first_z = window_start(depth, axes[0], starts, SPEC.filter)
        end_z = window_start(depth + 2, axes[0], starts, SPEC.filter)
    data = labels, label_strides, log_sums, dense_strides, tl.load(factors + 1)

    uppers, step = zeros, tl.zeros_like(strip) - REACH
    while step < strip:
        row = tl.minimum(part * strip + step, _last_pixel(axes[1]))
        first_y = window_start(row + 1, axes[1], starts, SPEC.filter)
        end_y = window_start(row + 2, axes[1], starts, SPEC.filter)
        sums, turn = (uppers, zeros), tl.zeros_like(strip)
        while turn < (2 * most[0] if SPEC.blends_depth else 1) << REACH:
            z, cell = first_z + (turn >> REACH), column - (turn & REACH)
            planes, share = _planes(tl.minimum(z, end_z), axes[0], logit_strides[2], SPEC), scale
            if SPEC.blends_depth:
                share *= tl.where(_cell_of(z, axes[0], SPEC) < depth, planes[2], 1 - planes[2])
            first_x = window_start(cell + 1, axes[2], starts, SPEC.filter)
            end_x = window_start(cell + 2, axes[2], starts, SPEC.filter)
            holds_labels = (z < end_z) & (first_y < end_y) & (first_x < end_x)
            rows, columns = _sides(row, axes[1], logit_strides[3]), _sides(cell, axes[2], logit_strides[4])
            corners, done = (), tl.zeros_like(strip)
            for k in tl.static_range(SPEC.classes):
                mask = holds_labels & (first_class + k < classes)
                corners += (_corners(logits + k * logit_strides[1], planes, rows, columns, mask, SPEC),)
            while done < most[2]:
                across, lines = _fraction(first_x + done, cell, axes[2], SPEC), ()
                for k in tl.static_range(SPEC.classes):
                    lines += (_line(corners[k], across, SPEC),)
                place = image, z, first_x + done, holds_labels & (first_x + done < end_x)
                sums = _add_column(
                    sums, lines, share * tl.where(cell < column, across, 1 - across), place,
                    (row, first_y, end_y, most[1]), data, grads, grad_strides, weights,
                    axes[1], (first_class, smoothed), rule, SPEC,
                )  # fmt: skip
                done += 1
            turn += 1
        pixel = result + offset_of((image, first_class, depth, row, column), result_strides)
        is_own = (lane < lanes) & (step >= 0) & (row == part * strip + step)
        for k in tl.static_range(SPEC.classes):
            value = narrow(sums[0][k], result.dtype.element_ty)
            tl.store(pixel + k * result_strides[1], value, is_own & (first_class + k < classes))
        uppers = sums[1] if SPEC.blends_plane else zeros
        step += 1
