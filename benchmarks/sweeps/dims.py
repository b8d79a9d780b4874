"""The sweep's points for `dim`: the layouts that models reduce, small and large, in each type."""

import functools
import math
from collections.abc import Iterator

import torch

from benchmarks.cases.case import ops
from benchmarks.sweeps import Point

Layout = tuple[tuple[int, ...], tuple[int, ...]]

FIRST = [(2, 2**22), (8, 10**6), (32, 1000), (64, 2**18), (256, 50257), (512, 512), (1024, 4096)]
FIRST += [(4096, 768), (8192, 4096), (16384, 1001), (65536, 64), (65536, 1024), (10**6, 10)]
FIRST += [(10**6, 128), (2**22, 16)]
MIDDLE = [(2, 2**20, 8), (8, 4096, 1024), (16, 8192, 128), (32, 197, 768), (32, 2048, 131)]
MIDDLE += [(32, 64, 3136), (64, 3, 50176), (128, 128, 128), (4096, 16, 256), (10**5, 20, 64)]
LAST = [(2, 2**24), (16, 10**6), (64, 1000), (128, 65536), (1024, 50257), (1024, 1024)]
LAST += [(4096, 4096), (4096, 16384), (8192, 768), (65536, 197), (65536, 512), (2**18, 49)]
LAST += [(2**18, 128), (10**6, 3), (10**6, 16), (10**6, 64), (2**23, 2)]
LAYOUTS: list[Layout] = [
    *((shape, (0,)) for shape in FIRST),
    *((shape, (1,)) for shape in MIDDLE),
    *((shape, (1,)) for shape in LAST),
    *(((n, c, side, side), (0, 2, 3)) for n, c, side in [(8, 16, 32), (64, 3, 224), (64, 64, 56)]),
    *(((n, c, side, side), (0, 2, 3)) for n, c, side in [(128, 256, 14), (128, 2048, 7)]),
    ((32, 128, 1024), (0, 2)),
    ((32, 1024, 3), (0, 2)),
    ((1024, 1024, 3), (0, 2)),
    ((16, 12, 512, 64), (0, 2)),
    ((32, 1024, 32, 16), (1, 3)),
    ((2048, 56, 2, 56, 2), (2, 4)),
    ((32, 28, 2, 28, 2, 256), (2, 4)),
    ((16, 32, 16, 32, 64), (0, 2, 4)),
]
# The layouts for the less common dtypes, and for results of another dtype than the input's.
FEWER: list[Layout] = [
    ((6, 2**21), (0,)),
    ((4096, 768), (0,)),
    ((65536, 512), (0,)),
    ((32, 197, 768), (1,)),
    ((10**6, 16), (1,)),
    ((8192, 768), (1,)),
    ((256, 50257), (1,)),
    ((64, 64, 56, 56), (0, 2, 3)),
]
REDUCTIONS: list[tuple[str, torch.dtype, torch.dtype | None, list[Layout]]] = [
    ("mean", torch.float32, None, LAYOUTS),
    ("sum", torch.bfloat16, None, LAYOUTS),
    ("sum", torch.float16, torch.float32, FEWER),
    ("mean", torch.float64, None, FEWER),
    ("sum", torch.int64, None, FEWER),
    ("sum", torch.bool, None, FEWER),
]


def dim_points(most: int) -> Iterator[Point]:
    for reduce, dtype, result, layouts in REDUCTIONS:
        for shape, dim in layouts:
            if math.prod(shape) > most:
                continue
            types = f"{dtype}{f' to {result}' if result else ''}".replace("torch.", "")
            ours, theirs = (
                functools.partial(getattr(library, reduce), dim=dim, dtype=result)
                for library in (ops, torch)
            )
            name = f"{reduce} {'x'.join(map(str, shape))} {types}, dim {list(dim)}"
            yield name, [torch.randn(shape).to(dtype)], ours, theirs
