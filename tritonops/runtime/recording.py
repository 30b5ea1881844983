"""Seeing which primitives and routes a piece of code runs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tritonops.runtime import compat, devices
from tritonops.runtime.call import Call, interceptor
from tritonops.runtime.library import OPS, attrs_of, fake, packed
from tritonops.runtime.op import Op, Tensors


class Recorded(NamedTuple):
    op: Op
    attrs: Any
    tensors: Tensors


class Recorder(compat.DispatchMode):
    """Lists our primitives as they run, backward included. If `dry`, they return without running."""

    def __init__(self, dry: bool = False) -> None:
        super().__init__()
        self.dry = dry
        self.calls: list[Recorded] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (op := OPS.get(func)) is not None:
            tensors, arguments = args[: len(op.inputs)], args[len(op.inputs) :]
            self.calls.append(Recorded(op, attrs_of(op, arguments), tensors))
            if self.dry:
                return packed(fake(op, arguments, tensors))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def meta_as_gpu() -> Iterator[None]:
    """Calls on meta tensors take the routes that they would take on a GPU."""
    devices.kernel_device_types.add("meta")
    try:
        yield
    finally:
        devices.kernel_device_types.discard("meta")


@contextlib.contextmanager
def intercepting(perform: Callable[..., Any]) -> Iterator[None]:
    """Has `perform(check, Call, tensors)` make each call of a public function."""
    token = interceptor.set(perform)
    try:
        with Recorder():
            yield
    finally:
        interceptor.reset(token)


def call_behind(function: Callable[..., Any], inputs: Tensors) -> Call:
    """How a public function routes these inputs."""
    calls: list[Call] = []
    with intercepting(lambda _check, call, _tensors: calls.append(call)):
        function(*inputs)
    return calls[0]
