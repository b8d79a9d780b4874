"""The operators' reference results, in rational arithmetic.

It shares no code and no method with the library.
"""

import functools
import math
import statistics
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
# Significant bits, and the exponent of the largest binade.
FORMATS = dict(zip(FLOATS, [(11, 15), (8, 127), (24, 127), (53, 1023)], strict=True))
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def round_to(value, dtype):
    """The nearest number of `dtype` to a Fraction, int or float, as a Python float."""
    if isinstance(value, float) and (value == 0 or not math.isfinite(value)):
        return value
    size = abs(Fraction(value))
    if size == 0:
        return 0.0
    precision, top = FORMATS[dtype]
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    ulp = Fraction(2) ** (max(exponent, 1 - top) - precision + 1)
    rounded = round(size / ulp) * ulp  # Python rounds ties to even.
    result = math.inf if rounded >= 2 ** (top + 1) else float(rounded)
    return -result if value < 0 else result


def exact_sum(values):
    """The sum of a 1-D float64 array as a Fraction, or as a float if it is NaN or infinite."""
    finite = np.isfinite(values)
    if not finite.all():
        return sum(set(values[~finite].tolist()))
    if len(values) < 200:
        ratios = (value.as_integer_ratio() for value in values.tolist())
        return Fraction(sum(n << (1075 - d.bit_length()) for n, d in ratios), 2**1074)
    mantissas, exponents = np.frexp(values)
    integers = np.ldexp(mantissas, 53).astype(np.int64)
    total = 0
    # Each significand is cut into three parts of 18 bits. The sums of those parts for each exponent
    # are small enough to stay exact in bincount's float64.
    for shift, third in [
        (36, integers >> 36),
        (18, integers >> 18 & 0x3FFFF),
        (0, integers & 0x3FFFF),
    ]:
        sums = np.bincount(exponents + 1074, weights=third)
        total += sum(int(sums[e]) << (int(e) + shift) for e in np.flatnonzero(sums))
    return Fraction(total, 2 ** (1074 + 53))


def on_host(tensor):
    tensor = tensor.detach().cpu()
    return tensor.view(torch.uint8) != 0 if tensor.dtype == torch.bool else tensor


def as_array(tensor):
    return on_host(tensor).double().numpy()


def as_tensor(values, dtype, shape):
    """`values` must be representable in `dtype`. Each NaN becomes the positive default NaN."""
    if dtype not in FORMATS:
        return torch.tensor(values, dtype=dtype).reshape(shape)
    result = torch.as_tensor(values, dtype=torch.float64).to(dtype).reshape(shape)
    infinity = torch.tensor(math.inf, dtype=dtype).view(BITS[dtype.itemsize])
    nan = infinity | 1 << (FORMATS[dtype][0] - 2)
    return torch.where(result.isnan(), nan, result.view(nan.dtype)).view(dtype)


def assert_same_bits(actual, expected, context=""):
    """Reports the first mismatch. Takes tensors, or sequences of them."""
    if not isinstance(expected, torch.Tensor):
        if expected is None:
            assert actual is None, context
            return
        for part, (a, e) in enumerate(zip(actual, expected, strict=True)):
            assert_same_bits(a, e, f"{context} result {part}")
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{context}: {actual.dtype} {actual.shape} is not {expected.dtype} {expected.shape}"
    )
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    bits = BITS[expected.dtype.itemsize]
    wrong = (actual.view(bits) != expected.view(bits)).nonzero()
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{context}: {len(wrong)} of {expected.numel()} differ; at {at}, "
            f"{float(actual[at]).hex()} is not {float(expected[at]).hex()}"
        )


