"""Microseconds for one call."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Inputs = Sequence[Tensor]
L2_MULTIPLE = 3
REPLAYS = 11


def size_in_bytes(tensors: Inputs) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def cold_copies(inputs: Inputs, most: int | None = None) -> list[Inputs]:
    """Enough copies that each has left the GPU's L2 cache before its next turn."""
    if not inputs[0].is_cuda:
        return [inputs]
    cache = torch.cuda.get_device_properties(inputs[0].device).L2_cache_size
    count = math.ceil(L2_MULTIPLE * cache / size_in_bytes(inputs))
    return [inputs] + [[t.clone() for t in inputs] for _ in range(min(count, most or count) - 1)]


def device_time(function: Callable[..., Any], copies: list[Inputs]) -> float:
    """The median over replays of one CUDA graph that calls `function` on every copy."""
    calls = copies * math.ceil(8 / len(copies))
    function(*copies[0])
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph() would also collect garbage and empty the cache, which takes far longer.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for inputs in calls:
            function(*inputs)
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return statistics.median(times) * 1e3 / len(calls)


def wall_time(function: Callable[..., Any], copies: list[Inputs], seconds: float = 0.3) -> float:
    """The median over batches of calls, each batch ending when the device is idle."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for call in range(calls):
            function(*copies[call % len(copies)])
        if copies[0][0].is_cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    batch(1)
    calls = max(1, int(seconds / REPLAYS / batch(2)))
    return statistics.median(batch(calls) for _ in range(REPLAYS)) * 1e6
