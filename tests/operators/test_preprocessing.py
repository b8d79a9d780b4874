import math

import hostile
import numpy as np
import oracle
import pytest
import torch
from oracle import FLOATS, assert_same_bits

import torch_reduce as tr


def test_variance_far_from_the_origin(device):
    x = 5e6 + torch.tensor([[-1], [0], [1]], dtype=torch.float64, device=device) / 128
    assert tr.covariance(x, correction=0).cov.item() == 2 / 3 / 128**2


def test_covariance_of_too_few_points(device):
    mean, cov = tr.covariance(torch.ones(1, 2, device=device))
    assert mean.tolist() == [1, 1]
    assert cov.isnan().all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(2, 50, 16), (30_000, 3)])
def test_covariance_matches_the_oracle(dtype, shape, device):
    x = hostile.values(np.random.default_rng(0), "offset", shape, dtype)
    assert_same_bits(tr.covariance(x.to(device)), oracle.covariance(x))


@pytest.mark.parametrize("far", [2000.0, 2.0**40, 2.0**61])
def test_two_distant_voxels(far, device):
    points = torch.tensor([[0.0] * 3, [far] * 3, [0.0] * 3], device=device)
    assert tr.voxel_downsample(points, 1).counts.tolist() == [2, 1]
    assert tr.voxelize(points, 1).cells.tolist() == [[0] * 3, [far] * 3]


def test_the_widest_grid(device):
    points = torch.randint(-2, 3, (500, 4)) * (2.0**61 - 2.0**40)
    batch = torch.randint(-1, 3, (500,)) * (2**62 - 1)
    actual = tr.voxelize(points.to(device), 1.0, batch.to(device))
    assert_same_bits(actual, oracle.voxelize(points, [1.0], batch))


def test_one_voxel(device):
    points = torch.tensor([[1.0] * 3, [3.0] * 3], device=device)
    for size in (4, 4.0, np.float32(4), (4, 4, 4), [4.0]):
        assert tr.voxel_downsample(points, size).points.tolist() == [[2, 2, 2]]


def test_every_form_of_size_and_origin(device):
    points = torch.randn(200, 3, device=device) * 5
    expected = oracle.voxelize(points, [2.0], origin=torch.ones(3))

    def forms(value):
        arrays = [np.array(value), np.full(3, value), np.full(6, value, ">f4")[::-2]]
        tensors = [torch.tensor(array.tolist(), device=device) for array in arrays]
        return [value, np.uint8(value), (value,) * 3, list(tensors[2]), *arrays, *tensors]

    for size, origin in zip(forms(2), forms(1), strict=True):
        assert_same_bits(tr.voxelize(points, size, origin=origin), expected, repr(size))
        assert_same_bits(tr.voxel_downsample(points, size, origin=origin).inverse, expected[1])


def test_cells_floor_a_true_quotient(device):
    points = torch.tensor([[-0.5], [-1e-300], [0.3], [4.9]], dtype=torch.float64, device=device)
    assert tr.voxelize(points, 0.1).cells.flatten().tolist() == [-5, -1, 2, 49]
    assert tr.voxelize(points, 1, origin=[0.1]).cells.flatten().tolist() == [-1, 0, 4]


def test_downsampling_features_and_batches(device):
    with torch.device(device):
        points = torch.tensor([[0.25], [0.75], [0.5], [math.nan], [0.5], [1.5]])
        batch = torch.tensor([1, 1, 0, 0, -1, 0], dtype=torch.int32)
        result = tr.voxel_downsample(points, 1.0, torch.tensor([1, 2, 3, 4, 5, 6]), batch)
    assert result.points.flatten().tolist() == [0.5, 1.5, 0.5]
    assert_same_bits(result.features, torch.tensor([3, 6, 1.5]))
    assert result.batch.tolist() == [0, 0, 1]
    assert result.inverse.tolist() == [2, 2, 0, -1, -1, 1]
    assert result.counts.tolist() == [1, 1, 2]


@pytest.mark.parametrize("rows", [0, 3])
def test_downsampling_nothing(rows, device):
    result = tr.voxel_downsample(torch.full((rows, 3), math.nan, device=device), 1.0)
    assert (result.points.shape, result.features, result.batch) == ((0, 3), None, None)
    assert result.inverse.tolist() == [-1] * rows


def normalized_by_the_book(cloud):
    centroid = oracle.mean(cloud)
    centred = cloud - centroid
    largest = max((x * x + y * y + z * z for x, y, z in centred.tolist()), default=0.0)
    radius = torch.tensor(oracle.round_to(math.sqrt(largest), cloud.dtype), dtype=cloud.dtype)
    if radius.item() < math.sqrt(largest):
        radius = radius.nextafter(radius.new_tensor(math.inf))
    return centred, centred / radius.expand_as(cloud) if radius else centred, centroid, radius


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", ["normal", "offset", "subnormal", "whole"])
def test_center_and_normalize(dtype, kind, device):
    points = hostile.values(np.random.default_rng(0), kind, (300, 9, 3), dtype)
    lengths = torch.arange(300) % 10
    points[lengths < 9, 8] = math.nan
    centred = tr.center(points.to(device), lengths.to(device))
    normalized = tr.normalize(points.to(device), lengths.to(device))
    for b, n in enumerate(lengths.tolist()):
        actual = (
            centred[b, :n],
            normalized.points[b, :n],
            normalized.centroid[b],
            normalized.radius[b],
        )
        assert_same_bits(actual, normalized_by_the_book(points[b, :n]), b)
        assert_same_bits([centred[b, n:], normalized.points[b, n:]], [points[b, n:]] * 2)


def test_the_radius_is_a_correctly_rounded_root(device):
    corners = torch.rand(20_000, 1, 2, dtype=torch.float64)
    radius = tr.normalize(torch.cat([corners, -corners], 1).to(device)).radius
    assert radius.tolist() == [math.sqrt(x * x + y * y) for ((x, y),) in corners.tolist()]


def test_normalizing_scalars(device):
    points, centroid, radius = tr.normalize(torch.tensor([1.0, 5.0], device=device))
    assert (points.tolist(), centroid.tolist(), radius.tolist()) == ([-1, 1], 3, 2)


def test_a_cloud_of_one_place_has_a_finite_gradient():
    points = torch.ones(2, 4, 3, requires_grad=True)
    tr.normalize(points, torch.tensor([4, 0])).points.square().sum().backward()
    assert points.grad.isfinite().all()
