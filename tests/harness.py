"""NaN-filled outputs, a log of what really ran, and the comparison with float64."""

import dataclasses
import operator
import os
import subprocess
import sys
from pathlib import Path

import torch
import triton.language as tl

from tritonops.cudnn_bridge.calls import LrnCall, PadCall
from tritonops.runtime import op, plan
from tritonops.runtime.launch import Launch

ROOT = Path(__file__).parent.parent
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# (relative, absolute as a share of the largest value). 16-bit results are rounded once, from fp32.
TOLERANCES = {
    torch.float16: (1e-3, 2e-5),
    torch.bfloat16: (8e-3, 2e-5),
    torch.float32: (1e-5, 2e-5),
    torch.float64: (1e-11, 1e-11),
}

launched = []  # kernel names, and "LrnCall" or "PadCall" for cuDNN


def _logging(bind):
    def logged_bind(self, device):
        step, name = bind(self, device), self.source.name if isinstance(self, Launch) else type(self).__name__

        def logged_step(*arguments):
            launched.append(name)
            step(*arguments)

        return logged_step

    return logged_bind


def install():
    if not os.environ.get("TRITONOPS_TEST_UNFILLED"):  # initcheck has to see unwritten memory
        op.allocator = plan.poisoning_allocator
    for kind in (Launch, LrnCall, PadCall):
        kind.bind = _logging(kind.bind)
    if not ON_GPU:
        _hasten_interpreter()


def _hasten_interpreter():
    """It patches the whole language again for each helper call; once per module and launch is enough."""
    from triton.runtime import interpreter

    patch, patched = interpreter._patch_lang, {}

    def patch_once(function):
        if function.__name__.endswith("_kernel"):
            patched.clear()
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    interpreter._patch_lang = patch_once
    # Half of its time goes to overflow tests whose results only a debug build reads.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # Much of the rest goes to building the same few tile types again.
    build, built = tl.block_type.__init__, {}

    def build_once(self, element_ty, shape):
        if (key := (element_ty.name, *map(operator.index, shape))) not in built:
            build(self, element_ty, shape)
            built[key] = dict(vars(self))
        vars(self).update(built[key])

    tl.block_type.__init__ = build_once


def laid_out(tensor, layout):
    """The same values in other strides."""
    if layout == "channels_last" and tensor.dim() > 2:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "transposed" and tensor.dim() > 1:
        return tensor.transpose(-1, -2).contiguous().transpose(-1, -2)
    if layout in ("sliced", "strided"):
        step = 1 + (layout == "strided")
        room = tensor.new_full([step * length + 2 for length in tensor.shape], 99)
        return room[tuple(slice(1, 1 + step * length, step) for length in tensor.shape)].copy_(tensor)
    if layout == "unaligned":
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    return tensor.contiguous()


def randn(*shape, dtype=torch.float32, layout="planar"):
    return laid_out(torch.randn(shape, dtype=torch.float64).to(dtype).to(DEVICE), layout)


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def exact(value):
    return value.detach().cpu().double().contiguous()


def assert_near(result, expected, rounded_inputs=False):
    """With `rounded_inputs` the result was computed from a saved, already rounded one."""
    relative, share = TOLERANCES[result.dtype]
    largest = expected.detach().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    absolute = max(share, relative * rounded_inputs) * largest
    torch.testing.assert_close(exact(result), exact(expected), rtol=relative, atol=absolute, equal_nan=True)


def assert_same_bits(result, expected):
    result, expected = result.detach().cpu(), expected.detach().cpu().to(result.dtype)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    if result.is_floating_point():
        assert torch.equal(result.signbit() & ~result.isnan(), expected.signbit() & ~expected.isnan())


def compare(ours, reference, *inputs, grad_layout="planar", bit_exact=False, rounded_inputs=False, ignore=None):
    """Values and gradients against float64 on the CPU, with proof that our kernels ran both ways.

    `ignore` marks outputs where fp32 may rightly differ; they get no gradient.
    """
    inputs = [value.detach().requires_grad_() for value in inputs]
    doubles = [exact(value).requires_grad_() for value in inputs]
    expected = reference(*doubles)
    launched.clear()
    result = ours(*inputs)
    forward_launches = len(launched)
    assert forward_launches and result.dtype == inputs[0].dtype
    grad = torch.randn(expected.shape).to(result.dtype).to(DEVICE)
    if ignore is not None:
        result, expected = result.masked_fill(ignore.to(DEVICE), 0), expected.masked_fill(ignore, 0)
    (assert_same_bits if bit_exact else assert_near)(result, expected)
    grad = grad.flatten()[0].expand(grad.shape) if grad_layout == "broadcast" else laid_out(grad, grad_layout)
    gradients = torch.autograd.grad(result, inputs, grad)
    assert len(launched) > forward_launches
    for gradient, wanted in zip(gradients, torch.autograd.grad(expected, doubles, exact(grad)), strict=True):
        assert_near(gradient, wanted, rounded_inputs)
    return result


def python(code, *arguments, interpret=not ON_GPU, timeout=600, **environment):
    """Runs code in a fresh process, and returns what it printed."""
    done = start_python(code, *arguments, interpret=interpret, **environment)
    output = done.communicate(timeout=timeout)[0]
    assert done.returncode == 0, output
    return output


def start_python(code, *arguments, interpret=not ON_GPU, **environment):
    settings = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "PYTHONPATH": str(ROOT)}
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=settings | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
