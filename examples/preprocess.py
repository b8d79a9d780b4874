"""Downsamples and normalises clouds in DataLoader workers, and plots before and after.

python examples/preprocess.py before_and_after.png [cloud.npy ...]
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from npy_reading import finite_points, require_readable
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import torch_reduce


def hills() -> Tensor:
    """A scan in UTM coordinates, dense near its scanner."""
    ground = 30 * torch.randn(60_000, 2, generator=torch.Generator().manual_seed(0)).double()
    height = 8 * (ground / 20).sin().prod(1, keepdim=True)
    return torch.cat([ground, height], 1) + torch.tensor([512_000, 5_403_000, 300])


class Clouds(Dataset[tuple[Tensor, Tensor]]):
    """Gives each cloud twice: as it is stored, and downsampled and normalised for a model."""

    def __init__(self, files: list[Path], voxels_across: int) -> None:
        self.files = files
        self.voxels_across = voxels_across

    def __len__(self) -> int:
        return max(len(self.files), 1)

    def __getitem__(self, number: int) -> tuple[Tensor, Tensor]:
        raw = finite_points(self.files[number]) if self.files else hills()
        lowest, highest = torch_reduce.bounds(raw, fill=0)
        # A cloud with no extent has at most one voxel, whatever the size.
        size = float((highest - lowest).max()) / self.voxels_across or 1.0
        sparse = torch_reduce.voxel_downsample(raw, size, origin=lowest).points
        # Normalising first keeps the detail that float32 would lose at UTM magnitudes.
        return raw, torch_reduce.normalize(sparse).points.float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument(
        "files", nargs="*", type=Path, help="[..., 3] arrays; default: a generated one"
    )
    parser.add_argument("--voxels-across", type=int, default=60)
    options = parser.parse_args()
    if options.voxels_across < 1:
        parser.error("--voxels-across must be positive")
    require_readable(parser, options.files)

    clouds = Clouds(options.files, options.voxels_across)
    figure = Figure(figsize=(10, 4.5 * len(clouds)), layout="constrained")
    rows = figure.subplots(len(clouds), 2, squeeze=False)
    for row, pair in zip(rows, DataLoader(clouds, batch_size=None, num_workers=2), strict=True):
        for axes, title, points in zip(row, ("before", "after"), pair, strict=True):
            x, y, z = points.T.numpy()
            axes.scatter(x, y, c=z, s=1 if title == "before" else 5, linewidths=0)
            axes.set(title=f"{title}: {len(points):,} points", aspect="equal")
        radius = torch_reduce.bounds(pair[1].norm(dim=1), fill=0).max
        print(f"{len(pair[0])} points to {len(pair[1])}, radius {radius:.3f}")
    figure.savefig(options.picture)


if __name__ == "__main__":
    main()
