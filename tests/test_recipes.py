"""Runs the lines of docs/recipes.md against what the other libraries compute, in plain torch."""

import re

import pytest
import torch
from processes import ROOT
from torch.testing import assert_close

import torch_reduce as tr

TABLES = (ROOT / "docs" / "recipes.md").read_text().split("\n## ", 1)[1]
RECIPES = dict(re.findall(r"^\| (.+?) \| `(.+)` \|$", TABLES, re.MULTILINE))


def by_group(values, index, reduce):
    return torch.stack([reduce(values[index == group], 0) for group in index.unique()])


def cells_of(pos, origin=0, batch=None):
    cells = ((pos - origin) / 0.5).floor()
    keys = cells if batch is None else torch.cat([batch[:, None], cells], 1)
    return keys.unique(dim=0, return_inverse=True)[1]


def their_results(pos, x, batch, padded, lengths, w):
    means, centred = by_group(x, batch, torch.mean), pos - pos.mean(0)
    ends, cov = torch.stack(pos.aminmax(dim=0)), pos.T.cov(correction=0)
    cells, batched = cells_of(pos), cells_of(pos, batch=batch)
    clouds = [cloud[:length] for cloud, length in zip(padded, lengths, strict=True)]
    return {
        "global_mean_pool": means,
        "global_add_pool": by_group(x, batch, torch.sum),
        "scatter_max": by_group(x, batch, torch.amax),
        "segment_csr": means,
        "Center()": centred,
        "avg_pool_x": by_group(x, cells_of(pos, ends[0], batch), torch.mean),
        "mean of each cloud": means,
        "GridPool": by_group(x, batched, torch.amax),
        "unpooling": by_group(x, batched, torch.mean)[batched],
        "NormalizeCoord": centred / centred.norm(dim=1).max(),
        "points_padded": torch.stack([cloud.mean(0) for cloud in clouds]),
        "wmean": (padded * w[..., None]).sum(1, keepdim=True) / w.sum(1)[:, None, None],
        "get_bounding_boxes": torch.stack([torch.stack(c.aminmax(dim=0), 1) for c in clouds]),
        "get_center": pos.mean(0),
        "get_min_bound": ends,
        "compute_mean_and_covariance": cov,
        "voxel_down_sample": by_group(pos, cells_of(pos, ends[0] - 0.25), torch.mean),
        "compute3DCentroid": pos.mean(0),
        "getMinMax3D": ends,
        "computeCovarianceMatrixNormalized": cov,
        "demeanPointCloud": centred,
        "VoxelGrid": by_group(pos, cells, torch.mean)[cells.bincount() >= 2],
    }


def test_every_recipe(device):
    lengths = torch.tensor([40, 7, 53], device=device)
    batch, offset = torch.repeat_interleave(lengths), lengths.cumsum(0)
    pos, x, padded, w = (
        torch.rand(shape, dtype=torch.float64, device=device) * 2
        for shape in [(100, 3), (100, 5), (3, 60, 3), (3, 60)]
    )
    names = {
        "tr": tr,
        "torch": torch,
        "B": 3,
        "ptr": torch.cat([offset[:1] * 0, offset]),
    } | locals()
    expected = their_results(pos, x, batch, padded, lengths, w)
    assert len(RECIPES) == len(expected)
    for idiom, line in RECIPES.items():
        (key,) = (key for key in expected if key in idiom)
        assert_close(
            eval(line, names), expected[key], msg=lambda text, line=line: f"{line}: {text}"
        )


@pytest.mark.parametrize("page", ["README.md", "docs/operators.md", "docs/streaming.md"])
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
