"""Where our kernels run, and when torch has to see a call in place of them."""

import functools

import torch
from torch import Tensor

from tritonops.runtime import compat

LEAST_CAPABILITY = 70
# Dry runs add "meta".
kernel_device_types = {"cuda", "cpu"} if compat.INTERPRETED else {"cuda"}


@functools.cache
def capability_of(device: int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"


@compat.constant_to_dynamo
def why_not_ours(device: torch.device) -> str | None:
    if device.type not in kernel_device_types:
        return f"a {device.type} tensor"
    if device.type == "cuda" and torch.version.hip:
        return "a ROCm device"
    if device.type == "cuda" and torch.cuda.is_available() and capability_of(device.index) < LEAST_CAPABILITY:
        return f"a GPU below sm_{LEAST_CAPABILITY}"
    return None


def is_ours(tensor: Tensor) -> bool:
    return why_not_ours(tensor.device) is None


@compat.constant_to_dynamo  # which also keeps torch 2.11's Dynamo from taking is_exporting() for True
def why_plain_torch(device: torch.device) -> str | None:
    """Why a call on this device has to be made of torch's own ops."""
    if torch.jit.is_tracing():  # it would bake our ops' sizes in
        return "torch.jit.trace"
    return "ONNX export" if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export() else why_not_ours(device)


def autocasts(tensor: Tensor) -> bool:
    return tensor.device.type != "meta" and is_ours(tensor) and torch.is_autocast_enabled(tensor.device.type)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values are simply its memory."""
    try:
        return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_neg() and tensor.data_ptr() != 0
    except RuntimeError:  # it has no storage
        return False


def may_skip_dispatcher(tensors: tuple[Tensor, ...]) -> bool:
    """Whether no subclass, tracer, dispatch mode or torch.func transform has to see a call on these."""
    watched = compat.dispatch_mode_count() or compat.inside_torch_func() or compat.traces_before_dispatch()
    return not (watched or torch.jit.is_tracing()) and all(map(is_plain, tensors))
