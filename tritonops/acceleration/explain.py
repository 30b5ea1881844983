"""`explain`."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from tritonops.acceleration.inductor import why_inductor
from tritonops.acceleration.scope import rehearse
from tritonops.runtime.dispatch import Call
from tritonops.runtime.recording import watching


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


def _describe(tensor: Any) -> str:
    return f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"


def explain(model: nn.Module, *inputs: Any, **keywords: Any) -> Explanation:
    """Runs the model once, as accelerated, and lists each call with its shapes, its route and why.

    The model's buffers and the random number generators are left as they were.
    """
    from tabulate import tabulate

    rows = []

    def watch(name: str, call: Call, tensors: tuple[Tensor, ...], result: Any) -> None:
        result = result[0] if isinstance(result, tuple) else result
        why = call.reason or ("cuDNN serves this call" if call.route == "cudnn" else "we have a kernel for it")
        left = None if call.route == "torch" else why_inductor(name, tensors, call.attrs)
        compiled = f"Inductor: {left}" if left else call.route
        rows.append(Row(name, _describe(tensors[0]), _describe(result), call.route, why, compiled))

    with watching(watch):
        rehearse(model, inputs, keywords)
    explanation = Explanation(tabulate(rows, (*Row._fields[:-1], "under torch.compile")))
    explanation.rows = rows
    return explanation
