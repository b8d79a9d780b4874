"""The last step: one rounding, to nearest, ties to even."""

import math
from fractions import Fraction

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import FLOATS, FORMATS, assert_same_bits

import torch_reduce as tr

HALVES = [torch.float16, torch.bfloat16]


def both_routes(x, dtype=None):
    """The mean from the quick estimate, and from the superaccumulator."""
    return tr.mean(x, dtype=dtype), tr.finish(tr.partial(x), "mean", dtype or x.dtype)


def finite_magnitudes(dtype):
    infinity = torch.tensor(math.inf, dtype=dtype).view(torch.int16)
    return torch.arange(int(infinity), dtype=torch.int16).view(dtype)


@given(st.floats(allow_nan=False))
def test_oracle_rounds_as_the_hardware_does(value):
    hardware = torch.tensor(value, dtype=torch.float64).float().item()
    assert oracle.round_to(value, torch.float32).hex() == hardware.hex()
    assert oracle.round_to(Fraction(1, 3), torch.float64) == 1 / 3


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("hair", [-(2.0**-1070), -(2.0**-200), 0, 2.0**-200, 2.0**-1070])
def test_every_midpoint_of_a_half_type(dtype, sign, hair, device):
    below = finite_magnitudes(dtype)
    above = (below.view(torch.int16) + 1).view(dtype)
    ceiling = above.double().clamp(max=2.0 ** (FORMATS[dtype][1] + 1))
    midpoint = (below.double() + ceiling) / 2
    rows = (
        torch.stack([3 * midpoint, torch.full_like(midpoint, hair), torch.zeros_like(midpoint)])
        * sign
    )
    even = torch.where(below.view(torch.int16) % 2 == 0, below, above)
    expected = (above if hair > 0 else below if hair < 0 else even) * sign
    for result in both_routes(rows.to(device), dtype):
        assert_same_bits(result, expected)


@pytest.mark.parametrize("dtype", HALVES)
def test_float32_means_on_and_beside_every_midpoint_of_a_half_type(dtype, device):
    ties = (finite_magnitudes(dtype).double().unfold(0, 2, 1).mean(1)).float()
    beside = torch.cat([(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)])
    x = torch.cat([beside, -beside, torch.tensor([torch.finfo().max, math.inf])])
    assert_same_bits(tr.mean(x.repeat(3, 1).to(device), dtype=dtype), x.to(dtype))


@pytest.mark.parametrize("count", [3, 4, 6, 7, 49, 1001])
@pytest.mark.parametrize("scale", [1, -1, 2.0**-845, 2.0**-860, 2.0**975])
def test_float64_means_on_and_beside_midpoints(count, scale, device):
    """Some means lie on each side of a power of two, where the spacing of midpoints changes."""
    near_powers = [*range(2**52, 2**52 + 8), *range(2**53 - 8, 2**53)]
    below = [*near_powers, *torch.randint(2**52, 2**53, (200,)).tolist()]
    sums = [count * Fraction(2 * ulps + 1, 2**53) for ulps in below]
    hairs = [0, 2.0**-100, -(2.0**-100), 2.0**-200, -(2.0**-200)]
    rows = [[float(s), float(s - Fraction(float(s))), hair] for s in sums for hair in hairs]
    x = torch.tensor(rows, dtype=torch.float64) * scale
    means = [float(sum(map(Fraction, row)) / count) for row in x.tolist()]
    expected = torch.tensor(means, dtype=torch.float64)
    x = torch.nn.functional.pad(x, (0, count - 3)).to(device)
    assert_same_bits(tr.mean(x, dim=1), expected)
    assert_same_bits(tr.mean(x.T.contiguous(), dim=0), expected)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_value_is_read_exactly(dtype, device):
    every = torch.cat([finite_magnitudes(dtype), -finite_magnitudes(dtype)[1:]])
    for result in both_routes(every.repeat(9, 1).to(device), torch.float64):
        assert_same_bits(result, every.double())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("sign", [1, -1])
