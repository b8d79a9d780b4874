"""VoxelAccumulator: any split of the points gives the bits of one call."""

import copy
import io
import itertools
import math
import pickle

import cloud_oracle
import hostile
import numpy as np
import pytest
import torch
from accumulators import assert_same_state, traced
from oracle import FLOATS, assert_same_bits
from processes import FIXTURES
from random_cases import DEVICES

import torch_reduce as tr
from torch_reduce._voxels import state_format, table


def filled(size, *chunks, origin=None):
    accumulator = tr.VoxelAccumulator(size, origin)
    for chunk in chunks:
        accumulator.update(*chunk)
    return accumulator


def through_a_file(accumulator):
    file = io.BytesIO()
    torch.save(accumulator.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("kind", hostile.KINDS)
def test_any_split_order_and_device_gives_the_bits_of_one_call(kind):
    rng = np.random.default_rng(list(hostile.KINDS).index(kind))
    for point_type, feature_type in zip(
        [*FLOATS, torch.int32, torch.float32], [*FLOATS[::-1], torch.int64, torch.bool], strict=True
    ):
        axes = rng.integers(1, 5)
        points = (hostile.values(rng, "special", (300, axes), torch.float64) * 2).nan_to_num(
            *([] if point_type.is_floating_point else [0, 0, 0])
        )
        points = torch.where(points.abs() > 99, math.inf, points).to(point_type)
        features = hostile.values(rng, kind, (300, 4), feature_type).view(300, 2, 2)
        origin = torch.full((axes,), 0.25)
        parts = [tr.VoxelAccumulator([2.5] * axes, origin) for _ in range(3)]
        cuts = np.sort(rng.integers(0, 301, 6)).tolist()
        for rows in torch.randperm(300).tensor_split(cuts):
            device = rng.choice(DEVICES)
            rng.choice(parts).update(points[rows].to(device), features[rows].to(device))
        total = tr.VoxelAccumulator([2.5], 0.25)
        total.load_state_dict(through_a_file(parts[0]))
        total.merge(parts[1])
        total.merge(parts[2])
        assert_same_bits(total.result(), cloud_oracle.voxel_means(points, [2.5], features, origin))
        whole = filled([2.5] * axes, (points, features), origin=0.25)
        assert_same_state(total.state_dict(), whole.state_dict())


def test_many_voxels_in_many_chunks(device, threads):
    threads(3)
    points = (torch.rand(150_000, 3, dtype=torch.float64) * 40 + 5e5).to(device)
    result = filled(1, *zip(points.tensor_split([1, 10, 1000, 5000, 80_000]), strict=True)).result()
    whole = tr.voxel_downsample(points, 1)
    assert result.points.device == points.device
    assert_same_bits(result, (tr.voxelize(points, 1).cells, whole.points, None, whole.counts))


@pytest.mark.parametrize("shape", [(), (0,), (2, 1, 3)])
def test_features_of_any_shape(shape, device):
    points, features = torch.randn(40, 2), torch.randn(40, *shape)
    actual = filled(1, (points.to(device), features.to(device))).result()
    assert_same_bits(actual, cloud_oracle.voxel_means(points, [1], features))


@pytest.mark.parametrize("voxels", [3, 300])
def test_threads_share_out_wide_features(voxels, device, threads):
    threads(4)
    points = torch.randint(voxels, (1500, 1))
    features = torch.randn(1500, 70).relu()
    result = filled(1, (points.to(device), features.to(device))).result()
    whole = tr.voxel_downsample(points, 1, features)
    assert_same_bits(result[1:], (whole.points, whole.features, whole.counts))


def test_wide_integer_features_come_back_whole(device):
    chunk = torch.ones(1, 3, device=device), torch.tensor([1700000000123456], device=device)
    accumulator = filled(1, chunk)
    assert_same_bits(accumulator.result().features, chunk[1].double())
    assert_same_bits(accumulator.result(torch.float32).features, chunk[1].float())
    with pytest.raises(RuntimeError, match="dtype must be float16"):
        accumulator.result(torch.int64)


def test_four_axes_need_four_sizes_unless_the_voxels_have_them():
    points = torch.randn(20, 4)
    refusing = tr.VoxelAccumulator(1)
    for accumulator in (refusing, copy.copy(refusing)):
        with pytest.raises(ValueError, match=r"points\[:, :3\]"):
            accumulator.update(points)
    refusing.update(points[:, :3])

    first, merged, loaded = copy.copy(filled([1] * 4)), filled(1), filled(1)
    first.update(points[:10])
    merged.merge(first)
    loaded.load_state_dict(first.state_dict())
    for accumulator in (first, merged, loaded, pickle.loads(pickle.dumps(loaded))):
        accumulator.update(points[10:])
        assert_same_bits(accumulator.result(), cloud_oracle.voxel_means(points, [1]))


def test_cells_that_float64_cannot_tell_apart(device):
    points = torch.tensor([[2**53, 0], [2**53 - 1, 5], [-(2**53), 1], [2**53 - 2, 9]])
    origin = torch.tensor([-(2**53), 0])
    actual = filled(1, *zip(points.to(device).split(1), strict=True), origin=origin).result()
    assert_same_bits(actual, cloud_oracle.voxel_means(points, [1], origin=origin))


def test_sums_carry_before_they_overflow(device):
    points = torch.tensor([[2.0**32 - 1], [1 - 2.0**32]], dtype=torch.float64, device=device)
    accumulator = filled(1, (points,))
    for _ in range(50):
        accumulator.merge(accumulator)
    accumulator.update(points)
    result = accumulator.result()
    assert (result.points.tolist(), result.counts.tolist()) == (
        points.flip(0).tolist(),
        [2**50 + 1] * 2,
    )


def test_a_chunk_longer_than_the_room_between_carries(device, monkeypatch):
    monkeypatch.setattr(table, "_MOST_SUMMANDS", 7)
    points = torch.randn(60, 2, dtype=torch.float64)
    actual = filled(1, (points[:50].to(device),), (points[50:].to(device),)).result()
    assert_same_bits(actual, cloud_oracle.voxel_means(points, [1]))


def test_no_points(device):
    accumulator = tr.VoxelAccumulator(1)
    accumulator.merge(tr.VoxelAccumulator(1))
    accumulator.load_state_dict(through_a_file(accumulator))
    with pytest.raises(RuntimeError, match="never updated"):
        accumulator.result()
    for rows in (0, 2):
        points, features = torch.full((rows, 3), math.nan), torch.ones(rows, dtype=torch.uint8)
        accumulator.update(points.to(device), features.to(device))
        accumulator.load_state_dict(through_a_file(accumulator))
        assert_same_bits(accumulator.result(), cloud_oracle.voxel_means(points, [1], features))


def test_nothing_is_shared_or_recorded():
    points = torch.randn(50, 3, requires_grad=True)
    with torch.inference_mode():
        first = filled(1, (points[:20] * 1, points[:20] * 1))
        copies = [filled(1), filled(1), copy.copy(first), copy.deepcopy(first)]
        copies.append(pickle.loads(pickle.dumps(first)))
    state, result = first.state_dict(), first.result()
    copies[0].merge(first)
    copies[1].load_state_dict(state)
    for accumulator in copies:
        accumulator.update(points[20:], points[20:])
        assert_same_bits(accumulator.result(), cloud_oracle.voxel_means(points, [1], points))
        assert not accumulator.result().points.requires_grad
    assert_same_bits(first.result(), result)
    assert_same_state(first.state_dict(), state)


ONES = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a.update(ONES.double(), ONES), ValueError, "float32.*earlier.*float64"),
        (lambda a: a.update(ONES[:, :2], ONES), ValueError, r"\[N, 3\] points.*\[N, 2\] points"),
        (lambda a: a.update(ONES), ValueError, "and no features"),
        (lambda a: a.update(ONES, ONES[:, 0]), ValueError, r"float32 \[N\] features"),
        (lambda a: a.update(ONES, ONES[:2]), ValueError, "features must have a row for each"),
        (lambda a: a.update(ONES.numpy(), ONES), TypeError, "points must be a Tensor"),
        (lambda a: a.update(ONES[None], ONES), RuntimeError, r"points.flatten\(0, -2\)"),
        (lambda a: a.update(ONES * 1e30, ONES), RuntimeError, r"under 2\^62"),
        (lambda a: a.merge(tr.Accumulator()), TypeError, "other must be a VoxelAccumulator"),
        (lambda a: a.merge(filled(2)), ValueError, r"other must have.*size \[1.0\].*size \[2.0\]"),
        (lambda a: a.merge(filled(1, origin=1)), ValueError, r"origin \[0.0\].*origin \[1.0\]"),
        (lambda a: a.merge(filled(1, (ONES,))), ValueError, "other must have.*no features"),
        (lambda a: a.load_state_dict(filled(2).state_dict()), ValueError, "state_dict must have"),
        (lambda a: a.load_state_dict(tr.Accumulator().state_dict()), ValueError, "its keys"),
        (lambda a: a.load_state_dict(None), ValueError, "not a dict"),
    ],
)
def test_a_call_that_raises_changes_nothing(call, error, message):
    accumulator = filled(1, (ONES * 7, ONES))
    before = accumulator.state_dict()
    with pytest.raises(error, match=message):
        call(accumulator)
    assert_same_state(accumulator.state_dict(), before)
    assert accumulator.revision == 1


