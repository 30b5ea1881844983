"""A primitive as a torch.library op: what tracers, compilers and torch.func see."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops.runtime import compat
from tritonops.runtime.buffers import dense_strides
from tritonops.runtime.cache import Run, cached
from tritonops.runtime.devices import is_ours, may_skip_dispatcher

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
    for field, kind in op.Attrs.__annotations__.items():
        default = f"={op.Attrs._field_defaults[field]}" if field in op.optional else ""
        parameters.append(f"{_TYPES[kind]} {field}{default}")
    returns = "Tensor" if op.outputs == 1 else f"({', '.join(['Tensor'] * op.outputs)})"
    _LIBRARY.define(f"{op.name}({', '.join(parameters)}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag, *op.tags))
    overload, count = getattr(torch.ops.tritonops, op.name).default, len(op.inputs)
    OPS[overload] = op

    def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: packed(function(op, arguments[count:], arguments[:count]))

    _LIBRARY.impl(op.name, kernel(_autograd), "Autograd")
    _LIBRARY.impl(op.name, kernel(_backend), "CompositeExplicitAutograd")
    torch.library.register_fake(overload, kernel(fake), lib=_LIBRARY)
    torch.library.register_vmap(overload, functools.partial(_vmap, op), lib=_LIBRARY)
    return overload


def attrs_of(op: Any, arguments: Sequence[Any]) -> Any:
    """From the dispatcher's arguments, which hold lists."""
    return op.Attrs(*[tuple(argument) if isinstance(argument, list) else argument for argument in arguments])


def packed(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def prepare_eager(op: Any, arguments: tuple[Any, ...], tensors: tuple[Tensor, ...]) -> Run | None:
    direct = may_skip_dispatcher(tensors) and is_ours(tensors[0])
    return op.eager(attrs_of(op, arguments), tensors) if direct else None


def _prepare_bound(op: Any, arguments: tuple[Any, ...], tensors: tuple[Tensor, ...]) -> Run | None:
    return op.bound(attrs_of(op, arguments), tensors) if is_ours(tensors[0]) else None


def fake(op: Any, arguments: Sequence[Any], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    layouts, empty = op.results(attrs_of(op, arguments), *tensors), tensors[0].new_empty_strided
    return [empty(shape, dense_strides(shape, last), dtype=dtype) for shape, dtype, last in layouts]


def _plain(op: Any, arguments: Sequence[Any], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return op.in_plain_torch(attrs_of(op, arguments), tensors)


def _backend(op: Any, arguments: tuple[Any, ...], tensors: tuple[Tensor, ...]) -> Sequence[Tensor]:
    run = cached(_prepare_bound, op, arguments, tensors)
    return run(*tensors) if run else _plain(op, arguments, tensors)


def _is_decomposing() -> bool:
    """`torch.export` records an op before this kernel, and `run_decompositions` records what this kernel calls."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    return get_proxy_mode() is not None


def _autograd(op: Any, arguments: tuple[Any, ...], tensors: tuple[Tensor, ...]) -> Sequence[Tensor]:
    if run := cached(prepare_eager, op, arguments, tensors):  # as from a compiled graph
        return run(*tensors)
    if not (is_ours(tensors[0]) or tensors[0].is_meta) or (torch.compiler.is_exporting() and _is_decomposing()):
        return _plain(op, arguments, tensors)
    attrs = attrs_of(op, arguments)
    below = compat.below_autograd(lambda *inputs: op.dispatched(attrs, inputs))
    with compat.recording_one_level():
        return op.recorded(below, attrs, tensors)(*tensors)


def _vmap(op: Any, info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
    attrs, pairs = attrs_of(op, arguments[len(op.inputs) :]), zip(arguments[: len(op.inputs)], dims, strict=False)
    tensors = [t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0) for t, dim in pairs]
    if op.batching == "leading axes":
        results = op.dispatched(attrs._replace(channels_last=False), tensors)
    elif op.batching == "first axis":
        results = op.dispatched(attrs, [tensor.flatten(0, 1) for tensor in tensors])
        results = [result.unflatten(0, tensors[0].shape[:2]) for result in results]
    else:
        each = [op.dispatched(attrs, inputs) for inputs in zip(*tensors, strict=True)]
        results = [torch.stack(parts) for parts in zip(*each, strict=True)]
    return packed(results), packed([0] * op.outputs)
