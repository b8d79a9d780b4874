"""Accumulator, and the states of partial and finish."""

import io
import math
from fractions import Fraction

import hostile
import numpy as np
import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import FLOATS, assert_same_bits
from processes import FIXTURES

import torch_reduce as tr


def holding(*chunks):
    accumulator = tr.Accumulator()
    for chunk in chunks:
        accumulator.update(chunk)
    return accumulator


def saved_and_loaded(accumulator):
    file = io.BytesIO()
    torch.save(accumulator.state_dict(), file)
    file.seek(0)
    loaded = tr.Accumulator()
    loaded.load_state_dict(torch.load(file, weights_only=True))
    return loaded


@settings(max_examples=60)
@given(
    kind=st.sampled_from(list(hostile.KINDS)),
    dtype=st.sampled_from(FLOATS),
    shape=st.sampled_from([(200,), (200, 3), (2, 200, 3)]),
    cuts=st.lists(st.integers(0, 200), min_size=1, max_size=5),
)
def test_any_split_gives_the_bits_of_one_call(kind, dtype, shape, cuts, device):
    x = hostile.values(np.random.default_rng(cuts), kind, shape, dtype)
    first, second, *rest = x.tensor_split(sorted(cuts), max(x.dim() - 2, 0))
    accumulator = saved_and_loaded(holding(first.to(device)))
    accumulator.merge(holding(second))
    for chunk in rest:
        accumulator.update(chunk)
    assert_same_bits(accumulator.mean(), oracle.mean(x))
    assert_same_bits(
        accumulator.sum(), oracle.column_results("sum", x, None, None, False, 0, dtype)
    )
    assert_same_bits(accumulator.count, torch.full(shape[:-2], 200))
    assert accumulator.mean().device.type == device


@pytest.mark.parametrize("kind", ["wide", "special", "huge"])
def test_states_have_one_layout_for_every_type_and_device(kind, device):
    x = hostile.values(np.random.default_rng(0), kind, (5000, 3), torch.bfloat16)
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        assert_same_bits(tr.partial(x.to(device, dtype)), tr.partial(x))


def test_2_to_the_30_states_add_up(device):
    x = hostile.values(np.random.default_rng(0), "wide", (50, 40), torch.float64)
    many = tr.partial(x.to(device)) * 2**30
    assert_same_bits(tr.finish(many, "mean", torch.float64), oracle.mean(x))


def test_integers_count_as_float64(device):
    accumulator = tr.Accumulator()
    accumulator.update(torch.tensor([[2**24 + 1]], dtype=torch.int32, device=device))
    accumulator.update(torch.tensor([[0.5]], device=device))
    accumulator.load_state_dict(accumulator.state_dict())
    assert_same_bits(accumulator.sum(), torch.tensor([2**24 + 1.5], dtype=torch.float64))


def test_the_empty_state(device):
    zeros = torch.zeros_like(tr.partial(torch.ones(4, device=device)))
    assert_same_bits(tr.finish(zeros, "sum", torch.float32), torch.tensor(0.0))
    assert_same_bits(tr.finish(zeros, "mean", torch.float32), torch.tensor(math.nan))


def test_merging_never_overflows():
    x = hostile.values(np.random.default_rng(0), "band", (3, 20), torch.float64)
    accumulator = holding(x)
    for _ in range(60):
        accumulator.merge(accumulator)
    assert accumulator.count.item() == 3 * 2**60
    assert_same_bits(accumulator.mean(), oracle.mean(x))


def test_types_promote():
    accumulator = holding(torch.ones(1, 1).half(), torch.zeros(2, 1).bfloat16())
    assert_same_bits(accumulator.mean(), torch.tensor([1 / 3]))
    assert accumulator.mean(torch.float64).item() == 1 / 3


def test_points_can_be_chosen():
    accumulator = tr.Accumulator()
    points = torch.tensor([[[1.0], [math.nan], [7]], [[2], [4], [6]]])
    accumulator.update(points, torch.tensor([2, 3]), skip_nonfinite=True)
    assert (accumulator.count.tolist(), accumulator.mean().tolist()) == ([1, 3], [[1], [4]])


