"""Arguments as people spell them, learnt ones, and calls that tracers, profilers and other devices see."""

import math

import numpy as np
import pytest
import torch
import torch.export.passes
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import tritonops as T
from tests.harness import DEVICE, ON_GPU, assert_near, assert_same_bits, compare, exact, launched, randn, tensor
from tests.runtime.test_ecosystem import CALLS, data, everything
from tritonops.bench.workloads import run
from tritonops.runtime import devices


@pytest.mark.parametrize("p", [2.5, [[[1.5]], [[2.0]], [[3.0]]]], ids=["scalar", "per channel"])
def test_a_learnt_exponent(p):
    x = randn(2, 3, 5, 6, dtype=torch.float64).abs() + 0.1
    ours, theirs = (lambda x, p, f=f: f(x, p, 2, ceil_mode=True) for f in (T.lp_pool2d, F.lp_pool2d))
    compare(ours, theirs, x, tensor(p, torch.float64))
    compare(
        lambda x, p: T.pool(x, "lp", p=p),
        lambda x, p: (x.abs() ** p).sum((2, 3), True) ** (1 / p),
        -x,
        tensor(p, x.dtype),
    )


def test_learnt_lrn_constants():
    ours, theirs = (lambda x, *numbers, f=f: f(x, 3, *numbers) for f in (T.local_response_norm, F.local_response_norm))
    compare(ours, theirs, *(value.double() for value in (randn(2, 5, 4), tensor(0.5), tensor(0.75), tensor(2.0))))


def test_a_learnt_pad_value():
    compare(lambda x, v: T.pad(x, (1, 2), value=v), lambda x, v: F.pad(x - v, (1, 2)) + v, randn(2, 3), tensor(1.5))


def test_a_tangent_of_an_exponent():
    x, p = randn(1, 1, 4, 4, dtype=torch.float64).abs(), tensor(3.0, torch.float64)
    ours, theirs = (torch.func.jvp(lambda p, f=f: f(x, p, 2), (p,), (p,))[1] for f in (T.lp_pool2d, F.lp_pool2d))
    assert_near(ours, theirs)


@pytest.mark.parametrize("name", CALLS)
def test_editing_a_results_data_leaves_the_gradient(name):
    x = data()
    grad = torch.randn_like(CALLS[name](x))
    y = CALLS[name](x)
    y.data.clamp_(max=0.5)
    assert_near(torch.autograd.grad(y, x, grad)[0], run(CALLS[name], [x], grad)[1])


def test_numpy_values_with_the_same_bytes_share_no_plan():
    x = torch.zeros(2, device=DEVICE)
    for value in (np.uint8(255), np.int8(-1), np.float32(1), np.int32(1065353216)) * 2:
        assert T.pad(x, (1, 0), value=value)[0].item() == float(value)


@pytest.mark.parametrize("value", [2**53 + 1, 2**63 - 1, -(2**63) + 1, np.int64(2**60 + 3)])
def test_a_64_bit_pad_value_is_exact(value):
    for device in (DEVICE, "cpu"):
        assert T.pad(torch.zeros(1, dtype=torch.int64, device=device), (1, 0), value=value).tolist() == [value, 0]


SPELLINGS = [
    np.array([2, 3]),
    [np.int32(2), np.uint8(3)],
    torch.Size([2, 3]),
    torch.tensor([2, 3]),
    (torch.tensor(2), 3),
]


@pytest.mark.parametrize("size", SPELLINGS, ids=str)
def test_sizes_in_any_spelling(size):
    x = randn(1, 2, 6, 7)
    for function in (T.adaptive_avg_pool2d, T.max_pool2d, T.interpolate, T.pad):
        assert torch.equal(function(x, size), function(x, (2, 3)))
    assert len(launched) >= 8


