"""Trains an mlp student by distillation, with a penalty on the bound that will certify it."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cig_core.students.examples import Example, Muon, Trainer, rows_of_step, variation_among, views
from cig_core.students.mlp import Group, HiddenUnits, Layout, Mlp

MLP_SIZE = 32

DIRECTIONS = 96
_BATCH, _BOUNDED = 128, 8  # views in a step, and those of them whose bound is computed
_SAMPLE = 1024  # views from which the first statistics come
_PATCH_DIRECTIONS = 192
_WHITENING_FLOOR = 0.01  # of a patch's variance. Fainter directions are not amplified: they would serve an attacker
_ADAM_RATE, _MUON_RATE = 0.03, 0.3
_WARM_UP, _DECAY_FROM, _PENALTY_RISES_UNTIL = 0.03, 0.3, 0.33  # shares of the whole training
_PENALTY = 2.0  # for each step that the student is trained against
_FIRST_OFFSET = -1.0  # in standard deviations. Most units are then off, and out of an attacker's reach
_DROPOUT = 0.2
# An unsure estimate shrinks to the mean, where a text would outweigh the picture. So it is stretched again.
_GAIN_BESIDE_TEXT, _GAIN_ALONE = 1.5, 1.2
_SHARPNESS = 4.0  # the softmaxes' inverse temperature, times the usual spread of a gallery item's score
_ITEMS, _SAME_COSINE = 2048, 0.999
_NEIGHBOURS, _CLOSE_NEIGHBOURS = 20, 8
_OTHER_DIRECTIONS = 0.3  # their weight, beside 1 for the average direction in which neighbours differ


def layout_for(size: int, directions: int) -> Layout:
    """Small filters, pooled over 4 × 4 cells, see edges and colours wherever they lie. Dense units see the whole."""
    shrink = next(each for each in range(1, size + 1) if size % each == 0 and size // each <= 8)
    small = Group(filters=96, kernel=max(2, size // 8), cells=4, patches=3)
    return Layout(groups=(small, Group(filters=256, kernel=size // shrink, shrink=shrink)), directions=directions)


class _Filters(nn.Module):
    """A group's weights in the form that is trained: over whitened patches, and scaled so that each unit's input has a
    variance of 1. That is a batch norm whose statistics are worked out once."""

    whitening: Tensor
    deviations: Tensor
    mean: Tensor

    def __init__(self, units: HiddenUnits, sample: Tensor) -> None:
        super().__init__()
        patches = units.patches(sample).flatten(0, 2)
        variances, axes = torch.linalg.eigh(patches.double().T.cov())
        variances, axes = variances[-_PATCH_DIRECTIONS:].clamp(min=1e-12).float(), axes[:, -_PATCH_DIRECTIONS:].float()
        scales = (variances + _WHITENING_FLOOR * variances.sum()).rsqrt()
        self.register_buffer("whitening", (axes * scales).T.contiguous())
        self.register_buffer("deviations", variances.sqrt() * scales)
        self.register_buffer("mean", patches.mean(dim=0))
        self.directions = nn.Parameter(torch.randn(len(units.bias), len(scales)) / len(scales) ** 0.5)
        self.offsets = nn.Parameter(torch.full_like(units.bias, _FIRST_OFFSET))

    def put_into(self, units: HiddenUnits) -> None:
        units.weight = self.directions / (self.directions * self.deviations).norm(dim=1, keepdim=True) @ self.whitening
        units.bias = self.offsets - units.weight @ self.mean


class _Weights(nn.Module):
    """All that is trained. The output is `mix` of the features, centred and scaled, plus `offset`."""

    scales: Tensor
    usual_features: Tensor

    def __init__(self, network: Mlp, sample: Tensor) -> None:
        super().__init__()
        self.filters: Sequence[_Filters] = nn.ModuleList(_Filters(units, sample) for units in network.groups)  # type: ignore[assignment]
        self.mix = nn.Parameter(torch.zeros_like(network.mix))
        self.offset = nn.Parameter(torch.zeros(len(network.mix)))
        with torch.no_grad():
            self.to(sample.device).put_into(network)
            features = [units(sample) for units in network.groups]
        # Each group starts with the same variance in all, however many features it has.
        spreads = [(each.var(dim=0).sum() * len(features) + 1e-12).sqrt().expand(each.shape[1]) for each in features]
        self.register_buffer("scales", 4 / len(self.mix) ** 0.5 / torch.cat(spreads))
        self.register_buffer("usual_features", torch.cat(features, dim=1).mean(dim=0))

    def put_into(self, network: Mlp) -> None:
        for filters, units in zip(self.filters, network.groups, strict=True):
            filters.put_into(units)


class MlpTrainer(Trainer):
    def __init__(
        self,
        examples: Sequence[Example],
        gallery: Tensor,
        against_steps: float,
        seed: int,
        augmentation: float | None,
        with_text: bool,
    ) -> None:
        self.examples = examples
        self.against_steps = against_steps
        self.device = gallery.device
        self.gain = _GAIN_BESIDE_TEXT if with_text else _GAIN_ALONE
        strength, self.mirrored = variation_among(torch.stack([example.pixels for example in examples[:_SAMPLE]]))
        self.augmentation = strength if augmentation is None else augmentation
        features = F.normalize(torch.stack([example.feature for example in examples])).to(self.device)
        self.loss = MlpLoss(features, with_likely_items(gallery, features), DIRECTIONS)
        size, (dimension, directions) = examples[0].pixels.shape[-1] // 2, self.loss.basis.shape
        self.network = Mlp(layout_for(size, directions), size, dimension).to(self.device)
        rng = np.random.default_rng([seed, 0, 2])
        self.weights = _Weights(self.network, self._views(rng.integers(len(examples), size=_SAMPLE).tolist(), rng))
        others = [parameter for parameter in self.weights.parameters() if parameter is not self.weights.mix]
        adam = torch.optim.AdamW(others, _ADAM_RATE, betas=(0.9, 0.99), weight_decay=0.01, fused=True)
        muon = Muon([self.weights.mix], _MUON_RATE, torch.float32, relative=False)
        super().__init__(seed, {"weights": self.weights}, [adam, muon])

    def _rate(self, share: float) -> float:
        return min(0.05 + share / _WARM_UP, 1.0, (1 - share) / (1 - _DECAY_FROM))

    @torch.no_grad()
    def finished(self) -> Mlp:
        network, weights = self.network, self.weights
        weights.put_into(network)
        network.mix, network.basis = weights.mix * weights.scales, self.gain * self.loss.basis
        offset = weights.offset / len(weights.offset) ** 0.5 - network.mix @ weights.usual_features
        network.centre = self.loss.centre + network.basis @ offset
        return network

    def _loss(self, share: float, rng: np.random.Generator) -> Tensor:
        rows = rows_of_step(self.steps, _BATCH, len(self.examples), self.seed)
        images, weights = self._views(rows, rng), self.weights
        weights.put_into(self.network)
        features = torch.cat([units(images) for units in self.network.groups], dim=1)
        mix = weights.mix * weights.scales
        usual = features.mean(dim=0)
        weights.usual_features.lerp_(usual.detach(), 0.05)
        kept = torch.from_numpy(rng.random(features.shape, np.float32) > _DROPOUT).to(features) / (1 - _DROPOUT)
        outputs = ((features - usual) * kept) @ mix.T + weights.offset / len(mix) ** 0.5
        directions = self.loss.contested_directions(rows[:_BOUNDED], rng)
        fall = ((directions @ mix).abs() * interval_widths(self.network, images[:_BOUNDED], 1 / 255)).sum(dim=1)
        penalty_share = min(1.0, share / _PENALTY_RISES_UNTIL)
        return self.loss(outputs, rows) + penalty_share * _PENALTY * self.against_steps * fall.mean()

    def _views(self, rows: list[int], rng: np.random.Generator) -> Tensor:
        pixels = torch.stack([self.examples[row].pixels for row in rows]).to(self.device)
        return views(pixels, self.network.size, self.augmentation, rng, self.mirrored)


class MlpLoss:
    """A ranking turns on the directions in which neighbouring gallery items differ, so distances are measured along
    those. The student answers in the teacher's main directions by that measure, in units of the teacher's spread."""

    def __init__(self, embeddings: Tensor, gallery: Tensor, directions: int) -> None:
        """`embeddings` (N, d) are the teacher's for the examples, in random order. They and `gallery` are unit."""
        self.embeddings, self.gallery, self.centre = embeddings, gallery, embeddings.mean(dim=0)
        self.neighbours = (gallery @ gallery.T).topk(min(1 + _NEIGHBOURS, len(gallery))).indices
        self.neighbours = self.neighbours[:, 1:] if len(gallery) > 1 else self.neighbours
        axes, weights = _weights_of_directions(gallery, self.neighbours[:, :_CLOSE_NEIGHBOURS])
        weighted = (embeddings - self.centre) @ axes * weights
        main = torch.linalg.eigh(weighted.T @ weighted)[1][:, -min(directions, len(embeddings) - 1) :]
        spread = (weighted @ main).square().sum(dim=1).mean().sqrt()
        self.wanted, self.basis = weighted @ main / spread, axes / weights @ main * spread
        self.items, self.usual_scores = gallery @ self.basis, gallery @ self.centre
        scores = (embeddings[:1024] - self.centre) @ (gallery - gallery.mean(dim=0)).T
        self.sharpness = _SHARPNESS / scores.std().clamp(min=1e-3)

    def __call__(self, outputs: Tensor, rows: list[int]) -> Tensor:
        """The squared distance to the teacher, plus the cross-entropy between the two softmaxes of gallery scores.
        The second stresses the differences that tell similar items apart."""
        distance = (outputs - self.wanted[rows]).square().sum(dim=1).mean()
        teachers = (self.sharpness * (self.embeddings[rows] @ self.gallery.T)).softmax(dim=1)
        return distance + F.cross_entropy(self.sharpness * (self.usual_scores + outputs @ self.items.T), teachers)

    def contested_directions(self, rows: list[int], rng: np.random.Generator) -> Tensor:
        """For each example, the difference between an item near it and a neighbour of that, at a fixed length."""

        def one_of_each(choices: Tensor) -> Tensor:
            return choices[np.arange(len(rows)), rng.integers(choices.shape[1], size=len(rows))]

        targets = one_of_each((self.embeddings[rows] @ self.gallery.T).topk(self.neighbours.shape[1]).indices)
        differences = self.items[targets] - self.items[one_of_each(self.neighbours[targets])]
        return F.normalize(differences) * differences.shape[1] ** 0.5


