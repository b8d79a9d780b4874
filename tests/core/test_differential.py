"""A quick slice of the stress test."""

import pytest
import random_cases

# These cases, and all gradients, have slow oracles. On the CPU, which CI runs, they therefore get
# only a third of the seeds.
COSTLY = {"messages", "group_extremes", "group_softmax", "neighbors", "normals"}


@pytest.mark.parametrize("name", random_cases.CASES)
@pytest.mark.parametrize(("elements", "seeds"), [(300, 60), (30_000, 40), (400_000, 10)])
def test_random_cases_match_the_oracle(name, elements, seeds, device):
    for seed in range(elements, elements + seeds):
        thorough = device == "cuda" or seed % 3 == 0
        if thorough or name not in COSTLY:
            random_cases.check(name, seed, elements, [device], derivatives=thorough)
