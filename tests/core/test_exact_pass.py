"""The CUDA exact pass, from each kernel that calls it, on sums that no interval decides."""

import itertools

import cloud_oracle
import hostile
import jobs
import numpy as np
import oracle
import pytest
import torch
from oracle import assert_same_bits

import torch_reduce as tr

KINDS = ["cancelling", "ties", "special", "huge"]


def on(device, *tensors):
    return [tensor.to(device) for tensor in tensors]


def skip_unless_it_runs_here(path):
    if path not in jobs.paths_of_this_card():
        pytest.skip("this card or build has no clusters")


@pytest.mark.parametrize("path", jobs.SEGMENTED_PATHS)
def test_each_loader_in_each_scope(path, cuda):
    skip_unless_it_runs_here(path)
    rng = np.random.default_rng(0)
    met = set()
    for dtype, kind in itertools.product(oracle.FLOATS, KINDS):
        rows = int(rng.choice([5, 40, 300])) if kind != "cancelling" else 2100
        x = hostile.values(rng, kind, (3, rows, 4), dtype)
        # Some columns are ordinary, so decided and undecided outputs share tiles and warps.
        x[::2, :, 1::2] = torch.randn(2, rows, 2).to(dtype)
        weights = hostile.values(rng, "band", (3 * rows,), torch.float32)
        flat, ptr = x.flatten(0, 1), torch.arange(4) * rows
        if "weighted" in path or "gathered" in path:
            reduce = "mean" if "weighted" in path else "sum"
            expected = oracle.segment(flat, ptr, reduce, weights=weights)
        else:
            expected = oracle.mean(x)
        if "nd rows" in path:
            x = hostile.laid_out(x, "channels_first")
        for speed in jobs.FLOAT64_SPEEDS:
            with jobs.paths(path) as taken, jobs.float64_speed(speed):
                if "weighted" in path or "gathered" in path:
                    actual = tr.segment(*on(cuda, flat, ptr), reduce, weights=weights.to(cuda))
                else:
                    actual = tr.mean(x.to(cuda))
            assert_same_bits(actual, expected, (dtype, kind, speed))
            met |= taken
    assert path in met


