"""Estimates normals, aligns two scans, and plots before and after. Needs Matplotlib.

python examples/align_scans.py aligned.png [source.npy target.npy] [--device cuda]

It prints the 4×4 matrix that moves the source onto the target. Like any closest-point method it
refines a rough alignment: the scans must start within about --reach of each other.
"""

import argparse
import itertools
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from npy_reading import finite_points, require_readable
from torch import Tensor
from torch.linalg import cross, vecdot
from torch.nn.functional import normalize

import torch_reduce as tr

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NEIGHBORS, FEWEST_PAIRS = 12, 30
SEARCHES, FITS_PER_SEARCH = 60, 20


class Motion(NamedTuple):
    rotation: Tensor
    translation: Tensor

    def of(self, points: Tensor) -> Tensor:
        return points @ self.rotation.T + self.translation


def no_motion(device: torch.device) -> Motion:
    identity = torch.eye(3, dtype=torch.float64, device=device)
    return Motion(identity, identity.new_zeros(3))


class Surface(NamedTuple):
    points: Tensor
    normals: Tensor
    flatness: Tensor  # 1 on a plane, and 0 on a line or in a bush, where normals mean nothing


class Pairs(NamedTuple):
    """Points of the source, where they started, each with a tangent plane of the target.

    A point with no plane in reach keeps its row, with no trust. To drop the row would change a
    shape, which waits for the GPU.
    """

    points: Tensor
    anchors: Tensor
    normals: Tensor
    trust: Tensor
    found: Tensor

    def heights(self, moved: Tensor) -> Tensor:
        return vecdot(moved - self.anchors, self.normals)

    def residual(self, motion: Motion) -> Tensor:
        """The median distance from the planes, which ignores what only one scan saw."""
        distances = self.heights(motion.of(self.points)).abs()
        return distances.where(self.found, math.nan).nanmedian(0).values

    def usable(self) -> Tensor:
        return (self.trust > 1e-3).sum()


def surface_of(cloud: Tensor, voxel: float) -> Surface:
    points = tr.voxel_downsample(cloud, voxel).points
    if len(points) < FEWEST_PAIRS:
        raise ValueError(f"a scan fills only {len(points)} voxels; try a smaller --voxel")
    # `tr.normals` gives these normals in one call. But its curvature is 0 on a line as on a plane,
    # and a LiDAR's far rings are lines, so the flatness needs all three eigenvalues.
    neighbors = tr.neighbors(points, NEIGHBORS).indices.flatten()
    ptr = torch.arange(0, len(neighbors) + 1, NEIGHBORS, device=points.device)
    # `order` reads each neighbourhood in place, so the [N, NEIGHBORS, 3] copy is never made.
    spreads, axes = tr.eigh(tr.group_covariance(points, ptr=ptr, order=neighbors).cov)
    return Surface(points, axes[:, :, 0], (spreads[:, 1] - spreads[:, 0]) / spreads[:, 2])


def pairs_of(source: Surface, target: Surface, motion: Motion, reach: float) -> Pairs:
    indices, squares = tr.neighbors(target.points, 1, motion.of(source.points), radius=reach)
    nearest = indices[:, 0]
    # With nothing in reach, the index is -1, for which `gather` gives zeros.
    anchors, normals, flatness = (tr.gather(field, nearest) for field in target)
    # The power is even, since a normal's sign is arbitrary.
    parallel = vecdot(source.normals @ motion.rotation.T, normals) ** 8
    near = (1 - squares[:, 0] / reach / reach).clamp(min=0) ** 2
    trust = parallel * near * source.flatness * flatness
    return Pairs(source.points, anchors, normals, trust, nearest >= 0)


def kabsch(points: Tensor, goals: Tensor, weights: Tensor) -> Motion:
    """The rigid motion of the points with the least weighted squared distance from their goals."""
    mean, cov = tr.covariance(torch.hstack([points, goals]), weights=weights, correction=0)
    mixed = cov[3:, :3]
    # The rotation takes the right singular vectors of `mixed` to its left ones. They come from
    # `tr.eigh`, since `torch.linalg.svd` waits for the GPU.
    _, second, first = tr.eigh(mixed.T @ mixed).eigenvectors.unbind(1)
    # A mirror image can fit better, above all on flat ground. So the weakest axis is not fitted,
    # but completes a right-handed frame on each side.
    rotation = frame(mixed @ first, mixed @ second) @ frame(first, second).T
    return Motion(rotation, mean[3:] - rotation @ mean[:3])


def frame(first: Tensor, second: Tensor) -> Tensor:
    """The rotation that turns x along `first`, and y towards `second`."""
    x, z = (
        normalize(axis, dim=0, eps=sys.float_info.min) for axis in (first, cross(first, second))
    )
    return torch.stack([x, cross(z, x), z], 1)


