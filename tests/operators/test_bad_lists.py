"""A bad entry in a list is reported in the backward pass as in the forward, and is never followed.

The tests damage a list through `.data`, since autograd's version counters miss such a write.
"""

import pytest
import torch
from processes import python

SETUP = """
import torch, torch_reduce as tr
x, weights = torch.ones(6, 4, requires_grad=True), torch.ones(6, requires_grad=True)
index, order, ptr = torch.arange(6) % 3, torch.arange(6).flip(0), torch.tensor([0, 2, 4, 6])
lengths = torch.tensor(5)
"""
CALLS = {
    "gather": "tr.gather(x[:3], index)",
    "segment mean": "tr.segment(x, ptr)",
    "segment max": "tr.segment(x, ptr, 'max')",
    "segment messages": "tr.segment(x, ptr, 'sum', order, weights=weights)",
    "segment of ordered minima": "tr.segment(x, ptr, 'min', order)",
    "scatter sum": "tr.scatter(x, index, 3, 'sum')",
    "scatter min": "tr.scatter(x, index, 3, 'min')",
    "scatter messages": "tr.scatter(x, index, 3, 'sum', order=order, weights=weights)",
    "scatter attention": "tr.scatter(x.detach(), index, 3, 'sum', order=order, weights=weights)",
    "scatter weighted mean": "tr.scatter(x, index, 3, order=order, weights=weights)",
    "group_min": "tr.group_min(x, index, 3, order=order).values",
    "group_max": "tr.group_max(x, ptr=ptr).values",
    "softmax by index": "tr.group_softmax(x, index, 3)",
    "softmax by ptr": "tr.group_softmax(x, ptr=ptr)",
    "mean": "tr.mean(x, lengths)",
    "covariance": "tr.covariance(x, lengths).cov",
    "covariance by ptr": "tr.group_covariance(x[:, :3], ptr=ptr, order=order).cov",
    "covariance by index": "tr.group_covariance(x[:, :3], index, 3).cov",
    "center": "tr.center(x, lengths)",
    "normalize": "tr.normalize(x, lengths).points",
}
BAD_ENTRIES = {
    "index": ["index.data[1] = 3", "index.data[5] = 2**40"],
    "order": ["order.data[1] = 6", "order.data[5] = -1", "order.data[0] = 2**40"],
    "ptr": ["ptr.data[3] = 7", "ptr.data[0] = -1", "ptr.data[1] = 5", "ptr.data[3] = 2**40"],
    "lengths": ["lengths.data.fill_(7)", "lengths.data.fill_(-1)"],
}


def in_forward(call, damage):
    return f"{SETUP}\n{damage}\n{call}"


def in_backward(call, damage):
    return f"{SETUP}\nloss = {call}.sum()\n{damage}\nloss.backward()"


@pytest.mark.parametrize("script", [in_forward, in_backward])
@pytest.mark.parametrize(
    ("name", "call"),
    [(name, call) for call in CALLS for name in BAD_ENTRIES if name in CALLS[call]],
)
def test_a_bad_entry_raises_on_the_cpu(name, call, script):
    for damage in BAD_ENTRIES[name]:
        with pytest.raises(RuntimeError, match=rf"{name}(\[\d\] is| must not decrease)"):
            exec(script(CALLS[call], damage), {})


def test_group_refuses_an_entry_past_its_groups():
    with pytest.raises(RuntimeError, match=r"group: index\[2\] is 2"):
        exec(in_forward("tr.group(index, 2)", ""), {})


@pytest.mark.parametrize("script", [in_forward, in_backward])
@pytest.mark.parametrize(
    ("call", "damage"),
    [
        ("gather", "index.data = index.short()"),
        ("segment mean", "ptr.data = ptr[:0]"),
        ("segment max", "ptr.data = ptr.short()"),
        ("segment messages", "order.data = order.short()"),
        ("segment messages", "weights.data = weights.data[:2].clone()"),
        ("scatter sum", "index.data = index[:2].clone()"),
        ("scatter messages", "weights.data = weights.data[:2].clone()"),
        ("scatter attention", "order.data = order[:2].clone()"),
        ("scatter weighted mean", "index.data = index[:2].clone()"),
        ("group_min", "order.data = order[:2].clone()"),
        ("softmax by index", "index.data = index[:2].clone()"),
    ],
)
def test_a_list_of_the_wrong_size_or_type_raises_on_any_device(call, damage, script, device):
    with torch.device(device), pytest.raises(RuntimeError, match=damage.partition(".")[0]):
        exec(script(CALLS[call], damage), {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "call", "name"),
    [
        (in_forward, CALLS["gather"], "index"),
        (in_forward, "tr.group(index, 3)", "index"),
        (in_forward, CALLS["scatter messages"], "order"),
        (in_backward, CALLS["scatter sum"], "index"),
        (in_backward, CALLS["segment max"], "ptr"),
        (in_backward, CALLS["segment messages"], "order"),
        (in_backward, CALLS["scatter attention"], "order"),
    ],
)
def test_a_bad_entry_trips_an_assertion_on_cuda(script, call, name, cuda):
    lines = [
        "import torch; torch.set_default_device('cuda')",
        script(call, BAD_ENTRIES[name][-1]),
        "torch.cuda.synchronize()",
    ]
    output = python("-c", "\n".join(lines), check=False)
    assert f"{name} must" in output
    assert "device-side assert" in output


def test_vmap_checks_the_order_outside_the_segments():
    call = "torch.vmap(lambda order: tr.segment(x, ptr[:2], order=order))(order[None])"
    with pytest.raises(RuntimeError, match=r"order\[5\] is"):
        exec(in_forward(call, "order.data[5] = 6"), {})
