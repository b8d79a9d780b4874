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
