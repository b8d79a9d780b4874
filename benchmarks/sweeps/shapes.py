"""The default sweep's points: sums and means over many shapes, types, views and data."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.cases.case import ops
from benchmarks.cases.reductions import ragged
from benchmarks.data.features import FEATURES
from benchmarks.peers import weighted_mean
from benchmarks.sweeps import Point

VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "unaligned": lambda x: x.flatten()[1:-2].view(-1, 3),
    "every other row": lambda x: x[::2],
    "3 of 12 columns": lambda x: x.view(-1, 12)[:, :3],
    "channels first": lambda x: x.view(-1, 64, 1024).mT,
}
DATA: dict[str, Callable[[Tensor], Tensor]] = {
    **FEATURES,
    "centered": lambda x: (x.double() - x.double().mean(0)).float(),
    "cross-entropy gradient": lambda x: (
        (3 * x).softmax(-1) - torch.eye(3)[torch.randint(3, (len(x),))]
    ),
    "rising": lambda x: x.abs().cumsum(0),
    "NaN rows": lambda x: torch.where(x[:, :1] > 1, torch.nan, x),
}


def points(most: int) -> Iterator[Point]:
    mean = functools.partial(torch.mean, dim=-2)
    sizes = [4, 32, 256, 2048, 8192, 65536, 2**20]
    for batch, rows, columns in itertools.product([1, 32, 4096], sizes, [1, 3, 6, 32, 131, 1024]):
        if batch * rows * columns <= most:
            x = torch.randn(batch, rows, columns)
            yield f"mean {batch}x{rows}x{columns}", [x], ops.mean, mean
    for name, shape in itertools.product(
        ["float16", "float64"], [(1024, 3), (2**17, 3), (32, 1024, 256), (2**16, 16, 3)]
    ):
        yield (
            f"mean {shape} {name}",
            [torch.randn(shape, dtype=getattr(torch, name))],
            ops.mean,
            mean,
        )
    cloud = torch.randn(most // 32, 3)
    for name, view in VIEWS.items():
        yield (
            f"mean, {name}",
            [cloud],
            lambda x, v=view: ops.mean(v(x)),
            lambda x, v=view: mean(v(x)),
        )
        yield f"sum, {name}", [cloud], lambda x, v=view: ops.sum(v(x)), lambda x, v=view: v(x).sum()
    for name, change in DATA.items():
        yield f"mean, {name}", [change(cloud)], ops.mean, mean
        yield f"sum, {name}", [change(cloud)], ops.sum, torch.sum
    for shape in [(2**17, 3), (2**13, 32, 4), (32, 1024, 64)]:
        x, mask = torch.randn(shape), torch.rand(shape[:-1]) < 0.8
        yield f"bounds {shape}", [x], ops.bounds, lambda x: (x.amin(-2), x.amax(-2))
        yield f"masked {shape}", [x, mask], lambda x, m: ops.mean(x, None, m), weighted_mean
        weights = torch.rand(shape[:-1])
        yield f"weighted {shape}", [x, weights], lambda x, w: ops.mean(x, weights=w), weighted_mean
    for name in ("bool", "int32", "int64"):
        yield f"sum, {name}", [cloud.to(getattr(torch, name))], ops.sum, torch.sum
    for columns, size in itertools.product([3, 64], [1, 8, 100, 3000, 50_000]):
        rows = most // 16 // columns
        groups = math.ceil(rows / size)
        x, ptr, index = ragged(rows, columns, groups)
        theirs = functools.partial(peers.index_add_mean, groups=groups)
        label = f"{rows}x{columns} in groups of {size}"
        for suffix, values in [("", x), (", softmax", FEATURES["softmax"](x))]:
            yield (
                f"segment {label}{suffix}",
                [values, ptr, index],
                lambda x, p, _: ops.segment(x, p),
                lambda x, _, i, f=theirs: f(x, i),
            )
        ours = functools.partial(ops.scatter, num_groups=groups)
        yield f"scatter {label}", [x, index[torch.randperm(rows)]], ours, theirs
