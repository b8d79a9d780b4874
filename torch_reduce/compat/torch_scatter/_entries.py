"""Checks of what an index holds, and the sizes that follow from it."""

import torch
from torch import Tensor

from torch_reduce._transforms.graphs import largest_size, may_be_recorded
from torch_reduce.compat._strict import gather, is_eager


def can_read(entries: Tensor) -> bool:
    """Whether Python may read `entries`: no wait for a GPU, and no graph to record the values."""
    if torch.jit.is_scripting():
        return entries.is_cpu
    return entries.is_cpu and is_eager(entries)


def _highest(index: Tensor) -> int:
    """The largest entry, or -1 for an empty index. The same pass refuses a negative entry."""
    if index.numel() == 0:
        return -1
    lowest, highest = torch.aminmax(index)
    if int(lowest) < 0:
        raise RuntimeError(f"index must not be negative, but holds {int(lowest)}")
    return int(highest)


def checked_index(index: Tensor, size: int | None) -> tuple[int, bool]:
    """The number of groups, and whether every entry is known to name one of them."""
    if size is None:
        if not torch.jit.is_scripting() and may_be_recorded():
            return largest_size(index.long() + 1), False
        return _highest(index) + 1, True
    if not can_read(index):
        return size, False
    highest = _highest(index)
    if highest >= size:
        raise RuntimeError(
            f"index must be below the size that it indexes, {size}, but holds {highest}"
        )
    return size, True


def assert_on_device(index: Tensor, size: int) -> bool:
    """Has the device refuse any entry outside 0..size - 1, in one pass that only reads `index`.

    Returns False if it cannot, since a graph would drop a check whose result is unused.
    """
    if torch.jit.is_scripting():
        return False
    if not is_eager(index) or index.numel() == 0:
        return False
    gather(index.new_empty(1).expand(size), torch.stack(torch.aminmax(index)))
    return True


def is_outside(entries: Tensor, size: int) -> Tensor:
    return (entries < 0) | (entries >= size)


def zero_if_good(indptr: Tensor, rows: int) -> Tensor:
    """Gives 0, or fails if any row of the `[B, G + 1]` offsets decreases or leaves 0..rows.

    A graph drops a check whose result is unused, so the caller adds this 0 to what it computes.
    """
    falls = indptr[:, 1:] < indptr[:, :-1]
    is_bad = falls.any() | is_outside(indptr, rows + 1).any()
    if can_read(indptr) and bool(is_bad):
        raise RuntimeError(f"indptr must not decrease, and must lie in 0..{rows}")
    return torch.ops.reduce.gather(indptr.new_zeros(1), is_bad.long())
