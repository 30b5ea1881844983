"""`interpolate_cross_entropy`. Random calls are in test_differential.py."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import tritonops as T
from tests import reference
from tests.harness import DEVICE, assert_near, assert_same_bits, exact, launched, randn
from tests.random_cases import compare_loss
from tritonops.engines import filter_plan

pytestmark = pytest.mark.usefixtures("within_bounds")


def labels(*shape, classes=3):
    return torch.randint(classes, shape, device=DEVICE)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize(
    ("size", "resized"),
    [
        ((3, 4), (3, 4)),
        ((1, 1), (5, 3)),
        ((7, 9), (2, 1)),
        ((2, 3), (19, 3)),
        ((2, 2, 3), (5, 2, 3)),
        ((2, 2, 2), (2, 4, 5)),
    ],
)
def test_any_ratio_with_tables(size, resized, corners, monkeypatch, own_plans):
    monkeypatch.setattr(filter_plan, "WORTH_TABLES", 0)
    compare_loss(randn(16, 3, *size), labels(16, *resized), align_corners=corners)


def test_long_strips_and_many_classes(monkeypatch, own_plans):
    monkeypatch.setattr("tritonops.ops.resize.loss_plan._ENOUGH_LANES", 4)
    compare_loss(randn(1, 2, 19, 2), labels(1, 30, 3, classes=2))
    compare_loss(randn(1, 1000 if DEVICE == "cuda" else 41, 2, 2, layout="channels_last"), labels(1, 3, 3, classes=41))


def test_huge_logits_give_an_exact_zero_for_a_sure_label():
    x = randn(1, 3, 3, 3) * 100
    x[:, 1] += 1e4
    x.requires_grad_()
    loss = T.interpolate_cross_entropy(x, torch.ones_like(labels(1, 7, 8)), align_corners=True)
    assert loss == 0 and not torch.autograd.grad(loss, x)[0].any()
    assert_near(
        T.interpolate_cross_entropy(x, y := labels(1, 7, 8)), reference.resized_cross_entropy(exact(x), y.cpu())
    )


def test_minus_infinity_removes_a_class():
    x, y = randn(1, 3, 3, 4), labels(1, 6, 8, classes=2)
    x[:, 2] = -math.inf
    kept = exact(x[:, :2]).requires_grad_()
    loss, expected = T.interpolate_cross_entropy(x.requires_grad_(), y), reference.resized_cross_entropy(kept, y.cpu())
    assert_near(loss, expected)
    assert_near(torch.autograd.grad(loss, x)[0], F.pad(torch.autograd.grad(expected, kept)[0], (0, 0, 0, 0, 0, 1)))
    assert T.interpolate_cross_entropy(x, y + 1) == math.inf


@pytest.mark.parametrize("batch", [0, 1])
def test_the_mean_of_no_labels_is_nan_with_no_gradient(batch):
    x, y = randn(batch, 3, 2, 2).requires_grad_(), torch.full((batch, 4, 4), -100, device=DEVICE)
    loss = T.interpolate_cross_entropy(x, y)
    assert loss.isnan() and not torch.autograd.grad(loss, x)[0].any()
    assert T.interpolate_cross_entropy(x, y, reduction="sum") == 0


@pytest.mark.parametrize("bad", [3, -1, 2**32, -(2**62)])
def test_a_label_outside_the_classes_gives_nan(bad):
    x, y = randn(1, 3, 2, 2).requires_grad_(), labels(1, 4, 4)
    y[0, 1, 2] = bad
    losses = T.interpolate_cross_entropy(x, y, randn(3).abs(), reduction="none")
    assert torch.equal(losses.isnan(), y == bad)
    assert torch.autograd.grad(losses.sum(), x)[0].isnan().any()


def test_higher_and_forward_derivatives():
    x, y = randn(1, 2, 2, 2, dtype=torch.float64).requires_grad_(), labels(1, 3, 3, classes=2)
    loss = functools.partial(T.interpolate_cross_entropy, target=y)
    assert torch.autograd.gradcheck(loss, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, x, fast_mode=True)


def test_the_module_keeps_its_weight_as_a_buffer():
    x, y, weight = randn(1, 3, 2, 2, dtype=torch.float64), labels(1, 4, 4), torch.rand(3)
    module = T.nn.InterpolateCrossEntropyLoss(weight, 1, "sum", 0.1, True).to(x)
    assert list(module.state_dict()) == ["weight"]
    assert_near(module(x, y), reference.resized_cross_entropy(exact(x), y.cpu(), exact(weight), 1, "sum", 0.1, True))


@pytest.mark.parametrize("way", ["dynamic", "export", "vmap"])
def test_tracers_and_transforms(way):
    module, x, y = T.nn.InterpolateCrossEntropyLoss(), randn(2, 3, 2, 4).requires_grad_(), labels(2, 5, 6)
    if way == "dynamic":
        loss = torch.compile(module, dynamic=True, fullgraph=True, backend="aot_eager")(x, y)
    elif way == "export":
        loss = torch.export.export(module, (x, y)).module()(x, y)
    else:
        loss = torch.vmap(module)(x[:, None], y[:, None]).mean()
    expected = reference.resized_cross_entropy(wide := exact(x).requires_grad_(), y.cpu())
    assert_near(loss, expected)
    assert_near(torch.autograd.grad(loss, x)[0], torch.autograd.grad(expected, wide)[0])
    assert "loss_gradient_kernel" in launched


def test_opcheck():
    x, y = randn(1, 3, 2, 2).requires_grad_(), labels(1, 3, 3)
    torch.library.opcheck(
        torch.ops.tritonops.interpolate_cross_entropy, (x, y, y, -100, "mean", 0.0, False, False, False)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": torch.zeros(2, 1, 4, 4, dtype=torch.int64)}, "target must have 3"),
        ({"target": torch.zeros(3, 4, 4, dtype=torch.int64)}, "target must have the input's batch"),
        ({"target": torch.zeros(2, 4, 4)}, "target must hold class numbers"),
        ({"target": torch.zeros(2, 0, 4, dtype=torch.int64)}, "side of target"),
        ({"weight": torch.ones(4)}, "weight must have shape"),
        ({"weight": torch.ones(3, requires_grad=True)}, "weight gets no gradient"),
        ({"weight": [1, 1, 1]}, "weight must be a Tensor"),
        ({"reduction": "batchmean"}, "reduction"),
        ({"label_smoothing": 1.5}, "label_smoothing"),
        ({"ignore_index": 0.5}, "ignore_index"),
    ],
)
def test_errors_name_their_argument(change, message):
    change = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in change.items()}
    with pytest.raises((ValueError, TypeError), match=message):
        T.interpolate_cross_entropy(**{"input": randn(2, 3, 2, 2), "target": labels(2, 4, 4)} | change)
    assert not launched


def then_edited(x, y):
    x = x * 1
    resized = F.interpolate(x, y.shape[1:], mode="bilinear")
    x.zero_()
    return F.cross_entropy(resized.float(), y, label_smoothing=0.1)


def used_twice(x, y):
    resized = F.interpolate(x, y.shape[1:], mode="bilinear")
    return F.cross_entropy(resized, y) + resized.mean()


def resize_then(loss, **options):
    return lambda x, y: loss(F.interpolate(x, **options), y)


@pytest.mark.version_sensitive
@pytest.mark.parametrize(
    ("step", "fuses"),
    [
        (resize_then(torch.nn.CrossEntropyLoss(ignore_index=1), scale_factor=2, mode="bilinear"), True),
        (then_edited, True),
        (used_twice, False),
        (resize_then(F.cross_entropy, scale_factor=2.2, mode="bilinear"), False),
        (resize_then(F.cross_entropy, scale_factor=2, mode="bicubic"), False),
    ],
)
def test_compiled_code_gets_the_fused_loss(step, fuses):
    x, y = randn(2, 3, 2, 3).requires_grad_(), labels(2, 4, 6)
    expected = step(wide := exact(x).requires_grad_(), y.cpu())
    torch.compiler.reset()
    with T.enable():
        loss = torch.compile(step, fullgraph=True)(x, y)
        loss.backward()
    assert ("loss_gradient_kernel" in launched) == fuses != ("resize_kernel" in launched)
    assert_near(loss, expected.float().double())
    assert_near(x.grad, torch.autograd.grad(expected, wide)[0])


@pytest.mark.gpu
def test_logits_past_2_to_the_31_elements():
    x = torch.zeros(33, 64, 1024, 1024, dtype=torch.bfloat16, device=DEVICE)
    x[-1].normal_()
    y, last = labels(33, 1500, 1024, classes=64), x[-1:].float().requires_grad_()
    losses = T.interpolate_cross_entropy(x.requires_grad_(), y, reduction="none")
    expected = reference.resized_cross_entropy(last, y[-1:], reduction="none")
    torch.testing.assert_close(losses[-1:], expected, rtol=1e-3, atol=1e-3)  # fp32 positions on both sides
    gradients = torch.autograd.grad(losses.sum(), x)[0][-1:].float(), torch.autograd.grad(expected.sum(), last)[0]
    torch.testing.assert_close(*gradients, rtol=8e-3, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["planar", "channels_last"])
def test_a_large_call_repeats_its_bits_within_twelve_bytes_a_label(layout):
    x, y = randn(4, 150, 64, 64, layout=layout).requires_grad_(), labels(4, 256, 256, classes=150)
    held, results = torch.cuda.memory_allocated(), []
    torch.cuda.reset_peak_memory_stats()
    for _ in range(5):
        results.append(torch.autograd.grad(T.interpolate_cross_entropy(x, y), x)[0].cpu())
        assert_same_bits(results[-1], results[0])
    assert torch.cuda.max_memory_allocated() - held <= x.nbytes + 12 * y.numel()
    assert_near(results[0], torch.autograd.grad(reference.resized_cross_entropy(x.double(), y), x)[0])
