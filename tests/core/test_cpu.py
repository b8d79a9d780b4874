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


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_skip_nonfinite_looks_at_every_tile_of_a_wide_row(count, dtype, threads):
    threads(count)
    x = hostile.values(np.random.default_rng(0), "normal", (4, 150, 520), dtype)
    x[:, ::7, 0], x[:, 1::5, -1], x[2:, ::2, 300] = torch.nan, torch.inf, -torch.inf
    kept = {"lengths": torch.tensor([150, 0, 65, 3]), "mask": torch.rand(4, 150) < 0.9}
    for options in ({}, kept):
        for ours, theirs in [(tr.mean, oracle.mean), (tr.bounds, oracle.bounds)]:
            expected = theirs(x, skip_nonfinite=True, fill=2, **options)
            assert_same_bits(ours(x, skip_nonfinite=True, fill=2, **options), expected)


def test_skip_nonfinite_marks_only_rows_within_the_lengths():
    x = torch.tensor(4.25).expand(2, 2**50, 300)
    result = tr.mean(x, torch.tensor([5, 70]), skip_nonfinite=True)
    assert_same_bits(result, torch.full((2, 300), 4.25))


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
    is_costly = name.startswith(("group", "gather", "messages", "neighbors", "normals"))
    for seed in range(12 if is_costly else 30):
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
