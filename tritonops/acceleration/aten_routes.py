"""The ops of aten and torchvision that we serve.

A route's check takes its op's arguments, tensors first, and returns the Call.
The dispatcher leaves out trailing arguments that have their default values.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.ops.arguments import ArgumentError
from tritonops.ops.pad.pad_checks import check_pad
from tritonops.ops.pool.pool_checks import TORCH_POOLS
from tritonops.ops.pool.pool_ops import indexed_max, indexed_unpool
from tritonops.ops.resize.planar_copy import NoAttrs, planar_copy
from tritonops.ops.resize.resize_checks import FILTERED, resizing
from tritonops.ops.sample.roi import check_roi_align
from tritonops.ops.sample.sample_checks import check_affine_grid, check_grid_sample
from tritonops.ops.sample.sample_ops import gradient_attrs, sample_backward, widening_sample
from tritonops.runtime.buffers import HALVES, dense_strides
from tritonops.runtime.call import Call, Check
from tritonops.runtime.devices import autocasts

WORTH_A_COPY = 1 << 22  # elements


class Route(NamedTuple):
    """`level` is where in the dispatcher it stands: "" for the device's kernel, "Autograd" or "Autocast"."""

    op: str
    check: Check
    tensors: int = 1  # leading arguments
    ends_with_indices: bool = False
    level: str = ""
    is_composite: bool = False  # torch's kernel calls other ops, which autocast may change
    only_prepares: bool = False  # our result is the input of torch's kernel
    saves: bool = True  # its autograd node, or torch's, keeps tensors
    library: str = "aten"
    order: tuple[int, ...] = ()  # of the tensors as the check takes them, where it is not the op's

    def ordered(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [tensors[i] for i in self.order] if self.order else tensors


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise ArgumentError(reason)


def _check_gradient(forward: Call, grad: Tensor, *inputs: Tensor) -> None:
    assert forward.op is not None
    shape, dtype, _ = forward.op.results(forward.attrs, *inputs)[0]
    _require(grad.shape == shape and grad.dtype == dtype, "the gradient does not match the result")


def _transposed(forward: Call, grad: Tensor, input: Tensor) -> Call:
    assert forward.op is not None
    _check_gradient(forward, grad, input)
    return Call(forward.op, forward.op.adjoint(forward.attrs, input.shape))


def _backward_of(check: Check) -> Check:
    return lambda grad, input, *arguments: _transposed(check(input, *arguments), grad, input)


def _with_defaults(check: Check, *defaults: Any) -> Check:
    """`defaults` has a place for every argument after the input."""
    return lambda input, *given: check(input, *given, *defaults[len(given) :])


def _max_routes(rank: int, forward: str, check: Check) -> list[Route]:
    def backward(grad: Tensor, input: Tensor, indices: Tensor, *arguments: Any) -> Call:
        _require(indices.shape == grad.shape and not indices.is_floating_point(), "the indices do not match")
        call = check(input, *(arguments or [grad.shape[-rank:]]))  # an adaptive one has no arguments
        return _transposed(call, grad, input)._replace(op=indexed_unpool)

    return [
        Route(forward, lambda *arguments: check(*arguments)._replace(op=indexed_max)),
        Route(f"{forward}_backward", backward, 2, ends_with_indices=True),
    ]


def _pool_routes(rank: int) -> list[Route]:
    largest = _with_defaults(TORCH_POOLS[f"max_pool{rank}d"], None, (), 0, 1, False, False)
    # Torch's node for a maximum saves its input and int64 indices, and its no-grad call writes those too.
    routes = [Route(f"max_pool{rank}d", largest, level=level) for level in ("Autograd", "")]
    if rank == 1:  # the others are views of 2-D calls
        return routes
    average = _with_defaults(TORCH_POOLS[f"avg_pool{rank}d"], None, (), 0, False, True, None)
    adaptive, name = TORCH_POOLS[f"adaptive_avg_pool{rank}d"], f"adaptive_max_pool{rank}d"

    def adaptive_backward(grad: Tensor, input: Tensor) -> Call:
        return _transposed(adaptive(input, grad.shape[-rank:]), grad, input)

    return [
        *routes,
        *_max_routes(rank, f"max_pool{rank}d_with_indices", largest),
        *_max_routes(rank, name, _with_defaults(TORCH_POOLS[name], None, False)),
        Route(f"avg_pool{rank}d", average),
        Route(f"avg_pool{rank}d_backward", _backward_of(average), 2),
        Route(f"adaptive_avg_pool{rank}d", adaptive, level="Autograd"),  # or a global one would become a mean
        Route(f"_adaptive_avg_pool{rank}d", adaptive),
        Route(f"_adaptive_avg_pool{rank}d_backward", adaptive_backward, 2),
    ]


def _resize_routes(name: str, rank: int, mode: str, antialias: bool = False) -> list[Route]:
    def forward(input: Tensor, size: Sequence[int], *scales: Any) -> Call:
        _require(input.dim() == rank + 2 and len(size) == rank, "the ranks do not match")
        corners, scales = (scales[0], scales[1:]) if mode in FILTERED else (False, scales)
        factors = [scale if scale and scale > 0 else 0.0 for scale in (*scales, *[None] * rank)[:rank]]
        axes = zip(input.shape[2:], size, factors, strict=True)
        _require(all(not factor or count <= length * factor for length, count, factor in axes), "the scales do not fit")
        return resizing(input, size, factors, mode, corners, antialias)

    def widening(input: Tensor, *arguments: Any) -> Call:
        """Reads 16-bit data as it is, where torch would first copy it to fp32."""
        _require(input.dtype in HALVES and input.is_cuda, "there is nothing to convert")
        return forward(input, *arguments)

    def backward(grad: Tensor, size: Sequence[int], input_size: Sequence[int], *rest: Any) -> Call:
        _require(min(input_size, default=0) > 0, "the input is empty")
        input = grad.new_empty(input_size, device="meta")
        return _transposed(forward(input, size, *rest), grad, input)

    routes = [Route(name, forward), Route(f"{name}_backward", backward)]
    return [*routes, Route(name, widening, level="Autocast", saves=False)] if mode in FILTERED else routes


def _pad_routes(name: str, rank: int, mode: str) -> list[Route]:
    def forward(input: Tensor, amounts: Sequence[int]) -> Call:
        _require(len(amounts) == 2 * rank, "the ranks do not match")
        return check_pad(input, amounts, mode, None)

    return [Route(name, forward), Route(f"{name}_backward", _backward_of(forward), 2)]


def _sample(input: Tensor, grid: Tensor, mode: int = 0, padding: int = 0, corners: bool = True) -> Call:
    """The defaults are what cuDNN's sampler does."""
    _require(0 <= mode <= 2 and 0 <= padding <= 2, "the mode is unknown")
    _require(mode != 2 or input.dim() == 4, "only some releases of torch have a 3-D bicubic sampler")
    modes = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[padding]
    return check_grid_sample(input, grid, *modes, corners)


def _sample_routes(name: str, rank: int) -> list[Route]:
    def forward(input: Tensor, grid: Tensor, *modes: Any) -> Call:
        _require(input.dim() == rank + 2 and input.dtype == grid.dtype, "the ranks or the dtypes do not match")
        return _sample(input, grid, *modes)

    def backward(grad: Tensor, input: Tensor, grid: Tensor, *rest: Any) -> Call:
        call = forward(input, grid, *rest[:3])
        _check_gradient(call, grad, input, grid)
        return Call(sample_backward, gradient_attrs(call.attrs, input, rest[3] if rest else (True, True)))

    if name == "cudnn_grid_sampler":
        return [Route(name, forward, 2), Route(f"{name}_backward", backward, 3, order=(2, 0, 1))]
    return [Route(name, forward, 2), Route(f"{name}_backward", backward, 3)]


def _recorded_sample(input: Tensor, grid: Tensor, *modes: Any) -> Call:
    """Our node has derivatives of every order, and under autocast keeps no fp32 copy of 16-bit data."""
    call = _sample(input, grid, *modes)
    _require(call.op is widening_sample if autocasts(input) else input.dtype == grid.dtype, "torch converts the dtypes")
    return call


def _affine_grid(theta: Tensor, *arguments: Any) -> Call:
    _require(not autocasts(theta), "under autocast torch's grid has 16 bits")
    return check_affine_grid(theta, *arguments)


def _constant_pad(input: Tensor, amounts: Sequence[int], value: Any = 0) -> Call:
    _require(input.dim(), "a scalar has no axis")
    return check_pad(input, amounts, "constant", value)


def _planar_logits(input: Tensor, *_: Any) -> Call:
    """Torch's cross entropy starts with this copy, which for 150 classes takes it four times as long."""
    is_last = input.dim() > 3 and not input.is_contiguous() and input.stride() == dense_strides(input.shape, True)
    _require(is_last and input.numel() >= WORTH_A_COPY, "only large channels-last logits gain")
    return Call(planar_copy, NoAttrs())


def _roi_align(input: Tensor, boxes: Tensor, scale: float, height: int, width: int, *rest: Any) -> Call:
    _require(input.dtype == boxes.dtype or autocasts(input), "the dtypes do not match")
    return check_roi_align(input, boxes, (height, width), scale, *rest)


def _roi_align_backward(grad: Tensor, boxes: Tensor, scale: float, height: int, width: int, *rest: Any) -> Call:
    input = grad.new_empty(()).expand(rest[:4])
    forward = _roi_align(input, boxes, scale, height, width, *rest[4:])
    _check_gradient(forward, grad, input, boxes)
    deterministic = torch.are_deterministic_algorithms_enabled()
    return Call(forward.op, forward.attrs._replace(transposed=True, deterministic=deterministic))


ROUTES = [
    *(route for rank in (1, 2, 3) for route in _pool_routes(rank)),
    *(route for n in (1, 2, 3) for route in _resize_routes(f"upsample_nearest{n}d", n, "nearest")),
    *(route for n in (1, 2, 3) for route in _resize_routes(f"_upsample_nearest_exact{n}d", n, "nearest-exact")),
    *_resize_routes("upsample_linear1d", 1, "linear"),
    *_resize_routes("upsample_bilinear2d", 2, "bilinear"),
    *_resize_routes("upsample_trilinear3d", 3, "trilinear"),
    *_resize_routes("upsample_bicubic2d", 2, "bicubic"),
    *_resize_routes("_upsample_bilinear2d_aa", 2, "bilinear", antialias=True),
    *_resize_routes("_upsample_bicubic2d_aa", 2, "bicubic", antialias=True),
    *(route for n in (1, 2, 3) for route in _pad_routes(f"reflection_pad{n}d", n, "reflect")),
    *(route for n in (1, 2, 3) for route in _pad_routes(f"replication_pad{n}d", n, "replicate")),
    Route("constant_pad_nd", _constant_pad),
    Route("_pad_circular", lambda input, amounts: check_pad(input, amounts, "circular", None), level="Autograd"),
    *_sample_routes("grid_sampler_2d", 2),
    *_sample_routes("grid_sampler_3d", 3),
    *_sample_routes("cudnn_grid_sampler", 2),
    *(Route("grid_sampler", _recorded_sample, 2, level=level) for level in ("Autocast", "Autograd")),
    Route("_log_softmax", _planar_logits, only_prepares=True),
    Route("affine_grid_generator", _affine_grid, is_composite=True),
    *(Route("roi_align", _roi_align, 2, level=level, library="torchvision") for level in ("Autocast", "Autograd", "")),
    Route("_roi_align_backward", _roi_align_backward, 2, library="torchvision"),
]
