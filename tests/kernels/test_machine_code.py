"""Every supported Triton gives the benchmark's kernels the accesses that they were timed with.

Triton 3.8 turned a sampler's stores across its planes, which cost six times the time and changed no result.
After a change that is meant, time it with perf/binaries.py, and run this under the oldest and the newest
Triton with UPDATE_MACHINE_CODE=1.
"""

import itertools
import json
import os
from pathlib import Path

import triton

from tests.harness import python

RECORD = Path(__file__).with_name("machine_code.json")


def test_widths_layouts_and_barriers():
    recorded = json.loads(RECORD.read_text())
    output = python(f"from tests.kernels.machine_code import *; describe({list(recorded)})", interpret=False)
    found = json.loads(output.splitlines()[-1])
    # Each Triton's own reductions and assembler decide how many barriers and spills there are.
    version = triton.__version__.rpartition(".")[0]
    for label, kernels in found.items():
        for kernel, wanted in itertools.zip_longest(kernels, recorded[label], fillvalue={}):
            counts = {name: (kernel.pop(name), wanted.pop(name, {})) for name in ("barriers", "spills")}
            if not os.environ.get("UPDATE_MACHINE_CODE"):
                assert kernel == wanted, label
                assert all(count <= known.get(version, max(known.values())) for count, known in counts.values()), label
            kernel |= {name: known | {version: count} for name, (count, known) in counts.items()}
    if os.environ.get("UPDATE_MACHINE_CODE"):
        RECORD.write_text(json.dumps(found, indent=1) + "\n")
