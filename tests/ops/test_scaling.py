"""Ten times the job takes about ten times the loads and the memory, whichever size grows."""

import math

import pytest
from triton.runtime.interpreter import InterpreterBuilder

from tests.harness import ON_GPU
from tritonops.bench.workloads import Row
from tritonops.runtime.plan import Plan

pytestmark = pytest.mark.skipif(ON_GPU, reason="the interpreter does the counting")


def resize(length, size, mode="bilinear", **options):
    return {"op": "interpolate", "shape": [1, 2, 4, length], "args": {"size": [4, size], "mode": mode, **options}}


def boxes(width, count, side):
    return {"op": "roi_align", "shape": [1, 4, 6, width], "args": {"output_size": 2}, "boxes": count, "sides": side}


def attention(width, **fields):
    shapes = {"shapes": [[4, width]]}
    return {"op": "deformable_attention", "shape": [1, 4 * width, 1, 8], "args": shapes, "points": 2, **fields}


def loss(classes, length, labels):
    return {"op": "interpolate_cross_entropy", "shape": [1, classes, 2, length], "labels": [4, labels]}


JOBS = {
    "resize both": lambda n: resize(32 * n, 48 * n, "bicubic"),
    "resize from few": lambda n: resize(7, 256 * n),
    "resize to few": lambda n: resize(256 * n, 10),
    "antialias to few": lambda n: resize(256 * n, 10, "bicubic", antialias=True),
    "boxes": lambda n: boxes(8, n, (3, 4)),
    "image under boxes": lambda n: boxes(16 * n, 1, (3, 4)),
    "queries": lambda n: attention(8, queries=32 * n),
    "encoder pixels": lambda n: attention(8 * n),
    "classes": lambda n: loss(8 * n, 4, 8),
    "labels": lambda n: loss(3, 4, 16 * n),
    "logits": lambda n: loss(3, 32 * n, 8),
    "bins on a turned plane": lambda n: {
        "op": "adaptive_avg_pool2d",
        "shape": [1, 1, 2, 60 * n],
        "args": {"output_size": [60 * n, 2]},
    },
    "adaptive bins": lambda n: {"op": "adaptive_avg_pool2d", "shape": [1, 1, 4, 200 * n], "args": {"output_size": 3}},
}


@pytest.mark.parametrize("job", JOBS)
def test_loads_and_memory_grow_with_the_job(job, monkeypatch, own_plans):
    load, empty, costs = InterpreterBuilder.create_masked_load, Plan.empty, []

    def counted_load(builder, pointers, *rest, **keywords):
        costs[-1]["loads"] += pointers.data.size  # masked lanes take time too
        return load(builder, pointers, *rest, **keywords)

    def counted_empty(plan, shape, dtype, channels_last=False):
        costs[-1]["bytes"] += math.prod(shape) * dtype.itemsize
        return empty(plan, shape, dtype, channels_last)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted_load)
    monkeypatch.setattr(Plan, "empty", counted_empty)
    for factor in (1, 10):
        costs.append({"loads": 0, "bytes": 0})
        row = Row("", JOBS[job](factor), "fp32-nchw", "train")
        inputs = row.inputs("cpu")
        row.ours()(*inputs).sum().backward()
    assert all(0 < costs[1][name] <= 12 * costs[0][name] for name in costs[0]), costs
