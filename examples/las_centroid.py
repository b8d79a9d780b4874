"""The exact centroid of LAS, LAZ or COPC tiles, in constant memory.

python examples/las_centroid.py tile1.laz tile2.laz
torchrun --standalone --nproc-per-node 4 examples/las_centroid.py tile1.laz tile2.laz

Withheld points are left out. Needs laspy[lazrs], pyproj and tqdm.
"""

import argparse

import numpy as np
from las_reading import Points, joined_ranks, merge_ranks, open_tiles, parse_with_files, read_tiles

from torch_reduce.numpy import Accumulator


def main() -> None:
    options = parse_with_files(argparse.ArgumentParser(description=__doc__))
    total = Accumulator()
    total.update(np.empty((0, 3)))  # This gives the result its shape if every tile is empty.

    def add(points: Points) -> None:
        total.update(np.stack([points.x, points.y, points.z], axis=1))

    with joined_ranks() as rank:
        read_tiles(open_tiles(options.files), options.chunk_points, add)
        merge_ranks(total)
    if rank == 0:
        print(f"{total.count} points, centroid {total.mean().tolist()}")


if __name__ == "__main__":
    main()
