"""While an accelerated module runs, this thread's torch.nn.functional calls go to `route`.

A TorchFunctionMode would add microseconds to every other op, so in eager mode we swap the
functions themselves, for just as long as some thread is inside. Other threads pass straight
through. Under Dynamo a mode costs nothing at run time, and there we use one.
"""

import functools
import operator
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import checkpoint

from tritonops.acceleration.routing import ROUTES, route, route_compiled
from tritonops.ops.arguments import ArgumentError
from tritonops.runtime.dispatch import is_exporting
from tritonops.runtime.signatures import is_traced

Names = dict[str, Any]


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


def _replace(names: Names, old: Names, new: Names) -> None:
    """A name that was rebound meanwhile stays as it is."""
    if all(map(operator.is_, map(names.get, old), old.values())):
        names.update(new)
    else:
        names.update({key: new[key] for key in old if names.get(key) is old[key]})


class _Swaps:
    """Every global name that holds one of torch's functions, `from ... import` copies included."""

    def __init__(self) -> None:
        self._stand_ins = {id(theirs): _router(theirs) for theirs in ROUTES}
        self._stand_ins[id(checkpoint._CheckpointFrame)] = _scoped_again(checkpoint._CheckpointFrame)
        self._stand_ins[id(checkpoint.CheckpointFunction)] = _ReentrantCheckpoint
        self._seen: set[str] = set()
        self._places: dict[str, tuple[Names, Names, Names]] = {}  # per module: its globals, theirs, ours
        self._modules_seen = self._threads = 0
        self._dynamo_settled = False
        self._lock = threading.RLock()

    def forget(self) -> None:
        with self._lock:
            self._seen, self._modules_seen = set(), 0

    def _scan(self) -> None:
        torch.overrides.get_overridable_functions()  # it caches what it finds, so it must look before a swap
        self._modules_seen = len(sys.modules)
        for name, module in list(sys.modules.items()):
            is_library = name.partition(".")[0] in ("torch", "tritonops") and module not in (F, checkpoint)
            if name not in self._seen and not is_library and isinstance(module, type(sys)):
                self._seen.add(name)
                names = object.__getattribute__(module, "__dict__")  # a lazy module stays unloaded
                if theirs := {key: value for key, value in list(names.items()) if id(value) in self._stand_ins}:
                    ours = {key: self._stand_ins[id(value)] for key, value in theirs.items()}
                    self._places[name] = names, theirs, ours

    def _settle_dynamo(self) -> None:
        """Dynamo looks torch's functions up by name once, and must not keep our stand-ins."""
        if not self._dynamo_settled and (rules := sys.modules.get("torch._dynamo.trace_rules")):
            rules.get_torch_obj_rule_map.cache_clear()
            rules.get_torch_obj_rule_map()
            self._dynamo_settled = True

    def __enter__(self) -> None:
        with self._lock:
            if not self._threads:
                self._settle_dynamo()
                if len(sys.modules) != self._modules_seen:
                    self._scan()
                for names, theirs, ours in self._places.values():
                    _replace(names, theirs, ours)
            self._threads += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._threads -= 1
            if not self._threads:
                for names, theirs, ours in self._places.values():
                    _replace(names, ours, theirs)
                self._settle_dynamo()


swaps = _Swaps()


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in ROUTES:
            return func(*args, **kwargs)
        return route_compiled(func, args, kwargs) if is_dynamo_compiling() else _route_once(func, args, kwargs)


def run_in_scope(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        if any(isinstance(mode, _Mode) for mode in _get_current_function_mode_stack()):
            return function(*args, **kwargs)
        with _Mode():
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
