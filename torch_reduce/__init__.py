"""Fast, correctly rounded reductions for PyTorch. Importing registers `torch.ops.reduce`."""

from torch_reduce import _aoti, _transforms, distributed, onnx  # noqa: F401
from torch_reduce._library import library_path
from torch_reduce.accumulator import Accumulator
from torch_reduce.ops import (
    Bounds,
    Covariance,
    Voxels,
    bounds,
    covariance,
    finish,
    mean,
    partial,
    scatter,
    segment,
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
    "Normalized",
    "Voxels",
    "bounds",
    "center",
    "covariance",
    "distributed",
    "finish",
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
