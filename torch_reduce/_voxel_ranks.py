"""Merges the voxels of all ranks. They broadcast in turn, so none holds all shards at once."""

import json
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_reduce._voxel_state import columns_in, grid_in, header_of
from torch_reduce._voxel_sums import VoxelSums
from torch_reduce._voxel_table import Grid, VoxelTable


class _Ranks:
    def __init__(self, group: "dist.ProcessGroup | None", table: VoxelTable | None) -> None:
        self.group = group
        self.count, self.own = dist.get_world_size(group), dist.get_rank(group)
        self.device = torch.device("cpu")
        if dist.get_backend(group).endswith("nccl"):
            is_on_card = table is not None and table.device.type == "cuda"
            self.device = table.device if table and is_on_card else torch.device("cuda")

    def receive(self, rank: int, own: Tensor | None, *shape: int) -> Tensor:
        """That rank's `own`, which is int64 of this shape."""
        if rank == self.own and own is not None:
            message = own.to(self.device).contiguous()
        else:
            message = torch.empty(shape, dtype=torch.int64, device=self.device)
        dist.broadcast(message, group=self.group, group_src=rank)
        return message

    def headers(self, own: dict[str, Any]) -> list[dict[str, Any]]:
        """torch's all_gather_object would need NumPy, and unpickle what other ranks send."""
        text = torch.tensor(list(json.dumps(own).encode()), device="cpu")
        headers = []
        for rank in range(self.count):
            length = int(self.receive(rank, text.new_tensor([len(text)]), 1))
            headers.append(json.loads(bytes(self.receive(rank, text, length).tolist())))
        return headers


def merged(
    grid: Grid, table: VoxelTable | None, group: "dist.ProcessGroup | None"
) -> VoxelTable | None:
    if dist.get_rank(group) < 0:  # As with torch's collectives, a rank outside does nothing.
        return table
    ranks = _Ranks(group, table)
    own = None if table is None else table.contents().carried()
    header = header_of(grid, None if table is None else table.columns, own.words if own else [])
    headers = ranks.headers(header | {"voxels": len(own.cells) if own else 0})

    # Every rank sees every header, so all of them raise or none does.
    total = None
    for rank, header in enumerate(headers):
        grid.require_same(grid_in(header), f"rank {rank}")
        if (columns := columns_in(header)) is not None:
            total = total or VoxelTable(columns, ranks.device if table is None else table.device)
            total.columns.require_same(columns, f"rank {rank}")
    for rank, header in enumerate(headers):
        if total is not None and header["voxels"] > 0:
            voxels, words = header["voxels"], header["words"]
            cells = ranks.receive(rank, own.cells if own else None, voxels, header["dimensions"])
            sums = ranks.receive(rank, own.sums if own else None, voxels, 1 + len(words))
            total.add_sums(VoxelSums(cells, words, sums))
    return total