@pytest.mark.parametrize(
    ("size", "origin", "name"),
    [(0, None, "size"), ([1] * 5, None, "size"), ("a", None, "size"), (1, math.nan, "origin")],
)
def test_a_bad_grid_is_refused_at_once(size, origin, name):
    with pytest.raises(RuntimeError, match=f"{name} must"):
        tr.VoxelAccumulator(size, origin)


def test_a_size_for_each_axis_takes_no_points_of_other_axes():
    flat = filled(1, (ONES[:, :2],))
    for take in (lambda a: a.merge(flat), lambda a: a.load_state_dict(flat.state_dict())):
        with pytest.raises(ValueError, match=r"\[N, 2\] points.*do not fit"):
            take(tr.VoxelAccumulator([1, 1, 1]))


def test_a_damaged_or_newer_state():
    good = filled(1, (torch.randn(9, 3), torch.randn(9))).state_dict()
    for key, value in good.items():
        others = [None, "float64", 2, [], [0.5], [[1]], ONES, {}]
        if torch.is_tensor(value):
            others += [value + 1, value[1:], value.flatten()[None], value.to("meta")]
        for other in others:
            if torch.is_tensor(value) or torch.is_tensor(other) or other != value:
                with pytest.raises(ValueError, match=r"damaged|version 2.*upgrade"):
                    tr.VoxelAccumulator(1).load_state_dict(good | {key: other})
    made_up = good | {"words": [*good["words"][:-1], 4 * 71]}
    with pytest.raises(ValueError, match="words is"):
        filled(1).load_state_dict(made_up | {"checksum": state_format._checksum(made_up)})


