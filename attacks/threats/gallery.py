"""The attacker adds pictures to the gallery, as a seller on a marketplace can."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from attacks.objectives import promote
from attacks.planting import Planted, Planter
from attacks.threats.threat import AttackResult, Case, Change, EvidenceFile, Threat
from attacks.victims import Victim
from certify.rankers import QueryRanker, Scope, VectorRanker
from certify.rivals import Vectors
from cig_core.data.preprocessing import to_image

_CLOSED = "the service keeps its gallery to itself, so nothing can be planted in it"
_NO_GRADIENTS = "the retriever has no gradients, so the query's own picture was planted as it is"
_EXACT = "the planted pictures were ranked by exact search, and not added to your index"


class PlantedPictures(Threat):
    """Two aims. evict: copies of a picture made for this query push its target out. hub: the run's one picture, made
    for many queries, reaches this one's top K."""

    name = "gallery"
    unit = "planted"
    plants = True
    _made: tuple[Victim, Planted] | None = None

    @cached_property
    def _planted(self) -> Callable[[Vectors, bytes], Planted]:
        return cache(lambda gallery, png: self.planters[gallery].planted(png))

    def cases(self, eviction: Case) -> Iterator[Case]:
        yield eviction
        if self.options.hub is not None and (ranker := eviction.victim.ranker.scored):
            yield Case(eviction.victim, promote(len(ranker.gallery), eviction.goal.k), self.unit, aim="hub")

    def attack(self, case: Case) -> list[AttackResult]:
        rankers = [side.ranker for side, _ in case.victim.sides(case.goal)]
        open_to_planting = [each.scored for each in rankers if each.scored]
        if len(open_to_planting) < len(rankers):
            return [AttackResult(case, "not-run", note=_CLOSED)]
        ranker = open_to_planting[0]
        found = self._hub_reaches(case, ranker) if case.aim == "hub" else self._evict(case, ranker)
        if found.outcome == "already":
            return [found]
        if not self.planters[ranker.gallery].intake.differentiable:
            found = replace(found, outcome="no-gradient", bad_gradient=True) if found.outcome == "held" else found
            return [replace(found, note=_NO_GRADIENTS)]
        return [replace(found, note=_EXACT) if any(each.index for each in open_to_planting) else found]

    def _evict(self, case: Case, ranker: VectorRanker) -> AttackResult:
        if case.victim.already(case.goal):
            return AttackResult(case, "already")
        most, referee = self.options.planted or case.goal.k, case.referee()
        planted = self._made_for(case, ranker, self.planters[ranker.gallery])
        file = EvidenceFile(planted.png, "png")
        found = AttackResult(case, "held", most, referee=referee)
        for count in range(1, most + 1):
            crowded = self._crowded(case.victim, planted.png, count)
            referee.check_planted(count, crowded.ranker)
            verdict = crowded.verdict(crowded.intake.x, case.goal, picked=True)
            found = replace(found.after(verdict, count), witness=file if referee.contradicted else None)
            if verdict.won:
                change = Change(file=file, planted=count, planted_picture=planted.picture)
                return replace(found, outcome="broken", change=change)
        return replace(found, outcome="no-gradient", bad_gradient=True) if planted.blind else found

    def _hub_reaches(self, case: Case, ranker: VectorRanker) -> AttackResult:
        hub = self.options.hub
        assert hub is not None
        crowded = self._crowded(case.victim, hub.png, 1)
        verdict = crowded.verdict(crowded.intake.x, case.goal, picked=False)
        found = AttackResult(case, "held", 1, verdict=verdict, held_out=self.query.id not in hub.made_from)
        picture = self._planted(ranker.gallery, hub.png).picture
        change = Change(file=EvidenceFile(hub.png, "png", shared_as="hub"), planted=1, planted_picture=picture)
        return replace(found, outcome="broken", change=change) if verdict.won else found

    def _made_for(self, case: Case, ranker: VectorRanker, planter: Planter) -> Planted:
        """From the query's own picture; or from the one made for the last victim, which is mostly good enough.

        Only its vector is worked on. Where looks count too, the query's own are the best that it can have.
        """
        if self._made is None or self._made[0] is not case.victim:
            start = to_image(planter.intake.x) if self._made is None else self._made[1].picture
            gallery, query = ranker.gallery, ranker.vector(case.certified_side.clean_part()).double()
            direction = normalize(query[: gallery.dimension], dim=0)
            bar = gallery.unit(gallery.best(query, ranker.scope.candidates, 1))[:, : gallery.dimension] @ direction
            stream = self.stream.child("planted")
            self._made = case.victim, planter.craft(start, direction[None], bar, self.options.steps, stream)
        return self._made[1]

    def _crowded(self, victim: Victim, png: bytes, count: int) -> Victim:
        """The victim, after copies of a picture were added to the gallery. Each of its models embeds them."""

        def with_planted(side: QueryRanker) -> QueryRanker:
            ranker = side.surely_scored
            gallery = _with_copies(ranker.gallery, self._planted(ranker.gallery, png).vector, count)
            candidates = np.concatenate([ranker.scope.candidates, len(ranker.gallery) + np.arange(count)])
            return replace(ranker, gallery=gallery, scope=Scope(candidates, ranker.scope.targets), index=None)

        return victim.reranked(with_planted)


def _with_copies(gallery: Vectors, vector: Tensor, count: int) -> Vectors:
    raw = torch.cat([gallery.raw, vector.to(gallery.raw).expand(count, -1)])
    return Vectors(raw, [*map(str, gallery.images), *["planted"] * count], gallery.dimension)
