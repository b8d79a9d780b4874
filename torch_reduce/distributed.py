"""Results over every rank's shard, on every rank, with the bits of one call on all the data.

Each takes one integer `all_reduce`. Neither is differentiable.
"""

import torch
import torch.distributed
from torch import Tensor

from torch_reduce import ops
from torch_reduce._arguments import check_tensor
from torch_reduce.accumulator import Accumulator


def _over_ranks(points: Tensor, group: "torch.distributed.ProcessGroup | None") -> Accumulator:
    accumulator = Accumulator()
    accumulator.update(points)
    accumulator.all_reduce(group)
    return accumulator


def sum(x: Tensor, group: "torch.distributed.ProcessGroup | None" = None) -> Tensor:
    """The sum of all elements of all shards, which may have any shapes."""
    check_tensor("x", x)
    if x.is_floating_point():
        return _over_ranks(x.reshape(-1), group).sum()
    total = ops.sum(x)
    torch.distributed.all_reduce(total, group=group)
    return total


def mean(points: Tensor, group: "torch.distributed.ProcessGroup | None" = None) -> Tensor:
    """The centroid of `[..., N, C]` shards. Only N may differ between ranks, and it may be 0."""
    return _over_ranks(points, group).mean()
