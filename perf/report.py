"""The whole speed report, into perf/results. Takes the options of `tritonops bench`, such as --filter."""

import sys
from pathlib import Path

import pandas as pd

from tritonops.bench.report import plot_summary
from tritonops.cli import main

HERE = Path(__file__).parent
HEADLINE = ("workloads", "resize", "detection", "loss")
SUITES = (
    *HEADLINE,
    "resize_untuned",
    "loss_untuned",
    "detection_untuned",
    "weak",
    "untuned",
    "hard",
    "half_sampling",
    "scaling",
)
AGAINST = "eager,compile,cudnn,untuned,deterministic,backend_triton,backend_cudnn"

if __name__ == "__main__":
    files = [str(HERE / f"{suite}.jsonl") for suite in SUITES]
    if status := main(["bench", *files, "--against", AGAINST, "--out", str(HERE / "results"), *sys.argv[1:]]):
        sys.exit(status)
    if not sys.argv[1:]:
        rows = pd.read_csv(HERE / "results/results.csv").query("suite in @HEADLINE")
        plot_summary(rows.assign(suite="headline"), HERE / "results", "headline")
