"""Results and gradients for any distribution of groups, down to none at all.

The values are small whole numbers, so that ordinary float64 sums are exact and most values tie.
"""

import math

import gradient_oracle
import numpy as np
import oracle
import pytest
import torch
from calls import Call, parts
from gradient_oracle import grouped_by, spread, stored
from oracle import Members, assert_same_bits

import torch_reduce as tr

EDGES = [edge + step for edge in (64, 1024, 8192) for step in (-1, 0, 1)]
# The sizes of the groups, and the shape of a row.
DISTRIBUTIONS = {
    "half in one": ([3] * 1500 + [9000] + [3] * 1500, (2, 4)),
    "one in each": ([1] * 3000, (2, 8)),
    "mostly empty": ([0] * 2500 + [2, 0, 0, 700, 1] * 3 + [0] * 2500, (1, 3)),
    "around each limit": ([*EDGES, 0, 1], (1, 4)),
    "around each limit, odd rows": ([0, *EDGES[::-1], 2], (3, 1)),
    "wide and skewed": ([255, 256, 257, 130, 700, *[3] * 200], (4, 8)),
    "wide": ([*EDGES[:6], 0, 5], (2, 36)),
}
distributions = pytest.mark.parametrize("distribution", DISTRIBUTIONS)


def whole(*shape, lowest=-4):
    return torch.randint(lowest, 5, shape).float()


def activations(*shape):
    """Values such as a ReLU gives, with zeros of both signs and a few NaNs."""
    x = whole(*shape).relu()
    x[:, 0, 0] = 0
    x[(x == 0) & (torch.rand(shape) < 0.5)] = -0.0
    x.view(-1)[torch.randint(x.numel(), (3,))] = math.nan
    return x


def grouping(distribution, layout, is_ordered):
    """The arguments that choose members, the shape of x, and the number of members."""
    sizes, trailing = DISTRIBUTIONS[distribution]
    ptr = torch.tensor([5, *sizes]).cumsum(0)
    members = int(ptr[-1]) + 3
    arguments = {"ptr": ptr}
    if layout == "index":
        index = torch.from_numpy(Members.of(range(members), ptr=ptr).groups)
        arguments = {"index": index[torch.randperm(members)].int(), "num_groups": len(sizes)}
    rows = 300 if is_ordered else members
    if is_ordered:  # Half of the members read row 7, and none reads the last row.
        arguments["order"] = torch.randint(rows - 1, (members,)).where(torch.rand(members) < 0.5, 7)
    return arguments, (rows, *trailing), members


def extremes(x, members, reduce):
    """Each group's extreme, and the lowest row that holds it."""
    values = oracle.rows_of(x, x.dtype)[members.rows]
    keys = np.where((values == 0) & np.signbit(values), -0.5, values)
    extreme_keys = grouped_by({"min": np.minimum, "max": np.maximum}[reduce], keys, members)
    holds = (keys == spread(extreme_keys, members)) | np.isnan(keys)
    rows = grouped_by(np.minimum, np.where(holds, members.rows[:, None], len(x)), members)
    return np.where(extreme_keys == -0.5, -0.0, extreme_keys), np.where(
        members.counts()[:, None] > 0, rows, -1
    )


def sums(x, members, reduce, weights):
    values = oracle.rows_of(x, x.dtype)[members.rows]
    factors = np.ones(values.shape)
    if weights is not None:
        factors = oracle.rows_of(weights, x.dtype)[:, oracle.heads_of(weights, x)]
    totals = grouped_by(np.add, values * factors, members) + 0.0
    return totals / grouped_by(np.add, factors, members).clip(1) if reduce == "mean" else totals


def assert_results(call, expected):
    assert_same_bits(call(), expected)
    assert_same_bits(call(**call.leaves()), expected, "in training")


def assert_gradients(call, incoming, expected):
    for name, gradient in call.gradients(incoming).items():
        assert_same_bits(gradient, expected[name], f"gradient of {name}")


@distributions
@pytest.mark.parametrize(
    ("layout", "is_ordered"), [("ptr", 0), ("index", 0), ("ptr", 1), ("index", 1)]
)
@pytest.mark.parametrize("reduce", ["weighted sum", "mean", "weighted mean", "min", "max"])
def test_reductions(distribution, layout, is_ordered, reduce, device):
    arguments, shape, count = grouping(distribution, layout, is_ordered)
    x = activations(*shape) if reduce in ("min", "max") else whole(*shape)
    members = Members.of(x, **arguments)
    weights = whole(count, shape[1], lowest=1) if reduce.startswith("weighted") else None
    reduce = reduce.removeprefix("weighted ")
    arguments |= {"x": x, "reduce": reduce, "weights": weights}
    name = "segment" if layout == "ptr" else "scatter"
    call, incoming = Call(getattr(tr, name), arguments), whole(members.num_groups, *shape[1:])
    is_sum = reduce in ("sum", "mean")
    expected = sums(x, members, reduce, weights) if is_sum else extremes(x, members, reduce)[0]
    assert_results(call.to(device), stored(expected, incoming))
    gradients = getattr(gradient_oracle, name)(incoming, **arguments)
    assert_gradients(call.to(device), incoming, gradients)


