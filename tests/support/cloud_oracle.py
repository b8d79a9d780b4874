"""Reference results for covariances, centering and voxels, built on the oracle's exact sums."""

import math
from fractions import Fraction

import numpy as np
import oracle
import torch
from oracle import as_array, as_tensor, exact_sum, round_to


def reliability_divisor(scaled, is_highest, correction):
    """The covariance's divisor for reliability weights, and an extra shift for those weights.

    This follows the library's float64 steps, and test_weights.py compares the outcome with the true
    value. The extra shift is 300 binades where `correction` is 1 and one weight dwarfs all the
    others, and is otherwise 0.
    """
    count, top, rest = int(is_highest.sum()), float(scaled.max()), scaled[~is_highest]
    others, squares = (round_to(exact_sum(terms), torch.float64) for terms in (rest, rest * rest))
    one_dominates = count == 1 and abs(others) < 2.0**-300 and squares < 2.0**-600
    lift, tops = 300 if one_dominates and correction == 1 else 0, count * top
    rest = others * 2.0**lift * (2 * tops + others) - correction * squares * 2.0**lift
    above = (count - correction) * top * tops + rest
    return Fraction(above / (tops + others) if tops + others else 0), lift


def divisor_of(weights, is_reliability, correction):
    """A covariance's divisor for scaled weights, and the exponent of their scale.

    The divisor is NaN if a weight is not finite.
    """
    shift = oracle.weight_shift(weights)
    scaled = np.ldexp(weights, shift)
    total = exact_sum(scaled)
    if isinstance(total, float):
        return math.nan, shift
    if not is_reliability or len(weights) == 0:
        return total and total - correction * Fraction(2) ** shift, shift
    divisor, lift = reliability_divisor(scaled, weights == weights.max(), correction)
    return divisor, shift + lift


def moments(rows, weights, is_reliability, has_exact_products, correction, fill, dtype):
    """One group's means and matrix, as flat lists. Without weights, each row counts once."""
    fill = math.nan if fill is None else fill
    weights = np.ones(len(rows)) if weights is None else weights
    divisor, shift = divisor_of(weights, is_reliability, correction)

    def center(column):
        if has_exact_products or not is_reliability or not weights.any():
            return oracle.weighted_mean(column, weights, torch.float64, math.nan)
        return oracle.weighted_mean(column, weights / abs(weights).max(), torch.float64, math.nan)

    def entry(products):
        if isinstance(divisor, float):
            return math.nan
        if divisor <= 0:
            return round_to(fill, dtype)
        above = exact_sum(oracle.scaled_products(products, weights, shift))
        return above if isinstance(above, float) else round_to(above / divisor, dtype)

    with np.errstate(all="ignore"):
        offsets = (rows - [center(column) for column in rows.T]).T
        matrix = [entry(a * b) for a in offsets for b in offsets]
    return [oracle.weighted_mean(column, weights, dtype, fill) for column in rows.T], matrix


def stacked_moments(x, weights, groups, shape, correction, fill, dtype):
    dtype = dtype or x.dtype
    is_reliability = weights is not None and weights.is_floating_point() and correction != 0
    are_narrow = is_reliability and {x.dtype, weights.dtype} <= set(oracle.FLOATS[:3])
    options = (is_reliability, are_narrow, correction, fill, dtype)
    found = [moments(rows, group_weights, *options) for rows, group_weights in groups]
    return (
        as_tensor([mean for mean, _ in found], dtype, shape),
        as_tensor([matrix for _, matrix in found], dtype, (*shape, *x.shape[1:][-1:])),
    )


def covariance(
    points,
    lengths=None,
    mask=None,
    skip_nonfinite=False,
    correction=1,
    dtype=None,
    weights=None,
    fill=None,
):
    clouds = oracle.kept_clouds(points, lengths, mask, skip_nonfinite, weights)
    groups = ((rows, None if weights is None else factors) for rows, factors in clouds)
    return stacked_moments(
        points, weights, groups, oracle.cloud_shape(points, False), correction, fill, dtype
    )


def group_covariance(
    x,
    index=None,
    num_groups=None,
    ptr=None,
    order=None,
    weights=None,
    correction=1,
    fill=None,
    dtype=None,
):
    members, rows = (
        oracle.Members.of(x, index, num_groups, ptr, order),
        oracle.rows_of(x, torch.float64),
    )
    factors = None if weights is None else as_array(weights)
    groups = (
        (rows[members.rows[positions]], None if factors is None else factors[positions])
        for positions in members.split()
    )
    return stacked_moments(
        x, weights, groups, (members.num_groups, *x.shape[1:]), correction, fill, dtype
    )


def distance(row):
    """The length of a row of Fractions, as float64 would give it with no limit to its exponent."""
    if not any(row):
        return Fraction(0)
    largest = max(map(abs, row))
    scale = Fraction(2) ** (largest.numerator.bit_length() - largest.denominator.bit_length())
    squares = 0.0
    for value in row:
        squares += float(value / scale) * float(value / scale)
    return Fraction(math.sqrt(squares)) * scale


def rounded_up(value, dtype):
    nearest = torch.tensor(round_to(value, dtype), dtype=dtype)
    return (nearest.nextafter(nearest + math.inf) if nearest.item() < value else nearest).item()


def in_53_bits(value):
    """A Fraction of any large size, rounded as float64 would with no limit to its exponent."""
    return Fraction(float(value / 2**100)) * 2**100


