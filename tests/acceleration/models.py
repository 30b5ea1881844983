"""Small models, and comparisons with their untouched twins."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import pad as imported_pad

import tritonops as T
from tests.harness import DEVICE, assert_near, launched, randn


class DoubledPool(nn.AvgPool2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Net(nn.Module):
    """Six calls for us: through modules, a subclass, `F.` and an imported name."""

    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(2, 3, 1, bias=False), nn.BatchNorm2d(3), nn.MaxPool2d(3, 2, 1), nn.LocalResponseNorm(2)
        self.features, self.pool = nn.Sequential(*layers), DoubledPool(3, 1, 1)

    def forward(self, x, gain=1.0):
        x = F.interpolate(self.pool(self.features(imported_pad(x, (1, 1, 0, 2)))), scale_factor=2)
        return F.grid_sample(x, x[:, :2].movedim(1, -1).tanh(), "bilinear", "border", True).view(x.shape[0], -1) * gain


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def make_twins():
    plain = Net().to(DEVICE, torch.float64)
    return plain, T.accelerate(copy.deepcopy(plain))


def images(batch=2, **options):
    return randn(batch, 2, 6, 6, dtype=torch.float64, **options)


def launches_of(function, *arguments):
    launched.clear()
    function(*arguments)
    return len(launched)


@contextlib.contextmanager
def routed(way, model):
    """Yields the model, under `enable` or accelerated."""
    with T.enable() if way == "enable" else contextlib.nullcontext():
        yield model if way == "enable" else T.accelerate(model)
    T.restore(model)


both_ways = pytest.mark.parametrize("way", ["enable", "accelerate"])


def step(model, x, parameters=None):
    result = model(x)
    return result, *torch.autograd.grad(result.square().sum(), list((parameters or model).parameters()))


def assert_all_near(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted)


def assert_same_training(plain, fast, x, parameters=None):
    expected = step(plain, x)
    launched.clear()
    assert_all_near(step(fast, x, parameters), expected)
