"""Ordinary data and layouts that a reduction tuned on normal clouds would be slow on."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks import peers
from benchmarks.cases.case import Case, K, M, label, on, ops, short
from benchmarks.cases.reductions import cpu_segment_case, normal, weighted_mean_case
from benchmarks.data.features import FEATURES
from benchmarks.measure.timing import Inputs


def finite_rows_case(elements: int, columns: int) -> Case:
    return Case(
        f"mean {elements // columns}x{columns}, skip_nonfinite",
        normal(elements // columns, columns),
        lambda x: ops.mean(x, skip_nonfinite=True),
        {"torch": lambda x: peers.weighted_mean(x, x.isfinite().all(-1))},
    )


def one_column_case(rows: int, groups: int) -> Case:
    return Case(
        f"scatter sum {short(rows)}, {short(groups)} groups",
        lambda: [torch.randn(rows), torch.randint(groups, (rows,))],
        lambda x, index: ops.scatter(x, index, groups, "sum"),
        {"index_add_": lambda x, index: peers.index_add_sum(x, index, groups)},
        [(2.5, "index_add_")],
    )


def short_groups_cases(rows: int, columns: int, groups: int) -> Iterator[Case]:
    usual = on(2, cpu_segment_case(rows, columns, groups))
    yield usual
    for name in ("softmax", "Gaussian kernel"):

        def make(name: str = name) -> Inputs:
            x, *lists = usual.make()
            return [FEATURES[name](x), *lists]

        variant_name = usual.name.replace(" groups", f" groups, {name}")
        yield replace(usual, name=variant_name, make=make, targets=[(2, usual.name)])


def kept_rows_cases(*shape: int) -> Iterator[Case]:
    yield Case(
        f"masked mean {label(*shape)}",
        lambda: [torch.randn(shape), torch.rand(shape[:-1]) < 0.8],
        lambda x, mask: ops.mean(x, None, mask),
        {"torch": peers.weighted_mean},
        [(1.25, "torch")],
    )
    yield weighted_mean_case(*shape)


def cpu_cases() -> Iterator[Case]:
    narrow = on(2, finite_rows_case(2**22, 256))
    yield narrow
    yield on(2, replace(finite_rows_case(2**22, 65536), targets=[(3, narrow.name)]))
    for groups in (K, 16 * K, 256 * K):
        yield on(2, one_column_case(M, groups))
    yield from short_groups_cases(200 * K, 64, 50 * K)
    for shape in [(32, 1024, 64), (8192, 32, 4)]:
        yield from (on(2, case) for case in kept_rows_cases(*shape))
    sliced = Case(
        "sum 256x257[:, 1:]",
        normal(256, 257),
        lambda x: ops.sum(x[:, 1:]),
        {"torch": lambda x: x[:, 1:].sum()},
        [(2, "torch")],
    )
    yield on(2, sliced)
