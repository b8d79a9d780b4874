"""The LAS examples refuse a tile that is cut, damaged or miscounted, and no other."""

import pytest
from las_files import WKT, patch, set_count, write_las, write_uneven_laz
from las_runs import assert_both_refuse, centroid_line, centroid_of

laspy = pytest.importorskip("laspy")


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
