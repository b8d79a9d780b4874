"""How the ranks of a group come to agree before any of them sends data.

Each rank first sends every other a header that describes its data, or the error that it has met.
All ranks then check the same headers, so all raise or none does, and the group stays in step.
"""

import enum
import json
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torch_reduce._arguments import ArgumentTypeError
from torch_reduce._streaming.locks import locked

if TYPE_CHECKING:
    from _thread import RLock

Group: TypeAlias = "dist.ProcessGroup | None"
Header: TypeAlias = dict[str, Any]
_Data = TypeVar("_Data")
_Result = TypeVar("_Result")

# Nearly every header fits into this many bytes. If all do, one collective carries the headers.
_HEADER_BYTES = 512
# An exchange is several collectives, which must not interleave with those of another thread.
_group_locks: "weakref.WeakKeyDictionary[Any, RLock]" = weakref.WeakKeyDictionary()


class RankError(ArgumentTypeError, ValueError):
    """The error on the rank that has a bad argument.

    It is also a ValueError, since that is what the other ranks raise.
    """


class Holds(enum.IntEnum):
    """How much data a rank has.

    Only the ranks at the highest level that occurs must agree, and they decide the result's shape.
    """

    NOTHING = 0  # The rank was never updated.
    EMPTY_LIST = 1  # The rank has `torch.tensor([])`, whose shape and type mean nothing.
    EMPTY_SHAPE = 2  # The rank has no points, but its shape and type are meaningful.
    POINTS = 3


@dataclass(frozen=True)
class Shard(Generic[_Data]):
    """One rank's data, and the description that the other ranks get in its header."""

    data: _Data
    holds: Holds = Holds.NOTHING
    device: torch.device | None = None
    # What the ranks must agree in, worded so that an error message can quote it.
    layout: str = ""
    details: Header = field(default_factory=dict)


class Ranks:
    """A group whose ranks have seen each other's headers."""

    def __init__(self, group: Group, device: torch.device | None, header: Header) -> None:
        self._group = group
        # As with torch's collectives, a rank outside the group keeps its own data.
        self._is_outside = dist.get_rank(group) < 0
        self.rank = max(dist.get_rank(group), 0)
        self.device = torch.device("cpu")
        if self._is_outside:
            self.headers = [header]
            return

        # All ranks must communicate on one type of device, wherever each has its data. They use the
        # data's device type if all ranks share that type and the backend supports it. Otherwise
        # they use the CPU, if the backend supports the CPU.
        types = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]
        usable = device if device is not None and device.type in types else None
        if "cpu" not in types:
            bound = getattr(group, "bound_device_id", None)
            self.device = usable or bound or torch.device(types[0])
        self.headers = self._gathered(header | {"device": None if usable is None else usable.type})
        if usable is not None and {other["device"] for other in self.headers} == {usable.type}:
            self.device = usable

    def agreed(self) -> list[Header]:
        """The headers of the ranks at the highest level of `Holds`. Their layouts must agree."""
        most = max(header["holds"] for header in self.headers)
        deciding = {rank: h for rank, h in enumerate(self.headers) if h["holds"] == most}
        if most == Holds.NOTHING:
            raise RuntimeError(
                "the accumulator was never updated on any rank, so it has no shape; "
                "if there are no points, update it with an empty chunk"
            )
        first = min(deciding)
        for rank, header in deciding.items():
            if header["layout"] != deciding[first]["layout"]:
                raise ValueError(
                    f"{header['call']}: rank {rank} must have {deciding[first]['layout']}, "
                    f"as rank {first} has, but has {header['layout']}"
                )
        return list(deciding.values())

    def add_up(self, words: Tensor) -> Tensor:
        """The sum of `words` over all ranks, on the device of this rank's `words`."""
        total = words.to(self.device, copy=True, memory_format=torch.contiguous_format)
        if not self._is_outside:
            dist.all_reduce(total, group=self._group)
        return total.to(words.device)

    def send(self, tensor: Tensor) -> None:
        """Broadcasts `tensor`. Every other rank must call `receive`."""
        if not self._is_outside and tensor.numel():
            message = tensor.to(self.device).contiguous()
            dist.broadcast(message, group=self._group, group_src=self.rank)

    def receive(self, rank: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        message = torch.empty(shape, dtype=dtype, device=self.device)
        if message.numel():
            dist.broadcast(message, group=self._group, group_src=rank)
        return message

    def _gathered(self, header: Header) -> list[Header]:
        """Every rank's header, sent as JSON.

        torch's all_gather_object would need NumPy, and would unpickle what other ranks send.
        """
        text = json.dumps(header).encode()
        texts = self._gathered_bytes(len(text).to_bytes(8, "little") + text, 8 + _HEADER_BYTES)
        longest = max(int.from_bytes(start[:8], "little") for start in texts)
        if longest > _HEADER_BYTES:
            return [json.loads(whole) for whole in self._gathered_bytes(text, longest)]
        return [json.loads(whole[8:]) for whole in texts]

    def _gathered_bytes(self, text: bytes, size: int) -> list[bytes]:
        """Each rank's text, cut to `size` or padded with spaces."""
        message = torch.frombuffer(bytearray(text[:size].ljust(size)), dtype=torch.uint8)
        message = message.to(self.device)
        received = message.new_empty(dist.get_world_size(self._group), size)
        dist.all_gather(list(received), message, group=self._group)
        return [bytes(row) for row in received.tolist()]


def exchange(
    call: str,
    group: Group,
    take_shard: Callable[[], Shard[_Data]],
    combine: Callable[[Ranks, _Data], _Result],
    argument: object = None,
) -> _Result:
    """Calls `combine` on every rank, unless `take_shard` raises on any rank.

    A rank whose `take_shard` raises has no shard to name a device. If its `argument` is a tensor,
    NCCL then sends the error from that tensor's GPU.
    """
    if not (dist.is_available() and dist.is_initialized()):
        take_shard()  # A bad argument is the first thing to report.
        if not dist.is_available():
            raise RuntimeError(f"{call} needs torch.distributed, which this build of torch lacks")
        raise ValueError(f"{call} needs a group; call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group

    def run() -> _Result:
        try:
            shard = take_shard()
        except Exception as error:
            device = argument.device if isinstance(argument, Tensor) else None
            ranks = Ranks(group, device, {"call": call, "error": str(error)})
            raise RankError(f"{call} failed on rank {ranks.rank}: {error}") from error
        header = {"call": call, "holds": shard.holds, "layout": shard.layout, **shard.details}
        ranks = Ranks(group, shard.device, header)
        for rank, header in enumerate(ranks.headers):
            if "error" in header:
                raise ValueError(f"{header['call']} failed on rank {rank}: {header['error']}")
            if header["call"] != call:
                raise ValueError(f"rank {rank} must call {call} too, but called {header['call']}")
        return combine(ranks, shard.data)

    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        return run()
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentTypeError(
            f"group must be a ProcessGroup or None, but has type {type(group).__name__}"
        )
    return locked(_group_locks.setdefault(group, threading.RLock()), run)
