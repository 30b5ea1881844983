"""Models of torchvision, timm and transformers beside their routed twins, in float64. Needs the "models" extra."""

import contextlib
import copy

import pytest
import torch

import tritonops
from perf import zoo
from tests.acceleration.models import routed
from tests.harness import launched, randn
from tritonops.runtime.compat import tensors_in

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
    "Swin": (224, 224),
    "PoolFormer": (64, 64),
    "ResNet": (64, 64),
}


def build(name):
    if name[0].isupper():
        transformers = pytest.importorskip("transformers")
        return getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")())
    if name == "poolformer_s12":
        return pytest.importorskip("timm").create_model(name)
    options = {"weights_backbone": None, "min_size": 72} if "fpn" in name else {}
    options |= {"init_weights": False} if name in ("inception_v3", "googlenet") else {}
    return pytest.importorskip("torchvision").models.get_model(name, **options)


@pytest.mark.parametrize("name", SHAPES)
def test_outputs_and_gradients_match_over_two_steps(name, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)  # RAFT makes its own coordinates
    with torch.device("cuda"):
        plain = build(name).to("cuda", torch.float64)
    twins = {None: plain, "enable": copy.deepcopy(plain), "accelerate": copy.deepcopy(plain)}
    for step in range(2):
        x = randn(2, 3, *SHAPES[name], dtype=torch.float64, layout="channels_last" if step else "planar")
        targets = [{"boxes": x.new_tensor([[4, 8, 50, 60]]), "labels": torch.ones(1).long().cuda()}] * 2
        inputs = (list(x), targets) if "fpn" in name else (x, x.flip(-1), 3) if "raft" in name else (x,)
        results = []
        for way, model in twins.items():
            torch.manual_seed(step)  # dropout
            launched.clear()
            with routed(way, model) if way else contextlib.nullcontext():
                outputs = tensors_in(model(*inputs))
                sum(output.square().mean() for output in outputs).backward()
            assert bool(launched) == bool(way)
            gradients = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
            results.append([*outputs, torch.cat(gradients)])
            torch.optim.SGD(model.parameters(), 1e-6).step()
            model.zero_grad()
        for expected, *others in zip(*results, strict=True):
            assert all((result - expected).norm() <= 1e-8 * expected.norm() for result in others)


@pytest.mark.parametrize("name", ["segformer_b0", "unet", "deformable_detr"])
def test_a_deterministic_step_repeats_its_bits(name, deterministic, monkeypatch):
    """With our loss, since in deterministic mode torch refuses to reduce its own over images."""
    pytest.importorskip("transformers")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setattr(torch.nn.functional, "cross_entropy", tritonops.interpolate_cross_entropy)
    with torch.device("cuda"):
        model, runs = tritonops.accelerate(zoo.build(name, 2, 128).to("cuda").train()), []
    x, model.fuses = randn(2, 3, 128, 128, layout="channels_last"), True
    for _ in range(2):
        torch.manual_seed(0)
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x)
        runs.append(
            tensors_in(torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True))
        )
    assert {"loss_gradient_kernel", "deformable_window_kernel"} & set(launched) and all(map(torch.equal, *runs))
