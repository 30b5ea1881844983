"""One torch.nn.functional call of an accelerated model, sent to us or left to torch."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tritonops import functional
from tritonops.ops import sampling
from tritonops.ops.arguments import ArgumentError
from tritonops.runtime.dispatch import Call, dispatch, exports_onnx, is_ours, perform_watched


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


def first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("input", kwargs.get("theta"))


def why_torch(x: Any) -> str | None:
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
    x = first_tensor(args, kwargs)
    reason = why_torch(x)
    if reason is None:
        try:
            return ours(*args, **kwargs)
        except ArgumentError as error:  # torch raises its own error, or serves what we do not
            reason = str(error)
    call = Call(None, None, lambda _: theirs(*args, **kwargs), "torch", reason)
    return perform_watched(name, call, (x,))
