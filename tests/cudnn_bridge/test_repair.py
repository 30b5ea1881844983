"""The repair kernel on its own, behind a stand-in for cuDNN that writes NaN everywhere."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.harness import assert_near, exact, randn
from tritonops.cudnn_bridge.calls import LrnCall
from tritonops.ops.lrn import Norm, cudnn_lrn, cudnn_lrn_backward
from tritonops.runtime import signatures


@pytest.mark.parametrize(
    ("place", "outlier"), [("input", 1e4), ("input", math.nan), ("gradient", 1e6), ("gradient", math.inf)]
)
def test_only_tiles_with_an_outlier_are_recomputed(place, outlier, monkeypatch, request):
    monkeypatch.setattr(LrnCall, "bind", lambda *_: lambda *_: None)  # results stay NaN-filled
    signatures.cache.clear()
    request.addfinalizer(signatures.cache.clear)
    x, grad, attrs = randn(2, 40, 515), randn(2, 40, 515), Norm(5, 1e-4, 0.75, 1.0, False)
    (x if place == "input" else grad)[1, 3, 514] = outlier
    y, peaks = cudnn_lrn(attrs, x)
    (x_grad,) = cudnn_lrn_backward(attrs, x, peaks, y, grad)
    double = exact(x).requires_grad_()
    expected = F.local_response_norm(double, 5)
    assert_near(x_grad[1, 8:, 514], torch.autograd.grad(expected, double, exact(grad))[0][1, 8:, 514])
    assert_near(y[1, :, 514], expected[1, :, 514] * (1 if place == "input" else math.nan))
    assert y[0].isnan().all() and x_grad[0].isnan().all()
