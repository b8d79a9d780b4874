"""compat.torch_scatter under TorchScript, torch.compile and torch.export."""

import pytest
import torch
from calls import parts, placed
from oracle import assert_same_bits
from recorders import (
    TRACED,
    exported,
    exported_strictly,
    made_fx,
    made_symbolic,
    needs_jit,
    reloaded,
    traced,
)
from scatter_oracle import CASES, SIZE
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from torch_reduce.compat import torch_scatter as ts

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")

DYNAMIC = torch.export.Dim.DYNAMIC
PAST_THE_END = r"index\[\d+\] is \d+, but must be at most"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # From torch 2.9 on, fullgraph implies this setting.
    needed = {"capture_scalar_outputs": True} if torch.__version__ < "2.9" else {}
    with torch._dynamo.config.patch(needed):
        yield


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def compiled_for(function, *_):
    return compiled(function)


def with_gradient(function, src, *arguments, **options):
    src = src.detach().requires_grad_()
    results = parts(function(src, *arguments, **options))
    total = sum(result.square().sum() for result in results if result.is_floating_point())
    return [*results, *torch.autograd.grad(total, src)]


def tied(*shape, device):
    return torch.randint(-2, 3, shape, device=device).float()


def inputs(rows, groups, device):
    """`[2, rows, 3]` values, a 1-D and a batched index, and a 1-D and a batched indptr."""
    indptr = torch.randint(rows + 1, (2, groups + 1), device=device).sort().values
    index = torch.randint(groups, (2, rows), device=device)
    return tied(2, rows, 3, device=device), index[0].clone(), index, indptr[0].clone(), indptr


def each_path(src, index, batched, indptr, batched_indptr):
    """Calls each function and layout that has a separate code path, except the composites."""
    rows, size = src[0], indptr.size(0) - 1
    groups = ts.segment_csr(src, batched_indptr, reduce="mean")
    return (
        ts.scatter(rows, index, 0, dim_size=size, reduce="max"),
        *ts.scatter_min(src, index, 1, dim_size=size),
        *ts.scatter_max(src, batched[..., None].expand_as(src).contiguous(), 1, groups.clone()),
        ts.scatter_mean(src.repeat(1, 1, 6), index, 1, dim_size=size),
        ts.scatter_mul(rows, index, 0, dim_size=size),
        ts.segment_mean_coo(rows.long(), index, dim_size=size),
        *ts.segment_max_csr(rows, indptr),
        ts.gather_coo(groups, batched),
        ts.gather_csr(groups[0], indptr, rows.clone()),
    )


def composites(src, index, size):
    functions = (ts.scatter_softmax, ts.scatter_log_softmax, ts.scatter_logsumexp, ts.scatter_std)
    return [function(src, index, 0, dim_size=size) for function in functions]


@needs_jit
@pytest.mark.parametrize("name", ts.__all__)
def test_every_function_scripts(name, device):
    function, family = getattr(ts, name), name[-3:] if name[-3:] in ("csr", "coo") else "scatter"
    scripted = torch.jit.script(function)
    layouts = {
        "scatter": ["first dim", "wide batches", "each element"],
        "coo": ["coo"],
        "csr": ["csr, batched"],
    }
    for case in map(CASES.get, layouts[family]):
        src = tied(*(case.result_shape if "gather" in name else case.shape), device=device)
        arguments = [placed(case.lists, device), *[case.dim] * (family == "scatter")]
        with torch.jit.optimized_execution(False):  # Optimising all these takes long.
            actual = with_gradient(scripted, src, *arguments)
        expected = with_gradient(function, src, *arguments)
        assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def pooled(src, index):
    return ts.scatter(src, index, dim_size=SIZE, reduce="max")


@needs_jit
def test_an_optimised_script_keeps_its_check_and_its_first_row(device):
    scripted = reloaded(torch.jit.script(ts.scatter))
    src, index = tied(30, device=device), torch.randint(SIZE, (30,), device=device)
    options = {"dim": 0, "out": None, "dim_size": SIZE, "reduce": "max"}
    for _ in range(3):
        assert_same_bits(scripted(src, index, **options), pooled(src, index))
    assert_same_bits(
        with_gradient(scripted, src, index, **options), with_gradient(pooled, src, index)
    )
    with pytest.raises(torch.jit.Error, match="index must not be negative"):
        scripted(src.cpu(), index.cpu() - 1, **options)


