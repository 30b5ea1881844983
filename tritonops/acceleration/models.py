"""`accelerate` and `restore`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

import tritonops.nn
from tritonops.acceleration.routing import ROUTES
from tritonops.acceleration.scope import run_in_scope, run_watched, swaps

Model = TypeVar("Model", bound=nn.Module)


def _forward(module: nn.Module, run: Callable[..., Any], earlier: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`earlier` is a `forward` that was already set on the instance, or None."""
    if earlier is None:
        return run(type(module).forward, module, *args, **kwargs)
    return run(earlier, *args, **kwargs)


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel copies attributes, which would leave the replica running the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    _install(replica, *module.forward.args[1:])  # type: ignore[attr-defined]
    return replica  # type: ignore[no-any-return]


def _install(module: nn.Module, run: Callable[..., Any], earlier: Any) -> None:
    # A partial holds the module as data, so deepcopy and pickle bind it to the copy.
    forward = functools.partial(_forward, module, run, earlier)
    forward.__wrapped__ = earlier or type(module).forward.__get__(module)  # type: ignore[attr-defined]  # for inspect.signature
    forward.__name__ = "forward"  # type: ignore[attr-defined]
    vars(module).update(forward=forward, _replicate_for_data_parallel=functools.partial(_replicate, module))


def _is_accelerated(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "func", None) is _forward


def _holds_function(module: nn.Module) -> bool:
    held = (value.func if isinstance(value, functools.partial) else value for value in vars(module).values())
    return any(inspect.isroutine(value) and value in ROUTES for value in held)


def _may_call_us(module: nn.Module) -> bool:
    """torch's other layers run inside their parent's scope, and are spared the wrapper."""
    kind = type(module)
    return (
        not kind.__module__.startswith("torch.")
        or kind is nn.Sequential
        or hasattr(tritonops.nn, kind.__name__)
        and kind is not nn.Module
    )


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def accelerate(model: Model) -> Model:
    """In place: the model's modules, and its torch.nn.functional calls, use our ops."""
    _check(model)
    swaps.forget()
    root = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    for module in root.modules():
        if (module is root or _may_call_us(module)) and not _is_accelerated(module):
            _install(module, run_watched if _holds_function(module) else run_in_scope, vars(module).get("forward"))
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`."""
    _check(model)
    for module in filter(_is_accelerated, model.modules()):
        earlier = vars(module).pop("forward").args[2]
        del vars(module)["_replicate_for_data_parallel"]
        if earlier is not None:
            vars(module)["forward"] = earlier
    return model
