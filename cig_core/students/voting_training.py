"""Trains a voting student. It has a loop of its own, since its schedule follows the clock."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import log
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.vq import kmeans
from torch import Tensor, nn

from cig_core.students.examples import Example, Muon, Trainer, rows_of_step, views
from cig_core.students.voting import ARCHITECTURES, StudentNetwork

Noise = Callable[[Tensor, float, int], Tensor]  # pictures, a share of σ and the number of the draw -> a copy of each

_BATCH = 32  # pictures, each under two noises
_WARM_UP = 0.05  # shares of the whole training
_NOISE_RISES_UNTIL = 0.3
_FIRST_NOISE = 0.3  # a share of σ
_VIEWS_FADE_FROM = 0.7
_LAST_VIEW_STRENGTH = 0.4
_HEAD_RATE = 3e-3
_WEIGHT_DECAY = 0.05
_CODES = 256
_FEWEST_FOR_EACH_CODE = 4  # pictures, on average
_CODE_SHARPNESS = 20.0  # inverse temperatures
_GALLERY_SHARPNESS = 50.0
_DISTANCE_WEIGHT, _CONSISTENCY_WEIGHT = 2.0, 4.0


@dataclass(eq=False)
class StudentTrainer(Trainer):
    network: StudentNetwork
    examples: Sequence[Example]
    gallery: Tensor
    noise: Noise
    training_dtype: torch.dtype
    stored_dtype: torch.dtype
    seed: int
    augmentation: float
    keeps_codes: bool

    def __post_init__(self) -> None:
        super().__init__(self.seed, {"network": self.network.train()}, _optimizers(self.network, self.training_dtype))
        self.features = torch.stack([example.feature for example in self.examples]).to(self.gallery.device)
        self.loss = StudentLoss(self.network, self.features, self.gallery)

    def _loss(self, share: float, rng: np.random.Generator) -> Tensor:
        rows = rows_of_step(self.steps, _BATCH, len(self.examples), self.seed)
        pixels = torch.stack([self.examples[row].pixels for row in rows]).to(self.features.device)
        noise_share = min(1.0, _FIRST_NOISE + (1 - _FIRST_NOISE) * share / _NOISE_RISES_UNTIL)
        # The views grow milder at the end, so that the student finishes on pictures like those that it will be given.
        strength = float(np.interp(share, (_VIEWS_FADE_FROM, 1), (1, _LAST_VIEW_STRENGTH)))
        seen = views(pixels, pixels.shape[-1] // 2, self.augmentation * strength, rng)
        noisy = self.noise(seen.repeat(2, 1, 1, 1), noise_share, self.steps)
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=self.training_dtype == torch.bfloat16):
            return self.loss(noisy, self.features[rows].repeat(2, 1), min(1.0, 2 * share))

    def _rate(self, share: float) -> float:
        return min(0.01 + share / _WARM_UP, (1 - share) / (1 - _WARM_UP))

    def finished(self) -> StudentNetwork:
        if not self.keeps_codes:  # they keep a text from outweighing the picture, but blur what the picture shows
            self.network.codes = None
        return self.network.freeze(self.stored_dtype)


def _optimizers(network: StudentNetwork, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
    """Muon for the convolutions after the first, and AdamW for the rest."""
    kind = ARCHITECTURES[network.architecture]
    first, *later = (layer.weight for layer in network.body.modules() if isinstance(layer, nn.Conv2d))
    norms = [parameter for parameter in network.body.parameters() if parameter.ndim == 1]
    groups: list[dict[str, Any]] = [
        {"params": [first, *norms], "lr": kind.adam_rate},
        {"params": network.head.parameters()},
    ]
    adam = torch.optim.AdamW(groups, _HEAD_RATE, betas=(0.9, 0.99), weight_decay=_WEIGHT_DECAY, fused=True)
    return [adam, Muon(later, kind.muon_rate, dtype)]


class StudentLoss:
    """A sum of terms. The direction and the length should be the teacher's. And both should like the same gallery
    items, and the same typical features (codes), which stresses the differences that change a ranking. And two
    noisy copies should agree with each other, since a certificate counts votes."""

    def __init__(self, network: StudentNetwork, features: Tensor, gallery: Tensor) -> None:
        """Also tells `network` what is usual among `features`, (N, d). `gallery` is (G, d), of unit length."""
        self.network, self.gallery = network, gallery
        units = F.normalize(features, dim=1)
        network.centre.copy_(units.mean(dim=0))
        network.spread.copy_((units - network.centre).norm(dim=1).mean())
        network.length.copy_(features.norm(dim=1).mean())
        codes = cluster_means(units, _CODES) - network.centre
        self.codes = F.normalize(codes, dim=1)
        # A code that stands for one picture is not typical of anything, and would only pull answers astray.
        network.codes = codes if len(units) >= _FEWEST_FOR_EACH_CODE * _CODES else None

    def __call__(self, noisy: Tensor, features: Tensor, consistency_share: float) -> Tensor:
        """The second half of `noisy` shows the same views as the first, under other noise."""
        network = self.network
        departures, log_length = network.estimate(noisy)
        with torch.autocast(noisy.device.type, enabled=False):
            found, wanted = network.direction(departures), F.normalize(features, dim=1)
            distance = (found - wanted).square().sum(dim=1).mean() / network.spread**2
            length = F.mse_loss(log_length, (features.norm(dim=1) / network.length).log())
            gallery = _divergence(found, wanted, _GALLERY_SHARPNESS * self.gallery)
            codes = _divergence(departures, wanted - network.centre, _CODE_SHARPNESS * self.codes)
            consistency = _disagreement(_log_shares(departures, _CODE_SHARPNESS * self.codes).unflatten(0, (2, -1)))
        matching = _DISTANCE_WEIGHT * distance + length + gallery + codes
        return matching + consistency_share * _CONSISTENCY_WEIGHT * consistency


def _log_shares(vectors: Tensor, anchors: Tensor) -> Tensor:
    return (F.normalize(vectors, dim=1) @ anchors.T).log_softmax(dim=1)


def _disagreement(log_shares: Tensor) -> Tensor:
    """KL from the copies' mean softmax to each copy's (Jeong and Shin, 2020). `log_shares` is (copies, B, codes)."""
    mean = log_shares.logsumexp(dim=0) - log(len(log_shares))
    return (mean.exp() * (mean - log_shares)).sum(dim=2).mean()


def _divergence(found: Tensor, wanted: Tensor, anchors: Tensor) -> Tensor:
    """KL between the two softmaxes of scores against `anchors`."""
    return F.kl_div(_log_shares(found, anchors), _log_shares(wanted, anchors), reduction="batchmean", log_target=True)


def cluster_means(points: Tensor, count: int) -> Tensor:
    """k-means from the first `count` points, which are in random order. A cluster that falls empty is dropped."""
    values = points.cpu().numpy()
    return torch.from_numpy(kmeans(values, values[:count])[0]).to(points)
