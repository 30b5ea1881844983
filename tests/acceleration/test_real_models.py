"""torchvision and timm models beside their accelerated twins, in float64. Needs the "models" extra."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tritonops as T
from tests.harness import launched, randn

pytestmark = pytest.mark.gpu
SHAPES = {
    "inception_v3": (299, 299),
    "googlenet": (64, 64),
    "s3d": (16, 224, 224),
    "vgg16": (64, 64),
    "poolformer_s12": (64, 64),
    "resnet18": (64, 64),
    "raft_small": (128, 128),
    "retinanet_resnet50_fpn": (72, 100),
}


def build(name):
    if name == "poolformer_s12":
        return pytest.importorskip("timm").create_model(name)
    options = {"weights_backbone": None, "min_size": 72} if "fpn" in name else {}
    options |= {"init_weights": False} if name in ("inception_v3", "googlenet") else {}
    return pytest.importorskip("torchvision").models.get_model(name, **options)


@pytest.mark.parametrize("name", SHAPES)
def test_outputs_and_gradients_match_over_three_steps(name, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)  # RAFT makes its own coordinates
    with torch.device("cuda"):
        plain = build(name).to("cuda", torch.float64)
    twins = plain, T.accelerate(copy.deepcopy(plain))
    for step in range(3):
        x = randn(2, 3, *SHAPES[name], dtype=torch.float64, layout="channels_last" if step else "planar")
        targets = [{"boxes": x.new_tensor([[4, 8, 50, 60]]), "labels": torch.ones(1).long().cuda()}] * 2
        inputs = (list(x), targets) if "fpn" in name else (x, x.flip(-1), 3) if "raft" in name else (x,)
        results = []
        for model in twins:
            torch.manual_seed(step)  # dropout
            launched.clear()
            outputs = [output for output in tree_leaves(model(*inputs)) if output is not None]
            sum(output.square().mean() for output in outputs).backward()
            assert bool(launched) == (model is not plain)
            results.append([*outputs, torch.cat([weight.grad.flatten() for weight in model.parameters()])])
            torch.optim.SGD(model.parameters(), 1e-6).step()
            model.zero_grad()
        for expected, result in zip(*results, strict=True):
            assert (result - expected).norm() <= 1e-8 * expected.norm()
