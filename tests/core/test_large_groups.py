"""Layouts that only large input takes, checked against small calls, or torch on whole numbers."""

import hostile
import jobs
import numpy as np
import pytest
import torch
from oracle import assert_same_bits

import torch_reduce as tr


def whole(*shape, device):
    return torch.randint(-4, 5, shape, device=device).float()


def test_tiny_groups_in_turns(cuda):
    """In every turn, some groups cancel so far that their interval cannot decide the result."""
    x, groups = whole(1000, 64, device=cuda), 700_001
    x[:2] = x.new_tensor([[2.0**100], [-(2.0**100)]])
    sizes = torch.randint(3, (groups,), device=cuda)
    sizes[::1001] = 3
    ptr = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    order = torch.randint(2, 1000, (int(ptr[-1]),), device=cuda)
    order[ptr[:-1:1001]], order[ptr[:-1:1001] + 2] = 0, 1
    terms = x[order].where(order[:, None] > 1, 0)
    expected = x.new_zeros(groups, 64).index_add_(0, torch.repeat_interleave(sizes), terms)
    assert_same_bits(tr.segment(x, ptr, "sum", order), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_groups_that_overflow_the_cache_are_read_in_tiles(dtype, cuda):
    groups = whole(40_000, 200, device=cuda).to(dtype)
    index = torch.randint(-1, len(groups), (200_000,), device=cuda)
    expected = groups[index].where(index[:, None] >= 0, 0)
    assert_same_bits(tr.gather(groups, index), expected)

    x = whole(len(index), 200, device="cpu").to(dtype).requires_grad_()
    for reduce in ("mean", "max"):
        actual, expected = (
            torch.autograd.grad(
                tr.scatter(x.to(device), index.to(device), len(groups), reduce),
                x,
                groups.to(device),
            )
            for device in (cuda, "cpu")
        )
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize(("rows", "columns", "forced"), [(999, 12, "lone rows"), (2**17, 64, None)])
def test_groups_of_one_row_at_most(dtype, repeats, rows, columns, forced, cuda):
    x = hostile.values(np.random.default_rng(0), "special", (rows + 5, columns), dtype)
    order, ptr = torch.randperm(len(x))[:rows], torch.arange(0, rows, 3)
    if repeats:
        order[7] = order[3]

    def results(device):
        leaf, lists = x.to(device).requires_grad_(), (ptr.to(device), "max", order.to(device))
        highest = tr.segment(leaf, *lists)
        means = tr.scatter(leaf[:rows], lists[2] - 2, len(x), fill=3, dtype=torch.float16)
        return means, *torch.autograd.grad(highest, leaf, leaf.detach()[: len(highest)])

    with jobs.paths(forced) as taken:
        actual = results(cuda)
    assert "lone rows" in taken
    assert_same_bits(actual, results("cpu"))


def test_a_softmax_that_sorts_once(device):
    x = torch.randn(2**19, 9, device=device)
    index = torch.randint(-1, 5000, (len(x),), device=device)
    result = tr.group_softmax(x, index, 5000)
    for half in (index < 2500, index >= 2500):
        assert_same_bits(result[half], tr.group_softmax(x[half], index[half], 5000))


def test_a_result_on_huge_pages():
    x, index = torch.randn(3, 1025), torch.arange(2**13) % 3
    assert_same_bits(tr.gather(x, index), x[index])
