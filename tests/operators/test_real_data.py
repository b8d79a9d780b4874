"""Published clouds and NIST's certified sets, against reference bits computed elsewhere."""

import json

import numpy as np
import pytest
import torch
from oracle import assert_same_bits

import torch_reduce as tr


@pytest.fixture
def cloud(data, cloud_name, device):
    return torch.from_numpy(np.load(data / f"{cloud_name}.npy")).to(device)


def shuffled(x):
    return x[torch.randperm(len(x))]


def test_reference_bits(data, cloud_name, cloud):
    references = json.loads((data / "reference.json").read_text())
    reference = references[cloud_name]

    def bits(key):
        values = np.vectorize(float.fromhex)(reference[key])
        return torch.tensor(values).to(cloud.dtype)

    for x in (cloud, shuffled(cloud)):
        assert_same_bits(tr.mean(x, skip_nonfinite=True), bits("mean_hex"))
        finite = x[x.isfinite().all(1)]
        index = torch.zeros(len(finite), dtype=torch.int64, device=x.device)
        ptr = torch.tensor([0, len(finite)], device=x.device)
        assert len(finite) == reference["finite_rows"]
        assert_same_bits(tr.mean(finite), bits("mean_hex"))
        assert_same_bits(tr.sum(finite), bits("flat_sum_hex"))
        assert_same_bits(tr.segment(finite, ptr)[0], bits("mean_hex"))
        assert_same_bits(tr.scatter(finite, index, 1)[0], bits("mean_hex"))
        assert_same_bits(tr.segment(finite, ptr, "sum")[0], bits("column_sum_hex"))


def test_a_centered_cloud_has_no_mean_left(cloud):
    centered = tr.center(cloud[cloud.isfinite().all(1)])
    assert centered.double().mean(0).abs().max() < 1e-4


def test_shuffling_changes_no_nearest_point(cloud):
    size = float(tr.normalize(cloud[:, :3], skip_nonfinite=True).radius) / 200
    chosen = [x[tr.voxel_sample(x, size).indices] for x in (cloud[:, :3], shuffled(cloud[:, :3]))]
    assert torch.equal(*chosen)


def test_nist_means(data, device):
    certified = json.loads((data / "nist" / "certified.json").read_text())
    assert certified
    for name, reference in certified.items():
        x = torch.from_numpy(np.load(data / "nist" / f"{name}.npy")).to(device)
        for order in (x, shuffled(x)):
            assert tr.mean(order).item() == float.fromhex(reference["hex"]), name


def test_shuffling_changes_no_voxel_mean(cloud):
    cloud = cloud[:, :3]
    size = (
        float(
            (tr.bounds(cloud, skip_nonfinite=True).max - tr.mean(cloud, skip_nonfinite=True)).max()
        )
        / 50
    )
    expected = tr.voxel_downsample(cloud.cpu(), size).points
    assert_same_bits(tr.voxel_downsample(shuffled(cloud), size).points, expected)


def test_voxel_means_agree_with_open3d(cloud):
    open3d = pytest.importorskip("open3d")
    points = cloud[cloud.isfinite().all(1), :3].double()
    lowest, highest = tr.bounds(points)
    size = float((highest - lowest).max()) / 77.7
    theirs = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points.cpu().numpy()))
    theirs = torch.tensor(np.asarray(theirs.voxel_down_sample(size).points), device=points.device)
    origin = lowest - size / 2
    ours = tr.voxel_downsample(points, size, origin=origin).points
    in_our_order = theirs[tr.voxelize(theirs, size, origin=origin).order]
    torch.testing.assert_close(ours, in_our_order, rtol=1e-13, atol=1e-13)
