"""PyG's scatter, segment and softmax under the patch: our bits, in PyG's conventions."""

import math
import warnings

import gradient_oracle
import hostile
import numpy as np
import oracle
import pytest
import torch
from oracle import assert_same_bits
from processes import python
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_reduce
from torch_reduce.compat import patch_pyg, torch_scatter

pyg = pytest.importorskip("torch_geometric")
scatter, segment, softmax = pyg.utils.scatter, pyg.utils.segment, pyg.utils.softmax

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
NAMES = {name: name for name in ("sum", "mean", "min", "max")}
NAMES |= {"add": "sum", "amin": "min", "amax": "max"}
# Of the 5 groups, group 2 and the last are empty.
INDEX, GROUPS = torch.tensor([3, 0, 1, 0, 3, 3, 0, 1, 3]), 5
PTR = torch.tensor([0, 3, 5, 5, 9, 9])
LAYOUTS = [((9,), 0), ((9,), -1), ((9, 4), -2), ((9, 2, 3), 0), ((4, 9), 1), ((2, 9, 3), -2)]
LAYOUTS += [((2, 3, 9), -1), ((2, 3, 9, 4), 2), ((2, 9, 3, 4), 1), ((0, 9, 2), 1), ((9, 0), 0)]


@pytest.fixture(autouse=True)
def _without_torch_scatter(monkeypatch):
    monkeypatch.setattr(pyg.typing, "WITH_TORCH_SCATTER", False)
    warnings.filterwarnings("ignore", ".*can be accelerated")


@pytest.fixture
def _with_torch_scatter(monkeypatch, _without_torch_scatter):
    monkeypatch.setattr(pyg.typing, "WITH_TORCH_SCATTER", True)
    monkeypatch.setattr(pyg.utils._segment, "torch_scatter", torch_scatter)


def patched(function, *args, **kwargs):
    with patch_pyg():
        return function(*args, **kwargs)


def along(dim, reference, *tensors):
    """Applies `reference`, which works on the first dimension, along `dim`."""
    return reference(*(t.movedim(dim, 0) for t in tensors)).movedim(0, dim)


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error), str(error)


def assert_unchanged(function, *args, **kwargs):
    """Checks that the patch leaves the call's result or error unchanged, and returns it."""
    expected = outcome(function, *args, **kwargs)
    actual = patched(outcome, function, *args, **kwargs)
    if isinstance(expected, tuple):
        assert actual == expected
    else:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    return expected


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", NAMES)
def test_scatter_is_correctly_rounded(name, dtype, device):
    rng = np.random.default_rng(0)
    for kind in ("cancelling", "ties", "special"):
        x, index = hostile.values(rng, kind, (60, 3), dtype), torch.randint(3, (60,)) * 2
        actual = patched(scatter, x.to(device), index.to(device), 0, 6, name)
        assert_same_bits(actual, oracle.scatter(x, index, 6, NAMES[name]), kind)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", [name for name in NAMES if name != "add"])
def test_segment_is_correctly_rounded(name, dtype, device):
    x = hostile.values(np.random.default_rng(0), "cancelling", (60, 3), dtype)
    ptr = torch.tensor([0, 0, 1, 60, 60])
    actual = patched(segment, x.to(device), ptr.to(device), name)
    assert_same_bits(actual, oracle.segment(x, ptr, NAMES[name]))


@pytest.mark.parametrize(("shape", "dim"), LAYOUTS)
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_scatter_and_its_gradient_along_any_dimension(reduce, shape, dim, device):
    x = torch.randn(shape).round(decimals=1)
    expected = along(dim, lambda x: oracle.scatter(x, INDEX, GROUPS, reduce), x)
    incoming = torch.randn(expected.shape)
    gradient = along(
        dim, lambda g, x: gradient_oracle.scatter(g, x, INDEX, GROUPS, reduce)["x"], incoming, x
    )
    reversed_strides = x.permute(*range(x.dim())[::-1]).contiguous().permute(*range(x.dim())[::-1])
    for src, index in [(x, INDEX), (reversed_strides, INDEX.int())]:
        src = src.to(device, copy=True).requires_grad_()
        actual = patched(scatter, src, index.to(device), dim, GROUPS, reduce)
        assert_same_bits(actual, expected)
        assert actual.is_contiguous()
        actual.mul_(1).backward(incoming.to(device))  # Layers change the result in place.
        assert_same_bits(src.grad, gradient)


