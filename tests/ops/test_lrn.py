import math

import pytest
import torch
import torch.nn.functional as F

import tritonops as T
from tests.harness import DEVICE, assert_near, compare, exact, launched, randn, tensor

BACKENDS = ["triton", pytest.param("cudnn", marks=pytest.mark.gpu)]


def test_an_even_window_reaches_back():
    assert_near(
        T.local_response_norm(tensor([[[1], [2], [3]]]), 2, 2, 1, 1).flatten(), torch.tensor([1 / 2, 1 / 3, 3 / 14])
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_fp16_squares_do_not_overflow(backend):
    y = T.local_response_norm(torch.full((1, 5, 1), 300.0, device=DEVICE).half(), 5, backend=backend)
    assert y.flatten().tolist() == pytest.approx([74.6, 61.9, 53.3, 61.9, 74.6], abs=0.07)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("place", ["input", "gradient"])
@pytest.mark.parametrize("outlier", [5e2, 1e3, 1e4, 1e6, 1e30, math.inf, math.nan])
def test_an_outlier_spoils_no_far_channel(outlier, place, backend):
    x, grad = torch.full((2, 96, 3, 50), 10.0, device=DEVICE), torch.rand(2, 96, 3, 50, device=DEVICE) + 1
    (x if place == "input" else grad)[1, 3, 2, 7] = outlier
    double = exact(x).requires_grad_()
    expected = F.local_response_norm(double, 5)
    expected.backward(exact(grad))
    y = T.local_response_norm(x.requires_grad_(), 5, backend=backend)
    y.backward(grad)
    assert y[1, 20, 2, 7].item() == pytest.approx(9.9257, abs=1e-4)
    torch.testing.assert_close(exact(y)[:, 8:], expected[:, 8:], rtol=2e-6, atol=0)
    torch.testing.assert_close(exact(x.grad)[:, 8:], double.grad[:, 8:], rtol=2e-6, atol=0)
    assert (
        launched == (["lrn_scan_kernel", "LrnCall", "lrn_repair_kernel"] if backend == "cudnn" else ["lrn_kernel"]) * 2
    )


@pytest.mark.parametrize(
    ("alpha", "beta", "k"), [(1, 0.75, 0), (1, 2, -30), (1, 3, -30), (-0.01, 0.5, 2), (1, 0.001, 1e-7)]
)
def test_any_k_and_beta(alpha, beta, k):
    ours, theirs = (lambda x, f=f: f(x, 3, alpha, beta, k) for f in (T.local_response_norm, F.local_response_norm))
    compare(ours, theirs, randn(2, 7, 5))
    assert set(launched) == {"lrn_kernel"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_second_derivative(backend):
    x = randn(1, 6, 2, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: T.local_response_norm(x, 3, 0.7, backend=backend), x, fast_mode=True)


@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_few_channels_over_several_programs(channels, layout):
    x = randn(2, channels, 19, 31, dtype=torch.bfloat16, layout=layout)
    compare(lambda x: T.local_response_norm(x, 5, 1), lambda x: F.local_response_norm(x, 5, 1), x)
    assert launched == ["lrn_kernel"] * 2


def test_rank_6():
    compare(lambda x: T.local_response_norm(x, 3, 1), lambda x: F.local_response_norm(x, 3, 1), randn(2, 4, 2, 3, 2, 2))
