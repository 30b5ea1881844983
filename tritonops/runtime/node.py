"""The autograd node of every primitive."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from marshal import dumps
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_dynamo_compiling

from tritonops.runtime.signatures import is_plain, is_traced, recall


@dataclass
class Site:
    """What the calls of one signature share."""

    op: Any
    run: Callable[..., Sequence[Tensor]]
    attrs: Any
    input_shape: Sequence[int]

    @functools.cached_property
    def adjoint(self) -> Any:
        return self.op.adjoint(self.attrs, tuple(self.input_shape[len(self.input_shape) - len(self.attrs.size) :]))

    @functools.cached_property
    def transposed_call(self) -> tuple[Any, bytes] | None:
        """The backward call as `recall` knows it, so that a warm one skips the gradient rule."""
        try:
            return (self.op.transpose, dumps(tuple(self.adjoint), 2)) if self.op.transpose else None
        except ValueError:  # symbolic sizes
            return None


def _keep_result(ctx: Any, result: Tensor) -> Tensor:
    """A result to save that a later in-place op may overwrite, as it may after torch's own op."""
    if is_traced() or not is_plain(result):
        ctx.witness = None
        return result.clone()  # a compiler drops the copy
    ctx.witness, ctx.version = result.detach(), result._version
    ctx.witness.data = result.new_empty(0)  # keeps the version counter, and not the memory
    return result.data


class Node(_SingleLevelFunction):
    """The autograd node of any Op. This base class's `apply` is the bare C++ one.

    It sets ctx's fields itself: amid a model's other work each Python call costs microseconds.
    """

    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> Any:
        if hasattr(ctx.site.attrs, "transposed"):
            _ = ctx.site.adjoint  # Dynamo is about to trace `backward`, and can only read a cached property
        return torch.autograd.Function._compiled_autograd_key(ctx)

    @staticmethod
    def forward(ctx: Any, site: Site, *tensors: Tensor) -> tuple[Tensor, ...]:
        op, outputs = site.op, tuple(site.run(*tensors))
        ctx.site, ctx.materialize_grads = site, False
        saved = op.save(site.attrs, tensors, outputs)
        if op.reuses_result:
            saved = (*saved, _keep_result(ctx, outputs[0]))
        if saved:
            ctx.to_save = tuple(saved)
            if forward_ad._current_level >= 0:
                ctx.save_for_forward(*saved)
        if op.outputs > op.differentiable:
            ctx.non_differentiable = outputs[op.differentiable :]
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        site = ctx.site
        if grads[0] is None and grads[-1] is None:
            return (None,) * (1 + len(site.op.inputs))
        op, saved = site.op, ctx.saved_tensors
        if not is_dynamo_compiling() and (call := site.transposed_call):
            if warm := recall(call[0], call[1], tensors := (grads[0], *saved)):
                return None, warm(*tensors)[0]
        if op.reuses_result and ctx.witness is not None and ctx.witness._version != ctx.version:
            saved = (*saved[:-1], None)
        return None, *op.backward(ctx, saved, *grads[: op.differentiable])

    @staticmethod
    def jvp(ctx: Any, _site: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        op = ctx.site.op
        # An outer jvp must see this one, while this level's tangents must not feed themselves.
        nested = torch._C._are_functorch_transforms_active()
        with forward_ad._set_fwd_grad_enabled(True) if nested else contextlib.nullcontext():
            saved = [forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors]
            return *op.jvp(ctx, saved, *tangents), *(None,) * (op.outputs - op.differentiable)


def node_named(name: str) -> Any:
    node: Any = type(name, (Node,), {})
    node._backward_cls.apply = Node.backward  # what the engine calls, less a search for `backward` or `vjp`
    return node
