"""Whole models with and without `accelerate`: step time and peak memory, bf16 autocast, channels-last.

Needs torchvision and timm. Worker processes warm up together, then time one at a time.
"""

import argparse
import contextlib
import copy
import itertools
import multiprocessing
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from tabulate import tabulate
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

import tritonops
from tritonops.bench.timing import require_gpu, stamp

EXECUTIONS = ("eager", "graphed", "compiled")  # "graphed" is the eager step as one CUDA graph, free of host time
# name -> (large batch, one sample's shape)
MODELS = {
    "inception_v3": (128, (3, 299, 299)),
    "googlenet": (128, (3, 224, 224)),
    "s3d": (16, (3, 16, 224, 224)),
    "vgg16": (128, (3, 224, 224)),
    "poolformer_s12": (128, (3, 224, 224)),
    "resnet18": (256, (3, 224, 224)),
    "raft_large": (6, (3, 368, 496)),
    "retinanet_resnet50_fpn": (4, (3, 640, 800)),
}


class Case(NamedTuple):
    model: str
    batch: int
    mode: str
    execution: str


def build(name: str) -> torch.nn.Module:
    import torchvision

    if name == "poolformer_s12":
        import timm

        return timm.create_model(name)
    options: dict[str, Any] = {"init_weights": False} if name in ("inception_v3", "googlenet") else {}
    return torchvision.models.get_model(name, **({"weights_backbone": None} if "fpn" in name else options))


def make_inputs(case: Case) -> list[tuple[Any, ...]]:
    """Argument tuples to cycle through. The detector's images change shape each step."""
    shape = MODELS[case.model][1]
    if "fpn" in case.model:
        targets = [
            {"boxes": torch.tensor([[20.0, 30, 300, 400]]).cuda(), "labels": torch.tensor([1]).cuda()}
        ] * case.batch
        return [([torch.rand(3, shape[1], shape[2] + 40 * i, device="cuda")] * case.batch, targets) for i in range(4)]
    x = torch.randn(case.batch, *shape[1:], shape[0], device="cuda").movedim(-1, 1)
    return [(x, x.flip(-1))] if "raft" in case.model else [(x,)]


