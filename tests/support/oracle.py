"""The contract in rational arithmetic. It shares no code and no method with the library."""

import math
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
    unit = Fraction(2) ** (max(exponent, 1 - top) - precision + 1)
    rounded = round(size / unit) * unit  # Python rounds ties to even.
    result = math.inf if rounded >= 2 ** (top + 1) else float(rounded)
    return -result if value < 0 else result


def exact_sum(values):
    """A Fraction, or the float NaN or infinity. `values` is a 1-D float64 array."""
    finite = np.isfinite(values)
    if not finite.all():
        return sum(set(values[~finite].tolist()))
    if len(values) < 200:
        ratios = (value.as_integer_ratio() for value in values.tolist())
        return Fraction(sum(n << (1075 - d.bit_length()) for n, d in ratios), 2**1074)
    mantissas, exponents = np.frexp(values)
    integers = np.ldexp(mantissas, 53).astype(np.int64)
    total = 0
    # Thirds of 18 bits, summed for each exponent, stay exact in bincount's float64.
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
    """`values` are numbers of `dtype`. A NaN becomes the one with sign and payload clear."""
    if dtype not in FORMATS:
        return torch.tensor(values, dtype=dtype).reshape(shape)
    result = torch.tensor(values, dtype=torch.float64).to(dtype).reshape(shape)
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


def flat_sum(x, dtype=None):
    dtype = result_type(x, "sum", dtype)
    return as_tensor(combine(rows_of(x.reshape(-1), dtype)[:, 0], "sum", dtype, 0), dtype, ())


def kept_clouds(points, lengths, mask, skip_nonfinite, weights=None):
    """Yields the kept rows of each cloud, and their weights."""
    cloud = points.unsqueeze(-1) if points.dim() == 1 else points
    values = as_array(cloud)
    kept = np.ones(cloud.shape[:-1], dtype=bool)
    if lengths is not None:
        kept &= np.arange(cloud.size(-2)) < lengths.cpu().numpy()[..., None]
    if mask is not None:
        kept &= on_host(mask).numpy()
    if skip_nonfinite:
        kept &= np.isfinite(values).all(-1)
    factors = np.broadcast_to(1.0 if weights is None else as_array(weights), kept.shape)
    for batch in np.ndindex(*cloud.shape[:-2]):
        yield values[batch][kept[batch]], factors[batch][kept[batch]]


def cloud_shape(points, keepdim):
    return (*points.shape[:-2], *([1] if keepdim else []), *points.shape[1:][-1:])


def weighted_mean(column, weights, dtype, fill):
    total = exact_sum(weights)
    if isinstance(total, float):
        return math.nan
    if total == 0:
        return round_to(fill, dtype)
    with np.errstate(all="ignore"):
        products = exact_sum(column * weights)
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
):
    dtype, fill = dtype or points.dtype, math.nan if fill is None else fill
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
    options = (skip_nonfinite, math.nan if fill is None else fill, points.dtype, keepdim)
    return tuple(column_results(end, points, lengths, mask, *options) for end in ("min", "max"))


def covariance(points, lengths=None, mask=None, skip_nonfinite=False, correction=1, dtype=None):
    dtype, results = dtype or points.dtype, []
    for rows, _ in kept_clouds(points, lengths, mask, skip_nonfinite):
        centre = [combine(column, "mean", torch.float64, math.nan) for column in rows.T]
        divisor = len(rows) - correction if len(rows) else 0
        with np.errstate(all="ignore"):
            offsets = (rows - np.array(centre)).T
            results += [
                round_to(exact_sum(a * b) / divisor, dtype) if divisor > 0 else math.nan
                for a in offsets
                for b in offsets
            ]
    means = mean(points, lengths, mask, skip_nonfinite=skip_nonfinite, dtype=dtype)
    return means, as_tensor(results, dtype, (*means.shape, points.size(-1)))


def grouped(x, groups, reduce, fill, dtype):
    dtype = result_type(x, reduce, dtype)
    rows = rows_of(x, dtype)
    results = [combine(column, reduce, dtype, fill) for g in groups for column in rows[g].T]
    return as_tensor(results, dtype, (len(groups), *x.shape[1:]))


def segment(x, ptr, reduce="mean", order=None, fill=0, dtype=None):
    numbers = np.arange(len(x)) if order is None else order.cpu().numpy()
    ends = ptr.tolist()
    groups = [numbers[ends[g] : ends[g + 1]] for g in range(len(ends) - 1)]
    return grouped(x, groups, reduce, fill, dtype)


def scatter(x, index, num_groups, reduce="mean", fill=0, dtype=None):
    groups = [[] for _ in range(num_groups)]
    for row, group in enumerate(index.tolist()):
        if group >= 0:
            groups[group].append(row)
    return grouped(x, groups, reduce, fill, dtype)


def voxelize(points, size, batch=None, origin=None):
    corner = 0.0 if origin is None else as_array(origin)
    with np.errstate(all="ignore"):
        floors = np.floor((as_array(points) - corner) / np.array(size)).tolist()
    prefixes = [()] * len(floors) if batch is None else [(b,) for b in batch.tolist()]
    members = {}
    for row, (prefix, cell) in enumerate(zip(prefixes, floors, strict=True)):
        if all(map(math.isfinite, cell)) and all(b >= 0 for b in prefix):
            members.setdefault((*prefix, *map(int, cell)), []).append(row)
    cells, inverse, order, ptr = sorted(members), [-1] * len(floors), [], [0]
    for voxel, cell in enumerate(cells):
        for row in members[cell]:
            inverse[row] = voxel
        order += members[cell]
        ptr.append(len(order))
    width = points.size(1) + (batch is not None)
    lists = (torch.tensor(entries, dtype=torch.int64) for entries in (inverse, order, ptr))
    return torch.tensor(cells, dtype=torch.int64).reshape(len(cells), width), *lists
