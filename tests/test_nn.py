import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F

import tritonops as T
from tests.harness import compare, randn

ARGUMENTS = {
    "AdaptiveAvg": (2,), "AdaptiveMax": (2,), "MaxPool": (2, 1, 1), "AvgPool": (3, 2, 1, True, False), "LPPool": (2, 2),
    "ConstantPad": (1, 3.5), "Pad": (1,), "Upsampl": (None, 2), "LocalResponseNorm": (2, 1.0),
}  # fmt: skip
SHARED = [name for name in vars(T.nn) if hasattr(torch.nn, name) and name[0].isupper() and name != "Tensor"]


@pytest.mark.parametrize("name", SHARED)
def test_torchs_modules(name):
    arguments = next(values for part, values in ARGUMENTS.items() if part in name)
    ours, theirs = (getattr(package, name)(*arguments) for package in (T.nn, torch.nn))
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs) and not ours.state_dict()
    compare(pickle.loads(pickle.dumps(ours)), theirs, randn(1, 2, *[4] * (int(name[-2]) if name[-1] == "d" else 2)))


def test_our_own_modules():
    x, theta = randn(1, 2, 4, 4), randn(1, 6)
    assert torch.equal(T.nn.Pool("lp", 2, 1, "same_upper", p=3)(x), T.pool(x, "lp", 2, 1, "same_upper", p=3))
    assert torch.equal(T.nn.Downscale(2, "nearest")(T.nn.Upscale(2)(x)), x)
    assert torch.equal(T.nn.SpatialTransformer(3, "nearest")(x, theta), T.spatial_transformer(x, theta, 3, "nearest"))
    assert torch.equal(T.nn.PadTransform([1], [-2])(x), F.pad(x, (1, -2)))
    assert repr(T.nn.Upscale(3)) == "Upscale(scale=3)"


@pytest.mark.parametrize(
    "name", ["interpolate", "grid_sample", "affine_grid", "pad", "lp_pool2d", "local_response_norm"]
)
def test_signatures_are_torchs(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(ops, name)).parameters.values()] for ops in (T, F)
    )
    assert ours[: len(theirs)] == theirs
