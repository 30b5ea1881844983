"""`tritonops check`: every op, forward and backward, against torch in float64 on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from tqdm import tqdm

import tritonops
from tritonops.bench import peers
from tritonops.bench.timing import stamp
from tritonops.bench.workloads import Row, run, run_exactly
from tritonops.cudnn_bridge.build import bridge_failure, load
from tritonops.runtime.recording import Recorder, call_behind

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-2}

_SIZES = {1: [13], 2: [9, 12], 3: [5, 6, 8]}
_FIELDS = {"grid": {"kind": "random", "size": [6, 5]}, "boxes": 2, "labels": [14, 17]}
_SHAPES = {"deformable_attention": [1, 8, 2, 12]}  # (batch, pixels, heads, channels)
_POOLS = {
    "max_pool": {"kernel_size": 3, "stride": 2, "padding": 1},
    "avg_pool": {"kernel_size": 3, "stride": 2, "padding": 1, "count_include_pad": False},
    "lp_pool": {"norm_type": 2, "kernel_size": 2},
    "adaptive_avg_pool": {"output_size": 3},
    "adaptive_max_pool": {"output_size": 1},
}
_CASES: list[tuple[str, int, dict[str, Any]]] = [
    *((f"{stem}{rank}d", rank, arguments) for stem, arguments in _POOLS.items() for rank in _SIZES),
    ("pool", 2, {"kind": "sum", "kernel_size": 2, "padding": "same_lower", "dilation": 2}),
    ("pool", 2, {"kind": "sum", "kernel_size": (9, 4), "stride": 1}),
    ("upscale", 2, {}),
    ("downscale", 2, {"scale": 3}),
    ("interpolate", 2, {"size": [14, 7]}),
    ("interpolate", 2, {"size": [20, 17], "mode": "bilinear"}),
    ("interpolate", 2, {"size": [4, 5], "mode": "bicubic", "antialias": True}),
    ("interpolate_cross_entropy", 2, {"label_smoothing": 0.1}),
    ("grid_sample", 2, {"align_corners": True}),
    ("spatial_transformer", 2, {}),
    ("warp", 2, {"padding_mode": "border"}),
    ("roi_align", 2, {"output_size": 3}),
    ("deformable_attention", 2, {"shapes": [[2, 3], [1, 2]]}),
    ("local_response_norm", 2, {"size": 5, "alpha": 0.5}),
    ("pad", 2, {"pad": [1, 2, 3, -1], "mode": "reflect"}),
    ("pad_transform", 2, {"before": [1, -2], "after": [0, 3]}),
]


def _compare(ours: Callable[..., Any], theirs: Callable[..., Any], inputs: list[Tensor]) -> tuple[str, list[float]]:
    """(the route, the relative errors of the result and of the worst gradient)."""
    with Recorder(dry=True):  # for the result's shape alone
        grad = torch.randn_like(ours(*inputs))
    pairs = zip(run(ours, inputs, grad), run_exactly(theirs, inputs, grad), strict=True)
    errors = torch.stack([(result.cpu() - wanted).norm() / wanted.norm() for result, wanted in pairs])
    return call_behind(ours, inputs).route, [errors[0].item(), errors[1:].max().item()]


def check() -> bool:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"tritonops {tritonops.__version__}, {stamp()}")
    if failure := bridge_failure():
        print(f"cuDNN bridge: not available, so LRN and pad_transform use Triton. {failure}")
    else:
        print(f"cuDNN bridge: built and loaded, bound to cuDNN {load().bridge_cudnn_version()}")

    theta = torch.randn(2, 2, 3, device=device, requires_grad=True)
    grids = [lambda t, f=f: f(t, (2, 1, 5, 7), False) for f in (tritonops.affine_grid, torch.nn.functional.affine_grid)]
    jobs = [("affine_grid", "fp32", grids[0], grids[1], [theta])]
    for name, rank, arguments in _CASES:
        workload = {"op": name, "shape": _SHAPES.get(name, [2, 8, *_SIZES[rank]]), "args": arguments, **_FIELDS}
        for variant in ("fp32-nchw", "bf16-nhwc") if rank == 2 else ("fp32-nchw",):
            row = Row("check", workload, variant, "train")
            jobs.append((name, variant, row.ours(), peers.without_extras(row), row.inputs(device)))
    lines = []
    for name, variant, ours, theirs, inputs in tqdm(jobs, "checking", leave=False):
        route, errors = _compare(ours, theirs, inputs)
        right = route != "torch" and all(error <= TOLERANCES[inputs[0].dtype] for error in errors)
        lines.append((name, variant, route, *errors, "ok" if right else "FAILED"))
    print(tabulate(lines, ("op", "input", "route", "forward error", "backward error", ""), floatfmt=".1e"))
    if device == "cpu":
        print("No GPU: kernels ran in Triton's interpreter. Not run: compiled kernels, and cuDNN's LRN and padding.")
    failed = sum(line[-1] != "ok" for line in lines)
    print(f"{failed} of {len(lines)} checks FAILED" if failed else f"All {len(lines)} checks passed.")
    return not failed
