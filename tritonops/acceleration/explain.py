"""`explain`."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tritonops import functional
from tritonops.acceleration import attention
from tritonops.acceleration.inductor import FORWARD_FUSES, why_inductor
from tritonops.acceleration.substitutes import NAMES
from tritonops.ops.arguments import ArgumentError
from tritonops.runtime import compat
from tritonops.runtime.call import Call, perform_intercepted
from tritonops.runtime.recording import intercepting


class Row(NamedTuple):
    call: str
    input: str
    output: str
    route: str
    why: str
    compiled: str  # the route of an accelerated model's call under torch.compile


class Explanation(str):
    """A table to print; `rows` holds it as data."""

    rows: list[Row]

    def __repr__(self) -> str:
        return str(self)


class _Direct(TorchFunctionMode):
    """Makes each of torch's calls a direct one, which a Recorder can see."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (name := NAMES.get(func)) is None:
            return func(*args, **kwargs)
        try:
            return getattr(functional, name)(*args, **kwargs)
        except ArgumentError as error:
            refused = Call(None, compose=lambda _: func(*args, **kwargs), route="torch", reason=str(error))
            return perform_intercepted(getattr(functional, name), refused, (compat.tensors_in((args, kwargs))[0],))


def rehearse(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Runs any model on our ops, and leaves its buffers and the random number generators as they were."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    devices = {t.device for t in (*model.parameters(), *inputs) if isinstance(t, Tensor) and t.is_cuda}
    with contextlib.ExitStack() as undo:
        for module in filter(attention.fuse, model.modules()):
            undo.callback(attention.unfuse, module)
        undo.enter_context(torch.random.fork_rng(devices))
        undo.enter_context(_Direct())
        return torch.func.functional_call(model, buffers, inputs, keywords)


def _describe(tensor: Any) -> str:
    return f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"


def explain(model: nn.Module, *inputs: Any, **keywords: Any) -> Explanation:
    """Runs the model once, as accelerated, and lists each call with its shapes, its route and why.

    The model's buffers and the random number generators are left as they were.
    """
    from tabulate import tabulate

    rows = []

    def listed(check: Any, call: Call, tensors: tuple[Tensor, ...]) -> Any:
        result, name = call.perform(*tensors), check.__name__.removeprefix("check_")
        why = call.reason or ("cuDNN serves this call" if call.route == "cudnn" else "we have a kernel for it")
        left = None if call.route == "torch" else why_inductor(name, call, tensors)
        compiled = f"Inductor: {left}{', and its backward is ours' * (left == FORWARD_FUSES)}" if left else call.route
        rows.append(
            Row(name, _describe(tensors[0]), _describe(compat.tensors_in(result)[0]), call.route, why, compiled)
        )
        return result

    with intercepting(listed):
        rehearse(model, inputs, keywords)
    for path, module in model.named_modules():
        if "_unfused" not in vars(type(module)) and (reason := attention.why_left(module)):
            rows.append(Row("deformable_attention", "", "", "torch", f"{path} keeps its own, since {reason}", "torch"))
    explanation = Explanation(tabulate(rows, (*Row._fields[:-1], "under torch.compile")))
    explanation.rows = rows
    return explanation
