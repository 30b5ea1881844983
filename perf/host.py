"""Host costs: a warm call through each interface, the import, and a first call with cold caches."""

import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate

import tritonops
from tritonops.bench.timing import require_gpu, stamp

CALLS: dict[str, Callable[..., torch.Tensor]] = {
    "max_pool2d": lambda ops, x, _: ops.max_pool2d(x, 3, 2, 1),
    "avg_pool2d": lambda ops, x, _: ops.avg_pool2d(x, 3, 1, 1),
    "adaptive_avg_pool2d": lambda ops, x, _: ops.adaptive_avg_pool2d(x, 1),
    "interpolate": lambda ops, x, _: ops.interpolate(x, scale_factor=2),
    "grid_sample": lambda ops, x, grid: ops.grid_sample(x, grid, align_corners=True),
    "local_response_norm": lambda ops, x, _: ops.local_response_norm(x, 5),
    "pad": lambda ops, x, _: ops.pad(x, (1, 1, 1, 1)),
}
COLD = """
import time, torch
x = torch.randn(8, 16, 32, 32, device="cuda"); torch.cuda.synchronize()
start = time.perf_counter(); import tritonops; imported = time.perf_counter()
tritonops.{call}; torch.cuda.synchronize()
print(imported - start, time.perf_counter() - imported)
"""


def microseconds(*calls: Callable[[], Any], number: int = 300) -> list[float]:
    """The best of several rounds, taken in turns so that drift hits every call alike."""
    rounds = []
    for _ in range(7):
        torch.cuda.synchronize()
        rounds.append([timeit.timeit(call, number=number) / number * 1e6 for call in calls])
    return [min(column) for column in zip(*rounds, strict=True)]


def warm_calls() -> list[tuple[Any, ...]]:
    x, grid = torch.randn(1, 8, 8, 8, device="cuda"), torch.rand(1, 4, 4, 2, device="cuda")
    leaf, rows = x.clone().requires_grad_(), []
    for name, call in CALLS.items():
        forward = microseconds(*(lambda ops=ops, call=call: call(ops, x, grid) for ops in (F, tritonops)))
        grad = torch.ones_like(call(F, x, grid))
        steps = (
            lambda ops=ops, call=call, grad=grad: torch.autograd.grad(call(ops, leaf, grid), leaf, grad)
            for ops in (F, tritonops)
        )
        rows.append((name, *forward, forward[1] / forward[0], *microseconds(*steps, number=100)))
    for name, theirs, ours in (
        ("nn.MaxPool2d", torch.nn.MaxPool2d(3, 2, 1), tritonops.nn.MaxPool2d(3, 2, 1)),
        ("torch.compile(nn.MaxPool2d)", *(torch.compile(ops.MaxPool2d(3, 2, 1)) for ops in (torch.nn, tritonops.nn))),
    ):
        forward = microseconds(*(lambda module=module: module(x) for module in (theirs, ours)))
        rows.append((name, *forward, forward[1] / forward[0]))
    plain = microseconds(lambda: F.avg_pool2d(x, 3, 1, 1))[0]
    with tritonops.enable():
        routed = microseconds(lambda: F.avg_pool2d(x, 3, 1, 1))[0]
    return [*rows, ("F.avg_pool2d under enable", plain, routed, routed / plain)]


def cold_call(call: str) -> tuple[Any, ...]:
    with tempfile.TemporaryDirectory() as empty:
        settings = os.environ | {"TRITON_CACHE_DIR": empty, "TRITONOPS_HOME": empty}
        seconds = subprocess.check_output([sys.executable, "-c", COLD.format(call=call)], env=settings, text=True)
    return call, *map(float, seconds.split())


if __name__ == "__main__":
    require_gpu("Timing the host")
    print(stamp(), end="\n\n")
    headers = ("microseconds per call", "torch", "ours", "ratio", "torch with backward", "ours with backward")
    print(tabulate(warm_calls(), headers, "github", floatfmt=".2f"), end="\n\n")
    cold = map(cold_call, ("max_pool2d(x, 3, 2, 1)", "local_response_norm(x, 5)"))
    print(tabulate(cold, ("seconds, cold caches", "import", "first call"), "github", floatfmt=".2f"))
