"""The reductions in the shape of `src`, and how each one includes the values in `out`.

`start` is always `out` in the layout of rows, with one row for each group or for each slot of a
window.
"""

import torch
from torch import Tensor

from torch_reduce.compat.torch_scatter._entries import can_read
from torch_reduce.compat.torch_scatter._grouping import (
    Grouping,
    as_result,
    as_rows,
    positions_along_dim,
    with_row_for_each_group,
)
from torch_reduce.compat.torch_scatter._out import start_in, store_in, window_on
from torch_reduce.compat.torch_scatter._rows import (
    counts,
    divisors,
    extreme_values,
    extremes_and_rows,
    is_empty,
    may_be_differentiated,
    products,
    reduced,
)


def stored(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)


def _has_floats(rows: Tensor) -> bool:
    return rows.is_floating_point() or rows.is_complex()


def _adds_nothing(start: Tensor) -> bool:
    """Whether `start` is known to be zeros that need no gradient, as most callers' `out` is."""
    return can_read(start) and not may_be_differentiated(start) and not bool(start.any())


def _float_totals(rows: Tensor, grouping: Grouping, reduce: str, start: Tensor | None) -> Tensor:
    """Sums or means. `start` joins the rows, so that the result is still rounded only once."""
    if start is None or _adds_nothing(start):
        return reduced(rows, grouping, reduce)
    longer = with_row_for_each_group(grouping)
    if reduce == "sum":
        return reduced(torch.cat([rows, start]), longer, reduce)
    # A mean must not count `start` as a row. So each group gets a further row of zeros with weight
    # -1, which cancels the weight 1 of `start`. In an empty group the zeros have weight 0, so the
    # divisor is 1.
    cancelling = -counts(rows, grouping).clamp_max(1).float()
    weights = torch.nn.functional.pad(cancelling, (rows.size(0) + start.size(0), 0), value=1.0)
    terms = torch.cat([rows, start, torch.zeros_like(start)])
    return reduced(terms, with_row_for_each_group(longer), reduce, weights)


def _totals(
    rows: Tensor, grouping: Grouping, reduce: str, start: Tensor | None, rounding: str
) -> Tensor:
    """Sums or means of `rows` and `start`. A mean's divisor counts only `rows`."""
    if _has_floats(rows):
        return _float_totals(rows, grouping, reduce, start)
    sums = reduced(rows, grouping, "sum")
    if start is not None:
        sums = sums + start
    return sums if reduce == "sum" else sums.div(divisors(rows, grouping), rounding_mode=rounding)


def _extremes_with_start(
    rows: Tensor, grouping: Grouping, reduce: str, start: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`extremes_and_rows`, with `start` as a value ahead of each group's rows.

    Where `start` is the extreme, the row is `rows.size(0)`, as for an empty group.
    """
    values, found = extremes_and_rows(rows, grouping, reduce)
    if start is None:
        return values, found
    holds = start <= values if reduce == "min" else start >= values
    stays = holds | start.isnan() | (found == rows.size(0))
    return torch.where(stays, start, values), found.masked_fill(stays, rows.size(0))


def extremes(
    src: Tensor, grouping: Grouping, reduce: str, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The minima or maxima of `src` and `out`, and their positions in `src`."""
    rows, window = as_rows(src, grouping.layout), window_on(out, src, grouping)
    start = None if out is None else start_in(out, grouping, window)
    if window is None or out is None:
        values, found = _extremes_with_start(rows, grouping, reduce, start)
        positions = as_result(positions_along_dim(found, grouping, None), grouping)
        return stored(as_result(values, grouping), out), positions
    values, found = _extremes_with_start(rows, window.grouping, reduce, start)
    found = positions_along_dim(found, grouping, window.slots)
    positions = found.new_full(out.shape, grouping.num_members)
    return store_in(out, values, grouping, window), store_in(positions, found, grouping, window)


def _of_groups(
    rows: Tensor, grouping: Grouping, reduce: str, start: Tensor | None, rounding: str
) -> Tensor:
    if reduce == "sum" or reduce == "mean":
        groups = _totals(rows, grouping, reduce, start, rounding)
    elif reduce == "mul":
        groups = products(rows, grouping, start)
    elif start is None:
        groups = extreme_values(rows, grouping, reduce)
    else:
        groups = _extremes_with_start(rows, grouping, reduce, start)[0]
    return groups if groups.dtype == rows.dtype else groups.to(rows.dtype)


def reduction(
    src: Tensor, grouping: Grouping, reduce: str, out: Tensor | None, rounding: str
) -> Tensor:
    """Reduces `src` and `out`. `rounding` is `torch.div`'s mode, for a mean of integers."""
    rows = as_rows(src, grouping.layout)
    if out is None:
        return as_result(_of_groups(rows, grouping, reduce, None, rounding), grouping)
    window = window_on(out, src, grouping)
    start = start_in(out, grouping, window)
    groups = _of_groups(
        rows, grouping if window is None else window.grouping, reduce, start, rounding
    )
    if window is None and reduce not in ("min", "max") and _has_floats(rows):
        # Arithmetic on `start` alone could turn -0 into +0, and clear a NaN's payload. A window
        # never writes an empty group, and the bits must not depend on whether a window is used.
        groups = torch.where(is_empty(rows, grouping), start, groups)
    return store_in(out, groups, grouping, window)
