"""What we are measured against. Each peer is a function of a row's inputs, or None if it has no such op."""

import ctypes
import functools
import importlib
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.bench.workloads import LOSS, Row
from tritonops.cudnn_bridge.build import load
from tritonops.cudnn_bridge.calls import DATA_TYPES, LrnCall, PadCall, int_array
from tritonops.cudnn_bridge.support import lrn_refusal, pad_refusal
from tritonops.runtime.buffers import buffers_of, dense_strides, is_channels_last
from tritonops.runtime.recording import call_behind


def eager(row: Row) -> Callable[..., Any]:
    if hasattr(F, row.op) and row.op != "grid_sample":
        theirs, arguments = getattr(F, row.op), row.arguments
        arguments.pop("backend", None)
        return lambda x: theirs(x, **arguments)
    if row.op == "grid_sample":
        options: dict[str, Any] = {"mode": "bilinear", "padding_mode": "zeros", "align_corners": False} | row.arguments
        return lambda x, grid: F.grid_sample(x.to(grid.dtype), grid, **options).to(x.dtype)  # torch refuses a mix
    if row.op == "roi_align":
        from torchvision.ops import roi_align

        return lambda x, boxes: roi_align(x.to(boxes.dtype), boxes, **row.arguments).to(x.dtype)
    return plain(row)


def plain(row: Row) -> Callable[..., Any]:
    """Our function's twin in plain torch."""
    op, attrs, *_ = call_behind(*row.on_meta())
    assert op is not None
    if row.op == "deformable_attention":
        return lambda value, *rest: op.in_plain_torch(attrs, (value, *(tensor.flatten(3, 4) for tensor in rest)))[0]
    if row.op == LOSS:
        return lambda logits, labels: op.plain(attrs, logits, labels, labels)[0]
    return lambda *inputs: op.in_plain_torch(attrs, inputs)[0]


def without_extras(row: Row) -> Callable[..., Any]:
    """`eager`, where torchvision may be missing."""
    return plain(row) if row.op == "roi_align" else eager(row)


def reference(row: Row, device: torch.device) -> Callable[..., Any]:
    """`eager`, for float64 on the CPU. There torch has another rule for nearest scaling, so the map is the GPU's."""
    if row.op != "interpolate" or not row.arguments.get("mode", "nearest").startswith("nearest"):
        return eager(row)
    size = row.workload["shape"][2:]
    places = torch.arange(math.prod(size), dtype=torch.float64, device=device).view(1, 1, *size)
    sources = eager(row)(places)[0, 0].long().cpu()
    return lambda x: x.flatten(2)[:, :, sources]


def compiled(row: Row) -> Callable[..., Any]:
    return torch.compile(eager(row), dynamic=False, fullgraph=True)


