"""neighbors: the exact search, its tie rule and its derivatives."""

import math

import neighborhood_oracle
import pytest
import torch
from awkward_clouds import CLOUDS, awkward_cloud
from oracle import assert_same_bits
from torch.testing import assert_close

import torch_reduce as tr

INF = math.inf


def assert_brute_force(device, points, k, **options):
    moved = {key: v.to(device) if torch.is_tensor(v) else v for key, v in options.items()}
    expected = neighborhood_oracle.neighbors(points, k, **options)
    assert_same_bits(tr.neighbors(points.to(device), k, **moved), expected, f"k = {k}")


def test_the_smaller_of_two_equally_far_points_comes_first(device):
    points = torch.tensor([[0.0, 0], [1, 0], [-1, 0], [0, 3]], device=device)
    indices, distances = tr.neighbors(points, 3)
    assert (indices[0].tolist(), distances[0].tolist()) == ([0, 2, 1], [0, 1, 1])
    indices, distances = tr.neighbors(points, 3, radius=0.5)
    assert (indices[0].tolist(), distances[0].tolist()) == ([0, -1, -1], [0, INF, INF])


def test_equal_points_go_by_row_whatever_the_sign_of_zero(device):
    points = torch.tensor([[0.0], [-0.0]] * 50, device=device)
    assert tr.neighbors(points, 5).indices.tolist() == [[0, 1, 2, 3, 4]] * 100


