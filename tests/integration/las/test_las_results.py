"""What the LAS examples compute from good tiles, in one process and across ranks."""

import json
import re

import numpy as np
import pytest
import torch
from example_scripts import EXAMPLES
from las_files import GEOTIFF, WKT, assert_downsampled, crs_of, write_las, write_uneven_laz
from las_runs import centroid_line, centroid_of, downsample, refusal
from processes import python

laspy = pytest.importorskip("laspy")


def torchrun(*arguments, **options):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return python(*launcher, "--nproc-per-node", 2, *arguments, GLOO_SOCKET_IFNAME="lo", **options)


@pytest.fixture
def tiles(tmp_path):
    """Tiles that overlap, and differ in every way that tiles may.

    With two ranks, the second starts inside the tile of uneven chunks.
    """
    shifted = {"offsets": (500_000.7, 4_999_999.9, 0.13)}
    return [
        write_las(tmp_path / "a.laz", 900, withheld=np.arange(900) % 9 == 0),
        write_las(tmp_path / "empty.las", 0, "1.2", 0, scale=1e-7, offsets=(0, 0, 0), vlrs=[WKT]),
        write_uneven_laz(tmp_path / "c.laz", [700, 900, 33, 800, 5], **shifted),
        write_las(tmp_path / "one point.las", 1, "1.2", 3),
        write_las(tmp_path / "fine.LAZ", 500, "1.3", 2, scale=0.001, **shifted),
        write_las(tmp_path / "between.las", 400, "1.4", 8, 0.0025, (500_000.0003, 5e6, 0)),
    ]


def test_las_centroid(tiles, tmp_path):
    files = [*tiles, write_las(tmp_path / "two chunks.laz", 50_001, "1.2", 0)]
    assert centroid_line(files) in centroid_of(*files)


def test_tiles_whose_points_are_all_withheld(output, tmp_path):
    tile = write_las(tmp_path / "a.las", 3, "1.2", 0, withheld=[1, 1, 1])
    assert "0 points, centroid [nan, nan, nan]" in centroid_of(tile)
    assert f"0 points to 0 in {output}, 3 withheld" in downsample(output, tile)


def test_las_centroid_of_autzen(data):
    reference = json.loads((data / "reference.json").read_text())["autzen_trim_ft"]
    expected = [float.fromhex(bits) for bits in reference["mean_hex"]]
    assert f"110000 points, centroid {expected}" in centroid_of(data / "autzen_trim.laz")


def test_las_centroid_of_a_copc_file(data):
    printed = centroid_of(data / "simple.copc.laz")
    centroid = json.loads(re.search(r"1065 points, centroid (.*)", printed)[1])
    assert centroid == pytest.approx([637296.74, 851249.54, 434.10], abs=0.005)


def test_downsampling_ignores_chunk_size_and_file_order(tiles, output):
    printed = downsample(output, *tiles)
    las = assert_downsampled(output, tiles, 0.3)
    assert f"4139 points to {len(las)} in {output}, 100 withheld" in printed
    assert "100%" in printed
    assert las.header.scales.tolist() == [0.001] * 3
    assert output.stat().st_mode == tiles[0].stat().st_mode
    assert set(output.parent.iterdir()) == {output, *tiles}
    downsample(output, *reversed(tiles), "--chunk-points", 97)
    again = laspy.read(output)
    assert again.points == las.points
    assert again.header.offsets.tolist() == las.header.offsets.tolist()


@pytest.mark.slow
def test_two_ranks_agree_with_one_and_stop_when_one_fails(tiles, output, tmp_path):
    # The second rank seeks to the middle of this tile.
    large = write_las(tmp_path / "large.laz", 60_001, point_format=6)
    # Only the second rank reaches the point that does not fit, while the first waits for it.
    far = write_las(tmp_path / "far.las", 2, X=[0, 2**31 - 1])
    fine = write_las(tmp_path / "b.las", 1, scale=0.001)
    flags = ["--voxel", 0.3, "--output", output, "--overwrite"]
    runs = [
        ["las_centroid", *tiles],
        ["las_centroid", large],
        ["las_centroid", fine],  # The first rank gets no point.
        ["las_downsample", *tiles, *flags],
        ["las_downsample", fine, far, *flags],
    ]
    script = tmp_path / "runs.py"
    script.write_text(f"""
import sys
sys.path.insert(0, {str(EXAMPLES)!r})
import las_reading, torch

with las_reading.joined_ranks():
    for sys.argv in {[list(map(str, run)) for run in runs]!r}:
        __import__(sys.argv[0]).main()
        sys.stdout.flush()
        torch.distributed.barrier()
""")
    before = set(tmp_path.iterdir())
    printed = torchrun(script, check=False)
    for files in [tiles, [large], [fine]]:
        assert printed.count(centroid_line(files)) == 1
    assert printed.count("4139 points to") == 1
    assert f"cannot read {far}: its coordinates do not fit" in printed
    assert_downsampled(output, tiles, 0.3)
    assert set(tmp_path.iterdir()) == before


def test_a_torch_without_distributed(output, tmp_path, monkeypatch):
    tile = write_las(tmp_path / "a.las", 9)
    # A torch built without distributed has this module, with nothing in it but `is_available`.
    with monkeypatch.context() as patches:
        for name in dir(torch.distributed):
            if not name.startswith("_"):
                patches.delattr(torch.distributed, name)
        patches.setattr(torch.distributed, "is_available", lambda: False, raising=False)
        printed = centroid_of(tile)
        downsample(output, tile)
    assert centroid_line([tile]) in printed
    assert_downsampled(output, [tile], 0.3)


