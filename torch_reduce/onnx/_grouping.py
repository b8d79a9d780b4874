"""Groups of rows in an ONNX graph: from rows to their groups, and back."""

import math
from abc import ABC, abstractmethod

from onnxscript import ir

from torch_reduce._transforms.joining import CLOUDS, PTR
from torch_reduce.onnx._checks import (
    checked_index,
    checked_ptr,
    zero_for_good_order,
    zero_for_good_weights,
)
from torch_reduce.onnx._graph import (
    DOUBLE,
    INT64,
    Value,
    constant,
    expanded,
    filler,
    op,
    size,
    whole,
)
from torch_reduce.onnx._weights import scaled


def negatives_to(last: Value, index: Value) -> Value:
    return op.Where(op.Less(index, whole(0)), last, index)


def _index_of_segments(ptr: Value, rows: Value) -> Value:
    """Turns offsets into an index.

    A row's group is the number of offsets at or before the row, less one. A row before the first
    offset, or from the last offset on, gets -1.
    """
    one = whole(1)
    blank = op.Expand(whole(0), op.Add(rows, one))
    marks = op.ScatterElements(blank, ptr, op.Expand(one, op.Shape(ptr)), reduction="add")
    passed = op.Slice(op.CumSum(marks, whole(0)), whole([0]), rows)
    return op.Where(op.Less(passed, op.Shape(ptr)), op.Sub(passed, one), whole(-1))


class Grouping(ABC):
    """Rows and their groups. `values` holds the rows that are reduced, in the `working` dtype."""

    def __init__(self, rows: Value, rank: int, working: ir.DataType) -> None:
        self.values, self.rank, self.working = op.Cast(rows, to=working), rank, working

    @abstractmethod
    def combine(self, terms: Value, how: str, start: Value) -> Value:
        """Reduces each group's `terms`, beginning with `start`. `how` is "add", "min" or "max"."""

    @abstractmethod
    def spread(self, groups: Value) -> Value:
        """For each row, its group's entry of `groups`. A row of no group gets any value."""

    @abstractmethod
    def only(self, terms: Value) -> Value:
        """`terms`, with zeros in the rows of no group."""

    def by_source(self, terms: Value) -> Value:
        """For each source row, the sum of the `terms` of the members that read it."""
        return terms

    def for_each_value(self, values: Value, rank: int = 1) -> Value:
        """Broadcasts `values`, which has `rank` dimensions, to the rows, aligned at the left."""
        if rank < self.rank:
            values = op.Unsqueeze(values, list(range(rank, self.rank)))
        return expanded(values, op.Shape(self.values))

    def factors(self, weights: Value) -> Value:
        return self.for_each_value(op.Cast(weights, to=self.working), len(weights.shape))

    def total(self, terms: Value) -> Value:
        return self.combine(terms, "add", constant(0, self.working))

    def largest(self, sizes: Value) -> Value:
        return self.combine(sizes, "max", constant(0, self.working))

    def sizes(self) -> Value:
        return self.total(op.Expand(constant(1, self.working), op.Shape(self.values)))

    def extreme(self, how: str) -> Value:
        is_float = self.working == DOUBLE
        lowest, highest = (-math.inf, math.inf) if is_float else (-(2**63), 2**63 - 1)
        start = constant(highest if how == "min" else lowest, self.working)
        extremes = self.combine(self.values, how, start)
        if not is_float:
            return extremes
        # ONNX does not specify what a minimum or maximum does with NaN.
        nans = self.total(op.Cast(op.IsNaN(self.values), to=DOUBLE))
        return op.Where(op.Greater(nans, constant(0.0)), constant(math.nan), extremes)

    def result(self, groups: Value, sizes: Value, fill: Value, to: ir.DataType) -> Value:
        return op.Cast(op.Where(op.Equal(sizes, constant(0, self.working)), fill, groups), to=to)

    def reduced(self, reduce: str, fill: float, weights: Value, to: ir.DataType) -> Value:
        if reduce == "mode":
            raise NotImplementedError(
                'reduce="mode" has no form in standard ONNX operators; call it outside the model'
            )
        terms, sizes = self.values, self.sizes()
        if weights is not None:
            factors = self.factors(weights)
            factors = scaled(self, factors) if reduce == "mean" else factors
            terms = op.Mul(terms, factors)
            sizes = self.total(factors) if reduce == "mean" else sizes
        rows = self.extreme(reduce) if reduce in ("min", "max") else self.total(terms)
        rows = op.Div(rows, sizes) if reduce == "mean" else rows
        return self.result(rows, sizes, filler(fill, self.working), to)


