"""The host's floating-point mode changes no result, and no call changes any thread's mode."""

import contextlib
import ctypes
import platform

import cloud_oracle
import hostile
import numpy as np
import oracle
import pytest
import torch
from calls import Call, parts
from oracle import FLOATS, assert_same_bits
from processes import python

import torch_reduce as tr

LIBM = ctypes.CDLL("libm.so.6")
# FE_DOWNWARD, FE_UPWARD and FE_TOWARDZERO, in some order.
ROUNDINGS = [n << (10 if platform.machine() == "x86_64" else 22) for n in (1, 2, 3)]
modes = pytest.mark.parametrize("mode", ["flush", *ROUNDINGS])


def flushes():
    return (torch.tensor(1e-38) / 4).item() == 0


@contextlib.contextmanager
def under(mode):
    # Starts torch's threads now, as threads started later would inherit the mode and keep it.
    torch.ones(2**20).sum()
    try:
        assert torch.set_flush_denormal(True) if mode == "flush" else LIBM.fesetround(mode) == 0
        yield
        assert flushes() if mode == "flush" else LIBM.fegetround() == mode
    finally:
        torch.set_flush_denormal(False)
        LIBM.fesetround(0)


@modes
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", ["subnormal", "normal"])
@pytest.mark.parametrize("rows", [5, 100_000])
def test_reductions(mode, dtype, kind, rows, device):
    x = hostile.values(np.random.default_rng(0), kind, (rows, 3), dtype)
    ptr, index = torch.tensor([0, 2, rows]), torch.arange(rows) % 2
    expected = [
        *(oracle.mean(x), oracle.total(x), *oracle.bounds(x), oracle.mean(x)),
        *(*cloud_oracle.covariance(x), oracle.mean(x, weights=x[:, 0])),
        *(oracle.segment(x, ptr), oracle.scatter(x, index, 2)),
        *tr.normalize(x),
    ]
    x, ptr, index = x.to(device), ptr.to(device), index.to(device)
    with under(mode):
        actual = [
            *(tr.mean(x), tr.sum(x), *tr.bounds(x), tr.finish(tr.partial(x), "mean", dtype)),
            *(*tr.covariance(x), tr.mean(x, weights=x[:, 0])),
            *(tr.segment(x, ptr), tr.scatter(x, index, 2)),
            *tr.normalize(x),
        ]
    assert_same_bits(actual, expected)


def training_calls(x):
    rows = len(x)
    ptr, index, order = torch.tensor([0, 2, rows]), torch.arange(rows) % 3, torch.arange(rows) // 3
    weights = (torch.rand(rows) + 0.5).to(x.dtype)
    groups = {"x": x, "index": index, "num_groups": 3}
    edges = groups | {"order": order}
    return [
        Call(tr.mean, {"points": x}),
        Call(tr.mean, {"points": x, "mask": index > 0}),
        Call(tr.mean, {"points": x, "weights": weights}),
        Call(tr.bounds, {"points": x}),
        Call(tr.covariance, {"points": x}),
        Call(tr.group_covariance, edges),
        Call(tr.center, {"points": x}),
        Call(tr.segment, {"x": x, "ptr": ptr}),
        Call(tr.segment, {"x": x, "ptr": ptr, "reduce": "sum", "weights": weights}),
        Call(tr.scatter, groups | {"reduce": "max"}),
        Call(tr.scatter, edges),
        Call(tr.scatter, edges | {"reduce": "sum", "weights": x}),
        Call(tr.scatter, edges | {"weights": weights}),
        Call(tr.gather, {"x": x, "index": order}),
        Call(tr.group_min, edges),
        Call(tr.group_softmax, groups),
        Call(tr.group_softmax, groups | {"x": x * (200 if x.dtype == torch.float64 else 30)}),
    ]


@pytest.mark.parametrize("mode", ["flush", ROUNDINGS[1]])
@pytest.mark.parametrize(
    ("dtype", "rows"), [(torch.bfloat16, 50), (torch.float32, 20_000), (torch.float64, 50)]
)
@pytest.mark.parametrize(
    ("kind", "incoming_kind"),
    [("normal", "normal"), ("subnormal", "normal"), ("normal", "subnormal")],
)
def test_gradients(mode, dtype, rows, kind, incoming_kind, device):
    rng = np.random.default_rng(0)
    for number, call in enumerate(training_calls(hostile.values(rng, kind, (rows, 4), dtype))):
        results = parts(call())
        incoming = [
            hostile.values(rng, incoming_kind, r.shape, dtype) if r.is_floating_point() else None
            for r in results
        ]
        expected, call = [results, call.gradients(incoming).values()], call.to(device)
        with under(mode):
            actual = [parts(call()), call.gradients(incoming).values()]
        assert_same_bits(actual, expected, f"call {number}, {call.function.__name__}")


