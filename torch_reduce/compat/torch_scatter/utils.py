"""How an index lines up with the tensor that it indexes."""

from torch import Tensor


def aligned(index: Tensor, rank: int, dim: int) -> Tensor:
    """A view of `index` with `rank` dimensions.

    A 1-D index lies along `dim`. Any other index keeps its dimensions as the leading ones.
    """
    leading = dim if index.dim() == 1 else 0
    for _ in range(leading):
        index = index.unsqueeze(0)
    for _ in range(rank - index.dim()):
        index = index.unsqueeze(-1)
    return index


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """`src` expanded to the shape of `other`, as an index of the scatter functions is."""
    rank = other.dim()
    return aligned(src, rank, dim + rank if dim < 0 else dim).expand_as(other)
