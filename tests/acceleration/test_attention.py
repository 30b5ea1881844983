"""`accelerate` and the deformable attention of transformers' models."""

import copy
import pickle

import pytest
import torch
from torch import nn

import tritonops as T
from tests.harness import DEVICE, assert_near, launched, randn

transformers = pytest.importorskip("transformers")
SHAPES = [(3, 4), (2, 1)]
SMALL = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 12}


def build(name):
    stages = {"out_features": ["stage2", "stage3", "stage4"], "depths": [1] * 4}
    options = SMALL | {"backbone_config": transformers.ResNetConfig(**stages)}
    if name == "Mask2Former":
        options = SMALL
    elif name == "GroundingDino":
        options = SMALL | {"text_config": {"model_type": "bert", "num_hidden_layers": 1}}
    elif name in ("RTDetrV2", "RTDetr", "DFine"):
        options = SMALL
    return getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**options))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["DeformableDetr", "RTDetr", "GroundingDino", "Mask2Former", "RTDetrV2", "DFine"])
def test_models_match_their_twins_in_float64(name):
    plain = build(name).to(DEVICE, torch.float64).eval()
    for weight in plain.parameters():  # fresh models sample at whole pixels, where gradients jump
        weight.data += 1e-3 * torch.randn_like(weight)
    fast, results = T.accelerate(copy.deepcopy(plain)), []
    inputs = {"pixel_values": randn(1, 3, 128, 160, dtype=torch.float64)}
    inputs |= {"input_ids": torch.tensor([[101, 2000, 1012, 102]], device=DEVICE)} if "Dino" in name else {}
    for model in (plain, fast):
        outputs = model(**inputs)
        y = outputs["transformer_decoder_last_hidden_state" if name == "Mask2Former" else "last_hidden_state"]
        (y * torch.arange(y.shape[-1], device=DEVICE).sin()).sum().backward()
        results.append((y, torch.cat([w.grad.flatten() for w in model.parameters() if w.grad is not None])))
        assert ("deformable_backward_kernel" in launched) == (model is fast)
    for expected, result in zip(*results, strict=True):
        assert (result - expected).norm() <= 1e-8 * expected.norm()


def holder(kind):
    """A module with transformers' attention in it, in each of the three ways."""
    from transformers.models.d_fine.modeling_d_fine import multi_scale_deformable_attention_v2
    from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

    parts = {"module": MultiScaleDeformableAttention(), "attribute": multi_scale_deformable_attention_v2}
    return {"module": ByModule, "function": ByFunction, "attribute": ByAttribute}[kind](parts.get(kind))


def multi_scale_deformable_attention(value, value_spatial_shapes, sampling_locations, attention_weights):
    from transformers.models.mask2former import modeling_mask2former as theirs

    return theirs.multi_scale_deformable_attention(value, value_spatial_shapes, sampling_locations, attention_weights)


class ByFunction(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.core, self.method = core, "default"

    def forward(self, value, locations, weights):
        return multi_scale_deformable_attention(value, SHAPES, locations, weights)


class ByModule(ByFunction):
    def forward(self, value, locations, weights):
        return self.core(value, None, SHAPES, None, locations, weights, 64)


class ByAttribute(ByFunction):
    def forward(self, value, locations, weights):
        return self.core(value, SHAPES, locations.flatten(3, 4), weights.flatten(3), [2, 2], self.method)


def inputs():
    return randn(2, 14, 2, 4), randn(2, 3, 2, 2, 2, 2).sigmoid(), randn(2, 3, 2, 2, 2)


def is_fused(model, tensors, expected):
    launched.clear()
    assert_near(model(*tensors), expected)
    return "deformable_kernel" in launched


@pytest.mark.parametrize("kind", ["module", "function", "attribute"])
def test_only_that_model_gets_ours(kind):
    torch._dynamo.reset()
    plain, tensors = holder(kind), inputs()
    fast, expected = T.accelerate(copy.deepcopy(plain)), plain(*tensors)
    assert repr(fast) == repr(plain) and T.explain(plain, *tensors).rows[0].call == "deformable_attention"
    for model in (fast, pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast), torch.compile(fast, fullgraph=True)):
        assert is_fused(model, tensors, expected) and not is_fused(plain, tensors, expected)
    assert not is_fused(torch.compile(plain, backend="aot_eager"), tensors, expected)
    assert "tritonops" not in str(torch.export.export(fast, tensors).graph)
    assert not is_fused(T.restore(fast), tensors, expected)
    assert [type(module) for module in fast.modules()] == [type(module) for module in plain.modules()]


def test_code_that_computes_something_else_is_left():
    def multi_scale_deformable_attention_v3(
        value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list, method
    ):
        return 2 * holder("attribute").core(
            value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list
        )

    changed, discrete, tensors = ByAttribute(multi_scale_deformable_attention_v3), holder("attribute"), inputs()
    discrete.method = "discrete"
    for model in (changed, discrete):
        expected = model(*tensors)
        assert not is_fused(T.accelerate(model), tensors, expected)
    assert "does not give our result" in T.explain(changed, *tensors).rows[-1].why
