"""Seeded random choices of sizes, values, lists and layouts."""

import math
from dataclasses import dataclass

import hostile
import numpy as np
import oracle
import torch

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
COLUMNS = [1, 2, 3, 3, 3, 3, 4, 5, 6, 7, 8, 13, 16, 17, 33, 64, 65, 128, 130, 260, 1027]
# The oracle rounds about 30,000 results a second.
MOST_RESULTS = 3000


@dataclass
class Draw:
    """The random choices of one case, which has up to `elements` values."""

    rng: np.random.Generator
    elements: int

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def size(self, most):
        """A size up to `most`, uniform on a log scale, and often next to a power of two."""
        size = int(np.exp(self.rng.uniform(0, np.log(most + 2)))) - 1
        if self.chance(0.3):
            size = 2 ** size.bit_length() // 2 + self.pick([-1, 0, 1])
        return most if self.chance(0.1) else min(max(size, 0), most)

    def values(self, shape, integers=False, dtype=None):
        dtype = dtype or self.pick(INTEGERS if integers else [*oracle.FLOATS, torch.float32])
        return hostile.values(self.rng, self.pick(list(hostile.KINDS)), shape, dtype)

    def indices(self, array):
        return torch.from_numpy(np.asarray(array)).to(self.pick([torch.int32, torch.int64]))

    def dtype(self, needed=False):
        return self.pick(oracle.FLOATS) if needed or self.chance(0.25) else None

    def clouds(self, most_columns=2000, integers=False, flat=True):
        columns = self.pick([c for c in COLUMNS if c <= most_columns])
        results = columns if flat else columns**2
        batch = self.pick([(), (), (self.size(MOST_RESULTS // results),), (2, 3)])
        rows = self.size(self.elements // max(results * int(np.prod(batch)), 1))
        shape = (rows,) if flat and not batch and self.chance(0.1) else (*batch, rows, columns)
        case = {"points": self.values(shape, integers), "skip_nonfinite": self.chance(0.2)}
        if self.chance(0.2):
            case["lengths"] = self.indices(self.rng.integers(0, rows + 1, batch))
        if self.chance(0.2):
            share = self.pick([0.01, 0.5, 0.99])
            case["mask"] = torch.from_numpy(self.rng.random(self.row_shape(batch, rows)) < share)
        return case, (batch, rows)

    def row_shape(self, batch, rows):
        return self.pick([(*batch, rows), (*batch, rows), (rows,), (*batch, 1), (*batch[1:], rows)])

    def cloud_weights(self, shape):
        return self.values((*self.row_shape(*shape), 1), self.chance(0.15)).squeeze(-1)

    def groups(self):
        columns = self.pick(COLUMNS)
        rows = self.size(self.elements // columns)
        integers, reduce = self.chance(0.15), self.pick(["sum", "mean", "mean", "min", "max"])
        halves = (2, columns // 2) if columns % 2 == 0 else (1, columns)
        trailing = self.pick([(columns,), (columns,), halves]) if columns > 1 else ()
        x = self.values((rows, columns), integers).reshape(rows, *trailing)
        dtype = self.dtype(integers and reduce == "mean")
        case = {"x": x, "reduce": reduce, "fill": self.pick([0, 1]), "dtype": dtype}
        return case, rows, self.size(MOST_RESULTS // columns)

    def skewed(self, size):
        """Numbers in [0, 1): uniform, or crowded near 0 so that groups differ greatly in length."""
        return self.rng.random(size) ** self.pick([1, 1, 4, 40])

    def ptr(self, rows, groups):
        ptr = np.sort((self.skewed(groups + 1) * (rows + 1)).astype(np.int64))
        if self.chance(0.7):
            ptr[0], ptr[-1] = 0, rows
        return self.indices(ptr)

    def index(self, rows, groups):
        index = (self.skewed(rows) * groups).astype(np.int64)
        index[self.rng.random(rows) < (self.pick([0, 0, 0.2]) if groups else 1)] = -3
        return self.indices(np.sort(index) if self.chance(0.3) else index)

    def grouping(self, rows, columns):
        groups = self.size(MOST_RESULTS // columns)
        if self.chance(0.5):
            return {"ptr": self.ptr(rows, groups)}
        return {"index": self.index(rows, groups), "num_groups": groups}

    def rows(self, rows, trailing, integers=False, dtype=None):
        """Values of shape `[rows, *trailing]`, whose pattern runs along the rows."""
        return self.values((rows, math.prod(trailing)), integers, dtype).reshape(rows, *trailing)

    def features(self, integers=False):
        """Rows of one or several heads, and how many such rows a case may read."""
        heads, width = self.pick([1, 1, 2, 3, 4, 8]), self.pick([*COLUMNS[:-1], 12, 24, 32, 40])
        trailing = self.pick([(), (width,), (width,), (heads, width), (heads, width)])
        most = self.elements // math.prod(trailing)
        return self.rows(self.size(most), trailing, integers), most

    def order(self, rows, most):
        return self.indices((self.skewed(self.size(most) if rows else 0) * rows).astype(np.int64))

    def like(self, tensor):
        """An incoming gradient or a tangent for `tensor`. It is sometimes an expanded view."""
        expands = self.chance(0.2)
        shape = [min(size, 1) if expands and self.chance(0.6) else size for size in tensor.shape]
        rows = self.rows(math.prod(shape[:1]), shape[1:], dtype=tensor.dtype)
        return rows.reshape(shape).expand(tensor.shape)

    def layout(self):
        return self.pick(["contiguous"] * 4 + list(hostile.LAYOUTS))

    def some(self, options):
        """All of the options, or less often a single one."""
        return options if self.chance(0.6) else [self.pick(options)]
