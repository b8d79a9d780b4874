"""sum and mean of whole tensors and clouds, on hard data and in every layout."""

from fractions import Fraction

import hostile
import numpy as np
import oracle
import pytest
import torch
from oracle import FLOATS, assert_same_bits

import torch_reduce as tr


@pytest.mark.parametrize(
    ("operator", "values", "expected"),
    [
        ("sum", list(range(101)), 5050),
        ("sum", [2.0**100, 1, -(2.0**100)], 1),
        ("sum", [], 0),
        ("sum", 7, 7),
        ("mean", [3e38] * 3, 3e38),
        ("mean", [3, 3 * 2.0**-24, 2.0**-100], 1 + 2.0**-23),
    ],
)
def test_known_values(operator, values, expected, device):
    x = torch.tensor(values, dtype=torch.float32, device=device)
    assert_same_bits(getattr(torch.ops.reduce, operator)(x), torch.tensor(float(expected)))


def test_mean_of_twenty_million_ones(device):
    assert_same_bits(tr.mean(torch.ones(20_000_000, 3, device=device)), torch.ones(3))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", hostile.KINDS)
@pytest.mark.parametrize("rows", [3, 700, 70_001])
def test_hostile_data(kind, rows, dtype, device):
    x = hostile.values(np.random.default_rng(rows), kind, (rows, 3), dtype)
    for result in {dtype, torch.float64}:
        assert_same_bits(tr.mean(x.to(device), dtype=result), oracle.mean(x, dtype=result))
        assert_same_bits(tr.sum(x.to(device), result), oracle.total(x, result))


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_one_low_bit_survives_at_any_depth(dtype, device):
    """Ones and minus ones hide a single value, on either side of each limit of exactness."""
    precision = oracle.FORMATS[dtype][0]
    small = ((2 - 2.0 ** (1 - precision)) * 2.0 ** -torch.arange(118, dtype=torch.float64)).to(
        dtype
    )
    large = torch.rand(9000, 1, dtype=torch.float64).add(1).to(dtype).expand(-1, len(small))
    x = torch.cat([small[None], large, -large.flip(0)]).to(device)
    for layout in ("contiguous", "channels_first", "every_other_column"):
        sums = tr.finish(tr.partial(hostile.laid_out(x, layout)), "sum", dtype)
        assert_same_bits(sums, small, layout)


