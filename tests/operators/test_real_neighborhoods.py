"""Neighbours and normals of published clouds, against brute force, SciPy and Open3D."""

import math

import neighborhood_oracle
import numpy as np
import pytest
import torch
from oracle import assert_same_bits
from torch.testing import assert_close

import torch_reduce as tr

# The larger clouds are cut to this many rows, which keeps the other libraries quick.
ROWS = 70_000


@pytest.fixture
def cloud(data, cloud_name):
    return torch.from_numpy(np.load(data / f"{cloud_name}.npy"))[:, :3]


def test_against_brute_force(cloud, device):
    rows = torch.randperm(len(cloud))[:200]
    actual = tr.neighbors(cloud.to(device), 16)
    expected = neighborhood_oracle.neighbors(cloud, 16, cloud[rows])
    assert_same_bits([part[rows] for part in actual], expected)
    assert_same_bits(actual, tr.neighbors(cloud, 16))


def test_rows_of_nan_have_no_neighbors_and_are_no_ones(data, device):
    cloud = torch.from_numpy(np.load(data / "kinect_milk_nan.npy")).to(device)
    indices, distances = tr.neighbors(cloud, 8)
    is_nan = cloud.isnan().any(1)
    assert is_nan.sum() == 65_793
    assert (indices[is_nan] == -1).all() and (distances[is_nan] == math.inf).all()
    assert (indices[~is_nan] >= 0).all() and not is_nan[indices[~is_nan]].any()


def test_distances_against_scipy(cloud, device):
    spatial = pytest.importorskip("scipy.spatial")
    cloud = cloud[cloud.isfinite().all(1)][:ROWS]
    expected = spatial.KDTree(cloud.numpy()).query(cloud.numpy(), 16)[0] ** 2
    actual = tr.neighbors(cloud.to(device), 16).squared_distances.cpu()
    tolerance = 4 * torch.finfo(cloud.dtype).eps
    assert_close(actual.double(), torch.from_numpy(expected), rtol=tolerance, atol=0)


def test_normals_against_open3d(cloud):
    open3d = pytest.importorskip("open3d")
    cloud = cloud[cloud.isfinite().all(1)][:ROWS].double()
    # Open3D subtracts the square of the mean from the mean square, so it needs centered points.
    theirs = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(tr.center(cloud).numpy()))
    theirs.estimate_normals(open3d.geometry.KDTreeSearchParamKNN(20))
    vectors, curvature = tr.normals(cloud, 20)
    # The two libraries may break a tie for the last neighbour differently.
    distances = tr.neighbors(cloud, 21).squared_distances
    is_clear = (distances[:, 20] > distances[:, 19] * 1.0001) & (curvature < 0.2)
    cosines = (vectors * torch.from_numpy(np.asarray(theirs.normals))).sum(1).abs()
    assert is_clear.double().mean() > 0.5
    assert cosines[is_clear].min() > 0.9999


def test_normals_have_the_same_bits_on_both_devices(cloud, cuda):
    assert_same_bits(tr.normals(cloud.cuda()), tr.normals(cloud))
