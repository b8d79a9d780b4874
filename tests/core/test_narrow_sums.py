"""The edges of what CUDA does in float32 and in integers, in place of float64."""

import itertools
import math
import random
from fractions import Fraction

import cloud_oracle
import hostile
import jobs
import numpy as np
import oracle
import pytest
import torch
from oracle import FORMATS, assert_same_bits

import torch_reduce as tr

NARROW = [torch.float16, torch.bfloat16, torch.float32]


def forced(paths, device):
    """Runs a loop's body under each path, with the kernels for fast and for slow float64."""
    ways = itertools.product(paths, jobs.FLOAT64_SPEEDS) if device == "cuda" else [(None, None)]
    for path, speed in ways:
        with jobs.paths(path), jobs.float64_speed(speed):
            yield path, speed


def pieces_of(total, dtype, count):
    """`count` values of `dtype` whose sum is as near to `total` as possible."""
    pieces = []
    for _ in range(count):
        pieces.append(oracle.round_to(total - sum(map(Fraction, pieces)), dtype))
    return pieces


def near_midpoints(dtype, exponents, count):
    """Numbers on a midpoint between two values of `dtype`, or just beside one.

    Some of the midpoints are next to a power of two.
    """
    precision, top = FORMATS[dtype]
    draw = random.Random(count)
    for _ in range(count):
        exponent = draw.choice(exponents)
        ulp = Fraction(2) ** (max(exponent, 1 - top) + 1 - precision)
        least = max(int(2.0**exponent / ulp), 1)
        twice_midpoint = ulp * (
            draw.choice([least, 2 * least - 1, draw.randrange(least, 2 * least)]) * 2 + 1
        )
        hair = draw.choice([-1, 0, 1]) * Fraction(2) ** -draw.randrange(precision + 2, 75)
        yield draw.choice([-1, 1]) * twice_midpoint / 2 * (1 + hair)


def rounded(values, dtype):
    return oracle.as_tensor([oracle.round_to(v, dtype) for v in values], dtype, (len(values),))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("count", [3, 4, 6, 7, 49, 4095, 4097, 16_383, 2**18 - 1, 2**21 - 1])
