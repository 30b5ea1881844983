"""One kernel launch, settled ahead of time down to the compiled binary.

We state each argument's type and alignment ourselves. Triton's own rule specialises on every size
that happens to be 1 or a multiple of 16, which would compile anew for most new shapes.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib
from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from tritonops.runtime import compat, driver
from tritonops.runtime.buffers import VECTOR_BYTES, Buffer
from tritonops.runtime.devices import capability_of
from tritonops.runtime.folders import make_triton_cache_writable

# Offsets are 32-bit below this, which leaves them room for halos and masked lanes.
WIDE_FROM = 2**30

_TYPES = {
    torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64",
    torch.uint8: "u8", torch.int8: "i8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64",
}  # fmt: skip
_NUMBERS = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float, "fp64": ctypes.c_double}


@dataclass(frozen=True)
class Static:
    """An argument that is compiled in."""

    value: Any


@dataclass(frozen=True)
class Multiple:
    """An integer that the compiler may take to be a multiple of `of`."""

    value: int
    of: int


@dataclass(frozen=True)
class Divisor:
    """An integer to divide by; `engines.indexing.divide` reads it."""

    value: int


@dataclass(frozen=True)
class Bits:
    """Any element, as a 64-bit integer."""

    value: int


def strides_for(buffer: Buffer | None, width: int) -> tuple[Any, ...] | None:
    """Strides with the hints that make `width` elements of a row one access, where they hold."""
    if buffer is None:
        return None
    if buffer.vector < min(width, VECTOR_BYTES // buffer.dtype.itemsize):
        return buffer.strides
    of = min(width, buffer.vector)
    return (
        *(Multiple(stride * (size > 1), of) for size, stride in zip(buffer.shape[:-1], buffer.strides, strict=False)),
        Static(1),
    )


class _Traced:
    """A spec as Triton's tracer needs it: every part is a constexpr, with a short stable name."""

    def __init__(self, spec: Any) -> None:
        self._name = type(spec).__name__ + hashlib.sha256(repr(spec).encode()).hexdigest()[:32]
        vars(self).update((field, tl.constexpr(_traced(value))) for field, value in vars(spec).items())

    def __repr__(self) -> str:
        return self._name


