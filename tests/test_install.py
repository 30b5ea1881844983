"""What a user does first: install, and check."""

import os
import shutil
import subprocess
import sys

from tests.harness import ROOT


def test_a_wheel_installs_and_passes_check_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "tritonops", source / "tritonops")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True, capture_output=True)
    shutil.rmtree(source)
    assert (site / "tritonops/runtime/shipped_table.json").exists()
    settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    settings |= {"PYTHONPATH": str(site), "TRITONOPS_HOME": str(tmp_path / "home")}
    done = subprocess.run([site / "bin/tritonops", "check"], cwd=tmp_path, env=settings, capture_output=True, text=True)
    assert done.returncode == 0 and "All 53 checks passed" in done.stdout, done.stdout + done.stderr
