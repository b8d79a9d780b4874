"""Patched PyG under torch.compile, export, TorchScript and fx."""

import io

import pytest
import torch
from oracle import assert_same_bits
from pyg_layers import (
    ALL,
    IGNORE_ADVICE,
    NODES,
    Attention,
    graph,
    nn,
    operators_run_by,
    result_and_gradient,
    utils,
)

from torch_reduce.compat import patch_pyg

pytestmark = IGNORE_ADVICE
needs_script = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script"
)


def in_graph(graph):
    operators = (getattr(node.target, "_overloadpacket", node.target) for node in graph.nodes)
    return {op.__name__ for op in operators if str(op).startswith("reduce.")}


@pytest.mark.slow
@pytest.mark.parametrize("batch", [(), (2,)])
def test_one_compiled_graph_serves_every_size(batch, device):
    torch.compiler.reset()
    layer = Attention(aggr="max")
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    with patch_pyg():
        for number, size in enumerate([(NODES, 80), (20, 50)]):
            x, edges = graph(device, *size)
            x = x.repeat(*batch, 1, 1)
            with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
                actual = result_and_gradient(compiled, x, edges)
            assert_same_bits(actual, result_and_gradient(layer, x, edges))
        if device == "cpu":
            edges[0, 0] = -1
            with pytest.raises(RuntimeError, match="gather: index"):
                result_and_gradient(compiled, x, edges)


@pytest.mark.slow
def test_compiled_code_follows_the_patch_and_its_undoing():
    torch.compiler.reset()
    x, edges = graph()
    runs = []

    def backend(module, _):
        return lambda *inputs: (runs.append(in_graph(module.graph)), module(*inputs))[1]

    compiled = torch.compile(Attention(), backend=backend, fullgraph=True)
    compiled(x, edges)
    with patch_pyg():
        compiled(x, edges)
    compiled(x, edges)
    assert runs == [set(), ALL, set()]


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_keeps_our_operators(strict, device):
    layer, (nodes, edges) = Attention(), torch.export.dims("nodes", "edges")
    other = graph(device, 20, 50)
    with patch_pyg():
        sizes = [{0: nodes}, {1: edges}]
        program = torch.export.export(layer, graph(device), dynamic_shapes=sizes, strict=strict)
        expected = layer(*other)
    assert in_graph(program.graph) == ALL
    assert_same_bits(program.module()(*other), expected)


@needs_script
def test_scripted_layers_keep_the_code_they_were_scripted_with(device):
    x, edges = graph(device)
    layer, file = Attention(), io.BytesIO()
    before = torch.jit.script(layer)
    with patch_pyg():
        torch.jit.save(torch.jit.script(layer), file)
        expected = layer(x, edges)
    during, after = torch.jit.load(io.BytesIO(file.getvalue())), torch.jit.script(layer)
    assert ["reduce::" in str(s.inlined_graph) for s in (before, during, after)] == [0, 1, 0]
    for _ in range(3):  # The first calls are profiled, and later ones optimised.
        assert_same_bits(during(x, edges), expected)
    if device == "cpu":
        edges[1, 0] = -1
        with pytest.raises(RuntimeError, match=r"gather: index\[0\]"):
            during(x, edges)


@needs_script
def test_scripted_functions_with_a_ptr():
    x, ptr = torch.tensor([1e8, 1, -1e8]), torch.tensor([0, 3])
    with patch_pyg():
        segment, softmax = torch.jit.script(utils.segment), torch.jit.script(utils.softmax)
    for _ in range(3):
        assert segment(x, ptr).tolist() == [1]
        assert softmax(x, None, ptr).tolist() == [1, 0, 0]
    with pytest.raises(RuntimeError, match=r"group_softmax: ptr\[0\]"):
        softmax(x, None, torch.tensor([0, 2]))


@needs_script
def test_a_trace_is_left_to_pyg_and_so_takes_other_sizes():
    layer, other = Attention(), graph(nodes=20)
    with patch_pyg():
        traced = torch.jit.trace(layer, graph())
    torch.testing.assert_close(traced(*other), layer(*other))


def pools(x: torch.Tensor) -> list[torch.Tensor]:
    degrees = utils.degree(x.flatten().long() * 0, 1, x.dtype)
    return [
        nn.global_add_pool(x, None),
        nn.global_mean_pool(x, None),
        nn.global_max_pool(x, None),
        degrees,
    ]


@pytest.mark.parametrize("way", ["compile", pytest.param("script", marks=needs_script)])
def test_pools_without_a_batch_compile(way, device):
    x = torch.tensor([[2.0**24], [1], [1], [-(2.0**24)]], device=device)
    with patch_pyg():
        function = (
            torch.jit.script(pools)
            if way == "script"
            else torch.compile(pools, backend="eager", fullgraph=True)
        )
        assert [part.item() for part in function(x)] == [2, 0.5, 2**24, 4]


@pytest.mark.parametrize("way", ["eager", "compile", pytest.param("script", marks=needs_script)])
def test_fused_means_of_a_half_type_count_every_row(way, device):
    x = torch.full((4096, 1), 100.0, dtype=torch.bfloat16, device=device)
    layer = nn.aggr.fused.FusedAggregation(["mean", "max", "std"])
    with patch_pyg():
        if way != "eager":
            layer = (
                torch.jit.script(layer)
                if way == "script"
                else torch.compile(layer, backend="eager")
            )
        results = layer(x, x[:, 0].long() * 0, dim_size=1)
    assert_same_bits(results, [x[:1], x[:1], x[:1] * 0])


@needs_script
def test_a_traced_pool_takes_any_number_of_graphs(device):
    x, batch = torch.ones(4, 1, device=device), torch.arange(4, device=device)
    with patch_pyg():
        traced = torch.jit.trace(lambda x, batch: nn.global_add_pool(x, batch), (x, batch))
    assert traced(x, batch // 2).tolist() == [[2], [2]]


def test_heterogeneous_models_made_by_fx():
    x, edges = graph()
    edge_types = [("a", "to", "b"), ("b", "to", "a")]
    with patch_pyg():
        model = nn.to_hetero(nn.GraphSAGE(4, 4, 1), (["a", "b"], edge_types))
        names = operators_run_by(model, {"a": x, "b": x}, dict.fromkeys(edge_types, edges))
    assert names == {"gather", "scatter"}
