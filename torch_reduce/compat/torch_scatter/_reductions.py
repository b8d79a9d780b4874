"""The reductions in the shape of `src`, and how each one takes in what `out` holds."""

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
from torch_reduce.compat.torch_scatter._rows import (
    counts,
    divisors,
    ends,
    may_be_differentiated,
    products,
    reduced,
    winners,
)


def stored(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)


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
    # `start` must not count as a row, so a row of zeros with weight -1 cancels its weight of 1.
    # An empty group keeps that 1 as its divisor.
    cancelling = -counts(rows, grouping).clamp_max(1).float()
    weights = torch.nn.functional.pad(cancelling, (rows.size(0) + start.size(0), 0), value=1.0)
    terms = torch.cat([rows, start, torch.zeros_like(start)])
    return reduced(terms, with_row_for_each_group(longer), reduce, weights)


def _totals(
    rows: Tensor, grouping: Grouping, reduce: str, start: Tensor | None, rounding: str
) -> Tensor:
    """Sums or means of `rows` and `start`, which a mean does not count."""
    if rows.is_floating_point() or rows.is_complex():
        return _float_totals(rows, grouping, reduce, start)
    sums = reduced(rows, grouping, "sum")
    if start is not None:
        sums = sums + start
    return sums if reduce == "sum" else sums.div(divisors(rows, grouping), rounding_mode=rounding)


def _contest(
    rows: Tensor, grouping: Grouping, reduce: str, start: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As `winners`, with `start` ahead of each group's rows. Where it wins, no row does."""
    values, found = winners(rows, grouping, reduce)
    if start is None:
        return values, found
    holds = start <= values if reduce == "min" else start >= values
    stays = holds | start.isnan() | (found == rows.size(0))
    return torch.where(stays, start, values), found.masked_fill(stays, rows.size(0))


def extremes(
    src: Tensor, grouping: Grouping, reduce: str, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The minima or maxima of `src` and `out`, and their positions in `src`."""
    start = None if out is None else as_rows(out, grouping.layout)
    values, found = _contest(as_rows(src, grouping.layout), grouping, reduce, start)
    positions = as_result(positions_along_dim(found, grouping), grouping)
    return stored(as_result(values, grouping), out), positions


def reduction(
    src: Tensor, grouping: Grouping, reduce: str, out: Tensor | None, rounding: str
) -> Tensor:
    """Reduces `src` and `out`. `rounding` is that of `torch.div`, for the mean of integers."""
    rows = as_rows(src, grouping.layout)
    start = None if out is None else as_rows(out, grouping.layout)
    if reduce == "sum" or reduce == "mean":
        groups = _totals(rows, grouping, reduce, start, rounding)
    elif reduce == "mul":
        groups = products(rows, grouping, start)
    elif start is None:
        groups = ends(rows, grouping, reduce)
    else:
        groups = _contest(rows, grouping, reduce, start)[0]
    if groups.dtype != src.dtype:
        groups = groups.to(src.dtype)
    return stored(as_result(groups, grouping), out)
