"""Joins a batch of lists into one list, so that one call to an operator serves every sample.

A list is an `index`, a `ptr` or an `order`, and comes with its batch dimension first. An invalid
entry stays invalid in the joined list, so the operator still refuses it.
"""

import torch
from torch import Tensor

from torch_reduce import _library  # noqa: F401

# The values of a private operator's `form` argument: GroupLayout in csrc/job/grouping.h.
CLOUDS, PTR, INDEX = range(3)


def starts(lists: Tensor, stride: int) -> Tensor:
    """`b * stride` for each sample b, in a shape that broadcasts to `lists`."""
    numbers = torch.arange(lists.size(0), device=lists.device)
    return numbers.view(lists.size(0), *[1] * (lists.dim() - 1)) * stride


def _joined(lists: Tensor, stride: int, limit: int, otherwise: Tensor | int) -> Tensor:
    """Adds `b * stride` to sample b's entries. An entry outside [0, limit) becomes `otherwise`."""
    lists = lists.long()
    is_good = (lists >= 0) & (lists < limit)
    return torch.where(is_good, lists + starts(lists, stride), otherwise).flatten()


def joined_order(order: Tensor, rows: int) -> Tensor:
    return _joined(order, rows, rows, -1)


def joined_index(index: Tensor, groups: int) -> Tensor:
    return _joined(index, groups, groups, torch.where(index < 0, -1, index.size(0) * groups))


def joined_ptr(ptr: Tensor, members: int) -> Tensor:
    """Joins the samples' offsets, and gives the result as an index.

    One list of offsets could not skip the rows that lie between one sample's last group and the
    next sample's first group.
    """
    size, groups = ptr.size(0), ptr.size(1) - 1
    offsets = _joined(ptr, members, members + 1, -1)
    offsets = torch.cat([offsets, offsets.new_full((1,), size * members)])
    numbers = torch.arange(size * groups, dtype=torch.float64, device=ptr.device)
    labels = torch.nn.functional.pad(numbers.view(size, groups) + 1, (0, 1)).flatten()
    # Each row gets its group's number plus one, or 0 if it has no group. Unlike searchsorted,
    # `_spread` also checks the offsets.
    spread: Tensor = torch.ops.reduce._spread(
        labels, PTR, offsets, None, size * members, None, None, None, False, torch.float64
    )
    return spread.long() - 1


def joined_clouds(batches: list[Tensor]) -> list[Tensor]:
    """Renumbers the clouds of some `batch` lists, so that no two samples share a number.

    An entry may be any int64, so it is first replaced with its rank among all the entries.
    """
    entries = torch.cat([batch.long() for batch in batches], 1)
    ranks = torch.searchsorted(entries.flatten().sort().values, entries)
    numbers = torch.where(entries < 0, -1, ranks + starts(entries, entries.numel()))
    return list(numbers.split([batch.size(1) for batch in batches], 1))


def rows_within_sample(numbers: Tensor, rows: int) -> Tensor:
    """Turns row numbers of the joined batch into row numbers within each sample. A -1 stays."""
    return torch.where(numbers < 0, numbers, numbers - starts(numbers, rows))
