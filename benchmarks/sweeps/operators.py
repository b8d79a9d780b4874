"""The sweep's points for the operators built on sums, and for backward passes."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import torch

import torch_reduce as tr
from benchmarks import peers
from benchmarks.cases.case import Function
from benchmarks.cases.reductions import ragged
from benchmarks.measure.training import forward_and_backward
from benchmarks.peers.toolkits import OURS, PEERS
from benchmarks.sweeps import Point


def cloud_points(most: int) -> Iterator[Point]:
    pairs: dict[str, tuple[Function, Function]] = {
        "mean": (tr.mean, lambda x: x.mean(-2)),
        "center": (tr.center, lambda x: x - x.mean(-2, keepdim=True)),
        "normalize": (lambda x: tr.normalize(x).points, peers.normalize),
        "covariance": (lambda x: tr.covariance(x).cov, peers.covariance),
    }
    for rows, columns in itertools.product([16, 1024, 2**16], [3, 6, 16]):
        x = torch.randn(math.ceil(most / 16 / rows / columns), rows, columns)
        label = "x".join(map(str, x.shape))
        for name, (ours, theirs) in pairs.items():
            yield f"{name} {label}", [x], ours, theirs
        yield f"covariance {label}, float64", [x.double()], *pairs["covariance"]
        yield (
            f"weighted covariance {label}",
            [x, torch.rand(x.shape[:-1]) + 0.5],
            lambda x, weights: tr.covariance(x, weights=weights).cov,
            peers.weighted_covariance,
        )


def group_points(most: int) -> Iterator[Point]:
    for columns, size in itertools.product([1, 3, 64], [1, 8, 3000]):
        rows = most // 16 // columns
        groups = math.ceil(rows / size)
        x, _, index = ragged(rows, columns, groups)
        index = index[torch.randperm(rows)]
        label = f"{rows}x{columns} in groups of {size}"
        kits = OURS, PEERS["torch"]
        for reduce in ("sum", "max"):
            ours, theirs = (partial(kit.scatter, groups=groups, reduce=reduce) for kit in kits)
            yield f"scatter {reduce} {label}", [x, index], ours, theirs
        ours, theirs = (partial(kit.softmax, groups=groups) for kit in kits)
        yield f"softmax {label}", [x, index], ours, theirs
        yield f"gather {label}", [x[:groups].clone(), index], OURS.gather, PEERS["torch"].gather


def operator_points(most: int) -> Iterator[Point]:
    """Yields each point twice: forward only, and then forward and backward."""
    for name, inputs, ours, theirs in itertools.chain(cloud_points(most), group_points(most)):
        yield name, inputs, ours, theirs
        incoming = torch.randn_like(theirs(*inputs))
        leaves = [inputs[0].detach().requires_grad_(), *inputs[1:]]
        steps = [partial(forward_and_backward, function, incoming) for function in (ours, theirs)]
        yield f"train {name}", leaves, steps[0], steps[1]
