"""The composites of compat.torch_scatter, against their formulas on one group at a time."""

import math

import pytest
import torch
from calls import placed
from oracle import FLOATS, assert_same_bits
from scatter_oracle import CASES, SIZE
from torch.testing import assert_close

from torch_reduce.compat import torch_scatter as ts

COMPOSITES = ["scatter_softmax", "scatter_log_softmax", "scatter_logsumexp", "scatter_std"]
SCATTER_CASES = [name for name, case in CASES.items() if case.family == "scatter"]
INF, NAN = math.inf, math.nan


def log_total(group, eps):
    return ((group - group.max()).exp().sum() + eps).log()


def deviation(group, unbiased):
    return ((group - group.mean()).square().sum() / (max(len(group) - unbiased, 1) + 1e-6)).sqrt()


# An epsilon this large shows where it is added.
FORMULAS = [
    ("scatter_softmax", {}, lambda g: g.softmax(0)),
    ("scatter_log_softmax", {"eps": 0.5}, lambda g: g - g.max() - log_total(g, 0.5)),
    ("scatter_logsumexp", {"eps": 0.5}, lambda g: g.max() + log_total(g, 0.5)),
    ("scatter_std", {}, lambda g: deviation(g, True)),
    ("scatter_std", {"unbiased": False}, lambda g: deviation(g, False)),
]


def assert_formulas_hold(case, dtype, device, **tolerances):
    src = torch.randn(case.shape).to(dtype)
    for name, options, formula in FORMULAS:
        keeps_shape = "softmax" in name
        expected = torch.zeros(case.shape if keeps_shape else case.result_shape).double()
        for place, members in case.members():
            if members:
                positions = tuple(torch.tensor(members).T)
                expected[positions if keeps_shape else place] = formula(src[positions].double())
        arguments = (src.to(device), placed(case.lists, device), case.dim)
        result = getattr(ts, name)(*arguments, dim_size=SIZE, **options)
        assert result.is_contiguous()
        assert_close(result.cpu(), expected.to(dtype), **tolerances)


