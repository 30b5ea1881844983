"""`explain`, and what it shares with `compare` and `tune`: a step that leaves no trace."""

import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops as T
from tests.acceleration.models import Lambda, Net, images, launches_of
from tests.harness import DEVICE, ON_GPU, launched, python, randn
from tritonops.acceleration import scope
from tritonops.acceleration.overrides import registration
from tritonops.tuning.sweep import record_step

NET_CALLS = "pad max_pool2d local_response_norm avg_pool2d interpolate grid_sample".split()


def net():
    return Net().to(DEVICE, torch.float64)


def routes(*arguments, **keywords):
    return [(row.call, row.route) for row in T.explain(*arguments, **keywords).rows]


def test_calls_come_with_their_modules_shapes_and_reasons():
    table = T.explain(nn.Sequential(T.accelerate(net()), T.nn.Upscale()), images())
    assert [row.call for row in table.rows] == [*NET_CALLS, "upscale"]
    assert [row.module for row in table.rows] == ["0", "0.features.2", "0.features.3", "0.pool", "0", "0", "1"]
    assert {row.route for row in table.rows} == {"triton"} and table.rows[0].compiled.startswith("Inductor")
    assert "(2, 3, 4, 4)" in str(table) and "even size" in str(table)


def test_equal_calls_are_counted():
    pool = nn.MaxPool2d(3, 1, 1)
    rows = T.explain(nn.Sequential(pool, pool, pool, nn.AvgPool2d(2), pool), images()).rows
    assert [(row.module, row.count) for row in rows] == [("0", 3), ("3", 1), ("0", 1)]
    assert "no spatial call" in T.explain(torch.relu, images())


CALLS = {
    "aten": (lambda x: torch.max_pool2d(x, 2), "triton", "kernel"),
    "partial": (functools.partial(F.avg_pool2d, kernel_size=2), "triton", "kernel"),
    "integers": (lambda x: F.pad(x.long(), (1, 1)), "torch", "floating-point"),
    "unknown": (lambda x: F.pixel_unshuffle(x, 2), "torch", "no kernel"),
    "fractional": (lambda x: F.fractional_max_pool2d(x, 2, 3), "torch", "no kernel"),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_route_is_what_really_runs(name):
    function, route, why = CALLS[name]
    (row,) = T.explain(model := Lambda(function), images()).rows
    assert row.route == route and why in row.why
    assert bool(launches_of(T.accelerate(model), images())) == (route == "triton")


def test_a_composite_that_no_class_names_is_torchs():
    model = Lambda(lambda x: F.local_response_norm(x, 3))
    assert routes(model, images()) == [("local_response_norm", "torch")]
    T.accelerate(model)(images())
    assert "lrn_kernel" not in launched


def test_a_method_with_a_loss_and_keywords():
    class Learner(nn.Module):
        def __init__(self):
            super().__init__()
            self.pool = nn.AvgPool2d(2)

        def training_step(self, x, labels):
            return F.cross_entropy(F.interpolate(self.pool(x), (6, 6), mode="bilinear"), labels)

    rows = T.explain(Learner().training_step, x=images(), labels=images()[:, 0].gt(0).long()).rows
    assert [(row.module, row.call) for row in rows] == [
        ("pool", "avg_pool2d"),
        ("", "interpolate"),
        ("", "cross_entropy"),
    ]
    assert "interpolate_cross_entropy" in rows[-1].why


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, lambda model: lambda x: model(x)])
def test_wrapped_models(wrap):
    assert routes(wrap(net()), images()) == [(call, "triton") for call in NET_CALLS]


def test_lazy_modules_stay_lazy():
    model = nn.Sequential(nn.LazyConv2d(2, 1, device=DEVICE), nn.LazyBatchNorm2d(device=DEVICE), nn.MaxPool2d(2))
    assert routes(model, randn(2, 3, 4, 4)) == [("max_pool2d", "triton")]
    assert model[0].has_uninitialized_params()


@pytest.mark.parametrize("device", ["meta", DEVICE])
def test_meta_tensors_show_a_gpus_routes(device):
    assert routes(net().to(device), images().to("meta")) == [(call, "triton") for call in NET_CALLS]
    assert not launched


def test_cpu_tensors_say_what_a_gpu_would_do():
    code = (
        "import torch, tritonops; print(tritonops.explain(torch.nn.MaxPool2d(2), torch.ones(1, 1, 4, 4)).rows[0][3:5])"
    )
    assert "('torch', 'a cpu tensor; on a GPU: triton')" in python(code, interpret=False)


class Restless(nn.Module):
    """Changes all that a forward can."""

    def __init__(self):
        super().__init__()
        self.norm, self.pool = nn.BatchNorm2d(2), nn.MaxPool2d(2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, fail=False):
        self.calls = self.calls + random.random()
        self.norm.bias.data.add_(1)
        y = F.dropout(self.pool(self.norm(x.mul_(2))))
        return y.view(7) if fail else y


@pytest.mark.parametrize("tool", [T.explain, T.compare, lambda model, x, **keywords: record_step(model, [x], keywords)])
@pytest.mark.parametrize(("as_function", "fail"), [(False, False), (True, False), (False, True)])
def test_nothing_is_left_changed(tool, as_function, fail):
    model, x = Restless().to(DEVICE), randn(2, 2, 4, 4)
    T.accelerate(model.pool)
    model.norm.weight.grad = grad = torch.ones(2, device=DEVICE)
    state, data, holders = copy.deepcopy(model.state_dict()), x.clone(), len(registration.holders)

    def generators():
        return random.getstate(), torch.get_rng_state().tolist(), ON_GPU and torch.cuda.get_rng_state().tolist()

    before = generators()
    with T.enable(), pytest.raises(RuntimeError) if fail else torch.enable_grad():
        try:
            tool((lambda x, fail: model(x, fail)) if as_function else model, x, fail=fail)
        finally:
            assert scope.enabled
    assert generators() == before and torch.equal(x, data) and len(registration.holders) == holders
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert model.norm.weight.grad is grad and grad.tolist() == [1, 1] and model.norm.bias.grad is None
    assert [len(module._forward_hooks) for module in model.modules()] == [0, 0, 1]


def test_tuning_sees_what_a_routed_step_runs():
    calls = record_step(lambda x: torch.max_pool2d(x, 2), [], {"x": images().requires_grad_()})
    assert [call.op.name for call in calls] == ["indexed_max", "indexed_unpool"]
    with pytest.raises(TypeError, match="'budjet'"):
        T.tune("calls.jsonl", budjet=3)