@pytest.mark.parametrize(("shape", "dim"), LAYOUTS)
def test_softmax_along_any_dimension(shape, dim, device):
    x, index = torch.randn(shape, device=device), INDEX.to(device)
    actual = patched(softmax, x, index, dim=dim)
    torch.testing.assert_close(actual, softmax(x, index, dim=dim))
    assert actual.is_contiguous()
    assert_same_bits(actual, along(dim, lambda x: torch_reduce.group_softmax(x, INDEX), x.cpu()))


@pytest.mark.usefixtures("_with_torch_scatter")
@pytest.mark.parametrize(("shape", "dim"), LAYOUTS)
def test_a_ptr_along_any_dimension_with_torch_scatter(shape, dim, device):
    x, index = torch.randn(shape), torch.repeat_interleave(PTR.diff()).to(device)
    src, ptr = x.to(device), PTR.to(device)
    sums = patched(pyg.nn.SumAggregation(), src, ptr=ptr, dim=dim)
    assert_same_bits(sums, along(dim, lambda x: oracle.segment(x, PTR, "sum"), x))
    shares = patched(softmax, src, ptr=ptr, dim=dim)
    assert_same_bits(shares, patched(softmax, src, index, dim=dim))
    assert sums.is_contiguous()
    assert shares.is_contiguous()


@pytest.mark.usefixtures("_with_torch_scatter")
def test_a_ptr_for_each_batch_is_left_to_torch_scatter(device):
    x, ptr = torch.arange(8.0).view(2, 4), torch.tensor([[0, 1, 4], [0, 3, 4]])
    assert patched(segment, x.to(device), ptr.to(device)).tolist() == [[0, 6], [15, 7]]


POOLS = {
    "sum": pyg.nn.global_add_pool,
    "mean": pyg.nn.global_mean_pool,
    "max": pyg.nn.global_max_pool,
}


@pytest.mark.parametrize("shape", [(60,), (60, 3), (2, 60, 3), (1, 60, 1)])
@pytest.mark.parametrize("reduce", POOLS)
def test_a_pool_without_a_batch_has_our_bits_in_the_shape_of_pyg(reduce, shape, device):
    x = hostile.values(np.random.default_rng(0), "cancelling", shape, torch.float32)
    dim, index = max(x.dim() - 2, 0), torch.zeros(60, dtype=torch.int64)
    expected = along(dim, lambda x: oracle.scatter(x, index, 1, reduce), x)
    src = x.to(device).requires_grad_()
    actual = patched(POOLS[reduce], src, None)
    assert_same_bits(actual, expected.reshape(POOLS[reduce](x, None).shape))
    batched = patched(POOLS[reduce], src, index.to(device))
    gradients = [torch.autograd.grad(out.mul_(3).sum(), src) for out in (actual, batched)]
    assert_same_bits(*gradients)


def test_one_graph_is_summed_exactly_with_no_index(device):
    x = torch.tensor([[2.0**24], [1], [1], [-(2.0**24)]], device=device)
    assert patched(pyg.nn.global_add_pool, x, None).tolist() == [[2]]
    assert patched(pyg.nn.SumAggregation(), x).tolist() == [[2]]
    assert_unchanged(pyg.nn.global_add_pool, x.long(), None)
    assert_unchanged(pyg.nn.global_mean_pool, x[:0], None)


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16, torch.int32], ids=str)
def test_a_degree_is_counted_exactly_in_any_type(dtype, device):
    index = torch.ones(4096, dtype=torch.int64, device=device)
    expected = torch.tensor([0.0, 4096, 0], dtype=dtype)
    assert_same_bits(patched(pyg.utils.degree, index, 3, dtype), expected)


def test_the_number_of_groups_is_optional_or_any_integer(device):
    x, index = torch.tensor([1e8, 1, -1e8, 2], device=device), torch.tensor([0, 0, 0, 2])
    for size in (None, 3, np.int64(3), torch.tensor(3)):
        assert patched(scatter, x, index.to(device), dim_size=size).tolist() == [1, 0, 2]


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
@pytest.mark.parametrize(("shape", "dim"), [((0,), 0), ((0, 3), 0), ((2, 0, 3), 1), ((2, 0), 1)])
def test_empty_input(shape, dim, reduce, device):
    x, index = torch.ones(shape, device=device), INDEX[:0].to(device)
    for size in (None, 0, 3):
        assert assert_unchanged(scatter, x, index, dim, size, reduce).size(dim) == (size or 0)
        assert assert_unchanged(softmax, x, index, None, size, dim).shape == shape
    if dim == 0:
        ptr = torch.zeros(3, dtype=torch.long, device=device)
        assert_same_bits(patched(segment, x, ptr, reduce), torch.zeros(2, *shape[1:]))
        assert patched(softmax, x, ptr=ptr).shape == shape


