"""Small models that the suites of gradients, scripting, export and streams all run.

An operator joins all those suites by adding a row to `ROWS`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

import torch_reduce as tr

ops = torch.ops.reduce


def lengths_of(x: Tensor) -> Tensor:
    return x.size(1) - 2 * torch.arange(x.size(0), device=x.device)


def mask_of(x: Tensor) -> Tensor:
    return torch.arange(x.size(1), device=x.device) % 3 != 1


def index_of(x: Tensor) -> Tensor:
    """An index that leaves some rows out, and leaves the last of 4 groups empty."""
    return torch.arange(x.size(1), device=x.device) % 4 - 1


def ptr_of(x: Tensor) -> Tensor:
    """Offsets with an empty group, and with rows outside every group."""
    return (torch.arange(4, device=x.device) - 1).clamp(min=0) * (x.size(1) - 2) // 2 + 1


def order_of(x: Tensor) -> Tensor:
    """An order that repeats some rows, skips others, and is shorter than N."""
    return torch.arange(1, x.size(1), device=x.device).flip(0) // 2 * 2


def joined(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.flatten() for part in parts])


# Each model below takes a float `[2, N, 3]` tensor, returns one tensor, and can be scripted.


def flat_sum(x: Tensor) -> Tensor:
    return ops.sum(x)


def wide_sum(x: Tensor) -> Tensor:
    return tr.sum(x[:, :, :2], torch.float64)


def over_dims(x: Tensor) -> Tensor:
    sums, lone = tr.sum(x, dim=(0, -1), keepdim=True), ops.sum(x[0, 0, 0], dim=0)
    return joined([sums, lone, tr.mean(x, dim=-1), ops.mean(x, dim=[2, 0], keepdim=True)])


def mean(x: Tensor) -> Tensor:
    return ops.mean(x)


def mean_of_scalars(x: Tensor) -> Tensor:
    return tr.mean(x[0, :, 0], keepdim=True) + tr.mean(x[1, :, 1], mask=mask_of(x))


def chosen_mean(x: Tensor) -> Tensor:
    return tr.mean(x, lengths_of(x), mask_of(x), None, True, True, 0.5, torch.float64)


def weighted_mean(x: Tensor) -> Tensor:
    return tr.mean(x[:, :, :2], lengths_of(x), weights=x[0, :, 2].abs() + 1, fill=0)


def bounds(x: Tensor) -> Tensor:
    box = tr.bounds(x, mask=mask_of(x))
    return torch.stack([box.min, box.max])


def covariance(x: Tensor) -> Tensor:
    moments = tr.covariance(x, lengths_of(x))
    return joined([moments.mean, moments.cov])


def weighted_covariance(x: Tensor) -> Tensor:
    moments = tr.covariance(x[:, :, :2], mask=mask_of(x), weights=x[0, :, 2].abs() + 1, fill=0)
    return joined([moments.mean, moments.cov, tr.covariance(x[1, :, 2], correction=0).cov])


def group_covariance(x: Tensor) -> Tensor:
    weights = x[1, 1:, 0].abs() + 1
    near = tr.group_covariance(x[0], index_of(x)[1:], 4, None, order_of(x), weights, 0, 0.5)
    scalars = tr.group_covariance(x[1, :, 1], ptr=ptr_of(x), fill=0)
    return joined([near.mean, near.cov, scalars.mean, scalars.cov])


def segment(x: Tensor) -> Tensor:
    return torch.stack([tr.segment(x[0], ptr_of(x)), ops.segment(x[1], ptr_of(x), "max", fill=-1)])


def ordered_segment(x: Tensor) -> Tensor:
    rows, order = x.transpose(0, 1), index_of(x) + 1
    return tr.segment(rows, ptr_of(x), "sum", order) + tr.segment(rows, ptr_of(x), "min", order)


def scatter(x: Tensor) -> Tensor:
    return torch.stack([tr.scatter(x[0], index_of(x), 4), tr.scatter(x[1], index_of(x), 4, "min")])


def weighted_groups(x: Tensor) -> Tensor:
    rows, source, target = x.transpose(0, 1), order_of(x), index_of(x)[1:]
    sums = tr.scatter(rows, target, 4, "sum", order=source, weights=rows[1:, :, 0])
    order, ptr = tr.group(index_of(x), 4)
    means = tr.segment(rows, ptr, "mean", order, 0.5, torch.float64, rows[:, :1].abs() + 1)
    return joined([sums.double(), means])


def group_extremes(x: Tensor) -> Tensor:
    lowest = tr.group_min(x[0], ptr=ptr_of(x), fill=-1.5)
    highest = tr.group_max(x[1], index_of(x)[1:], 4, order=order_of(x))
    return joined([lowest.values, highest.values, lowest.indices.float(), highest.indices.float()])


def gathered_softmax(x: Tensor) -> Tensor:
    scores = tr.gather(x[0], torch.stack([index_of(x)[1:], order_of(x)], 1), 0.5)
    return joined(
        [tr.group_softmax(scores, index_of(x)[1:], 4), tr.group_softmax(x[1], ptr=ptr_of(x))]
    )


def center(x: Tensor) -> Tensor:
    return tr.center(x, mask=mask_of(x))


def normalize(x: Tensor) -> Tensor:
    points, centroid, radius = tr.normalize(x, lengths_of(x), skip_nonfinite=True)
    return joined([points, centroid, radius])


def voxel_downsample(x: Tensor) -> Tensor:
    voxels = tr.voxel_downsample(x[0], 2, x[1], index_of(x), [0.5, 0.5, 0.5])
    features = voxels.features
    assert features is not None
    return voxels.points + features


def voxel_sample(x: Tensor) -> Tensor:
    """Gives each point its voxel's results: torch 2.8's Inductor cannot join unknown lengths."""
    nearest, first = tr.voxel_sample(x[0], 2), tr.voxel_sample(x[0], 2, "first")
    voxels = tr.voxelize(x[0], 2)
    labelled = tr.voxel_downsample((x[0] * 9).int(), 18, x[1] > 0, reduce="mode")
    labels = labelled.features
    assert labels is not None
    return joined(
        [
            nearest.indices[nearest.inverse],
            first.indices[first.inverse],
            voxels.ptr[voxels.inverse],
            voxels.ptr[voxels.inverse + 1],
            labels[labelled.inverse].long(),
        ]
    )


def neighbors(x: Tensor) -> Tensor:
    own = tr.neighbors(x, 3)
    other = tr.neighbors(x[0], 4, x[1, 1:], 2.0, index_of(x), index_of(x)[:-1])
    nearby = other.squared_distances.masked_fill(other.indices < 0, 0)
    return joined([own.squared_distances, nearby, own.indices.float(), other.indices.float()])


def eigh(x: Tensor) -> Tensor:
    values, vectors = tr.eigh(tr.covariance(x).cov)
    return joined([values, vectors])


def normals(x: Tensor) -> Tensor:
    facing = tr.normals(x, 5, viewpoint=[0.0, 1.0, 9.0])
    batched = tr.normals(x[0], 4, 99.0, index_of(x) * 0, x[1])
    return joined([facing.normals, facing.curvature, batched.normals])


def labels(x: Tensor) -> Tensor:
    whole = (x * 2).long()
    return joined(
        [tr.scatter(whole[0], index_of(x), 4, "mode"), tr.bounds(whole, lengths_of(x)).max]
    )


def states(x: Tensor) -> Tensor:
    return tr.finish(tr.partial(x) + tr.partial(x, mask=mask_of(x)), "mean", torch.float64)


@dataclass
class Row:
    function: Callable[[Tensor], Tensor]
    differentiable: bool = True
    fixed_shapes: bool = True  # needed for vmap and CUDA graphs
    onnx_refuses: str | None = None

    def module(self):
        return Model(self.function)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Trainable(Model):
    """A model whose operators' inputs need gradients, so autograd may call private operators."""

    def __init__(self, function):
        super().__init__(function)
        self.one = torch.nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x * self.one)


