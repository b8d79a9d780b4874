"""PyG's layers under the patch, and the applying and undoing of it."""

import copy
import functools
import importlib
import io
import pickle
import sys
from typing import Optional

import gradient_oracle
import oracle
import pytest
import torch
from oracle import assert_same_bits
from processes import python
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torch_reduce.compat import patch_pyg

pyg = pytest.importorskip("torch_geometric")
nn, utils = pyg.nn, pyg.utils
MessagePassing = nn.MessagePassing

pytestmark = pytest.mark.filterwarnings("ignore:.*(can be accelerated|Sparse)")
needs_script = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script"
)
MaybeInt = Optional[int]  # noqa: UP045 - PyG cannot read a `|`.
NODES = 12
ALL = {"gather", "scatter", "group_softmax"}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "reduce":
            self.names.add({"_extremes": "scatter"}.get(operator._opname, operator._opname))
        return operator(*args, **(kwargs or {}))


def reached(function, *args):
    """The names of our operators that a call runs."""
    with Operators() as operators:
        function(*args)
    return operators.names


def in_graph(graph):
    operators = (getattr(node.target, "_overloadpacket", node.target) for node in graph.nodes)
    return {op.__name__ for op in operators if str(op).startswith("reduce.")}


def graph(device="cpu", nodes=NODES, edges=80):
    return torch.randn(nodes, 4).to(device), torch.randint(nodes, (2, edges)).to(device)


def is_patched():
    """Only an exact sum keeps the 1."""
    return utils.scatter(torch.tensor([1e8, 1, -1e8]), torch.tensor([0, 0, 0])).item() == 1


def result_and_gradient(layer, x, edges):
    x = x.detach().requires_grad_()
    out = layer(x, edges)
    incoming = torch.linspace(-1, 2, out.numel(), device=x.device).view_as(out)
    return out, *torch.autograd.grad(out, x, incoming)


class Attention(MessagePassing):
    """Has gathers of both ends, an edge update and a softmax, and no sum of torch's."""

    def __init__(self, node_dim=-2, aggr="sum"):
        super().__init__(aggr, node_dim=node_dim)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        # edge_updater_type: (x: Tensor)
        alpha = self.edge_updater(edge_index, x=x)
        # propagate_type: (x: Tensor, alpha: Tensor)
        return self.propagate(edge_index, x=x, alpha=alpha)

    def edge_update(self, x_i: Tensor, x_j: Tensor, index: Tensor, size_i: MaybeInt) -> Tensor:
        return utils.softmax(x_i * x_j, index, None, size_i, self.node_dim)

    def message(self, x_j: Tensor, alpha: Tensor) -> Tensor:
        return alpha * x_j


class Neighbours(MessagePassing):
    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x)


class Interpreted(Neighbours):
    """PyG generates no code for a layer with a `propagate` of its own."""

    def propagate(self, edge_index, **kwargs):
        return MessagePassing.propagate(self, edge_index, **kwargs)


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
    edges = utils.coalesce(edges)  # Repeated edges tie, and PyG's ties depend on its extras.
    expected = result_and_gradient(before, x, edges)
    with patch_pyg():
        after = build().to(device)
        assert reached(before, x, edges) == reached(after, x, edges) == operators
        torch.testing.assert_close(result_and_gradient(before, x, edges), expected)
    assert reached(before, x, edges) == reached(after, x, edges) == set()


@pytest.mark.parametrize("kind", [Neighbours, Interpreted])
@pytest.mark.parametrize(
    ("shape", "dim"), [((NODES, 2, 3), 0), ((2, NODES, 3), -2), ((3, NODES), -1)]
)
def test_a_neighbour_sum_and_its_gradient_are_exact(kind, shape, dim, device):
    x = torch.randn(shape) * 10.0 ** torch.randint(-6, 7, shape)
    _, edges = graph()
    with patch_pyg():
        out, gradient = result_and_gradient(kind(node_dim=dim), x.to(device), edges.to(device))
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


@pytest.mark.parametrize("kind", [Neighbours, Interpreted, Attention])
def test_every_form_of_adjacency_gives_the_same_bits(kind, device):
    x, edges = graph(device)
    edges, layer = utils.coalesce(edges), kind()
    typed = pyg.EdgeIndex(edges, sparse_size=(NODES, NODES))
    matrix = utils.to_torch_coo_tensor(edges.flip(0), size=NODES)
    with patch_pyg():
        expected = result_and_gradient(layer, x, edges)
        for form in typed, typed.sort_by("col")[0], edges.int(), matrix, matrix.to_sparse_csr():
            assert {"gather", "scatter"} <= reached(layer, x, form)
            actual = result_and_gradient(layer, x, form)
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
            assert reached(Neighbours(), features, edges) == set()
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


