"""Real processes, over loopback."""

import datetime
import os
from unittest import mock

import hostile
import numpy as np
import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import assert_same_bits

import torch_reduce as tr

CUTS = {1: [], 2: [1], 4: [0, 700, 700]}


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

    first_only = dist.new_group([0])
    if rank == 0:
        assert tr.distributed.sum(torch.ones(5, device=device), first_only).item() == 5
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", CUTS)
def test_gloo(ranks, tmp_path):
    torch.multiprocessing.spawn(run_rank, (ranks, "gloo", "cpu", tmp_path / "store"), ranks)


@pytest.mark.slow
def test_nccl(cuda, tmp_path):
    torch.multiprocessing.spawn(run_rank, (1, "nccl", cuda, tmp_path / "store"))
