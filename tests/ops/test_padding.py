import pytest
import torch
import torch.nn.functional as F

import tritonops as T
from tests.harness import assert_same_bits, compare, launched, randn, tensor


def test_crops():
    x = tensor([0, 1, 2, 3])
    assert T.pad(x, (-1, 2)).tolist() == [1, 2, 3, 0, 0]
    assert T.pad(x, (-2, -2)).shape == (0,)
    with pytest.raises(RuntimeError, match="pad crops more"):
        T.pad(x, (-5, 3))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int32, torch.int64, torch.complex64, torch.complex128]
)
def test_any_dtype(dtype):
    x = (randn(2, 3, 5) * 9).abs().to(dtype)
    assert_same_bits(T.pad(x, (1, 2, -1, 1), value=1), F.pad(x.cpu(), (1, 2, -1, 1), value=1))
    assert_same_bits(T.pad(x, (1, 2), "circular"), F.pad(x.cpu(), (1, 2), "circular"))
    assert set(launched) == {"gather_kernel"}


@pytest.mark.parametrize(
    ("mode", "pad"), [("reflect", (4, 4)), ("circular", (5, 5)), ("replicate", (40, 9)), ("replicate", (-4, 3))]
)
def test_the_widest_pads(mode, pad):
    compare(lambda x: T.pad(x, pad, mode), lambda x: F.pad(x, pad, mode), randn(2, 5), bit_exact=True)


def test_an_empty_input_is_all_padding():
    assert T.pad(randn(2, 0), (1, 2), value=7).tolist() == [[7, 7, 7]] * 2


def test_the_gradient_of_a_total_crop_is_zero():
    x = randn(2, 3, 4).requires_grad_()
    T.pad_transform(x, [-2], [-2]).sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_channels_last_is_kept(mode):
    assert T.pad(randn(2, 3, 4, 5, layout="channels_last"), (1, 1, 2, 0), mode).is_contiguous(
        memory_format=torch.channels_last
    )
