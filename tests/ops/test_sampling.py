import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

import tritonops as T
from tests.harness import DEVICE, ON_GPU, assert_near, compare, exact, launched, randn, tensor
from tritonops.runtime.recording import Recorder

PADDINGS = ("zeros", "border", "reflection")
KINDS = [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3), ("nearest", 3)]


def gradients(x, grid, grad, **options):
    x, grid = x.detach().requires_grad_(), grid.detach().requires_grad_()
    y = T.grid_sample(x, grid, align_corners=False, **options)
    return y, *torch.autograd.grad(y, (x, grid), grad)


def test_huge_coordinates():
    x, grid = randn(1, 1, 4, 5), tensor([[[[2.98e38, -3.24e38]]]])
    assert T.grid_sample(x, grid, align_corners=False).item() == 0
    assert T.grid_sample(x, grid, padding_mode="border", align_corners=False).item() == x[0, 0, 0, -1].item()


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_wild_coordinates_touch_no_other_pixel(mode, padding):
    x, grid, grad = randn(1, 2, 6, 7), randn(1, 2, 6, 2), randn(1, 2, 2, 6)
    wild = grid.clone()
    wild[0, 1, :, 0] = tensor([math.nan, math.inf, -math.inf, 3e38, -1e20, 1e9])
    if padding != "zeros":
        grad[:, :, 1] = 0
    y, x_grad, grid_grad = gradients(x, wild, grad, mode=mode, padding_mode=padding)
    tame = gradients(x, grid[:, :1], grad[:, :, :1], mode=mode, padding_mode=padding)
    for result, expected in zip((y[:, :, :1], x_grad, grid_grad[:, :1]), tame, strict=True):
        assert_near(result, expected)
    assert y.isfinite().all() and not grid_grad[:, 1].any() and (padding != "zeros" or not y[:, :, 1].any())


def test_border_gradient_is_zero_at_the_ends():
    x = torch.arange(5.0, device=DEVICE).expand(1, 1, 5, 5)
    grid = T.affine_grid(torch.eye(2, 3, device=DEVICE)[None], (1, 1, 5, 5), True).requires_grad_()
    T.grid_sample(x, grid, padding_mode="border", align_corners=True).sum().backward()
    assert grid.grad[0, :, :, 0].tolist() == [[0, 2, 2, 2, 0]] * 5


def test_nearest_rounds_half_to_even():
    x, flow = torch.arange(6.0, device=DEVICE).view(1, 1, 1, 6), torch.zeros(1, 2, 1, 6, device=DEVICE)
    flow[:, 0] = 0.5
    assert T.warp(x, flow, "nearest", "border").flatten().tolist() == [0, 2, 2, 4, 4, 5]


@pytest.mark.filterwarnings("ignore:Since version")
@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("size", [(2, 3, 37, 50), (2, 1, 1, 4), (1, 1, 3, 4, 5)])
def test_affine_grid(size, corners):
    theta = randn(size[0], len(size) - 2, len(size) - 1)
    compare(lambda t: T.affine_grid(t, size, corners), lambda t: F.affine_grid(t, size, corners), theta)


def test_affine_grid_is_fp32_under_autocast_and_tf32(request):
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    theta = randn(2, 2, 3).bfloat16()
    with torch.autocast(DEVICE, torch.bfloat16):
        grid = T.affine_grid(theta, (2, 1, 9, 33), False)
    assert grid.dtype == torch.float32
    assert_near(grid, F.affine_grid(exact(theta), (2, 1, 9, 33), False))


def test_flat_theta_and_expanded_input():
    def reference(x, theta):
        return F.grid_sample(
            x.expand(3, -1, -1, -1), F.affine_grid(theta.view(3, 2, 3), (3, 2, 5, 6), False), align_corners=False
        )

    compare(
        lambda x, theta: T.spatial_transformer(x.expand(3, -1, -1, -1), theta),
        reference,
        randn(1, 2, 5, 6),
        randn(3, 6),
    )


def check_derivatives(function, *inputs):
    inputs = [value.requires_grad_() for value in inputs]
    assert gradcheck(
        function, inputs, fast_mode=True, check_forward_ad=True, nondet_tol=1e-12, check_undefined_grad=False
    )
    assert gradgradcheck(
        function, inputs, fast_mode=True, check_fwd_over_rev=True, nondet_tol=1e-12, check_undefined_grad=False
    )


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(("mode", "rank"), KINDS)
def test_grid_derivatives(mode, rank, padding):
    x, grid = randn(1, 2, *[4] * rank, dtype=torch.float64), randn(1, *[2] * rank, rank, dtype=torch.float64)
    check_derivatives(lambda x, grid: T.grid_sample(x, grid, mode, padding, rank == 2), x, grid)


@pytest.mark.parametrize("rank", [2, 3])
def test_theta_and_flow_derivatives(rank):
    x = randn(2, 2, *[3] * rank, dtype=torch.float64)
    check_derivatives(T.spatial_transformer, x, randn(2, rank, rank + 1, dtype=torch.float64) / 2)
    check_derivatives(T.warp, x, randn(2, rank, *[3] * rank, dtype=torch.float64))


