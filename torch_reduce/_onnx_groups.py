"""The operators on groups of rows, in standard ONNX operators."""

import math

from onnxscript import ir

from torch_reduce._onnx_graph import DOUBLE, INT64, Value, constant, op, result_type, working_type


def _whole(number: int | list[int]) -> Value:
    return constant(number, INT64)


def _filler(fill: float, working: ir.DataType) -> Value:
    return constant(fill if working == DOUBLE else round(fill), working)


def _negatives_to(last: Value, index: Value) -> Value:
    index = op.Cast(index, to=INT64)
    return op.Where(op.Less(index, _whole(0)), last, index)


def _with_rank(rank: int, values: Value, own_rank: int) -> Value:
    """Lines `values` up from the left."""
    return op.Unsqueeze(values, list(range(own_rank, rank))) if rank > own_rank else values


def _index_of_segments(ptr: Value, rows: Value) -> Value:
    """A row's group is the number of offsets at or before it, less one."""
    one = _whole(1)
    blank = op.Expand(_whole(0), op.Add(rows, one))
    marks = op.ScatterElements(blank, ptr, op.Expand(one, op.Shape(ptr)), reduction="add")
    return op.Sub(op.Slice(op.CumSum(marks, _whole(0)), _whole([0]), rows), one)


class _Groups:
    """The rows of `x[order]` and their groups. Rows left out form an extra last group."""

    def __init__(
        self,
        x: Value,
        working: ir.DataType,
        index: Value,
        num_groups: Value,
        ptr: Value = None,
        order: Value = None,
    ) -> None:
        self.rank, self.working = len(x.shape), working
        self.values = op.Cast(x if order is None else op.Gather(x, order, axis=0), to=working)
        if ptr is not None:
            index = _index_of_segments(ptr, op.Shape(self.values, end=1))
            num_groups = op.Sub(op.Shape(ptr), _whole(1))
        self.count = op.Reshape(
            _whole(num_groups) if isinstance(num_groups, int) else num_groups, [1]
        )
        self.index = _negatives_to(self.count, index)
        self.places = self.for_each_value(self.index)

    def for_each_value(self, values: Value, rank: int = 1) -> Value:
        return op.Expand(_with_rank(self.rank, values, rank), op.Shape(self.values))

    def combine(self, terms: Value, how: str, start: Value) -> Value:
        rows = op.Add(self.count, _whole(1))
        blank = op.Expand(start, op.Concat(rows, op.Shape(self.values, start=1), axis=0))
        return op.ScatterElements(blank, self.places, terms, axis=0, reduction=how)

    def total(self, terms: Value) -> Value:
        return self.combine(terms, "add", constant(0, self.working))

    def sizes(self) -> Value:
        return self.total(op.Expand(constant(1, self.working), op.Shape(self.values)))

    def end(self, how: str) -> Value:
        is_float = self.working == DOUBLE
        lowest, highest = (-math.inf, math.inf) if is_float else (-(2**63), 2**63 - 1)
        start = constant(highest if how == "min" else lowest, self.working)
        ends = self.combine(self.values, how, start)
        if not is_float:
            return ends
        # ONNX leaves open what a minimum does with NaN.
        nans = self.total(op.Cast(op.IsNaN(self.values), to=DOUBLE))
        return op.Where(op.Greater(nans, constant(0.0)), constant(math.nan), ends)

    def spread(self, groups: Value) -> Value:
        return op.Gather(groups, self.index, axis=0)

    def result(self, groups: Value, sizes: Value, filler: Value, to: ir.DataType) -> Value:
        filled = op.Where(op.Equal(sizes, constant(0, self.working)), filler, groups)
        return op.Cast(op.Slice(filled, _whole([0]), self.count), to=to)


def _reduced(groups: _Groups, reduce: str, fill: float, weights: Value, to: ir.DataType) -> Value:
    terms, sizes = groups.values, groups.sizes()
    if weights is not None:
        weights = groups.for_each_value(op.Cast(weights, to=groups.working), len(weights.shape))
        terms = op.Mul(terms, weights)
        sizes = groups.total(weights) if reduce == "mean" else sizes
    rows = groups.end(reduce) if reduce in ("min", "max") else groups.total(terms)
    rows = op.Div(rows, sizes) if reduce == "mean" else rows
    return groups.result(rows, sizes, _filler(fill, groups.working), to)


