"""Fast, correctly rounded reductions for PyTorch. Importing registers `torch.ops.reduce`."""

from torch_reduce import _aoti, _vmap, _voxel_shapes, compat, distributed, onnx  # noqa: F401
from torch_reduce._library import library_path
from torch_reduce.accumulator import Accumulator
from torch_reduce.groups import (
    Extreme,
    Groups,
    gather,
    group,
    group_max,
    group_min,
    group_softmax,
    scatter,
    segment,
)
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
    center,
    normalize,
    voxel_downsample,
)

__version__ = "0.1.0"

__all__ = [
    "Accumulator",
    "Bounds",
    "Covariance",
    "Downsampled",
    "Extreme",
    "Groups",
    "Normalized",
    "Voxels",
    "bounds",
    "center",
    "compat",
    "covariance",
    "distributed",
    "finish",
    "gather",
    "group",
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
    "voxelize",
]