class Indexed(Grouping):
    """The rows of `x[order]`, grouped by `index` or `ptr`. The graph checks all three lists.

    `self.index` is negative for the rows that are left out. `self.slots` is the same index, but
    sends those rows to an extra last group.
    """

    def __init__(
        self,
        x: Value,
        working: ir.DataType,
        index: Value,
        num_groups: Value,
        ptr: Value = None,
        order: Value = None,
        rank: int | None = None,  # for an `x` that was built here, and so has no shape yet
    ) -> None:
        self.source_rows = op.Shape(x, end=1)
        self.members = self.source_rows if order is None else op.Shape(order)
        if ptr is None:
            self.count = size(num_groups)
            self.index = checked_index(index, self.count, self.members)
        else:
            self.count = op.Sub(op.Shape(ptr), whole(1))
            self.index = _index_of_segments(checked_ptr(ptr, self.members), self.members)
        super().__init__(x, rank or len(x.shape), working)
        self.order = None
        if order is not None:
            self._gather(op.Cast(order, to=INT64), checks_unread=ptr is not None)
        self.slots = negatives_to(self.count, self.index)
        self.places = self.for_each_value(self.slots)

    def _gather(self, order: Value, checks_unread: bool) -> None:
        """Turns `values` from source rows into members. A member of no group reads zeros."""
        is_kept = op.GreaterOrEqual(self.index, whole(0))
        zero = zero_for_good_order(order, self.source_rows, None if checks_unread else is_kept)
        # The check's 0 is added to both lists. A gradient reads only the shape of the gathered
        # rows, so a check on `order` alone could be dropped as unused.
        self.index = op.Add(self.index, zero)
        self.order = op.Add(op.Where(is_kept, order, whole(-1)), zero)
        places = negatives_to(self.source_rows, self.order)
        self.values = op.Gather(self._with_extra_row(self.values), places, axis=0)

    def _with_extra_row(self, rows: Value) -> Value:
        return op.Concat(rows, self._rows_of(constant(0, self.working), whole([1])), axis=0)

    def by_source(self, terms: Value) -> Value:
        if self.order is None:
            return terms
        return Indexed(terms, DOUBLE, self.order, self.source_rows, rank=self.rank).total(terms)

    def factors(self, weights: Value) -> Value:
        zero = op.Cast(zero_for_good_weights(weights, self.members), to=self.working)
        return op.Sub(super().factors(weights), zero)

    def _rows_of(self, value: Value, count: Value) -> Value:
        return op.Expand(value, op.Concat(count, op.Shape(self.values, start=1), axis=0))

    def combine(self, terms: Value, how: str, start: Value) -> Value:
        blank = self._rows_of(start, op.Add(self.count, whole(1)))
        combined = op.ScatterElements(blank, self.places, terms, axis=0, reduction=how)
        return op.Slice(combined, whole([0]), self.count)

    def spread(self, groups: Value) -> Value:
        return op.Gather(self._with_extra_row(groups), self.slots, axis=0)

    def only(self, terms: Value) -> Value:
        return op.Where(op.Less(self.places, self.count), terms, constant(0, self.working))


class Padded(Grouping):
    """Clouds `[..., N, C]`, with a mask `[..., N]` or None."""

    def __init__(self, points: Value, rank: int, mask: Value) -> None:
        super().__init__(points, rank, DOUBLE)
        self.mask = None if mask is None else op.Unsqueeze(mask, [-1])

    def _kept_or(self, terms: Value, otherwise: Value) -> Value:
        return terms if self.mask is None else op.Where(self.mask, terms, otherwise)

    def combine(self, terms: Value, how: str, start: Value) -> Value:
        reduce = {"add": op.ReduceSum, "min": op.ReduceMin, "max": op.ReduceMax}[how]
        return reduce(self._kept_or(terms, start), [self.rank - 2], keepdims=0)

    def spread(self, groups: Value) -> Value:
        return expanded(op.Unsqueeze(groups, [-2]), op.Shape(self.values))

    def only(self, terms: Value) -> Value:
        return self._kept_or(terms, constant(0.0))


def index_and_ptr(form: int, entries: Value) -> tuple[Value, Value]:
    return (None, entries) if form == PTR else (entries, None)


def grouping_of(
    x: Value, form: int, entries: Value, order: Value, num_groups: Value, rank: int | None = None
) -> Grouping:
    if form == CLOUDS:
        return Padded(x, rank or len(x.shape), entries)
    index, ptr = index_and_ptr(form, entries)
    return Indexed(x, DOUBLE, index, num_groups, ptr, order, rank)
