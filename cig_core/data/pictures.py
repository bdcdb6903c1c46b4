"""Pictures, read the way a browser shows them, with one set of limits however they arrive."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from unicodedata import normalize

from PIL import Image, UnidentifiedImageError

from cig_core.data.decoding import WHITE, OpenedFile, as_shown, decoded, opened
from cig_core.data.headers import MAX_PIXELS, TooCostly, check_size
from cig_core.errors import InputError

SUFFIXES = frozenset(
    ".png .apng .jpg .jpeg .jpe .jfif .pjpeg .pjp .webp .bmp .gif .tif .tiff .avif .heic .heif .ppm .pgm".split()
)

PictureSource = Image.Image | bytes | str | os.PathLike[str]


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
            check_size(source, limit)
            return as_shown(source, background)
        return decoded(opened(_content(source), limit), background)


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
                check_size(source, MAX_PIXELS)
                as_shown(source, background).save(file := io.BytesIO(), "PPM")
            source = file.getvalue()
        if not isinstance(source, bytes):
            raise InputError(f"{name} is a {type(source).__name__}; give a PIL image, a path or a file's bytes")
        return cls(Path(name), background=background, content=source)

    def in_memory(self) -> "Picture":
        """A copy that stays as the file is now."""
        try:
            return replace(self, content=self.path.read_bytes()) if self.content is None else self
        except OSError as error:
            raise InputError(f"{self.path}: cannot be read ({error.strerror})") from error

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

    def _opened(self) -> OpenedFile:
        with _named_errors(self.path, MAX_PIXELS):
            return opened(_content(self.path if self.content is None else self.content), MAX_PIXELS)

    def load(self) -> Image.Image:
        with _named_errors(self.path, MAX_PIXELS):
            rgb = decoded(self._opened(), self.background)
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


def _content(source: bytes | str | os.PathLike[str]) -> bytes:
    data = source if isinstance(source, bytes) else Path(source).read_bytes()
    if not data:
        raise ValueError("the file is empty")
    return data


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
