"""The choice of CUDA path, which needs no GPU, and each path when it is forced."""

import hostile
import jobs
import numpy as np
import oracle
import pytest
import random_cases
import torch
from jobs import CARDS, Job
from oracle import assert_same_bits

import torch_reduce as tr


def cloud(*shape, dtype=torch.float32):
    """A tensor that planning never reads, so its pages take no memory."""
    return torch.empty(shape, dtype=dtype)


def ragged(rows, columns, groups, **options):
    return Job(cloud(rows, columns), "segments", groups, cloud(groups + 1).int(), **options)


def indexed(rows, columns, groups, **options):
    return Job(cloud(rows, columns), "index", groups, cloud(rows, dtype=torch.int32), **options)


WEIGHTED = {"weights": cloud(1, 10**6), "divide_by": "weight"}
CENTERING = {"epilogue": "centering", "divide_by": "count", "results": ("result", "precise_result")}
IN_GRAPH = {"has_meeting": 0}
MAXIMUM = {"combine": "extremes", "results": ("maximum",)}
# Each job with its expected paths: one string for all cards, or a list in the order of CARDS.
PLANS = {
    "small cloud": (Job(cloud(1, 1024, 3)), "segmented/strided/block"),
    "lone cloud": (
        Job(cloud(1, 16_384, 3)),
        [
            "segmented/strided/cluster",
            "segmented/strided/block",
            "segmented/strided/block",
            "segmented/strided/grid",
        ],
    ),
    "medium cloud": (Job(cloud(1, 16_385, 3)), "segmented/strided/grid"),
    "many medium clouds": (
        Job(cloud(32, 16_384, 3)),
        [
            "segmented/strided/grid",
            "segmented/strided/grid",
            "fixed point/packed",
            "fixed point/packed",
        ],
    ),
    "medium float64": (Job(cloud(1, 10**6, 3, dtype=torch.float64)), "fixed point/packed"),
    "medium, other result type": (
        Job(cloud(1, 10**6, 3), dtype=torch.float64),
        "fixed point/packed",
    ),
    "medium maximum": (Job(cloud(1, 10**6, 3), **MAXIMUM), "fixed point/packed"),
    "long cloud": (Job(cloud(1, 2**24 // 3, 3)), "fixed point/packed"),
    "flat": (Job(cloud(1, 2**25, 1)), "segmented/strided/grid"),
    "longer and flat": (Job(cloud(1, 2**25 + 1, 1)), "fixed point/packed"),
    "small features": (
        Job(cloud(1, 1000, 1000)),
        [
            "segmented/strided/block",
            "segmented/strided/block",
            "segmented/strided/warp",
            "segmented/strided/warp",
        ],
    ),
    "features": (
        Job(cloud(1, 4096, 768)),
        [
            "segmented/nd vec4/grid",
            "segmented/nd vec4/grid",
            "segmented/nd vec4/grid",
            "segmented/nd vec4/block",
        ],
    ),
    "many rows of features": (Job(cloud(1, 2**15 + 1, 768)), "fixed point/general"),
    "few rows of features": (Job(cloud(1, 16, 10**6)), "segmented/strided vec4/warp"),
    "last dimension": (Job(cloud(8192, 768, 1)), "segmented/strided/warp"),
    "last dimension, half": (
        Job(cloud(8192, 768, 1, dtype=torch.float16)),
        "segmented/nd rows/warp",
    ),
    "last dimension, float64": (
        Job(cloud(128, 16_384, 1, dtype=torch.float64)),
        [
            "segmented/nd rows/block",
            "segmented/nd rows/block",
            "segmented/strided/block",
            "segmented/strided/block",
        ],
    ),
    "long last dimension": (Job(cloud(1024, 50_257, 1)), "segmented/nd rows/block"),
    "features, float64 result": (
        Job(cloud(1, 8192, 768), dtype=torch.float64),
        "fixed point/general",
    ),
    "large gaps": (Job(cloud(1, 10**7, 12)[..., :3]), "fixed point/points"),
    "weighted": (Job(cloud(1, 10**6, 3), **WEIGHTED), "fixed point/weighted"),
    "weighted and finite": (Job(cloud(1, 10**6, 3), skip_nonfinite=True, **WEIGHTED), "mark rows"),
    "finite points": (Job(cloud(1, 100, 16), skip_nonfinite=True), "segmented/general/warp"),
    "finite features": (Job(cloud(1, 100, 17), skip_nonfinite=True), "mark rows"),
    "short states": (Job(cloud(1, 5, 3), results=("states",)), "fixed point/packed"),
    "offsets past 32 bits": (
        Job(cloud(1, 1, 3).expand(2**19, 4096, 3), **MAXIMUM),
        "segmented/general/warp",
    ),
    "small float64": (Job(cloud(1, 10**5, 3, dtype=torch.float64)), "segmented/nd scalar/grid"),
    "triangles in a plane": (Job(cloud(10**6, 3, 2)), "segmented/nd vec2/warp"),
    "odd features": (
        Job(cloud(1, 4096, 767)),
        [
            "segmented/nd scalar/grid",
            "segmented/nd scalar/grid",
            "segmented/nd scalar/grid",
            "segmented/nd scalar/block",
        ],
    ),
    "integers": (
        Job(cloud(1, 4096, 768, dtype=torch.int32), dtype=torch.float32),
        "segmented/nd general/grid",
    ),
    "few weighted points": (
        Job(cloud(1, 100, 3), weights=cloud(1, 100), divide_by="weight"),
        "segmented/weighted/warp",
    ),
    "products": (
        Job(cloud(1, 10**6, 3), term="outer", center=cloud(1, 3).double()),
        [
            "fixed point/general",
            "fixed point/centered points",
            "fixed point/centered points",
            "fixed point/centered points",
        ],
    ),
    "no columns": (Job(cloud(2, 5, 0), list=cloud(2).int()), "check lists"),
    "few ragged rows": (ragged(1000, 3, 10), "segmented/strided/warp"),
    "ragged points": (ragged(10**6, 3, 1000), "segmented/strided/warp, fixed point/packed"),
    "ragged features": (
        ragged(10**5, 128, 1000),
        "segmented/strided vec4/warp, fixed point/general",
    ),
    "ragged gather": (
        ragged(9, 3, 10, gather=cloud(10**5).int()),
        "segmented/general/block, fixed point/points",
    ),
    "messages": (
        ragged(9, 12, 10, gather=cloud(10**5).int()),
        "segmented/gathered/warp, fixed point/general",
    ),
    "weighted features": (ragged(999, 4, 10, weights=cloud(999)), "segmented/gathered/warp"),
    "float64 weights": (ragged(999, 4, 10, weights=cloud(999).double()), "segmented/general/warp"),
    "gathered maxima": (
        ragged(9, 8, 10, gather=cloud(999).int(), **MAXIMUM),
        "segmented extremes/warp",
    ),
    "few groups": (indexed(10**6, 3, 16), "shared scatter"),
    "some groups": (
        indexed(10**6, 3, 60),
        ["shared scatter", "atomic scatter", "atomic scatter", "shared scatter"],
    ),
    "many groups": (indexed(10**6, 3, 10**4), "atomic scatter"),
    "groups of one value": (indexed(10**6, 1, 10**6), "atomic scatter"),
    "groups of one row": (indexed(10**6, 3, 10**6), "sort"),
    "points in many empty groups": (indexed(10**6, 3, 4 * 10**6), "atomic scatter"),
    "features of one row": (indexed(10**6, 16, 10**6), "lone rows"),
    "features in many groups": (indexed(10**6, 9, 10**4), "sort"),
    "features in some groups": (indexed(10**6, 32, 1000), "atomic scatter"),
    "features in mostly empty groups": (indexed(10**5, 128, 10**6), "atomic scatter"),
    "a few features": (indexed(1000, 128, 500), "atomic scatter"),
    "many maxima": (indexed(10**6, 16, 10**4, **MAXIMUM), "atomic scatter"),
    "maxima of features": (indexed(10**6, 17, 10**4, **MAXIMUM), "sort"),
    "weighted groups": (indexed(10**6, 3, 16, weights=cloud(10**6)), "atomic scatter"),
    "states of groups": (indexed(10**6, 3, 1000, results=("states",)), "sort"),
    "labels": (indexed(10**6, 1, 16, combine="mode"), "mode"),
    "neighbourhoods": (Job(cloud(10**6, 16, 3), epilogue="covariance"), "covariance/warp"),
    "wide neighbourhoods": (
        Job(cloud(10**3, 16, 4), epilogue="covariance"),
        "segmented/strided/warp",
    ),
    "ragged moments": (
        ragged(10**6, 3, 10**5, epilogue="covariance"),
        "covariance/warp, fixed point/packed",
    ),
    "moments of an index": (indexed(10**6, 3, 16, epilogue="covariance"), "sort"),
    "clouds to center": (Job(cloud(32, 16_384, 3), epilogue="centering"), "center/block"),
    "many points to center": (Job(cloud(10**6, 32, 3), **CENTERING), "center/warp"),
    "a scan to center": (Job(cloud(1, 10**5, 3), **CENTERING), "segmented/strided/grid"),
    "a large scan to center": (Job(cloud(1, 10**6, 3), **CENTERING), "fixed point/packed"),
    "a long cloud to center": (
        Job(cloud(1, 16_385, 3), epilogue="centering"),
        "segmented/strided/grid",
    ),
}


@pytest.mark.parametrize("name", PLANS)
def test_plans(name):
    """These are the paths in a graph, where no stream has a meeting."""
    job, expected = PLANS[name]
    actual = [", ".join(job.plan(card | IN_GRAPH)) for card in CARDS.values()]
    assert actual == (expected if isinstance(expected, list) else [expected] * len(CARDS))


def test_a_meeting_replaces_two_launches_on_medium_packed_sums():
    card = CARDS["H100"]
    changed = {
        name for name, (job, _) in PLANS.items() if job.plan(card) != job.plan(card | IN_GRAPH)
    }
    assert changed == {
        *("medium cloud", "many medium clouds", "medium, other result type", "short states"),
        *("small float64", "a scan to center", "a large scan to center", "a long cloud to center"),
    }
    assert all(PLANS[name][0].plan(card) == ["fixed point/packed/meeting"] for name in changed)


@pytest.mark.parametrize("card", CARDS)
def test_each_path_is_forced_where_it_can_be_and_nowhere_else(card):
    points, segments = Job(cloud(1, 100, 4)), ragged(999, 8, 10, weights=cloud(999))
    products = Job(cloud(1, 100, 3), term="outer", center=cloud(1, 3, dtype=torch.float64))
    candidates = [points, segments, products, Job(cloud(4, 100, 1))]
    candidates += [Job(cloud(1, 100, 3), weights=cloud(1, 100)), *(j for j, _ in PLANS.values())]
    missing = {
        path
        for path in jobs.PATHS
        if not any(path in j.plan(CARDS[card], path) for j in candidates)
    }
    assert missing == (set() if card == "H100" else {"segmented/strided/cluster"})
    for path in jobs.SEGMENTED_PATHS:
        assert PLANS["weighted"][0].plan(CARDS[card], path)[0].startswith("fixed point/")


def test_every_route_loader_and_scope_is_chosen_somewhere():
    chosen = {path for job, _ in PLANS.values() for c in CARDS.values() for path in job.plan(c)}
    parts = {part for path in chosen for part in path.split("/")}
    assert parts | {None} == {*jobs.ROUTES, *jobs.LOADERS, *jobs.SCOPES}


@pytest.mark.parametrize("path", jobs.PATHS[1:])
def test_random_cases_on_a_forced_path(path, cuda):
    if path not in jobs.paths_of_this_card():
        pytest.skip("this card or build has no clusters")
    seeds = dict.fromkeys(("sum", "mean", "dims", "bounds", "segment", "scatter"), 40)
    seeds |= {"messages": 20, "covariance": 8, "centering": 8, "modes": 2}
    with jobs.paths(path) as taken:
        for name, count in seeds.items():
            for seed in range(count):
                with jobs.float64_speed(jobs.FLOAT64_SPEEDS[seed % 2]):
                    random_cases.check(name, seed, 5000, [cuda])
    assert path in taken


# Both sides of each vector, warp, tile and block size, and of each switch between routes.
EDGES = [8, 32, 96, 128, 256, 384, 512, 1024, 1536, 2048, 4096, 6144, 12288, 16384, 32768, 65536]
SIZES = sorted({0, 1, 2, 101, *(edge + step for edge in EDGES for step in (-1, 0, 1))})


@pytest.mark.parametrize("dtype", oracle.FLOATS)
@pytest.mark.parametrize("result", [None, torch.float64])
def test_sizes_around_every_boundary(dtype, result, device):
    """Only results of the input's type take the tuned kernels, and float64 shows more bits."""
    points = hostile.values(np.random.default_rng(0), "normal", (SIZES[-1], 3), dtype)
    for size in SIZES:
        x, flat = points[:size], points.flatten()[1 : 1 + size]
        assert_same_bits(tr.mean(x.to(device), dtype=result), oracle.mean(x, dtype=result), size)
        assert_same_bits(tr.sum(flat.to(device), result), oracle.total(flat, result), size)


def messages(columns, reduce):
    return [torch.randn(9, columns), halves(50), reduce, torch.randint(9, (50,))]


def halves(rows):
    return torch.tensor([0, rows // 2, rows])


# Each entry holds an operator, a function that makes its arguments for a size, and the sizes at
# which the operator switches to another route.
SWITCHES = [
    ("mean", lambda n: [torch.randn(n, 3)], [16_385, 2**24 // 12 + 1, 2**24 // 9 + 1]),
    ("mean", lambda n: [torch.randn(n)], [2**25 + 1]),
    ("mean", lambda n: [torch.randn(n, 256)], [2**12]),
    ("mean", lambda n: [torch.randn(n, dtype=torch.float64)], [2**21 + 1]),
    ("mean", lambda n: [torch.randn(n, 3), None, torch.rand(n) < 0.5], [16_385]),
    ("mean", lambda n: [torch.randn(9, n), None, None, None, True], [17]),
    ("mean", lambda n: [torch.randn(1, 5, n), torch.tensor([2])], [1]),
    ("segment", lambda n: [torch.randn(n, 256), halves(n)], [2**12, 2**13]),
    ("segment", lambda n: messages(n, "sum"), [4]),
    ("segment", lambda n: messages(n, "max"), [8]),
    ("scatter", lambda n: [torch.randn(n, 64), torch.randint(999, (n,)), 999], [2**12 + 1]),
    ("scatter", lambda n: [torch.randn(2**15, n), torch.randint(3000, (2**15,)), 3000], [9]),
    ("scatter", lambda n: [torch.randn(99, n), torch.randint(1, (99,)), 1], [1]),
]


def test_both_sides_of_each_switch_between_routes(device):
    met = set()
    for name, make, switches in SWITCHES:
        for switch in switches:
            sides = []
            for arguments in [make(switch - 1), make(switch)]:
                on_device = [a.to(device) if torch.is_tensor(a) else a for a in arguments]
                with jobs.paths() as taken:
                    actual = getattr(tr, name)(*on_device)
                assert_same_bits(actual, getattr(oracle, name)(*arguments), (name, switch))
                sides.append(taken)
            assert device == "cpu" or sides[0] != sides[1], f"{name} does not switch at {switch}"
            met |= sides[0] | sides[1]
    # The oracle is too slow for lone rows, which test_large_groups.py covers. The other three
    # routes serve one operator each, and that operator's tests cover both sides of the switch.
    elsewhere = {None, "lone rows", "mode", "covariance", "center"}
    routes = {path.split("/")[0] for path in met}
    assert routes == (set(jobs.ROUTES) - elsewhere if device == "cuda" else set())


def test_a_stream_with_too_few_multiprocessors_takes_no_cluster():
    share = CARDS["H100"] | {"multiprocessors_for_clusters": 8}
    for forced in (None, "segmented/strided/cluster"):
        assert Job(cloud(1, 4096, 3)).plan(share, forced) == ["segmented/strided/block"]
