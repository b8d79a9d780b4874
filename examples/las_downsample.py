"""Downsamples LAS, LAZ or COPC tiles to one LAZ file, in chunks. Needs laspy[lazrs] and tqdm.

python examples/las_downsample.py tiles/*.laz --voxel 0.5 --output thin.laz
torchrun --standalone --nproc-per-node 4 examples/las_downsample.py tiles/*.laz ...

Each voxel gives one point, with the mean position, intensity and colour of its points. Withheld
points are left out. Classes, times and other fields have no mean, and are not kept. Voxels are
aligned with the zero of the CRS, and the result does not depend on the chunk size, the order of the
files or the number of ranks. Memory follows the voxels.

The output has the tiles' CRS, scale and offset. Where scales differ it has the finest, and where
offsets differ, the one nearest to the middle of the points. Colours are averaged as they are
stored, so tiles that meet should all use 8 bits for them, or all 16.
"""

import argparse
import contextlib
import math
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import laspy
import numpy as np
from las_header import Tile, common_header, open_tile
from las_reading import chunks_of, exit_on_failure, joined_ranks, parse_with_files, shares_of
from tqdm import tqdm

from torch_reduce.numpy import VoxelAccumulator

AVERAGED = ("intensity", "red", "green", "blue", "nir")
INT32 = np.iinfo(np.int32)


def averaged_fields(header: laspy.LasHeader) -> list[str]:
    return [name for name in header.point_format.dimension_names if name in AVERAGED]


def in_steps(lengths: np.ndarray, header: laspy.LasHeader, slack: float = 0) -> np.ndarray:
    """Lengths in steps of the output's scale. 0.3 is 3 steps of 0.1, though not in float64.

    With whole steps, a point on a voxel's face lands in the same voxel from any tile.
    """
    steps = lengths / header.scales
    return np.where(np.isclose(steps, steps.round(), rtol=1e-14, atol=slack), steps.round(), steps)


def steps_from_offset(position: np.ndarray, header: laspy.LasHeader) -> np.ndarray:
    # Offsets are large, so their rounding errors can be a noticeable part of a step.
    return in_steps(position - header.offsets, header, slack=1e-3)


def positions_of(records: laspy.ScaleAwarePointRecord, header: laspy.LasHeader) -> np.ndarray:
    """Coordinates as the output stores them, but not yet rounded."""
    stored = np.stack([records.X, records.Y, records.Z], axis=1)
    steps = stored * in_steps(records.scales, header) + steps_from_offset(records.offsets, header)
    if steps.min() < INT32.min or steps.max() > INT32.max:
        raise ValueError(
            f"its coordinates do not fit int32 at the output's scales {header.scales.tolist()} "
            f"and offsets {header.offsets.tolist()}; downsample distant tiles separately"
        )
    return steps


def add_tile(
    voxels: VoxelAccumulator,
    chunks: Iterator[laspy.ScaleAwarePointRecord],
    header: laspy.LasHeader,
    bar: tqdm,
) -> None:
    for records in chunks:
        fields = np.stack([records[name] for name in averaged_fields(header)], 1)
        kept = np.asarray(records.withheld) == 0
        voxels.update(positions_of(records, header)[kept], fields[kept])
        bar.update(len(records))


