"""`accelerate` and `restore`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.compiler import is_dynamo_compiling

import tritonops.nn
from tritonops.acceleration.routing import ROUTES
from tritonops.acceleration.scope import run_in_scope, run_watched, swaps, thread
from tritonops.ops.pooling import TORCH_POOLS
from tritonops.runtime.signatures import recall

Model = TypeVar("Model", bound=nn.Module)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)  # they have no forward
_LAYERS = {name: layer for name, layer in vars(tritonops.nn).items() if name in nn.modules.__all__}
# torch's pooling layer -> (the operator, the attributes that are its arguments)
_POOLS = {
    getattr(nn, name): (TORCH_POOLS[layer.function], layer.keywords)
    for name, layer in _LAYERS.items()
    if "Pool" in name
}
_NAMES = frozenset(name for name, _ in ROUTES.values())


def _forward(module: nn.Module, run: Callable[..., Any], earlier: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`earlier` is a `forward` that was already set on the instance, or None."""
    if earlier is not None:
        return run(earlier, *args, **kwargs)
    if not is_dynamo_compiling():  # short cuts: at batch 1 a step waits on the host
        if not kwargs and (pool := _POOLS.get(type(module))):
            if warm := recall(pool[0], tuple(map(vars(module).get, pool[1])), args):
                return warm(*args)[0]
        elif thread.routes and run is run_in_scope:
            return type(module).forward(module, *args, **kwargs)
    return run(type(module).forward, module, *args, **kwargs)


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel copies attributes, which would leave the replica running the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    _install(replica, *module.forward.args[1:])  # type: ignore[attr-defined]
    return replica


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


def _names_our_functions(kind: type) -> bool:
    if any(base.__name__ in _LAYERS for base in kind.__mro__):
        return True
    own = [base for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    methods = (method for base in own for method in vars(base).values() if inspect.isfunction(method))
    return any(not _NAMES.isdisjoint(method.__code__.co_names) for method in methods)


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def accelerate(model: Model) -> Model:
    """In place: the model's modules, and its torch.nn.functional calls, use our ops."""
    _check(model)
    swaps.forget()
    root = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    # A scope covers all that runs inside it. The others serve a part that is called on its own, and
    # are few because each costs every call of its module about a microsecond.
    parts = {child for child in root.children() if list(child.children()) and not isinstance(child, _CONTAINERS)}
    for module in root.modules():
        holds = _holds_function(module)
        wanted = holds or module is root or module in parts or _names_our_functions(type(module))
        if wanted and not _is_accelerated(module) and not hasattr(module, "_orig_mod"):
            _install(module, run_watched if holds else run_in_scope, vars(module).get("forward"))
        parts |= {module._orig_mod} if hasattr(module, "_orig_mod") else set()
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
