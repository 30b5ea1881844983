"""Loading and launching binaries through CUDA's driver.

Triton's own launcher changes its interface between releases, parses every argument on every call,
and needs a C compiler. Here a launch's numbers are laid out once, and a call fills in its addresses.
"""

import ctypes
import functools
import operator
import re
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_void_p
from typing import Any, NamedTuple

Step = Callable[[int, Sequence[Any]], None]  # takes a stream and the plan's addresses

_MOST_SHARED = 8  # a kernel's attribute, by default 48 KB
_NON_BLOCKING, _UNTIMED = 1, 2  # a stream's flag, and an event's
_SCRATCH = c_void_p()  # Triton ends a kernel's parameters with scratch buffers, which ours do not use
# Programmatic stream serialisation: the launch may overlap the end of the kernel before it.
_EARLY = ctypes.create_string_buffer(struct.pack("i4xi60x", 6, 1))


class Binary(NamedTuple):
    """A compiled kernel, free of the Triton that made it."""

    name: str
    code: bytes
    capability: int
    threads: int
    shared: int  # bytes
    parameters: tuple[int, ...]  # the bytes of each number, and 0 for each pointer

    @classmethod
    def of(cls, compiled: Any) -> "Binary":
        needs, declared = compiled.metadata, compiled.asm["ptx"].split(".entry")[1].split(")")[0]
        if needs.global_scratch_size or needs.profile_scratch_size:
            raise RuntimeError(f"{needs.name} was compiled to need scratch memory, which our launcher does not give")
        found = re.findall(r"\.param \.[a-z](\d+)( \.ptr)?", declared)
        parameters = tuple(0 if pointer else int(bits) // 8 for bits, pointer in found)
        return cls(needs.name, compiled.kernel, needs.target.arch, 32 * needs.num_warps, needs.shared, parameters)

    def with_scratch(self, pointers: int, numbers: Sequence[Any]) -> list[Any]:
        """What follows the pointers. The driver cannot tell if that is not what the kernel takes, so we check."""
        ours = (0,) * pointers + tuple(map(ctypes.sizeof, numbers))
        if self.parameters[: len(ours)] != ours or any(self.parameters[len(ours) :]):
            raise RuntimeError(f"{self.name} takes parameters of {self.parameters} bytes, and we would pass {ours}")
        return [*numbers, *[_SCRATCH] * (len(self.parameters) - len(ours))]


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


def ensure_context(device: int) -> None:
    """We go round CUDA's runtime, so this thread's context may be missing, or another GPU's than torch reports."""
    _driver().cuCtxGetCurrent(byref(context := c_void_p()))  # first, since a sanitizer reports any call that fails
    if not context or _driver().cuCtxGetDevice(byref(current := ctypes.c_int())) or current.value != device:
        _call("cuCtxSetCurrent", _create("cuDevicePrimaryCtxRetain", device))


@functools.cache  # unbounded, since a CUDA graph may still hold an old kernel
def _load(binary: Binary, device: int) -> tuple[c_void_p, bool]:
    """(the function, whether its launch may overlap the end of the kernel before it)."""
    _call("cuDriverGetVersion", byref(version := ctypes.c_int()))
    ensure_context(device)
    function = _create("cuModuleGetFunction", _create("cuModuleLoadData", binary.code), binary.name.encode())
    _call("cuFuncSetAttribute", function, _MOST_SHARED, binary.shared)
    return function, binary.capability >= 90 and version.value >= 12030  # graphs can hold such a launch from CUDA 12.3


class _Frame(threading.local):
    """Each thread's own CUlaunchConfig, with the pointer parameters behind it."""

    def __init__(self, function: c_void_p, device: int, shape: Sequence[int], pointers: int, rest: list[Any]) -> None:
        ensure_context(device)
        memory = ctypes.create_string_buffer(struct.pack(f"7I{28 + 8 * pointers}x", *shape))
        places = [ctypes.addressof(memory) + 56 + 8 * i for i in range(pointers)] + [*map(ctypes.addressof, rest)]
        self.parts = memoryview(memory), (byref(memory), function, byref((c_void_p * len(places))(*places)), None)


def launcher(binary: Binary, device: int, grid: Sequence[int], slots: Sequence[int], numbers: Sequence[Any]) -> Step:
    """The kernel takes the addresses in `slots`, and then `numbers`, which are ctypes values."""
    rest, (function, overlaps) = binary.with_scratch(len(slots), numbers), _load(binary, device)
    frame = _Frame(function, device, (*grid, 1, binary.threads, 1, 1, binary.shared), len(slots), rest)
    fill = struct.Struct(f"3Q{len(slots)}Q").pack_into
    pick = operator.itemgetter(*slots) if len(slots) > 1 else operator.itemgetter(slice(slots[0], slots[0] + 1))
    launch, attribute = _driver().cuLaunchKernelEx, ctypes.addressof(_EARLY)

    def step(stream: int, addresses: Sequence[int]) -> None:
        memory, arguments = frame.parts
        fill(memory, 32, stream, attribute, overlaps, *pick(addresses))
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
        ensure_context(device)
        side, forked, joined = _side_stream(device, stream)
        _call("cuEventRecord", forked, c_void_p(stream))
        main(stream, addresses)
        _call("cuStreamWaitEvent", side, forked, 0)
        other(side.value, addresses)
        _call("cuEventRecord", joined, side)
        _call("cuStreamWaitEvent", c_void_p(stream), joined, 0)

    return step
