"""The operators on the rows of a `Grouping`, with torch_scatter's result types."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_reduce.compat import _strict
from torch_reduce.compat.torch_scatter._checks import check_real
from torch_reduce.compat.torch_scatter._entries import checked_index
from torch_reduce.compat.torch_scatter._grouping import Grouping


def _reduced(
    rows: Tensor, grouping: Grouping, reduce: str, dtype: torch.dtype | None = None
) -> Tensor:
    if grouping.is_unchecked:
        return _strict.scatter(rows, grouping.entries, grouping.num_groups, reduce, dtype)
    if grouping.is_ptr:
        return torch.ops.reduce.segment(rows, grouping.entries, reduce, None, 0, dtype)
    return torch.ops.reduce.scatter(rows, grouping.entries, grouping.num_groups, reduce, 0, dtype)


def reduced(rows: Tensor, grouping: Grouping, reduce: str) -> Tensor:
    """As `scatter` or `segment`, which do not take complex rows. Integers have int64 sums."""
    if rows.is_complex():
        return torch.view_as_complex(
            _reduced(torch.view_as_real(rows.resolve_conj()), grouping, reduce)
        )
    return _reduced(rows, grouping, reduce)


def gathered(groups: Tensor, grouping: Grouping) -> Tensor:
    check_real(groups)
    if grouping.is_unchecked:
        return _strict.gather(groups, grouping.entries)
    return torch.ops.reduce.gather(groups, grouping.entries)


def shares(rows: Tensor, grouping: Grouping) -> Tensor:
    """The softmax over each group of an index."""
    if grouping.is_unchecked:
        return _strict.group_softmax(rows, grouping.entries, grouping.num_groups)
    return torch.ops.reduce.group_softmax(rows, grouping.entries, grouping.num_groups)


def along_rows(values: Tensor, rows: Tensor) -> Tensor:
    """One value for each row, in a shape that broadcasts to `rows`."""
    return values.view([values.size(0)] + [1] * (rows.dim() - 1))


def divisors(rows: Tensor, grouping: Grouping) -> Tensor:
    """Each group's count of rows, or 1 if it has none. They are int64, and broadcast."""
    # Floats have faster kernels than integers, and their sum in float64 is exact.
    ones = torch.ones(1, dtype=torch.float32, device=rows.device).expand(rows.size(0))
    return along_rows(_reduced(ones, grouping, "sum", torch.float64).long().clamp_min(1), rows)


def widened(values: Tensor) -> Tensor:
    """Half types hold neither a large count nor a small epsilon."""
    is_half = values.dtype == torch.float16 or values.dtype == torch.bfloat16
    return values.float() if is_half else values


def products(rows: Tensor, grouping: Grouping, start: Tensor | None) -> Tensor:
    if start is None:
        start = rows.new_ones([grouping.num_groups] + list(rows.shape[1:]))  # noqa: RUF005
    else:
        start = start.clone()  # Its gradient needs it, and the caller overwrites it.
    index = grouping.entries.long()
    if grouping.is_unchecked and not checked_index(index, grouping.num_groups)[1]:
        index = _strict.negatives_past_end(index, grouping.num_groups)
    return start.scatter_reduce(0, along_rows(index, rows).expand_as(rows), rows, "prod")


def _group_end(rows: Tensor, grouping: Grouping, reduce: str) -> tuple[Tensor, Tensor, bool]:
    check_real(rows)
    # Keys that we made ourselves are negative for the rows of no group.
    is_given = len(grouping.layout.row_dims) == 1
    return _strict.group_end(
        rows, grouping.entries, grouping.is_ptr, grouping.num_groups, reduce, is_given
    )


def winners(rows: Tensor, grouping: Grouping, reduce: str) -> tuple[Tensor, Tensor]:
    """Each group's minimum or maximum, and the first row that holds it or `rows.size(0)`."""
    values, found, is_past_end = _group_end(rows, grouping, reduce)
    return values, found if is_past_end else torch.threshold_(found, -1, rows.size(0))


def _may_be_differentiated(rows: Tensor) -> bool:
    if torch.is_grad_enabled() and rows.requires_grad:
        return True
    if torch.jit.is_scripting():
        return False
    # A recorded graph keeps this choice, whatever it is given later.
    is_recorded = torch.jit.is_tracing() or (
        torch.compiler.is_exporting() and torch.is_grad_enabled()
    )
    return is_recorded or forward_ad.unpack_dual(rows).tangent is not None


def ends(rows: Tensor, grouping: Grouping, reduce: str) -> Tensor:
    """The values of `winners`. Only a derivative needs the rows, which take longer to find."""
    if _may_be_differentiated(rows):
        return _group_end(rows, grouping, reduce)[0]
    check_real(rows)
    return _reduced(rows, grouping, reduce)
