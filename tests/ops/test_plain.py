"""The route for other devices gives what our kernels give."""

import pytest
import torch

import tritonops as T
from tests.harness import ON_GPU, assert_near, launched, randn
from tritonops.bench.workloads import run
from tritonops.runtime import cache, devices

CALLS = [
    lambda x: T.pool(x, "max", (3, 2), 2, ((3, 0), 1), dilation=(1, 2), convention="full"),
    lambda x: T.pool(x, "avg", 3, 2, 1, convention="ceil"),
    lambda x: T.pool(x, "avg", 2, 1, "same_lower", count_include_pad=False),
    lambda x: T.pool(x, "sum", 3, 1, convention="same"),
    lambda x: T.pool(x, "lp", p=3),
    lambda x: T.pool(x, "lp", 2, p=3, signed=True),
    lambda x: T.avg_pool1d(x[0], 2),
    lambda x: T.upscale(x, 3),
    lambda x: T.downscale(x, 2, "mean"),
    lambda x: T.downscale(x, 2, "nearest"),
    lambda x: T.spatial_transformer(x, x[:, 0, 0], 4, padding_mode="border"),
    lambda x: T.warp(x, x[:, :2], padding_mode="reflection"),
    lambda x: T.warp(x[:, :, :1], x[:, :2, :1]),
    lambda x: T.local_response_norm(x, 2, 1.0),
    lambda x: T.pad_transform(x, (1, -1, 2), (0, 2, -1)),
]


@pytest.mark.parametrize("function", CALLS)
def test_plain_torch_agrees(function, monkeypatch, own_plans):
    x = randn(2, 3, 5, 6, dtype=torch.float64).requires_grad_()
    grad = torch.randn_like(function(x))
    ours = run(function, [x], grad)
    assert launched
    launched.clear()
    if not ON_GPU:
        monkeypatch.setattr(devices, "kernel_device_types", {"cuda"})
        cache.runs.clear()
    for result, expected in zip(run(function, [x.detach().cpu().requires_grad_()], grad.cpu()), ours, strict=True):
        assert_near(result, expected)
    assert function(x.cpu()).is_contiguous()
    assert function(x.to("meta")).shape == grad.shape and not launched
