"""Each operator in standard ONNX operators (opset 18)."""

import math
from collections.abc import Callable
from typing import Any

from onnxscript import ir, opset18

op: Any = opset18  # Its annotations describe eager tensors, not a graph's values.
Value = Any  # a node's output while the graph is built
DOUBLE, INT64 = ir.DataType.DOUBLE, ir.DataType.INT64
ROWS = [-2]


def _constant(value: Any, dtype: ir.DataType = DOUBLE) -> Value:
    return op.Constant(value=ir.tensor(value, dtype=dtype))


def _result_type(x: Value, dtype: int | None, adds: bool = False) -> ir.DataType:
    if dtype is not None and dtype >= 0:
        return ir.DataType(dtype)
    return INT64 if adds and not x.dtype.is_floating_point() else x.dtype


def _working_type(result: ir.DataType) -> ir.DataType:
    return DOUBLE if result.is_floating_point() else INT64


def _count(flags: Value, axes: list[int]) -> Value:
    return op.ReduceSum(op.Cast(flags, to=DOUBLE), axes)


class _Clouds:
    """Points as float64 `[..., N, C]`, and which rows are kept as `[..., N, 1]`."""

    def __init__(self, points: Value, lengths: Value, mask: Value, skip_nonfinite: bool) -> None:
        self.is_flat = len(points.shape) == 1
        self.values = op.Cast(op.Unsqueeze(points, [-1]) if self.is_flat else points, to=DOUBLE)
        self.kept = None
        rows = op.Shape(self.values, start=-2, end=-1)
        self.count = op.Cast(rows, to=DOUBLE)
        tests = [] if mask is None else [op.Unsqueeze(mask, [-1])]
        if lengths is not None:
            numbers = op.Range(_constant(0, INT64), op.Squeeze(rows), _constant(1, INT64))
            limits = op.Unsqueeze(op.Cast(lengths, to=INT64), [-1])
            tests.append(op.Unsqueeze(op.Less(numbers, limits), [-1]))
        if skip_nonfinite:
            nonfinite = op.Not(op.Less(op.Abs(self.values), _constant(math.inf)))
            tests.append(op.Equal(_count(nonfinite, [-1]), _constant(0.0)))
        for test in tests:
            self.kept = test if self.kept is None else op.And(self.kept, test)
        if self.kept is not None:
            self.kept = self.for_each_row(self.kept)
            self.count = _count(self.kept, ROWS)

    def for_each_row(self, column: Value) -> Value:
        shape = op.Concat(op.Shape(self.values, end=-1), _constant([1], INT64), axis=0)
        return op.Expand(column, shape)

    def only(self, values: Value, otherwise: float = 0.0) -> Value:
        return values if self.kept is None else op.Where(self.kept, values, _constant(otherwise))

    def total(self, values: Value) -> Value:
        return op.ReduceSum(self.only(values), ROWS)

    def result(self, row: Value, count: Value, fill: float | None, keepdim: bool, to: int) -> Value:
        filler = _constant(math.nan if fill is None else float(fill))
        row = op.Where(op.Equal(count, _constant(0.0)), filler, row)
        dropped = ([] if keepdim else ROWS) + ([-1] if self.is_flat else [])
        return op.Cast(op.Squeeze(row, dropped) if dropped else row, to=to)


def _sum(x: Value, dtype: int | None = None) -> Value:
    result = _result_type(x, dtype, adds=True)
    return op.Cast(op.ReduceSum(op.Cast(x, to=_working_type(result)), keepdims=0), to=result)


def _mean(
    points: Value,
    lengths: Value = None,
    mask: Value = None,
    weights: Value = None,
    skip_nonfinite: bool = False,
    keepdim: bool = False,
    fill: float | None = None,
    dtype: int | None = None,
) -> Value:
    clouds = _Clouds(points, lengths, mask, skip_nonfinite)
    terms, divisor = clouds.values, clouds.count
    if weights is not None:
        column = clouds.for_each_row(op.Unsqueeze(op.Cast(weights, to=DOUBLE), [-1]))
        terms, divisor = op.Mul(terms, column), clouds.total(column)
    row = op.Div(clouds.total(terms), divisor)
    return clouds.result(row, divisor, fill, keepdim, _result_type(points, dtype))


def _bounds(
    points: Value,
    lengths: Value = None,
    mask: Value = None,
    skip_nonfinite: bool = False,
    keepdim: bool = False,
    fill: float | None = None,
) -> tuple[Value, Value]:
    clouds = _Clouds(points, lengths, mask, skip_nonfinite)
    # ONNX leaves open what a minimum does with NaN.
    has_nan = op.Greater(_count(op.IsNaN(clouds.only(clouds.values)), ROWS), _constant(0.0))

    def end(reduce: Callable[..., Value], neutral: float) -> Value:
        row = reduce(clouds.only(clouds.values, neutral), ROWS)
        row = op.Where(has_nan, _constant(math.nan), row)
        return clouds.result(row, clouds.count, fill, keepdim, points.dtype)

    return end(op.ReduceMin, math.inf), end(op.ReduceMax, -math.inf)


