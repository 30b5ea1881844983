"""Sizes past 16-bit grids and 32-bit offsets."""

import pytest
import torch
import torch.nn.functional as F

import tritonops as T
from tests.harness import DEVICE, assert_near, assert_same_bits, launched, randn
from tritonops.bench.workloads import run

CALLS = {
    "max": lambda x: T.max_pool2d(x, 3, 2, 1),
    "avg": lambda x: T.avg_pool2d(x, 3, 1, 1),
    "adaptive": lambda x: T.adaptive_max_pool2d(x, (3, 1)),
    "resize": lambda x: T.interpolate(x, scale_factor=(1.1, 0.9)),
    "bilinear": lambda x: T.interpolate(x, scale_factor=(0.5, 2), mode="bilinear"),
    "bicubic": lambda x: T.interpolate(x, scale_factor=0.6, mode="bicubic"),
    "upscale": lambda x: T.upscale(x[..., ::2, ::2]),
    "sample": lambda x: T.spatial_transformer(
        x, torch.eye(2, 3).to(x.device, torch.promote_types(x.dtype, torch.float32)).mul(0.9).expand(len(x), 2, 3)
    ),
    "lrn": lambda x: T.local_response_norm(x, 3, 0.5),
    "pad": lambda x: T.pad(x, (1, 2, 1, 0), "reflect"),
    "pad_transform": lambda x: T.pad_transform(x, (1, 0), (0, 2)),
}


def check_last_sample(function, x):
    x.requires_grad_()
    launched.clear()
    y = function(x)
    assert launched
    (x_grad,) = torch.autograd.grad(y, x, y)
    alone = x.detach()[-1:].clone().requires_grad_()
    for result, expected in zip((y, x_grad), run(function, [alone], y.detach()[-1:].clone()), strict=True):
        assert_near(result[-1:], expected)


@pytest.mark.parametrize("name", CALLS)
def test_a_small_view_whose_strides_span_2_to_the_31(name):
    x = torch.empty(2**31 + 200, dtype=torch.float16, device=DEVICE).as_strided((2, 4, 6, 7), (2**31 + 1, 42, 7, 1))
    check_last_sample(CALLS[name], x.copy_(randn(*x.shape)))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(70_000, 3, 4, 4), (2, 70_000, 4, 4), (2, 3, 70_000, 4), (2, 3, 4, 70_000)])
@pytest.mark.parametrize("name", CALLS)
def test_one_axis_above_65535(name, shape):
    x = randn(*shape, dtype=torch.float64).requires_grad_()
    if name == "resize":  # torch's CPU rule differs from its CUDA one
        assert_same_bits(CALLS[name](x), F.interpolate(x, scale_factor=(1.1, 0.9)))
        check_last_sample(CALLS[name], x.detach())
        return
    grad = torch.randn_like(CALLS[name](x))
    assert launched
    on_cpu = run(CALLS[name], [x.detach().cpu().requires_grad_()], grad.cpu())
    for result, expected in zip(run(CALLS[name], [x], grad), on_cpu, strict=True):
        torch.testing.assert_close(result.cpu(), expected, rtol=1e-9, atol=1e-9)


@pytest.fixture
def room(tmp_path_factory):
    """One such test at a time, across workers."""
    from filelock import FileLock

    if torch.cuda.get_device_properties().total_memory < 40e9:
        pytest.skip("needs 40 GB of GPU memory")
    with FileLock(tmp_path_factory.getbasetemp().parent / "large.lock"):
        yield
        torch.cuda.empty_cache()


@pytest.mark.gpu
def test_past_2_to_the_31_elements(room):
    x = torch.randn(2100, 4, 512, 512, dtype=torch.float16, device=DEVICE)
    for function in CALLS.values():
        check_last_sample(function, x.detach())


@pytest.mark.gpu
def test_one_plane_past_2_to_the_31(room):
    x = torch.rand(1, 1, 46_400, 46_400, dtype=torch.float16, device=DEVICE)
    x[0, 0, -1, -2] = 7
    y, index = T.adaptive_max_pool2d(x.requires_grad_(), 1, True)
    (grad,) = torch.autograd.grad(y, x)
    assert (y.item(), index.item(), grad[0, 0, -1, -2].item(), grad.sum().item()) == (7, x.numel() - 2, 1, 1)
    x, corner = x.detach(), x.detach()[..., -8:, -8:].cpu().double()
    assert T.adaptive_avg_pool2d(x, 1).item() == pytest.approx(0.5, abs=1e-3)
    assert T.max_pool2d(x, 2, return_indices=True)[1][0, 0, -1, -1].item() == x.numel() - 2
    assert_near(T.avg_pool2d(x, 3, 1)[..., -6:, -6:], F.avg_pool2d(corner, 3, 1))
    assert_same_bits(T.pad(x, (0, 1, 0, 1))[..., -9:, -9:], F.pad(corner, (0, 1, 0, 1)))
    assert_same_bits(T.upscale(x[..., 23_200:, 23_200:])[..., -16::2, -16::2], corner)
    assert T.grid_sample(x, torch.ones(1, 1, 1, 2, device=DEVICE), align_corners=True).item() == corner[0, 0, -1, -1]


@pytest.mark.gpu
def test_attention_and_boxes_past_2_to_the_31_elements(room):
    locations = torch.rand(2050, 1, 1, 1, 1, 2, device=DEVICE).mul(0.9).repeat(1, 128 * 128, 1, 1, 1, 1)
    weights = torch.full(locations.shape[:-1], 2.0**-14, device=DEVICE)

    def attend(value):
        return T.deformable_attention(value, [(128, 128)], locations[-len(value) :], weights[-len(value) :])

    def align(x, bins=128):
        boxes = F.pad(torch.arange(len(x), device=DEVICE)[:, None].float(), (0, 4)) + x.new_tensor([0, 3, 2, 60, 50])
        return T.roi_align(x, boxes, bins)

    x = torch.randn(2050, 128 * 128, 1, 64, dtype=torch.bfloat16, device=DEVICE)
    check_last_sample(attend, x.detach())
    check_last_sample(align, x.view(2050, 128, 128, 64).movedim(-1, 1))
    check_last_sample(lambda planar: align(planar, 7), x.view(2050, 64, 128, 128))