@pytest.mark.parametrize("case", SCATTER_CASES)
def test_every_layout(case, device):
    assert_formulas_hold(CASES[case], torch.float64, device, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_type(dtype, device):
    assert_formulas_hold(CASES["first dim"], dtype, device)


def test_groups_with_nan_and_infinities(device):
    src = torch.tensor([-INF, -INF, -INF, 0, NAN, 2, INF, 1], device=device)
    index = torch.arange(8, device=device) // 2
    expected = {
        ts.scatter_softmax: [NAN, NAN, 0, 1, NAN, NAN, NAN, NAN],
        ts.scatter_log_softmax: [-INF, -INF, -INF, 0, NAN, NAN, NAN, NAN],
        ts.scatter_logsumexp: [0, 0, 2, torch.finfo().max, 0],
        ts.scatter_std: [NAN, NAN, NAN, NAN, 0],
    }
    for function, numbers in expected.items():
        assert_close(function(src, index, dim_size=5), src.new_tensor(numbers), equal_nan=True)


def test_logsumexp_takes_out_as_a_term_and_leaves_it_where_it_has_no_finite_result(device):
    src = torch.tensor([1.0, 2, 0, -INF], device=device, requires_grad=True)
    start = torch.tensor([3.0, 7, 500, 9], device=device, requires_grad=True)
    out, terms = start.clone(), torch.tensor([1.0, 2, 3], device=device)
    assert ts.scatter_logsumexp(src, torch.tensor([0, 0, 2, 3], device=device), out=out) is out
    assert_close(out, torch.cat([terms.logsumexp(0, keepdim=True), start[1:]]))
    first, second, third = terms.softmax(0).tolist()
    expected = torch.tensor([[first, second, 0, 0], [third, 1, 1, 1]], device=device)
    assert_close(torch.stack(torch.autograd.grad(out.sum(), (src, start))), expected)


def test_logsumexp_keeps_the_digits_of_an_out_far_above_src(device):
    src, out = torch.tensor([[-80.0], [1e-3]], device=device)
    assert_same_bits(ts.scatter_logsumexp(src, src.long() * 0, out=out.clone()), out)


def test_std_adds_its_squares_to_out(device):
    src, out = torch.tensor([1.0, 5], device=device), torch.tensor([1.0, 4], device=device)
    assert_close(ts.scatter_std(src, src.long() * 0, out=out), src.new_tensor([3, 2]))
    assert out.tolist() == [9, 4]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("unbiased", [False, True])
def test_std_of_a_constant_lone_or_empty_group_has_gradient_zero(unbiased, dtype, device):
    src = torch.tensor([0.1, 0.1, 0.1, 7, 1, 3], dtype=dtype, device=device, requires_grad=True)
    index, start = torch.tensor([0, 0, 0, 1, 3, 3], device=device), src.new_zeros(4)
    slope = 0.5**0.5 if unbiased else 0.5
    for out in (None, start.requires_grad_().clone()):
        result = ts.scatter_std(src, index, out=out, unbiased=unbiased)
        of_src, of_out = torch.autograd.grad(result.sum(), (src, start), materialize_grads=True)
        assert result[:3].tolist() == of_out[:3].tolist() == [0, 0, 0]
        assert of_src[:4].tolist() == [0, 0, 0, 0]
        assert_close(of_src[4:], src.new_tensor([-slope, slope]), rtol=0.01, atol=0)


@pytest.mark.parametrize("eps", [0.0, 1e-12])
def test_masked_and_infinite_groups_put_no_nan_in_a_gradient(eps, device):
    src = torch.tensor([-INF, -INF, -INF, 0, INF, 1], device=device, requires_grad=True)
    index = torch.tensor([0, 0, 1, 1, 3, 3], device=device)
    totals = ts.scatter_logsumexp(src, index, eps=eps)
    assert totals.tolist() == [0, 0, 0, torch.finfo().max]
    assert torch.autograd.grad(totals.sum(), src)[0].tolist() == [0, 0, 0, 1, 0, 0]
    shares = ts.scatter_log_softmax(src[:4], index[:4], eps=eps)
    assert shares.tolist() == [-INF, -INF, -INF, 0]
    assert torch.autograd.grad(shares[3], src)[0].tolist() == [0] * 6


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_an_out_that_adds_nothing_changes_no_bit(dtype, device):
    # The squares of these values overflow in float16.
    src, index = (torch.randn(40) * 300).to(device, dtype), torch.arange(40, device=device) % 4
    for function, nothing in [(ts.scatter_std, 0), (ts.scatter_logsumexp, -INF)]:
        assert_same_bits(
            function(src, index, out=src.new_full((4,), nothing)), function(src, index)
        )


def test_std_of_integers_is_a_float(device):
    src = torch.tensor([-1, 1, 3], device=device)
    assert_close(ts.scatter_std(src, src * 0), torch.tensor([2.0], device=device))


@pytest.mark.parametrize("case", ["first dim", "each batch"])
def test_gradients(case, device):
    case = CASES[case]
    src = torch.randn(case.shape, dtype=torch.float64, device=device, requires_grad=True)
    index = torch.arange(case.lists.numel(), device=device).view(case.lists.shape) % 3 * 2
    for name, options, _ in FORMULAS:

        def composite(src, name=name, options=options):
            return getattr(ts, name)(src, index, case.dim, **options)

        assert torch.autograd.gradcheck(composite, src, fast_mode=True)


@pytest.mark.parametrize("name", COMPOSITES)
def test_gradients_do_not_depend_on_the_order_of_rows(name, device):
    # With 64 columns, no value falls to the scalar tail of torch's exp.
    src, index = torch.randn(512, 64, device=device), torch.randint(4, (512,), device=device)
    order = torch.randperm(512, device=device)

    def gradient(src, index):
        result = getattr(ts, name)(src.requires_grad_(), index, 0)
        return torch.autograd.grad(result, src, result.detach() * 3)[0]

    assert_same_bits(gradient(src[order], index[order]), gradient(src, index)[order])
