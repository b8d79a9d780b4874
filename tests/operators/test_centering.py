"""center and normalize."""

import itertools
import math

import cloud_oracle
import hostile
import jobs
import numpy as np
import oracle
import pytest
import torch
from oracle import FLOATS, assert_same_bits
from torch.testing import assert_close

import torch_reduce as tr


def paths_on(device):
    """The center route does every step in one kernel. On any other, each step has a launch."""
    return [None, "center/block", "segmented/general"] if device == "cuda" else [None]


def paths_of_means(device):
    others = ["segmented/strided/grid", "fixed point/points"] if device == "cuda" else []
    return paths_on(device) + others


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", ["normal", "offset", "subnormal", "whole", "huge", "cancelling"])
def test_many_small_clouds(dtype, kind, device):
    points = hostile.values(np.random.default_rng(0), kind, (100, 9, 3), dtype)
    lengths = torch.arange(100) % 10
    points[lengths < 9, 8] = -math.nan
    expected = [f(points, lengths=lengths) for f in (cloud_oracle.center, cloud_oracle.normalize)]
    for path in paths_on(device):
        with jobs.paths(path):
            actual = [f(points.to(device), lengths.to(device)) for f in (tr.center, tr.normalize)]
        assert_same_bits(actual, expected, path)


@pytest.mark.parametrize(
    "shape",
    [(3, 1024, 3), (16_384, 3), (16_385, 3), (2, 35_000, 2), (5, 300, 16), (5, 300, 17), (3, 7000)],
)
def test_both_sides_of_what_the_center_route_takes(shape, device, threads):
    threads(3)
    points, mask = torch.randn(shape) * 3 + 50, torch.rand(shape[:-1]) < 0.9
    for choice in ({}, {"mask": mask}):
        moved = {key: value.to(device) for key, value in choice.items()}
        expected = cloud_oracle.normalize(points, **choice)
        assert_same_bits(tr.normalize(points.to(device), **moved), expected)
        assert_same_bits(
            tr.center(points.to(device), **moved), cloud_oracle.center(points, **choice)
        )


@pytest.mark.parametrize("far", [1e200, 1e-200, 1.7e308, 5e-324])
def test_float64_squares_that_leave_the_range(far, device):
    points = torch.tensor([[far, 0], [-far, 0]], dtype=torch.float64, device=device)
    unit, _, radius = tr.normalize(points)
    assert (unit.tolist(), radius.item()) == ([[1, 0], [-1, 0]], far)


def test_a_subnormal_radius_is_rounded_up(device):
    points = torch.tensor([[1, 1], [-1, -1]], dtype=torch.float64, device=device) * 5e-324
    assert tr.normalize(points).radius.item() == 1e-323


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_radius_too_large_for_the_type_still_scales(dtype, device):
    far = torch.finfo(dtype).max * 0.75
    diagonal = torch.tensor([[far, far], [-far, -far]], dtype=dtype)
    # In this cloud, the first point's offset from the mean overflows too.
    line = torch.tensor([[far], [-far], [-far], [-far], [-far]], dtype=dtype)
    cases = [(diagonal, diagonal.sign().double() * 0.5**0.5), (line, [[1], *[[-0.25]] * 4])]
    for (points, expected), path in itertools.product(cases, paths_on(device)):
        with jobs.paths(path):
            unit, _, radius = actual = tr.normalize(points.to(device))
        assert radius.item() == math.inf
        slack = torch.finfo(dtype).eps
        assert_close(unit.cpu(), torch.as_tensor(expected, dtype=dtype), rtol=slack, atol=0)
        assert_same_bits(actual, cloud_oracle.normalize(points))


@pytest.mark.parametrize(
    "column",
    [
        [2.0**127 - 2.0**104, -1.5 * 2.0**127, -1.75 * 2.0**127, -1.75 * 2.0**127 - 2.0**104],
        [2.0**126 - 2.0**103] * 2 + [-1.8125 * 2.0**127] * 13 + [-1.4375 * 2.0**127 + 9 * 2.0**104],
    ],
)
def test_an_offset_that_only_just_overflows(column, device):
    """The mean is subtracted as a high and a low float32 part.

    In the first column the low part makes the offset overflow, and in the second the high part.
    """
    points = torch.nn.functional.pad(torch.tensor(column)[:, None], (0, 2))
    actual = tr.normalize(points.to(device))
    assert (actual.points[0].tolist(), actual.radius.item()) == ([1, 0, 0], math.inf)
    assert_same_bits(actual, cloud_oracle.normalize(points))


def test_derivatives_where_a_float16_radius_overflows(device):
    points = torch.tensor([[5e4, 5e4], [-5e4, -4e4], [9, -2e4]]).half()
    tangent = torch.tensor([[1e4, -2e4], [3e4, 0], [0, 1e4]]).half()

    def derivatives(function, move):
        pulled = torch.func.vjp(function, move(points))[1](move(tangent))[0]
        return pulled, torch.func.jvp(function, (move(points),), (move(tangent),))[1]

    actual = derivatives(lambda x: tr.normalize(x).points, lambda x: x.to(device))
    expected = derivatives(lambda x: in_torch(x, torch.ones(3).bool())[0], lambda x: x.double())
    assert_close(tuple(part.cpu().double() for part in actual), expected, rtol=0, atol=1e-3)
    assert tr.normalize(points.to(device).requires_grad_()).radius.item() == math.inf


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("kind", ["normal", "offset", "band", "subnormal", "saturating"])
def test_centered_points_lie_within_an_ulp_of_the_float64_offset(kind, dtype, device):
    points = hostile.values(np.random.default_rng(1), kind, (40, 101, 3), dtype)
    expected = points.double() - oracle.mean(points, keepdim=True, dtype=torch.float64)
    actual = tr.center(points.to(device)).cpu()
    size = expected.abs().to(dtype)
    last_place = size.nextafter(size + math.inf).double() - size.double()
    assert ((actual.double() - expected).abs() <= last_place).all()


