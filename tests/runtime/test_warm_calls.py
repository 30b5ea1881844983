"""A warm call skips the checks and the dispatcher, and must never take another call's plan."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import tritonops as T
from tests.harness import assert_near, assert_same_bits, exact, laid_out, launched, randn
from tritonops.ops.pad.pad_ops import Padding, pad_op
from tritonops.runtime import cache, plan
from tritonops.runtime.buffers import buffers_of
from tritonops.runtime.op import Op
from tritonops.runtime.recording import Recorder

TWISTS = {
    "unaligned": lambda x: laid_out(x, "unaligned"),
    "channels_last": lambda x: laid_out(x, "channels_last"),
    "sliced": lambda x: laid_out(x, "sliced"),
    "negated view": torch._neg_view,
    "float64": torch.Tensor.double,
    "requires_grad": lambda x: x.clone().requires_grad_(),
    "parameter": torch.nn.Parameter,
}


@pytest.mark.parametrize("twist", TWISTS.values(), ids=TWISTS)
def test_a_like_shape_is_told_apart(twist):
    x = randn(2, 4, 4, 8)
    for tensor in (x, twist(x), x, twist(x)):
        y = T.avg_pool2d(tensor, 2)
        assert_near(y, F.avg_pool2d(exact(tensor), 2))
        assert y.requires_grad == tensor.requires_grad
    assert launched == ["stencil_kernel"] * 4


@pytest.mark.parametrize("pool", ["avg_pool2d", "max_pool2d"])
@pytest.mark.parametrize("twist", TWISTS.values(), ids=TWISTS)
def test_a_like_gradient_is_told_apart(twist, pool):
    x, grad = randn(2, 4, 4, 16, dtype=torch.float64).requires_grad_(), randn(2, 4, 2, 8, dtype=torch.float64)
    reference = exact(x).requires_grad_()
    for tensor in (grad, grad, twist(grad), grad, twist(grad)):
        y = getattr(T, pool)(x, 2)
        launched.clear()
        (result,) = torch.autograd.grad(y, x, tensor, create_graph=tensor.requires_grad)
        assert_near(result, torch.autograd.grad(getattr(F, pool)(reference, 2), reference, exact(tensor))[0])
        assert launched[-1] == "stencil_kernel" and result.requires_grad == tensor.requires_grad


def test_a_warm_call_makes_no_plan(monkeypatch):
    x = randn(2, 4, 4).requires_grad_()
    T.max_pool2d(x, 2).sum().backward()
    monkeypatch.setattr(Op, "plan", None)
    launched.clear()
    T.max_pool2d(x, 2).sum().backward()
    assert launched[0] == launched[-1] == "stencil_kernel" and len(launched) > 1
    assert torch.equal(x.grad, 2 * torch.autograd.grad(F.max_pool2d(x, 2).sum(), x)[0])


def test_grad_mode_and_dispatch_modes_are_told_apart():
    x = randn(2, 4, 4).requires_grad_()
    for _ in range(2):
        with torch.no_grad():
            assert T.upscale(x).grad_fn is None
        assert T.upscale(x).grad_fn is not None
        with Recorder() as recorder:
            T.upscale(x)
        assert len(recorder.calls) == 1


def test_more_strides_than_a_key_keeps():
    for step in [*range(1, 2 * cache.MOST_VARIANTS)] * 2:
        x = randn(3 * step)[::step]
        assert_same_bits(T.pad(x, (1, 0)), F.pad(x, (1, 0)))
    assert launched == ["gather_kernel"] * 2 * (2 * cache.MOST_VARIANTS - 1)


def test_a_graphs_call_without_grad():
    x, attrs = randn(4), Padding((5,), False, (1,))
    with torch.no_grad():
        for _ in range(2):
            assert_same_bits(torch.ops.tritonops.pad.default(x, *attrs), F.pad(x, (1, 0)))
        assert pad_op.overload(x.to("meta"), *attrs).is_meta and len(launched) == 2


@pytest.mark.gpu
def test_fresh_threads_share_one_plan(monkeypatch, own_plans):
    monkeypatch.setattr("tritonops.runtime.op.allocator", plan.allocator)  # so that ours is a thread's first CUDA call
    inputs = [randn(3, 8) for _ in range(8)]
    T.upscale(inputs[0])
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: [T.upscale(x) for _ in range(500)], inputs))
    assert len(launched) == 1 + 8 * 500
    for x, repeats in zip(inputs, results, strict=True):
        assert (torch.stack(repeats)[:, ::2, ::2] == x).all()


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("side", [8, 2048])
def test_overlapped_launches_wait_for_their_inputs(side, captured, monkeypatch, own_plans):
    """A chain that reuses its memory, behind a copy, a fill and another stream."""
    monkeypatch.setattr("tritonops.runtime.op.allocator", plan.allocator)

    def chain(ops, x):
        shift, other = functools.partial(ops.pad, pad=(-1, 1, -1, 1), mode="replicate"), torch.cuda.Stream()
        y = shift(x.clone())
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            torch.cuda._sleep(2_000_000)
            y.neg_()
        y = shift(x) + 0 * shift(torch.zeros_like(x)), y
        torch.cuda.current_stream().wait_stream(other)
        x, y = y[0], shift(y[1])
        for _ in range(4):
            y = ops.max_pool2d(shift(y), (1, 2), 1, (0, 1))[..., :-1]
        return x + y

    x, graph = randn(2, 2, side, side), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph) if captured else torch.no_grad():
        result = chain(T, x)
    assert len(launched) == 12
    for _ in range(5):
        x.normal_()
        result = (graph.replay(), result)[1] if captured else chain(T, x)
        assert torch.equal(result, chain(F, x))


def test_only_a_launch_of_the_same_plan_may_start_early():
    with Recorder() as recorder:
        T.max_pool2d(randn(1, 1, 40, 40), 35, 1)
        T.max_pool2d(randn(1, 1, 4, 4), 2)
    plans = [call.op.plan(call.attrs, buffers_of(call.tensors), {}) for call in recorder.calls]
    assert [[launch.parameters()[1][-1].value for launch in plan.launches] for plan in plans] == [[1, 0], [0]]
