"""reduce="mode": the most frequent value of each group."""

import numpy as np
import oracle
import pytest
import torch
from oracle import assert_same_bits

import torch_reduce as tr

INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


def test_the_commonest_label_and_the_smallest_if_counts_are_equal(device):
    with torch.device(device):
        labels = torch.tensor([[2, 9], [2, -4], [8, 5], [7, 7]])
        index = torch.tensor([0, 0, 0, -1])
    assert tr.scatter(labels, index, 2, "mode", fill=-1).tolist() == [[2, -4], [-1, -1]]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_the_extremes_of_each_type(dtype, device):
    lowest, highest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    rows = [highest, lowest, highest, *[highest, lowest] * 20]
    x = torch.from_numpy(np.array(rows, str(dtype).removeprefix("torch."))).to(device)
    ptr = torch.tensor([0, 3, 5, 43], device=device)
    assert tr.segment(x, ptr, "mode").tolist() == [highest, lowest, lowest]


@pytest.mark.parametrize("spread", [1, 2**40])
@pytest.mark.parametrize("labels", [3, 5000])
def test_long_and_short_groups_on_several_threads(labels, spread, device, threads):
    threads(3)
    ptr = torch.tensor([5, *[2] * 500, 0, 16, 17, 60_000, 300]).cumsum(0)
    x = torch.randint(labels, (int(ptr[-1]) + 2, 2)) * spread - 1
    expected = oracle.segment(x, ptr, "mode")
    assert_same_bits(tr.segment(x.to(device), ptr.to(device), "mode"), expected)
    index, shuffle = torch.from_numpy(oracle.Members.of(x, ptr=ptr).groups), torch.randperm(len(x))
    shuffled = tr.scatter(
        x.to(device), index[shuffle].to(device), None, "mode", order=shuffle.to(device)
    )
    assert_same_bits(shuffled, expected)


def test_more_columns_than_one_table_takes(cuda):
    x, index = (
        torch.randint(4, (1_100_000, 5), dtype=torch.uint8),
        torch.randint(10**5, (1_100_000,)),
    )
    counts = torch.zeros(10**5, 5, 4).index_add_(
        0, index, (x[..., None] == torch.arange(4)).float()
    )
    actual = tr.scatter(x.to(cuda), index.to(cuda), 10**5, "mode")
    assert_same_bits(actual, counts.argmax(-1).byte())
