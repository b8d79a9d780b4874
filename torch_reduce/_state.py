"""The words of a `partial` state, and the format in which an Accumulator stores one."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# Signed 32-bit limbs, lowest first; then how often NaN, +inf and -inf were seen; then the count.
LIMBS = 68
WORDS = LIMBS + 4
FLOAT_TYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}
FORMAT_VERSION = 1


def carried(state: Tensor) -> Tensor:
    """The same sums with words as small as a single state's, ready for 2^30 more additions."""
    state = state.clone()
    carry = (state[..., : LIMBS - 1] + 2**31) >> 32
    state[..., : LIMBS - 1] -= carry << 32
    state[..., 1:LIMBS] += carry
    state[..., LIMBS:-1].clamp_(max=1)
    return state


def _checksum(state: Tensor | None, type_name: str | None) -> int:
    words = [] if state is None else [*state.shape, *state.flatten().tolist()]
    return zlib.crc32(" ".join(map(str, [type_name, *words])).encode())


def encode(state: Tensor | None, dtype: torch.dtype | None) -> dict[str, Any]:
    type_name = None if dtype is None else str(dtype).removeprefix("torch.")
    stored = None if state is None else carried(state)
    return {
        "format_version": FORMAT_VERSION,
        "dtype": type_name,
        "state": stored,
        "checksum": _checksum(stored, type_name),
    }


def decode(stored: Mapping[str, Any]) -> tuple[Tensor | None, torch.dtype | None]:
    def require(condition: bool, problem: str) -> None:
        if not condition:
            raise ValueError(f"state_dict is damaged or is not an Accumulator's: {problem}")

    require(isinstance(stored, Mapping), f"it is a {type(stored).__name__}, not a dict")
    version = stored.get("format_version")
    require(type(version) is int and version >= 1, f"format_version is {version!r}")
    if stored["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"state_dict has format version {version}, but this torch_reduce reads up to "
            f"{FORMAT_VERSION}; upgrade it"
        )
    keys = encode(None, None).keys()
    require(stored.keys() == keys, f"its keys are {list(stored)}, not {list(keys)}")
    state, type_name = stored["state"], stored["dtype"]
    if state is not None or type_name is not None:
        require(isinstance(type_name, str) and type_name in FLOAT_TYPES, f"dtype is {type_name!r}")
        is_state = isinstance(state, Tensor) and state.dtype == torch.int64
        require(is_state, f"state is not int64 [..., {WORDS}]")
        is_dense = state.layout == torch.strided and not state.is_nested
        require(is_dense and not state.is_meta, "state is not a dense tensor with data")
        has_shape = state.shape[-1:] == (WORDS,) and state.shape[-2:-1] != (0,)
        require(has_shape, f"state is not int64 [..., {WORDS}] with a column")
    checksum = stored["checksum"]
    matches = type(checksum) is int and checksum == _checksum(state, type_name)
    require(matches, "its checksum does not match")
    return (None, None) if state is None else (state.clone(), FLOAT_TYPES[type_name])
