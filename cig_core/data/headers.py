"""What is done to a picture's file before it is decoded: its metadata is taken out, and its cost is checked.

Browsers use one item of the metadata, the EXIF orientation, and pass over whatever they cannot read. Pillow's readers
give up at the first damage instead, which is why these few structures are parsed here.

A small file can ask for minutes or gigabytes. Memory is bounded by the pixels, and time by the passes over them and the
parts of the file.
"""

import io
import math
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageFile, TiffImagePlugin

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
JPEG_SIGNATURE = b"\xff\xd8\xff"
MAX_PIXELS = 120_000_000
MAX_ASPECT = 200  # resizing the short side of a thinner image would need gigabytes
MAX_PARTS = 100_000  # chunks, segments or entries, each of which takes a step in Python

_EXIF_PREFIX = b"Exif\0\0"
_ORIENTATION_TAG, _SHORT = 0x0112, 3
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"acTL", b"fcTL", b"fdAT", b"IEND")
_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # a marker, and the length after it
_END_OF_JPEG = re.compile(rb"\xff\xd9")
_APP0, _APP1, _APP14, _APP15, _COMMENT, _START_OF_SCAN = 0xE0, 0xE1, 0xEE, 0xEF, 0xFE, 0xDA

_MAX_SCANS = 100  # as in Chromium
_SCANS_OF_THE_LARGEST = 20  # an ordinary progressive JPEG has 10, or 18 in CMYK
_SMALL_PIXELS, _SMALL_BYTES = 2_000_000, 8_000_000  # for icons, and for what Pillow decodes in Python
_MAX_PPM_COMMENTS = 1000
_MAX_TIFF_NUMBERS = 400_000  # the offsets and sizes of MAX_PARTS strips, and a 16-bit palette
_TIFF_BYTES = (1, 2, 7)  # types whose values stay one string
_TIFF_OFFSETS = (273, 279, 324, 325)
_TIFF_DIRECTORIES = (34665, 34853, 40965)  # EXIF's, which Pillow reads too


class TooCostly(Exception):
    """A picture would take more time or memory to decode than its size warrants."""


@dataclass(frozen=True)
class TiffEntry:
    tag: int
    kind: int
    count: int
    number: int  # its one short number, or else its long one or the offset of its values


def strip_metadata(data: bytes) -> tuple[bytes, bytes | None]:
    """A file with the same pixels, and its EXIF. That is None for a format that was left as it is."""
    if data.startswith(PNG_SIGNATURE):
        return _strip_png(data)
    if data.startswith(JPEG_SIGNATURE):
        return _strip_jpeg(data)
    return data, None


def orientation(exif: bytes) -> int:
    """EXIF's number for the way up, from 1 to 8. It is 1, upright, unless that one tag is well formed."""
    for entry in tiff_entries(exif.removeprefix(_EXIF_PREFIX)):
        if (entry.tag, entry.kind, entry.count) == (_ORIENTATION_TAG, _SHORT, 1) and 1 <= entry.number <= 8:
            return entry.number
    return 1


def tiff_entries(tiff: bytes, directory: int | None = None) -> Iterator[TiffEntry]:
    """Of the directory at that offset, or else the first, as far as they can be read. EXIF has this form too."""
    if (order := {b"II": "<", b"MM": ">"}.get(tiff[:2])) is None:
        return
    long, length, width = ("Q", "Q", 8) if tiff[2:3] == b"+" else ("I", "H", 4)  # BigTIFF, as Pillow tells it
    with suppress(struct.error, OverflowError):  # it ends early
        directory = struct.unpack_from(order + long, tiff, width)[0] if directory is None else directory
        (count,) = struct.unpack_from(order + length, tiff, directory)
        for entry in range(min(count, MAX_PARTS)):
            place = directory + struct.calcsize(length) + (4 + 2 * width) * entry
            tag, kind, values = struct.unpack_from(f"{order}HH{long}", tiff, place)
            (number,) = struct.unpack_from(order + ("H" if kind == _SHORT else long), tiff, place + 4 + width)
            yield TiffEntry(tag, kind, values, number)


def jpeg_scans(data: bytes | memoryview) -> int:
    """How often a decoder goes over the picture. What follows its end, such as a phone's video, does not count."""
    scans, position = 0, 0
    for marker, start, end in _jpeg_segments(data):
        if scans and _END_OF_JPEG.search(data, position, start):
            break
        scans, position = scans + (marker == _START_OF_SCAN), end
    return scans


def _jpeg_segments(data: bytes | memoryview) -> Iterator[tuple[int, int, int]]:
    """The marker of each, and where it starts and ends."""
    end = 2
    for _ in range(MAX_PARTS):
        if (segment := _JPEG_SEGMENT.search(data, end)) is None:
            return
        end = segment.start(2) + max(2, int.from_bytes(segment[2]))
        yield segment[1][0], segment.start(), end
    raise TooCostly(f"it has more than {MAX_PARTS:,} parts")


def _strip_png(data: bytes) -> tuple[bytes, bytes]:
    view, position = memoryview(data), len(PNG_SIGNATURE)
    kept, exif, in_pixels = [view[:position]], b"", False
    for _ in range(MAX_PARTS):
        if position + 8 > len(data):
            break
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
    else:
        raise TooCostly(f"it has more than {MAX_PARTS:,} parts")
    return b"".join(kept), exif


