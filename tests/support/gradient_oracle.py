"""Reference gradients: the arithmetic of each backward pass, on whole NumPy arrays.

Each operator's function takes the incoming gradient `g` and the operator's arguments, and gives the
gradients by argument name. A gradient that is missing, or is a `Near`, has no specified bits, but
must have the same bits on every device and in every layout.
"""

import functools
import math

import numpy as np
import oracle
import torch
from oracle import FORMATS, Members, Near, as_array, rows_of

quiet = np.errstate(all="ignore")
DOUBLE = torch.float64


def in_ulps(values, dtype):
    precision, top = FORMATS[dtype]
    exponents = np.maximum(np.frexp(values)[1] - 1, 1 - top) - precision + 1
    return np.ldexp(values, -exponents), exponents


def stored(values, like):
    """`values` in the dtype and shape of `like`.

    They are rounded once, whereas torch's cast from float64 to a half type rounds twice.
    """
    ulps, exponents = in_ulps(values.astype(np.float64), like.dtype)
    return oracle.as_tensor(np.ldexp(np.rint(ulps), exponents), like.dtype, like.shape)


def nearest_sum(terms):
    try:
        return math.fsum(terms)
    except (OverflowError, ValueError):
        return oracle.round_to(oracle.exact_sum(np.array(terms)), DOUBLE)


def exact_sums(terms, members, dtype):
    """Each group's sums of `[M, C]` terms, in float64.

    Rounding one of these sums to `dtype` gives the same result as rounding the exact sum.
    """
    counts = members.counts()
    ends, ordered = counts.cumsum(), terms[members.by_group()].astype(np.float64)
    sums = np.zeros((len(counts), terms.shape[1]))
    sums[counts == 1] = ordered[ends[counts == 1] - 1]
    several = np.flatnonzero(counts > 1)
    spans = list(map(slice, (ends - counts)[several].tolist(), ends[several].tolist()))
    for c in range(terms.shape[1]):
        column = ordered[:, c].tolist()
        found = np.array([nearest_sum(column[span]) for span in spans])
        for halfway in np.flatnonzero(in_ulps(found, dtype)[0] % 1 == 0.5):
            rest = nearest_sum([*column[spans[halfway]], -found[halfway]])
            found[halfway] = (
                math.nextafter(found[halfway], rest * math.inf) if rest else found[halfway]
            )
        sums[several, c] = found
    return sums + 0.0


def working_type(*tensors):
    narrow = all(t is None or t.dtype in oracle.FLOATS[:3] for t in tensors)
    return np.float32 if narrow else np.float64


def is_tame(*tensors):
    """Whether all values are so moderate that a product of several stays in float64's range."""
    sizes = np.concatenate([abs(as_array(t)).flatten() for t in tensors if t is not None])
    return bool(((sizes == 0) | ((sizes > 2.0**-150) & (sizes < 2.0**150))).all())


def spread(results, members):
    """For each member, its group's row of the `[G, C]` results, or zeros if it has no group."""
    return np.concatenate([results, np.zeros((1, results.shape[1]), results.dtype)])[members.groups]


def grouped_by(operation, values, members):
    counts = members.counts()
    results = np.zeros((len(counts), values.shape[1]), values.dtype)
    starts = (counts.cumsum() - counts)[counts > 0]
    results[counts > 0] = operation.reduceat(values[members.by_group()], starts)
    return results


def shares(g, values, members, reduce):
    """Each member's share of its group's gradient. `g` is `[G, C]`, in the working type."""
    if reduce == "sum":
        return spread(g, members)
    if reduce == "mean":
        return spread(g / members.counts()[:, None].astype(g.dtype), members)
    extremes = grouped_by({"min": np.minimum, "max": np.maximum}[reduce], values, members)
    ties = (values == spread(extremes, members)) | np.isnan(values)
    counts = grouped_by(np.add, ties.astype(np.int64), members)
    return np.where(ties, spread(g / counts.astype(g.dtype), members), 0)


def head_sums(terms, heads, count):
    """Adds up the columns of each of `count` heads, in the library's order of additions.

    Column c of a head goes to running sum c % 32, and the running sums are then added in pairs.
    """
    width = len(heads) // max(count, 1)
    terms = terms[:, np.argsort(heads, kind="stable")].reshape(len(terms), count, width)
    if width == 1:
        return terms[..., 0]
    # A head of under 32 columns leaves the later running sums at +0, so they can be left out.
    lanes = min(32, 1 << max(width - 1, 0).bit_length())
    sums = np.zeros((len(terms), count, lanes), terms.dtype)
    for start in range(0, width, 32):
        sums[..., : width - start] += terms[..., start : start + 32]
    while sums.shape[-1] > 1:
        sums = sums[..., ::2] + sums[..., 1::2]
    return sums[..., 0]


