"""Bad input to compat.torch_scatter."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from processes import python

import torch_reduce
from torch_reduce.compat import torch_scatter as ts

BY_INDEX = [name for name in ts.__all__ if "csr" not in name]
BY_INDPTR = [name for name in ts.__all__ if "csr" in name]
BAD_CALLS = [
    ("scatter(np.ones(4), index)", TypeError, "src must be a Tensor"),
    ("scatter(src, [0, 1, 1, 0], 0)", TypeError, "index must be a Tensor"),
    ("segment_csr(src, [0, 4])", TypeError, "indptr must be a Tensor"),
    ("scatter(src, index, 0, 2)", TypeError, "out must be a Tensor"),
    ("scatter(src, index, 0, dim_size=2.0)", TypeError, "dim_size must be an integer"),
    ("scatter(src, index, 0, dim_size=index)", TypeError, "dim_size must be an integer"),
    ("scatter(src, index, 0, dim_size=-1)", RuntimeError, "dim_size must not be negative"),
    ("scatter(src, index - 1, 0)", RuntimeError, "index must not be negative"),
    ("scatter(src, index, 2)", IndexError, "dim is 2"),
    ("scatter(src, index, -3)", IndexError, "dim is -3"),
    ("scatter(src, index, 0, reduce='any')", ValueError, "reduce must be"),
    ("segment_coo(src, index, reduce='mul')", ValueError, "reduce must be"),
    ("segment_csr(src, index, reduce='mul')", ValueError, "reduce must be"),
    ("scatter(src, index.float(), 0)", RuntimeError, "index must be int32 or int64"),
    ("gather_csr(src, index.bool())", RuntimeError, "indptr must be int32 or int64"),
    ("scatter(src, index.to('meta'), 0)", RuntimeError, "index must be on the device of src"),
    ("scatter(src, index)", RuntimeError, "index must have 3 entries along dimension 1"),
    ("scatter(src, index.view(4, 1, 1), 0)", RuntimeError, "index must have at most the 2"),
    ("scatter(src, index[:, None].expand(4, 2), 0)", RuntimeError, "index .* not broadcast"),
    ("segment_csr(src, index.view(2, 2))", RuntimeError, "indptr .* not broadcast"),
    ("segment_coo(src, index[0])", RuntimeError, "index must have at least one dimension"),
    ("gather_csr(src, index)", RuntimeError, "indptr must have 5 offsets"),
    ("scatter(src, index, 0, src.double())", RuntimeError, "out must have the type"),
    ("scatter(src, index, 0, src[:, :1])", RuntimeError, r"out must have shape \[4, 3\]"),
    ("scatter(src, index, 0, src[0])", RuntimeError, "out must have shape"),
    ("segment_csr(src, index, src)", RuntimeError, r"out must have shape \[3, 3\]"),
    ("gather_coo(src, index[:1], src)", RuntimeError, r"out must have shape \[1, 3\]"),
    ("scatter_max(src.cfloat(), index, 0)", RuntimeError, "src must not be complex"),
    ("gather_coo(src.cfloat(), index)", RuntimeError, "src must not be complex"),
    ("scatter_softmax(index, index)", ValueError, "src must have a floating-point type"),
    ("scatter_log_softmax(index, index)", ValueError, "src must have a floating-point type"),
    ("scatter_logsumexp(index, index)", ValueError, "src must have a floating-point type"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[0] for c in BAD_CALLS])
def test_the_error_names_the_argument(call, error, message, device):
    src, index = torch.ones(4, 3, device=device), torch.tensor([0, 0, 1, 1], device=device)
    with pytest.raises(error, match=message):
        eval(f"ts.{call}", {"ts": ts, "np": np, "src": src, "index": index})


@pytest.mark.parametrize("name", BY_INDEX)
def test_an_entry_out_of_range_raises_on_the_cpu(name):
    size = {} if name == "gather_coo" else {"dim_size": 3}
    for entry, message in [(-1, "not be negative"), (-(2**63), "not be negative"), (3, "be below")]:
        # In the batched index, an unchecked entry would name a group of the other batch.
        for index in ([0, entry, 2], [[0, 1, max(entry, 0)], [min(entry, 0), 1, 2]]):
            index = torch.tensor(index)
            with pytest.raises(RuntimeError, match=f"index must {message}.* holds {entry}"):
                getattr(ts, name)(torch.ones(index.shape), index, **size)


@pytest.mark.parametrize("name", BY_INDPTR)
@pytest.mark.parametrize("offsets", [[-1, 1, 2, 3], [0, 2, 1, 3], [0, 1, 2, 4]])
def test_a_bad_offset_raises_on_the_cpu(name, offsets):
    for indptr in (torch.tensor(offsets), torch.tensor([offsets, [1, 1, 2, 3]])):
        src = torch.ones(*indptr.shape[:-1], 3)
        with pytest.raises(RuntimeError, match=r"ptr.* must (not decrease|lie in 0\.\.3)"):
            getattr(ts, name)(src, indptr, src.clone())


ASSERTING_CALLS = [
    "ts.scatter(ones(2), tensor([0, -1]), dim_size=2)",
    "ts.scatter_max(ones(2), tensor([0, -2**63]), dim_size=2)",
    "ts.scatter_mul(ones(2), tensor([0, -1]), dim_size=2)",
    "ts.gather_coo(ones(2), tensor([0, -1]))",
    "ts.scatter(ones(2, 2), tensor([[0, 2], [0, 1]]), dim_size=2)",
    "ts.segment_csr(ones(2, 2), tensor([[0, 3], [1, 2]]))",
    "ts.scatter(ones(2, 2), tensor([[0, 1], [2**63 - 1, 1]]), 0, dim_size=2)",
    "ts.scatter(ones(2, 2), tensor([[0, 1], [-1, 1]]), dim_size=2)",
    # These take the sort route, the atomic scatter route, and the sort inside a softmax.
    "ts.scatter(ones(9999, 64), tensor([0] * 9998 + [-1]), 0, dim_size=9999)",
    "ts.scatter(ones(2), tensor([0, -1]), dim_size=9999)",
    "ts.scatter_softmax(ones(2**19, 9), tensor([0] * (2**19 - 1) + [-1]), 0, dim_size=2)",
    "torch.compile(ts.scatter, fullgraph=True)(ones(2), tensor([0, -1]), dim_size=2)",
]
if hasattr(torch.jit, "script"):
    ASSERTING_CALLS.append("torch.jit.script(ts.scatter)(ones(2), tensor([0, -1]), dim_size=2)")


@pytest.mark.slow
def test_a_bad_entry_trips_an_assertion_on_cuda(cuda):
    def output_of(call):
        lines = [
            "import torch; from torch_reduce.compat import torch_scatter as ts",
            "def ones(*shape): return torch.ones(shape, device='cuda')",
            "def tensor(entries): return torch.tensor(entries, device='cuda')",
            call,
            "torch.cuda.synchronize()",
        ]
        return python("-c", "\n".join(lines), check=False)

    with ThreadPoolExecutor() as pool:
        for call, output in zip(ASSERTING_CALLS, pool.map(output_of, ASSERTING_CALLS), strict=True):
            assert "device-side assert" in output, call


@pytest.mark.parametrize("name", ts.__all__)
@pytest.mark.parametrize("batches", [(), (2,)])
def test_no_check_waits_for_the_gpu(name, batches, cuda):
    src = torch.ones(*batches, 3, device=cuda)
    lists = torch.arange(4 if "csr" in name else 3, device=cuda).repeat(*batches, 1)
    size = {"dim_size": 3} if "softmax" in name else {"out": src.clone()}
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = getattr(ts, name)(src, lists, **size)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (result[0] if isinstance(result, tuple) else result).shape == src.shape


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("rows", "size"), [(999, 4), (999, 9999), (2**17 + 3, 9999)])
def test_the_check_passes_a_good_index_on_each_route_and_can_be_captured(rows, size, dtype, cuda):
    src, index = torch.ones(rows, device=cuda), torch.arange(rows, dtype=dtype, device=cuda) % 3
    assert ts.scatter(src, index, dim_size=size)[:4].tolist() == [*index.bincount().tolist(), 0]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sums = ts.scatter(src, index, dim_size=size)
    index.fill_(3)
    graph.replay()
    assert sums[:4].tolist() == [0, 0, 0, rows]


def test_our_own_functions_still_leave_out_a_negative_entry():
    src, index = torch.ones(2), torch.tensor([0, -1])
    assert ts.scatter(src, index.abs(), dim_size=2).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="index must not be negative"):
        ts.scatter(src, index, dim_size=2)

    def check_our_scatter(saved):
        assert torch_reduce.scatter(src, index, 2).tolist() == [1, 0]
        return saved

    check_our_scatter(src)
    with torch.autograd.graph.saved_tensors_hooks(check_our_scatter, check_our_scatter):
        assert ts.scatter(src.clone().requires_grad_(), index.abs(), dim_size=2).tolist() == [1, 1]
