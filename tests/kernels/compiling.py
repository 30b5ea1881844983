"""Compiling for a GPU that is not there. Run in a process without the interpreter."""

import ctypes
import random
import re

import torch

from tritonops import affine_grid
from tritonops.bench.sweep import record_row
from tritonops.bench.workloads import Row
from tritonops.cudnn_bridge import support
from tritonops.ops import sampling
from tritonops.runtime import dispatch
from tritonops.runtime.buffers import buffers_of
from tritonops.runtime.recording import Recorder


def claim_meta_tensors():
    dispatch.is_ours, dispatch.autocasts = lambda _: True, lambda _: False
    sampling.autocasts = dispatch.autocasts
    support._tensor_refusal = lambda tensor, dtypes, _: None if tensor.dtype in dtypes else "dtype"


def launches(op, shape, arguments, variant, mode="train"):
    workload = {"op": op, "shape": shape, "args": arguments, "grid": {"kind": "random", "size": shape[2:]}}
    calls = record_row(Row("", workload, variant, mode), "meta", dry=True)
    return launches_of(calls)


def launches_of(calls):
    plans = [call.op.plan(call.attrs, buffers_of(call.tensors), {}) for call in calls]
    return {launch.source: launch for plan in plans for launch in plan.launches}


def affine_grid_launches():
    """A workload cannot name this op."""
    theta = torch.empty(2, 2, 3, device="meta", requires_grad=True)
    with Recorder(dry=True) as recorder:
        affine_grid(theta, (2, 1, 24, 32), False).sum().backward()
    return launches_of(recorder.calls)


def assert_takes_our_parameters(ptx, launch):
    """The driver trusts us on the parameters' sizes and order."""
    declared = re.findall(r"\.param \.[a-z](\d+)( \.ptr)?", ptx.split(".entry")[1].split(")")[0])
    slots, numbers = launch.parameters()
    passed = [("64", " .ptr")] * len(slots) + [(str(8 * ctypes.sizeof(number)), "") for number in numbers]
    assert declared == passed + [("64", " .ptr")] * 2


CALLS = {
    "max_pool2d": {"kernel_size": 3, "stride": 2, "padding": 1},
    "avg_pool2d": {"kernel_size": 3, "stride": 1, "padding": 1, "count_include_pad": False},
    "lp_pool2d": {"norm_type": 3, "kernel_size": 2},
    "adaptive_max_pool2d": {"output_size": 1, "return_indices": True},
    "adaptive_avg_pool2d": {"output_size": 1},
    "interpolate": {"scale_factor": 1.5},
    "upscale": {},
    "grid_sample": {"align_corners": True},
    "spatial_transformer": {},
    "local_response_norm": {"size": 5},
    "pad": {"pad": [1, 2, 1, 1]},
}


def compile_all(capability, variants):
    claim_meta_tensors()
    names, found = set(), affine_grid_launches()
    for op, arguments in CALLS.items():
        for variant in variants:
            torch.use_deterministic_algorithms(op == "spatial_transformer")
            found |= launches(op, [2, 16, 24, 32], arguments, variant)
    for shape, size, variant in (([2, 8, 23, 17], 7, "bf16-nhwc"), ([2, 3, 41, 31], 1, "fp16-nchw")):
        found |= launches("adaptive_max_pool2d", shape, {"output_size": size}, variant, "infer")
    for source, launch in found.items():
        kernel = source.compile(capability)
        ptx, needs = kernel.asm["ptx"], kernel.metadata
        assert_takes_our_parameters(ptx, launch)
        first_access = re.search(r"griddepcontrol\.wait|\.global\.", ptx.split(".entry")[1])[0]
        assert (first_access == "griddepcontrol.wait") == (capability >= 90)
        assert needs.global_scratch_size == needs.profile_scratch_size == 0
        assert f"sm_{capability}" in ptx
        assert ("atom." in ptx or "red.global" in ptx) == (source.name == "sample_backward_kernel")
        names.add(source.name)
    print(*sorted(names))


def count_kernels():
    claim_meta_tensors()
    draw = random.Random(0)
    bins = [(f"adaptive_{kind}_pool2d", {"output_size": 7}) for kind in ("avg", "max")]
    for op, arguments in [*CALLS.items(), *bins]:
        for variant in ("fp32-nchw", "bf16-nchw", "bf16-nhwc"):
            shapes = [[draw.randint(1, 16), 16, draw.randint(8, 200), draw.randint(8, 200)] for _ in range(200)]
            arguments = {name: value for name, value in arguments.items() if name != "return_indices"}
            print(op, variant, len(set().union(*(launches(op, shape, arguments, variant) for shape in shapes))))
