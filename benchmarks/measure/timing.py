"""Measures the time of one call in microseconds, and its peak memory in bytes."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Inputs = Sequence[Tensor]
L2_MULTIPLE = 3
REPLAYS = 11
SLOW_SECONDS = 0.5


def size_in_bytes(tensors: Inputs) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def cold_copies(inputs: Inputs, most: int | None = None) -> list[Inputs]:
    """Enough copies that each has left the GPU's L2 cache before its next turn."""
    if not inputs[0].is_cuda:
        return [inputs]
    cache = torch.cuda.get_device_properties(inputs[0].device).L2_cache_size
    count = math.ceil(L2_MULTIPLE * cache / size_in_bytes(inputs))
    return [inputs] + [
        [t.detach().clone().requires_grad_(t.requires_grad) for t in inputs]
        for _ in range(min(count, most or count) - 1)
    ]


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


def seconds_per_call(function: Callable[..., Any], calls: list[Inputs]) -> float:
    """The mean over one batch of calls, which ends when the device is idle."""
    start = time.perf_counter()
    for inputs in calls:
        function(*inputs)
    if calls[0][0].is_cuda:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / len(calls)


def wall_times(
    functions: Mapping[str, Callable[..., Any]], copies: list[Inputs], seconds: float = 0.3
) -> dict[str, float]:
    """The median over batches of calls, each batch ending when the device is idle.

    The functions take turns, so that a drift in the machine's speed affects them alike.
    """
    inputs = itertools.cycle(copies)

    def batch(name: str, calls: int) -> float:
        return seconds_per_call(functions[name], list(itertools.islice(inputs, calls)))

    for name in functions:
        batch(name, 1)
    calls = {name: max(1, int(seconds / REPLAYS / batch(name, 2))) for name in functions}
    rounds = [{name: batch(name, calls[name]) for name in functions} for _ in range(REPLAYS)]
    return {name: statistics.median(times[name] for times in rounds) * 1e6 for name in functions}


def wall_time(function: Callable[..., Any], copies: list[Inputs], seconds: float = 0.3) -> float:
    return wall_times({"": function}, copies, seconds)[""]


def slow_wall_time(function: Callable[..., Any], inputs: Inputs) -> float:
    """The median of single calls after a warm-up. They stop once they have taken SLOW_SECONDS."""
    seconds_per_call(function, [inputs])
    times: list[float] = []
    while len(times) < REPLAYS and sum(times) < SLOW_SECONDS:
        times.append(seconds_per_call(function, [inputs]))
    return statistics.median(times) * 1e6


def peak_memory(function: Callable[..., Any], inputs: Inputs) -> int:
    """The most GPU memory that a call holds at once, counting its results but not its inputs."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    function(*inputs)
    return torch.cuda.max_memory_allocated() - before