def test_an_accumulator_that_was_never_updated():
    fresh, used = saved_and_loaded(tr.Accumulator()), holding(torch.ones(2, 3))
    for method in (fresh.sum, fresh.mean):
        with pytest.raises(RuntimeError, match="never updated"):
            method()
    used.merge(fresh)
    assert (fresh.count.item(), used.count.item()) == (0, 2)
    fresh.merge(used)
    fresh.update(torch.ones(1, 3))
    assert (fresh.count.item(), used.count.item()) == (3, 2)


def flipped(state):
    state = state.clone()
    state[1, 33] ^= 1
    return state


def with_state(change):
    return lambda a, s: a.load_state_dict(s | {"state": change(s["state"])})


FAILURES = {
    "not a dense tensor with data": with_state(lambda state: state.to("meta")),
    "not a dense tensor with": with_state(torch.Tensor.to_sparse),
    "not a dense tensor": with_state(torch.Tensor.to_sparse_csr),
    "not a dense": with_state(lambda state: torch.nested.as_nested_tensor([state])),
    "with a column": with_state(lambda state: state[:0]),
    "points must give results of shape": lambda a, _: a.update(torch.ones(2, 4).double()),
    "points must be float16": lambda a, _: a.update(torch.ones(2, 3) * 1j),
    "points must have a column": lambda a, _: a.update(torch.ones(2, 0)),
    "lengths.0. is 3": lambda a, _: a.update(torch.ones(2, 3), torch.tensor(3)),
    "other must give results of shape": lambda a, _: a.merge(holding(torch.ones(3))),
    "other must be an Accumulator": lambda a, s: a.merge(s),
    "format version 2.*upgrade": lambda a, s: a.load_state_dict(s | {"format_version": 2}),
    "format_version is None": lambda a, _: a.load_state_dict({}),
    "it is a list": lambda a, _: a.load_state_dict([]),
    "its keys are": lambda a, _: a.load_state_dict({"format_version": 1}),
    "dtype is 'int8'": lambda a, s: a.load_state_dict(s | {"dtype": "int8"}),
    "state is not int64": with_state(lambda state: state[:, :9]),
    "checksum does not": with_state(flipped),
    "checksum does not match": lambda a, s: a.load_state_dict(s | {"dtype": "float16"}),
}


@pytest.mark.parametrize("message", FAILURES)
@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
def test_a_failure_changes_nothing(message):
    x = torch.randn(5, 3)
    accumulator = holding(x)
    errors = ValueError if "dense" in message else (RuntimeError, TypeError, ValueError)
    with pytest.raises(errors, match=message):
        FAILURES[message](accumulator, holding(x + 1).state_dict())
    assert_same_bits(accumulator.mean(), oracle.mean(x))
    assert (accumulator.count.item(), accumulator.revision) == (5, 1)


def test_a_state_dict_is_a_copy():
    accumulator, other = holding(torch.ones(2, 3)), tr.Accumulator()
    stored = accumulator.state_dict()
    other.load_state_dict(stored)
    stored["state"].zero_()
    assert accumulator.sum().tolist() == other.sum().tolist() == [2, 2, 2]


def test_a_state_saved_in_format_1():
    # A release saved the fixture from the rows below, so never regenerate it.
    rows = [[1e300, 5e-324, math.inf], [0.1, -3.0, 1.0], [-1e300, 3.0, 1.0]]
    accumulator = tr.Accumulator()
    path = FIXTURES / "accumulator_format_1.pt"
    accumulator.load_state_dict(torch.load(path, weights_only=True))
    assert accumulator.sum().tolist() == [0.1, 5e-324, math.inf]
    accumulator.update(torch.tensor(rows, dtype=torch.float64))
    assert accumulator.mean()[0].item() == float(Fraction(0.1) / 3)
    assert accumulator.count.item() == 6
