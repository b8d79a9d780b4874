"""Reads LAS, LAZ and COPC files in chunks, and shares their points among torchrun's ranks."""

import argparse
import contextlib
import itertools
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import laspy
import lazrs
import torch.distributed as dist

FILE_ERRORS = (OSError, ValueError, RuntimeError, struct.error, laspy.LaspyException)


def parse_with_files(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--chunk-points", type=int, default=1_000_000)
    options = parser.parse_args()
    if options.chunk_points < 1:
        parser.error("--chunk-points must be positive")
    return options


@contextlib.contextmanager
def exit_on_failure(action: str) -> Iterator[None]:
    """A rank that fails leaves at once, and torchrun then stops the others."""
    try:
        yield
    except FILE_ERRORS as error:
        sys.exit(f"cannot {action}: {error}")


@contextlib.contextmanager
def joined_ranks() -> Iterator[tuple[int, int]]:
    """Gives this process's rank and the number of ranks, which are 0 and 1 without torchrun."""
    with contextlib.ExitStack() as cleanup:
        if dist.is_torchelastic_launched() and not dist.is_initialized():
            dist.init_process_group("gloo")
            cleanup.callback(dist.destroy_process_group)
        yield (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def header_of(path: Path) -> laspy.LasHeader:
    with laspy.open(path) as reader:
        return reader.header


def shares_of(counts: list[int], rank: int, ranks: int) -> list[range]:
    """The point numbers that this rank reads in each file: one stretch of the files end to end."""
    start, stop = sum(counts) * rank // ranks, sum(counts) * (rank + 1) // ranks
    return [
        range(max(start, first) - first, min(stop, end) - first)
        for first, end in itertools.pairwise([0, *itertools.accumulate(counts)])
    ]


def can_seek(header: laspy.LasHeader) -> bool:
    """laspy's `seek` lands on other points if the compressed chunks vary in size, as in COPC."""
    laszip = header.vlrs.get("LasZipVlr")
    return not any(lazrs.LazVlr(vlr.record_data).uses_variable_size_chunks() for vlr in laszip)


def read(
    reader: laspy.LasReader, count: int, chunk_points: int
) -> Iterator[laspy.ScaleAwarePointRecord]:
    """The next `count` records."""
    for start in range(0, count, chunk_points):
        wanted = min(chunk_points, count - start)
        records = reader.read_points(wanted)
        if len(records) < wanted:
            raise ValueError("it has fewer points than its header says")
        yield records


def chunks_of(path: Path, share: range, chunk_points: int) -> Iterator[laspy.ScaleAwarePointRecord]:
    if not share:
        return
    with laspy.open(path) as reader:
        if can_seek(reader.header):
            reader.seek(share.start)
        else:
            for _ in read(reader, share.start, chunk_points):
                pass
        yield from read(reader, len(share), chunk_points)
