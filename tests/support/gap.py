"""A toy with CLIP's weakness: texts lie in a direction that real pictures lack, and that a fine pattern reaches."""

import torch
import torch.nn.functional as F


class Gap:
    image_size = 8

    def embed_gallery(self, images):
        signs = torch.tensor([1.0, -1.0]).repeat(4)
        fine = (images * signs * signs[:, None]).mean(dim=(1, 2, 3))
        return torch.cat([F.avg_pool2d(images - 0.5, 4).flatten(1), 30 * fine[:, None]], dim=1)

    def embed_query(self, images, text):
        return self.embed_gallery(images)

    def text_vector(self, text):
        return 2 * torch.eye(13)[-1]


def gap():
    return Gap()


class BlindInTheDark(Gap):
    def embed_gallery(self, images):
        return super().embed_gallery(images) * (images.amax(dim=(1, 2, 3)) > 0)[:, None]


def gap_blind_in_the_dark():
    return BlindInTheDark()