ROWS = [
    Row(flat_sum),
    Row(wide_sum),
    Row(mean),
    Row(mean_of_scalars),
    Row(chosen_mean),
    Row(weighted_mean),
    Row(bounds),
    Row(covariance),
    Row(segment),
    Row(ordered_segment),
    Row(scatter),
    Row(weighted_groups),
    Row(group_extremes),
    Row(gathered_softmax),
    Row(over_dims),
    Row(weighted_covariance),
    Row(group_covariance),
    Row(center),
    Row(normalize),
    Row(voxel_sample, differentiable=False, fixed_shapes=False, onnx_refuses="voxelize"),
    Row(labels, differentiable=False, onnx_refuses="mode"),
    Row(voxel_downsample, fixed_shapes=False, onnx_refuses="voxelize"),
    Row(states, differentiable=False, onnx_refuses="partial"),
    Row(neighbors, onnx_refuses="neighbors"),
    Row(eigh, onnx_refuses="eigh"),
    Row(normals, onnx_refuses="normals"),
]


def rows(**wanted):
    """A parametrisation over the rows with these attributes."""
    chosen = [row for row in ROWS if all(getattr(row, k) == v for k, v in wanted.items())]
    return pytest.mark.parametrize("row", chosen, ids=lambda row: row.function.__name__)


def cloud(device, points=11, dtype=torch.float32):
    return torch.randn(2, points, 3, dtype=dtype).to(device)


def loss_of(result: Tensor) -> Tensor:
    """A loss whose gradient varies from entry to entry, and has the same bits on every device."""
    return (result + 1).square().sum()


def gradient(function, x, **options):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(loss_of(function(x)), x, **options)[0]


def traced_gradients(functions, x):
    """A graph of the functions' gradients, as a force model has, which calls private operators."""
    return make_fx(lambda x: [gradient(each, x) for each in functions], tracing_mode="symbolic")(x)


def every_row(x: Tensor) -> list[Tensor]:
    """All the models in one function, for checks that are too slow to repeat for each row."""
    return [row.function(x) for row in ROWS]
