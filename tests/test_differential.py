"""The random differential run. FUZZ_SEEDS x FUZZ_REPEATS cases per family; the default is a quick slice.

Every second seed runs on configs drawn at random, and every third makes torch's calls, routed.
"""

import os
import random

import pytest

import tritonops
from tests.random_cases import FAMILIES, Caller, Draw
from tritonops.engines import filter_plan
from tritonops.runtime import tables
from tritonops.runtime.plan import Plan

SEEDS = int(os.environ.get("FUZZ_SEEDS", 12))
REPEATS = int(os.environ.get("FUZZ_REPEATS", 1))


def choosing_at_random(seed, choose=Plan.choose):
    def choose_any(plan, kernel, shape_class, configs, default, fits=lambda _: True):
        drawn = random.Random(f"{seed} {kernel} {shape_class}").choice([*filter(fits, configs)] or [default])
        plan._tuned = {(kernel, shape_class): tables.entry_of(drawn)}
        return choose(plan, kernel, shape_class, configs, default, fits)

    return choose_any


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_calls_match_float64(family, seed, monkeypatch, within_bounds, request):
    if seed % 2:
        monkeypatch.setattr(Plan, "choose", choosing_at_random(seed))
    if seed % 4 >= 2:  # as for a large call
        monkeypatch.setattr(filter_plan, "WORTH_TABLES", 0)
        request.getfixturevalue("resizes_by_rows")
    caller = tritonops.accelerate(Caller()) if seed % 3 == 2 else None
    for repeat in range(REPEATS):
        family(Draw(family.__name__, seed, repeat, caller))
