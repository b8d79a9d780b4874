"""Stresses one CUDA stream from many host threads, so the kernel ahead of ours may be anyone's."""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import hostile
import numpy as np
import torch

import torch_reduce as tr

PAIRS = 50


def calls():
    """Calls whose routes overlap their launches, or read their input a second time."""
    rng = np.random.default_rng(0)

    def values(kind, *shape):
        return hostile.values(rng, kind, shape, torch.float32) / 2

    ptr, index = torch.tensor([0, 5, 16_384]), torch.from_numpy(rng.integers(999, size=2**17))
    return [
        (lambda x, ptr: tr.segment(x, ptr, "sum"), values("normal", 16_384), ptr),
        (tr.sum, values("cancelling", 128)),
        (tr.mean, values("cancelling", 9000, 3)),
        (tr.mean, values("normal", 20_000, 3)),
        (tr.mean, values("cancelling", 300_000, 3)),
        (lambda x: tr.sum(x, dim=0), values("cancelling", 8192, 128)),
        (lambda x: tr.mean(x, weights=x[:, 0]), values("normal", 30_000, 3)),
        (lambda x, ptr: tr.group_covariance(x, ptr=ptr).cov, values("normal", 16_384, 3), ptr),
        (lambda x, index: tr.scatter(x, index, 999), values("wide", 2**17, 3), index),
    ]


def check(call, deadline):
    """Repeats `call` until `deadline`. Returns the numbers of results and of wrong results."""
    function, x, *lists = call
    # Calls alternate between two inputs, so that a stale result of the previous call is wrong.
    right = torch.stack([function(x, *lists), function(2 * x, *lists)] * PAIRS).cuda()
    pair, lists = (x.cuda(), 2 * x.cuda()), [tensor.cuda() for tensor in lists]
    made = wrong = 0
    while made == 0 or time.monotonic() < deadline:
        # Calls queue up behind this sleep, so that their kernels run back to back.
        torch.cuda._sleep(5_000_000)
        # Each input is freed at once, and may become another thread's scratch.
        results = torch.stack([function(source.clone(), *lists) for source in pair * PAIRS])
        differs = results.view(torch.int32) != right.view(torch.int32)
        made, wrong = made + len(right), wrong + int(differs.view(len(right), -1).any(1).sum())
    return made, wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    seconds = parser.parse_args().seconds
    if not torch.cuda.is_available():
        print("no CUDA device, so no stream to share")
        return
    # With few cores, threads are preempted between the launches of a call.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    torch.set_num_threads(1)
    torch.cuda.init()
    work, deadline = calls() * 2, time.monotonic() + seconds
    with ThreadPoolExecutor(len(work)) as pool:
        made, wrong = np.sum(list(pool.map(lambda call: check(call, deadline), work)), 0)
    print(f"{wrong} wrong of {made:,} calls by {len(work)} threads on one stream")
    sys.exit(int(wrong > 0))


if __name__ == "__main__":
    main()
