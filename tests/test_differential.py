"""The random differential run. FUZZ_SEEDS x FUZZ_REPEATS cases per family; the default is a quick slice."""

import os

import pytest

from tests.random_cases import FAMILIES, Draw

SEEDS = int(os.environ.get("FUZZ_SEEDS", 24))
REPEATS = int(os.environ.get("FUZZ_REPEATS", 1))


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_calls_match_float64(family, seed):
    for repeat in range(REPEATS):
        family(Draw(family.__name__, seed, repeat))
