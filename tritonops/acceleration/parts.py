"""Which modules of a model route their own calls.

A scope covers all that runs inside it, so the root's would do for the model's own `forward`. The others serve a
part that is called alone, and are few because each costs every call of its module host time.
"""

import functools
import inspect
from collections.abc import Iterator

from torch import nn

import tritonops.nn
from tritonops.acceleration.routing import ROUTES

LAYERS = {name: layer for name, layer in vars(tritonops.nn).items() if name in nn.modules.__all__}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)  # they have no forward
_NAMES = frozenset(name for name, _ in ROUTES.values())


def _holds_function(module: nn.Module) -> bool:
    held = (value.func if isinstance(value, functools.partial) else value for value in vars(module).values())
    return any(inspect.isroutine(value) and value in ROUTES for value in held)


def _names_our_functions(kind: type) -> bool:
    if any(base.__name__ in LAYERS for base in kind.__mro__):
        return True
    own = [base for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    methods = (method for base in own for method in vars(base).values() if inspect.isfunction(method))
    return any(not _NAMES.isdisjoint(method.__code__.co_names) for method in methods)


def parts_to_scope(model: nn.Module) -> Iterator[tuple[nn.Module, bool]]:
    """Each with whether it holds one of torch's functions in an attribute."""
    root = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    parts = {child for child in root.children() if list(child.children()) and not isinstance(child, _CONTAINERS)}
    for module in root.modules():
        if hasattr(module, "_orig_mod"):
            parts.add(module._orig_mod)  # type: ignore[arg-type]
        elif _holds_function(module):
            yield module, True
        elif module is root or module in parts or _names_our_functions(type(module)):
            yield module, False
