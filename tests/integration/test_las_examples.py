"""The examples that read and write LAS and LAZ files."""

import itertools
import json
import os
import re
import resource
import signal

import numpy as np
import oracle
import pytest
import torch
from example_scripts import EXAMPLES, run_example
from processes import python

laspy = pytest.importorskip("laspy")
pytest.importorskip("lazrs")
pytest.importorskip("pyproj")
pytest.importorskip("tqdm")

from las_files import (  # noqa: E402
    assert_downsampled,
    crs_of,
    key_records,
    patch,
    set_count,
    wkt_record,
    write_las,
    write_uneven_laz,
)

WKT, OTHER_WKT = wkt_record(32632), wkt_record(32633)
GEOTIFF = key_records({3072: 32632})
OLDER = b"an older output"


def torchrun(*arguments, **options):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return python(*launcher, "--nproc-per-node", 2, *arguments, GLOO_SOCKET_IFNAME="lo", **options)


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


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out.laz").write_bytes(OLDER)
    return tmp_path / "out.laz"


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


def custom_keys(meridian, **options):
    keys = {1024: 1, 2048: 4326, 3072: 32767, 3075: 1, 3080: meridian}
    return key_records(keys, **options)


def edited(record, old, new):
    assert old in record.record_data
    return laspy.VLR(record.user_id, record.record_id, "", record.record_data.replace(old, new))


NAVD88_FEET = wkt_record("EPSG:26910+6360")
# Each row spells one CRS in several ways, and no two rows mean the same CRS.
SPELLINGS = [
    [[], [laspy.VLR("LASF_Projection", 2112, "", b"\0")]],
    [
        [WKT],
        GEOTIFF,
        [wkt_record(32632, "WKT2_2019")],
        [wkt_record(32632, "WKT1_ESRI")],
        [edited(WKT, b'AUTHORITY["EPSG","6326"]', b"TOWGS84[0,0,0,0,0,0,0]")],
        [edited(WKT, b"WGS 84 / UTM", "Höhe".encode("latin-1"))],
        [laspy.VLR("liblas", 2112, "", WKT.record_data)],
        key_records({1024: 1, 3072: 32632, 3076: 9001, 4096: 5030, 4099: 9001}),
        [*GEOTIFF, OTHER_WKT],  # The header does not point to this WKT.
        [*custom_keys(9.0), WKT],
    ],
    [[OTHER_WKT], key_records({3072: 32633})],
    [key_records({3072: 32632, 3076: 9002})],
    [key_records({3072: 32632, 4099: 9002})],
    [[wkt_record(2193, "WKT1_ESRI")], key_records({3072: 2193})],  # EPSG puts its northing first.
    [[wkt_record(4326)], key_records({1024: 2, 2048: 4326})],
    [[wkt_record(26910)]],
    [[wkt_record("EPSG:26910+5703")], key_records({3072: 26910, 4096: 5703})],
    [key_records({3072: 26910, 4096: 6647})],
    [
        [NAVD88_FEET],
        key_records({3072: 26910, 4096: 6360}),
        key_records({3072: 26910, 4096: 5703, 4099: 9003}),
        key_records({3072: 26910, 4096: 5103, 4099: 9003}),
        [*key_records({3072: 26910}), NAVD88_FEET],
    ],
    [custom_keys(10.0), custom_keys(10.0, text=b"another name|\0")],
    [custom_keys(11.0)],
]


def test_one_crs_in_many_spellings(tmp_path):
    for row, spellings in enumerate(SPELLINGS):
        files = [
            write_las(tmp_path / f"{row} {k}.las", 1, "1.2", 0, vlrs=records)
            for k, records in enumerate(spellings)
        ]
        assert centroid_line(files) in centroid_of(*files)


def test_tiles_must_share_a_crs(output, tmp_path):
    files = [
        write_las(tmp_path / f"{row:02}.las", 1, vlrs=spellings[0])
        for row, spellings in enumerate(SPELLINGS)
    ]
    for first, second in itertools.combinations(files, 2):
        assert f"{first} and {second} have different CRS" in centroid_of(first, second, check=False)
    # This header points to the WKT, so its keys do not count.
    other = write_las(tmp_path / "other.las", 1, vlrs=GEOTIFF, evlrs=[OTHER_WKT], wkt=True)
    names = "the first has WGS 84 / UTM zone 32N, and the second has WGS 84 / UTM zone 33N"
    assert_both_refuse([files[1], other], names, output)


