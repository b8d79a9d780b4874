"""How the LAS examples compare the CRS records of tiles, and copy them to the output."""

import itertools

import pytest
from las_files import (
    GEOTIFF,
    OTHER_WKT,
    WKT,
    assert_downsampled,
    crs_of,
    key_records,
    wkt_record,
    write_las,
)
from las_runs import (
    assert_both_refuse,
    centroid_line,
    centroid_of,
    downsample,
)

laspy = pytest.importorskip("laspy")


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
