"""Finds one header for the points of several LAS tiles, or refuses them."""

import sys

import laspy
import numpy as np
from las_reading import Tile, chunks_of, exit_on_failure
from laspy.vlrs.vlrlist import VLRList

FIRST_MODERN_FORMAT = 6
COLOUR_SAMPLE = 50_000


def has(tile: Tile, field: str) -> bool:
    return field in tile.header.point_format.standard_dimension_names


def is_modern(tile: Tile) -> bool:
    return tile.header.point_format.id >= FIRST_MODERN_FORMAT


def colour_depth(tile: Tile) -> int | None:
    """Whether the tile has 8-bit colours or the standard's 16 bits, judged by its first points.

    No header field tells the two apart. Gives None if those points are all black, which is the same
    at both depths.
    """
    sample = range(min(COLOUR_SAMPLE, tile.header.point_count))
    with exit_on_failure(f"read {tile.path}"):
        (points,) = chunks_of(tile, sample, COLOUR_SAMPLE)
    brightest = np.max([points.red, points.green, points.blue])
    return 16 if brightest > 255 else 8 if brightest else None


def require_like_colours(tiles: list[Tile]) -> None:
    advice = "pass --no-colours to leave them out"
    paths = {has(tile, "red"): tile.path for tile in tiles}
    if len(paths) > 1:
        sys.exit(f"{paths[True]} has colours and {paths[False]} has none; {advice}")
    if True in paths and len(tiles) > 1:
        depths = {colour_depth(tile): tile.path for tile in tiles}
        if 8 in depths and 16 in depths:
            sys.exit(f"{depths[8]} has 8-bit colours and {depths[16]} has 16-bit ones; {advice}")


def point_format_for(tiles: list[Tile], keep_colours: bool) -> int:
    """The smallest format that holds all the tiles' classes. The old formats end at class 31."""
    has_colours = keep_colours and has(tiles[0], "red")
    if not any(map(is_modern, tiles)):
        return 2 if has_colours else 0
    if has_colours:
        return 8 if all(has(tile, "nir") for tile in tiles) else 7
    return 6


def central_offsets(headers: list[laspy.LasHeader]) -> np.ndarray:
    """On each axis, the offset of a tile that lies nearest to the middle of all the points.

    That offset leaves the int32 coordinates the most room.
    """
    corners = np.array([[header.mins, header.maxs] for header in headers])
    middle = (corners.min((0, 1)) + corners.max((0, 1))) / 2
    offsets = np.sort([header.offsets for header in headers], axis=0)
    return offsets[abs(offsets - middle).argmin(0), range(3)]


def common_header(tiles: list[Tile], keep_colours: bool) -> laspy.LasHeader:
    """The output's header.

    Of the tiles' records it keeps only the CRS. Other records, such as COPC's, describe the old
    points.
    """
    if keep_colours:
        require_like_colours(tiles)
    headers = [tile.header for tile in tiles]
    version = "1.4" if any(header.version.minor >= 4 for header in headers) else "1.2"
    common = laspy.LasHeader(version=version, point_format=point_format_for(tiles, keep_colours))
    common.system_identifier, common.generating_software = "MODIFICATION", "torch_reduce"
    common.scales = np.min([header.scales for header in headers], axis=0)
    common.offsets = central_offsets(headers)
    common.global_encoding.synthetic_return_numbers = version == "1.4"
    # Modern formats must spell their CRS in WKT, so a modern tile's records suit such an output.
    source = max(tiles, key=lambda tile: (is_modern(tile), tile.header.global_encoding.wkt))
    common.global_encoding.wkt = source.header.global_encoding.wkt
    common.vlrs, common.evlrs = VLRList(source.vlrs), VLRList(source.evlrs)
    return common
