"""The docs' code runs."""

import re
import shlex

import pytest

from tests.harness import ON_GPU, ROOT
from tritonops.bench.workloads import read_rows
from tritonops.cli import _parser, main
from tritonops.runtime import tables

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    found = [(page, re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)) for page in PAGES]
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


@blocks("sh")
def test_commands_parse_and_their_scripts_exist(codes):
    for command in re.split(r"&&|\n", "".join(codes).replace("\\\n", "")):
        words = shlex.split(command, comments=True)
        if words[:1] == ["tritonops"]:
            assert _parser().parse_args(words[1:]).run
        assert all((ROOT / word).exists() for word in words if word.endswith(".py"))


@pytest.mark.parametrize("command", ["tune", "bench"])
def test_the_manuals_commands_on_its_workloads(command, tmp_path, table, monkeypatch, capsys):
    page = (ROOT / "docs/tuning.md").read_text()
    (tmp_path / "calls.jsonl").write_text(re.search(r"```jsonl\n(.*?)```", page, re.S)[1])
    words = re.search(rf"^tritonops ({command} .*)", page, re.M)[1].split()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "3")
    status = main([*words, "--filter", "upscale"])
    if ON_GPU:
        assert status == 0 and {path.suffix for path in (tmp_path / words[-1]).iterdir()} == {".csv", ".png"}
    else:
        assert status == 2 and "needs an NVIDIA GPU" in capsys.readouterr().err


@blocks("jsonl")
def test_workloads(codes, tmp_path):
    (tmp_path / "calls.jsonl").write_text("".join(codes))
    assert read_rows([tmp_path / "calls.jsonl"])


@blocks("json")
def test_tables(codes, table):
    table.write_text(codes[0])
    assert tables.read(table)
