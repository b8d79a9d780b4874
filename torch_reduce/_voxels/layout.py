"""What all the chunks of a VoxelAccumulator have in common: a grid, and their columns."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_reduce._arguments import Origin, Size, grid_arguments


@dataclass(frozen=True)
class Grid:
    """A voxel grid. Each field has an entry for each axis, or one entry for all axes."""

    size: tuple[float, ...]
    origin: tuple[float, ...]

    @staticmethod
    def of(size: Size, origin: Origin) -> "Grid":
        no_points = torch.empty(0, 4, dtype=torch.int64, device="cpu")
        sizes, corner = grid_arguments(no_points[:, :1], size, origin)
        corner = no_points.new_zeros(1) if corner is None else corner.detach().cpu()
        axes = max(len(sizes), corner.numel())
        # Calling the operator with no points runs all its checks of `size` and `origin`.
        each_axis = corner.expand(axes) if corner.shape == (1,) else corner
        torch.ops.reduce.voxelize(no_points[:, :axes], sizes, None, each_axis)
        return Grid(tuple(map(float, sizes)), tuple(map(float, corner.tolist())))

    def cells_of(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The `cells`, `inverse` and `order` of `voxelize`.

        This calls the operator directly, since the Python function refuses four axes with one size,
        which a loaded state may have.
        """
        origin = self.origin[0] if len(self.origin) == 1 else list(self.origin)
        sizes, corner = grid_arguments(points, list(self.size), origin)
        cells, inverse, order, _ = torch.ops.reduce.voxelize(points, sizes, None, corner)
        return cells, inverse, order

    def canonical(self) -> "Grid":
        """The shortest way to write this grid, which is equal for all ways to write it.

        Adding zero turns an origin of -0 into 0.
        """
        fields = (self.size, tuple(entry + 0.0 for entry in self.origin))
        return Grid(*(entries[:1] if len(set(entries)) == 1 else entries for entries in fields))

    def require_same(self, other: "Grid", name: str) -> None:
        if self.canonical() != other.canonical():
            raise ValueError(f"{name} must have this accumulator's {self}, but has {other}")

    def require_axes(self, columns: "Columns", name: str) -> None:
        if {len(self.size), len(self.origin)} - {1, columns.dimensions}:
            raise ValueError(f"{name} has {columns}, which do not fit this accumulator's {self}")

    def __str__(self) -> str:
        return f"size {list(self.size)} and origin {list(self.origin)}"


@dataclass(frozen=True)
class Columns:
    """The dtypes and shapes of points and features, in which all chunks must agree."""

    point_type: torch.dtype
    dimensions: int
    feature_type: torch.dtype | None = None
    feature_shape: tuple[int, ...] = ()

    @staticmethod
    def of(points: Tensor, features: Tensor | None) -> "Columns":
        if features is None:
            return Columns(points.dtype, points.size(1))
        return Columns(points.dtype, points.size(1), features.dtype, tuple(features.shape[1:]))

    @property
    def count(self) -> int:
        return self.dimensions + (0 if self.feature_type is None else math.prod(self.feature_shape))

    def require_same(self, other: "Columns", name: str) -> None:
        if self != other:
            raise ValueError(f"{name} must have {self}, as earlier chunks did, but has {other}")

    def __str__(self) -> str:
        shape = ", ".join(map(str, ["N", *self.feature_shape]))
        features = "no" if self.feature_type is None else f"{self.feature_type} [{shape}]"
        return f"{self.point_type} [N, {self.dimensions}] points and {features} features"
