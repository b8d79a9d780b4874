"""The private operators in standard ONNX operators.

They occur in models that take a gradient, such as forces from an energy.
csrc/ops/private_operators.h says what each operator means.
"""

import math

from onnxscript import ir

from torch_reduce._transforms.joining import CLOUDS
from torch_reduce.onnx import _clouds as clouds
from torch_reduce.onnx import _groups as groups
from torch_reduce.onnx._graph import (
    DOUBLE,
    Value,
    constant,
    op,
    result_type,
    size,
    whole,
)
from torch_reduce.onnx._grouping import grouping_of, index_and_ptr


def _wide(values: Value) -> Value:
    return op.Cast(values, to=DOUBLE)


def _divided(x: Value, divisors: Value) -> Value:
    return op.Where(op.Equal(divisors, constant(0.0)), constant(0.0), op.Div(x, divisors))


def refuse_ties(*arguments: Value) -> Value:
    raise NotImplementedError(
        "the gradient of a minimum or maximum (reduce::bounds, segment, scatter, group_min or "
        "group_max) has no ONNX rule; take it outside the model"
    )


def collect(
    x: Value,
    form: int,
    entries: Value,
    order: Value,
    num_groups: Value,
    weights: Value,
    ties: Value,
    mean: bool,
    dtype: ir.DataType,
) -> Value:
    if ties is not None:
        refuse_ties()
    rows = grouping_of(x, form, entries, order, num_groups)
    return rows.reduced("mean" if mean else "sum", 0, weights, dtype)


def spread(
    shares: Value,
    form: int,
    entries: Value,
    order: Value,
    num_rows: Value,
    weights: Value,
    ties: Value,
    counts: Value,
    mean: bool,
    dtype: ir.DataType,
) -> Value:
    if ties is not None:
        refuse_ties()
    if form == CLOUDS:
        shape = [op.Shape(shares, end=-1), size(num_rows), op.Shape(shares, start=-1)]
    else:
        shape = [size(num_rows), op.Shape(shares, start=1)]
    rank = len(shares.shape) + (form == CLOUDS)
    blank = op.Expand(constant(0.0), op.Concat(*shape, axis=0))
    rows = grouping_of(blank, form, entries, order, op.Shape(shares, end=1), rank)
    terms = rows.spread(_divided(_wide(shares), rows.sizes()) if mean else _wide(shares))
    terms = rows.only(terms if weights is None else op.Mul(terms, rows.factors(weights)))
    return op.Cast(rows.by_source(terms), to=dtype)


def dots(
    shares: Value,
    x: Value,
    form: int,
    entries: Value,
    order: Value,
    center: Value,
    shape: list[Value],
    dtype: ir.DataType,
) -> Value:
    rows = grouping_of(x, form, entries, order, op.Shape(shares, end=1))
    values, factors = rows.values, rows.spread(_wide(shares))
    if center is not None:
        # A group with no total weight has a zero share, and a NaN for its center.
        is_zero = op.Equal(factors, constant(0.0))
        values = op.Where(is_zero, constant(0.0), op.Sub(values, rows.spread(center)))
    terms = rows.only(op.Mul(factors, values))
    if ones := [dim for dim, length in enumerate(shape) if isinstance(length, int) and length == 1]:
        terms = op.ReduceSum(terms, ones)
    if left_off := list(range(len(shape), rows.rank)):
        terms = op.ReduceSum(terms, left_off, keepdims=0)
    return op.Cast(terms, to=dtype)


def quotient(x: Value, divisors: Value, count: Value, dtype: ir.DataType) -> Value:
    if divisors is None:
        divisors = op.Max(op.Squeeze(size(count)), whole(0))
    return op.Cast(_divided(_wide(x), _wide(divisors)), to=dtype)


def extremes(
    x: Value,
    form: int,
    entries: Value,
    order: Value,
    num_groups: Value,
    reduce: str,
    fill: float,
    dtype: int | None,
    first: bool,
) -> tuple[Value, Value, Value]:
    """The ties and their counts are placeholders, since every rule that would read them refuses."""
    if first:
        index, ptr = index_and_ptr(form, entries)
        values, indices = groups.extreme(reduce, x, index, num_groups, ptr, order, fill)
        return values, whole(0), indices
    rows = grouping_of(x, form, entries, order, num_groups)
    return rows.reduced(reduce, fill, None, result_type(x, dtype)), whole(0), whole(0)


def kept(points: Value, lengths: Value, mask: Value, skip_nonfinite: bool) -> Value:
    return op.Squeeze(clouds.Clouds(points, lengths, mask, skip_nonfinite).kept, [-1])


def precise_mean(
    points: Value,
    lengths: Value,
    mask: Value,
    weights: Value,
    skip_nonfinite: bool,
    keepdim: bool,
    fill: float | None,
    dtype: int | None,
) -> tuple[Value, Value]:
    chosen = points, lengths, mask, weights, skip_nonfinite, keepdim
    return clouds.mean(*chosen, fill, dtype), clouds.mean(*chosen, None, DOUBLE)


def precise_group_mean(
    x: Value,
    form: int,
    entries: Value,
    order: Value,
    num_groups: Value,
    weights: Value,
    fill: float,
    dtype: int | None,
) -> tuple[Value, Value]:
    rows = grouping_of(x, form, entries, order, num_groups)
    mean = rows.reduced("mean", fill, weights, result_type(x, dtype))
    return mean, rows.reduced("mean", math.nan, weights, DOUBLE)


def softmax_slope(x: Value, softmax: Value, form: int, entries: Value, num_groups: Value) -> Value:
    rows, shares = grouping_of(x, form, entries, None, num_groups), _wide(softmax)
    centered = op.Sub(rows.values, rows.spread(rows.total(op.Mul(shares, rows.values))))
    return op.Cast(rows.only(op.Mul(shares, centered)), to=softmax.dtype)
