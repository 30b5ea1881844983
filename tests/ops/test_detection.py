"""Deformable attention and `roi_align`."""

import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import tritonops as T
from tests import reference
from tests.acceleration.models import Lambda, both_ways, routed
from tests.harness import DEVICE, assert_near, compare, exact, launched, randn, tensor
from tritonops.bench.workloads import run
from tritonops.runtime.recording import Recorder

pytestmark = pytest.mark.usefixtures("within_bounds")

SHAPES = [(3, 4), (2, 1)]


def attention_inputs(dtype=torch.float32, queries=5):
    return [
        randn(2, 14, 2, 8, dtype=dtype),
        randn(2, queries, 2, 2, 2, 2, dtype=dtype).sigmoid(),
        randn(2, queries, 2, 2, 2, dtype=dtype),
    ]


def attend(value, locations, weights):
    return T.deformable_attention(value, SHAPES, locations, weights)


def test_known_attention():
    value, shapes = tensor([1, 2, 3, 4, 10]).view(1, 5, 1, 1).expand(154, 5, 1, 1), torch.tensor([[2, 2], [1, 1]])
    halves = torch.full((154, 1, 1, 2, 1, 2), 0.5, device=DEVICE)
    assert T.deformable_attention(value, shapes, halves, halves[..., 0]).unique().tolist() == [6.25]
    assert T.deformable_attention(value * 0 + 1, shapes, halves * 2, halves[..., 0]).unique().tolist() == [0.25]


