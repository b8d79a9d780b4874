"""What a VoxelAccumulator holds. csrc/job/voxel_table.h has the steps that run on the device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_reduce._arguments import Origin, Size, plain_grid
from torch_reduce._voxel_sums import SUM_WORDS, VoxelSums
from torch_reduce.ops import voxelize

# Each summand changes a word by less than 2^32, so twice this many still fit an int64.
_MOST_SUMMANDS = 2**30


@dataclass(frozen=True)
class Grid:
    """Each field has an entry for each axis, or one for all of them."""

    size: tuple[float, ...]
    origin: tuple[float, ...]

    @staticmethod
    def of(size: Size, origin: Origin) -> "Grid":
        no_points = torch.empty(0, 4, dtype=torch.int64, device="cpu")
        sizes, corner = plain_grid(no_points[:, :1], size, origin)
        corner = no_points.new_zeros(1) if corner is None else corner.detach().cpu()
        axes = max(len(sizes), corner.numel())
        # A call without points makes all the checks.
        each_axis = corner.expand(axes) if corner.shape == (1,) else corner
        voxelize(no_points[:, :axes], sizes, None, each_axis)
        return Grid(tuple(map(float, sizes)), tuple(map(float, corner.tolist())))

    def corner(self) -> float | list[float]:
        return self.origin[0] if len(self.origin) == 1 else list(self.origin)

    def shortest(self) -> "Grid":
        """Equal for all ways to write one grid. Adding zero takes the sign off a -0."""
        fields = (self.size, tuple(entry + 0.0 for entry in self.origin))
        return Grid(*(own[:1] if len(set(own)) == 1 else own for own in fields))

    def require_same(self, other: "Grid", name: str) -> None:
        if self.shortest() != other.shortest():
            raise ValueError(f"{name} must have this accumulator's {self}, but has {other}")

    def require_axes(self, columns: "Columns", name: str) -> None:
        if {len(self.size), len(self.origin)} - {1, columns.dimensions}:
            raise ValueError(f"{name} has {columns}, which do not fit this accumulator's {self}")

    def __str__(self) -> str:
        return f"size {list(self.size)} and origin {list(self.origin)}"


@dataclass(frozen=True)
class Columns:
    """What all chunks agree in."""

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


class VoxelTable:
    """VoxelSums that grow in place. All memory for a step is taken before any sum changes."""

    def __init__(self, columns: Columns, device: torch.device) -> None:
        self.columns = columns
        self.device = device
        self._voxels = 0  # The arrays have spare rows after these.
        self._cells = torch.zeros(0, columns.dimensions, dtype=torch.int64, device=device)
        self._slots = self._cells.new_zeros(1)
        self._summands = 0
        self._set_sums([], self._cells.new_zeros(0, 1))

    def contents(self) -> VoxelSums:
        """Views, which hold until the next change."""
        held = slice(self._voxels)
        return VoxelSums(self._cells[held], self._words, self._sums[held], self._summands)

    def add_chunk(
        self, cells: Tensor, inverse: Tensor, points: Tensor, features: Tensor | None
    ) -> None:
        width = self.columns.count - self.columns.dimensions
        others = points[:, :0] if features is None else features.reshape(len(points), width)
        cells, inverse, points, others = (
            part.detach().to(self.device) for part in (cells, inverse, points, others)
        )
        marks = torch.ops.reduce._mark_words(points, others, inverse)
        words = marks.nonzero().flatten().tolist()
        self._make_room(words, min(len(points), _MOST_SUMMANDS))
        rows, new_cells = self._rows_for(cells)
        voxels = torch.ops.reduce.gather(rows, inverse, -1)
        self._enter(new_cells)
        for first in range(0, len(points), _MOST_SUMMANDS):
            piece = [part[first : first + _MOST_SUMMANDS] for part in (points, others, voxels)]
            self._make_room(words, len(piece[0]))
            torch.ops.reduce._add_words(*piece, self._places, self._sums)
            self._summands += len(piece[0])

    def add_sums(self, other: VoxelSums) -> None:
        self._make_room(other.words, other.summands)
        rows, new_cells = self._rows_for(other.cells.to(self.device))
        added = self._sums.new_zeros(len(rows), self._sums.size(1))
        added[:, [0, *self._places[other.words].tolist()]] = other.sums.to(self.device)
        added += torch.ops.reduce.gather(self._sums, rows)
        self._enter(new_cells)
        self._sums.index_copy_(0, rows, added)
        self._summands += other.summands

    def _set_sums(self, words: list[int], sums: Tensor) -> None:
        places = sums.new_full((self.columns.count * SUM_WORDS,), -1)
        places[words] = torch.arange(1, 1 + len(words), device=self.device)
        self._words, self._sums, self._places = words, sums, places

    def _make_room(self, words: list[int], summands: int) -> None:
        if self._summands + summands > _MOST_SUMMANDS:
            carried = self.contents().carried()
            self._set_sums(carried.words, _grown(carried.sums, len(self._cells)))
            self._summands = carried.summands
        if missing := sorted(set(words).difference(self._words)):
            self._set_sums(self._words + missing, _grown(self._sums, len(self._sums), len(missing)))

    def _rows_for(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """The row of each of these distinct cells, and the cells that must yet be entered."""
        held = self._cells[: self._voxels]
        rows = torch.ops.reduce._find_cells(self._slots, held, cells.contiguous())
        missing = (rows < 0).nonzero().flatten()
        total = self._voxels + len(missing)
        rows[missing] = torch.arange(self._voxels, total, device=self.device)
        if total > len(self._cells):
            # Growing by half keeps both the copying and the spare rows in proportion.
            room = max(total, self._voxels * 3 // 2)
            self._cells, self._sums = _grown(held, room), _grown(self.contents().sums, room)
        if 2 * total > len(self._slots):
            slots = _grown(held[:0, :1], 1 << (2 * total - 1).bit_length()).view(-1)
            torch.ops.reduce._enter_cells(slots, held, 0)
            self._slots = slots
        return rows, torch.ops.reduce.gather(cells, missing)

    def _enter(self, cells: Tensor) -> None:
        total = self._voxels + len(cells)
        self._cells[self._voxels : total] = cells
        torch.ops.reduce._enter_cells(self._slots, self._cells[:total], self._voxels)
        self._voxels = total


def _grown(rows: Tensor, count: int, more_columns: int = 0) -> Tensor:
    """A copy with zeros below and to the right."""
    grown: Tensor = torch.ops.reduce._grown(rows, [count, rows.size(1) + more_columns])
    return grown
