"""A reference for torch_scatter's conventions, and the layouts of indices to try it on."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import oracle
import torch

SIZE = 5  # The number of groups along `dim`. An index leaves the second and the last group empty.


@dataclass
class Case:
    """`lists` is an index or an indptr, and `groups` has each value's group or -1."""

    family: str
    shape: tuple
    dim: int
    lists: torch.Tensor
    groups: np.ndarray

    @property
    def result_shape(self):
        return (*self.shape[: self.dim], SIZE, *self.shape[self.dim + 1 :])

    def members(self):
        """Yields the position of each result, with the positions of the values that it reduces."""
        for place in np.ndindex(*self.result_shape):
            before, after = place[: self.dim], place[self.dim + 1 :]
            along_dim = [(*before, n, *after) for n in range(self.shape[self.dim])]
            yield place, [member for member in along_dim if self.groups[member] == place[self.dim]]


def _spread(array, shape):
    return np.broadcast_to(array.reshape(array.shape + (1,) * (len(shape) - array.ndim)), shape)


def indexed(family, shape, dim, index_shape, expanded=False):
    entries = np.random.default_rng(0).choice([0, 2, 3], index_shape)
    lined_up = entries.reshape((1,) * dim + entries.shape) if entries.ndim == 1 else entries
    groups = _spread(lined_up, shape)
    index = torch.tensor(entries)
    if expanded:
        index = index.view(lined_up.shape + (1,) * (len(shape) - lined_up.ndim)).expand(shape)
    return Case(family, shape, dim, index, groups)


def ragged(shape, leading):
    """Some values lie before the first offset, and some past the last."""
    dim = len(leading)
    offsets = np.sort(np.random.default_rng(1).integers(0, shape[dim] + 1, (*leading, SIZE + 1)))
    groups = np.full((*leading, shape[dim]), -1)
    for batch in np.ndindex(*leading):
        for group in range(SIZE):
            groups[batch][offsets[batch][group] : offsets[batch][group + 1]] = group
    return Case("csr", shape, dim, torch.tensor(offsets), _spread(groups, shape))


CASES = {
    "one column": indexed("scatter", (11,), 0, (11,)),
    "first dim": indexed("scatter", (11, 3), 0, (11,)),
    "middle dim": indexed("scatter", (2, 11, 3), 1, (11,)),
    "last dim": indexed("scatter", (2, 3, 11), 2, (11,)),
    "expanded": indexed("scatter", (2, 11, 3), 1, (11,), expanded=True),
    "wide batches": indexed("scatter", (2, 1, 7, 16), 2, (7,)),
    "wide batches, each column": indexed("scatter", (2, 7, 2, 8), 1, (1, 7, 2)),
    "one entry": indexed("scatter", (11, 3), 0, (1,)),
    "each element": indexed("scatter", (2, 11, 3), 1, (2, 11, 3)),
    "each batch": indexed("scatter", (2, 11, 3), 1, (2, 11)),
    "each batch, channels first": indexed("scatter", (2, 3, 11), 2, (2, 1, 11)),
    "each column, expanded": indexed("scatter", (11, 2, 3), 0, (11, 1, 3), expanded=True),
    "constant along dim": indexed("scatter", (2, 3, 4), 2, (2, 3)),
    "no rows": indexed("scatter", (0, 3), 0, (0,)),
    "no rows, each element": indexed("scatter", (2, 0, 3), 1, (2, 0, 3)),
    "no columns": indexed("scatter", (11, 0), 0, (11, 0)),
    "coo": indexed("coo", (11, 3), 0, (11,)),
    "coo, shared": indexed("coo", (2, 11, 3), 1, (1, 11)),
    "coo, wide batches": indexed("coo", (2, 7, 16), 1, (1, 7)),
    "coo, batched": indexed("coo", (2, 3, 11), 2, (2, 3, 11)),
    "coo, no rows": indexed("coo", (2, 0), 1, (2, 0)),
    "csr": ragged((17, 3), ()),
    "csr, shared": ragged((2, 17, 3), (1,)),
    "csr, batched": ragged((3, 17, 2), (3,)),
    "csr, partly batched": ragged((2, 3, 17), (1, 3)),
    "csr, no rows": ragged((0, 3), ()),
    "csr, no batches": ragged((0, 17), (0,)),
}


def _numbers(tensor):
    if tensor.is_floating_point():
        return oracle.as_array(tensor)
    return oracle.on_host(tensor).numpy().astype(object)


def _wrapped(value, dtype):
    info = torch.iinfo(dtype)
    return (value - info.min) % 2**info.bits + info.min


def _total(values, start, reduce, dtype, family):
    count = max(len(values), 1)
    if not dtype.is_floating_point:
        total = _wrapped(sum(values) + (start or 0), torch.int64)
        whole = math.floor if family == "scatter" else math.trunc
        return _wrapped(total if reduce == "sum" else whole(Fraction(total, count)), dtype)
    if start is None:
        return oracle.combine(values, reduce, dtype, 0)
    if len(values) == 0:
        return start
    total = oracle.exact_sum(np.append(values, start))
    return oracle.round_to(total if reduce == "sum" else total / count, dtype)


def _arg_extreme(values, start, reduce):
    """The position of the first extreme, or None if there is no value or none beats `start`.

    NaN beats every number, and -0 is below +0.
    """
    sign = 1 if reduce == "max" else -1

    def merit(value):
        return (1,) if value != value else (0, sign * value, sign * math.copysign(1, value))

    best = max(range(len(values)), key=lambda n: merit(values[n]), default=None)
    if best is None or (start is not None and merit(start)[:2] >= merit(values[best])[:2]):
        return None
    return best


def reduced(case, src, reduce, out=None):
    """The results, and for a minimum or maximum their positions."""
    numbers = _numbers(src)
    starts = None if out is None or case.family == "csr" else _numbers(out)
    results, positions = [], []
    for place, members in case.members():
        values = np.array([numbers[member] for member in members], dtype=numbers.dtype)
        start = None if starts is None else starts[place]
        if reduce in ("sum", "mean"):
            results.append(_total(values, start, reduce, src.dtype, case.family))
            continue
        best = _arg_extreme(values, start, reduce)
        results.append((0 if start is None else start) if best is None else values[best])
        positions.append(case.shape[case.dim] if best is None else members[best][case.dim])
    results = oracle.as_tensor(results, src.dtype, case.result_shape)
    if reduce in ("sum", "mean"):
        return results
    return results, oracle.as_tensor(positions, torch.int64, case.result_shape)


def gathered(case, groups, elsewhere):
    result = elsewhere.cpu().clone()
    groups = groups.detach().cpu()
    for place, members in case.members():
        for member in members:
            result[member] = groups[place]
    return result
