"""Pictures, read as the upright 8-bit RGB pixels that a browser shows, with one set of limits however they arrive.

Colour profiles are ignored.
"""

import hashlib
import io
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from unicodedata import normalize

import numpy as np
from PIL import ExifTags, Image, ImageColor, ImageFile, ImageOps, UnidentifiedImageError

from cig_core.data import headers
from cig_core.data.headers import MAX_PIXELS, TooCostly
from cig_core.errors import InputError, reading, reraising

WHITE = "white"
NO_BACKGROUND = "none"  # the alpha channel is dropped, as by Pillow's convert("RGB")

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "ICO")
_HEIC = re.compile(rb"....ftyp(?:....){0,8}he[iv][cxms]", re.DOTALL)  # among the brands in its first box
_VALUES_AT_ONCE = 2**22
_PNG_BIT_DEPTH = 24  # the place of that byte in the file
_END_OF_JPEG = b"\xff\xd9"

SUFFIXES = frozenset(
    ".png .apng .jpg .jpeg .jpe .jfif .pjpeg .pjp .webp .bmp .gif .tif .tiff .avif .heic .heif .ppm .pgm".split()
)

PictureSource = Image.Image | bytes | str | os.PathLike[str]


def checked_background(name: str) -> str:
    """One spelling for each background: "white", "none" or "#rrggbb"."""
    if name.strip().lower() == NO_BACKGROUND:
        return NO_BACKGROUND
    try:
        red, green, blue, *alpha = ImageColor.getrgb(name.strip())
    except ValueError as error:
        raise InputError(f'the background "{name}" is not a colour such as black or #f0f0f0, nor "none"') from error
    if alpha not in ([], [255]) or max(red, green, blue) > 255:
        raise InputError(f'the background "{name}" must be an opaque colour')
    return WHITE if (red, green, blue) == (255, 255, 255) else f"#{red:02x}{green:02x}{blue:02x}"


class _OpenedFile:
    """Only its header has been read. Opening it raises where decoding it would cost too much."""

    def __init__(self, source: bytes | str | os.PathLike[str], max_pixels: int) -> None:
        content = source if isinstance(source, bytes) else Path(source).read_bytes()
        if not content:
            raise ValueError("the file is empty")
        self.data, self.exif = headers.strip_metadata(content)
        self.image = _header(self.data)
        headers.check_before_decoding(self.image, self.data, max_pixels)

    def decoded(self, background: str) -> Image.Image:
        image: Image.Image = self.image
        if image.info.get("default_image"):  # an animated PNG's stand-in, for programs that cannot play it
            image.seek(1)
        try:
            image.load()
        except OSError:
            if not self.data.startswith(headers.JPEG_SIGNATURE) or (whole := _jpeg_without_its_end(self.data)) is None:
                raise
            image = whole
        if self.data.startswith(headers.PNG_SIGNATURE) and "transparency" in image.info and background != NO_BACKGROUND:
            image = _with_transparent_colour(image, self.data)
        exif = _exif(image) if self.exif is None else self.exif
        rgb = _flattened(image, background)
        image.close()  # before turning makes another copy
        return _upright(rgb, exif)


def _as_shown(image: Image.Image, background: str, max_pixels: int) -> Image.Image:
    """The same for an image that the caller opened or made, which is left as it is."""
    headers.check_size(image, max_pixels)
    exif = _exif(image)
    image.load()
    return _upright(_flattened(image, background), exif)


def _header(data: bytes) -> ImageFile.ImageFile:
    with warnings.catch_warnings(action="ignore"):  # of its size, which we limit ourselves, and of its metadata
        headers.check_before_opening(data)
        file = headers.MeteredFile(data)
        image = Image.open(file, formats=_heic_format() if _HEIC.match(data) else _FORMATS)
    file.reads_left = math.inf  # what pixels take has limits of its own
    return image


def _heic_format() -> list[str]:
    with reraising(ImportError, ValueError, "HEIC needs cig-audit[heif]"):
        import pi_heif
    pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    return ["HEIF"]


def _exif(image: Image.Image) -> bytes:
    """Pillow turns a TIFF as it loads it, and browsers do not turn a WebP. An AVIF's own turn is given as EXIF."""
    exif = image.info.get("exif")
    return exif if isinstance(exif, bytes) and image.format not in ("TIFF", "WEBP") else b""


