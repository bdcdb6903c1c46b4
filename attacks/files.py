"""Pictures as the files that would be uploaded, and back."""

import io

import numpy as np
from PIL import Image
from torch import Tensor

from cig_core.data.decoding import WHITE, decoded, opened

JPEG_QUALITY = 75


def encoded(picture: Image.Image, kind: str, **options: int) -> bytes:
    """With none of the original's metadata, which could turn it again."""
    file, bare = io.BytesIO(), picture.copy()
    bare.info.clear()
    bare.save(file, kind, **options)
    return file.getvalue()


def as_png(picture: Image.Image) -> bytes:
    return encoded(picture, "PNG", compress_level=1)


def as_npy(image: Tensor) -> bytes:
    file = io.BytesIO()
    np.save(file, image.detach().cpu().numpy())
    return file.getvalue()


def decoded_afresh(data: bytes) -> Image.Image:
    """By the decoder that reads every query."""
    return decoded(opened(data), WHITE)


def after_jpeg(picture: Image.Image) -> Image.Image:
    return decoded_afresh(encoded(picture, "JPEG", quality=JPEG_QUALITY))
