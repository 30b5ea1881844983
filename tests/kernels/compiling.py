"""Compiling for a GPU that is not there. Run in a process without the interpreter."""

import random
import re

import torch

from tritonops import affine_grid
from tritonops.bench.workloads import Row
from tritonops.runtime.buffers import buffers_of
from tritonops.runtime.driver import Binary
from tritonops.runtime.recording import Recorder, meta_as_gpu
from tritonops.tuning.sweep import record_row


def launches(op, shape, arguments, variant, mode="train", **fields):
    workload = {"op": op, "shape": shape, "args": arguments, "grid": {"kind": "random", "size": shape[2:]}}
    calls = record_row(Row("", workload | fields, variant, mode), "meta", dry=True)
    return launches_of(calls)


def launches_of(calls, tuned=None):
    plans = [call.op.plan(call.attrs, buffers_of(call.tensors), tuned or {}) for call in calls]
    return {launch.source: launch for plan in plans for launch in plan.launches}


def affine_grid_launches():
    """A workload cannot name this op."""
    theta = torch.empty(2, 2, 3, device="meta", requires_grad=True)
    with Recorder(dry=True) as recorder:
        affine_grid(theta, (2, 1, 24, 32), False).sum().backward()
    return launches_of(recorder.calls)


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


@meta_as_gpu()
def compile_all(capability, variants):
    names, found = set(), affine_grid_launches()
    for op, arguments in CALLS.items():
        for variant in variants:
            torch.use_deterministic_algorithms(op == "spatial_transformer")
            found |= launches(op, [2, 16, 24, 32], arguments, variant)
    for shape, size, variant in (([2, 8, 23, 17], 7, "bf16-nhwc"), ([2, 3, 41, 31], 1, "fp16-nchw")):
        found |= launches("adaptive_max_pool2d", shape, {"output_size": size}, variant, "infer")
    found |= launches("adaptive_max_pool3d", [2, 8, 50, 3, 2], {"output_size": [1, 9, 9]}, variants[-1])
    found |= launches(
        "max_pool2d", [1, 2, 40, 50], {"kernel_size": 12, "stride": 7, "return_indices": True}, variants[0]
    )
    found |= launches("local_response_norm", [2, 16, 24, 32], {"size": 5, "backend": "triton"}, variants[0])
    wide = {"size": [200, 3], "mode": "bicubic", "antialias": True}
    found |= launches("interpolate", [16, 8, 100, 100], wide, variants[0])
    found |= launches("interpolate", [16, 8, 64, 64], {"scale_factor": 2, "mode": "bilinear"}, variants[-1])
    found |= launches("interpolate", [2, 8, 9, 9], {"size": [5, 14], "mode": "bicubic"}, variants[-1], "infer")
    for boxes in (512, 1):
        found |= launches("roi_align", [2, 16, 24, 32], {"output_size": 7}, variants[0], boxes=boxes)
    found |= launches("deformable_attention", [2, 8, 2, 32], {"shapes": [[2, 3], [1, 2]]}, variants[0])
    found |= launches("avg_pool2d", [2, 16, 24, 32], {"kernel_size": 7, "stride": 1}, variants[0])
    found |= launches(
        "interpolate_cross_entropy", [2, 19, 24, 32], {"label_smoothing": 0.1}, variants[0], labels=[96, 128]
    )
    for source, launch in found.items():
        kernel = source.compile(capability)
        ptx, (slots, numbers) = kernel.asm["ptx"], launch.parameters()
        Binary.of(kernel).with_scratch(len(slots), numbers)
        first_access = re.search(r"griddepcontrol\.wait|\.global\.", ptx.split(".entry")[1])[0]
        assert (first_access == "griddepcontrol.wait") == (capability >= 90)
        assert f"sm_{capability}" in ptx
        assert ("atom." in ptx or "red.global" in ptx) == source.name.endswith(("_backward_kernel", "_window_kernel"))
        names.add(source.name)
    print(*sorted(names))


