"""Real processes, over loopback."""

import datetime
import os
from unittest import mock

import cloud_oracle
import hostile
import numpy as np
import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import assert_same_bits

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

    with pytest.raises(RuntimeError, match="never updated"):
        tr.VoxelAccumulator(1).all_reduce()
    is_odd = rank == ranks - 1
    for size, dtype in [(1 + is_odd, torch.float64), (1, oracle.FLOATS[2 + is_odd])][
        : 2 * (ranks > 1)
    ]:
        accumulator = tr.VoxelAccumulator(size)
        accumulator.update(shard(points).to(dtype))
        with pytest.raises(ValueError, match=r"rank \d must have"):
            accumulator.all_reduce()
        assert accumulator.result().counts.sum() == len(shard(points))


def run_rank(rank, ranks, backend, device, store):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(backend, f"file://{store}", datetime.timedelta(minutes=3), ranks, rank)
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

    accumulator = tr.Accumulator()
    accumulator.update(
        shard(torch.ones(1001, 2, dtype=torch.float64 if rank == 0 else torch.float16))
    )
    accumulator.all_reduce()
    assert_same_bits(accumulator.sum(), torch.full((2,), 1001, dtype=torch.float64))

    check_voxels(rank, ranks, shard)

    first_only = dist.new_group([0])
    if rank == 0:
        assert tr.distributed.sum(torch.ones(5, device=device), first_only).item() == 5
    own = tr.VoxelAccumulator(1)
    own.update(torch.full((1, 1), rank, device=device))
    own.all_reduce(first_only)
    assert own.result().cells.tolist() == [[rank]]
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", CUTS)
def test_gloo(ranks, tmp_path):
    torch.multiprocessing.spawn(run_rank, (ranks, "gloo", "cpu", tmp_path / "store"), ranks)


@pytest.mark.slow
def test_nccl(cuda, tmp_path):
    torch.multiprocessing.spawn(run_rank, (1, "nccl", cuda, tmp_path / "store"))
