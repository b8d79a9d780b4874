"""voxelize, voxel_downsample and voxel_sample."""

import math

import cloud_oracle
import jobs
import numpy as np
import pytest
import random_cases
import torch
from oracle import assert_same_bits

import torch_reduce as tr


@pytest.mark.parametrize("far", [2000.0, 2.0**40, 2.0**61])
def test_two_distant_voxels(far, device):
    points = torch.tensor([[0.0] * 3, [far] * 3, [0.0] * 3], device=device)
    assert tr.voxel_downsample(points, 1).counts.tolist() == [2, 1]
    assert tr.voxelize(points, 1).cells.tolist() == [[0] * 3, [far] * 3]


def test_the_widest_grid(device):
    points = torch.randint(-2, 3, (500, 4)) * (2.0**61 - 2.0**40)
    batch = torch.randint(-1, 3, (500,)) * (2**62 - 1)
    actual = tr.voxelize(points.to(device), [1.0] * 4, batch.to(device))
    assert_same_bits(actual, cloud_oracle.voxelize(points, [1.0], batch))


@pytest.mark.parametrize("size", [1e-9, 1e-4, 0.02, 0.3, 50])
def test_each_way_to_sort_on_cuda(size, cuda):
    """The sizes lie on both sides of each switch between the ways to sort.

    The single-launch sort takes tiles of 2,048 rows, up to one for each multiprocessor. Where
    `inverse` does not fit the cache, each row looks up its voxel, unless the voxels are many.
    """
    most = 2048 * torch.cuda.get_device_properties().multi_processor_count
    for rows in (2047, 2048, 2049, most, most + 1, 4_000_000):
        points, batch = torch.randn(rows, 3), torch.randint(-1, 2, (rows,)) if rows % 2 else None
        on_card = points.to(cuda), size, None if batch is None else batch.to(cuda)
        expected = tr.voxelize(points, size, batch)
        assert_same_bits(tr.voxelize(*on_card), expected, rows)
        assert_same_bits(
            tr.voxel_sample(*on_card[:2], "first", on_card[2]).counts, expected.ptr.diff()
        )


def test_small_clouds_through_the_kernels_for_large_ones(cuda):
    with jobs.paths("segmented/general"):
        for seed in range(60):
            random_cases.check("voxelize", seed, 30_000, [cuda])
            random_cases.check("voxel_steps", seed, 3000, [cuda])


def test_one_voxel(device):
    points = torch.tensor([[1.0] * 3, [3.0] * 3], device=device)
    for size in (4, 4.0, np.float32(4), (4, 4, 4), [4.0]):
        assert tr.voxel_downsample(points, size).points.tolist() == [[2, 2, 2]]


def test_every_form_of_size_and_origin(device):
    points = torch.randn(200, 3, device=device) * 5
    expected = cloud_oracle.voxelize(points, [2.0], origin=torch.ones(3))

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
    assert_same_bits(result.features, torch.tensor([3, 6, 1.5]).double())
    assert result.batch.tolist() == [0, 0, 1]
    assert result.inverse.tolist() == [2, 2, 0, -1, -1, 1]
    assert result.counts.tolist() == [1, 1, 2]


@pytest.mark.parametrize("rows", [0, 3])
def test_downsampling_nothing(rows, device):
    result = tr.voxel_downsample(torch.full((rows, 3), math.nan, device=device), 1.0)
    assert (result.points.shape, result.features, result.batch) == ((0, 3), None, None)
    assert result.inverse.tolist() == [-1] * rows


def test_integers_floor_exactly(device):
    points = torch.arange(-20, 20, device=device)[:, None]
    result = tr.voxel_downsample(points, 10)
    assert result.counts.tolist() == [10] * 4
    assert_same_bits(result.points.flatten(), torch.tensor([-15.5, -5.5, 4.5, 14.5]).double())


@pytest.mark.parametrize("size", [1, 3, 2**53 - 1, 2.0**54, 2.0**70])
@pytest.mark.parametrize("corner", [0, 2**53, 1 - 2**53])
def test_integers_whose_differences_pass_float64(size, corner, device):
    starts = torch.tensor([-(2**53), -3, 2**53 - 6])
    points, origin = (starts[:, None] + torch.arange(7)).view(-1, 1), torch.tensor([corner])
    expected = cloud_oracle.voxelize(points, [size], origin=origin)
    for given in (corner, origin.to(device)):
        assert_same_bits(tr.voxelize(points.to(device), size, origin=given), expected)


@pytest.mark.parametrize("far", [2**53 + 1, -(2**53) - 1, 2**63 - 1, -(2**63)])
def test_integers_past_float64_are_refused(far, device):
    points = torch.tensor([[0], [far]], device=device)
    with pytest.raises(RuntimeError, match=r"integer points must not pass 2\^53"):
        tr.voxelize(points, 2**40)
    for origin in (far, [far], [np.int64(far)], np.array([far]), points[1]):
        with pytest.raises(RuntimeError, match=r"integer origin must not pass 2\^53"):
            tr.voxelize(points[:1], 2**40, origin=origin)
    assert tr.voxelize(points, 1, torch.tensor([0, -1], device=device)).inverse.tolist() == [0, -1]


