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
from typing import Any, NamedTuple

import torch

Step = Callable[[int, Sequence[Any]], None]  # takes a stream and the plan's addresses

_MOST_SHARED = 8  # a kernel's attribute, by default 48 KB
_NON_BLOCKING, _UNTIMED = 1, 2  # a stream's flag, and an event's
_SCRATCH = c_void_p()  # Triton ends a kernel's parameters with two scratch buffers, which ours do not use
# Programmatic stream serialisation: the launch may overlap the end of the kernel before it.
_EARLY = ctypes.create_string_buffer(struct.pack("i4xi60x", 6, 1))


class Kernel(NamedTuple):
    function: c_void_p
    threads: int
    shared: int  # bytes
    awaits_inputs: bool


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        _fail(name, status)


def _fail(name: str, status: int) -> None:
    _driver().cuGetErrorString(status, byref(message := ctypes.c_char_p()))
    raise RuntimeError(f"CUDA error in {name}: {(message.value or b'unknown').decode()}")


def _create(name: str, *arguments: Any) -> c_void_p:
    _call(name, byref(handle := c_void_p()), *arguments)
    return handle


def _ensure_context() -> None:
    """A thread has none until its first call of CUDA's runtime, which we go round."""
    if not _create("cuCtxGetCurrent"):
        _call("cuCtxSetCurrent", _create("cuDevicePrimaryCtxRetain", torch.cuda.current_device()))


def load(compiled: Any) -> Kernel:
    """Onto the current device."""
    facts, version = compiled.metadata, ctypes.c_int()
    _call("cuDriverGetVersion", byref(version))
    _ensure_context()
    function = _create("cuModuleGetFunction", _create("cuModuleLoadData", compiled.kernel), facts.name.encode())
    _call("cuFuncSetAttribute", function, _MOST_SHARED, facts.shared)
    # Graphs can hold an early launch from CUDA 12.3 on.
    return Kernel(function, 32 * facts.num_warps, facts.shared, facts.target.arch >= 90 and version.value >= 12030)


class _Frame(threading.local):
    """Each thread's own CUlaunchConfig, with the pointer parameters behind it."""

    def __init__(self, function: c_void_p, shape: Sequence[int], pointers: int, numbers: Sequence[Any]) -> None:
        _ensure_context()
        memory = ctypes.create_string_buffer(struct.pack(f"7I{28 + 8 * pointers}x", *shape))
        places = [ctypes.addressof(memory) + 56 + 8 * i for i in range(pointers)]
        places += map(ctypes.addressof, (*numbers, _SCRATCH, _SCRATCH))
        self.parts = memoryview(memory), (byref(memory), function, byref((c_void_p * len(places))(*places)), None)


def launcher(kernel: Kernel, grid: Sequence[int], slots: Sequence[int], numbers: Sequence[Any]) -> Step:
    """The kernel takes the addresses in `slots` (two or more), and then `numbers`, which are ctypes values."""
    frame = _Frame(kernel.function, (*grid, 1, kernel.threads, 1, 1, kernel.shared), len(slots), numbers)
    fill, pick = struct.Struct(f"3Q{len(slots)}Q").pack_into, operator.itemgetter(*slots)
    launch, attribute, attributes = _driver().cuLaunchKernelEx, ctypes.addressof(_EARLY), int(kernel.awaits_inputs)

    def step(stream: int, addresses: Sequence[int]) -> None:
        memory, arguments = frame.parts
        fill(memory, 32, stream, attribute, attributes, *pick(addresses))
        if status := launch(*arguments):
            _fail("cuLaunchKernelEx", status)

    return step


@functools.cache
def _side_stream(device: int, stream: int) -> tuple[Any, ...]:
    """One for each stream, since it joins that stream's graph capture. torch's would be shared."""
    return _create("cuStreamCreate", _NON_BLOCKING), *(_create("cuEventCreate", _UNTIMED) for _ in range(2))


def side_by_side(main: Step, other: Step, device: int) -> Step:
    """Runs two steps at once. Later work waits for both."""

    def step(stream: int, addresses: Sequence[int]) -> None:
        _ensure_context()
        side, forked, joined = _side_stream(device, stream)
        _call("cuEventRecord", forked, c_void_p(stream))
        main(stream, addresses)
        _call("cuStreamWaitEvent", side, forked, 0)
        other(side.value, addresses)
        _call("cuEventRecord", joined, side)
        _call("cuStreamWaitEvent", c_void_p(stream), joined, 0)

    return step
