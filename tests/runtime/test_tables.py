import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tritonops as T
from tests.harness import DEVICE, randn
from tests.kernels.test_configs import CALLS
from tritonops.ops.lrn.lrn_plan import SCAN_CONFIGS
from tritonops.runtime import devices, tables
from tritonops.runtime.buffers import buffers_of
from tritonops.runtime.recording import Recorder

GPU = devices.gpu_name(torch.device(DEVICE))
# As the first release wrote it. Every later one must read it.
FORMAT_1 = """{"format": 1, "gpus": {"%s": {"gather": {
    "copy constant bytes=4,4 flat=4": {"BYTES": 4, "VECTORS": 8, "num_warps": 4}}}}}"""


def chosen_for_a_pad():
    with Recorder() as recorder:
        assert T.pad(randn(4), (1, 0)).shape == (5,)
    ((operation, attrs, tensors),) = recorder.calls
    return operation.plan(attrs, buffers_of(tensors), tables.tuned_for(GPU)).choices[0].chosen.kwargs


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_a_format_1_table_is_used(table, start):
    table.write_text(start + FORMAT_1 % GPU)
    assert chosen_for_a_pad() == {"BYTES": 4, "VECTORS": 8}


def test_another_gpus_entries_and_unknown_configs_are_not(table):
    table.write_text(FORMAT_1 % "another GPU")
    tables.record(table, GPU, ("gather", "copy constant bytes=4,4 flat=4"), {"BYTES": 3, "VECTORS": 8, "num_warps": 4})
    assert chosen_for_a_pad()["BYTES"] == 16 and len(tables.read(table)) == 2


@pytest.mark.parametrize(
    "text", [FORMAT_1[:50], "", "[]", '{"format": 2, "gpus": {}}', '{"format": 1, "gpus": {"a": 3}}']
)
def test_a_damaged_table_is_named_and_left(table, text):
    table.write_text(text)
    with pytest.warns(RuntimeWarning, match=str(table)):
        assert chosen_for_a_pad()["BYTES"] == 16
    with pytest.raises(tables.DamagedTableError):
        tables.record(table, GPU, ("a", "b"), {})
    assert table.read_text() == text


def test_writers_at_once_lose_nothing(table):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: tables.record(table, GPU, ("kernel", str(i)), {"N": i}), range(24)))
    assert len(json.loads(table.read_text())["gpus"][GPU]["kernel"]) == 24


def test_every_shipped_entry_is_a_listed_config():
    entries = tables.entries(tables.read(tables.SHIPPED), "NVIDIA H100 80GB HBM3")
    assert entries
    for (kernel, _), entry in entries.items():
        assert entry in map(tables.entry_of, SCAN_CONFIGS if kernel == "lrn_scan" else CALLS[kernel][0].CONFIGS)


def test_recording_keeps_other_keys_and_the_mode(table):
    table.write_text(json.dumps({"format": 1, "gpus": {}, "note": "ours"}))
    table.chmod(0o664)
    tables.record(table, GPU, ("a", "b"), {"N": 1})
    assert json.loads(table.read_text())["note"] == "ours" and table.stat().st_mode & 0o777 == 0o664


@pytest.mark.parametrize(("name", "value"), [("TRITONOPS_TABLE", "~/tuning.json"), ("TRITONOPS_HOME", "~")])
def test_a_tilde_is_the_home_folder(name, value, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(name, value)
    assert tables.user_table() == tmp_path / "tuning.json"
