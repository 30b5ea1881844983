"""Autotuning: time every config that suits a call, and record the winners."""

import contextlib
import functools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from joblib import Parallel, delayed
from torch import Tensor
from tqdm import tqdm

from tritonops.acceleration.rehearsal import Rehearsal
from tritonops.bench.timing import Timer, Timing, require_gpu
from tritonops.bench.workloads import Row, copies_for, first, read_rows
from tritonops.runtime import op, tables
from tritonops.runtime.buffers import buffers_of
from tritonops.runtime.cache import forget_tuning
from tritonops.runtime.devices import capability_of, gpu_name
from tritonops.runtime.launch import Source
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


def agrees(results: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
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
    storage: Any = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _winner(timed: Sequence[tuple[Timing, bool]]) -> int:
    """Of (timing, whether the result was right), where the first is the config in use."""
    best = min((i for i, (_, right) in enumerate(timed) if right), key=lambda i: timed[i][0].microseconds, default=0)
    default, rival = timed[0][0], timed[best][0]
    noise = max(LEAST_GAIN, default.spread, rival.spread)
    return best if rival.microseconds <= default.microseconds * (1 - noise) else 0


class Sweep:
    def __init__(self, device: torch.device, table: Path | None = None, again: bool = False) -> None:
        self.device, self.gpu, self.path = device, gpu_name(device), Path(table or tables.user_table()).expanduser()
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

    def _timed(self, call: Recorded, plans: Iterable[Plan]) -> Iterator[tuple[Timing, bool]]:
        """Plans allocate their own outputs, so the caller's stay untouched."""
        poisoned, timer = poisoning_allocator(self.device), Timer()
        expected = self._plan(call).bind(self.device, poisoned)(*call.tensors)
        count = copies_for(sum(tensor.untyped_storage().nbytes() for tensor in (*call.tensors, *expected)))
        sets = [call.tensors, *([_twin(tensor) for tensor in call.tensors] for _ in range(count - 1))]
        for plan in plans:
            right = agrees(plan.bind(self.device, poisoned)(*call.tensors), expected)
            run = plan.bind(self.device, allocator(self.device))
            yield timer([functools.partial(run, *tensors) for tensors in sets]), right

    def settle(self, call: Recorded, deadline: float = math.inf) -> None:
        """Tunes the call's choices in turn."""
        while time.monotonic() < deadline and (choice := self._open_choice(call)):
            entries, plans = zip(*self._rivals(call, choice), strict=True)
            timed = list(self._timed(call, plans))
            best, shape = _winner(timed), tuple(call.tensors[0].shape)
            for i, (timing, right) in enumerate(timed):
                verdict = "wrong" if not right else "chosen" if i == best else "slower"
                self.trials.append(Trial(*choice.key, shape, entries[i], timing.microseconds, verdict, i == 0))
            self.tuned[choice.key] = entries[best]
            self.done.add(choice.key)
            tables.record(self.path, self.gpu, choice.key, entries[best])
            forget_tuning()

    def run(self, jobs: Sequence[Job], budget: float | None = None) -> list[Trial]:
        """Other processes compile ahead while this one times."""
        deadline, claimed = time.monotonic() + (budget or math.inf), set[Any]()
        needs = [list(self._to_compile(job(True), claimed)) for job in jobs]
        compiler = Parallel(n_jobs=-2, return_as="generator", pre_dispatch="all", batch_size=1)
        capability = capability_of(self.device.index)
        compiled = compiler(delayed(_compile)(source, capability) for need in needs for source in need)
        with warnings.catch_warnings(), contextlib.closing(compiled):
            warnings.filterwarnings("ignore", module="joblib")  # of the work that an early stop leaves
            for job, need in tqdm(list(zip(jobs, needs, strict=True)), "tuning", unit="job", mininterval=1):
                ready = all(time.monotonic() < deadline and next(compiled) is None for _ in need)
                if not ready or time.monotonic() >= deadline:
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
            torch.autograd.grad(y, [tensor for tensor in inputs if tensor.requires_grad], torch.randn_like(y))
    return recorder.calls


def record_step(source: Any, inputs: Sequence[Any], keywords: dict[str, Any]) -> list[Recorded]:
    """Each different primitive that the routed step runs."""
    calls: list[Recorded] = []
    with Rehearsal(source, inputs, keywords) as rehearsal:
        with rehearsal.watching():
            rehearsal.step(finds_leaves=True)
        forget_tuning()  # so that every call is planned
        op.before_planning.append(
            lambda found, attrs, tensors: calls.append(Recorded(found, attrs, [t.detach() for t in tensors]))
        )
        rehearsal.callback(op.before_planning.pop)
        with rehearsal.routed():
            rehearsal.step()
    return calls


def tune(
    source: Any,
    inputs: Sequence[Any],
    keywords: dict[str, Any],
    budget: float | None,
    table: Any,
    again: bool,
    pattern: str,
) -> list[Trial]:
    if budget is not None and not budget > 0:
        raise ValueError(f"budget must be a positive number of seconds, got {budget}")
    is_model = callable(source)
    if keywords and not is_model:
        raise TypeError(f"tune got the keyword {min(keywords)!r}, which only a model or a function can take")
    rows = [] if is_model else read_rows(source if isinstance(source, list) else [source], pattern)
    require_gpu("Tuning")
    device = torch.device("cuda", torch.cuda.current_device())
    sweep = Sweep(device, table, again)
    if is_model:
        return sweep.run([lambda _, call=call: [call] for call in record_step(source, inputs, keywords)], budget)
    return sweep.run([functools.partial(record_row, row, device) for row in rows], budget)


def tune_first_use(operation: op.Op, attrs: Any, tensors: op.Tensors) -> None:
    """TRITONOPS_TUNING=first-use: tunes a new class of shapes when it is first met."""
    if tensors[0].is_cuda and not torch.cuda.is_current_stream_capturing():
        # `tuned_for` warns of a damaged table, and the call goes on untuned.
        device = tensors[0].device
        with torch.cuda.device(device), torch.no_grad(), contextlib.suppress(tables.DamagedTableError, OSError):
            Sweep(device).settle(Recorded(operation, attrs, tensors))
