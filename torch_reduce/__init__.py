"""Fast, correctly rounded reductions for PyTorch. Importing registers `torch.ops.reduce`."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from torch_reduce import compat, distributed, onnx
from torch_reduce._library import library_path

# Importing these modules registers their rules with torch.
from torch_reduce._transforms import aoti as _aoti  # noqa: F401
from torch_reduce._transforms import vmap as _vmap  # noqa: F401
from torch_reduce._transforms import voxel_shapes as _voxel_shapes  # noqa: F401
from torch_reduce.accumulator import Accumulator
from torch_reduce.groups import (
    Extreme,
    Groups,
    gather,
    group,
    group_covariance,
    group_max,
    group_min,
    group_softmax,
    scatter,
    segment,
)
from torch_reduce.neighborhoods import Eigh, Neighbors, Normals, eigh, neighbors, normals
from torch_reduce.ops import (
    Bounds,
    Covariance,
    Voxels,
    bounds,
    covariance,
    finish,
    mean,
    partial,
    sum,
    voxelize,
)
from torch_reduce.preprocessing import (
    Downsampled,
    Normalized,
    Sampled,
    center,
    normalize,
    voxel_downsample,
    voxel_sample,
)
from torch_reduce.voxel_accumulator import VoxelAccumulator, VoxelMeans

__version__ = "0.2.0"

__all__ = [
    "Accumulator",
    "Bounds",
    "Covariance",
    "Downsampled",
    "Eigh",
    "Extreme",
    "Groups",
    "Neighbors",
    "Normalized",
    "Normals",
    "Sampled",
    "VoxelAccumulator",
    "VoxelMeans",
    "Voxels",
    "bounds",
    "center",
    "compat",
    "covariance",
    "distributed",
    "eigh",
    "finish",
    "gather",
    "group",
    "group_covariance",
    "group_max",
    "group_min",
    "group_softmax",
    "library_path",
    "mean",
    "neighbors",
    "normalize",
    "normals",
    "onnx",
    "partial",
    "scatter",
    "segment",
    "sum",
    "voxel_downsample",
    "voxel_sample",
    "voxelize",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        """NumPy is optional, so its module is imported on first use."""
        if name != "numpy":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module("torch_reduce.numpy")
