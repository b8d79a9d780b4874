"""A few very wide rows, which many threads share although their additions have a fixed order."""

import math

import cloud_oracle
import hostile
import numpy as np
import pytest
import torch
from oracle import FLOATS, assert_same_bits

import torch_reduce as tr


@pytest.mark.parametrize("kind", hostile.KINDS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_normalize(kind, dtype, device):
    rng = np.random.default_rng([FLOATS.index(dtype), list(hostile.KINDS).index(kind)])
    points = hostile.values(rng, kind, (6, rng.choice([128, 131, 700])), dtype).view(2, 3, -1)
    lengths = torch.tensor([3, 2])
    expected = cloud_oracle.normalize(points, lengths=lengths)
    assert_same_bits(tr.normalize(points.to(device), lengths.to(device)), expected)


@pytest.mark.parametrize("columns", [128, 3839, 3840, 3841, 100_003])
@pytest.mark.parametrize("bits", [24, 26, 53])
def test_squares_are_added_in_order(columns, bits, device):
    """Squares of few bits make many halfway cases. The mean of a row and its negation is zero."""
    rows = (torch.randn(20, columns, dtype=torch.float64) * 2.0**bits).round()
    rows[1] *= torch.linspace(-200, 200, columns, dtype=torch.float64).round().exp2()
    rows[2, : columns // 2] = 0
    radii = tr.normalize(torch.stack([rows, -rows], 1).to(device)).radius
    expected = np.sqrt(np.cumsum(rows.numpy() ** 2, axis=1)[:, -1])
    assert_same_bits(radii.flatten(), torch.from_numpy(expected))


def test_the_farthest_of_wide_rows_get_the_gradient_of_the_radius(device):
    points = torch.zeros(5, 4096, dtype=torch.float64)
    points[0], points[1], points[2, 0], points[3, 0], points[4] = 1, -1, 3, -3, math.nan
    points = points.to(device).requires_grad_()
    radius = tr.normalize(points, torch.tensor(4, device=device)).radius
    expected = torch.tensor([1, -1, 0, 0, 0], dtype=torch.float64)[:, None].expand(-1, 4096) / 128
    assert torch.equal(torch.autograd.grad(radius.sum(), points)[0].cpu(), expected)


@pytest.mark.parametrize("span", [1023, 1024, 3967, 3968, 3970, 20_001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_gradient_of_weights_adds_in_its_fixed_order(span, dtype, device):
    x, incoming = torch.randn(5, 2, span, dtype=dtype), torch.randn(3, 2, span, dtype=dtype)
    index = torch.tensor([2, 0, -1, 2, 0])
    weights = torch.ones(5, 2, dtype=dtype, device=device, requires_grad=True)
    sums = tr.scatter(x.to(device), index.to(device), 3, "sum", weights=weights)
    products = torch.nn.functional.pad(x * incoming[index], (0, -span % 32)).numpy()
    partial = np.cumsum(products.reshape(5, 2, -1, 32), axis=2)[:, :, -1]
    while partial.shape[-1] > 1:
        partial = partial[..., ::2] + partial[..., 1::2]
    expected = torch.from_numpy(partial[..., 0]).where(index[:, None] >= 0, 0)
    assert_same_bits(torch.autograd.grad(sums, weights, incoming.to(device))[0], expected)
