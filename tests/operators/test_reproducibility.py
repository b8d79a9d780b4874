"""Derivatives have the same bits on each device, at any thread count and in any order of rows."""

import pytest
import torch
from calls import Call, float_arguments, parts
from oracle import assert_same_bits
from torch.testing import assert_close

import torch_reduce as tr

NODES = 50


def values(*shape):
    """Values that span enough binades for a floating-point sum to depend on its order."""
    return torch.randn(shape, dtype=torch.float64) * 2.0 ** torch.randint(-6, 2, shape)


def nodes(rows, lowest=0):
    """Node 0 has a quarter of the rows, and the last node has none."""
    return (torch.rand(rows) ** 3 * (NODES - 1)).long() + lowest * (torch.rand(rows) < 0.1)


def rows_call(function, rows, **options):
    arguments = {"x": values(rows, 12), "index": nodes(rows, -NODES), "num_groups": NODES}
    return Call(function, arguments | options)


def edges_call(function, rows, heads=None, **options):
    edges = {"x": values(NODES, 3, 4), "order": nodes(rows)}
    if heads is not None:
        edges["weights"] = values(rows, *heads).abs()
    return rows_call(function, rows, **edges, **options)


def cloud_call(function, rows, **options):
    return Call(function, {"points": values(rows, 3), "mask": torch.rand(rows) < 0.9} | options)


def by_ptr(x, index, num_groups, order, weights, reduce):
    edges, ptr = tr.group(index, num_groups)
    return tr.segment(x, ptr, reduce, order[edges], weights=tr.gather(weights, edges))


# The second derivatives of these calls are reproducible too.
SUMS = {
    "gather": lambda n: Call(tr.gather, {"x": values(NODES, 12), "index": nodes(n, -NODES)}),
    "sum": lambda n: rows_call(tr.scatter, n, reduce="sum"),
    "mean": lambda n: rows_call(tr.scatter, n, reduce="mean"),
    "weighted rows": lambda n: rows_call(tr.scatter, n, reduce="sum", weights=values(n)),
    "mean of sources": lambda n: edges_call(tr.scatter, n, reduce="mean"),
    "weighted edges": lambda n: edges_call(tr.scatter, n, (), reduce="sum"),
    "weighted heads": lambda n: edges_call(by_ptr, n, (3,), reduce="sum"),
    "weighted columns": lambda n: edges_call(tr.scatter, n, (3, 4), reduce="sum"),
    "weighted mean of sources": lambda n: edges_call(tr.scatter, n, (3, 1), reduce="mean"),
}
CALLS = SUMS | {
    "max": lambda n: rows_call(tr.scatter, n, reduce="max"),
    "min of sources": lambda n: edges_call(tr.scatter, n, reduce="min"),
    "group_max of sources": lambda n: edges_call(tr.group_max, n),
    "softmax": lambda n: rows_call(tr.group_softmax, n),
    "plain mean": lambda n: Call(tr.mean, {"points": values(n, 3)}),
    "masked mean": lambda n: cloud_call(tr.mean, n),
    "weighted mean": lambda n: cloud_call(tr.mean, n, weights=values(n).abs()),
    "bounds": lambda n: cloud_call(tr.bounds, n),
    "covariance": lambda n: cloud_call(tr.covariance, n),
    "weighted covariance": lambda n: cloud_call(tr.covariance, n, weights=values(n).abs()),
    "neighbourhoods": lambda n: rows_call(
        tr.group_covariance,
        n,
        x=values(NODES, 5),
        order=nodes(n),
        weights=values(n).abs() + 1,
        fill=0,
    ),
    "center": lambda n: cloud_call(tr.center, n),
    "normalize": lambda n: cloud_call(tr.normalize, n),
}


def mapped(function, tree):
    if isinstance(tree, dict):
        return {k: mapped(function, v) for k, v in tree.items()}
    if isinstance(tree, list | tuple):
        return [mapped(function, part) for part in tree]
    return function(tree) if torch.is_tensor(tree) else tree


def problem(name, rows, dtype):
    """A function, and its arguments, incoming gradients and tangents."""
    torch.manual_seed(0)
    call = CALLS[name](rows)
    incoming = [values(*r.shape) if r.is_floating_point() else None for r in parts(call())]
    tangents = {k: values(*call.arguments[k].shape) for k in float_arguments(call.arguments)}
    inputs = (call.arguments, incoming, tangents)
    return call.function, mapped(lambda t: t.to(dtype) if t.is_floating_point() else t, inputs)


def second_derivatives(call, incoming, tangents):
    """The gradients, and the derivatives of their product with the tangents.

    Those derivatives are with respect to each float argument, and to the incoming gradient.
    """
    leaves, given = call.leaves(), incoming[0].detach().requires_grad_()
    inputs = list(leaves.values())
    first = torch.autograd.grad(call(**leaves), inputs, given, create_graph=True)
    directions = [tangents[k] for k in leaves]
    second = torch.autograd.grad(first, [*inputs, given], directions, materialize_grads=True)
    return list(first), list(second)


