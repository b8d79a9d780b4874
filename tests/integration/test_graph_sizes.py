"""A recorded graph recomputes each size and number that came from its inputs, or is refused."""

import pytest
import torch
from oracle import assert_same_bits
from recorders import (
    TRACED,
    exported,
    exported_for_any_rows,
    made_fx,
    made_symbolic,
    needs_jit,
    traced,
)

import torch_reduce as tr

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")

SIZES = {
    "left out": lambda x, index: None,
    "from a shape": lambda x, index: x.size(0),
    "from the data": lambda x, index: torch.cat([index, index.new_zeros(1)]).max() + 2,
}


@pytest.mark.parametrize("record", [exported_for_any_rows, made_symbolic, TRACED])
@pytest.mark.parametrize("source", SIZES)
def test_the_number_of_groups_follows_the_input(source, record, device):
    def grouped(x, index):
        size = SIZES[source](x, index)
        return (
            tr.scatter(x, index, size),
            *tr.group(index, size),
            *tr.group_min(x, index, size),
            *tr.group_max(x, index, size),
            tr.group_softmax(x, index, size),
            *tr.group_covariance(x, index, size),
        )

    def inputs(entries):
        index = torch.tensor(entries, dtype=torch.int64, device=device)
        return torch.randn(len(entries), 2).to(device), index

    graph = record(grouped, *inputs([0, 4, 1, 1, 3]))
    for entries in ([2, 0, 2], [6, 5, -1, 0, 0, 1, 6], [-1, -2], []):
        arguments = inputs(entries)
        assert_same_bits(graph(*arguments), grouped(*arguments))


@needs_jit
def test_a_trace_takes_a_constant_tensor_as_the_number_of_groups():
    size, x, index = torch.tensor(3), torch.ones(2), torch.tensor([0, 0])
    graph = traced(lambda x, index: tr.scatter(x, index, size, "sum"), x, index)
    assert graph(x, index + 1).tolist() == [0, 2, 0]


@needs_jit
def test_a_traced_correction_follows_the_input(device):
    def spread(x, index):
        return tr.group_covariance(x, index, 1, correction=x.size(0) - 1).cov

    x = torch.tensor([1.0, 3, 5], device=device)
    assert traced(spread, x[:2], x[:2].long() * 0)(x, x.long() * 0).tolist() == [8]


@pytest.mark.parametrize("record", [exported, made_fx, TRACED])
def test_an_origin_listed_from_tensors_follows_the_input(record, device):
    def cells(points, corner):
        return tr.voxelize(points, 1.0, origin=[corner[0], 0.5]).cells

    points = torch.full((3, 2), 4.0, device=device)
    assert record(cells, points, points[0] * 0)(points, points[0]).tolist() == [[0, 3]]


@pytest.mark.parametrize("record", [exported, made_fx])
@pytest.mark.parametrize("size_from", [lambda size: size * 2, lambda size: [size[0], 1.0]])
def test_a_voxel_size_from_the_inputs_is_refused_where_it_would_be_fixed(size_from, record):
    with pytest.raises(RuntimeError, match="size must be a constant"):
        record(
            lambda x, size: tr.voxelize(x, size_from(size)).cells, torch.ones(3, 2), torch.ones(2)
        )


@needs_jit
@pytest.mark.parametrize("size_from", [lambda size: size[0] * 2, lambda size: [size[0], 1.5]])
def test_a_traced_voxel_size_follows_the_input(size_from, device):
    def voxels(points, size):
        size = size_from(size)
        reduced = tr.voxel_downsample(points, size, points)
        cells, sampled = tr.voxelize(points, size).cells, tr.voxel_sample(points, size)
        spread = tr.covariance(points, correction=points.size(0) - 1).cov
        return cells, reduced.points, reduced.features, sampled.indices, spread

    graph = traced(voxels, torch.randn(5, 2).to(device), torch.ones(1, device=device))
    arguments = torch.randn(40, 2).double().to(device), torch.full((1,), 0.3, device=device)
    assert_same_bits(graph(*arguments), voxels(*arguments))


@needs_jit
def test_a_trace_with_one_voxel_size_refuses_a_fourth_column():
    graph = traced(lambda points: tr.voxelize(points, 0.5).cells, torch.randn(5, 3))
    with pytest.raises(torch.jit.Error, match="four sizes"):
        graph(torch.randn(5, 4))