def test_a_modern_output_takes_its_crs_from_a_modern_tile(output, tmp_path):
    old = write_las(tmp_path / "a.las", 9, "1.2", 3, vlrs=GEOTIFF)
    modern = write_las(tmp_path / "b.las", 9, evlrs=[WKT], wkt=True)
    downsample(output, old, modern)
    assert assert_downsampled(output, [old, modern], 0.3).header.global_encoding.wkt
    assert crs_of(output) == crs_of(modern)


def test_autzen_is_in_its_epsg_crs(data, tmp_path):
    tile = write_las(tmp_path / "a.las", 1, "1.2", 3, vlrs=key_records({3072: 2994}))
    assert "110001 points" in centroid_of(data / "autzen_trim.laz", tile)


def test_crs_records_are_copied_as_bytes(output, tmp_path):
    directory, doubles, text = key_records({3072: 32632}, "Gauß-Krüger|\0".encode("latin-1"))
    directory.record_data += bytes(8)  # laspy would count this padding as a key.
    text = laspy.VLR(text.user_id, text.record_id, "Krueger", text.record_data)
    tile = write_las(tmp_path / "a.las", 9, "1.2", 0, vlrs=[directory, doubles, text])
    description = "Krüger\0".encode("latin-1")
    tile.write_bytes(tile.read_bytes().replace(b"Krueger", description))
    downsample(output, tile)
    assert [data for *_, data in crs_of(output)[0]] == [
        directory.record_data,
        b"",
        text.record_data,
    ]
    assert description in output.read_bytes()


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


def test_bad_arguments(output, tmp_path):
    tile = write_las(tmp_path / "a.laz", 9)
    (tmp_path / "soft.laz").symlink_to(tile)
    (tmp_path / "hard.laz").hardlink_to(tile)
    (tmp_path / "folder.laz").mkdir()
    for name in ["a.laz", "soft.laz", "hard.laz", "folder.laz/../a.laz"]:
        assert "is one of the inputs" in refusal(tmp_path / name, tile)
        assert_both_refuse([tile, tmp_path / name], "are the same file", output)
    for name in ["folder.laz", "missing/b.laz", "b.las", "b.copc.laz"]:
        assert f"cannot write {tmp_path / name}" in refusal(tmp_path / name, tile)
    for voxel in [0, -1, "nan", "inf"]:
        assert "must be positive" in refusal(output, tile, voxel=voxel)
    assert "must be positive" in refusal(output, tile, "--chunk-points", 0)
    for path, cause in [
        (tmp_path / "missing.laz", "[Errno 2] No such file"),
        (tmp_path / "folder.laz", "it is not a regular file"),
        (output, "it is not a LAS or LAZ file"),
        (write_las(tmp_path / "b.las", 9, scale=-0.01), "it has scales"),
    ]:
        assert_both_refuse([path], f"cannot read {path}: {cause}", output)


def test_only_overwrite_replaces_a_file(tmp_path, monkeypatch):
    first, second = (write_las(tmp_path / name, 9) for name in ["a.laz", "b.laz"])
    assert f"cannot write {first}: it exists" in refusal(first, second, overwrite=False)
    downsample(tmp_path / "new.laz", second, overwrite=False)
    assert_downsampled(tmp_path / "new.laz", [second], 0.3)
    # This file appears while the output is being written.
    late = tmp_path / "late.laz"
    monkeypatch.setattr(os, "fsync", lambda _: late.write_bytes(OLDER))
    assert "it exists" in downsample(late, second, overwrite=False, check=False)
    assert late.read_bytes() == OLDER


