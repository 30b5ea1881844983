"""The docs' code runs."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.harness import ON_GPU, ROOT, python
from tritonops.bench.workloads import read_rows
from tritonops.runtime import tables

RECIPES = ROOT / "docs/frameworks.md"
PAGES = [ROOT / "README.md", *sorted({*ROOT.glob("docs/*.md")} - {RECIPES})]
QUICK_TESTS = "(random_calls and 10-pad) or (test_samples and local_response)"


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def blocks(language):
    found = [(page, blocks_of(page, language)) for page in PAGES]
    return pytest.mark.parametrize("codes", [pytest.param(codes, id=page.name) for page, codes in found if codes])


@blocks("python")
def test_python(codes, table, monkeypatch):
    """A page's blocks run in order, and assert what they show."""
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "3")
    names = {"__name__": "docs"}
    for code in codes:
        if not ON_GPU and "tritonops.tune(" in code:
            with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
                exec(code.replace('"cuda"', '"cpu"'), names)
        else:
            exec(code if ON_GPU else code.replace('"cuda"', '"cpu"'), names)


RECIPE = """
import sys
from tests import harness
harness.install()
for code in sys.argv[1:]:
    harness.launched.clear()
    exec(code if harness.ON_GPU else code.replace('"cuda"', '"cpu"'), names := {"__name__": "docs"})
    assert harness.launched, code
    names["tritonops"].disable()
"""


def test_each_recipe_runs_our_kernels(tmp_path, monkeypatch):
    """In a process of their own, since frameworks patch torch and the environment."""
    codes = blocks_of(RECIPES, "python")
    codes = [code for code in codes if all(map(find_spec, re.findall(r"^import (\w+)$", code, re.M)))]
    if not codes:
        pytest.skip("needs the dev extra")
    monkeypatch.chdir(tmp_path)
    python(RECIPE, *codes, YOLO_CONFIG_DIR=tmp_path, YOLO_OFFLINE="true", HF_HUB_OFFLINE=1)


def commands():
    """Each line of each shell block, after the block's exports."""
    for page in PAGES:
        for block in blocks_of(page, "sh"):
            lines = [line.partition(" #")[0].strip() for line in block.replace("\\\n", "").splitlines()]
            exports = [line for line in lines if line.startswith("export ")]
            for line in [line for line in lines if line not in exports]:
                yield pytest.param("\n".join([*exports, line]), id=re.sub(r"\W+", "_", line)[:48])


@pytest.fixture
def small_clone(tmp_path):
    """A copy of the repository whose workloads files hold the manual's last example alone."""
    for name in ("tritonops", "tests", "perf", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("results"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    example = blocks_of(ROOT / "docs/tuning.md", "jsonl")[0].splitlines()[-1]
    for path in (tmp_path / "calls.jsonl", *tmp_path.glob("perf/*.jsonl")):
        path.write_text(example)
    (tmp_path / "perf/results").mkdir()
    (tmp_path / "bin").mkdir()
    for name in ("python", "pip", "pytest", "tritonops"):
        module = "" if name == "python" else f"-m {name}"
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {module} "$@"\n')
        (tmp_path / "bin" / name).chmod(0o755)
    return tmp_path


@pytest.mark.parametrize("command", list(commands()))
def test_shell(command, small_clone):
    """Commands run as written. The settings keep pip offline, and pytest to one test of each file named."""
    if "compute-sanitizer" in command and not (ON_GPU and shutil.which("compute-sanitizer")):
        pytest.skip("needs a GPU and the CUDA toolkit")
    settings = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | {
        "PATH": f"{small_clone / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join([str(small_clone), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "TRITONOPS_HOME": str(small_clone / "home"),
        "LOKY_MAX_CPU_COUNT": "3",
        "PIP_TARGET": str(small_clone / "site"),
        "PIP_NO_INDEX": "1",
        "PIP_NO_DEPS": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards
        "PYTEST_ADDOPTS": f"-k '{QUICK_TESTS}'",
        "PYTEST_XDIST_AUTO_NUM_WORKERS": "0",
    }
    if "perf/binaries" in command:  # it compiles, with or without a GPU
        settings["TRITON_INTERPRET"] = "0"
    done = subprocess.run(
        ["sh", "-ec", command], cwd=small_clone, env=settings, capture_output=True, text=True, timeout=600
    )
    if not ON_GPU and re.search(r"perf/|tritonops (tune|bench)", command):
        status = (
            1 if re.search(r"perf/(host|models|binaries)", command) else 2
        )  # an exception, or the command line's refusal
        assert done.returncode == status and "needs an NVIDIA GPU" in done.stderr, done.stdout + done.stderr
        return
    assert done.returncode == 0, done.stdout + done.stderr
    if folder := re.search(r"--out (\w+)", command):
        assert {path.suffix for path in (small_clone / folder[1]).iterdir()} == {".csv", ".png"}
    if "examples/train.py" in command:
        losses = re.findall(r"^(?:torch|tritonops) +\S+ +(\S+) +\S+ +(\S+)", done.stdout, re.M)
        assert len(losses) == 2 and all(float(last) < float(first) for first, last in losses)
        assert "Largest difference in gradients" in done.stdout


@blocks("jsonl")
def test_workloads(codes, tmp_path):
    (tmp_path / "calls.jsonl").write_text("".join(codes))
    assert read_rows([tmp_path / "calls.jsonl"])


@blocks("json")
def test_tables(codes, table):
    table.write_text(codes[0])
    assert tables.read(table)
