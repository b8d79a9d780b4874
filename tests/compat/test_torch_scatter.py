"""The reductions and gathers of compat.torch_scatter, against the oracle."""

import inspect
import math

import hostile
import numpy as np
import pytest
import scatter_oracle
import torch
from calls import parts, placed
from oracle import FLOATS, assert_same_bits
from scatter_oracle import CASES, SIZE
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from torch_reduce.compat import torch_scatter as ts

REDUCTIONS = ["sum", "mean", "min", "max"]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]
FAMILIES = ["first dim", "each element", "coo", "csr", "csr, batched"]


def cases(names):
    return pytest.mark.parametrize("case", [CASES[name] for name in names], ids=list(names))


every_case = cases(CASES)
gather_cases = cases([name for name, case in CASES.items() if case.family != "scatter"])
scatter_cases = cases([name for name, case in CASES.items() if case.family == "scatter"])


def values(shape, device, kind="whole", dtype=torch.float32, seed=0):
    return hostile.values(np.random.default_rng(seed), kind, shape, dtype).to(device)


def call(case, src, reduce, out=None, by_name=False):
    """Calls a function such as `scatter_sum`, or with `by_name` such as `scatter(reduce="sum")`."""
    stem, suffix = ("scatter", "") if case.family == "scatter" else ("segment", f"_{case.family}")
    options = {"reduce": reduce} if by_name else {}
    if case.family == "scatter":
        options["dim"] = case.dim
    if case.family != "csr" and out is None:
        options["dim_size"] = SIZE
    function = getattr(ts, stem + suffix if by_name else f"{stem}_{reduce}{suffix}")
    return function(src, placed(case.lists, src.device), out=out, **options)


def assert_agrees(case, src, reduce, out=None):
    expected = scatter_oracle.reduced(case, src, reduce, out)
    for by_name in (False, True):
        given = None if out is None else hostile.laid_out(out, "unaligned")
        results = parts(call(case, src, reduce, given, by_name))
        assert all(result.is_contiguous() for result in results)
        assert out is None or results[0] is given
        if out is not None and out.is_floating_point():
            # A NaN that was already in `out` may keep its bits.
            was_nan = out.isnan().cpu() & results[0].isnan().cpu()
            results[0] = results[0].cpu().masked_fill(was_nan, math.nan)
        assert_same_bits(results, parts(expected)[: 1 if by_name else 2], f"{reduce} {src.dtype}")


def test_names_arguments_and_defaults():
    scatter, coo = "src, index, dim=-1, out=None, dim_size=None", "src, index, out=None"
    expected = {
        "scatter": f"{scatter}, reduce='sum'",
        "scatter_std": f"{scatter}, unbiased=True",
        "scatter_logsumexp": f"{scatter}, eps=1e-12",
        "scatter_softmax": "src, index, dim=-1, dim_size=None",
        "scatter_log_softmax": "src, index, dim=-1, eps=1e-12, dim_size=None",
        "scatter_mul": scatter,
        "segment_coo": f"{coo}, dim_size=None, reduce='sum'",
        "segment_csr": "src, indptr, out=None, reduce='sum'",
        "gather_coo": coo,
        "gather_csr": "src, indptr, out=None",
    }
    for reduce in [*REDUCTIONS, "add"]:
        expected[f"scatter_{reduce}"] = scatter
        expected[f"segment_{reduce}_coo"] = f"{coo}, dim_size=None"
        expected[f"segment_{reduce}_csr"] = "src, indptr, out=None"
    found = {name: inspect.signature(getattr(ts, name)).parameters.values() for name in ts.__all__}
    assert expected == {
        name: ", ".join(str(p.replace(annotation=p.empty)) for p in parameters)
        for name, parameters in found.items()
    }


@every_case
@pytest.mark.parametrize("kind", ["whole", "special"])
def test_every_layout_with_ties_or_nan_and_infinities(case, kind, device):
    src, out = values(case.shape, device, kind), values(case.result_shape, device, kind, seed=1)
    for reduce in REDUCTIONS:
        assert_agrees(case, src, reduce)
        assert_agrees(case, src, reduce, out)


@cases(FAMILIES)
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_every_type(case, dtype, device):
    src = values(case.shape, device, "band", dtype)
    for reduce in REDUCTIONS:
        assert_agrees(case, src, reduce)
        assert_agrees(case, src, reduce, values(case.result_shape, device, "normal", dtype))