def fit_to_planes(pairs: Pairs, weights: Tensor, motion: Motion) -> Motion:
    """Refines `motion` by moving each point towards its foot: its projection onto its plane.

    The foot is a better goal than the paired point, since two scans never hit the same spots.
    """
    moved = previous = motion.of(pairs.points)
    for fit in range(FITS_PER_SEARCH):
        # Fitting to the feet resists sliding along the ground, so it converges slowly. Nesterov's
        # momentum overcomes that.
        ahead = moved + fit / (fit + 3) * (moved - previous)
        feet = ahead - pairs.heights(ahead)[:, None] * pairs.normals
        motion = kabsch(pairs.points, feet, weights)
        previous, moved = moved, motion.of(pairs.points)
    return motion


def can_slide(pairs: Pairs) -> bool:
    """Whether some shift or turn barely moves the points off their planes, as in a corridor."""
    arms = tr.center(pairs.anchors, mask=pairs.found)
    arms /= tr.mean(arms**2, mask=pairs.found).sum().sqrt()
    effects = torch.hstack([pairs.normals, cross(arms, pairs.normals)])
    mean, cov = tr.covariance(effects, weights=pairs.trust, correction=0)
    # This matrix is 6×6, which is too large for `tr.eigh`, and too small to gain from a GPU.
    return bool(torch.linalg.eigvalsh((cov + mean.outer(mean)).cpu())[0] < 1e-3)


def refine(pairs: Pairs, motion: Motion, voxel: float, widest: float) -> tuple[Motion, Tensor]:
    """A better motion, and whether it has settled. Nothing here waits for the GPU."""
    before = motion.of(pairs.points)
    # These are Geman-McClure weights, with a width that stays above the scans' noise.
    narrowest = (5 * pairs.residual(motion)).clamp(min=voxel / 100)
    weights = pairs.trust / (1 + (pairs.heights(before) / narrowest.clamp(min=widest)) ** 2) ** 2
    motion = fit_to_planes(pairs, weights, motion)
    steps = (motion.of(pairs.points) - before).abs() * pairs.found[:, None]
    return motion, (narrowest >= widest) & (steps.max() < voxel / 200)


def align(source: Surface, target: Surface, voxel: float, reach: float) -> Motion:
    motion = no_motion(source.points.device)
    for search in range(SEARCHES):
        pairs = pairs_of(source, target, motion, reach)
        # The weights' width shrinks step by step. Otherwise the ground, which fits from the start,
        # would make outliers of the walls.
        motion, settled = refine(pairs, motion, voxel, reach / 2**search)
        # Both reasons to stop are read at once, so that each search waits for the GPU only once.
        if settled | (pairs.usable() < FEWEST_PAIRS):
            break
    else:
        print(f"warning: the source still moved after {SEARCHES} searches", file=sys.stderr)
    if (usable := int(pairs.usable())) < FEWEST_PAIRS:
        raise ValueError(
            f"only {usable} pairs of points lie within {reach:.3g} on like surfaces; "
            "align the scans roughly first, or try a larger --reach"
        )
    if pairs.residual(motion) > voxel / 4:
        print("warning: the scans still lie apart, so the result may be wrong", file=sys.stderr)
    if can_slide(pairs):
        print("warning: these surfaces can slide along each other", file=sys.stderr)
    return motion


def generated_scan(seed: int, west: float, east: float) -> Tensor:
    """A strip of rolling ground with sheds on it, in metres."""
    random = np.random.default_rng(seed)
    ground = random.uniform([west, -15], [east, 15], (30_000, 2))
    parts = [np.column_stack([ground, 0.6 * np.sin(ground / 4).prod(1)])]
    for x, y in itertools.product([-14, -5, 4, 13], [-8, 7]):
        cube = random.uniform(-1, 1, (4000, 3))
        shed = cube / abs(cube).max(1, keepdims=True) * [2, 3, 2.5] + [x, y + x / 5, 2]
        parts.append(shed[(shed[:, 0] > west) & (shed[:, 0] < east)])
    points = np.concatenate(parts)
    return torch.from_numpy(points + random.normal(0, 0.01, points.shape))


def generated_scans() -> tuple[Tensor, Tensor, Motion]:
    """A source, a target that overlaps it in part, and the motion to find."""
    x, y, z = map(math.radians, [-2, 1, 5])
    rotation = torch.tensor([[0, -z, y], [z, 0, -x], [-y, x, 0]], dtype=torch.float64).matrix_exp()
    truth = Motion(rotation, rotation.new_tensor([0.9, -0.6, 0.3]))
    source = (generated_scan(0, -20, 10) - truth.translation) @ rotation
    return source, generated_scan(1, -10, 20), truth


def new_figure() -> "Figure":
    # The import is late, so that a program can use the alignment without Matplotlib.
    from matplotlib.figure import Figure

    return Figure(figsize=(16, 8), layout="constrained")


