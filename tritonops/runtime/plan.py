"""A plan is all that one call does, decided from shapes alone: its allocations and its launches."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import triton
from torch import Tensor

from tritonops.runtime import tables
from tritonops.runtime.buffers import Buffer, Layout, dense_strides
from tritonops.runtime.compat import (
    INTERPRETED,
    current_device,
    current_stream,
    empty_on_gpu,
    is_profiling,
    profiler_row,
)
from tritonops.runtime.driver import Step, ensure_context, side_by_side
from tritonops.runtime.launch import Launch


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
    return empty_on_gpu


def poisoning_allocator(device: torch.device) -> Callable[..., Tensor]:
    """Fills with NaN, or an unlikely integer, so that a check sees what a kernel left unwritten."""

    def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return tensor.fill_(torch.nan if dtype.is_floating_point else 101)

    return empty


class Plan:
    def __init__(
        self, name: str, inputs: Sequence[Buffer], results: Sequence[Layout], tuned: Mapping[Any, Any]
    ) -> None:
        self.name, self.inputs = name, tuple(inputs)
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
            if self.steps and isinstance(self.steps[-1], Launch):
                self.steps[-1].has_next = True
            self.steps.append(Launch(kernel, programs, num_warps, *arguments, **options))

    def overlap_next_two(self) -> None:
        """Lets the next two steps run at once."""
        self._overlapped.insert(0, len(self.steps))

    def bind(self, device: torch.device, empty: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
        """Compiles the plan into a function from its inputs to its outputs."""
        name, index, allocations, zeroed = self.name, device.index, self._allocations, self._zeroed
        steps = [step.bind(index) for step in self.steps]
        for first in () if INTERPRETED else self._overlapped:
            steps[first : first + 2] = [side_by_side(steps[first], steps[first + 1], index)]
        outputs = slice(len(self.inputs), len(self.inputs) + len(self.outputs))
        several_gpus, address = not INTERPRETED and torch.cuda.device_count() > 1, Tensor.data_ptr

        def run(*inputs: Tensor, is_set_up: bool = False) -> list[Tensor]:
            if (is_profiling() or (several_gpus and current_device() != index)) and not is_set_up:
                with profiler_row(name), torch.cuda.device(-1 if INTERPRETED else index):
                    return run(*inputs, is_set_up=True)
            if several_gpus:
                ensure_context(index)
            tensors = [*inputs]
            for allocation in allocations:
                tensors.append(empty(*allocation))
            for slot in zeroed:
                tensors[slot].zero_()
            stream, addresses = (0, tensors) if INTERPRETED else (current_stream(index), [*map(address, tensors)])
            for step in steps:
                step(stream, addresses)
            return tensors[outputs]

        def run_simple(x: Tensor) -> list[Tensor]:
            """`run` for one input, one output and one launch on the only GPU: a tenth less host time."""
            if is_profiling():
                return run(x)
            y = empty(*allocations[0])
            steps[0](current_stream(index), (x.data_ptr(), y.data_ptr()))
            return [y]

        is_simple = len(self.inputs) == len(allocations) == len(steps) == 1
        return run_simple if is_simple and not (INTERPRETED or several_gpus or zeroed) else run


@functools.cache
def config(num_warps: int = 4, **sizes: int) -> triton.Config:
    return triton.Config(sizes, num_warps=num_warps)
