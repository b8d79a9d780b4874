"""Writes random LAS and LAZ tiles, and works out what downsampling them must give."""

import struct
from collections import Counter, defaultdict
from fractions import Fraction
from unittest import mock

import cloud_oracle
import numpy as np
import pytest
import torch

laspy = pytest.importorskip("laspy")
lazrs = pytest.importorskip("lazrs")
pyproj = pytest.importorskip("pyproj")

FIELDS = ["intensity", "red", "green", "blue", "nir"]
UNIT = Fraction(1, 10_000)  # Every scale, offset and voxel in the tests is a multiple of this.


def write_las(
    path,
    count,
    version="1.4",
    point_format=7,
    scale=0.01,
    offsets=(5e5, 5e6, 0),
    vlrs=(),
    evlrs=(),
    wkt=False,
    **columns,
):
    header = laspy.LasHeader(point_format=point_format, version=version)
    header.offsets, header.scales = np.array(offsets, float), np.full(3, scale)
    header.global_encoding.wkt = wkt
    las = laspy.LasData(header)
    las.vlrs.extend(vlrs)
    las.evlrs = laspy.vlrs.vlrlist.VLRList(evlrs)
    las.X, las.Y, las.Z = torch.randint(-100, 100, (3, count)).numpy()
    for name in fields_of(las):
        las[name] = torch.randint(2**16, (count,)).numpy()
    classes = [2, 6, 31] if point_format < 6 else [2, 6, 32, 255]
    las.classification = np.array(classes)[torch.randint(len(classes), (count,)).numpy()]
    for name, values in columns.items():
        las[name] = np.array(values)
    las.write(path)
    return path


def write_uneven_laz(path, chunk_sizes, **options):
    """Writes a LAZ file with variable-size chunks, as COPC has. laspy alone cannot write one."""
    write_las(path, sum(chunk_sizes), **options)
    las = laspy.read(path)
    vlr = lazrs.LazVlr.new_for_compression(las.point_format.id, 0, use_variable_size_chunks=True)
    with mock.patch.object(lazrs, "LazVlr") as stand_in:
        stand_in.new_for_compression.return_value = vlr
        writer = laspy.open(path, "w", header=las.header, laz_backend=laspy.LazBackend.Lazrs)
    with writer:
        for end, size in zip(np.cumsum(chunk_sizes), chunk_sizes, strict=True):
            if end > size:
                writer.point_writer.compressor.finish_current_chunk()
            writer.write_points(las.points[end - size : end])
    return path


def patch(path, start, layout, *values):
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, start, *values)
    path.write_bytes(data)
    return path


def set_count(path, count):
    is_modern = path.read_bytes()[25] >= 4
    return patch(path, 247, "<Q", count) if is_modern else patch(path, 107, "<I", count)


def wkt_record(crs, version="WKT1_GDAL"):
    return laspy.VLR("LASF_Projection", 2112, "", pyproj.CRS(crs).to_wkt(version).encode() + b"\0")


def key_records(keys, text=b"a name|\0"):
    """GeoTIFF's three records for a dict of keys. Float values go in the record of doubles."""
    entries, doubles = [1, 1, 0, len(keys) + 1, 1026, 34737, len(text) - 1, 0], []
    for key, value in keys.items():
        if isinstance(value, float):
            entries += [key, 34736, 1, len(doubles)]
            doubles.append(value)
        else:
            entries += [key, 0, 1, value]
    contents = [np.array(entries, "<u2").tobytes(), np.array(doubles, "<f8").tobytes(), text]
    return [laspy.VLR("LASF_Projection", 34735 + k, "", data) for k, data in enumerate(contents)]


WKT, OTHER_WKT = wkt_record(32632), wkt_record(32633)
GEOTIFF = key_records({3072: 32632})


def fields_of(las):
    return [name for name in FIELDS if name in las.point_format.dimension_names]


def stored(las):
    return np.stack([las.X, las.Y, las.Z], 1).astype(np.int64)


def in_units(lengths):
    return np.array([round(Fraction(length) / UNIT) for length in lengths])


def crs_of(path):
    """The raw VLRs and EVLRs of a file, without those that belong to COPC or the compressor."""
    with mock.patch("laspy.vlrs.vlrlist.vlr_factory", lambda raw: raw), laspy.open(path) as reader:
        return [
            [
                (record.user_id, record.record_id, record.record_data)
                for record in records
                if record.user_id not in ("copc", "laszip encoded")
            ]
            for records in (reader.header.vlrs, reader.header.evlrs or [])
        ]


def most_frequent_classes(points, edges, classes):
    votes = defaultdict(Counter)
    for cell, label in zip((points // edges).tolist(), classes.tolist(), strict=True):
        votes[tuple(cell)][label] += 1
    return [max(sorted(votes[cell]), key=votes[cell].get) for cell in sorted(votes)]


def assert_downsampled(output, files, voxel):
    """Compares `output` with voxels computed in integers, on a grid from the CRS's origin."""
    las, tiles = laspy.read(output), [tile for tile in map(laspy.read, files) if len(tile)]
    points = [
        stored(tile) * in_units(tile.header.scales) + in_units(tile.header.offsets)
        for tile in tiles
    ]
    fields = [np.stack([tile[name] for name in fields_of(las)], 1) for tile in tiles]
    kept = np.concatenate([np.array(tile.withheld) == 0 for tile in tiles])
    points, edges = np.concatenate(points)[kept], in_units(np.broadcast_to(voxel, 3))
    classes = np.concatenate([np.array(tile.classification) for tile in tiles])[kept]
    assert list(las.classification) == most_frequent_classes(points, edges, classes)
    _, means, mean_fields, _ = cloud_oracle.voxel_means(
        torch.from_numpy(points),
        edges.tolist(),
        torch.from_numpy(np.concatenate(fields)[kept].astype(float)),
    )
    steps = (means.numpy() - in_units(las.header.offsets)) / in_units(las.header.scales)
    np.testing.assert_array_equal(stored(las), steps.round())
    for name, column in zip(fields_of(las), mean_fields.T, strict=True):
        np.testing.assert_array_equal(las[name], column.round(), name)
    np.testing.assert_array_equal(las.header.mins, las.xyz.min(0))
    np.testing.assert_array_equal(las.header.maxs, las.xyz.max(0))
    assert las.header.are_points_compressed
    assert las.header.number_of_points_by_return[0] == len(las)
    return las
