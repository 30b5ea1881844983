"""Bad input is refused by name, before any launch."""

import math

import pytest
import torch

import tritonops as T
from tests.harness import launched, randn

x, grid, theta = randn(2, 3, 8, 8), randn(2, 4, 4, 2), randn(2, 2, 3)

REFUSED = [
    ("kernel_size", lambda: T.max_pool2d(x, 0)),
    ("kernel_size", lambda: T.max_pool2d(x, 2.5)),
    ("kernel_size", lambda: T.max_pool2d(x, True)),
    ("kernel_size", lambda: T.max_pool2d(x, (2, 2, 2))),
    ("kernel_size", lambda: T.avg_pool2d(x, 9)),
    ("kernel_size", lambda: T.pool(x, "max", 10**9, padding=10**8)),
    ("kernel_size", lambda: T.pool(x, "max", 10**5, dilation=10**5)),
    ("stride", lambda: T.avg_pool2d(x, 2, -1)),
    ("stride", lambda: T.pool(x, "sum", 2, 0)),
    ("dilation", lambda: T.max_pool2d(x, 2, dilation=0)),
    ("dilation", lambda: T.pool(x, "max", dilation=2)),
    ("padding", lambda: T.max_pool2d(x, 2, padding=2)),
    ("padding", lambda: T.pool(x, "max", 2, padding=-1)),
    ("padding", lambda: T.pool(x, "max", 2, padding="same")),
    ("padding", lambda: T.pool(x, "max", 2, padding=1, convention="same")),
    ("padding", lambda: T.pool(x, "max", 1, padding=10**8)),
    ("divisor_override", lambda: T.avg_pool2d(x, 2, divisor_override=0)),
    ("norm_type", lambda: T.lp_pool2d(x, 0, 2)),
    ("p must", lambda: T.pool(x, "lp", 2, p=0)),
    ("p must", lambda: T.pool(x, "lp", 2, p=1.5, signed=True)),
    ("kind", lambda: T.pool(x, "median", 2)),
    ("convention", lambda: T.pool(x, "max", 2, convention="floor")),
    ("output_size", lambda: T.adaptive_avg_pool2d(x, -1)),
    ("output_size", lambda: T.adaptive_max_pool2d(x, (1, 2, 3))),
    ("input", lambda: T.max_pool1d(x, 2)),
    ("input", lambda: T.max_pool2d(x[:, :0], 2)),
    ("input", lambda: T.avg_pool2d(x.int(), 2)),
    ("input", lambda: T.max_pool2d([1.0], 2)),
    ("input", lambda: T.upscale(x[0, 0, 0])),
    ("scale", lambda: T.upscale(x, 0)),
    ("scale", lambda: T.upscale(x, 1.5)),
    ("scale", lambda: T.upscale(x, 2**40)),
    ("scale", lambda: T.upscale(x, 2**20)),
    ("scale", lambda: T.downscale(x, 9)),
    ("mode", lambda: T.downscale(x, 2, "max")),
    *(
        ("scale_factor", lambda f=f: T.interpolate(x, scale_factor=f))
        for f in (0, -2, math.inf, math.nan, 0.01, 2.0**40, 1e7)
    ),
    ("size and scale_factor", lambda: T.interpolate(x)),
    ("size and scale_factor", lambda: T.interpolate(x, 4, 2)),
    ("size", lambda: T.interpolate(x, (0, 4))),
    ("size", lambda: T.interpolate(x, 2**31)),
    ("mode 'linear' needs a 3-D", lambda: T.interpolate(x, 4, mode="linear")),
    ("mode must be", lambda: T.interpolate(x, 4, mode="cubic")),
    ("antialias", lambda: T.interpolate(x, 4, antialias=True)),
    ("antialias", lambda: T.interpolate(x[0], 4, mode="linear", antialias=True)),
    ("size", lambda: T.interpolate(x, 2**20, mode="bicubic")),
    ("input", lambda: T.interpolate(x.int(), 4, mode="bilinear")),
    ("align_corners", lambda: T.interpolate(x, 4, align_corners=True)),
    (r"grid must have shape \(2, H, W, 2\)", lambda: T.grid_sample(x, grid[:1], align_corners=True)),
    ("grid must have shape", lambda: T.grid_sample(x, grid[..., :1], align_corners=True)),
    ("grid must have the dtype torch.float32", lambda: T.grid_sample(x, grid.double(), align_corners=True)),
    ("grid must be on", lambda: T.grid_sample(x, grid.to("meta"), align_corners=True)),
    ("mode", lambda: T.grid_sample(x, grid, "cubic", align_corners=True)),
    ("padding_mode", lambda: T.warp(x, x[:, :2], padding_mode="wrap")),
    (r"theta must have shape \(2, 2, 3\)", lambda: T.spatial_transformer(x, theta.mT)),
    ("theta", lambda: T.affine_grid(theta, (3, 1, 4, 4), False)),
    ("size", lambda: T.spatial_transformer(x, theta, (4, 0))),
    (r"flow must have shape \(2, 2, 8, 8\)", lambda: T.warp(x, x)),
    ("size", lambda: T.local_response_norm(x, 0)),
    ("alpha", lambda: T.local_response_norm(x, 3, "big")),
    ("input", lambda: T.local_response_norm(x[0, 0], 3)),
    ("backend", lambda: T.local_response_norm(x, 3, backend="fast")),
    ("pad", lambda: T.pad(x, (1, 2, 3))),
    ("pad", lambda: T.pad(x, (1.5, 2))),
    ("pad", lambda: T.pad(x, (8, 0, 0, 0), "reflect")),
    ("pad", lambda: T.pad(x, (2**37, 0))),
    ("mode", lambda: T.pad(x, (1, 1), "mirror")),
    ("value", lambda: T.pad(x, (1, 1, 1, 1), "reflect", 2)),
    ("value", lambda: T.pad(x.byte(), (1, 1), value=300)),
    ("before and after", lambda: T.pad_transform(x, [1], [1, 1])),
    ("before and after", lambda: T.pad_transform(x, [-9], [4])),
    ("before and after", lambda: T.pad_transform(x, [0] * 5, [0] * 5)),
]


@pytest.mark.parametrize(("name", "call"), REFUSED)
def test_refused(name, call):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=name):
        call()
    assert not launched


def test_a_warm_cache_does_not_let_an_equal_float_through():
    T.max_pool2d(x, (2, 2))
    with pytest.raises(TypeError, match="kernel_size"):
        T.max_pool2d(x, (2.0, 2))


def test_numpy_tensor_and_size_arguments():
    expected = T.adaptive_max_pool2d(x, 4)
    for size in (torch.Size([4, 4]), torch.tensor(4), torch.tensor(4).numpy()[()], [4, 4]):
        assert torch.equal(T.adaptive_max_pool2d(x, size), expected)
