"""The cache of everything that is decided once per signature, and the tests that guard it."""

from collections.abc import Callable, Sequence
from marshal import dumps
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch._C._dynamo.guards import TensorGuards  # type: ignore[attr-defined]
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from tritonops.runtime import tables
from tritonops.runtime.launch import INTERPRETED

CACHE_SIZE = 4096
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
RECENT = 8  # signatures per function and arguments that `recall` tries

Run = Callable[..., Sequence[Tensor]]

cache: dict[Any, Any] = {}


def is_ours(tensor: Tensor) -> bool:
    """Whether our kernels run on its device."""
    return tensor.device.type == "cuda" or (INTERPRETED and tensor.device.type == "cpu")


def recall(owner: object, arguments: tuple[Any, ...] | bytes, tensors: Sequence[Tensor]) -> Run | None:
    """A short cut past `is_traced` and `signature`, at a third of their cost.

    torch's guard compares types, shapes, strides, devices and dispatch keys, which include autocast,
    tracing and torch.func. `arguments` may already be marshalled.
    """
    try:
        packed = arguments if type(arguments) is bytes else dumps(arguments, 2)
    except ValueError:
        return None
    key = owner, packed, is_grad_enabled(), forward_ad._current_level, _len_torch_dispatch_stack()
    for matches, run in cache.get(key, ()):
        if matches(*tensors):
            for tensor in tensors:
                if tensor.data_ptr() & 15:
                    return None
            return run
    return None


def decided(owner: object, arguments: tuple[Any, ...], tensors: Sequence[Tensor], decide: Callable[[], Run]) -> Any:
    """`decide()`, once per signature, or None if the call has no signature."""
    if is_traced() or (key := signature(owner, arguments, tensors)) is None:
        return None
    run = cache.get(key) or remember(key, decide())
    if not any(tensor.data_ptr() & 15 for tensor in tensors):
        guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        short_key = *key[:4], 0  # `recall`'s, under no dispatch mode
        remember(short_key, ((guard.check, run), *cache.get(short_key, ())[: RECENT - 1]))
    return run


def signature(owner: object, arguments: tuple[Any, ...], tensors: Sequence[Tensor]) -> Any:
    """All that a call's plan depends on, or None if a tensor is not plain or an argument is exotic."""
    autocast = _is_any_autocast_enabled() and (torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu"))
    try:
        # marshal is quick, takes lists, tells 2 from 2.0 and 0.0 from -0.0, and finds a NaN again.
        key = (owner, dumps(arguments, 2), is_grad_enabled(), forward_ad._current_level, autocast)
        for t in tensors:
            if type(t) not in PLAIN_TYPES or t.is_neg() or not (address := t.data_ptr()):
                return None
            key += (t.shape, t.stride(), t.dtype, t.device, t.requires_grad, address & 15)  # type: ignore[assignment]
    except (ValueError, RuntimeError):
        return None
    return key


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values are simply its memory."""
    return signature(None, (), (tensor,)) is not None


def remember(key: Any, value: Any) -> Any:
    if key is not None:
        if len(cache) >= CACHE_SIZE:
            cache.clear()  # atomic, unlike an eviction, and plans are cheap to make again
        cache[key] = value
    return value


def forget_tuning() -> None:
    """Has the next calls read the tuning tables again."""
    tables.tuned_for.cache_clear()
    cache.clear()


def is_traced() -> bool:
    """Whether a tracer, a dispatch mode or a torch.func transform has to see our ops."""
    return _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing()  # type: ignore[return-value]


def surely(past_limit: bool) -> bool:
    """A test against a limit, which puts no bound on a symbolic size. Plans test again."""
    if not is_compiling():
        return past_limit
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(past_limit)
