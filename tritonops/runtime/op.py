"""A primitive: one definition of its outputs, its plan, its derivatives and its twin in plain torch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tritonops.runtime import tables
from tritonops.runtime.buffers import Buffer, Layout, buffers_of, laid_out
from tritonops.runtime.cache import Run, cached
from tritonops.runtime.compat import forward_ad_level, node_class
from tritonops.runtime.devices import gpu_name, why_plain_torch
from tritonops.runtime.library import prepare_eager, register
from tritonops.runtime.node import Node
from tritonops.runtime.plan import Plan, allocator

Tensors = Sequence[Tensor]

MAX_ELEMENTS = 2**38  # of a result: what one grid of programs can cover

before_planning: list[Callable[..., None]] = []  # each hears (op, attrs, tensors) of a cold call


class Op:
    """A primitive. Subclass it, and make one instance; `op(attrs, *tensors)` returns a sequence.

    `Attrs` is a NamedTuple of everything but the tensors. A gradient rule reads `ctx.attrs`,
    `ctx.adjoint` and the tensors that `save` returned.
    """

    Attrs: ClassVar[Any]
    optional: ClassVar[tuple[str, ...]] = ()  # the last attrs, which programs that were exported earlier lack
    tags: ClassVar[tuple[torch.Tag, ...]] = ()
    inputs: ClassVar[tuple[str, ...]] = ("input",)
    outputs: ClassVar[int] = 1
    differentiable: ClassVar[int] = 1  # how many outputs, from the first
    # For vmap: the "leading axes" are free, or the "first axis" of every tensor is the batch, or there is "none".
    batching: ClassVar[str] = "leading axes"

    def results(self, attrs: Any, *tensors: Any) -> Sequence[Layout]:
        """The outputs, from the inputs' shapes and dtypes. By default, the first with `size` on its trailing axes."""
        leading = tuple(tensors[0].shape[: len(tensors[0].shape) - len(attrs.size)])
        return (Layout((*leading, *attrs.size), tensors[0].dtype, attrs.channels_last),)

    def build(self, plan: Plan, attrs: Any) -> None:
        raise NotImplementedError

    def plain(self, attrs: Any, *tensors: Tensor) -> Tensors:
        """The outputs' values from torch's own ops, which torch can differentiate."""
        raise NotImplementedError(f"{self.name} runs only on an NVIDIA GPU")

    def save(self, attrs: Any, inputs: Tensors, outputs: Tensors) -> Tensors:
        return ()

    def adjoint(self, attrs: Any, input_shape: Sequence[int]) -> Any:
        """The attrs of the map from the result's gradient back to the input, where there is one."""

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        raise NotImplementedError(f"{self.name} has no gradient")

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        """Tangents of the differentiable outputs."""
        raise NotImplementedError(f"{self.name} has no forward-mode derivative")

    def __init__(self, name: str) -> None:
        self.name = name
        self.overload = register(self)
        self._apply = node_class(name.title().replace("_", ""), Node).apply

    def __call__(self, attrs: Any, *tensors: Tensor) -> Tensors:
        if not is_dynamo_compiling() and (run := cached(prepare_eager, self, tuple(attrs), tensors)):
            return run(*tensors)
        return (self.in_plain_torch if why_plain_torch(tensors[0].device) else self.dispatched)(attrs, tensors)

    def dispatched(self, attrs: Any, tensors: Tensors) -> Tensors:
        result = self.overload(*tensors, *attrs)
        return (result,) if self.outputs == 1 else result

    def in_plain_torch(self, attrs: Any, tensors: Tensors) -> Tensors:
        pairs = zip(self.plain(attrs, *tensors), self.results(attrs, *tensors), strict=True)
        return [laid_out(result.to(layout.dtype), layout.channels_last) for result, layout in pairs]

    def eager(self, attrs: Any, tensors: Tensors) -> Run:
        """The cheapest way to run on plain tensors like these: it skips torch's dispatcher."""
        return self.recorded(self.bound(attrs, tensors), attrs, tensors)

    def recorded(self, run: Run, attrs: Any, tensors: Tensors) -> Run:
        """`run`, behind an autograd node if these tensors need one."""
        if self.differentiable and needs_node(*tensors):
            return functools.partial(self._apply, (self, attrs, self.adjoint(attrs, tensors[0].shape), run))
        return run

    def plan(self, attrs: Any, inputs: Sequence[Buffer], tuned: Mapping[tables.Key, tables.Entry]) -> Plan:
        plan = Plan(f"tritonops::{self.name}", inputs, self.results(attrs, *inputs), tuned)
        if any(output.numel > MAX_ELEMENTS for output in plan.outputs):
            raise ValueError(f"{self.name}: an output of shape {plan.outputs[0].shape} is past the limit of 2^38")
        if any(output.numel for output in plan.outputs):
            self.build(plan, attrs)
        return plan

    def bound(self, attrs: Any, tensors: Tensors) -> Run:
        """The launches for tensors like these, with no autograd."""
        device, buffers = tensors[0].device, buffers_of(tensors)
        for name, tensor, buffer in zip(self.inputs, tensors, buffers, strict=True):
            if tensor.device != device:
                raise RuntimeError(f"{name} must be on {device}, got {tensor.device}")
            end = (tensor.storage_offset() + buffer.extent) * tensor.itemsize
            if buffer.numel and end > tensor.untyped_storage().nbytes():
                raise RuntimeError(f"{name} has no memory for its shape: its storage was freed or shrunk")
        for listener in before_planning:
            listener(self, attrs, tensors)
        return self.plan(attrs, buffers, tables.tuned_for(gpu_name(device))).bind(device, allocator(device))


class LinearOp(Op):
    """A linear map on the trailing axes. With `transposed` flipped and the input's `size` it is its
    own adjoint, so derivatives of every order come from one plan builder."""

    def linear_part(self, attrs: Any) -> Any:
        return attrs

    def adjoint(self, attrs: Any, input_shape: Sequence[int]) -> Any:
        size = tuple(input_shape[len(input_shape) - len(attrs.size) :])
        return attrs._replace(size=size, transposed=not attrs.transposed)

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        return self(ctx.adjoint, grads[0])

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        return self(self.linear_part(ctx.attrs), tangents[0])


def needs_node(*tensors: Tensor) -> bool:
    return (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)) or forward_ad_level() >= 0


def wants_higher_order() -> bool:
    """In a gradient rule: whether its result may itself be differentiated."""
    return torch.is_grad_enabled() or forward_ad_level() >= 0
