"""Every config in every list gives the right answer, not only the ones that win."""

from types import SimpleNamespace

import pytest
import torch

from tests.harness import DEVICE, assert_near, exact
from tritonops.bench import peers
from tritonops.bench.workloads import Row, run
from tritonops.engines import filter_plan, gather_plan, reduce_tiles, stencil_plan, walk_plan
from tritonops.ops.lrn import lrn_plan
from tritonops.ops.resize import direct_plan, loss_plan
from tritonops.ops.sample import deformable, roi, sample_tiles
from tritonops.runtime import tables
from tritonops.runtime.buffers import buffers_of
from tritonops.tuning.sweep import record_row

OVERLAP = {"kernel_size": 3, "stride": 2, "padding": 1}
# Per list: calls among which each config suits at least one. The first that it suits is run.
CALLS = {
    "stencil": (stencil_plan, [
        ("max_pool2d", [1, 2, 9, 7], OVERLAP, "fp32-nchw"),
        ("avg_pool2d", [1, 1, 9, 16], OVERLAP | {"stride": 1}, "fp32-nchw"),
        ("avg_pool2d", [1, 4, 7, 5], OVERLAP | {"stride": 1}, "fp32-nhwc"),
        ("avg_pool2d", [1, 8, 7, 6], {"kernel_size": 5, "stride": 1}, "bf16-nhwc"),
        ("avg_pool2d", [1, 1, 7, 16], {"kernel_size": 3, "stride": 1}, "fp32-nchw"),
        ("avg_pool1d", [1, 2, 29], {"kernel_size": 7, "stride": 1}, "fp32-nchw"),
        ("avg_pool1d", [1, 8, 29], {"kernel_size": 11, "stride": 1}, "bf16-nhwc"),
    ]),
    "walk": (walk_plan, [
        ("avg_pool2d", [1, channels, 10, 5], {"kernel_size": (9, 4), "stride": 1}, variant)
        for channels, variant in ((1, "fp32-nchw"), (4, "fp32-nhwc"), (8, "bf16-nhwc"))
    ]),
    "deformable_window": (SimpleNamespace(CONFIGS=deformable.WINDOW_CONFIGS), [
        ("deformable_attention", [1, 18, 1, 8], {"shapes": [[6, 3]]}, "fp32-nchw"),
    ]),
    "reduce": (reduce_tiles, [
        ("adaptive_max_pool2d", [2, 3, 11, 9], {"output_size": 1}, "fp32-nchw"),
        ("adaptive_max_pool2d", [1, 3, 41, 31], {"output_size": 1}, "fp32-nchw"),
    ]),
    "resize": (filter_plan, [
        ("interpolate", [1, 1, 19, 7], {"size": [9, 5], "mode": "bilinear"}, "fp32-nchw"),
        ("interpolate", [1, 4, 5, 3], {"size": [9, 5], "mode": "bilinear"}, "fp32-nhwc"),
        ("interpolate", [1, 2, 5, 3], {"size": [9, 5], "mode": "bilinear"}, "fp32-nhwc"),
        ("interpolate", [1, 2, 5, 4], {"size": [19, 8], "mode": "bilinear"}, "bf16-nchw"),
        ("interpolate", [1, 8, 5, 3], {"size": [9, 5], "mode": "bilinear"}, "bf16-nhwc"),
    ]),
    "direct_resize": (direct_plan, [("interpolate", [3, 3, 7, 5], {"size": [4, 9], "mode": "bilinear"}, "fp32-nchw")]),
    "loss": (loss_plan, [("interpolate_cross_entropy", [1, 8, 2, 2], {}, "fp32-nchw")]),
    "deformable": (deformable, [("deformable_attention", [1, 4, 1, 8], {"shapes": [[1, 3], [1, 1]]}, "fp32-nchw")]),
    "roi_align": (roi, [
        ("roi_align", [1, n, 9, width], {"output_size": 2}, "fp32-nchw") for width in (6, 40) for n in (3, 9, 17, 33)
    ]),
    "gather": (gather_plan, [("pad", [2, 3, 9, 10], {"pad": [1, 2, 1, 0], "mode": "reflect"}, "fp32-nchw")]),
    "lrn": (lrn_plan, [("local_response_norm", [2, 40, 2, 3], {"size": 3, "alpha": 1.0}, "fp32-nhwc")]),
    "sampler": (sample_tiles, [
        *(("warp", [1, channels, 16, 5], {}, "fp32-nchw") for channels in (2, 6)),
        *(("warp", [1, channels, 16, 2], {}, "fp32-nhwc") for channels in (4, 8, 12, 40)),
    ]),
}  # fmt: skip


def suited(kernel, config):
    """(a row that the config suits, the table that picks it)."""
    for name, shape, arguments, variant in CALLS[kernel][1]:
        row = Row("", {"op": name, "shape": shape, "args": arguments, "boxes": 2, "labels": [13, 3]}, variant, "train")
        plans = [call.op.plan(call.attrs, buffers_of(call.tensors), {}) for call in record_row(row, DEVICE, dry=True)]
        keys = [c.key for plan in plans for c in plan.choices if c.key[0] == kernel and c.fits(config)]
        if keys:
            return row, dict.fromkeys(keys, tables.entry_of(config))
    pytest.fail("no call suits this config")


@pytest.mark.parametrize(
    ("kernel", "config"),
    [(kernel, config) for kernel, (module, _) in CALLS.items() for config in module.CONFIGS],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, tables.entry_of(value).values())),
)
def test_config(kernel, config, monkeypatch, own_plans, request):
    if kernel == "resize":
        request.getfixturevalue("resizes_by_rows")
    monkeypatch.setattr(roi, "_ENOUGH_PROGRAMS", 24)  # idle programs are slow to interpret
    row, table = suited(kernel, config)
    monkeypatch.setattr(tables, "tuned_for", lambda _: table)
    inputs = row.inputs(DEVICE)
    if kernel == "sampler":  # a smooth flow, well clear of whole pixels
        inputs[1] = (torch.rand_like(inputs[1]) * 0.4 + 0.3 + (torch.rand_like(inputs[1]) < 0.1)).requires_grad_()
    peer = peers.without_extras(row)
    doubles = [exact(value).requires_grad_(value.requires_grad) for value in inputs]
    grad = torch.randn_like(peer(*doubles)).to(inputs[0])
    for result, expected in zip(run(row.ours(), inputs, grad), run(peer, doubles, exact(grad)), strict=True):
        assert_near(result, expected)
