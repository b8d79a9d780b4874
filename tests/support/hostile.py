"""Seeded data that is hard to sum, and views that are hard to read."""

import math

import numpy as np
import torch
from oracle import FORMATS


def _signs(rng, shape):
    return rng.choice([-1.0, 1.0], shape)


def _between(rng, shape, lowest, highest):
    """Random values with full mantissas, either sign, and exponents from `lowest` to `highest`."""
    exponents = rng.integers(lowest, highest + 1, shape)
    return np.ldexp(_signs(rng, shape) * rng.uniform(1, 1.99, shape), exponents)


def _cancelling(rng, shape, precision, top):
    """Pairs x and -x over the whole range hide a few small values."""
    values = _between(rng, shape, 2 - top, top - 1)
    half = (shape[0] - 1) // 2
    values[half : 2 * half] = -values[:half]
    values[2 * half :] = rng.choice([0.0, 1.0, 2.0 ** (2 - top)]) * rng.normal(size=shape[1])
    return rng.permutation(values)


def _halfway_cases(rng, shape, precision, top):
    """Columns whose sum or mean is a halfway case for rounding, or lies just beside one."""
    values = np.zeros(shape)
    scale = rng.choice([1, shape[0]]) * _signs(rng, shape[1]) if top > 15 else 1
    hair = 2.0 ** -rng.integers(precision + 1, top + precision - 1, shape[1])
    parts = [1 + rng.integers(0, 2, shape[1]) * 2.0 ** (1 - precision), 2.0**-precision]
    for row, part in zip(values, [*parts, hair * rng.integers(-1, 2, shape[1])], strict=False):
        row[:] = part * scale
    return rng.permutation(values)


def _special(rng, shape, precision, top):
    values = rng.normal(size=shape)
    odd = rng.choice([math.nan, -math.nan, math.inf, -math.inf, -0.0, 0.0], rng.integers(1, 3))
    chosen = rng.random(shape) < rng.choice([0.3, 1 / (1 + shape[0])])
    return np.where(chosen, rng.choice(odd, shape), values)


def _outlier(rng, shape, precision, top):
    rare = rng.random(shape) < 2 / (1 + shape[0])
    return np.where(rare, _between(rng, shape, 2 - top, top), rng.normal(size=shape))


def _rising(rng, shape, precision, top):
    exponents = np.linspace(2 - top, top - 1, shape[0]).astype(int)[:, None]
    return np.ldexp(_between(rng, shape, 0, 0), exponents[:: rng.choice([-1, 1])])


def _centered(rng, shape, precision, top):
    values = rng.normal(size=shape)
    return values - values.sum(0) / max(shape[0], 1)


def _saturating(rng, shape, precision, top):
    """Equal values with all-ones mantissas, which use up the room for carries the fastest."""
    value = np.ldexp(2 - 2.0 ** (1 - precision), rng.integers(1 - top, top + 1))
    return np.broadcast_to(value * _signs(rng, shape[1]), shape)


KINDS = {
    "normal": lambda rng, shape, p, top: rng.normal(size=shape),
    "offset": lambda rng, shape, p, top: rng.normal(size=shape) * 50 + min(5e6, 2.0 ** (top - 2)),
    "whole": lambda rng, shape, p, top: rng.integers(-3, 4, shape) * _signs(rng, shape),
    "wide": lambda rng, shape, p, top: _between(rng, shape, 2 - top - p, top),
    "band": lambda rng, shape, p, top: _between(rng, shape, -min(rng.integers(15, 70), top), 0),
    "subnormal": lambda rng, shape, p, top: _between(rng, shape, 1 - top - p, 2 - top),
    "huge": lambda rng, shape, p, top: _between(rng, shape, top - 3, top),
    "cancelling": _cancelling,
    "ties": _halfway_cases,
    "special": _special,
    "outlier": _outlier,
    "rising": _rising,
    "centered": _centered,
    "saturating": _saturating,
}


def values(rng, kind, shape, dtype):
    """A contiguous CPU tensor of one of the `KINDS` of data.

    The data's pattern runs along dimension -2, or along the only dimension.
    """
    if not dtype.is_floating_point:
        if dtype == torch.bool:
            # Any byte but 0 is true. Pillow's 1-bit images hold 255.
            return torch.tensor(rng.choice([0, 0, 0, 1, 2, 128, 255], shape)).byte().view(dtype)
        lowest, highest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        return torch.from_numpy(np.asarray(rng.integers(lowest, highest, shape, endpoint=True))).to(
            dtype
        )
    rows = shape[-2:][0]
    others = (*shape[:-2], *shape[1:][-1:])
    if math.prod(shape) == 0:
        return torch.empty(shape, dtype=dtype)
    array = KINDS[kind](rng, (rows, math.prod(others)), *FORMATS[dtype])
    tensor = torch.from_numpy(np.array(array)).to(dtype).reshape(rows, *others)
    return tensor.movedim(0, max(len(shape) - 2, 0)).contiguous()


def _inside_poison(x, shape):
    """A tensor whose every element would spoil a result that read it."""
    return x.new_full(shape, math.nan if x.is_floating_point() else 1)


def _shifted(x, by):
    return _inside_poison(x, (x.numel() + 2 * by,))[by : by + x.numel()].view(x.shape)


def _sliced(x, dim, extra, step=1):
    shape = list(x.shape)
    shape[dim] = shape[dim] * step + extra
    index = [slice(None)] * x.dim()
    index[dim] = slice(extra // 2, extra // 2 + x.size(dim) * step, step)
    return _inside_poison(x, shape)[tuple(index)]


def _reordered(x, dims):
    return _inside_poison(x, x.permute(dims).shape).permute(np.argsort(dims).tolist())


LAYOUTS = {
    "contiguous": torch.empty_like,
    "unaligned": lambda x: _shifted(x, 1),
    "unaligned_by_7": lambda x: _shifted(x, 7),
    "leading_columns": lambda x: _sliced(x, -1, 1),
    "middle_columns": lambda x: _sliced(x, -1, 8),
    "every_other_column": lambda x: _sliced(x, -1, 0, 2),
    "every_third": lambda x: _sliced(x, 0, 3, 3),
    "channels_first": lambda x: _reordered(x, [*range(x.dim() - 2), *range(x.dim())[:-3:-1]]),
    "reversed_dims": lambda x: _reordered(x, list(range(x.dim()))[::-1]),
}


def laid_out(x, layout):
    """The values of `x` as a view of a larger or reordered tensor."""
    # Copying a bool would turn its byte into 0 or 1.
    raw = x.view(torch.uint8) if x.dtype == torch.bool else x
    return LAYOUTS[layout](raw).copy_(raw).view(x.dtype)
