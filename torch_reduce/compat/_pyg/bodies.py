"""The code that PyG's functions run under the patch.

Each function has the parameters of PyG's function of the same name, and runs with the globals of
PyG's module. `patch.py` adds `_torch_reduce` to those globals, and keeps PyG's original functions
as `_unpatched_*`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable

    import torch
    from torch import Tensor
    from torch_geometric.typing import SparseTensor

    from torch_reduce.compat._pyg import operators as _torch_reduce


def scatter(
    src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    out = _torch_reduce.scatter(src, index, dim, dim_size, reduce)
    if out is not None:
        return out
    return _unpatched_scatter(src, index, dim, _torch_reduce.traced_size(index, dim_size), reduce)


def segment(src: Tensor, ptr: Tensor, reduce: str = "sum") -> Tensor:
    out = _torch_reduce.segment(src, ptr, reduce)
    return _unpatched_segment(src, ptr, reduce) if out is None else out


def softmax(
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
) -> Tensor:
    out = _torch_reduce.softmax(src, index, ptr, num_nodes, dim)
    return _unpatched_softmax(src, index, ptr, num_nodes, dim) if out is None else out


def degree(index: Tensor, num_nodes: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    # PyG adds ones in `dtype`, so its bfloat16 count stops at 256.
    counts = _unpatched_degree(index, num_nodes, torch.int64)
    return counts.to(torch.empty(0, dtype=dtype).dtype)


def global_add_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    out = _torch_reduce.pool(x, "sum") if batch is None else None
    return _unpatched_global_add_pool(x, batch, size) if out is None else out


def global_mean_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    out = _torch_reduce.pool(x, "mean") if batch is None else None
    return _unpatched_global_mean_pool(x, batch, size) if out is None else out


def global_max_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    out = _torch_reduce.pool(x, "max") if batch is None else None
    return _unpatched_global_max_pool(x, batch, size) if out is None else out


if TYPE_CHECKING:
    _unpatched_scatter, _unpatched_segment, _unpatched_softmax = scatter, segment, softmax
    _unpatched_degree, _unpatched_global_add_pool = degree, global_add_pool
    _unpatched_global_mean_pool, _unpatched_global_max_pool = global_mean_pool, global_max_pool


class MessagePassing:
    node_dim: int
    _unpatched_index_select: Callable[..., Tensor]
    _unpatched_lift: Callable[[Tensor, Any, int], Tensor]

    def _index_select(self, src: Tensor, index: Tensor) -> Tensor:
        out = _torch_reduce.gather(src, index, self.node_dim)
        return self._unpatched_index_select(src, index) if out is None else out

    def _lift(self, src: Tensor, edge_index: Tensor | SparseTensor, dim: int) -> Tensor:
        if _torch_reduce.is_edge_list(edge_index):
            return self._unpatched_lift(src, edge_index, dim)
        # For a sparse matrix, PyG's `_lift` gathers without `_index_select`. So PyG gathers only
        # the row numbers, and `_index_select` then gathers the features.
        rows = self._unpatched_lift(_torch_reduce.row_numbers(src, self.node_dim), edge_index, dim)
        return self._index_select(src, rows.flatten())


class FusedAggregation:
    need_degree: bool
    _unpatched_forward: Callable[..., list[Tensor]]

    def forward(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
    ) -> list[Tensor]:
        # PyG counts each group's rows in the type of `x`, so its bfloat16 count stops at 256.
        if not self.need_degree or not _torch_reduce.is_half(x):
            return self._unpatched_forward(x, index, ptr, dim_size, dim)
        wide = self._unpatched_forward(x.float(), index, ptr, dim_size, dim)
        return [out.to(x.dtype) for out in wide]
