"""The small pictures that a run stores for its report, as WebP."""

import io

from PIL import Image

SIDE = 112


def encode(image: Image.Image) -> bytes:
    if max(image.size) <= SIDE // 2:
        return exact(image)
    image = image.copy()
    image.thumbnail((SIDE, SIDE))
    return _webp(image, lossless=False)


def exact(image: Image.Image) -> bytes:
    return _webp(image, lossless=True)


def _webp(image: Image.Image, lossless: bool) -> bytes:
    file = io.BytesIO()
    image.save(file, "WEBP", lossless=lossless, quality=80)
    return file.getvalue()
