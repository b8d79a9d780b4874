"""Arguments as eager Python passes them. TorchScript skips all this, as it checks types itself."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor
from torch.overrides import is_tensor_like

if TYPE_CHECKING:

    class _Array(Protocol):
        def tolist(self) -> Any: ...

    Size = float | Sequence[float] | _Array
    Origin = Size | None
else:
    # The forms that TorchScript can take.
    Size = float | int | list[float]
    Origin = Tensor | list[float] | None


class ArgumentTypeError(TypeError, RuntimeError):
    """Also a RuntimeError, which is what the operators raise for any bad argument."""


def _wrong_type(name: str, wanted: str, value: Any, advice: str = "") -> ArgumentTypeError:
    return ArgumentTypeError(
        f"{name} must be {wanted}, but has type {type(value).__name__}{advice}"
    )


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or is_tensor_like(value)  # torch.fx passes proxies.


def _could_be_dim(value: Any) -> bool:
    return isinstance(value, int | tuple | list) or getattr(value, "ndim", None) == 0


def check_tensor(name: str, value: Any) -> None:
    if not _is_tensor(value):
        advice = "; convert it with torch.as_tensor" if hasattr(value, "__array__") else ""
        raise _wrong_type(name, "a Tensor", value, advice)


def check_optional_tensor(name: str, value: Any) -> None:
    if value is not None:
        check_tensor(name, value)


def check_clouds(points: Any, lengths: Any, mask: Any, weights: Any = None) -> None:
    check_tensor("points", points)
    if lengths is None and mask is None and weights is None:
        return
    if not _is_tensor(lengths) and _could_be_dim(lengths):
        advice = ". The second argument is not dim: this always reduces the N of [..., N, C]"
        raise _wrong_type("lengths", "a Tensor", lengths, advice)
    check_optional_tensor("lengths", lengths)
    check_optional_tensor("mask", mask)
    check_optional_tensor("weights", weights)


def check_sum(x: Any, dtype: Any) -> None:
    check_tensor("x", x)
    # The operator would read some integers as the codes of types.
    if dtype is not None and not _is_tensor(dtype) and _could_be_dim(dtype):
        advice = ". The second argument is not dim: this adds all elements"
        raise _wrong_type("dtype", "a torch.dtype", dtype, advice)


def _numbers(name: str, given: Any) -> float | list[float]:
    plain = given.tolist() if hasattr(given, "tolist") else given
    try:
        if isinstance(plain, Sequence) and not isinstance(plain, str):
            return [float(entry) for entry in plain]
        return float(plain)
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            f"{name} must be a real number, or one for each axis, but is {given!r}"
        ) from None


def plain_grid(points: Tensor, size: Size, origin: Origin) -> tuple[list[float], Tensor | None]:
    """`size` and `origin` as the operator takes them."""
    numbers = _numbers("size", size)
    sizes = numbers if isinstance(numbers, list) else [numbers]
    if origin is None:
        return sizes, None
    if not isinstance(origin, Tensor):
        origin = torch.tensor(_numbers("origin", origin), dtype=torch.float64, device=points.device)
    elif not origin.is_floating_point() and not origin.is_complex():
        origin = origin.double()
    return sizes, origin.expand(points.shape[-1:]) if origin.dim() == 0 else origin
