"""The operators on whole clouds, in standard ONNX operators."""

import math
from collections.abc import Callable, Sequence

from torch_reduce._onnx_graph import (
    DOUBLE,
    INT64,
    Value,
    constant,
    op,
    result_type,
    transposed,
    working_type,
)

ROWS = [-2]


def _count(flags: Value, axes: list[int]) -> Value:
    return op.ReduceSum(op.Cast(flags, to=DOUBLE), axes)


def _or_fill(results: Value, count: Value, fill: float | None) -> Value:
    filler = constant(math.nan if fill is None else float(fill))
    return op.Where(op.Equal(count, constant(0.0)), filler, results)


class Clouds:
    """Points as float64 `[..., N, C]`, and which rows are kept as `[..., N, 1]`."""

    def __init__(self, points: Value, lengths: Value, mask: Value, skip_nonfinite: bool) -> None:
        self.is_flat = len(points.shape) == 1
        self.values = op.Cast(op.Unsqueeze(points, [-1]) if self.is_flat else points, to=DOUBLE)
        self.kept = None
        rows = op.Shape(self.values, start=-2, end=-1)
        self.count = op.Cast(rows, to=DOUBLE)
        tests = [] if mask is None else [op.Unsqueeze(mask, [-1])]
        if lengths is not None:
            numbers = op.Range(constant(0, INT64), op.Squeeze(rows), constant(1, INT64))
            limits = op.Unsqueeze(op.Cast(lengths, to=INT64), [-1])
            tests.append(op.Unsqueeze(op.Less(numbers, limits), [-1]))
        if skip_nonfinite:
            nonfinite = op.Not(op.Less(op.Abs(self.values), constant(math.inf)))
            tests.append(op.Equal(_count(nonfinite, [-1]), constant(0.0)))
        for test in tests:
            self.kept = test if self.kept is None else op.And(self.kept, test)
        if self.kept is not None:
            self.kept = self.for_each_row(self.kept)
            self.count = _count(self.kept, ROWS)

    def for_each_row(self, column: Value) -> Value:
        shape = op.Concat(op.Shape(self.values, end=-1), constant([1], INT64), axis=0)
        return op.Expand(column, shape)

    def only(self, values: Value, otherwise: float = 0.0) -> Value:
        return values if self.kept is None else op.Where(self.kept, values, constant(otherwise))

    def total(self, values: Value) -> Value:
        return op.ReduceSum(self.only(values), ROWS)

    def result(self, row: Value, count: Value, fill: float | None, keepdim: bool, to: int) -> Value:
        row = _or_fill(row, count, fill)
        dropped = ([] if keepdim else ROWS) + ([-1] if self.is_flat else [])
        return op.Cast(op.Squeeze(row, dropped) if dropped else row, to=to)


def _axes(x: Value, dim: Sequence[int] | None) -> list[int]:
    rank = len(x.shape)
    return list(range(rank)) if dim is None or rank == 0 else [each % rank for each in dim]


def _total(x: Value, axes: list[int], keepdim: bool, to: int) -> Value:
    values = op.Cast(x, to=to)
    return op.ReduceSum(values, axes, keepdims=int(keepdim)) if axes else values


def sum(
    x: Value, dtype: int | None = None, dim: Sequence[int] | None = None, keepdim: bool = False
) -> Value:
    result = result_type(x, dtype, adds=True)
    return op.Cast(_total(x, _axes(x, dim), keepdim, working_type(result)), to=result)


def _mean_over(x: Value, axes: list[int], keepdim: bool, fill: float | None) -> Value:
    if not axes:
        return op.Cast(x, to=DOUBLE)
    sizes = op.Gather(op.Shape(x), constant(axes, INT64))
    count = op.Cast(op.ReduceProd(sizes, keepdims=0), to=DOUBLE)
    return _or_fill(op.Div(_total(x, axes, keepdim, DOUBLE), count), count, fill)


def mean(
    points: Value,
    lengths: Value = None,
    mask: Value = None,
    weights: Value = None,
    skip_nonfinite: bool = False,
    keepdim: bool = False,
    fill: float | None = None,
    dtype: int | None = None,
    dim: Sequence[int] | None = None,
) -> Value:
    if dim is not None:
        means = _mean_over(points, _axes(points, dim), keepdim, fill)
        return op.Cast(means, to=result_type(points, dtype))
    clouds = Clouds(points, lengths, mask, skip_nonfinite)
    terms, divisor = clouds.values, clouds.count
    if weights is not None:
        column = clouds.for_each_row(op.Unsqueeze(op.Cast(weights, to=DOUBLE), [-1]))
        terms, divisor = op.Mul(terms, column), clouds.total(column)
    row = op.Div(clouds.total(terms), divisor)
    return clouds.result(row, divisor, fill, keepdim, result_type(points, dtype))


def bounds(
    points: Value,
    lengths: Value = None,
    mask: Value = None,
    skip_nonfinite: bool = False,
    keepdim: bool = False,
    fill: float | None = None,
) -> tuple[Value, Value]:
    clouds = Clouds(points, lengths, mask, skip_nonfinite)
    # ONNX leaves open what a minimum does with NaN.
    has_nan = op.Greater(_count(op.IsNaN(clouds.only(clouds.values)), ROWS), constant(0.0))

    def end(reduce: Callable[..., Value], neutral: float) -> Value:
        row = reduce(clouds.only(clouds.values, neutral), ROWS)
        row = op.Where(has_nan, constant(math.nan), row)
        return clouds.result(row, clouds.count, fill, keepdim, points.dtype)

    return end(op.ReduceMin, math.inf), end(op.ReduceMax, -math.inf)


def covariance(
    points: Value,
    lengths: Value = None,
    mask: Value = None,
    skip_nonfinite: bool = False,
    correction: int = 1,
    dtype: int | None = None,
) -> tuple[Value, Value]:
    clouds = Clouds(points, lengths, mask, skip_nonfinite)
    result = result_type(points, dtype)
    centre = op.Div(clouds.total(clouds.values), clouds.count)
    offsets = clouds.only(op.Sub(clouds.values, centre))
    across = transposed(offsets, len(points.shape))
    matrix = op.Div(op.MatMul(across, offsets), op.Sub(clouds.count, constant(float(correction))))
    enough = op.Greater(clouds.count, constant(float(max(correction, 0))))
    matrix = op.Where(enough, matrix, constant(math.nan))
    return clouds.result(centre, clouds.count, None, False, result), op.Cast(matrix, to=result)