def weighted_means(values, factors, members):
    if all(((abs(a) < 256) & (a == a.round())).all() for a in (values, factors)):
        # Small whole numbers add up exactly in float64, which is much faster.
        sums, totals = (grouped_by(np.add, a, members) for a in (values * factors, factors))
        return sums / totals + 0.0
    means = [
        oracle.weighted_mean(column, weights, DOUBLE, 0)
        for positions in members.split()
        for column, weights in zip(values[positions].T, factors[positions].T, strict=True)
    ]
    return np.array(means).reshape(members.num_groups, values.shape[1])


def weighted_shares(g, values, factors, heads, members, reduce):
    """Each member's share of `g` before weighting, and the `[M, heads]` gradient of the weights."""
    if reduce == "sum":
        share = spread(g, members)
        terms = share * values.astype(g.dtype)
    else:
        totals = exact_sums(factors, members, DOUBLE)[:, heads]
        share = spread(np.where(totals == 0, 0, g / totals), members)
        offsets = values - spread(weighted_means(values, factors[:, heads], members), members)
        terms = np.where(share == 0, 0, share * offsets)
    return share, kept(head_sums(terms, heads, factors.shape[1]), members)


def kept(rows, members):
    return np.where(members.groups[:, None] >= 0, rows, 0)


def into_rows(terms, members, x):
    """The gradient of an x whose rows may be read any number of times."""
    readers = Members(members.rows, np.where(members.groups >= 0, members.rows, -1), len(x))
    return stored(exact_sums(terms, readers, x.dtype), x)


def grouped(g, x, members, reduce, order, weights):
    values = rows_of(x, DOUBLE)[members.rows]
    weighted_mean = weights is not None and reduce == "mean"
    if weighted_mean and weights.dtype == DOUBLE and not is_tame(g, x, weights):
        return {}
    incoming = rows_of(g, DOUBLE).astype(float if weighted_mean else working_type(x, g, weights))
    gradients = {}
    if weights is None:
        terms = shares(incoming, values, members, reduce)
    else:
        factors, heads = rows_of(weights, DOUBLE), oracle.heads_of(weights, x)
        share, of_weights = weighted_shares(incoming, values, factors, heads, members, reduce)
        terms = kept(
            share * factors[:, heads].astype(share.dtype if order is None else float), members
        )
        if weights.is_floating_point():
            gradients["weights"] = stored(of_weights, weights)
    if x.is_floating_point():
        gradients["x"] = stored(terms, x) if order is None else into_rows(terms, members, x)
    return gradients


@quiet
def segment(g, x, ptr, reduce="mean", order=None, weights=None, **_):
    return grouped(g, x, Members.of(x, ptr=ptr, order=order), reduce, order, weights)


@quiet
def scatter(g, x, index, num_groups=None, reduce="mean", order=None, weights=None, **_):
    return grouped(g, x, Members.of(x, index, num_groups, order=order), reduce, order, weights)


@quiet
def gather(g, x, index, **_):
    terms = as_array(g).reshape(index.numel(), math.prod(x.shape[1:]))
    members = Members.of(terms, index.flatten(), len(x))
    return {"x": stored(exact_sums(terms, members, x.dtype), x)}


@quiet
def of_arg_extremes(g, x, indices, is_ordered):
    """The gradient of group_min or group_max, given the arg-extremes in `indices`."""
    incoming, rows = rows_of(g, DOUBLE), indices.cpu().numpy().reshape(rows_of(g, DOUBLE).shape)
    places = np.where(rows < 0, -1, rows * rows.shape[1] + np.arange(rows.shape[1])).flatten()
    if is_ordered:
        members = Members(np.arange(len(places)), places, x.numel())
        return {"x": stored(exact_sums(incoming.reshape(-1, 1), members, x.dtype), x)}
    gradient = np.zeros(x.numel())
    gradient[places[places >= 0]] = incoming.flatten()[places >= 0]
    return {"x": stored(gradient, x)}


def group_extreme(reduce, g, x, order=None, **others):
    indices = oracle.group_extreme(reduce, x, order=order, **others)[1]
    return of_arg_extremes(g[0], x, indices, order is not None)


group_min = functools.partial(group_extreme, "min")
group_max = functools.partial(group_extreme, "max")


@quiet
def group_softmax(g, x, result, index=None, num_groups=None, ptr=None):
    members, working = Members.of(x, index, num_groups, ptr), working_type(x)
    y, incoming = rows_of(result, DOUBLE), rows_of(g, DOUBLE)
    sums = exact_sums(y * incoming, members, torch.float32 if working is np.float32 else DOUBLE)
    offsets = incoming.astype(working) - spread(sums.astype(working), members)
    return {"x": stored(kept(y.astype(working) * offsets, members), x)}


