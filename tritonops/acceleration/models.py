"""`enable`, which routes the whole process, and `accelerate`, which routes one model through its hooks."""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from tritonops.acceleration import attention, scope
from tritonops.acceleration.overrides import registration
from tritonops.acceleration.substitutes import COMPOSITES, NAMES, Composites
from tritonops.runtime import compat

_HOOKS = "_tritonops_hooks"
_switching = threading.RLock()


def _switch(on: bool) -> bool:
    """Returns the earlier state."""
    with _switching:
        earlier = scope.enabled
        (registration.acquire if on else registration.release)("enable")
        scope.enabled = on
    return earlier


def switched(on: bool) -> contextlib.AbstractContextManager[Any]:
    """Switches now, and back on exit."""
    undo = contextlib.ExitStack()
    undo.callback(_switch, _switch(on))
    return undo


def enable() -> contextlib.AbstractContextManager[Any]:
    """From now on, torch's own calls in this process run our kernels. No model is touched.

    As `with tritonops.enable():` it puts back the earlier state on exit.
    """
    return switched(True)


def disable() -> None:
    """Undoes `enable`. Accelerated models stay accelerated."""
    _switch(False)
    _forget_interrupted_forwards()


def _forget_interrupted_forwards() -> None:
    scope.is_in_forward()
    Composites.remove_closed()


class Hooks:
    """Marks a module that has our hooks. The routes stay registered while one lives, be it a copy or from a pickle."""

    def __init__(self, _state: object = None) -> None:
        weakref.finalize(self, registration.release, id(self)).atexit = False
        registration.acquire(id(self))

    __setstate__ = __init__

    def __getstate__(self) -> bool:
        return True


def _names_by_method(module: Any) -> dict[str, set[str]]:
    return _names_in_class(module.__class__)


@functools.lru_cache(1024)
def _names_in_class(kind: Any) -> dict[str, set[str]]:
    """The globals and attributes that each of a class's methods names."""
    names: dict[str, set[str]] = {}
    for base in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        for name, method in vars(base).items():
            function = inspect.unwrap(method) if inspect.isfunction(method) else None
            codes = [function.__code__] if inspect.isfunction(function) else []
            for code in codes:
                codes += filter(inspect.iscode, code.co_consts)
                names.setdefault(name, set()).update(code.co_names)
    return names


def calls_composites(module: nn.Module) -> bool:
    held = (value.func if isinstance(value, functools.partial) else value for value in vars(module).values())
    holds = any(inspect.isroutine(value) and NAMES.get(value) in COMPOSITES for value in held)
    return holds or any(not names.isdisjoint(COMPOSITES) for names in _names_by_method(module).values())


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The children that may run outside `forward`, as in Lightning's `training_step`. Each hook costs host time."""
    methods = _names_by_method(module)
    reached = ["forward", "__init__"]
    for name in reached:
        reached += (methods.get(name, set()) & methods.keys()) - set(reached)
    named = set().union(*(names for method, names in methods.items() if method not in reached))
    for name, child in module.named_children():
        if name in named or "forward" not in methods:
            child = compat.uncompiled(child)
            yield from _parts(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _hook(module: nn.Module) -> None:
    if id(vars(module).get(_HOOKS)) not in registration.holders:
        vars(module)[_HOOKS] = Hooks()
    compat.set_hooks(module, scope.enter_with_composites if calls_composites(module) else scope.enter, scope.leave)


def accelerate[Model: nn.Module](model: Model) -> Model:
    """In place: torch's calls in this model's forward and backward run our kernels."""
    _check(model)
    root = compat.uncompiled(model)
    for module in (root, *_parts(root), *filter(calls_composites, root.modules())):
        _hook(module)
    for module in root.modules():
        attention.fuse(module)
    return model


def restore[Model: nn.Module](model: Model) -> Model:
    """Undoes `accelerate`."""
    _check(model)
    for module in model.modules():
        _remove_old_forward(module)
        attention.unfuse(module)
        if _HOOKS in vars(module):
            compat.remove_hooks(module, (scope.enter, scope.enter_with_composites, scope.leave))
            registration.release(id(vars(module)[_HOOKS]))
            del vars(module)[_HOOKS]
    _forget_interrupted_forwards()
    return model


@contextlib.contextmanager
def set_aside(model: nn.Module) -> Iterator[None]:
    """The model is restored for a while. Then the same parts of it are accelerated as before."""
    hooked = [module for module in model.modules() if _HOOKS in vars(module)]
    fused = list(filter(attention.unfuse, model.modules()))
    try:
        restore(model)
        yield
    finally:
        restore(model)
        for module in hooked:
            _hook(module)
        for module in fused:
            attention.fuse(module)


# Models pickled by 0.2 had a `forward` on instances, and name `_install`, `_forward` and `_replicate`.
def _remove_old_forward(module: nn.Module) -> None:
    forward: Any = vars(module).get("forward")
    if getattr(forward, "func", None) is _forward:
        del vars(module)["forward"], vars(module)["_replicate_for_data_parallel"]
        if (earlier := forward.args[2]) is not None:
            vars(module)["forward"] = earlier


def _install(module: nn.Module, *_: Any) -> None:
    """Called as the module's state is read, just before pickle sets it."""

    def upgrade(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"], state["_replicate_for_data_parallel"]
        if getattr(state["forward"], "__func__", None) is type(module).forward:
            del state["forward"]
        module.__setstate__(state)
        _hook(module)

    vars(module)["__setstate__"] = upgrade


def _forward(module: nn.Module, _run: None, earlier: Any, /, *args: Any, **kwargs: Any) -> Any:
    _remove_old_forward(module)
    _hook(module)
    return type(module).forward(module, *args, **kwargs) if earlier is None else earlier(*args, **kwargs)


def _replicate(module: nn.Module) -> nn.Module:
    _remove_old_forward(module)
    return type(module)._replicate_for_data_parallel(module)
