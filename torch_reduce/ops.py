"""The operators on whole clouds.

All of these functions compile with TorchScript, so none has keyword-only parameters.
"""

from typing import NamedTuple, Optional

import torch
from torch import Tensor

from torch_reduce._arguments import (
    BroadcastingList1,
    Origin,
    Size,
    check_clouds,
    check_optional_tensor,
    check_sum,
    check_tensor,
    grid_arguments,
)
from torch_reduce._transforms.tracing import keep_traced


class Bounds(NamedTuple):
    min: Tensor
    max: Tensor


class Covariance(NamedTuple):
    mean: Tensor
    cov: Tensor


class Voxels(NamedTuple):
    cells: Tensor
    inverse: Tensor
    order: Tensor
    ptr: Tensor


# TorchScript takes an int, a list or a tuple for `dim` only if the annotation is spelled out like
# this, with `Optional`.
def sum(
    x: Tensor,
    dtype: torch.dtype | None = None,
    dim: Optional[BroadcastingList1[int]] = None,  # noqa: UP045
    keepdim: bool = False,
) -> Tensor:
    """The exact sum, rounded once to `dtype`. Integers give int64.

    The sum is over all elements, or along `dim`. `dim` and `keepdim` are as in `torch.sum`.
    """
    if not torch.jit.is_scripting():
        check_sum(x, dtype)
        # torch takes about as long to parse the keywords as to run a small sum.
        if dtype is None and dim is None and keepdim is False:
            return torch.ops.reduce.sum(x)
    return torch.ops.reduce.sum(x, dtype=dtype, dim=dim, keepdim=keepdim)


def mean(
    points: Tensor,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    skip_nonfinite: bool = False,
    keepdim: bool = False,
    fill: float | int | None = None,
    dtype: torch.dtype | None = None,
    dim: Optional[BroadcastingList1[int]] = None,  # noqa: UP045
) -> Tensor:
    """The exact centroid of each cloud, rounded once: `[..., N, C]` to `[..., C]`.

    Args:
        points: the clouds. A 1-D tensor is N scalars.
        lengths: `[...]`; keeps that many leading points of each cloud.
        mask: bool, broadcastable to `[..., N]`; keeps the points where it is true.
        weights: broadcastable to `[..., N]`.
        skip_nonfinite: keeps the points whose C values are all finite.
        keepdim: gives `[..., 1, C]`.
        fill: the result where no point is kept or the weights add up to zero; NaN by default.
        dtype: the result's float type, which must be given for integer points.
        dim: the dimensions to reduce in place of N, as in `torch.mean`. It does not combine with
            `lengths`, `mask`, `weights` or `skip_nonfinite`.
    """
    if not torch.jit.is_scripting():
        check_clouds(points, lengths, mask, weights)
        # As in `sum`, the plainest call passes no further argument, as each takes time.
        are_omitted = lengths is mask is weights is fill is dtype is dim is None
        if are_omitted and skip_nonfinite is False and keepdim is False:
            return torch.ops.reduce.mean(points)
    return torch.ops.reduce.mean(
        points,
        lengths,
        mask,
        weights,
        skip_nonfinite=skip_nonfinite,
        keepdim=keepdim,
        fill=fill,
        dtype=dtype,
        dim=dim,
    )


def bounds(
    points: Tensor,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
    skip_nonfinite: bool = False,
    keepdim: bool = False,
    fill: float | int | None = None,
) -> Bounds:
    """Each column's minimum and maximum, in one pass. Arguments are as in `mean`.

    Integers keep their type, and their `fill` is 0 by default.
    """
    if not torch.jit.is_scripting():
        check_clouds(points, lengths, mask)
    lowest, highest = torch.ops.reduce.bounds(
        points, lengths, mask, skip_nonfinite=skip_nonfinite, keepdim=keepdim, fill=fill
    )
    return Bounds(lowest, highest)


def covariance(
    points: Tensor,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
    skip_nonfinite: bool = False,
    correction: int = 1,
    dtype: torch.dtype | None = None,
    weights: Tensor | None = None,
    fill: float | int | None = None,
) -> Covariance:
    """The mean `[..., C]` and the covariance `[..., C, C]` about it, for C up to 16.

    The sum of products is divided by the number of points less `correction`. Integer and bool
    weights count repeats. With float weights the divisor is Σw - correction * Σw² / Σw, as with
    `aweights` in `torch.cov`. Where the divisor is not positive, the covariance is `fill`. A 1-D
    tensor of N scalars gives a 0-d mean and variance. Other arguments are as in `mean`.
    """
    if not torch.jit.is_scripting():
        check_clouds(points, lengths, mask, weights)
    centroid, matrix = torch.ops.reduce.covariance(
        points, lengths, mask, skip_nonfinite, correction, dtype, weights, fill
    )
    if isinstance(correction, Tensor):
        keep_traced(centroid, "correction", correction)
    return Covariance(centroid, matrix)


