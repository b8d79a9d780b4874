"""Point-cloud steps built on the operators, with the same bits on every device."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_reduce._arguments import Origin, Size, check_clouds, check_optional_tensor
from torch_reduce._transforms.tracing import keep_traced
from torch_reduce.ops import checked_grid


class Normalized(NamedTuple):
    points: Tensor
    centroid: Tensor
    radius: Tensor


class Downsampled(NamedTuple):
    points: Tensor
    features: Tensor | None
    batch: Tensor | None
    inverse: Tensor
    counts: Tensor


class Sampled(NamedTuple):
    indices: Tensor
    inverse: Tensor
    counts: Tensor


def center(
    points: Tensor,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
    skip_nonfinite: bool = False,
) -> Tensor:
    """`points` less their float64 mean, to within one ulp of each result.

    Points left out pass through unchanged. Arguments are as in `mean`.
    """
    if not torch.jit.is_scripting():
        check_clouds(points, lengths, mask)
    return torch.ops.reduce.center(points, lengths, mask, skip_nonfinite)


def normalize(
    points: Tensor,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
    skip_nonfinite: bool = False,
) -> Normalized:
    """Centers each cloud and scales it into the unit sphere. Arguments are as in `center`.

    `radius` is the largest distance of a kept point, rounded up. A cloud with radius 0, such
    as an empty one, is not scaled. A radius too large for the type is infinite, but the points
    are scaled all the same.
    """
    if not torch.jit.is_scripting():
        check_clouds(points, lengths, mask)
    scaled, centroid, radius = torch.ops.reduce.normalize(points, lengths, mask, skip_nonfinite)
    return Normalized(scaled, centroid, radius)


def _is_float(dtype: torch.dtype) -> bool:
    # TorchScript has no dtype.is_floating_point.
    return dtype in [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def point_mean_type(points: torch.dtype) -> torch.dtype:
    return points if _is_float(points) else torch.float64


def feature_mean_type(features: torch.dtype) -> torch.dtype:
    """The default dtype of the features' mean.

    float32 is enough for integers of up to 16 bits. Wider integers get float64, since float32 would
    put a time stamp seconds off.
    """
    is_short = features in [torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16]
    return torch.float32 if is_short else point_mean_type(features)


@torch.fx.wrap  # torch.fx cannot trace a branch on a dtype.
def _mean_points(points: Tensor, ptr: Tensor, order: Tensor) -> Tensor:
    # For float points the dtype stays None, so that a traced model still serves the other float
    # types.
    dtype = None if points.is_floating_point() else point_mean_type(points.dtype)
    return torch.ops.reduce.segment(points, ptr, "mean", order, 0, dtype)


def check_features(features: Tensor, points: Tensor) -> None:
    if features.dim() == 0 or features.shape[:1] != points.shape[:1]:
        raise ValueError(
            f"features must have a row for each of points, {list(points.shape)}, "
            f"but has shape {list(features.shape)}"
        )
    if features.device != points.device:
        raise ValueError(
            f"features must be on the device of points, {points.device}, "
            f"but is on {features.device}"
        )
    if features.is_complex():
        raise TypeError("features must be real, but is complex")


def voxel_downsample(
    points: Tensor,
    size: Size,
    features: Tensor | None = None,
    batch: Tensor | None = None,
    origin: Origin = None,
    reduce: str = "mean",
    dtype: torch.dtype | None = None,
) -> Downsampled:
    """One point for each occupied voxel: the mean of its points, in the order of `voxelize`.

    Integer points give float64. `features` is `[N, ...]`, and takes `reduce` and `dtype` as in
    `segment`; "mode" suits labels. Without `dtype`, the mean of integer features is float64, or
    float32 if they have 16 bits at most. `inverse` is each input point's row in the result, or -1,
    and `counts` is the number of points in each voxel.
    """
    if not torch.jit.is_scripting():
        check_optional_tensor("features", features)
    sizes, corner = checked_grid(points, size, batch, origin)
    cells, inverse, order, ptr, counts = torch.ops.reduce._counted_voxelize(
        points, sizes, batch, corner
    )
    if not torch.jit.is_scripting():
        keep_traced(ptr, "size", sizes)
    means = _mean_points(points, ptr, order)
    if features is not None:
        check_features(features, points)
        if reduce == "mode" and features.is_floating_point():
            raise TypeError(
                'features must be integers or bool for "mode"; convert them with .long()'
            )
        if reduce == "mean" and dtype is None and not features.is_floating_point():
            dtype = feature_mean_type(features.dtype)
        features = torch.ops.reduce.segment(features, ptr, reduce, order, 0, dtype)
    elif reduce != "mean" or dtype is not None:
        # Reducing no rows costs nothing, and checks `reduce` and `dtype` with the errors that they
        # would give with features.
        torch.ops.reduce.segment(order[:0], ptr[:1], reduce, None, 0, dtype)
    if batch is not None:
        batch = cells[:, 0].contiguous()
    return Downsampled(means, features, batch, inverse, counts)


def voxel_sample(
    points: Tensor,
    size: Size,
    keep: str = "nearest",
    batch: Tensor | None = None,
    origin: Origin = None,
) -> Sampled:
    """The row number of one real point of each occupied voxel, in the order of `voxelize`.

    `keep` is "nearest" to the voxel's float64 mean; "first", the lowest row; or "random", from
    torch's generator. Of equally near points it takes the lexicographically smallest, and then the
    lowest row. Other arguments and results are as in `voxel_downsample`.
    """
    if keep not in ["nearest", "first", "random"]:
        raise ValueError(f'keep must be "nearest", "first" or "random", but is "{keep}"')
    sizes, corner = checked_grid(points, size, batch, origin)
    _, inverse, order, ptr, counts = torch.ops.reduce._counted_voxelize(
        points, sizes, batch, corner
    )
    if not torch.jit.is_scripting():
        keep_traced(ptr, "size", sizes)
    if keep == "nearest":
        means = torch.ops.reduce.segment(points.detach(), ptr, "mean", order, 0, torch.float64)
        distances = torch.ops.reduce._squared_distances(points, inverse, means)
        nearest = torch.ops.reduce.group_min(distances, None, None, ptr, order)[1]
        indices = torch.ops.reduce._break_ties(points, inverse, distances, nearest)
    elif keep == "first":
        indices = order[ptr[:-1]]
    else:
        indices = order[ptr[:-1] + torch.randint_like(counts, 1 << 62) % counts]
    return Sampled(indices, inverse, counts)