def _traced(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(tl.constexpr(_traced(item)) for item in value)
    return _Traced(value) if is_dataclass(value) else value


class Source(NamedTuple):
    """All that decides a kernel's binary. It pickles, so that other processes can compile it."""

    module: str
    name: str
    types: tuple[Any, ...]
    constants: tuple[tuple[tuple[int, ...], Any], ...]
    divisibility: tuple[tuple[tuple[int, ...], int], ...]
    num_warps: int
    registers: int | None = None  # per thread; by default the assembler saves them, for more resident warps

    def compile(self, capability: int) -> CompiledKernel:
        make_triton_cache_writable()
        kernel = getattr(importlib.import_module(self.module), self.name)
        signature = dict(zip(kernel.arg_names, self.types, strict=True))
        attrs = {path: [["tt.divisibility", of]] for path, of in self.divisibility}
        # Innermost first: Triton 3.6 freezes a tuple's type when it sets one of its items.
        constants = {path: _traced(value) for path, value in sorted(self.constants, key=lambda item: -len(item[0]))}
        source = ASTSource(kernel, signature, constants, attrs)
        # Fused multiply-adds are the default until Triton 3.10, and 3.9 warns unless asked for them.
        options = {"num_warps": self.num_warps, "maxnreg": self.registers, "num_stages": 1, "enable_fp_fusion": True}
        with contextlib.ExitStack() as settings:
            if triton.knobs.compilation.store_binary_only:  # we read the parameters from the PTX
                settings.enter_context(triton.knobs.compilation.scope())
                triton.knobs.compilation.store_binary_only = False
            return triton.compile(source, GPUTarget("cuda", capability, 32), options)


@functools.cache
def binary_for(source: Source, capability: int) -> driver.Binary:
    return driver.Binary.of(source.compile(capability))


def _like(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A kernel reads a NamedTuple by its fields' names."""
    return original._make(items) if hasattr(original, "_make") else tuple(items)


class Launch:
    """`kernel(*buffers, *arguments, has_next, spec)` on `programs` programs."""

    def __init__(
        self,
        kernel: Any,
        programs: int | tuple[int, int],
        num_warps: int,
        buffers: Sequence[Buffer | None],
        arguments: tuple[Any, ...],
        spec: Any,
        reach: int = 0,  # the largest number that the kernel computes, where it passes the offsets
        registers: int | None = None,
    ) -> None:
        self.kernel, self.buffers, self.spec = kernel, buffers, spec
        self.has_next = False  # the plan's next step is a launch too
        self.grid = (programs, 1) if isinstance(programs, int) else programs
        present = [buffer for buffer in buffers if buffer is not None]
        self._integer = "i64" if max(reach, *(buffer.span for buffer in present)) >= WIDE_FROM else "i32"
        self._real = "fp64" if any(buffer.dtype == torch.float64 for buffer in present) else "fp32"
        self._constants: list[tuple[tuple[int, ...], Any]] = []
        self._divisibility: list[tuple[tuple[int, ...], int]] = []
        self._numbers: list[Any] = []  # in the binary's order; the last stands for `has_next`
        types = self._describe((*buffers, *arguments, 0, Static(spec)), ())
        function, hints = kernel.fn, (tuple(self._constants), tuple(self._divisibility))
        self.source = Source(function.__module__, function.__name__, types, *hints, num_warps, registers)

    def _number(self, kind: str, value: Any) -> str:
        self._numbers.append(_NUMBERS[kind](value))
        return kind

    def _describe(self, argument: Any, path: tuple[int, ...]) -> Any:
        """Triton's type for it. Its value goes to the numbers or to the constants."""
        match argument:
            case int():
                return self._number(self._integer, argument)
            case Buffer():
                if argument.aligned:
                    self._divisibility.append((path, VECTOR_BYTES))
                return "*" + _TYPES[argument.dtype]
            case tuple():
                return _like(argument, [self._describe(part, (*path, i)) for i, part in enumerate(argument)])
            case Multiple(value, of):
                assert value % of == 0
                self._divisibility.append((path, of))
                return self._number(self._integer, value)
            case Divisor(value):
                shift = (value - 1).bit_length()
                multiplier = -(-(1 << (31 + shift)) // value) - (1 << 32)  # as an int32's bits
                return tuple([self._number(self._integer, part) for part in (value, multiplier, shift)])
            case Bits(value):
                return self._number("i64", value)
            case float():
                return self._number(self._real, argument)
        self._constants.append((path, argument.value if isinstance(argument, Static) else argument))
        return "constexpr"

    def parameters(self) -> tuple[list[int], list[Any]]:
        """What the binary takes: (the slots of its pointers, its numbers)."""
        numbers = [*self._numbers[:-1], _NUMBERS[self._integer](self.has_next)]
        return [buffer.slot for buffer in self.buffers if buffer], numbers

    def bind(self, device: int) -> driver.Step:
        if compat.INTERPRETED:
            return self._interpret
        return driver.launcher(binary_for(self.source, capability_of(device)), device, self.grid, *self.parameters())

    def _interpret(self, _stream: int, tensors: Sequence[Any]) -> None:
        """With the very numbers and types that the compiled kernel would get."""
        numbers, constants = iter(self.parameters()[1]), dict(self._constants)

        def typed(kind: Any, path: tuple[int, ...]) -> Any:
            if isinstance(kind, tuple):
                return _like(kind, [typed(part, (*path, i)) for i, part in enumerate(kind)])
            if kind == "constexpr":
                return tl.constexpr(constants[path]) if isinstance(constants[path], int) else constants[path]
            return scalar(next(numbers).value, kind)

        pointers = [buffer and tensors[buffer.slot].detach().view(buffer.dtype) for buffer in self.buffers]
        kinds = list(enumerate(self.source.types))[len(pointers) : -1]
        with compat.interpreter_scalars() as scalar, np.errstate(all="ignore"):
            self.kernel[self.grid](*pointers, *(typed(kind, (i,)) for i, kind in kinds), self.spec)
