"""Applying and undoing the patch of PyG, and what it leaves behind."""

import copy
import functools
import importlib
import pickle
import sys

import pytest
import torch
from oracle import assert_same_bits
from processes import python
from pyg_layers import (
    ALL,
    IGNORE_ADVICE,
    MessagePassing,
    graph,
    nn,
    operators_run_by,
    pyg,
    utils,
)

from torch_reduce.compat import patch_pyg

pytestmark = IGNORE_ADVICE


def is_patched():
    """Only an exact sum keeps the 1."""
    return utils.scatter(torch.tensor([1e8, 1, -1e8]), torch.tensor([0, 0, 0])).item() == 1


def test_every_reference_follows_the_patch(tmp_path, monkeypatch):
    (tmp_path / "imported_later.py").write_text("from torch_geometric.utils import scatter as add")
    monkeypatch.syspath_prepend(tmp_path)
    x, index = torch.ones(3, 2), torch.tensor([0, 0, 1])
    references = [functools.partial(utils.scatter, dim=0), nn.global_add_pool]
    with patch_pyg():
        references.append(importlib.import_module("imported_later").add)
        assert [operators_run_by(f, x, index) for f in references] == [{"scatter"}] * 3
    del sys.modules["imported_later"]
    assert [operators_run_by(f, x, index) for f in references] == [set()] * 3


def snapshot():
    owners = [utils._scatter, utils._segment, utils._softmax, utils._degree]
    owners += [nn.pool.glob, nn.aggr.fused.FusedAggregation, nn.conv.message_passing]
    return [
        {name: getattr(value, "__code__", None) for name, value in vars(owner).items()}
        for owner in [*owners, MessagePassing]
    ]


def test_undoing_leaves_no_trace_even_after_an_error():
    before = snapshot()
    with pytest.raises(ZeroDivisionError), patch_pyg():
        assert is_patched()
        raise ZeroDivisionError
    assert not is_patched()
    assert snapshot() == before


def test_the_patch_lasts_until_every_call_is_undone():
    first = patch_pyg()
    with first:
        with patch_pyg() as inner:
            assert is_patched()
        inner.__exit__()  # Undoing the same call twice must not undo another caller's patch.
        assert is_patched()
        last = patch_pyg()
    with last:
        assert is_patched()
    assert not is_patched()
    with first:
        assert is_patched()
    assert not is_patched()


def with_other_default(patcher):
    patcher.setattr(utils.scatter, "__defaults__", (-1, None, "sum"))


def with_wrapper(patcher):
    original = utils.softmax
    patcher.setattr(
        utils._softmax, "softmax", functools.wraps(original)(lambda *args: original(*args))
    )


SURPRISES = {
    r"scatter takes \(src, index, dim=-1": with_other_default,
    "softmax has been wrapped": with_wrapper,
    "utils.segment is not": lambda p: p.setattr(utils, "segment", print),
    "_index_select is missing": lambda p: p.delattr(MessagePassing, "_index_select"),
    "no module utils._segment": lambda p: p.delitem(sys.modules, utils._segment.__name__),
    "do not gather with": lambda p: p.setattr(nn.conv.message_passing, "__file__", __file__),
    "WITH_TORCH_SCATTER is missing": lambda p: p.delattr(pyg.typing, "WITH_TORCH_SCATTER"),
}


@pytest.mark.parametrize("message", SURPRISES)
def test_unexpected_insides_are_named_and_nothing_changes(message, monkeypatch):
    SURPRISES[message](monkeypatch)
    before = snapshot()
    with pytest.raises(RuntimeError, match=f"{message}.*Nothing was patched"):
        patch_pyg()
    assert snapshot() == before
    monkeypatch.undo()
    with patch_pyg():
        assert is_patched()


def test_an_old_or_missing_pyg_is_named(monkeypatch):
    monkeypatch.setattr(pyg, "__version__", "2.6.1")
    with pytest.raises(ImportError, match=r"2\.7 or later, but this is 2\.6\.1"):
        patch_pyg()
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    with pytest.raises(ImportError, match="needs torch_geometric"):
        patch_pyg()
    assert not is_patched()


def test_copies_and_pickles_hold_nothing_of_the_patch():
    x, edges = graph()
    layer = nn.GATConv(4, 3)
    layer.pool = utils.scatter
    unpatched = pickle.dumps(layer)
    with patch_pyg():
        patched = pickle.dumps(layer)
        for duplicate in pickle.loads(unpatched), copy.deepcopy(layer):
            assert operators_run_by(duplicate, x, edges) == ALL
            assert_same_bits(duplicate(x, edges), layer(x, edges))
    assert b"torch_reduce" not in patched
    assert_same_bits(pickle.loads(patched)(x, edges), layer(x, edges))


@pytest.mark.slow
def test_importing_patches_nothing_and_install_goes_with_the_patch():
    script = """
import sys, torch
from torch_reduce import compat
assert "torch_geometric" not in sys.modules
compat.install()
import torch_geometric as pyg
assert pyg.typing.WITH_TORCH_SCATTER
x, index = torch.tensor([1e8, 1, -1e8]), torch.tensor([0, 0, 0])
assert pyg.utils.scatter(x, index).item() == 0
compat.patch_pyg()
assert pyg.utils.scatter(x, index).item() == 1
assert pyg.utils.segment(x[None], torch.tensor([[0, 3]])).item() == 1
print(pyg.utils.scatter(x, index, reduce="mul").item() < 0)
"""
    assert python("-c", script).split()[-1] == "True"
