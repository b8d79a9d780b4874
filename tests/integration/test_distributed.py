"""Reductions across ranks, in real processes that talk over loopback."""

import contextlib
import copy
import gc
import math
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import cloud_oracle
import hostile
import numpy as np
import oracle
import pytest
import torch
import torch.distributed as dist
from accumulators import assert_same_state, check_interrupts
from oracle import assert_same_bits
from processes import python
from random_cases import DEVICES

import torch_reduce as tr

CUTS = {1: [], 2: [1], 4: [0, 700, 700]}


def check_voxels(rank, ranks, shard):
    rng = np.random.default_rng(1)
    points = hostile.values(rng, "offset", (1001, 3), torch.float64)
    features = hostile.values(rng, "outlier", (1001, 2), torch.float32)
    for updates_with_nothing in (True, False):
        accumulator = tr.VoxelAccumulator(60)
        if updates_with_nothing or len(shard(points)):
            accumulator.update(shard(points), shard(features))
        accumulator.all_reduce()
        assert_same_bits(accumulator.result(), cloud_oracle.voxel_means(points, [60], features))


def check_empty_ranks(rank, ranks, device):
    """Only the last rank has points, and whatever the others pass adds nothing."""
    points = hostile.values(np.random.default_rng(2), "band", (2, 9, 3), torch.float16)
    has_points = rank == ranks - 1
    for nothing in (torch.tensor([]), torch.empty(0, 2).double(), torch.empty(0, 3).int()):
        local, whole = (
            (x if has_points else nothing).to(device) for x in (points, torch.arange(9))
        )
        assert_same_bits(tr.distributed.mean(local), oracle.mean(points))
        assert_same_bits(tr.distributed.sum(local), oracle.total(points))
        assert_same_bits(tr.distributed.sum(whole), torch.tensor(36))
        assert (
            tr.distributed.sum(whole).device.type
            == tr.distributed.mean(local).device.type
            == device
        )

    for is_updated in (has_points, True):
        sums, voxels = tr.Accumulator(), tr.VoxelAccumulator(60)
        if is_updated:
            sums.update((points if has_points else torch.empty(0, 4)).to(device))
            voxels.update((points[0] if has_points else torch.empty(0, 2)).to(device))
        sums.all_reduce()
        voxels.all_reduce()
        assert_same_bits(sums.mean(), oracle.mean(points))
        assert_same_bits(voxels.result(), cloud_oracle.voxel_means(points[0], [60]))
        assert sums.revision == voxels.revision == is_updated + 1

    shaped = (torch.empty(0, 3).int() if has_points else torch.tensor([])).to(device)
    assert_same_bits(tr.distributed.sum(shaped), torch.tensor(0))
    assert_same_bits(tr.distributed.mean(shaped), torch.full((3,), math.nan).double())
    for accumulator in (tr.Accumulator(), tr.VoxelAccumulator(1)):
        with pytest.raises(RuntimeError, match="never updated"):
            accumulator.all_reduce()


def reduced(accumulator, *chunk):
    """Adds `chunk` and all-reduces. A failure must leave the accumulator as it was."""
    if chunk:
        accumulator.update(*chunk)
    before = accumulator.state_dict()
    try:
        accumulator.all_reduce()
    finally:
        assert_same_state(accumulator.state_dict(), before)


