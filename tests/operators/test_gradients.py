"""Derivatives, vmap and autograd's modes, mostly over the models of model_table.py."""

import inspect
import itertools

import pytest
import torch
from model_table import cloud, gradient, loss_of, rows
from oracle import assert_same_bits
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torch_reduce as tr

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")


@rows(differentiable=True)
def test_against_finite_differences(row, device):
    x = cloud(device, 7, torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(row.function, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(
        row.function, x, check_fwd_over_rev=True, fast_mode=True, nondet_tol=1e-12
    )


@rows(differentiable=True)
def test_torch_func(row, device):
    x, direction = cloud(device, 6, torch.float64), cloud(device, 6, torch.float64)
    jacobian = torch.autograd.functional.jacobian(row.function, x)
    assert jacobian.count_nonzero() > 0

    def loss(x):
        return loss_of(row.function(x))

    assert_same_bits(torch.func.grad(loss)(x), gradient(row.function, x))
    assert_close(torch.autograd.functional.jacobian(row.function, x, vectorize=True), jacobian)
    assert_close(torch.func.jacrev(row.function)(x), jacobian)
    assert_close(torch.func.jacfwd(row.function)(x), jacobian)
    assert_close(
        torch.func.jvp(row.function, (x,), (direction,))[1],
        (jacobian * direction).sum((-3, -2, -1)),
    )
    hessian = torch.autograd.functional.hessian(loss, x)
    assert_close(torch.func.hessian(loss)(x), hessian)
    assert_close(torch.func.jacfwd(torch.func.jacfwd(loss))(x), hessian)


@rows(fixed_shapes=True)
@pytest.mark.parametrize("dim", [0, 2])
def test_vmap(row, dim, device):
    clouds = [cloud(device) for _ in range(4)]
    expected = torch.stack([row.function(x) for x in clouds])
    assert_same_bits(torch.vmap(row.function, dim)(torch.stack(clouds, dim)), expected)


@rows(fixed_shapes=True, differentiable=True)
def test_per_sample_gradients(row, device):
    clouds = torch.stack([cloud(device) for _ in range(3)])
    batched = torch.vmap(torch.func.grad(lambda x: loss_of(row.function(x))))(clouds)
    assert_same_bits(batched, torch.stack([gradient(row.function, x) for x in clouds]))


def random_arguments():
    """Arguments for 9 rows, 7 members and 3 groups, with ties, rows left out and empty groups."""
    return {
        "x": torch.randn(9, 2, 3).round(),
        "weights": torch.rand(7, 2),
        "order": torch.randint(9, (7,)),
        "target": torch.randint(-2, 3, (7,), dtype=torch.int32),
        "index": torch.randint(-2, 3, (9,)),
        "ptr": torch.randint(8, (4,)).sort().values,
        "lengths": torch.randint(10, (2,)),
        "mask": torch.rand(9) < 0.7,
        "masses": torch.rand(9),
    }


# The parameters of each function name the entries of random_arguments() that it takes.
CALLS = {
    "mean": lambda x, lengths, mask, masses: tr.mean(x.transpose(0, 1), lengths, mask, masses),
    "mean of scalars": lambda x, mask, masses: tr.mean(x[:, 0, 0], None, mask, masses),
    "bounds": lambda x, mask: torch.stack(tr.bounds(x.transpose(0, 1), None, mask)),
    "covariance": lambda x, mask: tr.covariance(x.transpose(0, 1), None, mask).cov,
    "weighted covariance": lambda x, masses: tr.covariance(x[:, 0], weights=masses, fill=0).cov,
    "group_covariance": lambda x, target, order, weights: tr.group_covariance(
        x[:, 0], target, 3, order=order, weights=weights[:, 0], correction=0, fill=0
    )[::-1],
    "variance by ptr": lambda x, ptr: tr.group_covariance(x[:, 0, 0], ptr=ptr, fill=0).cov,
    "center": lambda x, mask: tr.center(x[:, 0, 0], mask=mask),
    "normalize": lambda x, lengths, mask: tr.normalize(x.transpose(0, 1), lengths, mask),
    "mode": lambda index, ptr: tr.segment(index, ptr, "mode"),
    "gather": lambda x, index: tr.gather(x, index.view(3, 3), 0.5),
    "group": lambda index: tr.group(index, 3),
    "segment": lambda x, ptr: tr.segment(x, ptr, fill=2),
    "segment max": lambda x, ptr, order: tr.segment(x, ptr, "max", order),
    "weighted segment": lambda x, ptr, order, weights: tr.segment(
        x, ptr, "mean", order, weights=weights
    ),
    "scatter": lambda x, index: tr.scatter(x, index, 3),
    "weighted scatter": lambda x, target, order, weights: tr.scatter(
        x, target, 3, "sum", order=order, weights=weights
    ),
    "group_min": lambda x, target, order: tr.group_min(x, target, 3, order=order, fill=4),
    "group_max": lambda x, ptr: tr.group_max(x, ptr=ptr),
    "softmax by index": lambda x, index: tr.group_softmax(x, index, 3),
    "softmax by ptr": lambda x, ptr: tr.group_softmax(x, ptr=ptr),
    "neighbors": lambda x, masses, index, target: tr.neighbors(
        x[:, 0, :1], 2, masses[:7, None], None, index * 2**61, target.long() * 2**61
    )[::-1],
    "normals": lambda x, masses: tr.normals(x.transpose(0, 1), 5, viewpoint=masses[:3]),
    "normals by batch": lambda x, mask: tr.normals(x[:, 0], 4, None, mask.int() - 1, x[0, 1]),
}


@pytest.mark.parametrize("name", CALLS)
def test_vmap_over_any_arguments(name, device):
    keys = list(inspect.signature(CALLS[name]).parameters)

    def with_gradients(*values):
        given = dict(zip(keys, values, strict=True))
        floats = {key: value for key, value in given.items() if value.is_floating_point()}

        def loss(floats):
            results = CALLS[name](**(given | floats))
            return loss_of(tree_leaves(results)[0]), results

        return tree_leaves(torch.func.grad(loss, has_aux=True)(floats) if floats else loss({})[1])

    with torch.device(device):
        samples = [random_arguments() for _ in range(4)]
    for dims in list(itertools.product((None, -1), repeat=len(keys)))[1:]:
        columns = [
            [sample[key] for sample in samples] if dim else [samples[0][key]] * 4
            for key, dim in zip(keys, dims, strict=True)
        ]
        batch = [torch.stack(c, dim) if dim else c[0] for c, dim in zip(columns, dims, strict=True)]
        expected = map(torch.stack, zip(*map(with_gradients, *columns), strict=True))
        assert_same_bits(torch.vmap(with_gradients, dims)(*batch), list(expected), f"{dims}")


@pytest.mark.parametrize(
    ("function", "lists", "message"),
    [
        (lambda x, index: tr.scatter(x, index, 2), [[0, 2], [0, 1]], "index"),
        (lambda x, index: tr.group_softmax(x, index, 2), [[0, 2], [0, 1]], "index"),
        (lambda x, index: tr.group(index, 2), [[0, 2], [0, 1]], "index"),
        (tr.gather, [[2], [0]], "index"),
        (lambda x, order: tr.scatter(x, order * 0, 1, order=order), [[2], [0]], "order"),
        (lambda x, order: tr.group_min(x, order * 0, 1, order=order), [[0], [-1]], "order"),
        (tr.segment, [[0, 3], [1, 2]], "ptr"),
        (lambda x, ptr: tr.group_max(x, ptr=ptr), [[0, 2], [-1, 2]], "ptr"),
        (lambda x, ptr: tr.group_softmax(x, ptr=ptr), [[2, 1], [0, 2]], "ptr must not decrease"),
        (tr.segment, [[], []], "ptr must have"),
        (lambda x, index: tr.scatter(x, index, 2), [[0], [1]], r"index must have shape \[2\]"),
        (lambda x, _: tr.voxelize(x, 1.0).inverse, [[], []], "voxelize cannot run under vmap"),
    ],
)
def test_vmap_still_refuses_bad_input(function, lists, message):
    with pytest.raises(RuntimeError, match=message):
        torch.vmap(function)(torch.ones(2, 2, 3), torch.tensor(lists, dtype=torch.int64))


@rows(differentiable=True)
def test_modes_change_nothing(row, device):
    x = cloud(device)
    result, expected = row.function(x), gradient(row.function, x)
    with torch.inference_mode():
        assert_same_bits(row.function(x), result)
    with torch.autocast(device):
        assert_same_bits(row.function(x), result)
        assert_same_bits(gradient(row.function, x), expected)
    recomputed = gradient(lambda x: checkpoint(row.function, x, use_reentrant=False), x)
    assert_same_bits(recomputed, expected)
    assert_same_bits(gradient(row.function, x, create_graph=True), expected)
    torch.use_deterministic_algorithms(True)
    try:
        assert_same_bits(row.function(x), result)
        assert_same_bits(gradient(row.function, x), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@rows(differentiable=False)
def test_what_has_no_gradient_says_so(row):
    with pytest.raises(RuntimeError, match="does not require grad"):
        gradient(row.function, cloud("cpu"))


def test_autocast_widens_only_sum(device):
    x = torch.ones(70_000, 1, dtype=torch.float16, device=device)
    with torch.autocast(device):
        assert tr.sum(x).dtype == x.sum().dtype
        assert tr.sum(x, torch.bfloat16).dtype == torch.bfloat16
        assert tr.mean(x).dtype == torch.float16


@pytest.mark.parametrize(
    ("dtype", "result"), [(torch.float16, None), (torch.float32, torch.float16)]
)
def test_the_count_divides_in_float32(dtype, result, device):
    x = torch.ones(100_000, dtype=dtype, device=device, requires_grad=True)
    whole = torch.tensor([0, len(x)], device=device)
    for mean in (
        tr.mean(x, dtype=result),
        tr.mean(x, whole[1], dtype=result),
        tr.segment(x, whole, dtype=result),
    ):
        (actual,) = torch.autograd.grad(mean, x, torch.full_like(mean, 3))
        assert_close(actual, torch.full_like(x, 3e-5), rtol=1e-6, atol=0)


def test_a_mean_without_options_keeps_no_input_and_its_gradient_is_a_view():
    leaf = torch.randn(1000, 3, requires_grad=True)
    x = leaf + 1
    mean = tr.mean(x)
    assert torch.autograd.grad(mean.sum(), x, retain_graph=True)[0].stride(0) == 0
    x.add_(1)
    assert_close(torch.autograd.grad(mean.sum(), leaf)[0], torch.full_like(x, 1e-3))


def test_a_saved_input_changed_in_place_is_noticed():
    x = torch.randn(5, 3, requires_grad=True) + 1
    highest = tr.bounds(x).max
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        highest.sum().backward()


def test_ties_share_the_gradient_as_in_amax(device):
    x = torch.tensor([[1.0, 2], [1, 0], [0, 2], [1, 1]], device=device)
    expected = gradient(lambda x: x.amax(0), x)
    zeros = torch.zeros(4, dtype=torch.int64, device=device)
    assert_close(gradient(lambda x: tr.bounds(x).max, x), expected)
    assert_close(gradient(lambda x: tr.scatter(x, zeros, 1, "max"), x), expected)


@pytest.mark.parametrize("scale", [5e-324, 1e-310, 1.0, 2.0**1022])
def test_the_scale_of_the_weights_changes_no_gradient(scale, device):
    x = torch.tensor([0.25, 0.5, 0.125], dtype=torch.float64, device=device)
    weights = x.new_tensor([scale, 3 * scale, 0])
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(
            jacobian(lambda x: tr.mean(x, weights=weights))(x), x.new_tensor([0.25, 0.75, 0])
        )


@pytest.mark.parametrize("function", [tr.center, lambda x: tr.normalize(x).points])
def test_half_gradients_are_summed_in_float32(function, device):
    x = (torch.randn(70_000, 3, device=device) / 100).half().requires_grad_()
    result = function(x)
    assert_same_bits(result, function(x.detach()))
    # Centered and normalized points both add up to zero for any input, so the true gradient is
    # zero.
    assert torch.autograd.grad(result.sum(), x)[0].abs().max() < 0.1
