"""The retriever as its owner has it: one search, with no noise and no proof."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from PIL import Image
from torch import Tensor

from attacks.victims import AttackSetup, Intake, PlainVictim
from certify.rankers import QueryRanker
from cig_audit.pipeline.base import Parts, Question
from cig_audit.pipeline.models import Models
from cig_core.data.preprocessing import levels_of
from cig_core.retriever import fixed_generators, unit
from reports.records import PipelineRecord

PLAIN = PipelineRecord(name="plain", kind="plain", words="the plain retriever")


@dataclass(frozen=True, eq=False)
class PlainSearch:
    parts: Parts
    ranker: QueryRanker

    @classmethod
    def of(cls, parts: Parts, question: Question) -> Self:
        """Through the user's own index if that has a search of its own, however approximate."""
        return cls(parts, parts.plain_ranker(question))

    @torch.no_grad()
    def rows(self, upload: Image.Image, k: int) -> list[int]:
        """One real request."""
        if self.ranker.scored:
            return self.listed(self.image_part(upload))[:k]
        images = self._input(upload)
        with self.parts.models.turn_of(self.parts.models.plain):
            return self.ranker(images)[0][:k]

    def listed(self, g: Tensor, depth: int | None = None) -> list[int]:
        ranker = self.ranker.surely_scored
        ranker = replace(ranker, depth=depth) if depth else ranker
        return list(ranker.top(g.double())) if ranker.index is None else ranker.of_embeddings(g[None])[0]

    @torch.no_grad()
    def image_part(self, upload: Image.Image) -> Tensor:
        """g, to which the ranker adds the text's vector."""
        models = self.parts.models
        images = self._input(upload)
        with models.turn_of(models.plain):
            return self.ranker.surely_scored.embed(images, fixed_generators(1))[0]

    @torch.no_grad()
    def explanation(self, upload: Image.Image) -> dict[str, str]:
        """The texts, if any, that the retriever makes of the picture on the way to its vector."""
        models = self.parts.models
        with models.turn_of(models.plain):
            return self.ranker.surely_scored.query.explain(models.as_plain_input(models.plain_input(upload)[None])[0])

    def direction(self, g: Tensor) -> Tensor:
        """The query's unit vector, in float64."""
        return unit(self.ranker.surely_scored.vector(g.double()))

    def _input(self, upload: Image.Image) -> Tensor:
        """A batch of one. A guard passes a service the whole picture, so that its results stay what they were."""
        spec, models = self.parts.spec, self.parts.models
        if spec.guarded and spec.retriever.service is not None:
            return levels_of(upload)[None]
        return models.as_plain_input(models.plain_input(upload)[None])

    def victim(self, setup: AttackSetup) -> PlainVictim:
        intake = plain_intake(self.parts.models, setup.upload, setup.differentiable["plain"])
        return PlainVictim(intake, self.ranker, self.ranker.scope.targets)


def plain_intake(models: Models, upload: Image.Image, differentiable: bool) -> Intake:
    model, x = models.plain, models.plain_input(upload)
    return Intake(x, models.plain_input, model.preprocessing, models.batches, differentiable, model.pixels)
