"""The sums that an Accumulator holds, and how the sums of several ranks are added."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_reduce._streaming.ranks import Header, Holds, Ranks, Shard
from torch_reduce._streaming.state_format import FLOAT_TYPES, WORDS, carried, type_name
from torch_reduce.ops import finish, partial
from torch_reduce.preprocessing import point_mean_type

# Up to 2^30 states may be added without propagating carries. Staying far below that limit lets any
# two accumulators merge.
_SUMMANDS_BEFORE_CARRY = 2**16


@dataclass(frozen=True)
class ColumnSums:
    """Each column's sum and count.

    `state` is never changed in place, so accumulators may share a ColumnSums.
    """

    state: Tensor  # As `partial` gives it.
    dtype: torch.dtype  # The promotion of the types seen.
    summands: int = 1  # The number of states added since the carries were last propagated.

    @staticmethod
    def of(
        points: Tensor,
        lengths: Tensor | None = None,
        mask: Tensor | None = None,
        skip_nonfinite: bool = False,
    ) -> "ColumnSums":
        state = partial(points, lengths, mask, skip_nonfinite)
        if state.shape[-2:-1] == (0,):
            raise ValueError(f"points must have a column, but has shape {list(points.shape)}")
        return ColumnSums(state, point_mean_type(points.dtype))

    @property
    def device(self) -> torch.device:
        return self.state.device

    @property
    def shape(self) -> list[int]:
        """The shape of the results."""
        return list(self.state.shape[:-1])

    def tensors(self) -> list[Tensor]:
        return [self.state]

    def counts(self) -> Tensor:
        counts = self.state[..., -1]
        return (counts[..., 0] if counts.dim() else counts).clone()

    def rounded(self, reduce: str, dtype: torch.dtype | None = None) -> Tensor:
        return finish(self.state, reduce, self.dtype if dtype is None else dtype)

    def added_to(self, earlier: "ColumnSums | None", name: str) -> "ColumnSums":
        if earlier is None:
            return self
        if self.shape != earlier.shape:
            raise ValueError(
                f"{name} must give results of shape {earlier.shape}, as earlier updates did, "
                f"but gives {self.shape}"
            )
        total = earlier.state + self.state.to(earlier.device)
        summands = earlier.summands + self.summands
        if summands >= _SUMMANDS_BEFORE_CARRY:
            total, summands = carried(total), 1
        return ColumnSums(total, torch.promote_types(earlier.dtype, self.dtype), summands)


def shard_of(sums: ColumnSums | None) -> Shard[ColumnSums | None]:
    if sums is None:
        return Shard(None)
    empty = Holds.EMPTY_SHAPE if sums.shape else Holds.EMPTY_LIST
    holds = Holds.POINTS if sums.counts().any() else empty
    details = {"shape": sums.shape, "dtype": type_name(sums.dtype)}
    return Shard(sums, holds, sums.device, f"results of shape {sums.shape}", details)


def over_ranks(
    ranks: Ranks, headers: Sequence[Header], sums: ColumnSums | None, device: torch.device
) -> ColumnSums:
    """The total of all ranks, in the shape and the promoted type of `headers`.

    A rank with another shape holds no point, and adds zeros.
    """
    shape = headers[0]["shape"]
    if sums is not None and sums.shape == shape:
        state = carried(sums.state)
    else:
        state = torch.zeros(*shape, WORDS, dtype=torch.int64, device=device)
    types = [FLOAT_TYPES[header["dtype"]] for header in headers]
    return ColumnSums(carried(ranks.add_up(state)), functools.reduce(torch.promote_types, types))
