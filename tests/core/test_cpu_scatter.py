"""The CPU's group tables, and its smaller jobs for undecided groups and for groups with rows."""

import math

import hostile
import jobs
import numpy as np
import oracle
import pytest
import torch
from oracle import FLOATS, assert_same_bits

import torch_reduce as tr

INTEGERS = [torch.bool, torch.int8, torch.uint16, torch.int32, torch.int64]
# This many rows fill several blocks, and end within one.
ROWS = 300


def values(kind, shape, dtype):
    return hostile.values(np.random.default_rng(shape), kind, shape, dtype)


def random_index(rows, groups, dtype=torch.int64):
    """Some rows have no group, and every fifth group has no row."""
    index = torch.randint(groups, (rows,), dtype=dtype)
    return index.masked_fill(index % 5 == 1, -1)


def random_order(index, sources):
    """The entry of a row with no group must not be read."""
    return torch.randint(sources, index.shape).masked_fill(index < 0, 2**40)


def assert_scatters(x, index, groups, reduce, **options):
    expected = oracle.scatter(x, index, groups, reduce, **options)
    assert_same_bits(tr.scatter(x, index, groups, reduce, **options), expected, reduce)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
@pytest.mark.parametrize("columns", [1, 2, 3, 4, 5, 8, 9])
def test_every_type_and_width(dtype, columns):
    x, index = values("band", (ROWS, columns), dtype), random_index(ROWS, 20, torch.int32)
    for reduce in ("sum", "min", "max"):
        assert_scatters(x, index, 20, reduce)
        assert_scatters(hostile.laid_out(x, "channels_first"), index.long(), 20, reduce, fill=1)
        assert_scatters(x[:50], index, 20, reduce, order=random_order(index, 50))
    for reduce in ("mean", "min"):
        for result_type in (torch.float16, torch.float64):
            assert_scatters(x, index, 20, reduce, dtype=result_type, fill=7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", hostile.KINDS)
@pytest.mark.parametrize("groups", [3, 100])
def test_every_kind_of_data(dtype, kind, groups):
    x = values(kind, (groups, ROWS // groups, 2), dtype).transpose(0, 1).flatten(0, 1)
    for reduce in ("sum", "mean", "min", "max"):
        assert_scatters(x, torch.arange(ROWS) % groups, groups + 1, reduce)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("weights_type", [torch.float32, torch.float64, torch.int32], ids=str)
@pytest.mark.parametrize("shape", [(1,), (2,), (3,), (2, 1), (2, 4)], ids=str)
@pytest.mark.parametrize("kind", ["normal", "wide", "special"])
def test_weights_for_each_row_and_each_head(dtype, weights_type, shape, kind):
    x, index = (
        values(kind, (ROWS, math.prod(shape)), dtype).view(-1, *shape),
        random_index(ROWS, 30),
    )
    weights = values(kind, (ROWS, 2), weights_type)
    for reduce in ("sum", "mean"):
        assert_scatters(x, index, 30, reduce, weights=weights[:, 0], fill=7)
        options = {"weights": weights[:, : min(shape[0], 2 - shape[0] % 2)]}
        assert_scatters(x[:50], index, 30, reduce, order=random_order(index, 50), **options)


def test_a_product_with_a_float64_weight_rounds_to_nearest():
    """3 * (1 / 3) rounds to 1, which puts the sum on a midpoint. The exact product is below 1."""
    x, index = torch.tensor([3.0, 1, 1]), torch.tensor([1, 0, 1])
    weights = torch.tensor([1 / 3, 0, 3 * 2.0**-24], dtype=torch.float64)
    assert tr.scatter(x, index, 2, "sum", weights=weights).tolist() == [0, 1 + 2.0**-22]


def test_subnormal_weights_are_scaled_even_if_the_caller_flushes_them():
    x, index = values("normal", (ROWS, 1), torch.float64), random_index(ROWS, 30)
    weights = values("subnormal", (ROWS,), torch.float64).abs() / 4
    expected = oracle.scatter(x, index, 30, weights=weights)
    torch.set_flush_denormal(True)
    try:
        means = tr.scatter(x, index, 30, weights=weights)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(means, expected)


BIG = torch.finfo(torch.float64).max
HARD_GROUPS = [
    [1, 2.0**-53, 2.0**-200],  # Only the error of the trailing sum breaks the tie.
    [2.0**200, 2.0**100, 1, -(2.0**200), -(2.0**100)],
    [BIG, BIG, -BIG],
    [BIG, BIG, -math.inf],
    [BIG, BIG, 1, 1, -BIG, -BIG],
    [BIG, 2.0**969, 2.0**969],  # Only the sum of the leading and the trailing part overflows.
    [math.inf, 1, 2.0**-80],
    [math.inf, -math.inf],
    [1, math.nan, 1],
    [-0.0, -0.0],
]


@pytest.mark.parametrize("place", ["first", "last", "spread"])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_hard_float64_groups_in_the_tables_of_three_threads(place, reduce, threads):
    threads(3)
    rows, groups = 100_000, 2 * len(HARD_GROUPS)
    x, index = torch.ones(rows, dtype=torch.float64), torch.arange(rows) % (groups // 2) * 2
    for group, terms in enumerate(HARD_GROUPS):
        step = (rows - 100) // (len(terms) - 1) if place == "spread" else groups
        at = (rows - 1000) * (place == "last") + group + step * torch.arange(len(terms))
        x[at], index[at] = x.new_tensor(terms), 2 * group + 1
    assert_scatters(x, index, groups, reduce)
    assert_scatters(x, index, groups, reduce, dtype=torch.float32)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64], ids=str)
def test_the_last_integers_are_not_taken_for_an_empty_group(dtype):
    x = torch.tensor([torch.iinfo(dtype).max, torch.iinfo(dtype).min], dtype=dtype)
    for reduce in ("min", "max"):
        assert_scatters(x, torch.tensor([2, 0]), 3, reduce, fill=7)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_nan_of_either_sign_beats_every_number(dtype):
    all_ones = torch.full((1,), -1, dtype=oracle.BITS[dtype.itemsize])
    nans = torch.cat([all_ones, all_ones & torch.iinfo(all_ones.dtype).max]).view(dtype)
    x, index = torch.cat([nans, nans, nans.new_ones(2)]), torch.tensor([3, 2, 1, 0, 1, 0])
    for reduce in ("min", "max"):
        assert_scatters(x, index, 4, reduce)


def assert_extremes_and_gradients(x, index, groups, order=None):
    """The gradients show the ties, and must equal those of the same rows as segments."""
    by_group, ptr = oracle.group(index, groups)
    sources = by_group if order is None else order[by_group].clamp(max=len(x) - 1)
    for reduce, with_rows in [("min", tr.group_min), ("max", tr.group_max)]:
        expected = oracle.group_extreme(reduce, x, index, groups, order=order, fill=1)
        assert_same_bits(with_rows(x, index, groups, order=order, fill=1), expected)
        if not x.is_floating_point():
            continue
        leaf, incoming = x.detach().requires_grad_(), torch.randn(expected[0].shape).to(x.dtype)
        for results in [
            (
                tr.scatter(leaf, index, groups, reduce, order=order),
                tr.segment(leaf, ptr, reduce, sources),
            ),
            (
                with_rows(leaf, index, groups, order=order)[0],
                with_rows(leaf, ptr=ptr, order=sources)[0],
            ),
        ]:
            assert_same_bits(*(torch.autograd.grad(result, leaf, incoming) for result in results))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.bool, torch.int16, torch.int64], ids=str)