@pytest.mark.parametrize("dtype", FLOATS)
def test_runs_that_fill_every_carry_budget(dtype, device):
    rows = 400_000_000 if device == "cuda" else 5_000_000
    for exponent in (0, 1, 2):
        value = (2 - 2.0 ** (1 - oracle.FORMATS[dtype][0])) * 2.0**exponent
        x = torch.tensor([value], dtype=dtype, device=device).expand(rows)
        assert tr.mean(x).item() == value
        assert tr.mean(x[: rows // 2].contiguous()).item() == value


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_runs_that_fill_a_bin_of_the_fixed_point_accumulator(dtype, cuda):
    """One of the values has low bits just under half of the step that the first bin rounds to."""
    last_bit = 2.0 ** (1 - oracle.FORMATS[dtype][0])
    for low_bits in range(2, 16):
        value = 1 + (2**low_bits - 1) * last_bit
        x = torch.tensor([value], dtype=dtype, device=cuda).expand(2**30)
        assert tr.mean(x).item() == value


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("columns", [1, 60])
def test_long_runs_that_no_fixed_point_accumulator_holds(dtype, columns, device):
    """Large values that cancel send every small value to the superaccumulator."""
    small = (2 - 2.0 ** (1 - oracle.FORMATS[dtype][0])) * 2.0**-100
    pattern = torch.tensor([2.0**100, -(2.0**100), *[small] * 5], dtype=dtype, device=device)
    repeats = (60_000_000 if device == "cuda" else 500_000) // columns
    x = pattern.repeat(repeats).unsqueeze(1).expand(-1, columns).contiguous()
    expected = oracle.round_to(Fraction(small) * 5 / 7, torch.float64)
    assert tr.mean(x, dtype=torch.float64).tolist() == [expected] * columns


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("kind", ["normal", "cancelling", "special"])
def test_medium_clouds_of_any_length(dtype, kind, device):
    lengths = torch.tensor([0, 1, 2047, 2048, 2049, 4096, 16_385, 33_000])
    x = hostile.values(np.random.default_rng(3), kind, (len(lengths), 33_000, 3), dtype)
    actual = tr.mean(x.to(device), lengths.to(device), fill=7)
    assert_same_bits(actual, oracle.mean(x, lengths, fill=7))


@pytest.mark.parametrize("shape", [(2**23, 1), (2**23 + 2, 1), (2**20, 3), (5000, 16)])
def test_mirrored_clouds_leave_only_their_last_point(shape, device):
    """No float64 sum of these values is exact, so every column is read twice."""
    half = torch.full((shape[0] // 2 - 1, shape[1]), 2 - 2.0**-23, device=device)
    half[::1000] *= 2.0**-80
    last = torch.full((1, shape[1]), 2.0**-100, device=device)
    x = torch.cat([half, -half, last, last])
    expected = oracle.round_to(Fraction(2) ** -99 / shape[0], torch.float32)
    for _ in range(2):
        assert tr.mean(x).tolist() == [expected] * shape[1]


@pytest.mark.parametrize("layout", hostile.LAYOUTS)
@pytest.mark.parametrize("shape", [(50, 3), (20_003, 3), (2, 3, 5000, 4), (4500, 70)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_layout_changes_no_bit(layout, shape, dtype, device):
    x = hostile.values(np.random.default_rng(1), "band", shape, dtype)
    view = hostile.laid_out(x.to(device), layout)
    assert_same_bits(tr.mean(view), oracle.mean(x))
    assert_same_bits(tr.sum(view), oracle.total(x))
    assert_same_bits(tr.bounds(view), oracle.bounds(x))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.view(90, 100, 1000)[:, ::2, :-1],
        lambda x: x[:10_000].expand(4100, -1)[:, ::2],
        lambda x: x[:5000].unfold(0, 30, 7),
        lambda x: x[:3].expand(2, 20_000, 3),
        lambda x: torch.complex(x[:99], x[99:198]).conj().imag,
    ],
)
def test_sum_of_unusual_views(view, device):
    x = view(torch.randint(-999, 999, (9_000_000,), device=device).float())
    assert tr.sum(x, torch.float64).item() == x.long().sum().item()


@pytest.mark.parametrize(
    ("shape", "result", "kept"),
    [
        ((5,), (), (1,)),
        ((5, 3), (3,), (1, 3)),
        ((2, 4, 5, 3), (2, 4, 3), (2, 4, 1, 3)),
        ((0, 5, 3), (0, 3), (0, 1, 3)),
        ((5, 0), (0,), (1, 0)),
    ],
)
def test_result_shapes(shape, result, kept, device):
    x = torch.ones(shape, device=device)
    assert tr.mean(x).shape == result
    assert tr.mean(x, keepdim=True).shape == kept


@pytest.mark.parametrize(
    "dtype",
    [
        torch.bool,
        torch.uint8,
        torch.int8,
        torch.int16,
        torch.uint16,
        torch.int32,
        torch.uint32,
        torch.int64,
    ],
)
@pytest.mark.parametrize("rows", [0, 9, 30_000])
def test_integers(dtype, rows, device):
    x = hostile.values(np.random.default_rng(2), "normal", (rows, 3), dtype)
    assert_same_bits(tr.sum(x.to(device)), oracle.total(x))
    assert_same_bits(tr.sum(x.to(device)[:, :2], torch.int64), oracle.total(x[:, :2]))
    assert_same_bits(
        tr.mean(x.to(device), dtype=torch.float32), oracle.mean(x, dtype=torch.float32)
    )


@pytest.mark.parametrize("byte", [2, 128, 255])
@pytest.mark.parametrize("rows", [16, 30_000])
def test_any_byte_but_zero_is_one_true(byte, rows, device):
    x = torch.full((rows, 2), byte, dtype=torch.uint8, device=device).view(torch.bool)
    ptr, index = torch.tensor([0, rows], device=device), torch.zeros(rows, device=device).long()
    assert tr.sum(x).item() == tr.sum(x, torch.float32).item() == 2 * rows
    assert tr.sum(x[:, 0]).item() == rows
    assert tr.mean(x, dtype=torch.float32).tolist() == [1, 1]
    assert tr.mean(x, weights=index + 0.5, dtype=torch.float32).tolist() == [1, 1]
    assert tr.scatter(x, index, 1, "sum").tolist() == [[rows, rows]]
    assert_same_bits(tr.segment(x, ptr, "max"), torch.ones(1, 2, dtype=torch.bool))
    assert tr.segment(x, ptr, "min", dtype=torch.float32).tolist() == [[1, 1]]


def test_uint64_is_read_without_a_sign(device):
    x = torch.tensor([2**64 - 1, 2**63, 1], dtype=torch.uint64, device=device)
    assert tr.sum(x, torch.float64).item() == 3 * 2.0**63
    assert tr.segment(x, torch.tensor([0, 3], device=device), "max").item() == 2**64 - 1


@pytest.mark.huge
def test_more_than_2_to_the_31_elements(device):
    rows = 2**31 // 3 + 1000
    x = torch.zeros(rows, 3, dtype=torch.bfloat16, device=device)
    x[0], x[-1] = 1, torch.tensor([2.0, 4.0, 8.0])
    sums = torch.tensor([3.0, 5.0, 9.0], dtype=torch.float64)
    assert tr.sum(x).item() == 17
    assert_same_bits(tr.mean(x, dtype=torch.float64), sums / rows)
    assert tr.bounds(x).max.tolist() == [2, 4, 8]
    ptr = torch.tensor([0, rows - 2, rows], device=device)
    if device == "cuda":
        assert tr.normalize(x).points[-1].tolist() == (x[-1] / 9.1875).tolist()
    assert tr.segment(x, ptr, "sum").tolist() == [[1, 1, 1], [2, 4, 8]]
    assert tr.segment(x.flatten(), 3 * ptr, "sum").tolist() == [3, 14]
    assert tr.segment(x, ptr.new_tensor([0, 1]), order=ptr[2:] - 1).tolist() == [[2, 4, 8]]