@pytest.mark.parametrize("wanted", [0, 1])
def test_an_unneeded_gradient_is_not_computed(wanted):
    inputs = [randn(1, 2, 4, 4), randn(1, 3, 3, 2)]
    doubles = [exact(value).requires_grad_() for value in inputs]
    with Recorder() as recorder:
        inputs[wanted].requires_grad_()
        T.grid_sample(*inputs, align_corners=True).sum().backward()
    attrs = recorder.calls[-1].attrs
    assert (attrs.wants_input, attrs.wants_coordinates) == (wanted == 0, wanted == 1)
    assert_near(
        inputs[wanted].grad, torch.autograd.grad(F.grid_sample(*doubles, align_corners=True).sum(), doubles)[wanted]
    )


def test_no_grid_is_stored():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        T.spatial_transformer(randn(1, 1, 4, 4), randn(1, 2, 3).requires_grad_(), (9, 9))
    assert saved == [(1, 1, 4, 4), (1, 2, 3)] and launched == ["sample_kernel"]


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["planar", "channels_last"])
def test_twenty_deterministic_runs_agree(layout, deterministic):
    x, grid, grad = randn(2, 8, 16, 16, layout=layout), randn(2, 200, 200, 2), randn(2, 8, 200, 200)
    runs = [gradients(x, grid, grad) for _ in range(20)]
    assert all(torch.equal(a, b) for run in runs for a, b in zip(run, runs[0], strict=True))


def test_deterministic_sums_keep_tiny_huge_and_infinite_gradients_apart(deterministic):
    sizes = tensor([1e-36, 1e-20, 1, 1e30, math.inf, -math.inf, math.nan, math.inf])
    x = torch.zeros(1, 1, 24, 4, device=DEVICE)
    rows = (torch.arange(8, device=DEVICE) * 3 + 0.8) / 12 - 1
    grid = torch.stack([torch.rand(8, 30, device=DEVICE) - 0.5, rows[:, None].expand(8, 30)], -1)[None]
    grad = (torch.rand(1, 1, 8, 30, device=DEVICE) + 0.5) * sizes[:, None]
    grad[0, 0, 7, ::2] *= -1
    double = exact(x).requires_grad_()
    F.grid_sample(double, exact(grid), align_corners=False).backward(exact(grad))
    torch.testing.assert_close(exact(gradients(x, grid, grad)[1]), double.grad, rtol=2e-5, atol=0, equal_nan=True)


def test_a_second_backward_gives_the_same():
    x, flow = randn(1, 2, 5, 5).requires_grad_(), randn(1, 2, 5, 5).requires_grad_()
    total = T.warp(x, flow).square().sum()
    first, second = (torch.autograd.grad(total, (x, flow), retain_graph=True) for _ in range(2))
    for a, b in zip(first, second, strict=True):
        assert_near(a, b)


def test_bf16_data_addresses_a_wide_row():
    x, grid = randn(1, 1, 2, 1920 if ON_GPU else 600, dtype=torch.bfloat16), torch.rand(1, 1, 50, 2, device=DEVICE)
    result = T.grid_sample(x, grid, align_corners=True)
    assert result.dtype == torch.bfloat16
    torch.testing.assert_close(
        exact(result), F.grid_sample(exact(x), exact(grid), align_corners=True), rtol=8e-3, atol=1e-3
    )


def test_no_points_give_a_zero_gradient():
    _, x_grad, grid_grad = gradients(randn(1, 2, 3, 3), randn(1, 0, 4, 2), randn(1, 2, 0, 4))
    assert not x_grad.any() and grid_grad.shape == (1, 0, 4, 2) and not launched


def test_a_list_of_points_reads_a_channels_last_copy():
    x, grid = randn(2, 8, 6, 7), randn(2, 1, 11, 2).tanh()
    compare(*(lambda x, grid, ops=ops: ops.grid_sample(x, grid, align_corners=True) for ops in (T, F)), x, grid)
    assert launched[:2] == ["restage_kernel", "sample_kernel"]


@pytest.mark.parametrize("padding", PADDINGS)
def test_tricubic(padding):
    options = {"mode": "bicubic", "padding_mode": padding, "align_corners": False}

    def reference(x, grid):
        """Bicubic planes, weighed along the depth. Sampling an identity matrix gives those weights."""
        points, depth = grid.flatten(1, 3)[:, None], x.shape[2]
        planes = F.grid_sample(x.flatten(1, 2), points[..., :2], **options).unflatten(1, (-1, depth))
        identity = torch.eye(depth, dtype=x.dtype).view(1, depth, 1, depth)
        weights = F.grid_sample(identity, F.pad(points[..., 2:], (0, 1)), **options)
        return (planes * weights[:, None]).sum(2).view(1, -1, *grid.shape[1:4])

    compare(
        lambda x, grid: T.grid_sample(x, grid, **options), reference, randn(1, 2, 4, 5, 3), randn(1, 2, 3, 2, 3) * 0.7
    )