@pytest.mark.parametrize("record", [exported, made_fx, TRACED])
def test_a_graph_recorded_without_gradients_still_gives_them_to_the_first_row(record, device):
    src, index = tied(30, device=device), torch.randint(SIZE, (30,), device=device)
    graph = record(pooled, src, index)
    assert_same_bits(with_gradient(graph, src, index), with_gradient(pooled, src, index))


def test_one_compiled_graph_serves_all_sizes(device):
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(each_path, counter, dynamic=True)
    for arguments in (inputs(19, 6, device), inputs(31, 9, device)):
        assert_close(with_gradient(function, *arguments), with_gradient(each_path, *arguments))
    assert counter.frame_count == 1


def test_composites_compile(device):
    function = compiled(composites, dynamic=True)
    arguments = torch.randn(40, 3, device=device), torch.arange(40, device=device) % 4, 4
    assert_close(with_gradient(function, *arguments), with_gradient(composites, *arguments))


def test_export_with_any_number_of_rows_and_groups(device):
    def everything(src, index, batched, indptr, batched_indptr):
        paths = each_path(src, index, batched, indptr, batched_indptr)
        return (*paths, *composites(src[0], index, indptr.size(0)))

    sizes = ({1: DYNAMIC}, {0: DYNAMIC}, {1: DYNAMIC}, {0: DYNAMIC}, {1: DYNAMIC})
    graph = exported(everything, *inputs(19, 6, device), dynamic_shapes=(sizes,))
    arguments = inputs(31, 9, device)
    assert_close(graph(*arguments), everything(*arguments))


@pytest.mark.parametrize("record", [exported, compiled_for, made_symbolic, TRACED])
def test_sizes_may_come_from_the_data(record, device):
    if record is made_symbolic and torch.__version__ < "2.9":
        pytest.skip("this make_fx cannot broadcast a multiple of a size that depends on the data")

    def unsized(src, index, batched, indptr, _):
        return (
            *ts.scatter_max(src, batched, 1),
            ts.scatter_mean(src[0], index, 0, dim_size=index.max() + 2),
            ts.gather_csr(ts.segment_csr(src[0], indptr), indptr),
        )

    graph = record(unsized, *inputs(19, 6, device))
    src, index, batched, indptr, batched_indptr = inputs(19, 6, device)
    arguments = src, index // 2, batched // 2, indptr // 2, batched_indptr
    assert_same_bits(graph(*arguments), unsized(*arguments))


def batches(name, size, rows, groups, device):
    """`src`, a list for each batch, and a tensor in the shape of the function's result."""
    members, results = tied(size, rows, 2, device=device), tied(size, groups, 2, device=device)
    index = torch.randint(groups, (size, rows), device=device)
    indptr = torch.randint(rows + 1, (size, groups + 1), device=device).sort().values
    src, like = (results, members) if "gather" in name else (members, results)
    return src, indptr if "csr" in name else index, like


@needs_jit
@pytest.mark.parametrize("name", ts.__all__)
def test_a_trace_takes_nothing_from_its_example(name, device):
    function, options = getattr(ts, name), {"dim": 1} if "scatter" in name else {}

    def each_size(src, lists, like):
        results, out = parts(function(src, lists, **options)), like.clone()
        if "csr" not in name and "gather" not in name:
            results += parts(function(src, lists, dim_size=like.size(1), **options))
        if "softmax" not in name:
            function(src, lists, out=out, **options)
        return (*results, out)

    with torch.jit.optimized_execution(False):  # Optimising all these takes long.
        graph = torch.jit.trace(each_size, batches(name, 1, 5, 4, device), check_trace=False)
        for sizes in [(3, 7, 2), (2, 0, 6), (0, 1, 1)]:
            arguments = batches(name, *sizes, device)
            assert_close(graph(*arguments), each_size(*arguments), rtol=0, atol=0, equal_nan=True)


def along_batches(src, index):
    return ts.scatter_sum(src, index, 1, dim_size=2)


def two_samples(device):
    src = torch.tensor([[1.0, 2, 4], [10, 20, 40]], device=device)
    return src, torch.tensor([[0, 1, 1], [1, 0, 0]], device=device)


@pytest.mark.parametrize(
    "record",
    [exported, exported_strictly, made_fx, made_symbolic, TRACED],
)
def test_a_graph_made_with_an_expanded_input_reads_all_of_a_full_one(record, device):
    src, index = two_samples(device)

    def through_views(src, index, indptr):
        viewed = index[None].expand(4, 2, 3)[1]
        pooled = ts.segment_csr(src, indptr)
        return along_batches(src, index), along_batches(src, viewed), pooled

    indptr = torch.tensor([[0, 1], [1, 3]], device=device)
    graph = record(through_views, src, index[:1].expand(2, 3), indptr[:1].expand(2, 2))
    sums = [[1, 6], [60, 10]]
    assert [part.tolist() for part in graph(src, index, indptr)] == [sums, sums, [[1], [60]]]


