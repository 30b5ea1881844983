"""The operators that torch lacks, straight from their definitions. Nothing here uses the package."""

import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F


def pooled_axis(length, kernel, stride, dilation, padding, convention):
    """(output length, padding before, padding after)."""
    extent = dilation * (kernel - 1) + 1
    if isinstance(padding, str):
        count = math.ceil(length / stride)
        total = max((count - 1) * stride + extent - length, 0)
        before = total // 2 if padding == "same_upper" else total - total // 2
        return count, before, total - before
    before, after = padding
    if convention == "same":
        return math.ceil(length / stride), 0, 0
    count = (math.floor if convention == "valid" else math.ceil)((length + before + after - extent) / stride) + 1
    return count - (convention == "ceil" and (count - 1) * stride >= length + before), before, after


def pool(x, kind, kernel_size, stride, padding, dilation, convention, count_include_pad=True, p=2, signed=False):
    """Per-axis arguments are lists."""
    lengths, axes = x.shape[2:], []
    for i, length in enumerate(lengths):
        pads = padding if isinstance(padding, str) else padding[i]
        count, before, after = pooled_axis(length, kernel_size[i], stride[i], dilation[i], pads, convention)
        windows = [[o * stride[i] - before + t * dilation[i] for t in range(kernel_size[i])] for o in range(count)]
        axes.append([([t for t in w if 0 <= t < length], sum(t < length + after for t in w)) for w in windows])
    results = []
    for window in itertools.product(*axes):
        places = [np.ravel_multi_index(tap, lengths) for tap in itertools.product(*(real for real, _ in window))]
        taps = x.flatten(2)[..., places]
        if not places:
            results.append(taps.sum(-1) - (math.inf if kind == "max" else 0))
        elif kind == "max":
            last_nan = len(places) - 1 - taps.isnan().flip(-1).byte().argmax(-1)
            first_max = (taps == taps.amax(-1, True)).byte().argmax(-1)
            results.append(taps.gather(-1, torch.where(taps.isnan().any(-1), last_nan, first_max)[..., None])[..., 0])
        elif kind == "lp":
            total = (taps**p if signed else taps.abs() ** p).sum(-1)
            results.append(total.sign() * total.masked_fill(total == 0, 1).abs() ** (1 / p))
        else:
            divisor = math.prod(counted for _, counted in window) if count_include_pad else len(places)
            results.append(taps.sum(-1) / (divisor if kind == "avg" else 1))
    return torch.stack(results, -1).unflatten(-1, [len(axis) for axis in axes])


def nearest_sources(length, size, mode, factor=None):
    ratio = np.float32(1 / factor) if factor else np.float32(length) / np.float32(size)
    position = np.arange(size).astype(np.float32) + np.float32(0.5 if mode == "nearest-exact" else 0)
    return torch.from_numpy(np.minimum(np.floor(position * ratio).astype(np.int64), length - 1))


def nearest(x, mode, size=None, scale_factor=None):
    for axis, length in enumerate(x.shape[2:]):
        factor = scale_factor and scale_factor[axis]
        count = math.floor(length * factor) if factor else size[axis]
        if not (x.dim() == 4 and count == length):
            x = x.index_select(2 + axis, nearest_sources(length, count, mode, factor))
    return x.clone()


def _cubic(x, a):
    return np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, np.where(x < 2, (((x - 5) * x + 8) * x - 4) * a, 0))


def filter_matrix(length, size, factor, mode, align_corners, antialias):
    step = (length - 1) / max(size - 1, 1) * (size > 1) if align_corners else 1 / factor if factor else length / size
    matrix, radius = np.zeros((size, length)), 2 if mode == "bicubic" else 1
    profile = (lambda x: _cubic(x, -0.5 if antialias else -0.75)) if radius == 2 else lambda x: np.maximum(1 - x, 0)
    for i, row in enumerate(matrix):
        if antialias:
            row[:] = profile(np.abs(np.arange(length) + 0.5 - step * (i + 0.5)) / max(step, 1))
            row /= row.sum()
        else:
            position = step * i if align_corners else step * (i + 0.5) - 0.5
            taps = math.floor(position) + np.arange(1 - radius, 1 + radius)
            np.add.at(row, taps.clip(0, length - 1), profile(np.abs(taps - position)))
    return torch.from_numpy(matrix)


