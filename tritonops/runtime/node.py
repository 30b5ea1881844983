"""The autograd node of every primitive."""

import contextlib
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad

from tritonops.runtime import compat


class Node(compat.BareFunction):
    """`call` is (op, attrs, the adjoint's attrs, the function that computes the outputs)."""

    _compiled_autograd_key = compat.compiled_autograd_key

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        op, ctx.attrs, ctx.adjoint, run = call
        # What ctx's three methods would set: amid a model's other work each Python call costs microseconds.
        ctx.op, ctx.materialize_grads, outputs = op, False, tuple(run(*tensors))
        if saved := op.save(ctx.attrs, tensors, outputs):
            ctx.to_save = tuple(saved)
            if compat.forward_ad_level() >= 0:
                ctx.save_for_forward(*saved)
        if op.outputs > op.differentiable:
            ctx.non_differentiable = outputs[op.differentiable :]
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        op = ctx.op
        if grads[0] is None and grads[-1] is None:
            return (None,) * (1 + len(op.inputs))
        return None, *op.backward(ctx, ctx.saved_tensors, *grads[: op.differentiable])

    @staticmethod
    def jvp(ctx: Any, _call: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # An outer jvp must see this one, while this level's tangents must not feed themselves.
        with compat.set_forward_mode(True) if compat.inside_torch_func() else contextlib.nullcontext():
            saved = [forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors]
            return *ctx.op.jvp(ctx, saved, *tangents), *(None,) * (ctx.op.outputs - ctx.op.differentiable)
