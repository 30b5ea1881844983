"""The sampling primitives and their derivatives.

A sample is linear in the data, and its derivative along an axis is again a sample, with the
weights' polynomials differentiated (`orders`). So two kernels give derivatives of every order.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.ops.sample.sample_plan import add_affine_grid, add_sample, add_sample_backward
from tritonops.ops.sample.sample_tiles import Sampling
from tritonops.runtime.buffers import Layout, compute_dtype, is_channels_last
from tritonops.runtime.op import LinearOp, Op, Tensors
from tritonops.runtime.plan import Plan


class Affine(NamedTuple):
    size: tuple[int, ...]  # of the grid, in either direction
    align_corners: bool
    transposed: bool = False


class AffineGrid(LinearOp):
    Attrs = Affine
    batching = "first axis"

    def results(self, attrs: Affine, *tensors: Any) -> Sequence[Layout]:
        rank = len(attrs.size)
        shape = (rank, rank + 1) if attrs.transposed else (*attrs.size, rank)
        return (Layout((tensors[0].shape[0], *shape), tensors[0].dtype),)

    def build(self, plan: Plan, attrs: Affine) -> None:
        add_affine_grid(plan, plan.inputs[0], plan.outputs[0], attrs.align_corners, attrs.transposed)

    def plain(self, attrs: Affine, *tensors: Tensor) -> Tensors:
        return (F.affine_grid(tensors[0], [tensors[0].shape[0], 1, *attrs.size], attrs.align_corners),)

    def adjoint(self, attrs: Affine, input_shape: Sequence[int]) -> Affine:
        return attrs._replace(transposed=not attrs.transposed)


def _flow_grid(x: Tensor, flow: Tensor, padding: str) -> tuple[Tensor, Tensor]:
    """(the data, the grid on which it is sampled with aligned corners)."""
    components = []
    for component, length in enumerate(reversed(x.shape[2:])):
        if length == 1:  # normalised coordinates cannot leave such an axis, so give it a neighbour
            x = torch.cat([x, torch.zeros_like(x) if padding == "zeros" else x], x.dim() - 1 - component)
        index = torch.arange(length, device=flow.device).view(-1, *[1] * component)
        components.append((flow[:, component] + index) * (2 / max(length - 1, 1)) - 1)
    return x, torch.stack(components, -1)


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


def gradient_attrs(attrs: Sampling, x: Tensor, wants: Sequence[bool]) -> Sampling:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return Sampling(attrs.size, is_channels_last(x), *attrs[2:7], wants[0], wants[1], deterministic)


def _gradients(
    attrs: Sampling, grad: Tensor, x: Tensor, where: Tensor, wants: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    if not (wants[0] or wants[1]):
        return None, None
    x_grad, where_grad = sample_backward(gradient_attrs(attrs, x, wants), grad, x, where)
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
    batching = "first axis"

    def build(self, plan: Plan, attrs: Sampling) -> None:
        add_sample(plan, attrs)

    def plain(self, attrs: Sampling, *tensors: Tensor) -> Tensors:
        x, grid = (tensor.to(compute_dtype(tensor.dtype)) for tensor in tensors)
        if attrs.source == "theta":
            (grid,) = affine_grid.plain(Affine(attrs.size, attrs.align_corners), grid)
        elif attrs.source == "flow":
            x, grid = _flow_grid(x, grid, attrs.padding)
        return (F.grid_sample(x, grid, attrs.mode, attrs.padding, attrs.align_corners),)

    def save(self, attrs: Sampling, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        return _gradients(ctx.attrs, grads[0], saved[0], saved[1], ctx.needs_input_grad[-2:])

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        dtype = self.results(ctx.attrs, *saved)[0].dtype
        return (_sample_change(ctx.attrs, saved[0], saved[1], tangents, dtype),)


class WideningSample(Sample):
    """From 16-bit data to fp32 samples, as autocast asks, with no fp32 copy of the data made or kept."""

    def results(self, attrs: Sampling, *tensors: Any) -> Sequence[Layout]:
        return (super().results(attrs, *tensors)[0]._replace(dtype=torch.float32),)


class SampleBackward(Op):
    """The gradients of the data and of the coordinates. One that is not wanted comes back empty."""

    Attrs = Sampling
    inputs = ("grad", "input", "coordinates")
    batching = "first axis"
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

    def save(self, attrs: Sampling, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        (grad, x, where), (wants_grad, *wants) = saved, ctx.needs_input_grad[-3:]
        terms = _gradient_changes(ctx.attrs, saved, grads, wants)
        grad_grad = _sample_change(ctx.attrs, x, where, grads, grad.dtype) if wants_grad else None
        return grad_grad, _total([term[0] for term in terms], x.dtype), _total([term[1] for term in terms], where.dtype)

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        (_, x, where), wants = saved, (ctx.attrs.wants_input, ctx.attrs.wants_coordinates)
        terms = _gradient_changes(ctx.attrs, saved, tangents[1:], wants)
        if tangents[0] is not None:
            terms.append(_gradients(ctx.attrs, tangents[0], x, where, wants))
        layouts = self.results(ctx.attrs, *saved)
        totals = [_total([term[i] for term in terms], layout.dtype) for i, layout in enumerate(layouts)]
        return [
            x.new_zeros(layout.shape, dtype=layout.dtype) if total is None else total
            for total, layout in zip(totals, layouts, strict=True)
        ]


affine_grid = AffineGrid("affine_grid")
sample = Sample("sample")
widening_sample = WideningSample("widening_sample")
sample_backward = SampleBackward("sample_backward")
