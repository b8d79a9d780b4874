"""group, group_min, group_max and group_softmax."""

import math

import hostile
import numpy as np
import oracle
import pytest
import torch
from oracle import FLOATS, assert_same_bits
from torch.testing import assert_close

import torch_reduce as tr

NAN, INF = math.nan, math.inf


@pytest.fixture
def t(device):
    return lambda values, dtype=None: torch.tensor(values, dtype=dtype, device=device)


@pytest.fixture(params=["index", "ptr"])
def together(request, t):
    """A function that gives the arguments to put all `members` in group 0, and none in group 1."""
    if request.param == "ptr":
        return lambda members: {"ptr": t([0, members, members])}
    return lambda members: {"index": t([0] * members), "num_groups": 2}


def test_group_sorts_by_group_and_then_by_row(t):
    index = t([2, -1, 0, 2, -7, 0], torch.int32)
    groups = tr.group(index)
    assert_same_bits(groups.order, t([2, 5, 0, 3, 1, 4]))
    assert_same_bits(groups.ptr, t([0, 2, 2, 4]))
    assert tr.group(index, 5).ptr.tolist() == [0, 2, 2, 4, 4, 4]


def test_group_of_nothing(t):
    for index, num_groups, expected in [
        ([], None, [[], [0]]),
        ([], 2, [[], [0, 0, 0]]),
        ([-2, -1], None, [[0, 1], [0]]),
        ([-2, -1], 1, [[0, 1], [0, 0]]),
    ]:
        assert [part.tolist() for part in tr.group(t(index, torch.int64), num_groups)] == expected


@pytest.mark.parametrize("groups", [1, 255, 256, 257, 65_535, 65_536, 300_000])
def test_group_is_stable(groups, device):
    index = torch.randint(-2, groups, (50_000,))
    assert_same_bits(tr.group(index.to(device), groups), oracle.group(index, groups))


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_segment_after_group_is_scatter(reduce, device):
    x, index = torch.randn(500, 3, device=device), torch.randint(-1, 40, (500,), device=device)
    order, ptr = tr.group(index, 42)
    assert_same_bits(tr.segment(x, ptr, reduce, order), oracle.scatter(x, index, 42, reduce))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("values", "lowest", "highest"),
    [
        ([5, 1, 1], 1, 0),
        ([0.0, -0.0, 0.0, -0.0], 1, 0),
        ([-0.0, 0.0, -0.0, 0.0], 0, 1),
        ([INF, -INF, -NAN, NAN], 2, 2),
        ([INF, INF], 0, 0),
        ([-INF, -INF], 0, 0),
    ],
)
def test_the_arg_extreme_is_the_lowest_row_that_holds_the_extreme(
    values, lowest, highest, dtype, together, t
):
    x = t(values, dtype).requires_grad_()
    for function, row in [(tr.group_min, lowest), (tr.group_max, highest)]:
        result = function(x, **together(len(x)), fill=9)
        assert_same_bits(result.values, oracle.as_tensor([values[row], 9], dtype, (2,)))
        assert_same_bits(result.indices, t([row, -1]))
        (gradient,) = torch.autograd.grad(result.values, x, t([3, NAN], dtype))
        assert_same_bits(gradient, t([3 * (r == row) for r in range(len(x))], dtype))


def test_indices_count_rows_of_x_even_with_order(together, t):
    x = t([0.0, 1, 5, 1]).requires_grad_()
    values, indices = tr.group_min(x, **together(5), order=t([3, 2, 1, 3, 1]))
    values.sum().backward()
    assert (values.tolist(), indices.tolist()) == ([1, 0], [1, -1])
    assert x.grad.tolist() == [0, 1, 0, 0]


def test_the_arg_extreme_of_several_groups_gets_the_exact_sum(t):
    x = t([1.0, 2.0]).requires_grad_()
    values = tr.group_max(x, t([0, 1, 2, 2]), 3, order=t([1, 1, 1, 0])).values
    values.backward(t([2.0**100, 1, -(2.0**100)]))
    assert x.grad.tolist() == [0, 1]


