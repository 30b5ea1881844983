"""torch's OpInfo samples under `enable`: only a launch of ours may tell the result from torch's."""

import contextlib
import os

import pytest
import torch

import tritonops as T
from tests.harness import DEVICE, ON_GPU, assert_near, exact, laid_out, launched
from tritonops.acceleration.substitutes import NAMES
from tritonops.ops.resize.resize_checks import MODE_RANKS
from tritonops.runtime.compat import tensors_in

pytest.importorskip("expecttest")  # torch's test package imports it
from torch.testing._internal.common_methods_invocations import op_db

MOST_SAMPLES = 10**6 if os.environ.get("OPINFO_ALL") else 5
RAW = "grid_sampler_2d grid_sampler_3d constant_pad_nd max_pool2d_with_indices_backward nn.functional.upsample_nearest"
INFOS = [
    info
    for info in op_db
    if (info.name.startswith("nn.functional.") and info.name[14:] in NAMES.values() or info.name in RAW.split())
    and ("interpolate" not in info.name or info.variant_test_name in MODE_RANKS)
]


def outcome(info, sample, x, move=lambda tensor: tensor):
    args = [move(value) if isinstance(value, torch.Tensor) else value for value in sample.args]
    leaves = [t.detach().requires_grad_() for t in (x, *args) if isinstance(t, torch.Tensor) and t.is_floating_point()]
    results = tensors_in(info(*leaves, *args[len(leaves) - 1 :], **sample.kwargs))
    if not results[0].numel():
        return results
    grad = torch.linspace(-1, 2, results[0].numel(), dtype=x.dtype, device=x.device).view(results[0].shape)
    gradients = torch.autograd.grad(results[0], leaves, torch.empty_like(results[0]).copy_(grad), allow_unused=True)
    return *results, *tensors_in(gradients)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.full_name)
def test_samples(info, layout):
    samples = list(info.sample_inputs(DEVICE, torch.float64))
    samples = [s for s in samples if ON_GPU or sum(t.numel() for t in tensors_in((s.input, s.args))) < 3000]
    for sample in samples[:: len(samples) // MOST_SAMPLES | 1]:
        is_unbatched = "3d" in info.name and sample.input.dim() == 4  # which torch takes only as it is
        x = sample.input if is_unbatched else laid_out(sample.input, layout)
        torchs = outcome(info, sample, x)
        # Values are the CPU's, but for nearest scaling, whose rule differs there.
        exacts = torchs if "nearest" in info.full_name else outcome(info, sample, exact(x), exact)
        with T.enable():
            results = outcome(info, sample, x)
        for number, (result, theirs, wanted) in enumerate(zip(results, torchs, exacts, strict=True)):
            assert (result.dtype, result.stride()) == (theirs.dtype, theirs.stride())
            if "nearest" not in info.full_name or number == 0:  # torch's gradient is not always its transpose
                assert_near(result.double(), wanted)
    is_torchs = info.variant_test_name == "circular"  # slices and copies, under torch's own nodes
    assert bool(launched) != is_torchs


@pytest.mark.parametrize("info", [info for info in INFOS if info.error_inputs_func], ids=lambda info: info.full_name)
def test_errors_are_torchs(info):
    for error in info.error_inputs(DEVICE):
        sample, raised = error.sample_input, []
        for routing in (contextlib.nullcontext, T.enable):
            with routing(), pytest.raises(Exception) as caught:
                info(sample.input, *sample.args, **sample.kwargs)
            raised.append((caught.type, str(caught.value)))
        assert raised[0] == raised[1]
