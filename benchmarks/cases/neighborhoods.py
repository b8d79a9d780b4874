"""Nearest neighbours, normals and small eigenproblems, on real clouds and on awkward ones."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import torch_reduce as tr
from benchmarks import peers
from benchmarks.cases.case import Case, K, M, label, on, short
from benchmarks.data import point_clouds
from benchmarks.data.point_clouds import Cloud, uniform
from benchmarks.measure.neighborhoods import check_corner, check_distances, check_normals
from benchmarks.measure.timing import Inputs
from benchmarks.peers import searches

CUPY, CDIST = "CuPy (wall)", "cdist (wall)"
# A search takes a hundred times as long as a read of its points, so a warm cache hardly helps it.
# The hundreds of copies that would evict a small cloud would take seconds to time.
MOST_COPIES = 8

REAL_CLOUDS: dict[str, Cloud] = {
    "scan at 5 cm": point_clouds.downsampled_scan,
    "raw scan": point_clouds.raw_scan,
    "Kinect": point_clouds.kinect,
    "ISPRS": point_clouds.isprs,
    "survey 1M": partial(point_clouds.survey, 10),
    "survey 11M": partial(point_clouds.survey, 101),
}
CLOUDS: dict[str, Cloud] = (REAL_CLOUDS if point_clouds.FOLDER else {}) | {
    "uniform 200k": partial(uniform, 200 * K),
    "uniform 1M": partial(uniform, M),
}
# Brute force is a peer only on the small clouds, and the huge one has no peer.
SMALL = ["scan at 5 cm", "raw scan", "ISPRS"]
LARGE = ["Kinect", "survey 1M", "uniform 1M"]
HUGE = ["survey 11M"]


def available(*names: str) -> list[str]:
    return [name for name in names if name in CLOUDS]


def neighbors_case(name: str, cloud: Cloud, k: int) -> Case:
    def search(points: Tensor, queries: Tensor | None = None) -> tr.Neighbors:
        return tr.neighbors(points, k, queries)

    return Case(f"neighbors {name}, k={k}", lambda: [cloud()], search, {}, most_copies=MOST_COPIES)


def normals_case(name: str, cloud: Cloud, k: int) -> Case:
    ours = partial(tr.normals, k=k)
    return Case(f"normals {name}, k={k}", lambda: [cloud()], ours, {}, most_copies=MOST_COPIES)


def cuda_cloud_cases(name: str, k: int) -> Iterator[Case]:
    search = neighbors_case(name, CLOUDS[name], k)
    if name not in HUGE and peers.is_installed("cupy"):
        search.peers[CUPY] = searches.cupy_neighbors(k)
        search.targets.append((0.05, CUPY))
    if name in SMALL:
        search.peers[CDIST] = lambda points: searches.cdist_neighbors(points, k, points)
    yield replace(search, waits=name in HUGE, slow_peers=(CUPY, CDIST))
    yield replace(normals_case(name, CLOUDS[name], k), waits=name in HUGE)


def batch_case(clouds: int, rows: int, k: int) -> Case:
    case = neighbors_case(label(clouds, rows, 3), lambda: torch.rand(clouds, rows, 3), k)
    case.peers["cdist"] = lambda points: torch.cdist(points, points).topk(k, largest=False)
    case.targets.append((0.5, "cdist"))
    return case


def awkward_cases(rows: int, k: int) -> Iterator[Case]:
    def queries_moved_by(*offset: float) -> Callable[[], Inputs]:
        return lambda: [uniform(rows), uniform(rows) + torch.tensor(offset)]

    kinds: dict[str, Callable[[], Inputs]] = {
        "60% duplicates": lambda: [point_clouds.mostly_one_point(rows)],
        "one point 10^9 away": lambda: [point_clouds.with_far_point(rows)],
        "queries far along all axes": queries_moved_by(100, 100, 100),
        "queries far along one axis": queries_moved_by(100, 0, 0),
        "on a line": lambda: [point_clouds.line(rows)],
    }
    usual = neighbors_case(f"uniform {short(rows)}", partial(uniform, rows), k)
    for kind, make in kinds.items():
        name = f"neighbors {short(rows)}, {kind}, k={k}"
        yield replace(usual, name=name, make=make, targets=[(3, usual.name)])


def eigh_case(count: int) -> Case:
    def symmetric() -> Inputs:
        matrices = torch.randn(count, 3, 3)
        return [(matrices + matrices.mT).contiguous()]

    return Case(f"eigh {label(count, 3, 3)}", symmetric, tr.eigh, {})


def terrain_case(rows: int, k: int) -> Case:
    case = normals_case(f"terrain {short(rows)}", partial(point_clouds.terrain, rows), k)
    return replace(case, waits=True, check=partial(check_corner, k))


def cuda_cases() -> Iterator[Case]:
    for name in available(*SMALL, *LARGE, *HUGE):
        for k in (16, 32):
            yield from cuda_cloud_cases(name, k)
    yield batch_case(32, 1024, 20)
    yield from awkward_cases(M, 16)
    yield replace(eigh_case(10 * K), peers={"torch (wall)": torch.linalg.eigh})
    # For so many matrices torch.linalg.eigh would need hundreds of GB of scratch.
    yield replace(eigh_case(M), targets=[(3, "limit")])
    smaller = terrain_case(10 * M, 16)
    yield smaller
    yield replace(terrain_case(100 * M, 16), targets=[(12, smaller.name)])


def cpu_neighbors_case(name: str, k: int) -> Case:
    case = neighbors_case(name, CLOUDS[name], k)
    if peers.is_installed("scipy"):
        case.peers["SciPy"] = searches.scipy_neighbors(k)
    check = partial(check_distances, k, case.peers.get("SciPy"))
    return replace(case, targets=[(0.5, "SciPy")], check=check)


def cpu_normals_case(name: str, k: int) -> Case:
    case = normals_case(name, CLOUDS[name], k)
    if peers.is_installed("open3d"):
        case.peers["Open3D"] = searches.open3d_normals(k)
    check = partial(check_normals, k, case.peers.get("Open3D"))
    return replace(case, targets=[(0.5, "Open3D")], check=check)


def cpu_cases() -> Iterator[Case]:
    for name in available("scan at 5 cm", "Kinect", "uniform 200k"):
        for threads in (1, 2):
            yield on(threads, cpu_neighbors_case(name, 16))
            yield on(threads, cpu_normals_case(name, 30))
