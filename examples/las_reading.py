"""Checks LAS, LAZ and COPC tiles and reads them in chunks, shared among torchrun's ranks."""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

import laspy
import numpy as np
import torch.distributed as dist
from las_crs import CRS_OWNERS, Crs
from las_layout import laszip_of, read_header
from tqdm import tqdm

from torch_reduce.numpy import Accumulator, VoxelAccumulator

Points: TypeAlias = laspy.ScaleAwarePointRecord


class Tile(NamedTuple):
    """A file that holds what its header says. `vlrs` and `evlrs` have only its CRS records."""

    path: Path
    header: laspy.LasHeader
    vlrs: list[laspy.VLR]
    evlrs: list[laspy.VLR]

    def crs(self) -> Crs:
        return Crs.of(self.header, self.vlrs + self.evlrs)


def parse_with_files(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--chunk-points", type=int, default=1_000_000)
    options = parser.parse_args()
    if options.chunk_points < 1:
        parser.error("--chunk-points must be positive")
    return options


@contextlib.contextmanager
def exit_on_failure(action: str) -> Iterator[None]:
    """Turns an error into an exit with a message. torchrun then stops the other ranks."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in lazrs is no Exception, and cannot be imported.
        sys.exit(f"cannot {action}: {str(error) or type(error).__name__}")


def rank_and_world_size() -> tuple[int, int]:
    """This process's rank and the number of ranks, which are 0 and 1 without torchrun."""
    is_joined = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if is_joined else (0, 1)


@contextlib.contextmanager
def joined_ranks() -> Iterator[int]:
    """Joins torchrun's process group, if there is one, and gives this process's rank.

    The ranks join before any of them can fail, so that no rank waits in vain for another to join.
    """
    with contextlib.ExitStack() as cleanup:
        if dist.is_available() and dist.is_torchelastic_launched() and not dist.is_initialized():
            dist.init_process_group("gloo")
            cleanup.callback(dist.destroy_process_group)
        yield rank_and_world_size()[0]


def identity_of(path: Path) -> tuple[int, int]:
    """The device and inode, which are the same for all the names and links of one file."""
    status = path.stat()
    return status.st_dev, status.st_ino


def open_tile(path: Path) -> Tile:
    if path.exists() and not path.is_file():
        raise ValueError("it is not a regular file")
    with path.open("rb") as file:
        header, vlrs, evlrs = read_header(file, CRS_OWNERS)
    is_finite = np.isfinite([header.scales, header.offsets]).all()
    if header.point_count and not (is_finite and (header.scales > 0).all()):
        raise ValueError(f"it has scales {header.scales} and offsets {header.offsets}")
    return Tile(path, header, vlrs, evlrs)


def open_tiles(paths: list[Path]) -> list[Tile]:
    """Checks all the files before their points are read, which may take hours.

    Tiling tools often leave the header of an empty tile blank, so such tiles are left out. If all
    tiles are empty, one is kept. The result does not depend on the order of the paths.
    """
    seen: dict[tuple[int, int], Tile] = {}
    for path in paths:
        with exit_on_failure(f"read {path}"):
            if earlier := seen.get(identity := identity_of(path)):
                sys.exit(f"{earlier.path} and {path} are the same file")
            seen[identity] = open_tile(path)
    tiles = sorted(seen.values(), key=lambda tile: tile.path.resolve())
    first, *others = tiles = [tile for tile in tiles if tile.header.point_count] or tiles[:1]
    for tile in others:
        if not first.crs().equals(tile.crs()):
            sys.exit(
                f"{first.path} and {tile.path} have different CRSs: the first has {first.crs()}, "
                f"and the second has {tile.crs()}; reproject them to one CRS, or assign the same "
                "one to both"
            )
    return tiles


def shares_of(counts: list[int], rank: int, ranks: int) -> list[range]:
    """The point numbers that this rank reads in each file.

    The files are taken end to end, and each rank gets one contiguous range of that sequence.
    """
    start, stop = sum(counts) * rank // ranks, sum(counts) * (rank + 1) // ranks
    return [
        range(max(start, first) - first, min(stop, end) - first)
        for first, end in itertools.pairwise([0, *itertools.accumulate(counts)])
    ]


def read(reader: laspy.LasReader, count: int, chunk_points: int) -> Iterator[Points]:
    """The next `count` points."""
    for start in range(0, count, chunk_points):
        wanted = min(chunk_points, count - start)
        points = reader.read_points(wanted)
        if len(points) < wanted:
            raise ValueError("it has become shorter since it was checked")
        yield points


def chunks_of(tile: Tile, share: range, chunk_points: int) -> Iterator[Points]:
    if not share:
        return
    with laspy.open(tile.path, read_evlrs=False) as reader:
        # laspy's `seek` lands on other points if the compressed chunks vary in size, as in COPC.
        if tile.header.are_points_compressed and laszip_of(tile.header).uses_variable_size_chunks():
            for _ in read(reader, share.start, chunk_points):
                pass
        else:
            reader.seek(share.start)
        yield from read(reader, len(share), chunk_points)


def read_tiles(tiles: list[Tile], chunk_points: int, add: Callable[[Points], None]) -> None:
    """Calls `add` with this rank's share of the points. Withheld points count as deleted."""
    rank, ranks = rank_and_world_size()
    shares = shares_of([tile.header.point_count for tile in tiles], rank, ranks)
    with tqdm(
        total=sum(map(len, shares)), unit=" points", unit_scale=True, disable=rank > 0
    ) as bar:
        for tile, share in zip(tiles, shares, strict=True):
            with exit_on_failure(f"read {tile.path}"):
                for points in chunks_of(tile, share, chunk_points):
                    add(points[np.asarray(points.withheld) == 0])
                    bar.update(len(points))


def merge_ranks(*accumulators: Accumulator | VoxelAccumulator) -> None:
    if rank_and_world_size()[1] > 1:
        with exit_on_failure("merge with the other ranks"):
            for accumulator in accumulators:
                accumulator.all_reduce()