def make_step(model: torch.nn.Module, case: Case, inputs: list[tuple[Any, ...]]) -> Callable[[], None]:
    trains, cycle, options = case.mode == "train", itertools.cycle(inputs), {}
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    if case.execution == "compiled" and "fpn" in case.model:
        model.backbone.fpn.compile(dynamic=True)  # the body takes many minutes, and box logic breaks the graph
    elif case.execution == "compiled":
        options = {"num_flow_updates": 3} if "raft" in case.model else {}  # all 12 take many minutes to compile
        model = torch.compile(model)

    def step() -> None:
        with torch.set_grad_enabled(trains), torch.autocast("cuda", torch.bfloat16):
            outputs = model(*next(cycle), **options)
        if trains:
            sum(output.float().mean() for output in tree_leaves(outputs) if output is not None).backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def graphed(step: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


_steps: dict[Case, list[Callable[[], None]]] = {}


def prepare(case: Case, gpu_turn: Any) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.automatic_dynamic_shapes = False  # a worker may meet a model at both batches
    with torch.device("cuda"):
        model = build(case.model).train(case.mode == "train")
    model.to("cuda", memory_format=torch.channels_last_3d if case.model == "s3d" else torch.channels_last)
    if case.model == "inception_v3" and case.batch == 1:
        model.AuxLogits.eval()  # its batch norm would see one value per channel
    inputs = make_inputs(case)
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    twins = model, tritonops.accelerate(copy.deepcopy(model, shared))
    _steps[case] = [make_step(twin, case, inputs) for twin in twins]
    with contextlib.nullcontext() if case.execution == "compiled" else gpu_turn:
        for step in _steps[case] * len(inputs):
            step()
            torch.cuda.empty_cache()


def standard_error(ratios: list[float]) -> float:
    """Of their median, from the quartiles, so that one stall does not count."""
    low, _, high = statistics.quantiles(ratios)
    return 0.93 * (high - low) / len(ratios) ** 0.5


def at_depth(frames: int, step: Callable[[], None]) -> None:
    """CPython maps a page for each call that crosses the end of a chunk of its stack. Inductor's frames are large, so
    at a few depths hundreds of calls cross it. Those depths differ between the twins, and cost a step milliseconds."""
    return at_depth(frames - 1, step) if frames else step()


def measure(case: Case, seconds: float) -> dict[str, Any]:
    steps, times, peaks = _steps.pop(case), ([], []), [0.0, 0.0]
    if case.execution == "graphed":
        steps = [graphed(step) for step in steps]
    for step in steps:
        step()  # fills the allocator's cache
    torch.cuda.synchronize()
    burst = 4  # lets the host run ahead of the GPU, as it does in a training loop
    deadline, ratios = time.perf_counter() + seconds, []
    while len(ratios) < 4 or (time.perf_counter() < deadline and standard_error(ratios) > 0.005):
        for side in (0, 1) if len(ratios) % 2 else (1, 0):  # in turns, so that drift hits both alike
            torch.cuda.reset_peak_memory_stats()
            held, start = torch.cuda.memory_allocated(), time.perf_counter()
            for _ in range(burst):
                at_depth(len(ratios) * 53 % 137, steps[side])  # 137 such frames fill a chunk
            torch.cuda.synchronize()
            times[side].append((time.perf_counter() - start) / burst * 1000)
            peaks[side] = (torch.cuda.max_memory_allocated() - held) / 1e6
        ratios.append(times[0][-1] / times[1][-1])
    del steps, step
    torch.cuda.empty_cache()
    theirs, ours = map(statistics.median, times)
    figures = {
        "torch_ms": theirs,
        "ours_ms": ours,
        "speedup": statistics.median(ratios),
        "error": standard_error(ratios),
    }
    if case.execution != "graphed":
        figures |= {"torch_peak_mb": peaks[0], "ours_peak_mb": peaks[1]}
    return case._asdict() | {name: round(value, 3) for name, value in figures.items()}


def all_cases() -> Iterator[Case]:
    for execution, large, mode, name in itertools.product(EXECUTIONS, (True, False), ("train", "infer"), MODELS):
        if execution != "graphed" or (mode == "train" and name not in ("raft_large", "retinanet_resnet50_fpn")):
            yield Case(name, MODELS[name][0] if large else 1, mode, execution)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help='a regular expression on "model batch mode execution"')
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--budget", type=float, help="seconds to warm up; workers that need longer are left out")
    parser.add_argument("--seconds", type=float, default=3, help="the longest that a noisy case is timed for")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/models.csv")
    options = parser.parse_args()
    require_gpu("The model benchmark")
    cases = [case for case in all_cases() if re.search(options.filter, " ".join(map(str, case)))]
    context, records = multiprocessing.get_context("spawn"), []
    with context.Manager() as manager:
        pools, gpu_turn = [context.Pool(1) for _ in range(min(options.workers, len(cases)))], manager.Semaphore(4)
        assigned = list(zip(cases, itertools.cycle(pools)))
        warming = {case: pool.apply_async(prepare, (case, gpu_turn)) for case, pool in assigned}
        deadline = time.monotonic() + (options.budget or 1e6)
        for result in tqdm(warming.values(), "warming up"):
            result.wait(max(deadline - time.monotonic(), 0))
        late = {pool for case, pool in assigned if not warming[case].ready()}
        for pool in late:
            pool.terminate()
        for case, pool in tqdm(assigned, "timing"):
            try:
                if pool in late:
                    raise TimeoutError("not warm within the budget")
                warming[case].get()
                records.append(pool.apply(measure, (case, options.seconds)))
            except Exception as error:  # one case must not cost the minutes that the others compiled for
                tqdm.write(f"Left out: {case}: {error!r:.1000}")
                continue
            pd.DataFrame(records).assign(measured_on=stamp()).to_csv(options.out, index=False)
    print(tabulate(records, "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
