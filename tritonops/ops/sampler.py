"""The sampling primitives and their derivatives.

A sample is linear in the data, and its derivative along an axis is again a sample, with the
weights' polynomials differentiated (`orders`). So two kernels give derivatives of every order.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.plans.sampler import add_affine_grid, add_sample, add_sample_backward
from tritonops.runtime.buffers import Layout, compute_dtype, is_channels_last
from tritonops.runtime.op import LinearOp, Op, Tensors
from tritonops.runtime.plan import Plan


class Affine(NamedTuple):
    size: tuple[int, ...]  # of the grid, in either direction
    align_corners: bool
    transposed: bool = False


class AffineGrid(LinearOp):
    Attrs = Affine
    per_sample = True

    def results(self, attrs: Affine, *tensors: Any) -> Sequence[Layout]:
        rank = len(attrs.size)
        shape = (rank, rank + 1) if attrs.transposed else (*attrs.size, rank)
        return (Layout((tensors[0].shape[0], *shape), tensors[0].dtype),)

    def build(self, plan: Plan, attrs: Affine) -> None:
        add_affine_grid(plan, plan.inputs[0], plan.outputs[0], attrs.align_corners, attrs.transposed)

    def adjoint(self, attrs: Affine, size: tuple[int, ...]) -> Affine:
        return attrs._replace(transposed=not attrs.transposed)


class Sampling(NamedTuple):
    size: tuple[int, ...]
    channels_last: bool  # of the result, or of the data's gradient
    source: str  # "grid" | "theta" | "flow"
    mode: str
    padding: str
    align_corners: bool
    orders: tuple[int, ...]
    wants_input: bool = False
    wants_coordinates: bool = False
    deterministic: bool = False


def _total(terms: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(torch.add, present).to(dtype) if present else None


def _along(attrs: Sampling, change: Tensor | None) -> Iterator[tuple[Sampling, Tensor]]:
    """Per axis: (attrs for one more derivative along it, how far `change` moves each point)."""
    if change is None:
        return
    change = change.to(compute_dtype(change.dtype))
    if attrs.source == "theta":
        (change,) = affine_grid(Affine(attrs.size, attrs.align_corners), change)
    components = change.unbind(1 if attrs.source == "flow" else -1)
    for axis, distance in enumerate(reversed(components)):
        orders = tuple(order + (other == axis) for other, order in enumerate(attrs.orders))
        yield attrs._replace(orders=orders), distance.unsqueeze(1)


def _sample_change(
    attrs: Sampling, x: Tensor, where: Tensor, changes: Sequence[Tensor | None], dtype: torch.dtype
) -> Tensor | None:
    """How the samples change with the data and the coordinates."""
    x_change, where_change = changes
    terms = [None if x_change is None else sample(attrs, x_change.to(dtype), where)[0]]
    terms += [
        sample(derivative, x.to(distance.dtype), where)[0] * distance
        for derivative, distance in _along(attrs, where_change)
    ]
    return _total(terms, dtype)


def _gradients(
    attrs: Sampling, grad: Tensor, x: Tensor, where: Tensor, wants: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    if not (wants[0] or wants[1]):
        return None, None
    deterministic = torch.are_deterministic_algorithms_enabled()
    attrs = attrs._replace(
        channels_last=is_channels_last(x), wants_input=wants[0], wants_coordinates=wants[1], deterministic=deterministic
    )
    x_grad, where_grad = sample_backward(attrs, grad, x, where)
    return x_grad if wants[0] else None, where_grad if wants[1] else None


def _gradient_changes(
    attrs: Sampling, saved: Tensors, changes: Sequence[Tensor | None], wants: Sequence[bool]
) -> list[tuple[Tensor | None, Tensor | None]]:
    """Terms of how both gradients change with the data and the coordinates. A Hessian is
    symmetric, so this serves forward and reverse mode alike."""
    (grad, x, where), (x_change, where_change) = saved, changes
    terms = [
        _gradients(derivative, grad * distance, x.to(distance.dtype), where, wants)
        for derivative, distance in _along(attrs, where_change)
    ]
    if x_change is not None:
        terms.append(_gradients(attrs, grad, x_change, where, (False, wants[1])))
    return terms


class Sample(Op):
    Attrs = Sampling
    inputs = ("input", "coordinates")
    per_sample = True

    def build(self, plan: Plan, attrs: Sampling) -> None:
        add_sample(plan, attrs)

    def save(self, attrs: Sampling, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        return _gradients(ctx.site.attrs, grads[0], saved[0], saved[1], ctx.needs_input_grad[-2:])

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        dtype = self.results(ctx.site.attrs, *saved)[0].dtype
        return (_sample_change(ctx.site.attrs, saved[0], saved[1], tangents, dtype),)


class WideningSample(Sample):
    """From 16-bit data to fp32 samples, as autocast asks, with no fp32 copy of the data made or kept."""

    def results(self, attrs: Sampling, *tensors: Any) -> Sequence[Layout]:
        return (super().results(attrs, *tensors)[0]._replace(dtype=torch.float32),)


class SampleBackward(Sample):
    """The gradients of the data and of the coordinates. One that is not wanted comes back empty."""

    inputs = ("grad", "input", "coordinates")  # type: ignore[assignment]
    outputs = differentiable = 2

    def results(self, attrs: Sampling, *tensors: Any) -> Sequence[Layout]:
        _, x, where = tensors
        x_grad = (
            Layout(tuple(x.shape), x.dtype, attrs.channels_last)
            if attrs.wants_input
            else Layout((x.shape[0], 0), x.dtype)
        )
        return x_grad, Layout(tuple(where.shape) if attrs.wants_coordinates else (x.shape[0], 0), where.dtype)

    def build(self, plan: Plan, attrs: Sampling) -> None:
        add_sample_backward(plan, attrs)

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        (grad, x, where), (wants_grad, *wants) = saved, ctx.needs_input_grad[-3:]
        terms = _gradient_changes(ctx.site.attrs, saved, grads, wants)
        grad_grad = _sample_change(ctx.site.attrs, x, where, grads, grad.dtype) if wants_grad else None
        return grad_grad, _total([term[0] for term in terms], x.dtype), _total([term[1] for term in terms], where.dtype)

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        (_, x, where), wants = saved, (ctx.site.attrs.wants_input, ctx.site.attrs.wants_coordinates)
        terms = _gradient_changes(ctx.site.attrs, saved, tangents[1:], wants)
        if tangents[0] is not None:
            terms.append(_gradients(ctx.site.attrs, tangents[0], x, where, wants))
        layouts = self.results(ctx.site.attrs, *saved)
        totals = [_total([term[i] for term in terms], layout.dtype) for i, layout in enumerate(layouts)]
        return [
            x.new_zeros(layout.shape, dtype=layout.dtype) if total is None else total
            for total, layout in zip(totals, layouts, strict=True)
        ]


affine_grid = AffineGrid("affine_grid")
sample = Sample("sample")
widening_sample = WideningSample("widening_sample")
sample_backward = SampleBackward("sample_backward")
