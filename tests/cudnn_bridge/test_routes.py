"""Which backend runs, and each edge of what cuDNN supports."""

import random

import pytest
import torch
import torch.nn.functional as F

import tritonops as T
from tests import reference
from tests.harness import DEVICE, assert_same_bits, compare, launched, randn
from tritonops.cudnn_bridge import support
from tritonops.cudnn_bridge.build import _cudnn_folder


def check_lrn(x, size=5, beta=0.75, k=1.0, backend=None, **options):
    ours, theirs = (
        lambda x: T.local_response_norm(x, size, 0.1, beta, k, backend=backend),
        lambda x: F.local_response_norm(x, size, 0.1, beta, k),
    )
    compare(ours, theirs, x, rounded_inputs=True, **options)


def check_pad(x, before=(1, -1, 2), after=(0, 2, -1), **options):
    compare(
        lambda x: T.pad_transform(x, before, after),
        lambda x: reference.pad_transform(x, before, after),
        x,
        bit_exact=True,
        **options,
    )


def test_limits_match_the_header():
    header = " ".join((_cudnn_folder() / "include/cudnn_ops.h").read_text().split())
    for name in ("MAX_N", "MIN_K", "MIN_BETA"):
        value = float(header.split(f"#define CUDNN_LRN_{name} ")[1].split()[0])
        assert value == getattr(support, f"LRN_{name.replace('_N', '_SIZE')}")


LRN_REFUSALS = [
    ("even size", {"size": 4}, (2, 20, 3), torch.float32),
    ("at most 16", {"size": 17}, (2, 20, 3), torch.float32),
    ("number of channels", {"size": 5}, (2, 4, 3), torch.float32),
    ("k >=", {"k": 0.9e-5}, (2, 20, 3), torch.float32),
    ("beta >=", {"beta": 0.009}, (2, 20, 3), torch.float32),
    ("bfloat16", {}, (2, 20, 3), torch.bfloat16),
    ("ranks 3 to 5", {}, (2, 20, 1, 1, 2, 3), torch.float32),
    pytest.param("batch", {}, (65536, 5, 1), torch.float32, marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("limit", "arguments", "shape", "dtype"), LRN_REFUSALS)
def test_triton_takes_over_lrn(limit, arguments, shape, dtype):
    x = randn(*shape, dtype=dtype)
    with pytest.raises(RuntimeError, match=limit):
        check_lrn(x, backend="cudnn", **arguments)
    check_lrn(x, **arguments)
    assert set(launched) == {"lrn_kernel"}


def test_cudnn_backend_on_the_cpu():
    with pytest.raises(RuntimeError, match="needs a CUDA tensor"):
        T.pad_transform(torch.zeros(1, 2, 3), [1], [1], backend="cudnn")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arguments", "shape", "dtype"),
    [
        ({"size": 1}, (2, 20, 3), torch.float32),
        ({"size": 15}, (2, 15, 3, 3), torch.float64),
        ({"k": 1e-5}, (2, 20, 3, 2, 2), torch.float32),
        ({"beta": 0.01}, (2, 20, 3), torch.float32),
        ({}, (3, 40, 9, 9), torch.float16),
        ({}, (65535, 5, 1), torch.float32),
        ({}, (1, 5, 3_000_000), torch.float32),
        ({"grad_layout": "broadcast"}, (2, 8, 3, 4), torch.float32),
        ({"grad_layout": "transposed"}, (2, 8, 3, 4), torch.float32),
    ],
)
def test_cudnn_serves_lrn(arguments, shape, dtype):
    check_lrn(randn(*shape, dtype=dtype), **arguments)
    assert launched.count("LrnCall") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "cudnn"])
def test_channels_last_lrn(backend):
    check_lrn(randn(2, 8, 3, 4, layout="channels_last"), backend=backend)
    assert launched.count("LrnCall") == (2 if backend else 0)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["planar", "channels_last", "sliced"])
@pytest.mark.parametrize(
    "shape",
    [(3, 4, 5), (2, 3, 4, 5), (2, 3, 4, 5, 6), (70_000, 3, 4), (3, 70_000, 4), (2, 3, 70_000, 3), (2, 2, 3, 3_000_000)],
)
def test_cudnn_serves_padding(shape, layout):
    check_pad(randn(*shape, layout=layout), grad_layout="broadcast" if layout == "sliced" else layout)
    assert launched.count("PadCall") == 2


@pytest.mark.parametrize(
    ("dtype", "rank", "served"),
    [
        (torch.int8, 4, True),
        (torch.bfloat16, 5, True),
        (torch.uint8, 4, False),
        (torch.int32, 4, False),
        (torch.float32, 2, False),
        (torch.float32, 6, False),
    ],
)
def test_padding_dtypes_and_ranks(dtype, rank, served):
    x = torch.randint(-128, 128, [3] * rank, device=DEVICE).to(dtype)
    assert_same_bits(
        T.pad_transform(x, [1] * rank, [-1] * rank), reference.pad_transform(x.cpu(), [1] * rank, [-1] * rank)
    )
    assert launched == (["PadCall"] * 2 if served and DEVICE == "cuda" else ["gather_kernel"])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize("rank", [3, 4, 5])
def test_cudnn_on_shifts_swaps_and_total_crops(rank, layout):
    """Where shapes or sizes come out equal, cuDNN is tempted to take a short cut."""
    draw = random.Random(rank)
    for _ in range(400):
        x = randn(*(draw.randint(1, 3) for _ in range(rank)), layout=layout)
        size = draw.choice((x.shape, draw.sample(x.shape, rank), [draw.randint(1, 4) for _ in x.shape]))
        before = [draw.choice((0, draw.randint(-length, count))) for length, count in zip(x.shape, size, strict=True)]
        after = [count - length - ahead for length, count, ahead in zip(x.shape, size, before, strict=True)]
        assert_same_bits(
            T.pad_transform(x, before, after, backend="cudnn"), reference.pad_transform(x.cpu(), before, after)
        )


@pytest.mark.gpu
def test_disabling_cudnn_is_honoured():
    x = randn(2, 8, 3, 4)
    check_lrn(x)
    with torch.backends.cudnn.flags(enabled=False):
        check_lrn(x)
        assert "LrnCall" not in launched
        check_pad(x)
        assert "PadCall" not in launched
