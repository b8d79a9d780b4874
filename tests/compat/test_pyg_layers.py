"""PyG's layers under the patch, in eager mode."""

import gradient_oracle
import oracle
import pytest
import torch
from oracle import assert_same_bits
from pyg_layers import (
    ALL,
    IGNORE_ADVICE,
    NODES,
    Attention,
    Interpreted,
    Neighbours,
    graph,
    nn,
    operators_run_by,
    pyg,
    result_and_gradient,
    utils,
)
from torch import Tensor

from torch_reduce.compat import patch_pyg

pytestmark = IGNORE_ADVICE
LAYERS = {
    "GCN": (lambda: nn.GCNConv(4, 3), {"gather", "scatter"}),
    "SAGE": (lambda: nn.SAGEConv(4, 3), {"gather", "scatter"}),
    "GAT": (lambda: nn.GATConv(4, 3, heads=2), ALL),
    "Edge": (lambda: nn.EdgeConv(torch.nn.Linear(8, 3)), {"gather", "scatter"}),
    "Transformer": (lambda: nn.TransformerConv(4, 3, heads=2), ALL),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_built_before_or_after_the_patch(name, device):
    build, operators = LAYERS[name]
    x, edges = graph(device)
    before = build().to(device)
    # Repeated edges would tie, and how PyG treats ties depends on its optional packages.
    edges = utils.coalesce(edges)
    expected = result_and_gradient(before, x, edges)
    with patch_pyg():
        after = build().to(device)
        assert operators_run_by(before, x, edges) == operators_run_by(after, x, edges) == operators
        torch.testing.assert_close(result_and_gradient(before, x, edges), expected)
    assert operators_run_by(before, x, edges) == operators_run_by(after, x, edges) == set()


@pytest.mark.parametrize("layer_class", [Neighbours, Interpreted])
@pytest.mark.parametrize(
    ("shape", "dim"), [((NODES, 2, 3), 0), ((2, NODES, 3), -2), ((3, NODES), -1)]
)
def test_a_neighbour_sum_and_its_gradient_are_exact(layer_class, shape, dim, device):
    x = torch.randn(shape) * 10.0 ** torch.randint(-6, 7, shape)
    _, edges = graph()
    with patch_pyg():
        out, gradient = result_and_gradient(
            layer_class(node_dim=dim), x.to(device), edges.to(device)
        )
    assert out.is_contiguous()
    rows, (source, target) = x.movedim(dim, 0), edges
    assert_same_bits(out.movedim(dim, 0), oracle.scatter(rows[source], target, NODES, "sum"))
    incoming = torch.linspace(-1, 2, x.numel(), device=device).view(shape).movedim(dim, 0).cpu()
    expected = gradient_oracle.gather(incoming[target], rows, source)["x"]
    assert_same_bits(gradient.movedim(dim, 0), expected)


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_no_bit_depends_on_the_order_of_edges(batch, aggr, device):
    x, edges = graph(device, edges=400)
    x = x.repeat(*batch, 1, 1)
    layer, shuffled = Attention(aggr=aggr), edges[:, torch.randperm(400)]
    with patch_pyg():
        first, second = (result_and_gradient(layer, x, e) for e in (edges, shuffled))
    assert_same_bits(first, second)


@pytest.mark.parametrize("layer_class", [Neighbours, Interpreted, Attention])
def test_every_form_of_adjacency_gives_the_same_bits(layer_class, device):
    x, edges = graph(device)
    edges, layer = utils.coalesce(edges), layer_class()
    typed = pyg.EdgeIndex(edges, sparse_size=(NODES, NODES))
    matrix = utils.to_torch_coo_tensor(edges.flip(0), size=NODES)
    with patch_pyg():
        expected = result_and_gradient(layer, x, edges)
        for adjacency in (
            typed,
            typed.sort_by("col")[0],
            edges.int(),
            matrix,
            matrix.to_sparse_csr(),
        ):
            assert {"gather", "scatter"} <= operators_run_by(layer, x, adjacency)
            actual = result_and_gradient(layer, x, adjacency)
            assert type(actual[0]) is Tensor
            assert_same_bits(actual, expected)


def test_a_graph_with_no_edge(device):
    x, edges = graph(device, edges=0)
    with patch_pyg():
        assert_same_bits(result_and_gradient(Attention(), x, edges), [torch.zeros(NODES, 4)] * 2)


def test_features_that_pyg_gathers_itself():
    x, edges = graph()
    for features in (x.cfloat(), (x * 10).long()):
        expected = Neighbours()(features, edges)
        with patch_pyg():
            assert operators_run_by(Neighbours(), features, edges) == set()
            assert torch.equal(Neighbours()(features, edges), expected)


@pytest.mark.parametrize(("entry", "message"), [(-1, "negative indices"), (NODES, "larger than")])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_bad_edge_gives_the_error_of_pyg(batch, entry, message):
    x, edges = graph()
    edges[0, 5] = entry
    with patch_pyg(), pytest.raises(IndexError, match=message):
        Neighbours()(x.repeat(*batch, 1, 1), edges)


def test_a_step_never_waits_for_the_gpu(cuda):
    x, edges = graph(cuda)
    ptr = torch.tensor([0, 5, NODES], device=cuda)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with patch_pyg():
            _, gradient = result_and_gradient(Attention(aggr="max"), x.repeat(2, 1, 1), edges)
            pooled = utils.segment(utils.softmax(x, ptr=ptr), ptr, "max")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (gradient.shape, pooled.shape) == ((2, NODES, 4), (2, 4))
