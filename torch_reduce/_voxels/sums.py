"""The two things that a VoxelTable adds: a chunk of points, and the sums of other voxels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_reduce._streaming.state_format import WORDS
from torch_reduce._voxels.layout import Columns, Grid
from torch_reduce.preprocessing import check_features

# The words of one superaccumulator, which is a `partial` state without its count. Word k of column
# c has the number c * SUM_WORDS + k.
SUM_WORDS = WORDS - 1


@dataclass(frozen=True)
class Chunk:
    """A chunk of points with their cells. Finding the cells needs no table, and so no lock."""

    columns: Columns
    cells: Tensor  # int64 [V, D], all distinct
    inverse: Tensor  # int64 [N]: each point's row of `cells`, or -1
    order: Tensor  # int64: the row numbers of the points that have a cell, sorted by cell
    points: Tensor  # [N, D]
    features: Tensor  # [N, F], where F may be 0
    marks: Tensor  # bool, for each word's number: whether a kept value touches that word

    @staticmethod
    def of(grid: Grid, points: Tensor, features: Tensor | None) -> "Chunk":
        points = points.detach()
        cells, inverse, order = grid.cells_of(points)
        if features is not None:
            check_features(features, points)
        columns = Columns.of(points, features)
        width = columns.count - columns.dimensions
        flat = points[:, :0] if features is None else features.detach().reshape(len(points), width)
        marks = torch.ops.reduce._mark_words(points, flat, inverse)
        return Chunk(columns, cells, inverse, order, points, flat, marks)


@dataclass(frozen=True)
class VoxelSums:
    """Exact sums for each voxel, in the one form that is merged, stored and sent to other ranks."""

    columns: Columns
    cells: Tensor  # int64 [V, D], all distinct
    counts: Tensor  # int64 [V]
    words: Tensor  # int64 [K]: the numbers, ascending, of the words that are nonzero in some voxel
    sums: Tensor  # int32 [V, K]: the values of those words, with the carries propagated