@cases(FAMILIES)
def test_sums_and_means_are_correctly_rounded_in_any_memory_layout(case, device):
    src = values(case.shape, device, "cancelling")
    for reduce in ("sum", "mean"):
        expected = scatter_oracle.reduced(case, src, reduce)
        for layout in hostile.LAYOUTS:
            assert_same_bits(call(case, hostile.laid_out(src, layout), reduce), expected, layout)


@cases(["first dim", "each element", "coo", "csr"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_out_of_zeros_changes_no_bit_of_a_result_or_its_gradient(case, dtype, device):
    # The sums of these values overflow, and their means do not.
    src = (torch.rand(case.shape, dtype=torch.float64) * torch.finfo(dtype).max).to(device, dtype)
    incoming = values(case.result_shape, device, "normal", dtype)
    for reduce in ("sum", "mean"):
        found = []
        # Only for zeros that need no gradient can the CPU leave `out` out of the sum.
        for out in (None, incoming.new_zeros(incoming.shape), incoming.requires_grad_().abs() * 0):
            result = call(case, src.requires_grad_(), reduce, out)
            found.append([result, *torch.autograd.grad(result, src, incoming)])
        assert_same_bits(found[0][0], scatter_oracle.reduced(case, src, reduce))
        assert_same_bits(found[1:], found[:1] * 2)


def test_a_half_mean_into_zeros_does_not_overflow(device):
    src = torch.full((100,), 1000.0, dtype=torch.float16, device=device)
    assert ts.scatter_mean(src, src.long() * 0, out=src.new_zeros(1)).tolist() == [1000]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_out_is_one_more_term_of_the_exact_sum(dtype, device):
    big, ulp = torch.finfo(dtype).max, torch.finfo(dtype).eps
    # The rows of the first group overflow by themselves, and those of the second round to 1.
    src = torch.tensor([big, big, 1, ulp / 2], dtype=dtype, device=device)
    index, start = torch.arange(4, device=device) // 2, src.new_tensor([-big, ulp / 2, 3])
    assert ts.scatter_sum(src, index, out=start.clone()).tolist() == [big, 1 + ulp, 3]
    assert ts.scatter_mean(src, index, out=start).tolist() == [big / 2, (1 + ulp) / 2, 3]


@cases(FAMILIES)
def test_add_is_sum(case, device):
    src = values(case.shape, device)
    for by_name in (False, True):
        assert_same_bits(call(case, src, "add", by_name=by_name), call(case, src, "sum"))


def test_means_of_negative_integers_floor_in_scatter_and_truncate_in_segments(device):
    src, index = torch.tensor([[-3, -4, 3, 4], [0, 0, 1, 1]], device=device)
    assert ts.scatter_mean(src, index).tolist() == [-4, 3]
    assert ts.segment_mean_coo(src, index).tolist() == [-3, 3]
    assert ts.segment_mean_csr(src, index.new_tensor([0, 2, 4])).tolist() == [-3, 3]


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.bfloat16], ids=str)
def test_a_count_need_not_fit_the_type(dtype, device):
    src = torch.zeros(2**16, dtype=dtype, device=device)
    src[: 2**14] = 2
    index, expected = torch.zeros_like(src).long(), 0.5 if dtype.is_floating_point else 0
    assert ts.scatter_mean(src + 1, index).item() == expected + 1
    if dtype.is_floating_point:
        assert ts.scatter_mean(src, index, out=src.new_zeros(1)).item() == expected


def test_the_sum_of_bools_is_their_or(device):
    index = torch.tensor([0, 0, 1, 3], device=device)
    assert_same_bits(ts.scatter_sum(index != 1, index), torch.tensor([True, False, False, True]))


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_complex_values_reduce_part_by_part(reduce, device):
    case = CASES["middle dim"]
    src = torch.randn(case.shape, dtype=torch.complex64, device=device).conj()
    result = call(case, src, reduce)
    for part in (torch.real, torch.imag):
        assert_same_bits(part(result), scatter_oracle.reduced(case, part(src) * 1, reduce))
        expected = scatter_oracle.reduced(case, part(src) * 1, reduce, part(result))
        assert_same_bits(part(call(case, src, reduce, result.clone())), expected)


@scatter_cases
def test_products(case, device):
    src, out = values(case.shape, device).long(), values(case.result_shape, device).long()
    expected, numbers = torch.ones(case.result_shape, dtype=torch.int64), src.cpu().numpy()
    for place, members in case.members():
        expected[place] = math.prod(int(numbers[member]) for member in members)
    assert_same_bits(call(case, src, "mul"), expected)
    expected *= out.cpu()
    assert call(case, src, "mul", out, by_name=True) is out
    assert_same_bits(out, expected)


