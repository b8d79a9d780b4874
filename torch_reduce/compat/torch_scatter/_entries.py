"""Checks of what an index holds, and the sizes that follow from it."""

import torch
from torch import Tensor

from torch_reduce.compat._strict import is_eager


def can_read(entries: Tensor) -> bool:
    """With no wait, and without fixing what a graph would record."""
    if torch.jit.is_scripting():
        return entries.is_cpu
    return entries.is_cpu and is_eager(entries)


def largest_size(sizes: Tensor) -> int:
    """At least 0. It waits for the device, and under a compiler its result is symbolic."""
    largest = torch.nn.functional.pad(sizes.flatten(), (1, 0)).max()
    if torch.jit.is_scripting():
        return int(largest)
    size: int = largest.item()  # type: ignore[assignment]
    if torch.compiler.is_compiling():
        torch._check(size >= 0)
    return size


def _highest(index: Tensor) -> int:
    """Also refuses a negative entry, in the same pass."""
    if index.numel() == 0:
        return -1
    lowest, highest = torch.aminmax(index)
    if int(lowest) < 0:
        raise RuntimeError(f"index must not be negative, but holds {int(lowest)}")
    return int(highest)


def checked_index(index: Tensor, size: int | None) -> tuple[int, bool]:
    """The number of groups, and whether every entry is known to name one of them."""
    if size is None:
        if torch.compiler.is_compiling():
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


def is_outside(entries: Tensor, size: int) -> Tensor:
    return (entries < 0) | (entries >= size)


def has_bad_offset(indptr: Tensor, rows: int) -> Tensor:
    """Whether any list of `[B, G + 1]` offsets falls or leaves 0..rows. It raises if it can."""
    falls = indptr[:, 1:] < indptr[:, :-1]
    is_bad = falls.any() | is_outside(indptr, rows + 1).any()
    if can_read(indptr) and bool(is_bad):
        raise RuntimeError(f"indptr must not decrease, and must lie in 0..{rows}")
    return is_bad
