"""The CPU's vector loops at their edges. test_cpu.py repeats these for each instruction set."""

import ctypes
import mmap

import cloud_oracle
import hostile
import numpy as np
import oracle
import pytest
import torch
from oracle import FLOATS, assert_same_bits

import torch_reduce as tr


def values(kind, shape, dtype):
    return hostile.values(np.random.default_rng(shape), kind, shape, dtype)


def before_unreadable_page(x):
    """A copy of x just before an unreadable page, so that a read past its end crashes.

    Sanitizers cannot catch such reads, as they do not see masked loads.
    """
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    page = ctypes.c_void_p(memory.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[size - x.nbytes : size].view(x.dtype).view(x.shape).copy_(x)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("reduce", ["mean", "min"])
def test_every_partial_vector_of_columns_and_rows(dtype, reduce):
    ptr = torch.arange(20).cumsum(0)
    for columns in [*range(1, 19), 33]:
        x = values("offset", (int(ptr[-1]), columns), dtype)
        expected = oracle.segment(x, ptr, reduce)
        guarded = before_unreadable_page(x)
        assert_same_bits(tr.segment(guarded, ptr, reduce), expected, columns)
        assert_same_bits(tr.segment(guarded, ptr, reduce, torch.arange(len(x))), expected, columns)
        assert_same_bits(tr.segment(before_unreadable_page(x.T).T, ptr, reduce), expected, columns)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("columns", [1, 2, 3, 5, 15, 17, 32, 48])
def test_blocks_end_with_the_tensor(dtype, columns):
    x = values("offset", (20_011 // columns + 513, columns), dtype)
    guarded = before_unreadable_page(x)
    assert_same_bits(tr.mean(guarded), oracle.mean(x))
    assert_same_bits(tr.bounds(guarded), oracle.bounds(x))


@pytest.mark.parametrize("shape", [(1025, 2, 1), (700, 2, 3), (3, 2, 1023), (3, 2, 1027)])
def test_results_of_more_groups_than_one_run_holds(shape):
    x = values("normal", shape, torch.float32)
    assert_same_bits(tr.mean(x), oracle.mean(x))
    assert_same_bits(tr.bounds(x), oracle.bounds(x))


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("columns", [1, 3, 20])
def test_one_rounded_addition_among_many_exact_groups(dtype, columns):
    x = values("whole", (60, 3, columns), dtype)
    x[41, :, -1] = torch.tensor([2.0**70, 3, -(2.0**70)])
    assert tr.mean(x)[41, -1] == 1
    assert_same_bits(tr.mean(x), oracle.mean(x))


def assert_short_groups_match(x, reduce, dtype=None):
    """x is [groups, rows, columns]. The rows come in order, through a list, and by an index."""
    groups, rows, _ = x.shape
    flat, ptr = x.flatten(0, 1), torch.arange(groups + 1) * rows
    expected = oracle.segment(flat, ptr, reduce, dtype=dtype)
    by_row, numbers = x.transpose(0, 1).flatten(0, 1), torch.arange(len(flat))
    order = numbers.view(rows, groups).T.flatten()
    assert_same_bits(tr.segment(flat, ptr, reduce, dtype=dtype), expected)
    assert_same_bits(tr.segment(by_row, ptr, reduce, order, dtype=dtype), expected)
    assert_same_bits(tr.scatter(by_row, numbers % groups, groups, reduce, dtype=dtype), expected)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["band", "wide", "ties", "cancelling", "special"])
@pytest.mark.parametrize("shape", [(90, 3, 1), (40, 4, 3), (12, 7, 20)])
def test_short_groups_whose_additions_round(reduce, dtype, kind, shape):
    x = values(kind, shape, dtype)
    x[0, :2, 0] = torch.tensor([1, 2.0**-90])
    assert_short_groups_match(x, reduce)
    assert_short_groups_match(x, reduce, torch.float16)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("hair", [2.0**-100, 0, -(2.0**-100)])
@pytest.mark.parametrize("hidden", [0, 2.0**40])
def test_an_interval_with_one_bound_on_a_midpoint(sign, hair, hidden):
    terms = [[hidden, odd, 2.0**-24, hair, -hidden] for odd in (1, 1 + 2.0**-23)]
    x = sign * torch.tensor([*terms, [1, 2.0**-90, 0, 0, 0]])[..., None]
    assert_short_groups_match(x, "sum")
    x[1, 1] = sign * (1 + 2.0**-21)  # Five times this value is still exact in float32.
    assert_short_groups_match(5 * x, "mean")


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("columns", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", ["whole", "band"])
def test_tables_of_several_threads(count, columns, kind, threads):
    threads(count)
    x = values(kind, (100_000 // columns, columns), torch.float32)
    index = torch.from_numpy(np.random.default_rng(0).integers(-1, 1100, len(x), dtype=np.int32))
    expected = oracle.scatter(x, index, 1103, fill=7)
    assert_same_bits(tr.scatter(before_unreadable_page(x), index, 1103, fill=7), expected)


def test_tables_that_round_only_as_they_merge(threads):
    threads(2)
    x, index = torch.zeros(2**17), torch.arange(2**17) % 2
    x[0], x[2], x[-2] = 1, 2.0**-24, 2.0**-100
    assert tr.scatter(x, index, 2, "sum").tolist() == [1 + 2.0**-23, 0]


@pytest.mark.parametrize("rows", [6, 600])
@pytest.mark.parametrize("columns", [1, 4, 19])
@pytest.mark.parametrize(
    "weights",
    [
        [1, 1, 2.0**-100],
        [1, 1, -(2.0**-100)],
        [2.0**70, 2, -(2.0**70)],
        [-1, -3, 0],
        [1, -1, 0],
        [0, 0, 0],
        [1, float("inf"), 0],
    ],
    ids=str,
)
def test_weights_that_decide_a_halfway_case_or_cancel(rows, columns, weights):
    x, padded = values("normal", (3, rows, columns), torch.float32), torch.rand(3, rows)
    x[1, :3] = torch.tensor([1, 1 + 2.0**-23, 4])[:, None]
    padded[1] = torch.tensor([*weights, *[0] * (rows - 3)])
    expected = oracle.mean(x, weights=padded, fill=7)
    assert_same_bits(tr.mean(x, weights=padded, fill=7), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["normal", "band"])
@pytest.mark.parametrize("columns", [16, 21])
def test_kept_rows_are_read_where_they_lie(dtype, kind, columns):
    x, mask = values(kind, (2, 1100, columns), dtype), torch.rand(2, 1100) < 0.7
    mask[1, 512:1024] = False
    x[~mask] = torch.nan
    guarded = before_unreadable_page(x)
    for weights in (None, torch.rand(2, 1100)):
        expected = oracle.mean(x, mask=mask, weights=weights)
        assert_same_bits(tr.mean(guarded, mask=mask, weights=weights), expected)
        assert_same_bits(tr.mean(guarded, weights=weights, skip_nonfinite=True), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["normal", "cancelling"])
@pytest.mark.parametrize("shape", [(1, 33, 18), (2, 601, 37), (1, 67, 1031)])
def test_layers_of_stretches(dtype, kind, shape, threads):
    threads(2)
    x = before_unreadable_page(values(kind, shape, dtype))[:, 1:, 1:]
    assert_same_bits(tr.sum(x), oracle.total(x))


def test_small_terms_that_rough_sums_lose_still_decide_a_halfway_case():
    x = torch.full((8192, 64), 2.0**-56)
    x[::128] = 1  # Every quarter of a block must round, or the sums never become rough.
    x[1], x[2] = 2.0**-18, -(2.0**-44)
    assert_same_bits(tr.mean(x), torch.full((64,), (64 + 2.0**-17) / 8192))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.uint16, torch.int32, torch.int64])
def test_integer_sums_of_the_extreme_values(dtype):
    extremes = [1] if dtype == torch.bool else [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    for value in extremes:
        for count in (1, 1023, 70_001):
            x = before_unreadable_page(torch.full((count,), value, dtype=dtype))
            assert tr.sum(x).item() == (value * count + 2**63) % 2**64 - 2**63


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_covariances_of_every_width(dtype):
    ptr = torch.tensor([0, 0, 1, 2, 31, 32, 33, 5, 513]).cumsum(0)
    for columns in range(1, 17):
        x = values("normal", (int(ptr[-1]), columns), dtype)
        expected = cloud_oracle.group_covariance(x, ptr=ptr, fill=7)
        for rows, order in [
            (before_unreadable_page(x), None),
            (before_unreadable_page(x.T).T, None),
            (before_unreadable_page(x.flip(0)), torch.arange(len(x)).flip(0)),
        ]:
            actual = tr.group_covariance(rows, ptr=ptr, order=order, fill=7)
            assert_same_bits(actual, expected, columns)


@pytest.mark.parametrize("rows", [32, 1024])
@pytest.mark.parametrize("sign", [1, -1])
def test_products_that_float64_sums_lose_still_decide_a_halfway_case(rows, sign):
    """The first products add up to just under a midpoint.

    Each later product is too small to change a float64 sum, but together they pass the midpoint.
    """
    half = torch.zeros(rows // 2, 2)
    half[:3] = torch.tensor([[1, 1], [1, 2.0**-24], [2.0**-26, -(2.0**-25)]])
    half[3:16] = 2.0**-27
    x = torch.cat([half, -half])[torch.arange(rows).view(2, -1).T.flatten()]
    x[:, 1] *= sign
    cov = tr.covariance(x, correction=0).cov
    assert cov[0, 1].item() == sign * (1 + 2.0**-23) * 2 / rows
    assert_same_bits(cov, cloud_oracle.covariance(x, correction=0)[1])


@pytest.mark.parametrize("correction", [-3, 0, 2, 2**40])
@pytest.mark.parametrize("kind", ["whole", "wide", "special"])
def test_short_covariances_beside_filled_and_constant_ones(correction, kind):
    x, lengths = values(kind, (150, 4, 3), torch.float32), torch.arange(150) % 5
    x[::3, :, 1] = 0.1
    options = {"correction": correction, "fill": 7}
    expected = cloud_oracle.covariance(x, lengths, **options)
    assert_same_bits(tr.covariance(x, lengths, **options), expected)


@pytest.mark.parametrize("count", [1, 3])
def test_a_long_lattice_leaves_several_entries_undecided(count, threads):
    threads(count)
    x = torch.cartesian_prod(*[torch.arange(7) * 0.1] * 4)
    for mask in (None, x[:, 0] > 0.15):
        assert_same_bits(tr.covariance(x, mask=mask), cloud_oracle.covariance(x, mask=mask))


def weights_of(kind, shape):
    rng = np.random.default_rng(shape)
    if kind == "counts":
        return torch.from_numpy(rng.integers(0, 4, shape))
    weights = torch.from_numpy(rng.random(shape) - (0.3 if kind == "signed" else 0))
    return weights if kind == "float64" else weights.float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [None, "float32", "float64", "signed", "counts"])
def test_weighted_and_float64_covariances_of_every_width(dtype, kind):
    ptr = torch.tensor([0, 0, 1, 2, 3, 33]).cumsum(0)
    for columns in range(1, 17):
        x = values("normal", (int(ptr[-1]), columns), dtype)
        weights = kind and before_unreadable_page(weights_of(kind, len(x)))
        options = {"ptr": ptr, "weights": weights, "correction": columns % 3, "fill": 7}
        expected = cloud_oracle.group_covariance(x, **options)
        for rows, order in [
            (before_unreadable_page(x), None),
            (before_unreadable_page(x.T).T, None),
            (before_unreadable_page(x.flip(0)), torch.arange(len(x)).flip(0)),
        ]:
            assert_same_bits(tr.group_covariance(rows, order=order, **options), expected, columns)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [None, "float32", "float64", "signed", "counts"])
@pytest.mark.parametrize("shape", [(9, 5, 3), (2, 100, 6), (1, 2100, 5)])
def test_staged_rows_that_a_mask_drops(dtype, kind, shape):
    x, mask = values("normal", shape, dtype), weights_of("float32", shape[:-1]) < 0.7
    mask[0, 32:64] = False
    x[~mask] = torch.nan
    weights = kind and weights_of(kind, shape[:-1])
    covariance = cloud_oracle.covariance(x, mask=mask, weights=weights, fill=7)
    mean = oracle.mean(x, mask=mask, weights=weights, fill=7)
    for choice in ({"mask": mask}, {"skip_nonfinite": True}):
        options = {"weights": weights, "fill": 7, **choice}
        assert_same_bits(tr.covariance(before_unreadable_page(x), **options), covariance)
        assert_same_bits(tr.mean(before_unreadable_page(x), **options), mean)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["whole", "wide", "special", "subnormal", "huge", "cancelling"])
@pytest.mark.parametrize("correction", [0, 1])
def test_short_weighted_covariances_of_hostile_data(dtype, kind, correction):
    x = values(kind, (40, 4, 3), dtype)
    for weights in (values(kind, (40, 4), dtype), weights_of("signed", (40, 4))):
        options = {"weights": weights, "correction": correction, "fill": 7}
        assert_same_bits(tr.covariance(x, **options), cloud_oracle.covariance(x, **options))


def test_a_total_weight_that_a_compensated_sum_loses():
    weights = torch.tensor([2.0**100, 1, 2.0**-60, -(2.0**100), -1])
    x = torch.tensor([0.0, 0, 3, 0, 0])
    assert tr.mean(x, weights=weights, dtype=torch.float64, fill=7) == 3


def test_a_weight_that_underflows_as_it_is_scaled():
    weights = torch.tensor([2.0**100, (1 + 2.0**-50) * 2.0**-950], dtype=torch.float64)
    x = torch.tensor([0, 2.0**950], dtype=torch.float64)
    assert tr.mean(x, weights=weights).item() == (1 + 2.0**-50) * 2.0**-100


@pytest.mark.parametrize("columns", [15, 16, 17, 32, 1030])
def test_the_total_weight_beside_every_tile_of_columns(columns):
    x, weights = values("normal", (2, 11, columns), torch.float64), weights_of("signed", (2, 11))
    expected = oracle.mean(x, weights=weights)
    assert_same_bits(tr.mean(before_unreadable_page(x), weights=weights), expected)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("kind", ["normal", "band", "ties", "cancelling", "special", "huge"])
@pytest.mark.parametrize("shape", [(90, 4, 1), (40, 3, 3), (3, 70, 1)])
def test_short_groups_of_float64(reduce, kind, shape):
    x = values(kind, shape, torch.float64)
    assert_short_groups_match(x, reduce)
    assert_short_groups_match(x, reduce, torch.float32)


def test_float64_means_whose_remainders_underflow():
    assert_short_groups_match(values("normal", (300, 3, 1), torch.float64) * 2.0**-1020, "mean")


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("hair", [2.0**-80, 2.0**-200, 0, -(2.0**-80), -(2.0**-200)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_hair_decides_a_halfway_case_of_float64_terms(sign, hair, dtype):
    ulp = torch.finfo(dtype).eps
    terms = [[odd, ulp / 2, hair, 0] for odd in (1, 1 + ulp)]
    x = sign * torch.tensor(terms, dtype=torch.float64)[..., None]
    assert_short_groups_match(x, "sum", dtype)
    assert_short_groups_match(x, "mean", dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("columns", [1, 2, 3, 4, 7, 16, 17, 21])
def test_centering_transposes_every_tile(dtype, columns):
    x = values("normal", (2, 135, columns), dtype)
    channels_first, lengths = before_unreadable_page(x.mT).mT, torch.tensor([9, 135])
    expected = cloud_oracle.center(x, lengths=lengths)
    assert_same_bits(tr.center(channels_first, lengths), expected)
    assert_same_bits(tr.normalize(channels_first), cloud_oracle.normalize(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("columns", [1, 2, 3, 4, 5, 8, 9, 16, 17])
def test_transforms_keep_the_order_of_their_operations(dtype, columns):
    x, weights = values("normal", (3, 70, columns), dtype), weights_of("float32", (3, 70))
    center, shift = values("normal", (2, 3, columns), torch.float64)
    matrix = values("normal", (3, columns, columns), torch.float64)
    offsets, total = x.double() - center[:, None], shift[:, None]
    for k in range(columns):
        total = total + offsets[..., k, None] * (matrix + matrix.mT)[:, None, k]
    mask = weights < 0.8
    expected = torch.where(mask[..., None], weights[..., None] * total, 0).to(dtype)
    padded = 0
    arguments = padded, mask, None, weights, center, matrix, shift, dtype
    assert_same_bits(torch.ops.reduce._transform(before_unreadable_page(x), *arguments), expected)


@pytest.mark.parametrize("shape", [(2, 300, 1), (2, 300, 3), (2, 300, 5), (1, 70, 20), (300, 1, 3)])
def test_evenly_spaced_members_give_the_gradients_of_masked_ones(shape):
    def gradients(x, weights, mask):
        leaves = [x.detach().requires_grad_(), weights.detach().requires_grad_()]
        mean = tr.mean(leaves[0], mask=mask, weights=leaves[1])
        return torch.autograd.grad(mean, leaves, values("normal", mean.shape, x.dtype))

    x, weights = values("normal", shape, torch.float32), weights_of("float32", shape[:-1])
    everything = torch.ones(shape[:-1], dtype=torch.bool)
    for rows in (before_unreadable_page(x), before_unreadable_page(x.mT).mT):
        for factors in (before_unreadable_page(weights), weights.T.contiguous().T):
            assert_same_bits(gradients(rows, factors, None), gradients(x, weights, everything))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("every", [700, 9000, 30_000])
def test_blocks_in_which_few_quarters_round(dtype, every):
    half = values("normal", (30_011,), dtype)
    x = torch.cat([half, -half])
    x[::every] *= 2.0**-70
    assert_same_bits(tr.sum(x), oracle.total(x))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.int64])
@pytest.mark.parametrize("columns", [1, 2, 3, 4, 17])
def test_gathered_rows_are_copied_whole(dtype, columns):
    x, index = torch.randint(99, (9, columns)).to(dtype), torch.tensor([8, -1, 0, 8, 3])
    expected = torch.where(index[:, None] < 0, 7, x[index])
    for rows in (before_unreadable_page(x), before_unreadable_page(x.T).T):
        assert_same_bits(tr.gather(rows, index, 7), expected)
        assert_same_bits(tr.gather(rows, index.int(), 7), expected)
