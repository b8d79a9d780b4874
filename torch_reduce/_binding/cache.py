"""The user's cache of bindings, for each torch other than the one that the build found.

An entry is a folder that holds a binding and a copy of its core. One process makes the entry under
another name while it holds a lock, and renames it when it is whole. So a folder with the entry's
name is never half written, however that process ends.
"""

import fcntl
import hashlib
import os
import platform
import shutil
import stat
import sys
import tempfile
from pathlib import Path

from torch_reduce._binding import compiler
from torch_reduce._binding.record import BINDING, CORE, SOURCES, Record, TorchBuild


def cache_folder() -> Path:
    if chosen := os.environ.get("TORCH_REDUCE_CACHE"):
        return Path(chosen).expanduser().absolute()
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "torch_reduce").absolute()


def entry_name(record: Record, torch: TorchBuild) -> str:
    """A name that changes with everything that decides whether a binding works.

    The C library counts because machines with different systems may share a home folder. The
    compiler does not count, so that an image can drop its compiler once it has a binding.
    """
    commands = Path(compiler.__file__).read_bytes()
    key = repr((record.digest, torch, platform.libc_ver(), commands))
    return f"torch-{torch.version}-{hashlib.sha256(key.encode()).hexdigest()[:20]}"


def _say(news: str) -> None:
    print(f"torch_reduce: {news}", file=sys.stderr, flush=True)


def _is_whole(entry: Path) -> bool:
    return (entry / BINDING).exists() and (entry / CORE).exists()


def _refuse_foreign(entry: Path, package: Path) -> None:
    """Loading a library runs its code, so only those who can change the package may supply one."""
    trusted = (0, os.geteuid(), package.stat().st_uid)
    for path in (entry, entry / BINDING, entry / CORE):
        status = path.stat()
        if status.st_uid not in trusted or status.st_mode & stat.S_IWOTH:
            raise PermissionError(f"another user can change {path}")


def _compile(
    entry: Path, package: Path, record: Record, torch_folder: Path, torch: TorchBuild
) -> None:
    """The caller holds the entry's lock."""
    command = compiler.find_compiler()
    _say(
        f"compiling the binding for torch {torch.version}, which takes about a minute and is kept "
        f"in {entry.parent}"
    )
    # A process that was killed has left its folder, and a cleaner may have left half an entry.
    for leftover in entry.parent.glob(f"{entry.name}*/"):
        shutil.rmtree(leftover, ignore_errors=True)
    with_cuda = record.why_no_cuda(torch) is None
    sources = package / SOURCES
    with tempfile.TemporaryDirectory(
        prefix=f"{entry.name}.", dir=entry.parent, ignore_cleanup_errors=True
    ) as work:
        made = Path(work, "entry")
        made.mkdir(0o755)
        shutil.copyfile(package / CORE, made / CORE)
        flags = compiler.compile_flags(sources, torch_folder, with_cuda)
        files = [str(sources / compiler.JOINED_SOURCE), "-s", "-o", str(made / BINDING)]
        linking = compiler.link_flags(made / CORE, torch_folder, with_cuda)
        compiler.run([*command, *flags, *files, *linking])
        for library in made.iterdir():
            library.chmod(0o755)
            # Otherwise a power cut could keep the rename below, and lose the file's contents.
            with library.open("rb") as file:
                os.fsync(file)
        made.rename(entry)


def cached_binding(package: Path, record: Record, torch_folder: Path, torch: TorchBuild) -> Path:
    """The binding for `torch`, which is compiled first if the cache lacks it."""
    entry = cache_folder() / entry_name(record, torch)
    if not _is_whole(entry):
        entry.parent.mkdir(0o755, parents=True, exist_ok=True)
        # The kernel releases the lock when its holder ends, so a killed process blocks no other.
        with (entry.parent / f".{entry.name}.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                _say(f"waiting for the process that is making {entry}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_whole(entry):
                _compile(entry, package, record, torch_folder, torch)
    _refuse_foreign(entry, package)
    return entry / BINDING
