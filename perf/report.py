"""The whole speed report, into perf/results. Takes the options of `tritonops bench`, such as --filter."""

import sys
from pathlib import Path

from tritonops.cli import main

HERE = Path(__file__).parent
SUITES = (
    "workloads",
    "resize",
    "detection",
    "loss",
    "loss_untuned",
    "resize_untuned",
    "untuned",
    "hard",
    "half_sampling",
    "scaling",
)
AGAINST = "eager,compile,cudnn,untuned,deterministic,backend_triton,backend_cudnn"

if __name__ == "__main__":
    files = [str(HERE / f"{suite}.jsonl") for suite in SUITES]
    sys.exit(main(["bench", *files, "--against", AGAINST, "--out", str(HERE / "results"), *sys.argv[1:]]))
