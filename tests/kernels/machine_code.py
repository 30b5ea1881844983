"""What a kernel's machine code does to memory. Run in a process without the interpreter."""

import json
import re

from tests.harness import ROOT
from tests.kernels.compiling import launches_of
from tritonops.bench.workloads import read_rows
from tritonops.runtime import tables
from tritonops.runtime.recording import meta_as_gpu
from tritonops.tuning.sweep import record_row


def accesses(kernel):
    """Its kinds of global access, by width and by the tile axes that a warp lies along, its barriers and spills."""
    sass, ir = kernel.asm["sass"], kernel.asm["ttgir"]
    warps = dict(re.findall(r"^(#\w+) = #ttg.blocked<.*?threadsPerWarp = \[(.*?)\]", ir, re.M))
    tiles = re.findall(r"= (?:tt\.(load|atomic_rmw)) .*?tensor<([\dx]+)x!tt.ptr<\w+>, (#\w+)>", ir)
    tiles += re.findall(r"^ +tt\.(store) .*?tensor<([\dx]+)x!tt.ptr<\w+>, (#\w+)>", ir, re.M)
    # A tile with one long axis leaves Triton no choice.
    layouts = {
        f"{op} {shape} by {warps[name]}" for op, shape, name in tiles if sum(n != "1" for n in shape.split("x")) > 1
    }
    widths = {
        f"{op}{width}"
        for op, width in re.findall(r"\s(LDG|STG|REDG)[\w.]*?(\.U16|\.64|\.128|)(?:\.[A-Z]{2,}[\w.]*)? ", sass)
    }
    counts = {"barriers": sass.count("BAR.SYNC"), "spills": len(re.findall(r"\sSTL\b", sass))}
    return {"widths": sorted(widths), "layouts": sorted(layouts), **counts}


def describe(labels):
    tuned = tables.entries(tables.read(tables.SHIPPED), "NVIDIA H100 80GB HBM3")
    rows = {row.label: row for row in read_rows(sorted(ROOT.glob("perf/*.jsonl")))}
    found = {}
    for label in labels:
        with meta_as_gpu():
            launches = launches_of(record_row(rows[label], "meta", dry=True), tuned)
        found[label] = [{"kernel": source.name, **accesses(source.compile(90))} for source in launches]
    print(json.dumps(found))