@pytest.mark.parametrize("kind", CLOUDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_awkward_clouds(kind, dtype, device):
    points = awkward_cloud(kind, 1100, dtype)
    for k in (16, 40, 100):
        assert_brute_force(device, points, k)


@pytest.mark.parametrize("kind", CLOUDS)
def test_a_deep_tree_with_queries_near_and_far(kind, device):
    points = awkward_cloud(kind, 40_000)
    queries = torch.cat([points[:40], torch.randn(40, 3) * 10.0 ** torch.arange(-8, 32)[:, None]])
    expected = neighborhood_oracle.neighbors(points, 20, queries)
    points = points.to(device)
    assert_same_bits(tr.neighbors(points, 20, queries.to(device)), expected)
    own = tr.neighbors(points, 20)
    assert_same_bits([part[:40] for part in own], [part[:40] for part in expected])


@pytest.mark.parametrize("rows", [1, 2, 31, 32, 33, 48, 49, 64, 65, 512, 513, 1024, 1025])
def test_sizes_at_which_the_tree_changes_shape(rows, device):
    assert_brute_force(device, awkward_cloud("lattice", rows), 7)


def test_every_k(device):
    points = awkward_cloud("lattice", 150)
    expected = neighborhood_oracle.neighbors(points, 128)
    for k in range(1, 129):
        assert_same_bits(tr.neighbors(points.to(device), k), [part[:, :k] for part in expected], k)


@pytest.mark.parametrize("kind", ["lattice", "duplicates", "utm"])
def test_a_shuffle_changes_no_neighbors_coordinates(kind, device):
    points = awkward_cloud(kind, 30_000).to(device)
    shuffle = torch.randperm(len(points), device=device)
    before, after = tr.neighbors(points, 12), tr.neighbors(points[shuffle], 12)
    assert torch.equal(points[shuffle][after.indices], points[before.indices][shuffle])
    assert_same_bits(after.squared_distances, before.squared_distances[shuffle])


def test_the_number_of_threads_changes_nothing(threads):
    points, batch = awkward_cloud("duplicates", 20_000), torch.randint(-1, 3, (20_000,))
    threads(1)
    expected = tr.neighbors(points, 9, batch=batch)
    threads(5)
    assert_same_bits(tr.neighbors(points, 9, batch=batch), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_point_at_the_radius_is_kept(dtype, device):
    points = torch.cartesian_prod(*[torch.arange(-2, 3.0, dtype=dtype)] * 3).to(device)
    for radius, count in [(0, 1), (0.999, 1), (1, 7), (2, 33), (INF, 125)]:
        found = tr.neighbors(points, 128, points[62:63], radius).indices
        assert (found >= 0).sum() == count


def test_a_distance_that_overflows_still_has_its_neighbor(device):
    points = torch.tensor([[3e38], [0], [-3e38], [math.nan]], device=device)
    indices, distances = tr.neighbors(points, 4)
    assert (indices[0].tolist(), distances[0].tolist()) == ([0, 2, 1, -1], [0, INF, INF, INF])


@pytest.mark.parametrize(
    ("points", "queries", "result"),
    [
        (torch.float16, torch.bfloat16, torch.float32),
        (torch.float32, torch.float64, torch.float64),
        (torch.int32, torch.float32, torch.float64),
        (torch.uint8, torch.uint8, torch.float64),
    ],
)
def test_the_type_of_distances(points, queries, result, device):
    x = torch.tensor([[0, 0], [255, 2]], device=device)
    distances = tr.neighbors(x.to(points), 2, x[:1].to(queries)).squared_distances
    assert_same_bits(distances, torch.tensor([[0, 255**2 + 4]], dtype=result))


def test_clouds_in_a_batch_stay_apart(device):
    """The clouds overlap in space, and some are empty or smaller than k."""
    sizes, numbers = torch.tensor([700, 3, 1, 1500, 33, 90]), torch.tensor([0, 2, 3, 2**62, 9, -1])
    batch = numbers.repeat_interleave(sizes)[torch.randperm(sizes.sum())]
    points, queries = awkward_cloud("holes", len(batch)), awkward_cloud("holes", 200)
    assert_brute_force(device, points, 10, batch=batch)
    query_batch = torch.cat([numbers, torch.tensor([1, 2**63 - 1])]).repeat(25)
    assert_brute_force(device, points, 10, batch=batch, queries=queries, query_batch=query_batch)
    assert_brute_force(
        device, points[:2300].view(2, 50, 23, 3), 30, queries=queries.view(2, 50, 2, 3)
    )


@pytest.mark.parametrize("shape", [(0, 3), (2, 0, 3), (0, 5, 3)])
def test_no_points(shape, device):
    points = torch.empty(shape, device=device, requires_grad=True)
    queries = torch.ones(*shape[:-2], 4, 3, device=device, requires_grad=True)
    assert tr.neighbors(points, 2).indices.shape == (*shape[:-1], 2)
    assert tr.neighbors(queries, 2, points).indices.shape == (*shape[:-1], 2)
    indices, distances = tr.neighbors(points, 2, queries)
    assert indices.shape == (*shape[:-2], 4, 2)
    assert (indices == -1).all() and (distances == INF).all()
    for gradient in torch.autograd.grad(distances.sum(), (points, queries)):
        assert not gradient.any()


@pytest.mark.slow
def test_more_queries_than_one_chunk(device):
    count = 2**22 + 77
    points = torch.arange(40.0, device=device)[:, None]
    nearest = torch.randint(40, (count, 1), device=device)
    assert torch.equal(tr.neighbors(points, 1, nearest + 0.25).indices, nearest)


def gradients_of(points, queries, incoming, **options):
    leaves = [x.detach().requires_grad_() for x in (points, queries) if x is not None]
    distances = tr.neighbors(leaves[0], incoming.size(-1), *leaves[1:], **options)[1]
    return torch.autograd.grad(distances, leaves, incoming)


@pytest.mark.parametrize("has_queries", [False, True])
def test_missing_neighbors_and_rows_left_out_add_nothing_to_gradients(has_queries, device):
    points = awkward_cloud("holes", 300, torch.float64).to(device)
    queries = awkward_cloud("holes", 200, torch.float64).to(device) if has_queries else None
    indices = tr.neighbors(points, 6, queries, 0.5).indices
    incoming = torch.randn_like(indices, dtype=torch.float64).masked_fill(indices < 0, math.nan)
    leaves = [x.nan_to_num(0, 0, 0).requires_grad_() for x in (points, queries) if x is not None]
    distances = (leaves[0][indices] - leaves[-1][:, None]).square().sum(-1)
    expected = torch.autograd.grad(distances, leaves, incoming.nan_to_num(0))
    assert_close(gradients_of(points, queries, incoming, radius=0.5), expected)


def test_gradients_follow_a_shuffle_bit_for_bit(device):
    points, queries, incoming = torch.randn(50, 3), torch.randn(4000, 3), torch.randn(4000, 4)
    expected = gradients_of(points, queries, incoming)
    first, second = torch.randperm(50), torch.randperm(4000)
    shuffled = (x.to(device) for x in (points[first], queries[second], incoming[second]))
    assert_same_bits(gradients_of(*shuffled), [expected[0][first], expected[1][second]])


X, B = torch.zeros(5, 3), torch.zeros(5, dtype=torch.int64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 0}, "k must be from 1 to 128, but is 0"),
        ({"k": 129}, "k must be from 1 to 128"),
        ({"k": 2.5}, "argument 'k'"),
        ({"k": X}, "k must be an int.*not queries"),
        ({"radius": -1.0}, "radius must not be negative"),
        ({"radius": math.nan}, "radius must not be negative or NaN"),
        ({"radius": X[0]}, "radius must be one number"),
        ({"points": torch.zeros(5, 4)}, r"points must .*points\[:, :3\].*torch.cdist"),
        ({"points": torch.zeros(5, 0)}, "points must .* D from 1 to 3"),
        ({"points": torch.zeros(5)}, r"points must .*points\[:, None\]"),
        ({"points": X.cfloat()}, "points must be float16"),
        ({"points": X.numpy()}, "points must be a Tensor"),
        ({"queries": X[:, :2]}, r"queries must have shape \[5, 3\]"),
        ({"queries": X[0]}, "queries must have as many dimensions"),
        ({"points": X[None], "queries": X.expand(2, 5, 3)}, r"queries must have shape \[1, 5, 3\]"),
        ({"queries": X.to("meta")}, "queries must be on the device of points"),
        ({"batch": B[:4]}, r"batch must have shape \[5\]"),
        ({"batch": B.float()}, "batch must be int32 or int64"),
        ({"batch": B.to("meta")}, "batch must be on the device of points"),
        ({"points": X[None], "batch": B}, r"with batch, points must have shape \[N, D\]"),
        ({"queries": X, "batch": B}, "pass both batch and query_batch"),
        ({"queries": X, "query_batch": B}, "pass both batch and query_batch"),
        ({"batch": B, "query_batch": B}, "query_batch needs queries"),
        ({"queries": X[:2], "batch": B, "query_batch": B}, r"query_batch must have shape \[2\]"),
        ({"points": X[:1].expand(2**31, 3), "queries": X}, "points must have at most 2000000000"),
    ],
)
def test_errors_name_the_argument(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        tr.neighbors(**({"points": X, "k": 2} | arguments))


def test_a_cpu_argument_with_cuda_points_is_refused(cuda):
    with pytest.raises(RuntimeError, match="queries must be on the device of points"):
        tr.neighbors(X.cuda(), 2, X)
    with pytest.raises(RuntimeError, match="viewpoint must be on the device of points"):
        tr.normals(X.cuda(), viewpoint=X[0])


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_trace_follows_a_k_and_a_radius_that_it_computes():
    def function(x):
        return tr.neighbors(x, x.size(0) // 2, radius=x.abs().max()).indices

    traced, x = torch.jit.trace(function, torch.randn(6, 3) / 9), torch.randn(20, 3)
    assert_same_bits(traced(x), function(x))