@scatter_cases
def test_default_size_negative_dim_and_int32_index(case, device):
    src, index = values(case.shape, device), placed(case.lists.int(), device)
    size = int(case.groups.max(initial=-1)) + 1
    expected = [part.narrow(case.dim, 0, size) for part in scatter_oracle.reduced(case, src, "max")]
    assert_same_bits(ts.scatter_max(src, index, case.dim - src.dim()), expected)


def test_dim_size_may_be_a_tensor_or_from_numpy_and_yields_to_out(device):
    index = torch.tensor([0, 2], device=device)
    for dim_size in (index.max() + 2, np.int64(4)):
        assert ts.scatter(index + 1, index, dim_size=dim_size).tolist() == [1, 0, 3, 0]
    assert ts.scatter(index + 1, index, out=index.new_zeros(3), dim_size=1).tolist() == [1, 0, 3]


def test_an_indptr_without_offsets_has_no_groups(device):
    src, indptr = torch.ones(0, 3, device=device), torch.ones(0, dtype=torch.int64, device=device)
    assert ts.segment_csr(src, indptr).shape == ts.gather_csr(src, indptr).shape == (0, 3)


def test_broadcast_is_a_view_in_the_shape_of_the_other():
    index, other = torch.arange(3), torch.empty(2, 3, 3)
    assert ts.utils.broadcast(index, other, 1).stride() == (0, 1, 0)
    assert ts.utils.broadcast(index, other, -1).stride() == (0, 0, 1)
    assert_same_bits(ts.utils.broadcast(index[None], other, 2), index[:, None].expand(2, 3, 3))


@gather_cases
def test_gathers_and_their_exact_gradients(case, device):
    gather, lists = getattr(ts, f"gather_{case.family}"), placed(case.lists, device)
    src = values(case.result_shape, device, "normal").requires_grad_()
    out = values(case.shape, device)
    expected = scatter_oracle.gathered(case, src, out)
    assert gather(src, lists, out) is out
    assert_same_bits(out, expected)

    incoming = values(case.shape, device, "cancelling")
    (gradient,) = torch.autograd.grad(out, src, incoming)
    assert_same_bits(gradient, scatter_oracle.reduced(case, incoming, "sum"))

    size = case.shape[case.dim] if case.family == "coo" else case.lists.numpy().max(initial=0)
    expected = scatter_oracle.gathered(case, src, torch.zeros(case.shape))
    result = gather(src, lists)
    assert result.is_contiguous()
    assert_same_bits(result, expected.narrow(case.dim, 0, size))


@every_case
def test_gradients_and_that_the_first_tied_row_gets_all(case, device):
    src = values(case.shape, device, dtype=torch.float64).requires_grad_()
    incoming = values(case.result_shape, "cpu", "normal", torch.float64)
    zeros = torch.zeros(case.shape, dtype=torch.float64)
    counts = scatter_oracle.reduced(case, zeros + 1, "sum")
    for reduce in REDUCTIONS:
        shares = incoming / counts if reduce == "mean" else incoming
        expected = scatter_oracle.gathered(case, shares, zeros)
        if reduce in ("min", "max"):
            arg_extremes = scatter_oracle.reduced(case, src, reduce)[1]
            positions = torch.tensor(np.indices(case.shape)[case.dim])
            is_arg_extreme = scatter_oracle.gathered(case, arg_extremes, positions) == positions
            expected = expected.where(is_arg_extreme, 0)
        for by_name in (False, True):
            result = parts(call(case, src, reduce, by_name=by_name))[0]
            (gradient,) = torch.autograd.grad(result, src, incoming.to(device))
            assert_same_bits(gradient + 0, expected + 0, reduce)


def test_the_first_tied_row_also_gives_the_tangent(device):
    src, index = torch.ones(2, device=device), torch.zeros(2, dtype=torch.int64, device=device)
    with forward_ad.dual_level():
        result = ts.scatter(forward_ad.make_dual(src, src.cumsum(0)), index, reduce="max")
        assert forward_ad.unpack_dual(result).tangent.tolist() == [1]


@cases(["first dim", "each batch", "coo", "csr"])
def test_gradients_reach_src_and_what_out_held(case, device):
    src = values(case.shape, device, "normal", torch.float64).requires_grad_()
    start = values(case.result_shape, device, "normal", torch.float64, seed=1).requires_grad_()
    for reduce in REDUCTIONS + ["mul"] * (case.family == "scatter"):

        def through_out(src, start, reduce=reduce):
            out = start.clone()
            call(case, src, reduce, out)
            return out

        # On CUDA, torch multiplies in no fixed order.
        drift = 1e-12 if reduce == "mul" else 0
        assert torch.autograd.gradcheck(through_out, (src, start), fast_mode=True, nondet_tol=drift)


