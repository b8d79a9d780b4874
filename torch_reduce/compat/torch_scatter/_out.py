"""Reads and writes only the part of a large `out` that the index names.

A *window* has one slot for each row, so its size does not depend on the data. The slots hold the
rows' groups in sorted order, and a group with several rows repeats. Each row is reduced into the
first slot of its group. Every row then writes that slot's result to `out`, so the writes to one
group are equal, and their order does not matter.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_reduce._transforms.graphs import is_exporting, is_in_make_fx, surely_or_guarded
from torch_reduce.compat._strict import negatives_past_end
from torch_reduce.compat.torch_scatter._entries import checked_index
from torch_reduce.compat.torch_scatter._grouping import (
    Grouping,
    Layout,
    along_rows,
    as_result,
    as_rows,
    with_row_dims_first,
)
from torch_reduce.compat.torch_scatter._rows import has_tangent, may_be_differentiated


class Window(NamedTuple):
    slots: Tensor  # each slot's group
    order: Tensor  # the row whose entry each slot holds
    entries: Tensor  # each row's group
    grouping: Grouping  # the rows, grouped into slots


def _can_repeat_writes(src: Tensor, out: Tensor) -> bool:
    """Whether the derivatives of equal writes to one place are known to come out right.

    Forward mode keeps the tangent of any one write, so every write needs the tangent. Backward mode
    gives the gradient to each write, so all but one must be detached. One call cannot serve both.
    A script cannot see tangents, nor can a call under torch.func, and a recorded graph may be
    differentiated in either way later. An export would also lose its ONNX form, which has no
    `searchsorted`.
    """
    if torch.jit.is_scripting():
        return not (may_be_differentiated(src) or may_be_differentiated(out))
    if is_exporting() or is_in_make_fx() or torch._C._are_functorch_transforms_active():
        return False
    return not (has_tangent(src) or has_tangent(out))


def _repays_sort(out: Tensor, grouping: Grouping) -> bool:
    """Whether most groups are empty, and reducing them would cost more than sorting the rows.

    Sorting a row and finding its slot costs about as much as reducing 32 elements of `out`.
    """
    rows = grouping.entries.size(0)
    is_mostly_empty = surely_or_guarded(grouping.num_groups > 2 * rows)
    return is_mostly_empty and surely_or_guarded(out.numel() > 32 * rows)


def _checked_entries(grouping: Grouping) -> Tensor:
    """The entries, with none that torch's indexing would count from the end."""
    entries, size = grouping.entries, grouping.num_groups
    if grouping.is_unchecked and not checked_index(entries, size)[1]:
        entries = negatives_past_end(entries, size)
    if torch.compiler.is_compiling():
        # Our operator refuses a bad entry with a clear error, before compiled indexing meets it.
        entries = entries + torch.ops.reduce.gather(entries.new_zeros(1).expand(size), entries)
    return entries


def window_on(out: Tensor | None, src: Tensor, grouping: Grouping) -> Window | None:
    """The window for a grouping by index, or None if the reduction should take all of `out`."""
    if out is None or not _can_repeat_writes(src, out) or not _repays_sort(out, grouping):
        return None
    entries = _checked_entries(grouping).contiguous()
    slots, order = entries.sort()
    first_slots, rows = torch.searchsorted(slots, entries), entries.size(0)
    layout, results, members = grouping.layout, grouping.num_results, grouping.num_members
    into_slots = Grouping(layout, first_slots, False, rows, results, members, False)
    return Window(slots, order, entries, into_slots)


def _coordinates(groups: Tensor, table: Tensor, layout: Layout) -> list[Tensor]:
    """The place of each of `groups` along each row dimension, which must lead in `table`."""
    coordinates: list[Tensor] = []
    for d in range(len(layout.row_dims) - 1, 0, -1):
        coordinates.insert(0, groups % table.size(d))
        groups = groups // table.size(d)
    coordinates.insert(0, groups)
    return coordinates


def start_in(out: Tensor, grouping: Grouping, window: Window | None) -> Tensor:
    """What `out` holds, with a row for each slot of the window, or else for each group."""
    if window is None:
        return as_rows(out, grouping.layout)
    table = with_row_dims_first(out, grouping.layout)
    if len(grouping.layout.row_dims) == 1:
        return table.index_select(0, window.slots)
    return torch.ops.aten.index(table, _coordinates(window.slots, table, grouping.layout))


def store_in(out: Tensor, results: Tensor, grouping: Grouping, window: Window | None) -> Tensor:
    """Writes `results`, which has the rows that `start_in` gives, and returns `out`."""
    if window is None:
        return out.copy_(as_result(results, grouping))
    first_slots = window.grouping.entries
    written = results.index_select(0, first_slots)
    if may_be_differentiated(written):
        rows = torch.arange(first_slots.size(0), device=out.device)
        is_first = along_rows(window.order.index_select(0, first_slots) == rows, written)
        written = torch.where(is_first, written, written.detach())
    table = with_row_dims_first(out, grouping.layout)
    if len(grouping.layout.row_dims) == 1:
        table.index_copy_(0, window.entries.long(), written)
    else:
        torch.ops.aten.index_put_(
            table, _coordinates(window.entries, table, grouping.layout), written
        )
    return out
