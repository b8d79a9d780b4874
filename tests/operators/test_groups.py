"""Padded, masked, weighted, ragged and indexed groups."""

import math

import hostile
import numpy as np
import oracle
import pytest
import torch
from oracle import FLOATS, assert_same_bits
from torch.nn.utils.rnn import pad_sequence

import torch_reduce as tr

REDUCTIONS = ["sum", "mean", "min", "max"]
NAN, INF = math.nan, math.inf


@pytest.fixture
def t(device):
    return lambda values, dtype=None: torch.tensor(values, dtype=dtype, device=device)


def test_skip_nonfinite_drops_whole_rows(t):
    assert tr.mean(t([[1, 2, NAN], [3, 4, 5], [5, 6, 7]]), skip_nonfinite=True).tolist() == [
        4,
        5,
        6,
    ]


def test_the_ways_to_choose_points_combine(t):
    points = t([[1.0], [INF], [100.0], [3.0], [NAN], [50.0]])
    mask = t([True, True, False, True, True, True])
    assert tr.mean(points, t(5), mask, skip_nonfinite=True).tolist() == [2]


def test_an_empty_group_gives_fill(t):
    x, ptr = t([1.0, 3.0]), t([0, 0, 2])
    assert tr.segment(x, ptr).tolist() == [0, 2]
    assert tr.segment(x, ptr, "max").tolist() == [0, 3]
    assert tr.segment(x, ptr, "sum", fill=-1).tolist() == [-1, 4]
    assert tr.segment(x.long(), ptr, "min", fill=-(2**63)).tolist() == [-(2**63), 1]
    assert tr.mean(x.expand(2, 2).unsqueeze(-1), t([0, 2]), fill=9).tolist() == [[9], [2]]


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_no_rows_and_no_groups(reduce, t):
    none, rows = t([], torch.int64), t([[1.0, 2.0]])
    assert tr.segment(rows[:0], t([0, 0]), reduce, fill=5).tolist() == [[5, 5]]
    assert tr.segment(rows, t([0, 0]), reduce, none, fill=5).tolist() == [[5, 5]]
    assert tr.scatter(rows[:0], none, 1, reduce, fill=5).tolist() == [[5, 5]]
    assert tr.segment(rows, t([0]), reduce).shape == (0, 2)
    assert tr.scatter(rows, t([-1]), 0, reduce).shape == (0, 2)
    assert tr.scatter(rows[:0], none, reduce=reduce).shape == (0, 2)
    assert tr.scatter(rows[:, :0], t([1]), 2, reduce).shape == (2, 0)


def test_scatter_counts_its_groups(t):
    assert tr.scatter(t([1.0, 2.0, 4.0, 8.0]), t([2, 0, 2, -1])).tolist() == [2, 0, 2.5]
    assert tr.scatter(t([1.0]), t([-5])).shape == (0,)


def test_half_types_do_not_saturate(t, device):
    ones = torch.ones(70_000, device=device)
    assert tr.segment(ones[:1024].bfloat16(), t([0, 1024])).item() == 1
    assert tr.scatter(ones.half(), torch.zeros_like(ones, dtype=torch.int32), 1).item() == 1


@pytest.mark.parametrize(
    ("values", "weights", "expected"),
    [
        ([1, 4], [2, 1], 2),
        ([1, 4], [2, -1], -2),
        ([1, 4], [1, -1], 9),
        ([1, NAN], [1, 0], NAN),
        ([1, 4], [1, INF], NAN),
        ([1, INF], [-2, 1], -INF),
        ([0, 0], [-1, -1], 0),
        ([5, 7, 5], [2.0**100, 2.0**-100, -(2.0**100)], 7),
    ],
)
def test_weights(values, weights, expected, t):
    result = tr.mean(t(values, torch.float32), weights=t(weights, torch.float32), fill=9)
    assert_same_bits(result, oracle.as_tensor(expected, torch.float32, ()))


def test_a_masked_weight_has_no_effect(t):
    assert tr.mean(t([1.0, 4.0]), mask=t([True, False]), weights=t([3, NAN])).item() == 1


def test_minus_zero_is_below_zero(t):
    x, ptr = t([0.0, -0.0, 0.0]), t([0, 3])
    assert_same_bits(tr.segment(x, ptr, "min"), torch.tensor([-0.0]))
    assert_same_bits(tr.segment(-x, ptr, "max"), torch.tensor([0.0]))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("columns", [3, 20])
