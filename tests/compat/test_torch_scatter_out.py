"""compat.torch_scatter with an `out` that has far more groups than `src` has rows."""

import hostile
import numpy as np
import pytest
import scatter_oracle
import torch
from calls import parts, placed
from oracle import BITS, FLOATS, assert_same_bits
from recorders import TRACED, Calling, exported, made_fx, needs_jit
from scatter_oracle import CASES, SIZE
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_reduce
from torch_reduce.compat import torch_scatter as ts

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")

NAMES = ["sum", "mean", "mul", "min", "max", "logsumexp"]
GROUPS = 400
each_function = pytest.mark.parametrize(
    "function", [getattr(ts, f"scatter_{name}") for name in NAMES], ids=NAMES
)


def cases(names):
    return pytest.mark.parametrize("case", [CASES[name] for name in names], ids=list(names))


some_cases = cases(["first dim", "last dim", "wide batches", "each element"])


def values(shape, kind, dtype=torch.float32, seed=0):
    return hostile.values(np.random.default_rng(seed), kind, shape, dtype)


def table_shape(case):
    return (*case.shape[: case.dim], GROUPS, *case.shape[case.dim + 1 :])


@cases([name for name, case in CASES.items() if case.family == "scatter"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32], ids=str)
def test_every_layout_against_the_oracle(case, dtype, device):
    src, table = values(case.shape, "whole", dtype), values(table_shape(case), "whole", dtype, 1)
    index = placed(case.lists.int() + 20, device)
    for reduce in ("sum", "mean", "min", "max"):
        expected = [table.clone(), torch.full(table.shape, case.shape[case.dim])]
        named = parts(scatter_oracle.reduced(case, src, reduce, table.narrow(case.dim, 20, SIZE)))
        for whole, part in zip(expected, named, strict=False):
            whole.narrow(case.dim, 20, SIZE).copy_(part)
        out = hostile.laid_out(table.to(device), "reversed_dims")
        results = parts(getattr(ts, f"scatter_{reduce}")(src.to(device), index, case.dim, out))
        assert results[0] is out
        assert_same_bits(results, expected[: len(named)], reduce)


@each_function
@some_cases
def test_results_and_gradients_are_those_of_a_small_out(function, case, device):
    src = values(case.shape, "normal").to(device).requires_grad_()
    table = values(table_shape(case), "normal", seed=1).to(device).requires_grad_()
    incoming, index = torch.randn_like(table), placed(case.lists, device)
    large = parts(function(src, index, case.dim, table.clone()))[0]
    first, rest = table.split([SIZE, GROUPS - SIZE], case.dim)
    small = torch.cat([parts(function(src, index, case.dim, first.clone()))[0], rest], case.dim)
    found = [[r, *torch.autograd.grad(r, (src, table), incoming)] for r in (large, small)]
    # The last bits of torch's own products and exponentials depend on where a value lies.
    is_torchs = function in (ts.scatter_mul, ts.scatter_logsumexp)
    (assert_close if is_torchs else assert_same_bits)(*found)


def repeating(device, dtype=torch.float32):
    index = torch.tensor([7, 29, 7, 0, 7, 29], device=device)
    return (
        torch.randn(6, 2, dtype=dtype, device=device),
        index,
        torch.randn(200, 2).to(device, dtype),
    )


