"""Finding the deformable attention of transformers' models, and giving one model ours in its place.

It is a module, a function that a module's `forward` names, or one in an attribute. A name only makes it a candidate: it
is replaced once it has given our result on a trial input.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from tritonops.acceleration import scope
from tritonops.functional import deformable_attention
from tritonops.ops.arguments import ArgumentError
from tritonops.runtime import compat
from tritonops.runtime.devices import autocasts, why_plain_torch

_NAME = "multi_scale_deformable_attention"
_SHAPES = ("value_spatial_shapes_list", "value_spatial_shapes")  # the first is a list, and so costs no synchronisation
_KNOWN = {"self", "value", "sampling_locations", "attention_weights", "num_points_list", "method", *_SHAPES}
_UNUSED = {"level_start_index", "im2col_step"}


@compat.constant_to_dynamo
def _is_torchs(device: torch.device) -> bool:
    return bool(why_plain_torch(device)) or torch.compiler.is_exporting()


def _ours(given: dict[str, Any]) -> Tensor:
    shapes = given[_SHAPES[0]] if _SHAPES[0] in given else given[_SHAPES[1]]
    tensors = given["sampling_locations"], given["attention_weights"]
    return deformable_attention(given["value"], shapes, *tensors, given.get("num_points_list"))


# Users' pickles name this and `_blank`.
def attend(theirs: Callable[..., Tensor], names: tuple[str, ...], /, *args: Any, **kwargs: Any) -> Tensor:
    """`theirs`, whose parameters are `names`."""
    given = {names[i]: args[i] for i in range(len(args))} | kwargs
    value = given["value"]
    if given.get("method", "default") != "default" or _is_torchs(value.device):
        return theirs(*args, **kwargs)
    try:
        result = _ours(given)
    except ArgumentError:  # it raises its own error, or serves what we do not
        return theirs(*args, **kwargs)
    return result.float() if autocasts(value) and value.dtype != torch.float64 else result


@functools.cache
def _difference(theirs: Callable[..., Tensor]) -> str | None:
    names = tuple(inspect.signature(theirs).parameters)
    if unknown := set(names) - _KNOWN - _UNUSED:
        return f"it takes {min(unknown)!r}, which we do not know"
    draw = functools.partial(torch.rand, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0))
    shapes, points = [(3, 5), (2, 2)], (5,) if "num_points_list" in names else (2, 3)
    trial = {
        "value": draw(2, 19, 3, 4), "sampling_locations": draw(2, 7, 3, *points, 2) * 1.4 - 0.2,
        "attention_weights": draw(2, 7, 3, *points), "num_points_list": [2, 3], "method": "default", "im2col_step": 64,
        "level_start_index": torch.tensor([0, 15], device="cpu"), "self": None, _SHAPES[0]: shapes,
        _SHAPES[1]: torch.tensor(shapes, device="cpu") if _SHAPES[0] in names else shapes,
    }  # fmt: skip
    given = {name: trial[name] for name in names}
    try:
        with scope.suspended():
            torch.testing.assert_close(theirs(*given.values()), _ours(given), rtol=1e-9, atol=1e-9)
    except Exception as error:  # whatever someone else's code raises, it is not the function that we know
        return f"on a trial input it does not give our result: {str(error).partition(chr(10))[0]}"
    return None


def _candidates(module: nn.Module) -> dict[str, Callable[..., Tensor]]:
    """By place: "forward", a global's name, or "." and an attribute's."""
    forward = getattr(type(module), "forward", None)
    if not inspect.isfunction(forward) or "_unfused" in vars(type(module)):
        return {}
    if type(module).__name__ == "MultiScaleDeformableAttention":
        return {"forward": forward}
    found = {name: forward.__globals__.get(name) for name in forward.__code__.co_names}
    found |= {f".{name}": value for name, value in vars(module).items()}
    return {
        place: value for place, value in found.items() if inspect.isfunction(value) and value.__name__.startswith(_NAME)
    }


def _refusal(module: nn.Module, candidates: dict[str, Callable[..., Tensor]]) -> str | None:
    for place, theirs in candidates.items():
        if "forward" in vars(module) and not place.startswith("."):
            return "the module has a forward of its own"
        if reason := _difference(theirs):
            return reason
    return None


def why_left(module: nn.Module) -> str | None:
    """Why a module's deformable attention stays its own."""
    return _refusal(module, _candidates(module))


def _stand_in(theirs: Callable[..., Tensor]) -> Any:
    return functools.partial(attend, theirs, tuple(inspect.signature(theirs).parameters))


@functools.cache
def _fused_class(base: type, places: tuple[tuple[str, Any], ...]) -> type:
    """A subclass under the same name. Nothing global is rebound, so other models of the class run as before."""
    theirs = base.forward  # type: ignore[attr-defined]
    if places[0][0] == "forward":
        stand_in = _stand_in(theirs)

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return stand_in(self, *args, **kwargs)
    else:
        # With a `__name__`, Dynamo would look the globals up in their module.
        names = {name: value for name, value in theirs.__globals__.items() if name != "__name__"}
        names |= {place: _stand_in(function) for place, function in places}
        forward = types.FunctionType(
            theirs.__code__.replace(), names, "forward", theirs.__defaults__, theirs.__closure__
        )
        forward.__kwdefaults__, forward.__module__ = theirs.__kwdefaults__, theirs.__module__

    def reduce(self: nn.Module, _protocol: int) -> Any:
        return _blank, (base,), self.__getstate__()

    return type(
        base.__name__,
        (base,),
        {"forward": forward, "__reduce_ex__": reduce, "_unfused": base, "__module__": base.__module__},
    )


def _blank(base: Any) -> nn.Module:
    fuse(module := base.__new__(base))
    return module


def fuse(module: nn.Module) -> None:
    if _refusal(module, candidates := _candidates(module)):
        return
    vars(module).update({place[1:]: _stand_in(theirs) for place, theirs in candidates.items() if place.startswith(".")})
    if in_class := tuple(item for item in candidates.items() if not item[0].startswith(".")):
        module.__class__ = _fused_class(cast(Any, type(module)), in_class)


def unfuse(module: nn.Module) -> bool:
    """Returns whether that changed the module."""
    if base := vars(type(module)).get("_unfused"):
        module.__class__ = base
    held = {name: value for name, value in vars(module).items() if isinstance(value, functools.partial)}
    vars(module).update(theirs := {name: value.args[0] for name, value in held.items() if value.func is attend})
    return bool(base or theirs)
