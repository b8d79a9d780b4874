import json
import os
import re
import resource
import signal
import struct

import numpy as np
import oracle
import pytest
import torch
from example_scripts import EXAMPLES, run_example
from processes import python

laspy = pytest.importorskip("laspy")
pytest.importorskip("lazrs")
pytest.importorskip("tqdm")

from las_files import assert_downsampled, crs_of, write_las, write_uneven_laz  # noqa: E402

WKT = laspy.VLR("LASF_Projection", 2112, "", b'PROJCS["WGS 84 / UTM zone 32N"]\0')
OTHER_WKT = laspy.VLR("LASF_Projection", 2112, "", b'PROJCS["WGS 84 / UTM zone 33N"]\0')
GEOTIFF = [
    laspy.VLR("LASF_Projection", 34735, "", struct.pack("<8H", 1, 1, 0, 1, 3072, 0, 1, 32632)),
    laspy.VLR("LASF_Projection", 34736, "", struct.pack("<d", 0.9996)),
    laspy.VLR("LASF_Projection", 34737, "", b"UTM 32N|\0"),
]
OLDER = b"an older output"


def torchrun(*arguments, **options):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return python(*launcher, "--nproc-per-node", 2, *arguments, GLOO_SOCKET_IFNAME="lo", **options)


def centroid_of(*files, **options):
    return run_example("las_centroid", *files, "--chunk-points", 7001, **options)


def centroid_line(files):
    points = torch.from_numpy(np.concatenate([laspy.read(file).xyz for file in files]))
    return f"{len(points)} points, centroid {oracle.mean(points).tolist()}"


def downsample(output, *arguments, voxel=0.3, **options):
    return run_example(
        "las_downsample", *arguments, "--output", output, "--voxel", voxel, **options
    )


def refusal(output, *arguments, **options):
    """The message of a run that must fail and leave the folder as it was."""
    before = contents_of(output.parent)
    message = downsample(output, *arguments, check=False, **options)
    assert contents_of(output.parent) == before
    return message


def contents_of(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])
    return path


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out.laz").write_bytes(OLDER)
    return tmp_path / "out.laz"


@pytest.fixture
def tiles(tmp_path):
    """They overlap, and differ in all that may differ. The second rank starts in the uneven one."""
    shifted = {"offsets": (500_000.7, 4_999_999.9, 0.13)}
    return [
        write_las(tmp_path / "a.laz", 900, withheld=np.arange(900) % 9 == 0),
        write_las(tmp_path / "empty.las", 0, "1.2", 0, scale=1e-7, offsets=(0, 0, 0), vlrs=[WKT]),
        write_uneven_laz(tmp_path / "c.laz", [700, 900, 33, 800, 5], **shifted),
        write_las(tmp_path / "one point.las", 1, "1.2", 3),
        write_las(tmp_path / "fine.LAZ", 500, "1.3", 2, scale=0.001, **shifted),
        write_las(tmp_path / "between.las", 400, "1.4", 8, 0.0025, (500_000.0003, 5e6, 0)),
    ]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_las_centroid(ranks, tmp_path):
    files = [
        write_las(tmp_path / "a.laz", 60_001, "1.4", 6),
        write_las(tmp_path / "empty.las", 0),
        write_las(tmp_path / "one point.las", 1, "1.2", 3),
        write_las(tmp_path / "b.LAZ", 9, "1.2", 1),
        write_uneven_laz(tmp_path / "c.laz", [700, 9000, 33, 8000, 5]),
    ]
    if ranks == 1:
        printed = centroid_of(*files)
    else:
        printed = torchrun(EXAMPLES / "las_centroid.py", *files, "--chunk-points", 7001)
    assert printed.count(centroid_line(files)) == 1


def test_las_centroid_refuses_a_file_that_ends_early(tmp_path):
    path = cut(write_las(tmp_path / "cut.las", 100), 10 * laspy.PointFormat(7).size)
    assert f"cannot read {path}" in centroid_of(path, check=False)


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
    # Only the second rank reaches the missing end, while the first waits for it.
    broken = cut(write_las(tmp_path / "cut.las", 100), laspy.PointFormat(7).size)
    script = tmp_path / "twice.py"
    script.write_text(f"""
import sys
sys.path.insert(0, {str(EXAMPLES)!r})
import las_downsample, las_reading, torch

with las_reading.joined_ranks():
    for files in {[list(map(str, tiles)), [str(broken)]]!r}:
        sys.argv[1:] = [*files, "--voxel", "0.3", "--output", {str(output)!r}]
        las_downsample.main()
        sys.stdout.flush()
        torch.distributed.barrier()
""")
    printed = torchrun(script, check=False)
    assert printed.count("4139 points to") == 1
    assert f"cannot read {broken}: it has fewer points" in printed
    assert_downsampled(output, tiles, 0.3)
    assert set(tmp_path.iterdir()) == {output, script, broken, *tiles}


