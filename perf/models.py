"""A training step of whole models, by the method of `tritonops.compare`: untouched, under `enable` and `accelerate`.

Steps run under bf16 autocast, in channels-last. Needs the "models" extra.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import os
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import torch
import zoo
from tabulate import tabulate
from tqdm import tqdm

import tritonops
from tritonops.acceleration import inductor
from tritonops.acceleration.compare import Way, measure
from tritonops.acceleration.rehearsal import Rehearsal
from tritonops.bench.timing import require_gpu, stamp

# Dynamo breaks the first two into dozens of graphs, and fuses the third's loss without being asked.
EAGER_ONLY = ("mask2former", "mask_rcnn", "segformer_b0_fused_loss")


@functools.lru_cache(1)  # another model would count in the peak
def prepared(name: str, execution: str) -> tuple[zoo.Step, torch.Tensor]:
    torch.manual_seed(0)
    batch, side = zoo.SIZES[name]
    with torch.device("cuda"):
        model, images = zoo.build(name, batch, side), torch.randn(batch, side, side, 3).movedim(-1, 1)
    model.to("cuda", memory_format=torch.channels_last).train()
    if execution == "compiled":
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            model(images)  # transformers adds hooks on a first call, which would break the graph
        model.compile()
    return model, images


@contextlib.contextmanager
def rehearsing(name: str, execution: str) -> Iterator[tuple[Rehearsal, dict[str, Way]]]:
    model, images = prepared(name, execution)

    @contextlib.contextmanager
    def with_loss(way: Way) -> Iterator[None]:
        with way(), mock.patch.object(model, "fuses", name.endswith("fused_loss")):
            yield

    try:
        with Rehearsal(model, [images], {}) as rehearsal, torch.autocast("cuda", torch.bfloat16):
            ways = {"enable": tritonops.enable, "accelerate": rehearsal.routed}
            yield rehearsal, {label: functools.partial(with_loss, way) for label, way in ways.items()}
    finally:
        torch.cuda.empty_cache()


def warm_up(name: str, execution: str) -> None:
    """Beside the other workers. If they leave it no memory, its turn to be timed does the rest."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "3"
    inductor.install()
    with rehearsing(name, execution) as (rehearsal, ways):
        for way in (*ways.values(), contextlib.nullcontext):
            with way(), contextlib.suppress(torch.OutOfMemoryError):
                rehearsal.step()
            torch.cuda.empty_cache()


def timed(name: str, execution: str) -> dict[str, Any]:
    with rehearsing(name, execution) as (rehearsal, ways):
        comparisons = measure(rehearsal, ways)
    plain = comparisons["accelerate"].torch
    record = {"model": name, "batch": zoo.SIZES[name][0], "execution": execution}
    record |= {"torch_gpu_ms": plain.gpu_ms, "torch_wall_ms": plain.wall_ms, "torch_peak_mb": plain.peak_mb}
    for way, comparison in comparisons.items():
        record |= {way: comparison.speedup, f"{way}_wall": plain.wall_ms / comparison.tritonops.wall_ms}
        record[f"{way}_peak"] = comparison.tritonops.peak_mb / plain.peak_mb
    tqdm.write(f"\n{name}, {execution}\n{comparisons['accelerate']}")
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help='a regular expression on "model eager" and "model compiled"')
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/models.csv")
    options = parser.parse_args()
    require_gpu("The model benchmark")
    cases = itertools.product(zoo.SIZES, ("eager", "compiled"))
    cases = [case for case in cases if re.search(options.filter, " ".join(case))]
    cases = [(name, execution) for name, execution in cases if execution == "eager" or name not in EAGER_ONLY]
    # A worker keeps what it compiled, and one takes all eager cases. They warm up together, and are timed in turn.
    workers = {case: case if case[1] == "compiled" else None for case in cases}
    pools = {worker: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for worker in set(workers.values())}
    wait([pools[workers[case]].submit(warm_up, *case) for case in cases])
    records = []
    for case in tqdm(cases):
        records.append(pools[workers[case]].submit(timed, *case).result())
        pd.DataFrame(records).round(3).assign(measured_on=stamp()).to_csv(options.out, index=False)
    print(tabulate(records, "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
