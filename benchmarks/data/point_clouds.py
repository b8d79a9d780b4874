"""Real and generated clouds of float32 points. Each is made on the default device."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import torch_reduce as tr

FOLDER = os.environ.get("TORCH_REDUCE_DATA", "")
SCAN_VOXEL = 0.05
POINTS_PER_SQUARE_METRE = 100

Cloud = Callable[[], Tensor]


def load(name: str) -> Tensor:
    return torch.tensor(np.load(Path(FOLDER) / f"{name}.npy"))


def raw_scan() -> Tensor:
    """One turn of a LiDAR, less the rows of zeros that stand for beams with no return."""
    points = load("small_gicp_lidar")[:, :3]
    return points[(points != 0).any(1)]


def downsampled_scan() -> Tensor:
    return tr.voxel_downsample(raw_scan(), SCAN_VOXEL).points


def kinect() -> Tensor:
    points = load("kinect_milk_nan")
    return points[points.isfinite().all(1)]


def isprs() -> Tensor:
    """An airborne scan in UTM coordinates, which float32 rounds to a lattice with many ties."""
    return load("isprs_samp12_utm_f32")


def survey(tiles: int) -> Tensor:
    """Copies of one scan side by side, in rows of ten."""
    tile = load("lone_star_utm")
    tile -= tile.amin(0)
    places = torch.tensor([[number % 10, number // 10, 0] for number in range(tiles)])
    return (tile + places[:, None] * tile.amax(0)).flatten(0, 1).float()


def uniform(rows: int) -> Tensor:
    return torch.rand(rows, 3)


def mostly_one_point(rows: int) -> Tensor:
    """Six rows in ten are copies of one point."""
    return torch.where(torch.rand(rows, 1) < 0.6, uniform(1), uniform(rows))


def with_far_point(rows: int) -> Tensor:
    points = uniform(rows)
    points[rows // 2] = 1e9
    return points


def line(rows: int) -> Tensor:
    return torch.rand(rows, 1) * torch.tensor([1.0, 2.0, 3.0])


def terrain(rows: int) -> Tensor:
    """A square of rolling ground, whose density is the same for any number of rows."""
    ground = torch.rand(rows, 2) * (rows / POINTS_PER_SQUARE_METRE) ** 0.5
    heights = (ground / 4).sin().prod(1, keepdim=True) + 0.01 * torch.randn(rows, 1)
    return torch.cat([ground, heights], 1)
