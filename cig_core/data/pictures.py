"""Image files, read the way a viewer shows them."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cig_core.errors import InputError

SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".pgm"}
)
MAX_PIXELS = 120_000_000
MAX_ASPECT = 200  # resizing the short side of a thinner image would need gigabytes
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")


@dataclass(frozen=True, slots=True)
class Picture:
    """An image file or, with `box` (left, top, width, height), as much of that box as lies in it, on a black square."""

    path: Path
    box: tuple[float, float, float, float] | None = None

    def digest(self) -> str:
        try:
            with self.path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
        except OSError as error:
            raise InputError(f"{self.path}: cannot be read ({error.strerror})") from error
        if self.box:
            digest.update(repr(self.box).encode())
        return digest.hexdigest()

    def problem(self) -> str | None:
        """Reads only the header, as a quick check that the file is an image within the limits."""
        try:
            with _opened(self.path):
                return None
        except InputError as error:
            return str(error)

    def load(self) -> Image.Image:
        with _opened(self.path) as image:
            rgb = as_shown(image)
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


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit
            image = Image.open(path, formats=_FORMATS)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise ValueError(f"one side is more than {MAX_ASPECT} times the other")
            yield image
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: has more than {MAX_PIXELS:,} pixels; scale it down") from error
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = "the file is empty" if path.is_file() and path.stat().st_size == 0 else error
        raise InputError(f"{path}: not a readable image ({cause}); replace or remove it") from error


def as_shown(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
        values = np.asarray(image, dtype=np.float64) / (1 if image.mode == "F" else 65535)
        if not (values.min() >= 0 and values.max() <= 1):
            raise ValueError("its pixel values have no known scale; save it with 8 or 16 bits")
        image = Image.fromarray(np.rint(255 * values).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