def _covariance(
    points: Value,
    lengths: Value = None,
    mask: Value = None,
    skip_nonfinite: bool = False,
    correction: int = 1,
    dtype: int | None = None,
) -> tuple[Value, Value]:
    clouds = _Clouds(points, lengths, mask, skip_nonfinite)
    result = _result_type(points, dtype)
    centre = op.Div(clouds.total(clouds.values), clouds.count)
    offsets = clouds.only(op.Sub(clouds.values, centre))
    rank = len(points.shape)
    across = op.Transpose(offsets, perm=[*range(rank - 2), rank - 1, rank - 2])
    matrix = op.Div(op.MatMul(across, offsets), op.Sub(clouds.count, _constant(float(correction))))
    enough = op.Greater(clouds.count, _constant(float(max(correction, 0))))
    matrix = op.Where(enough, matrix, _constant(math.nan))
    return clouds.result(centre, clouds.count, None, False, result), op.Cast(matrix, to=result)


def _scatter(
    x: Value,
    index: Value,
    num_groups: Value,
    reduce: str = "mean",
    fill: float = 0,
    dtype: int | None = None,
) -> Value:
    return _grouped(
        x, len(x.shape), index, num_groups, reduce, fill, _result_type(x, dtype, reduce == "sum")
    )


def _grouped(
    x: Value, rank: int, index: Value, groups: Value, reduce: str, fill: float, result: ir.DataType
) -> Value:
    """Rows left out go to an extra last group, which is then cut off."""
    working = _working_type(result)
    values = op.Cast(x, to=working)
    groups = _constant([groups], INT64) if isinstance(groups, int) else op.Reshape(groups, [1])
    index = op.Cast(index, to=INT64)
    index = op.Where(op.Less(index, _constant(0, INT64)), groups, index)
    places = op.Expand(
        op.Unsqueeze(index, list(range(1, rank))) if rank > 1 else index, op.Shape(values)
    )
    shape = op.Concat(op.Add(groups, _constant(1, INT64)), op.Shape(values, start=1), axis=0)

    def combine(terms: Value, how: str = "add", start: float = 0) -> Value:
        blank = op.Expand(_constant(start, working), shape)
        combined = op.ScatterElements(blank, places, terms, axis=0, reduction=how)
        return op.Slice(combined, _constant([0], INT64), groups)

    zero = _constant(0, working)
    count = combine(op.Expand(_constant(1, working), op.Shape(values)))
    if reduce in ("sum", "mean"):
        rows = op.Div(combine(values), count) if reduce == "mean" else combine(values)
    else:
        lowest, highest = (-math.inf, math.inf) if working == DOUBLE else (-(2**63), 2**63 - 1)
        rows = combine(values, reduce, highest if reduce == "min" else lowest)
        if working == DOUBLE:
            has_nan = op.Greater(combine(op.Cast(op.IsNaN(values), to=DOUBLE)), zero)
            rows = op.Where(has_nan, _constant(math.nan), rows)
    filler = _constant(fill if working == DOUBLE else round(fill), working)
    return op.Cast(op.Where(op.Equal(count, zero), filler, rows), to=result)


def _segment(
    x: Value,
    ptr: Value,
    reduce: str = "mean",
    order: Value = None,
    fill: float = 0,
    dtype: int | None = None,
) -> Value:
    members = x if order is None else op.Gather(x, order, axis=0)
    one = _constant(1, INT64)
    rows = op.Shape(members, end=1)
    # A row's group is the number of offsets at or before it, less one.
    blank = op.Expand(_constant(0, INT64), op.Add(rows, one))
    marks = op.ScatterElements(blank, ptr, op.Expand(one, op.Shape(ptr)), reduction="add")
    passed = op.Slice(op.CumSum(marks, _constant(0, INT64)), _constant([0], INT64), rows)
    groups = op.Sub(op.Shape(ptr), one)
    result = _result_type(x, dtype, reduce == "sum")
    return _grouped(members, len(x.shape), op.Sub(passed, one), groups, reduce, fill, result)


def _refusal(name: str) -> Callable[..., Value]:
    def refuse(*arguments: Value, **options: Value) -> Value:
        raise NotImplementedError(
            f"reduce::{name} has no form in standard ONNX operators; call it outside the model"
        )

    return refuse


RULES: dict[str, Callable[..., Value]] = {
    "sum": _sum,
    "mean": _mean,
    "bounds": _bounds,
    "covariance": _covariance,
    "segment": _segment,
    "scatter": _scatter,
    **{name: _refusal(name) for name in ("voxelize", "partial", "finish")},
}
