"""The operators on groups of rows.

All of these functions compile with TorchScript, so none has keyword-only parameters.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_reduce._arguments import check_groups, check_optional_tensor, check_tensor
from torch_reduce._transforms.graphs import largest_size, may_be_recorded
from torch_reduce._transforms.tracing import keep_traced
from torch_reduce.ops import Covariance


class Groups(NamedTuple):
    order: Tensor
    ptr: Tensor


class Extreme(NamedTuple):
    values: Tensor
    indices: Tensor


def count_groups(index: Tensor, num_groups: int | None) -> int:
    """`num_groups` if it is given, or else the largest entry of `index` plus one.

    Under torch.jit.trace the result may be a tensor.
    """
    if num_groups is not None:
        if isinstance(num_groups, Tensor) and not torch.jit.is_tracing():
            return num_groups.item()  # Unlike `int`, this lets a graph keep the number symbolic.
        return num_groups
    # The operator will refuse this dtype with a clear message, so any count will do. For some such
    # dtypes `index.max()` would fail first.
    if index.dtype != torch.int32 and index.dtype != torch.int64:
        return 0
    if not torch.jit.is_scripting() and may_be_recorded():
        return largest_size(index.long() + 1)
    return 0 if index.numel() == 0 else max(int(index.max()) + 1, 0)


def _count_groups_if_indexed(index: Tensor | None, num_groups: int | None) -> int | None:
    return num_groups if index is None else count_groups(index, num_groups)


def gather(x: Tensor, index: Tensor, fill: float | int = 0) -> Tensor:
    """`x[index]` along the first dimension, for an `index` of any shape.

    A negative entry gives `fill`. The gradient of `x` is an exact sum, rounded once.
    """
    if not torch.jit.is_scripting():
        check_tensor("x", x)
        check_tensor("index", index)
    return torch.ops.reduce.gather(x, index, fill)


def group(index: Tensor, num_groups: int | None = None) -> Groups:
    """Sorts the rows by `index` once, for many calls to `segment`. Arguments are as in `scatter`.

    Returns:
        order: all N row numbers, by group and then by row number. Rows with a negative entry
            come last, past `ptr[-1]`.
        ptr: G + 1 offsets into `order`.
    """
    if not torch.jit.is_scripting():
        check_tensor("index", index)
    num_groups = count_groups(index, num_groups)
    order, ptr = torch.ops.reduce.group(index, num_groups)
    if isinstance(num_groups, Tensor):
        keep_traced(ptr, "num_groups", num_groups)
    return Groups(order, ptr)


def segment(
    x: Tensor,
    ptr: Tensor,
    reduce: str = "mean",
    order: Tensor | None = None,
    fill: float | int = 0,
    dtype: torch.dtype | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Reduces rows `ptr[g]:ptr[g + 1]` for each group g: `[N, ...]` to `[G, ...]`.

    Args:
        x: the rows.
        ptr: G + 1 offsets that do not decrease.
        reduce: "sum", "mean", "min" or "max". Integers and bool also take "mode": the most
            frequent value, and the smallest of equally frequent values. "add", "amin" and "amax"
            are other names for "sum", "min" and "max".
        order: M row numbers; the rows `x[order]` are reduced, without making that copy.
        fill: the result of a group with no row, and of a mean whose weights add up to zero.
        dtype: the result's type.
        weights: for a sum or mean. It has the shape of the rows that are reduced, `x` or
            `x[order]`, but any dimension after the first may be 1, and trailing dimensions may be
            missing.
    """
    if not torch.jit.is_scripting():
        check_tensor("x", x)
        check_tensor("ptr", ptr)
        check_optional_tensor("order", order)
        check_optional_tensor("weights", weights)
    return torch.ops.reduce.segment(x, ptr, reduce, order, fill, dtype, weights)


