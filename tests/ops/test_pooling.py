import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F

import tritonops as T
from tests import reference
from tests.harness import (
    DEVICE,
    ON_GPU,
    assert_near,
    assert_same_bits,
    compare,
    exact,
    laid_out,
    launched,
    randn,
    tensor,
)

NAN, INF = math.nan, math.inf


def test_channels_last_average_gradient_with_padding():
    x = randn(1, 2, 4, 4, layout="channels_last").requires_grad_()
    T.avg_pool2d(x, 2, 1, 1).sum().backward()
    assert torch.equal(x.grad, torch.ones_like(x))


def test_the_last_nan_wins():
    values, indices = T.max_pool2d(tensor([[[[1, NAN], [NAN, 6]]]]), 2, return_indices=True)
    assert values.isnan().all() and indices.item() == 2


def test_minus_infinity_picks_the_first_real_tap():
    x = torch.full((1, 1, 4, 4), -INF, device=DEVICE)
    values, indices = T.max_pool2d(x, 2, return_indices=True)
    assert (values == -INF).all() and indices.flatten().tolist() == [0, 2, 8, 10]


@pytest.mark.parametrize("kernel", [3, 7, (3, 35)])
def test_padding_never_wins(kernel):
    x = torch.full((1, 1, 4, 37), -INF, device=DEVICE)
    padding = (1, 17) if kernel == (3, 35) else kernel // 2
    compare(lambda x: T.max_pool2d(x, kernel, 1, padding), lambda x: F.max_pool2d(x, kernel, 1, padding), x)


def test_signed_zeros_tie():
    assert_same_bits(T.max_pool1d(tensor([[[-0.0, 0.0, 0.0, -0.0]]]), 2), torch.tensor([[[-0.0, 0.0]]]))


def test_ceil_mode():
    assert T.max_pool2d(randn(1, 1, 6, 7), 1, 2, ceil_mode=True).shape == (1, 1, 3, 4)
    x = torch.arange(1.0, 17, device=DEVICE).view(1, 1, 4, 4)
    assert_near(T.avg_pool2d(x, 3, 2, 1, ceil_mode=True)[0, 0, -1], torch.tensor([4.5, 7.5, 4]))


def test_conventions():
    x = torch.arange(1.0, 6, device=DEVICE).view(1, 1, 5)
    assert T.pool(x, "max", 2, 2, 1, convention="full").flatten().tolist() == [1, 3, 5, -INF]
    assert T.pool(x, "max", 2, 2, 1, convention="ceil").flatten().tolist() == [1, 3, 5]
    assert T.pool(x, "max", 3, 1, convention="same").flatten().tolist() == [3, 4, 5, 5, 5]
    assert T.pool(x, "sum", 2, 1, "same_lower").flatten().tolist() == [1, 3, 5, 7, 9]


def test_global_average_of_fp16_does_not_drift():
    x = torch.rand((8, 54, 16, 56, 56) if ON_GPU else (1, 2, 16, 56, 56), device=DEVICE).half()
    assert_near(T.pool(x, "avg"), exact(x).mean((2, 3, 4), True))


@pytest.mark.parametrize("layout", ["planar", "channels_last", "sliced"])
@pytest.mark.parametrize("name", ["adaptive_avg_pool2d", "adaptive_max_pool2d"])
def test_few_long_rows(name, layout):
    x = laid_out(randn(1, 2, *((80, 70) if layout == "channels_last" else (151, 231))).round(), layout)
    compare(lambda x: getattr(T, name)(x, 1), lambda x: getattr(F, name)(x, 1), x)
    assert launched.count("reduce_kernel") == 2


@pytest.mark.parametrize("p", [1, 2, 3, INF])
def test_global_norm(p):
    x = randn(2, 3, 9, 11)
    compare(lambda x: T.pool(x, "lp", p=p), lambda x: torch.linalg.vector_norm(x, p, (2, 3), True), x)


def test_lp_of_zeros_and_of_large_halves():
    x = torch.zeros(1, 1, 4, 4, device=DEVICE, requires_grad=True)
    y = T.lp_pool2d(x, 2, 2)
    y.sum().backward()
    assert not y.any() and not x.grad.any()
    assert T.lp_pool2d(torch.full((1, 1, 2, 2), 300.0, device=DEVICE).half(), 2, 2).item() == 600


@pytest.mark.parametrize("kernel", [5, 31, 67])
@pytest.mark.parametrize("outlier", [1e30, INF, NAN])
def test_an_outlier_touches_only_its_own_windows(kernel, outlier):
    x = randn(1, 1, 200)
    x[0, 0, 50] = outlier
    result, expected = T.avg_pool1d(x, kernel, 1), F.avg_pool1d(exact(x), kernel, 1)
    torch.testing.assert_close(exact(result), expected, rtol=1e-5, atol=1e-6, equal_nan=True)