def check_disagreements(is_odd, device):
    def ones(*shape):
        return torch.ones(shape, device=device)

    def voxels(size, *chunk):
        return lambda: reduced(tr.VoxelAccumulator(size), *chunk)

    mean, total, x = tr.distributed.mean, tr.distributed.sum, ones(5, 3)
    for usual, odd, message in [
        (lambda: mean(ones(2, 5, 3)), lambda: mean(ones(3, 5, 2)), r"\[2, 3\].*\[3, 2\]"),
        (lambda: mean(x), lambda: mean(ones(5, 4)), r"rank \d must have results of shape \[3\]"),
        (lambda: mean(x), lambda: mean(type("Long" * 200, (), {})()), "has type (Long){200}$"),
        (lambda: total(x), lambda: total(x.int()), "must have floats.*but has integers"),
        (lambda: total(x), lambda: total([1]), r"failed on rank \d: x must be a Tensor"),
        (lambda: mean(x), lambda: mean(x * 1j), "points must be float16"),
        (lambda: mean(x), lambda: total(x), r"rank \d must call distributed"),
        (lambda: reduced(tr.Accumulator(), x), lambda: reduced(tr.Accumulator(), x.T), "shape"),
        (lambda: reduced(tr.Accumulator(), x), voxels(1, x), r"must call \w*Accumulator"),
        (voxels(1, x), voxels(2, x), r"rank \d must have this accumulator's size"),
        (voxels(1, x), voxels(1, x.double()), "must have torch.float32.*but has torch.float64"),
        (voxels(1, x, x), voxels(1, x), "but has.*no features"),
        (voxels(1, x), voxels([1, 1]), "do not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            (odd if is_odd else usual)()


def check_threads(rank, ranks, device):
    """An update made during the ranks' exchange neither waits for the exchange nor is lost."""
    for make, count in [
        (tr.Accumulator, lambda a: a.count),
        (lambda: tr.VoxelAccumulator([1] * 4), lambda a: a.result().counts.sum()),
    ]:
        accumulator, point = make(), torch.full((1, 4), rank, device=device)
        accumulator.update(point)

        def gather(*arguments, real=dist.all_gather, update=accumulator.update, x=point, **options):
            pool.submit(update, x).result(timeout=100)
            real(*arguments, **options)

        with ThreadPoolExecutor(2) as pool:
            with mock.patch.object(dist, "all_gather", gather):
                accumulator.all_reduce()
            assert count(accumulator) == ranks + 1
            for call in [pool.submit(accumulator.all_reduce) for _ in range(2)]:
                call.result()
        assert count(accumulator) == (ranks + 1) * ranks**2


def check_all(rank, ranks, device):
    rng = np.random.default_rng(0)

    def shard(x):
        return x.tensor_split(CUTS[ranks])[rank].to(device)

    for dtype in oracle.FLOATS:
        for kind in ("cancelling", "special"):
            x = hostile.values(rng, kind, (1001, 3), dtype)
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
                assert_same_bits(tr.distributed.mean(shard(x)), oracle.mean(x))
            assert [call.args[0].dtype for call in all_reduce.call_args_list] == [torch.int64]
            assert_same_bits(tr.distributed.sum(shard(x)), oracle.total(x))
    assert tr.distributed.sum(shard(torch.arange(1001))).item() == 500_500

    if ranks > 1:
        check_disagreements(rank == ranks - 1, device)
    accumulator = tr.Accumulator()
    accumulator.update(
        shard(torch.ones(1001, 2, dtype=torch.float64 if rank == 0 else torch.float16))
    )
    accumulator.all_reduce()
    assert_same_bits(accumulator.sum(), torch.full((2,), 1001, dtype=torch.float64))

    check_voxels(rank, ranks, shard)
    check_empty_ranks(rank, ranks, device)
    check_threads(rank, ranks, device)

    first_only = dist.new_group([0])
    assert tr.distributed.sum(torch.ones(5 + rank, device=device), first_only).item() == 5 + rank
    local = tr.VoxelAccumulator(1)
    local.update(torch.full((1, 1), rank, device=device))
    local.all_reduce(first_only)
    assert local.result().cells.tolist() == [[rank]]


@contextlib.contextmanager
def joined(rank, ranks, backend, store):
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"):
        dist.init_process_group(backend, f"file://{store}", timedelta(minutes=3), ranks, rank)
        try:
            yield
        finally:
            dist.destroy_process_group()
            # Mocks and caught errors hold the group in reference cycles. While the group lives, so
            # do gloo's threads, and one that frees a tensor as Python exits aborts the process.
            gc.collect()


def run_rank(rank, ranks, devices, store):
    with joined(rank, ranks, "gloo", store):
        check_all(rank, ranks, devices[rank % len(devices)])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_gloo(ranks, tmp_path):
    """If there is a GPU, every second rank has its data there."""
    torch.multiprocessing.spawn(run_rank, (ranks, DEVICES, tmp_path / "store"), ranks)


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo"])
def test_a_group_for_the_cpu_takes_data_from_any_device(backend, device, tmp_path):
    with joined(0, 1, backend, tmp_path / "store"):
        check_all(0, 1, device)


@pytest.mark.parametrize("backend", [None, "nccl", "cpu:gloo,cuda:nccl"])
def test_a_group_for_the_gpu_takes_data_from_any_device(backend, cuda, tmp_path):
    """None stands for `init_process_group()` with no backend, which torch calls "undefined"."""
    with joined(0, 1, backend, tmp_path / "store"):
        for device in DEVICES:
            check_all(0, 1, device)


@pytest.mark.parametrize("accumulator", [tr.Accumulator(), tr.VoxelAccumulator(1)], ids=type)
def test_ctrl_c_in_all_reduce(accumulator, tmp_path):
    accumulator.update(torch.ones(2, 3))
    with joined(0, 1, "gloo", tmp_path / "store"):
        check_interrupts(lambda: copy.copy(accumulator), lambda each: each.all_reduce())


def test_a_missing_or_bad_group(tmp_path):
    with pytest.raises(ValueError, match="init_process_group"):
        tr.distributed.sum(torch.ones(3))
    with joined(0, 1, "gloo", tmp_path / "store"), pytest.raises(TypeError, match="group must be"):
        tr.distributed.sum(torch.ones(3), 0)


@pytest.mark.slow
def test_a_torch_without_distributed():
    script = """
import torch
del torch._C._c10d_init
for name in set(vars(torch.distributed)) - {"is_available", "ProcessGroup", "torch", "sys"}:
    if not name.startswith("__"):
        delattr(torch.distributed, name)
import torch_reduce.numpy as trn
for accumulator in trn.Accumulator(), trn.VoxelAccumulator(1):
    accumulator.update([[1.0]])
    try:
        accumulator.all_reduce()
    except RuntimeError as error:
        print(error)
"""
    assert python("-c", script).count("all_reduce needs torch.distributed") == 2
