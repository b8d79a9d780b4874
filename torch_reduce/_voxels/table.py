"""What a VoxelAccumulator holds. csrc/job/voxel_table.h has the steps that run on the device."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_reduce._streaming.guard import InPlace
from torch_reduce._voxels.layout import Columns
from torch_reduce._voxels.sums import SUM_WORDS, Chunk, VoxelSums

# Each summand changes a word by less than 2^32, so the carry of this many still fits one word.
_MOST_SUMMANDS = 2**30


@dataclass(frozen=True)
class VoxelTable:
    """The sums of each voxel, in rows that a hash table finds.

    An addition gives a new table, which shares all arrays that still have room. The old table stays
    right until the addition is written.
    """

    columns: Columns
    voxels: int  # `cells` and `blocks` have spare rows after these.
    summands: int  # No word is larger than this many times 2^32.
    cells: Tensor
    slots: Tensor
    # Side by side, the blocks have each voxel's count and then its words. New words get a new
    # block, and the blocks are joined when they run out of rows.
    blocks: tuple[Tensor, ...]
    places: Tensor  # For each word's number, its column in the blocks side by side, or 0.
    width: int  # The columns of all blocks.

    @staticmethod
    def empty(columns: Columns, device: torch.device) -> "VoxelTable":
        places = torch.zeros(columns.count * SUM_WORDS, dtype=torch.int64, device=device)
        cells, counts = _zeros(places, 0, columns.dimensions), _zeros(places, 0, 1)
        return VoxelTable(columns, 0, 0, cells, _zeros(places, 1, 1).view(-1), (counts,), places, 1)

    @staticmethod
    def of(sums: VoxelSums) -> "VoxelTable":
        return VoxelTable.empty(sums.columns, sums.cells.device).plus_sums(sums).written()

    @property
    def device(self) -> torch.device:
        return self.cells.device

    def tensors(self) -> list[Tensor]:
        return [self.cells, self.slots, self.places, *self.blocks]

    def sorted_rows(self) -> Tensor:
        """The rows in the order of `voxelize`."""
        cells = self.cells[: self.voxels]
        if len(cells) == 0 or cells.abs().max() <= 2**53:
            return torch.ops.reduce.voxelize(cells, [1.0])[2]
        rows = torch.arange(len(cells), device=self.device)
        for axis in reversed(cells.unbind(1)):
            rows = rows[axis[rows].argsort(stable=True)]
        return rows

    def cells_and_counts(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        gather = torch.ops.reduce.gather
        return gather(self.cells, rows), gather(self.blocks[0][:, 0], rows)

    def means(self, rows: Tensor, begin: int, end: int, dtype: torch.dtype) -> Tensor:
        """The means of the columns from `begin` to `end` in those rows, each rounded once."""
        return torch.ops.reduce._voxel_means(self.places, self.blocks, rows, begin, end, dtype)

    def sums(self, rows: Tensor | None = None) -> VoxelSums:
        """A copy of all voxels, in the order of `rows` if that is given."""
        if rows is None:
            rows = torch.arange(self.voxels, device=self.device)
        words, sums = torch.ops.reduce._carried_words(self.places, self.blocks, rows)
        used = sums.any(0).nonzero().flatten()
        cells, counts = self.cells_and_counts(rows)
        return VoxelSums(self.columns, cells, counts, words[used], sums.index_select(1, used))

    def plus_chunk(self, chunk: Chunk) -> "InPlace[VoxelTable]":
        if len(chunk.points) > _MOST_SUMMANDS:
            return self.plus_sums(_sums_of_long(chunk))
        cells, inverse, points, features, marks = self._on_device(
            chunk.cells, chunk.inverse, chunk.points, chunk.features, chunk.marks
        )
        table, rows = self._with_room(cells, marks, len(points))
        voxels = torch.ops.reduce.gather(rows, inverse, -1)
        return self._addition(table, torch.ops.reduce._add_chunk, points, features, voxels)

    def plus_sums(self, other: VoxelSums) -> "InPlace[VoxelTable]":
        cells, counts, words, sums = self._on_device(
            other.cells, other.counts, other.words, other.sums
        )
        marks = torch.zeros_like(self.places, dtype=torch.bool).index_fill_(0, words, True)
        table, rows = self._with_room(cells.contiguous(), marks, 1)
        add = torch.ops.reduce._add_sums
        return self._addition(table, add, counts.contiguous(), words, sums, rows)

    def _on_device(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.to(self.device) for tensor in tensors]

    def _addition(self, table: "VoxelTable", add: Any, *added: Tensor) -> "InPlace[VoxelTable]":
        """The operator `add` also enters the cells that `table` has beyond this table's."""
        held = table.cells[: table.voxels]
        arrays = table.slots, held, self.voxels, table.places, table.blocks
        return InPlace(table, functools.partial(add, *added, *arrays))

    def _with_room(
        self, cells: Tensor, marks: Tensor, summands: int
    ) -> tuple["VoxelTable", Tensor]:
        """A table with rows for these distinct cells and places for these words, and those rows."""
        old = self if self.summands + summands <= _MOST_SUMMANDS else VoxelTable.of(self.sums())
        held = old.cells[: old.voxels]
        rows = torch.ops.reduce._find_cells(old.slots, held, cells)
        missing = (rows < 0).nonzero().flatten()
        voxels = old.voxels + len(missing)
        rows[missing] = torch.arange(old.voxels, voxels, device=old.device)

        new_words = (marks & (old.places == 0)).nonzero().flatten()
        places, width = old.places, old.width + len(new_words)
        if len(new_words):
            new_places = torch.arange(old.width, width, device=old.device)
            places = places.index_put((new_words,), new_places)

        all_cells, blocks, slots = old.cells, old.blocks, old.slots
        if voxels > len(all_cells):
            # Growing by half keeps both the copying and the spare rows in proportion.
            room = max(voxels, old.voxels * 3 // 2)
            all_cells = torch.ops.reduce._joined([held], [room, held.size(1)])
            blocks = (torch.ops.reduce._joined(blocks, [room, width]),)
        elif len(new_words):
            blocks = (*blocks, _zeros(places, len(all_cells), len(new_words)))
        all_cells[old.voxels : voxels] = torch.ops.reduce.gather(cells, missing)
        if 2 * voxels > len(slots):
            slots = _zeros(places, 1 << (2 * voxels - 1).bit_length(), 1).view(-1)
            torch.ops.reduce._enter_cells(slots, held)
        summands += old.summands
        table = VoxelTable(old.columns, voxels, summands, all_cells, slots, blocks, places, width)
        return table, rows


def _sums_of_long(chunk: Chunk) -> VoxelSums:
    """A chunk that needs carries on the way is summed apart, so that it is still added at once."""
    table = VoxelTable.empty(chunk.columns, chunk.cells.device)
    arrays = (chunk.inverse, chunk.points, chunk.features)
    for inverse, points, features in zip(*(a.split(_MOST_SUMMANDS) for a in arrays), strict=True):
        piece = replace(chunk, inverse=inverse, points=points, features=features)
        table = table.plus_chunk(piece).written()
    return table.sums()


def _zeros(like: Tensor, rows: int, columns: int) -> Tensor:
    """Unlike `new_zeros`, this gives an array with huge pages that inference mode does not mark."""
    return torch.ops.reduce._joined([like.new_empty(0, 0)], [rows, columns])
