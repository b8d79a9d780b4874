"""Writes a LAZ file whole or not at all, and replaces no file unasked."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import laspy
import numpy as np
from las_reading import exit_on_failure, identity_of


def require_vacant(output: Path, overwrite: bool) -> None:
    if output.exists() and not overwrite:
        raise ValueError("it exists; name another output, or pass --overwrite to replace it")


def check_output(output: Path, inputs: list[Path], overwrite: bool) -> None:
    with exit_on_failure(f"write {output}"):
        if output.exists() and identity_of(output) in map(identity_of, inputs):
            raise ValueError("it is one of the inputs")
        if output.exists() and not output.is_file():
            raise ValueError("it is not a regular file")
        if output.suffix.lower() != ".laz" or output.name.lower().endswith(".copc.laz"):
            raise ValueError("the output is plain LAZ, so its name must end in .laz, without .copc")
        require_vacant(output, overwrite)
        tempfile.TemporaryFile(dir=output.resolve().parent).close()


@contextlib.contextmanager
def replacing(target: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """A file that takes the target's place once it is whole, and is removed otherwise."""
    with contextlib.ExitStack() as cleanup:
        # These signals, from torchrun or a closed terminal, would end Python without cleaning up.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                cleanup.callback(signal.signal, number, signal.SIG_DFL)
        # The file is made in a temporary folder so that it gets the usual permissions, which a file
        # from mkstemp would not have.
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=target.parent))
        temporary = Path(folder, "unfinished")
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        require_vacant(target, overwrite)  # Another run may have written the target meanwhile.
        temporary.replace(target)


def write_laz(
    output: Path, overwrite: bool, header: laspy.LasHeader, columns: dict[str, np.ndarray]
) -> None:
    points = laspy.ScaleAwarePointRecord.zeros(len(columns["X"]), header=header)
    for name, column in columns.items():
        points[name] = column
    # The standard has no return number 0.
    points["return_number"] = points["number_of_returns"] = np.ones(len(points), np.uint8)
    with (
        exit_on_failure(f"write {output}"),
        replacing(output.resolve(), overwrite) as file,
        # With "ignore", laspy writes the bytes of a description that is not ASCII as they are.
        laspy.open(
            file, "w", header=header, do_compress=True, closefd=False, encoding_errors="ignore"
        ) as writer,
    ):
        writer.write_points(points)
        if header.evlrs:
            writer.write_evlrs(header.evlrs)
