"""Decides whether the CRS records of two LAS files mean the same, however they are spelled."""

import contextlib
import struct
from typing import Any, NamedTuple

import laspy
import pyproj
from pyproj.crs import Datum, VerticalCRS
from pyproj.exceptions import CRSError

# libLAS wrote WKT under its own name. Where a file has both, the standard's record counts.
CRS_OWNERS = ("liblas", "LASF_Projection")
WKT, KEY_DIRECTORY, KEY_DOUBLES = 2112, 34735, 34736  # These are record IDs.
# These are GeoTIFF keys.
MODEL, GEODETIC_CRS, PROJECTED_CRS, LINEAR_UNIT = 1024, 2048, 3072, 3076
VERTICAL_CRS, VERTICAL_DATUM, VERTICAL_UNIT = 4096, 4098, 4099
RASTER_TYPE = 1025
PROJECTED_MODEL, USER_DEFINED = 1, 32767
# GeoTIFF 1.0 names a vertical CRS by its ellipsoid or its datum.
ELLIPSOIDS, VERTICAL_DATUMS = range(5001, 5034), range(5100, 5200)

Keys = dict[int, Any]


class Meaning(NamedTuple):
    """A CRS split into parts that can be compared, whether it came from WKT or GeoTIFF keys."""

    name: str
    horizontal: pyproj.CRS
    vertical: pyproj.CRS | None  # Its unit is always the metre.
    metres_per_z: float

    def equals_horizontally(self, other: "Meaning") -> bool:
        return self.horizontal.equals(other.horizontal, ignore_axis_order=True)

    def equals(self, other: "Meaning") -> bool:
        return (
            self.equals_horizontally(other)
            and self.vertical == other.vertical
            and abs(self.metres_per_z - other.metres_per_z) < 1e-8
        )


def unbound(crs: pyproj.CRS) -> pyproj.CRS:
    """The CRS without TOWGS84 or geoid grids.

    Both only say how to transform to another CRS, and do not change the coordinates in this CRS.
    """
    return crs.source_crs if crs.is_bound and crs.source_crs else crs


def with_axes(crs: pyproj.CRS, metres: float | None) -> pyproj.CRS:
    """Puts the easting first, as LAS does whatever the CRS says, and sets the unit if given."""
    definition = crs.to_json_dict()
    axes = definition["coordinate_system"]["axis"]
    if [axis["direction"] for axis in axes[:2]] == ["north", "east"]:
        axes[:2] = axes[1], axes[0]
    for axis in axes if metres else []:
        axis["unit"] = {"type": "LinearUnit", "name": "unit", "conversion_factor": metres}
    return pyproj.CRS.from_json_dict(definition)


def meaning_of(
    horizontal: pyproj.CRS,
    vertical: pyproj.CRS | None = None,
    metres_per_xy: float | None = None,
    metres_per_z: float | None = None,
) -> Meaning:
    name = " + ".join(crs.name for crs in (horizontal, vertical) if crs)
    if metres_per_xy:
        name += f", x and y in units of {metres_per_xy:.8g} m"
    if metres_per_z:
        name += f", z in units of {metres_per_z:.8g} m"
    horizontal = with_axes(horizontal, metres_per_xy if horizontal.is_projected else None)
    # Heights that name no unit have the horizontal unit, or metres if the horizontal unit is an
    # angle.
    axis = (vertical or horizontal).axis_info[-1]
    is_angle = horizontal.is_geographic and not vertical
    metres_per_z = metres_per_z or (1.0 if is_angle else axis.unit_conversion_factor)
    # If the heights have a unit but no datum, GDAL and PDAL write a datum named "unknown".
    if vertical and vertical.datum and vertical.datum.name.lower() == "unknown":
        vertical = None
    return Meaning(name, horizontal, vertical and with_axes(vertical, 1.0), metres_per_z)


def meaning_of_wkt(wkt: str) -> Meaning:
    crs = unbound(pyproj.CRS.from_wkt(wkt))
    horizontal, *rest = map(unbound, crs.sub_crs_list or [crs])
    return meaning_of(horizontal, rest[0] if rest else None)


