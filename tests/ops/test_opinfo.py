"""torch's own OpInfo samples and error inputs, for each function that we replace."""

import os

import pytest
import torch
import torch.nn.functional as F

import tritonops as T
from tests.harness import DEVICE, assert_near, assert_same_bits, exact, launched
from tritonops.ops.resize.resize_checks import MODE_RANKS

pytest.importorskip("expecttest")  # torch's test package imports it
from torch.testing._internal.common_methods_invocations import op_db

MOST_SAMPLES = 10  # max_pool has 1,440, and each compiles; OPINFO_ALL=1 runs them all
INFOS = [
    info
    for info in op_db
    if info.name.removeprefix("nn.functional.") in T.functional.__all__
    and info.name.startswith("nn.functional.")
    and ("interpolate" not in info.name or info.variant_test_name in MODE_RANKS)
]


def name_of(info):
    return info.name.removeprefix("nn.functional.")


def on_cpu(value):
    return exact(value) if isinstance(value, torch.Tensor) else value


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.full_name)
def test_samples(info):
    samples = list(info.sample_inputs(DEVICE, torch.float64))
    step = 1 if os.environ.get("OPINFO_ALL") else len(samples) // MOST_SAMPLES | 1
    for sample in samples[::step]:
        x, double = sample.input.detach().requires_grad_(), exact(sample.input).requires_grad_()
        results = getattr(T, name_of(info))(x, *sample.args, **sample.kwargs)
        if "nearest" in info.variant_test_name:  # torch's CPU rule is not its CUDA one, which we follow
            expected = getattr(F, name_of(info))(x, *sample.args, **sample.kwargs)
            assert results.shape == expected.shape and (DEVICE == "cpu" or torch.equal(results, expected))
            continue
        expected = getattr(F, name_of(info))(double, *map(on_cpu, sample.args), **sample.kwargs)
        if isinstance(results, tuple):
            assert_same_bits(results[1], expected[1])
            results, expected = results[0], expected[0]
        assert_near(results, expected)
        if expected.numel():
            grad = torch.randn_like(results)
            assert_near(torch.autograd.grad(results, x, grad)[0], torch.autograd.grad(expected, double, exact(grad))[0])
    assert launched


@pytest.mark.parametrize("info", [info for info in INFOS if info.error_inputs_func], ids=lambda info: info.full_name)
def test_error_inputs(info):
    """The exception's type is torch's; its words are ours."""
    for error in info.error_inputs(DEVICE):
        sample = error.sample_input
        with pytest.raises(error.error_type):
            getattr(T, name_of(info))(sample.input, *sample.args, **sample.kwargs)
