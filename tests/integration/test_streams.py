"""CUDA streams and graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from model_table import cloud, gradient, rows
from oracle import assert_same_bits
from processes import python

import torch_reduce as tr

# The small size takes one block for each output. With the large size, blocks pass partial results
# through scratch memory, or through the meetings of their stream.
sizes = pytest.mark.parametrize("points", [100, 200_000])


def captured(function, x):
    function(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(x)
    return graph, result


@rows()
@sizes
def test_waits_for_a_producer_on_a_side_stream(row, points, cuda):
    source = cloud("cpu", points)
    ready, x = source.cuda(), torch.zeros_like(source, device=cuda)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        result = row.function(x.copy_(ready)).cpu()
    assert_same_bits(result, row.function(source))


@rows()
def test_many_threads_on_many_streams(row, cuda):
    clouds = [cloud("cpu", 30_000 + 1000 * number) for number in range(8)]

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = x.cuda()
            return [result.cpu() for result in [row.function(x) for _ in range(20)]]

    with ThreadPoolExecutor(len(clouds)) as pool:
        for x, results in zip(clouds, pool.map(work, clouds), strict=True):
            assert_same_bits(results, [row.function(x)] * 20)


@pytest.mark.slow
def test_scratch_that_another_thread_has_just_freed(cuda):
    assert "no sum was spoiled" in python("-m", "intruding_allocator")


@pytest.mark.slow
@pytest.mark.parametrize("check", ["on_parts_of_the_card", "beside_a_waiting_kernel"])
def test_no_call_needs_the_whole_card(check, cuda):
    assert "every call returned" in python("-m", "shared_card", check)


@rows(fixed_shapes=True)
@sizes
def test_two_graphs_replay_at_once_with_new_data(row, points, cuda):
    inputs = [cloud(cuda, points) for _ in range(2)]
    graphs = [captured(row.function, x) for x in inputs]
    streams = [torch.cuda.Stream() for _ in inputs]
    for _ in range(3):
        for x in inputs:
            x.normal_()
        torch.cuda.synchronize()
        for (graph, _result), stream in list(zip(graphs, streams, strict=True)) * 10:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert_same_bits([result for _, result in graphs], [row.function(x.cpu()) for x in inputs])


def test_sorting_scatter_captures(cuda):
    x, index = torch.randn(50_000, 3, device=cuda), torch.randint(5000, (50_000,), device=cuda)
    graph, result = captured(lambda x: tr.scatter(x, index, 5000), x)
    for groups in (5000, 3):
        index.random_(groups)
        graph.replay()
        assert_same_bits(result, tr.scatter(x.cpu(), index.cpu(), 5000))


def test_a_scatter_to_no_groups_captures(cuda):
    index = torch.full((5,), -1, device=cuda)
    graph, result = captured(lambda x: tr.scatter(x, index, 0), torch.ones(5, 3, device=cuda))
    graph.replay()
    assert result.cpu().shape == (0, 3)


@rows(fixed_shapes=True, differentiable=True)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_backward_does_not_wait_for_the_device(row, cuda):
    x = cloud(cuda, 20_000).requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        row.function(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


@rows(fixed_shapes=True, differentiable=True)
@sizes
def test_a_captured_backward_replays_with_the_bits_of_the_cpu(row, points, cuda):
    x = cloud(cuda, points)
    graph, result = captured(lambda x: gradient(row.function, x), x)
    x.normal_()
    graph.replay()
    assert_same_bits(result, gradient(row.function, x.cpu()))


FIRST_CALL = """
import torch, torch_reduce as tr
from concurrent.futures import ThreadPoolExecutor

def in_a_graph(x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = tr.mean(x)
    graph.replay()
    return result

def in_a_thread(x):
    return ThreadPoolExecutor().submit(tr.mean, x).result()

x = torch.randn(200_000, 3)
print("same:", torch.equal({call}(x.cuda()).cpu(), tr.mean(x)))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "variables"),
    [
        ("in_a_graph", {}),
        ("in_a_thread", {}),
        ("tr.mean", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}),
    ],
)
def test_the_first_call_of_a_process(call, variables, cuda):
    """That call also starts the core's own CUDA runtime."""
    assert "same: True" in python("-c", FIRST_CALL.format(call=call), **variables)


def test_no_leak(cuda):
    x = torch.randn(20_000, 3, device=cuda)
    tr.mean(x)
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    for _ in range(100_000):
        tr.mean(x)
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == before


def scratch_of(function):
    torch.cuda.reset_peak_memory_stats()
    result = function()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return scratch


@pytest.mark.parametrize("function", [tr.sum, tr.mean, tr.bounds])
def test_scratch_is_small_and_nothing_is_copied(function, cuda):
    x = torch.empty(60_000_000, 4, device=cuda).fill_(1)
    for view in (x, x[:, :3], x.view(4, -1).mT, x[::3, ::2]):
        assert scratch_of(lambda view=view: function(view)) < 2**21


def test_scratch_for_groups_is_a_few_words_a_row(cuda):
    count = 2_000_000
    x, index = torch.randn(count, 3, device=cuda), torch.randint(count, (count,), device=cuda)
    assert scratch_of(lambda: tr.scatter(x, index, count)) < 3 * 8 * count
    assert scratch_of(lambda: tr.voxelize(x, 1e-5)) < 5 * 8 * count


def test_runs_on_the_device_of_its_input(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    x = cloud("cpu", 50_000)
    result = tr.mean(x.to("cuda:1"))
    assert result.device.index == 1
    assert_same_bits(result, tr.mean(x))
