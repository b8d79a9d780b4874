"""Locks that neither a KeyboardInterrupt nor a fork can leave held."""

import itertools
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from _thread import RLock

_Result = TypeVar("_Result")

# A fork waits for all of these locks, so that the child inherits no change that is half made. The
# pool is fixed and unrelated accumulators may share a lock, since a registry of each accumulator's
# lock would itself need a lock.
_FORK_SAFE = [threading.RLock() for _ in range(64)]
_turns = itertools.count()
for _lock in _FORK_SAFE:
    # Ctrl-C can interrupt the wait for a lock, but the fork still goes ahead. So the child resets
    # each lock, whichever thread holds it.
    _reset = _lock._at_fork_reinit  # type: ignore[attr-defined]
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_reset)


def fork_safe_lock() -> "RLock":
    """A lock from the shared pool.

    Other objects may get the same lock, so its holder must not wait for another thread.
    """
    return _FORK_SAFE[next(_turns) % len(_FORK_SAFE)]


def is_held(lock: "RLock") -> bool:
    """Whether this thread holds the lock, by the private method that threading.Condition uses."""
    return lock._is_owned()  # type: ignore[attr-defined]


def locked(lock: "RLock", action: Callable[[], _Result]) -> _Result:
    """Calls `action` while this thread holds the lock."""
    if is_held(lock):
        return action()
    try:
        with lock:
            return action()
    finally:
        # An exception at one of the last bytecodes of a `with` statement skips its release.
        if is_held(lock):
            lock.release()
