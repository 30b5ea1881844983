"""Every op under the rest of torch."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import tritonops as T
from tests.harness import DEVICE, ON_GPU, assert_near, exact, launched, randn
from tritonops.bench.workloads import run
from tritonops.runtime import cache
from tritonops.runtime.recording import Recorder

CALLS = {
    "max": lambda x: T.max_pool2d(x, 3, 2, 1),
    "indices": lambda x: (lambda y, i: y * i)(*T.adaptive_max_pool2d(x, 3, True)),
    "avg": lambda x: T.pool(x, "avg", 2, 2, "same_lower", count_include_pad=False),
    "lp": lambda x: T.lp_pool2d(x, 2, 2),
    "global": lambda x: T.adaptive_avg_pool2d(x, 1),
    "upscale": T.upscale,
    "resize": lambda x: T.interpolate(x, scale_factor=1.5),
    "bilinear": lambda x: T.interpolate(x, scale_factor=2, mode="bilinear"),
    "grid": lambda x: T.grid_sample(
        x, T.affine_grid(x[:, 0, :2, :3], (x.shape[0], 1, 3, x.shape[3]), False), align_corners=False
    ),
    "theta": lambda x: T.spatial_transformer(x, x[:, 0, :2, :3]),
    "warp": lambda x: T.warp(x, x[:, :2]),
    "deformable": lambda x: T.deformable_attention(
        x.flatten(2)[:, :, :6].mT[:, :, None],
        [(2, 2), (1, 2)],
        x[:, :2, None, :2, :2].sigmoid(),
        x[:, :2, None, 2, :2],
        (1, 1),
    ),
    "lrn": lambda x: T.local_response_norm(x, 3, 0.5),
    "pad": lambda x: T.pad(x, (1, 2, -1, 1), "reflect"),
    "value": lambda x: T.pad(x, (1, 0), value=3.0),
    "pad_transform": lambda x: T.pad_transform(x, (1, -1), (0, 2)),
}
each_call = pytest.mark.parametrize("function", CALLS.values(), ids=CALLS)


def data(*shape, **options):
    return randn(*(shape or (2, 3, 4, 6)), dtype=torch.float64, **options).requires_grad_()


def everything(x):
    return torch.cat([function(x).flatten(1) for function in CALLS.values()], 1)


def assert_agree(function, reference, x):
    grad = torch.randn_like(reference(x))
    expected = run(reference, [x], grad)
    launched.clear()
    for result, wanted in zip(run(function, [x], grad), expected, strict=True):
        assert_near(result, wanted)
    assert launched


@each_call
def test_first_and_second_derivatives_in_both_modes(function):
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert gradcheck(function, data(), check_forward_ad=True, **options)
    assert gradgradcheck(function, data(), check_fwd_over_rev=True, **options)


@each_call
def test_opcheck(function):
    x = data(layout="channels_last" if function is not CALLS["lrn"] else "planar")
    with Recorder() as recorder:
        function(x).sum().backward()
        with forward_ad.dual_level():
            function(forward_ad.make_dual(x, x.detach()))
        function(x.detach())
    assert len(recorder.calls) >= 4
    for operation, attrs, tensors in {call.op: call for call in recorder.calls}.values():
        tensors = [
            t.detach().clone().requires_grad_(t.is_floating_point() and operation.differentiable > 0) for t in tensors
        ]
        assert set(torch.library.opcheck(operation.overload, (*tensors, *attrs)).values()) == {"SUCCESS"}


@each_call
def test_torch_func(function):
    x, direction = data().detach(), data().detach()

    def loss(x):
        return function(x).sin().sum()

    leaf = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(leaf), leaf, create_graph=True)
    (curvature,) = torch.autograd.grad(gradient, leaf, direction)
    assert_near(torch.func.grad(loss)(x), gradient)
    assert_near(torch.func.jvp(torch.func.grad(loss), (x,), (direction,))[1], curvature)
    twice = torch.func.jvp(lambda x: torch.func.jvp(loss, (x,), (direction,))[1], (x,), (direction,))[1]
    assert_near(twice, (curvature * direction).sum())
    both = torch.stack([x, direction], 2)
    assert_near(torch.vmap(function, 2)(both), torch.stack([function(x), function(direction)]))
    assert_near(torch.vmap(torch.func.grad(loss), 2)(both)[0], gradient)
    assert_near(torch.func.grad(lambda both: torch.vmap(loss, 2)(both).sum())(both)[:, :, 0], gradient)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(dynamic):
    torch._dynamo.reset()
    compiled = torch.compile(
        everything, fullgraph=True, dynamic=dynamic, backend="inductor" if ON_GPU or not dynamic else "aot_eager"
    )
    assert_agree(compiled, everything, data(2, 3, 4, 6))
    if dynamic:
        assert_agree(compiled, everything, data(4, 3, 7, 5))


@each_call
def test_dynamic_shapes_compile_once(function):
    torch._dynamo.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(data(2, 3, 8, 10))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_agree(compiled, function, data(4, 3, 10, 14))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_gradients(strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return everything(x)

    program = torch.export.export(Model(), (data().detach(),), strict=strict)
    assert "tritonops.window_max" in str(program.graph)
    assert_agree(program.module(), everything, data())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(reentrant):
    x = data()
    again = x.detach().requires_grad_()
    everything(x).square().sum().backward()
    checkpoint(everything, again, use_reentrant=reentrant).square().sum().backward()
    assert_near(again.grad, x.grad)


def test_inference_mode():
    x = data()
    with torch.inference_mode():
        result = everything(x.clone())
    assert_near(result, everything(x))


@each_call
def test_results_may_be_overwritten(function):
    assert_agree(lambda x: function(x).relu_(), lambda x: function(x).relu(), data())


def test_batched_gradients():
    x = data()
    y = T.max_pool2d(x, 2)
    grads = torch.randn(3, *y.shape, dtype=y.dtype, device=DEVICE)
    (batched,) = torch.autograd.grad(y, x, grads, retain_graph=True, is_grads_batched=True)
    assert_near(batched[2], torch.autograd.grad(y, x, grads[2])[0])


def test_a_negated_view_is_read_as_its_values():
    z = torch.randn(1, 1, 4, 4, dtype=torch.complex64, device=DEVICE)
    assert_near(T.max_pool2d(z.imag, 2), torch.max_pool2d(z.imag, 2))
    assert_near(T.max_pool2d(z.conj().imag, 2), torch.max_pool2d(-z.imag, 2))


@pytest.mark.parametrize("name", CALLS)
def test_autocast_dtypes(name):
    x = randn(2, 3, 4, 6, dtype=torch.bfloat16).requires_grad_()
    CALLS[name](x)  # a warm cache must not hide autocast
    with torch.autocast(DEVICE, torch.bfloat16):
        y = CALLS[name](x)
    assert y.dtype == (
        torch.float32 if name in ("lp", "upscale", "resize", "bilinear", "grid", "lrn") else torch.bfloat16
    )
    assert torch.autograd.grad(y.sum(), x)[0].dtype == torch.bfloat16


@pytest.mark.parametrize(("layout", "size"), [("planar", (3, 4)), ("planar", (9, 8)), ("channels_last", (3, 4))])
def test_autocast_samples_half_data_without_a_copy(layout, size):
    x = randn(2, 8, 4, 6, dtype=torch.bfloat16, layout=layout).requires_grad_()
    grid = randn(2, *size, 2).tanh().requires_grad_()
    doubles, grad = [exact(value).requires_grad_() for value in (x, grid)], randn(2, 8, *size)
    ours, theirs = (functools.partial(f, align_corners=True) for f in (T.grid_sample, F.grid_sample))
    with torch.autocast(DEVICE, torch.bfloat16):
        results, y = run(ours, [x, grid], grad), ours(x, grid)
        tangent = torch.func.jvp(ours, (x, grid), (x, grid))[1]
    assert y.grad_fn.saved_tensors[0] is x and "sample_backward_kernel" in launched
    assert y.dtype == tangent.dtype == torch.float32
    for result, wanted in zip(results, run(theirs, doubles, exact(grad)), strict=True):
        assert_near(result, wanted)
    assert_near(tangent, torch.func.jvp(ours, (x.double(), grid.double()), (x.double(), grid.double()))[1])


@pytest.mark.gpu
def test_a_shape_first_seen_during_capture():
    x, graph = data(3, 4, 7, 9), torch.cuda.CUDAGraph()
    cache.runs.clear()
    with torch.cuda.graph(graph):
        y = everything(x)
        (gradient,) = torch.autograd.grad(y.square().sum(), x)
    x.detach().normal_()
    graph.replay()
    fresh = x.detach().clone().requires_grad_()
    assert_near(y, everything(fresh))
    assert_near(gradient, torch.autograd.grad(everything(fresh).square().sum(), fresh)[0])


def test_compiled_autograd_tells_like_shapes_apart():
    torch._dynamo.reset()
    for pads in ((2, 0), (0, 2)):
        x = data()
        reference = exact(x).requires_grad_()
        F.max_pool2d(F.pad(reference, pads), 2).square().sum().backward()
        loss = T.max_pool2d(T.pad(x, pads), 2).square().sum()
        launched.clear()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
            loss.backward()
        assert_near(x.grad, reference.grad)
        assert launched == ["stencil_kernel", "gather_kernel"]
