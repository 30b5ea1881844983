"""What cuDNN serves, and serves rightly. Each function returns why it cannot, or None."""

import math
from collections.abc import Sequence

import torch

from tritonops.runtime.buffers import is_known
from tritonops.runtime.compat import INTERPRETED
from tritonops.runtime.devices import is_ours

# From cudnn_ops.h.
LRN_MAX_SIZE = 16
LRN_MIN_K = 1e-5
LRN_MIN_BETA = 0.01
# The batch is a grid dimension of cuDNN's kernel.
LRN_MAX_BATCH = 65535
MAX_ELEMENTS = 2**31 - 1

_LRN_DTYPES = (torch.float16, torch.float32, torch.float64)
_PAD_DTYPES = (*_LRN_DTYPES, torch.bfloat16, torch.int8)


def _tensor_refusal(tensor: torch.Tensor, dtypes: tuple[torch.dtype, ...], enabled: bool) -> str | None:
    if tensor.dtype not in dtypes:
        return f"cuDNN does not serve the dtype {tensor.dtype}"
    if not enabled:
        return "torch.backends.cudnn.enabled is False"
    if tensor.is_cpu or not is_ours(tensor):
        return f"cuDNN needs a CUDA tensor, and this is on the {tensor.device.type} device"
    return "cuDNN does not run under TRITON_INTERPRET=1" if INTERPRETED else None


def _shape_refusal(shape: Sequence[int]) -> str | None:
    count = math.prod(shape)
    if not 3 <= len(shape) <= 5:
        return "cuDNN serves ranks 3 to 5"
    if is_known(count == 0):
        return "cuDNN does not serve an empty tensor"
    return "cuDNN serves fewer than 2^31 elements" if is_known(count > MAX_ELEMENTS) else None


def lrn_shape_refusal(shape: Sequence[int]) -> str | None:
    if is_known(shape[0] > LRN_MAX_BATCH):
        return f"cuDNN serves a batch of at most {LRN_MAX_BATCH}"
    return _shape_refusal(shape)


def pad_shape_refusal(shape: Sequence[int], padded_shape: Sequence[int]) -> str | None:
    return _shape_refusal(shape) or _shape_refusal(padded_shape)


def lrn_refusal(x: torch.Tensor, size: int, alpha: float, beta: float, k: float, enabled: bool = True) -> str | None:
    if size > LRN_MAX_SIZE:
        return f"cuDNN serves a size of at most {LRN_MAX_SIZE}"
    if size % 2 == 0:
        return "cuDNN mirrors the window of an even size"
    if size > x.shape[1]:
        return "cuDNN needs a size of at most the number of channels"
    if k < LRN_MIN_K:
        return f"cuDNN needs k >= {LRN_MIN_K}"
    if beta < LRN_MIN_BETA:
        return f"cuDNN needs beta >= {LRN_MIN_BETA}"
    if alpha < 0:
        return "cuDNN's rounding can be bounded only for alpha >= 0"
    return lrn_shape_refusal(x.shape) or _tensor_refusal(x, _LRN_DTYPES, enabled)


def pad_refusal(x: torch.Tensor, padded_shape: Sequence[int], enabled: bool = True) -> str | None:
    return pad_shape_refusal(x.shape, padded_shape) or _tensor_refusal(x, _PAD_DTYPES, enabled)