def test_integers_are_compared_as_integers(together, t):
    x = t([2**63 - 2, 2**63 - 1, -(2**63) + 1, -(2**63)])
    assert_same_bits(tr.group_max(x, **together(4)), (t([2**63 - 1, 0]), t([1, -1])))
    assert_same_bits(tr.group_min(x, **together(4)), (t([-(2**63), 0]), t([3, -1])))


def test_the_functions_count_their_groups(t):
    x, index = t([1.0, 2.0, 4.0]), t([2, -1, 2])
    assert tr.group_min(x, index).indices.tolist() == [-1, -1, 0]
    assert tr.group_max(x, index).indices.tolist() == [-1, -1, 2]
    assert tr.group_softmax(x * 0, index).tolist() == [0.5, 0, 0.5]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "values",
    [
        [3.5],
        [1, NAN, 2],
        [1, INF, 2],
        [INF, INF],
        [-INF],
        [-INF, -INF],
        [-INF, 7, 7],
        [60_000, -60_000, 60_000],
        [-60_000, -60_000],
        [0.0, -0.0],
    ],
    ids=str,
)
def test_softmax_of_special_values_is_torchs(values, dtype, together, t):
    expected = torch.tensor(values, dtype=torch.float64).softmax(0).tolist()
    actual = tr.group_softmax(t(values, dtype), **together(len(values)))
    assert_same_bits(actual, oracle.as_tensor(expected, dtype, (len(values),)))


def test_softmax_keeps_groups_and_columns_apart(t):
    x = t([[NAN, 1], [0, 1], [NAN, INF], [5, 5]]).requires_grad_()
    result = tr.group_softmax(x, t([0, 0, -1, 1]), 2)
    expected = [NAN, 0.5, NAN, 0.5, 0, 0, 1, 1]
    assert_same_bits(result, oracle.as_tensor(expected, torch.float32, (4, 2)))
    result.backward(t([[0, 4], [0, 0], [NAN, NAN], [3, 3]]))
    expected = [NAN, 1, NAN, -1, 0, 0, 0, 0]
    assert_same_bits(x.grad, oracle.as_tensor(expected, torch.float32, (4, 2)))


@pytest.mark.parametrize(
    ("dtype", "largest_gap"), [*zip(FLOATS, [18, 105, 105, 750], strict=True)], ids=str
)
@pytest.mark.parametrize("top", [0, 0.3, 77.7])
def test_softmax_over_the_whole_range_of_exp(dtype, largest_gap, top, t, device):
    """Each column is a group of two, down to where the smaller share underflows."""
    lower = top - torch.linspace(0, largest_gap, 20_001, dtype=torch.float64)
    x, ptr = torch.stack([lower, torch.full_like(lower, top)]).to(dtype), torch.tensor([0, 2])
    actual = tr.group_softmax(x.to(device), ptr=ptr.to(device))
    oracle.group_softmax(x, ptr=ptr).assert_holds(actual)
    assert_same_bits(actual, tr.group_softmax(x, ptr=ptr))


def test_softmax_of_a_long_group_adds_up_to_one(t, device):
    x = torch.randn(300_000, device=device)
    assert_close(tr.sum(tr.group_softmax(x, ptr=t([0, len(x)]))), t(1.0), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_has_the_same_bits_by_ptr_and_by_index(dtype, device):
    ptr = torch.tensor([3, 0, 1, 70, 1100, 9000, 5]).cumsum(0)
    x = hostile.values(np.random.default_rng(0), "normal", (int(ptr[-1]) + 4, 3), dtype) * 5
    index = torch.from_numpy(oracle.Members.of(x, ptr=ptr).groups)
    expected, shuffle = tr.group_softmax(x, ptr=ptr), torch.randperm(len(x))
    oracle.group_softmax(x, ptr=ptr).assert_holds(expected)
    assert_same_bits(tr.group_softmax(x.to(device), ptr=ptr.to(device)), expected)
    shuffled = tr.group_softmax(x[shuffle].to(device), index[shuffle].to(device), len(ptr) - 1)
    assert_same_bits(shuffled, expected[shuffle])
