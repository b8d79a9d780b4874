"""The reductions and gathers that training needs, as each library's users write them."""

import importlib
from types import ModuleType

import torch
from torch import Tensor

import torch_reduce
from benchmarks import peers
from torch_reduce import compat


def weighted(x: Tensor, weights: Tensor | None) -> Tensor:
    return x if weights is None else x * weights[(..., *[None] * (x.dim() - weights.dim()))]


class Toolkit:
    """Uses torch alone. Each subclass overrides the steps that its library has a function for."""

    def gather(self, x: Tensor, index: Tensor) -> Tensor:
        """A gather as graph libraries write it."""
        return x.index_select(0, index)

    def unpool(self, x: Tensor, index: Tensor) -> Tensor:
        """A gather as point-cloud libraries write it. Its backward sorts, with no atomics."""
        return x[index]

    def scatter(self, x: Tensor, index: Tensor, groups: int, reduce: str) -> Tensor:
        ways = {
            "sum": peers.index_add_sum,
            "mean": peers.index_add_mean,
            "max": peers.scatter_reduce_max,
        }
        return ways[reduce](x, index, groups)

    def segment(
        self, x: Tensor, ptr: Tensor, order: Tensor | None, index: Tensor, reduce: str
    ) -> Tensor:
        """`index` has the group of each row of `x`, and so says the same as `ptr` and `order`."""
        return self.scatter(x, index, len(ptr) - 1, reduce)

    def weighted_sum(
        self, x: Tensor, source: Tensor | None, target: Tensor, groups: int, weights: Tensor | None
    ) -> Tensor:
        messages = x if source is None else self.gather(x, source)
        return self.scatter(weighted(messages, weights), target, groups, "sum")

    def softmax(self, x: Tensor, index: Tensor, groups: int) -> Tensor:
        powers = (x - self.gather(self.scatter(x.detach(), index, groups, "max"), index)).exp()
        return powers / self.gather(self.scatter(powers, index, groups, "sum"), index)


class TorchScatter(Toolkit):
    def __init__(self, library: ModuleType) -> None:
        self.library = library

    def scatter(self, x: Tensor, index: Tensor, groups: int, reduce: str) -> Tensor:
        return self.library.scatter(x, index, 0, dim_size=groups, reduce=reduce)

    def segment(
        self, x: Tensor, ptr: Tensor, order: Tensor | None, index: Tensor, reduce: str
    ) -> Tensor:
        return self.library.segment_csr(x if order is None else x[order], ptr, reduce=reduce)


class SegmentReduce(Toolkit):
    def segment(
        self, x: Tensor, ptr: Tensor, order: Tensor | None, index: Tensor, reduce: str
    ) -> Tensor:
        rows = x if order is None else x[order]
        return torch.segment_reduce(rows, reduce, offsets=ptr, unsafe=True)


class Ours(Toolkit):
    def gather(self, x: Tensor, index: Tensor) -> Tensor:
        return torch_reduce.gather(x, index)

    unpool = gather

    def scatter(self, x: Tensor, index: Tensor, groups: int, reduce: str) -> Tensor:
        return torch_reduce.scatter(x, index, groups, reduce)

    def segment(
        self, x: Tensor, ptr: Tensor, order: Tensor | None, index: Tensor, reduce: str
    ) -> Tensor:
        return torch_reduce.segment(x, ptr, reduce, order)

    def weighted_sum(
        self, x: Tensor, source: Tensor | None, target: Tensor, groups: int, weights: Tensor | None
    ) -> Tensor:
        return torch_reduce.scatter(x, target, groups, "sum", order=source, weights=weights)

    def softmax(self, x: Tensor, index: Tensor, groups: int) -> Tensor:
        return torch_reduce.group_softmax(x, index, groups)


OURS = Ours()
OUR_TORCH_SCATTER = TorchScatter(compat.torch_scatter)
# torch comes first, as results are checked against the first peer.
PEERS = {"torch": Toolkit()}
if peers.is_installed("torch_scatter"):
    PEERS["torch_scatter"] = TorchScatter(importlib.import_module("torch_scatter"))