@quiet
def to_each_value(share, x, dim):
    dims = oracle.reduced_dims(x, dim)
    return share.reshape([1 if d in dims else x.size(d) for d in range(x.dim())]).expand_as(x)


def total(g, x, dim=None, **_):
    """A gradient that has x's type is passed on as a view, so a NaN keeps its bits."""
    share = g if g.dtype == x.dtype else stored(as_array(g), x.new_empty(g.shape))
    return {"x": to_each_value(share, x, dim)}


def as_groups(points, lengths=None, mask=None, skip_nonfinite=False, **_):
    """The points of all clouds as rows, their members, and the shape `[..., N]`."""
    values, chosen = oracle.kept_points(points, lengths, mask, skip_nonfinite)
    clouds = math.prod(chosen.shape[:-1])
    groups = np.where(chosen.flatten(), np.arange(clouds).repeat(chosen.shape[-1]), -1)
    members = Members(np.arange(chosen.size), groups, clouds)
    return values.reshape(chosen.size, values.shape[-1]), members, chosen.shape


def cloud_shares(g, points, values, members, reduce):
    incoming = as_array(g).reshape(members.num_groups, values.shape[1])
    return shares(incoming.astype(working_type(points, g)), values, members, reduce)


@quiet
def mean(g, points, weights=None, dim=None, **choice):
    if dim is not None:
        work = working_type(points, g)
        count = math.prod(points.size(d) for d in oracle.reduced_dims(points, dim))
        share = np.asarray(as_array(g).astype(work) / work(count))
        return {"points": to_each_value(stored(share, points.new_empty(g.shape)), points, dim)}
    values, members, shape = as_groups(points, **choice)
    if weights is None:
        return {"points": stored(cloud_shares(g, points, values, members, "mean"), points)}
    if weights.dtype == DOUBLE and not is_tame(g, points, weights):
        return {}
    incoming = as_array(g).reshape(members.num_groups, values.shape[1])
    entries = np.broadcast_to(np.arange(weights.numel()).reshape(weights.shape), shape).flatten()
    factors, heads = as_array(weights).reshape(-1, 1)[entries], np.zeros(values.shape[1], int)
    share, of_weights = weighted_shares(incoming, values, factors, heads, members, "mean")
    if weights.shape != shape and weights.is_floating_point():
        readers = Members(members.rows, entries, weights.numel())
        of_weights = exact_sums(of_weights, readers, weights.dtype)
    gradients = {"weights": stored(of_weights, weights)} if weights.is_floating_point() else {}
    if points.is_floating_point():
        gradients["points"] = stored(kept(share * factors, members), points)
    return gradients


@quiet
def bounds(g, points, **choice):
    values, members, _ = as_groups(points, **choice)
    wanted = [
        (incoming, reduce)
        for incoming, reduce in zip(g, ("min", "max"), strict=True)
        if incoming is not None
    ]
    both = [cloud_shares(incoming, points, values, members, reduce) for incoming, reduce in wanted]
    return {"points": stored(functools.reduce(np.add, both), points)}


@quiet
def covariance(g, points, correction=1, weights=None, **choice):
    if weights is not None:
        return {}
    values, members, _ = as_groups(points, **choice)
    if not is_tame(*g, torch.from_numpy(kept(values, members))):
        return {}
    clouds, columns = members.num_groups, values.shape[1]
    shapes = [(clouds, columns), (clouds, columns, columns)]
    of_mean, of_matrix = (
        np.zeros(shape) if incoming is None else as_array(incoming).reshape(shape)
        for incoming, shape in zip(g, shapes, strict=True)
    )
    gradient, scale = np.zeros(values.shape), np.zeros(values.shape)
    for cloud, rows in enumerate(members.split()):
        center = [oracle.combine(column, "mean", DOUBLE, 0) for column in values[rows].T]
        offsets, divisor = values[rows] - center, len(rows) - correction
        matrix = of_matrix[cloud] / divisor if divisor > 0 else np.zeros((columns, columns))
        gradient[rows] = offsets @ (matrix + matrix.T) + of_mean[cloud] / len(rows)
        scale[rows] = abs(offsets) @ (abs(matrix) + abs(matrix.T)) + abs(of_mean[cloud]) / len(rows)
    info = torch.finfo(points.dtype)
    slack = scale * 1e-14 + np.where(scale > 0, np.maximum(abs(gradient), info.tiny) * info.eps, 0)
    slack[abs(gradient) + slack > info.max] = math.nan
    return {
        "points": Near(gradient.reshape(points.shape), slack.reshape(points.shape), points.dtype)
    }
