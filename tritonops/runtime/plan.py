"""A plan is all that one call does, decided from shapes alone: its allocations and its launches."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import triton
from torch import Tensor

from tritonops.runtime import tables
from tritonops.runtime.buffers import Buffer, Layout, dense_strides
from tritonops.runtime.driver import Step, side_by_side
from tritonops.runtime.launch import INTERPRETED, Launch


class Bindable(Protocol):
    def bind(self, device: int) -> Step: ...


class Choice(NamedTuple):
    """One decision of a plan that a sweep can tune."""

    key: tables.Key
    configs: Sequence[triton.Config]
    fits: Callable[[triton.Config], bool]
    chosen: triton.Config


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """(shape, strides, dtype) -> an uninitialised tensor on the current device."""
    if INTERPRETED:
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
    # Inductor's allocation call, which skips the dispatcher.
    return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined,no-any-return]


def poisoning_allocator(device: torch.device) -> Callable[..., Tensor]:
    """Fills with NaN, or an unlikely integer, so that a check sees what a kernel left unwritten."""

    def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return tensor.fill_(torch.nan if dtype.is_floating_point else 101)

    return empty


class Plan:
    def __init__(self, inputs: Sequence[Buffer], results: Sequence[Layout], tuned: Mapping[tables.Key, Any]) -> None:
        self.inputs = tuple(inputs)
        self.steps: list[Bindable] = []
        self.choices: list[Choice] = []
        self._tuned = tuned
        self._allocations: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]] = []
        self._zeroed: list[int] = []
        self._overlapped: list[int] = []
        self.outputs = tuple(self.empty(*result) for result in results)

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def empty(self, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Buffer:
        allocation = tuple(shape), dense_strides(shape, channels_last), dtype
        self._allocations.append(allocation)
        return Buffer(len(self.inputs) + len(self._allocations) - 1, *allocation)

    def zero(self, buffer: Buffer) -> Buffer:
        """Has `buffer` cleared before the first launch."""
        self._zeroed.append(buffer.slot)
        return buffer

    def choose(
        self,
        kernel: str,
        shape_class: str,
        configs: Sequence[triton.Config],
        default: triton.Config,
        fits: Callable[[triton.Config], bool] = lambda _: True,
    ) -> triton.Config:
        """The tuned config for this class of shapes if it suits this call, or else `default`."""
        key = kernel, shape_class
        chosen = default
        if (entry := self._tuned.get(key)) is not None:
            chosen = next((config for config in configs if tables.entry_of(config) == entry and fits(config)), default)
        self.choices.append(Choice(key, configs, fits, chosen))
        return chosen

    def launch(self, kernel: Any, programs: Any, num_warps: int, *arguments: Any, **options: Any) -> None:
        """`arguments` are a Launch's buffers, run-time arguments and spec."""
        if programs:
            self.steps.append(Launch(kernel, programs, num_warps, *arguments, **options))

    def overlap_next_two(self) -> None:
        """Lets the next two steps run at once."""
        self._overlapped.insert(0, len(self.steps))

    def bind(self, device: torch.device, empty: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
        """Compiles the plan into a function from its inputs to its outputs."""
        index, allocations, zeroed = device.index, self._allocations, self._zeroed
        with contextlib.nullcontext() if INTERPRETED else torch.cuda.device(index):
            steps = [step.bind(index) for step in self.steps]
        for first in () if INTERPRETED else self._overlapped:
            steps[first : first + 2] = [side_by_side(steps[first], steps[first + 1], index)]
        outputs = slice(len(self.inputs), len(self.inputs) + len(self.outputs))
        on_gpu, address = not INTERPRETED, Tensor.data_ptr
        several_gpus = on_gpu and torch.cuda.device_count() > 1
        if on_gpu:  # a CPU build of torch has neither
            current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

        def run(*inputs: Tensor) -> list[Tensor]:
            if several_gpus and current_device() != index:
                with torch.cuda.device(index):
                    return run(*inputs)
            tensors = [*inputs]
            for allocation in allocations:
                tensors.append(empty(*allocation))
            for slot in zeroed:
                tensors[slot].zero_()
            if on_gpu:
                stream, addresses = current_stream(index), [*map(address, tensors)]
            else:
                stream, addresses = 0, tensors  # type: ignore[assignment]
            for step in steps:
                step(stream, addresses)
            return tensors[outputs]

        def run_simple(x: Tensor) -> list[Tensor]:
            """`run` for one input, one output and one launch: a tenth less host time."""
            if several_gpus and current_device() != index:
                return run(x)
            y = empty(*allocations[0])
            steps[0](current_stream(index), (x.data_ptr(), y.data_ptr()))
            return [y]

        is_simple = on_gpu and not zeroed and len(self.inputs) == len(allocations) == len(steps) == 1
        return run_simple if is_simple else run


@functools.cache
def config(num_warps: int = 4, **sizes: int) -> triton.Config:
    return triton.Config(sizes, num_warps=num_warps)
