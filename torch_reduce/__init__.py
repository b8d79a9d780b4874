"""Fast, correctly rounded reductions for PyTorch. Importing registers `torch.ops.reduce`."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from torch_reduce import _aoti, _vmap, _voxel_shapes, compat, distributed, onnx  # noqa: F401
from torch_reduce._library import library_path
from torch_reduce.accumulator import Accumulator
from torch_reduce.groups import (
    Covariance,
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
from torch_reduce.ops import (
    Bounds,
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
    "Extreme",
    "Groups",
    "Normalized",
    "Sampled",
    "VoxelAccumulator",
    "VoxelMeans",
    "Voxels",
    "bounds",
    "center",
    "compat",
    "covariance",
    "distributed",
    "finish",
    "gather",
    "group",
    "group_covariance",
    "group_max",
    "group_min",
    "group_softmax",
    "library_path",
    "mean",
    "normalize",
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
