"""Which calls are routed, and that nothing else about the program changes."""

import copy
import functools
import gc
import inspect
import io
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import tritonops as T
from tests.acceleration.models import (
    Lambda,
    Net,
    assert_all_near,
    assert_same_training,
    both_ways,
    images,
    launches_of,
    make_twins,
    routed,
    step,
)
from tests.harness import DEVICE, ON_GPU, assert_near, exact, launched, python, randn
from tritonops.bench.workloads import run

pool = functools.partial(F.avg_pool2d, kernel_size=2)


def is_registered():
    return "overrides.py" in torch._C._dispatch_dump("aten::avg_pool2d")


@both_ways
@pytest.mark.parametrize("layout", ["planar", "channels_last"])
def test_outputs_and_gradients_match(way, layout):
    model, x = Net().to(DEVICE, torch.float64), images(layout=layout)
    expected = step(copy.deepcopy(model).cpu(), x.cpu().contiguous())
    with routed(way, model):
        assert_all_near(step(model, x), expected)
    assert {"stencil_kernel", "gather_kernel", "sample_kernel", "sample_backward_kernel"} <= set(launched)
    assert launched.count("lrn_kernel") == (2 if way == "accelerate" else 0)


def test_enable_nests_and_leaves_nothing_behind(recwarn):
    functions, x = dict(vars(F)), images()
    with T.enable():
        with T.enable():
            assert launches_of(pool, x) == 1 and vars(F) == functions
        assert launches_of(pool, x) == 1 and is_registered()
    assert launches_of(pool, x) == 0 and not is_registered()
    T.enable(), T.enable(), T.disable()
    assert launches_of(pool, x) == 0 and not is_registered() and not recwarn


def test_the_first_enable_is_silent():
    assert python("import tritonops; tritonops.enable()") == ""


def test_enable_reaches_any_code_and_thread():
    x = images()
    with T.enable(), ThreadPoolExecutor(1) as threads:
        for function in (lambda x: torch.max_pool2d(x, 2), lambda x, f=F.max_pool2d: f(x, 2)):
            assert launches_of(function, x) == launches_of(lambda f=function: threads.submit(f, x).result()) == 1
        with torch.inference_mode():
            assert launches_of(F.max_pool2d, x, 2) == 1
        y = F.max_pool2d(x.requires_grad_(), 2)
    assert y.grad_fn.name().startswith("MaxPool2DWithIndicesBackward")


def test_twice_is_harmless_and_restore_undoes():
    plain, fast = make_twins()
    assert T.accelerate(fast) is fast and launches_of(fast, images()) == 6
    assert list(fast.state_dict()) == list(plain.state_dict()) and repr(fast) == repr(plain) and type(fast) is Net
    assert inspect.signature(fast.forward) == inspect.signature(plain.forward) and "forward" not in vars(fast)
    assert T.restore(fast) is fast and launches_of(fast, images()) == 0 and not is_registered()
    assert pickle.dumps(fast.pool) == pickle.dumps(copy.deepcopy(plain.pool))


def test_parts_that_other_methods_call_are_routed():
    class Model(Net):
        def encode(self, x):
            return self.features(x)

    assert launches_of(T.accelerate(Model().to(DEVICE, torch.float64)).encode, images()) == 2
    assert launches_of(T.accelerate(nn.ModuleDict({"a": nn.ModuleList([Lambda(pool)])}))["a"][0], images()) == 1


def test_another_model_is_untouched_in_both_directions():
    (plain, fast), x = make_twins(), images()
    losses = [model(x).sum() for model in (plain, fast, plain)]
    assert [launches_of(loss.backward) > 0 for loss in losses] == [False, True, False]


def test_other_threads_are_untouched():
    def meanwhile(x):
        thread = threading.Thread(target=pool, args=(x,))
        thread.start()
        thread.join()
        return pool(x)

    assert launches_of(T.accelerate(Lambda(meanwhile)), images()) == 1