def fixture_chunk():
    numbers = torch.arange(40, dtype=torch.float64)
    points = torch.stack([5e5 + numbers / 7, numbers % 3 * -0.3], 1)
    features = torch.stack([numbers * 1e-30, 1 / (numbers - 20)], 1).float()
    return points, features


def test_format_1():
    """A release saved the fixture, so never regenerate it."""
    stored = torch.load(FIXTURES / "voxel_accumulator_format_1.pt", weights_only=True)
    (points, features), origin = fixture_chunk(), torch.tensor([0.5, -1])
    accumulator = tr.VoxelAccumulator([2, 0.5], origin)
    accumulator.load_state_dict(stored)
    assert_same_bits(
        accumulator.result(), cloud_oracle.voxel_means(points, [2, 0.5], features, origin)
    )


def addresses(accumulator):
    return accumulator._guard.read(lambda table: [block.data_ptr() for block in table.blocks])


def test_new_words_leave_the_other_words_where_they_are(device):
    points = torch.arange(50.0).repeat(5)[:, None]
    scales = torch.tensor([1, 1e-200, math.inf, -1e200, 1e-100], dtype=torch.float64)
    features = torch.randn(250, 2, dtype=torch.float64) * scales.repeat_interleave(50)[:, None]
    features[100:150, 0] = 0
    accumulator, before = tr.VoxelAccumulator(1), []
    for chunk in zip(points.to(device).split(50), features.to(device).split(50), strict=True):
        accumulator.update(*chunk)
        assert addresses(accumulator)[:-1] == before
        before = addresses(accumulator)
    assert_same_bits(accumulator.result(), cloud_oracle.voxel_means(points, [1], features))
    assert_same_state(accumulator.state_dict(), filled(1, (points, features)).state_dict())


def test_wider_features_take_no_more_steps_in_python():
    def steps_for(width):
        def use():
            accumulator = filled(1, (torch.arange(100.0)[:, None], torch.ones(100, width)))
            accumulator.merge(copy.copy(accumulator))
            accumulator.result()

        steps = itertools.count()
        traced(use, lambda: next(steps))
        return next(steps)

    assert steps_for(2) == steps_for(200) > 0


def test_an_update_leaves_the_other_voxels_where_they_are():
    """An update's time depends on the chunk and not on the table.

    That holds because the table is copied only when it has grown by half.
    """
    accumulator, places = tr.VoxelAccumulator(1), []
    for first in range(0, 20_000, 100):
        accumulator.update(torch.arange(first, first + 100)[:, None])
        places.append(addresses(accumulator)[0])
    assert np.count_nonzero(np.diff(places)) < 15


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("isprs_samp12_utm_f32", 2),
        ("autzen_trim_ft", 5),
        ("lone_star_utm", 0.1),
        ("kinect_milk_nan", 0.01),
        ("small_gicp_lidar", 0.1),
    ],
)
def test_real_clouds_take_under_250_bytes_a_voxel(name, size, data, device):
    points = torch.from_numpy(np.load(data / f"{name}.npy"))[:, :3].to(device)
    accumulator = filled(size, *zip(points.split(5000), strict=True))
    result = accumulator.result()
    assert_same_bits(result.points, tr.voxel_downsample(points, size).points)
    held = sum(part.nbytes for part in accumulator._guard.read(lambda table: table.tensors()))
    assert held <= 250 * len(result.cells)


@pytest.mark.parametrize("kind", ["normal", "wide", "special"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_crowded_voxels_among_points_that_are_left_out(kind, dtype, device):
    features = hostile.values(np.random.default_rng(0), kind, (9001, 5), dtype)
    points = torch.rand(9001, 1).mul(3).masked_fill(torch.rand(9001, 1) < 0.1, math.nan)
    accumulator = filled(1.0, (points.to(device), features.to(device)))
    assert_same_bits(accumulator.result(), cloud_oracle.voxel_means(points, [1.0], features))
