"""A primitive: one definition of its outputs, its plan and its derivatives."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from tritonops.runtime import tables
from tritonops.runtime.buffers import Buffer, Layout, buffers_of, dense_strides
from tritonops.runtime.library import register
from tritonops.runtime.node import Site, node_named
from tritonops.runtime.plan import Plan, allocator
from tritonops.runtime.signatures import Run, cache, decided, recall, remember, signature

Tensors = Sequence[Tensor]

MAX_ELEMENTS = 2**38  # of a result: what one grid of programs can cover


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

    @property
    def transpose(self) -> "Op | None":
        """In place of `backward`: the op from the adjoint attrs, the result's gradient and `saved` to the input's."""
        return None

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        if self.transpose is None:
            raise NotImplementedError(f"{self.name} has no gradient")
        return self.transpose(ctx.site.adjoint, grads[0], *saved)

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        """Tangents of the differentiable outputs."""
        raise NotImplementedError(f"{self.name} has no forward-mode derivative")

    def adjoint(self, attrs: Any, size: tuple[int, ...]) -> Any:
        """The attrs of the map from the result's gradient back to an input of `size`."""
        return attrs._replace(size=size, transposed=not attrs.transposed)

    def __init__(self, name: str) -> None:
        self.name = name
        self.overload = register(self)
        self._apply = node_named(name.title().replace("_", "")).apply

    def __call__(self, attrs: Any, *tensors: Tensor) -> Tensors:
        if is_dynamo_compiling():
            return self.dispatched(attrs, tensors)
        key = self, tuple(attrs), tensors
        run = recall(*key) or decided(*key, functools.partial(self.eager, attrs, tensors))
        return run(*tensors) if run else self.dispatched(attrs, tensors)

    def dispatched(self, attrs: Any, tensors: Tensors) -> Tensors:
        result = self.overload(*tensors, *attrs)
        return (result,) if self.outputs == 1 else result

    def eager(self, attrs: Any, tensors: Tensors) -> Run:
        """The cheapest way to run on plain tensors like these: it skips torch's dispatcher."""
        return self.recorded(self.bound(attrs, tensors), attrs, tensors)

    def recorded(self, run: Run, attrs: Any, tensors: Tensors) -> Run:
        """`run`, behind an autograd node if these tensors need one."""
        needs_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if self.differentiable and (needs_graph or forward_ad._current_level >= 0):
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

    def fake(self, attrs: Any, tensors: Tensors) -> Tensors:
        layouts, empty = self.results(attrs, *tensors), tensors[0].new_empty_strided
        return [empty(shape, dense_strides(shape, last), dtype=dtype) for shape, dtype, last in layouts]


class LinearOp(Op):
    """A linear map on the trailing axes. With `transposed` flipped and the input's `size` it is its
    own adjoint, so derivatives of every order come from one plan builder."""

    def linear_part(self, attrs: Any) -> Any:
        return attrs

    @property
    def transpose(self) -> Op | None:
        return self

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        return self(self.linear_part(ctx.site.attrs), tangents[0])


def wants_higher_order() -> bool:
    """In a gradient rule: whether its result may itself be differentiated."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0
