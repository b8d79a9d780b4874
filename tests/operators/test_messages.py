"""Message passing: gather, and segment and scatter with `order` and `weights`."""

import math

import oracle
import pytest
import torch
from calls import Call
from oracle import FLOATS, assert_same_bits

import torch_reduce as tr

NAN, INF, BIG = math.nan, math.inf, 2.0**100


@pytest.fixture
def t(device):
    return lambda values, dtype=None: torch.tensor(values, dtype=dtype, device=device)


@pytest.fixture(params=["segment", "scatter"])
def one_group(request, t):
    """Reduces every member into group 0, and leaves group 1 empty."""

    def function(x, reduce, **options):
        members = len(options.get("order", x))
        if request.param == "segment":
            return tr.segment(x, t([0, members, members]), reduce, **options)
        return tr.scatter(x, t([0] * members, torch.int64), 2, reduce, **options)

    return function


def test_gather_takes_an_index_of_any_shape(t):
    x = t([[1.0, 2.0], [3.0, 4.0]])
    assert tr.gather(x, t(1)).tolist() == [3, 4]
    assert tr.gather(x, t([1, -1, 0])).tolist() == [[3, 4], [0, 0], [1, 2]]
    assert tr.gather(x[:, 0], t([[1, -(2**40)], [0, 1]]), fill=-7).tolist() == [[3, -7], [1, 3]]
    assert tr.gather(x.long(), t([-2, 0], torch.int32), fill=9).tolist() == [[9, 9], [1, 2]]


def test_gather_undoes_voxelize(t):
    points = t([[0.25], [NAN], [0.75], [5.0]])
    voxels = tr.voxelize(points, 1.0)
    means = tr.segment(points, voxels.ptr, order=voxels.order)
    assert tr.gather(means, voxels.inverse).flatten().tolist() == [0.5, 0, 0.5, 5]


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_the_gradient_of_gather_is_the_exact_sum(dtype, t):
    x = t([5, 6], dtype).requires_grad_()
    tr.gather(x, t([0, 0, 0, -1])).backward(t([BIG, 1, -BIG, NAN], dtype))
    assert_same_bits(x.grad, t([1, 0], dtype))


def test_the_gradient_of_a_source_is_the_exact_sum_of_exact_products(t):
    x, odd = t([5.0]).requires_grad_(), 1 + 2.0**-23
    edges = {"order": t([0, 0, 0, 0]), "weights": t([BIG, odd, -BIG, -1 - 2.0**-22])}
    tr.scatter(x, t([0, 1, 0, 0]), 2, "sum", **edges).backward(t([1, odd]))
    assert x.grad.item() == 2.0**-46


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_float64_gradient_is_rounded_once(dtype, one_group, t):
    x, step = t([1], dtype).requires_grad_(), torch.finfo(dtype).eps
    incoming = t([1 + step / 2 + 2.0**-40, 0], torch.float64)
    for options in [{}, {"order": t([0])}, {"weights": t([1.0])}]:
        for reduce in ("sum", "mean"):
            result = one_group(x, reduce, dtype=torch.float64, **options)
            assert torch.autograd.grad(result, x, incoming)[0].item() == 1 + step


@pytest.mark.parametrize(
    ("values", "weights", "total", "mean"),
    [
        ([0, 4, 8], [2, 1, 1], 12, 3),
        ([1, 4], [2, -1], -2, -2),
        ([1, 4], [1, -1], -3, 9),
        ([1, 4], [0, 0], 0, 9),
        ([1, NAN], [1, 0], NAN, NAN),
        ([1, INF], [1, 0], NAN, NAN),
        ([1, 4], [1, INF], INF, NAN),
        ([-1, 4], [INF, INF], NAN, NAN),
        ([1, INF], [-2, 1], INF, -INF),
        ([0, 0], [-1, -1], 0, 0),
        ([BIG, 3, BIG], [BIG, 2, -BIG], 6, 3),
        ([5, 7, 5], [BIG, 1 / BIG, -BIG], 7 / BIG, 7),
    ],
)
def test_weights(values, weights, total, mean, one_group, t):
    x, weights = t(values, torch.float32), t(weights, torch.float32)
    backwards = torch.arange(len(x), device=x.device).flip(0)
    for reduce, value in [("sum", total), ("mean", mean)]:
        expected = oracle.as_tensor([value, 9], torch.float32, (2,))
        assert_same_bits(one_group(x, reduce, weights=weights, fill=9), expected)
        ordered = one_group(x.flip(0), reduce, order=backwards, weights=weights, fill=9)
        assert_same_bits(ordered, expected)


