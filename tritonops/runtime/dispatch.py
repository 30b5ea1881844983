"""From a public function to its route. A warm call is one look-up, an allocation and a launch."""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tritonops.runtime.buffers import HALVES
from tritonops.runtime.op import Op
from tritonops.runtime.signatures import Run, decided, is_ours, recall

# Hears of each call that runs under a dispatch mode: (name, Call, tensors, result).
watcher: ContextVar[Callable[..., None] | None] = ContextVar("watcher", default=None)


class Unrun(NamedTuple):
    """Passed as a public function's first tensor under Dynamo, it gets back what would be dispatched."""

    tensor: Tensor


class Call(NamedTuple):
    """A checked call: the first output of `op(attrs, *tensors)`, or else `compose(*tensors)`."""

    op: Op | None
    attrs: Any = None
    compose: Callable[..., Any] | None = None
    route: str = "triton"
    reason: str = ""


class Operator:
    """A public function. `check` and `plain` both take its tensors and then its other arguments.

    check: raises on bad input, and returns the Call.
    plain: the same function in plain torch, for devices that are not ours.
    autocast: "fp32", "promote" or None, as torch treats the function.
    """

    def __init__(
        self, name: str, check: Callable[..., Call], plain: Callable[..., Any], autocast: str | None = None
    ) -> None:
        self.name, self.check, self.plain, self.autocast = name, check, plain, autocast


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag  # torch 2.11's Dynamo takes is_exporting() for True


def exports_onnx() -> bool:
    return (is_exporting() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()


def autocasts(tensor: Tensor) -> bool:
    return is_ours(tensor) and torch.is_autocast_enabled(tensor.device.type)


def _needs_cast(operator: Operator, tensors: tuple[Tensor, ...]) -> bool:
    """Whether autocast would convert a tensor to fp32 that our kernels cannot read as it is."""
    dtypes = [tensor.dtype for tensor in tensors]
    if operator.autocast is None or not autocasts(tensors[0]) or not any(dtype in HALVES for dtype in dtypes):
        return False
    if operator.autocast == "fp32":
        return True
    return dtypes[0] != dtypes[1] and (dtypes[1] != torch.float32 or exports_onnx())


def _cast(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple([tensor.float() if tensor.dtype in HALVES else tensor for tensor in tensors])


def resolve(operator: Operator, tensors: tuple[Tensor, ...], arguments: tuple[Any, ...]) -> Call:
    """Checks a call and settles its route."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{operator.name}: expected a Tensor as input, grid, theta or flow, got {type(tensor).__name__}"
            )
    if _needs_cast(operator, tensors):
        call = resolve(operator, _cast(tensors), arguments)
        return Call(
            call.op, call.attrs, lambda *inputs: dispatch(operator, _cast(inputs), arguments), call.route, call.reason
        )
    call = operator.check(*tensors, *arguments)
    if call.route == "torch":
        reason = call.reason
    elif not is_ours(tensors[0]):
        reason = f"a {tensors[0].device.type} tensor"
    elif exports_onnx():
        reason = "ONNX export"
    else:
        return call
    return Call(None, None, lambda *inputs: operator.plain(*inputs, *arguments), "torch", reason)


def perform(call: Call, *tensors: Tensor) -> Any:
    if call.compose is not None:
        return call.compose(*tensors)
    assert call.op is not None
    return call.op(call.attrs, *tensors)[0]


def perform_watched(name: str, call: Call, tensors: tuple[Tensor, ...]) -> Any:
    """Tells `watcher` of the call, but not of the calls that it makes in turn."""
    watch, token = watcher.get(), watcher.set(None)
    try:
        result = perform(call, *tensors)
    finally:
        watcher.reset(token)
    if watch is not None:
        watch(name, call, tensors, result)
    return result


def dispatch(operator: Operator, tensors: tuple[Tensor, ...], arguments: tuple[Any, ...]) -> Any:
    if is_dynamo_compiling():
        if isinstance(tensors[0], Unrun):
            return operator, (tensors[0].tensor, *tensors[1:]), arguments
        return perform(resolve(operator, tensors, arguments), *tensors)
    if run := recall(operator, arguments, tensors):
        return run(*tensors)[0]
    return _dispatch_anew(operator, tensors, arguments)


def _dispatch_anew(operator: Operator, tensors: tuple[Tensor, ...], arguments: tuple[Any, ...]) -> Any:
    if torch.Size in map(type, arguments):  # marshal takes only plain tuples
        return dispatch(operator, tensors, tuple(tuple(a) if type(a) is torch.Size else a for a in arguments))

    def decide() -> Run:
        call = resolve(operator, tensors, copy.deepcopy(arguments))  # the caller's lists may change
        if call.op is not None and call.compose is None:
            return call.op.eager(call.attrs, tensors)
        return lambda *inputs: (perform(call, *inputs),)

    if run := decided(operator, arguments, tensors, decide):
        return run(*tensors)[0]
    return perform_watched(operator.name, resolve(operator, tensors, arguments), tensors)
