"""Seeded clouds that are hard to search: full of ties, of uneven density, or of extreme scale."""

import numpy as np
import torch


def _duplicates(rng, rows):
    points = rng.random((rows, 3))
    return np.where(rng.random((rows, 1)) < 0.6, points[:1], points)


def _far_point(rng, rows):
    return rng.random((rows, 3)) + 1e9 * (np.arange(rows) == rows // 2)[:, None]


def _holes(rng, rows):
    odd = rng.choice([np.nan, np.inf, -np.inf], (rows, 3))
    return np.where(rng.random((rows, 3)) < 0.15, odd, rng.normal(size=(rows, 3)))


def _sphere(rng, rows):
    """A sphere's surface and its center, from which all distances tie or nearly tie."""
    points = rng.normal(size=(rows, 3))
    return points / np.linalg.norm(points, axis=1)[:, None] * (np.arange(rows) % 50 > 0)[:, None]


def _lattice(rng, rows):
    """Whole numbers, with zeros of both signs."""
    half = round(rows ** (1 / 3) / 2)
    return rng.integers(0, half + 1, (rows, 3)) * rng.choice([-1.0, 1.0], (rows, 3))


CLOUDS = {
    "uniform": lambda rng, rows: rng.random((rows, 3)),
    "lattice": _lattice,
    "duplicates": _duplicates,
    "identical": lambda rng, rows: np.full((rows, 3), 0.7),
    "far point": _far_point,
    "line": lambda rng, rows: rng.normal(size=(rows, 1)) * [1, -2, 3],
    "line across x": lambda rng, rows: rng.random((rows, 1)) * [0, -0.1, 1],
    "sheet": lambda rng, rows: rng.normal(size=(rows, 3)) * [1, 1, 1e-4],
    "utm": lambda rng, rows: rng.random((rows, 3)) * 30 + [5e5, 5.4e6, 300],
    "scales": lambda rng, rows: (
        rng.normal(size=(rows, 3)) * 10.0 ** rng.integers(-44, 38, (rows, 1))
    ),
    "holes": _holes,
    "sphere": _sphere,
}


def awkward_cloud(kind, rows, dtype=torch.float32, rng=None):
    return torch.from_numpy(CLOUDS[kind](rng or np.random.default_rng(rows), rows)).to(dtype)
