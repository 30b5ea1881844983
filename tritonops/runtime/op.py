"""One definition gives a primitive its torch.library op, fake, gradients, vmap rule and eager path."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from tritonops.runtime import tables
from tritonops.runtime.buffers import Buffer, Layout, buffers_of, dense_strides
from tritonops.runtime.launch import INTERPRETED
from tritonops.runtime.node import Site, node_named
from tritonops.runtime.plan import Plan, allocator
from tritonops.runtime.signatures import Run, cache, decided, is_ours, recall, remember, signature

Tensors = Sequence[Tensor]

MAX_ELEMENTS = 2**38  # of a result: what one grid of programs can cover

_LIBRARY = torch.library.Library("tritonops", "DEF")
_SCHEMA_TYPES = {
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    tuple[int, ...]: "SymInt[]",
    tuple[float, ...]: "float[]",
}
OPS: dict[Any, "Op"] = {}  # by their torch.library overloads


def needs_graph(tensors: Tensors) -> bool:
    return forward_ad._current_level >= 0 or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))


def gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"


class Op:
    """A primitive. Subclass it, and make one instance; `op(attrs, *tensors)` returns a sequence.

    `Attrs` is a NamedTuple of everything but the tensors. A gradient rule reads `ctx.site.attrs`,
    `ctx.site.adjoint` and the tensors that `save` returned.
    """

    Attrs: ClassVar[Any]
    inputs: ClassVar[tuple[str, ...]] = ("input",)
    outputs: ClassVar[int] = 1
    differentiable: ClassVar[int] = 1  # how many outputs, from the first
    reuses_result: ClassVar[bool] = False  # `saved` ends with the first output, or None if that was overwritten
    per_sample: ClassVar[bool] = False  # axis 0 of every tensor is the batch; else leading axes are free

    def results(self, attrs: Any, *tensors: Any) -> Sequence[Layout]:
        """The outputs, from the inputs' shapes and dtypes. By default, the first with `size` on its trailing axes."""
        leading = tuple(tensors[0].shape[: len(tensors[0].shape) - len(attrs.size)])
        return (Layout((*leading, *attrs.size), tensors[0].dtype, attrs.channels_last),)

    def build(self, plan: Plan, attrs: Any) -> None:
        raise NotImplementedError

    def save(self, attrs: Any, inputs: Tensors, outputs: Tensors) -> Tensors:
        return ()

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        raise NotImplementedError(f"{self.name} has no gradient")

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        """Tangents of the differentiable outputs."""
        raise NotImplementedError(f"{self.name} has no forward-mode derivative")

    def adjoint(self, attrs: Any, size: tuple[int, ...]) -> Any:
        """The attrs of the map from the result's gradient back to an input of `size`."""
        return attrs._replace(size=size, transposed=not attrs.transposed)

    def __init__(self, name: str) -> None:
        self.name = name
        parameters = [f"Tensor {tensor}" for tensor in self.inputs]
        parameters += [f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in self.Attrs.__annotations__.items()]
        returns = "Tensor" if self.outputs == 1 else f"({', '.join(['Tensor'] * self.outputs)})"
        _LIBRARY.define(f"{name}({', '.join(parameters)}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.tritonops, name).default
        self.overload._op = functools.partial(self._from_graph, self.overload._op)  # first: it sets the hash
        OPS[self.overload] = self
        self._apply = node_named(name.title().replace("_", "")).apply
        for device in ("CUDA", "CPU") if INTERPRETED else ("CUDA",):
            _LIBRARY.impl(name, self._unpacked(lambda attrs, *tensors: self.bound(attrs, tensors)(*tensors)), device)
        _LIBRARY.impl(name, self._unpacked(self._autograd), "Autograd")
        torch.library.register_fake(self.overload, self._unpacked(self.fake), lib=_LIBRARY)
        torch.library.register_vmap(self.overload, self._vmap, lib=_LIBRARY)

    def __call__(self, attrs: Any, *tensors: Tensor) -> Tensors:
        if is_dynamo_compiling():
            return self._dispatched(attrs, *tensors)
        key = self, tuple(attrs), tensors
        run = recall(*key) or decided(*key, functools.partial(self.eager, attrs, tensors))
        return run(*tensors) if run else self._dispatched(attrs, *tensors)

    def _from_graph(self, dispatcher: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """A compiled graph's call. Through the dispatcher it would cost the host five times as much."""
        if keywords or torch.is_grad_enabled() or forward_ad._current_level >= 0:
            return dispatcher(*arguments, **keywords)
        tensors = arguments[: len(self.inputs)]
        key = dispatcher, arguments[len(tensors) :], tensors
        if (run := recall(*key)) is None and type(tensors[0]) is Tensor and is_ours(tensors[0]):
            run = decided(*key, lambda: self.eager(*self.split(arguments)))
        return self.packed(run(*tensors)) if run else dispatcher(*arguments)

    def eager(self, attrs: Any, tensors: Tensors) -> Run:
        """The cheapest way to run on plain tensors like these: it skips torch's dispatcher."""
        return self._recorded(self.bound(attrs, tensors), attrs, tensors)

    def _recorded(self, run: Run, attrs: Any, tensors: Tensors) -> Run:
        if self.differentiable and needs_graph(tensors):
            return functools.partial(self._apply, Site(self, run, attrs, tensors[0].shape))
        return run

    def plan(self, attrs: Any, inputs: Sequence[Buffer], tuned: Mapping[tables.Key, tables.Entry]) -> Plan:
        plan = Plan(inputs, self.results(attrs, *inputs), tuned)
        if any(output.numel > MAX_ELEMENTS for output in plan.outputs):
            raise ValueError(f"{self.name}: an output of shape {plan.outputs[0].shape} is past the limit of 2^38")
        if any(output.numel for output in plan.outputs):
            self.build(plan, attrs)
        return plan

    def bound(self, attrs: Any, tensors: Tensors) -> Run:
        key = signature(self.overload, tuple(attrs), tensors)
        if (run := cache.get(key)) is None:
            if os.environ.get("TRITONOPS_TUNING") == "first-use":
                from tritonops.bench.sweep import tune_first_use

                tune_first_use(self, attrs, tensors)
            device = tensors[0].device
            plan = self.plan(attrs, buffers_of(tensors), tables.tuned_for(gpu_name(device)))
            run = remember(key, plan.bind(device, allocator(device)))
        return run

    def _dispatched(self, attrs: Any, *tensors: Tensor) -> Tensors:
        result = self.overload(*tensors, *attrs)
        return (result,) if self.outputs == 1 else result

    def split(self, arguments: Sequence[Any]) -> tuple[Any, Tensors]:
        count = len(self.inputs)
        return self.Attrs(*[tuple(a) if isinstance(a, list) else a for a in arguments[count:]]), arguments[:count]

    def _unpacked(self, function: Run) -> Callable[..., Any]:
        """`function(attrs, *tensors)` in the dispatcher's calling convention."""

        def kernel(*arguments: Any) -> Any:
            attrs, tensors = self.split(arguments)
            return self.packed(function(attrs, *tensors))

        return kernel

    def packed(self, results: Sequence[Any]) -> Any:
        return results[0] if self.outputs == 1 else tuple(results)

    def fake(self, attrs: Any, *tensors: Tensor) -> Tensors:
        layouts = self.results(attrs, *tensors)
        return [
            tensors[0].new_empty_strided(shape, dense_strides(shape, last), dtype=dtype)
            for shape, dtype, last in layouts
        ]

    def _autograd(self, attrs: Any, *tensors: Tensor) -> Tensors:
        """Records the call as a built-in op does, on this level of torch.func alone.

        torch.library.register_autograd has no forward mode, and fails under torch.func.grad.
        """
        modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def below(*tensors: Tensor) -> Tensors:
            # Function.apply turned both modes off, but outer transforms still have to record.
            with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
                with torch._C._AutoDispatchBelowAutograd():
                    return self._dispatched(attrs, *tensors)

        with enable_single_level_autograd_function():
            return self._recorded(below, attrs, tensors)(*tensors)

    def _vmap(self, info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
        attrs, tensors = self.split(arguments)
        size = info.batch_size
        tensors = [
            t.expand(size, *t.shape) if dim is None else t.movedim(dim, 0)
            for t, dim in zip(tensors, dims, strict=False)
        ]
        if self.per_sample:
            samples = tensors[0].shape[1]
            results = self._dispatched(attrs, *[t.flatten(0, 1) for t in tensors])
            results = [result.unflatten(0, (size, samples)) for result in results]
        else:
            results = self._dispatched(attrs._replace(channels_last=False), *tensors)
        return self.packed(results), self.packed([0] * self.outputs)


class LinearOp(Op):
    """A linear map on the trailing axes. With `transposed` flipped and the input's `size` it is its
    own adjoint, so derivatives of every order come from one plan builder."""

    def linear_part(self, attrs: Any) -> Any:
        return attrs

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        return self(ctx.site.adjoint, grads[0])

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        return self(self.linear_part(ctx.site.attrs), tangents[0])


def wants_higher_order() -> bool:
    """In a gradient rule: whether its result may itself be differentiated."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0