class AxesError(ValueError, RuntimeError):
    """The error of `check_axes`, which both accumulators and operators call.

    It is a ValueError, which accumulators raise for a chunk of the wrong width, and a RuntimeError,
    which operators raise.
    """


@torch.fx.wrap  # torch.fx cannot trace a branch on a shape.
def check_axes(points: Tensor, sizes: list[float]) -> Tensor:
    """Refuses points with four columns if there is only one size.

    The fourth column of a scan is far more often an intensity than a coordinate. The function
    returns `points`, since a trace records only calls that give a tensor.
    """
    if len(sizes) == 1 and points.dim() == 2 and points.size(1) == 4:
        raise AxesError(
            "points has 4 columns but size has one entry. If the last column is no coordinate, "
            "pass points[:, :3]; for a grid of four axes, pass four sizes, as in size=[s] * 4"
        )
    return points


@torch.jit.unused
def _trace_axes_check(points: Tensor, sizes: int) -> None:
    """Puts `check_axes` into the trace as a scripted function.

    A trace keeps the branches of a scripted function, and so checks each later input too.
    """
    torch.jit.script(check_axes)(points, [1.0] * sizes)


def scripted_position(points: Tensor, position: Origin) -> Tensor | None:
    """A position, such as an origin or a viewpoint, from the forms that TorchScript can take."""
    if position is None:
        return None
    if isinstance(position, Tensor):
        return position
    return torch.tensor(position, dtype=torch.float64, device=points.device)


def checked_grid(
    points: Tensor, size: Size, batch: Tensor | None, origin: Origin
) -> tuple[list[float], Tensor | None]:
    """Checks the arguments of a voxel grid, and gives the operator's `size` and `origin`."""
    if not torch.jit.is_scripting():
        check_tensor("points", points)
        check_optional_tensor("batch", batch)
        sizes, corner = grid_arguments(points, size, origin)
    else:
        sizes = size if isinstance(size, list) else [float(size)]  # type: ignore[arg-type]
        corner = scripted_position(points, origin)
    if not torch.jit.is_scripting() and torch.jit.is_tracing():
        _trace_axes_check(points, len(sizes))
    else:
        check_axes(points, sizes)
    return sizes, corner


def voxelize(
    points: Tensor,
    size: Size,
    batch: Tensor | None = None,
    origin: Origin = None,
) -> Voxels:
    """Groups `[N, D]` points by the cell floor((point - origin) / size), for D from 1 to 4.

    Every column is a coordinate, and four of them need four sizes. Points that are not finite, or
    whose `batch` entry is negative, are left out. Integers with a whole `size` and `origin` are
    divided exactly. Outside TorchScript, `size` and `origin` may each be one number, a sequence, an
    array or a tensor.

    Returns:
        cells: `[V, D]` in sorted order, or `[V, 1 + D]` with the batch number first.
        inverse: `[N]`, each point's row in `cells`, or -1.
        order, ptr: the kept rows by voxel, and V + 1 offsets, as `segment` takes them.
    """
    sizes, corner = checked_grid(points, size, batch, origin)
    cells, inverse, order, ptr = torch.ops.reduce.voxelize(points, sizes, batch, corner)
    if not torch.jit.is_scripting():
        keep_traced(ptr, "size", sizes)
    return Voxels(cells, inverse, order, ptr)


def partial(
    points: Tensor,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
    skip_nonfinite: bool = False,
) -> Tensor:
    """Each column's exact sum and count, as an int64 state `[..., C, K]`.

    Up to 2^30 states add with `+`, and zeros are the empty state. To store one, use an
    `Accumulator`. Arguments are as in `mean`.
    """
    if not torch.jit.is_scripting():
        check_clouds(points, lengths, mask)
    return torch.ops.reduce.partial(points, lengths, mask, skip_nonfinite=skip_nonfinite)


def finish(state: Tensor, reduce: str, dtype: torch.dtype) -> Tensor:
    """Rounds a state from `partial` to its "sum" or "mean", `[..., C]`."""
    if not torch.jit.is_scripting():
        check_tensor("state", state)
    return torch.ops.reduce.finish(state, reduce, dtype)