@pytest.mark.parametrize("reduce", ["min", "max"])
@pytest.mark.parametrize("value", [-2.0, 0.0])
def test_tied_rows_share_the_gradient(value, reduce, device):
    x = torch.full((4,), value, device=device, requires_grad=True)
    index, ptr = torch.tensor([0, 0, 0, 0], device=device), torch.tensor([0, 4], device=device)
    for out in patched(scatter, x, index, reduce=reduce), patched(segment, x, ptr, reduce):
        assert torch.autograd.grad(-out.sum(), x)[0].tolist() == [-0.25] * 4


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_nan_and_infinities_give_what_they_did(reduce, device):
    x = torch.tensor([1, math.nan, 2, math.inf, 3, -math.inf, -math.inf, -math.inf, -math.inf])
    x, ptr = x.to(device), PTR.to(device)
    index = torch.repeat_interleave(ptr.diff())
    assert assert_unchanged(scatter, x, index, 0, GROUPS, reduce)[0].isnan()
    assert assert_unchanged(segment, x, ptr, reduce)[0].isnan()


@pytest.mark.usefixtures("_with_torch_scatter")
def test_segment_keeps_infinities_with_torch_scatter(device):
    x, ptr = torch.tensor([math.inf, 1], device=device), torch.tensor([0, 2, 2], device=device)
    assert patched(segment, x, ptr, "max").tolist() == [math.inf, 0]
    assert patched(segment, x, ptr, "add").tolist() == [math.inf, 0]


def test_softmax_of_masked_rows(device):
    """A group of nothing but -inf gives NaN with an index, and 0 with a ptr."""
    x = torch.tensor([1, -math.inf, 1, -math.inf, -math.inf, 0, math.nan, 0, 0], device=device)
    ptr = PTR.to(device)
    index = torch.repeat_interleave(ptr.diff())
    assert assert_unchanged(softmax, x, index)[3:].isnan().all()
    assert assert_unchanged(softmax, x, index, ptr)[:5].tolist() == [0.5, 0, 0.5, 0, 0]

    def gradient(x):
        return torch.autograd.grad(softmax(x.requires_grad_(), ptr=ptr[:3])[::3].sum(), x)[0]

    assert assert_unchanged(gradient, x[:5]).tolist() == [0.25, 0, -0.25, 0, 0]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64])
@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_integers_keep_their_results_and_types(reduce, dtype, device):
    x = torch.tensor([-7, 200, 3, 100, -1, -2, 0, -4, -9], device=device).to(dtype)
    assert_unchanged(scatter, x, INDEX.to(device), 0, GROUPS, reduce)
    assert_unchanged(segment, x, PTR.to(device), reduce)


def test_an_integer_mean_is_a_float(device):
    x, index = torch.tensor([-1, -2], device=device), torch.tensor([0, 0], device=device)
    assert_same_bits(patched(scatter, x, index, reduce="mean"), torch.tensor([-1.5]))


def test_what_the_operators_do_not_take_is_left_to_pyg():
    x = torch.randn(9, 2)
    for arguments in [
        (x, INDEX, 0, None, "mul"),
        (x, INDEX, 0, None, "any"),
        (x.cfloat(), INDEX),
        (x, INDEX[:1]),  # PyG repeats a lone entry for all rows.
    ]:
        assert torch.is_tensor(assert_unchanged(scatter, *arguments))
    assert torch.is_tensor(assert_unchanged(segment, x, PTR, "prod"))
    assert_unchanged(scatter, x.to_sparse(), INDEX)
    assert patched(scatter, x.to("meta"), INDEX.to("meta"), 0, GROUPS).shape == (GROUPS, 2)


