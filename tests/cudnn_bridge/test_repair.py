"""The scan and the repair that make cuDNN's LRN right."""

import math

import pytest
import torch
import torch.nn.functional as F

import tritonops as T
from tests.harness import assert_near, exact, launched, randn
from tritonops.bench.workloads import run
from tritonops.cudnn_bridge.calls import LrnCall
from tritonops.ops.lrn import lrn_plan as lrn
from tritonops.ops.lrn.lrn_ops import Norm, cudnn_lrn, cudnn_lrn_backward
from tritonops.runtime import tables
from tritonops.runtime.plan import Plan, config


@pytest.mark.parametrize(
    ("place", "outlier"), [("input", 1e4), ("input", math.nan), ("gradient", 1e6), ("gradient", math.inf)]
)
def test_only_tiles_with_an_outlier_are_recomputed(place, outlier, monkeypatch, own_plans):
    monkeypatch.setattr(LrnCall, "bind", lambda *_: lambda *_: None)  # results stay NaN-filled
    monkeypatch.setattr(Plan, "choose", lambda *_: config(PROGRAMS=2))  # each takes several tiles
    x, grad, attrs = randn(2, 40, 515), randn(2, 40, 515), Norm(5, 1e-4, 0.75, 1.0, False)
    (x if place == "input" else grad)[1, 3, 514] = outlier
    y, peaks = cudnn_lrn(attrs, x)
    (x_grad,) = cudnn_lrn_backward(attrs, x, peaks, y, grad)
    double = exact(x).requires_grad_()
    expected = F.local_response_norm(double, 5)
    assert_near(x_grad[1, 8:, 514], torch.autograd.grad(expected, double, exact(grad))[0][1, 8:, 514])
    assert_near(y[1, :, 514], expected[1, :, 514] * (1 if place == "input" else math.nan))
    assert y[0].isnan().all() and x_grad[0].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("scan", lrn.SCAN_CONFIGS, ids=lambda scan: str(scan.kwargs["PROGRAMS"]))
def test_a_scan_beside_cudnn_keeps_to_the_streams_order(scan, captured, monkeypatch, own_plans):
    table = {("lrn_scan", f"{way} bytes=4"): tables.entry_of(scan) for way in ("forward", "backward")}
    monkeypatch.setattr(tables, "tuned_for", lambda _: table)
    x, grad, graph = randn(4, 32, 40_001).requires_grad_(), randn(4, 32, 40_001), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph) if captured else torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a scan that did not wait would miss the outliers
        x.detach()[3, 2, -1].fill_(1e6), grad[3, 2, -1000].fill_(math.inf)
        results = run(lambda x: T.local_response_norm(x, 5), [x], grad)
    assert launched == ["lrn_scan_kernel", "LrnCall", "lrn_repair_kernel"] * 2
    if captured:
        graph.replay()
    torch.cuda.synchronize()
    expected = run(lambda x: F.local_response_norm(x, 5), [exact(x[3:]).requires_grad_()], exact(grad[3:]))
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result[3:, 8:], wanted[:, 8:])