def meaning_of_keys(keys: Keys) -> Meaning:
    """The CRS that the GeoTIFF keys describe.

    laspy's `parse_crs` would ignore heights and units, and mistake a custom projection for degrees.
    """
    is_projected = keys.get(MODEL) == PROJECTED_MODEL or PROJECTED_CRS in keys
    code = keys.get(PROJECTED_CRS if is_projected else GEODETIC_CRS, USER_DEFINED)
    heights = keys.get(VERTICAL_CRS, USER_DEFINED)
    datum = heights if heights in VERTICAL_DATUMS else keys.get(VERTICAL_DATUM, USER_DEFINED)
    vertical: pyproj.CRS | None = None
    if heights not in (USER_DEFINED, *ELLIPSOIDS, *VERTICAL_DATUMS):
        vertical = pyproj.CRS.from_epsg(heights)
    elif datum != USER_DEFINED:
        vertical = VerticalCRS(Datum.from_epsg(datum).name, Datum.from_epsg(datum))
    units = pyproj.get_units_map("EPSG", "linear").values()
    metres = {int(unit.code): unit.conv_factor for unit in units}
    xy, z = (metres[keys[key]] if key in keys else None for key in (LINEAR_UNIT, VERTICAL_UNIT))
    return meaning_of(pyproj.CRS.from_epsg(code), vertical, xy, z)


def keys_in(directory: bytes, doubles: bytes) -> Keys:
    """The GeoTIFF keys that bear on coordinates. Text only names things, and 0 means undefined."""
    count = min(int.from_bytes(directory[6:8], "little"), len(directory[8:]) // 8)
    keys: Keys = {}
    for key, place, length, value in struct.iter_unpack("<4H", directory[8 : 8 + 8 * count]):
        if place == KEY_DOUBLES:
            keys[key] = doubles[8 * value : 8 * (value + length)]
        elif place == 0 and value and key != RASTER_TYPE:
            keys[key] = value
    return {} if keys.keys() == {MODEL} else keys


class Crs(NamedTuple):
    """What a file says of its CRS, as WKT and as GeoTIFF keys. Either may be empty."""

    wkt: str
    keys: Keys

    @classmethod
    def of(cls, header: laspy.LasHeader, records: list[laspy.VLR]) -> "Crs":
        records = sorted(records, key=lambda record: CRS_OWNERS.index(record.user_id))
        data = {record.record_id: record.record_data for record in records}
        wkt = data.get(WKT, b"").split(b"\0")[0].decode(errors="replace").strip("' \r\n")
        keys = keys_in(data.get(KEY_DIRECTORY, b""), data.get(KEY_DOUBLES, b""))
        return cls(wkt, {} if wkt and header.global_encoding.wkt else keys)

    def meaning(self) -> Meaning | None:
        """Gives None if pyproj can read neither spelling, as with keys of a custom projection."""
        by_wkt = by_keys = None
        with contextlib.suppress(CRSError, KeyError):
            by_wkt = meaning_of_wkt(self.wkt)
        with contextlib.suppress(CRSError, KeyError):
            by_keys = meaning_of_keys(self.keys)
        # The keys take precedence unless the header points to the WKT. But keys often leave out the
        # heights, so a WKT that has heights is used if it agrees horizontally.
        if by_keys and by_wkt and by_wkt.vertical and not by_keys.vertical:
            return by_wkt if by_wkt.equals_horizontally(by_keys) else by_keys
        return by_keys or by_wkt

    def equals(self, other: "Crs") -> bool:
        if self == other:
            return True
        if (ours := self.meaning()) and (theirs := other.meaning()):
            return ours.equals(theirs)
        matches = [a == b for a, b in zip(self, other, strict=True) if a and b]
        return bool(matches) and all(matches)

    def __str__(self) -> str:
        if meaning := self.meaning():
            return meaning.name
        return "one that pyproj cannot read" if any(self) else "none"
