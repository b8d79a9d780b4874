"""Checks of shapes, types and options. `_entries.py` checks what an index holds."""

import operator
from typing import Any

import torch
from torch import Tensor

from torch_reduce._arguments import ArgumentTypeError, check_optional_tensor, check_tensor
from torch_reduce._transforms.graphs import require_example_shapes, surely


def check_arguments(src: Tensor, name: str, index: Tensor, out: Tensor | None) -> None:
    if not torch.jit.is_scripting():
        check_tensor("src", src)
        check_tensor(name, index)
        check_optional_tensor("out", out)
        require_example_shapes(src, index, out)
    if index.dtype != torch.int64 and index.dtype != torch.int32:
        raise RuntimeError(f"{name} must be int32 or int64, but is {index.dtype}")
    if index.device != src.device:
        raise RuntimeError(
            f"{name} must be on the device of src, {src.device}, but is on {index.device}"
        )
    if index.dim() > src.dim():
        raise RuntimeError(
            f"{name} must have at most the {src.dim()} dimensions of src, but has {index.dim()}"
        )


def check_floats(src: Tensor) -> None:
    if not src.is_floating_point():
        raise ValueError(f"src must have a floating-point type, but is {src.dtype}")


def check_real(src: Tensor) -> None:
    if src.is_complex():
        raise RuntimeError(f"src must not be complex for this function, but is {src.dtype}")


def check_out(out: Tensor | None, src: Tensor, dim: int, size: int | None = None) -> None:
    """Checks that `out` has the dtype, device and shape of `src`, except along `dim`.

    Along `dim`, `out` must have `size` entries if `size` is given.
    """
    if out is None:
        return
    if out.dtype != src.dtype or out.device != src.device:
        raise RuntimeError(
            f"out must have the type and device of src, {src.dtype} on {src.device}, but is "
            f"{out.dtype} on {out.device}"
        )
    shape = list(src.shape)
    if out.dim() == src.dim():
        shape[dim] = out.size(dim) if size is None else size
    if list(out.shape) != shape:
        raise RuntimeError(f"out must have shape {shape}, but has shape {list(out.shape)}")


def counted_from_left(dim: int, src: Tensor) -> int:
    rank = src.dim()
    if dim < -rank or dim >= rank:
        raise IndexError(f"dim is {dim}, but src has {rank} dimensions")
    return dim + rank if dim < 0 else dim


def last_dim(name: str, index: Tensor) -> int:
    if index.dim() == 0:
        raise RuntimeError(f"{name} must have at least one dimension")
    return index.dim() - 1


def _whole_number(dim_size: Any) -> Any:
    """`dim_size` as an integer. Callers also pass `index.max() + 1`, or a NumPy integer."""
    if isinstance(dim_size, (int, torch.SymInt)):
        return dim_size
    if isinstance(dim_size, Tensor) and dim_size.numel() == 1:
        return _whole_number(dim_size.item())
    if not hasattr(dim_size, "__index__") or isinstance(dim_size, Tensor):
        raise ArgumentTypeError(f"dim_size must be an integer, but is {dim_size!r}")
    return operator.index(dim_size)


def checked_dim_size(dim_size: int) -> int:
    if not torch.jit.is_scripting():
        dim_size = _whole_number(dim_size)
    # In a graph `dim_size` may depend on the data, and cannot be checked here. The operators check
    # it too.
    if not torch.compiler.is_compiling() and surely(dim_size < 0):
        raise RuntimeError(f"dim_size must not be negative, but is {dim_size}")
    return dim_size


def reduction_named(reduce: str, takes_mul: bool) -> str:
    if reduce == "add":
        return "sum"
    if reduce in ("sum", "mean", "min", "max") or (takes_mul and reduce == "mul"):
        return reduce
    product = '"mul", ' if takes_mul else ""
    raise ValueError(
        f'reduce must be "sum", "add", {product}"mean", "min" or "max", but is "{reduce}"'
    )