class Fails(nn.Module):
    def forward(self, x, error):
        F.lp_pool2d(x, 2, 2)
        raise error


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_interrupted_forward_ends_its_scope(error):
    model = T.accelerate(Fails())
    with pytest.raises(error):
        model(images(), error)
    assert launched and launches_of(pool, images()) == launches_of(F.lp_pool2d, images(), 2, 2) == 0
    T.restore(model)
    assert not torch.overrides._get_current_function_mode_stack() and not is_registered()


def fail_at_line(number, error, function):
    """Returns how many lines of routing code `function` reached, each counted once."""
    seen = set()

    def trace(frame, event, _):
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in seen:
            seen.add(place)
            if len(seen) == number:
                raise error
        return trace if "tritonops/acceleration/" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        function()
    except error:
        pass
    finally:
        sys.settrace(None)
    return len(seen)


@pytest.mark.parametrize(("error", "first"), [(KeyboardInterrupt, 1), (torch.OutOfMemoryError, 2)])
def test_an_error_at_any_line_of_ours_is_undone(error, first):
    x, functions = images().requires_grad_(), dict(vars(F))
    model = nn.Sequential(nn.LPPool2d(2, 2), nn.AvgPool2d(1))

    def switch_and_run():
        with T.enable():
            F.avg_pool2d(x, 2)
        T.accelerate(model)(x).sum().backward()
        T.restore(model)

    switch_and_run()
    for number in range(first, fail_at_line(0, error, switch_and_run), 1 if ON_GPU else 5):
        fail_at_line(number, error, switch_and_run)
        T.restore(model)
        T.disable()
        assert vars(F) == functions and not torch.overrides._get_current_function_mode_stack() and not is_registered()
        assert launches_of(model, x) == 0 and not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert launches_of(T.accelerate(model), x) == 2


def test_a_deleted_model_is_freed_at_once():
    make_twins()[1](images())  # Triton's compiler leaves cycles
    gc.collect()
    gc.disable()
    try:
        model = make_twins()[1]
        model(images())
        alive = weakref.ref(model)
        del model
        assert alive() is None and not is_registered()
    finally:
        gc.enable()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights_and_outlives_the_original(clone):
    plain, fast = make_twins()
    twin = clone(fast)
    nn.init.zeros_(T.restore(fast).features[0].weight)
    assert_same_training(plain, twin, images())
    assert launched
    assert launches_of(T.restore(twin), images()) == 0


@pytest.mark.parametrize("clone", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_runs_itself(clone):
    twin = clone(T.accelerate(Lambda(abs)))
    twin.function = pool
    assert launches_of(twin, x := images()) == 1
    assert_near(twin(x), pool(exact(x)))


def test_hooks_and_forwards_that_are_not_methods():
    class Static(nn.Module):
        forward = staticmethod(pool)

    model, seen = Lambda(abs), []
    model.forward = pool
    model.register_forward_hook(lambda _module, _inputs, result: seen.append(result.shape))
    assert launches_of(T.accelerate(model), images()) == launches_of(T.accelerate(Static()), images()) == 1
    assert T.restore(model).forward is pool and seen == [(2, 2, 3, 3)]


def test_pickling_during_and_after_a_forward():
    model = Lambda(None)

    def forward(x):
        model.kept = F.adaptive_avg_pool2d
        with ThreadPoolExecutor(1) as threads:
            assert pickle.loads(threads.submit(pickle.dumps, F.pad).result()) is F.pad
        return pool(x)

    model.function = forward
    assert launches_of(T.accelerate(model), images()) == 1
    model.function = None
    torch.save(model, io.BytesIO())


@both_ways
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "held",
    [
        functools.partial(F.avg_pool2d, kernel_size=3, stride=1),
        functools.partial(F.max_pool2d, kernel_size=2),
        functools.partial(F.lp_pool2d, norm_type=2, kernel_size=2),
    ],
    ids=["avg", "max", "lp"],
)
def test_checkpointing(held, reentrant, way):
    class Model(Lambda):
        def forward(self, x):
            return checkpoint(lambda x: self.function(x.sin()).cos(), x, use_reentrant=reentrant)

    x = images().requires_grad_()
    (expected,) = torch.autograd.grad(held(x.sin()).cos().sum(), x)
    with routed(way, Model(held)) as model:
        loss = model(x).sum()
        assert launched and launches_of(loss.backward) >= 2
    assert_near(x.grad, expected)