def combine(column, reduce, dtype, fill):
    """One result, from a 1-D array of float64 or, for an integer result, of Python ints."""
    if len(column) == 0:
        return round_to(fill, dtype) if dtype in FORMATS else round(fill)
    if reduce == "mode":
        column = [min(statistics.multimode(column.tolist()))]
        return round_to(float(column[0]), dtype) if dtype in FORMATS else column[0]
    if dtype not in FORMATS:
        wrapped = (sum(column.tolist()) + 2**63) % 2**64 - 2**63
        return {"sum": wrapped, "min": min(column), "max": max(column)}[reduce]
    if reduce in ("sum", "mean"):
        return round_to(exact_sum(column) / (len(column) if reduce == "mean" else 1), dtype)
    if np.isnan(column).any():
        return math.nan
    tied = column[column == getattr(column, reduce)()]
    pick = min if reduce == "min" else max
    return round_to(pick(tied.tolist(), key=lambda value: math.copysign(1, value)), dtype)


def result_type(x, reduce, dtype):
    return dtype or (torch.int64 if reduce == "sum" and not x.is_floating_point() else x.dtype)


def rows_of(x, dtype):
    rows = on_host(x).reshape(len(x), math.prod(x.shape[1:]))
    return as_array(rows) if dtype in FORMATS else rows.numpy().astype(object)


