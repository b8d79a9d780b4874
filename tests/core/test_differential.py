"""A quick slice of the stress test."""

import pytest
import random_cases


@pytest.mark.parametrize("name", random_cases.CASES)
@pytest.mark.parametrize(("elements", "seeds"), [(300, 60), (30_000, 40), (400_000, 10)])
def test_random_cases_match_the_oracle(name, elements, seeds, device):
    for seed in range(elements, elements + seeds):
        # The oracle of gradients is the slow part, and the CPU's suite runs three times in CI.
        derivatives = device == "cuda" or elements < 1000 or seed % 2 == 0
        random_cases.check(name, seed, elements, [device], derivatives)
