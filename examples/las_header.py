"""Finds one header for the points of several LAS tiles, whatever their order, or refuses them."""

import struct
import sys
from pathlib import Path
from typing import NamedTuple

import laspy
import numpy as np
from las_reading import exit_on_failure, header_of
from laspy.vlrs.vlrlist import VLRList

# libLAS wrote WKT under its own name. Where a file has both, the standard's record counts.
CRS_OWNERS = ("liblas", "LASF_Projection")
FIRST_MODERN_FORMAT = 6
EVLR_HEADER = struct.Struct("<20xQ32x")  # Only the length of the record that follows it.


class Tile(NamedTuple):
    path: Path
    header: laspy.LasHeader

    def has(self, field: str) -> bool:
        return field in self.header.point_format.standard_dimension_names

    def crs(self) -> dict[int, bytes]:
        records = [*self.header.vlrs, *(self.header.evlrs or [])]
        return {
            record.record_id: record.record_data_bytes()
            for owner in CRS_OWNERS
            for record in records
            if record.user_id == owner
        }


def require_whole_records(path: Path, header: laspy.LasHeader) -> None:
    """laspy takes a cut header for an empty tile's, and a cut EVLR for a shorter CRS or none."""
    size, end = path.stat().st_size, header.start_of_first_evlr if header.number_of_evlrs else 0
    with path.open("rb") as file:
        for _ in range(header.number_of_evlrs):
            file.seek(end)
            end += EVLR_HEADER.size
            if end <= size:
                end += EVLR_HEADER.unpack(file.read(EVLR_HEADER.size))[0]
    if size < max(end, header.offset_to_point_data):
        raise ValueError("it is shorter than its header says")


def open_tile(path: Path) -> Tile:
    with exit_on_failure(f"read {path}"):
        header = header_of(path)
        require_whole_records(path, header)
        is_finite = np.isfinite([header.scales, header.offsets]).all()
        if header.point_count and not (is_finite and (header.scales > 0).all()):
            raise ValueError(f"it has scales {header.scales} and offsets {header.offsets}")
    return Tile(path, header)


def require_agreement(tiles: list[Tile], keep_colours: bool) -> None:
    first = tiles[0]
    for tile in tiles[1:]:
        if tile.crs() != first.crs():
            sys.exit(
                f"{first.path} and {tile.path} have different CRS records; "
                "reproject them to one CRS, or assign the same one to both"
            )
        if keep_colours and tile.has("red") != first.has("red"):
            coloured, plain = (tile, first) if tile.has("red") else (first, tile)
            sys.exit(
                f"{coloured.path} has colours and {plain.path} has none; "
                "pass --no-colours to leave them out"
            )


def point_format_for(tiles: list[Tile], keep_colours: bool) -> int:
    """The smallest format of the tiles' generation. Only the old ones may have GeoTIFF keys."""
    has_colours = keep_colours and tiles[0].has("red")
    if any(tile.header.point_format.id < FIRST_MODERN_FORMAT for tile in tiles):
        return 2 if has_colours else 0
    if has_colours:
        return 8 if all(tile.has("nir") for tile in tiles) else 7
    return 6


def central_offsets(headers: list[laspy.LasHeader]) -> np.ndarray:
    """On each axis, the tiles' offset that leaves int32 the most room."""
    corners = np.array([[header.mins, header.maxs] for header in headers])
    middle = (corners.min((0, 1)) + corners.max((0, 1))) / 2
    offsets = np.sort([header.offsets for header in headers], axis=0)
    return offsets[abs(offsets - middle).argmin(0), range(3)]


def common_header(tiles: list[Tile], keep_colours: bool) -> laspy.LasHeader:
    """Keeps only the CRS of the tiles' records. Others, such as COPC's, describe the old points."""
    tiles = sorted(tiles, key=lambda tile: tile.path.resolve())
    # Tiling tools often leave the header of an empty tile blank, so it has no say.
    tiles = [tile for tile in tiles if tile.header.point_count] or tiles[:1]
    require_agreement(tiles, keep_colours)
    headers = [tile.header for tile in tiles]

    version = "1.4" if any(header.version.minor >= 4 for header in headers) else "1.2"
    common = laspy.LasHeader(version=version, point_format=point_format_for(tiles, keep_colours))
    common.system_identifier, common.generating_software = "MODIFICATION", "torch_reduce"
    common.scales = np.min([header.scales for header in headers], axis=0)
    common.offsets = central_offsets(headers)
    common.global_encoding.wkt = any(header.global_encoding.wkt for header in headers)
    common.global_encoding.synthetic_return_numbers = version == "1.4"
    common.vlrs, common.evlrs = (
        VLRList(record for record in records if record.user_id in CRS_OWNERS)
        for records in (headers[0].vlrs, headers[0].evlrs or [])
    )
    return common
