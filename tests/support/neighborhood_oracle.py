"""References for neighbours, by brute force, and checks of eigenpairs by their residuals."""

import math
from dataclasses import dataclass

import numpy as np
import oracle
import torch
from oracle import FORMATS, as_array

NARROW = oracle.FLOATS[:3]
# The most that float64 arithmetic may add to an error, in last places of the largest eigenvalue.
FLOAT64_ULPS = 8


def _as_clouds(points, batch, real):
    """The points as `[clouds, N, D]`, and each row's cloud within those, or -1 if it has none."""
    array = as_array(points).astype(real).reshape(math.prod(points.shape[:-2]), *points.shape[-2:])
    numbers = 0 if batch is None else batch.cpu().numpy().clip(min=-1)
    return array, np.where(np.isfinite(array).all(-1), numbers, -1)


def _nearest(points, rows, query, k, limit):
    """`rows` are those that the query may find, in the order of the tie rule."""
    distances = np.zeros(len(rows), points.dtype)
    for column, coordinate in zip(points.T, query, strict=True):
        distances += (column - coordinate) ** 2
    if len(rows) > k:
        limit = min(limit, np.partition(distances, k - 1)[k - 1])
    near = np.flatnonzero(distances <= limit)
    near = near[np.argsort(distances[near], kind="stable")[:k]]
    return rows[near], distances[near]


@np.errstate(over="ignore", under="ignore")
def neighbors(points, k, queries=None, radius=None, batch=None, query_batch=None):
    if queries is None:
        queries, query_batch = points, batch
    real = np.float32 if points.dtype in NARROW and queries.dtype in NARROW else np.float64
    limit = real(math.inf if radius is None else radius * radius)
    sought, wanted = _as_clouds(queries, query_batch, real)
    indices = np.full((*wanted.shape, k), -1)
    distances = np.full(indices.shape, math.inf, real)
    for cloud, (array, numbers) in enumerate(zip(*_as_clouds(points, batch, real), strict=True)):
        order = np.lexsort(array.T[::-1])
        for number in np.unique(wanted[cloud][wanted[cloud] >= 0]):
            rows = order[numbers[order] == number]
            candidates = np.asfortranarray(array[rows])
            for query in np.flatnonzero(wanted[cloud] == number):
                found, squares = _nearest(candidates, rows, sought[cloud, query], k, limit)
                indices[cloud, query, : len(found)] = found
                distances[cloud, query, : len(found)] = squares
    shape = (*queries.shape[:-1], k)
    return torch.from_numpy(indices).view(shape), torch.from_numpy(distances).view(shape)


def _slack(dtype):
    """The relative error that results of `dtype` may have: their rounding, and float64's errors."""
    return 2.0 ** (1 - FORMATS[dtype][0]) + FLOAT64_ULPS * 2.0**-52


def _scaled(matrices):
    """Finite matrices over a power of two near their largest entry, and that power's exponent."""
    exponents = np.frexp(abs(matrices).max((1, 2), initial=0))[1]
    return np.ldexp(matrices.astype(np.longdouble), -exponents[:, None, None]), exponents


