"""What an upload does to an attacked image."""

import io

from PIL import Image
from torch import Tensor

from cig_core.data.preprocessing import to_image, to_tensor

JPEG_QUALITY = 75


def as_jpeg(image: Tensor) -> Tensor:
    file = io.BytesIO()
    to_image(image).save(file, "JPEG", quality=JPEG_QUALITY)
    return to_tensor(Image.open(file)).to(image.device)
