"""Voxel means of a cloud that arrives in pieces."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed
from torch import Tensor

from torch_reduce import _voxel_ranks, _voxel_state
from torch_reduce._arguments import Origin, Size, check_optional_tensor, check_tensor
from torch_reduce._voxel_table import Columns, Grid, VoxelTable
from torch_reduce.groups import gather
from torch_reduce.ops import voxelize
from torch_reduce.preprocessing import check_features, feature_mean_type, point_mean_type


class VoxelMeans(NamedTuple):
    cells: Tensor
    points: Tensor
    features: Tensor | None
    counts: Tensor


class VoxelAccumulator:
    """Downsamples a cloud chunk by chunk, with the bits of one call on all of it.

    `size` and `origin` are as in `voxelize`. Memory follows the voxels, and the time of an update
    follows its chunk. Chunks may lie on any device; results lie on the first one's. A method that
    raises leaves the accumulator as it was. It has no lock: give each thread its own, and merge.
    """

    def __init__(self, size: Size, origin: Origin = None) -> None:
        self._grid = Grid.of(size, origin)
        self._table: VoxelTable | None = None

    # The table changes in place, which a tensor made in inference mode could not do outside it.
    @torch.inference_mode(False)
    def update(self, points: Tensor, features: Tensor | None = None) -> None:
        """Adds `[N, D]` points and their `[N, ...]` features. Only N may differ between chunks."""
        check_tensor("points", points)
        check_optional_tensor("features", features)
        voxels = voxelize(points.detach(), list(self._grid.size), None, self._grid.corner())
        if features is not None:
            check_features(features, points)
        table = self._table_for(Columns.of(points, features), points.device, "this chunk")
        table.add_chunk(voxels.cells, voxels.inverse, points, features)
        self._table = table

    @torch.inference_mode(False)
    def merge(self, other: "VoxelAccumulator") -> None:
        """Adds what `other` has seen, and leaves `other` as it is."""
        if not isinstance(other, VoxelAccumulator):
            raise TypeError(f"other must be a VoxelAccumulator, but is a {type(other).__name__}")
        self._grid.require_same(other._grid, "other")
        if other._table is not None:
            table = self._table_for(other._table.columns, other._table.device, "other")
            table.add_sums(other._table.contents())
            self._table = table

    @torch.inference_mode(False)
    def all_reduce(self, group: "torch.distributed.ProcessGroup | None" = None) -> None:
        """Merges the accumulators of all ranks into each. A rank may have had no update.

        If their grids or their chunks do not agree, every rank raises ValueError.
        """
        self._table = _updated(_voxel_ranks.merged(self._grid, self._table, group))

    def result(self, dtype: torch.dtype | None = None) -> VoxelMeans:
        """The `cells` of `voxelize`, and the rest as `voxel_downsample` gives them.

        As there, `dtype` is that of the features' means.
        """
        table = _updated(self._table)
        columns, sums = table.columns, table.contents()
        order = sums.order()
        points = sums.means(range(columns.dimensions), point_mean_type(columns.point_type))
        features = None
        if columns.feature_type is not None:
            dtype = feature_mean_type(columns.feature_type) if dtype is None else dtype
            features = sums.means(range(columns.dimensions, columns.count), dtype)
            features = gather(features, order).view(len(order), *columns.feature_shape)
        counts = gather(sums.sums[:, 0], order)
        return VoxelMeans(gather(sums.cells, order), gather(points, order), features, counts)

    def state_dict(self) -> dict[str, Any]:
        """A copy that `torch.save` can store and that loads with `weights_only=True`."""
        return _voxel_state.encode(self._grid, self._table)

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces the contents. A damaged or newer state, or another grid's, raises ValueError."""
        grid, table = _voxel_state.decode(state_dict)
        self._grid.require_same(grid, "state_dict")
        if table is not None:
            self._grid.require_axes(table.columns, "state_dict")
        self._table = table

    # Copies and pickles go through the stored format, so they share nothing and stay readable.

    def __getstate__(self) -> dict[str, Any]:
        grid = self._grid.size, self._grid.origin
        return vars(self) | {"_grid": grid, "_table": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _grid=Grid(*state["_grid"]))
        self.load_state_dict(state["_table"])

    def _table_for(self, columns: Columns, device: torch.device, name: str) -> VoxelTable:
        self._grid.require_axes(columns, name)
        if self._table is None:
            return VoxelTable(columns, device)
        self._table.columns.require_same(columns, name)
        return self._table


def _updated(table: VoxelTable | None) -> VoxelTable:
    if table is None:
        raise RuntimeError(
            "this VoxelAccumulator was never updated, so it has no shape; "
            "if there are no points, update it with an empty [0, D] tensor"
        )
    return table
