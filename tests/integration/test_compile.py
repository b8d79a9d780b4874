"""torch.compile, torch.export and AOTInductor."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from model_table import (
    ROWS,
    Trainable,
    cloud,
    covariance,
    every_row,
    gradient,
    group_extremes,
    loss_of,
    neighbors,
    rows,
    traced_gradients,
    weighted_groups,
)
from oracle import assert_same_bits
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torch_reduce as tr

DYNAMIC_N = ({1: torch.export.Dim.DYNAMIC},)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # From torch 2.9 on, fullgraph implies this setting.
    needed = {"capture_dynamic_output_shape_ops": True} if torch.__version__ < "2.9" else {}
    with torch._dynamo.config.patch(needed):
        yield


def assert_rows_agree(actual, x, rows=ROWS):
    for row, result in zip(rows, actual, strict=True):
        assert_same_bits(result, row.function(x))


class OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "reduce":
            self.calls.append((operator, args, kwargs))
        return operator(*args, **kwargs)


def calls_of(function, x):
    with OurCalls() as recorder:
        function(x)
    return recorder.calls


def test_the_table_covers_every_operator():
    called = {operator.name() for operator, *_ in calls_of(every_row, cloud("cpu"))}
    registered = torch._C._dispatch_get_all_op_names()
    assert called >= {
        name for name in registered if name.startswith("reduce::") and "::_" not in name
    }


@rows()
def test_opcheck(row, device):
    def leaf(value):
        is_float = torch.is_tensor(value) and value.is_floating_point()
        # opcheck cannot take the gradient of an operator whose first result is an integer.
        wanted = row.differentiable and row.fixed_shapes and row.function is not neighbors
        return value.detach().requires_grad_(wanted) if is_float else value

    for operator, args, kwargs in calls_of(row.function, cloud(device)):
        results = torch.library.opcheck(operator, tuple(map(leaf, args)), kwargs)
        assert set(results.values()) == {"SUCCESS"}


@rows()
def test_one_graph_serves_every_size(row, device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(row.function, fullgraph=True, dynamic=True, backend=counter)
    for points in (11, 40, 1001):
        x = cloud(device, points).requires_grad_(row.differentiable)
        actual, expected = compiled(x), row.function(x)
        assert_same_bits(actual, expected)
        if row.differentiable:
            assert_same_bits(*(torch.autograd.grad(loss_of(y), x) for y in (actual, expected)))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_inductor(device):
    compiled = torch.compile(every_row, fullgraph=True, dynamic=True)
    compiled(cloud(device))
    x = cloud(device, 500)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_rows_agree(compiled(x), x)


@pytest.mark.slow
def test_inductor_trains(device):
    def loss(x):
        chosen = ROWS[2:11:2] + ROWS[11:15]
        return torch.stack([loss_of(row.function(x)) for row in chosen]).sum()

    x = cloud(device).requires_grad_()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(loss(x), x))


@pytest.mark.slow
def test_reduce_overhead(cuda):
    fixed = [row for row in ROWS if row.fixed_shapes]

    def function(x):
        return [row.function(x) for row in fixed]

    compiled = torch.compile(function, fullgraph=True, dynamic=True, mode="reduce-overhead")
    compiled(cloud(cuda))
    with torch.compiler.set_stance("fail_on_recompile"):
        for points in (11, 11, 11, 20_000, 20_000, 20_000):
            x = cloud(cuda, points)
            assert_rows_agree(compiled(x), x, fixed)


def compiled_gradient(function, x, compiler):
    x = x.detach().requires_grad_()
    loss = loss_of(function(x))
    with torch._dynamo.compiled_autograd._enable(compiler):
        loss.backward()
    return x.grad


@rows(differentiable=True)
def test_compiled_autograd(row, device):
    counter, graphs = CompileCounterWithBackend("eager"), set()
    compiler = torch.compile(backend=counter, fullgraph=True, dynamic=True)
    for points in (11, 40):
        x = cloud(device, points)
        assert_same_bits(compiled_gradient(row.function, x, compiler), gradient(row.function, x))
        graphs.add(counter.frame_count)
    assert 0 not in graphs
    assert len(graphs) == 1 or not row.fixed_shapes


def test_compiled_autograd_tells_options_apart(device):
    """Adjacent calls have the same nodes and shapes, so only an option tells their graphs apart."""
    x, offsets = torch.randn(4, 3).to(device), torch.tensor([0, 1, 1, 3], device=device)
    calls = [
        *(partial(tr.segment, ptr=offsets, reduce=how) for how in ("sum", "mean", "min", "max")),
        *(
            partial(tr.scatter, index=offsets, reduce=how, weights=x[:, 0])
            for how in ("sum", "mean")
        ),
        *(
            lambda x, extreme=extreme: extreme(x, offsets).values
            for extreme in (tr.group_min, tr.group_max)
        ),
        *(lambda x, n=n: tr.covariance(x, correction=n).cov for n in (0, 1)),
        partial(tr.group_softmax, index=offsets),
        partial(tr.group_softmax, ptr=offsets),
    ]
    for function in calls:
        # Compiled autograd's cache of graphs is what is under test, so no real compiler is needed.
        assert_same_bits(compiled_gradient(function, x, lambda graph: graph), gradient(function, x))


@pytest.mark.parametrize("origin", [None, [0.5, 0, 1], np.ones(3)], ids=type)
def test_a_voxel_size_that_changes_between_compiled_calls(origin):
    def inverse(x, size):
        return tr.voxelize(x, size, origin=origin).inverse, tr.voxelize(x, [size] * 3).inverse

    compiled, x = torch.compile(inverse, fullgraph=True, backend="eager"), torch.randn(50, 3)
    for size in (0.5, 0.25, 2):
        assert_same_bits(compiled(x, size), inverse(x, size))


def test_fx_traces_the_functions():
    def function(x, ptr):
        groups = tr.segment(x, ptr) + tr.scatter(x, ptr, 3) + tr.group_max(x, ptr=ptr).values
        members = tr.gather(tr.group_softmax(x, ptr, 3), tr.group(ptr, 3).order)
        return tr.sum(x) + tr.mean(x, ptr[1]) + groups, members

    inputs = torch.randn(2, 3), torch.tensor([0, 2])
    assert_same_bits(torch.fx.symbolic_trace(function)(*inputs), function(*inputs))


@rows()
def test_export_saves_and_loads(row, device):
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(row.module(), (cloud(device),), dynamic_shapes=DYNAMIC_N), file
    )
    file.seek(0)
    x = cloud(device, 333)
    assert_same_bits(torch.export.load(file).module()(x), row.function(x))


@pytest.fixture
def _unique_writer_ids(monkeypatch):
    """Keeps alive the bound methods by whose id() torch 2.11 caches the arrays that it declares.

    If Python reuses such an id, the generated C++ names an array that was never declared.
    """
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    declare, writers = CppWrapperCpu.codegen_int_array_var, []

    def keeping_the_writer(self, array, writeline, *arguments, **options):
        writers.append(writeline)
        return declare(self, array, writeline, *arguments, **options)

    monkeypatch.setattr(CppWrapperCpu, "codegen_int_array_var", keeping_the_writer)


@pytest.mark.slow
@pytest.mark.usefixtures("_unique_writer_ids")
def test_aotinductor(device, tmp_path):
    forces = traced_gradients([weighted_groups, group_extremes, covariance], cloud(device))
    model = Trainable(lambda x: (every_row(x), forces(x))).to(device)
    program = torch.export.export(model, (cloud(device),), dynamic_shapes=DYNAMIC_N)
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "model.pt2")
    )
    x = cloud(device, 333)
    results, gradients = torch._inductor.aoti_load_package(path)(x)
    assert_rows_agree(results, x)
    assert_close(gradients, forces(x))
