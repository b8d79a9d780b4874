"""Runs the two LAS examples. A test module that imports this is skipped if they cannot run."""

import numpy as np
import oracle
import pytest
import torch
from example_scripts import run_example

laspy = pytest.importorskip("laspy")
pytest.importorskip("tqdm")

OLDER = b"an older output"


def centroid_of(*files, **options):
    return run_example("las_centroid", *files, "--chunk-points", 7001, **options)


def centroid_line(files):
    kept = [las.xyz[np.array(las.withheld) == 0] for las in map(laspy.read, files)]
    points = torch.from_numpy(np.concatenate(kept))
    return f"{len(points)} points, centroid {oracle.mean(points).tolist()}"


def downsample(output, *arguments, voxel=0.3, overwrite=True, **options):
    flags = ["--output", output, "--voxel", voxel, *["--overwrite"] * overwrite]
    return run_example("las_downsample", *arguments, *flags, **options)


def refusal(output, *arguments, **options):
    """The message of a run that must fail and leave the folder as it was."""
    before = contents_of(output.parent)
    message = downsample(output, *arguments, check=False, **options)
    assert contents_of(output.parent) == before
    return message


def assert_both_refuse(files, message, output):
    assert message in centroid_of(*files, check=False)
    assert message in refusal(output, *files)


def contents_of(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