def scatter(
    x: Tensor,
    index: Tensor,
    num_groups: int | None = None,
    reduce: str = "mean",
    fill: float | int = 0,
    dtype: torch.dtype | None = None,
    order: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Reduces the rows that share an entry of `index`; a negative entry leaves its row out.

    `index` has an entry for each row of `x`, or of `x[order]`, so one round of message passing is
    `scatter(x, target, n, "sum", order=source, weights=w)`. Where `index` is negative, `order` may
    hold any number. `num_groups` defaults to the largest entry of `index` plus one, and finding
    that entry waits for the device. Other arguments are as in `segment`.
    """
    if not torch.jit.is_scripting():
        check_tensor("x", x)
        check_tensor("index", index)
        check_optional_tensor("order", order)
        check_optional_tensor("weights", weights)
    num_groups = count_groups(index, num_groups)
    result = torch.ops.reduce.scatter(x, index, num_groups, reduce, fill, dtype, order, weights)
    if isinstance(num_groups, Tensor):
        keep_traced(result, "num_groups", num_groups)
    return result


def group_min(
    x: Tensor,
    index: Tensor | None = None,
    num_groups: int | None = None,
    ptr: Tensor | None = None,
    order: Tensor | None = None,
    fill: float | int = 0,
) -> Extreme:
    """Each group's minimum in each column, and the row that holds it.

    Give the groups either by `index` and `num_groups`, as in `scatter`, or by `ptr`, as in
    `segment`.

    Returns:
        values: `[G, ...]`, with `fill` for an empty group.
        indices: the lowest row of `x` that holds each value, even with `order`, or -1 for an
            empty group. That row alone gets the gradient.
    """
    if not torch.jit.is_scripting():
        check_groups(x, index, ptr, order)
    num_groups = _count_groups_if_indexed(index, num_groups)
    values, indices = torch.ops.reduce.group_min(x, index, num_groups, ptr, order, fill)
    if isinstance(num_groups, Tensor):
        keep_traced(values, "num_groups", num_groups)
    return Extreme(values, indices)


def group_max(
    x: Tensor,
    index: Tensor | None = None,
    num_groups: int | None = None,
    ptr: Tensor | None = None,
    order: Tensor | None = None,
    fill: float | int = 0,
) -> Extreme:
    """Each group's maximum in each column, and the row that holds it, as in `group_min`."""
    if not torch.jit.is_scripting():
        check_groups(x, index, ptr, order)
    num_groups = _count_groups_if_indexed(index, num_groups)
    values, indices = torch.ops.reduce.group_max(x, index, num_groups, ptr, order, fill)
    if isinstance(num_groups, Tensor):
        keep_traced(values, "num_groups", num_groups)
    return Extreme(values, indices)


def group_softmax(
    x: Tensor,
    index: Tensor | None = None,
    num_groups: int | None = None,
    ptr: Tensor | None = None,
) -> Tensor:
    """The softmax over each group's rows, in each column. Rows of no group give 0.

    The result has the shape and type of `x`. Its bits are the same on every device and in any
    order of the rows, but it is not correctly rounded. Arguments are as in `group_min`.
    """
    if not torch.jit.is_scripting():
        check_groups(x, index, ptr)
    num_groups = _count_groups_if_indexed(index, num_groups)
    shares = torch.ops.reduce.group_softmax(x, index, num_groups, ptr)
    if isinstance(num_groups, Tensor):
        keep_traced(shares, "num_groups", num_groups)
    return shares


def group_covariance(
    x: Tensor,
    index: Tensor | None = None,
    num_groups: int | None = None,
    ptr: Tensor | None = None,
    order: Tensor | None = None,
    weights: Tensor | None = None,
    correction: int = 1,
    fill: float | int | None = None,
    dtype: torch.dtype | None = None,
) -> Covariance:
    """`covariance` of each group's rows: `[N, C]` to a mean `[G, C]` and a matrix `[G, C, C]`.

    For neighbourhoods, pass the neighbours' row numbers as `order`, which copies no point.
    `weights` has an entry for each row of `x`, or of `x[order]`. The groups are given as in
    `group_min`.
    """
    if not torch.jit.is_scripting():
        check_groups(x, index, ptr, order)
        check_optional_tensor("weights", weights)
    num_groups = _count_groups_if_indexed(index, num_groups)
    means, matrices = torch.ops.reduce.group_covariance(
        x, index, num_groups, ptr, order, weights, correction, fill, dtype
    )
    if isinstance(num_groups, Tensor):
        keep_traced(means, "num_groups", num_groups)
    if isinstance(correction, Tensor):
        keep_traced(means, "correction", correction)
    return Covariance(means, matrices)
