"""Times rows for us and our peers. Worker processes compile together, then time one at a time."""

import contextlib
import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tritonops.bench import peers
from tritonops.bench.timing import Timer, copy_rate, stamp
from tritonops.bench.workloads import FUSED, LOSS, SAMPLERS, Row, copies_for, run, run_exactly
from tritonops.functional import pad_transform
from tritonops.runtime import compat
from tritonops.runtime.cache import forget_tuning


def _pad_transform(row: Row, backend: str) -> Callable[..., Any] | None:
    if row.op != "pad" or row.arguments.keys() != {"pad"}:
        return None
    amounts = row.arguments["pad"]
    return lambda x: pad_transform(x, amounts[::2][::-1], amounts[1::2][::-1], backend=backend)


def _backend(row: Row, backend: str) -> Callable[..., Any] | None:
    if row.op != "local_response_norm":
        return _pad_transform(row, backend)
    return row.ours(backend=backend) if backend == "triton" or not row.variant.startswith("bf16") else None


# name -> the function of a row's inputs, or None where the row has no such form
PROVIDERS: dict[str, Callable[[Row], Callable[..., Any] | None]] = {
    "tritonops": Row.ours,
    "eager": peers.eager,
    "compile": peers.compiled,
    "cudnn": lambda row: peers.deformable_cuda(row) or peers.cudnn(row),
    "untuned": Row.ours,
    "deterministic": lambda row: row.ours() if row.op in (*SAMPLERS, *FUSED) and row.mode == "train" else None,
    "backend_triton": functools.partial(_backend, backend="triton"),
    "backend_cudnn": functools.partial(_backend, backend="cudnn"),
}
PEERS = ("eager", "compile", "cudnn")

_ready: dict[tuple[int, str], Callable[..., Any]] = {}  # in each worker


@contextlib.contextmanager
def _settings(provider: str) -> Iterator[None]:
    def tune(setting: str) -> None:
        os.environ["TRITONOPS_TUNING"] = setting
        forget_tuning()

    earlier = os.environ.get("TRITONOPS_TUNING", "")
    tune("off" if provider == "untuned" else earlier)
    torch.use_deterministic_algorithms(provider == "deterministic")
    try:
        yield
    finally:
        tune(earlier)
        torch.use_deterministic_algorithms(False)


def _start_worker() -> None:
    torch.set_num_threads(1)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    compat.lift_recompile_limit()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


def _check(label: str, row: Row, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    # A coordinate's rounding can carry it across a pixel's edge, where its gradient jumps, as does a nearest sample.
    jumps = row.op in SAMPLERS and row.arguments.get("mode") == "nearest"
    tolerances = [5e-2 if jumps else 1e-2 if result.element_size() == 2 else 1e-3 for result in results[:2]]
    tolerances += [5e-2] * 2
    for result, wanted, tolerance in zip(results, expected, tolerances, strict=False):
        error = (result.cpu().double() - wanted).norm() / wanted.norm().clamp(min=1e-30)
        if not error <= tolerance:
            raise RuntimeError(f"{label} is wrong: relative error {error:.1e} against float64")


def _prepare(number: int, row: Row, providers: Sequence[str]) -> None:
    inputs = row.inputs("cuda")
    grad = row.gradient(inputs)
    reference = peers.reference(row, inputs[0].device)
    # One sample is enough or, where boxes mix the samples, a few channels.
    part = (slice(None), slice(-2, None)) if row.op == "roi_align" else (slice(-1, None),)
    some = [tensor if tensor.dim() == 2 else tensor[part] for tensor in inputs]
    reduces = row.op == LOSS and row.arguments.get("reduction") != "none"  # so our function runs on that sample alone
    expected = run_exactly(reference, some, grad if grad is None or reduces else grad[part])
    for provider in providers:
        if (function := PROVIDERS[provider](row)) is not None:
            try:
                with _settings(provider):
                    results = run(function, inputs, grad)
            except RuntimeError as error:
                if provider not in PEERS:
                    raise
                tqdm.write(f"{row.label}: {provider} cannot run it: {str(error).partition(chr(10))[0]}")
                continue
            if provider not in PEERS:  # torch's own is not always right
                results = run(function, some, grad) if reduces else tuple(result[part] for result in results)
                _check(provider, row, results, expected)
            _ready[number, provider] = function
    inputs = grad = results = None  # type: ignore[assignment]
    torch.cuda.empty_cache()


def _time(number: int, row: Row, providers: Sequence[str], floor_bytes: int) -> dict[str, float]:
    sets = [row.inputs("cuda") for _ in range(copies_for(floor_bytes))]
    grads = [row.gradient(inputs) for inputs in sets]
    timer, figures = Timer(), {}
    for provider in providers:
        if (function := _ready.get((number, provider))) is not None:
            calls = [functools.partial(run, function, inputs, grad) for inputs, grad in zip(sets, grads, strict=True)]
            with _settings(provider):
                figures[provider] = round(timer(calls).microseconds, 2)
                if provider in ("tritonops", "eager"):
                    torch.cuda.reset_peak_memory_stats()
                    held = torch.cuda.memory_allocated()
                    calls[0]()
                    figures[f"{provider}_peak_mb"] = round((torch.cuda.max_memory_allocated() - held) / 1e6, 1)
    sets = grads = calls = timer = None  # type: ignore[assignment]
    torch.cuda.empty_cache()
    return figures


def measure(rows: Sequence[Row], providers: Sequence[str], workers: int) -> Iterator[dict[str, Any]]:
    """One record per row; times are in microseconds. A row that fails raises once the others are done."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        # A worker keeps what it compiled, so each row goes back to the one that prepared it.
        pools = [ProcessPoolExecutor(1, context, _start_worker) for _ in range(min(workers, len(rows)))]
        for pool in pools:
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        assigned = list(zip(enumerate(rows), itertools.cycle(pools)))
        preparing = [pool.submit(_prepare, *job, providers) for job, pool in assigned]
        list(tqdm(as_completed(preparing), "compiling and checking", len(rows), mininterval=1))
        rate, measured_on, failed = copy_rate(), stamp(), ""
        for (number, row), pool in tqdm(assigned, "timing", mininterval=1):
            if error := preparing[number].exception():
                failed += f"\n{row.label}: {error}"
                continue
            floor_bytes, facts = row.floor_bytes(), row.workload
            record = dict(suite=row.suite, name=facts["name"], family=row.family, variant=row.variant, mode=row.mode)
            record.update(series=facts.get("series"), at=facts.get("at"), bytes=floor_bytes)
            times = pool.submit(_time, number, row, providers, floor_bytes).result()
            yield {**record, "floor": round(floor_bytes / rate, 2), **times, "measured_on": measured_on}
    if failed:
        raise RuntimeError(f"these rows failed, and are left out:{failed}")
