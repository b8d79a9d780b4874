"""The contract of covariances, centring and voxels, on top of the oracle's exact sums."""

import math
from fractions import Fraction

import numpy as np
import oracle
import torch
from oracle import as_array, as_tensor, exact_sum, round_to


def moments(rows, weights, correction, fill, dtype):
    """One group's means and matrix, as flat lists. Without weights, each row counts once."""
    fill = math.nan if fill is None else fill

    def mean(column, own_type, own_fill):
        if weights is None:
            return oracle.combine(column, "mean", own_type, own_fill)
        return oracle.weighted_mean(column, weights, own_type, own_fill)

    def entry(products):
        total = len(rows) if weights is None else exact_sum(weights)
        if isinstance(total, float):
            return math.nan
        if total == 0 or total <= correction:
            return round_to(fill, dtype)
        above = exact_sum(products if weights is None else weights * products)
        return above if isinstance(above, float) else round_to(above / (total - correction), dtype)

    with np.errstate(all="ignore"):
        offsets = (rows - [mean(column, torch.float64, math.nan) for column in rows.T]).T
        matrix = [entry(a * b) for a in offsets for b in offsets]
    return [mean(column, dtype, fill) for column in rows.T], matrix


def stacked_moments(x, groups, shape, correction, fill, dtype):
    dtype = dtype or x.dtype
    found = [moments(rows, weights, correction, fill, dtype) for rows, weights in groups]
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
    groups = ((rows, None if weights is None else own) for rows, own in clouds)
    return stacked_moments(
        points, groups, oracle.cloud_shape(points, False), correction, fill, dtype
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
        (rows[members.rows[own]], None if factors is None else factors[own])
        for own in members.split()
    )
    return stacked_moments(x, groups, (members.num_groups, *x.shape[1:]), correction, fill, dtype)


def distance(row):
    """As float64 would give it with no limit to its exponent, and then rounded up to a float64."""
    if not all(map(math.isfinite, row)) or not any(row):
        return sum(map(abs, row))
    shift = math.frexp(max(map(abs, row)))[1]
    squares = 0.0
    for value in row:
        squares += math.ldexp(value, -shift) * math.ldexp(value, -shift)
    return rounded_up(Fraction(math.sqrt(squares)) * Fraction(2) ** shift, torch.float64)


def rounded_up(value, dtype):
    nearest = torch.tensor(round_to(value, dtype), dtype=dtype)
    return (nearest.nextafter(nearest + math.inf) if nearest.item() < value else nearest).item()


def centred(points, scales, lengths=None, mask=None, skip_nonfinite=False):
    """In torch's own arithmetic, whose differences and quotients are correctly rounded."""
    _, kept = oracle.kept_points(points, lengths, mask, skip_nonfinite)
    cloud = points.detach().cpu().reshape(*kept.shape, 1 if points.dim() == 1 else points.size(-1))
    centroid = oracle.mean(cloud, lengths, mask, skip_nonfinite=skip_nonfinite)
    moved, radii = cloud - centroid.unsqueeze(-2), []
    for batch in np.ndindex(*kept.shape[:-1]) if scales else []:
        lengths = [distance(row) for row in as_array(moved[batch])[kept[batch]].tolist()]
        radii.append(rounded_up(float(np.max([0.0, *lengths])), cloud.dtype))
        if radii[-1] == math.inf:
            moved[batch] = torch.zeros(()).copysign(moved[batch])
        elif radii[-1] != 0:
            moved[batch] /= torch.full_like(moved[batch], radii[-1])
    bits = oracle.BITS[cloud.element_size()]
    moved = as_tensor(moved, cloud.dtype, cloud.shape).view(bits)
    moved = torch.where(torch.from_numpy(kept).unsqueeze(-1), moved, cloud.view(bits))
    moved = moved.view(cloud.dtype).reshape(points.shape)
    if not scales:
        return moved
    centroid = centroid.reshape(oracle.cloud_shape(points, False))
    return moved, centroid, as_tensor(radii, cloud.dtype, kept.shape[:-1])


def center(points, **choice):
    return centred(points, False, **choice)


def normalize(points, **choice):
    return centred(points, True, **choice)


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
    """Without the fields that may be None."""
    _, inverse, order, ptr = voxelize(points, size, batch, origin)
    dtype = points.dtype if points.is_floating_point() else torch.float64
    return oracle.segment(points, ptr, "mean", order, dtype=dtype), inverse, ptr.diff()


def voxel_sample(points, size, keep="nearest", batch=None, origin=None):
    _, inverse, order, ptr = voxelize(points, size, batch, origin)
    means = oracle.segment(points, ptr, "mean", order, dtype=torch.float64).numpy()
    rows, indices = as_array(points), []
    for mean, own in zip(means, order.split(ptr.diff().tolist()), strict=True):
        squares = np.zeros(len(own))
        for offsets in (rows[own.numpy()] - mean).T if keep == "nearest" else []:
            squares += offsets * offsets
        indices.append(own[squares.argmin()])
    return torch.tensor(indices, dtype=torch.int64), inverse, ptr.diff()