@cases(FAMILIES)
def test_a_result_may_be_changed_in_place_before_backward(case, device):
    src = values(case.shape, device).requires_grad_()
    for reduce in REDUCTIONS:
        (expected,) = torch.autograd.grad(2 * parts(call(case, src, reduce))[0].sum(), src)
        (gradient,) = torch.autograd.grad(parts(call(case, src, reduce))[0].mul_(2).sum(), src)
        assert_close(gradient, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("columns", [3, 16])
@pytest.mark.parametrize("repeats", [1, 50])
def test_empty_groups_among_short_and_long_ones(dtype, columns, repeats, device):
    sizes = torch.tensor([0, 1, 0, 300, 9000, 0] + [0, 2] * repeats)
    index, ptr = torch.repeat_interleave(sizes), torch.cat([sizes[:1], sizes]).cumsum(0)
    src = torch.arange(len(index))[:, None].repeat(1, columns).to(device, dtype)
    last_rows = torch.where(sizes > 0, ptr[1:] - 1, len(src))[:, None].expand(-1, columns)
    for trains in {False, dtype.is_floating_point}:
        src.requires_grad_(trains)
        assert_same_bits(ts.scatter_max(src, index.to(device), 0)[1], last_rows)
        assert_same_bits(ts.segment_max_csr(src, ptr.to(device))[1], last_rows)


def test_each_part_of_a_tensor_subclass_marks_its_empty_groups(device):
    src, index = torch.tensor([1.0, 3, 2], device=device), torch.tensor([0, 2, 2], device=device)
    positions = ts.scatter_max(TwoTensor(src, src.clone()), index)[1]
    assert positions.a.tolist() == positions.b.tolist() == [0, 3, 1]


def test_a_tensor_subclass_sees_only_public_operators():
    seen = set()

    class Watched(TwoTensor):
        @classmethod
        def __torch_dispatch__(cls, operator, *rest, **options):
            seen.add(operator.name())
            return super().__torch_dispatch__(operator, *rest, **options)

    src, index = torch.tensor([1.0, 3, 2]), torch.tensor([0, 2, 2])
    for function in (ts.scatter_sum, ts.scatter_max, ts.scatter_softmax):
        function(Watched(src, src.clone()), index)
    ours = {name.removeprefix("reduce::") for name in seen if name.startswith("reduce::")}
    assert ours == {"scatter", "group_max", "group_softmax"}


def test_vmap_over_the_index(device):
    src, index = values((3, 9), device), torch.randint(SIZE, (3, 9), device=device)
    mapped = torch.vmap(lambda s, i: ts.scatter_mean(s, i, dim_size=SIZE))(src, index)
    assert_same_bits(mapped, ts.scatter_mean(src, index, dim_size=SIZE))


class Passes(TorchDispatchMode):
    """Records the operators that read or write at least `size` elements."""

    def __init__(self, size):
        super().__init__()
        self.size, self.names = size, []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        tensors = [t for t in (*arguments, result) if torch.is_tensor(t)]
        if not operator.is_view and any(t.numel() >= self.size for t in tensors):
            self.names.append(operator.name())
        return result


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_1d_index_makes_one_pass_in_each_direction(expanded, reduce, device):
    src, index = torch.randn(20, 8, device=device), torch.randint(SIZE, (20,), device=device)
    incoming = torch.randn(SIZE, 8, device=device)
    if expanded:
        index = ts.utils.broadcast(index, src, 0)
    with Passes(incoming.numel()) as passes:
        ts.scatter(src, index, 0, dim_size=SIZE, reduce=reduce)
        assert passes.names == ["reduce::scatter"]
        result = ts.scatter(src.requires_grad_(), index, 0, dim_size=SIZE, reduce=reduce)
        torch.autograd.grad(result, src, incoming)
    assert [name.split("::")[0] for name in passes.names] == ["reduce"] * 3


def test_batches_of_wide_rows_are_not_copied(device):
    src, index = torch.randn(2, 20, 32, device=device), torch.randint(SIZE, (20,), device=device)
    with Passes(2 * SIZE * 32) as passes:
        ts.gather_coo(ts.scatter(src, index, 1, dim_size=SIZE), index[None])
    assert passes.names == ["reduce::scatter", "reduce::gather"]