def test_features_take_reduce_and_dtype(device):
    with torch.device(device):
        points, labels = (
            torch.tensor([[0.1], [0.2], [0.3], [5]]),
            torch.tensor([2, 2, 8, 84949786]).int(),
        )
    assert_same_bits(tr.voxel_downsample(points, 1, labels, reduce="mode").features, labels[::3])
    assert tr.voxel_downsample(points, 1, labels, reduce="max").features.tolist() == [8, 84949786]
    narrow = tr.voxel_downsample(points, 1, labels, dtype=torch.float32).features
    assert narrow.tolist() == [4, 84949784]
    with pytest.raises(TypeError, match='features must be integers or bool for "mode"'):
        tr.voxel_downsample(points, 1, points, reduce="mode")
    with pytest.raises(RuntimeError, match="reduce must be"):
        tr.voxel_downsample(points, 1, reduce="median")


@pytest.mark.parametrize(
    ("value", "dtypes", "mean_type"),
    [
        (1_700_000_000_123_456, [torch.int64, torch.uint64], torch.float64),
        (2**31 - 1, [torch.int32, torch.uint32], torch.float64),
        (1, [torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16], torch.float32),
    ],
)
def test_a_lone_integer_feature_comes_back_whole(value, dtypes, mean_type, device):
    for dtype in dtypes:
        features = torch.tensor([value], dtype=dtype, device=device)
        actual = tr.voxel_downsample(torch.zeros(1, 3, device=device), 1, features).features
        assert_same_bits(actual, torch.tensor([value], dtype=mean_type))


@pytest.mark.parametrize("function", [tr.voxelize, tr.voxel_downsample, tr.voxel_sample])
def test_a_fourth_column_is_an_axis_only_with_four_sizes(function, device):
    points = torch.tensor([[0, 0, 0, 0.0], [0, 0, 0, 99]], device=device)
    for size in (1, [1.0], np.ones(1)):
        with pytest.raises(RuntimeError, match=r"points\[:, :3\].*four sizes"):
            function(points, size)
    assert function(points, [1] * 4).inverse.tolist() == [0, 1]
    assert torch.ops.reduce.voxelize(points, [1.0])[1].tolist() == [0, 1]


@pytest.mark.parametrize("tracer", ["fx", "jit"])
def test_a_traced_downsampling_serves_other_float_types(tracer):
    def function(points):
        return tr.voxel_downsample(points, 0.5).points

    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    points = torch.randn(50, 3, dtype=torch.float64)
    if tracer == "fx":
        traced = torch.fx.symbolic_trace(function)
    else:
        traced = torch.jit.trace(function, points.float())
    assert_same_bits(traced(points), function(points))


def test_counts_weigh_the_means_of_voxels(device):
    points = torch.tensor([[0.0], [1], [2], [9]], device=device)
    voxels = tr.voxel_downsample(points, 5)
    assert tr.mean(voxels.points, weights=voxels.counts).tolist() == [3]


def test_the_nearest_point_and_the_smallest_on_a_tie(device):
    points = torch.tensor([[5.75], [0.0], [5.25], [0.875], [math.nan], [0.5]], device=device)
    indices, inverse, counts = tr.voxel_sample(points, 1)
    assert (indices.tolist(), inverse.tolist(), counts.tolist()) == (
        [5, 2],
        [1, 0, 1, 0, -1, 0],
        [3, 2],
    )
    assert tr.voxel_sample(points, 1, "first").indices.tolist() == [1, 0]
    with pytest.raises(ValueError, match=r'keep must be "nearest".*but is "last"'):
        tr.voxel_sample(points, 1, "last")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int32])
@pytest.mark.parametrize("size", [2, 4, 64])
def test_ties_on_a_lattice_do_not_depend_on_the_order_of_rows(size, dtype, device, threads):
    """Each position holds two points, so the last tie-break, by lowest row, decides."""
    threads(3)
    lattice = torch.cartesian_prod(*[torch.arange(32)] * 3).repeat(2, 1)
    points = lattice[torch.randperm(len(lattice))].to(dtype)
    indices = tr.voxel_sample(points.to(device), size).indices.cpu()
    step = min(size, 32)
    expected = torch.cartesian_prod(*[torch.arange(step // 2 - 1, 32, step)] * 3)
    assert_same_bits(points[indices], expected.to(dtype))
    assert_same_bits(indices, cloud_oracle.voxel_sample(points, [size])[0])


def test_a_random_point_is_uniform_and_follows_the_seed(device):
    points = torch.arange(3000, device=device).repeat(3)[:, None]
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(tr.voxel_sample(points, 1, "random").indices)
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])
    assert (draws[0] % 3000).tolist() == list(range(3000))
    # The bound is four standard deviations.
    assert ((draws[0] // 3000).bincount() - 1000).abs().max() < 104


@pytest.mark.parametrize("keep", ["nearest", "first", "random"])
def test_sampling_nothing(keep, device):
    result = tr.voxel_sample(torch.full((2, 3), math.nan, device=device), 1, keep)
    assert [part.tolist() for part in result] == [[], [-1, -1], []]