@pytest.mark.parametrize(
    "options",
    [
        {"vlrs": [WKT], "wkt": True},
        {"evlrs": [WKT], "wkt": True},
        {"vlrs": GEOTIFF, "version": "1.2", "point_format": 3},
        {"vlrs": GEOTIFF, "evlrs": [WKT], "point_format": 1},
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
    assert crs_of(las) == crs_of(laspy.read(tile))
    assert las.header.global_encoding.wkt == options.get("wkt", False)


@pytest.mark.parametrize(("name", "voxel"), [("autzen_trim.laz", 40), ("simple.copc.laz", 300)])
def test_downsampling_real_tiles(name, voxel, data, output):
    downsample(output, data / name, "--chunk-points", 30_001, voxel=voxel)
    las, tile = assert_downsampled(output, [data / name], voxel), laspy.read(data / name)
    assert las.red.any()
    assert crs_of(las) == crs_of(tile)
    assert las.header.global_encoding.wkt == tile.header.global_encoding.wkt
    assert las.header.offsets.tolist() == tile.header.offsets.tolist()
    assert all(record.user_id != "copc" for record in [*las.vlrs, *(las.evlrs or [])])


@pytest.mark.parametrize(
    ("formats", "expected"), [((1, 6), 0), ((5, 7), 2), ((6, 9), 6), ((7, 8), 7), ((8, 10), 8)]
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


def test_a_mean_colour_is_rounded_once(output, tmp_path):
    # The mean is just below 65533.5, to which float32 would round it.
    red = [65533] * 501 + [65534] * 500
    downsample(output, write_las(tmp_path / "a.las", 1001, offsets=[5] * 3, red=red), voxel=10)
    assert laspy.read(output).red.tolist() == [65533]


def test_tiles_must_share_a_crs(output, tmp_path):
    first = write_las(tmp_path / "a.las", 9, vlrs=[WKT])
    for options in [{"vlrs": [OTHER_WKT]}, {"evlrs": [OTHER_WKT]}, {"vlrs": GEOTIFF}, {}]:
        other = write_las(tmp_path / "b.las", 9, **options)
        assert f"{first} and {other} have different CRS" in refusal(output, first, other)
    downsample(output, write_las(other, 9, evlrs=[WKT]), first)
    assert crs_of(laspy.read(output)) == crs_of(laspy.read(first))


def test_the_limits_of_int32(output, tmp_path):
    ends = write_las(tmp_path / "ends.las", 2, X=[-(2**31), 2**31 - 1])
    downsample(output, ends)
    assert_downsampled(output, [ends], 0.3)
    fine = write_las(tmp_path / "fine.las", 9, scale=0.001)
    assert f"{ends}: its coordinates do not fit int32" in refusal(output, ends, fine)
    # An offset of 0 would overflow at the finer scale, but the other tile's does not.
    plain = write_las(tmp_path / "0.las", 1, offsets=[0] * 3, X=[5 * 10**7], Y=[5 * 10**8])
    downsample(output, plain, fine)
    assert_downsampled(output, [plain, fine], 0.3)


def test_bad_arguments(output, tmp_path):
    tile = write_las(tmp_path / "a.laz", 9)
    (tmp_path / "soft.laz").symlink_to(tile)
    (tmp_path / "hard.laz").hardlink_to(tile)
    (tmp_path / "folder.laz").mkdir()
    for name in ["a.laz", "soft.laz", "hard.laz"]:
        assert "is one of the inputs" in refusal(tmp_path / name, tile)
        assert "are the same file" in refusal(output, tile, tmp_path / name)
    for name in ["folder.laz", "missing/b.laz", "b.las", "b.copc.laz"]:
        assert f"cannot write {tmp_path / name}" in refusal(tmp_path / name, tile)
    for voxel in [0, -1, "nan", "inf"]:
        assert "must be positive" in refusal(output, tile, voxel=voxel)
    assert "must be positive" in refusal(output, tile, "--chunk-points", 0)
    assert "cannot read" in refusal(output, tmp_path / "missing.laz")
    assert "it has scales" in refusal(output, write_las(tmp_path / "b.las", 9, scale=-0.01))


@pytest.mark.parametrize("name", ["cut.las", "cut.laz"])
@pytest.mark.parametrize("evlrs", [[], [WKT]])
def test_a_truncated_tile_leaves_the_older_output(name, evlrs, output, tmp_path):
    good = write_las(tmp_path / "good.laz", 9, evlrs=evlrs)
    tile = write_las(tmp_path / name, 200, evlrs=evlrs)
    whole = tile.read_bytes()
    # In the header, before its point count, in the points, and in the EVLR's header and text.
    for end in [0, 100, 240, len(whole) // 2, -72, -5]:
        tile.write_bytes(whole[:end])
        assert f"cannot read {tile}" in refusal(output, good, tile), end


def test_a_failed_write_leaves_the_older_output(output, tmp_path):
    tile = write_las(tmp_path / "a.laz", 3000, evlrs=[WKT])
    downsample(output, tile, voxel=0.1)
    size, limits = output.stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
    output.write_bytes(OLDER)
    for room in [100, size // 2, size - 100, size - 1]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            message = refusal(output, tile, voxel=0.1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert f"cannot write {output}" in message


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_leaves_the_older_output(number, output, tmp_path, monkeypatch, request):
    tile = write_las(tmp_path / "a.laz", 9)
    # As in a terminal, whatever started the tests.
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    inherited = signal.signal(number, usual)
    request.addfinalizer(lambda: signal.signal(number, inherited))

    def interrupt(_):
        assert signal.getsignal(number) != signal.SIG_DFL, "it would end the tests"
        signal.raise_signal(number)

    monkeypatch.setattr(os, "fsync", interrupt)
    before = contents_of(tmp_path)
    if number == signal.SIGINT:
        with pytest.raises(KeyboardInterrupt):
            downsample(output, tile)
    else:
        downsample(output, tile, check=False)
    assert contents_of(tmp_path) == before
    assert signal.getsignal(number) == usual