@modes
@pytest.mark.parametrize("scale", [1, 1e-20, 1e-40])
def test_neighborhoods(mode, scale, device):
    points = torch.randn(2000, 3) * scale

    def results(x):
        return [
            tr.neighbors(x, 5, radius=0.3 * scale),
            tr.normals(x, 5),
            tr.eigh(x[:99].view(-1, 3, 3)),
        ]

    expected, points = results(points), points.to(device)
    with under(mode):
        actual = results(points)
    assert_same_bits(actual, expected)


def test_a_subnormal_below_zero_has_its_own_cell(device):
    points = torch.tensor([[-1e-310], [0.5], [1.5]], dtype=torch.float64, device=device)
    with under("flush"):
        cells = tr.voxelize(points, 1).cells
    assert cells.flatten().tolist() == [-1, 0, 1]


@modes
@pytest.mark.parametrize(
    ("points", "size", "origin", "dtype"),
    [
        ([-1e-40, 0.5, 1.5], 1.0, 0.0, torch.float32),
        ([0.0, 0.5, 1.5], 1.0, 1e-40, torch.float32),
        ([0.0, 3e-310, -7e-310], 1e-310, 0.0, torch.float64),
        ([0.3, 0.7], 0.1, 0.0, torch.float64),
        ([-0.5, 0.25, 1.0], 0.1, 0.1, torch.float64),
        ([0.25, 0.5], 0.1, 0.0, torch.float64),
    ],
)
def test_voxels(mode, points, size, origin, dtype, device):
    points, origin = torch.tensor(points, dtype=dtype)[:, None], torch.tensor([origin], dtype=dtype)
    expected = cloud_oracle.voxelize(points, [size], origin=origin)
    points, origin = points.to(device), origin.to(device)
    with under(mode):
        actual = tr.voxelize(points, size, origin=origin)
    assert_same_bits(actual, expected)


@modes
def test_fill(mode, device):
    x, ptr = torch.ones(1, device=device), torch.tensor([0, 0], device=device)
    whole = x.long()
    with under(mode):
        filled = [tr.segment(whole, ptr, "max", fill=fill) for fill in (0.5, 1.5, -2.5, -0.75)]
        tiny = tr.segment(x, ptr, fill=-1e-42)
    assert torch.cat(filled).tolist() == [0, 2, -2, -1]
    assert_same_bits(tiny, torch.tensor([-1e-42]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_subnormals_do_not_tie_but_zeros_do(dtype, device):
    tiny = 2.0 ** (2 - sum(oracle.FORMATS[dtype]))
    x = torch.tensor([tiny, 2 * tiny, 0, -0.0], dtype=dtype, device=device, requires_grad=True)
    ptr = torch.tensor([0, 4], device=device)
    with under("flush"):
        extremes = [*tr.bounds(x), tr.segment(x, ptr, "min"), tr.segment(x, ptr, "max")]
        gradients = [torch.autograd.grad(extreme, x, retain_graph=True)[0] for extreme in extremes]
    assert [g.tolist() for g in gradients] == [[0, 0, 0.5, 0.5], [0, 1, 0, 0]] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "tr.mean(x)",
        "tr.mean(x.view(100, -1, 3))",
        "tr.scatter(x, torch.from_numpy(np.arange(len(x)) % 7), 7)",
        "tr.voxelize(x, 1.0)",
    ],
)
def test_threads_that_we_start_have_the_callers_mode(call):
    script = f"""
import numpy as np, torch, torch_reduce as tr
torch.set_num_threads(2)
x = torch.from_numpy(np.full((300_000, 3), 1e-37, np.float32))
torch.set_flush_denormal(True)
{call}
print("subnormals:", int((x / 1000).view(torch.int32).count_nonzero()))
"""
    assert "subnormals: 0\n" in python("-c", script)
