"""normals: exact and degenerate patches, chunks, memory and derivatives."""

import math

import numpy as np
import pytest
import torch
from awkward_clouds import CLOUDS, awkward_cloud
from neighborhood_oracle import Normals
from oracle import FLOATS, assert_same_bits
from torch.testing import assert_close

import torch_reduce as tr


def test_a_plane_far_from_the_origin(device):
    points = torch.rand(500, 3) * torch.tensor([1, 0, 1]) + torch.tensor([900, 1500.25, -700])
    expected = torch.tensor([0.0, 1, 0]).repeat(500, 1), torch.zeros(500)
    assert_same_bits(tr.normals(points.to(device)), expected)


@pytest.mark.parametrize("kind", CLOUDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_awkward_clouds(kind, dtype, device):
    points = awkward_cloud(kind, 600, dtype)
    results = tr.normals(points.to(device), 12)
    Normals(points, 12).assert_holds(results)
    assert_same_bits(results, tr.normals(points, 12))
    assert torch.equal(results.normals.isfinite().all(1).cpu(), points.isfinite().all(1))
    assert not (results.curvature < 0).any()


def test_fewer_than_three_neighbors_give_nan(device):
    points = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [9, 9, 9], [9, 9, 8]], device=device)
    vectors, curvature = tr.normals(points, radius=2)
    assert vectors[:3].tolist() == [[0, 0, 1]] * 3
    assert vectors[3:].isnan().all() and curvature[3:].isnan().all()
    assert tr.normals(points, 2).normals.isnan().all()


def test_normals_face_the_viewpoint(device):
    points = torch.nn.functional.normalize(torch.randn(2, 2000, 3, device=device), dim=-1)
    inwards = tr.normals(points, viewpoint=(0, 0, 0)).normals
    assert ((inwards * points).sum(-1) < -0.99).all()
    assert torch.equal(tr.normals(points, viewpoint=2 * points).normals, -inwards)
    for origin in ([0.0, 0, 0], np.zeros(3), points.new_zeros(3).int(), points.new_zeros(2, 1, 3)):
        assert_same_bits(tr.normals(points, viewpoint=origin).normals, inwards)


@pytest.mark.parametrize("kind", ["lattice", "duplicates", "holes"])
def test_results_follow_a_shuffle_bit_for_bit(kind, device):
    points, batch = awkward_cloud(kind, 9000), torch.randint(-1, 3, (9000,))
    shuffle = torch.randperm(9000)
    actual = tr.normals(points[shuffle].to(device), 10, batch=batch[shuffle].to(device))
    assert_same_bits(actual, [part[shuffle] for part in tr.normals(points, 10, batch=batch)])


@pytest.mark.parametrize("dtype", FLOATS)
def test_chunks_give_the_bits_of_a_call_that_needs_a_gradient(dtype, device):
    """With this k the call takes several chunks."""
    points = awkward_cloud("holes", 8500, dtype).to(device)
    options = {"k": 128, "radius": 0.3, "viewpoint": [0.1, 0.2, 5]}
    expected = tr.normals(points, **options)
    assert_same_bits(tr.normals(points.requires_grad_(), **options), expected)


def test_memory_does_not_grow_with_k(cuda):
    points, peaks = torch.rand(300_000, 3, device=cuda), []
    for k in (16, 128):
        torch.cuda.reset_peak_memory_stats()
        tr.normals(points, k)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] <= 1.1 * peaks[0]


def gradient_of(points, **options):
    """The gradient of a loss that leaves out the NaN results."""
    points = points.detach().requires_grad_()
    vectors, curvature = tr.normals(points, **options)
    return torch.autograd.grad((vectors.sum(-1) + curvature).nansum(), points)[0]


def test_rows_with_no_normal_do_not_spoil_the_gradient(device):
    points = torch.randn(60, 3, dtype=torch.float64, device=device)
    others = points.new_tensor([[math.nan, 0, 0], [99, 0, 0], [99, 1, 0]])
    expected = torch.cat([gradient_of(points, k=8, radius=9.0), torch.zeros_like(others)])
    assert expected.isfinite().all()
    assert_close(gradient_of(torch.cat([points, others]), k=8, radius=9.0), expected)


@pytest.mark.parametrize("kind", ["lattice", "line", "identical"])
def test_degenerate_patches_have_finite_gradients(kind, device):
    assert gradient_of(awkward_cloud(kind, 300, torch.float64).to(device), k=9).isfinite().all()


def test_gradients_follow_a_shuffle_bit_for_bit(device):
    points, shuffle = torch.randn(3000, 3), torch.randperm(3000)
    assert_same_bits(gradient_of(points[shuffle].to(device)), gradient_of(points)[shuffle])


@pytest.mark.parametrize("shape", [(0, 3), (2, 0, 3), (0, 5, 3)])
def test_no_points(shape, device):
    points = torch.empty(shape, device=device)
    assert [part.shape for part in tr.normals(points)] == [shape, shape[:-1]]
    assert gradient_of(points).shape == shape


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"points": torch.zeros(5, 2)}, r"normals: points must have shape \[..., N, 3\]"),
        ({"points": torch.zeros(3)}, "normals: points must have shape"),
        ({"k": 200}, "normals: k must be from 1 to 128"),
        ({"radius": -0.1}, "normals: radius must not be negative"),
        ({"batch": torch.zeros(4).long()}, "normals: batch must have shape"),
        ({"viewpoint": [0, 0]}, r"viewpoint must have shape \[3\]"),
        ({"viewpoint": torch.zeros(5, 1)}, r"viewpoint must have shape \[3\]"),
        ({"viewpoint": torch.zeros(4, 3)}, "viewpoint must broadcast"),
        ({"viewpoint": 0}, "viewpoint must be a Tensor or three numbers"),
        ({"viewpoint": "top"}, "viewpoint must be a Tensor or three numbers"),
    ],
)
def test_errors_name_the_argument(arguments, message, needs_gradient):
    arguments = {"points": torch.zeros(5, 3)} | arguments
    with pytest.raises(RuntimeError, match=message):
        tr.normals(
            **arguments | {"points": arguments["points"].clone().requires_grad_(needs_gradient)}
        )