class _Bare(torch.autograd.Function):
    """cuDNN's two calls, with nothing round them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Any, forward: Any, backward: Any) -> Tensor:
        y = _empty(shape, x)
        forward(x, y)
        ctx.save_for_backward(x, y)
        ctx.backward = backward
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, y = ctx.saved_tensors
        x_grad = _empty(x.shape, x)
        ctx.backward(x, y, grad, x_grad)
        return x_grad, None, None, None


def _empty(shape: Any, like: Tensor) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, is_channels_last(like)))


def _through_bridge(call: Any) -> Callable[..., None]:
    step = call.bind(torch.cuda.current_device())
    return lambda *tensors: step(torch.cuda.current_stream().cuda_stream, [*map(Tensor.data_ptr, tensors)])


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(load(), name)(*arguments):  # found in cuDNN, which the bridge links
        raise RuntimeError(f"{name} failed with status {status}")


@functools.cache
def _handle() -> ctypes.c_void_p:
    return _create("")


def _create(kind: str) -> ctypes.c_void_p:
    made = ctypes.c_void_p()
    _call(f"cudnnCreate{kind}", ctypes.byref(made))
    return made


def _pooling(row: Row, x: Tensor, y: Tensor) -> tuple[Callable[..., None], Callable[..., None]]:
    rank, arguments = x.dim() - 2, row.arguments
    sizes = (arguments["kernel_size"], arguments.get("padding", 0), arguments.get("stride") or arguments["kernel_size"])
    mode = 0 if "max" in row.op else 1 if arguments.get("count_include_pad", True) else 2
    pooling, described = _create("PoolingDescriptor"), [_create("TensorDescriptor") for _ in range(2)]
    arrays = (int_array([size] * rank if isinstance(size, int) else size) for size in sizes)
    _call("cudnnSetPoolingNdDescriptor", pooling, mode, 1, rank, *arrays)
    for descriptor, tensor in zip(described, (x, y), strict=True):
        layout = int_array(tensor.shape), int_array(tensor.stride())
        _call("cudnnSetTensorNdDescriptor", descriptor, DATA_TYPES[x.dtype], rank + 2, *layout)
    real = ctypes.c_double if x.dtype == torch.float64 else ctypes.c_float
    one, zero = ctypes.byref(real(1)), ctypes.byref(real(0))

    def launch(name: str, *operands: tuple[int, Tensor]) -> None:
        flat = [part for side, tensor in operands for part in (described[side], ctypes.c_void_p(tensor.data_ptr()))]
        _call("cudnnSetStream", _handle(), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        _call(name, _handle(), pooling, one, *flat[:-2], zero, *flat[-2:])

    return (
        lambda x, y: launch("cudnnPoolingForward", (0, x), (1, y)),
        lambda x, y, grad, x_grad: launch("cudnnPoolingBackward", (1, y), (1, grad), (0, x), (0, x_grad)),
    )


def deformable_cuda(row: Row) -> Callable[..., Any] | None:
    """Deformable DETR's CUDA kernel, built in the `models/ops` folder of the checkout that $DEFORMABLE_DETR names."""
    if row.op != "deformable_attention" or not (checkout := os.environ.get("DEFORMABLE_DETR")):
        return None
    sys.path.append(str(Path(checkout, "models/ops").expanduser()))
    function = importlib.import_module("functions.ms_deform_attn_func").MSDeformAttnFunction
    shapes = torch.tensor(row.arguments["shapes"], device="cuda")
    starts = shapes.prod(1).cumsum(0) - shapes.prod(1)
    return lambda value, *rest: function.apply(value.float(), shapes, starts, *rest, len(value)).to(value.dtype)


def cudnn(row: Row) -> Callable[..., Any] | None:
    """cuDNN called directly: planar LRN and padding, and 2-D and 3-D pooling."""
    if "sliced" in row.variant or not re.fullmatch("local_response_norm|pad|(max|avg)_pool[23]d", row.op):
        return None
    (x,), arguments = row.inputs("cuda"), row.arguments
    y = _empty(eager(row)(x.detach().to("meta")).shape, x)
    if row.op == "local_response_norm":
        norm = arguments["size"], arguments.get("alpha", 1e-4), arguments.get("beta", 0.75), arguments.get("k", 1.0)
        if is_channels_last(x) or lrn_refusal(x, *norm):
            return None
        flat = buffers_of([x.flatten(2)] * 4)
        forward = _through_bridge(LrnCall((flat[0], None, None, flat[1]), *norm))
        backward = _through_bridge(LrnCall(flat, *norm))
    elif row.op == "pad":
        if is_channels_last(x) or arguments.keys() != {"pad"} or pad_refusal(x, y.shape):
            return None
        before = [0] * (x.dim() - len(arguments["pad"]) // 2) + arguments["pad"][::2][::-1]
        buffers = buffers_of([x, y, y, x])
        forward = _through_bridge(PadCall(buffers[0], buffers[1], before))
        backward = _through_bridge(PadCall(buffers[2], buffers[3], [-amount for amount in before]))
    else:
        floored = getattr(F, row.op)(x.detach().to("meta"), **arguments | {"ceil_mode": False})
        if floored.shape != y.shape or arguments.keys() & {"dilation", "divisor_override", "return_indices"}:
            return None
        forward, backward = _pooling(row, x, y)
    shape = y.shape
    return lambda x: _Bare.apply(x, shape, forward, backward)
