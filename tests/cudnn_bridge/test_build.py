import ctypes
import os
import signal
import time

import pytest
import torch

from tests.harness import DEVICE, python, start_python
from tritonops.cudnn_bridge import build
from tritonops.cudnn_bridge.calls import int_array

LOAD = "from tritonops.cudnn_bridge.build import load; print('cuDNN', load().bridge_cudnn_version())"
CALL = f"""
import torch, tritonops
print(tritonops.upscale(tritonops.pad_transform(torch.ones(1, 1, 1).to("{DEVICE}"), [1], [0])).sum().item())
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONOPS_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def test_binds_to_torchs_cudnn():
    assert build.load().bridge_cudnn_version() == torch.backends.cudnn.version()


def test_a_cudnn_status_becomes_an_exception():
    with pytest.raises(RuntimeError, match="cudnnSetLRNDescriptor failed with CUDNN_STATUS_BAD_PARAM"):
        build.load().bridge_describe_lrn(ctypes.byref(ctypes.c_void_p()), 0, int_array([1, 20, 1, 1]), 17, 1, 1, 1)


def test_import_builds_nothing(home):
    assert "False" in python("import sys, tritonops; print('torch._dynamo' in sys.modules)")
    assert not home.exists()


def test_eight_cold_processes(home):
    for process in [start_python(LOAD + CALL, TRITON_CACHE_DIR=home / "triton") for _ in range(8)]:
        assert f"cuDNN {torch.backends.cudnn.version()}\n4.0" in process.communicate(timeout=300)[0]
    assert len(list((home / "bridge").iterdir())) == 1


def test_a_killed_build_leaves_nothing_stuck(home, tmp_path):
    compiler = tmp_path / "slow-c++"
    compiler.write_text(
        f'#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\necho half > "$2"\necho $$ > {tmp_path}/pid\nexec sleep 60\n'
    )
    compiler.chmod(0o700)
    process, pid = start_python(LOAD, CXX=compiler), tmp_path / "pid"
    while not (pid.exists() and pid.read_text()):
        assert process.poll() is None
        time.sleep(0.05)
    process.kill()
    os.kill(int(pid.read_text()), signal.SIGKILL)
    process.communicate()
    assert ctypes.CDLL(str(build.build())).bridge_free


def test_no_compiler_says_what_to_install(home, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(RuntimeError, match=r"Install g\+\+"):
        build.build()


def test_a_new_torch_or_source_rebuilds(home, tmp_path, monkeypatch):
    libraries = {build.build()}
    monkeypatch.setattr(torch, "__version__", "9.9")
    libraries.add(build.build())
    edited = tmp_path / "bridge.cpp"
    edited.write_text(build.SOURCE.read_text() + "\n")
    monkeypatch.setattr(build, "SOURCE", edited)
    assert len(libraries | {build.build()}) == 3


def test_only_we_can_write_the_folder(home):
    folder = build.build().parent
    assert folder.stat().st_mode & 0o077 == 0
    folder.chmod(0o777)
    with pytest.raises(RuntimeError, match="Other users can write"):
        build.build()


def test_an_unwritable_home(tmp_path):
    (tmp_path / "file").touch()  # root can write anywhere, except beneath a file
    unwritable = tmp_path / "file/home"
    assert "4.0" in python(LOAD + CALL, HOME=unwritable, TRITONOPS_HOME=unwritable, TRITON_CACHE_DIR=unwritable)


def test_without_a_compiler_the_default_is_triton(home):
    code = """
import torch, tritonops as T
from tests import harness
from tritonops.cudnn_bridge import support
from tritonops.check import check
harness.install()
support._tensor_refusal = lambda *_: None  # as on a GPU
x = harness.randn(2, 8, 3, 3)
harness.compare(lambda x: T.local_response_norm(x, 3), lambda x: torch.nn.functional.local_response_norm(x, 3), x)
assert T.pad_transform(x, [1], [0]).shape[-1] == 4 and harness.launched == ["lrn_kernel"] * 2 + ["gather_kernel"]
try:
    T.local_response_norm(x, 3, backend="cudnn")
except RuntimeError as error:
    print("refused:", error)
T.check._CASES[:] = T.check._CASES[-3:]
assert check()
"""
    output = python(code, CXX="no-such-compiler")
    assert 'refused: backend="cudnn"' in output and "use Triton. The cuDNN bridge needs a C++ compiler" in output
