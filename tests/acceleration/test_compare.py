import copy
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops as T
from tests.acceleration.models import Lambda
from tests.harness import DEVICE, ON_GPU, launched, randn
from tritonops.acceleration import gpu_time
from tritonops.acceleration.compare import Comparison, Difference, Figures


def small_model():
    return nn.Sequential(nn.Conv2d(2, 2, 1), nn.Dropout(), nn.MaxPool2d(2)).to(DEVICE, torch.float64)


@pytest.mark.parametrize("already", [None, T.accelerate, lambda _: T.enable()])
def test_one_side_is_torchs_and_both_draw_alike(already, capsys):
    model, ran = small_model(), []
    model.register_forward_hook(lambda *_: (ran.append("stencil_kernel" in launched), launched.clear())[1])
    model.register_forward_pre_hook(lambda *_: launched.clear())
    already and already(model)
    comparison = T.compare(model, randn(1, 2, 4, 4, dtype=torch.float64))
    assert ran[:2] == [False, False] and ran[-1]
    assert comparison.outputs.largest == 0 < comparison.outputs.largest_value and comparison.gradients.largest < 1e-12
    assert comparison.verdict in capsys.readouterr().out and math.isnan(comparison.speedup) != ON_GPU


def test_a_difference_shows():
    scale = torch.ones((), device=DEVICE, requires_grad=True)

    def differs(x):
        launched.clear()
        return {"loss": F.avg_pool2d(x, 2).sum() * scale * (3 if launched else 1), "other": x * scale * math.nan}

    comparison = T.compare(differs, x=torch.ones(1, 1, 2, 2, device=DEVICE))
    assert comparison.outputs == comparison.gradients == (2, 1) and scale.grad is None


@pytest.mark.parametrize("slots", [False, True])
def test_results_are_found_in_objects(slots):
    @dataclasses.dataclass(slots=slots)
    class Prediction:
        mask: torch.Tensor

    x = torch.full((1, 1, 2, 2), 3.0, device=DEVICE, requires_grad=True)
    comparison = T.compare(lambda: [Prediction(F.avg_pool2d(x, 2))])
    assert comparison.outputs == (0, 3) and comparison.gradients.largest_value > 0 and x.grad is None
    assert T.compare(lambda: F.avg_pool2d(x, 2).item()).outputs == (0, 3)
    assert "returns no numbers" in str(T.compare(lambda: None))


@pytest.mark.parametrize("tool", [T.compare, T.explain])
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_a_whole_training_step_leaves_no_trace(tool, earlier_steps):
    model, x = small_model(), randn(1, 2, 4, 4, dtype=torch.float64)
    scale = torch.ones((), device=DEVICE, requires_grad=True)
    optimizer = torch.optim.Adam([*model.parameters(), scale])

    def train():
        loss = (model(x) * scale).sum()
        loss.backward()
        optimizer.step()
        return loss

    def state():
        tensors = [*model.parameters(), scale]
        return [t.detach() for t in tensors], [t.grad for t in tensors], optimizer.state_dict()["state"]

    for _ in range(earlier_steps):
        train()
    before = copy.deepcopy(state())
    result = tool(train)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    if tool is T.compare:
        assert result.gradients.largest < 1e-12 < result.gradients.largest_value
    else:
        assert [(row.call, row.route) for row in result.rows] == [("max_pool2d", "triton")]


@pytest.mark.parametrize("tool", [T.compare, T.explain])
def test_an_input_keeps_its_graph_and_its_values(tool):
    leaf = randn(1, 2, 4, 4).requires_grad_()
    features = leaf.sin()
    tool(nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(2)), features)
    assert leaf.grad is None and torch.equal(features, leaf.sin())
    features.sum().backward()
    assert torch.equal(leaf.grad, leaf.cos())


def test_sparse_and_expanded_state_is_taken():
    model = small_model()
    model.register_buffer("adjacency", torch.eye(3).to_sparse())
    model.register_buffer("unset", torch.tensor(math.nan).expand(3))
    model.register_buffer("none", torch.empty(0, 3, dtype=torch.bool))
    assert T.compare(model, randn(1, 2, 4, 4, dtype=torch.float64)).outputs.largest == 0


def test_eval_mode_has_no_backward():
    assert T.compare(small_model().eval(), randn(1, 2, 4, 4, dtype=torch.float64)).gradients is None
    with pytest.raises(TypeError, match="model must be"):
        T.compare("resnet18")


def test_each_side_of_a_compiled_model_compiles_once(monkeypatch):
    torch._dynamo.reset()
    graphs, x = [], randn(1, 2, 4, 4, dtype=torch.float64)
    model = torch.compile(small_model(), backend=lambda graph, _: graphs.append(graph) or graph)
    assert T.compare(model, x).outputs.largest == T.compare(model, x).outputs.largest == 0 and len(graphs) == 2


@pytest.mark.parametrize(
    ("gpu", "wall", "words"), [(5, 5.5, "Faster with tritonops: 2.00x"), (5, 20, "waits on the host"), (10, 10, "10%")]
)
def test_verdicts(gpu, wall, words):
    plain = Figures(10, 11, 100, {"resizing": 1, gpu_time.OTHER: 9})
    comparison = Comparison(plain, Figures(gpu, wall, 50, {gpu_time.OTHER: gpu}), Difference(0, 1), None)
    assert words in comparison.verdict and "- resizing" in str(comparison)


def test_overlapping_kernels_count_once():
    assert gpu_time.covered([(4, 6), (0, 3), (1, 2), (5, 8)]) == 7


@pytest.mark.gpu
def test_time_goes_to_its_operator():
    model = Lambda(lambda x: F.interpolate(F.max_pool2d(x, 2), scale_factor=2, mode="bilinear").relu())
    comparison = T.compare(model, randn(4, 8, 64, 64).requires_grad_())
    for side in (comparison.torch, comparison.tritonops):
        assert side.operators.keys() == {"max pooling", "resizing", gpu_time.OTHER} and side.peak_mb > 0
