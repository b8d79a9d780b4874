"""The whole models as PyG's users write them, with PyG's own layers where it has them."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
import torch_geometric.nn
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.cases import models
from benchmarks.cases.case import Case
from benchmarks.peers.toolkits import Toolkit, weighted


class FilterConv(torch_geometric.nn.MessagePassing):
    def forward(self, x: Tensor, edge_index: Tensor, weights: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x, weights=weights)

    def message(self, x_j: Tensor, weights: Tensor) -> Tensor:
        return weighted(x_j, weights)


class PyG(Toolkit):
    """Outside a layer, PyG's users gather with torch's indexing."""

    def __init__(self) -> None:
        self.conv = FilterConv()

    def scatter(self, x: Tensor, index: Tensor, groups: int, reduce: str) -> Tensor:
        return peers.pyg_scatter(x, index, groups, reduce)

    def weighted_sum(
        self, x: Tensor, source: Tensor | None, target: Tensor, groups: int, weights: Tensor | None
    ) -> Tensor:
        assert source is not None and groups == len(x), "a layer sends from nodes to nodes"
        return self.conv(x, torch.stack([source, target]), weights)


class EdgeConv(models.EdgeConv):
    def __init__(self, kit: Toolkit) -> None:
        super().__init__(kit)
        start = copy.deepcopy(self.layers.state_dict())
        self.convs = nn.ModuleList(torch_geometric.nn.EdgeConv(layer) for layer in self.layers)
        self.layers.load_state_dict(start)  # PyG has drawn new weights.

    def forward(self, x: Tensor, source: Tensor, target: Tensor, truth: Tensor) -> Tensor:
        edges = torch.stack([source, target])
        for conv in self.convs:
            x = conv(x, edges)
        return models.classification_loss(self.head(x), truth)


class PointTransformer(models.PointTransformer):
    def __init__(self, kit: Toolkit) -> None:
        super().__init__(kit)
        self.convs = nn.ModuleList()
        for parts in zip(self.query, self.key, self.value, self.encode, self.attend, strict=True):
            width = self.WIDTH
            conv = torch_geometric.nn.PointTransformerConv(width, width, add_self_loops=False)
            conv.lin_dst, conv.lin_src, conv.lin, conv.pos_nn, conv.attn_nn = parts
            self.convs.append(conv)

    def forward(self, positions: Tensor, source: Tensor, target: Tensor, truth: Tensor) -> Tensor:
        x, edges = self.stem(positions), torch.stack([source, target])
        for conv in self.convs:
            x = x + conv(x, positions, edges).relu()
        return models.classification_loss(self.head(x), truth)


def cases() -> Iterator[Case]:
    with_layers = {models.EdgeConv: EdgeConv, models.PointTransformer: PointTransformer}
    for model in models.MODELS:
        yield models.case_of(model, partial(with_layers.get(model, model), PyG()), "patched PyG")
