"""Routing under torch.compile; and exports and traces, which hold only torch's ops."""

import copy
import io
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops as T
from tests.acceleration.models import (
    Lambda,
    Net,
    assert_all_near,
    both_ways,
    images,
    launches_of,
    make_twins,
    routed,
    step,
)
from tests.harness import DEVICE, assert_near, exact, launched, python, randn
from tritonops.acceleration import inductor
from tritonops.runtime import op


@pytest.fixture(autouse=True)
def _every_size_is_large(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(inductor, "SMALL", 0)


def our_ops(function, *arguments):
    """Those that a compiled graph calls, as against aten's that it falls back on."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*arguments)
    events = [event for event in profile.events() if event.name.startswith("tritonops::")]
    return {e.name.removeprefix("tritonops::") for e in events if not e.cpu_parent or "aten::" not in e.cpu_parent.name}


def wide_pool(x):
    return F.avg_pool2d(x, 5, 1, 2)


@both_ways
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_model(way, dynamic):
    model = Net().to(DEVICE, torch.float64)
    inputs = [images(batch) for batch in (2, 3)[: 1 + dynamic]]
    expected = [step(model, x) for x in inputs]
    with routed(way, model):
        compiled = torch.compile(model, fullgraph=True, dynamic=dynamic)
        for x, wanted in zip(inputs, expected, strict=True):
            assert_all_near(step(compiled, x), wanted)
        assert our_ops(compiled, x) == {"window_argmax", "lrn", "sample"}  # the others fuse
        assert our_ops(compiled(x).sum().backward) == {"unpool", "lrn_backward", "sample_backward", "nearest"}


def test_a_linear_resize_keeps_inductors_forward_and_reads_a_sliced_16_bit_gradient(monkeypatch, own_plans):
    def head(x):
        y = F.interpolate(x.float(), scale_factor=2, mode="bilinear")
        return torch.cat([y, y.detach()], 1).bfloat16()

    x, grad, read = images().float().requires_grad_(), randn(2, 4, 12, 12, dtype=torch.bfloat16), []
    monkeypatch.setattr(op, "before_planning", [lambda _op, _attrs, tensors: read.append(tensors[0])])
    with T.enable():
        y = torch.compile(head, fullgraph=True)(x)
        assert not launched
        assert_near(torch.autograd.grad(y, x, grad)[0], torch.autograd.grad(head(x), x, grad)[0])
    assert launched[0] == "resize_kernel" and read[0].data_ptr() == grad.data_ptr()


@pytest.mark.parametrize("keeps_fp32", [False, True])
def test_a_resize_writes_the_type_that_is_read(keeps_fp32, monkeypatch, own_plans):
    def head(x, skip):
        joined = torch.cat([skip, F.interpolate(x, scale_factor=2, mode="bicubic")], 1)
        return joined.half(), joined if keeps_fp32 else skip

    x, skip, written = images().float().requires_grad_(), randn(2, 3, 12, 12), []
    monkeypatch.setattr(op, "before_planning", [lambda _op, attrs, _tensors: written.append(attrs.resized_type)])
    with T.enable():
        results = torch.compile(head, fullgraph=True)(x, skip)
    assert launched == ["direct_resize_kernel"] and written == ["float32" if keeps_fp32 else "float16"]
    expected, grad = head(wide := exact(x).requires_grad_(), exact(skip)), torch.randn_like(results[0])
    assert_all_near(results, expected)
    assert_near(torch.autograd.grad(results[0], x, grad)[0], torch.autograd.grad(expected[0], wide, grad.cpu())[0])


def test_small_calls_are_left_to_inductor(monkeypatch):
    monkeypatch.setattr(inductor, "SMALL", 1000)
    assert (
        launches_of(torch.compile(T.accelerate(Lambda(wide_pool))), images(5)) == 0
    )  # a shape of its own in the cache


@pytest.mark.parametrize("make", [lambda: Lambda(wide_pool), lambda: nn.Sequential(nn.AvgPool2d(5, 1, 2))])
def test_routed_and_plain_code_never_mix(make):
    model, x = make(), images()
    compiled, fast = torch.compile(model), torch.compile(T.accelerate(make()))
    assert [launches_of(function, x) for function in (compiled, fast, compiled)] == [0, 1, 0]
    with T.enable():
        assert launches_of(compiled, x) == 1
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(2):
            assert launches_of(compiled, x) == 0
            with T.enable():
                assert launches_of(compiled, x) == 1
    T.accelerate(compiled)
    assert launches_of(compiled, x) == 1 and launches_of(T.restore(compiled), x) == 0


def test_regions_and_graph_breaks():
    def broken(x):
        x = wide_pool(x)
        torch._dynamo.graph_break()
        return wide_pool(x)

    x, blocks = images(), nn.Sequential(*(Lambda(nn.AvgPool2d(5, 1, 2)) for _ in range(12)))
    for model in (Lambda(broken), nn.Sequential(Lambda(broken), Lambda(abs))):
        assert launches_of(torch.compile(T.accelerate(model)), x) == 2
    for block in T.accelerate(blocks):
        block.compile(fullgraph=True)
    T.accelerate(blocks[:1])(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert launches_of(blocks, x) == 12


def test_a_pass_that_is_already_there_and_the_disk_cache(tmp_path):
    code = """
import sys, torch, torch._inductor.config as config, tritonops as T
from torch._inductor.custom_graph_pass import CustomGraphPass
from tests import harness
harness.install()
T.acceleration.inductor.SMALL, seen = 0, []
class Theirs(CustomGraphPass):
    def __call__(self, graph):
        seen.append(graph)
    def uuid(self):
        return "theirs"
config.pre_grad_custom_pass = Theirs()
x = harness.randn(1, 1, 9, 9)
pool = torch.compile(lambda x: torch.nn.functional.avg_pool2d(x, 5, 1))
for switch in (T.disable, T.enable, T.disable, torch.compiler.reset, T.enable):
    switch()
    harness.launched.clear()
    pool(x)
    print(len(harness.launched), end="")
print("", len(seen) > 1)
"""
    assert python(code, TORCHINDUCTOR_CACHE_DIR=tmp_path).endswith("01001 True\n")


@both_ways
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_is_plain_torch(way, strict):
    model, x = Net().to(DEVICE, torch.float64).eval(), images()
    with routed(way, model):
        program = torch.export.export(model, (x,), strict=strict)
        assert "tritonops" not in str(program.graph) + str(program.run_decompositions().graph)
    assert_near(program.module()(x), model(x))
    assert not launched


@both_ways
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_is_plain_torch_and_can_be_routed(way):
    model, x = Net().to(DEVICE, torch.float64).eval(), images()
    with routed(way, copy.deepcopy(model)) as fast:
        traced = torch.jit.trace(fast, x)
    assert "tritonops" not in str(traced.inlined_graph)
    for holder in (traced, nn.Sequential(traced)):
        with routed(way, holder):
            assert launches_of(holder, x)
            assert_near(holder(x), model(x))


@pytest.mark.parametrize("dynamo", [True, False][: 1 + hasattr(torch.jit, "trace")])
def test_onnx_has_only_standard_operators(dynamo):
    import onnx

    model, x, saved = nn.Sequential(make_twins()[1].float(), T.nn.Upscale()).eval(), images().float(), io.BytesIO()
    if dynamo:
        saved.write(torch.onnx.export(model, (x,), verbose=False).model_proto.SerializeToString())
    else:
        torch.onnx.export(model, (x,), saved, dynamo=False)
    nodes = onnx.load_from_string(saved.getvalue()).graph.node
    assert {node.domain for node in nodes} == {""} and {"MaxPool", "GridSample", "Resize"} <= {n.op_type for n in nodes}
    if sys.version_info >= (3, 15):
        pytest.skip("onnxruntime has no build for Python 3.15")
    import onnxruntime

    session = onnxruntime.InferenceSession(saved.getvalue(), providers=["CPUExecutionProvider"])
    (result,) = session.run(None, {session.get_inputs()[0].name: x.cpu().numpy()})
    torch.testing.assert_close(torch.from_numpy(result), model(x).cpu(), rtol=1e-2, atol=1e-2)  # TF32 convolutions
