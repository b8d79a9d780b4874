"""Prints the error of each way to take a centroid, on a folder of `.npy` clouds."""

import argparse
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.cases.case import ops

WAYS: dict[str, Callable[[Tensor], Tensor]] = {
    "torch_reduce": ops.mean,
    "`torch.mean`": lambda x: x.mean(0),
    "`segment_reduce`": lambda x: torch.segment_reduce(
        x, "mean", lengths=x.new_tensor([len(x)]).long()
    )[0],
    "`index_add_`": lambda x: peers.index_add_mean(x, x.new_zeros(len(x), dtype=torch.int64), 1)[0],
    "NumPy": lambda x: torch.from_numpy(x.cpu().numpy().mean(0)),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    print(f"| Cloud | Type | {' | '.join(WAYS)} |\n|---|---|{'--:|' * len(WAYS)}")
    for path in sorted(options.folder.glob("*.npy")):
        cloud = np.load(path)[:, :3]
        cloud = cloud[np.isfinite(cloud).all(1)]
        truth = [sum(map(Fraction, column.tolist()), Fraction()) / len(cloud) for column in cloud.T]
        units = [float(np.spacing(cloud.dtype.type(abs(float(mean))))) for mean in truth]
        cells = []
        for way in WAYS.values():
            result = way(torch.from_numpy(cloud).to(options.device)).tolist()
            ulps = max(
                abs(Fraction(r) - t) / u for r, t, u in zip(result, truth, units, strict=True)
            )
            cells.append(f"{ulps:,.0f}" if ulps >= 10 else f"{ulps:.2f}")
        print(f"| {path.stem} | {cloud.dtype} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