def _random_call(draw):
    """Shaped as in a model."""
    pick, rank = draw.choice, draw.choice((2, 2, 2, 3))
    sides = (7, 8, 13, 14, 20, 32, 37, 56, 64, 75, 96, 161, 224, 512)[: 14 if rank == 2 else 8]
    shape, size = (
        [pick((1, 2, 16)), pick((1, 3, 4, 19, 32, 150)), *draw.choices(sides, k=rank)],
        draw.choices(sides, k=rank),
    )
    window, mode = pick((2, 3, 5, 7, 9, 11, 15)), pick(("bilinear", "bicubic")) if rank == 2 else "trilinear"
    windows = {"kernel_size": window, "stride": pick((1, 1, 2, 3)), "padding": window // 2}
    calls = [
        ("interpolate", shape, {"size": size, "mode": mode, "antialias": rank == 2 and draw.random() < 0.3}),
        ("interpolate", shape, {"scale_factor": pick((0.25, 0.5, 1.5, 2, 4)), "mode": mode}),
        (f"{pick(('avg', 'avg', 'max'))}_pool{rank}d", [*shape[:2], *(side + 8 for side in shape[2:])], windows),
        (f"adaptive_avg_pool{rank}d", shape, {"output_size": pick((1, 3, 7))}),
        ("interpolate_cross_entropy", shape, {"label_smoothing": pick((0, 0.1))}),
        ("roi_align", shape[:4], {"output_size": 7, "sampling_ratio": pick((0, 2))}),
        ("deformable_attention", [2, 30, 8, pick((16, 24, 32, 64))], {"shapes": [[4, 6], [2, 3]]}),
    ]
    variant = f"{pick(('fp32', 'bf16', 'fp16'))}-{pick(('nchw', 'nhwc'))}"
    return launches(*pick(calls), variant, labels=size, points=pick((1, 2, 4, 6)))


@meta_as_gpu()
def compile_random_calls(capability, seeds):
    """A compiler's crash ends the process, so each kernel is named first."""
    window = {"kernel_size": [10, 6], "stride": 1, "padding": 3}
    crashed_triton_3_9 = launches("avg_pool2d", [8, 3, 64, 67], window, "bf16-nhwc")
    for seed, sources in enumerate([crashed_triton_3_9, *(_random_call(random.Random(n)) for n in range(seeds))]):
        for source in sources:
            print(seed, source.name, flush=True)
            print("compiled", Binary.of(source.compile(capability)).shared)


@meta_as_gpu()
def count_kernels():
    draw = random.Random(0)
    bins = [(f"adaptive_{kind}_pool2d", {"output_size": 7}) for kind in ("avg", "max")]
    for op, arguments in [*CALLS.items(), *bins]:
        for variant in ("fp32-nchw", "bf16-nchw", "bf16-nhwc"):
            shapes = [[draw.randint(1, 16), 16, draw.randint(8, 200), draw.randint(8, 200)] for _ in range(200)]
            arguments = {name: value for name, value in arguments.items() if name != "return_indices"}
            print(op, variant, len(set().union(*(launches(op, shape, arguments, variant) for shape in shapes))))


@meta_as_gpu()
def count_large_windows_and_exponents():
    def count(name, calls):
        print(name, len(set().union(*(launches(*call) for call in calls))))

    for variant in ("fp32-nchw", "bf16-nchw", "bf16-nhwc"):
        for op in ("max_pool2d", "avg_pool2d"):
            sliding = [{"kernel_size": k, "stride": 1, "padding": k // 2} for k in range(33, 63)]
            count("windows", ((op, [2, 16, 4 * k, 4 * k], {"kernel_size": k}, variant) for k in range(17, 47)))
            count("windows", ((op, [2, 16, 96, 128], {"kernel_size": k}, variant) for k in range(17, 47)))
            count("windows", ((op, [2, 16, 96, 128], arguments, variant) for arguments in sliding))
        exponents = [1 + step / 25 for step in range(100)]
        count(
            "exponents", (("lp_pool2d", [2, 8, 16, 16], {"norm_type": p, "kernel_size": 2}, variant) for p in exponents)
        )
        triton = {"size": 5, "backend": "triton"}
        count(
            "exponents", (("local_response_norm", [2, 8, 16, 16], triton | {"beta": p - 1}, variant) for p in exponents)
        )


@meta_as_gpu()
def count_over_changing_sizes():
    draw = random.Random(0)

    def attention():
        shapes = [[draw.randint(1, 60), draw.randint(1, 60)] for _ in range(4)]
        return "deformable_attention", [2, sum(h * w for h, w in shapes), 8, 32], {"shapes": shapes}

    def boxes():
        return "roi_align", [2, 256, 8 * draw.randint(2, 9), draw.randint(20, 90)], {"output_size": 7}

    def resize():
        return (
            "interpolate",
            [8, 64, draw.randint(40, 99), draw.randint(40, 99)],
            {"scale_factor": 2, "mode": "bilinear"},
        )

    for call in (attention, boxes, resize):
        print(len(set().union(*(launches(*call(), "bf16-nhwc", boxes=draw.randint(1, 3000)) for _ in range(100)))))