def test_all_ones_mantissas_carry_into_the_exponent(dtype, sign, device):
    precision, top = FORMATS[dtype]
    scales = 2.0 ** torch.arange(precision + 3 - top, top + 1, dtype=torch.float64)
    ones, half_unit = (2 - 2.0 ** (1 - precision)) * scales, 2.0**-precision * scales
    for nudge in (half_unit, half_unit / 2, -half_unit):
        x = (sign * torch.stack([ones, nudge])).to(dtype)
        expected = oracle.segment(x, torch.tensor([0, 2]), "sum")[0]
        assert_same_bits(tr.finish(tr.partial(x.to(device)), "sum", dtype), expected)
        assert_same_bits(
            tr.segment(x.to(device), torch.tensor([0, 2], device=device), "sum")[0], expected
        )


@pytest.mark.parametrize("result", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
@given(data=st.data())
def test_any_bit_patterns(dtype, result, device, data):
    bits = oracle.BITS[dtype.itemsize]
    patterns = st.lists(st.integers(torch.iinfo(bits).min, torch.iinfo(bits).max), max_size=9)
    x = torch.tensor(data.draw(patterns), dtype=bits).view(dtype)
    x = torch.cat([x, -x[: data.draw(st.integers(0, 9))]])
    assert_same_bits(tr.sum(x.to(device), result), oracle.total(x, result))
    for actual in both_routes(x.to(device), result):
        assert_same_bits(actual, oracle.mean(x, dtype=result))


@pytest.mark.parametrize("dtype", FLOATS)
@given(
    values=st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=4),
    count=st.one_of(st.integers(1, 2**62), st.integers(1, 2**31)),
)
def test_division_by_any_count(dtype, values, count, device):
    x = torch.tensor(values, dtype=torch.float64)
    state = tr.partial(x.to(device))
    state[-1] = count
    expected = oracle.round_to(oracle.exact_sum(x.numpy()) / count, dtype)
    assert_same_bits(tr.finish(state, "mean", dtype), oracle.as_tensor(expected, dtype, ()))


def test_a_large_count_does_not_round_twice(device):
    # For these counts the float64 quotient is a float32 midpoint, but the true quotient is not.
    for count in (2**40 + 1, 2**45 + 3, 2**33 + 12345, *range(2**31 - 20, 2**31)):
        for midpoint in (1 + 2.0**-24, 1 + 3 * 2.0**-24):
            total = torch.tensor([midpoint * count], dtype=torch.float64)
            state = tr.partial(total.to(device))
            state[-1] = count
            expected = oracle.round_to(Fraction(total.item()) / count, torch.float32)
            assert tr.finish(state, "mean", torch.float32).item() == expected


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("padding", [0, 5000, 40_000])
def test_special_values(dtype, padding, device):
    tiny = 2.0 ** (2 - sum(FORMATS[dtype]))
    for values, expected in [
        ([1, math.nan], math.nan),
        ([1, -math.nan], math.nan),
        ([math.inf, -math.inf], math.nan),
        ([math.inf, -1], math.inf),
        ([-math.inf, -math.inf], -math.inf),
        ([-0.0, -0.0], 0.0),
        ([-1, 1], 0.0),
        ([-tiny, 0, 0], -0.0),
    ]:
        x = torch.tensor(values + [-0.0] * padding, dtype=torch.float64).to(device, dtype)
        for result in both_routes(x):
            assert_same_bits(result, oracle.as_tensor(expected, dtype, ()), f"{values}")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("fill", [0.1, -0.0, 1e300, 1e-42, 2**60 + 2**36 + 1, 1 + 2**-11 + 2**-40])
def test_fill_is_rounded_once(dtype, fill, device):
    result = tr.mean(torch.empty(0, dtype=dtype, device=device), fill=fill)
    assert_same_bits(result, oracle.as_tensor(oracle.round_to(fill, dtype), dtype, ()))
