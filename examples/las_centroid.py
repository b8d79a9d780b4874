"""The exact centroid of LAS, LAZ or COPC files, in constant memory. Needs laspy[lazrs] and tqdm.

python examples/las_centroid.py tile1.laz tile2.laz
torchrun --standalone --nproc-per-node 4 examples/las_centroid.py tile1.laz tile2.laz
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import laspy
import lazrs
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

import torch_reduce


def share_of(path: Path, rank: int, ranks: int) -> range:
    """The point numbers that this rank reads."""
    with laspy.open(path) as reader:
        count = reader.header.point_count
    return range(count * rank // ranks, count * (rank + 1) // ranks)


def can_seek(header: laspy.LasHeader) -> bool:
    """laspy's `seek` lands on other points if the compressed chunks vary in size, as in COPC."""
    laszip = header.vlrs.get("LasZipVlr")
    return not any(lazrs.LazVlr(vlr.record_data).uses_variable_size_chunks() for vlr in laszip)


def read(reader: laspy.LasReader, count: int, chunk_points: int) -> Iterator[Any]:
    """The next `count` records."""
    for start in range(0, count, chunk_points):
        wanted = min(chunk_points, count - start)
        records = reader.read_points(wanted)
        if len(records) < wanted:
            raise ValueError("it has fewer points than its header says")
        yield records


def chunks_of(path: Path, share: range, chunk_points: int) -> Iterator[Tensor]:
    if not share:
        return
    with laspy.open(path) as reader:
        if can_seek(reader.header):
            reader.seek(share.start)
        else:
            for _ in read(reader, share.start, chunk_points):
                pass
        for records in read(reader, len(share), chunk_points):
            yield torch.from_numpy(np.stack([records.x, records.y, records.z], axis=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--chunk-points", type=int, default=1_000_000)
    options = parser.parse_args()
    if options.chunk_points < 1:
        parser.error("--chunk-points must be positive")
    rank, ranks = 0, 1
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        rank, ranks = dist.get_rank(), dist.get_world_size()

    accumulator = torch_reduce.Accumulator()
    accumulator.update(torch.empty(0, 3, dtype=torch.float64))  # A rank may get no point.
    for path in options.files:
        try:
            share = share_of(path, rank, ranks)
            with tqdm(desc=path.name, total=len(share), unit_scale=True, disable=rank > 0) as bar:
                for chunk in chunks_of(path, share, options.chunk_points):
                    accumulator.update(chunk)
                    bar.update(len(chunk))
        except (OSError, ValueError, RuntimeError, laspy.LaspyException) as error:
            sys.exit(f"cannot read {path}: {error}")

    if dist.is_initialized():
        accumulator.all_reduce()
        dist.destroy_process_group()
    if rank == 0:
        print(f"{accumulator.count} points, centroid {accumulator.mean().tolist()}")


if __name__ == "__main__":
    main()
