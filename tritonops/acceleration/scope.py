"""While an accelerated module runs, this thread's torch.nn.functional calls go to `route`.

A TorchFunctionMode would add microseconds to every other op, so in eager mode we swap the
functions themselves, for just as long as some thread is inside. Other threads pass straight
through. Under Dynamo a mode costs only its guards at run time, and there we use one.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import checkpoint

from tritonops.acceleration.compiled import route_compiled
from tritonops.acceleration.routing import ROUTES, route
from tritonops.acceleration.swaps import Swaps
from tritonops.ops.arguments import ArgumentError
from tritonops.runtime.dispatch import is_exporting
from tritonops.runtime.signatures import is_traced


class _Thread(threading.local):
    routes = False


thread = _Thread()


def _route_once(theirs: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the call does in turn is not the model's own code."""
    # A compiler at work below us calls these functions too.
    in_compiler = is_traced() and torch._guards.TracingContext.try_get() is not None and not is_exporting()
    if not thread.routes or in_compiler:
        return theirs(*args, **kwargs)
    thread.routes = False
    try:
        return route(theirs, args, kwargs)
    finally:
        thread.routes = True


def _router(theirs: Callable[..., Any]) -> Callable[..., Any]:
    ours = ROUTES[theirs][1]

    def router(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not thread.routes:  # compiled modules bring their own mode
            return theirs(*args, **kwargs)
        if args and type(args[0]) is Tensor and args[0].is_cuda and not is_traced():
            try:  # the common case, in as few frames as can be
                return ours(*args, **kwargs)
            except ArgumentError:
                pass
        return _route_once(theirs, args, kwargs)

    router.__name__ = theirs.__name__
    return router


def _scoped_again(make: Callable[..., Any]) -> Callable[..., Any]:
    """For checkpointing, whose recomputation comes after the forward and must take the same route."""

    def stand_in(recompute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return make(functools.partial(run_in_scope, recompute) if thread.routes else recompute, *args, **kwargs)

    return stand_in


class _ReentrantCheckpoint(checkpoint.CheckpointFunction):
    apply = staticmethod(_scoped_again(checkpoint.CheckpointFunction.apply))


_STAND_INS = {theirs: _router(theirs) for theirs in ROUTES}
_STAND_INS[checkpoint._CheckpointFrame] = _scoped_again(checkpoint._CheckpointFrame)
swaps = Swaps(_STAND_INS | {checkpoint.CheckpointFunction: _ReentrantCheckpoint})


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return route_compiled(func, args, kwargs)
        return _route_once(func, args, kwargs) if func in ROUTES else func(*args, **kwargs)


def traced_scope() -> contextlib.AbstractContextManager[Any]:
    """The scope as Dynamo traces it."""
    is_inside = any(isinstance(mode, _Mode) for mode in _get_current_function_mode_stack())
    return contextlib.nullcontext() if is_inside else _Mode()


def run_in_scope(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        with traced_scope():
            return function(*args, **kwargs)
    if thread.routes:
        return function(*args, **kwargs)
    with swaps:
        try:
            thread.routes = True
            return function(*args, **kwargs)
        finally:
            thread.routes = False


def run_watched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a module that holds one of torch's functions in an attribute, where no swap reaches."""
    with _Mode():
        return run_in_scope(function, *args, **kwargs)


def rehearse(model: torch.nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Runs any model as if accelerated, and leaves its buffers and the random number generators as they were."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    devices = {t.device for t in (*model.parameters(), *inputs) if isinstance(t, Tensor) and t.is_cuda}
    with torch.random.fork_rng(devices):
        return run_watched(torch.func.functional_call, model, buffers, inputs, keywords)
