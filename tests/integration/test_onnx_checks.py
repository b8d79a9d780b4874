"""An ONNX graph fails on each list that the operators refuse, and on no other."""

import pytest
import torch
from recorders import Calling, made_fx
from torch.testing import assert_close

import torch_reduce as tr
from torch_reduce.compat import torch_scatter as ts

onnxruntime = pytest.importorskip("onnxruntime")

# Each function takes four rows and one list. An index has three groups.
CALLS = {
    "index": {
        "scatter": lambda x, index: tr.scatter(x, index, 3),
        "softmax": lambda x, index: tr.group_softmax(x, index, 3),
        "group": lambda x, index: tr.group(index, 3).order + x.size(0),
        "gather": lambda x, index: tr.gather(x[:3], index),
        "product": lambda x, index: ts.scatter_mul(x, index.abs(), 0, dim_size=3),
    },
    "order": {"max": lambda x, order: tr.group_max(x, order * 0, 1, order=order).indices},
    "ptr": {"segment": lambda x, ptr: tr.segment(x, ptr, "sum")},
    "lengths": {"mean": lambda x, lengths: tr.mean(x.expand(2, -1, -1), lengths)},
}
GOOD = {
    "index": [[0, 2, -1, 2], [-2, -2, -2, -2]],
    "order": [[3, 0, 3], []],
    "ptr": [[0, 0, 4], [1, 3], [4]],
    "lengths": [[0, 4], [1, 3]],
}
BAD = {
    "index": [[0, 1, 2, 3], [0, 2**40, 0, 0]],
    "order": [[0, 4], [-1, 0], [-4]],
    "ptr": [[0, 3, 2, 4], [0, 5], [-1, 2], [5], [4, 0], []],
    "lengths": [[0, 5], [-1, 2]],
}
each_call = pytest.mark.parametrize(
    ("name", "call"), [(name, call) for name in CALLS for call in CALLS[name]]
)


def whole(entries):
    return torch.tensor(entries, dtype=torch.int64)


def exported(function, x, entries, is_dynamic=True):
    """Both the exporter's optimiser and the runtime's are on, as they are by default."""
    any_size = torch.export.Dim.AUTO
    program = torch.onnx.export(
        Calling(function).eval(),
        (x, entries),
        input_names=["x", "entries"],
        dynamic_shapes=(({0: any_size, 1: any_size}, {0: any_size}),) if is_dynamic else None,
        custom_translation_table=tr.onnx.translation_table(),
        dynamo=True,
        verbose=False,
    )
    runtime = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def run(x, entries):
        return torch.from_numpy(runtime.run(None, {"x": x.numpy(), "entries": entries.numpy()})[0])

    return run


def assert_fails(graph, x, entries, name):
    with pytest.raises(Exception, match=f"ONNXRuntimeError.*{name} must"):
        graph(x, whole(entries))


@each_call
def test_a_bad_entry_fails_with_or_without_columns(name, call):
    function = CALLS[name][call]
    graph = exported(function, torch.randn(4, 2), whole(GOOD[name][0]))
    for x in (torch.randn(4, 2), torch.randn(4, 0)):
        for entries in map(whole, GOOD[name]):
            assert_close(graph(x, entries), function(x, entries), equal_nan=True)
        for entries in BAD[name]:
            assert_fails(graph, x, entries, name)


@pytest.mark.parametrize(
    ("name", "function", "shape", "good", "bad"),
    [
        ("index", lambda x, index: tr.scatter(x, index, 0), (2, 3), [-1, -1], [-1, 0]),
        ("index", lambda x, index: tr.gather(x, index), (0, 0), [-1], [0]),
        ("index", lambda x, index: tr.group(index, 0).ptr + x.long(), (1,), [-1], [0]),
        ("order", lambda x, order: tr.segment(x, order[:1] * 0, order=order), (2, 0), [1], [2]),
        ("ptr", lambda x, ptr: tr.group_softmax(x, ptr=ptr), (0, 3), [0, 0], [0, 1]),
        ("lengths", lambda x, lengths: tr.center(x, lengths), (1, 0, 3), [0], [1]),
    ],
)
def test_a_check_stays_where_the_result_is_known_to_be_empty(name, function, shape, good, bad):
    x = torch.ones(shape)
    graph = exported(function, x, whole(good), is_dynamic=False)
    assert graph(x, whole(good)).shape == function(x, whole(good)).shape
    assert_fails(graph, x, bad, name)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("index", lambda x, index: tr.scatter(x, index, 2)),
        ("lengths", lambda x, lengths: tr.mean(x[:, :, None], lengths)),
        ("weights", lambda x, weights: tr.segment(x, whole([0, 2]), weights=weights)),
    ],
)
def test_a_list_of_one_entry_is_not_repeated(name, function):
    x = torch.ones(3, 2)
    assert_fails(exported(function, x, whole([1, 1, 1])), x, [1], name)


def test_a_graph_of_only_the_gradient_checks_its_order():
    def force(x, order):
        sums = tr.scatter(x.requires_grad_(), order * 0, 1, "sum", order=order)
        return torch.autograd.grad(sums, x, x[:1].detach())[0]

    x, order = torch.ones(2, 1), whole([1, 1])
    graph = exported(made_fx(force, x.clone(), order), x, order, is_dynamic=False)
    assert graph(x, order).tolist() == [[0], [2]]
    assert_fails(graph, x, [1, -1], "order")


@pytest.mark.parametrize("reduce", ["add", "amin", "amax", "mean"])
def test_an_order_may_hold_any_number_where_the_index_is_negative(reduce):
    def function(x, order):
        return tr.scatter(x, torch.where(order % 2 == 0, 0, -1), 1, reduce, order=order)

    x = torch.randn(4, 2)
    graph = exported(function, x, whole([0, 2, 1]))
    for rows, order in [(x, whole([2, -1, 0, 99])), (x[:0], whole([-1, 1]))]:
        assert_close(graph(rows, order), function(rows, order))
    assert_fails(graph, x, [-1, 4], "order")


def test_a_gradient_leaves_out_the_padding_of_an_order():
    def force(x, order):
        index = torch.where(order % 2 == 0, 0, -1)
        cov = tr.group_covariance(x.requires_grad_(), index, 1, order=order).cov
        return torch.autograd.grad(cov.sum() + tr.scatter(x, index, 1, order=order).sum(), x)[0]

    x, order = torch.randn(3, 2), whole([2, -1, 0, 99])
    graph = exported(made_fx(force, x.clone(), order), x, order, is_dynamic=False)
    assert_close(graph(x, order), force(x.clone(), order))


def test_the_number_of_groups_may_come_from_the_index():
    graph = exported(tr.scatter, torch.ones(3, 2), whole([0, 4, 1]))
    assert graph(torch.ones(2, 1), whole([1, 1])).tolist() == [[0], [1]]
