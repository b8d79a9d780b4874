"""Seeded random calls of each operator, over types and layouts, checked against the oracle."""

import os
from dataclasses import dataclass

import hostile
import numpy as np
import oracle
import torch

import torch_reduce
from torch_reduce._library import build_record


def devices():
    if not torch.cuda.is_available() or os.environ.get("TORCH_REDUCE_CUDA") == "0":
        return ["cpu"]
    if not build_record()["cuda"]:
        raise RuntimeError(
            f"there is a GPU, but the build cannot use it, as {build_record()['why_no_cuda']}; "
            "set TORCH_REDUCE_CUDA=0 to test the CPU alone"
        )
    return ["cpu", "cuda"]


DEVICES = devices()
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
COLUMNS = [1, 2, 3, 3, 3, 3, 4, 5, 6, 7, 8, 13, 16, 17, 33, 64, 65, 128, 130, 260, 1027]
# The oracle rounds about 30,000 results a second.
MOST_RESULTS = 3000


def via_states(points, lengths=None, mask=None, skip_nonfinite=False, reduce="sum", dtype=None):
    return torch_reduce.finish(
        torch_reduce.partial(points, lengths, mask, skip_nonfinite), reduce, dtype
    )


def states_oracle(points, lengths=None, mask=None, skip_nonfinite=False, reduce="sum", dtype=None):
    fill = 0 if reduce == "sum" else float("nan")
    return oracle.column_results(reduce, points, lengths, mask, skip_nonfinite, fill, dtype)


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
        """Even on a log scale, and often next to a power of two."""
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
        """In [0, 1): even, or crowded so that groups differ greatly in length."""
        return self.rng.random(size) ** self.pick([1, 1, 4, 40])


def sum_case(draw):
    shape = [draw.size(draw.elements)]
    for _ in range(draw.pick([0, 0, 1, 2])):
        shape.insert(draw.pick([0, 1]), draw.size(draw.elements // max(int(np.prod(shape)), 1)))
    x = draw.values(tuple(shape), draw.chance(0.15))
    return torch_reduce.sum, oracle.flat_sum, {"x": x, "dtype": draw.dtype()}


def mean_case(draw):
    integers = draw.chance(0.1)
    case, shape = draw.clouds(integers=integers)
    if draw.chance(0.3):
        case["weights"] = draw.values((*draw.row_shape(*shape), 1)).squeeze(-1)
    case |= {
        "keepdim": draw.chance(0.2),
        "fill": draw.pick([None, 0.1]),
        "dtype": draw.dtype(integers),
    }
    return torch_reduce.mean, oracle.mean, case


def bounds_case(draw):
    case = draw.clouds()[0] | {"keepdim": draw.chance(0.2), "fill": draw.pick([None, -7])}
    return torch_reduce.bounds, oracle.bounds, case


def covariance_case(draw):
    case = draw.clouds(16, flat=False)[0] | {
        "correction": draw.pick([0, 1, 3, -1]),
        "dtype": draw.dtype(),
    }
    return torch_reduce.covariance, oracle.covariance, case


def states_case(draw):
    case = draw.clouds()[0] | {"reduce": draw.pick(["sum", "mean"]), "dtype": draw.dtype(True)}
    return via_states, states_oracle, case


def segment_case(draw):
    case, rows, groups = draw.groups()
    if rows and draw.chance(0.3):
        case["order"] = draw.indices(draw.rng.integers(0, rows, draw.size(rows * 2)))
        rows = len(case["order"])
    ptr = np.sort((draw.skewed(groups + 1) * (rows + 1)).astype(np.int64))
    if draw.chance(0.7):
        ptr[0], ptr[-1] = 0, rows
    return torch_reduce.segment, oracle.segment, case | {"ptr": draw.indices(ptr)}


def scatter_case(draw):
    case, rows, groups = draw.groups()
    index = (draw.skewed(rows) * groups).astype(np.int64)
    index[draw.rng.random(rows) < (draw.pick([0, 0, 0.2]) if groups else 1)] = -3
    index = draw.indices(np.sort(index) if draw.chance(0.3) else index)
    return torch_reduce.scatter, oracle.scatter, case | {"index": index, "num_groups": groups}


def voxelize_case(draw):
    rows, dimensions = draw.size(draw.elements // 16), draw.pick([1, 2, 3, 3, 4])
    kind = draw.pick(["normal", "offset", "whole", "special"])
    case = {"points": hostile.values(draw.rng, kind, (rows, dimensions), draw.pick(oracle.FLOATS))}
    case["size"] = [
        draw.pick([1e-11, 0.01, 0.1, 1.0, 30.0]) for _ in range(draw.pick([1, dimensions]))
    ]
    if draw.chance(0.4):
        case["batch"] = draw.indices(draw.rng.integers(-1, 4, rows) * draw.pick([1, 2**28]))
    if draw.chance(0.4):
        case["origin"] = hostile.values(draw.rng, "normal", (dimensions,), draw.pick(oracle.FLOATS))
    return torch_reduce.voxelize, oracle.voxelize, case


CASES = {
    "sum": sum_case,
    "mean": mean_case,
    "bounds": bounds_case,
    "covariance": covariance_case,
    "states": states_case,
    "segment": segment_case,
    "scatter": scatter_case,
    "voxelize": voxelize_case,
}


def check(name, seed, elements, devices=DEVICES):
    """Runs one case on each device, and returns the number of rounded results in it."""
    draw = Draw(np.random.default_rng([seed, list(CASES).index(name)]), elements)
    function, reference, case = CASES[name](draw)
    expected = reference(**case)
    tensors = {k: v for k, v in case.items() if isinstance(v, torch.Tensor)}
    layouts = {k: draw.pick(["contiguous"] * 4 + list(hostile.LAYOUTS)) for k in tensors}
    described = case | {k: (v.dtype, tuple(v.shape), layouts[k]) for k, v in tensors.items()}
    for device in devices:
        placed = {
            k: hostile.laid_out(v.to(device), layouts[k]) if v.dim() else v.to(device)
            for k, v in tensors.items()
        }
        context = f"check({name!r}, {seed}, {elements}) on {device}: {described}"
        oracle.assert_same_bits(function(**(case | placed)), expected, context)
    if name == "voxelize":
        return 0
    return sum(part.numel() for part in (expected if isinstance(expected, tuple) else [expected]))
