"""Checks of what an index holds, and the sizes that follow from it.

The operators leave out a row whose entry is negative, where these functions must fail. If the
entries cannot be read without a wait, a bad one is moved past the last group, for the operator to
refuse. An assertion would not do: TorchScript drops it, and so does Inductor in torch 2.8.
"""

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

# From here on, a check that only reads the index saves more than its second launch costs.
LONG_INDEX = 2**21


def _is_plain(entries: Tensor) -> bool:
    """Not fake, traced or under vmap."""
    return (
        not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and not is_in_torch_dispatch_mode()
        and type(entries) is Tensor
        and torch.func.debug_unwrap(entries, recurse=False) is entries
    )


def can_read(entries: Tensor) -> bool:
    if torch.jit.is_scripting():
        return entries.is_cpu
    return entries.is_cpu and _is_plain(entries)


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


def _asserts_on_device(index: Tensor, size: int) -> bool:
    """Whether it queued the operators' check of `order`, which refuses negative entries too.

    That call has no result, so only eager mode would keep it.
    """
    if not _is_plain(index) or index.numel() < LONG_INDEX or not index.is_contiguous():
        return False
    torch.ops.reduce.segment(index.new_empty((size, 0)), index.new_zeros(1), "sum", index.view(-1))
    return True


def checked_index(index: Tensor, size: int | None, limit: str) -> tuple[int, bool]:
    """The number of groups, and whether every entry is known to name one of them."""
    if size is None:
        if torch.compiler.is_compiling():
            return largest_size(index.long() + 1), False
        return _highest(index) + 1, True
    if not can_read(index):
        if torch.jit.is_scripting():
            return size, False
        return size, _asserts_on_device(index, size)
    highest = _highest(index)
    if highest >= size:
        raise RuntimeError(f"index must be below {limit}, {size}, but holds {highest}")
    return size, True


def negatives_past_end(index: Tensor, size: int) -> Tensor:
    return torch.threshold(index, -1, size)


def is_outside(entries: Tensor, size: int) -> Tensor:
    return (entries < 0) | (entries >= size)


def has_bad_offset(indptr: Tensor, rows: int) -> Tensor:
    """Whether any list of `[B, G + 1]` offsets falls or leaves 0..rows. It raises if it can."""
    falls = indptr[:, 1:] < indptr[:, :-1]
    is_bad = falls.any() | is_outside(indptr, rows + 1).any()
    if can_read(indptr) and bool(is_bad):
        raise RuntimeError(f"indptr must not decrease, and must lie in 0..{rows}")
    return is_bad
