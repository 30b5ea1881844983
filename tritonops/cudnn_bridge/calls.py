"""cuDNN calls as steps of a plan. The plan owns their descriptors, so each signature makes them once."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tritonops.cudnn_bridge.build import load
from tritonops.runtime.buffers import Buffer
from tritonops.runtime.driver import Step

# cudnnDataType_t
DATA_TYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.int8: 3, torch.bfloat16: 9}


def int_array(values: Sequence[int]) -> Any:
    return (ctypes.c_int * len(values))(*values)


def _step(name: str, facts: Sequence[Any], device: int, buffers: Sequence[Buffer | None]) -> Step:
    describe, launch = getattr(load(), f"bridge_describe_{name}"), getattr(load(), f"bridge_{name}")
    signature = ctypes.c_void_p()
    describe(ctypes.byref(signature), *facts)

    def step(stream: int, addresses: Sequence[Any]) -> None:
        launch(signature, device, stream, *[buffer and addresses[buffer.slot] for buffer in buffers])

    weakref.finalize(step, load().bridge_free, signature).atexit = False
    return step


class LrnCall(NamedTuple):
    buffers: Sequence[Any]  # x, y, grad and the result, dense (batch, channels, pixels); forward has no y or grad
    size: int
    alpha: float
    beta: float
    k: float

    def bind(self, device: int) -> Step:
        batch, channels, pixels = self.buffers[0].shape
        facts = DATA_TYPES[self.buffers[0].dtype], int_array((batch, channels, 1, pixels)), *self[1:]
        return _step("lrn", facts, device, self.buffers)


class PadCall(NamedTuple):
    source: Buffer  # both dense
    target: Buffer
    before: Sequence[int]

    def bind(self, device: int) -> Step:
        def at_least_4d(values: Sequence[int], filler: int) -> Any:
            return int_array([filler] * (4 - len(values)) + list(values))

        shapes = at_least_4d(self.source.shape, 1), at_least_4d(self.target.shape, 1), at_least_4d(self.before, 0)
        facts = DATA_TYPES[self.source.dtype], len(shapes[0]), *shapes
        return _step("pad", facts, device, (self.source, self.target))
