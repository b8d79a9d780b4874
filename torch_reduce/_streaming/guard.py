"""Keeps an accumulator's contents consistent under threads, CUDA streams, Ctrl-C and forks.

A change is prepared beside the old contents, and takes effect in one step that Python cannot
interrupt: one assignment, or one operator.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from torch_reduce._streaming.locks import fork_safe_lock, is_held, locked


class _OnOneDevice(Protocol):
    @property
    def device(self) -> torch.device: ...

    def tensors(self) -> Sequence[Tensor]: ...


_Contents = TypeVar("_Contents", bound=_OnOneDevice)
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class InPlace(Generic[_Contents]):
    """New contents that share memory with the old contents, and are valid once `write` has run.

    `write` calls one operator, which makes all the changes and sets the flag that it is given.
    After an interrupt, that flag tells whether the old or the new contents are valid.
    """

    contents: _Contents
    write: Callable[[Tensor], None]

    def written(self) -> _Contents:
        """Runs `write` and gives the contents. Only for contents that no guard holds yet."""
        self.write(_new_flag())
        return self.contents


@dataclass(frozen=True)
class _Version(Generic[_Contents]):
    contents: _Contents | None
    revision: int
    # The stream that last used the contents, if they are on a GPU.
    stream: torch.cuda.Stream | None
    # The flag of a change in place, and the version that holds once the flag is set.
    pending: "tuple[Tensor, _Version[_Contents]] | None" = None


class Guard(Generic[_Contents]):
    """Holds an accumulator's contents, which are None until the first update.

    A callback of `read` or `change` must not use another guard, as it runs under this guard's lock.
    """

    def __init__(self, contents: _Contents | None = None, revision: int = 0) -> None:
        self._lock = fork_safe_lock()
        self._version = _Version(contents, revision, _current_stream(contents))

    @property
    def revision(self) -> int:
        return locked(self._lock, lambda: self._latest().revision)

    def read(self, reader: Callable[[_Contents | None], _Result]) -> _Result:
        return locked(self._lock, lambda: reader(self._on_this_stream().contents))

    def change(
        self, prepare: Callable[[_Contents | None], _Contents | InPlace[_Contents] | None]
    ) -> None:
        """Replaces the contents with what `prepare` makes of them, and counts one revision."""
        if is_held(self._lock):
            raise RuntimeError(
                "an accumulator cannot be changed from a signal handler that has interrupted "
                "a call of one; set a flag there, and make the change afterwards"
            )

        def commit() -> None:
            old = self._on_this_stream()
            change = prepare(old.contents)
            contents = change.contents if isinstance(change, InPlace) else change
            new = _Version(contents, old.revision + 1, _current_stream(contents))
            if isinstance(change, InPlace):
                flag = _new_flag()
                self._version = replace(old, pending=(flag, new))
                change.write(flag)
            self._version = new

        locked(self._lock, commit)

    def _latest(self) -> _Version[_Contents]:
        pending = self._version.pending
        return pending[1] if pending is not None and pending[0].item() else self._version

    def _on_this_stream(self) -> _Version[_Contents]:
        """The latest version, made safe to use on the current CUDA stream.

        The lock orders the launches of two threads, but not the kernels on their streams. So the
        current stream waits for the stream that last used the contents.
        """
        version = self._latest()
        stream = _current_stream(version.contents)
        if version.contents is None or stream is None or version.stream is None:
            return version
        # A CUDA graph capture may not wait for work outside the capture, and need not, since
        # torch.cuda.graph synchronises before it starts.
        if stream != version.stream and not torch.cuda.is_current_stream_capturing():
            stream.wait_stream(version.stream)
            for tensor in version.contents.tensors():
                tensor.record_stream(stream)
            self._version = version = replace(version, stream=stream)
        return version


def require_updated(contents: _Result | None, owner: str) -> _Result:
    if contents is None:
        raise RuntimeError(
            f"this {owner} was never updated, so it has no shape; "
            "if there are no points, update it with an empty chunk, such as torch.empty(0, 3)"
        )
    return contents


def _new_flag() -> Tensor:
    return torch.zeros((), dtype=torch.bool, device="cpu")


def _current_stream(contents: _OnOneDevice | None) -> torch.cuda.Stream | None:
    if contents is None or contents.device.type != "cuda":
        return None
    return torch.cuda.current_stream(contents.device)