def test_means_on_and_beside_midpoints(dtype, count, device):
    exponents = [-24, -15, -14, -8] if dtype == torch.float16 else [-131, -120, -101, -99, 0, 100]
    ties = near_midpoints(dtype, exponents, min(2000, 2**24 // count // 4 * 4))
    columns = [pieces_of(count * tie, dtype, min(count, 6)) for tie in ties]
    expected = rounded([sum(map(Fraction, pieces)) / count for pieces in columns], dtype)
    x = torch.zeros(count, len(columns), dtype=dtype, device=device)
    x[torch.randperm(count)[:6]] = torch.tensor(columns, dtype=torch.float64).T.to(device, dtype)
    for path in forced(jobs.SEGMENTED_PATHS, device):
        assert_same_bits(tr.mean(x), expected, path)
        assert_same_bits(tr.mean(x[:, :4]), expected[:4], path)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("weight_bits", [2, 24])
def test_weighted_means_and_sums_on_and_beside_midpoints(dtype, weight_bits, device):
    """The first rows are random. Later rows, of weight 1, bring the result to a midpoint."""
    weights = torch.ones(12)
    weights[:6] = torch.randint(1, 2**weight_bits, (6,)) / 2**weight_bits
    factors = list(map(Fraction, weights.tolist()))
    exponents = [-15, -8, 0] if dtype == torch.float16 else [-140, -120, -101, 0, 100]
    for reduce, divisor in [("sum", 1), ("mean", sum(factors))]:
        columns = []
        for tie in near_midpoints(dtype, exponents, 400):
            first = (torch.randn(6, dtype=torch.float64) * float(tie)).to(dtype).tolist()
            so_far = sum(Fraction(v) * w for v, w in zip(first, factors, strict=False))
            columns.append(first + pieces_of(tie * divisor - so_far, dtype, 6))
        x, ptr = torch.tensor(columns).T.to(dtype).contiguous(), torch.tensor([0, 12])
        expected = oracle.segment(x, ptr, reduce, weights=weights)
        for path in forced(["segmented/weighted", "segmented/gathered"], device):
            actual = tr.segment(x.to(device), ptr.to(device), reduce, weights=weights.to(device))
            assert_same_bits(actual, expected, (reduce, path))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_overflow_on_the_way_is_no_infinity(dtype, device):
    big = torch.finfo(dtype).max
    columns = [
        [big, big, -big, -big, 1],
        [big, big, big, big, big],
        [-big, -big, math.inf, 0, 0],
        [big, big, 0, 0, math.nan],
    ]
    x = torch.tensor(columns, dtype=dtype).T.contiguous()
    weights, ptr = torch.full((5,), 2.0**100), torch.tensor([0, 5])
    for path in forced(jobs.SEGMENTED_PATHS + jobs.FIXED_POINT_PATHS, device):
        assert_same_bits(tr.mean(x.to(device)), oracle.mean(x), path)
        assert_same_bits(tr.sum(x.to(device), dim=0), oracle.total(x, dim=0), path)
        actual = tr.mean(x.to(device), weights=weights.to(device))
        assert_same_bits(actual, oracle.mean(x, weights=weights), path)
        actual = tr.segment(x.to(device), ptr.to(device), "sum", weights=weights.to(device))
        assert_same_bits(actual, oracle.segment(x, ptr, "sum", weights=weights), path)


@pytest.mark.parametrize("kind", hostile.KINDS)
@pytest.mark.parametrize("dtype", NARROW)
def test_long_groups_of_products(kind, dtype, device):
    rng = np.random.default_rng(0)
    x, ptr = hostile.values(rng, kind, (9000, 4), dtype), torch.tensor([0, 9000])
    weights = hostile.values(rng, rng.choice(["normal", "band", "wide"]), (9000,), torch.float32)
    for path in forced(["fixed point/weighted", "fixed point/centered points"], device):
        for reduce in ("sum", "mean"):
            actual = tr.segment(x.to(device), ptr.to(device), reduce, weights=weights.to(device))
            assert_same_bits(actual, oracle.segment(x, ptr, reduce, weights=weights), path)
        for columns in (2, 3):
            points = x[:, :columns]
            assert_same_bits(tr.covariance(points.to(device)), cloud_oracle.covariance(points))


@pytest.mark.parametrize("columns", [1, 2, 4, 5, 8, 64])
def test_long_weighted_means_of_any_width(columns, device):
    x, weights = torch.randn(17_000, columns), torch.rand(17_000)
    assert_same_bits(
        tr.mean(x.to(device), weights=weights.to(device)), oracle.mean(x, weights=weights)
    )


def test_products_at_the_top_of_their_fixed_point_range_do_not_overflow_it(cuda):
    """With this many groups, each gets one block.

    A group's first rows place the fixed-point accumulator, and its other rows fill it.
    """
    groups, rows, largest = 2000, 2**21, 2.0**20 - 2.0**-4
    x = torch.full((rows, 1), largest, device=cuda)
    x[:2048] *= 2.0**-10
    weights = torch.full((rows,), largest, device=cuda)
    means = tr.mean(x.expand(groups, -1, -1), weights=weights.expand(groups, -1))
    mean = Fraction(largest) * (rows - 2048 + 2) / rows
    assert_same_bits(means.flatten(), rounded([mean] * groups, torch.float32))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("count", [3, 4, 7, 4097])
def test_narrow_means_of_float64_terms_on_and_beside_midpoints(dtype, count, device):
    """Some columns lie off their midpoint by the least float64, whose quotient underflows."""
    ties = list(near_midpoints(dtype, [-20, -8, 0, 9], 300))
    columns = [[*pieces_of(count * tie, torch.float64, 2), 0] for tie in ties]
    for number, column in enumerate(columns):
        column[2] = (number % 3 - 1) * 5e-324
    expected = rounded([sum(map(Fraction, column)) / count for column in columns], dtype)
    x = torch.zeros(count, len(columns), dtype=torch.float64, device=device)
    x[:3] = torch.tensor(columns, dtype=torch.float64).T
    for path in forced(["segmented/general", "atomic scatter"], device):
        assert_same_bits(tr.mean(x, dtype=dtype), expected, path)
        index = x.new_zeros(count, dtype=torch.int64)
        assert_same_bits(tr.scatter(x, index, 1, dtype=dtype)[0], expected, path)