def with_likely_items(gallery: Tensor, embeddings: Tensor) -> Tensor:
    """Fills up a small gallery with the other pictures' embeddings, so that there are similar things to tell apart."""
    others = embeddings[:_ITEMS]
    others = others[(others @ gallery.T).amax(dim=1) < _SAME_COSINE]
    return torch.cat([gallery, others[: max(0, _ITEMS - len(gallery))]])


def _weights_of_directions(gallery: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """Orthogonal axes (d, d), and how much neighbours differ along each."""
    differences = F.normalize(gallery[:, None] - gallery[neighbours], dim=2).flatten(0, 1)
    variances, axes = torch.linalg.eigh(differences.T @ differences / len(differences))
    return axes, (variances.clamp(min=0) + _OTHER_DIRECTIONS / len(axes)).sqrt()


def interval_widths(network: Mlp, images: Tensor, epsilon: float) -> Tensor:
    """(B, features): half the width of each feature's interval in a box of ε, as interval bound propagation has it.
    Training on this makes the tighter bounds small too, and costs far less than training on them."""
    widths = []
    for units in network.groups:
        reach = epsilon * units.weight.abs().sum(dim=1)
        with torch.no_grad():
            share_on = (units.before_relu(images) / (2 * reach) + 0.5).clamp(0, 1).mean(dim=2)
        widths.append((reach * share_on).flatten(1))
    return torch.cat(widths, dim=1)
