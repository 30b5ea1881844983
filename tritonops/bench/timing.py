"""Device time by CUDA graph replay."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton

REPLAYS = 7
WARM_UP = 0.05  # seconds


class Timing(NamedTuple):
    microseconds: float  # the median, per call
    spread: float  # of the middle replays, as a fraction of the median


class Timer:
    """Its graphs share one memory pool, which is released with it."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, calls: Sequence[Callable[[], Any]]) -> Timing:
        """Times one graph that makes every call, with all their results kept alive."""
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            calls[0]()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                results = [call() for call in calls]
            finally:
                graph.capture_end()
            events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
            # Without this, a timer's first graph now and then comes out 15% slow.
            warm = time.perf_counter() + (WARM_UP if self._graph is None else 0)
            while time.perf_counter() < warm:
                graph.replay()
                self._stream.synchronize()
            graph.replay()
            events[0].record()
            for event in events[1:]:
                graph.replay()
                event.record()
        self._stream.synchronize()
        del results
        self._graph = graph  # a pool lives only as long as one of its graphs
        times = sorted(
            start.elapsed_time(end) * 1000 / len(calls) for start, end in zip(events, events[1:], strict=False)
        )
        median = statistics.median(times)
        return Timing(median, (times[-2] - times[1]) / median)


def copy_rate() -> float:
    """Bytes read plus written per microsecond, in a large copy by a kernel (a graph's memcpy node is slower)."""
    source = torch.randn(1 << 28, device="cuda")
    return 2 * source.nbytes / Timer()([source.neg] * 2).microseconds


def stamp() -> str:
    cudnn = torch.backends.cudnn.version() or 0
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{gpu}, torch {torch.__version__}, Triton {triton.__version__}, cuDNN {cudnn // 10000}.{cudnn // 100 % 100}"


def require_gpu(task: str) -> None:
    if not torch.cuda.is_available():
        raise RuntimeError(f"{task} needs an NVIDIA GPU, and torch finds none")
