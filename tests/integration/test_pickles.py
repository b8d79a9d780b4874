"""Pickles and copies of accumulators."""

import copy
import pickle

import cloud_oracle
import oracle
import pytest
import torch
from oracle import assert_same_bits
from processes import FIXTURES
from torch.utils._pytree import tree_map

import torch_reduce as tr

NUMBERS = torch.arange(24, dtype=torch.float64)
POINTS = torch.stack([5e5 + NUMBERS / 7, NUMBERS % 3 * -0.3, NUMBERS % 2, NUMBERS % 5 / 3], 1)
FEATURES = torch.stack([NUMBERS * 1e-30, 1 / (NUMBERS - 20)], 1).float()


def assert_same_values(actual, expected):
    assert_same_bits(tree_map(lambda x: x if x is None else torch.as_tensor(x), actual), expected)


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_the_pickles_of_version_0_1_can_be_updated(library):
    """The pickled accumulators that have points hold the first 12 rows of POINTS.

    A release saved the fixture, so never regenerate it.
    """
    stored = pickle.loads((FIXTURES / "accumulators_0_1.pickle").read_bytes())[library]
    assert {accumulator.revision for accumulator in stored.values()} == {0}

    # The first five rows came as float32.
    points = torch.cat([POINTS[:5].float(), POINTS[5:]])
    for name, first in [("sums", 12), ("no sums", 0)]:
        stored[name].update(points[first:])
        assert_same_values(stored[name].mean(), oracle.mean(points))

    expected = cloud_oracle.voxel_means(
        POINTS[:, :3], [2, 0.5, 1], FEATURES, torch.tensor([0.5, -1, 0])
    )
    for name, first in [("voxels", 12), ("no voxels", 0)]:
        stored[name].update(POINTS[first:, :3], FEATURES[first:])
        assert_same_values(stored[name].result(), expected)

    stored["four axes"].update(POINTS[12:])
    assert_same_values(stored["four axes"].result(), cloud_oracle.voxel_means(POINTS, [2]))


@pytest.mark.parametrize("make", [tr.Accumulator, lambda: tr.VoxelAccumulator([1] * 4)])
def test_a_copy_keeps_its_revision_and_attributes_and_is_independent(make):
    original = make()
    original.name = "tile"
    original.update(POINTS)
    before = original.state_dict()["checksum"]
    for duplicate in (
        copy.copy(original),
        copy.deepcopy(original),
        pickle.loads(pickle.dumps(original)),
    ):
        assert duplicate.state_dict()["checksum"] == before
        duplicate.update(POINTS)
        assert (duplicate.name, duplicate.revision) == ("tile", 2)
    assert (original.state_dict()["checksum"], original.revision) == (before, 1)


@pytest.mark.parametrize("module", ["ops", "groups"])
def test_a_pickled_covariance_loads_from_either_module_that_a_release_named(module):
    assert pickle.loads(f"ctorch_reduce.{module}\nCovariance\n.".encode()) is tr.Covariance
