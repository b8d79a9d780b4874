"""The exact centroid of LAS, LAZ or COPC files, in constant memory. Needs laspy[lazrs] and tqdm.

python examples/las_centroid.py tile1.laz tile2.laz
torchrun --standalone --nproc-per-node 4 examples/las_centroid.py tile1.laz tile2.laz
"""

import argparse

import numpy as np
import torch
from las_reading import (
    chunks_of,
    exit_on_failure,
    header_of,
    joined_ranks,
    parse_with_files,
    shares_of,
)
from tqdm import tqdm

import torch_reduce


def main() -> None:
    options = parse_with_files(argparse.ArgumentParser(description=__doc__))
    accumulator = torch_reduce.Accumulator()
    accumulator.update(torch.empty(0, 3, dtype=torch.float64))  # A rank may get no point.
    with joined_ranks() as (rank, ranks):
        for path in options.files:
            with exit_on_failure(f"read {path}"):
                (share,) = shares_of([header_of(path).point_count], rank, ranks)
                with tqdm(
                    desc=path.name, total=len(share), unit_scale=True, disable=rank > 0
                ) as bar:
                    for records in chunks_of(path, share, options.chunk_points):
                        points = np.stack([records.x, records.y, records.z], axis=1)
                        accumulator.update(torch.from_numpy(points))
                        bar.update(len(records))
        if ranks > 1:
            accumulator.all_reduce()
    if rank == 0:
        print(f"{accumulator.count} points, centroid {accumulator.mean().tolist()}")


if __name__ == "__main__":
    main()