def accumulate(
    tiles: list[Tile], header: laspy.LasHeader, voxel: np.ndarray, chunk_points: int
) -> VoxelAccumulator | None:
    """The voxels of all the tiles on the first rank, and None on the others."""
    with exit_on_failure("make the voxel grid"):
        voxels = VoxelAccumulator(in_steps(voxel, header), steps_from_offset(np.zeros(3), header))
    # Gives the result its shape if every tile is empty.
    voxels.update(np.empty((0, 3)), np.empty((0, len(averaged_fields(header))), np.uint16))
    with joined_ranks() as (rank, ranks):
        shares = shares_of([tile.header.point_count for tile in tiles], rank, ranks)
        total = sum(map(len, shares))
        with tqdm(total=total, unit=" points", unit_scale=True, disable=rank > 0) as bar:
            for tile, share in zip(tiles, shares, strict=True):
                with exit_on_failure(f"read {tile.path}"):
                    add_tile(voxels, chunks_of(tile.path, share, chunk_points), header, bar)
        if ranks > 1:
            with exit_on_failure("merge with the other ranks"):
                voxels.all_reduce()
    return voxels if rank == 0 else None


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A file that takes the target's place once it is whole, and is removed otherwise."""
    with contextlib.ExitStack() as cleanup:
        # These signals, from torchrun or a closed terminal, would end Python without cleaning up.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                cleanup.callback(signal.signal, number, signal.SIG_DFL)
        # In a folder of its own the file gets the usual permissions, which mkstemp's would not.
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=target.parent))
        temporary = Path(folder, "unfinished")
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)


def write_laz(
    file: BinaryIO, header: laspy.LasHeader, points: np.ndarray, fields: np.ndarray
) -> None:
    records = laspy.ScaleAwarePointRecord.zeros(len(points), header=header)
    for name, means in zip([*"XYZ", *averaged_fields(header)], [*points.T, *fields.T], strict=True):
        records[name] = means.round()
    # The standard has no return number 0.
    records["return_number"] = records["number_of_returns"] = np.ones(len(points), np.uint8)
    with laspy.open(file, "w", header=header, do_compress=True, closefd=False) as writer:
        writer.write_points(records)
        if header.evlrs:
            writer.write_evlrs(header.evlrs)


def identity_of(path: Path) -> tuple[int, int]:
    """The same for all the names and links of one file."""
    status = path.stat()
    return status.st_dev, status.st_ino


def check_paths(files: list[Path], output: Path) -> None:
    """Fails before the tiles are read, which may take hours."""
    seen: dict[tuple[int, int], Path] = {}
    for path in files:
        if identity_of(path) in seen:
            sys.exit(f"{seen[identity_of(path)]} and {path} are the same file")
        seen[identity_of(path)] = path
    with exit_on_failure(f"write {output}"):
        if output.exists() and identity_of(output) in seen:
            raise ValueError("it is one of the inputs")
        if output.exists() and not output.is_file():
            raise ValueError("it is not a regular file")
        if output.suffix.lower() != ".laz" or output.name.lower().endswith(".copc.laz"):
            raise ValueError("the output is plain LAZ, so its name must end in .laz, without .copc")
        tempfile.TemporaryFile(dir=output.resolve().parent).close()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--voxel", type=float, required=True, help="edge, in the units of the CRS")
    parser.add_argument("--voxel-height", type=float, help="in the unit of z; default: --voxel")
    parser.add_argument("--no-colours", action="store_true", help="for tiles with and without")
    options = parse_with_files(parser)
    height = options.voxel if options.voxel_height is None else options.voxel_height
    voxel = np.array([options.voxel, options.voxel, height])
    if not all(0 < edge < math.inf for edge in voxel):
        parser.error("--voxel and --voxel-height must be positive and finite")

    tiles = [open_tile(path) for path in options.files]
    check_paths(options.files, options.output)
    header = common_header(tiles, keep_colours=not options.no_colours)
    voxels = accumulate(tiles, header, voxel, options.chunk_points)
    if voxels is not None:
        # Rounding a float32 mean again could be off by one.
        _, points, fields, counts = voxels.result(np.float64)
        with (
            exit_on_failure(f"write {options.output}"),
            replacing(options.output.resolve()) as file,
        ):
            write_laz(file, header, points, fields)
        withheld = sum(tile.header.point_count for tile in tiles) - counts.sum()
        print(f"{counts.sum()} points to {len(points)} in {options.output}, {withheld} withheld")


if __name__ == "__main__":
    main()