def test_every_description_of_a_group_gives_the_same_bits(dtype, columns, t, device):
    lengths = t([0, 1, 7, 0, 300, 5000, 20_000, 2])
    x = hostile.values(np.random.default_rng(0), "band", (int(lengths.sum()), columns), dtype).to(
        device
    )
    ptr = torch.cat([t([0]), lengths.cumsum(0)])
    index = torch.repeat_interleave(lengths)
    padded = pad_sequence(x.split(lengths.tolist()), batch_first=True, padding_value=NAN)
    mask = padded[..., 0].isfinite()
    shuffle = torch.randperm(len(x), device=device)
    expected = oracle.segment(x, ptr)
    for result in [
        tr.segment(x, ptr),
        tr.segment(x[shuffle], ptr.int(), order=shuffle.argsort()),
        tr.scatter(x[shuffle], index[shuffle], len(lengths)),
        tr.mean(padded, lengths, fill=0),
        tr.mean(padded, mask=mask, fill=0),
        tr.mean(padded, skip_nonfinite=True, fill=0),
        tr.mean(padded, lengths, weights=t(0.5), fill=0),
    ]:
        assert_same_bits(result, expected)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("columns", [3, 8])
def test_groups_of_very_different_lengths(reduce, columns, device):
    rng = np.random.default_rng(3)
    sizes = [*rng.integers(0, 3, 2500), 63, 65, 200, 1023, 1024, 1025, 1024, 2047, 5000, 60_000]
    ptr = torch.from_numpy(np.cumsum([5, *rng.permutation(sizes)]))
    x = hostile.values(rng, "wide", (int(ptr[-1]) + 9, columns), torch.float32)
    index = torch.bucketize(torch.arange(len(x)), ptr, right=True) - 1
    index[ptr[-1] :] = -1
    expected = oracle.segment(x, ptr, reduce)
    assert_same_bits(tr.segment(x.to(device), ptr.to(device), reduce), expected)
    assert_same_bits(tr.scatter(x.to(device), index.to(device), len(sizes), reduce), expected)


@pytest.mark.parametrize("kind", hostile.KINDS)
@pytest.mark.parametrize(("groups", "columns"), [(5, 3), (40, 2), (300, 3), (150, 7)])
def test_scatter_of_many_rows(kind, groups, columns, device):
    rng = np.random.default_rng(4)
    dtype = torch.bfloat16 if columns == 7 else torch.float32
    x = hostile.values(rng, kind, (140_000, columns), dtype)
    index = torch.from_numpy(rng.integers(-1, groups - 1, len(x)))
    result = tr.scatter(x.to(device), index.to(device), groups, dtype=torch.float64)
    assert_same_bits(result, oracle.scatter(x, index, groups, dtype=torch.float64))


@pytest.mark.parametrize("groups", [1, 50, 1000])
def test_scatter_fills_its_carry_budgets(groups, device):
    rows = 2**28 - 1 if device == "cuda" else 2**21
    x = torch.full((1, 1), 2 - 2.0**-23, device=device).expand(rows, 3)
    index = torch.zeros(rows, dtype=torch.int32, device=device)
    assert_same_bits(tr.scatter(x, index, groups)[0], x[0])


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("shape", [(1024,), (1031,), (2, 3, 4)])
def test_wide_features(reduce, shape, t, device):
    x, ptr = torch.randn(1500, *shape).half(), t([0, 3, 3, 1500])
    assert_same_bits(tr.segment(x.to(device), ptr, reduce), oracle.segment(x, ptr, reduce))


ROW_VIEWS = {
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "rows innermost": lambda x: x.permute(3, 1, 2, 0).contiguous().permute(3, 1, 2, 0),
    "cropped": lambda x: x[:, :, 1:, :-1],
    "channels last, cropped": lambda x: ROW_VIEWS["channels last"](x)[:, ::2, 1:],
    "expanded": lambda x: x[:, :1].expand_as(x),
}


