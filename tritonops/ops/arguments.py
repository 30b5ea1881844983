"""Checks that every family shares. Each error names its argument."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops.cudnn_bridge.build import bridge_failure
from tritonops.runtime.buffers import is_channels_last, is_known
from tritonops.runtime.devices import is_ours
from tritonops.runtime.op import MAX_ELEMENTS

MAX_WINDOW = 2**28  # for a window's extent, a stride, a pad or a scale

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
ORDERED = (*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
MOVABLE = (*ORDERED, torch.uint16, torch.uint32, torch.uint64)


class ArgumentError(ValueError, RuntimeError):
    """A bad value or shape. torch raises now one of these and now the other, so this is both."""


class ArgumentTypeError(TypeError, ArgumentError):
    """An argument of the wrong type."""


class UnsupportedError(NotImplementedError, ArgumentTypeError):
    """A dtype, rank or mode that the operator does not have."""


def integer(name: str, value: Any, least: int | None = 1, most: int = MAX_WINDOW) -> int:
    if isinstance(value, Tensor) and torch.jit.is_tracing():  # a traced size
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        if isinstance(value, bool | Tensor) or not hasattr(value, "__index__"):
            raise ArgumentTypeError(f"{name} must be an integer, got {value!r}")
        value = value.__index__()
    if least is not None and value < least:
        raise ArgumentError(f"{name} must be at least {least}, got {value}")
    if is_known(value > most) or is_known(value < -most):
        raise ArgumentError(f"{name} is past the limit of {most}: got {value}")
    return value


def real(name: str, value: Any) -> float:
    if isinstance(value, str | bytes | complex) or not (isinstance(value, int | float) or hasattr(value, "__float__")):
        raise ArgumentTypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def finite(name: str, value: Any) -> float:
    value = real(name, value)
    if not -math.inf < value < math.inf:
        raise ArgumentError(f"{name} must be finite, got {value}")
    return value


def finite_or_tensor(name: str, value: Any) -> Any:
    """A tensor stays one, since it may need a gradient."""
    return value if isinstance(value, Tensor) else finite(name, value)


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple)


def each_axis(name: str, value: Any, rank: int, stretch: bool = False) -> tuple[Any, ...]:
    """One value per axis. With `stretch` a sequence of one serves every axis, as in torch's pools."""
    if not is_sequence(value):
        return (value,) * rank
    if len(value) == 1 and stretch:
        return tuple(value) * rank
    if len(value) != rank:
        raise ArgumentError(f"{name} must be one value or {rank} (one per spatial axis), got {value!r}")
    return tuple(value)


def integers(
    name: str, value: Any, rank: int, least: int = 1, stretch: bool = False, most: int = MAX_WINDOW
) -> tuple[int, ...]:
    return tuple(integer(name, item, least, most) for item in each_axis(name, value, rank, stretch))


def one_of(name: str, value: Any, options: Sequence[Any]) -> None:
    if value not in options:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def check_dtype(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype] = FLOATS) -> None:
    """On other devices it is torch's kernel that decides."""
    if is_ours(tensor) and tensor.dtype not in dtypes:
        names = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise UnsupportedError(f"{name} must have one of the dtypes {names}, got {tensor.dtype}")


def check_rank(name: str, tensor: Tensor, ranks: Sequence[int], error: type[ArgumentError] = ArgumentError) -> None:
    if tensor.dim() not in ranks:
        raise error(f"{name} must have {' or '.join(map(str, ranks))} dimensions, got shape {tuple(tensor.shape)}")


def check_not_empty(tensor: Tensor, axes: int) -> None:
    """The last `axes` axes must hold something."""
    if any(size == 0 for size in tensor.shape[tensor.dim() - axes :]):
        raise ArgumentError(f"input may be empty only in its batch, got shape {tuple(tensor.shape)}")


def check_addressable(name: str, leading: Sequence[int], size: Sequence[int]) -> None:
    count = 1
    for length in (*leading, *size):
        count = count * (1 if is_known(length == 0) else length)
    if is_known(count > MAX_ELEMENTS):
        raise ArgumentError(
            f"{name} gives an output of shape {(*leading, *size)}, too large: the limit is 2^38 elements"
        )


def keeps_channels_last(input: Tensor, rank: int) -> bool:
    """An unbatched input has no such layout: its axis 1 is spatial."""
    return input.dim() >= rank + 2 and is_channels_last(input)


def why_triton(backend: str | None, refusal: str | None, preference: str | None = None) -> str | None:
    """Why a call goes to Triton, or None if it goes to cuDNN. `refusal` is cuDNN's limit, if one
    applies; `preference` is a reason that an explicit backend overrules."""
    one_of("backend", backend, (None, "cudnn", "triton"))
    if backend == "triton":
        return 'backend="triton"'
    if backend is None:
        return refusal or preference or bridge_failure()
    if refusal := refusal or bridge_failure():
        raise ArgumentError(f'backend="cudnn" cannot serve this call: {refusal}')
    return None