@needs_jit
def test_a_saved_trace_of_one_sample_takes_two(device):
    src, index = two_samples(device)
    graph = traced(along_batches, src[:1], index[:1])
    for _ in range(3):  # The executor optimises after it has profiled two runs.
        assert graph(src[:1], index[:1]).tolist() == [[1, 6]]
    assert graph(src, index).tolist() == [[1, 6], [60, 10]]


@pytest.mark.parametrize("record", [exported, made_fx, made_symbolic])
def test_a_graph_that_is_fixed_to_one_sample_refuses_two(record):
    src, index = two_samples("cpu")
    graph = record(along_batches, src[:1], index[:1])
    with pytest.raises((RuntimeError, AssertionError), match=r"size|shape"):
        graph(src, index)


@pytest.mark.parametrize("record", [exported, made_fx, made_symbolic])
def test_an_index_that_the_graph_expands_stays_one_list(record, device):
    def broadcasting(src, index):
        return ts.scatter_sum(src, ts.utils.broadcast(index, src, 0), 0, dim_size=SIZE)

    graph = record(broadcasting, tied(9, 3, device=device), torch.arange(9, device=device) % SIZE)
    (node,) = graph.graph.find_nodes(op="call_function", target=torch.ops.reduce.scatter.default)
    assert node.args[1].meta["val"].numel() == 9


def test_an_export_takes_no_rows_and_still_checks_the_offsets():
    def pooling(src, index, indptr):
        return *ts.scatter_max(src, index, 1, dim_size=2), ts.segment_csr(src, indptr)

    (src, index), sizes = two_samples("cpu"), ({1: DYNAMIC}, {1: DYNAMIC}, None)
    indptr = torch.zeros(2, 4, dtype=torch.int64)
    graph = exported(pooling, src, index, indptr, dynamic_shapes=(sizes,))
    assert_same_bits(
        graph(src[:, :0], index[:, :0], indptr), pooling(src[:, :0], index[:, :0], indptr)
    )
    with pytest.raises(RuntimeError, match=PAST_THE_END):
        graph(src[:, :0], index[:, :0], indptr + 1)


def test_a_compiled_function_tells_an_expanded_index_from_a_full_one(device):
    ranks = []

    def backend(graph, _):
        (node,) = (n for n in graph.graph.nodes if n.target is torch.ops.reduce.scatter)
        ranks.append(node.args[0].meta["example_value"].dim())
        return graph

    function = compiled(lambda *given: ts.scatter_sum(*given, 0, None, 4), backend, dynamic=True)
    src, index = tied(9, 3, device=device), torch.randint(4, (9, 3), device=device)
    for entries in (ts.utils.broadcast(index[:, 0].clone(), src, 0), index):
        assert_same_bits(function(src, entries), ts.scatter_sum(src, entries, 0, dim_size=4))
    assert ranks == [2, 1]


@pytest.mark.parametrize("record", [exported, compiled_for, made_fx, TRACED])
def test_a_graph_refuses_entries_out_of_range_on_the_cpu(record):
    def three(src, index, batched, indptr):
        return pooled(src, index), pooled(src, batched), ts.segment_csr(src, indptr)

    def lists(index=(0, 1), batched=((0, 1), (0, 1)), indptr=((0, 1), (1, 2))):
        return torch.ones(2, 2), *map(torch.tensor, (index, batched, indptr))

    graph = record(three, *lists())
    assert_same_bits(graph(*lists()), three(*lists()))
    for bad in [
        {"index": (0, -1)},
        {"batched": ((0, SIZE), (0, 1))},
        {"batched": ((0, 1), (-1, 1))},
        {"indptr": ((0, 3), (1, 2))},
        {"indptr": ((1, 0), (1, 2))},
    ]:
        error, message = (
            (torch.jit.Error, "(index|indptr) must")
            if record is traced
            else (RuntimeError, PAST_THE_END)
        )
        with pytest.raises(error, match=message):
            graph(*lists(**bad))


@pytest.mark.slow
def test_inductor(cuda):
    function, arguments = compiled(each_path, "inductor", dynamic=True), inputs(19, 6, cuda)
    assert_close(with_gradient(function, *arguments), with_gradient(each_path, *arguments))
