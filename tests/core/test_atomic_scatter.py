"""The atomic scatter route: its proofs, its fallback, and each layout of its table."""

import math

import hostile
import jobs
import numpy as np
import oracle
import pytest
import torch
from oracle import FLOATS, assert_same_bits

import torch_reduce as tr


def scattered(device, *arguments, **options):
    def moved(value):
        return value.to(device) if torch.is_tensor(value) else value

    with jobs.paths("atomic scatter") as taken:
        result = tr.scatter(*map(moved, arguments), **{k: moved(v) for k, v in options.items()})
    assert taken == ({"atomic scatter"} if device == "cuda" else set())
    return result


def check(device, *arguments, **options):
    expected = oracle.scatter(*arguments, **options)
    assert_same_bits(scattered(device, *arguments, **options), expected, (arguments[2:], options))


def in_every_group(terms, dtype, device, reduce="sum"):
    """The groups are so many that the atomics of each arrive in about the order of its terms."""
    groups = 2**18
    x = torch.tensor(terms, dtype=dtype).repeat_interleave(groups)
    actual = scattered(device, x, torch.arange(groups).repeat(len(terms)), groups, reduce)
    expected = oracle.scatter(x[::groups], torch.zeros(len(terms)).long(), 1, reduce)
    assert_same_bits(actual, expected.expand(groups), terms)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_term_that_neither_word_holds_decides_a_halfway_case(reduce, sign, device):
    in_every_group([1, 2.0**-53, sign * 2.0**-200, 0], torch.float64, device, reduce)
    in_every_group([2.0**100, 1, sign * 2.0**-100, -1, -(2.0**100)], torch.float32, device, reduce)


def test_many_lost_terms_outweigh_the_largest_of_them(device):
    in_every_group([1, 2.0**-53, -(2.0**-104), *[2.0**-108] * 24], torch.float64, device)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_an_overflow_on_the_way_is_no_infinity(reduce, device):
    big = torch.finfo(torch.float64).max
    for terms in ([big, big, -big], [big, big, big], [big, big, -math.inf], [1, math.inf, 2**-60]):
        in_every_group(terms, torch.float64, device, reduce)


def indices(rng, rows):
    """Each index with its number of groups. Each gives the table another layout."""
    even = torch.from_numpy(rng.integers(-1, rows // 4, rows))
    return {
        "a slot for each group": (even, rows // 4),
        "copies": (even % 4 - 1, 3),
        "a crowded group": (even.masked_fill(torch.from_numpy(rng.random(rows) < 0.6), 7), rows),
        "runs": (even.sort().values // 40, rows),
        "leaders": (even * 15, 4 * rows),
        "a crowded leader": (even % 3 * 99 - 1, 4 * rows),
    }


@pytest.mark.parametrize("kind", hostile.KINDS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_in_each_layout(kind, dtype, device):
    rng = np.random.default_rng([FLOATS.index(dtype), list(hostile.KINDS).index(kind)])
    for index, groups in indices(rng, 701).values():
        x = hostile.values(rng, kind, (701, rng.choice([1, 2, 3, 5, 8, 11])), dtype)
        reduce, fill = rng.choice(["sum", "sum", "mean", "min", "max"]), rng.choice([0, 7])
        check(device, x, index, groups, str(reduce), int(fill))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int32, torch.int64])
@pytest.mark.parametrize("reduce", ["sum", "min", "max"])
def test_integers_in_each_layout(dtype, reduce, device):
    rng = np.random.default_rng(0)
    for number, (index, groups) in enumerate(indices(rng, 701).values()):
        x = hostile.values(rng, "normal", (701, number + 1), dtype)
        for fill in (0, 1):
            check(device, x, index, groups, reduce, fill)


@pytest.mark.parametrize("reduce", ["sum", "min", "max"])
def test_a_cell_of_zero_need_not_be_an_empty_group(reduce, device):
    x = torch.tensor([-(2**63), 2**63 - 1, 0, 5, -5])
    check(device, x, torch.tensor([0, 1, 2, 4, 4]), 5, reduce, 9)


def test_unsigned_extremes_of_rank_zero(device):
    x, index = torch.tensor([0, -1]).view(torch.uint64), torch.tensor([0, 2])
    for reduce in ("min", "max"):
        assert scattered(device, x, index, 3, reduce, 9).view(torch.int64).tolist() == [0, 9, -1]


@pytest.mark.parametrize("kind", ["normal", "cancelling", "special", "wide"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weights_and_order_in_each_layout(kind, dtype, device):
    rng = np.random.default_rng(0)
    x = hostile.values(rng, kind, (300, 2, 3), dtype)
    for number, (index, groups) in enumerate(indices(rng, 401).values()):
        order = torch.from_numpy(rng.integers(0, 300, 401)).masked_fill(index < 0, -9)
        shape = [(401, 1, 1), (401, 2, 1), (401, 2, 3)][number % 3]
        weights = hostile.values(rng, rng.choice(["normal", kind]), shape, dtype)
        for reduce in ("sum", "mean"):
            check(device, x, index, groups, reduce, order=order, weights=weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_more_undecided_outputs_than_one_batch_takes(dtype, device):
    """Every other group cancels past both words. Only the smallest term differs between groups."""
    groups = 3000
    smallest = torch.randn(groups, 3, dtype=dtype) * 2.0**-100
    scale = (torch.arange(groups) % 2).to(dtype)[:, None].expand(-1, 3)
    x = torch.cat([scale * 2.0**100, scale, smallest, -scale, scale * -(2.0**100)])
    assert_same_bits(scattered(device, x, torch.arange(groups).repeat(5), groups, "sum"), smallest)


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_a_table_of_several_slices(reduce, cuda):
    cell_bytes = 8 if reduce == "sum" else 4
    groups = torch.cuda.get_device_properties(0).L2_cache_size * 3 // 2 // cell_bytes
    x = torch.randint(1, 99, (groups + 5,), device=cuda).float()
    index = torch.randint(groups, x.shape, device=cuda)
    expected = x.new_zeros(groups).scatter_reduce_(0, index, x, reduce.replace("max", "amax"))
    assert_same_bits(scattered(cuda, x, index, groups, reduce), expected)