@dataclass
class Eigenpairs(oracle.Unspecified):
    """Orthonormal vectors with small residuals prove that the eigenvalues are as near."""

    matrices: torch.Tensor

    def assert_holds(self, actual, context=""):
        dtype, shape = self.matrices.dtype, self.matrices.shape
        assert [(r.dtype, r.shape) for r in actual] == [(dtype, shape[:-1]), (dtype, shape)], (
            context
        )
        count, columns = math.prod(shape[:-2]), shape[-1]
        lower = np.tril(as_array(self.matrices).reshape(count, columns, columns))
        values = as_array(actual[0]).reshape(count, columns)
        vectors = as_array(actual[1]).reshape(lower.shape)
        finite = np.isfinite(lower).all((1, 2))
        assert np.isnan(values[~finite]).all() and np.isnan(vectors[~finite]).all(), context
        lower, values, vectors = lower[finite], values[finite], vectors[finite]
        assert (values[:, :-1] <= values[:, 1:]).all(), f"{context}: not rising"
        largest = np.take_along_axis(vectors, abs(vectors).argmax(1)[:, None], 1)
        assert (largest > 0).all(), f"{context}: wrong sign"
        vectors = vectors.astype(np.longdouble)
        skew = vectors.swapaxes(1, 2) @ vectors - np.eye(columns)
        assert (abs(skew) <= _slack(dtype)).all(), f"{context}: not orthonormal"

        matrices, exponents = _scaled(lower + np.tril(lower, -1).swapaxes(1, 2))
        reference = np.linalg.eigvalsh(matrices.astype(np.float64))
        precision, top = FORMATS[dtype]
        # An eigenvalue may be too large for the type, or so small that it has fewer bits.
        unit = np.ldexp(np.longdouble(1), -exponents)[:, None]
        overflows = np.isinf(values)
        assert (abs(reference) >= unit * 1.99 * 2.0**top)[overflows].all(), context
        values = np.where(overflows, reference, values * unit)
        slack = _slack(dtype) * abs(reference).max(1, keepdims=True, initial=0)
        slack = slack * np.where(overflows, 2, 1) + unit * 2.0 ** (2 - top - precision)
        residuals = abs(matrices @ vectors - vectors * values[:, None]).max(1, initial=0)
        assert (residuals <= 1.5 * slack).all(), f"{context}: large residual"


@dataclass
class Normals(oracle.Unspecified):
    points: torch.Tensor
    k: int = 30
    radius: float | None = None
    batch: torch.Tensor | None = None
    viewpoint: torch.Tensor | None = None

    @np.errstate(all="ignore")
    def assert_holds(self, actual, context=""):
        points, shape = self.points, self.points.shape
        dtype = points.dtype if points.is_floating_point() else torch.float64
        assert [(r.dtype, r.shape) for r in actual] == [(dtype, shape), (dtype, shape[:-1])], (
            context
        )
        indices = neighbors(points, self.k, None, self.radius, self.batch)[0].numpy()
        array = as_array(points)
        patches = np.take_along_axis(array[..., None, :, :], indices[..., None], -2)
        patches, found = patches.reshape(-1, self.k, 3), indices.reshape(-1, self.k, 1) >= 0
        vectors, curvature = as_array(actual[0]).reshape(-1, 3), as_array(actual[1]).ravel()
        few = found.sum((1, 2)) < 3
        assert np.isnan(vectors[few]).all() and np.isnan(curvature[few]).all(), context

        offsets = np.where(found, patches.astype(np.longdouble) - patches[:, :1], 0)
        offsets = np.where(found, offsets - offsets.sum(1)[:, None] / found.sum(1)[:, None], 0)
        # Squares that leave float64's range, and a mean that float64 cannot tell from the points,
        # are beyond the promise.
        spread, size = abs(offsets).max((1, 2)), abs(np.where(found, patches, 0)).max((1, 2))
        checked = ~few & (size < 1e150) & ((spread == 0) | (spread > size * 1e-8 + 1e-150))
        matrices = _scaled((offsets.swapaxes(1, 2) @ offsets)[checked])[0].astype(np.float64)
        values, normals = np.linalg.eigvalsh(matrices), vectors[checked]
        slack = 4 * _slack(dtype)
        assert (abs((normals**2).sum(1) - 1) <= slack).all(), f"{context}: not of unit length"
        residuals = (matrices @ normals[..., None])[..., 0] - values[:, :1] * normals
        assert (abs(residuals) <= slack * values[:, 2:]).all(), f"{context}: wrong normal"
        expected = np.nan_to_num(values[:, 0] / values.sum(1))
        assert (abs(curvature[checked] - expected) <= slack).all(), f"{context}: wrong curvature"
        if self.viewpoint is not None:
            sights = (as_array(self.viewpoint) - array).reshape(-1, 3)[checked]
            facing = (normals * sights).sum(1) + slack * abs(sights).sum(1)
            assert not (facing < 0).any(), f"{context}: faces away"
