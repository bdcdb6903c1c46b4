"""The small pictures that a run stores for its report, as WebP."""

from PIL import Image

from cig_core.data.pictures import encoded

SIDE = 112


def encode(image: Image.Image, exact: bool = False) -> bytes:
    exact = exact or max(image.size) <= SIDE // 2
    if not exact:
        image = image.copy()
        image.thumbnail((SIDE, SIDE))
    return encoded(image, "WEBP", lossless=exact, quality=80)
