"""Takes a picture's metadata out before it is decoded, so that damage there cannot stop the decoder.

Browsers use one item of it, the EXIF orientation, and pass over whatever they cannot read.
"""

import re
import struct
from dataclasses import dataclass

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
JPEG_SIGNATURE = b"\xff\xd8\xff"

_EXIF_PREFIX = b"Exif\0\0"
_ORIENTATION_TAG, _SHORT = 0x0112, 3
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"acTL", b"fcTL", b"fdAT", b"IEND")
_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # a marker, and the length after it
_APP0, _APP1, _APP14, _APP15, _COMMENT, _START_OF_SCAN = 0xE0, 0xE1, 0xEE, 0xEF, 0xFE, 0xDA


@dataclass(frozen=True)
class Stripped:
    data: bytes  # a file with the same pixels
    exif: bytes | None  # None for a format that was left as it is


def strip_metadata(data: bytes) -> Stripped:
    if data.startswith(PNG_SIGNATURE):
        return _strip_png(data)
    if data.startswith(JPEG_SIGNATURE):
        return _strip_jpeg(data)
    return Stripped(data, None)


def orientation(exif: bytes) -> int:
    """EXIF's number for the way up, from 1 to 8. It is 1, upright, unless that one tag is well formed."""
    tiff = exif.removeprefix(_EXIF_PREFIX)
    order = {b"II": "<", b"MM": ">"}.get(tiff[:2])
    if order is None:
        return 1
    try:
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (entries,) = struct.unpack_from(f"{order}H", tiff, directory)
        for entry in range(entries):
            tag, kind, count, value = struct.unpack_from(f"{order}HHIH", tiff, directory + 2 + 12 * entry)
            if (tag, kind, count) == (_ORIENTATION_TAG, _SHORT, 1) and 1 <= value <= 8:
                return value
    except struct.error:  # it ends early
        pass
    return 1


def _strip_png(data: bytes) -> Stripped:
    view, position = memoryview(data), len(PNG_SIGNATURE)
    kept, exif, in_pixels = [view[:position]], b"", False
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        end = position + 12 + length
        in_pixels = in_pixels or kind == b"IDAT"
        if kind in _PNG_PIXEL_CHUNKS and not (in_pixels and kind == b"tRNS"):
            kept.append(view[position:end])
        elif kind == b"eXIf" and not in_pixels:
            exif = exif or data[position + 8 : end - 4]
        if kind == b"IEND":
            break
        position = end
    return Stripped(b"".join(kept), exif)


def _strip_jpeg(data: bytes) -> Stripped:
    view, position = memoryview(data), 2
    kept, exif = [view[:position]], b""
    while segment := _JPEG_SEGMENT.search(data, position):
        marker = segment[1][0]
        if marker == _START_OF_SCAN:
            kept.append(view[segment.start() :])
            break
        position = segment.start(2) + max(2, int.from_bytes(segment[2]))
        content = data[segment.end() : position]
        if marker == _APP1 and content.startswith(_EXIF_PREFIX):
            exif = exif or content
        is_metadata = _APP0 <= marker <= _APP15 or marker == _COMMENT
        if not is_metadata or _names_colour_space(marker, content):
            kept.append(view[segment.start() : position])
    return Stripped(b"".join(kept), exif)


def _names_colour_space(marker: int, content: bytes) -> bool:
    """A whole JFIF or Adobe segment tells the decoder what the channels are."""
    if marker == _APP0:
        return content.startswith(b"JFIF\0") and len(content) >= 14
    return marker == _APP14 and content.startswith(b"Adobe") and len(content) >= 12
