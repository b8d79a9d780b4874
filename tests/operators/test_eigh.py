"""eigh: accuracy at any scale and for any spectrum, exact cases, and derivatives."""

import itertools
import math

import pytest
import torch
from neighborhood_oracle import Eigenpairs
from oracle import FLOATS, FORMATS, assert_same_bits
from torch.testing import assert_close

import torch_reduce as tr

SPECTRA = [
    *([1, 2, 3], [-1, 0, 1], [1, 1, 2], [1, 2, 2], [1, 1, 1], [0, 0, 1], [0, 1, 1], [-1, -1, 1]),
    *([1, 1 + gap, 1 + 3 * gap] for gap in (1e-5, 1e-8, 1e-15)),
    *([1e-16, 1e-8, 1], [1, 1 + 1e-9, -2]),
]


def rotated(spectra, count):
    values = torch.tensor(spectra, dtype=torch.float64).repeat(count, 1)
    basis = torch.linalg.qr(torch.randn(*values.shape, values.size(1), dtype=torch.float64)).Q
    return basis * values[:, None] @ basis.mT


def assert_solves(matrices, device):
    results = tr.eigh(matrices.to(device))
    Eigenpairs(matrices).assert_holds(results)
    assert_same_bits(results, tr.eigh(matrices))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("columns", [1, 2, 3])
def test_every_spectrum_at_every_scale(dtype, columns, device):
    precision, top = FORMATS[dtype]
    matrices = rotated([spectrum[-columns:] for spectrum in SPECTRA], 100)
    for exponent in (0, top // 2 + 2, top - 1, -top // 2 - 2, 1 - top, 4 - top - precision):
        assert_solves((matrices * 2.0**exponent).to(dtype), device)


@pytest.mark.parametrize("small", [1e-8, 1e-17, 1e-160, 1e-310])
def test_entries_of_very_different_sizes(small, device):
    entries = torch.tensor([0, small, -small, 1, -1], dtype=torch.float64)
    matrices = torch.zeros(5**6, 3, 3, dtype=torch.float64)
    rows, columns = torch.tril_indices(3, 3)
    matrices[:, rows, columns] = torch.cartesian_prod(*[entries] * 6)
    assert_solves(matrices, device)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("columns", [0, 1, 2, 3])
def test_the_identity_and_zeros(dtype, columns, device):
    identity = torch.eye(columns, dtype=dtype)
    for factor in (1, 0, -0.0):
        expected = (torch.full((columns,), abs(factor), dtype=dtype), identity)
        assert_same_bits(tr.eigh(identity.to(device) * factor), expected)


def test_a_diagonal_matrix_is_solved_exactly(device):
    for diagonal in itertools.permutations([-0.3, 1e-20, 7.1]):
        values, order = torch.tensor(diagonal, dtype=torch.float64).sort()
        matrix = torch.tensor(diagonal, dtype=torch.float64, device=device).diag()
        assert_same_bits(tr.eigh(matrix), (values, torch.eye(3).double()[:, order]))


def test_the_first_of_two_largest_components_is_positive(device):
    values, vectors = tr.eigh(torch.tensor([[2.0, 1], [1, 2]], device=device))
    assert values.tolist() == [1, 3]
    assert_same_bits(vectors, torch.tensor([[1, 1], [-1, 1]]) * torch.tensor(0.5).sqrt())


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_only_the_lower_triangle_is_read(special, device):
    matrices = torch.eye(3).repeat(9, 1, 1).flatten(1).fill_diagonal_(special).view(9, 3, 3)
    is_nan = tr.eigh(matrices.to(device)).eigenvectors.isnan().flatten(1)
    assert torch.equal(is_nan.cpu(), torch.ones(3, 3).tril().bool().view(9, 1).expand(9, 9))
    assert_solves(matrices, device)


@pytest.mark.parametrize("columns", [1, 2, 3])
def test_the_derivatives_are_those_of_torch(columns, device):
    matrices = rotated([[-1, 0.5, 3][:columns]], 20).to(device)
    tangent, pulls = torch.randn(2, *matrices.shape, dtype=torch.float64, device=device)

    def signless(solve):
        def function(x):
            values, vectors = solve(x)
            return values[..., None, :] * pulls + vectors * vectors.roll(1, -2)

        return function

    ours, theirs = signless(tr.eigh), signless(torch.linalg.eigh)
    assert_close(*(torch.func.vjp(f, matrices)[1](pulls) for f in (ours, theirs)))
    assert_close(*(torch.func.jvp(f, (matrices,), (tangent + tangent.mT,)) for f in (ours, theirs)))


def test_equal_eigenvalues_do_not_spoil_the_gradient_of_the_third_vector(device):
    matrix = torch.tensor([0.0, 2, 2], device=device).diag().requires_grad_()
    (gradient,) = torch.autograd.grad(tr.eigh(matrix).eigenvectors[1, 0], matrix)
    assert gradient.tolist() == [[0, -0.25, 0], [-0.25, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("outer", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("inner", [torch.func.jacrev, torch.func.jacfwd])
def test_second_derivatives_at_equal_eigenvalues_are_not_silently_wrong(outer, inner):
    """The sum of the squared eigenvalues is that of the squared entries."""
    hessian = outer(inner(lambda x: tr.eigh(x + x.mT).eigenvalues.square().sum()))
    distinct = torch.tensor([1.0, 2]).diag()
    assert_close(hessian(distinct), outer(inner(lambda x: (x + x.mT).square().sum()))(distinct))
    assert hessian(torch.eye(2))[0, 1, 0, 1].isnan()


def test_second_derivatives_at_close_eigenvalues_do_not_overflow():
    gradient = torch.func.grad(lambda x: tr.eigh(x).eigenvalues.sum())
    matrix = torch.tensor([1e-6, 2e-6, 1]).half().diag()
    change = torch.tensor([3e4, 2e4, 3e4]).half().diag()
    assert not torch.func.vjp(gradient, matrix)[1](change)[0].any()
    assert not torch.func.jvp(gradient, (matrix,), (change,))[1].any()


@pytest.mark.parametrize(
    ("matrices", "message"),
    [
        (torch.eye(4), "matrices must have shape .* C up to 3.*torch.linalg.eigh"),
        (torch.ones(2, 3), "matrices must have shape"),
        (torch.ones(3), "matrices must have shape"),
        (torch.eye(3).long(), "matrices must be float16"),
        (torch.eye(3).cfloat(), "matrices must be float16"),
        ([[1.0]], "matrices must be a Tensor"),
    ],
)
def test_errors_name_the_argument(matrices, message):
    with pytest.raises(RuntimeError, match=message):
        tr.eigh(matrices)