def test_numpy_integers_under_compile():
    def model(x, k):
        return T.pad(T.interpolate(T.max_pool2d(x, k), (k, k)), (k, 0)) + T.adaptive_avg_pool2d(x, np.int64(1))

    torch._dynamo.reset()
    compiled, x = torch.compile(model, backend="aot_eager", fullgraph=True), randn(1, 2, 6, 6)
    for k in (np.int64(2), np.int64(3)):
        assert_near(compiled(x, k), model(x, int(k)))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_our_ops(pre_dispatch):
    x, other = data().detach(), data().detach()
    everything(x)  # warm
    graph = make_fx(everything, pre_dispatch=pre_dispatch)(x)
    assert "tritonops.window_max" in graph.code
    assert_near(graph(other), everything(other))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_jit_trace_follows_sizes():
    def model(x):
        return T.upscale(T.pad(T.pool(T.interpolate(x[..., ::2, ::2], size=x.shape[2:]), "avg", 2, 1), (1, 0)))

    x = randn(1, 2, 6, 4)
    assert_near(torch.jit.trace(model, randn(1, 2, 4, 6))(x), model(x))


@pytest.mark.parametrize("offset", [0, 4, 5])
def test_freed_storage_is_an_error(offset):
    x = randn(offset + 16)[offset:].view(1, 4, 4)
    T.max_pool2d(x, 2)
    x.untyped_storage().resize_(0)
    launched.clear()
    with pytest.raises(RuntimeError, match="input has no memory"):
        T.max_pool2d(x, 2)
    assert not launched


class Everything(torch.nn.Module):
    def forward(self, x, keep=None):
        return everything(x if keep is None else x[keep])


def test_export_with_a_batch_that_depends_on_data():
    x = data(3, 3, 4, 6).detach()
    program = torch.export.export(Everything(), (x, tensor([1, 0, 1], torch.bool))).module()
    assert_near(program(x, tensor([0, 1, 0], torch.bool)), everything(x[1:2]))


def test_an_exported_program_runs_on_the_cpu_and_decomposes(monkeypatch, own_plans):
    x = data()
    grad = torch.randn_like(everything(x))
    expected, program = run(everything, [x], grad), torch.export.export(Everything(), (x.detach(),))
    decomposed = program.run_decompositions()
    assert "tritonops" in str(program.graph) and "tritonops" not in str(decomposed.graph)
    monkeypatch.setattr(devices, "kernel_device_types", {"cuda"})
    T.runtime.cache.forget_tuning()
    launched.clear()
    assert_near(decomposed.module()(x.detach()), expected[0])
    on_cpu = torch.export.passes.move_to_device_pass(program, "cpu").module() if ON_GPU else program.module()
    for result, wanted in zip(run(on_cpu, [exact(x).requires_grad_()], grad.cpu()), expected, strict=True):
        assert_near(result, wanted)
    with torch.inference_mode():
        assert_near(on_cpu(exact(x)), expected[0])
    assert not launched


def test_strides_and_dilations_that_are_never_taken():
    x = randn(1, 2, 3, 4)
    assert_same_bits(T.max_pool2d(x, 1, dilation=2**31 - 1), x)
    assert_near(T.avg_pool2d(x, 2, 2**31 - 1), exact(x)[..., :2, :2].mean((2, 3), True))


def test_an_infinite_norm_keeps_its_dtype_under_autocast():
    x = randn(1, 2, 4, 4, dtype=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        y = T.lp_pool2d(x, math.inf, 2)
    assert y.dtype == x.dtype
    assert_same_bits(y, F.max_pool2d(exact(x).abs(), 2))


def test_the_profiler_names_a_warm_call():
    x = randn(1, 4, 4)
    T.max_pool2d(x, 2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        T.max_pool2d(x, 2)
    assert [event.name for event in profile.events()].count("tritonops::window_max") == 1


@pytest.mark.parametrize(
    ("hip", "capability", "reason"), [("6.4", 94, "ROCm"), (None, 61, "below sm_70"), (None, 70, None)]
)
def test_gpus_that_we_do_not_support_get_plain_torch(hip, capability, reason, monkeypatch, own_plans):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "capability_of", lambda _: capability)
    found = devices.why_not_ours(torch.device("cuda", 0))
    assert reason in found if reason else found is None
    if ON_GPU and reason:
        x = data()
        assert_near(everything(x), everything(x.cpu()))
        assert not launched


def test_the_harness_scales_its_tolerance():
    with pytest.raises(AssertionError):
        assert_near(torch.zeros(3), torch.full((3,), 1e-5))