def _upright(image: Image.Image, exif: bytes) -> Image.Image:
    image.getexif()[ExifTags.Base.Orientation] = headers.orientation(exif)
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _jpeg_without_its_end(data: bytes) -> Image.Image | None:
    """Some cameras leave out the last marker. No pixel is missing if it makes no difference what follows the cut."""
    first, second = (_header(data + filler * 64 + _END_OF_JPEG) for filler in (b"\x00", b"\xaa"))
    return first if first.tobytes() == second.tobytes() else None


def _with_transparent_colour(image: Image.Image, png: bytes) -> Image.Image:
    """A PNG names its transparent colour at its own bit depth, but Pillow gives most depths' pixels in 8 bits."""
    depth, colour = png[_PNG_BIT_DEPTH], image.info["transparency"]
    if image.mode == "L" and depth in (2, 4) and colour < 2**depth:
        image.info["transparency"] = colour * 255 // (2**depth - 1)
    elif image.mode == "RGB" and depth == 16:
        low_bytes = _header(png)
        low_bytes.tile = [tile._replace(args="RGB;16L") for tile in low_bytes.tile]
        high, low = (np.array(part, np.uint8) for part in np.divmod(colour, 256))
        opaque = ((np.asarray(image) != high) | (np.asarray(low_bytes) != low)).any(axis=2)
        del image.info["transparency"]
        image.putalpha(Image.fromarray(opaque))
    return image


