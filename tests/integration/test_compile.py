"""torch.compile, torch.export and AOTInductor."""

import io

import numpy as np
import pytest
import torch
from model_table import ROWS, Model, cloud, every_row, rows
from oracle import assert_same_bits
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torch_reduce as tr

DYNAMIC_N = ({1: torch.export.Dim.DYNAMIC},)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # From torch 2.9 on, fullgraph implies it.
    needed = {"capture_dynamic_output_shape_ops": True} if torch.__version__ < "2.9" else {}
    with torch._dynamo.config.patch(needed):
        yield


def assert_rows_agree(actual, x, rows=ROWS):
    for row, result in zip(rows, actual, strict=True):
        (assert_same_bits if row.only_operators else assert_close)(result, row.function(x))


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
    assert called == {
        name for name in registered if name.startswith("reduce::") and "::_" not in name
    }


@rows()
def test_opcheck(row, device):
    for operator, args, kwargs in calls_of(row.function, cloud(device)):
        first = args[0].detach().requires_grad_(row.differentiable and row.fixed_shapes)
        results = torch.library.opcheck(operator, (first, *args[1:]), kwargs)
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
            assert_close(
                torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), x)
            )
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
        return torch.stack([row.function(x).sin().sum() for row in ROWS[2:12:2]]).sum()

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


def test_compiled_autograd_works_or_names_the_node():
    x = cloud("cpu").requires_grad_()
    plain, masked = tr.mean(x).sum() + tr.sum(x), tr.mean(x, skip_nonfinite=True).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        plain.backward()
        with pytest.raises(NotImplementedError, match="ReduceMeanBackward"):
            masked.backward()
    assert_close(x.grad, torch.full_like(x, 1 + 1 / 11))


@pytest.mark.parametrize("origin", [None, [0.5, 0, 1], np.ones(3)], ids=type)
def test_a_voxel_size_that_changes_between_compiled_calls(origin):
    def inverse(x, size):
        return tr.voxelize(x, size, origin=origin).inverse, tr.voxelize(x, [size] * 3).inverse

    compiled, x = torch.compile(inverse, fullgraph=True, backend="eager"), torch.randn(50, 3)
    for size in (0.5, 0.25, 2):
        assert_same_bits(compiled(x, size), inverse(x, size))


def test_fx_traces_the_functions():
    def function(x, ptr):
        return tr.sum(x) + tr.mean(x, ptr[1]) + tr.segment(x, ptr) + tr.scatter(x, ptr, 3)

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


@pytest.mark.slow
def test_aotinductor(device, tmp_path):
    program = torch.export.export(Model(every_row), (cloud(device),), dynamic_shapes=DYNAMIC_N)
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "model.pt2")
    )
    x = cloud(device, 333)
    assert_rows_agree(torch._inductor.aoti_load_package(path)(x), x)
