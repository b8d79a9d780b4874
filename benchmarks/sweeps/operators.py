"""The sweep's points for the operators built on sums, and for backward passes."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import torch

import torch_reduce as tr
from benchmarks import peers
from benchmarks.cases.case import Function
from benchmarks.data import distributions
from benchmarks.peers.toolkits import OURS, PEERS
from benchmarks.sweeps import Point, with_training

KITS = OURS, PEERS["torch"]
CLOUD_PAIRS: dict[str, tuple[Function, Function]] = {
    "mean": (tr.mean, lambda x: x.mean(-2)),
    "center": (tr.center, lambda x: x - x.mean(-2, keepdim=True)),
    "normalize": (lambda x: tr.normalize(x).points, peers.normalize),
    "covariance": (lambda x: tr.covariance(x).cov, peers.covariance),
}


def label_of(x: torch.Tensor) -> str:
    return "x".join(map(str, x.shape))


def cloud_points(elements: int) -> Iterator[Point]:
    for rows, columns in itertools.product([16, 1024, 2**16], [3, 6, 16]):
        x = torch.randn(math.ceil(elements / rows / columns), rows, columns)
        label = label_of(x)
        for name, pair in CLOUD_PAIRS.items():
            yield f"{name} {label}", [x], *pair
        for name in ("mean", "covariance"):
            yield f"{name} {label}, float64", [x.double()], *CLOUD_PAIRS[name]
        yield f"center {label}, channels first", [x.mT.contiguous().mT], *CLOUD_PAIRS["center"]
        tiny = x.index_fill(1, torch.tensor([0]), 1e-20)
        yield f"covariance {label}, with a tiny point", [tiny], *CLOUD_PAIRS["covariance"]
        yield (
            f"weighted covariance {label}",
            [x, torch.rand(x.shape[:-1]) + 0.5],
            lambda x, weights: tr.covariance(x, weights=weights).cov,
            peers.weighted_covariance,
        )
    for rows, name in itertools.product([4, 256, 4096], ["mean", "center", "normalize"]):
        x = torch.randn(rows, elements // rows)
        yield f"{name} {label_of(x)}", [x], *CLOUD_PAIRS[name]
    for rows in (2, 4):
        x = torch.randn(elements // rows, rows, dtype=torch.float64)
        ours, theirs = partial(tr.mean, dim=1), partial(torch.mean, dim=1)
        yield f"mean {label_of(x)} float64, dim 1", [x], ours, theirs


def weights_points(elements: int) -> Iterator[Point]:
    """The weights are the second input, whose gradient the sweep takes."""
    for rows in (4, 256, 4096, elements // 4):
        x = torch.randn(rows, elements // rows)
        yield (
            f"weighted mean {label_of(x)}, for its weights",
            [x, torch.rand(rows)],
            lambda x, weights: tr.mean(x, weights=weights),
            peers.weighted_mean,
        )


def group_points(elements: int) -> Iterator[Point]:
    for columns, size in itertools.product([1, 3, 64], [1, 8, 3000, 200_000]):
        rows = elements // columns
        groups = math.ceil(rows / size)
        x, index = torch.randn(rows, columns), distributions.even(rows, groups)
        label = f"{label_of(x)} in groups of {size}"
        for reduce in ("sum", "max"):
            ours, theirs = (partial(kit.scatter, groups=groups, reduce=reduce) for kit in KITS)
            yield f"scatter {reduce} {label}", [x, index], ours, theirs
        ours, theirs = (partial(kit.softmax, groups=groups) for kit in KITS)
        yield f"softmax {label}", [x, index], ours, theirs
        yield f"gather {label}", [x[:groups].clone(), index], OURS.gather, PEERS["torch"].gather
        for suffix, values in [("", x), (", most rows tied", (x - 3).relu())]:
            yield (
                f"group_max {label}{suffix}",
                [values, index],
                lambda x, i, n=groups: tr.group_max(x, i, n).values,
                partial(peers.scatter_reduce_max, groups=groups),
            )
        if size > 1:
            yield (
                f"mode of 20 labels, {label}",
                [torch.randint(20, x.shape), index],
                partial(tr.scatter, num_groups=groups, reduce="mode"),
                partial(peers.mode_by_counts, groups=groups, labels=20),
            )


def uneven_points(elements: int) -> Iterator[Point]:
    busy = partial(distributions.few_busy, busy=elements // 2**14)
    ways: dict[str, distributions.Distribution] = {
        "even": distributions.even,
        "power law": distributions.power_law,
        "few busy": busy,
    }
    for columns, name in itertools.product([3, 16], ways):
        rows = elements // 4 // columns
        groups = rows // 16
        x, index = torch.randn(rows, columns), ways[name](rows, groups).sort().values
        inputs = [x, index, distributions.offsets(index, groups)]
        label = f"{label_of(x)} in {groups} segments, {name}"
        yield (
            f"segment mean {label}",
            inputs,
            lambda x, _, ptr: tr.segment(x, ptr),
            lambda x, i, _, n=groups: peers.index_add_mean(x, i, n),
        )
        yield (
            f"group_covariance {label}",
            inputs,
            lambda x, _, ptr: tr.group_covariance(x, ptr=ptr, fill=0).cov,
            lambda x, i, _, n=groups: peers.group_covariance(x, i, n),
        )


def accumulator_points(elements: int) -> Iterator[Point]:
    """A VoxelAccumulator that takes the cloud in four chunks, beside torch on the whole cloud."""

    def accumulate(points: torch.Tensor, features: torch.Tensor, size: float) -> object:
        accumulator = tr.VoxelAccumulator(size)
        for chunk in zip(points.chunk(4), features.chunk(4), strict=True):
            accumulator.update(*chunk)
        return accumulator.result()

    for columns, size in itertools.product([1, 256], [0.05, 100.0]):
        rows = elements // (3 + columns)
        yield (
            f"VoxelAccumulator of {rows} points with {columns} features, size {size:g}",
            [torch.randn(rows, 3), torch.randn(rows, columns)],
            partial(accumulate, size=size),
            lambda points, features, size=size: peers.unique_downsample(points, size, features),
        )


def operator_points(most: int) -> Iterator[Point]:
    elements = most // 16
    for source in (cloud_points, group_points, uneven_points):
        yield from with_training(source(elements))
    yield from with_training(weights_points(elements), differentiated=1)
    yield from accumulator_points(elements)