@pytest.mark.parametrize(
    "options",
    [
        {"vlrs": [WKT], "wkt": True},
        {"evlrs": [WKT], "wkt": True},
        {"vlrs": GEOTIFF, "version": "1.2", "point_format": 3},
        {"vlrs": GEOTIFF, "evlrs": [WKT], "point_format": 1},
        {"vlrs": [laspy.VLR("LASF_Projection", 2112, "", b'LOCAL_CS["unclosed\0\0')]},
        {},
    ],
)
@pytest.mark.parametrize("count", [0, 50])
def test_scale_offset_and_crs_are_kept(options, count, output, tmp_path):
    scale, offsets = [0.01, 0.02, 0.005], [637301.2, -851217.56, 496.48]
    tile = write_las(tmp_path / "a.laz", count, scale=scale, offsets=offsets, **options)
    downsample(output, tile, "--voxel-height", 0.7)
    las = assert_downsampled(output, [tile], [0.3, 0.3, 0.7]) if count else laspy.read(output)
    assert bool(len(las)) == bool(count)
    assert (las.header.scales.tolist(), las.header.offsets.tolist()) == (scale, offsets)
    assert crs_of(output) == crs_of(tile)
    assert las.header.global_encoding.wkt == options.get("wkt", False)


@pytest.mark.parametrize(("name", "voxel"), [("autzen_trim.laz", 40), ("simple.copc.laz", 300)])
def test_downsampling_real_tiles(name, voxel, data, output):
    downsample(output, data / name, "--chunk-points", 30_001, voxel=voxel)
    las, tile = assert_downsampled(output, [data / name], voxel), laspy.read(data / name)
    assert las.red.any()
    assert crs_of(output) == crs_of(data / name)
    assert las.header.global_encoding.wkt == tile.header.global_encoding.wkt
    assert las.header.offsets.tolist() == tile.header.offsets.tolist()
    assert all(record.user_id != "copc" for record in [*las.vlrs, *(las.evlrs or [])])


@pytest.mark.parametrize(
    ("formats", "expected"),
    [((0, 4), 0), ((1, 6), 6), ((5, 7), 7), ((6, 9), 6), ((7, 8), 7), ((8, 10), 8)],
)
def test_mixed_point_formats(formats, expected, output, tmp_path):
    files = [write_las(tmp_path / f"{each}.las", 60, point_format=each) for each in formats]
    downsample(output, *files, voxel=1)
    assert assert_downsampled(output, files, 1).point_format.id == expected


def test_tiles_with_and_without_colours(output, tmp_path):
    files = [write_las(tmp_path / f"{each}.las", 60, point_format=each) for each in (6, 7)]
    assert f"{files[1]} has colours and {files[0]} has none" in refusal(output, *files)
    downsample(output, *files, "--no-colours")
    assert assert_downsampled(output, files, 0.3).point_format.id == 6


def test_colours_of_8_and_16_bits(output, tmp_path):
    black, dim, bright = (
        write_las(tmp_path / f"{level}.las", 1, red=[0], green=[0], blue=[level])
        for level in (0, 255, 256)
    )
    assert f"{dim} has 8-bit colours and {bright} has 16-bit" in refusal(output, dim, bright)
    for files in [(black, dim), (black, bright)]:
        downsample(output, *files)
        assert_downsampled(output, files, 0.3)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [([2, 2], [6], 2), ([6], [2], 2), ([2, 2, 9], [6, 6, 9, 9], 9), ([2], [200, 200], 200)],
)
def test_a_voxel_keeps_its_most_frequent_class(first, second, expected, output, tmp_path):
    files = [
        write_las(
            tmp_path / f"{point_format}.las",
            len(c),
            "1.4",
            point_format,
            offsets=[5] * 3,
            classification=c,
        )
        for point_format, c in [(1, first), (6, second)]
    ]
    downsample(output, *files, "--chunk-points", 2, voxel=10)
    assert list(laspy.read(output).classification) == [expected]


def test_a_mean_colour_is_rounded_once(output, tmp_path):
    # The mean is just below 65533.5, to which float32 would round it.
    red = [65533] * 501 + [65534] * 500
    downsample(output, write_las(tmp_path / "a.las", 1001, offsets=[5] * 3, red=red), voxel=10)
    assert laspy.read(output).red.tolist() == [65533]


def test_the_limits_of_int32(output, tmp_path):
    limits = write_las(tmp_path / "ends.las", 2, X=[-(2**31), 2**31 - 1])
    downsample(output, limits)
    assert_downsampled(output, [limits], 0.3)
    fine = write_las(tmp_path / "fine.las", 9, scale=0.001)
    assert f"{limits}: its coordinates do not fit int32" in refusal(output, limits, fine)
    # An offset of 0 would overflow at the finer scale, but the other tile's does not.
    zero_offset = write_las(tmp_path / "0.las", 1, offsets=[0] * 3, X=[5 * 10**7], Y=[5 * 10**8])
    downsample(output, zero_offset, fine)
    assert_downsampled(output, [zero_offset, fine], 0.3)
