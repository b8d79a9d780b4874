"""Accumulators that threads share, and calls in forked processes."""

import contextlib
import copy
import multiprocessing
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import cloud_oracle
import numpy as np
import oracle
import pytest
import torch
from accumulators import assert_same_state
from oracle import assert_same_bits

import torch_reduce as tr
import torch_reduce.numpy as trn

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

# How to make each accumulator, and how to count its points.
KINDS = {
    "sums": (lambda module: module.Accumulator(), lambda a: int(a.count)),
    "voxels": (lambda module: module.VoxelAccumulator(0.5), lambda a: int(a.result().counts.sum())),
}
both = pytest.mark.parametrize(("make", "count"), KINDS.values(), ids=KINDS)


@pytest.fixture(autouse=True)
def _threads_switch_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def at_once(*tasks):
    with ThreadPoolExecutor(len(tasks)) as pool:
        for running in [pool.submit(task) for task in tasks]:
            running.result()


@contextlib.contextmanager
def on_a_busy_stream(device):
    if device == "cpu":
        yield
        return
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1_000_000)
        yield


@both
def test_threads_lose_no_point_and_read_whole_chunks(make, count, device):
    points = torch.randn(8000, 3)
    accumulator, part = make(tr), make(tr)
    accumulator.update(points[:0].to(device))
    part.update(points[:100])

    def update(shard):
        for chunk in shard.split(100):
            on_device = chunk.to(device)
            with on_a_busy_stream(device):
                accumulator.update(on_device)
                if device == "cuda":
                    on_device.record_stream(torch.cuda.current_stream())

    def merge():
        for _ in range(10):
            with on_a_busy_stream(device):
                accumulator.merge(part)

    def read():
        for _ in range(10):
            with on_a_busy_stream(device):
                saved, loaded = copy.copy(accumulator), make(tr)
                loaded.load_state_dict(accumulator.state_dict())
                assert count(saved) == 100 * (saved.revision - 1)
                assert count(loaded) % 100 == count(accumulator) % 100 == 0

    at_once(merge, read, *(lambda shard=shard: update(shard) for shard in points.chunk(4)))
    points = torch.cat([points, *[points[:100]] * 10])
    if isinstance(accumulator, tr.Accumulator):
        assert_same_bits(accumulator.mean(), oracle.mean(points))
    else:
        assert_same_bits(accumulator.result(), cloud_oracle.voxel_means(points, [0.5]))
    assert accumulator.revision == 91


@both
def test_merges_in_every_direction_at_once(make, count):
    """Both accumulators start with the same point, so no order of merges changes a mean."""
    first, second, point = make(trn), make(trn), np.array([[0.1, -7.3]])
    for accumulator in (first, second):
        accumulator.update(point)

    def merging(into, other):
        return lambda: [into.merge(other) for _ in range(20)]

    at_once(merging(first, second), merging(second, first), merging(first, first))
    assert (first.revision, second.revision) == (41, 21)
    for accumulator in (first, second):
        means = accumulator.mean() if hasattr(accumulator, "mean") else accumulator.result().points
        assert means.flatten().tolist() == [0.1, -7.3]
    assert count(first) >= 2**20


def in_a_fork(function):
    """What `function` returns in a forked child, which inherits the function and its data."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=lambda: sender.send_bytes(pickle.dumps(function())))
    child.start()
    try:
        assert receiver.poll(60), "the child hangs or has failed"
        return pickle.loads(receiver.recv_bytes())
    finally:
        child.kill()
        child.join()


def test_a_forked_child_keeps_the_threads_that_its_parent_has_used(threads):
    threads(2)
    points = torch.randn(100_000, 3)

    def work():
        voxels = trn.voxel_downsample(points.numpy(), 1).points
        return tr.mean(points), torch.from_numpy(voxels), torch.tensor(torch.get_num_threads())

    expected = work()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        mean = pool.apply_async(trn.mean, [points.numpy()]).get(60)
    assert_same_bits(torch.from_numpy(mean), expected[0])
    assert_same_bits(in_a_fork(work), expected)
    assert_same_bits(work(), expected)


def test_a_fork_after_the_parent_has_gone_back_to_one_thread(threads):
    points = torch.randn(100_000, 3)

    def work():
        threads(2)
        return tr.mean(points)

    expected = work()
    threads(1)
    assert_same_bits(in_a_fork(work), expected)


@both
def test_a_fork_while_another_thread_updates(make, count):
    accumulator, chunk, is_done = make(tr), torch.randn(2000, 3), threading.Event()
    accumulator.update(chunk)

    def update():
        while not is_done.is_set():
            accumulator.update(chunk)

    def go_on():
        accumulator.update(chunk)
        return accumulator

    def fork():
        try:
            for _ in range(3):
                inherited, expected = in_a_fork(go_on), make(tr)
                expected.update(chunk.repeat(inherited.revision, 1))
                assert_same_state(inherited.state_dict(), expected.state_dict())
        finally:
            is_done.set()

    at_once(update, fork)
    assert count(accumulator) == len(chunk) * accumulator.revision
