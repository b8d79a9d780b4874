"""A quick slice of the stress test."""

import pytest
import stress


@pytest.mark.parametrize("name", stress.CASES)
@pytest.mark.parametrize(("elements", "seeds"), [(300, 60), (30_000, 40), (400_000, 10)])
def test_random_cases_match_the_oracle(name, elements, seeds, device):
    for seed in range(elements, elements + seeds):
        stress.check(name, seed, elements, [device])
