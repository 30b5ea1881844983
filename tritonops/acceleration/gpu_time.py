"""A step's time on the GPU, in all and by operator, from torch's profiler."""

import collections
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity

OTHER = "everything else"
# Torch's ops, ours, and Inductor's kernels, which are named after all that they fuse.
_OPERATORS = {
    "roi_align": "roi_align",
    "sampling and deformable attention": "grid_sampler|affine_grid|deformable|tritonops::.*sample",
    "resizing": r"upsample_|_unsafe_index|tritonops::(filtered_resize|nearest)",
    "cross entropy": "cross_entropy|nll_loss|log_softmax",
    "LRN": "tritonops::.*lrn",
    "max pooling": r"max_pool|tritonops::\w*(max|unpool|winners)",
    "average and Lp pooling": r"avg_pool|tritonops::(window_sum|lp)",
    "padding": r"constant_pad|(reflection|replication)_pad|_pad_circular|tritonops::.*pad",
}


def _callers(event: Any) -> Iterator[str]:
    """The outermost first."""
    if event is not None:
        yield from _callers(event.cpu_parent)
        yield event.name


def operator_of(names: Iterable[str]) -> str:
    found = (label for name in names for label, pattern in _OPERATORS.items() if re.search(pattern, name))
    return next(found, OTHER)


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union: kernels that overlap count once."""
    total, reached = 0.0, -torch.inf
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def profiled(step: Callable[[], Any]) -> list[Any]:
    torch.cuda.synchronize()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profile:
            step()
            torch.cuda.synchronize()
    return list(profile.events())


def gpu_milliseconds(step: Callable[[], Any]) -> tuple[float, dict[str, float]]:
    """(while any kernel runs, that by operator)."""
    events, times = profiled(step), collections.defaultdict[str, float](float)
    kernels = [e for e in events if e.device_type == torch.autograd.DeviceType.CUDA and not e.is_user_annotation]
    total = covered((kernel.time_range.start, kernel.time_range.end) for kernel in kernels) / 1000
    for event in events:
        for kernel in event.kernels:
            times[operator_of([*_callers(event), kernel.name])] += kernel.duration / 1000
    times.pop(OTHER, None)
    return total, {**times, OTHER: max(0.0, total - sum(times.values()))}