@pytest.mark.parametrize("first", [False, True])
def test_a_checkpoint_across_a_switch(first):
    model, x = Net().to(DEVICE, torch.float64).eval(), images().requires_grad_()
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    (T.enable if first else T.disable)()
    loss = checkpoint(model, x, use_reentrant=False).sum()
    (T.disable if first else T.enable)()
    assert_near(torch.autograd.grad(loss, x)[0], expected)
    assert launched


def test_an_accelerated_maximum_saves_a_byte_per_result():
    y = T.accelerate(nn.MaxPool2d(2))(images().requires_grad_())
    assert [saved.dtype for saved in y.grad_fn.saved_tensors] == [torch.uint8]


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return 2 * result if func in (F.interpolate, F.lp_pool2d) else result


class DoublingMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return 2 * result if func in (F.interpolate, F.lp_pool2d) else result


class Resizes(nn.Module):
    def forward(self, x):
        return F.lp_pool2d(F.interpolate(x, scale_factor=2), 2, 2)


@both_ways
def test_subclasses_modes_and_patches_run(way, monkeypatch):
    x, interpolate = images(), F.interpolate
    expected = Resizes()(x)
    with routed(way, Resizes()) as model:
        assert_near(model(x.as_subclass(Doubling)).as_subclass(torch.Tensor), 4 * expected)
        with DoublingMode():
            y = model(x)
        assert_near(y, 4 * expected)
        monkeypatch.setattr(F, "interpolate", lambda *args, **kwargs: 2 * interpolate(*args, **kwargs))
        assert_near(model(x), 2 * expected)
        monkeypatch.setattr(Resizes, "forward", lambda _, x: pool(x))
        assert launches_of(model, x) == 1 and model(x).shape == (2, 2, 3, 3)


@both_ways
def test_results_can_be_viewed_as_torchs_can(way):
    calls = (
        (lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), images(layout="channels_last")),
        (lambda x: F.max_pool2d(x.permute(2, 0, 1)[None], 2), randn(6, 6, 3)),
        (lambda x: F.local_response_norm(x.mT, 3), randn(2, 6, 4)),
    )
    for function, x in calls:
        expected = function(x)
        with routed(way, Lambda(function)) as model:
            assert launches_of(model, x) and model(x).stride() == expected.stride()
            assert_near(model(x), expected)


@both_ways
def test_calls_that_only_torch_serves_and_its_errors(way):
    quantized = (
        torch.quantize_per_tensor(torch.rand(1, 2, 4, 4), 0.1, 0, torch.quint8)
        if hasattr(torch, "quantize_per_tensor")
        else None
    )
    x = images()
    with pytest.raises(RuntimeError) as theirs:
        F.max_pool2d(x, 7)
    with routed(way, Lambda(lambda x: F.max_pool2d(x, 2))) as model:
        assert quantized is None or model(quantized).is_quantized
        assert model(x[:0]).shape == (0, 2, 3, 3) and model(x.to("meta")).is_meta
        model.function = lambda x: F.pad(x.long(), (1, 1))
        assert model(x).dtype == torch.int64 and not launched
        model.function = lambda x: F.max_pool2d(x, 7)
        with pytest.raises(RuntimeError) as ours:
            model(x)
    assert str(ours.value) == str(theirs.value)


