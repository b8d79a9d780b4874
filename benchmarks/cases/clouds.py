"""The steps of preprocessing: centering, neighbourhoods and voxels."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

import torch_reduce as tr
from benchmarks import peers
from benchmarks.cases.case import Case, Function, K, M, label, on, short
from benchmarks.cases.reductions import normal
from benchmarks.measure.timing import Inputs


def normalize_case(shape: tuple[int, ...], factor: float, peer: str) -> Case:
    others: dict[str, Function] = {"torch (wall)" if "wall" in peer else "torch": peers.normalize}
    if peer == "compile":
        others["compile"] = peers.compiled(peers.normalize)
    name = f"normalize {label(*shape)}"
    return Case(name, normal(*shape), lambda x: tr.normalize(x).points, others, [(factor, peer)])


def covariance_case(rows: int) -> Case:
    return Case(
        f"covariance {label(rows, 3)}",
        normal(rows, 3),
        lambda x: tr.covariance(x).cov,
        {"torch (wall)": lambda x: x.T.cov()},
        [(0.2, "torch (wall)")],
    )


def neighbourhood_cases(count: int, size: int) -> Iterator[Case]:
    def lists() -> Inputs:
        order = torch.randint(count, (count * size,))
        return [torch.randn(count, 3), order, torch.arange(count + 1) * size]

    def gathered(x: Tensor, order: Tensor, _: Tensor) -> Tensor:
        return peers.covariance(x[order.view(count, size)])

    def summed(x: Tensor, order: Tensor, _: Tensor) -> Tensor:
        return peers.covariance_by_sums(x[order.view(count, size)])

    name, target = f"covariance {label(count, size, 3)}", [(1.0, "compile")]
    others = {"torch": peers.covariance, "compile": peers.compiled(peers.covariance_by_sums)}
    yield Case(name, normal(count, size, 3), lambda x: tr.covariance(x).cov, others, target)
    yield Case(
        f"{name}, through order",
        lists,
        lambda x, order, ptr: tr.group_covariance(x, ptr=ptr, order=order).cov,
        {"torch": gathered, "compile": peers.compiled(summed)},
        target,
    )


def voxel_case(rows: int, size: float, factor: float) -> Case:
    return Case(
        f"voxel_downsample {short(rows)}",
        lambda: [torch.rand(rows, 3) * 100],
        lambda x: tr.voxel_downsample(x, size).points,
        {"unique (wall)": lambda x: peers.unique_downsample(x, size)},
        [(factor, "unique (wall)")],
        waits=True,
    )


def accumulator_case(rows: int, chunk: int, size: float) -> Case:
    def accumulated(points: Tensor) -> Tensor:
        accumulator = tr.VoxelAccumulator(size)
        for part in points.split(chunk):
            accumulator.update(part)
        return accumulator.result().points

    return Case(
        f"VoxelAccumulator {short(rows)} in chunks of {short(chunk)}",
        lambda: [torch.rand(rows, 3) * 100],
        accumulated,
        {"one call": lambda x: tr.voxel_downsample(x, size).points},
        [(3, "one call")],
    )


def cuda_cases() -> Iterator[Case]:
    yield Case(
        "center 32x1024x3",
        normal(32, 1024, 3),
        tr.center,
        {"torch (wall)": lambda x: x - x.mean(-2, keepdim=True)},
        [(0.7, "torch (wall)")],
    )
    yield normalize_case((32, 1024, 3), 0.4, "torch (wall)")
    yield normalize_case((10 * M, 3), 1, "compile")
    yield covariance_case(10 * M)
    yield from neighbourhood_cases(M, 16)
    yield voxel_case(120 * K, 1.4, 0.3)
    yield voxel_case(10 * M, 0.98, 0.35)
    dense = voxel_case(10 * M, 0.05, 0.35)
    yield replace(dense, name=f"{dense.name}, normal points", make=normal(10 * M, 3))


def cpu_cases() -> Iterator[Case]:
    yield on(2, normalize_case((1024, 3), 0.7, "torch"))
    case = voxel_case(M, 2.0, 0.5)
    if peers.is_installed("open3d"):
        case.peers["Open3D"] = peers.open3d_downsample(2.0)
    case.targets.append((1, "Open3D"))
    yield on(2, case)
    yield on(2, accumulator_case(10 * M, 100 * K, 0.98))
