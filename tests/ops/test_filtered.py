"""Linear and cubic resizing."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F

import tritonops as T
from tests import reference
from tests.harness import DEVICE, ON_GPU, assert_near, compare, exact, laid_out, launched, randn, tensor
from tritonops.bench.workloads import run
from tritonops.engines import filter_plan
from tritonops.engines.filter_taps import Filter
from tritonops.ops.resize import direct_plan

FILTERS = [(mode, corners, aa) for mode in ("bilinear", "bicubic") for corners in (False, True) for aa in (False, True)]
each_filter = pytest.mark.parametrize(("mode", "corners", "antialias"), FILTERS)


@pytest.fixture(params=["directly", "on the spot", "from tables"])
def weights(request, monkeypatch, own_plans):
    monkeypatch.setattr(filter_plan, "WORTH_TABLES", 0 if request.param == "from tables" else math.inf)
    monkeypatch.setattr(direct_plan, "wins", lambda *_: request.param == "directly")
    return request.param


def both(size, mode, corners=False, antialias=False):
    return (
        functools.partial(f, size=size, mode=mode, align_corners=corners, antialias=antialias)
        for f in (T.interpolate, F.interpolate)
    )


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (range(5), {"scale_factor": 1.5, "mode": "linear"}, [0, 0.5, 1.1667, 1.8333, 2.5, 3.1667, 3.8333]),
        (range(5), {"size": 7, "mode": "linear"}, [0, 0.5714, 1.2857, 2, 2.7143, 3.4286, 4]),
        (range(3), {"scale_factor": (1, 1.5), "mode": "bicubic"}, [-0.0868, 0.4063, 1.2303, 1.8738]),
        (range(10), {"size": (1, 5), "mode": "bilinear", "antialias": True}, [0.7143, 2.5, 4.5, 6.5, 8.2857]),
    ],
)
def test_known_rows(values, options, expected):
    x = tensor(values).view(*[1] * (2 if options["mode"] == "linear" else 3), -1)
    assert T.interpolate(x, **options).flatten().tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("shape", "size"), [((2, 8, 4, 4), (16, 1)), ((1, 3, 8, 1), (4, 2)), ((2, 2, 7, 1), (1, 9)), ((1, 8, 1, 1), (4, 8))]
)
def test_sides_of_one(shape, size, weights):
    compare(*both(size, "bicubic"), randn(*shape, dtype=torch.bfloat16))


def test_lengths_follow_torch():
    lengths = [
        T.interpolate(randn(1, 1, 32), scale_factor=scale, mode="linear").shape[-1] for scale in (0.1234, 0.9999, 1.8)
    ]
    assert lengths == [3, 31, 57]


@each_filter
@pytest.mark.parametrize("layout", ["planar", "channels_last"])
def test_up_and_down_at_once(mode, corners, antialias, layout, weights):
    compare(*both((17, 6), mode, corners, antialias), randn(2, 8, 7, 13, layout=layout), grad_layout=layout)
    assert ("filter_tables_kernel" in launched) == (weights == "from tables")
    assert ("direct_resize_kernel" in launched) == (weights == "directly" and not antialias)


@each_filter
@pytest.mark.parametrize(
    ("lengths", "size"), [((3, 301), (2, 5)), ((3, 2), (70, 90)), ((1, 1), (3, 40)), ((200, 3), (1, 3))]
)
def test_extreme_ratios(lengths, size, mode, corners, antialias):
    compare(*both(size, mode, corners, antialias), randn(1, 2, *lengths, dtype=torch.float64))


@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize("shape", [(2, 3, 9), (2, 8, 6, 9), (1, 2, 4, 5, 6)])
def test_halving_is_pooling(shape, layout):
    options = {"scale_factor": 0.5, "mode": ("linear", "bilinear", "trilinear")[len(shape) - 3]}
    compare(*(functools.partial(f, **options) for f in (T.interpolate, F.interpolate)), randn(*shape, layout=layout))
    assert not {"resize_kernel", "direct_resize_kernel"} & set(launched)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [(24, 40), (20, 32)])
def test_a_shrinking_row_is_read_in_aligned_runs(size, dtype, weights):
    compare(*both(size, "bilinear"), randn(2, 2, 3, 5, dtype=dtype))


def test_no_window_is_longer_than_its_bound():
    draw = random.Random(0)
    for _ in range(600):
        length, (mode, corners, antialias) = draw.randint(1, 60), draw.choice(FILTERS)
        factor = draw.choice((None, None, 2, 0.5, 3, draw.uniform(0.1, 6)))
        size, group = max(1, int(length * factor)) if factor else draw.randint(1, 90), draw.choice((1, 4, 8))
        if factor and length * factor < 1:
            continue
        matrix = reference.filter_matrix(length, size, factor, mode, corners, antialias).abs() > 1e-9
        for transposed in (False, True):
            axis = filter_plan.Axis.of(
                length, size, factor, Filter(mode == "bicubic", antialias, corners, transposed), torch.float32
            )
            for rows in (matrix.T if transposed else matrix).split(group):
                taps = rows.any(0).nonzero()
                assert not len(taps) or taps[-1] - taps[0] < axis.taps(group), (axis, group)


@pytest.mark.parametrize("special", [math.inf, math.nan])
@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize(
    ("size", "antialias"), [((26, 30), False), ((26, 31), False), ((5, 4), True), ((26, 160), False)]
)
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_special_value_reaches_only_its_own_taps(mode, size, antialias, layout, special, monkeypatch, own_plans):
    monkeypatch.setattr(direct_plan, "wins", lambda *_: size == (26, 31))
    x, grad = randn(1, 4, 11, 13, layout=layout), randn(1, 4, *size, layout=layout)
    x[0, 1, 5, 6] = grad[0, 2, 2, 2] = special
    ours, theirs = both(size, mode, antialias=antialias)
    results = run(ours, [x.requires_grad_()], grad)
    for result, expected in zip(results, run(theirs, [exact(x).requires_grad_()], exact(grad)), strict=True):
        assert not result.isfinite().all() and result[expected.isfinite()].isfinite().all()
        spoilt = ~expected.isfinite()
        assert_near(result.cpu().masked_fill(spoilt, 0), expected.masked_fill(spoilt, 0))


@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize(("size", "antialias"), [((29, 40), False), ((7, 6), True), ((3, 2), True)])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_uint8_is_within_1_of_torchs_cpu(mode, size, antialias, layout):
    x = laid_out(torch.randint(256, (1, 3, 17, 24), dtype=torch.uint8, device=DEVICE), layout)
    ours, theirs = both(size, mode, antialias=antialias)
    assert ours(x).dtype == torch.uint8 and (ours(x).cpu().int() - theirs(x.cpu())).abs().max() <= 1
    row = T.interpolate(tensor([[[[0, 0, 255, 255]]]], torch.uint8), (1, 8), mode="bicubic")
    assert row.flatten().tolist() == [0, 0, 0, 58, 197, 255, 255, 255]


@pytest.mark.parametrize("size", [(9, 12), (5, 6)])
def test_autocast_reads_and_writes_16_bits_as_they_are(size, weights):
    x, grad = randn(2, 8, 5, 6, dtype=torch.bfloat16).requires_grad_(), randn(2, 8, *size)
    ours, theirs = both(size, "bilinear")
    with torch.autocast(DEVICE, torch.bfloat16):
        y = ours(x)
    assert y.dtype == torch.float32 and y.grad_fn.next_functions[0][0].variable is x
    expected = run(theirs, [exact(x).requires_grad_()], exact(grad))
    assert_near(y, expected[0])
    assert_near(torch.autograd.grad(y, x, grad)[0], expected[1])
    assert len([name for name in launched if "tables" not in name]) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize(
    ("lengths", "size", "mode"),
    [((65, 65), (520, 520), "bilinear"), ((7, 7), (256, 256), "bicubic"), ((96, 120), (192, 240), "bilinear")],
)
def test_twenty_backward_runs_give_the_same_bits(lengths, size, mode, layout):
    x, grad = (
        randn(2, 24, *lengths, dtype=torch.bfloat16, layout=layout).requires_grad_(),
        randn(2, 24, *size, layout=layout).bfloat16(),
    )
    ours, theirs = both(size, mode)
    gradients = [run(ours, [x], grad)[1] for _ in range(20)]
    assert all(torch.equal(gradient, gradients[0]) for gradient in gradients)
    assert_near(gradients[0], run(theirs, [exact(x).requires_grad_()], exact(grad))[1])


@pytest.mark.parametrize(("length", "size"), [(941, 10), (7, 256), (3, 3000), *[(3_000_001, 5_000_000)] * ON_GPU])
def test_the_backward_is_the_forwards_transpose(length, size):
    x, grad = randn(1, 2, length).abs().requires_grad_(), randn(1, 2, size).abs()
    y, x_grad = run(functools.partial(T.interpolate, size=size, mode="linear"), [x], grad)
    assert (y.double() * grad).sum().item() == pytest.approx((x.double() * x_grad).sum().item(), rel=1e-6)