def segment(
    x: Value,
    ptr: Value,
    reduce: str = "mean",
    order: Value = None,
    fill: float = 0,
    dtype: int | None = None,
    weights: Value = None,
) -> Value:
    result = result_type(x, dtype, reduce == "sum")
    groups = _Groups(x, working_type(result), None, None, ptr, order)
    return _reduced(groups, reduce, fill, weights, result)


def scatter(
    x: Value,
    index: Value,
    num_groups: Value,
    reduce: str = "mean",
    fill: float = 0,
    dtype: int | None = None,
    order: Value = None,
    weights: Value = None,
) -> Value:
    result = result_type(x, dtype, reduce == "sum")
    groups = _Groups(x, working_type(result), index, num_groups, None, order)
    return _reduced(groups, reduce, fill, weights, result)


def _extreme(
    how: str, x: Value, index: Value, num_groups: Value, ptr: Value, order: Value, fill: float
) -> tuple[Value, Value]:
    groups = _Groups(x, working_type(x.dtype), index, num_groups, ptr, order)
    ends, sizes = groups.end(how), groups.sizes()
    rows = op.Squeeze(op.Shape(x, end=1))
    numbers = op.Range(_whole(0), rows, _whole(1)) if order is None else op.Cast(order, to=INT64)
    # The lowest key wins: a row's number, plus a multiple of `rows` for each thing against it.
    keys = groups.for_each_value(numbers)
    holds = op.Equal(groups.values, groups.spread(ends))
    if groups.working == DOUBLE:
        holds = op.Or(holds, op.IsNaN(groups.values))
        # Only a reciprocal tells the two zeros apart.
        loses = op.Greater if how == "min" else op.Less
        is_other_zero = loses(op.Div(constant(1.0), groups.values), constant(0.0))
        keys = op.Where(is_other_zero, op.Add(keys, rows), keys)
    never = _whole(2**63 - 1)
    lowest = groups.combine(op.Where(holds, keys, never), "min", never)
    indices = op.Where(op.Less(lowest, rows), lowest, op.Sub(lowest, rows))
    return (
        groups.result(ends, sizes, _filler(fill, groups.working), x.dtype),
        groups.result(indices, sizes, _whole(-1), INT64),
    )


def group_min(
    x: Value,
    index: Value = None,
    num_groups: Value = None,
    ptr: Value = None,
    order: Value = None,
    fill: float = 0,
) -> tuple[Value, Value]:
    return _extreme("min", x, index, num_groups, ptr, order, fill)


def group_max(
    x: Value,
    index: Value = None,
    num_groups: Value = None,
    ptr: Value = None,
    order: Value = None,
    fill: float = 0,
) -> tuple[Value, Value]:
    return _extreme("max", x, index, num_groups, ptr, order, fill)


def group_softmax(
    x: Value, index: Value = None, num_groups: Value = None, ptr: Value = None
) -> Value:
    groups = _Groups(x, DOUBLE, index, num_groups, ptr)
    powers = op.Exp(op.Sub(groups.values, groups.spread(groups.end("max"))))
    shares = op.Div(powers, groups.spread(groups.total(powers)))
    is_kept = op.Less(groups.places, groups.count)
    return op.Cast(op.Where(is_kept, shares, constant(0.0)), to=x.dtype)


def group(index: Value, num_groups: Value) -> tuple[Value, Value]:
    groups = _Groups(index, INT64, index, num_groups)
    # TopK puts the lower of two tied rows first.
    _, order = op.TopK(groups.index, op.Shape(index), largest=0)
    return order, op.CumSum(groups.sizes(), _whole(0), exclusive=1)


def gather(x: Value, index: Value, fill: float = 0) -> Value:
    """Negative entries read an extra last row, which holds `fill`."""
    shape = op.Concat(_whole([1]), op.Shape(x, start=1), axis=0)
    extra = op.Cast(op.Expand(_filler(fill, working_type(x.dtype)), shape), to=x.dtype)
    places = _negatives_to(op.Squeeze(op.Shape(x, end=1)), index)
    return op.Gather(op.Concat(x, extra, axis=0), places, axis=0)
