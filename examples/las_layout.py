"""Checks a LAS file's header against what the file holds, and reads its records as bytes.

laspy trusts the header. It mistakes whatever follows the points for more points, and a truncated
record for a shorter record. It also rewrites the records that it parses.
"""

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

import laspy
import lazrs

# The fields of the LAS header that hold its size, the offset of the points and the number of VLRs.
VLR_PLACES = struct.Struct("<94xHII")
VLR_HEADER = struct.Struct("<2x16sHH32s")
EVLR_HEADER = struct.Struct("<2x16sHQ32s")
TABLE_OFFSET = struct.Struct("<q")
TABLE_HEADER = struct.Struct("<4xI")
CHUNK_COUNT = struct.Struct("<I")
XYZ = struct.Struct("<3i")
POINTWISE_CHUNKS, LAYERED_CHUNKS = 2, 3  # LASzip's compressors for the formats 0-5 and 6-10.
PADDING_SEEN = 1 << 16
CUT = "it is shorter than its header says"


def size_of(file: BinaryIO) -> int:
    return file.seek(0, io.SEEK_END)


def bytes_at(file: BinaryIO, start: int, length: int) -> bytes:
    if start + length > size_of(file):
        raise ValueError(CUT)
    file.seek(start)
    return file.read(length)


def fields_at(file: BinaryIO, start: int, layout: struct.Struct) -> tuple:
    return layout.unpack(bytes_at(file, start, layout.size))


def records_at(
    file: BinaryIO, start: int, count: int, layout: struct.Struct, owners: tuple[str, ...]
) -> Iterator[laspy.VLR]:
    """The records whose user ID is in `owners`.

    All records are checked to be whole, but the others are not read, as some are huge.
    """
    for _ in range(count):
        user_id, record_id, length, description = fields_at(file, start, layout)
        start += layout.size + length
        if start > size_of(file):
            raise ValueError(CUT)
        owner = user_id.split(b"\0")[0].decode(errors="replace")
        if owner in owners:
            yield laspy.VLR(owner, record_id, description, bytes_at(file, start - length, length))


def read_header(
    file: BinaryIO, owners: tuple[str, ...]
) -> tuple[laspy.LasHeader, list[laspy.VLR], list[laspy.VLR]]:
    """The header, with its count of points checked, and the VLRs and EVLRs of `owners`."""
    if file.read(4) != b"LASF":
        raise ValueError("it is not a LAS or LAZ file")
    header_size, start_of_points, vlr_count = fields_at(file, 0, VLR_PLACES)
    front = bytes_at(file, 0, start_of_points)
    if header_size + vlr_count * VLR_HEADER.size > start_of_points:
        raise ValueError(f"its header and its {vlr_count} VLRs overlap its points")
    # Some writers count more VLRs than they write. Padding with zeros makes the missing VLRs blank,
    # as they are in laspy.
    padded = io.BytesIO(front + bytes(vlr_count * VLR_HEADER.size))
    vlrs = list(records_at(padded, header_size, vlr_count, VLR_HEADER, owners))
    file.seek(0)
    header = laspy.LasHeader.read_from(file)
    evlrs = list(
        records_at(file, header.start_of_first_evlr, header.number_of_evlrs, EVLR_HEADER, owners)
    )
    held = (compressed_count if header.are_points_compressed else uncompressed_count)(file, header)
    if held != header.point_count:
        raise ValueError(
            f"its header says {header.point_count} points, "
            f"but it holds {'another number or damaged ones' if held is None else held}"
        )
    return header, vlrs, evlrs


def end_of_points(file: BinaryIO, header: laspy.LasHeader) -> int:
    ends = [size_of(file)]
    if header.number_of_evlrs:
        ends.append(header.start_of_first_evlr)
    if header.global_encoding.waveform_data_packets_internal:
        ends.append(header.start_of_waveform_data_packet_record or size_of(file))
    return max(min(ends), header.offset_to_point_data)


def uncompressed_count(file: BinaryIO, header: laspy.LasHeader) -> int:
    start, size = header.offset_to_point_data, header.point_format.size
    held = (end_of_points(file, header) - start) // size
    if held < header.point_count:
        return held
    end = start + header.point_count * size
    # Some writers pad a file with zeros, and a broken download may leave zeros for its last part.
    if any(bytes_at(file, end, min((held - header.point_count) * size, PADDING_SEEN))):
        return held
    is_offset_inside = ((header.mins <= header.offsets) & (header.offsets <= header.maxs)).all()
    if header.point_count and not is_offset_inside and not any(bytes_at(file, end - size, size)):
        raise ValueError("it ends in zeros where its header says that there are points")
    return header.point_count


