"""The CPU's vector loops at their edges. test_cpu.py repeats these for each instruction set."""

import ctypes
import mmap

import hostile
import numpy as np
import oracle
import pytest
import torch
from oracle import FLOATS, assert_same_bits

import torch_reduce as tr


def values(kind, shape, dtype):
    return hostile.values(np.random.default_rng(shape), kind, shape, dtype)


def before_unreadable_page(x):
    """Sanitizers do not see masked loads, but a read past this copy would crash."""
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    page = ctypes.c_void_p(memory.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[size - x.nbytes : size].view(x.dtype).view(x.shape).copy_(x)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("reduce", ["mean", "min"])
def test_every_partial_vector_of_columns_and_rows(dtype, reduce):
    ptr = torch.arange(20).cumsum(0)
    for columns in [*range(1, 19), 33]:
        x = values("offset", (int(ptr[-1]), columns), dtype)
        expected = oracle.segment(x, ptr, reduce)
        guarded = before_unreadable_page(x)
        assert_same_bits(tr.segment(guarded, ptr, reduce), expected, columns)
        assert_same_bits(tr.segment(guarded, ptr, reduce, torch.arange(len(x))), expected, columns)
        assert_same_bits(tr.segment(before_unreadable_page(x.T).T, ptr, reduce), expected, columns)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("columns", [1, 2, 3, 5, 15, 17, 32, 48])
def test_blocks_end_with_the_tensor(dtype, columns):
    x = values("offset", (20_011 // columns + 513, columns), dtype)
    guarded = before_unreadable_page(x)
    assert_same_bits(tr.mean(guarded), oracle.mean(x))
    assert_same_bits(tr.bounds(guarded), oracle.bounds(x))


@pytest.mark.parametrize("shape", [(1025, 2, 1), (700, 2, 3), (3, 2, 1023), (3, 2, 1027)])
def test_results_of_more_groups_than_one_run_holds(shape):
    x = values("normal", shape, torch.float32)
    assert_same_bits(tr.mean(x), oracle.mean(x))
    assert_same_bits(tr.bounds(x), oracle.bounds(x))


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("columns", [1, 3, 20])
def test_one_rounded_addition_among_many_exact_groups(dtype, columns):
    x = values("whole", (60, 3, columns), dtype)
    x[41, :, -1] = torch.tensor([2.0**70, 3, -(2.0**70)])
    assert tr.mean(x)[41, -1] == 1
    assert_same_bits(tr.mean(x), oracle.mean(x))


def test_small_terms_that_rough_sums_lose_still_break_a_tie():
    x = torch.full((8192, 64), 2.0**-56)
    x[::512] = 1
    x[1], x[2] = 2.0**-20, -(2.0**-44)
    assert_same_bits(tr.mean(x), torch.full((64,), (16 + 2.0**-19) / 8192))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.uint16, torch.int32, torch.int64])
def test_integer_sums_of_the_extreme_values(dtype):
    ends = [1] if dtype == torch.bool else [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    for value in ends:
        for count in (1, 1023, 70_001):
            x = before_unreadable_page(torch.full((count,), value, dtype=dtype))
            assert tr.sum(x).item() == (value * count + 2**63) % 2**64 - 2**63
