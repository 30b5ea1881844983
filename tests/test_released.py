"""What users stored with a released version still opens."""

import pickle

import pytest
import torch
import torch.export.passes

import tritonops as T
from tests.harness import DEVICE, ROOT, launched
from tritonops.runtime import tables
from tritonops.runtime.compat import tensors_in

RELEASED = ROOT / "tests/released"


def assert_stored_results(model, stored):
    *_, inputs, outputs = stored.values()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        results = model(*(tensor.to(DEVICE) for tensor in tensors_in(inputs)))
    torch.testing.assert_close([result.cpu() for result in tensors_in(results)], tensors_in(outputs))
    assert launched


@pytest.mark.parametrize("pickled_again", [False, True])
def test_an_accelerated_model_of_0_2_3(pickled_again):
    stored = torch.load(RELEASED / "accelerated-0.2.3.pt", weights_only=False)
    model = (pickle.loads(pickle.dumps(stored["model"])) if pickled_again else stored["model"]).to(DEVICE)
    assert_stored_results(model, stored)
    assert "lrn_kernel" in launched or "LrnCall" in launched
    for module in T.restore(model).modules():
        assert not {"_replicate_for_data_parallel", "__setstate__"} & vars(module).keys()
        assert ("forward" in vars(module)) == isinstance(module, torch.nn.ReflectionPad2d)  # which had its own
        assert not module._forward_hooks


def test_a_program_exported_by_0_2_3():
    program = torch.export.passes.move_to_device_pass(torch.export.load(RELEASED / "exported-0.2.3.pt2"), DEVICE)
    assert_stored_results(program.module(), torch.load(RELEASED / "exported-0.2.3-values.pt"))


def test_a_table_of_format_1_is_kept_whole(table):
    table.write_bytes((RELEASED / "tuning-format-1.json").read_bytes())
    entries = dict(tables.tuned_for("NVIDIA A100-SXM4-80GB"))
    tables.record(table, "another GPU", ("a", "b"), {"N": 1})
    assert len(entries) == 12 and tables.entries(tables.read(table), "NVIDIA A100-SXM4-80GB") == entries
