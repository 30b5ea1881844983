"""One torch.nn.functional call of an accelerated model, sent to us or left to torch."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tritonops import functional
from tritonops.acceleration.inductor import why_inductor
from tritonops.ops import sampling
from tritonops.ops.arguments import ArgumentError
from tritonops.runtime.dispatch import (
    Call,
    Unrun,
    dispatch,
    exports_onnx,
    is_exporting,
    is_ours,
    perform,
    perform_watched,
    resolve,
)


def _grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Any:
    return dispatch(sampling.GRID_SAMPLE_AS_TORCH, (input, grid), (mode, padding_mode, bool(align_corners)))


def _with_indices(function: Callable[..., Any], arguments: int) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args[:arguments], **{**kwargs, "return_indices": True})


# torch's function -> (its name, ours)
ROUTES: dict[Any, tuple[str, Callable[..., Any]]] = {
    getattr(F, name): (name, getattr(functional, name)) for name in functional.__all__ if hasattr(F, name)
}
ROUTES[F.grid_sample] = ("grid_sample", _grid_sample)
for _name, _ours in list(ROUTES.values()):
    if "max_pool" in _name:
        ROUTES[getattr(F, f"{_name}_with_indices")] = (_name, _with_indices(_ours, 2 if "adaptive" in _name else 6))


def _first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("input", kwargs.get("theta"))


def _why_torch(x: Any) -> str | None:
    if not isinstance(x, Tensor):
        return "not a tensor"
    if not is_ours(x):
        return f"a {x.device.type} tensor"
    if exports_onnx():
        return "ONNX export"
    if x.is_nested or hasattr(type(x), "__tensor_flatten__"):
        return "a tensor subclass with its own kernels"
    return None


def route(theirs: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, ours = ROUTES[theirs]
    x = _first_tensor(args, kwargs)
    reason = _why_torch(x)
    if reason is None:
        try:
            return ours(*args, **kwargs)
        except ArgumentError as error:  # torch raises its own error, or serves what we do not
            reason = str(error)
    call = Call(None, None, lambda _: theirs(*args, **kwargs), "torch", reason)
    return perform_watched(name, call, (x,))


def route_compiled(
    theirs: Callable[..., Any], name: str, ours: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`route` as Dynamo traces it. Reading ROUTES from this module too would cost a guard in Python."""
    x = _first_tensor(args, kwargs)
    if _why_torch(x) is not None or (not is_exporting() and why_inductor(name, (x,))):
        return theirs(*args, **kwargs)
    keywords = {key: value for key, value in kwargs.items() if key not in ("input", "theta")}
    operator, tensors, arguments = ours(Unrun(x), *args[1:], **keywords)
    try:
        call = resolve(operator, tensors, arguments)
    except ArgumentError:
        return theirs(*args, **kwargs)
    if call.route == "torch" or (not is_exporting() and why_inductor(name, tensors, call.attrs)):
        return theirs(*args, **kwargs)
    return perform(call, *tensors)
