"""Exact sums and means of data that arrives in pieces."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from torch_reduce import _state
from torch_reduce.ops import finish, partial
from torch_reduce.preprocessing import point_mean_type

# Far below the 2^30 states that may add up, so that any two accumulators can merge.
_SUMMANDS_BEFORE_CARRY = 2**16


class Accumulator:
    """Each column's sum and mean over chunks, with the bits of one call on all of them.

    Chunks may differ in type and device, and integers count as float64. Results lie on the first
    one's device. A method that raises leaves the accumulator as it was. It has no lock: give each
    thread its own, and merge.
    """

    def __init__(self) -> None:
        self._replace(None, None)

    def update(
        self,
        points: Tensor,
        lengths: Tensor | None = None,
        mask: Tensor | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        """Adds a `[..., N, C]` chunk; only N may differ between chunks. Arguments as in `mean`."""
        state = partial(points, lengths, mask, skip_nonfinite)
        if state.shape[-2:-1] == (0,):
            raise ValueError(f"points must have a column, but has shape {list(points.shape)}")
        self._add("points", state, point_mean_type(points.dtype), 1)

    def merge(self, other: "Accumulator") -> None:
        """Adds what `other` has seen, and leaves `other` as it is."""
        if not isinstance(other, Accumulator):
            raise TypeError(f"other must be an Accumulator, but is a {type(other).__name__}")
        if other._state is not None and other._dtype is not None:
            self._add("other", other._state, other._dtype, other._summands)

    def all_reduce(self, group: "torch.distributed.ProcessGroup | None" = None) -> None:
        """Merges the accumulators of all ranks into each, with one integer `all_reduce`.

        Every rank must have had an update of the same shape, if only of `[0, C]`.
        """
        state, dtype = self._contents()
        types = list(_state.FLOAT_TYPES.values())
        own_type = state.new_tensor([dtype == candidate for candidate in types])
        message = torch.cat([_state.carried(state).flatten(), own_type])
        torch.distributed.all_reduce(message, group=group)
        words, ranks_by_type = message.split([state.numel(), len(types)])
        seen = [kind for kind, ranks in zip(types, ranks_by_type.tolist(), strict=True) if ranks]
        self._replace(
            _state.carried(words.view_as(state)), functools.reduce(torch.promote_types, seen)
        )

    @property
    def count(self) -> Tensor:
        """The points kept so far in each cloud: int64, `[...]`."""
        if self._state is None:
            return torch.zeros((), dtype=torch.int64)
        counts = self._state[..., -1]
        return (counts[..., 0] if counts.dim() else counts).clone()

    def sum(self, dtype: torch.dtype | None = None) -> Tensor:
        """`[..., C]`, in `dtype` or else the promotion of the types seen."""
        state, seen = self._contents()
        return finish(state, "sum", seen if dtype is None else dtype)

    def mean(self, dtype: torch.dtype | None = None) -> Tensor:
        """As `sum`. A cloud with no point gives NaN."""
        state, seen = self._contents()
        return finish(state, "mean", seen if dtype is None else dtype)

    def state_dict(self) -> dict[str, Any]:
        """A copy that `torch.save` can store and that loads with `weights_only=True`."""
        return _state.encode(self._state, self._dtype)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces the contents. A damaged or newer state raises ValueError."""
        self._replace(*_state.decode(state_dict))

    def _replace(self, state: Tensor | None, dtype: torch.dtype | None, summands: int = 1) -> None:
        # States are never changed in place, so accumulators may share one.
        self._state = state
        self._dtype = dtype
        self._summands = summands

    def _contents(self) -> tuple[Tensor, torch.dtype]:
        if self._state is None or self._dtype is None:
            raise RuntimeError(
                "this Accumulator was never updated, so it has no shape; "
                "if there are no points, update it with an empty [0, C] tensor"
            )
        return self._state, self._dtype

    def _add(self, name: str, state: Tensor, dtype: torch.dtype, summands: int) -> None:
        if self._state is None or self._dtype is None:
            return self._replace(state, dtype, summands)
        if state.shape != self._state.shape:
            raise ValueError(
                f"{name} must give results of shape {list(self._state.shape[:-1])}, as earlier "
                f"updates did, but gives {list(state.shape[:-1])}"
            )
        total = self._state + state.to(self._state.device)
        summands += self._summands
        if summands >= _SUMMANDS_BEFORE_CARRY:
            total, summands = _state.carried(total), 1
        return self._replace(total, torch.promote_types(self._dtype, dtype), summands)
