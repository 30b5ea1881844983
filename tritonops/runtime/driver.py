"""Loading and launching binaries through CUDA's driver.

Triton's own launcher changes its interface between releases, parses every argument on every call,
and needs a C compiler. Here a launch's numbers are laid out once, and a call fills in its addresses.
"""

import ctypes
import functools
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_void_p
from typing import Any

import torch

Step = Callable[[int, Sequence[Any]], None]  # takes a stream and the plan's addresses

_NO_CONTEXT = 201
_NON_BLOCKING, _UNTIMED = 1, 2  # a stream's flag, and an event's
_SCRATCH = c_void_p()  # Triton ends a kernel's parameters with two scratch buffers, which ours do not use


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    status = getattr(_driver(), name)(*arguments)
    if status == _NO_CONTEXT:  # a thread has none until its first CUDA call
        context = c_void_p()
        _driver().cuDevicePrimaryCtxRetain(byref(context), torch.cuda.current_device())
        status = _driver().cuCtxSetCurrent(context) or getattr(_driver(), name)(*arguments)
    if status:
        message = ctypes.c_char_p()
        _driver().cuGetErrorString(status, byref(message))
        raise RuntimeError(f"CUDA error in {name}: {(message.value or b'unknown').decode()}")


def _create(name: str, *arguments: Any) -> c_void_p:
    _call(name, byref(handle := c_void_p()), *arguments)
    return handle


def load(binary: bytes, name: str, device: int) -> c_void_p:
    with torch.cuda.device(device):
        return _create("cuModuleGetFunction", _create("cuModuleLoadData", binary), name.encode())


class _Frame(threading.local):
    """Each thread's own CUlaunchConfig, with the pointer parameters behind it."""

    def __init__(self, function: c_void_p, shape: Sequence[int], pointers: int, numbers: Sequence[Any]) -> None:
        memory = ctypes.create_string_buffer(struct.pack(f"7I{28 + 8 * pointers}x", *shape))
        places = [ctypes.addressof(memory) + 56 + 8 * i for i in range(pointers)]
        places += map(ctypes.addressof, (*numbers, _SCRATCH, _SCRATCH))
        self.parts = memoryview(memory), (byref(memory), function, byref((c_void_p * len(places))(*places)), None)


def launcher(
    function: c_void_p, grid: Sequence[int], threads: int, shared: int, slots: Sequence[int], numbers: Sequence[Any]
) -> Step:
    """The kernel takes the addresses in `slots` (two or more), and then `numbers`, which are ctypes values."""
    frame = _Frame(function, (*grid, 1, threads, 1, 1, shared), len(slots), numbers)
    fill, pick = struct.Struct(f"Q16x{len(slots)}Q").pack_into, operator.itemgetter(*slots)
    launch = _driver().cuLaunchKernelEx

    def step(stream: int, addresses: Sequence[int]) -> None:
        memory, arguments = frame.parts
        fill(memory, 32, stream, *pick(addresses))
        if launch(*arguments):
            _call("cuLaunchKernelEx", *arguments)

    return step


@functools.cache
def _side_stream(device: int, stream: int) -> tuple[Any, ...]:
    """One for each stream, since it joins that stream's graph capture. torch's would be shared."""
    return _create("cuStreamCreate", _NON_BLOCKING), *(_create("cuEventCreate", _UNTIMED) for _ in range(2))


def side_by_side(main: Step, other: Step, device: int) -> Step:
    """Runs two steps at once. Later work waits for both."""

    def step(stream: int, addresses: Sequence[int]) -> None:
        side, forked, joined = _side_stream(device, stream)
        _call("cuEventRecord", forked, c_void_p(stream))
        main(stream, addresses)
        _call("cuStreamWaitEvent", side, forked, 0)
        other(side.value, addresses)
        _call("cuEventRecord", joined, side)
        _call("cuStreamWaitEvent", c_void_p(stream), joined, 0)

    return step
