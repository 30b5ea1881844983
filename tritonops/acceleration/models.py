"""`accelerate` and `restore`: they set and remove a `forward` on instances."""

import functools
import inspect
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any, TypeVar

from torch import nn
from torch.compiler import is_dynamo_compiling

from tritonops.acceleration.compiled import has_method
from tritonops.acceleration.parts import LAYERS, parts_to_scope
from tritonops.acceleration.scope import run_in_scope, run_watched, swaps, thread, traced_scope
from tritonops.ops.pooling import TORCH_POOLS
from tritonops.runtime.signatures import recall

Model = TypeVar("Model", bound=nn.Module)
Run = Callable[..., Any]  # `run_in_scope` or `run_watched`
# torch's pooling layer -> (the operator, the attributes that are its arguments)
_POOLS = {
    getattr(nn, name): (TORCH_POOLS[layer.function], layer.keywords) for name, layer in LAYERS.items() if "Pool" in name
}


# Users' pickles name `_forward`, `_replicate` and `_install`.
def _forward(module: nn.Module, run: Run, earlier: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`earlier` is a `forward` that was already set on the instance, or None."""
    if earlier is not None:
        return run(earlier, *args, **kwargs)
    return run(type(module).forward, module, *args, **kwargs)


@functools.cache
def _code_for(code: CodeType, module: str, name: str) -> CodeType:
    """Dynamo counts recompilations, and learns which sizes vary, by code object: each class needs its own."""
    return code.replace(co_name=f"accelerated_{module}_{name}".replace(".", "_"))


def _method(module: nn.Module, run: Run) -> MethodType:
    """Dynamo guards a partial by identity and in Python, so equal blocks would each compile, and run slower."""
    original, nests = type(module).forward, run is run_in_scope
    pool, attributes = _POOLS.get(type(module), (None, ()))

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            # A guard through the class would keep Dynamo from skipping those of unchanged modules. It sets none itself.
            current = original if has_method(type(self), "forward", original) else type(self).forward
            with traced_scope():
                return current(self, *args, **kwargs)
        # Short cuts, all in this frame: amid a model's other work each Python call costs microseconds.
        if pool and not kwargs and (warm := recall(pool, tuple(map(self.__dict__.get, attributes)), args)):
            return warm(*args)[0]
        if nests and thread.routes:
            return type(self).forward(self, *args, **kwargs)
        return run(type(self).forward, self, *args, **kwargs)

    forward.__code__ = _code_for(forward.__code__, type(module).__module__, type(module).__name__)
    vars(forward).update(__wrapped__=original, scoped_by=run)  # the first is for inspect.signature
    return MethodType(forward, module)


def _settings(module: nn.Module) -> tuple[Any, ...] | None:
    """(run, earlier), if the module is accelerated."""
    forward: Any = vars(module).get("forward")
    if inspect.ismethod(forward) and hasattr(forward, "scoped_by"):
        return forward.scoped_by, None
    return forward.args[1:] if getattr(forward, "func", None) is _forward else None


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel copies attributes, which would leave the replica running the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    if settings := _settings(module):
        _install(replica, *settings)
    return replica


class _Reinstalling(functools.partial[nn.Module]):
    """A method is pickled as a look-up by name. This is loaded just before it, and sets what it will find."""

    run: Run

    def __reduce__(self) -> tuple[Any, ...]:
        return _install, (*self.args, self.run, None)


def _install(module: nn.Module, run: Run, earlier: Any) -> Any:
    forward: Any
    replicate: Any
    if earlier is None:
        forward, replicate = _method(module, run), _Reinstalling(_replicate, module)
        replicate.run = run
    else:  # a partial holds both as data, so deepcopy and pickle bind it to the copy
        forward, replicate = functools.partial(_forward, module, run, earlier), functools.partial(_replicate, module)
        vars(forward).update(__wrapped__=earlier, __name__="forward")
    vars(module).pop("forward", None)
    vars(module).update(_replicate_for_data_parallel=replicate, forward=forward)  # in this order, for pickle
    return replicate


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def accelerate(model: Model) -> Model:
    """In place: the model's modules, and its torch.nn.functional calls, use our ops."""
    _check(model)
    swaps.forget()
    for module, holds_function in parts_to_scope(model):
        if _settings(module) is None:
            _install(module, run_watched if holds_function else run_in_scope, vars(module).get("forward"))
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`."""
    _check(model)
    for module in model.modules():
        if settings := _settings(module):
            del vars(module)["forward"], vars(module)["_replicate_for_data_parallel"]
            if settings[1] is not None:
                vars(module)["forward"] = settings[1]
    return model
