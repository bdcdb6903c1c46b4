"""From a picture file's bytes to the upright 8-bit RGB pixels that a browser shows. Colour profiles are ignored."""

import math
import re
import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageFile

from cig_core.data import headers
from cig_core.errors import InputError

WHITE = "white"
NO_BACKGROUND = "none"  # the alpha channel is dropped, as by Pillow's convert("RGB")

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "ICO")
_HEIC = re.compile(rb"....ftyp(?:....){0,8}he[iv][cxms]", re.DOTALL)  # among the brands in its first box
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_STRIP_PIXELS = 1 << 20  # converted at a time, so that a large picture is held only twice
_PNG_BIT_DEPTH = 24  # the place of that byte in the file
_END_OF_JPEG = b"\xff\xd9"


@dataclass(frozen=True)
class OpenedFile:
    """Only its header has been read."""

    image: ImageFile.ImageFile
    data: bytes
    exif: bytes | None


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


def opened(data: bytes, max_pixels: int = headers.MAX_PIXELS) -> OpenedFile:
    """Raises where decoding it would cost too much."""
    stripped, exif = headers.strip_metadata(data)
    image = _header(stripped)
    headers.check_before_decoding(image, stripped, max_pixels)
    return OpenedFile(image, stripped, exif)


def decoded(file: OpenedFile, background: str) -> Image.Image:
    image: Image.Image = file.image
    if image.info.get("default_image"):  # an animated PNG's stand-in, for programs that cannot play it
        image.seek(1)
    try:
        image.load()
    except OSError:
        if not file.data.startswith(headers.JPEG_SIGNATURE) or (whole := _jpeg_without_its_end(file.data)) is None:
            raise
        image = whole
    if file.data.startswith(headers.PNG_SIGNATURE) and "transparency" in image.info and background != NO_BACKGROUND:
        image = _with_transparent_colour(image, file.data)
    exif = _exif(image) if file.exif is None else file.exif
    rgb = _flattened(image, background)
    image.close()  # before turning makes another copy
    return _upright(rgb, exif)


def as_shown(image: Image.Image, background: str = WHITE) -> Image.Image:
    """The same for an image that the caller opened or made, which is left as it is."""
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
    try:
        import pi_heif
    except ImportError as error:
        raise ValueError("HEIC needs cig-audit[heif]") from error
    pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    return ["HEIF"]


def _exif(image: Image.Image) -> bytes:
    """Pillow turns a TIFF as it loads it, and browsers do not turn a WebP. An AVIF's own turn is given as EXIF."""
    exif = image.info.get("exif")
    return exif if isinstance(exif, bytes) and image.format not in ("TIFF", "WEBP") else b""


def _upright(image: Image.Image, exif: bytes) -> Image.Image:
    turn = _TURNS.get(headers.orientation(exif))
    return image if turn is None else image.transpose(turn)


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
        image.putalpha(_alpha(opaque))
    return image


def _flattened(image: Image.Image, background: str) -> Image.Image:
    rgb = Image.new("RGB", image.size)
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = _in_eight_bits(image.crop((0, top, image.width, min(image.height, top + rows))))
        if strip.has_transparency_data:
            strip = strip.convert("RGBA")
            if background != NO_BACKGROUND:
                strip = Image.alpha_composite(Image.new("RGBA", strip.size, background), strip)
        rgb.paste(strip.convert("RGB"), (0, top))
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
        grey.putalpha(_alpha(levels != image.info["transparency"]))
    return grey


def _alpha(opaque: NDArray[np.bool_]) -> Image.Image:
    return Image.fromarray(opaque.astype(np.uint8) * 255)
