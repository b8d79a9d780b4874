"""Point-cloud steps built on the operators, with the same bits on every device."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_reduce._arguments import Origin, Size, check_clouds, check_optional_tensor, check_tensor
from torch_reduce.groups import segment
from torch_reduce.ops import bounds, mean, voxelize


class Normalized(NamedTuple):
    points: Tensor
    centroid: Tensor
    radius: Tensor


class Downsampled(NamedTuple):
    points: Tensor
    features: Tensor | None
    batch: Tensor | None
    inverse: Tensor
    counts: Tensor


def _as_cloud(points: Tensor) -> Tensor:
    if not points.is_floating_point():
        raise RuntimeError("points must have a float type; convert integers with points.double()")
    return points.unsqueeze(-1) if points.dim() == 1 else points


def _kept_rows(
    cloud: Tensor, lengths: Tensor | None, mask: Tensor | None, skip_nonfinite: bool
) -> Tensor | None:
    """Broadcasts to `[..., N]`; None if every row is kept."""
    kept = mask
    if lengths is not None:
        leading = torch.arange(cloud.size(-2), device=cloud.device) < lengths.unsqueeze(-1)
        kept = leading if kept is None else kept & leading
    if skip_nonfinite:
        finite = cloud.isfinite().all(-1)
        kept = finite if kept is None else kept & finite
    return kept


def _where_kept(kept: Tensor | None, changed: Tensor, original: Tensor) -> Tensor:
    return changed if kept is None else torch.where(kept.unsqueeze(-1), changed, original)


def _rounded_root(square: Tensor) -> Tensor:
    """A float64 square root, rounded to nearest, with a zero gradient at 0."""
    is_zero = square == 0
    root = torch.where(is_zero, torch.ones_like(square), square).sqrt()
    if root.is_cpu:
        # torch's CPU root can be one unit off. Halves of 26 bits give the exact residual.
        whole = root.detach()
        high = whole * 134217729.0
        high = high - (high - whole)
        low = whole - high
        residual = square.detach() - high * high - 2 * high * low - low * low
        in_range = (whole > 2.0**-480) & (whole < 2.0**511)
        root = root + torch.where(in_range, residual / (2 * whole), torch.zeros_like(whole))
    return torch.where(is_zero, torch.zeros_like(root), root)


def _round_up(value: Tensor, dtype: torch.dtype) -> Tensor:
    """The least number of `dtype` that is not below a float64 `value`, which is not negative."""
    if dtype == torch.float64:
        return value
    if dtype == torch.float32:
        epsilon, smallest = 2.0**-23, 2.0**-149
    elif dtype == torch.float16:
        epsilon, smallest = 2.0**-10, 2.0**-24
    else:
        epsilon, smallest = 2.0**-7, 2.0**-133
    nearest = value.to(dtype)
    below = nearest.detach().double()
    # Between 5/8 and 5/4 of a unit, so the sum rounds to the next number. ONNX has no nextafter.
    step = (below * (0.625 * epsilon)).clamp_min(smallest)
    return torch.where(below < value, (nearest.double() + step).to(dtype), nearest)


def _center(
    points: Tensor, lengths: Tensor | None, mask: Tensor | None, skip_nonfinite: bool
) -> Tensor:
    cloud = _as_cloud(points)
    centroid = mean(cloud, lengths, mask, skip_nonfinite=skip_nonfinite, keepdim=True)
    kept = _kept_rows(cloud, lengths, mask, skip_nonfinite)
    return _where_kept(kept, cloud - centroid, cloud).reshape_as(points)


def _normalize(
    points: Tensor, lengths: Tensor | None, mask: Tensor | None, skip_nonfinite: bool
) -> Normalized:
    cloud = _as_cloud(points)
    centroid = mean(cloud, lengths, mask, skip_nonfinite=skip_nonfinite)
    kept = _kept_rows(cloud, lengths, mask, skip_nonfinite)
    centred = _where_kept(kept, cloud - centroid.unsqueeze(-2), cloud.new_zeros(()))

    # Channel by channel, because the order of torch's own sum depends on the device.
    squares = cloud.new_zeros(cloud.shape[:-1], dtype=torch.float64)
    for channel in centred.double().unbind(-1):
        squares = squares + channel * channel
    largest = bounds(squares.unsqueeze(-1), fill=0).max.squeeze(-1)
    radius = _round_up(_rounded_root(largest), points.dtype)

    divisor = torch.where(radius == 0, torch.ones_like(radius), radius)
    scaled = _where_kept(kept, centred / divisor.unsqueeze(-1).unsqueeze(-1), cloud)
    if points.dim() == 1:
        return Normalized(scaled.squeeze(-1), centroid.squeeze(-1), radius)
    return Normalized(scaled, centroid, radius)


def _needs_wider_gradient(points: Tensor) -> bool:
    """The gradients of a centroid and a radius are sums over N, which a half type cannot hold."""
    return points.requires_grad and points.element_size() == 2


def _with_gradient_of(value: Tensor, wide: Tensor) -> Tensor:
    zeros = (wide.detach() - wide).to(value.dtype)
    return torch.where(wide.isfinite(), value - zeros, value)


def center(
    points: Tensor,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
    skip_nonfinite: bool = False,
) -> Tensor:
    """`points` less their mean. Points left out pass through unchanged.

    The mean has the points' type, so a float32 UTM cloud can stay centimetres off centre.
    Arguments are as in `mean`.
    """
    if not torch.jit.is_scripting():
        check_clouds(points, lengths, mask)
    if not _needs_wider_gradient(points):
        return _center(points, lengths, mask, skip_nonfinite)
    exact = _center(points.detach(), lengths, mask, skip_nonfinite)
    return _with_gradient_of(exact, _center(points.float(), lengths, mask, skip_nonfinite))


def normalize(
    points: Tensor,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
    skip_nonfinite: bool = False,
) -> Normalized:
    """Centres each cloud and scales it into the unit sphere. Arguments are as in `center`.

    `radius` is the largest distance of a kept point, rounded up. A cloud with radius 0, such
    as an empty one, is not scaled.
    """
    if not torch.jit.is_scripting():
        check_clouds(points, lengths, mask)
    if not _needs_wider_gradient(points):
        return _normalize(points, lengths, mask, skip_nonfinite)
    exact = _normalize(points.detach(), lengths, mask, skip_nonfinite)
    wide = _normalize(points.float(), lengths, mask, skip_nonfinite)
    return Normalized(
        _with_gradient_of(exact.points, wide.points),
        _with_gradient_of(exact.centroid, wide.centroid),
        _with_gradient_of(exact.radius, wide.radius),
    )


def voxel_downsample(
    points: Tensor,
    size: Size,
    features: Tensor | None = None,
    batch: Tensor | None = None,
    origin: Origin = None,
) -> Downsampled:
    """One point for each occupied voxel: the mean of its points, in the order of `voxelize`.

    `features` is `[N, ...]` and is averaged likewise; integer features give float32. `inverse`
    is each input point's row in the result, or -1, and `counts` the points in each voxel.
    """
    if not torch.jit.is_scripting():
        check_tensor("points", points)
        check_optional_tensor("features", features)
    if features is not None:
        if features.dim() == 0 or features.shape[:1] != points.shape[:1]:
            raise ValueError(
                f"features must have a row for each of points, {list(points.shape)}, "
                f"but has shape {list(features.shape)}"
            )
        if features.device != points.device:
            raise ValueError(
                f"features must be on the device of points, {points.device}, "
                f"but is on {features.device}"
            )
        if features.is_complex():
            raise TypeError("features must be real, but is complex")
    cells, inverse, order, ptr = voxelize(points, size, batch, origin)
    means = segment(points, ptr, "mean", order)
    if features is not None:
        dtype = features.dtype if features.is_floating_point() else torch.float32
        features = segment(features, ptr, "mean", order, dtype=dtype)
    if batch is not None:
        batch = cells[:, 0].contiguous()
    return Downsampled(means, features, batch, inverse, ptr.diff())