@pytest.mark.parametrize("columns", [1, 3, 8, 9])
@pytest.mark.parametrize("kind", ["whole", "special"])
def test_arg_extremes_and_ties(dtype, columns, kind):
    x, index = values(kind, (ROWS, columns), dtype), random_index(ROWS, 90)
    assert_extremes_and_gradients(x, index, 90)
    assert_extremes_and_gradients(x[:50], index, 90, random_order(index, 50))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
def test_the_tables_of_three_threads_merge(dtype, threads):
    threads(3)
    x, index = values("whole", (50_000, 2), dtype), random_index(50_000, 600)
    assert_scatters(x, index, 600, "sum", fill=7)
    assert_extremes_and_gradients(x, index, 600)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int32], ids=str)
@pytest.mark.parametrize("columns", [1, 3, 20])
@pytest.mark.parametrize("rows", [0, 40])
def test_far_more_groups_than_rows(dtype, columns, rows):
    groups = 1100 if columns < 20 else 130
    x = values("wide", (rows, columns), dtype)
    index = torch.tensor([groups - 1, 0, 63, 64, -1, 65, 127, 0] * (rows // 8), dtype=torch.int32)
    assert_scatters(x, index, groups, "sum", fill=7)
    assert_extremes_and_gradients(x, index, groups)
    if dtype.is_floating_point:
        weights = values("wide", (rows, columns), dtype)
        assert_scatters(x, index, groups, "mean", weights=weights, fill=math.nan)
    else:
        assert_scatters(x, index, groups, "mode", fill=-2)


def test_threads_share_the_empty_groups(threads):
    threads(3)
    x, index = torch.randn(200, 5), torch.randperm(30_001)[:200]
    expected = torch.full((30_001, 5), 7.0).index_copy(0, index, x)
    assert_same_bits(tr.scatter(x, index, 30_001, fill=7), expected)


@pytest.mark.parametrize("groups", [30, 1100])
@pytest.mark.parametrize(
    "options",
    [
        {"results": ("states",)},
        {"results": ("result", "precise_result"), "divide_by": "count", "correction": 1},
        {"results": ("minimum", "maximum"), "combine": "extremes"},
    ],
    ids=["states", "precise", "both extremes"],
)
def test_each_array_of_results_is_that_of_segments(groups, options):
    x, index = values("wide", (ROWS, 2), torch.float32), random_index(ROWS, 30) * (groups // 30)
    order, ptr = oracle.group(index, groups)
    expected = jobs.Job(x, "segments", groups, ptr, gather=order, **options).run("cpu")
    assert_same_bits(jobs.Job(x, "index", groups, index, **options).run("cpu"), expected)
