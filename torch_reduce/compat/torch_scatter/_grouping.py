"""Turns any `dim` and any layout of index into the rows and the 1-D list that the operators take.

The dimensions along which the index varies, `dim` among them, are the row dimensions, and are
flattened into rows. The other dimensions become columns. So an index that is only expanded costs as
little as a 1-D index.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_reduce._transforms.graphs import largest_size, stays_expanded, surely
from torch_reduce.compat.torch_scatter._checks import (
    check_arguments,
    check_out,
    checked_dim_size,
    counted_from_left,
    last_dim,
)
from torch_reduce.compat.torch_scatter._entries import (
    assert_on_device,
    checked_index,
    is_outside,
    zero_if_good,
)
from torch_reduce.compat.torch_scatter.utils import aligned


class Layout(NamedTuple):
    dim: int
    row_dims: list[int]
    before: list[int]  # the sizes of the row dimensions on each side of dim
    after: list[int]


class Grouping(NamedTuple):
    layout: Layout
    entries: Tensor  # each row's group or, if is_ptr, the groups' offsets
    is_ptr: bool
    num_groups: int  # over all row dimensions
    num_results: int  # the groups along dim
    num_members: int  # the members along dim
    is_unchecked: bool  # whether `entries` is an index whose negative entries must still be refused


def _product(sizes: list[int]) -> int:
    product = 1
    for size in sizes:
        product *= size
    return product


def with_row_dims_first(tensor: Tensor, layout: Layout) -> Tensor:
    rank = len(layout.row_dims)
    if rank == 1:
        return tensor if layout.dim == 0 else tensor.movedim(layout.dim, 0)
    return tensor.movedim(layout.row_dims, list(range(rank)))


def as_rows(tensor: Tensor, layout: Layout) -> Tensor:
    rank, moved = len(layout.row_dims), with_row_dims_first(tensor, layout)
    return moved if rank == 1 else moved.flatten(0, rank - 1)


def _from_rows(rows: Tensor, layout: Layout, size: int) -> Tensor:
    """Undoes `as_rows` for a tensor with `size` along `dim`. The result is contiguous."""
    rank = len(layout.row_dims)
    if rank == 1:
        return rows if layout.dim == 0 else rows.movedim(0, layout.dim).contiguous()
    shape = layout.before + [size] + layout.after  # noqa: RUF005 (TorchScript has no *)
    return rows.unflatten(0, shape).movedim(list(range(rank)), layout.row_dims).contiguous()


def as_result(groups: Tensor, grouping: Grouping) -> Tensor:
    return _from_rows(groups, grouping.layout, grouping.num_results)


def as_members(rows: Tensor, grouping: Grouping) -> Tensor:
    return _from_rows(rows, grouping.layout, grouping.num_members)


def with_row_for_each_group(grouping: Grouping) -> Grouping:
    """A grouping by index, extended by one more row for each group, in the groups' order."""
    layout, entries, is_ptr, num_groups, num_results, num_members, is_unchecked = grouping
    entries = torch.cat([entries, torch.arange(num_groups, device=entries.device)])
    return Grouping(layout, entries, is_ptr, num_groups, num_results, num_members, is_unchecked)


def along_rows(values: Tensor, rows: Tensor) -> Tensor:
    """`values`, which has one entry for each row, in a shape that broadcasts to `rows`."""
    for _ in range(rows.dim() - 1):
        values = values.unsqueeze(-1)
    return values


