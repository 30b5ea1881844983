"""Seeing which primitives and routes a piece of code runs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils._python_dispatch import TorchDispatchMode

from tritonops.runtime.dispatch import Call, watcher
from tritonops.runtime.library import OPS, packed, unpacked
from tritonops.runtime.op import Op, Tensors


class Recorded(NamedTuple):
    op: Op
    attrs: Any
    tensors: Tensors


class Recorder(TorchDispatchMode):
    """Lists our primitives as they run, backward included. If `dry`, they return without running."""

    def __init__(self, dry: bool = False) -> None:
        super().__init__()
        self.dry = dry
        self.calls: list[Recorded] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would import Dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (op := OPS.get(func)) is not None:
            attrs, tensors = unpacked(op, args)
            self.calls.append(Recorded(op, attrs, tensors))
            if self.dry:
                return packed(op.fake(attrs, tensors))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def watching(watch: Callable[..., None], dry: bool = False) -> Iterator[None]:
    """Has `watch(name, Call, tensors, result)` hear of each call of a public function."""
    token = watcher.set(watch)
    try:
        with Recorder(dry):
            yield
    finally:
        watcher.reset(token)


def call_behind(function: Callable[..., Any], inputs: Tensors) -> Call:
    """How a public function routes these inputs."""
    calls = []
    with watching(lambda _name, call, *_: calls.append(call), dry=True):
        function(*inputs)
    return calls[0]
