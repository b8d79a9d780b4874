"""The common scale of weights, and what float weights mean to a covariance."""

import math
from fractions import Fraction

import cloud_oracle
import oracle
import pytest
import torch
from oracle import assert_same_bits
from torch.testing import assert_close

import torch_reduce as tr

DOUBLE = torch.float64


def means_of(x, weights):
    """One cloud's mean by each operator that takes weights."""
    index = torch.zeros(len(x), dtype=torch.int64, device=x.device)
    ptr, order = index.new_tensor([0, len(x)]), torch.arange(len(x), device=x.device)
    return [
        tr.mean(x, weights=weights),
        tr.segment(x, ptr, order=order, weights=weights)[0],
        tr.scatter(x, index, 1, weights=weights)[0],
        *(moments.mean for moments in covariances_of(x, weights)),
    ]


def covariances_of(x, weights, **options):
    index = torch.zeros(len(x), dtype=torch.int64, device=x.device)
    groupings = [{"index": index}, {"ptr": index.new_tensor([0, len(x)])}]
    grouped = [tr.group_covariance(x, **each, weights=weights, **options) for each in groupings]
    return [
        tr.covariance(x, weights=weights, **options),
        *(tr.Covariance(mean[0], cov[0]) for mean, cov in grouped),
    ]