def laszip_of(header: laspy.LasHeader) -> lazrs.LazVlr:
    return lazrs.LazVlr(header.vlrs[header.vlrs.index("LasZipVlr")].record_data)


def chunk_table(file: BinaryIO, header: laspy.LasHeader) -> list[tuple[int, int]]:
    """Each chunk's number of points and of bytes.

    The table's length is checked first, since an absurd length makes lazrs abort the process.
    """
    start = header.offset_to_point_data + TABLE_OFFSET.size
    (end,) = fields_at(file, header.offset_to_point_data, TABLE_OFFSET)
    if end == -1:  # A writer that cannot seek puts the offset last.
        (end,) = fields_at(file, size_of(file) - TABLE_OFFSET.size, TABLE_OFFSET)
    # Each chunk starts with one uncompressed point, apart from an empty last one.
    most_chunks = (end - start) // header.point_format.size + 1
    if end >= start and fields_at(file, end, TABLE_HEADER)[0] <= most_chunks:
        file.seek(header.offset_to_point_data)
        with contextlib.suppress(lazrs.LazrsError):
            table = lazrs.read_chunk_table(file, laszip_of(header))
            if start + sum(length for _, length in table) == end:
                return table
    raise ValueError("its chunk table is missing, cut short or damaged")


def compressed_count(file: BinaryIO, header: laspy.LasHeader) -> int | None:
    """The number of points, or None if the header's count is wrong and no other is stored."""
    if end_of_points(file, header) == header.offset_to_point_data and not header.point_count:
        return 0
    laszip, size = laszip_of(header), header.point_format.size
    compressor = laszip.record_data()[0]
    if compressor not in (POINTWISE_CHUNKS, LAYERED_CHUNKS):
        raise ValueError("it is not compressed in chunks; compress it again with a current LASzip")
    table = [(count, length) for count, length in chunk_table(file, header) if length >= size]
    if laszip.uses_variable_size_chunks() or not table:
        return sum(count for count, _ in table)

    # A table of equal chunks does not say how full the last one is.
    *lengths, last_length = (length for _, length in table)
    before = len(lengths) * laszip.chunk_size()
    start = header.offset_to_point_data + TABLE_OFFSET.size + sum(lengths)
    if compressor == LAYERED_CHUNKS:
        return before + fields_at(file, start + size, CHUNK_COUNT)[0]
    return pointwise_count(bytes_at(file, start, last_length), before, header)


def pointwise_count(last_chunk: bytes, before: int, header: laspy.LasHeader) -> int | None:
    """The number of points in a file of pointwise chunks, or None if no candidate fits.

    A pointwise chunk stores no count, so the counts that the header suggests are tried on the last
    chunk. `before` is the number of points in the earlier chunks.
    """
    laszip, count = laszip_of(header), header.point_count
    # Points on a regular grid take so few bits that several counts can give the same bytes. The
    # header's counts by return and its bounds then decide.
    by_return = int(header.number_of_points_by_return.sum())
    if by_return != count and points_filling(last_chunk, by_return - before, laszip):
        return by_return
    points = points_filling(last_chunk, count - before, laszip)
    if not points:
        return None
    last = header.offsets + header.scales * XYZ.unpack_from(points, -laszip.item_size())
    is_outside = (last < header.mins - header.scales) | (last > header.maxs + header.scales)
    if is_outside.any() and points_filling(last_chunk, count - before - 1, laszip):
        return None
    return count


def points_filling(chunk: bytes, count: int, laszip: lazrs.LazVlr) -> bytearray | None:
    """The chunk's first `count` points, if compressing them again gives the same chunk."""
    if not 0 < count <= laszip.chunk_size():
        return None
    points = bytearray(count * laszip.item_size())
    try:
        lazrs.decompress_points_with_chunk_table(
            chunk, laszip.record_data(), points, [(count, len(chunk))]
        )
    except lazrs.LazrsError:
        return None
    stream = io.BytesIO(lazrs.compress_points(laszip, points, parallel=False))
    _, length = lazrs.read_chunk_table(stream, laszip)[0]
    again = stream.read(length)
    return points if again == chunk else None
