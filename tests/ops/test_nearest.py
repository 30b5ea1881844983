import functools
import random

import pytest
import torch
import torch.nn.functional as F

import tritonops as T
from tests import reference
from tests.harness import DEVICE, ON_GPU, assert_same_bits, compare, randn


def line(length, rank=1):
    return torch.arange(length, dtype=torch.float32, device=DEVICE).view(1, 1, *[1] * (rank - 1), length)


def test_sources_from_4_to_6():
    assert T.interpolate(line(4), 6).flatten().tolist() == [0, 0, 1, 2, 2, 3]
    assert T.interpolate(line(4), 6, mode="nearest-exact").flatten().tolist() == [0, 1, 1, 2, 3, 3]


def test_gradient_at_a_scale_of_one_and_a_quarter():
    x = randn(1, 3, 2, 4).requires_grad_()
    T.interpolate(x, scale_factor=1.25).sum().backward()
    assert x.grad.reshape(-1, 4).tolist() == [[2, 1, 1, 1]] * 6


def check_map(x, mode, expected, **arguments):
    y = T.interpolate(x.requires_grad_(), mode=mode, **arguments)
    assert y.flatten().tolist() == expected.tolist(), (x.shape, arguments)
    weights = torch.arange(1.0, y.numel() + 1)
    (grad,) = torch.autograd.grad(y, x, weights.to(DEVICE).view(y.shape))
    assert grad.flatten().tolist() == torch.zeros(x.numel()).index_add_(0, expected, weights).tolist()


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("first", range(1, 7))
def test_size_pairs_under_60(mode, first):
    """Every pair against torch's own kernel on a GPU; a sample of them against its rule elsewhere."""
    pairs = [(length, size) for length in range(1, 60) for size in range(first, 60, 6)]
    for length, size in pairs if ON_GPU else pairs[first::41]:
        expected = reference.nearest_sources(length, size, mode)
        if ON_GPU:
            assert F.interpolate(line(length), size, mode=mode).flatten().tolist() == expected.tolist()
        check_map(line(length), mode, expected, size=size)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_scale_factors_pick_torchs_sources(mode, rank):
    for factor in (0.37, 0.5, 0.99, 1.01, 1.05, 1.5, 2, 2.01, 41, 47):
        for length in (7, 10, 33):
            for recompute in (None, True):
                arguments = {"scale_factor": [1] * (rank - 1) + [factor], "recompute_scale_factor": recompute}
                expected = F.interpolate(line(length, rank), mode=mode, **arguments).flatten().long().cpu()
                check_map(line(length, rank), mode, expected, **arguments)


@pytest.mark.gpu
def test_transpose_where_float32_skips_positions():
    x = torch.zeros(1, 1, 13_000_001, device=DEVICE, requires_grad=True)
    T.interpolate(x, 40_000_003).sum().backward()
    assert torch.equal(
        x.grad.flatten().cpu(), reference.nearest_sources(x.numel(), 40_000_003, "nearest").bincount().float()
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int64])
def test_integers_pass_bit_for_bit(dtype):
    x = torch.randint(-(2**62), 2**62, (2, 3, 4, 6), device=DEVICE)
    x = x > 0 if dtype == torch.bool else x.to(dtype)
    assert_same_bits(T.upscale(x, 3), reference.upscale(x.cpu(), 3))
    assert_same_bits(T.downscale(x, 2, "nearest"), x[..., ::2, ::2])
    assert_same_bits(T.interpolate(x, (7, 5)), reference.nearest(x.cpu(), "nearest", (7, 5)))


@pytest.mark.parametrize("scale", [41, 70])
def test_large_whole_scales(scale):
    compare(lambda x: T.upscale(x, scale), lambda x: reference.upscale(x, scale), randn(2, 3), bit_exact=True)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_a_downscales_gradient_on_long_axes(mode):
    """Its short cut rounds in float32, which is at its limit on long axes and ratios near 1."""
    draw = random.Random(mode)
    for _ in range(300 if DEVICE == "cuda" else 6):
        length = int(10 ** draw.uniform(2, 6.3 if DEVICE == "cuda" else 3.5))
        size = max(1, int(length / (1 + 10 ** draw.uniform(-3, 1))))
        ours, theirs = (functools.partial(f, size=[size], mode=mode) for f in (T.interpolate, reference.nearest))
        compare(ours, theirs, randn(1, 1, length), bit_exact=True)