def test_empty_and_unbatched_inputs():
    x = randn(0, 3, 8, 8).requires_grad_()
    y = T.max_pool2d(x, 2)
    y.sum().backward()
    assert y.shape == (0, 3, 4, 4) and x.grad.shape == x.shape and not launched
    x = randn(3, 50, 50)
    assert_same_bits(
        T.max_pool2d(x, 3, 2, return_indices=True)[1], F.max_pool2d(exact(x), 3, 2, return_indices=True)[1]
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64, torch.bool])
@pytest.mark.parametrize("kernel", [3, 35])
def test_max_of_integers(dtype, kernel):
    x = (randn(1, 2, 40) * 50 - 60).long().clamp(min=0 if dtype == torch.bool else -100).to(dtype)
    assert_same_bits(T.max_pool1d(x, kernel, 1, 1), F.max_pool1d(exact(x), kernel, 1, 1))


@pytest.mark.parametrize(
    ("function", "saved_bytes"),
    [
        (lambda x: T.max_pool2d(x, 3, 2, 1), 1),
        (lambda x: T.max_pool2d(x, 16, 1), 1),
        (lambda x: T.max_pool2d(x, 17, 1), 4),
        (lambda x: T.avg_pool2d(x, 3, 2, 1), 0),
        (lambda x: T.adaptive_avg_pool2d(x, 5), 0),
    ],
)
def test_what_is_saved_per_output(function, saved_bytes):
    x, saved = randn(1, 1, 18, 18).requires_grad_() * 1, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        y = function(x)
    assert sum(saved) == saved_bytes * y.numel()
    alive = weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("shape", [(2, 4, 9), (2, 4, 9, 8), (2, 4, 5, 6, 7)])
def test_channels_last_is_kept_both_ways(shape):
    x = randn(*shape, layout="channels_last").requires_grad_()
    y = T.pool(x, "max", 2)
    (grad,) = torch.autograd.grad(y, x, torch.ones(y.shape, device=DEVICE))
    assert y.movedim(1, -1).is_contiguous() and grad.stride() == x.stride()
    assert launched == ["stencil_kernel"] * 2  # and no copy


@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize("special", [None, 0.0, -0.0, math.inf, math.nan, -math.inf])
def test_a_global_maximum_without_winners(special, layout):
    x = randn(2, 8, 9, 11, dtype=torch.float16, layout=layout)
    if special is not None:
        x[1] = -math.inf if special == -math.inf else -x[1].abs()
        for plane in x[1]:
            first, second = (divmod(place, 11) for place in torch.randperm(99)[:2].tolist())
            plane[first], plane[second] = special, -special if special == 0 else special
    assert_same_bits(T.adaptive_max_pool2d(x, 1), F.adaptive_max_pool2d(exact(x), 1))
    assert set(launched) == {"reduce_kernel"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("length", "bins"), [(131, 1), (136, 1), (515, 1), (2051, 1), (1501, 2)])
def test_rows_that_start_between_vectors(length, bins, dtype):
    x = randn(3, 8, length, dtype=dtype).round().clamp(max=1)  # ties, all along
    for row in range(8):  # a winner in each place of the head, and of the tail
        x[0, row, row], x[1, row, -1 - row] = 2, 2
    x[2, 0], x[2, 1, :-1], x[2, 2, [0, -1]], x[2, 3, [1, 99]] = -INF, -INF, NAN, NAN
    compare(lambda x: T.adaptive_max_pool1d(x, bins), lambda x: F.adaptive_max_pool1d(x, bins), x, bit_exact=True)
    compare(lambda x: T.adaptive_avg_pool1d(x, bins), lambda x: F.adaptive_avg_pool1d(x, bins), x[:2])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("length", [1000, 1039, 1040])
def test_many_long_rows(length, dtype):
    x = randn(8, 1024, length, dtype=dtype).round()
    compare(lambda x: T.adaptive_max_pool1d(x, 1), lambda x: F.adaptive_max_pool1d(x, 1), x, bit_exact=True)
    assert_same_bits(T.adaptive_max_pool1d(x, 1), F.adaptive_max_pool1d(exact(x), 1))
    assert_near(T.adaptive_avg_pool1d(x, 1), exact(x).mean(2, True))
    assert launched == ["reduce_kernel", "gather_kernel", "reduce_kernel", "reduce_kernel"]


@pytest.mark.parametrize("layout", ["planar", "strided"])
def test_a_long_dilated_window_along_a_row(layout):
    x = randn(2, 3, 260, layout=layout)
    compare(lambda x: T.max_pool1d(x, 70, 9, 5, 3), lambda x: F.max_pool1d(x, 70, 9, 5, 3), x, bit_exact=True)
    assert launched[0] == "reduce_kernel"


@pytest.mark.parametrize("name", ["adaptive_avg_pool2d", "adaptive_max_pool2d"])
@pytest.mark.parametrize("sides", [(3, 8), (8, 3), (3, 40), (40, 3)])
def test_a_square_result_that_matches_one_side(name, sides):
    compare(lambda x: getattr(T, name)(x, 3), lambda x: getattr(F, name)(x, 3), randn(2, 3, *sides).round())


