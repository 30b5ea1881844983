"""Times another Triton's machine code for the benchmark's kernels, on a GPU machine that does not have that Triton.

`build` needs no GPU. It compiles with the Triton at hand, into an archive. `time` checks and times every row with the
archive's binaries and with this machine's own, in turns.
"""

import argparse
import functools
import hashlib
import json
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import torch
import triton
from joblib import Parallel, delayed
from tabulate import tabulate
from tqdm import tqdm

from tritonops.bench.report import geometric_mean, write_csv
from tritonops.bench.timing import Timer, require_gpu, stamp
from tritonops.bench.workloads import Row, copies_for, read_rows, run
from tritonops.runtime import launch, tables
from tritonops.runtime.buffers import buffers_of
from tritonops.runtime.cache import forget_tuning
from tritonops.runtime.devices import capability_of, gpu_name
from tritonops.runtime.driver import Binary
from tritonops.runtime.recording import meta_as_gpu
from tritonops.tuning.sweep import agrees, record_row

HERE = Path(__file__).parent
ROUNDS = 2  # a graph now and then comes out 15% slow, so the best round counts


def name_of(source: launch.Source) -> str:
    return hashlib.sha256(repr(source).encode()).hexdigest()


def compile_rows(rows: list[Row], gpu: str, capability: int) -> dict[str, Binary]:
    with meta_as_gpu():
        calls = [call for row in rows for call in record_row(row, "meta", dry=True)]
    plans = (call.op.plan(call.attrs, buffers_of(call.tensors), tables.tuned_for(gpu)) for call in calls)
    sources = list({step.source for plan in plans for step in plan.launches})
    binaries = Parallel(-1, return_as="generator")(delayed(launch.binary_for)(source, capability) for source in sources)
    return dict(zip(map(name_of, sources), tqdm(binaries, "compiling", len(sources), mininterval=5), strict=True))


def build(rows: list[Row], options: argparse.Namespace) -> None:
    binaries = compile_rows(rows, options.gpu, options.capability)
    with zipfile.ZipFile(options.archive, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = triton.__version__.encode()
        for name, binary in binaries.items():
            archive.writestr(f"{name}.cubin", binary.code)
            archive.writestr(f"{name}.json", json.dumps(binary._asdict() | {"code": None}))
    print(f"Wrote {len(binaries)} binaries of Triton {triton.__version__} to {options.archive}")


def read_binary(archive: zipfile.ZipFile, source: launch.Source, _capability: int) -> Binary:
    if f"{name_of(source)}.json" not in archive.namelist():
        raise SystemExit(f"The archive lacks a {source.name}: build it again from this code, table and rows.")
    fields = json.loads(archive.read(f"{name_of(source)}.json"))
    return Binary(
        **fields | {"code": archive.read(f"{name_of(source)}.cubin"), "parameters": tuple(fields["parameters"])}
    )


def time_row(row: Row, compilers: dict[str, Any]) -> dict[str, Any]:
    torch.cuda.empty_cache()  # of the last row's graphs
    sets = [row.inputs("cuda") for _ in range(copies_for(row.floor_bytes()))]
    calls = [functools.partial(run, row.ours(), inputs, row.gradient(inputs)) for inputs in sets]
    timer, times, results = Timer(), {}, {}
    for side, compiler in [*compilers.items()] * ROUNDS:
        with mock.patch.object(launch, "binary_for", compiler):
            forget_tuning()
            results[side] = calls[0]()
            times[side] = min(times.get(side, torch.inf), round(timer(calls).microseconds, 2))
    return {
        "row": row.label,
        **times,
        "ratio": round(times["archive"] / times["own"], 3),
        "agrees": agrees(*results.values()),
    }


def time_rows(rows: list[Row], options: argparse.Namespace) -> None:
    require_gpu("Timing binaries")
    own = compile_rows(rows, gpu_name(torch.device("cuda")), capability_of(0))
    with zipfile.ZipFile(options.archive) as archive:
        compilers = {
            "own": lambda source, _: own[name_of(source)],
            "archive": functools.cache(functools.partial(read_binary, archive)),
        }
        table = pd.DataFrame(time_row(row, compilers) for row in tqdm(rows, "timing", mininterval=10))
        measured_on = f"{stamp()}; the archive is of Triton {archive.comment.decode()}"
    write_csv(table.assign(measured_on=measured_on), options.out)
    print(measured_on, tabulate(table.nlargest(8, "ratio"), "keys", "github", showindex=False), sep="\n")
    print(f"Over {len(table)} rows the archive takes {geometric_mean(table['ratio']):.3f} times as long.")
    if not table["agrees"].all():
        raise SystemExit(f"Results differ on {', '.join(table['row'][~table['agrees']])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("build", "time"))
    parser.add_argument("archive", type=Path)
    parser.add_argument("--workloads", nargs="+", type=Path, default=[HERE / "workloads.jsonl"])
    parser.add_argument("--filter", default="", metavar="REGEX")
    parser.add_argument("--gpu", default="NVIDIA H100 80GB HBM3", help="to build for: its name in the tuning tables")
    parser.add_argument("--capability", type=int, default=90, help="to build for")
    parser.add_argument("--out", type=Path, default=HERE / "results/binaries.csv")
    arguments = parser.parse_args()
    (build if arguments.command == "build" else time_rows)(read_rows(arguments.workloads, arguments.filter), arguments)
