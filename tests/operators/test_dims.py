"""`dim` in sum and mean. The random cases and the model suites also cover it."""

import itertools
import math

import hostile
import jobs
import numpy as np
import oracle
import pytest
import torch
from oracle import assert_same_bits

import torch_reduce as tr

ops = torch.ops.reduce


def subsets(rank):
    sizes = range(1, rank + 1)
    return [dims for size in sizes for dims in itertools.combinations(range(rank), size)]


def along(rng, kind, shape, dim, dtype):
    """A contiguous tensor whose data's pattern runs along the reduced dimensions."""
    kept = [d for d in range(len(shape)) if d not in dim]
    matrix = [math.prod(shape[d] for d in part) for part in (dim, kept)]
    rows = hostile.values(rng, kind, matrix, dtype).reshape([shape[d] for d in (*dim, *kept)])
    return rows.permute(np.argsort([*dim, *kept]).tolist()).contiguous()


@pytest.mark.parametrize("shape", [(), (5,), (3, 1, 4), (2, 0, 3), (2, 3, 4, 5)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_shapes_and_strides_are_torchs(shape, keepdim, device):
    x = torch.randint(-9, 9, shape).double().to(device)
    views = [x, x.permute(list(range(x.dim()))[::-1]), x.expand(2, *shape)]
    for view in views:
        for dim in [0, -1, [-1], *subsets(view.dim())]:
            for ours, theirs in [(tr.sum, torch.sum), (tr.mean, torch.mean)]:
                actual = ours(view, dim=dim, keepdim=keepdim)
                expected = theirs(view, dim, keepdim)
                torch.testing.assert_close(actual, expected, equal_nan=True)
                assert actual.is_contiguous()
                assert ours(view.to("meta"), dim=dim, keepdim=keepdim).shape == expected.shape
    assert tr.sum(x, keepdim=keepdim).shape == torch.sum(x, None, keepdim).shape


def test_right_values(device):
    x = torch.tensor([[2.0**100, 1, -(2.0**100)], [1, 2, 4]], device=device)
    assert tr.sum(x, dim=1).tolist() == [1, 7]
    assert ops.sum(x, dim=-1, keepdim=True).tolist() == [[1], [7]]
    assert tr.mean(x, dim=(0, 1)).item() == torch.tensor(8 / 6).item()
    assert tr.mean(x[:, :0], dim=1, fill=5).tolist() == [5, 5]
    assert tr.mean(x[:, :0], dim=1).isnan().all()
    assert tr.sum(x[:, :0], dim=1).tolist() == [0, 0]
    assert tr.sum(x > 1, dim=0).tolist() == [1, 1, 1]
    # Without `dim`, mean reduces the axis of the points.
    assert_same_bits(tr.mean(x), tr.mean(x, dim=0))


# These cover each N-d loader: vectors of rows with and without leftover values at their edges,
# vectors of outputs, and single values. They also cover each number of threads that can share a
# tile: one lane, a warp, several warps, and several blocks.
LAYOUTS = [
    ((300, 8), (1,)),
    ((9, 1003), (1,)),
    ((3, 70_001), (1,)),
    ((5, 3, 200, 2), (1, 3)),
    ((6, 5, 8), (0, 2)),
    ((70, 3, 1000), (0, 2)),
    ((9000, 2, 7), (0, 2)),
    ((3, 400), (0,)),
    ((20_000, 12), (0,)),
    ((700, 67), (0,)),
    ((900, 6), (0,)),
    ((50, 3, 2), (1,)),
    ((40, 3, 500, 4), (0, 2)),
    ((3, 4, 5, 6, 16), (0, 2, 4)),
]


def nd_paths(device):
    return [None, *(path for path in jobs.SEGMENTED_PATHS if "/nd " in path and device == "cuda")]


@pytest.mark.parametrize(("shape", "dim"), LAYOUTS, ids=str)
def test_hard_values_in_each_layout(shape, dim, device, threads):
    threads(3)
    rng = np.random.default_rng(0)
    types = [*((dtype, None) for dtype in oracle.FLOATS), (torch.bfloat16, torch.float32)]
    for (dtype, result), kind in itertools.product(types, ["cancelling", "ties", "special"]):
        x = along(rng, kind, shape, dim, dtype)
        expected = oracle.total(x, result, dim), oracle.mean(x, dtype=result, dim=dim)
        for path in nd_paths(device):
            with jobs.paths(path):
                actual = [each(x.to(device), dtype=result, dim=dim) for each in (tr.sum, tr.mean)]
            assert_same_bits(actual, expected, (dtype, result, kind, path))
    for dtype, result in [(torch.int64, None), (torch.bool, None), (torch.int32, torch.float32)]:
        x = along(rng, "normal", shape, dim, dtype)
        assert_same_bits(tr.sum(x.to(device), result, dim), oracle.total(x, result, dim), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("outputs", [2, 600])
def test_an_undecided_output_whose_terms_carry_many_times(outputs, dtype, cuda):
    """With many outputs, one block runs the exact pass of each. With few, several share each."""
    value = 2 - torch.finfo(dtype).eps
    x = torch.full((2, outputs, 2**25 // outputs // 8 * 8), value, dtype=dtype, device=cuda)
    x[0, :, 0], x[1, :, 0] = 2.0**120, -(2.0**120)
    expected = oracle.total(x[:, 0]).expand(outputs)
    assert_same_bits(tr.sum(x, dim=(0, 2)), expected)


@pytest.mark.parametrize("columns", [1, 2, 3])
def test_float64_sums_at_the_edge_of_overflow(columns, device):
    most = torch.finfo(torch.float64).max
    half_step = 2.0**970
    for values in [
        [most, most, -most],
        [most, half_step, 0],
        [most, half_step, -1e-300],
        [most, half_step / 2, half_step / 2],
        [-most, -half_step / 2, -half_step / 2, 1e-300],
    ]:
        x = torch.tensor(values, dtype=torch.float64)[:, None].repeat(1, columns)
        for path in nd_paths(device):
            with jobs.paths(path):
                assert_same_bits(tr.sum(x.to(device), dim=0), oracle.total(x, dim=0), values)


def test_more_axes_than_a_job_holds(device):
    x = hostile.values(np.random.default_rng(0), "wide", (3**10,), torch.float32).view([3] * 10)
    corner = (slice(2),) * 10
    for dim in [None, 4, range(9), range(1, 10, 2)]:
        dim = list(dim) if isinstance(dim, range) else dim
        assert_same_bits(tr.sum(x.to(device)[corner], dim=dim), oracle.total(x[corner], dim=dim))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64, torch.bool])
def test_no_copy(dtype, cuda):
    whole = torch.ones(64, 32, 64, 16, 32, dtype=dtype, device=cuda)
    for x in [whole, whole.transpose(1, 4), whole[:, :, 1:-1, 1:-1]]:
        for dim in subsets(x.dim()):
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            result = tr.sum(x, dim=dim)
            scratch = torch.cuda.max_memory_allocated() - before - result.nbytes
            assert scratch <= result.nbytes + (12 << 20), (x.stride(), dim)
            del result


@pytest.mark.huge
def test_offsets_past_32_bits(cuda):
    x = torch.zeros(2, 3, 2**30, dtype=torch.float16, device=cuda)
    x[1, :, -1] = torch.tensor([1, 2, 3])
    x[0, 2, 0] = 4
    assert tr.sum(x, dim=(0, 2)).tolist() == [1, 2, 7]
    assert tr.mean(x, dim=(0, 2), dtype=torch.float32).tolist() == [n / 2**31 for n in (1, 2, 7)]


def test_half_types_under_autocast_add_as_torchs_do(cuda):
    x = torch.full((3, 4), 60_000, dtype=torch.float16, device=cuda)
    with torch.autocast(cuda):
        assert_same_bits(tr.sum(x, dim=0), x.sum(0))


@pytest.mark.parametrize("where", ["real", "meta"])
@pytest.mark.parametrize("function", [tr.sum, tr.mean, ops.sum, ops.mean])
@pytest.mark.parametrize(
    ("dim", "message"),
    [
        ([], "dim must name a dimension, but is empty"),
        (2, r"dim must lie in -2\.\.1 for shape \[4, 3\], but has 2"),
        ((0, -3), "dim must lie in.*but has -3"),
        ([1, -1], r"dim must name each dimension once, but is \[1, -1\]"),
        (0.5, "argument 'dim'"),
    ],
)
def test_a_bad_dim(function, dim, message, where, device):
    with pytest.raises(RuntimeError, match=message):
        function(torch.ones(4, 3, device=device if where == "real" else where), dim=dim)


@pytest.mark.parametrize("name", ["lengths", "mask", "weights", "skip_nonfinite"])
def test_dim_combines_with_no_choice_of_points(name, device):
    ones = torch.ones(4, device=device)
    others = {
        "lengths": ones[0].long(),
        "mask": ones.bool(),
        "weights": ones.clone().requires_grad_(),
        "skip_nonfinite": True,
    }
    with pytest.raises(RuntimeError, match=f"dim does not combine with {name}"):
        tr.mean(torch.ones(4, 3, device=device), dim=0, **{name: others[name]})


@pytest.mark.parametrize("function", [tr.sum, tr.mean])
def test_vmap_over_any_dimension(function, device):
    x = torch.randn(3, 4, 5, device=device)
    for in_dim, dim, keepdim in itertools.product(range(3), [0, -1, (0, 1)], [False, True]):
        one = lambda sample, d=dim, k=keepdim: function(sample, dim=d, keepdim=k)  # noqa: E731
        expected = torch.stack([one(sample) for sample in x.unbind(in_dim)])
        assert_same_bits(torch.vmap(one, in_dim)(x), expected)
    assert_same_bits(torch.vmap(lambda scalar: function(scalar, dim=0))(x[0, 0]), x[0, 0])
