"""What a researcher would write outside the package, about a retriever whose true radius has a closed form."""

import numpy as np
import torch
from PIL import Image
from scipy.special import ndtri

A = torch.randn(48, generator=torch.Generator().manual_seed(0))
LEAD = 2.0
TRUE_RADIUS = LEAD / float(A.norm())  # the distance to the plane beyond which the rival wins, with or without noise
TRUE_LINF = LEAD / float(A.abs().sum())

GALLERY = {"white": Image.new("RGB", (4, 4), "white"), "black": Image.new("RGB", (4, 4), "black")}
QUERIES = [{"reference": Image.new("RGB", (4, 4), (128, 128, 128)), "target": "white"}]


class Plane:
    image_size = 4

    def embed_gallery(self, images):
        brightness = images.mean(dim=(1, 2, 3)) - 0.5
        return torch.stack([brightness + 1e-6, torch.zeros_like(brightness)], dim=1)

    def embed_query(self, images, text):
        return torch.stack([(images.flatten(1) - 128 / 255) @ A + LEAD, torch.full((len(images),), 5.0)], dim=1)


def hoeffding(samples, gallery, target, *, text, sigma, k, alpha):
    """Sound: Φ⁻¹ of the mean of a score in [0, 1] is 1/σ-Lipschitz. For one rival and no text."""
    direction = gallery[target] - gallery[1 - target]
    scores = (samples @ direction / np.linalg.norm(direction) + 1) / 2
    return sigma * ndtri(max(0.5, scores.mean() - np.sqrt(np.log(1 / alpha) / (2 * len(samples)))))


def twice(samples, gallery, target, *, text, sigma, k, alpha):
    return 2 * TRUE_RADIUS


def one_step(loss, x, *, budget, norm):
    """Against a plane, the best attack that there is."""
    (gradient,) = torch.autograd.grad(loss(x.requires_grad_()).sum(), x)
    return x - budget * (gradient.sign() if norm == "linf" else gradient / gradient.norm())


def overspending(loss, x, *, budget, norm):
    return one_step(loss, x, budget=1.01 * budget, norm=norm)
