"""Nearest neighbours, and the shape of the surface that they lie on."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_reduce._arguments import (
    Position,
    check_optional_tensor,
    check_search,
    check_tensor,
    viewpoint_tensor,
)
from torch_reduce._transforms.tracing import keep_traced
from torch_reduce.ops import scripted_position


class Neighbors(NamedTuple):
    indices: Tensor
    squared_distances: Tensor


class Eigh(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class Normals(NamedTuple):
    normals: Tensor
    curvature: Tensor


def neighbors(
    points: Tensor,
    k: int,
    queries: Tensor | None = None,
    radius: float | None = None,
    batch: Tensor | None = None,
    query_batch: Tensor | None = None,
) -> Neighbors:
    """The exact `k` nearest of `points` to each query, nearest first.

    `points` is `[..., N, D]` and `queries` is `[..., Q, D]`, with D from 1 to 3 and `k` from 1 to
    128. Without `queries` the points are their own queries, and each can find itself.
    `radius` keeps only the neighbours within that distance. For 2-D input, `batch` and
    `query_batch` give each row its cloud, and a query finds only points of its cloud. A row that is
    not finite, or whose batch entry is negative, has no neighbours and is no one's.

    Returns:
        indices: `[..., Q, k]` row numbers of `points`, or -1 for a missing neighbour. Of equally
            far points the lexicographically smaller comes first, and then the lower row.
        squared_distances: `[..., Q, k]`, or inf for a missing neighbour. They are float64 if an
            input is float64 or an integer, and otherwise float32. They are differentiable.
    """
    if not torch.jit.is_scripting():
        check_search(points, k, radius, batch)
        check_optional_tensor("queries", queries)
        check_optional_tensor("query_batch", query_batch)
    indices, distances = torch.ops.reduce.neighbors(points, k, queries, radius, batch, query_batch)
    if not torch.jit.is_scripting():
        keep_traced(indices, "k", k)
        keep_traced(indices, "radius", radius)
    return Neighbors(indices, distances)


def eigh(matrices: Tensor) -> Eigh:
    """`torch.linalg.eigh` for symmetric `[..., C, C]` matrices with C up to 3.

    Only the lower triangle is read. If it has a NaN or an infinity, the results are NaN.

    Returns:
        eigenvalues: `[..., C]`, in rising order.
        eigenvectors: `[..., C, C]`, as columns. Each vector's largest component is positive.
    """
    if not torch.jit.is_scripting():
        check_tensor("matrices", matrices)
    values, vectors = torch.ops.reduce.eigh(matrices)
    return Eigh(values, vectors)


def normals(
    points: Tensor,
    k: int = 30,
    radius: float | None = None,
    batch: Tensor | None = None,
    viewpoint: Position = None,
) -> Normals:
    """The unit normal of the plane that best fits each point's neighbours, for `[..., N, 3]`.

    `k`, `radius` and `batch` choose the neighbours, as in `neighbors`. With `viewpoint`, which is
    `[3]` or has one position for each point, each normal faces that position. A point with fewer
    than three neighbours, itself included, gets NaN. Integer points give float64.

    Returns:
        normals: `[..., N, 3]`, the eigenvector of the least eigenvalue of the neighbours'
            covariance.
        curvature: `[..., N]`, that eigenvalue over the sum of all three. It is 0 on a plane, and at
            most 1/3.
    """
    if not torch.jit.is_scripting():
        check_search(points, k, radius, batch)
        position = viewpoint_tensor(points, viewpoint)
    else:
        position = scripted_position(points, viewpoint)
    vectors, curvature = torch.ops.reduce._normals(points, k, radius, batch, position)
    if not torch.jit.is_scripting():
        keep_traced(vectors, "k", k)
        keep_traced(vectors, "radius", radius)
    return Normals(vectors, curvature)