def reduced_dims(x, dim):
    named = range(x.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    return sorted(each % x.dim() for each in named if x.dim())


def over_dims(x, reduce, dim, keepdim, dtype, fill):
    dims = reduced_dims(x, dim)
    kept = [d for d in range(x.dim()) if d not in dims]
    sizes = [math.prod(x.size(d) for d in part) for part in (kept, dims)]
    rows = rows_of(on_host(x).permute(kept + dims).reshape(sizes), dtype)
    shape = [1 if d in dims else x.size(d) for d in (range(x.dim()) if keepdim else kept)]
    return as_tensor([combine(row, reduce, dtype, fill) for row in rows], dtype, shape)


def total(x, dtype=None, dim=None, keepdim=False):
    return over_dims(x, "sum", dim, keepdim, result_type(x, "sum", dtype), 0)


def kept_points(points, lengths=None, mask=None, skip_nonfinite=False):
    """The values as `[..., N, C]`, and which of the `[..., N]` points count."""
    values = as_array(points.unsqueeze(-1) if points.dim() == 1 else points)
    kept = np.ones(values.shape[:-1], dtype=bool)
    if lengths is not None:
        kept &= np.arange(values.shape[-2]) < lengths.cpu().numpy()[..., None]
    if mask is not None:
        kept &= on_host(mask).numpy()
    if skip_nonfinite:
        kept &= np.isfinite(values).all(-1)
    return values, kept


def kept_clouds(points, lengths, mask, skip_nonfinite, weights=None):
    """Yields the kept rows of each cloud, and their weights."""
    values, kept = kept_points(points, lengths, mask, skip_nonfinite)
    factors = np.broadcast_to(1.0 if weights is None else as_array(weights), kept.shape)
    for batch in np.ndindex(*kept.shape[:-1]):
        yield values[batch][kept[batch]], factors[batch][kept[batch]]


def cloud_shape(points, keepdim):
    return (*points.shape[:-2], *([1] if keepdim else []), *points.shape[1:][-1:])


def weight_shift(weights):
    """The exponent of the power of two that scales the largest |weight| into (1/2, 1]."""
    fraction, exponent = math.frexp(abs(weights).max(initial=0))
    return (fraction == 0.5) - exponent


def scaled_products(terms, weights, shift):
    """terms * weights * 2**shift, rounded once even where a scaled weight alone would underflow."""
    scaled = np.ldexp(weights, shift)
    with np.errstate(all="ignore"):
        products = terms * scaled
        for i in np.flatnonzero(np.ldexp(scaled, -shift) != weights):
            if np.isfinite(terms[i]) and np.isfinite(weights[i]):
                exact = Fraction(terms[i]) * Fraction(weights[i]) * Fraction(2) ** shift
                products[i] = round_to(exact, torch.float64)
            else:
                products[i] = terms[i] * weights[i]
    return products


def weighted_mean(column, weights, dtype, fill):
    shift = weight_shift(weights)
    total = exact_sum(np.ldexp(weights, shift))
    if isinstance(total, float):
        return math.nan
    if total == 0:
        return round_to(fill, dtype)
    products = exact_sum(scaled_products(column, weights, shift))
    if isinstance(products, float):
        return products if total > 0 else -products
    return round_to(products / total, dtype)


def mean(
    points,
    lengths=None,
    mask=None,
    weights=None,
    skip_nonfinite=False,
    keepdim=False,
    fill=None,
    dtype=None,
    dim=None,
):
    dtype, fill = dtype or points.dtype, math.nan if fill is None else fill
    if dim is not None:
        return over_dims(points, "mean", dim, keepdim, dtype, fill)
    results = [
        combine(column, "mean", dtype, fill)
        if weights is None
        else weighted_mean(column, factors, dtype, fill)
        for rows, factors in kept_clouds(points, lengths, mask, skip_nonfinite, weights)
        for column in rows.T
    ]
    return as_tensor(results, dtype, cloud_shape(points, keepdim))


def column_results(reduce, points, lengths, mask, skip_nonfinite, fill, dtype, keepdim=False):
    clouds = kept_clouds(points, lengths, mask, skip_nonfinite)
    results = [combine(column, reduce, dtype, fill) for rows, _ in clouds for column in rows.T]
    return as_tensor(results, dtype, cloud_shape(points, keepdim))


def bounds(points, lengths=None, mask=None, skip_nonfinite=False, keepdim=False, fill=None):
    if points.is_floating_point():
        options = (skip_nonfinite, math.nan if fill is None else fill, points.dtype, keepdim)
        return tuple(
            column_results(reduce, points, lengths, mask, *options) for reduce in ("min", "max")
        )
    values, kept = kept_points(points, lengths, mask)
    whole = on_host(points).numpy().astype(object).reshape(values.shape)
    columns = [c for batch in np.ndindex(*kept.shape[:-1]) for c in whole[batch][kept[batch]].T]
    extremes = (
        [combine(c, reduce, points.dtype, fill or 0) for c in columns] for reduce in ("min", "max")
    )
    return tuple(as_tensor(side, points.dtype, cloud_shape(points, keepdim)) for side in extremes)


@dataclass
class Members:
    """What a grouped call reduces: each member's row of x, and its group or -1."""

    rows: np.ndarray
    groups: np.ndarray
    num_groups: int

    @classmethod
    def of(cls, x, index=None, num_groups=None, ptr=None, order=None):
        rows = np.arange(len(x)) if order is None else order.cpu().long().numpy()
        if ptr is None:
            groups = np.maximum(index.cpu().long().numpy(), -1)
            found = int(groups.max(initial=-1)) + 1
            return cls(rows, groups, found if num_groups is None else num_groups)
        offsets, groups = ptr.cpu().numpy(), np.full(len(rows), -1)
        groups[offsets[0] : offsets[-1]] = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        return cls(rows, groups, len(offsets) - 1)

    def counts(self):
        return np.bincount(self.groups + 1, minlength=self.num_groups + 1)[1:]

    def by_group(self):
        """The positions of the members that have a group, sorted by group."""
        return np.argsort(self.groups, kind="stable")[(self.groups < 0).sum() :]

    def split(self):
        """The positions of each group's members."""
        return np.split(self.by_group(), self.counts().cumsum())[:-1]


def heads_of(weights, x):
    """For each column of x, the column of the weights that it takes."""
    shape = (*weights.shape[1:], *[1] * (x.dim() - weights.dim()))
    return np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), x.shape[1:]).flatten()


def weighted_sum(column, weights, dtype, fill):
    with np.errstate(all="ignore"):
        return round_to(exact_sum(column * weights) if len(column) else fill, dtype)


def grouped(x, members, reduce, fill, dtype, weights=None):
    dtype = result_type(x, reduce, dtype)
    rows, results = rows_of(x, x.dtype if reduce == "mode" else dtype), []
    if weights is not None:
        factors, heads = rows_of(weights, torch.float64), heads_of(weights, x)
        weighted = {"sum": weighted_sum, "mean": weighted_mean}[reduce]
    for positions in members.split():
        results += [
            combine(column, reduce, dtype, fill)
            if weights is None
            else weighted(column, factors[positions, heads[c]], dtype, fill)
            for c, column in enumerate(rows[members.rows[positions]].T)
        ]
    return as_tensor(results, dtype, (members.num_groups, *x.shape[1:]))


