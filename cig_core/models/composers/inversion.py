"""SEARLE, LinCIR and Pic2Word: the query is the text embedding of a prompt that holds the image as a word."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from cig_core.loading import Parts
from cig_core.models.composers import TRUNCATED, EncoderModel
from cig_core.models.encoders import Prompts
from cig_core.retriever import BoundQuery, Request, Staged, Teacher, phrasings, unit


@dataclass(frozen=True)
class PromptStyle:
    joint: str  # "a photo of <word> <joint> <caption>"
    phrasings: Callable[[tuple[str, ...]], list[str]]
    pad_ratio: float | None = None


STYLES = {
    "searle": PromptStyle("that", phrasings, pad_ratio=1.25),
    "lincir": PromptStyle("that", phrasings),
    "pic2word": PromptStyle(",", lambda texts: [" and ".join(reversed(texts))]),
}


class Inversion(EncoderModel):
    def __init__(self, parts: Parts) -> None:
        self.inverter, self.style = parts.inverter, STYLES[parts.spec.inversion]
        super().__init__(parts)
        self.preprocessing = replace(self.preprocessing, pad_ratio=self.style.pad_ratio)

    def teacher(self) -> Teacher:
        return self._own_tower()

    def prompts(self, texts: tuple[str, ...]) -> list[Prompts]:
        return [self.inverter.tower.prompts([text], self.style.joint) for text in self.style.phrasings(texts)]

    def compose(self, prompts: list[Prompts], words: Tensor) -> Tensor:
        return torch.stack([unit(self.inverter.tower.pooled(prompt, words)) for prompt in prompts]).mean(0)

    def bind(self, request: Request) -> BoundQuery:
        prompts = self.prompts(request.texts)
        return BoundQuery(
            Staged(partial(self.inverter.words, image_tower=request.image_tower), partial(self.compose, prompts)),
            guide=self.guide(request.texts),
            notice=TRUNCATED if any(prompt.truncated for prompt in prompts) else "",
        )

    def weights_digest(self) -> str:
        return self.inverter.digest()
