"""What torch's transforms need from Python: vmap rules, and voxelize's data-dependent shapes."""

from typing import Any

import torch
from torch import Tensor

from torch_reduce import _library  # noqa: F401

Dims = tuple[int | None, ...]
_ops = torch.ops.reduce


def _batch_first(size: int, dims: Dims, arguments: tuple[Any, ...]) -> list[Any]:
    """Gives every tensor a leading batch dimension, as a view."""
    moved = []
    for argument, dim in zip(arguments, dims, strict=True):
        if not isinstance(argument, Tensor):
            moved.append(argument)
        elif dim is None:
            moved.append(argument.expand(size, *argument.shape))
        else:
            moved.append(argument.movedim(dim, 0))
    return moved


def _register_cloud_rule(name: str, column_dim: int | None) -> None:
    """`column_dim` is where a result holds the columns, or None if 1-D points are refused."""

    def rule(info: Any, dims: Dims, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        points, *others = _batch_first(info.batch_size, dims, arguments)
        if points.dim() < (3 if column_dim is None else 2):
            raise RuntimeError(
                f"reduce::{name}: points must have shape [..., N, C], "
                f"but has shape {list(points.shape[1:])}"
            )
        is_flat = points.dim() == 2
        points = points.unsqueeze(-1) if is_flat else points
        # Masks and weights broadcast from the right, so their batch needs lining up.
        for place in range(1, len(others)):
            while others[place] is not None and others[place].dim() < points.dim() - 1:
                others[place] = others[place].unsqueeze(1)
        result = getattr(_ops, name)(points, *others, **options)
        if isinstance(result, Tensor):
            return (result.squeeze(column_dim or 0) if is_flat else result), 0
        return tuple(part.squeeze(-1) if is_flat else part for part in result), (0, 0)

    torch.library.register_vmap(f"reduce::{name}", rule)


_register_cloud_rule("mean", -1)
_register_cloud_rule("bounds", -1)
_register_cloud_rule("covariance", None)
_register_cloud_rule("partial", -2)


@torch.library.register_vmap("reduce::sum")
def _sum(info: Any, dims: Dims, x: Tensor, **options: Any) -> tuple[Tensor, int]:
    rows = x.movedim(dims[0] or 0, 0).unsqueeze(-1).flatten(1)
    ptr = torch.arange(info.batch_size + 1, device=x.device) * rows.size(1)
    return _ops.segment(rows.flatten(), ptr, "sum", **options), 0


@torch.library.register_vmap("reduce::finish")
def _finish(info: Any, dims: Dims, *arguments: Any) -> tuple[Tensor, int]:
    return _ops.finish(*_batch_first(info.batch_size, dims, arguments)), 0


@torch.library.register_vmap("reduce::_ties")
def _ties(info: Any, dims: Dims, *arguments: Any) -> tuple[Tensor, int]:
    return _ops._ties(*_batch_first(info.batch_size, dims, arguments)), 0


def _joined(name: str, lists: Tensor, stride: int, limit: int, otherwise: Tensor | int) -> Tensor:
    """A batch of lists as one: list b's entries in 0..limit-1 move up by b * stride."""
    if lists.dim() != 2 or lists.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(
            f"{name} must be 1-D and int32 or int64, but is {lists.dtype} {list(lists.shape[1:])}"
        )
    starts = torch.arange(lists.size(0), device=lists.device).unsqueeze(1) * stride
    return torch.where((lists >= 0) & (lists < limit), lists + starts, otherwise).flatten()


def _only_x_is_batched(dims: Dims, x: Tensor) -> bool:
    return all(dim is None for dim in dims[1:]) and x.dim() > 1


@torch.library.register_vmap("reduce::segment")
def _segment(info: Any, dims: Dims, *arguments: Any, **options: Any) -> tuple[Tensor, int]:
    if _only_x_is_batched(dims, arguments[0]):
        return _ops.segment(arguments[0].movedim(dims[0], 1), *arguments[1:], **options), 1
    x, ptr, *rest = _batch_first(info.batch_size, dims, arguments)
    if ptr.shape[1:] == (0,):
        raise RuntimeError("reduce::segment: ptr must have G + 1 entries, but has none")
    members = x.size(1)
    # An entry out of range becomes -1, so the operator still refuses it.
    if len(rest) == 2 and rest[1] is not None:
        members = rest[1].size(-1)
        rest[1] = _joined("order", rest[1], x.size(1), x.size(1), -1)
    joined = _joined("ptr", ptr, members, members + 1, -1)
    # The rows after one list's last group form an extra group, which is dropped.
    joined = torch.cat([joined, joined.new_full((1,), info.batch_size * members)])
    groups = _ops.segment(x.flatten(0, 1), joined, *rest, **options)
    return groups.unflatten(0, ptr.shape)[:, :-1], 0


@torch.library.register_vmap("reduce::scatter")
def _scatter(info: Any, dims: Dims, *arguments: Any, **options: Any) -> tuple[Tensor, int]:
    if _only_x_is_batched(dims, arguments[0]):
        return _ops.scatter(arguments[0].movedim(dims[0], 1), *arguments[1:], **options), 1
    x, index, groups, *rest = _batch_first(info.batch_size, dims, arguments)
    total = info.batch_size * groups
    joined = _joined("index", index, groups, groups, torch.where(index < 0, -1, total))
    result = _ops.scatter(x.flatten(0, 1), joined, total, *rest, **options)
    return result.unflatten(0, (info.batch_size, groups)), 0


@torch.library.register_vmap("reduce::voxelize")
def _voxelize(info: Any, dims: Dims, *arguments: Any) -> tuple[Any, Any]:
    raise RuntimeError(
        "reduce::voxelize cannot run under vmap, as each cloud has its own number of voxels; "
        "join the clouds and pass batch"
    )


@torch.library.register_fake("reduce::voxelize")
def _voxelize_shapes(
    points: Tensor, size: list[float], batch: Tensor | None = None, origin: Tensor | None = None
) -> tuple[Tensor, ...]:
    _ops._check_voxelize(points, size, batch, origin)
    context = torch.library.get_ctx()
    voxels, kept = context.new_dynamic_size(), context.new_dynamic_size()
    columns = points.size(1) + (0 if batch is None else 1)
    shapes = [(voxels, columns), (points.size(0),), (kept,), (voxels + 1,)]
    return tuple(points.new_empty(shape, dtype=torch.int64) for shape in shapes)
