"""The reductions in the shape of `src`, and how each one takes in what `out` holds."""

import torch
from torch import Tensor

from torch_reduce.compat.torch_scatter._grouping import (
    Grouping,
    as_result,
    as_rows,
    positions_along_dim,
)
from torch_reduce.compat.torch_scatter._rows import (
    divisors,
    ends,
    products,
    reduced,
    widened,
    winners,
)


def stored(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)


def _means(rows: Tensor, grouping: Grouping, start: Tensor | None, rounding: str) -> Tensor:
    is_whole = not rows.is_floating_point() and not rows.is_complex()
    if start is None and not is_whole:
        return reduced(rows, grouping, "mean")
    sums = reduced(rows, grouping, "sum")
    if start is not None:
        sums = widened(sums) + start
    if is_whole:
        return sums.div(divisors(rows, grouping), rounding_mode=rounding)
    return sums / divisors(rows, grouping)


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
    if reduce == "sum":
        groups = reduced(rows, grouping, reduce)
    elif reduce == "mean":
        groups = _means(rows, grouping, start, rounding)
    elif reduce == "mul":
        groups = products(rows, grouping, start)
    elif start is None:
        groups = ends(rows, grouping, reduce)
    else:
        groups = _contest(rows, grouping, reduce, start)[0]
    if groups.dtype != src.dtype:
        groups = groups.to(src.dtype)
    result = as_result(groups, grouping)
    if out is not None and reduce == "sum":
        return out.add_(result)
    return stored(result, out)
