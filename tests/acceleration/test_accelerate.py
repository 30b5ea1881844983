import copy
import functools
import inspect
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import pad as imported_pad
from torch.utils.checkpoint import checkpoint

import tritonops as T
from tests.harness import DEVICE, ON_GPU, assert_near, launched, python, randn
from tritonops.acceleration import inductor, models, scope


class DoubledPool(nn.AvgPool2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Net(nn.Module):
    """Six calls for us: through modules, a subclass, `F.` and an imported name."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.MaxPool2d(3, 2, 1), nn.LocalResponseNorm(2)
        )
        self.pool = DoubledPool(3, 1, 1)

    def forward(self, x, gain=1.0):
        x = F.interpolate(self.pool(self.features(imported_pad(x, (1, 1, 0, 2)))), scale_factor=2)
        return F.grid_sample(x, x[:, :2].movedim(1, -1).tanh(), align_corners=True).view(x.shape[0], -1) * gain


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def twins():
    plain = Net().to(DEVICE, torch.float64)
    return plain, T.accelerate(copy.deepcopy(plain))


def images(batch=2, **options):
    return randn(batch, 2, 6, 6, dtype=torch.float64, **options)


def launches_of(function, *arguments):
    launched.clear()
    function(*arguments)
    return len(launched)


def assert_same_training(plain, fast, x, parameters=None):
    parameters = list((parameters or fast).parameters())
    expected = plain(x)
    launched.clear()
    result = fast(x)
    assert_near(result, expected)
    wanted = torch.autograd.grad(expected.square().sum(), list(plain.parameters()))
    for gradient, reference in zip(torch.autograd.grad(result.square().sum(), parameters), wanted, strict=True):
        assert_near(gradient, reference)


@pytest.mark.parametrize("layout", ["planar", "channels_last"])
def test_outputs_and_gradients_match(twins, layout):
    plain, fast = twins
    x = images(layout=layout)
    assert_same_training(plain.cpu(), lambda x: fast(x.to(DEVICE)), x.cpu(), fast)
    assert len(launched) - launched.count("restage_kernel") == 11  # the image needs no gradient


def test_training_follows_the_same_curve(twins):
    x, curves = images(), []
    for model in twins:
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.02), []
        for _ in range(4):
            losses.append((model(x) - 1).square().mean())
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses))
    assert_near(*curves)
    assert curves[0][-1] < curves[0][0]


def test_twice_is_harmless_and_restore_undoes(twins):
    plain, fast = twins
    assert T.accelerate(fast) is fast and launches_of(fast, images()) == 6
    assert launches_of(fast.features, images()) == 2
    assert list(fast.state_dict()) == list(plain.state_dict()) and repr(fast) == repr(plain) and type(fast) is Net
    assert inspect.signature(fast.forward) == inspect.signature(plain.forward)
    assert T.restore(fast) is fast and launches_of(fast, images()) == 0
    assert all(vars(a).keys() == vars(b).keys() for a, b in zip(fast.modules(), plain.modules(), strict=True))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_other_models_are_untouched_after_an_exception(twins, error):
    def fail(x):
        raise error

    theirs = F.max_pool2d
    with pytest.raises(error):
        T.accelerate(Lambda(fail))(images())
    assert F.max_pool2d is theirs and launches_of(twins[0], images()) == 0


def test_a_function_rebound_during_a_forward_stays_rebound(monkeypatch):
    def rebinds(x):
        F.avg_pool2d = abs
        return F.max_pool2d(x, 2)

    monkeypatch.setattr(F, "avg_pool2d", F.avg_pool2d)  # puts it back after the test
    model, x, theirs = T.accelerate(Lambda(rebinds)), images(), F.max_pool2d
    assert launches_of(model, x) == 1 and torch.equal(model(x), theirs(x, 2))
    assert F.avg_pool2d is abs and F.max_pool2d is theirs


def test_other_threads_are_untouched(twins):
    def meanwhile(x):
        thread = threading.Thread(target=twins[0], args=(x,))
        thread.start()
        thread.join()
        return F.max_pool2d(x, 2)

    assert launches_of(T.accelerate(Lambda(meanwhile)), images()) == 1


CLONES = [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]


@pytest.mark.parametrize("clone", CLONES)
def test_a_copy_uses_its_own_weights(twins, clone):
    plain, fast = twins
    twin = clone(fast)
    nn.init.zeros_(fast.features[0].weight)
    assert_same_training(plain, twin, images())
    assert launched and launches_of(T.restore(twin), images()) == 0


@pytest.mark.parametrize("clone", CLONES)
def test_a_copy_keeps_a_forward_wrapped_round_ours(clone):
    model = T.accelerate(nn.AvgPool2d(2))
    model.forward = functools.partial(model.forward)
    for twin in (clone(model), clone(T.accelerate(model))):
        twin.kernel_size = 3
        assert launches_of(twin, x := images()) == 1
        assert_near(twin(x), F.avg_pool2d(x, 3, 2))


def test_a_model_pickled_by_0_2_loads():
    saved = nn.MaxPool2d(2)
    saved.forward = functools.partial(models._forward, saved, scope.run_in_scope, None)
    saved._replicate_for_data_parallel = functools.partial(models._replicate, saved)
    model = pickle.loads(pickle.dumps(saved))
    assert launches_of(model, images()) == launches_of(model._replicate_for_data_parallel(), images()) == 1
    assert torch.equal(model(x := images()), F.max_pool2d(x, 2))
    assert launches_of(T.restore(T.accelerate(model)), images()) == 0


def test_a_replica_runs_itself():
    replica = T.accelerate(Lambda(abs))._replicate_for_data_parallel()
    replica.function = lambda x: F.max_pool2d(x, 2)
    assert launches_of(replica, images()) == 1


def test_hooks_and_instance_forwards_keep_working():
    model, seen = Lambda(abs), []
    model.forward = earlier = lambda x: F.avg_pool2d(x, 2)
    model.register_forward_hook(lambda _module, _inputs, result: seen.append(result.shape))
    assert launches_of(T.accelerate(model), images()) == 1 and seen == [(2, 2, 3, 3)]
    assert T.restore(model).forward is earlier


@pytest.mark.parametrize(
    "held", [functools.partial(F.interpolate, scale_factor=2), functools.partial(F.max_pool2d, kernel_size=2)]
)
def test_a_function_held_in_an_attribute(held):
    assert launches_of(T.accelerate(Lambda(held)), images()) == 1


def test_indices_and_calls_that_only_torch_serves():
    x = images()
    assert torch.equal(
        T.accelerate(nn.MaxPool2d(2, return_indices=True))(x)[1], F.max_pool2d(x, 2, return_indices=True)[1]
    )
    model = T.accelerate(Lambda(lambda x: F.interpolate(x, 3, mode="bicubic")))
    assert launches_of(model, x) == 0 and T.explain(model, x).rows[0].why == "mode 'bicubic' is torch's"


@pytest.mark.gpu
def test_moving_to_the_cpu(twins):
    assert_same_training(twins[0].cpu(), twins[1].cpu(), images().cpu())
    assert not launched


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_takes_the_same_route(reentrant):
    model = T.accelerate(Lambda(lambda x: checkpoint(lambda x: F.max_pool2d(x, 2).sin(), x, use_reentrant=reentrant)))
    assert launches_of(lambda x: model(x).sum().backward(), images().requires_grad_()) == 3


def test_explain(twins):
    model = twins[1]
    state = copy.deepcopy(model.state_dict())
    table = T.explain(nn.Sequential(model, T.nn.Upscale()), images())
    assert [row.call for row in table.rows] == [
        "pad",
        "max_pool2d",
        "local_response_norm",
        "avg_pool2d",
        "interpolate",
        "grid_sample",
        "upscale",
    ]
    assert {row.route for row in table.rows} == {"triton"} and table.rows[0].compiled.startswith("Inductor")
    assert "(2, 3, 4, 4)" in str(table) and "even size" in str(table)
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(twins, dynamic, monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(inductor, "SMALL", 0)
    compiled = torch.compile(twins[1], fullgraph=True, dynamic=dynamic, backend="inductor" if ON_GPU else "aot_eager")
    for batch in (2, 3)[: 1 + dynamic]:
        assert_same_training(twins[0], compiled, images(batch))
        assert len(launched) == 8  # Inductor keeps the pad and the small average


def test_small_compiled_calls_are_left_to_inductor(twins):
    torch._dynamo.reset()
    assert_same_training(twins[0], torch.compile(twins[1], fullgraph=True, backend="aot_eager"), images())
    assert not launched


def test_a_call_that_fuses_at_any_size_compiles_once(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(inductor, "SMALL", 200)
    graphs, model = [], T.accelerate(Lambda(lambda x: F.interpolate(F.max_pool2d(x, 2), scale_factor=2)))
    compiled = torch.compile(model, dynamic=True, backend=graph_counter(graphs))
    for side in (4, 40):
        x = randn(2, 3, side, side + 2)
        assert torch.equal(compiled(x), model.function(x))
    assert len(graphs) == 1 and not launched
    assert launches_of(model, x) == 2  # uncompiled, both calls are ours


def graph_counter(graphs):
    return lambda graph, _: graphs.append(graph) or graph


@pytest.mark.parametrize("breaks", [False, True])
def test_many_models_do_not_share_a_recompile_limit(breaks, monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(inductor, "SMALL", 0)
    for number in range(torch._dynamo.config.recompile_limit + 2):
        pause, names = "torch._dynamo.graph_break()" if breaks else "pass", {"torch": torch, "F": F}
        exec(f"def forward_{number}(self, x):\n x = -x\n {pause}\n return F.max_pool2d(x, 4, 1)", names)
        model, graphs = type(f"Model{number}", (nn.Module,), {"forward": names[f"forward_{number}"]})(), []
        compiled = torch.compile(T.accelerate(model), fullgraph=not breaks, backend=graph_counter(graphs))
        x = images(2 + number)
        assert launches_of(compiled, x) == 1 and torch.equal(compiled(x), F.max_pool2d(-x, 4, 1))
        assert len(graphs) == 1 + breaks and "tritonops." in graphs[-1].code
        assert not any("SymInt" in graph.code for graph in graphs)  # another model's batch is no reason to go dynamic


def test_equal_blocks_compile_once(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(inductor, "SMALL", 0)
    model, graphs = T.accelerate(nn.Sequential(*(Lambda(nn.AvgPool2d(5, 1, 2)) for _ in range(4)))), []
    backend = graph_counter(graphs)
    for block in model:
        block.compile(fullgraph=True, backend=backend)
    assert launches_of(model, x := images()) == 4 and len(graphs) == 1
    assert_near(model(x), nn.Sequential(*[nn.AvgPool2d(5, 1, 2)] * 4)(x.cpu()))


def test_a_class_patched_afterwards_runs_as_patched(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(inductor, "SMALL", 0)
    model, x = T.accelerate(Lambda(abs)), images()
    monkeypatch.setattr(Lambda, "forward", lambda _, x: F.max_pool2d(x, 4, 1))
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        assert launches_of(run, x) == 1 and torch.equal(run(x), F.max_pool2d(x, 4, 1))


def test_split_and_unflatten_compile_as_they_do_untouched(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(inductor, "SMALL", 0)
    model, graphs = Lambda(lambda x: F.max_pool2d(x, 4, 1).split(1, dim=1)[1].unflatten(0, (1, 2))), []
    compiled = torch.compile(T.accelerate(model), fullgraph=True, backend=graph_counter(graphs))
    assert launches_of(compiled, x := images()) == 1 and torch.equal(compiled(x), model.function(x))
    # As a function, `split` would keep the graph out of AOTAutograd's cache.
    assert [node.target for node in graphs[0].graph.nodes if node.op == "call_method"] == ["split", "unflatten"]


def test_a_graph_break_and_a_compiled_part(twins, monkeypatch):
    def broken(x):
        x = F.max_pool2d(x, 3, 1)
        torch._dynamo.graph_break()
        return F.max_pool2d(x, 3, 1)

    torch._dynamo.reset()
    monkeypatch.setattr(inductor, "SMALL", 0)
    assert launches_of(torch.compile(T.accelerate(Lambda(broken)), backend="aot_eager"), images().requires_grad_()) == 2
    outer = T.accelerate(nn.Sequential(torch.compile(twins[1], backend="aot_eager")))
    assert_same_training(twins[0], outer, images())


@pytest.mark.parametrize("strict", [False, True])
def test_export(twins, strict):
    batch = {"x": {0: torch.export.Dim("batch", max=1000)}}
    exported = torch.export.export(twins[1], (images(),), dynamic_shapes=batch, strict=strict).module()
    assert_same_training(twins[0], exported, images(3))
    assert len(launched) == 11 - strict  # Dynamo does not show F.pad to a mode


def test_torch_func(twins):
    x = images()
    gradients = [torch.vmap(torch.func.grad(lambda x, m=m: m.eval()(x[None]).square().sum()))(x) for m in twins]
    assert_near(gradients[1], gradients[0])
    assert launched


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_has_only_standard_operators(twins, dynamo):
    import onnx
    import onnxruntime

    model, x, saved = nn.Sequential(twins[1].float(), T.nn.Upscale()).eval(), images().float(), io.BytesIO()
    if dynamo:
        saved.write(torch.onnx.export(model, (x,), verbose=False).model_proto.SerializeToString())
    else:
        torch.onnx.export(model, (x,), saved, dynamo=False)
    nodes = onnx.load_from_string(saved.getvalue()).graph.node
    assert {node.domain for node in nodes} == {""} and {"MaxPool", "GridSample", "Resize"} <= {
        node.op_type for node in nodes
    }
    session = onnxruntime.InferenceSession(saved.getvalue(), providers=["CPUExecutionProvider"])
    (result,) = session.run(None, {session.get_inputs()[0].name: x.cpu().numpy()})
    torch.testing.assert_close(torch.from_numpy(result), model(x).cpu(), rtol=1e-2, atol=1e-2)  # TF32 convolutions


def test_dynamo_first_loaded_during_a_forward_still_compiles():
    python("""
import torch, tritonops
from torch.utils.checkpoint import checkpoint
class Model(torch.nn.Module):
    def forward(self, x):
        return checkpoint(torch.nn.MaxPool1d(2), x, use_reentrant=False)
model, x = tritonops.accelerate(Model()), torch.ones(1, 4, requires_grad=True)
assert torch.equal(model(x), torch.compile(model, fullgraph=True, backend="aot_eager")(x))
""")


def test_a_part_first_compiled_during_a_forward_is_routed():
    python("""
import torch, tritonops
from tests.harness import randn
tritonops.acceleration.inductor.SMALL, graphs = 0, []
part = torch.nn.Sequential(torch.nn.MaxPool2d(3, 2, 1))
model = tritonops.accelerate(torch.nn.Sequential(part))
part.compile(backend=lambda graph, _: graphs.append(graph.code) or graph)
model(randn(1, 2, 5, 5).requires_grad_())
assert "tritonops.window_argmax" in graphs[0], graphs
""")


def test_a_layer_follows_its_attributes_and_hooks():
    layer, x = T.accelerate(nn.MaxPool2d(2)), images()
    for kernel_size in (2, 2, 3, 3, 2):
        layer.kernel_size = kernel_size
        assert launches_of(layer, x) == 1 and torch.equal(layer(x), F.max_pool2d(x, kernel_size, 2))
    layer.register_forward_hook(lambda _, __, result: -result)
    assert torch.equal(layer(x), -F.max_pool2d(x, 2))


DDP = """
import copy, sys, torch, tritonops
from tests import harness
from tests.acceleration.test_accelerate import Net, images
harness.install()
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
torch.manual_seed(0)
plain, batches = Net().to(harness.DEVICE, torch.float64), [images(), images()]
model = torch.nn.parallel.DistributedDataParallel(tritonops.accelerate(copy.deepcopy(plain)))
model(batches[rank]).square().sum().backward()
sum(plain(x).square().sum() / 2 for x in batches).backward()
for ours, theirs in zip(model.parameters(), plain.parameters()):
    harness.assert_near(ours.grad, theirs.grad)
print("launches", len(harness.launched))
torch.distributed.destroy_process_group()
"""


def test_distributed_data_parallel(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        outputs = pool.map(lambda rank: python(DDP, rank, tmp_path / "meeting", GLOO_SOCKET_IFNAME="lo"), range(2))
    assert all("launches 11" in output for output in outputs)
