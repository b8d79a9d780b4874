"""The meetings in which medium sums finish in one launch. Each stream keeps one between calls."""

import hostile
import jobs
import numpy as np
import oracle
import pytest
import torch
from oracle import assert_same_bits
from processes import python

import torch_reduce as tr

MEETING = "fixed point/packed/meeting"


@pytest.mark.parametrize("dtype", oracle.FLOATS)
def test_no_call_leaves_anything_for_the_next(dtype, cuda):
    rng = np.random.default_rng(0)
    with jobs.paths() as taken:
        for number, kind in enumerate(hostile.KINDS):
            x = hostile.values(rng, kind, (number % 2 + 1, 20_001, number % 3 + 1), dtype)
            assert_same_bits(tr.mean(x.to(cuda)), oracle.mean(x), kind)
    assert MEETING in taken


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 146), (torch.float64, 28)])
def test_a_full_meeting_and_one_output_more(dtype, most, cuda):
    for outputs in (most, most + 1):
        x = torch.randn(outputs, 50, 1, dtype=dtype)
        with jobs.paths(MEETING) as taken:
            assert_same_bits(tr.mean(x.to(cuda)), oracle.mean(x))
        assert (MEETING in taken) == (outputs == most)


def test_a_graph_uses_no_meeting(cuda):
    x, graph = torch.randn(120_000, 3), torch.cuda.CUDAGraph()
    on_device = x.to(cuda)
    with jobs.paths() as eager:
        tr.mean(on_device)
    with jobs.paths() as captured, torch.cuda.graph(graph):
        result = tr.mean(on_device)
    graph.replay()
    assert (eager, captured) == ({MEETING}, {"segmented/strided/grid"})
    assert_same_bits(result, oracle.mean(x))


MANY_STREAMS = """
import jobs, torch, torch_reduce as tr
streams = [torch.cuda.Stream(priority=p) for p in (0, -1, -2) for _ in range(32)]
clouds = [torch.full((500_000, 3), float(k), device="cuda") for k in range(len(streams))]
torch.cuda.synchronize()
means = []
with jobs.paths() as taken:
    for _ in range(20):
        for stream, cloud in zip(streams, clouds):
            with torch.cuda.stream(stream):
                means.append(tr.mean(cloud))
torch.cuda.synchronize()
print(sorted(taken), torch.stack(means)[:, 0].tolist() == list(range(len(streams))) * 20)
"""


@pytest.mark.slow
def test_more_streams_than_meetings(cuda):
    """This runs in a process of its own, since its streams keep every meeting."""
    assert f"{[MEETING, 'segmented/strided/grid']} True" in python("-c", MANY_STREAMS)