@pytest.mark.parametrize(("layout", "dtype"), [("planar", torch.float32), ("channels_last", torch.bfloat16)])
@pytest.mark.parametrize(
    ("plane", "size"),
    [
        ((41, 3), (3, 29)),
        ((30, 1), (1, 9)),
        ((25, 2, 3), (2, 13, 4)),
        ((6, 7, 2), (1, 1, 17)),
        ((20, 3, 2), (2, 3, 19)),
    ],
)
def test_a_maximum_that_turns_its_plane_holds_no_intermediate(plane, size, layout, dtype, within_bounds):
    x = randn(2, 8, *plane, dtype=dtype, layout=layout).round().clamp(max=1)  # ties, in both directions
    x[0, 0], x[0, 1] = -INF, x[0, 1].where(x[0, 1] != 1, NAN)
    ours, theirs = (getattr(ops, f"adaptive_max_pool{len(size)}d") for ops in (T, F))
    compare(lambda x: ours(x, size), lambda x: theirs(x, size), x, bit_exact=True)
    assert_same_bits(ours(x, size), theirs(exact(x), size))
    assert launched == ["gather_kernel"] * 3
    assert torch.equal(ours(x, size, True)[1].cpu(), theirs(exact(x), size, True)[1])


@pytest.mark.parametrize("last", [False, True])
def test_a_sliced_global_pool_takes_one_launch(last):
    x = randn(2, 4, 5, 6, 7, layout="channels_last" if last else "planar").round()[:, :, 1:4, 1:5, 2:5]
    assert_same_bits(T.adaptive_max_pool3d(x, 1), F.adaptive_max_pool3d(exact(x), 1))
    assert launched == ["reduce_kernel"]
    compare(lambda x: T.adaptive_max_pool3d(x, 1), lambda x: F.adaptive_max_pool3d(x, 1), x, bit_exact=True)


@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_small_adaptive_maxima_without_winners(dtype, layout):
    values = tensor([-INF, -2, -1, -0.0, 0.0, NAN], dtype)
    picks = torch.multinomial(torch.tensor([30.0, 30, 30, 4, 4, 1]), 2 * 8 * 23 * 17, True).view(2, 8, 23, 17)
    x = laid_out(values[picks.to(DEVICE)], layout)
    for size in (7, 4):  # unrolled, and in a loop
        assert_same_bits(T.adaptive_max_pool2d(x, size), F.adaptive_max_pool2d(exact(x), size))
    assert launched == ["gather_kernel"] * 2


@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize("window", [(9, 9, 0), (12, 5, 4), (34, 1, 17), (10, 13, 2)])
@pytest.mark.parametrize("options", [{"dilation": 2}, {"count_include_pad": False}, {"ceil_mode": True}])
def test_windows_that_are_run_time_values(options, window, layout):
    name = "max_pool2d" if "dilation" in options else "avg_pool2d"
    ours, theirs = (lambda x, ops=ops: getattr(ops, name)(x, *window, **options) for ops in (T, F))
    compare(ours, theirs, randn(1, 4, 35, 38, layout=layout).round())
    assert set(launched) == {"reduce_kernel", "gather_kernel"}


@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize(("kind", "kernel"), [("sum", (6, 7)), ("avg", (9, 5))])
def test_a_large_sliding_window_is_one_launch_each_way(kind, kernel, layout):
    x = randn(1, 3, 35, 7, layout=layout)
    x[0, 0, 20, 3] = math.inf
    ones = [1] * len(kernel)
    arguments = dict(
        kind=kind, kernel_size=kernel, stride=ones, padding="same_upper", dilation=ones, convention="valid"
    )
    compare(lambda x: T.pool(x, **arguments), lambda x: reference.pool(x, **arguments), x, grad_layout=layout)
    assert launched == ["walk_kernel"] * 2


@pytest.mark.parametrize(
    "call",
    [
        lambda ops, x: ops.adaptive_avg_pool2d(x, (10, 5)),
        lambda ops, x: ops.adaptive_avg_pool2d(x, (23, 7)),
        lambda ops, x: ops.avg_pool2d(x, 5, 3),
        lambda ops, x: ops.avg_pool2d(x, (3, 4), (1, 3), (1, 2), ceil_mode=True, count_include_pad=False),
    ],
)
def test_uneven_averages_as_box_filters(call, monkeypatch, own_plans):
    monkeypatch.setattr("tritonops.engines.filter_plan.WORTH_TABLES", 0)
    x = randn(6, 8, 24, 14)
    x[0, 0, 5, 5] = math.inf
    compare(lambda x: call(T, x), lambda x: call(F, x), x)
    assert launched[-2:] == ["filter_tables_kernel", "resize_kernel"]
