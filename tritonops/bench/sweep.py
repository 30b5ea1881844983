"""Autotuning: time every config that suits a call, and record the winners."""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from joblib import Parallel, delayed
from torch import Tensor
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

from tritonops.acceleration.scope import run_watched
from tritonops.bench.timing import Timer, require_gpu
from tritonops.bench.workloads import Row, copies_for, first, read_rows
from tritonops.runtime import op, signatures, tables
from tritonops.runtime.buffers import buffers_of
from tritonops.runtime.launch import Source, capability_of
from tritonops.runtime.plan import Choice, Plan, allocator, poisoning_allocator
from tritonops.runtime.recording import Recorded, Recorder

LEAST_GAIN = 0.015  # below this, or below the replays' spread, the default stays

Job = Callable[[bool], list[Recorded]]  # runs something, dry or for real, and lists its primitives


class Trial(NamedTuple):
    kernel: str
    shape_class: str
    shape: tuple[int, ...]
    config: tables.Entry
    microseconds: float
    verdict: str  # "chosen", "slower" or "wrong"
    default: bool


def _compile(source: Source, capability: int) -> None:
    source.compile(capability)  # into Triton's disk cache, where the sweep finds it


def _agrees(results: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Configs differ only in the order of their sums."""
    for result, wanted in zip(results, expected, strict=True):
        if not torch.equal(result, wanted):
            if not result.is_floating_point():
                return False
            tolerance = max(2 * torch.finfo(result.dtype).eps, 1e-4 if result.dtype == torch.float32 else 1e-10)
            typical = wanted.nan_to_num(0, 0, 0).abs().max().item()
            if not torch.allclose(result, wanted, tolerance, tolerance * typical / 8, equal_nan=True):
                return False
    return True


def _twin(tensor: Tensor) -> Tensor:
    """A copy with the same strides and alignment."""
    return tensor.new_empty(0).set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )  # type: ignore[no-any-return,call-overload]


class Sweep:
    def __init__(self, device: torch.device, table: Path | None = None, again: bool = False) -> None:
        self.device, self.gpu, self.path = device, op.gpu_name(device), Path(table or tables.user_table())
        own = tables.entries(tables.read(self.path), self.gpu)
        self.tuned = {} if again else tables.entries(tables.read(tables.SHIPPED), self.gpu) | own
        self.done = set() if again else set(own)
        self.trials: list[Trial] = []

    def _plan(self, call: Recorded, trying: dict[tables.Key, tables.Entry] | None = None) -> Plan:
        return call.op.plan(call.attrs, buffers_of(call.tensors), self.tuned | (trying or {}))

    def _rivals(self, call: Recorded, choice: Choice) -> Iterator[tuple[tables.Entry, Plan]]:
        """The config in use, then each other one that leads to different launches."""
        seen = set()
        for config in (choice.chosen, *filter(choice.fits, choice.configs)):
            plan = self._plan(call, {choice.key: tables.entry_of(config)})
            if (launches := tuple((launch.source, launch.grid) for launch in plan.launches)) not in seen:
                seen.add(launches)
                yield tables.entry_of(config), plan

    def _to_compile(self, calls: Iterable[Recorded], claimed: set[Any]) -> Iterator[Source]:
        for call in calls:
            plans = [self._plan(call)]
            for choice in plans[0].choices:
                if choice.key not in self.done and choice.key not in claimed:
                    claimed.add(choice.key)
                    plans += [plan for _, plan in self._rivals(call, choice)]
            for source in (launch.source for plan in plans for launch in plan.launches):
                if source not in claimed:
                    claimed.add(source)
                    yield source

    def _open_choice(self, call: Recorded) -> Choice | None:
        return next((choice for choice in self._plan(call).choices if choice.key not in self.done), None)

    def settle(self, call: Recorded, deadline: float = float("inf")) -> None:
        """Tunes the call's choices in turn. Plans allocate their own outputs, so the caller's stay untouched."""
        while time.monotonic() < deadline and (choice := self._open_choice(call)):
            expected = self._plan(call).bind(self.device, poisoning_allocator(self.device))(*call.tensors)
            count = copies_for(sum(tensor.untyped_storage().nbytes() for tensor in (*call.tensors, *expected)))
            sets, timer, timed = (
                [call.tensors, *([_twin(t) for t in call.tensors] for _ in range(count - 1))],
                Timer(),
                [],
            )
            for entry, plan in self._rivals(call, choice):
                right = _agrees(plan.bind(self.device, poisoning_allocator(self.device))(*call.tensors), expected)
                run = plan.bind(self.device, allocator(self.device))
                timed.append((entry, timer([functools.partial(run, *tensors) for tensors in sets]), right))
            default = timed[0]
            best = min((trial for trial in timed if trial[2]), key=lambda trial: trial[1].microseconds, default=default)
            if best[1].microseconds > default[1].microseconds * (
                1 - max(LEAST_GAIN, default[1].spread, best[1].spread)
            ):
                best = default
            for entry, timing, right in timed:
                verdict = "wrong" if not right else "chosen" if entry is best[0] else "slower"
                self.trials.append(
                    Trial(
                        *choice.key,
                        tuple(call.tensors[0].shape),
                        entry,
                        timing.microseconds,
                        verdict,
                        entry is default[0],
                    )
                )
            self.tuned[choice.key] = best[0]
            self.done.add(choice.key)
            tables.record(self.path, self.gpu, choice.key, best[0])
            signatures.forget_tuning()

    def run(self, jobs: Sequence[Job], budget: float | None = None) -> list[Trial]:
        """Other processes compile ahead while this one times."""
        deadline, claimed, capability = (
            time.monotonic() + (float("inf") if budget is None else budget),
            set[Any](),
            capability_of(self.device.index),
        )
        needs = [list(self._to_compile(job(True), claimed)) for job in jobs]
        compiler = Parallel(n_jobs=-2, return_as="generator", pre_dispatch="all", batch_size=1)
        compiled = compiler(delayed(_compile)(source, capability) for need in needs for source in need)
        with warnings.catch_warnings(), contextlib.closing(compiled):
            warnings.filterwarnings("ignore", module="joblib")  # of the work that an early stop leaves
            for job, need in tqdm(list(zip(jobs, needs, strict=True)), "tuning", unit="job", mininterval=1):
                if (
                    not all(time.monotonic() < deadline and next(compiled) is None for _ in need)
                    or time.monotonic() >= deadline
                ):
                    tqdm.write("The time budget is spent. Run the sweep again to go on from here.")
                    break
                for call in job(False) if any(map(self._open_choice, job(True))) else ():
                    self.settle(call, deadline)
                torch.cuda.empty_cache()
        return self.trials


def record_row(row: Row, device: Any, dry: bool) -> list[Recorded]:
    inputs = row.inputs(device)
    with Recorder(dry) as recorder:
        y = first(row.ours()(*inputs))
        if y.requires_grad:
            torch.autograd.grad(y, inputs, torch.randn_like(y))
    return recorder.calls


def _record_model(model: torch.nn.Module, inputs: Sequence[Any]) -> list[Recorded]:
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with (
        torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_available() else []),
        Recorder() as recorder,
    ):
        results = run_watched(torch.func.functional_call, model, buffers, tuple(inputs))
        outputs = [t for t in tree_leaves(results) if isinstance(t, Tensor) and t.requires_grad]
        if outputs:
            leaves = [t for t in (*model.parameters(), *inputs) if isinstance(t, Tensor) and t.requires_grad]
            torch.autograd.grad(outputs, leaves, [torch.randn_like(t) for t in outputs], allow_unused=True)
    return [call._replace(tensors=[t.detach() for t in call.tensors]) for call in recorder.calls]


def tune(
    source: Any,
    *inputs: Any,
    budget: float | None = None,
    table: Path | None = None,
    again: bool = False,
    pattern: str = "",
) -> list[Trial]:
    if budget is not None and not budget > 0:
        raise ValueError(f"budget must be a positive number of seconds, got {budget}")
    is_model = isinstance(source, torch.nn.Module)
    rows = [] if is_model else read_rows(source if isinstance(source, list) else [source], pattern)
    require_gpu("Tuning")
    device = torch.device("cuda", torch.cuda.current_device())
    sweep = Sweep(device, table, again)
    if is_model:
        return sweep.run([lambda _, call=call: [call] for call in _record_model(source, inputs)], budget)
    return sweep.run([functools.partial(record_row, row, device) for row in rows], budget)


def tune_first_use(operation: op.Op, attrs: Any, tensors: op.Tensors) -> None:
    """TRITONOPS_TUNING=first-use: tunes a new class of shapes when it is first met."""
    if tensors[0].is_cuda and not torch.cuda.is_current_stream_capturing():
        # `tuned_for` warns of a damaged table, and the call goes on untuned.
        with (
            torch.cuda.device(tensors[0].device),
            torch.no_grad(),
            contextlib.suppress(tables.DamagedTableError, OSError),
        ):
            Sweep(tensors[0].device).settle(Recorded(operation, attrs, tensors))