def test_other_devices_and_cuda_without_its_kernels_are_left_to_pyg(monkeypatch):
    from torch_reduce.compat._pyg import operators

    def is_taken(device):
        with FakeTensorMode():
            x, index = torch.empty(9, device=device), torch.empty(9, dtype=int, device=device)
        return operators._takes(x, index, 0)

    for has_cuda in (False, True):
        monkeypatch.setattr(operators._takes_features, "__defaults__", (has_cuda,))
        assert [is_taken(d) for d in ("cpu", "cuda:0", "meta")] == [True, has_cuda, False]


X = torch.ones(9, 2)
NEGATIVE = INDEX.where(INDEX != 1, -1)
BAD_CALLS = {
    "2-D index": (scatter, X, INDEX[:, None]),
    "dim too high": (scatter, X, INDEX, 2),
    "dim too low": (scatter, X, INDEX, -3),
    "0-D src": (scatter, X[0, 0], INDEX),
    "unknown reduce": (scatter, X, INDEX, 0, None, "median"),
    "float index": (scatter, X, INDEX.float()),
    "list as index": (scatter, X, INDEX.tolist()),
    "short index": (scatter, X, INDEX[:4]),
    "few groups": (scatter, X, INDEX, 0, 2),
    "few groups in a batch": (scatter, X.expand(2, 9, 2), INDEX, 1, 3),
    "negative size": (scatter, X, INDEX, 0, -1),
    "negative": (scatter, X, NEGATIVE),
    "negative int32": (scatter, X, NEGATIVE.int(), 0, 4, "max"),
    "all negative": (scatter, X, -1 - INDEX),
    "lowest int64": (scatter, X, INDEX.where(INDEX != 1, -(2**63)), 0, 4),
    "negative in a batch": (scatter, X.expand(2, 9, 2), NEGATIVE, 1),
    "negative in the last dim": (scatter, X.T, NEGATIVE, 1),
    "aggregation with few groups": (pyg.nn.SumAggregation(), X, INDEX, None, 2),
    "segment add": (segment, X, PTR, "add"),
    "segment in dim 1": (segment, X.T, PTR[None]),
    "softmax of nothing": (softmax, X),
    "softmax negative": (softmax, X, NEGATIVE),
    "softmax few groups": (softmax, X, INDEX, None, 2),
    "softmax with rows past ptr": (softmax, X, None, PTR[:3]),
    "softmax with rows before ptr": (softmax, X, None, PTR[1:]),
    "softmax by ptr in dim 1": (softmax, X.T, None, PTR, None, 1),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_errors_are_those_of_pyg(name):
    assert isinstance(assert_unchanged(*BAD_CALLS[name]), tuple)


@pytest.mark.parametrize("ptr", [[0, 10], [-1, 8], [0, 5, 4, 9]])
def test_a_bad_ptr_is_never_followed(ptr):
    for function in segment, softmax:
        with pytest.raises(RuntimeError, match="reduce::segment: ptr"):
            patched(function, X, ptr=torch.tensor(ptr))


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    ["scatter(x, bad, 0, 2)", "softmax(x, bad, None, 2)", "SimpleConv()(x, stack([bad, bad + 1]))"],
)
def test_a_negative_index_trips_an_assertion_on_cuda(call, cuda):
    script = f"""
from torch import cuda, ones, stack, tensor
from torch_geometric.nn import SimpleConv
from torch_geometric.utils import scatter, softmax
from torch_reduce.compat import patch_pyg
patch_pyg()
x, bad = ones(2, 4).cuda(), tensor([0, -1]).cuda()
{call}
cuda.synchronize()
"""
    output = python("-c", script, check=False)
    assert "index must" in output
    assert "device-side assert" in output


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_types_under_autocast(dtype, device):
    x, index, ptr = torch.randn(9, 2).to(device, dtype), INDEX.to(device), PTR.to(device)

    def types():
        results = [softmax(x, index), softmax(x, ptr=ptr)]
        for reduce in ("sum", "mean", "max"):
            results += [scatter(x, index, reduce=reduce), segment(x, ptr, reduce)]
        return [result.dtype for result in results]

    with torch.autocast(device, dtype):
        assert patched(types) == types()


def test_vmap_over_features_and_indices(device):
    x, index = torch.randn(3, 9, 2), torch.randint(GROUPS, (3, 9))
    mapped = torch.vmap(lambda x, index: scatter(x, index, 0, GROUPS))
    expected = [oracle.scatter(*pair, GROUPS, "sum") for pair in zip(x, index, strict=True)]
    assert_same_bits(patched(mapped, x.to(device), index.to(device)), torch.stack(expected))
