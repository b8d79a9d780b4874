"""The scaling of weights, and a covariance's divisor, in standard ONNX operators."""

import math
from typing import Protocol

from torch_reduce.onnx._graph import DOUBLE, INT64, Value, constant, op


class Rows(Protocol):
    """Clouds or groups. `total` and `largest` go from rows to groups, and `spread` goes back."""

    def total(self, terms: Value, /) -> Value: ...

    def largest(self, terms: Value, /) -> Value: ...

    def spread(self, groups: Value, /) -> Value: ...


def scaled(rows: Rows, weights: Value) -> Value:
    """The weights divided by a power of two near their group's largest magnitude.

    A product with such a weight cannot overflow merely because all the weights are large.
    """
    exponent = op.Div(op.Log(rows.largest(op.Abs(weights))), constant(math.log(2)))
    exponent = op.Min(op.Max(op.Add(exponent, constant(1.0)), constant(-1022.0)), constant(1023.0))
    scale = op.Pow(constant(2.0), op.Cast(op.Cast(exponent, to=INT64), to=DOUBLE))
    return op.Div(weights, rows.spread(scale))


def over_largest(rows: Rows, weights: Value) -> Value:
    """The weights divided by their group's largest magnitude.

    A point with nearly all the weight then has a weight of 1 or -1 and an exact product, so
    rounding that product gives it no false offset from the mean.
    """
    return op.Div(weights, rows.spread(rows.largest(op.Abs(weights))))


def reliability_divisor(rows: Rows, weights: Value, total: Value, correction: int) -> Value:
    """Σw - correction Σw² / Σw, in the way that csrc/autograd/reliability.h explains."""
    zero, totals = constant(0.0), rows.spread(total)
    is_dominant = op.Greater(op.Div(weights, totals), constant(0.5))
    dominant = rows.spread(rows.total(op.Where(is_dominant, weights, zero)))
    others = rows.spread(rows.total(op.Where(is_dominant, zero, weights)))
    rests = op.Add(op.Sub(dominant, op.Mul(weights, constant(float(correction)))), others)
    return rows.total(op.Mul(weights, op.Div(rests, totals)))
