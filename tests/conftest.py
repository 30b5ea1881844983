"""One suite for both machines: compiled kernels on a GPU, or else the same kernels interpreted."""

import gc
import os
import re
import tempfile

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
_home = tempfile.TemporaryDirectory(prefix="tritonops-tests-")
os.environ["TRITONOPS_HOME"] = _home.name
torch.set_num_threads(1)

import tritonops  # noqa: E402
from tests import bounds, harness  # noqa: E402
from tritonops.acceleration.overrides import registration  # noqa: E402
from tritonops.ops.resize import direct_plan  # noqa: E402
from tritonops.runtime.cache import forget_tuning, runs  # noqa: E402

harness.install()


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    harness.launched.clear()
    yield
    tritonops.disable()
    if registration.holders:
        gc.collect()  # an accelerated model that a test left in a cycle


@pytest.fixture
def within_bounds(monkeypatch, own_plans):
    bounds.check_accesses(monkeypatch)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def own_plans():
    """For a test that changes how plans are made: it takes none from other tests, and leaves none."""
    runs.clear()
    yield
    runs.clear()


@pytest.fixture
def resizes_by_rows(monkeypatch, own_plans):
    """Small calls take the kernel that large ones do."""
    monkeypatch.setattr(direct_plan, "wins", lambda *_: False)


# Tests that lean on the internals of torch or of Triton's compiler, and a few of every kernel.
VERSION_SENSITIVE = re.compile(
    r"test_scope|test_tracing.py::test_(a_whole_model.False-acc|routed|regions|a_trace|onnx|an_export)|test_released"
    r"|test_arguments|test_driver|test_warm_calls|test_machine_code|kernel_compiles.80|test_torch_func.max"
    r"|match_float64.[0-2]-|each_recipe"
)


def pytest_itemcollected(item):
    if VERSION_SENSITIVE.search(item.nodeid):
        item.add_marker("version_sensitive")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def table(tmp_path, monkeypatch):
    """The path of the user's tuning table, which does not exist yet."""
    monkeypatch.setenv("TRITONOPS_TABLE", str(tmp_path / "tuning.json"))
    forget_tuning()
    yield tmp_path / "tuning.json"
    forget_tuning()