def test_someone_elses_override_keeps_its_op():
    library = torch.library.Library("aten", "IMPL")
    library.impl("avg_pool2d", lambda x, *_: x.new_ones(1), DEVICE.upper())
    try:
        with T.enable():
            assert pool(images()).item() == 1 and launches_of(F.max_pool2d, images(), 2) == 1
    finally:
        library._destroy()


def test_deterministic_and_double_backward(deterministic):
    x, grid = images().requires_grad_(), randn(2, 3, 3, 2, dtype=torch.float64).tanh()
    model = T.accelerate(
        Lambda(lambda x: F.adaptive_avg_pool2d(F.grid_sample(x, grid * x.mean().cos(), align_corners=True), 2))
    )
    assert torch.autograd.gradgradcheck(model, x, fast_mode=True) and "sample_backward_kernel" in launched


@both_ways
def test_torch_func(way):
    model, x = Net().to(DEVICE, torch.float64).eval(), images()
    gradients = torch.vmap(torch.func.grad(lambda x: model(x[None]).square().sum()))
    expected, tangent = gradients(x), torch.func.jvp(model.features, (x,), (x,))[1]
    with routed(way, model):
        assert_near(gradients(x), expected)
        assert launched
        assert_near(torch.func.jvp(model.features, (x,), (x,))[1], tangent)


@pytest.mark.gpu
@both_ways
def test_autocast_gives_torchs_dtypes(way):
    def everything(x):
        grid = F.affine_grid(x[:, 0, :2, :3].float(), x.shape, False)
        calls = F.max_pool2d(x, 2), F.interpolate(x, 9), F.lp_pool2d(x, 2, 2), F.local_response_norm(x, 3), grid
        return *calls, *(F.grid_sample(x, points, align_corners=False) for points in (grid, grid.float()))

    x = randn(2, 8, 6, 6, dtype=torch.bfloat16).requires_grad_()
    with torch.autocast("cuda", torch.bfloat16):
        expected = everything(x)
        with routed(way, Lambda(everything)) as model:
            results = model(x)
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == wanted.dtype and (result - wanted).norm() < 0.02 * wanted.norm()
    assert way == "enable" or results[-1].grad_fn.saved_tensors[0].dtype == torch.bfloat16


def test_a_grid_made_under_autocast_has_torchs_dtype():
    theta = randn(1, 2, 3)
    with T.enable():
        assert F.affine_grid(theta, (1, 1, 4, 4), False).dtype == torch.float32 and launched
        with torch.autocast(theta.device.type, torch.bfloat16):
            assert F.affine_grid(theta, (1, 1, 4, 4), False).dtype == torch.bfloat16


@pytest.mark.gpu
def test_eight_threads_while_routing_is_on():
    model, inputs = make_twins()[0].eval(), [images(2 + i).requires_grad_() for i in range(8)]
    work = functools.partial(run, lambda x: model(x).square().sum(), grad=inputs[0].new_ones(()))
    expected = [work([x]) for x in inputs]
    with T.enable(), ThreadPoolExecutor(8) as threads:
        for results, wanted in zip(
            threads.map(lambda x: [work([x]) for _ in range(20)], inputs), expected, strict=True
        ):
            assert_all_near(results[-1], wanted)
    assert len(launched) > 8 * 20 * 10


@both_ways
def test_channels_last_logits_get_our_copy(way, monkeypatch, own_plans):
    monkeypatch.setattr("tritonops.acceleration.aten_routes.WORTH_A_COPY", 0)
    x, grad = randn(2, 5, 3, 4, layout="channels_last").requires_grad_(), randn(2, 5, 3, 4)
    expected = run(model := Lambda(lambda x: x.log_softmax(1)), [x], grad)
    with routed(way, model):
        results = run(model, [x], grad)
    assert launched == ["restage_kernel"]
    assert all(torch.equal(a, b) and a.stride() == b.stride() for a, b in zip(results, expected, strict=True))
