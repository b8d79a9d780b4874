"""Registers the fake results of voxelize, whose shapes depend on the data, and refuses vmap."""

from typing import Any

import torch
from torch import Tensor

from torch_reduce import _library  # noqa: F401


def _refuse_vmap(info: Any, dims: Any, *arguments: Any) -> tuple[Any, Any]:
    raise RuntimeError(
        "reduce::voxelize cannot run under vmap, as each cloud has its own number of voxels; "
        "join the clouds and pass batch"
    )


def _shapes(
    points: Tensor, size: list[float], batch: Tensor | None = None, origin: Tensor | None = None
) -> tuple[Tensor, ...]:
    torch.ops.reduce._check_voxelize(points, size, batch, origin)
    context = torch.library.get_ctx()
    voxels, kept = context.new_dynamic_size(), context.new_dynamic_size()
    columns = points.size(1) + (0 if batch is None else 1)
    shapes = [(voxels, columns), (points.size(0),), (kept,), (voxels + 1,), (voxels,)]
    return tuple(points.new_empty(shape, dtype=torch.int64) for shape in shapes)


torch.library.register_fake("reduce::_counted_voxelize", _shapes)
torch.library.register_fake(
    "reduce::voxelize", lambda *given, **named: _shapes(*given, **named)[:4]
)
for _name in ("voxelize", "_counted_voxelize"):
    torch.library.register_vmap(f"reduce::{_name}", _refuse_vmap)
