"""The Lp pooling primitive and its derivatives."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops.engines.indexing import Rule
from tritonops.engines.stencil_plan import add_stencil, fits_stencil
from tritonops.ops.pool import pool_plain
from tritonops.ops.pool.pool_ops import WindowSum, window_sum
from tritonops.ops.pool.pool_plan import Windows, pooling_task
from tritonops.runtime.buffers import compute_dtype
from tritonops.runtime.op import Op, Tensors, wants_higher_order
from tritonops.runtime.plan import Plan


def _lp_slopes(attrs: Windows, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The two factors of dy/dx. Zeros are stepped round so that derivatives of these stay finite."""
    x, y = x.to(compute_dtype(x.dtype)), y.to(compute_dtype(x.dtype))
    outer = torch.where(y == 0, 0, torch.where(y == 0, 1, y).abs() ** (1 - attrs.p))
    if attrs.norm != "norm" or attrs.p % 2 == 0:
        return x ** (attrs.p - 1), outer
    return x.sign() * torch.where(x == 0, 1, x).abs() ** (attrs.p - 1), outer


class WindowLp(WindowSum):
    def plain(self, attrs: Windows, *tensors: Tensor) -> Tensors:
        return (pool_plain.norms(lambda x: pool_plain.sums(attrs, x), tensors[0], attrs.p, attrs.norm),)

    def save(self, attrs: Windows, inputs: Tensors, outputs: Tensors) -> Tensors:
        # The result is the caller's to overwrite, as it is after torch's op, and `.data` does so without a trace.
        return inputs[0], outputs[0].clone()

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        (x, y), attrs = saved, ctx.adjoint
        again = wants_higher_order()
        if again:
            (y,) = self(ctx.attrs, x)
        windows = [Rule("window", kernel, stride) for kernel, stride in zip(attrs.kernel, attrs.stride, strict=True)]
        if not again and windows and math.prod(attrs.kernel) <= 16 and fits_stencil(windows, True):
            return window_lp_backward(attrs, grads[0], y, x)
        inner, outer = _lp_slopes(attrs, x, y)
        return ((window_sum(attrs._replace(p=0.0), grads[0] * outer)[0] * inner).to(x.dtype),)

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        x = saved[0]
        inner, outer = _lp_slopes(ctx.attrs, x, self(ctx.attrs, x)[0])
        return ((window_sum(ctx.attrs._replace(p=0.0), tangents[0] * inner)[0] * outer).to(x.dtype),)


class WindowLpBackward(Op):
    """`WindowLp.backward` in one launch, for small windows."""

    Attrs = Windows
    inputs = ("grad", "result", "input")
    differentiable = 0

    def build(self, plan: Plan, attrs: Windows) -> None:
        (grad, y, x), (target,) = plan.inputs, plan.outputs
        task = pooling_task(attrs, "sum", grad, target, lp_result=y, lp_input=x)
        add_stencil(plan, task._replace(reduction=dataclasses.replace(task.reduction, root=False)).merged())


window_lp = WindowLp("window_lp")
window_lp_backward = WindowLpBackward("window_lp_backward")
