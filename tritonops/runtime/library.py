"""A primitive as a torch.library op: what tracers, compilers and torch.func see."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from tritonops.runtime.launch import INTERPRETED
from tritonops.runtime.signatures import decided, is_ours, recall

OPS: dict[Any, Any] = {}  # our primitives, by their overloads

_LIBRARY = torch.library.Library("tritonops", "DEF")
_TYPES = {
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    tuple[int, ...]: "SymInt[]",
    tuple[float, ...]: "float[]",
}


def register(op: Any) -> Any:
    """Returns the overload."""
    parameters = [f"Tensor {tensor}" for tensor in op.inputs]
    parameters += [f"{_TYPES[kind]} {field}" for field, kind in op.Attrs.__annotations__.items()]
    returns = "Tensor" if op.outputs == 1 else f"({', '.join(['Tensor'] * op.outputs)})"
    _LIBRARY.define(f"{op.name}({', '.join(parameters)}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
    overload = getattr(torch.ops.tritonops, op.name).default
    overload._op = functools.partial(_from_graph, op, overload._op)  # first, since it sets the overload's hash
    OPS[overload] = op

    def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: packed(function(*unpacked(op, arguments)))

    for device in ("CUDA", "CPU") if INTERPRETED else ("CUDA",):
        _LIBRARY.impl(op.name, kernel(lambda attrs, tensors: op.bound(attrs, tensors)(*tensors)), device)
    _LIBRARY.impl(op.name, kernel(functools.partial(_autograd, op)), "Autograd")
    torch.library.register_fake(overload, kernel(op.fake), lib=_LIBRARY)
    torch.library.register_vmap(overload, functools.partial(_vmap, op), lib=_LIBRARY)
    return overload


def unpacked(op: Any, arguments: Sequence[Any]) -> tuple[Any, Sequence[Tensor]]:
    """(attrs, tensors) from the dispatcher's arguments."""
    count = len(op.inputs)
    return op.Attrs(*[tuple(a) if isinstance(a, list) else a for a in arguments[count:]]), arguments[:count]


def packed(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _from_graph(op: Any, dispatcher: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Spares a compiled graph's calls the dispatcher, which costs the host more than the launch."""
    if keywords or torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return dispatcher(*arguments, **keywords)
    tensors = arguments[: len(op.inputs)]
    key = dispatcher, arguments[len(tensors) :], tensors
    if (run := recall(*key)) is None and type(tensors[0]) is Tensor and is_ours(tensors[0]):
        run = decided(*key, lambda: op.bound(*unpacked(op, arguments)))
    return packed(run(*tensors)) if run else dispatcher(*arguments)


def _autograd(op: Any, attrs: Any, tensors: Sequence[Tensor]) -> Any:
    """Records the call as a built-in op does, on this level of torch.func alone.

    torch.library.register_autograd has no forward mode, and fails under torch.func.grad.
    """
    backward_mode, forward_mode = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def below(*tensors: Tensor) -> Any:
        # Function.apply turned both modes off, but outer transforms still have to record.
        with torch.set_grad_enabled(backward_mode), forward_ad._set_fwd_grad_enabled(forward_mode):
            with torch._C._AutoDispatchBelowAutograd():
                return op.dispatched(attrs, tensors)

    with enable_single_level_autograd_function():
        return op.recorded(below, attrs, tensors)(*tensors)


def _vmap(op: Any, info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
    (attrs, tensors), size = unpacked(op, arguments), info.batch_size
    pairs = zip(tensors, dims, strict=False)
    tensors = [t.expand(size, *t.shape) if dim is None else t.movedim(dim, 0) for t, dim in pairs]
    if op.per_sample:
        results = op.dispatched(attrs, [tensor.flatten(0, 1) for tensor in tensors])
        results = [result.unflatten(0, tensors[0].shape[:2]) for result in results]
    else:
        results = op.dispatched(attrs._replace(channels_last=False), tensors)
    return packed(results), packed([0] * op.outputs)