def bands(image: Image.Image, border: int = 0) -> Iterator[tuple[slice, Image.Image]]:
    """Some rows at a time, with black at both ends. Converted at once, a large picture would be held four times."""
    step = max(1, _VALUES_AT_ONCE // (3 * (image.width + 2 * border)))
    for top in range(0, image.height, step):
        bottom = min(image.height, top + step)
        yield slice(top, bottom), image.crop((-border, top, image.width + border, bottom))


def _flattened(image: Image.Image, background: str) -> Image.Image:
    rgb = Image.new("RGB", image.size)
    for rows, band in bands(image):
        band = _in_eight_bits(band)
        if band.has_transparency_data:
            band = band.convert("RGBA")
            if background != NO_BACKGROUND:
                band = Image.alpha_composite(Image.new("RGBA", band.size, background), band)
        rgb.paste(band.convert("RGB"), (0, rows.start))
    return rgb


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip 16-bit and floating-point grey at 255."""
    if image.mode in ("La", "RGBa"):
        return image.convert(image.mode.upper())
    if not image.mode.startswith(("I", "F")):
        return image
    levels = np.asarray(image, dtype=np.float64)
    values = levels if image.mode == "F" else levels / 65535
    if not (values.min() >= 0 and values.max() <= 1):
        raise ValueError("its pixel values have no known scale; save it with 8 or 16 bits")
    grey = Image.fromarray(np.rint(255 * values).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey


class PictureTooLarge(InputError):
    """More pixels than the limit, or than the memory holds, or a file that would cost too much to decode."""


def read_picture(source: PictureSource, *, background: str = WHITE, max_pixels: int | None = None) -> Image.Image:
    """A new image from a path, a file's content or a PIL image: upright, in 8-bit RGB, and on `background`.

    `max_pixels` can only lower the limit. The limits are checked before any pixel is decoded. Whatever is wrong with
    the picture is an InputError.
    """
    limit = min(MAX_PIXELS, max_pixels or MAX_PIXELS)
    with _named_errors(source, limit):
        if isinstance(source, Image.Image):
            return _as_shown(source, background, limit)
        return _OpenedFile(source, limit).decoded(background)


def encoded(picture: Image.Image, kind: str, **options: int) -> bytes:
    """With none of the original's metadata, which could turn it again."""
    file, bare = io.BytesIO(), picture.copy()
    bare.info.clear()
    bare.save(file, kind, **options)
    return file.getvalue()


def as_png(picture: Image.Image) -> bytes:
    return encoded(picture, "PNG", compress_level=1)


def file_named(folder: Path, name: str) -> Path:
    """The file that a person means, who may type backslashes, and cannot see how an accent is encoded."""
    path = folder
    for part in Path(name.replace("\\", "/")).parts:
        spellings = [path / part, path / normalize("NFC", part), path / normalize("NFD", part)]
        path = next((each for each in spellings if os.path.exists(each)), spellings[0])
    return path


@dataclass(frozen=True, slots=True)
class Picture:
    """An image file or, with `box` (left, top, width, height), as much of that box as lies in it, on a black square."""

    path: Path
    box: tuple[float, float, float, float] | None = None
    background: str = WHITE
    content: bytes | None = field(default=None, kw_only=True, repr=False)  # if it is in memory; `path` only names it

    @classmethod
    def of(cls, source: object, name: str, background: str) -> "Picture":
        """Of a picture that Python code gave. A PIL image is copied to PPM, whose bytes depend on its pixels alone."""
        if isinstance(source, str | os.PathLike):
            return cls(Path(source).absolute(), background=background)
        if isinstance(source, Image.Image):
            with _named_errors(name, MAX_PIXELS):
                source = encoded(_as_shown(source, background, MAX_PIXELS), "PPM")
        if not isinstance(source, bytes):
            raise InputError(f"{name} is a {type(source).__name__}; give a PIL image, a path or a file's bytes")
        return cls(Path(name), background=background, content=source)

    def in_memory(self) -> "Picture":
        """A copy that stays as the file is now."""
        with reading(self.path):
            return replace(self, content=self.path.read_bytes()) if self.content is None else self

    def digest(self) -> str:
        digest = hashlib.sha256(self.in_memory().content or b"")
        if self.box:
            digest.update(repr(self.box).encode())
        if self.background != WHITE:
            digest.update(self.background.encode())
        return digest.hexdigest()

    def problem(self, *, decode: bool = False) -> str | None:
        """Whether the file is an image within the limits. Only `decode`, which is slow, finds damage in its pixels."""
        try:
            if decode:
                self.load()
            else:
                self._opened()
        except InputError as error:
            return str(error)
        return None

    def is_transparent(self) -> bool:
        """Whether the background shows anywhere."""
        if not self._opened().image.has_transparency_data:
            return False
        return replace(self, background=WHITE).load() != replace(self, background="black").load()

    def _opened(self) -> _OpenedFile:
        with _named_errors(self.path, MAX_PIXELS):
            return _OpenedFile(self.path if self.content is None else self.content, MAX_PIXELS)

    def load(self) -> Image.Image:
        with _named_errors(self.path, MAX_PIXELS):
            rgb = self._opened().decoded(self.background)
        if self.box is None:
            return rgb
        if self.box[0] + 1 > rgb.width or self.box[1] + 1 > rgb.height or min(self.box[2:]) < 1:
            raise InputError(f"{self.path}: the box {self.box} holds nothing of this {rgb.width}×{rgb.height} image")
        left, top, width, height = self.box
        crop = rgb.crop((left, top, min(rgb.width, left + width), min(rgb.height, top + height)))
        side = max(crop.size)
        square = Image.new("RGB", (side, side))
        square.paste(crop, ((side - crop.width) // 2, (side - crop.height) // 2))
        return square


def unreadable(pictures: Iterable[Picture]) -> list[str]:
    return [problem for picture in pictures if (problem := picture.problem())]


@contextmanager
def _named_errors(source: PictureSource, max_pixels: int) -> Iterator[None]:
    name = "the picture" if isinstance(source, Image.Image | bytes) else os.fspath(source)
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise PictureTooLarge(f"{name}: has more than {max_pixels:,} pixels; scale it down") from error
    except TooCostly as error:
        raise PictureTooLarge(f"{name}: would cost too much to decode, since {error}; save it again as PNG") from error
    except MemoryError as error:
        raise PictureTooLarge(f"{name}: there is not enough memory to read it; scale it down") from error
    except FileNotFoundError as error:
        raise InputError(f"{name}: no such file") from error
    except Exception as error:  # Pillow's decoders raise nearly every type for a damaged file
        cause = "its format is unknown, or its header is damaged" if type(error) is UnidentifiedImageError else error
        raise InputError(f"{name}: not a readable image ({cause}); replace or remove it") from error