@pytest.mark.parametrize("function", [ts.scatter_mean, ts.scatter_max], ids=["mean", "max"])
def test_every_mode_of_derivative_with_repeated_entries(function, device):
    src, index, table = repeating(device, torch.float64)

    def squares(src, table):
        return parts(function(src, index, 0, table.clone()))[0].square()

    inputs = src.requires_grad_(), table.requires_grad_()
    assert torch.autograd.gradcheck(squares, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(squares, inputs, check_fwd_over_rev=True, fast_mode=True)
    expected = torch.autograd.functional.jacobian(squares, inputs)
    for jacobian in (torch.func.jacfwd, torch.func.jacrev):
        assert_close(jacobian(squares, (0, 1))(*inputs), expected)


@each_function
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("groups", [4, GROUPS])
def test_a_group_with_no_row_keeps_its_bits(function, dtype, groups, device):
    src, index = torch.ones(2, dtype=dtype, device=device), torch.tensor([1, 1], device=device)
    negative_zeros = src.new_full((groups,), -0.0)
    nans = torch.full((groups,), -3, dtype=BITS[dtype.itemsize], device=device).view(dtype)
    for table in (negative_zeros, nans):
        out = parts(function(src, index, out=table.clone()))[0]
        assert_same_bits([out[:1], out[2:]], [table[:1], table[2:]])


class Allocations(TorchDispatchMode):
    """Records the bytes of each storage that an operator makes."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        given, made = (
            {t.untyped_storage().data_ptr(): t for t in tree_leaves(tree) if torch.is_tensor(t)}
            for tree in ((arguments, options), result)
        )
        self.sizes += [t.untyped_storage().nbytes() for key, t in made.items() if key not in given]
        return result


@pytest.mark.parametrize("name", [*NAMES, "max with positions", "coo"])
@some_cases
@pytest.mark.parametrize("trains", [False, True])
def test_memory_follows_the_rows(name, case, trains, device):
    src, index = torch.randn(case.shape, device=device), placed(case.lists, device)
    src.requires_grad_(trains)
    sizes = []
    for groups in (GROUPS, 2 * GROUPS):
        out = src.new_ones(*case.shape[: case.dim], groups, *case.shape[case.dim + 1 :])
        with Allocations() as allocations:
            if name == "max with positions":
                positions = ts.scatter_max(src, index, case.dim, out)[1]
                allocations.sizes.remove(positions.nbytes)
            elif name == "coo":
                ts.segment_coo(src, index.flatten()[: src.size(case.dim)][(None,) * case.dim], out)
            elif name == "logsumexp":
                ts.scatter_logsumexp(src, index, case.dim, out)
            else:
                ts.scatter(src, index, case.dim, out, reduce=name)
        sizes.append(allocations.sizes)
    assert sizes[0] == sizes[1]


@each_function
def test_a_bad_entry_raises_and_leaves_out_alone(function):
    for entry, message in [(-1, "not be negative"), (GROUPS, "be below")]:
        for index in (torch.tensor([0, entry]), torch.tensor([[0, 1], [entry, 1]])):
            out = torch.ones(*index.shape[:-1], GROUPS)
            with pytest.raises(RuntimeError, match=f"index must {message}.* holds {entry}"):
                function(torch.ones(index.shape), index, out=out)
            assert bool((out == 1).all())


def compiled(function, *_):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


def scripted(function, *_):
    return torch.jit.script(function)


def updated(src: torch.Tensor, index: torch.Tensor, table: torch.Tensor):
    sums, maxima = table.clone(), table.T.clone()
    ts.scatter_sum(src, index, 0, sums)
    positions = ts.scatter_max(src.T, torch.stack([index, index.flip(0)]), 1, maxima)[1]
    return sums, maxima, positions


RECORDERS = [compiled, exported, made_fx, TRACED, pytest.param(scripted, marks=needs_jit)]


@pytest.mark.parametrize("record", RECORDERS)
def test_graphs_give_the_same_results_and_gradients(record, device):
    src, index, table = repeating(device)
    with torch.jit.optimized_execution(False):  # Optimising takes long.
        graph = record(updated, src, index, table)
        assert_same_bits(graph(src, index, table), updated(src, index, table))
        inputs = src.requires_grad_(), table.requires_grad_()
        found = [
            torch.autograd.grad(sums.square().sum() + maxima.sum(), inputs)
            for sums, maxima, _ in (call(src, index, table) for call in (graph, updated))
        ]
    assert_same_bits(*found)


def test_a_compiled_graph_reduces_only_the_groups_that_have_rows(device):
    sizes = []

    def backend(graph, _):
        (node,) = (n for n in graph.graph.nodes if n.target is torch.ops.reduce.scatter)
        sizes.append(node.args[2])
        return graph

    src, index, table = repeating(device)
    torch.compiler.reset()
    torch.compile(ts.scatter_sum, backend=backend, fullgraph=True)(src, index, 0, table)
    assert sizes == [len(src)]


def test_a_compiled_out_may_take_its_size_from_the_data(device):
    def sized(src, index):
        size = index.max().item() + 1
        torch._check(size >= 0)
        return ts.scatter_sum(src, index, 0, src.new_ones(size, 2))

    src, index, _ = repeating(device)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_same_bits(compiled(sized)(src, index), sized(src, index))


@pytest.mark.slow
def test_an_export_with_out_has_an_onnx_form():
    pytest.importorskip("onnxruntime")
    src, index, table = repeating("cpu")
    model = Calling(lambda src, index, table: ts.scatter_sum(src, index, 0, table.clone())).eval()
    rules = torch_reduce.onnx.translation_table()
    program = torch.onnx.export(
        model, (src, index, table), custom_translation_table=rules, dynamo=True, verbose=False
    )
    assert_close(program(src, index, table)[0], model(src, index, table))


@pytest.mark.parametrize("entry", [-1, 200])
def test_a_compiled_function_refuses_a_bad_entry_on_the_cpu(entry):
    src, index, table = repeating("cpu")
    index[2] = entry
    with pytest.raises(RuntimeError, match=r"index\[2\] is 200, but must be at most 199"):
        compiled(ts.scatter_sum)(src, index, 0, table)


@each_function
def test_a_cuda_graph_takes_new_entries(function, cuda):
    src, index, table = repeating(cuda)
    out, graph = table.clone(), torch.cuda.CUDAGraph()
    function(src, index, 0, table.clone())
    with torch.cuda.graph(graph):
        function(src, index, 0, out)
    index //= 8
    graph.replay()
    assert_close(out, parts(function(src, index, 0, table))[0])