def test_the_gradients_of_a_weighted_mean(one_group, t):
    x, weights = t([0.0, 4, 8]).requires_grad_(), t([2.0, 1, 1]).requires_grad_()
    one_group(x, "mean", weights=weights).backward(t([1, NAN]))
    assert x.grad.tolist() == [0.5, 0.25, 0.25]
    assert weights.grad.tolist() == [-0.75, 0.25, 1.25]


def test_weights_that_add_up_to_zero_give_a_mean_no_gradient(one_group, t):
    x, weights = t([1, INF]).requires_grad_(), t([1.0, -1]).requires_grad_()
    one_group(x, "mean", weights=weights).sum().backward()
    assert x.grad.tolist() == weights.grad.tolist() == [0, 0]


@pytest.mark.parametrize("scale", [5e-324, 1e-310, 2.0**1022])
def test_the_scale_of_the_weights_changes_no_gradient_of_x(scale, t):
    x = t([0.25, 0.5, 0.125, 1, 1], torch.float64).requires_grad_()
    weights = t([scale, 3 * scale, 0, 1, 1], torch.float64)
    tr.segment(x, t([0, 3, 5]), weights=weights).sum().backward()
    assert x.grad.tolist() == [0.25, 0.75, 0, 0.5, 0.5]


def test_the_result_has_the_type_of_x(one_group, t):
    x, weights = t([1.0, 2.0]), t([0.1, 0.2], torch.float64)
    assert one_group(x.half(), "sum", weights=weights).dtype == torch.float16
    assert one_group(x, "sum", weights=t([3, 4])).tolist() == [11, 0]
    assert one_group(x.int(), "sum", weights=weights, dtype=torch.float32).tolist() == [0.5, 0]


@pytest.mark.parametrize("shape", [(), (1,), (3,), (1, 1), (3, 1), (1, 3), (3, 3)], ids=str)
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_weights_line_up_with_the_leading_dimensions(shape, reduce, device):
    """Every size is 3, so that broadcasting the weights from the right would also fit."""
    x, weights = torch.randn(3, 3, 3), torch.rand(3, *shape)
    index, order = torch.tensor([1, 0, 1]), torch.tensor([2, 2, 0])
    full = weights.reshape(3, *shape, *[1] * (2 - len(shape))).expand(3, 3, 3)
    call = Call(tr.scatter, {"x": x, "index": index, "order": order, "weights": weights})
    expected = oracle.scatter(x[order], index, 2, reduce, weights=full)
    assert_same_bits(call.to(device)(num_groups=2, reduce=reduce), expected)


def test_an_edge_of_no_group_reaches_no_result_and_no_gradient(t):
    x, weights = t([[2.0], [NAN]]).requires_grad_(), t([NAN, 4, INF]).requires_grad_()
    edges = {"order": t([0, 0, 1]), "weights": weights}
    for reduce, expected in [("sum", [[8], [4, 0], [0, 2, 0]]), ("mean", [[2], [1, 0], [0, 0, 0]])]:
        for result in [
            tr.scatter(x, t([-1, 0, -1]), 1, reduce, **edges),
            tr.segment(x, t([1, 2]), reduce, **edges),
        ]:
            found = [result, *torch.autograd.grad(result.sum(), (x, weights))]
            assert [part.flatten().tolist() for part in found] == expected


