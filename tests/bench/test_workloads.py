import pandas as pd
import pytest

from tests.harness import ON_GPU, ROOT, assert_same_bits, exact, launched
from tritonops.bench import peers, report
from tritonops.bench.workloads import Row, WorkloadError, read_rows
from tritonops.cli import main

LINE = '{"name": "=stem $1", "op": "max_pool2d", "shape": [2, 8, 16, 16], '
LINE += '"args": {"kernel_size": 2}, "variants": ["bf16-nhwc"]}'


@pytest.fixture
def workloads(tmp_path):
    return tmp_path / "mine.jsonl"


def test_the_suite_and_its_floor():
    rows = {row.label: row for row in read_rows([ROOT / "perf/workloads.jsonl"])}
    assert len(rows) == 232
    inputs = 128 * 64 * 112 * 112
    assert rows["resnet-stem bf16-nchw infer"].floor_bytes() == inputs * 2 * 5 // 4
    assert rows["resnet-stem bf16-nchw train"].floor_bytes() == 2 * (inputs * 2 * 5 // 4 + inputs // 4)


def test_blank_lines_crlf_and_a_bom_read_as_clean(workloads):
    workloads.write_text(f"{LINE}\n{LINE}\n")
    clean = read_rows([workloads])
    workloads.write_bytes(f"\ufeff{LINE}\r\n\r\n  \r\n{LINE}".encode())
    assert read_rows([workloads]) == clean and len(read_rows([workloads], "train")) == 2


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("}", "", "not JSON"),
        ("max_pool2d", "conv2d", '"op"'),
        ("[2, 8,", "[0, 8,", '"shape"'),
        (": 2}", ": 0}", "kernel_size"),
        ("kernel_size", "window", "window"),
        ("bf16-nhwc", "int4", '"variants"'),
        ('["bf16-nhwc"]', "[]", '"variants"'),
        ('"variants": ["bf16-nhwc"]', '"modes": []', '"modes"'),
        ('"args"', '"arg"', "unknown field"),
    ],
)
def test_a_bad_line_is_reported_by_number(workloads, old, new, cause):
    workloads.write_text(f"{LINE}\n\n{LINE.replace(old, new)}\n")
    with pytest.raises(WorkloadError, match=f"line 3: .*{cause}"):
        read_rows([workloads])


def test_the_command_line_names_the_cause(workloads, capsys):
    workloads.write_text(LINE, encoding="utf-16")
    assert main(["tune", str(workloads)]) == 2 and "UTF-8" in capsys.readouterr().err
    workloads.write_text(LINE)
    assert (
        main(["bench", str(workloads), "--filter", "absent"]) == 2 and "no workload matches" in capsys.readouterr().err
    )
    if not ON_GPU:
        assert main(["tune", str(workloads)]) == 2 and "needs an NVIDIA GPU" in capsys.readouterr().err


def test_summary_csv_and_plots(tmp_path):
    common = {
        "suite": "s",
        "family": "pool",
        "variant": "v",
        "mode": "infer",
        "series": None,
        "at": None,
        "bytes": 9,
        "floor": 1,
        "measured_on": "a GPU",
    }
    table = pd.DataFrame(
        [
            common | {"name": "=1+1 $x^", "tritonops": 2, "eager": 8, "compile": 4},
            common | {"name": "b", "tritonops": 1, "eager": 8, "compile": 16},
        ]
    )
    means = report.summary(table).iloc[0]
    assert (means.over_best_peer, means.worst_row) == pytest.approx((4, 2))
    report.write_csv(table, tmp_path / "results.csv")
    assert pd.read_csv(tmp_path / "results.csv")["name"][0] == "'=1+1 $x^"
    report.plot_results(table, tmp_path)
    assert {path.name for path in tmp_path.glob("*.png")} == {"s-pool-infer.png", "s-summary.png"}
    report.plot_results(table.assign(family=["\u00e9", "\u00fc"]), tmp_path)
    assert len(list(tmp_path.glob("*.png"))) == 4


@pytest.mark.gpu
def test_the_reference_for_a_long_resize_has_the_gpus_rule():
    arguments = {"size": [191_536], "mode": "nearest-exact"}
    row = Row("", {"op": "interpolate", "shape": [1, 2, 127_691], "args": arguments}, "fp32-nchw", "infer")
    (x,) = row.inputs("cuda")
    assert_same_bits(row.ours()(x), peers.reference(row, x.device)(exact(x)))
    assert launched == ["gather_kernel"]
