"""Ours in place of torch.nn.functional's functions, for those who see whole calls and not aten's ops."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from tritonops import functional
from tritonops.ops.arguments import ArgumentError
from tritonops.runtime import compat
from tritonops.runtime.buffers import dense_strides
from tritonops.runtime.call import Call, interceptor
from tritonops.runtime.devices import is_ours, may_skip_dispatcher

# torch's function -> its name
NAMES = {getattr(F, name): name for name in functional.__all__ if hasattr(F, name)}
# Those that torch writes in Python, so that they have no aten op.
COMPOSITES = ("local_response_norm", "lp_pool1d", "lp_pool2d", "lp_pool3d")


def call_ours(name: str, args: Any, kwargs: Any, perform: Callable[[Call, tuple[Tensor, ...]], Any]) -> Any:
    """Checks the call as our function does, and hands it to `perform`."""
    token = interceptor.set(lambda _check, call, tensors: perform(call, tensors))
    try:
        return getattr(functional, name)(*args, **kwargs)
    finally:
        interceptor.reset(token)


_unpatched: dict[str, Any] = {}


def _is_functional_patched() -> bool:
    """Under any mode, a function of F calls itself again by name, which would run someone's wrapper twice."""
    if vars(F) != _unpatched:
        functions = (value for value in vars(F).values() if callable(value) and not inspect.isclass(value))
        homes = (getattr(value, "__globals__", {}).get("__name__") or type(value).__module__ for value in functions)
        if not all(home.partition(".")[0] in ("torch", "builtins", "typing", "collections") for home in homes):
            return True
        _unpatched.clear()
        _unpatched.update(vars(F))
    return False


def _suits(x: Tensor) -> bool:
    if not (may_skip_dispatcher((x,)) and is_ours(x)) or compat.has_saved_tensor_hooks():
        return False
    # On other strides torch's result has a layout of its own, and on the CPU its autocast has other rules.
    is_dense = x.stride() in (dense_strides(x.shape), dense_strides(x.shape, x.dim() == 4))
    return is_dense and not (x.is_cpu and torch.is_autocast_enabled("cpu"))


class Composites(TorchFunctionMode):
    """Serves COMPOSITES. A mode costs every op microseconds, so it stands only round the modules that name them."""

    is_open = True

    @classmethod
    def open(cls) -> "Composites | None":
        """None where another mode or a patch has to see torch's calls, or a checkpoint may recompute them."""
        if compat.function_mode_count() or compat.has_saved_tensor_hooks() or _is_functional_patched():
            return None
        if torch.jit.is_tracing():  # under any mode it records wrong sizes
            return None
        return cls().__enter__()

    def close(self) -> None:
        self.is_open = False
        self.remove_closed()

    @classmethod
    def remove_closed(cls) -> None:
        while isinstance(mode := compat.innermost_function_mode(), cls) and not mode.is_open:
            mode.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_dynamo_compiling() and NAMES.get(func) in COMPOSITES and self.is_open and args and _suits(args[0]):
            with contextlib.suppress(ArgumentError):  # torch raises its own error, or serves what we do not
                return getattr(functional, NAMES[func])(*args, **kwargs)
        return func(*args, **kwargs)