@pytest.mark.parametrize(
    ("value", "dtype", "weight", "weight_type"),
    [
        (0.3, DOUBLE, math.exp(-744), DOUBLE),
        (1e200, DOUBLE, 1e200, DOUBLE),
        (1e-200, DOUBLE, 1e-200, DOUBLE),
        (1.7e308, DOUBLE, 1.7e308, DOUBLE),
        (5e-324, DOUBLE, 1, DOUBLE),
        (1e300, DOUBLE, 1e30, torch.float32),
        (1e-305, DOUBLE, 1e-7, torch.float16),
        (1.7e308, DOUBLE, 2**62 + 1, torch.int64),
        (0.3, torch.float32, 5e-324, DOUBLE),
        (3e38, torch.float32, 1e300, DOUBLE),
    ],
)
@pytest.mark.parametrize("rows", [1, 20_000])
def test_equal_points_are_their_own_mean(rows, value, dtype, weight, weight_type, device):
    x = torch.full((rows, 1), value, dtype=dtype, device=device)
    for mean in means_of(x, torch.full((rows,), weight, dtype=weight_type, device=device)):
        assert_close(mean, x[0], rtol=2.0**-52, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
@pytest.mark.parametrize("correction", [0, 1])
def test_a_power_of_two_in_the_weights_changes_no_bit(correction, dtype, device):
    x = (torch.randn(50, 3, dtype=DOUBLE) * 1e15).to(device, dtype)
    weights = torch.randint(1, 2**20, (50,), device=device).double()
    expected = cloud_oracle.covariance(x, weights=weights, correction=correction)
    for scale in (2.0**-1074, 2.0**-700, 1, 2.0**1003):
        assert_same_bits(means_of(x, weights * scale), [expected[0]] * 6, scale)
        assert_same_bits(covariances_of(x, weights * scale, correction=correction), [expected] * 3)


def test_each_group_and_head_has_its_own_scale(device):
    x, index = torch.randn(40, 2, 3, dtype=DOUBLE), torch.arange(40) % 4
    weights = torch.randint(1, 99, (40, 2)).double()
    scales = torch.tensor([[-1070, 1010], [1010, 0], [0, -1070], [-1070, -1070]]).double().exp2()
    actual = tr.scatter(
        x.to(device), index.to(device), 4, weights=(weights * scales[index]).to(device)
    )
    assert_same_bits(actual, oracle.scatter(x, index, 4, weights=weights))


def test_rows_left_out_do_not_set_the_scale(device):
    with torch.device(device):
        x = torch.tensor([0.3, 0.5, math.nan, 9, 9], dtype=DOUBLE)
        weights = torch.tensor([5e-324, 5e-324, 1e300, 1e300, 1e300], dtype=DOUBLE)
        choice = {"lengths": torch.tensor(4), "mask": torch.arange(5) != 3, "skip_nonfinite": True}
    assert tr.mean(x, **choice, weights=weights).item() == 0.4
    assert_same_bits(tr.covariance(x, **choice, weights=weights), tr.covariance(x[:2]))


def test_a_tiny_weight_still_counts_for_a_huge_value(device):
    x = torch.tensor([0, 2.0**1000], dtype=DOUBLE, device=device)
    weights = x.new_tensor([2.0**700, 2.0**-700])
    assert [mean.item() for mean in means_of(x, weights)] == [2.0**-400] * 6


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
@pytest.mark.parametrize("correction", [1, 2, -1])
def test_softmax_weights_are_torchs_aweights(correction, dtype, device):
    x = torch.randn(200, 3, dtype=dtype, device=device)
    weights = torch.randn(200, dtype=dtype, device=device).softmax(0)
    expected = torch.cov(x.double().T, aweights=weights.double(), correction=correction).to(dtype)
    for moments in covariances_of(x, weights, correction=correction):
        assert_close(moments.cov, expected)


def true_variance(x, weights):
    x, weights = list(map(Fraction, x)), list(map(Fraction, weights))
    total = sum(weights)
    mean = sum(w * value for w, value in zip(weights, x, strict=True)) / total
    squares = sum(w * (value - mean) ** 2 for w, value in zip(weights, x, strict=True))
    return squares / (total - sum(w * w for w in weights) / total)


@pytest.mark.parametrize("sharpness", [0, 1, 10, 60, 200])
@pytest.mark.parametrize("scale", [1, 0.7])
def test_however_sharp_a_softmax_its_covariance_is_accurate(sharpness, scale, device):
    x, logits = torch.randn(2, 100, 6, dtype=DOUBLE)
    weights = (logits.clamp(-1.5, 1.5) * sharpness).softmax(1) * scale
    expected = list(map(float, map(true_variance, x.tolist(), weights.tolist())))
    actual = tr.covariance(x.unsqueeze(-1).to(device), weights=weights.to(device)).cov
    assert_close(actual.flatten().cpu(), x.new_tensor(expected), rtol=2.0**-49, atol=0)


@pytest.mark.parametrize("apart", [0.3, 1e-30, 1e100])
@pytest.mark.parametrize("light", [1e-40, 1e-280, math.exp(-744)])
def test_the_variance_of_two_points_ignores_their_weights(apart, light, device):
    x = torch.tensor([3, 4], dtype=DOUBLE, device=device) * apart
    for moments in covariances_of(x, x.new_tensor([0.75, light])):
        assert_close(moments.cov, x.var(), rtol=1e-14, atol=0)


@pytest.mark.parametrize("weight", [0.1, 1e-40, 1e30])
@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
def test_one_weighted_point_gives_fill(weight, dtype, device):
    x = torch.randn(3, 2, dtype=dtype, device=device, requires_grad=True)
    weights = x.new_tensor([0, weight, 0]).requires_grad_()
    for moments in covariances_of(x, weights, fill=7):
        assert moments.cov.tolist() == [[7, 7], [7, 7]]
        assert not any(part.any() for part in torch.autograd.grad(moments.cov.sum(), (x, weights)))


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
def test_weights_of_zero_and_one_are_a_mask(dtype, device):
    x, mask = torch.randn(5, 99, 3, dtype=dtype, device=device), torch.rand(5, 99).to(device) < 0.5
    assert_same_bits(tr.covariance(x, weights=mask.to(dtype)), tr.covariance(x, mask=mask))


@pytest.mark.parametrize("start", [3, 4e6 + 0.5])
@pytest.mark.parametrize("ratio", [1, 1e-3, 1e-12, 1e-15, 1e-40])
@pytest.mark.parametrize("scale", [1, 2.0**-900, 2.0**1020])
def test_derivatives_of_two_points_ignore_their_weights(start, ratio, scale, device):
    """The variance of two points a and b is (a - b)² / 2, whatever their weights."""
    x = torch.tensor([start, start + 1.4], dtype=DOUBLE, device=device)
    weights = x.new_tensor([0.7, ratio]) * scale

    def variance(x, weights):
        return tr.covariance(x, weights=weights).cov

    of_x, of_weights = torch.func.grad(variance, (0, 1))(x, weights)
    assert_close(of_x, x.new_tensor([-1.4, 1.4]))
    if scale >= 1:  # Otherwise an ulp of the gradient is past float64's range.
        assert_close(of_weights * weights, torch.zeros_like(x))
    tangents = x.new_tensor([1, 3]), weights * x.new_tensor([2, -5])
    assert_close(torch.func.jvp(variance, (x, weights), tangents)[1].item(), 2.8)
