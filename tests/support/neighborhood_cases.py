"""Seeded random calls of neighbors, eigh and normals, for random_cases.py."""

import math

import neighborhood_oracle
import numpy as np
import oracle
import torch
from awkward_clouds import CLOUDS, awkward_cloud

import torch_reduce

# Brute force takes a time that grows with the square of this.
MOST_ROWS = 1500


def _points(draw, shape, dtype=None):
    if dtype is None and draw.chance(0.1):
        return draw.values(shape, integers=True)
    dtype = dtype or draw.pick([*oracle.FLOATS, torch.float32, torch.float32])
    if draw.chance(0.25):
        return draw.values(shape, dtype=dtype)
    rows = awkward_cloud(draw.pick(list(CLOUDS)), math.prod(shape[:-1]), dtype, draw.rng)
    return rows[:, : shape[-1]].reshape(shape)


def _batch(draw, rows, step):
    numbers = (draw.skewed(rows) * draw.pick([1, 3, 40])).astype(np.int64) * step
    numbers[draw.rng.random(rows) < draw.pick([0, 0.1])] = -2
    numbers = np.sort(numbers) if draw.chance(0.5) else numbers
    return draw.indices(numbers) if step == 1 else torch.from_numpy(numbers)


def _search(draw, dimensions):
    """The arguments that neighbors and normals share, and the step between numbers of clouds."""
    clouds, step = draw.pick([(), (), (), (draw.size(20),), (2, 3)]), draw.pick([1, 1, 2**57])
    rows = draw.size(min(draw.elements // 4, MOST_ROWS) // max(math.prod(clouds), 1))
    case = {"points": _points(draw, (*clouds, rows, dimensions))}
    case["k"] = draw.pick([1, 3, 16, 30, 32, 33, 64, 65, 128, 1 + draw.size(127)])
    case["radius"] = draw.pick([None, None, None, 0.0, 0.1, 1.0, math.sqrt(3), 1e30])
    if not clouds and draw.chance(0.4):
        case["batch"] = _batch(draw, rows, step)
    return case, step


def neighbors_case(draw):
    case, step = _search(draw, draw.pick([1, 2, 3, 3, 3]))
    if draw.chance(0.5):
        points = case["points"]
        shape = (*points.shape[:-2], draw.size(points.size(-2) + 5), points.size(-1))
        same = points.dtype if points.is_floating_point() and draw.chance(0.8) else None
        case["queries"] = _points(draw, shape, same)
        if "batch" in case:
            case["query_batch"] = _batch(draw, shape[0], step)
    return torch_reduce.neighbors, neighborhood_oracle.neighbors, case


def normals_case(draw):
    case = _search(draw, 3)[0]
    if draw.chance(0.5):
        case["viewpoint"] = draw.values(draw.pick([(3,), case["points"].shape]))
    return torch_reduce.normals, neighborhood_oracle.Normals, case


def eigh_case(draw):
    columns, count = draw.pick([1, 2, 3, 3, 3]), draw.size(min(draw.elements // 9, 5000))
    shape = (*draw.pick([(), (count,), (count,), (2, count // 2)]), columns, columns)
    matrices = draw.rows(math.prod(shape), ()).reshape(shape)
    return torch_reduce.eigh, neighborhood_oracle.Eigenpairs, {"matrices": matrices}
