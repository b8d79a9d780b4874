"""Kinds of data to add up, by how hard they make it to prove a rounded sum.

Each function gives `[sums, length]`, and its pattern runs along the terms of each sum.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.data.features import FEATURES

Summands = Callable[[int, int], Tensor]


def normal(sums: int, length: int) -> Tensor:
    return torch.randn(sums, length)


def _logits(sums: int, length: int) -> Tensor:
    """The terms of each sum, as rows of up to 64 classes."""
    return normal(sums, length).unflatten(1, (-1, math.gcd(length, 64)))


def scan(sums: int, length: int) -> Tensor:
    """Coordinates in whole millimetres, as a scanner stores them, most of them near the scanner."""
    return (normal(sums, length) * normal(sums, length).exp() * 5000 + 20_000).round() / 1000


def centered_scan(sums: int, length: int) -> Tensor:
    coordinates = scan(sums, length)
    return coordinates - coordinates.mean(1, keepdim=True)


def scan_in_unit_sphere(sums: int, length: int) -> Tensor:
    coordinates = centered_scan(sums, length)
    return coordinates / coordinates.abs().max()


def mirrored(sums: int, length: int, binades: int = 0) -> Tensor:
    """The second half is the first one negated. Terms are scaled by up to 2^±`binades`."""
    scales = torch.randint(-binades, binades + 1, (sums, length // 2)).exp2()
    half = normal(sums, length // 2) * scales
    return torch.cat([half, -half], 1)


def ring(sums: int, length: int) -> Tensor:
    angles = torch.arange(length) * (2 * math.pi / length)
    return torch.where(torch.arange(sums)[:, None] % 2 == 0, angles.cos(), angles.sin())


def loss_gradient(sums: int, length: int) -> Tensor:
    """Softmax outputs less one-hot labels: the gradient of a cross-entropy."""
    shares = (3 * _logits(sums, length)).softmax(-1)
    labels = torch.randint(shares.size(-1), (*shares.shape[:-1], 1))
    return (shares - (torch.arange(shares.size(-1)) == labels).float()).flatten(1)


def batch_norm_gradient(sums: int, length: int) -> Tensor:
    """The gradient of a batch norm's input, with a channel for each sum."""
    x = normal(length, sums).requires_grad_()
    normalized = torch.nn.functional.batch_norm(x, None, None, training=True)
    return torch.autograd.grad(normalized, x, normal(length, sums))[0].T


ORDINARY: dict[str, Summands] = {
    "scan": scan,
    "centered scan": centered_scan,
    "scan in the unit sphere": scan_in_unit_sphere,
    "GELU": lambda *shape: torch.nn.functional.gelu(normal(*shape)),
    "softmax": lambda *shape: FEATURES["softmax"](_logits(*shape)).flatten(1),
    "Gaussian kernel": lambda *shape: FEATURES["Gaussian kernel"](normal(*shape)),
}
CANCELLING: dict[str, Summands] = {
    "mirrored": mirrored,
    "ring": ring,
    "loss gradient": loss_gradient,
    "batch norm gradient": batch_norm_gradient,
}
HOSTILE: dict[str, Summands] = {"mirrored over 2^±20": functools.partial(mirrored, binades=20)}
