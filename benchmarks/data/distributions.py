"""Ways for rows to fall into groups. Each gives the group of every row, in random order."""

from collections.abc import Callable

import torch
from torch import Tensor

Distribution = Callable[[int, int], Tensor]


def even(rows: int, groups: int) -> Tensor:
    return torch.randint(groups, (rows,))


def half_in_one(rows: int, groups: int) -> Tensor:
    return even(rows, groups).masked_fill(torch.rand(rows) < 0.5, groups // 2)


def one_in_each(rows: int, groups: int) -> Tensor:
    return torch.randperm(groups)[:rows]


def mostly_empty(rows: int, groups: int) -> Tensor:
    """One group in twenty has rows. Empty ones come in short runs, and in one long run."""
    return torch.randperm(groups // 2)[even(rows, groups // 20)]


def few_busy(rows: int, groups: int, busy: int) -> Tensor:
    """Only `busy` of the groups have rows."""
    return torch.randperm(groups)[even(rows, busy)]


def in_runs(rows: int, groups: int) -> Tensor:
    """The one distribution whose rows are not in random order, but sorted by group."""
    return even(rows, groups).sort().values


def power_law(rows: int, groups: int) -> Tensor:
    """The k-th largest group has a share of the rows in proportion to 1/k."""
    ranks = (groups ** torch.rand(rows)).long() - 1
    return torch.randperm(groups)[ranks]


def offsets(sorted_index: Tensor, groups: int) -> Tensor:
    return torch.searchsorted(sorted_index, torch.arange(groups + 1))
