"""Threads, streams, memory and cold starts."""

import collections
import gc
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tritonops as T
from tests.harness import DEVICE, assert_near, python, randn
from tests.runtime.test_ecosystem import everything
from tritonops.acceleration import scope
from tritonops.bench.workloads import run
from tritonops.runtime import cache, driver


def test_the_plan_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MOST_KEYS", 6)
    cache.runs.clear()
    for width in range(1, 12):
        assert T.pad(randn(width), (1, 0)).shape == (width + 1,)
        assert len(cache.runs) <= 6


@pytest.mark.gpu
def test_eight_threads_on_their_own_streams():
    inputs = [randn(2, 3, 4 + i, 6, dtype=torch.float64).requires_grad_() for i in range(8)]
    cache.runs.clear()
    driver._load.cache_clear()
    torch.cuda.synchronize()

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # a launch on any other stream would overtake the copy
            results = [run(lambda x: everything(x * 2).square().sum(), [x], x.new_ones(())) for _ in range(5)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(8) as pool:
        for x, results in zip(inputs, list(pool.map(work, inputs)), strict=True):
            expected = run(lambda x: everything(x * 2).square().sum(), [x], x.new_ones(()))
            for result in results:
                assert_near(result[0], expected[0])
                assert_near(result[1], expected[1])


@pytest.mark.gpu
def test_the_very_first_call_may_be_captured():
    python("""
import torch, tritonops as T
x, graph = torch.randn(2, 8, 5, 5, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = T.pad_transform(T.local_response_norm(x, 3), [1], [0])
graph.replay()
torch.testing.assert_close(y[..., 1:], torch.nn.functional.local_response_norm(x, 3))
""")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    x = randn(2, 3, 4, 6)
    assert_near(everything(x.to("cuda:1")), everything(x))
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_the_call_after_out_of_memory_works():
    x = randn(4, 4)
    with pytest.raises(torch.OutOfMemoryError):
        T.upscale(x, 100_000)
    assert torch.equal(T.upscale(x)[::2, ::2], x)


@pytest.mark.gpu
def test_memory_stays_flat_over_changing_shapes(monkeypatch):
    """SOAK_CALLS routed calls, half of them backward, over more shapes than the cache holds."""
    monkeypatch.setattr(cache, "MOST_KEYS", 256)
    monkeypatch.setattr("tests.harness.launched", last := collections.deque(maxlen=1))
    draw, source = random.Random(0), torch.randn(9 * 8 * 64 * 64, device=DEVICE)
    model = T.accelerate(nn.Sequential(nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")))

    def calls(count):
        for _ in range(count // 40):
            shape = draw.randint(2, 9), 8, draw.randint(32, 64), draw.randint(4, 8) * 8
            x = source[: torch.Size(shape).numel()].view(shape).requires_grad_()
            for _ in range(10):
                torch.autograd.grad(model(x).sum(), x)
        cache.runs.clear()
        assert len(scope._spans) <= scope._MOST_SPANS
        scope._spans.clear()
        gc.collect()
        return sys.getallocatedblocks(), torch.cuda.memory_allocated()

    before, after = calls(4000), calls(int(os.environ.get("SOAK_CALLS", 4000)))
    assert last and after[0] - before[0] < 2000 and after[1] == before[1]