def scaled(offsets, values, parts):
    """Divides a cloud's centered rows by their radius, and returns them with that radius.

    `values` are the rows before centering, and `parts` add up to their mean.
    """
    if offsets.isnan().any():
        return offsets * math.nan, math.nan

    def unbounded(offset, value, high, low=0):
        if math.isfinite(offset):
            return Fraction(offset)
        first = in_53_bits(Fraction(value) - Fraction(high))
        return max(first, in_53_bits(first - Fraction(low)), key=abs)

    rows = [
        list(map(unbounded, row_offsets, row, *parts))
        for row_offsets, row in zip(offsets.tolist(), values.tolist(), strict=True)
    ]
    farthest = max(map(distance, rows), default=0)
    radius = rounded_up(farthest, offsets.dtype)
    if radius < math.inf:
        return offsets / torch.full_like(offsets, radius or 1), radius
    sizes = [
        round_to(float(abs(offset) / farthest), offsets.dtype) for row in rows for offset in row
    ]
    return as_tensor(sizes, offsets.dtype, offsets.shape).copysign(offsets), radius


def centered(points, scales, lengths=None, mask=None, skip_nonfinite=False):
    """Centers the points, and with `scales` also normalizes them.

    This uses torch's arithmetic, whose differences and quotients are correctly rounded.
    """
    _, kept = oracle.kept_points(points, lengths, mask, skip_nonfinite)
    cloud = points.detach().cpu().reshape(*kept.shape, 1 if points.dim() == 1 else points.size(-1))
    choice = {"lengths": lengths, "mask": mask, "skip_nonfinite": skip_nonfinite}
    centroid, mean = (oracle.mean(cloud, **choice, dtype=dtype) for dtype in (None, torch.float64))
    parts = [mean]
    if cloud.dtype != torch.float64:
        parts = [mean.float(), (mean - mean.float()).float().where(mean.isfinite(), 0)]
    moved, radii = cloud.to(parts[0].dtype), []
    for part in parts:
        moved = moved - part.unsqueeze(-2)
    moved = moved.to(cloud.dtype)
    for batch in np.ndindex(*kept.shape[:-1]) if scales else []:
        is_kept, means = torch.from_numpy(kept[batch]), [part[batch].tolist() for part in parts]
        moved[batch][is_kept], radius = scaled(moved[batch][is_kept], cloud[batch][is_kept], means)
        radii.append(radius)
    bits = oracle.BITS[cloud.element_size()]
    moved = as_tensor(moved, cloud.dtype, cloud.shape).view(bits)
    moved = torch.where(torch.from_numpy(kept).unsqueeze(-1), moved, cloud.view(bits))
    moved = moved.view(cloud.dtype).reshape(points.shape)
    if not scales:
        return moved
    centroid = centroid.reshape(oracle.cloud_shape(points, False))
    return moved, centroid, as_tensor(radii, cloud.dtype, kept.shape[:-1])


def center(points, **choice):
    return centered(points, False, **choice)


def normalize(points, **choice):
    return centered(points, True, **choice)


def cell_of(position, corner, size):
    if not isinstance(position, float) and corner == int(corner) and size == int(size):
        return (position - int(corner)) // int(size)
    quotient = (float(position) - corner) / size
    return math.floor(quotient) if math.isfinite(quotient) else None


def voxelize(points, size, batch=None, origin=None):
    axes = points.size(1)
    corner = [0] * axes if origin is None else origin.tolist()
    sizes = size * (axes // len(size))
    prefixes = [()] * len(points) if batch is None else [(b,) for b in batch.tolist()]
    members = {}
    for row, (prefix, point) in enumerate(
        zip(prefixes, oracle.on_host(points).tolist(), strict=True)
    ):
        cell = list(map(cell_of, point, corner, sizes))
        if None not in cell and all(b >= 0 for b in prefix):
            members.setdefault((*prefix, *cell), []).append(row)
    cells, inverse, order, ptr = sorted(members), [-1] * len(points), [], [0]
    for voxel, cell in enumerate(cells):
        for row in members[cell]:
            inverse[row] = voxel
        order += members[cell]
        ptr.append(len(order))
    width = axes + (batch is not None)
    lists = (torch.tensor(entries, dtype=torch.int64) for entries in (inverse, order, ptr))
    return torch.tensor(cells, dtype=torch.int64).reshape(len(cells), width), *lists


def feature_type(integers):
    return torch.float32 if integers.element_size() <= 2 else torch.float64


def voxel_means(points, size, features=None, origin=None):
    """What a VoxelAccumulator gives."""
    cells, _, order, ptr = voxelize(points, size, origin=origin)

    def means(x, for_integers):
        dtype = x.dtype if x.is_floating_point() else for_integers
        return oracle.segment(x, ptr, "mean", order, dtype=dtype)

    others = None if features is None else means(features, feature_type(features))
    return cells, means(points, torch.float64), others, ptr.diff()


def voxel_downsample(points, size, batch=None, origin=None):
    """The fields of `voxel_downsample`'s result, without those that may be None."""
    _, inverse, order, ptr = voxelize(points, size, batch, origin)
    dtype = points.dtype if points.is_floating_point() else torch.float64
    return oracle.segment(points, ptr, "mean", order, dtype=dtype), inverse, ptr.diff()


def voxel_sample(points, size, keep="nearest", batch=None, origin=None):
    _, inverse, order, ptr = voxelize(points, size, batch, origin)
    means = oracle.segment(points, ptr, "mean", order, dtype=torch.float64).numpy()
    rows, indices = as_array(points), []
    for mean, members in zip(means, order.split(ptr.diff().tolist()), strict=True):
        squares = np.zeros(len(members))
        for offsets in (rows[members.numpy()] - mean).T if keep == "nearest" else []:
            squares += offsets * offsets
        tied = members[squares == squares.min()].tolist()
        indices.append(min(tied, key=lambda row: rows[row].tolist() if keep == "nearest" else []))
    return torch.tensor(indices, dtype=torch.int64), inverse, ptr.diff()