def plot(
    source: Surface, target: Surface, motion: Motion, overlap: Tensor, voxel: float, path: Path
) -> None:
    before, after, fixed, normals = (
        rows.cpu().numpy()
        for rows in (source.points, motion.of(source.points), target.points, target.normals)
    )
    figure = new_figure()
    panels = figure.subplot_mosaic(
        [["normals", "before", "after"], [".", "cut before", "cut after"]],
        height_ratios=[5, 2],
    )
    dots: dict[str, Any] = {"s": 3, "linewidths": 0}
    upwards = fixed[:, 2].argsort()
    colours = abs(normals[upwards]).clip(max=1)
    panels["normals"].scatter(*fixed[upwards, :2].T, color=colours, **dots)
    panels["normals"].set_title("normals of the target: x red, y green, z blue")
    # The cut runs where the scans overlap most.
    counts, edges = np.histogram(overlap[:, 1].cpu().numpy(), 40)
    cut = edges[counts.argmax() :][:2].mean()
    for when, moved in [("before", before), ("after", after)]:
        above, side = panels[when], panels[f"cut {when}"]
        for name, points in [("target", fixed), ("source", moved)]:
            above.scatter(*points[:, :2].T, label=name, alpha=0.6, **dots)
            side.scatter(*points[abs(points[:, 1] - cut) < 1.5 * voxel, ::2].T, **dots)
        above.axhline(cut, color="black", linewidth=0.6, linestyle="--")
        above.legend(markerscale=4, loc="upper right")
        above.set_title(f"{when}, from above")
        side.set_title(f"{when}, cut along the dashed line")
    # The limits come from quantiles, since a few far points would shrink the rest of the picture.
    low, high = np.quantile(np.vstack([before, fixed]), [0.02, 0.98], axis=0)
    middle, radius = (low + high) / 2, 0.6 * (high - low)[:2].max()
    for name, axes in panels.items():
        axes.set(xlabel="x", ylabel="z", xlim=(middle[0] - radius, middle[0] + radius))
        if not name.startswith("cut"):
            axes.set(ylabel="y", ylim=(middle[1] - radius, middle[1] + radius), aspect="equal")
    figure.supxlabel("coordinates from the target's centroid", fontsize="medium")
    figure.savefig(path, bbox_inches="tight")


def align_and_report(
    clouds: list[Tensor], voxel: float | None, reach: float | None, picture: Path
) -> Motion:
    if min(map(len, clouds)) < FEWEST_PAIRS:
        raise ValueError(f"a scan has only {min(map(len, clouds))} finite points")
    center, cov = tr.covariance(clouds[1])
    voxel = voxel or math.sqrt(cov.trace()) / 30 or 1.0
    reach = reach or 6 * voxel
    # Seen from a UTM zone's origin, the slightest turn is a shift of kilometres.
    source, target = (surface_of(cloud - center, voxel) for cloud in clouds)
    print(f"{len(source.points)} and {len(target.points)} points in voxels of {voxel:.3g}")
    local = align(source, target, voxel, reach)
    for when, motion in [("before", no_motion(center.device)), ("after", local)]:
        pairs = pairs_of(source, target, motion, reach)
        print(f"residual {when}: {pairs.residual(motion):.4g} over {pairs.found.sum()} pairs")
    plot(source, target, local, pairs.anchors[pairs.found], voxel, picture)
    return Motion(local.rotation.cpu(), (center + local.of(-center)).cpu())


def require_device(parser: argparse.ArgumentParser, device: str) -> None:
    try:
        # An operator also finds out whether this build of the library has kernels for the device.
        tr.sum(torch.zeros(1, device=device)).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # It varies with torch's build.
        reason = str(error).splitlines()[0].split(". ")[0]
        parser.error(f"cannot use --device {device}: {reason}; try --device cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument(
        "files", nargs="*", type=Path, help="source and target, [..., 3]; default: generated ones"
    )
    parser.add_argument("--voxel", type=float, help="default: 1/30 of the target's RMS radius")
    parser.add_argument("--reach", type=float, help="the longest pair; default: 6 voxels")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if len(options.files) not in (0, 2):
        parser.error("give a picture and two scans, or only a picture")
    if not all(given is None or 0 < given < math.inf for given in (options.voxel, options.reach)):
        parser.error("--voxel and --reach must be positive and finite")
    if options.picture.suffix[1:].lower() not in new_figure().canvas.get_supported_filetypes():
        parser.error(f"{options.picture} is no name for a picture; try one that ends in .png")
    require_readable(parser, options.files)
    require_device(parser, options.device)

    truth = None
    clouds = [finite_points(path) for path in options.files]
    if not clouds:
        *clouds, truth = generated_scans()
    on_device = [cloud.to(options.device) for cloud in clouds]
    try:
        motion = align_and_report(on_device, options.voxel, options.reach, options.picture)
    except ValueError as error:
        sys.exit(f"cannot align the scans: {error}")
    except OSError as error:
        sys.exit(f"cannot write {options.picture}: {error}")
    print("transform from source to target:")
    # UTM coordinates multiply the rotation's last digits by millions.
    for row in [*torch.column_stack(motion).tolist(), [0, 0, 0, 1]]:
        print(*(f"{entry:24.15f}" for entry in row))
    if truth is not None:
        errors = (motion.of(clouds[0]) - truth.of(clouds[0])).norm(dim=1)
        print(f"at most {errors.max():.4f} from the true motion")


if __name__ == "__main__":
    main()