def segment(x, ptr, reduce="mean", order=None, fill=0, dtype=None, weights=None):
    return grouped(x, Members.of(x, ptr=ptr, order=order), reduce, fill, dtype, weights)


def scatter(x, index, num_groups=None, reduce="mean", fill=0, dtype=None, order=None, weights=None):
    return grouped(x, Members.of(x, index, num_groups, order=order), reduce, fill, dtype, weights)


def gather(x, index, fill=0):
    """Gathering copies bits, so a NaN keeps its sign and payload."""
    filler = as_tensor(combine([], None, x.dtype, fill), x.dtype, ()).expand(1, *x.shape[1:])
    bits = BITS[x.element_size()]
    table = torch.cat([x.detach().cpu().view(bits), filler.view(bits)])
    rows = table[index.cpu().long().clamp(min=-1).flatten()]
    return rows.view(x.dtype).reshape((*index.shape, *x.shape[1:]))


def group(index, num_groups=None):
    members = Members.of(index, index, num_groups)
    order = np.concatenate([members.by_group(), np.flatnonzero(members.groups < 0)])
    return torch.from_numpy(order), torch.tensor([0, *members.counts().cumsum().tolist()])


def group_extreme(reduce, x, index=None, num_groups=None, ptr=None, order=None, fill=0):
    members = Members.of(x, index, num_groups, ptr, order)
    values = grouped(x, members, reduce, fill, x.dtype)
    rows, extremes = rows_of(x, x.dtype), rows_of(values, x.dtype)
    indices = np.full(extremes.shape, -1)
    for g, positions in enumerate(members.split()):
        numbers = np.unique(members.rows[positions])
        if len(numbers):
            holds = rows[numbers] == extremes[g]
            if x.is_floating_point():
                holds &= np.signbit(rows[numbers]) == np.signbit(extremes[g])
                holds |= np.isnan(rows[numbers])
            indices[g] = numbers[holds.argmax(0)]
    return values, torch.from_numpy(indices).reshape(values.shape)


group_min = functools.partial(group_extreme, "min")
group_max = functools.partial(group_extreme, "max")


class Unspecified:
    """An expected result whose bits are not specified. Its `assert_holds` checks a result."""


@dataclass
class Near(Unspecified):
    """A result that may differ from `values` by `slack`.

    Where `slack` is NaN, any result is accepted.
    """

    values: np.ndarray
    slack: np.ndarray
    dtype: torch.dtype

    def assert_holds(self, actual, context=""):
        assert (actual.dtype, actual.shape) == (self.dtype, self.values.shape), context
        found = as_array(actual)
        with np.errstate(all="ignore"):
            wrong = (abs(found - self.values) > self.slack) | (
                (np.isnan(found) != np.isnan(self.values)) & ~np.isnan(self.slack)
            )
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            raise AssertionError(f"{context}: at {at}, {found[at]} is far from {self.values[at]}")


def group_softmax(x, index=None, num_groups=None, ptr=None):
    rows = rows_of(x, x.dtype)
    values, slack = np.zeros(rows.shape), np.zeros(rows.shape)
    relative, smallest = (1e-12, 2.0**-1022) if x.dtype == torch.float64 else (1e-5, 2.0**-126)
    info = torch.finfo(x.dtype)
    for positions in Members.of(x, index, num_groups, ptr).split():
        with np.errstate(all="ignore"):
            powers = np.exp(rows[positions] - rows[positions].max(0, initial=-math.inf))
            # Along a contiguous axis, NumPy adds pairwise.
            values[positions] = shares = powers / np.ascontiguousarray(powers.T).sum(1)
        allowed = np.where(shares < smallest, smallest, shares * relative)
        if x.element_size() == 2:
            allowed += np.maximum(shares, info.tiny) * info.eps / 2
        slack[positions] = np.where(np.isfinite(rows[positions]), np.nan_to_num(allowed), 0)
    return Near(values.reshape(x.shape), slack.reshape(x.shape), x.dtype)
