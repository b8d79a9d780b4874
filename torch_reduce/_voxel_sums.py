"""Exact sums for each voxel, in only those words of a `partial` state that any of them needs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_reduce._state import LIMBS, WORDS, carry_of
from torch_reduce.ops import finish, voxelize

# A state's words without its count. Word k of column c has the number c * SUM_WORDS + k.
SUM_WORDS = WORDS - 1
# Whole states are made for this many means at a time: on the CPU, as many as fit its cache.
_STATES = {"cpu": 2**12, "cuda": 2**17}


@dataclass(frozen=True)
class VoxelSums:
    cells: Tensor  # int64 [V, D], all distinct
    words: list[int]
    sums: Tensor  # int64 [V, 1 + len(words)]: the count, then those words
    summands: int = 1  # No word is larger than this many times 2^32.

    def order(self) -> Tensor:
        """The rows in the order of `voxelize`."""
        if len(self.cells) == 0 or self.cells.abs().max() <= 2**53:
            return voxelize(self.cells, [1.0] * self.cells.size(1)).order
        order = torch.arange(len(self.cells), device=self.cells.device)
        for axis in reversed(self.cells.unbind(1)):
            order = order[axis[order].argsort(stable=True)]
        return order

    def carried(self) -> "VoxelSums":
        """The one form of these sums in which words rise, fit an int32, and are not all zero."""
        waiting = dict(zip(self.words, self.sums[:, 1:].unbind(1), strict=True))
        done = {}
        while waiting:
            word = min(waiting)
            values = waiting.pop(word)
            if not values.any():
                continue
            if word % SUM_WORDS >= LIMBS:
                values = values.clamp(max=1)
            elif word % SUM_WORDS < LIMBS - 1:
                carry = carry_of(values)
                values = values - (carry << 32)
                waiting[word + 1] = carry + waiting.get(word + 1, 0)
            if values.any():
                done[word] = values
        return VoxelSums(self.cells, list(done), torch.stack([self.sums[:, 0], *done.values()], 1))

    def means(self, columns: range, dtype: torch.dtype) -> Tensor:
        """`[V, len(columns)]`, each rounded once."""
        voxels = len(self.sums)
        step = max(min(_STATES[self.sums.device.type] // max(len(columns), 1), voxels), 1)
        states = self.sums.new_zeros(step, len(columns), WORDS)
        # Words that follow each other here and in a state are copied together.
        runs: list[list[int]] = []
        for place, word in enumerate(self.words, 1):
            column, k = divmod(word, SUM_WORDS)
            if column not in columns:
                continue
            if k > 0 and place > 1 and self.words[place - 2] == word - 1:
                runs[-1][-1] += 1
            else:
                runs.append([place, column - columns.start, k, 1])
        means = self.sums.new_empty(voxels, len(columns), dtype=dtype)
        for sums, own in zip(self.sums.split(step), means.split(step), strict=True):
            some = states[: len(sums)]
            some[..., -1] = sums[:, :1]
            for place, column, k, length in runs:
                some[:, column, k : k + length] = sums[:, place : place + length]
            own.copy_(finish(some, "mean", dtype))
        return means
