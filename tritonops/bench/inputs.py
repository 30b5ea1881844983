"""Random coordinates, boxes and labels for a workload, spread as they are in real models."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Workload = dict[str, Any]


def _smooth_flow(batch: int, size: Sequence[int], device: Any) -> Tensor:
    """Displacements of about 4 pixels, which change over about 32."""
    coarse = 4 * torch.randn(batch, len(size), *(length // 32 + 2 for length in size), device=device)
    return F.interpolate(coarse, tuple(size), mode="bilinear" if len(size) == 2 else "trilinear", align_corners=True)


def _flow(workload: Workload, device: Any) -> list[Tensor]:
    batch, _, *size = workload["shape"]
    return [_smooth_flow(batch, size, device)]


def _theta(workload: Workload, device: Any) -> list[Tensor]:
    batch, rank = workload["shape"][0], len(workload["shape"]) - 2
    return [torch.eye(rank, rank + 1, device=device) + 0.15 * torch.randn(batch, rank, rank + 1, device=device)]


def _lattice(lines: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch.meshgrid(*lines, indexing="ij")[::-1], -1)


def _grid(workload: Workload, device: Any) -> list[Tensor]:
    (batch, _, *size), kind, points = workload["shape"], workload["grid"]["kind"], workload["grid"]["size"]
    if kind == "random":
        return [torch.rand(batch, *points, len(size), device=device) * 2 - 1]
    pixel = 2 / torch.tensor([max(length - 1, 1) for length in reversed(size)], device=device)
    if kind == "flow":
        identity = _lattice([torch.linspace(-1, 1, count, device=device) for count in points])
        return [(identity + _smooth_flow(batch, points, device).movedim(1, -1) * pixel).contiguous()]
    patch = _lattice([torch.arange(count, device=device) - count // 2.0 for count in points])
    return [patch * pixel + torch.rand(batch, *[1] * len(size), len(size), device=device) * 2 - 1]


def _points(workload: Workload, device: Any) -> list[Tensor]:
    """Locations about 2 pixels from each query's place, which is its own pixel or a random one, and softmax weights."""
    (batch, _, heads, _), shapes = workload["shape"], workload["args"]["shapes"]
    if "queries" in workload:
        places = torch.rand(batch, workload["queries"], 2, device=device)
    else:
        lines = [[(torch.arange(length, device=device) + 0.5) / length for length in size] for size in shapes]
        places = torch.cat([_lattice(level).view(1, -1, 2) for level in lines], 1)
    shape = batch, places.shape[1], heads, len(shapes), workload.get("points", 4)
    offsets = 2 * torch.randn(*shape, 2, device=device) / torch.tensor(shapes, device=device).flip(1)[:, None]
    weights = torch.randn(shape, device=device).flatten(3).softmax(3).view(shape)
    return [places[:, :, None, None, None] + offsets, weights]


def _boxes(workload: Workload, device: Any) -> list[Tensor]:
    (batch, _, height, width), count = workload["shape"], workload.get("boxes", 512)
    sides = torch.empty(count, 2, device=device).uniform_(*workload.get("sides", (7, 28)))
    corners = torch.rand(count, 2, device=device) * (torch.tensor([width, height], device=device) - sides)
    images = torch.arange(count, device=device)[:, None] * batch // count
    scale = workload.get("args", {}).get("spatial_scale", 1)
    return [torch.cat([images, torch.cat([corners, corners + sides], 1) / scale], 1)]


def _labels(workload: Workload, device: Any) -> list[Tensor]:
    batch, classes, *size = workload["shape"]
    labels = torch.randint(classes, (batch, *workload.get("labels", size)), device=device)
    ignored = torch.rand(labels.shape, device=device) < 0.1
    return [labels.masked_fill(ignored, workload.get("args", {}).get("ignore_index", -100))]


# What each op takes after its data.
SECOND_INPUTS: dict[str, Callable[[Workload, Any], list[Tensor]]] = {
    "grid_sample": _grid,
    "spatial_transformer": _theta,
    "warp": _flow,
    "deformable_attention": _points,
    "roi_align": _boxes,
    "interpolate_cross_entropy": _labels,
}
