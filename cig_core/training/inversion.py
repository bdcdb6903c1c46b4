"""Trains an inversion network with both towers frozen, and with no triplets.

The loss has two terms. "a photo of <word>" should find the word's own example in the batch, as in Pic2Word. That alone
makes a word which drowns whatever follows it, so "a photo of <word> that <clause>" has a target too:

- With pairs, the same sentence with the caption's keyword spelt out, as in SEARLE's regulariser.
- With one side alone, the sum of the example's embedding and the clause's.

With texts alone, a caption's embedding under LinCIR's noise takes the place of a picture's.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from textblob.en import tag
from torch import Tensor

from cig_core.digests import digest
from cig_core.errors import InputError
from cig_core.models.encoders import PREFIX, TextTower
from cig_core.models.inversion import InversionNetwork
from cig_core.retriever import unit
from cig_core.training import TrainingPlan, optimise

_FEWEST_EXAMPLES = 8
_MOST_HELD_OUT = 96
_SHARING_A_CLAUSE = 12  # examples. The text tower is faster on one prompt than on many
_SHARPNESS = 20.0  # inverse temperature of the contrastive term
_CLAUSE_TERM_WEIGHT = 20.0
_TEXT_WEIGHT = 2.0  # in the sum that one side alone has as its target
_WORD_SCALE = 0.1  # real words' vectors are short
_WARM_UP_STEPS, _FULL_RATE_STEPS = 10, 40
_QUALITIES = (
    "black, white, grey, silver, gold, brown, tan, beige, red, pink, orange, yellow, green, blue, purple, darker, "
    "lighter, more colourful, shiny, matte, leather, suede, wooden, metallic, woven, plain, striped, floral, spotted, "
    "larger, smaller, higher, lower, thinner, thicker, rounder, pointed, flat, open, closed, sporty, elegant, outdoors"
).split(", ")
_PARTS = (
    "a bow, a buckle, straps, laces, buttons, a logo, a pattern, an animal print, flowers, long sleeves, a handle, "
    "a label, a person, a dog, more details, a different shape"
).split(", ")
_CHANGES = [f"is {quality}" for quality in _QUALITIES] + [f"has {part}" for part in _PARTS]
_FRAME = re.compile(r"^(an? |the )?(photo|photograph|picture|image) of\b", re.IGNORECASE)


@dataclass(frozen=True)
class Masked:
    keyword: str  # with its article: "a red car"
    rest: str  # "parked on the street"


@dataclass(frozen=True)
class Examples:
    features: Tensor  # (N, d), not normalised
    captions: Sequence[Masked] | None = None  # of pairs
    are_texts: bool = False


def train_inversion(tower: TextTower, examples: Examples, plan: TrainingPlan) -> Path:
    count = len(examples.features)
    if count < _FEWEST_EXAMPLES:
        raise InputError(f"an inversion network needs at least {_FEWEST_EXAMPLES} examples, and there are {count}")
    order = np.random.default_rng(plan.seed).permutation(count)
    held_out, training = np.split(order, [np.clip(count // 10, 2, _MOST_HELD_OUT)])
    torch.manual_seed(plan.seed)
    learner = _Learner(tower, examples, training)

    def loss(rng: np.random.Generator) -> Tensor:
        rows = rng.choice(training, min(plan.batch_size, len(training)), replace=False)
        return learner.loss(rows, learner.noisy(examples.features[rows]), rng)

    def measure() -> dict[str, float]:
        features = examples.features[held_out]
        found = learner.scores(held_out, learner.words(features)).argmax(dim=1).cpu().numpy()
        return {
            "held-out loss": learner.loss(held_out, features, np.random.default_rng(0)).item(),
            "held-out Recall@1": float((found == np.arange(len(held_out))).mean()),
        }

    plan = replace(plan, inputs=digest(plan.inputs, repr(learner.network)))
    path = plan.out / "inversion.safetensors"
    if optimise(list(learner.network.parameters()), loss, plan, measure, _share_of_rate):
        save_file(learner.weights(), path)
    return path


def _share_of_rate(step: int) -> float:
    """It does not depend on the number of steps, so that a finished training can be continued."""
    return min(step / _WARM_UP_STEPS, 1, (_FULL_RATE_STEPS / step) ** 0.5)


class _Learner:
    """The examples of one catalogue share most of their embedding, and only the rest can rank them. So the network's
    input is standardised, and embeddings are compared along the directions in which the examples differ."""

    def __init__(self, tower: TextTower, examples: Examples, training: np.ndarray) -> None:
        self.tower, self.examples, self.training = tower, examples, training
        features = examples.features[training]
        self.mean, self.mean_direction = features.mean(0), unit(features).mean(0)
        self.spread = (self.noisy(features) - self.mean).std()
        if not (features - self.mean).std() > 1e-4 * features.std():
            raise InputError("the examples all have the same embedding, so there is nothing to learn")
        _, lengths, directions = torch.linalg.svd(unit(features) - self.mean_direction, full_matrices=False)
        self.differences = directions.T * lengths.sqrt()
        width = features.shape[1]
        self.network = InversionNetwork(width, 2 * width, tower.width).to(features.device)

    def noisy(self, features: Tensor) -> Tensor:
        """LinCIR's noise, uniform times normal, which spans the gap from a text's embedding to a picture's."""
        if not self.examples.are_texts:
            return features
        size = 2 * features.square().mean().sqrt() * torch.rand_like(features[:, :1])
        return features + size * torch.randn_like(features)

    def words(self, features: Tensor) -> Tensor:
        return _WORD_SCALE * self.network((features - self.mean) / self.spread)

    def weights(self) -> dict[str, Tensor]:
        """Of one network in SEARLE's layout that computes `words`."""
        weights = dict(self.network.state_dict())
        weights["layers.0.weight"] = weights["layers.0.weight"] / self.spread
        weights["layers.0.bias"] = weights["layers.0.bias"] - weights["layers.0.weight"] @ self.mean
        return weights | {name: _WORD_SCALE * weights[name] for name in ("layers.6.weight", "layers.6.bias")}

    def scores(self, rows: np.ndarray, words: Tensor) -> Tensor:
        """Of "a photo of <word>" for each word, against each example."""
        alone = self.tower.pooled(self.tower.prompts([""]), words)
        return self._compared(alone) @ self._compared(self._own(rows)).T

    def loss(self, rows: np.ndarray, features: Tensor, rng: np.random.Generator) -> Tensor:
        words = self.words(features)
        finding = F.cross_entropy(_SHARPNESS * self.scores(rows, words), torch.arange(len(rows), device=words.device))
        cosines = []
        for start in range(0, len(rows), _SHARING_A_CLAUSE):
            group, clause = slice(start, start + _SHARING_A_CLAUSE), self._clause(rng)
            composed = self.tower.pooled(self.tower.prompts([clause]), words[group])
            cosines.append((self._compared(composed) * self._compared(self._wanted(rows[group], clause))).sum(dim=1))
        return finding + _CLAUSE_TERM_WEIGHT * (1 - torch.cat(cosines).mean())

    def _clause(self, rng: np.random.Generator) -> str:
        captions = self.examples.captions
        return (captions and captions[rng.choice(self.training)].rest) or everyday_clause(rng)

    @torch.no_grad()
    def _wanted(self, rows: np.ndarray, clause: str) -> Tensor:
        captions = self.examples.captions
        if captions is None:
            return self._own(rows) + _TEXT_WEIGHT * unit(self.tower.embed([clause]))
        return self.tower.embed([f"{PREFIX} {captions[row].keyword} that {clause}" for row in rows])

    def _own(self, rows: np.ndarray) -> Tensor:
        """Taking off half of what all examples share keeps the most typical ones from answering every query."""
        return unit(self.examples.features[rows]) - self.mean_direction / 2

    def _compared(self, embeddings: Tensor) -> Tensor:
        return F.normalize(embeddings @ self.differences)


def everyday_clause(rng: np.random.Generator) -> str:
    """One change, or two."""
    return " and ".join(rng.choice(_CHANGES, rng.integers(1, 3), replace=False))


def mask(caption: str) -> Masked:
    tagged = tag(_FRAME.sub("", caption.strip()))  # Penn Treebank tags, from the lexicon that TextBlob ships
    words, tags = [word for word, _ in tagged], [kind for _, kind in tagged]
    start = next((i for i, kind in enumerate(tags) if kind.startswith(("JJ", "NN"))), None)
    if start is None:
        return Masked("", " ".join(words))
    end = start + len(list(takewhile(lambda kind: kind.startswith(("JJ", "NN")), tags[start:])))
    while start and tags[start - 1] in ("DT", "CD", "PRP$"):
        start -= 1
    rest = re.sub(r" ?' (s|t)\b", r"'\1", " ".join(words[:start] + words[end:])).removeprefix("'s").strip(" .,")
    return Masked(" ".join(words[start:end]), re.sub(r"^(that|which)\b ?", "", rest))
