"""Joins a batch of lists into one, so that one call to a grouped operator serves every sample.

Each list comes with the batch first. A bad entry stays bad, so the operator still refuses it.
"""

import torch
from torch import Tensor

from torch_reduce import _library  # noqa: F401

# The `form` of a private operator, as in csrc/job/grouping.h.
CLOUDS, PTR, INDEX = range(3)


def starts(lists: Tensor, stride: int) -> Tensor:
    """`b * stride` for each sample b, in a shape that broadcasts to `lists`."""
    numbers = torch.arange(lists.size(0), device=lists.device)
    return numbers.view(lists.size(0), *[1] * (lists.dim() - 1)) * stride


def _joined(lists: Tensor, stride: int, limit: int, otherwise: Tensor | int) -> Tensor:
    lists = lists.long()
    is_good = (lists >= 0) & (lists < limit)
    return torch.where(is_good, lists + starts(lists, stride), otherwise).flatten()


def joined_order(order: Tensor, rows: int) -> Tensor:
    return _joined(order, rows, rows, -1)


def joined_index(index: Tensor, groups: int) -> Tensor:
    return _joined(index, groups, groups, torch.where(index < 0, -1, index.size(0) * groups))


def joined_ptr(ptr: Tensor, members: int) -> Tensor:
    """An index, since offsets cannot skip the rows between one sample's groups and the next's."""
    size, groups = ptr.size(0), ptr.size(1) - 1
    offsets = _joined(ptr, members, members + 1, -1)
    offsets = torch.cat([offsets, offsets.new_full((1,), size * members)])
    numbers = torch.arange(size * groups, dtype=torch.float64, device=ptr.device)
    labels = torch.nn.functional.pad(numbers.view(size, groups) + 1, (0, 1)).flatten()
    # Unlike searchsorted, this checks the offsets. Rows of no group get 0.
    spread: Tensor = torch.ops.reduce._spread(
        labels, PTR, offsets, None, size * members, None, None, None, False, torch.float64
    )
    return spread.long() - 1


def own_rows(numbers: Tensor, rows: int) -> Tensor:
    """Row numbers of the joined batch, as each sample counts them. A -1 stays."""
    return torch.where(numbers < 0, numbers, numbers - starts(numbers, rows))
