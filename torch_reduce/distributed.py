"""Sums and means of data that is sharded over the ranks of a process group.

Every rank gets the result, with the same bits as one call on all the data. An empty shard adds
nothing, whatever its shape and dtype. If the other shards disagree, or any rank has a bad argument,
every rank raises ValueError. Neither function is differentiable.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torch_reduce import ops
from torch_reduce._arguments import check_tensor
from torch_reduce._streaming.column_sums import ColumnSums, over_ranks, shard_of
from torch_reduce._streaming.ranks import Group, Holds, Ranks, Shard, exchange


def sum(x: Tensor, group: Group = None) -> Tensor:
    """The sum of all elements of all shards.

    The shards may have any shapes. Either all of them hold floats, or none does.
    """

    def take_shard() -> Shard[ColumnSums | None]:
        check_tensor("x", x)
        if x.is_floating_point():
            return replace(shard_of(ColumnSums.of(x.reshape(-1))), layout="floats")
        holds = Holds.POINTS if x.numel() else Holds.EMPTY_SHAPE
        return Shard(None, holds, x.device, "integers", {"total": ops.sum(x).item()})

    def combine(ranks: Ranks, sums: ColumnSums | None) -> Tensor:
        headers = ranks.agreed()
        if headers[0]["layout"] == "floats":
            return over_ranks(ranks, headers, sums, x.device).rounded("sum")
        return ops.sum(torch.tensor([header["total"] for header in headers], device=x.device))

    return exchange("distributed.sum", group, take_shard, combine, x)


def mean(points: Tensor, group: Group = None) -> Tensor:
    """The centroid of `[..., N, C]` shards, which may differ in N and in type."""

    def combine(ranks: Ranks, sums: ColumnSums | None) -> Tensor:
        return over_ranks(ranks, ranks.agreed(), sums, points.device).rounded("mean")

    return exchange(
        "distributed.mean", group, lambda: shard_of(ColumnSums.of(points)), combine, points
    )