LAYOUTS = {
    "1.2.las": lambda path: write_las(path, 200, "1.2", 1),
    "1.2.laz": lambda path: write_las(path, 200, "1.2", 1),
    "1.3.laz": lambda path: write_las(path, 200, "1.3", 5),
    "evlr.las": lambda path: write_las(path, 200, evlrs=[WKT]),
    "evlr.laz": lambda path: write_las(path, 200, evlrs=[WKT]),
    "old format and evlr.laz": lambda path: write_las(path, 200, "1.4", 3, evlrs=[WKT]),
    "uneven.laz": lambda path: write_uneven_laz(path, [150, 7, 43]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_wrong_count_is_refused(name, output, tmp_path):
    tile = LAYOUTS[name](tmp_path / name)
    assert centroid_line([tile]) in centroid_of(tile)
    for count in [0, 150, 199, 201, 210, 2**32 - 1]:
        message = f"cannot read {tile}: its header says {count} points, but it holds"
        assert_both_refuse([set_count(tile, count)], message, output)


@pytest.mark.parametrize(
    ("name", "count"), [("autzen_trim.laz", 110000), ("simple.copc.laz", 1065)]
)
def test_a_wrong_count_in_a_real_tile(name, count, data, output, tmp_path):
    tile = tmp_path / name
    tile.write_bytes((data / name).read_bytes())
    for wrong in [count - 1, count + 1]:
        assert_both_refuse([set_count(tile, wrong)], f"but it holds {count}", output)


@pytest.mark.parametrize(("returns", "count"), [(1, 2999), (1, 3001), (0, 3001)])
def test_a_wrong_count_of_points_that_take_less_than_a_byte(returns, count, tmp_path):
    constant = {name: [0] * 3000 for name in ["Y", "Z", "intensity", "classification"]}
    columns = constant | {"X": range(0, 30_000, 10), "return_number": [returns] * 3000}
    tile = write_las(tmp_path / "line.laz", 3000, "1.2", 0, **columns)
    assert "3000 points" in centroid_of(tile)
    assert f"says {count} points" in centroid_of(set_count(tile, count), check=False)


def test_what_may_follow_the_points(output, tmp_path):
    tile = write_las(tmp_path / "a.las", 9, "1.3", 4, offsets=[0] * 3, X=range(1, 10))
    whole, expected = tile.read_bytes(), centroid_line([tile])
    tile.write_bytes(whole + bytes(500))
    assert expected in centroid_of(tile)
    assert_both_refuse([set_count(tile, 10)], "it ends in zeros", output)
    # The header gets the flag for internal waveforms, and their offset.
    tile.write_bytes(whole + b"waveforms" * 50)
    assert expected in centroid_of(patch(patch(tile, 6, "<H", 2), 227, "<Q", len(whole)))
    assert_both_refuse([set_count(tile, 10)], "but it holds 9", output)


def test_a_chunk_table_whose_offset_comes_last(tmp_path):
    tile = write_las(tmp_path / "a.laz", 9, "1.2", 0)
    whole, expected = tile.read_bytes(), centroid_line([tile])
    start = laspy.read(tile).header.offset_to_point_data
    tile.write_bytes(whole + whole[start : start + 8])
    assert expected in centroid_of(patch(tile, start, "<q", -1))


def test_a_wrong_number_of_vlrs(output, tmp_path):
    tile = write_las(tmp_path / "a.las", 9, vlrs=[WKT])
    expected = centroid_line([tile])
    assert expected in centroid_of(patch(tile, 100, "<I", 2))
    assert_both_refuse([patch(tile, 100, "<I", 2**31)], "VLRs overlap its points", output)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_cut_tile_is_refused(name, output, tmp_path):
    tile = LAYOUTS[name](tmp_path / name)
    whole = tile.read_bytes()
    # The cuts fall in the header, before its point count, in the points, and in the EVLR's header
    # and text.
    for end in [0, 100, 240, len(whole) // 2, -len(WKT.record_data) - 30, -5]:
        tile.write_bytes(whole[:end])
        assert_both_refuse([tile], f"cannot read {tile}: it", output)


def test_a_damaged_chunk_table_is_refused(output, tmp_path):
    tile = write_las(tmp_path / "a.laz", 200)
    whole, start = tile.read_bytes(), laspy.read(tile).header.offset_to_point_data
    table = int.from_bytes(whole[start : start + 8], "little")
    # An interrupted writer leaves the first two kinds of damage. On the third, lazrs would abort
    # the process.
    for place, value in [(start, 0), (start, start), (table + 4, 2**32 - 1), (table + 4, 0)]:
        tile.write_bytes(whole)
        assert_both_refuse([patch(tile, place, "<I", value)], "its chunk table is", output)


def test_a_panic_of_the_reader_becomes_a_message(output, tmp_path, monkeypatch):
    class PanicException(BaseException):
        pass

    def panic(*_):
        raise PanicException("index out of bounds")

    tile = write_las(tmp_path / "a.laz", 9)
    monkeypatch.setattr(laspy.LasReader, "read_points", panic)
    assert_both_refuse([tile], f"cannot read {tile}: index out of bounds", output)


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
    # Sets the handler that a program has in a terminal, whatever the tests inherited.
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
