"""Reads point clouds from .npy files."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


def load(path: Path) -> np.ndarray:
    """A memory-mapped view of the file's xyz columns.

    A depth camera's H×W×3 array is a cloud too, and further columns may follow xyz.
    """
    array = np.load(path, mmap_mode="r")
    if not isinstance(array, np.ndarray):
        raise ValueError("it is an archive, not one array")
    has_xyz = array.shape[-1] >= 3 if array.ndim > 1 else array.shape in [(0,), (3,)]
    if array.dtype.kind not in "fiu" or not has_xyz:
        raise ValueError(f"it holds {array.dtype} {list(array.shape)}, not [..., 3] numbers")
    return array[..., :3]


def finite_points(path: Path) -> Tensor:
    points = torch.from_numpy(np.array(load(path), dtype=np.float64)).reshape(-1, 3)
    return points[points.isfinite().all(1)]


def require_readable(parser: argparse.ArgumentParser, files: list[Path]) -> None:
    for path in files:
        try:
            load(path)
        except (OSError, ValueError, EOFError) as error:
            parser.error(f"cannot read {path}: {error}")
