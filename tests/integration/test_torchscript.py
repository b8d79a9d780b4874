"""Scripted and traced models."""

import pytest
import torch
from model_table import cloud, gradient, rows
from oracle import assert_same_bits
from recorders import needs_jit, reloaded
from torch.testing import assert_close

import torch_reduce as tr

pytestmark = needs_jit


@rows()
@pytest.mark.parametrize("way", ["script", "trace", "freeze"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_saved_modules_give_the_same_bits(row, way, device):
    module = row.module().eval()
    converted = (
        torch.jit.trace(module, cloud(device)) if way == "trace" else torch.jit.script(module)
    )
    loaded = reloaded(torch.jit.freeze(converted) if way == "freeze" else converted)
    x = cloud(device, 23)
    with torch.jit.optimized_execution(False):
        assert_same_bits(loaded(x), row.function(x))


@rows(differentiable=True)
def test_scripted_modules_train(row):
    scripted, x = torch.jit.script(row.module()), cloud("cpu")
    for _ in range(3):  # The executor optimises after it has profiled two runs.
        assert_close(gradient(scripted, x), gradient(row.function, x))


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_a_scripted_sum_says_that_dtype_is_not_dim(dim):
    with pytest.raises(RuntimeError, match="second argument is not dim"):
        torch.jit.script(tr.sum)(torch.ones(2, 3), dim)


def test_scripted_functions_take_each_form_of_argument():
    x, index = torch.randn(5, 3), torch.tensor([0, 2, 2, 0, 1])
    assert_same_bits(torch.jit.script(tr.scatter)(x, index), tr.scatter(x, index, 3))
    assert_same_bits(torch.jit.script(tr.group)(index), tr.group(index, 3))
    assert_same_bits(torch.jit.script(tr.group_max)(x, index), tr.group_max(x, index, 3))
    expected = tr.voxelize(x, [1.0] * 3, origin=torch.ones(3))
    for size, origin in [(1, [1.0] * 3), (1.0, torch.ones(3)), ([1.0], [1.0] * 3)]:
        assert_same_bits(torch.jit.script(tr.voxelize)(x, size, None, origin), expected)
