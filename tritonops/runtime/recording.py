"""Seeing which primitives a piece of code runs."""

from typing import Any, NamedTuple

from torch.utils._python_dispatch import TorchDispatchMode

from tritonops.runtime.op import OPS, Op, Tensors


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
            attrs, tensors = op.split(args)
            self.calls.append(Recorded(op, attrs, tensors))
            if self.dry:
                return op.packed(op.fake(attrs, *tensors))
        return func(*args, **(kwargs or {}))
