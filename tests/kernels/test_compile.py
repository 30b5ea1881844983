import os

import pytest

from tests.harness import python

KERNELS = "affine_grid gather lrn lrn_repair lrn_scan reduce restage sample sample_backward stencil winners"
KERNELS += " resize long_resize filter_tables filter_totals deformable deformable_backward roi_align roi_align_backward"
KERNELS += " loss loss_total loss_gradient deformable_window walk direct_resize"


@pytest.mark.parametrize(
    ("capability", "variants"),
    [
        (90, ("fp32-nchw", "bf16-nhwc", "fp64-nhwc-sliced")),
        (70, ("fp16-nchw",)),
        (80, ("fp16-nchw",)),
        (100, ("fp16-nchw", "bf16-nhwc")),
    ],
)
def test_every_kernel_compiles(capability, variants):
    output = python(f"from tests.kernels.compiling import *; compile_all({capability}, {variants})", interpret=False)
    assert set(output.splitlines()[-1].split()) == {f"{name}_kernel" for name in KERNELS.split()}


def test_random_calls_compile_and_fit_any_gpus_shared_memory():
    seeds = int(os.environ.get("COMPILE_SEEDS", 2))
    code = f"from tests.kernels.compiling import *; compile_random_calls(90, {seeds})"
    lines = python(code, interpret=False, timeout=600 + 30 * seeds).splitlines()
    shared = [int(line.split()[1]) for line in lines if line.startswith("compiled")]
    assert len(shared) > 2 * seeds and max(shared) <= 64 << 10


def test_200_random_shapes_need_at_most_10_kernels_for_both_directions():
    output = python("from tests.kernels.compiling import *; count_kernels()", interpret=False)
    counts = [line.split() for line in output.splitlines() if line[-1:].isdigit()]
    assert len(counts) == 39 and [count for count in counts if not 1 <= int(count[2]) <= 10] == []


def test_large_windows_and_exponents_are_run_time_values():
    output = python("from tests.kernels.compiling import *; count_large_windows_and_exponents()", interpret=False)
    counts = [line.split() for line in output.splitlines() if line[-1:].isdigit()]
    assert len(counts) == 24 and all(
        1 <= int(count) <= {"windows": 12, "exponents": 4}[kind] for kind, count in counts
    ), counts


def test_changing_levels_box_counts_and_sizes_compile_little():
    output = python("from tests.kernels.compiling import *; count_over_changing_sizes()", interpret=False)
    attention, boxes, resize = map(int, output.splitlines()[-3:])
    assert attention <= 4 and boxes <= 3 and resize <= 6, output


def test_a_triton_that_is_set_to_keep_only_binaries(tmp_path):
    code = """
from tests.kernels.compiling import *
with meta_as_gpu():
    print(Binary.of(next(iter(affine_grid_launches())).compile(90)).name)
"""
    assert "affine_grid" in python(code, interpret=False, TRITON_STORE_BINARY_ONLY=1, TRITON_CACHE_DIR=tmp_path)