def test_attention_has_derivatives_of_every_order():
    inputs = [value.requires_grad_() for value in attention_inputs(torch.float64, 2)]
    assert gradcheck(attend, inputs, fast_mode=True, check_forward_ad=True, nondet_tol=1e-12)
    assert gradgradcheck(attend, inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("wanted", range(3))
def test_only_a_wanted_gradient_is_computed(wanted):
    inputs = attention_inputs()
    doubles = [exact(value).requires_grad_() for value in inputs]
    inputs[wanted].requires_grad_()
    with Recorder() as recorder:
        attend(*inputs).sum().backward()
    assert recorder.calls[-1].attrs[3:6] == tuple(i == wanted for i in range(3))
    expected = reference.deformable_attention(
        doubles[0], SHAPES, doubles[1].flatten(3, 4), doubles[2].flatten(3), (2, 2)
    )
    assert_near(inputs[wanted].grad, torch.autograd.grad(expected.sum(), doubles)[wanted])


def test_wild_locations_sample_nothing():
    value, locations, weights = attention_inputs(queries=6)
    locations[..., 0] = tensor([math.nan, math.inf, -math.inf, 3e38, -1e20, 1e9]).view(6, 1, 1, 1)
    results = run(attend, [t.requires_grad_() for t in (value, locations, weights)], randn(2, 6, 16))
    assert not any(result.any() for result in results)


def encoder_inputs(dtype):
    """Queries are the pixels. Most samples lie near their query, some too far for its window, and some outside."""
    shapes = [(9, 21), (3, 2)]
    lines = [[(torch.arange(length) + 0.5) / length for length in size] for size in shapes]
    places = torch.cat([torch.cartesian_prod(*line).flip(1) for line in lines])[None, :, None, None, None]
    sizes = torch.tensor(shapes).flip(1)[:, None]
    pixels = (places * sizes + 3 * torch.randn(1, 195, 1, 2, 2, 2)).floor() + 0.1 + 0.8 * torch.rand(1, 195, 1, 2, 2, 2)

    def ours(value, locations, weights):
        return T.deformable_attention(value, shapes, locations, weights)

    def theirs(value, locations, weights):
        return reference.deformable_attention(value, shapes, locations.flatten(3, 4), weights.flatten(3), (2, 2))

    return ours, theirs, randn(1, 195, 1, 8, dtype=dtype), ((pixels + 0.5) / sizes).to(DEVICE), randn(1, 195, 1, 2, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_encoders_gradient_is_summed_by_windows(dtype):
    compare(*encoder_inputs(dtype))
    assert "deformable_window_kernel" in launched


@pytest.mark.parametrize("spoilt", ["gradient", "weight"])
def test_an_inf_reaches_only_its_own_taps_of_a_window(spoilt):
    ours, theirs, value, locations, weights = encoder_inputs(torch.float32)
    grad = randn(1, 195, 8)
    expected = run(theirs, [exact(value).requires_grad_(), exact(locations), exact(weights)], exact(grad))[1]
    (grad if spoilt == "gradient" else weights)[0, 50] = math.inf
    result = run(ours, [value.requires_grad_(), locations, weights], grad)[1].cpu()
    is_clean = result.isfinite().all(3)
    assert 1 <= (~is_clean).sum() <= 16
    assert_near(result[is_clean], expected[is_clean])


def test_no_queries_and_no_boxes():
    y, value_grad, *_ = run(attend, [t.requires_grad_() for t in attention_inputs(queries=0)], randn(2, 0, 16))
    assert y.shape == (2, 0, 16) and not value_grad.any()
    y, x_grad = run(lambda x: T.roi_align(x, randn(0, 5), 2), [randn(1, 3, 4, 4).requires_grad_()], randn(0, 3, 2, 2))
    assert y.shape == (0, 3, 2, 2) and not x_grad.any()


@pytest.mark.parametrize(
    ("box", "aligned", "expected"),
    [
        ([1, 1, 3, 3], True, [5, 6, 9, 10]),
        ([1, 1, 3, 3], False, [7.5, 8.5, 11.5, 12.5]),
        ([1, 1, 1.5, 1.5], True, [3.125, 3.375, 4.125, 4.375]),
        ([1, 1, 1.5, 1.5], False, [6.25, 6.75, 8.25, 8.75]),
    ],
)
def test_known_boxes(box, aligned, expected):
    x = tensor(range(16)).view(1, 1, 4, 4)
    assert T.nn.RoIAlign(2, 1.0, 1, aligned)(x, [tensor([box])]).flatten().tolist() == expected


def test_sampling_ratios():
    x, box = tensor([0, 1, 4, 9, 16, 25]).view(1, 1, 6, 1).expand(1, 1, 6, 6), tensor([[0, 0, 0, 6, 6]])
    assert [T.roi_align(x, box, 1, 1, n, True).item() for n in range(3)] == pytest.approx([9.1667, 6.5, 8.5], abs=1e-4)


@pytest.mark.parametrize("ratio", [-1, 2])
def test_bad_and_huge_boxes_touch_nothing_else(ratio):
    bad = [[n, 0, 0, 3, 3] for n in (-1, 2, math.nan, 1e30)] + [[0, 0, n, 3, 3] for n in (math.nan, -math.inf)]
    boxes = tensor([[1, 0.5, 1, 4, 5], *bad, [0, -1e18, -1e18, 1e18, 1e18], [0, 3e38, 0, -3e38, 5]])
    x, grad = randn(2, 4, 6, 5).requires_grad_(), randn(len(boxes), 4, 2, 3)
    y, x_grad = run(lambda x: T.roi_align(x, boxes, (2, 3), 1, ratio, True), [x], grad)
    alone = run(lambda x: T.roi_align(x, boxes[:1], (2, 3), 1, ratio, True), [x], grad[:1])
    assert_near(y, torch.cat([alone[0], torch.zeros_like(y[1:])]))
    assert_near(x_grad, alone[1])


@pytest.mark.parametrize("ratio", [-1, 2])
def test_roi_aligns_twin_and_derivatives(ratio):
    boxes = tensor([[1, 0.5, -3, 14.2, 5], [0, 1, 1, 1.2, 2], [0, 4, 3, 1, 2]], torch.float64)
    x = randn(2, 2, 6, 5, dtype=torch.float64).requires_grad_()

    def align(x):
        return T.roi_align(x, boxes.to(x.device), (2, 3), 1, ratio, True)

    with Recorder() as recorder:
        assert_near(align(x), reference.roi_align(exact(x), exact(boxes), (2, 3), 1, ratio, True))
    op, attrs, tensors = recorder.calls[0]
    assert_near(op.in_plain_torch(attrs, tensors)[0], align(x))
    assert gradcheck(align, x, fast_mode=True, check_forward_ad=True, nondet_tol=1e-12)
    assert gradgradcheck(align, x, fast_mode=True, nondet_tol=1e-12)
    assert_near(torch.vmap(align)(torch.stack([x, 2 * x]))[1], 2 * align(x))
    assert set(torch.library.opcheck(op.overload, (*tensors, *attrs)).values()) == {"SUCCESS"}


@both_ways
@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize(("ratio", "aligned"), [(-1, True), (2, False)])
def test_torchvisions_roi_align_is_routed(ratio, aligned, layout, way):
    ops = pytest.importorskip("torchvision.ops")
    x, boxes = randn(2, 8, 9, 7, layout=layout), tensor([[1, 1, 3, 12.5, 17], [0, -4, 2, 3, 3]])

    def align(x):
        return ops.roi_align(x, boxes.to(x), 3, 0.5, ratio, aligned)

    strides = align(x).stride()
    expected = run(align, [exact(x).requires_grad_()], exact(grad := randn(2, 8, 3, 3)))
    with routed(way, Lambda(align)) as model:
        results = run(model, [x.requires_grad_()], grad)
    assert {"roi_align_kernel", "roi_align_backward_kernel"} <= set(launched) and results[0].stride() == strides
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted)


def test_a_box_with_more_pixels_than_its_programs_take_at_once():
    x, boxes = randn(1, 2, 36, 34), tensor([[0, 0.5, 0.25, 33, 35]])
    compare(lambda x: T.roi_align(x, boxes, 9), lambda x: reference.roi_align(x, exact(boxes), (9, 9), 1, -1, False), x)


@pytest.mark.parametrize("ratio", [-1, 2])
@pytest.mark.parametrize(("width", "is_copied"), [(9, True), (40, False)])
def test_a_planar_image_is_copied_only_if_the_boxes_read_much_of_it(width, is_copied, ratio):
    x, boxes = randn(2, 22, 7, width), tensor([[1, 0.5, -2, 7.2, 5], [0, 3, 1, width + 2.3, 6.5], [1, 2, 2, 4, 3]])
    compare(
        lambda x: T.roi_align(x, boxes, (2, 3), 1, ratio),
        lambda x: reference.roi_align(x, exact(boxes), (2, 3), 1, ratio, False),
        x,
    )
    assert ("restage_kernel" in launched) == is_copied


def test_bf16_data_with_fp32_boxes():
    x, boxes = randn(1, 8, 4, 600, dtype=torch.bfloat16), tensor([[0, 577.25, 0, 590.5, 3]])
    compare(lambda x: T.roi_align(x, boxes, 2), lambda x: reference.roi_align(x, exact(boxes), (2, 2), 1, -1, False), x)


@pytest.mark.gpu
def test_twenty_deterministic_runs_agree_and_nothing_synchronises(deterministic):
    boxes = torch.cat([torch.zeros(300, 1), torch.rand(300, 2) * 4, 5 + torch.rand(300, 2) * 9], 1).to(DEVICE)
    encoder = encoder_inputs(torch.float32)
    calls = (
        (attend, attention_inputs(queries=3000), randn(2, 3000, 16)),
        (encoder[0], encoder[2:], randn(1, 195, 8)),
        (lambda x: T.roi_align(x, boxes, 7), [randn(1, 32, 16, 16)], randn(300, 32, 7, 7)),
    )
    for function, inputs, grad in calls:
        torch.cuda.set_sync_debug_mode("error")
        try:
            runs = [run(function, [t.requires_grad_() for t in inputs], grad) for _ in range(20)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert all(torch.equal(a, b) for results in runs for a, b in zip(results, runs[0], strict=True))


value, locations, weights = attention_inputs()
x, box = randn(1, 2, 4, 4), randn(1, 5)
REFUSED = [
    ("hold 12 pixels", lambda: T.deformable_attention(value, [(3, 3), (3, 1)], locations, weights)),
    ("shapes must list", lambda: T.deformable_attention(value, [3, 4], locations, weights)),
    (
        r"locations must have shape \(2, 5, 2, 1, 2, 2\)",
        lambda: T.deformable_attention(value, [(2, 7)], locations, weights),
    ),
    ("locations must have shape", lambda: attend(value[:, :, :1], locations, weights)),
    ("weights must have shape", lambda: attend(value, locations, weights[..., :1])),
    ("weights must have the dtype", lambda: attend(value, locations, weights.double())),
    ("points", lambda: T.deformable_attention(value, SHAPES, locations.flatten(3, 4), weights.flatten(3), [4])),
    ("boxes must have shape", lambda: T.roi_align(x, box[:, :4], 2)),
    ("boxes must be", lambda: T.roi_align(x, [box], 2)),
    ("output_size", lambda: T.roi_align(x, box, 10**6)),
    ("sampling_ratio", lambda: T.roi_align(x, box, 2, 1.0, 10**6)),
    ("spatial_scale", lambda: T.roi_align(x, box, 2, math.nan)),
]


def many(*shape):
    return torch.zeros((), device=DEVICE).expand(shape)


REFUSED += [
    ("boxes is past the limit", lambda: T.roi_align(many(1, 1, 2, 2), many(2**27 + 1, 5), 1)),
    (
        "4096 channels per head",
        lambda: T.deformable_attention(many(1, 1, 1, 4097), [(1, 1)], many(1, 1, 1, 1, 1, 2), many(1, 1, 1, 1, 1)),
    ),
]


@pytest.mark.parametrize(("words", "call"), REFUSED)
def test_refused(words, call):
    with pytest.raises(ValueError, match=words):
        call()
    assert not launched
