"""The choice of CUDA route, which needs no GPU, and each route when it is forced."""

import hostile
import jobs
import numpy as np
import oracle
import pytest
import random_cases
import torch
from jobs import Job
from oracle import assert_same_bits

import torch_reduce as tr

CARDS = {
    name: {
        "runs_hopper_code": int(name == "H100"),
        "multiprocessors_for_clusters": count,
        "multiprocessors": count,
        "shared_bytes_per_sm": kib << 10,
        "reserved_bytes_per_block": reserved,
    }
    for name, count, kib, reserved in [
        ("H100", 132, 228, 1024),
        ("RTX 4090", 128, 100, 1024),
        ("T4", 40, 64, 0),
        ("Orin Nano", 8, 164, 1024),
    ]
}


def cloud(*shape, dtype=torch.float32):
    """A tensor that planning never reads, so its pages take no memory."""
    return torch.empty(shape, dtype=dtype)


def ragged(rows, columns, groups, **options):
    return Job(cloud(rows, columns), "segments", groups, cloud(groups + 1).int(), **options)


def indexed(rows, columns, groups, **options):
    return Job(cloud(rows, columns), "index", groups, cloud(rows, dtype=torch.int32), **options)


WEIGHTED = {"weights": cloud(1, 10**6), "divide_by": "weight"}
CENTERING = {"epilogue": "centering", "divide_by": "count", "results": ("result", "precise_result")}
MAXIMUM = {"combine": "extremes", "results": ("maximum",)}
# Each job with its expected routes: one string for all cards, or a list in the order of CARDS.
PLANS = {
    "small cloud": (Job(cloud(1, 1024, 3)), "strided teams"),
    "lone cloud": (Job(cloud(1, 16_384, 3)), ["clusters", *["strided teams"] * 2, "strips"]),
    "medium cloud": (Job(cloud(1, 16_385, 3)), "strips"),
    "many medium clouds": (Job(cloud(32, 16_384, 3)), ["strips"] * 2 + ["packed blocks"] * 2),
    "medium float64": (Job(cloud(1, 10**6, 3, dtype=torch.float64)), "packed blocks"),
    "medium, other result type": (Job(cloud(1, 10**6, 3), dtype=torch.float64), "packed blocks"),
    "medium maximum": (Job(cloud(1, 10**6, 3), **MAXIMUM), "packed blocks"),
    "long cloud": (Job(cloud(1, 2**24 // 3, 3)), "packed blocks"),
    "flat": (Job(cloud(1, 2**25, 1)), "strips"),
    "longer and flat": (Job(cloud(1, 2**25 + 1, 1)), "packed blocks"),
    "small features": (Job(cloud(1, 1000, 1000)), "strided teams"),
    "features": (Job(cloud(1, 4096, 768)), "axes"),
    "many rows of features": (Job(cloud(1, 2**15 + 1, 768)), "blocks"),
    "few rows of features": (Job(cloud(1, 16, 10**6)), "quad teams"),
    "last dimension": (Job(cloud(8192, 768, 1)), "strided teams"),
    "last dimension, half": (Job(cloud(8192, 768, 1, dtype=torch.float16)), "axes"),
    "last dimension, float64": (
        Job(cloud(128, 16_384, 1, dtype=torch.float64)),
        ["axes"] * 2 + ["strided teams"] * 2,
    ),
    "long last dimension": (Job(cloud(1024, 50_257, 1)), "axes"),
    "features, float64 result": (Job(cloud(1, 8192, 768), dtype=torch.float64), "blocks"),
    "large gaps": (Job(cloud(1, 10**7, 12)[..., :3]), "blocks"),
    "weighted": (Job(cloud(1, 10**6, 3), **WEIGHTED), "blocks"),
    "weighted and finite": (Job(cloud(1, 10**6, 3), skip_nonfinite=True, **WEIGHTED), "mark rows"),
    "finite points": (Job(cloud(1, 100, 16), skip_nonfinite=True), "teams"),
    "finite features": (Job(cloud(1, 100, 17), skip_nonfinite=True), "mark rows"),
    "short states": (Job(cloud(1, 5, 3), results=("states",)), "packed blocks"),
    "offsets past 32 bits": (Job(cloud(1, 1, 3).expand(2**19, 4096, 3), **MAXIMUM), "teams"),
    "small float64": (Job(cloud(1, 10**5, 3, dtype=torch.float64)), "axes"),
    "triangles in a plane": (Job(cloud(10**6, 3, 2)), "axes"),
    "no columns": (Job(cloud(2, 5, 0), list=cloud(2).int()), "check lists"),
    "few ragged rows": (ragged(1000, 3, 10), "strided teams"),
    "ragged points": (ragged(10**6, 3, 1000), "strided teams, packed blocks"),
    "ragged features": (ragged(10**5, 128, 1000), "quad teams, blocks"),
    "ragged gather": (ragged(9, 3, 10, gather=cloud(10**5).int()), "teams, blocks"),
    "messages": (ragged(9, 12, 10, gather=cloud(10**5).int()), "gathered teams, blocks"),
    "weighted features": (ragged(999, 4, 10, weights=cloud(999)), "gathered teams"),
    "float64 weights": (ragged(999, 4, 10, weights=cloud(999).double()), "teams"),
    "gathered maxima": (ragged(9, 8, 10, gather=cloud(999).int(), **MAXIMUM), "extreme teams"),
    "few groups": (indexed(10**6, 3, 16), "scatter bins"),
    "some groups": (
        indexed(10**6, 3, 60),
        ["scatter bins", *["scatter digits"] * 2, "scatter bins"],
    ),
    "many groups": (indexed(10**6, 3, 10**4), "scatter digits"),
    "groups of one row": (indexed(10**6, 3, 10**6), "sort"),
    "features of one row": (indexed(10**6, 16, 10**6), "lone rows"),
    "many maxima": (indexed(10**6, 7, 10**4, **MAXIMUM), "scatter extremes"),
    "maxima of features": (indexed(10**6, 8, 10**4, **MAXIMUM), "sort"),
    "weighted groups": (indexed(10**6, 3, 16, weights=cloud(10**6)), "sort"),
    "labels": (indexed(10**6, 1, 16, combine="mode"), "modes"),
    "neighbourhoods": (Job(cloud(10**6, 16, 3), epilogue="covariance"), "covariance teams"),
    "wide neighbourhoods": (Job(cloud(10**3, 16, 4), epilogue="covariance"), "strided teams"),
    "ragged moments": (
        ragged(10**6, 3, 10**5, epilogue="covariance"),
        "covariance teams, packed blocks",
    ),
    "moments of an index": (indexed(10**6, 3, 16, epilogue="covariance"), "sort"),
    "clouds to center": (Job(cloud(32, 16_384, 3), epilogue="centering"), "centering teams"),
    "many points to center": (Job(cloud(10**6, 32, 3), **CENTERING), "centering teams"),
    "a scan to center": (Job(cloud(1, 10**5, 3), **CENTERING), "strips"),
    "a large scan to center": (Job(cloud(1, 10**6, 3), **CENTERING), "packed blocks"),
    "a long cloud to center": (Job(cloud(1, 16_385, 3), epilogue="centering"), "strips"),
}


@pytest.mark.parametrize("name", PLANS)
def test_plans(name):
    job, expected = PLANS[name]
    actual = [", ".join(job.plan(card)) for card in CARDS.values()]
    assert actual == (expected if isinstance(expected, list) else [expected] * len(CARDS))


@pytest.mark.parametrize("card", CARDS)
def test_every_route_is_chosen_somewhere_and_is_forced_only_where_it_can_be(card):
    def chosen(job, forced=None):
        return set(job.plan(CARDS[card], forced))

    missing = set(jobs.ROUTES).difference(*(chosen(job) for job, _ in PLANS.values()))
    assert missing == (set() if card == "H100" else {"clusters"})
    for route in [
        "teams",
        "strided teams",
        "quad teams",
        "strips",
        "axes",
        "blocks",
        "packed blocks",
    ]:
        assert chosen(Job(cloud(1, 100, 4)), route) == {route}
        assert chosen(PLANS["weighted"][0], route) == {"blocks"}


@pytest.mark.parametrize("route", jobs.ROUTES[1:])
@pytest.mark.parametrize("speed", jobs.FLOAT64_SPEEDS)
def test_random_cases_on_a_forced_route(route, speed, cuda):
    if route not in jobs.routes_of_this_card():
        pytest.skip("this card or build has no clusters")
    with jobs.routes(route) as taken, jobs.float64_speed(speed):
        for name in ("sum", "mean", "dims", "bounds", "segment", "scatter"):
            for seed in range(40):
                random_cases.check(name, seed, 5000, [cuda])
        for name, seeds in [("messages", 20), ("covariance", 8), ("centering", 8), ("modes", 2)]:
            for seed in range(seeds):
                random_cases.check(name, seed, 5000, [cuda])
    assert route in taken


# Both sides of each vector, warp, team, tile and block size, and of each switch between routes.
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
    ("mean", lambda n: [torch.randn(n, 3)], [16_385, 2**24 // 9 + 1]),
    ("mean", lambda n: [torch.randn(n)], [2**25 + 1]),
    ("mean", lambda n: [torch.randn(n, 256)], [2**12]),
    ("mean", lambda n: [torch.randn(n, dtype=torch.float64)], [2**20]),
    ("mean", lambda n: [torch.randn(n, 3), None, torch.rand(n) < 0.5], [16_385]),
    ("mean", lambda n: [torch.randn(9, n), None, None, None, True], [17]),
    ("mean", lambda n: [torch.randn(1, 5, n), torch.tensor([2])], [1]),
    ("segment", lambda n: [torch.randn(n, 256), halves(n)], [2**12, 2**13]),
    ("segment", lambda n: messages(n, "sum"), [4]),
    ("segment", lambda n: messages(n, "max"), [8]),
    ("scatter", lambda n: [torch.randn(n, 3), torch.randint(999, (n,)), 999], [2**17]),
    ("scatter", lambda n: [torch.randn(5000, n), torch.randint(999, (5000,)), 999, "max"], [8]),
    ("scatter", lambda n: [torch.randn(99, n), torch.randint(1, (99,)), 1], [1]),
]


def test_both_sides_of_each_switch_between_routes(device):
    met = set()
    for name, make, switches in SWITCHES:
        for switch in switches:
            sides = []
            for arguments in [make(switch - 1), make(switch)]:
                on_device = [a.to(device) if torch.is_tensor(a) else a for a in arguments]
                with jobs.routes() as taken:
                    actual = getattr(tr, name)(*on_device)
                assert_same_bits(actual, getattr(oracle, name)(*arguments), (name, switch))
                sides.append(taken)
            assert device == "cpu" or sides[0] != sides[1], f"{name} does not switch at {switch}"
            met |= sides[0] | sides[1]
    # The oracle is too slow for lone rows, which test_large_groups.py covers. The other three
    # routes serve one operator each, and that operator's tests cover both sides of the switch.
    elsewhere = {"lone rows", "modes", "covariance teams", "centering teams"}
    assert met == (jobs.routes_of_this_card() - elsewhere if device == "cuda" else set())


def test_a_stream_with_too_few_multiprocessors_takes_no_cluster():
    share = CARDS["H100"] | {"multiprocessors_for_clusters": 8}
    for forced in (None, "clusters"):
        assert "clusters" not in Job(cloud(1, 4096, 3)).plan(share, forced)
