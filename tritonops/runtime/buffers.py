"""Tensors as plans see them: everything but the data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

VECTOR_BYTES = 16
HALVES = (torch.float16, torch.bfloat16)

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_known(condition: bool) -> bool:
    """Whether `condition` holds without a guard on any symbolic size. Plans test limits again, on real sizes."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling() or isinstance(condition, torch.Tensor):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def memory_order(rank: int, channels_last: bool) -> tuple[int, ...]:
    """The axes from outermost to innermost."""
    return (0, *range(2, rank), 1) if channels_last else tuple(range(rank))


def dense_strides(shape: Sequence[int], channels_last: bool = False) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(memory_order(len(shape), channels_last)):
        strides[axis] = stride
        stride = stride * torch.sym_max(shape[axis], 1)  # type: ignore[assignment]
    return tuple(strides)


def is_channels_last_strides(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether axis 1 is the innermost in memory. Slices and broadcast batches count."""
    if len(shape) < 3 or shape[1] <= 1 or strides[1] == 0 or not all(strides[1] < stride for stride in strides[2:]):
        return False
    return not (is_known(strides[0] < strides[1]) and is_known(strides[0] > 0) and is_known(shape[0] > 1))


def is_channels_last(tensor: torch.Tensor) -> bool:
    return is_channels_last_strides(tensor.shape, tensor.stride())


def laid_out(tensor: torch.Tensor, channels_last: bool) -> torch.Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor.contiguous()


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Layout(NamedTuple):
    """A dense tensor that an operator returns."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool = False


class Buffer(NamedTuple):
    slot: int  # which of the plan's tensors this is a view of
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True  # the first element lies on a vector boundary

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """Elements from the first to the last, gaps included."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def span(self) -> int:
        """A bound on every index and offset into this buffer."""
        return max(self.numel, self.extent, *self.strides)

    @property
    def is_dense(self) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in pairs)

    @property
    def vector(self) -> int:
        """How many elements of a row one aligned load can take; 0 if rows are not contiguous."""
        if self.strides[-1] != 1 and self.shape[-1] != 1:
            return 0
        outer = (stride for size, stride in zip(self.shape[:-1], self.strides, strict=False) if size > 1)
        return math.gcd(VECTOR_BYTES // self.dtype.itemsize, self.shape[-1], *outer) if self.aligned else 1

    def permute(self, order: Sequence[int]) -> "Buffer":
        return self.view([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def in_memory_order(self, channels_last: bool) -> "Buffer":
        return self.permute(memory_order(len(self.shape), channels_last))

    def view(self, shape: Sequence[int], strides: Sequence[int]) -> "Buffer":
        return Buffer(self.slot, tuple(shape), tuple(strides), self.dtype, self.aligned)

    def as_bits(self) -> "Buffer":
        """The same memory as integers, which a kernel moves bit for bit."""
        return self._replace(dtype=_BITS[self.dtype.itemsize])

    def can_merge(self, axis: int) -> bool:
        """Whether `axis` and the next can be indexed as one."""
        outer, inner = self.shape[axis : axis + 2]
        return outer == 1 or inner == 1 or self.strides[axis] == self.strides[axis + 1] * inner

    def merge(self, axis: int) -> "Buffer":
        outer, inner = self.shape[axis : axis + 2]
        stride = self.strides[axis if inner == 1 else axis + 1]
        shape = (*self.shape[:axis], outer * inner, *self.shape[axis + 2 :])
        return self.view(shape, (*self.strides[:axis], stride, *self.strides[axis + 2 :]))


def buffers_of(tensors: Sequence[torch.Tensor]) -> list[Buffer]:
    return [
        Buffer(slot, tuple(t.shape), t.stride(), t.dtype, t.data_ptr() % VECTOR_BYTES == 0)
        for slot, t in enumerate(tensors)
    ]