def largest_allocation(function):
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        function()
    return max(max(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in profile.events())


@pytest.mark.parametrize("view", ROW_VIEWS)
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_rows_of_several_dimensions_are_not_copied_whole(view, reduce, t, device):
    x = ROW_VIEWS[view](torch.randn(30_000, 6, 7, 5, device=device))
    ptr, index = t([0, 3, 3, len(x)]), (torch.arange(len(x), device=device) >= 3) * 2
    order = torch.arange(len(x), device=device)
    expected = oracle.segment(x, ptr, reduce)
    for call in [
        lambda: tr.segment(x, ptr, reduce),
        lambda: tr.segment(x, ptr, reduce, order),
        lambda: tr.scatter(x, index, 3, reduce),
    ]:
        assert_same_bits(call(), expected)
        assert call().is_contiguous()
        assert largest_allocation(call) < x.nbytes / 4


def test_a_piece_whose_result_is_not_aligned(t, device):
    x, ptr = torch.randn(100_000, 72, 4, device=device)[..., :3], t([0, 100])
    assert_same_bits(tr.segment(x, ptr), oracle.segment(x[:100], ptr))


@pytest.mark.parametrize("byte", [2, 255])
def test_any_byte_but_zero_in_a_mask_keeps_its_point(byte, t, device):
    x = torch.randn(2, 100, 3, device=device, requires_grad=True)
    keep = torch.rand(2, 100, device=device) < 0.5
    for function in [
        lambda mask: tr.mean(x, mask=mask),
        lambda mask: tr.mean(x, t([90, 7]), mask, x[..., 0].abs()),
        lambda mask: tr.bounds(x, mask=mask).max,
        lambda mask: tr.covariance(x, mask=mask).cov,
        lambda mask: tr.center(x, mask=mask),
        lambda mask: tr.normalize(x, t([90, 7]), mask, True).points,
    ]:
        results = [function(mask) for mask in ((keep.byte() * byte).view(torch.bool), keep)]
        assert_same_bits(*[(r, *torch.autograd.grad(r.sin().sum(), x)) for r in results])


@pytest.mark.huge
def test_more_than_2_to_the_31_groups(cuda):
    groups = [2**31 + 5, 0, 2**30 - 2, 2**30 - 1, 2**30, 2**31 - 3, 2**31 - 2, 2**31 - 1, 0]
    x, index = torch.arange(1, 10, device=cuda).half(), torch.tensor(groups, device=cuda)
    result = tr.scatter(x, index, 2**31 + 9, "sum")
    assert result[index].tolist() == [1, 11, 3, 4, 5, 6, 7, 8, 11]
    assert tr.sum(result).item() == 45


def test_nan_in_padding_reaches_no_gradient(t):
    points = t([[[1.0], [3.0], [NAN]], [[NAN], [INF], [NAN]]]).requires_grad_()
    weights = t([[1.0, 3.0, NAN]] * 2).requires_grad_()
    lengths = t([2, 0])
    for result, expected in [
        (tr.mean(points, lengths), [0.5, 0.5]),
        (tr.mean(points, skip_nonfinite=True), [0.5, 0.5]),
        (tr.mean(points, lengths, weights=weights), [0.25, 0.75]),
        (tr.bounds(points, lengths).max, [0, 1]),
        (tr.covariance(points, lengths).cov, [-2, 2]),
        (tr.segment(points.flatten(), t([0, 2]), "min"), [1, 0]),
        (tr.scatter(points.flatten(), t([0, 0, -1, -1, -1, -1]), 2), [0.5, 0.5]),
    ]:
        (gradient,) = torch.autograd.grad(result.sum(), points, retain_graph=True)
        assert gradient.flatten().tolist() == [*expected, 0, 0, 0, 0]
    (gradient,) = torch.autograd.grad(tr.mean(points, lengths, weights=weights).sum(), weights)
    assert gradient.tolist() == [[-0.375, 0.125, 0], [0, 0, 0]]


@pytest.mark.parametrize("swapped", [None, 0, 49_999, 99_998])
def test_a_sorted_index_and_one_with_a_single_step_down(swapped, device):
    index = torch.arange(-40, 99_960).div(20, rounding_mode="floor") * 2
    if swapped is not None:
        index[swapped] = index[swapped + 1] + 1
    x, groups = torch.randn(len(index)), 10_010
    actual = tr.scatter(x.to(device), index.to(device), groups)
    assert_same_bits(actual, oracle.scatter(x, index, groups))


@pytest.mark.parametrize("columns", [1, 3, 7])
def test_ties_of_a_few_columns_in_a_heavy_group_among_many(columns, device):
    index = torch.randint(5000, (30_000,)).masked_fill(torch.rand(30_000) < 0.5, 4000)
    x = torch.randint(2, (30_000, columns)).float()
    leaf = x.to(device, copy=True).requires_grad_()
    maxima = tr.scatter(leaf, index.to(device), 5000, "max")
    assert_same_bits(maxima.detach(), oracle.scatter(x, index, 5000, "max"))
    ties = (x == maxima.detach().cpu()[index]).float()
    counts = torch.zeros(5000, columns).index_add_(0, index, ties)
    assert_same_bits(torch.autograd.grad(maxima.sum(), leaf)[0], ties / counts[index])


@pytest.mark.parametrize("reduce", ["min", "max"])
def test_special_extremes_of_a_few_columns_in_many_groups(reduce, device):
    values = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1, -1])
    x, index = values[torch.randint(8, (6000, 3))], torch.randint(-1, 3000, (6000,))
    actual = tr.scatter(x.to(device), index.to(device), 3000, reduce, fill=7)
    assert_same_bits(actual, oracle.scatter(x, index, 3000, reduce, fill=7))
