"""Estimates normals, aligns two scans, and plots before and after. Needs SciPy and Matplotlib.

python examples/align_scans.py aligned.png [source.npy target.npy]

It prints the 4×4 matrix that moves the source onto the target. Like any closest-point method it
refines a rough alignment: the scans must start within about --reach of each other.
"""

import argparse
import itertools
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from npy_reading import finite_points, require_readable
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import torch_reduce.numpy as tr

NEIGHBOURS, FEWEST_PAIRS = 12, 30
SEARCHES, FITS_PER_SEARCH = 60, 20


class Motion(NamedTuple):
    rotation: np.ndarray
    translation: np.ndarray

    def of(self, points: np.ndarray) -> np.ndarray:
        return points @ self.rotation.T + self.translation


STILL = Motion(np.eye(3), np.zeros(3))


class Surface(NamedTuple):
    points: np.ndarray
    normals: np.ndarray
    flatness: np.ndarray  # 1 on a plane, and 0 on a line or in a bush, where normals mean nothing
    tree: KDTree


class Pairs(NamedTuple):
    """Points of the source, where they started, each with a tangent plane of the target."""

    points: np.ndarray
    anchors: np.ndarray
    normals: np.ndarray
    trust: np.ndarray

    def heights(self, moved: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", moved - self.anchors, self.normals)

    def residual(self, motion: Motion) -> float:
        """The median distance from the planes, which ignores what only one scan saw."""
        return float(np.median(abs(self.heights(motion.of(self.points)))))


def surface_of(cloud: np.ndarray, voxel: float) -> Surface:
    points = tr.voxel_downsample(cloud, voxel).points
    if len(points) < FEWEST_PAIRS:
        raise ValueError(f"a scan fills only {len(points)} voxels; try a smaller --voxel")
    tree = KDTree(points)
    neighbours = tree.query(points, NEIGHBOURS)[1].ravel()
    ptr = np.arange(0, len(neighbours) + 1, NEIGHBOURS)
    # `order` reads each neighbourhood in place, so the [N, NEIGHBOURS, 3] copy is never made.
    spreads, axes = np.linalg.eigh(
        tr.group_covariance(points, ptr=ptr, order=neighbours, fill=0).cov
    )
    return Surface(points, axes[:, :, 0], (spreads[:, 1] - spreads[:, 0]) / spreads[:, 2], tree)


def pairs_of(source: Surface, target: Surface, motion: Motion, reach: float) -> Pairs:
    distances, nearest = target.tree.query(motion.of(source.points), distance_upper_bound=reach)
    rows = np.flatnonzero(distances < reach)
    nearest = nearest[rows]
    normals = target.normals[nearest]
    # The power is even, since a normal's sign is arbitrary.
    parallel = np.einsum("ij,ij->i", source.normals[rows] @ motion.rotation.T, normals) ** 8
    near = (1 - (distances[rows] / reach) ** 2) ** 2
    trust = parallel * near * source.flatness[rows] * target.flatness[nearest]
    if (usable := np.count_nonzero(trust > 1e-3)) < FEWEST_PAIRS:
        raise ValueError(
            f"only {usable} pairs of points lie within {reach:.3g} on like surfaces; "
            "align the scans roughly first, or try a larger --reach"
        )
    return Pairs(source.points[rows], target.points[nearest], normals, trust)


def kabsch(points: np.ndarray, goals: np.ndarray, weights: np.ndarray) -> Motion:
    """The rigid motion of the points with the least weighted squared distance from their goals."""
    # The rotation does not depend on the covariance's scale, so no correction is needed.
    mean, cov = tr.covariance(
        np.hstack([points, goals]), weights=weights / tr.sum(weights), correction=0
    )
    left, _, right = np.linalg.svd(cov[3:, :3])
    # A mirror image can fit better, above all on flat ground. Turn its weakest axis back.
    left[:, 2] *= np.sign(np.linalg.det(left @ right))
    rotation = left @ right
    return Motion(rotation, mean[3:] - rotation @ mean[:3])


def fit_to_planes(pairs: Pairs, weights: np.ndarray, motion: Motion) -> Motion:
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
    arms = tr.center(pairs.anchors)
    arms /= math.sqrt(tr.mean(arms**2).sum())
    effects = np.hstack([pairs.normals, np.cross(arms, pairs.normals)])
    mean, cov = tr.covariance(effects, weights=pairs.trust, correction=0)
    return bool(np.linalg.eigvalsh(cov + np.outer(mean, mean))[0] < 1e-3)


def align(source: Surface, target: Surface, voxel: float, reach: float) -> Motion:
    motion = STILL
    for search in range(SEARCHES):
        pairs = pairs_of(source, target, motion, reach)
        before = motion.of(pairs.points)
        # These are Geman-McClure weights. Their width shrinks step by step. Otherwise the ground,
        # which fits from the start, would make outliers of the walls.
        narrowest = max(5 * pairs.residual(motion), voxel / 100)
        width = max(reach / 2**search, narrowest)
        weights = pairs.trust / (1 + (pairs.heights(before) / width) ** 2) ** 2
        motion = fit_to_planes(pairs, weights, motion)
        if width == narrowest and abs(motion.of(pairs.points) - before).max() < voxel / 200:
            break
    else:
        print(f"warning: the source still moved after {SEARCHES} searches", file=sys.stderr)
    if pairs.residual(motion) > voxel / 4:
        print("warning: the scans still lie apart, so the result may be wrong", file=sys.stderr)
    if can_slide(pairs):
        print("warning: these surfaces can slide along each other", file=sys.stderr)
    return motion


def generated_scan(seed: int, west: float, east: float) -> np.ndarray:
    """A strip of rolling ground with sheds on it, in metres."""
    random = np.random.default_rng(seed)
    ground = random.uniform([west, -15], [east, 15], (30_000, 2))
    parts = [np.column_stack([ground, 0.6 * np.sin(ground / 4).prod(1)])]
    for x, y in itertools.product([-14, -5, 4, 13], [-8, 7]):
        cube = random.uniform(-1, 1, (4000, 3))
        shed = cube / abs(cube).max(1, keepdims=True) * [2, 3, 2.5] + [x, y + x / 5, 2]
        parts.append(shed[(shed[:, 0] > west) & (shed[:, 0] < east)])
    points = np.concatenate(parts)
    return points + random.normal(0, 0.01, points.shape)


def generated_scans() -> tuple[np.ndarray, np.ndarray, Motion]:
    """A source, a target that overlaps it in part, and the motion to find."""
    rotation = Rotation.from_euler("zyx", [5, 1, -2], degrees=True).as_matrix()
    truth = Motion(rotation, np.array([0.9, -0.6, 0.3]))
    source = (generated_scan(0, -20, 10) - truth.translation) @ rotation
    return source, generated_scan(1, -10, 20), truth


def plot(
    source: Surface, target: Surface, motion: Motion, overlap: np.ndarray, voxel: float, path: Path
) -> None:
    figure = Figure(figsize=(16, 8), layout="constrained")
    panels = figure.subplot_mosaic(
        [["normals", "before", "after"], [".", "cut before", "cut after"]],
        height_ratios=[5, 2],
    )
    dots: dict[str, Any] = {"s": 3, "linewidths": 0}
    upwards = target.points[:, 2].argsort()
    colours = abs(target.normals[upwards]).clip(max=1)
    panels["normals"].scatter(*target.points[upwards, :2].T, color=colours, **dots)
    panels["normals"].set_title("normals of the target: x red, y green, z blue")
    # The cut runs where the scans overlap most.
    counts, edges = np.histogram(overlap[:, 1], 40)
    cut = edges[counts.argmax() :][:2].mean()
    for when, moved in [("before", source.points), ("after", motion.of(source.points))]:
        above, side = panels[when], panels[f"cut {when}"]
        for name, points in [("target", target.points), ("source", moved)]:
            above.scatter(*points[:, :2].T, label=name, alpha=0.6, **dots)
            side.scatter(*points[abs(points[:, 1] - cut) < 1.5 * voxel, ::2].T, **dots)
        above.axhline(cut, color="black", linewidth=0.6, linestyle="--")
        above.legend(markerscale=4, loc="upper right")
        above.set_title(f"{when}, from above")
        side.set_title(f"{when}, cut along the dashed line")
    # The limits come from quantiles, since a few far points would shrink the rest of the picture.
    low, high = np.quantile(np.vstack([source.points, target.points]), [0.02, 0.98], axis=0)
    middle, radius = (low + high) / 2, 0.6 * (high - low)[:2].max()
    for name, axes in panels.items():
        axes.set(xlabel="x", ylabel="z", xlim=(middle[0] - radius, middle[0] + radius))
        if not name.startswith("cut"):
            axes.set(ylabel="y", ylim=(middle[1] - radius, middle[1] + radius), aspect="equal")
    figure.supxlabel("coordinates from the target's centroid", fontsize="medium")
    figure.savefig(path, bbox_inches="tight")


def align_and_report(
    clouds: list[np.ndarray], voxel: float | None, reach: float | None, picture: Path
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
    for when, motion in [("before", STILL), ("after", local)]:
        pairs = pairs_of(source, target, motion, reach)
        print(f"residual {when}: {pairs.residual(motion):.4g} over {len(pairs.points)} pairs")
    plot(source, target, local, pairs.anchors, voxel, picture)
    return Motion(local.rotation, center + local.of(-center))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument(
        "files", nargs="*", type=Path, help="source and target, [..., 3]; default: generated ones"
    )
    parser.add_argument("--voxel", type=float, help="default: 1/30 of the target's RMS radius")
    parser.add_argument("--reach", type=float, help="the longest pair; default: 6 voxels")
    options = parser.parse_args()
    if len(options.files) not in (0, 2):
        parser.error("give a picture and two scans, or only a picture")
    if not all(given is None or 0 < given < math.inf for given in (options.voxel, options.reach)):
        parser.error("--voxel and --reach must be positive and finite")
    if options.picture.suffix[1:].lower() not in Figure().canvas.get_supported_filetypes():
        parser.error(f"{options.picture} is no name for a picture; try one that ends in .png")
    require_readable(parser, options.files)

    truth = None
    clouds = [finite_points(path).numpy() for path in options.files]
    if not clouds:
        *clouds, truth = generated_scans()
    try:
        motion = align_and_report(clouds, options.voxel, options.reach, options.picture)
    except ValueError as error:
        sys.exit(f"cannot align the scans: {error}")
    except OSError as error:
        sys.exit(f"cannot write {options.picture}: {error}")
    print("transform from source to target:")
    # UTM coordinates multiply the rotation's last digits by millions.
    for row in np.vstack([np.column_stack(motion), [0, 0, 0, 1]]):
        print(*(f"{entry:24.15f}" for entry in row))
    if truth is not None:
        errors = np.linalg.norm(motion.of(clouds[0]) - truth.of(clouds[0]), axis=1)
        print(f"at most {errors.max():.4f} from the true motion")


if __name__ == "__main__":
    main()