@distributions
@pytest.mark.parametrize(
    ("layout", "is_ordered", "reduce"),
    [("ptr", 0, "max"), ("index", 0, "min"), ("ptr", 1, "min"), ("index", 1, "max")],
)
def test_extremes_with_their_rows(distribution, layout, is_ordered, reduce, device):
    arguments, shape, _ = grouping(distribution, layout, is_ordered)
    x = activations(*shape)
    members = Members.of(x, **arguments)
    values, rows = extremes(x, members, reduce)
    incoming = whole(members.num_groups, *shape[1:])
    indices = torch.from_numpy(rows).reshape(incoming.shape)
    call = Call(getattr(tr, f"group_{reduce}"), arguments | {"x": x}).to(device)
    assert_results(call, (stored(values, incoming), indices))
    gradients = gradient_oracle.of_arg_extremes(incoming, x, indices, is_ordered)
    assert_gradients(call, [incoming, None], gradients)


@distributions
@pytest.mark.parametrize("layout", ["ptr", "index"])
def test_softmax(distribution, layout, device):
    arguments, shape, _ = grouping(distribution, layout, is_ordered=False)
    arguments["x"], incoming = activations(*shape), whole(*shape)
    call = Call(tr.group_softmax, arguments)
    result = call()
    oracle.group_softmax(**arguments).assert_holds(result)
    assert_same_bits(call.to(device)(), result)
    gradients = gradient_oracle.group_softmax(incoming, result=result, **arguments)
    assert_gradients(call.to(device), incoming, gradients)


@distributions
def test_gather_and_group(distribution, device):
    arguments, shape, _ = grouping(distribution, "index", is_ordered=False)
    index, rows = arguments["index"], arguments["num_groups"]
    assert_same_bits(tr.group(index.to(device), rows), oracle.group(index, rows))
    x, incoming = whole(rows, *shape[1:]), whole(*shape)
    call = Call(tr.gather, {"x": x, "index": index}).to(device)
    assert_same_bits(call(), oracle.gather(x, index))
    assert_gradients(call, incoming, gradient_oracle.gather(incoming, x, index))


@pytest.mark.parametrize("rows", [*EDGES[::2], 40_000])
@pytest.mark.parametrize("columns", [3, 8])
def test_bounds_of_padded_clouds_with_ties(rows, columns, device):
    points = activations(rows, 3, columns).transpose(0, 1).contiguous()
    arguments = {"points": points, "lengths": torch.tensor([rows, 0, rows // 2])}
    incoming = [whole(3, columns), whole(3, columns)]
    call = Call(tr.bounds, arguments).to(device)
    assert_gradients(call, incoming, gradient_oracle.bounds(incoming, **arguments))


def empty_calls(rows, members, groups, columns):
    """Every grouped call on these sizes in which no member has a group, each with its oracle."""
    x = torch.ones(rows, 2, columns)
    order, index = torch.zeros(members).long(), torch.full((members,), -1)
    yield tr.gather, oracle.gather, {"x": x, "index": index, "fill": 5}
    for edges, count in [({}, rows), ({"order": order}, members)]:
        by_index = {"x": x, "index": torch.full((count,), -1), "num_groups": groups} | edges
        by_ptr = {"x": x, "ptr": torch.zeros(groups + 1).long()} | edges
        for name, arguments in [("scatter", by_index), ("segment", by_ptr)]:
            yield tr.group_min, oracle.group_min, arguments | {"fill": 5}
            functions = getattr(tr, name), getattr(oracle, name)
            for reduce in ("sum", "mean", "max"):
                yield *functions, arguments | {"reduce": reduce, "fill": 5}
            for reduce, shape in [("sum", ()), ("mean", (2,)), ("sum", (2, columns))]:
                weights = torch.ones(count, *shape)
                yield *functions, arguments | {"reduce": reduce, "fill": 5, "weights": weights}
            if not edges:
                yield tr.group_softmax, lambda x, **_: torch.zeros_like(x), arguments


@pytest.mark.parametrize(("rows", "members"), [(0, 0), (3, 0), (3, 4)])
@pytest.mark.parametrize("groups", [0, 2])
@pytest.mark.parametrize("columns", [0, 4])
def test_nothing_to_reduce(rows, members, groups, columns, device):
    for function, reference, arguments in empty_calls(rows, members, groups, columns):
        call, expected = Call(function, arguments).to(device), reference(**arguments)
        context = f"{function.__name__} of {arguments}"
        assert_same_bits(call(), expected, context)
        incoming = [torch.ones_like(r) if r.is_floating_point() else None for r in parts(expected)]
        for name, gradient in call.gradients(incoming).items():
            assert_same_bits(gradient, torch.zeros_like(arguments[name]), context)
        tangent = call.jvp({name: arguments[name] for name in call.leaves()})[0]
        assert_same_bits(tangent, torch.zeros_like(incoming[0]), context)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_weights_of_rows_with_no_columns_get_zeros(reduce, device):
    arguments = {"x": torch.ones(3, 0), "ptr": torch.tensor([0, 3]), "weights": torch.ones(3)}
    gradients = Call(tr.segment, arguments | {"reduce": reduce}).to(device).gradients(whole(1, 0))
    assert_same_bits(gradients["weights"], torch.zeros(3))


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3), (2, 4, 0)], ids=str)
def test_gradients_of_empty_clouds(shape, device):
    points, mask = torch.ones(shape), torch.ones(shape[:2], dtype=torch.bool)
    for function, options in [
        (tr.mean, {}),
        (tr.mean, {"mask": mask}),
        (tr.mean, {"weights": torch.ones(shape[1])}),
        (tr.bounds, {"skip_nonfinite": True}),
        (tr.covariance, {}),
    ]:
        arguments = {"points": points} | options
        call = Call(function, arguments).to(device)
        for name, gradient in call.gradients([torch.ones_like(r) for r in parts(call())]).items():
            assert_same_bits(gradient, torch.zeros_like(arguments[name]), function.__name__)