@pytest.mark.parametrize("dtype", oracle.FLOATS)
@pytest.mark.parametrize("columns", [1, 3, 4, 8])
def test_groups_that_the_whole_warp_takes_among_tiny_ones(dtype, columns, device):
    rng = np.random.default_rng(0)
    sizes = [*[2] * 150, 700, 0, 90, *[1] * 150, 1000]
    x = torch.cat([hostile.values(rng, "cancelling", (size, columns), dtype) for size in sizes])
    ptr, order = torch.tensor([0, *sizes]).cumsum(0), torch.arange(len(x))
    for reduce in ("mean", "max"):
        expected = oracle.segment(x, ptr, reduce)
        assert_same_bits(tr.segment(*on(device, x, ptr), reduce), expected, reduce)
        actual = tr.segment(*on(device, x, ptr), reduce, order.to(device))
        assert_same_bits(actual, expected, (reduce, "through an order"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("groups", "rows", "columns"), [(13, 30, 500), (19, 120, 85), (5, 400, 99)]
)
def test_interleaved_thread_groups(groups, rows, columns, dtype, device):
    """On an H100, a block takes 16, 8 or 2 outputs side by side."""
    rng = np.random.default_rng(0)
    kinds = itertools.islice(itertools.cycle(KINDS), groups)
    x = torch.stack([hostile.values(rng, kind, (rows, columns), dtype) for kind in kinds])
    x[..., ::3] = torch.randn(x[..., ::3].shape).to(dtype)
    # Equal weights within a sum keep its terms cancelling, and its quotient on a midpoint.
    of_rows = (torch.arange(groups) + 3.0).repeat_interleave(rows).to(dtype)
    of_elements = of_rows[:, None] + (torch.arange(columns) % 37).to(dtype)
    flat, mask = x.flatten(0, 1), torch.rand(groups, rows) < 0.99
    # One group is empty.
    ptr = torch.tensor([0, 1, *range(1, groups + 1)]) * rows
    for weights in (of_rows, of_elements):
        expected = oracle.segment(flat, ptr, "mean", weights=weights)
        actual = tr.segment(*on(device, flat, ptr), "mean", weights=weights.to(device))
        assert_same_bits(actual, expected, weights.shape)
    expected = oracle.mean(x, mask=mask)
    for speed in jobs.FLOAT64_SPEEDS:
        with jobs.float64_speed(speed):
            assert_same_bits(tr.mean(x.to(device), mask=mask.to(device)), expected, speed)


def test_interleaved_thread_groups_of_other_jobs(device):
    rng = np.random.default_rng(0)
    x = hostile.values(rng, "cancelling", (30_000, 32), torch.float32)
    index = torch.randint(1000, (len(x),))
    # The groups are crowded, so the sort's fallback runs, with its large blocks.
    with jobs.paths("lone rows"):
        assert_same_bits(tr.scatter(*on(device, x, index), 1000), oracle.scatter(x, index, 1000))
    # A long group lies among the short ones.
    ptr = torch.tensor([0, *[30] * 100, 5000, *[30] * 100]).cumsum(0)
    integers = torch.randint(-(2**40), 2**40, x.shape)
    for reduce in ("sum", "max"):
        actual = tr.segment(*on(device, integers, ptr), reduce)
        assert_same_bits(actual, oracle.segment(integers, ptr, reduce), reduce)
    clouds = x[:4000, :12].clamp(-(2.0**60), 2.0**60).unflatten(0, (100, 40))
    assert_same_bits(tr.covariance(clouds.to(device)), cloud_oracle.covariance(clouds))


@pytest.mark.parametrize("scope", ["warp", "block"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_masked_clouds_and_their_epilogues(scope, dtype, device):
    rng = np.random.default_rng(0)
    x = torch.cat(
        [hostile.values(rng, kind, (2, 150, 3), dtype) for kind in ("band", "cancelling")]
    )
    x, mask = x.clamp(-(2.0**60), 2.0**60), torch.rand(4, 150) < 0.99
    points, keep = on(device, x, mask)
    with jobs.paths(f"segmented/general/{scope}"):
        assert_same_bits(tr.mean(points, mask=keep), oracle.mean(x, mask=mask))
    with jobs.paths(f"covariance/{scope}"):
        assert_same_bits(tr.covariance(points, mask=keep), cloud_oracle.covariance(x, mask=mask))
    with jobs.paths(f"center/{scope}"):
        assert_same_bits(tr.normalize(points, mask=keep), cloud_oracle.normalize(x, mask=mask))


@pytest.mark.parametrize("loader", [None, "nd scalar", "nd rows", "nd vec4", "strided"])
def test_only_some_blocks_of_an_output_need_the_exact_pass(loader, device):
    """The retry and the exact pass must agree on which rows belong to each block."""
    rng = np.random.default_rng(0)
    x = torch.zeros(32, 2**17)
    for row in x:
        first = int(rng.integers(2**17 - 5))
        row[rng.integers(2**17, size=3000)] = torch.randint(1, 99, (3000,)) * 2.0**-90
        row[first : first + 5] = torch.tensor([2.0**100, 1, 2.0**-100, -(2.0**100), -1])
    # Without the four large values, a float64 sum is exact.
    expected = x.double().masked_fill(x.abs() >= 1, 0).sum(1).float()
    x = x.mT.contiguous().mT if loader == "nd vec4" else x
    with jobs.paths(loader and f"segmented/{loader}/grid"):
        assert_same_bits(tr.sum(x.to(device), dim=1), expected)


@pytest.mark.parametrize("scope", ["block", "grid"])
@pytest.mark.parametrize("loader", ["strided", "nd scalar"])
def test_a_small_term_that_only_a_second_word_keeps(loader, scope, device):
    x = torch.zeros(8, 16_384)
    x[:, :3] = torch.tensor([2.0**60, -(2.0**60), 3 * 2.0**-40])
    # In some outputs the large terms cancel within one block, and in others across blocks.
    x = torch.stack([row[torch.randperm(len(row))] if k % 2 else row for k, row in enumerate(x)])
    x[0, [0, 1, 2, 8192]] = x[0, [0, 8192, 2, 1]]
    for speed in jobs.FLOAT64_SPEEDS:
        with jobs.paths(f"segmented/{loader}/{scope}"), jobs.float64_speed(speed):
            assert_same_bits(tr.sum(x.to(device), dim=1), torch.full((8,), 3 * 2.0**-40), speed)
