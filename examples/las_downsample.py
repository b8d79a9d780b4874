"""Downsamples LAS, LAZ or COPC tiles to one LAZ file, in chunks.

python examples/las_downsample.py tiles/*.laz --voxel 0.5 --output thin.laz
torchrun --standalone --nproc-per-node 4 examples/las_downsample.py tiles/*.laz ...

Each voxel gives one point, with the mean position, intensity and colour of its points, and their
most frequent class, or the smallest of equally frequent classes. Withheld points are left out.
Times and other fields have no mean, and are not kept. Voxels are aligned with the zero of the CRS,
and the result does not depend on the chunk size, the order of the files or the number of ranks.
Memory grows with the number of voxels.

The output has the tiles' CRS, scale and offset. Where scales differ it has the finest, and where
offsets differ, the one nearest to the middle of the points. Needs laspy[lazrs], pyproj and tqdm.
"""

import argparse
import math
from pathlib import Path

import laspy
import numpy as np
from las_header import common_header
from las_reading import (
    Points,
    exit_on_failure,
    joined_ranks,
    merge_ranks,
    open_tiles,
    parse_with_files,
    read_tiles,
)
from las_writing import check_output, write_laz

from torch_reduce.numpy import VoxelAccumulator

AVERAGED = ("intensity", "red", "green", "blue", "nir")
INT32 = np.iinfo(np.int32)


def in_steps(lengths: np.ndarray, header: laspy.LasHeader, slack: float = 0) -> np.ndarray:
    """Lengths in steps of the output's scale, rounded where they are nearly whole.

    For example, 0.3 is 3 steps of 0.1, although float64 division does not give 3. With whole steps,
    a point on a voxel's face lands in the same voxel from any tile.
    """
    steps = lengths / header.scales
    return np.where(np.isclose(steps, steps.round(), rtol=1e-14, atol=slack), steps.round(), steps)


def steps_from_offset(position: np.ndarray, header: laspy.LasHeader) -> np.ndarray:
    # Offsets are large, so their rounding errors can be a noticeable part of a step.
    return in_steps(position - header.offsets, header, slack=1e-3)


def positions_of(points: Points, header: laspy.LasHeader) -> np.ndarray:
    """Coordinates as the output stores them, but not yet rounded."""
    stored = np.stack([points.X, points.Y, points.Z], axis=1)
    steps = stored * in_steps(points.scales, header) + steps_from_offset(points.offsets, header)
    if steps.min(initial=0) < INT32.min or steps.max(initial=0) > INT32.max:
        raise ValueError(
            f"its coordinates do not fit int32 at the output's scales {header.scales.tolist()} "
            f"and offsets {header.offsets.tolist()}; downsample distant tiles separately"
        )
    return steps


class Voxels:
    """Each voxel's sums, and its count of each class.

    The classes are counted in a second grid, which has the class as a fourth axis.
    """

    def __init__(self, header: laspy.LasHeader, edges: np.ndarray) -> None:
        self.header = header
        self.fields = [name for name in header.point_format.dimension_names if name in AVERAGED]
        size, origin = in_steps(edges, header), steps_from_offset(np.zeros(3), header)
        self.sums = VoxelAccumulator(size, origin)
        self.classes = VoxelAccumulator([*size, 1], [*origin, 0])
        # This gives the results their shapes if every tile is empty.
        self.add(Points.zeros(0, header=header))

    def add(self, points: Points) -> None:
        positions = positions_of(points, self.header)
        self.sums.update(positions, np.stack([points[name] for name in self.fields], axis=1))
        self.classes.update(np.column_stack([positions, points.classification]))

    def most_frequent_classes(self) -> np.ndarray:
        cells, _, _, counts = self.classes.result()
        # The cells are sorted and lexsort is stable, so the smallest of equally frequent classes
        # comes first.
        cells = cells[np.lexsort([-counts, *cells.T[2::-1]])]
        leads = np.ones(len(cells), bool)
        leads[1:] = (cells[1:, :3] != cells[:-1, :3]).any(axis=1)
        return cells[leads, 3]

    def result(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The output's columns by name, and the number of points in each voxel."""
        columns = {"classification": self.most_frequent_classes()}
        # Rounding a float32 mean again could be off by one.
        _, positions, fields, counts = self.sums.result(np.float64)
        means = [*positions.round().T, *fields.round().T]
        return columns | dict(zip([*"XYZ", *self.fields], means, strict=True)), counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--overwrite", action="store_true", help="replace an existing output")
    parser.add_argument("--voxel", type=float, required=True, help="edge, in the units of the CRS")
    parser.add_argument("--voxel-height", type=float, help="in the unit of z; default: --voxel")
    parser.add_argument("--no-colours", action="store_true", help="for tiles whose colours differ")
    options = parse_with_files(parser)
    height = options.voxel if options.voxel_height is None else options.voxel_height
    edges = np.array([options.voxel, options.voxel, height])
    if not all(0 < edge < math.inf for edge in edges):
        parser.error("--voxel and --voxel-height must be positive and finite")

    with joined_ranks() as rank:
        tiles = open_tiles(options.files)
        if rank == 0:
            check_output(options.output, options.files, options.overwrite)
        header = common_header(tiles, keep_colours=not options.no_colours)
        with exit_on_failure("make the voxel grid"):
            voxels = Voxels(header, edges)
        read_tiles(tiles, options.chunk_points, voxels.add)
        merge_ranks(voxels.sums, voxels.classes)
    if rank == 0:
        columns, counts = voxels.result()
        write_laz(options.output, options.overwrite, header, columns)
        withheld = sum(tile.header.point_count for tile in tiles) - counts.sum()
        print(f"{counts.sum()} points to {len(counts)} in {options.output}, {withheld} withheld")


if __name__ == "__main__":
    main()