def _strip_jpeg(data: bytes) -> tuple[bytes, bytes]:
    view = memoryview(data)
    kept, exif = [view[:2]], b""
    for marker, start, end in _jpeg_segments(data):
        if marker == _START_OF_SCAN:
            kept.append(view[start:])
            break
        content = data[start + 4 : end]
        if marker == _APP1 and content.startswith(_EXIF_PREFIX):
            exif = exif or content
        is_metadata = _APP0 <= marker <= _APP15 or marker == _COMMENT
        if not is_metadata or _names_colour_space(marker, content):
            kept.append(view[start:end])
    return b"".join(kept), exif


def _names_colour_space(marker: int, content: bytes) -> bool:
    """A whole JFIF or Adobe segment tells the decoder what the channels are."""
    if marker == _APP0:
        return content.startswith(b"JFIF\0") and len(content) >= 14
    return marker == _APP14 and content.startswith(b"Adobe") and len(content) >= 12


class MeteredFile(io.BytesIO):
    """Pillow parses a header part by part, and a TIFF's parts may all point at the same large block."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.reads_left: float = MAX_PARTS
        self._bytes_left = 8 * len(data) + _SMALL_BYTES

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self.reads_left -= 1
        self._bytes_left -= len(data)
        if self.reads_left < 0:
            raise TooCostly(f"its header has more than {MAX_PARTS:,} parts")
        if self._bytes_left < 0:
            raise TooCostly("its parts overlap")
        return data


def check_size(image: Image.Image, max_pixels: int) -> None:
    if image.width * image.height > max_pixels:
        raise Image.DecompressionBombError
    if min(image.size) < 1:
        raise ValueError("it has no pixels")
    if max(image.size) > MAX_ASPECT * min(image.size):
        raise ValueError(f"one side is more than {MAX_ASPECT} times the other")


def check_before_opening(data: bytes) -> None:
    """Pillow decodes an icon as it opens it, and makes an object of each number in a TIFF's header."""
    if data.startswith(b"\0\0\1\0"):
        from PIL.IcoImagePlugin import IcoFile

        inner = Image.open(MeteredFile(data[IcoFile(MeteredFile(data)).entry[0].offset :]), formats=("PNG", "DIB"))
        if inner.width * inner.height > _SMALL_PIXELS:
            raise TooCostly(f"it has more than {_SMALL_PIXELS:,} pixels in an icon")
    elif data.startswith(tuple(TiffImagePlugin.PREFIXES)):
        entries = list(tiff_entries(data))
        for _ in range(2):  # a directory that the first names may name a third
            offsets = {entry.tag: entry.number for entry in entries if entry.tag in _TIFF_DIRECTORIES}
            entries = [*tiff_entries(data), *(each for at in offsets.values() for each in tiff_entries(data, at))]
        counts = (each.count for each in entries if each.kind not in _TIFF_BYTES or each.tag in _TIFF_OFFSETS)
        if sum(count for count in counts if count <= len(data)) > _MAX_TIFF_NUMBERS:
            raise TooCostly(f"its header has more than {_MAX_TIFF_NUMBERS:,} numbers")


def check_before_decoding(image: ImageFile.ImageFile, data: bytes, max_pixels: int) -> None:
    check_size(image, max_pixels)
    pixels, decoders = image.width * image.height, {tile.codec_name for tile in image.tile}
    if decoders & {"bmp_rle", "ppm", "ppm_plain"} and (pixels > _SMALL_PIXELS or len(data) > _SMALL_BYTES):
        raise TooCostly(
            f"this kind of {image.format} is slow to read, and may have {_SMALL_PIXELS:,} pixels and "
            f"{_SMALL_BYTES:,} bytes"
        )
    if "ppm_plain" in decoders and data.count(b"#") > _MAX_PPM_COMMENTS:
        raise TooCostly(f"it has more than {_MAX_PPM_COMMENTS:,} comments")
    scans = jpeg_scans(data) if "jpeg" in decoders else 1
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        scans = _checked_tiff(image, data)
    if scans > (most := min(_MAX_SCANS, _SCANS_OF_THE_LARGEST * max_pixels // pixels)):
        raise TooCostly(f"it has {scans:,} scans, and a JPEG of its size may have {most}")


def _checked_tiff(image: TiffImagePlugin.TiffImageFile, data: bytes) -> int:
    """The most scans in any of its strips or tiles, each of which may be a JPEG."""
    tags: Any = image.tag_v2
    width, height = tags.get(TiffImagePlugin.TILEWIDTH, 1), tags.get(TiffImagePlugin.TILELENGTH, 1)
    padded = math.ceil(image.width / width) * width * math.ceil(image.height / height) * height
    if padded > 1.5 * image.width * image.height + 4 * _SMALL_PIXELS:
        raise TooCostly("its tiles are far larger than the picture")
    offsets = tags.get(TiffImagePlugin.TILEOFFSETS) or tags.get(TiffImagePlugin.STRIPOFFSETS, ())
    sizes = tags.get(TiffImagePlugin.TILEBYTECOUNTS) or tags.get(TiffImagePlugin.STRIPBYTECOUNTS, ())
    parts = [memoryview(data)[offset : offset + size] for offset, size in zip(offsets, sizes, strict=False)]
    if sum(map(len, parts)) > 2 * len(data):
        raise TooCostly("its parts overlap")
    return max(map(jpeg_scans, parts), default=1) if "jpeg" in image.info["compression"] else 1