def test_every_reference_follows_the_patch(tmp_path, monkeypatch):
    (tmp_path / "imported_later.py").write_text("from torch_geometric.utils import scatter as add")
    monkeypatch.syspath_prepend(tmp_path)
    x, index = torch.ones(3, 2), torch.tensor([0, 0, 1])
    references = [functools.partial(utils.scatter, dim=0), nn.global_add_pool]
    with patch_pyg():
        references.append(importlib.import_module("imported_later").add)
        assert [reached(f, x, index) for f in references] == [{"scatter"}] * 3
    del sys.modules["imported_later"]
    assert [reached(f, x, index) for f in references] == [set()] * 3


def snapshot():
    owners = [utils._scatter, utils._segment, utils._softmax, nn.conv.message_passing]
    return [
        {name: getattr(value, "__code__", None) for name, value in vars(owner).items()}
        for owner in [*owners, MessagePassing]
    ]


def test_undoing_leaves_no_trace_even_after_an_error():
    before = snapshot()
    with pytest.raises(ZeroDivisionError), patch_pyg():
        assert is_patched()
        raise ZeroDivisionError
    assert not is_patched()
    assert snapshot() == before


def test_the_patch_lasts_until_every_call_is_undone():
    first = patch_pyg()
    with first:
        with patch_pyg() as inner:
            assert is_patched()
        inner.__exit__()  # A second undoing releases nobody else's hold.
        assert is_patched()
        last = patch_pyg()
    with last:
        assert is_patched()
    assert not is_patched()
    with first:
        assert is_patched()
    assert not is_patched()


def with_other_default(patcher):
    patcher.setattr(utils.scatter, "__defaults__", (-1, None, "sum"))


def with_wrapper(patcher):
    own = utils.softmax
    patcher.setattr(utils._softmax, "softmax", functools.wraps(own)(lambda *args: own(*args)))


SURPRISES = {
    r"scatter takes \(src, index, dim=-1": with_other_default,
    "softmax has been wrapped": with_wrapper,
    "utils.segment is not": lambda p: p.setattr(utils, "segment", print),
    "_index_select is missing": lambda p: p.delattr(MessagePassing, "_index_select"),
    "no module utils._segment": lambda p: p.delitem(sys.modules, utils._segment.__name__),
    "do not gather with": lambda p: p.setattr(nn.conv.message_passing, "__file__", __file__),
    "WITH_TORCH_SCATTER is missing": lambda p: p.delattr(pyg.typing, "WITH_TORCH_SCATTER"),
}


@pytest.mark.parametrize("message", SURPRISES)
def test_unexpected_insides_are_named_and_nothing_changes(message, monkeypatch):
    SURPRISES[message](monkeypatch)
    before = snapshot()
    with pytest.raises(RuntimeError, match=f"{message}.*Nothing was patched"):
        patch_pyg()
    assert snapshot() == before
    monkeypatch.undo()
    with patch_pyg():
        assert is_patched()


def test_an_old_or_missing_pyg_is_named(monkeypatch):
    monkeypatch.setattr(pyg, "__version__", "2.6.1")
    with pytest.raises(ImportError, match=r"2\.7 or later, but this is 2\.6\.1"):
        patch_pyg()
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    with pytest.raises(ImportError, match="needs torch_geometric"):
        patch_pyg()
    assert not is_patched()


def test_copies_and_pickles_hold_nothing_of_the_patch():
    x, edges = graph()
    layer = nn.GATConv(4, 3)
    layer.pool = utils.scatter
    unpatched = pickle.dumps(layer)
    with patch_pyg():
        patched = pickle.dumps(layer)
        for twin in pickle.loads(unpatched), copy.deepcopy(layer):
            assert reached(twin, x, edges) == ALL
            assert_same_bits(twin(x, edges), layer(x, edges))
    assert b"torch_reduce" not in patched
    assert_same_bits(pickle.loads(patched)(x, edges), layer(x, edges))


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
def test_scripted_layers_hold_the_code_of_their_time(device):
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


def test_heterogeneous_models_made_by_fx():
    x, edges = graph()
    kinds = [("a", "to", "b"), ("b", "to", "a")]
    with patch_pyg():
        model = nn.to_hetero(nn.GraphSAGE(4, 4, 1), (["a", "b"], kinds))
        names = reached(model, {"a": x, "b": x}, dict.fromkeys(kinds, edges))
    assert names == {"gather", "scatter"}


@pytest.mark.slow
def test_importing_patches_nothing_and_install_goes_with_the_patch():
    script = """
import sys, torch
from torch_reduce import compat
assert "torch_geometric" not in sys.modules
compat.install()
import torch_geometric as pyg
assert pyg.typing.WITH_TORCH_SCATTER
x, index = torch.tensor([1e8, 1, -1e8]), torch.tensor([0, 0, 0])
assert pyg.utils.scatter(x, index).item() == 0
compat.patch_pyg()
assert pyg.utils.scatter(x, index).item() == 1
assert pyg.utils.segment(x[None], torch.tensor([[0, 3]])).item() == 1
print(pyg.utils.scatter(x, index, reduce="mul").item() < 0)
"""
    assert python("-c", script).split()[-1] == "True"
