"""A launch in Triton's interpreter, with the argument types that the compiled kernel would have."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

_splat = interpreter_builder.create_splat


def _splat_keeping_bools(shape: Any, scalar: Any) -> Any:
    """The interpreter gives a scalar comparison its operands' type, which 3.9 then refuses as a mask."""
    return _splat(shape, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)


interpreter_builder.create_splat = _splat_keeping_bools


def _typed(kind: Any, value: Any) -> Any:
    if isinstance(kind, tuple):
        return tuple(map(_typed, kind, value))
    if kind == "constexpr":
        return tl.constexpr(value) if isinstance(value, int) else value
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(TensorHandle(np.array([value], f"{kind[0]}{dtype.itemsize}"), dtype), dtype)


def interpret(kernel: Any, grid: Any, tensors: Sequence[Any], types: Any, values: Any, spec: Any) -> None:
    with np.errstate(all="ignore"):
        kernel[grid](*tensors, *_typed(types, values), spec)