@pytest.mark.parametrize("rows", [1000, 100_000])
def test_a_float32_utm_cloud_ends_up_centered(rows, device):
    points = torch.randn(rows, 3, device=device) * 50 + torch.tensor([5e5, 5.4e6, 300]).to(device)
    assert tr.center(points).double().mean(0).abs().max() < 1e-5
    unit, centroid, radius = tr.normalize(points)
    assert_same_bits([unit, centroid], [tr.center(points) / radius, tr.mean(points)])


@pytest.mark.parametrize("shape", [(3, 700, 3), (2, 300, 17), (2, 30_000, 2)])
@pytest.mark.parametrize("kind", ["band", "cancelling", "special"])
def test_float64_means_that_no_interval_decides(kind, shape, device):
    """The last point is its cloud's float32 mean, so its offset shows the mean's lowest bits."""
    points = hostile.values(np.random.default_rng(2), kind, shape, torch.float32)
    points[:, -1] = oracle.mean(points[:, :-1])
    expected = cloud_oracle.center(points)
    for path in paths_of_means(device):
        with jobs.paths(path):
            assert_same_bits(tr.center(points.to(device)), expected, path)


def test_a_centroid_whose_float64_mean_is_a_halfway_case(device):
    points = torch.tensor([4, 2.0**-22, 2.0**-70, 0], device=device)
    for path in paths_of_means(device):
        with jobs.paths(path):
            assert tr.normalize(points).centroid.item() == 1 + 2.0**-23, path


def test_an_infinite_value_leaves_the_other_offsets_infinite(device):
    actual = tr.center(torch.tensor([1, math.inf], device=device))
    assert_same_bits(actual, oracle.as_tensor([-math.inf, math.nan], torch.float32, (2,)))


def test_the_radius_is_a_correctly_rounded_root(device):
    corners = torch.rand(20_000, 1, 2, dtype=torch.float64)
    radius = tr.normalize(torch.cat([corners, -corners], 1).to(device)).radius
    assert radius.tolist() == [math.sqrt(x * x + y * y) for ((x, y),) in corners.tolist()]


def test_scalars(device):
    points, centroid, radius = tr.normalize(torch.tensor([1.0, 5.0], device=device))
    assert (points.tolist(), centroid.tolist(), radius.tolist()) == ([-1, 1], 3, 2)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0, 3), (0, 4, 3), (2, 4, 0), (0,)])
def test_empty_input(shape, device):
    points = torch.ones(shape, device=device, requires_grad=True)
    assert_same_bits(tr.normalize(points), cloud_oracle.normalize(points))
    total = tr.normalize(points).points.sum() + tr.center(points).sum()
    assert torch.autograd.grad(total, points)[0].shape == shape


def test_a_cloud_of_equal_points_has_a_finite_gradient(device):
    points = torch.ones(2, 4, 3, device=device, requires_grad=True)
    tr.normalize(points, torch.tensor([4, 0], device=device)).points.square().sum().backward()
    assert points.grad.isfinite().all()


def in_torch(points, mask):
    kept = points[mask]
    centroid = kept.mean(0)
    radius = (kept - centroid).square().sum(1).amax().sqrt()
    return points.index_put((mask,), (kept - centroid) / radius), centroid, radius


@pytest.mark.parametrize("dtype", FLOATS)
def test_derivatives_match_torchs_with_ties_and_rows_left_out(dtype, device):
    inner = torch.randint(-8, 9, (20, 3)) / 4
    points = torch.cat([inner, -inner, 5 * torch.eye(3), -5 * torch.eye(3), inner / 0]) + 1
    mask, tangent = torch.arange(66) < 46, torch.randn(66, 3).to(dtype)
    incoming = tuple(torch.randn(shape).to(dtype) for shape in [(66, 3), (3,), ()])

    def derivatives(function, move):
        pull = torch.func.vjp(function, move(points))[1](tuple(map(move, incoming)))
        return [*pull, *torch.func.jvp(function, (move(points),), (move(tangent),))[1]]

    actual = derivatives(
        lambda x: tuple(tr.normalize(x, skip_nonfinite=True)), lambda x: x.to(device, dtype)
    )
    expected = derivatives(lambda x: in_torch(x, mask), lambda x: x.double())
    slack = 8 * torch.finfo(dtype).eps
    assert_close([part.cpu().double() for part in actual], expected, rtol=slack, atol=slack)


@pytest.mark.parametrize("function", [tr.center, lambda x: tr.normalize(x).points])
def test_the_input_may_be_changed_in_place_before_backward(function):
    leaf, incoming = torch.randn(9, 3, requires_grad=True), torch.randn(9, 3)
    points = leaf.clone()
    result = function(points)
    points.add_(1)
    expected = torch.autograd.grad(function(leaf), leaf, incoming)
    assert_same_bits(torch.autograd.grad(result, leaf, incoming), expected)