def filtered(x, mode, size=None, scale_factor=None, align_corners=False, antialias=False):
    """torch's rules on CUDA. On the CPU, it copies any one axis that keeps its length."""
    factors = scale_factor or [None] * len(size)
    size = size or [math.floor(length * factor) for length, factor in zip(x.shape[2:], factors, strict=True)]
    for axis in range(len(size)) if list(size) != list(x.shape[2:]) else ():
        matrix = filter_matrix(x.shape[2 + axis], size[axis], factors[axis], mode, align_corners, antialias)
        x = (x.movedim(2 + axis, -1) @ matrix.T).movedim(-1, 2 + axis)
    return x.clone()


def upscale(x, scale):
    return x.repeat_interleave(scale, -1).repeat_interleave(scale, -2)


def downscale(x, scale, mode):
    if mode == "nearest":
        return x[..., ::scale, ::scale][..., : x.shape[-2] // scale, : x.shape[-1] // scale]
    pooled = F.avg_pool2d(x.reshape(-1, *x.shape[-2:]), scale, divisor_override=1 if mode == "sum" else None)
    return pooled.view(*x.shape[:-2], *pooled.shape[-2:])


def flow_grid(flow):
    sizes = flow.shape[2:]
    pixels = torch.stack(torch.meshgrid(*map(torch.arange, sizes), indexing="ij")[::-1], -1)
    return (pixels + flow.movedim(1, -1)) * 2 / (torch.tensor(sizes[::-1]) - 1) - 1


def pad_transform(x, before, after):
    return F.pad(x, [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair])


def deformable_attention(value, shapes, locations, weights, points):
    total, pixel, point = 0, 0, 0
    for (height, width), count in zip(shapes, points, strict=True):
        image = value[:, pixel : pixel + height * width].unflatten(1, (height, width))
        x, y = (locations[:, :, :, point : point + count, i, None] * n - 0.5 for i, n in enumerate((width, height)))
        down, along = ((1 - (place - torch.arange(n)).abs()).clamp(min=0) for place, n in ((y, height), (x, width)))
        total = total + torch.einsum(
            "nqhp,nqhpy,nqhpx,nyxhd->nqhd", weights[..., point : point + count], down, along, image
        )
        pixel, point = pixel + height * width, point + count
    return total.flatten(2)


def roi_align(x, boxes, size, scale, ratio, aligned):
    def matrix(start, end, bins, length):
        start, end = start * scale - 0.5 * aligned, end * scale - 0.5 * aligned
        step = (end - start if aligned else max(end - start, 1)) / bins
        grid, weights = ratio if ratio > 0 else math.ceil(step), torch.zeros(bins, length, dtype=x.dtype)
        for bin, number in itertools.product(range(bins), range(grid)):
            if -1 <= (position := start + (bin + (number + 0.5) / grid) * step) <= length:
                weights[bin] += (1 - (min(max(position, 0), length - 1) - torch.arange(length).double()).abs()).clamp(
                    min=0
                ) / grid
        return weights

    return torch.stack([
        matrix(y1, y2, size[0], x.shape[2]) @ x[int(image)] @ matrix(x1, x2, size[1], x.shape[3]).T
        for image, x1, y1, x2, y2 in boxes.tolist()
    ])  # fmt: skip


def resized_cross_entropy(
    x, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0, align_corners=False
):
    mode = "bilinear" if x.dim() == 4 else "trilinear"
    resized = F.interpolate(x, target.shape[1:], mode=mode, align_corners=align_corners)
    return F.cross_entropy(resized, target.long(), weight, None, ignore_index, None, reduction, label_smoothing)
