"""Merges the voxels of all ranks.

The ranks broadcast in turn, so that no rank holds all shards at once.
"""

import torch

from torch_reduce._streaming.ranks import Holds, Ranks, Shard
from torch_reduce._voxels.layout import Grid
from torch_reduce._voxels.state_format import columns_in, grid_in, header_of
from torch_reduce._voxels.sums import VoxelSums
from torch_reduce._voxels.table import VoxelTable


def shard_of(grid: Grid, table: VoxelTable | None) -> Shard[VoxelSums | None]:
    if table is None:
        return Shard(None, details=header_of(grid, None))
    sums = table.sums()
    holds = Holds.POINTS if table.voxels else Holds.EMPTY_SHAPE
    details = header_of(grid, table.columns) | {"sums_shape": list(sums.sums.shape)}
    return Shard(sums, holds, table.device, str(table.columns), details)


def of_other_ranks(ranks: Ranks, grid: Grid, sent: VoxelSums | None) -> VoxelTable:
    """A table of the voxels of all other ranks. On its turn, this rank broadcasts `sent`."""
    for rank, header in enumerate(ranks.headers):
        grid.require_same(grid_in(header), f"rank {rank}")
    columns = columns_in(ranks.agreed()[0])
    assert columns is not None
    for rank, header in enumerate(ranks.headers):
        grid_in(header).require_axes(columns, f"the cloud that rank {rank} is to receive")

    table = VoxelTable.empty(columns, ranks.device if sent is None else sent.cells.device)
    for rank, header in enumerate(ranks.headers):
        if header["holds"] != Holds.POINTS:
            continue
        if rank == ranks.rank and sent is not None:
            for tensor in (sent.cells, sent.counts, sent.words, sent.sums):
                ranks.send(tensor)
            continue
        voxels, words = header["sums_shape"]
        received = VoxelSums(
            columns,
            ranks.receive(rank, (voxels, columns.dimensions), torch.int64),
            ranks.receive(rank, (voxels,), torch.int64),
            ranks.receive(rank, (words,), torch.int64),
            ranks.receive(rank, (voxels, words), torch.int32),
        )
        table = table.plus_sums(received).written()
    return table
