"""The operators that take an index, made to refuse a negative entry, as other libraries do.

The public operators leave such an entry's row out. An eager call takes a `_strict_*` operator,
which refuses the entry at no cost. A graph cannot hold those operators, so in a graph the entry is
moved past the last group, where every operator refuses it. An assertion would not do: TorchScript
drops assertions, and so does Inductor in torch 2.8.
"""

import torch
from torch import Tensor

from torch_reduce._transforms.graphs import may_be_recorded


@torch.jit.unused
def is_eager(index: Tensor) -> bool:
    """Whether the call is eager: not compiled, traced, on fake tensors or under torch.func."""
    return not (
        may_be_recorded()
        or type(index) is not Tensor
        or torch._C._are_functorch_transforms_active()
    )


@torch.jit.unused
def _takes_strict_operator(x: Tensor, index: Tensor) -> bool:
    """A tensor subclass may have rules for the public operators alone."""
    return is_eager(index) and type(x) in (Tensor, torch.nn.Parameter)


def negatives_past_end(index: Tensor, size: int) -> Tensor:
    return torch.threshold(index, -1, size)


# TorchScript skips a branch only if `is_scripting()` is its whole condition.
# ruff: noqa: SIM102


def scatter(
    x: Tensor,
    index: Tensor,
    size: int,
    reduce: str,
    dtype: torch.dtype | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    if not torch.jit.is_scripting():
        if weights is None and _takes_strict_operator(x, index):
            return torch.ops.reduce._strict_scatter(x, index, size, reduce, dtype)
    index = negatives_past_end(index, size)
    return torch.ops.reduce.scatter(x, index, size, reduce, 0, dtype, None, weights)


def gather(x: Tensor, index: Tensor) -> Tensor:
    if not torch.jit.is_scripting():
        if _takes_strict_operator(x, index):
            return torch.ops.reduce._strict_gather(x, index)
    return torch.ops.reduce.gather(x, negatives_past_end(index, x.size(0)))


def group_extreme(
    x: Tensor, entries: Tensor, is_ptr: bool, size: int, reduce: str, is_strict: bool
) -> tuple[Tensor, Tensor, bool]:
    """The values and rows of `group_min` or `group_max`, and a flag.

    The flag is true if an empty group's row is `x.size(0)`, and false if that row is -1.
    """
    index: Tensor | None = None if is_ptr else entries
    ptr: Tensor | None = entries if is_ptr else None
    if not torch.jit.is_scripting():
        if is_strict and _takes_strict_operator(x, entries):
            values, rows = torch.ops.reduce._strict_group_extreme(x, index, size, ptr, reduce)
            return values, rows, True
    if is_strict and index is not None:
        index = negatives_past_end(index, size)
    if reduce == "min":
        values, rows = torch.ops.reduce.group_min(x, index, size, ptr)
    else:
        values, rows = torch.ops.reduce.group_max(x, index, size, ptr)
    return values, rows, False


def group_softmax(x: Tensor, index: Tensor, size: int) -> Tensor:
    if not torch.jit.is_scripting():
        if _takes_strict_operator(x, index):
            return torch.ops.reduce._strict_group_softmax(x, index, size)
    return torch.ops.reduce.group_softmax(x, negatives_past_end(index, size), size)
