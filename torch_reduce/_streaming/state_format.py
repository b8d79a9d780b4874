"""The words of a `partial` state, and the format in which an Accumulator stores one."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# The words of a state are the signed 32-bit limbs, lowest first; then how often NaN, +inf and -inf
# were seen; then the count.
LIMBS = 68
WORDS = LIMBS + 4
FLOAT_TYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}
FORMAT_VERSION = 1


def type_name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def carried(state: Tensor) -> Tensor:
    """A copy of `state` with its carries propagated.

    The sums are the same, but the words are as small as a single state's, so the copy is ready for
    2^30 more additions.
    """
    state = state.clone()
    carry = (state[..., : LIMBS - 1] + 2**31) >> 32
    state[..., : LIMBS - 1] -= carry << 32
    state[..., 1:LIMBS] += carry
    state[..., LIMBS:-1].clamp_(max=1)
    return state


class StoredState:
    """The checks that both accumulators' stored formats share."""

    def __init__(
        self, entries: Mapping[str, Any], owner: str, newest: int, keys: list[str]
    ) -> None:
        self.entries, self._owner = entries, owner
        self.require(isinstance(entries, Mapping), f"it is a {type(entries).__name__}, not a dict")
        version = entries.get("format_version")
        self.require(type(version) is int and version >= 1, f"format_version is {version!r}")
        if entries["format_version"] > newest:
            raise ValueError(
                f"state_dict has format version {version}, but this torch_reduce reads up to "
                f"{newest}; upgrade it"
            )
        keys = ["format_version", *keys, "checksum"]
        self.require(entries.keys() == set(keys), f"its keys are {list(entries)}, not {keys}")

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise ValueError(f"state_dict is damaged or is not {self._owner}'s: {problem}")

    def require_entry(self, key: str, condition: bool) -> None:
        self.require(condition, f"{key} is {self.entries[key]!r}")

    def tensor(self, key: str, dtype: torch.dtype) -> Tensor:
        value: Tensor = self.entries[key]
        is_tensor = isinstance(value, Tensor) and value.dtype == dtype
        self.require(is_tensor, f"{key} is not {type_name(dtype)}")
        is_dense = value.layout == torch.strided and not value.is_nested
        self.require(is_dense and not value.is_meta, f"{key} is not a dense tensor with data")
        return value

    def require_checksum(self, expected: int) -> None:
        checksum = self.entries["checksum"]
        self.require(type(checksum) is int and checksum == expected, "its checksum does not match")


def _checksum(state: Tensor | None, name: str | None) -> int:
    words = [] if state is None else [*state.shape, *state.flatten().tolist()]
    return zlib.crc32(" ".join(map(str, [name, *words])).encode())


def encode(state: Tensor | None, dtype: torch.dtype | None) -> dict[str, Any]:
    stored = None if state is None else carried(state)
    return {
        "format_version": FORMAT_VERSION,
        "dtype": type_name(dtype),
        "state": stored,
        "checksum": _checksum(stored, type_name(dtype)),
    }


def decode(entries: Mapping[str, Any]) -> tuple[Tensor | None, torch.dtype | None]:
    stored = StoredState(entries, "an Accumulator", FORMAT_VERSION, ["dtype", "state"])
    state, name = entries["state"], entries["dtype"]
    if state is not None or name is not None:
        stored.require_entry("dtype", isinstance(name, str) and name in FLOAT_TYPES)
        shape = stored.tensor("state", torch.int64).shape
        has_shape = shape[-1:] == (WORDS,) and shape[-2:-1] != (0,)
        stored.require(has_shape, f"state is not int64 [..., {WORDS}] with a column")
    stored.require_checksum(_checksum(state, name))
    return (None, None) if state is None else (state.clone(), FLOAT_TYPES[name])
