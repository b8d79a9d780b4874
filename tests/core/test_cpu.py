"""What the CPU path must not depend on: threads and instruction set."""

import hostile
import numpy as np
import oracle
import pytest
import torch
from oracle import assert_same_bits
from processes import ROOT, python

import torch_reduce as tr


@pytest.mark.parametrize("count", [1, 2, 3, 16])
@pytest.mark.parametrize("shape", [(200_003, 3), (5, 30_000, 3), (40, 5000)])
def test_thread_count_changes_no_bit(count, shape, threads):
    threads(count)
    x = hostile.values(np.random.default_rng(0), "cancelling", shape, torch.float32)
    assert_same_bits(tr.mean(x), oracle.mean(x))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("shape", [(1, 2**63 - 1, 1), (2, 2**62 - 1, 1), (3, 2**58, 9)])
def test_short_lengths_of_the_largest_views(count, shape, threads):
    threads(count)
    result = tr.mean(torch.tensor(4.25).expand(shape), torch.full(shape[:1], 5))
    assert_same_bits(result, torch.full(shape[::2], 4.25))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "name"), [("default", "portable"), ("avx2", "avx2"), ("avx512", "avx512")]
)
def test_each_instruction_set(capability, name):
    sets = ["portable", "avx2", "avx512"]
    if sets.index(name) > sets.index(torch.ops.reduce._instruction_set()):
        pytest.skip(f"this CPU has no {name}")
    script = """
import random_cases, torch
for name in random_cases.CASES:
    for seed in range(12 if name.startswith(("group", "gather", "messages")) else 30):
        random_cases.check(name, seed, 60_000, ["cpu"], derivatives=seed < 6)
print("checked", torch.ops.reduce._instruction_set())
"""
    assert f"checked {name}" in python("-c", script, ATEN_CPU_CAPABILITY=capability)
    edges = [
        "tests/core/test_vector_loops.py",
        "tests/core/test_rounding.py",
        "-k",
        "not cuda and not any_",
    ]
    assert "passed" in python("-m", "pytest", *edges, cwd=ROOT, ATEN_CPU_CAPABILITY=capability)


def test_forked_data_loader_workers():
    clouds = list(torch.randn(4, 100_000, 3))
    expected = [tr.mean(cloud) for cloud in clouds]  # Starts the parent's thread pool.
    loader = torch.utils.data.DataLoader(
        clouds,
        batch_size=None,
        collate_fn=tr.mean,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
    )
    assert_same_bits(list(loader), expected)