def derivatives(name, function, inputs):
    arguments, incoming, tangents = inputs
    call = Call(function, arguments)
    found = [parts(call()), list(call.gradients(incoming).values()), call.jvp(tangents)]
    return [*found, *(second_derivatives(call, incoming, tangents) if name in SUMS else [])]


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [(12_001, torch.float32), (701, torch.float64), (701, torch.bfloat16), (701, torch.float16)],
)
@pytest.mark.parametrize("name", CALLS)
def test_device_threads_and_order_of_rows_change_no_bit(name, rows, dtype, threads, device):
    threads(1)
    function, inputs = problem(name, rows, dtype)
    expected, shuffle = derivatives(name, function, inputs), torch.randperm(rows)

    def shuffled(tensor):
        return (tensor[shuffle] if tensor.shape[:1] == (rows,) else tensor).to(device)

    threads(3)
    actual = derivatives(name, function, mapped(shuffled, inputs))
    assert_same_bits(actual, mapped(shuffled, expected))


@pytest.mark.parametrize(
    ("groups", "skew", "width", "dtype"),
    [
        (40, 1, 3, torch.float32),
        (20_000, 1, 16, torch.bfloat16),
        (20_000, 30, 8, torch.float32),
        (200_000, 1, 4, torch.float32),
    ],
)
def test_cuda_gives_the_cpus_bits_at_the_sizes_of_models(groups, skew, width, dtype, cuda):
    """With a skew, group 0 has most of the rows, and most edges read row 0."""
    rows = 150_001
    x, table = (values(count, 2, width).relu().to(dtype) for count in (rows, groups))
    index, order = (torch.rand(2, rows, dtype=torch.float64) ** skew * groups).long()
    weights = values(rows, 2).to(dtype)
    by_index, offsets = {"index": index, "num_groups": groups}, {"ptr": tr.group(index, groups).ptr}
    edges = {"x": table, "order": order}
    calls = [Call(tr.gather, {"x": table, "index": index})]
    for function, grouping in [(tr.scatter, by_index), (tr.segment, offsets)]:
        calls += [
            Call(function, grouping | {"x": x, "reduce": "mean"}),
            Call(function, grouping | {"x": x, "reduce": "max"}),
            Call(function, grouping | edges | {"reduce": "min"}),
            Call(function, grouping | edges | {"reduce": "sum", "weights": weights}),
            Call(function, grouping | edges | {"reduce": "sum", "weights": x}),
            Call(function, grouping | edges | {"reduce": "mean", "weights": weights[:, 0]}),
            Call(tr.group_max, grouping | {"x": x}),
            Call(tr.group_softmax, grouping | {"x": x}),
        ]
    incoming = {count: values(count, 2, width).to(dtype) for count in (rows, groups)}
    for number, call in enumerate(calls):
        expected, moved = parts(call()), call.to(cuda)
        given = [incoming[len(r)] if r.is_floating_point() else None for r in expected]
        context = f"call {number}, {call.function.__name__}"
        assert_same_bits(parts(moved()), expected, context)
        assert_same_bits(parts(moved(**moved.leaves())), expected, context)
        assert_same_bits(moved.gradients(given).values(), call.gradients(given).values(), context)


@pytest.mark.parametrize("name", SUMS)
def test_a_gradient_has_the_same_bits_when_it_is_differentiable(name, device):
    function, inputs = problem(name, 701, torch.float32)
    found = derivatives(name, function, mapped(lambda t: t.to(device), inputs))
    assert_same_bits(found[3], found[1])


def differences(function, arguments, tangents, step=2.0**-24):
    """Central differences in float64 of each float tensor that `function(arguments)` gives."""
    wide = mapped(lambda t: t.double() if t.is_floating_point() else t, arguments)
    sides = [
        function(wide | {k: wide[k] + side * t.double() for k, t in tangents.items()})
        for side in (step, -step)
    ]
    return [(a - b) / (2 * step) for a, b in zip(*sides, strict=True) if a.is_floating_point()]


def assert_near(actual, expected):
    for found, reference in zip(actual, expected, strict=True):
        slack = 1e-5 * float(reference.abs().max()) + 1e-7
        assert_close(found.double().cpu(), reference, rtol=0, atol=slack)


@pytest.mark.parametrize("name", CALLS)
def test_forward_mode_and_second_derivatives_match_differences(name, device):
    function, inputs = problem(name, 701, torch.float32)
    arguments, incoming, tangents = inputs
    found = derivatives(name, function, mapped(lambda t: t.to(device), inputs))
    jvp = differences(lambda moved: parts(function(**moved)), arguments, tangents)
    assert_near(found[2], jvp)
    if name in SUMS:
        wide = incoming[0].double()
        hvp = differences(lambda a: Call(function, a).gradients(wide).values(), arguments, tangents)
        assert_near(found[4], hvp + jvp)


@pytest.mark.parametrize("reduce", ["min", "max"])
def test_tied_rows_share_a_tangent_in_any_order(reduce, device):
    x, tangent = torch.zeros(3, 1, device=device), torch.tensor([[2.0**100], [6], [-(2.0**100)]])
    index = torch.zeros(3, dtype=torch.int64, device=device)
    for function in [
        lambda x: tr.scatter(x, index, 1, reduce),
        lambda x: getattr(tr.bounds(x), reduce),
    ]:
        for shift in range(3):
            assert Call(function, {"x": x}).jvp({"x": tangent.roll(shift, 0)})[0].item() == 2


@pytest.mark.parametrize("name", [name for name in CALLS if name != "softmax"])
def test_a_result_may_be_changed_in_place_before_backward(name, device):
    function, inputs = problem(name, 701, torch.float32)
    arguments, incoming, _ = mapped(lambda t: t.to(device), inputs)

    def changed(**arguments):
        return [r.add_(1) if r.is_floating_point() else r for r in parts(function(**arguments))]

    actual, expected = (Call(f, arguments).gradients(incoming) for f in (changed, function))
    assert_same_bits(actual.values(), expected.values())
