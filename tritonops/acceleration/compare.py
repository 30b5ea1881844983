"""`compare`."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.acceleration import inductor
from tritonops.acceleration.gpu_time import OTHER, gpu_milliseconds
from tritonops.acceleration.rehearsal import Rehearsal

Way = Callable[[], contextlib.AbstractContextManager[Any]]

ROUNDS = 3
_ROUND_SECONDS, _MOST_STEPS = 0.15, 20
_BUSY = 0.8  # of the wall time; a GPU that works less is waiting for the host
_NOISE = 1.02


class Figures(NamedTuple):
    """Of one step. Those of the GPU are NaN where it runs on none."""

    gpu_ms: float
    wall_ms: float
    peak_mb: float
    operators: dict[str, float]  # GPU milliseconds


class Difference(NamedTuple):
    largest: float  # inf if the shapes differ, or one side alone has a NaN; NaN if there is nothing to compare
    largest_value: float  # in torch's result, for scale

    def __str__(self) -> str:
        if math.isnan(self.largest):
            return "unknown, since the step returns no numbers"
        return f"{self.largest:.2g}, among values up to {self.largest_value:.2g}"


@dataclass(frozen=True)
class Comparison:
    torch: Figures
    tritonops: Figures
    outputs: Difference
    gradients: Difference | None  # None for a step that leaves none

    @property
    def speedup(self) -> float:
        """By GPU time."""
        return self.torch.gpu_ms / self.tritonops.gpu_ms

    @property
    def waits_on_host(self) -> bool:
        return self.tritonops.gpu_ms < _BUSY * self.tritonops.wall_ms

    @property
    def verdict(self) -> str:
        if math.isnan(self.speedup):
            return "This step ran on no GPU, so its times say nothing about tritonops."
        wall = self.torch.wall_ms / self.tritonops.wall_ms
        gains = f"{self.speedup:.2f}x by GPU time and {wall:.2f}x by the clock"
        if self.waits_on_host:
            return (
                f"{gains}: the step waits on the host, with the GPU busy for"
                f" {self.tritonops.gpu_ms / self.tritonops.wall_ms:.0%} of it. Use a larger batch, a CUDA graph or"
                ' torch.compile(mode="reduce-overhead").'
            )
        if self.speedup >= _NOISE:
            return f"Faster with tritonops: {gains}."
        share = 1 - self.torch.operators[OTHER] / self.torch.gpu_ms
        return f"No gain: {gains}. Spatial operators take {share:.0%} of this step; `explain` lists them."

    def __str__(self) -> str:
        from tabulate import tabulate

        sides = self.torch, self.tritonops
        operators = sorted({*sides[0].operators, *sides[1].operators}, key=lambda name: (name == OTHER, name))
        rows: list[Any] = [
            ("GPU time, ms", *(side.gpu_ms for side in sides)),
            *((f"- {name}", *(side.operators.get(name, 0.0) for side in sides)) for name in operators),
            ("wall time, ms", *(side.wall_ms for side in sides)),
            ("peak memory, MB", *(side.peak_mb for side in sides)),
        ]
        lines = [(*row, f"{row[1] / row[2]:.2f}x" if row[1] and row[2] else "") for row in rows if row[1] == row[1]]
        step = "training step" if self.gradients else "step"
        return "\n".join([
            tabulate(lines, (step, "torch", "tritonops", "gain"), floatfmt=".2f"),
            f"Largest difference in outputs: {self.outputs}",
            *[f"Largest difference in gradients: {self.gradients}"] * bool(self.gradients),
            self.verdict,
        ])  # fmt: skip


def _difference(expected: Sequence[Tensor], results: Sequence[Tensor]) -> Difference:
    if not expected and not results:
        return Difference(math.nan, math.nan)
    largest = 0.0 if [t.shape for t in expected] == [t.shape for t in results] else math.inf
    scale = 0.0
    for wanted, result in zip(expected, results, strict=False):
        if wanted.numel() and wanted.shape == result.shape:
            wanted, result = (t.to_dense().to(torch.promote_types(t.dtype, torch.float32)) for t in (wanted, result))
            is_same = (wanted == result) | (wanted.isnan() & result.isnan())
            gaps = (wanted - result).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0)
            largest, scale = max(largest, gaps.max().item()), max(scale, wanted.abs().nan_to_num(0, 0).max().item())
    return Difference(largest, scale)


def _seconds_per_step(step: Callable[[], Any], count: int, on_gpu: bool) -> float:
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        step()
    wait()
    return (time.perf_counter() - start) / count


def _gpu_figures(step: Callable[[], Any]) -> Figures:
    torch.cuda.reset_peak_memory_stats()
    total, operators = gpu_milliseconds(step)
    return Figures(total or math.nan, math.nan, torch.cuda.max_memory_allocated() / 1e6, operators)


def measure(rehearsal: Rehearsal, ways: Mapping[str, Way]) -> dict[str, Comparison]:
    """Each way to run the step, against torch's."""
    from tqdm import tqdm

    inductor.install()  # now, since that drops what was compiled before
    with rehearsal.watching():
        on_gpu = any(tensor.is_cuda for tensor in [*rehearsal.step(finds_leaves=True)[0], *rehearsal.snapshot.values])
    sides: dict[str, Way] = {"torch": contextlib.nullcontext, **ways}
    rounds = ROUNDS if on_gpu else 1
    figures = dict.fromkeys(sides, Figures(math.nan, math.nan, math.nan, {}))
    results, walls = {}, {name: list[float]() for name in sides}
    turns = [(number, name) for number in range(rounds) for name in sides]
    for number, name in (progress := tqdm(turns, "compare", leave=False)):
        progress.set_postfix_str(f"{name}, {'timing' if number else 'warming up'}")
        with sides[name]():
            if number == 0:
                rehearsal.step()  # compiles, which may draw random numbers
                rehearsal.snapshot.rewind()
                results[name] = [[tensor.to("cpu", copy=True) for tensor in part] for part in rehearsal.step()]
            seconds = _seconds_per_step(rehearsal.step, 1, on_gpu)
            if on_gpu:
                seconds = _seconds_per_step(rehearsal.step, min(math.ceil(_ROUND_SECONDS / seconds), _MOST_STEPS), True)
            walls[name].append(1000 * seconds)
            if on_gpu and number == rounds - 1:
                rehearsal.snapshot.rewind()  # so that both sides drop the same layers
                figures[name] = _gpu_figures(rehearsal.step)
    figures = {name: figures[name]._replace(wall_ms=statistics.median(walls[name])) for name in sides}

    def comparison(name: str) -> Comparison:
        outputs, gradients = map(_difference, results["torch"], results[name])
        return Comparison(figures["torch"], figures[name], outputs, gradients if results["torch"][1] else None)

    return {name: comparison(name) for name in ways}


def compare(model_or_function: Any, /, *inputs: Any, **keywords: Any) -> Comparison:
    """Runs a step with and without tritonops, in turns, and prints the times, the memory and the differences.

    The step has a backward unless the model is in eval mode. Weights, gradients, buffers, random state and routing
    are left as they were.
    """
    with Rehearsal(model_or_function, inputs, keywords) as rehearsal:
        comparison = measure(rehearsal, {"tritonops": rehearsal.routed})["tritonops"]
    print(comparison)
    return comparison