def test_a_row_that_ties_with_itself_gets_each_share(one_group, t):
    x = t([7.0, 7, 1]).requires_grad_()
    one_group(x, "max", order=t([0, 1, 0, 2, 0])).sum().backward()
    assert x.grad.tolist() == [0.75, 0.25, 0]


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("by_ptr", [False, True])
def test_message_passing_makes_no_tensor_of_all_messages(reduce, by_ptr, device):
    nodes, edges = (1000, 1_000_000) if device == "cuda" else (100, 10_000)
    with torch.device(device):
        x = torch.randn(nodes, 4, 64, requires_grad=True)
        weights = torch.rand(edges, 4, requires_grad=True)
        source, target = torch.randint(nodes, (2, edges))
        ptr = torch.arange(nodes + 1) * (edges // nodes)

    def step():
        if by_ptr:
            result = tr.segment(x, ptr, reduce, source, weights=weights)
        else:
            result = tr.scatter(x, target, nodes, reduce, order=source, weights=weights)
        torch.autograd.grad(result, (x, weights), result.detach())

    assert peak_bytes(step, device) < edges * x[0].nbytes / 4


@pytest.mark.parametrize("reduce", ["max", "group_max"])
def test_the_extreme_message_makes_no_tensor_of_all_messages(reduce, device):
    nodes, edges = (1000, 1_000_000) if device == "cuda" else (100, 10_000)
    with torch.device(device):
        x = torch.randn(nodes, 256, requires_grad=True)
        source, target = torch.randint(nodes, (2, edges))

    def step():
        if reduce == "max":
            result = tr.scatter(x, target, nodes, reduce, order=source)
        else:
            result = tr.group_max(x, target, nodes, order=source).values
        torch.autograd.grad(result, x, result.detach())

    assert peak_bytes(step, device) < edges * x[0].nbytes / 4


def peak_bytes(function, device):
    """On the CPU, the most that one operator allocates."""
    if device == "cpu":
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            function()
        return max(event.self_cpu_memory_usage for event in profile.events())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("columns", [4, 72])
@pytest.mark.parametrize("weights_shape", [(), (2,), None], ids=["row", "head", "element"])
@pytest.mark.parametrize("zeros", [0, 600])
def test_products_that_cancel_past_any_interval(columns, weights_shape, zeros, one_group, device):
    """The products' float64 sum is 0 if rounded to nearest, and differs if rounded up or down."""
    x = torch.tensor([2.0**60, 3, 2.0**60], device=device)[:, None, None].repeat(1, 2, columns)
    order = torch.tensor([0, 1, 2, *[1] * zeros], device=device)
    weights = torch.tensor([2.0**40, 5, -(2.0**40), *[0] * zeros], device=device)
    shape = (2, columns) if weights_shape is None else weights_shape
    weights = weights.view(-1, *[1] * len(shape)).repeat(1, *shape)
    result = one_group(x, "sum", order=order, weights=weights)
    assert_same_bits(result[0], torch.full((2, columns), 15.0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize(("other", "usual"), [("add", "sum"), ("amin", "min"), ("amax", "max")])
def test_the_other_names_of_reductions(other, usual, dtype, one_group, t):
    x = t([3, 1, 1, 3], dtype).requires_grad_(dtype.is_floating_point)
    actual, expected = one_group(x, other), one_group(x, usual)
    assert_same_bits(actual, expected)
    assert actual.tolist() == [{"sum": 8, "min": 1, "max": 3}[usual], 0]
    if x.requires_grad:
        assert_same_bits(*(torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected)))


PADDED = {
    "mean": lambda x, **lists: tr.scatter(x, num_groups=2, **lists),
    "max": lambda x, **lists: tr.scatter(x, num_groups=2, reduce="max", **lists),
    "group_min": lambda x, **lists: tr.group_min(x, num_groups=2, **lists).values,
    "covariance": lambda x, **lists: tr.group_covariance(x, num_groups=2, fill=0, **lists).cov,
}


@pytest.mark.parametrize("name", PADDED)
@pytest.mark.parametrize("padding", [-1, 5, 2**32, -(2**63)])
def test_a_padded_neighbour_list_is_reduced_in_place(name, padding, t, device):
    x = torch.randn(5, 3, dtype=torch.float64, device=device, requires_grad=True)
    index, order = t([0, 0, 0, -1, 1, 1, -1, -1]), t([0, 4, 2, padding, 1, 4, padding, padding])

    def padded(x):
        return PADDED[name](x, index=index, order=order)

    assert_same_bits(padded(x), PADDED[name](x[order[index >= 0]], index=index[index >= 0]))
    assert_same_bits(torch.vmap(padded)(x.expand(2, -1, -1))[1], padded(x))
    assert torch.autograd.gradcheck(padded, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(padded, x, fast_mode=True)


@pytest.mark.parametrize("name", PADDED)
def test_a_list_of_padding_alone_needs_no_rows(name, t, device):
    x = torch.empty(0, 4, device=device, requires_grad=True)
    result = PADDED[name](x, index=t([-1, -1]), order=t([-1, 0]))
    assert len(result) == 2
    assert not result.any()
    assert torch.autograd.grad(result.sum(), x)[0].shape == x.shape