def positions_along_dim(rows: Tensor, grouping: Grouping, groups: Tensor | None) -> Tensor:
    """Turns the row numbers of each group's arg-extremes into positions along `dim`.

    The row number past the last row, which marks an empty group, becomes the position past the last
    position. `groups` names the group of each entry of `rows`; without it, `rows` has all groups.
    """
    layout, members = grouping.layout, grouping.num_members
    if len(layout.row_dims) == 1:
        return rows
    inner = _product(layout.after)
    is_past_end = rows == _product(layout.before) * members * inner
    # A remainder by `members` would be simpler, but a graph may later be given no members.
    if groups is None:
        groups = torch.arange(grouping.num_groups, device=rows.device)
    starts = groups // (grouping.num_results * inner) * members
    return (rows // inner - along_rows(starts, rows)).masked_fill_(is_past_end, members)


def _has_wide_batches(src: Tensor, dim: int) -> bool:
    """Whether the dimensions before `dim` should be row dimensions even if the index repeats.

    With wide rows, an index entry for each row of each batch costs less than the copies of `src`
    and of the result that moving `dim` to the front would need.
    """
    if dim == 0:
        return False
    columns = _product(list(src.shape[dim + 1 :]))
    # Comparing a symbolic width would narrow the sizes that an exported graph takes.
    return isinstance(columns, int) and columns >= 16


def _varying_part(
    src: Tensor, name: str, index: Tensor, dim: int, keeps_batches: bool
) -> tuple[Tensor, Layout]:
    """`index` with only its row dimensions, and their layout.

    With `keeps_batches`, every dimension before `dim` whose size is not 1 is a row dimension.
    """
    layout = Layout(dim, [dim], [], [])
    if index.dim() == 1 and not keeps_batches:
        return index, layout
    trusts_strides = torch.jit.is_scripting() or stays_expanded(index)
    part = aligned(index, src.dim(), dim)
    for d in range(src.dim() - 1, -1, -1):
        if d == dim:
            continue
        size = src.size(d)
        if part.size(d) != size and part.size(d) != 1:
            raise RuntimeError(
                f"{name} of shape {list(index.shape)} does not broadcast to src of shape "
                f"{list(src.shape)} in dimension {d}"
            )
        is_expanded = trusts_strides and surely(part.stride(d) == 0) and size > 0
        repeats = is_expanded or surely(part.size(d) == 1)
        if repeats and (d > dim or not keeps_batches or surely(size == 1)):
            part = part.select(d, 0) if is_expanded else part.squeeze(d)
        elif d > dim:
            layout.row_dims.insert(1, d)
            layout.after.insert(0, size)
        else:
            part = part.expand([-1] * d + [size] + [-1] * (part.dim() - d - 1))
            layout.row_dims.insert(0, d)
            layout.before.insert(0, size)
    return part, layout


def _grouping_of_index(index: Tensor, layout: Layout, size: int | None) -> Grouping:
    members, is_list = index.size(len(layout.before)), len(layout.row_dims) == 1
    is_checked = False
    # In eager mode the operator checks a 1-D index as it runs. Under TorchScript the check is made
    # here, since the operator's message would be less clear.
    if size is None or not is_list or torch.jit.is_scripting():
        size, is_checked = checked_index(index, size)
    if is_list:
        return Grouping(layout, index, False, size, size, members, not is_checked)
    outer, inner = _product(layout.before), _product(layout.after)
    total = outer * size * inner
    index = index.reshape(outer, members, inner)
    starts = torch.arange(outer, device=index.device).view(outer, 1, 1) * (size * inner)
    entries = torch.add(starts + torch.arange(inner, device=index.device), index, alpha=inner)
    # An entry that is out of range could name a group of another batch or column. If nothing has
    # refused such an entry yet, moving it past the last group makes the operator refuse it.
    if not is_checked and not assert_on_device(index, size):
        entries = entries.masked_fill_(is_outside(index, size), total)
    return Grouping(layout, entries.flatten(), False, total, size, members, False)


def _grouping_of_offsets(indptr: Tensor, layout: Layout, members: int) -> Grouping:
    """Turns a batch of offsets into an index. A row outside the offsets gets the entry -1."""
    batches, size = _product(layout.before), indptr.size(-1) - 1
    total = batches * size
    indptr = indptr.reshape(batches, size + 1).contiguous()
    positions = torch.arange(members, device=indptr.device).repeat(batches, 1)
    group_in_batch = torch.searchsorted(indptr, positions, right=True) - 1
    starts = torch.arange(batches, device=indptr.device).unsqueeze(1) * size
    starts = starts + zero_if_good(indptr, members)
    entries = (starts + group_in_batch).masked_fill_(is_outside(group_in_batch, size), -1)
    return Grouping(layout, entries.flatten(), False, total, size, members, False)


def _checked_offsets(src: Tensor, indptr: Tensor, out: Tensor | None) -> tuple[Tensor, Layout]:
    check_arguments(src, "indptr", indptr, out)
    dim = last_dim("indptr", indptr)
    indptr, layout = _varying_part(src, "indptr", indptr, dim, keeps_batches=False)
    if indptr.size(-1) == 0:  # An empty `indptr` means no groups, as a single offset does.
        indptr = torch.nn.functional.pad(indptr, (1, 0))
    return indptr, layout


def by_index(
    src: Tensor, index: Tensor, dim: int | None, out: Tensor | None, dim_size: int | None
) -> Grouping:
    """The grouping that reduces `src` along `dim`, or else along the last dimension of `index`."""
    check_arguments(src, "index", index, out)
    dim = last_dim("index", index) if dim is None else counted_from_left(dim, src)
    index, layout = _varying_part(src, "index", index, dim, _has_wide_batches(src, dim))
    place, members = len(layout.before), src.size(dim)
    if index.size(place) != members:
        if index.size(place) != 1:
            raise RuntimeError(
                f"index must have {members} entries along dimension {dim}, as src of shape "
                f"{list(src.shape)} has, but has {index.size(place)}"
            )
        index = index.expand(layout.before + [members] + layout.after)  # noqa: RUF005
    if out is not None:
        check_out(out, src, dim)
        return _grouping_of_index(index, layout, out.size(dim))
    if dim_size is not None:
        dim_size = checked_dim_size(dim_size)
    return _grouping_of_index(index, layout, dim_size)


def by_indptr(src: Tensor, indptr: Tensor, out: Tensor | None) -> Grouping:
    """The grouping that reduces `src` along the last dimension of `indptr`."""
    indptr, layout = _checked_offsets(src, indptr, out)
    size, members = indptr.size(-1) - 1, src.size(layout.dim)
    check_out(out, src, layout.dim, size)
    if indptr.dim() == 1:
        return Grouping(layout, indptr, True, size, size, members, False)
    return _grouping_of_offsets(indptr, layout, members)


def from_index(src: Tensor, index: Tensor, out: Tensor | None) -> Grouping:
    """The grouping that gathers by `index` from `src`, which holds the groups."""
    check_arguments(src, "index", index, out)
    dim = last_dim("index", index)
    check_out(out, src, dim, index.size(dim))
    index, layout = _varying_part(src, "index", index, dim, _has_wide_batches(src, dim))
    return _grouping_of_index(index, layout, src.size(dim))


def from_indptr(src: Tensor, indptr: Tensor, out: Tensor | None) -> Grouping:
    """The grouping that gathers by `indptr` from `src`, which holds the groups.

    Without `out`, the result's size is read from `indptr`, which waits for the device.
    """
    indptr, layout = _checked_offsets(src, indptr, out)
    size = src.size(layout.dim)
    if indptr.size(-1) != size + 1:
        raise RuntimeError(
            f"indptr must have {size + 1} offsets for the {size} groups of src, but has "
            f"{indptr.size(-1)}"
        )
    check_out(out, src, layout.dim)
    if out is not None:
        return _grouping_of_offsets(indptr, layout, out.size(layout.dim))
    return _grouping_of_offsets(indptr, layout, largest_size(indptr.select(-1, -1)))
