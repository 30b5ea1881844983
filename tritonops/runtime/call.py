"""From a public function to its primitive.

A function is its check: that takes the tensors and then the other arguments, raises on bad input, and returns a Call.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tritonops.runtime.buffers import HALVES
from tritonops.runtime.cache import Run, cached
from tritonops.runtime.devices import autocasts, may_skip_dispatcher, why_plain_torch
from tritonops.runtime.op import Op

# Performs the calls that a tracer or a dispatch mode sees: (check, Call, tensors) -> the result.
interceptor: ContextVar[Callable[..., Any] | None] = ContextVar("interceptor", default=None)


class Call(NamedTuple):
    """A checked call: the first output of `op(attrs, *tensors)`, or else `compose(*tensors)`."""

    op: Op | None
    attrs: Any = None
    compose: Callable[..., Any] | None = None
    torchs: Callable[..., Any] | None = None  # torch's own function, where that beats `op.plain` on other devices
    route: str = "triton"
    reason: str = ""

    def perform(self, *tensors: Tensor) -> Any:
        if self.compose is not None:
            return self.compose(*tensors)
        assert self.op is not None
        return self.op(self.attrs, *tensors)[0]

    def prepared(self, tensors: tuple[Tensor, ...]) -> Run:
        """`perform`, for plain tensors like these."""
        if self.op is not None and self.compose is None:
            return self.op.eager(self.attrs, tensors)
        return lambda *inputs: (self.perform(*inputs),)


Check = Callable[..., Call]


def in_fp32(call: Call, *tensors: Tensor) -> Call:
    """`call`, on fp32 copies of any 16-bit tensors if autocast is on."""
    if not autocasts(tensors[0]) or not any(tensor.dtype in HALVES for tensor in tensors):
        return call

    def widened(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *inputs: function(*[tensor.float() if tensor.dtype in HALVES else tensor for tensor in inputs])

    return call._replace(compose=widened(call.perform), torchs=call.torchs and widened(call.torchs))


def _as_python(value: Any) -> Any:
    """Numpy's numbers and arrays, sizes and integer tensors as Python's numbers and tuples."""
    if isinstance(value, (np.ndarray, np.generic)):
        return _as_python(value.tolist())
    if isinstance(value, list | tuple):
        return tuple([_as_python(item) for item in value])
    if isinstance(value, Tensor) and not value.is_floating_point() and value.dim() <= 2 and not torch.jit.is_tracing():
        return _as_python(value.tolist())
    return value


def resolve(check: Check, arguments: tuple[Any, ...], tensors: tuple[Tensor, ...]) -> Call:
    """Checks a call and settles its route."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"input and its coordinates, boxes or labels must be Tensors, got {type(tensor).__name__}")
    call = check(*tensors, *_as_python(arguments))
    if call.route == "torch" or (reason := why_plain_torch(tensors[0].device)) is None:
        return call
    return call._replace(compose=call.torchs or call.perform, route="torch", reason=reason)


def _prepare(check: Check, arguments: tuple[Any, ...], tensors: tuple[Tensor, ...]) -> Run | None:
    return resolve(check, arguments, tensors).prepared(tensors) if may_skip_dispatcher(tensors) else None


def perform_intercepted(check: Any, call: Call, tensors: tuple[Tensor, ...]) -> Any:
    """`interceptor` gets this call, but not the calls that it makes in turn."""
    if (intercept := interceptor.get()) is None:
        return call.perform(*tensors)
    token = interceptor.set(None)
    try:
        return intercept(check, call, tensors)
    finally:
        interceptor.reset(token)


def dispatch(check: Check, tensors: tuple[Tensor, ...], arguments: tuple[Any, ...]) -> Any:
    if is_dynamo_compiling():
        return resolve(check, arguments, tensors).perform(*tensors)
    if run := cached(_prepare, check, arguments, tensors) or cached(_prepare, check, _as_python(arguments), tensors):
        return run(*tensors)[0]
    return perform_intercepted(check, resolve(check, arguments, tensors), tensors)
