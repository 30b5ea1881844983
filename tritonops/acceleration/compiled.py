"""One call of an accelerated model, as Dynamo traces it.

Dynamo guards all that traced code reads, and checks the guards at every step. So this reads as little as it can.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from tritonops.acceleration.inductor import why_inductor
from tritonops.acceleration.routing import ROUTES, first_tensor, why_torch
from tritonops.ops.arguments import ArgumentError
from tritonops.runtime.dispatch import Unrun, is_exporting, perform, resolve

Function = TypeVar("Function", bound=Callable[..., Any])

# A mode gets these methods as functions. Called so, one keeps its graph out of AOTAutograd's cache, and torch 2.11
# cannot trace the other.
_METHOD_NAMES = ("split", "unflatten")
_METHODS = {getattr(Tensor, name): name for name in _METHOD_NAMES}


def _unguarded(function: Function) -> Function:
    """What `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@_unguarded
def has_method(kind: type, name: str, method: Any) -> bool:
    return getattr(kind, name) is method


@_unguarded
def _name_of(function: Any) -> str | None:
    return ROUTES[function][0] if function in ROUTES else _METHODS.get(function)


@_unguarded
def _has_inductor() -> bool:
    """An export never runs code that torch.compile cached."""
    return not is_exporting()


def route_compiled(theirs: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (name := _name_of(theirs)) is None:
        return theirs(*args, **kwargs)
    x = first_tensor(args, kwargs)
    if name in _METHOD_NAMES:
        return getattr(x, name)(*args[1:], **kwargs) if has_method(type(x), name, theirs) else theirs(*args, **kwargs)
    if (isinstance(x, Tensor) and _has_inductor() and why_inductor(name, (x,))) or why_torch(x):
        return theirs(*args, **kwargs)
    keywords = {key: value for key, value in kwargs.items() if key not in ("input", "theta")}
    operator, tensors, arguments = ROUTES[theirs][1](Unrun(x), *args[1:], **keywords)
    try:
        call = resolve(operator, tensors, arguments)
    except ArgumentError:
        return theirs(*args, **kwargs)
    if call.route == "torch" or (_has_inductor() and why_inductor(name, tensors, call.attrs)):
        return theirs(*args, **kwargs)
    return perform(call, *tensors)
