"""The attacker adds pictures to the gallery, as a seller on a marketplace can."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from attacks.confirmation import GLANCE
from attacks.cost import Cost
from attacks.goals import promote
from attacks.planting import Planted
from attacks.referee import Certified, Observe
from attacks.searchers import EmbeddingSearcher
from attacks.threats.image_attack import verdicts_cost
from attacks.threats.threat import (
    AttackedQuery,
    AttackOptions,
    AttackResult,
    Case,
    Change,
    EvidenceFile,
    Threat,
    VictimProfile,
)
from attacks.victims import NoisyVictim, Victim
from certify.evidence import Evidence
from certify.observed import Observed
from certify.rivals import Vectors
from certify.samples import Scope
from cig_core.data.preprocessing import to_image
from cig_core.retriever import unit

_CLOSED = "the service keeps its gallery to itself, so nothing can be planted in it"
_NO_GRADIENTS = "the retriever has no gradients, so the query's own picture was planted as it is"
_EXACT = "the planted pictures were ranked by exact search, and not added to your index"


class PlantedPictures(Threat):
    """Two aims. evict: copies of a picture made for this query push its target out. hub: the run's one picture, made
    for many queries, reaches this one's top K."""

    name = "gallery"
    plants = True

    def __init__(self, options: AttackOptions, query: AttackedQuery) -> None:
        super().__init__(options, query)
        self._made: tuple[Victim, Planted] | None = None
        self._hub: Planted | None = None

    def cases(self, victim: Victim, k: int, certified: Certified | None) -> Iterator[Case]:
        yield Case(victim, self._eviction(victim, k), "planted", certified)
        if self.query.hub is not None and isinstance(victim.searcher, EmbeddingSearcher):
            yield Case(victim, promote(len(victim.searcher.gallery), k), "planted", aim="hub")

    def attack(self, case: Case) -> list[AttackResult]:
        if not isinstance(searcher := case.victim.searcher, EmbeddingSearcher) or self.query.planter is None:
            return [AttackResult(case, "not-run", note=_CLOSED)]
        found = self._hub_reaches(case, searcher) if case.aim == "hub" else self._evict(case, searcher)
        blind = not self.query.planter.intake.differentiable
        note = _NO_GRADIENTS if blind else _EXACT if searcher.index is not None else ""
        if blind and found.outcome == "held":
            found = replace(found, outcome="no-gradient", bad_gradient=True)
        return [found if found.outcome == "already" else replace(found, note=note)]

    def _evict(self, case: Case, searcher: EmbeddingSearcher) -> AttackResult:
        if case.victim.already(case.goal):
            return AttackResult(case, "already")
        most, referee = self.options.planted or case.goal.k, case.referee()
        planted = self._made_for(case.victim, searcher)
        gallery, file = _with_copies(searcher.gallery, planted.vector, most), EvidenceFile(planted.png, "png")
        found = AttackResult(case, "held", most, referee=referee)
        for count in range(1, most + 1):
            crowded = _showing(searcher, gallery, count)
            if case.certified is not None and isinstance(case.victim, NoisyVictim) and case.victim.reads_image:
                referee.check_planted(count, _observing(case.victim, crowded, case.certified.target))
            verdict = referee.judge_altered(case.victim.searching(crowded))
            found = replace(found, verdict=verdict, witness=file if referee.contradicted else None)
            if verdict.likely and found.likely_size is None:
                found = replace(found, likely_size=count)
            if verdict.won:
                change = Change(file=file, planted=count, planted_picture=planted.picture)
                return replace(found, outcome="broken", change=change)
        return replace(found, outcome="no-gradient", bad_gradient=True) if planted.blind else found

    def _hub_reaches(self, case: Case, searcher: EmbeddingSearcher) -> AttackResult:
        hub, planter = self.query.hub, self.query.planter
        assert hub is not None and planter is not None
        planted = self._hub = self._hub or planter.planted(hub.png)
        crowded = case.victim.searching(_showing(searcher, _with_copies(searcher.gallery, planted.vector, 1), 1))
        verdict = crowded.measure(crowded.intake.x, case.goal)
        found = AttackResult(case, "held", 1, verdict=verdict, held_out=self.query.id not in hub.made_from)
        change = Change(file=EvidenceFile(hub.png, "png", shared_as="hub"), planted=1, planted_picture=planted.picture)
        return replace(found, outcome="broken", change=change) if verdict.won else found

    def _made_for(self, victim: Victim, searcher: EmbeddingSearcher) -> Planted:
        """From the query's own picture; or from the one made for the last victim, which is mostly good enough."""
        planter = self.query.planter
        assert planter is not None
        if self._made is None or self._made[0] is not victim:
            start = to_image(planter.intake.x) if self._made is None else self._made[1].picture
            direction = unit(searcher.vector(victim.clean_part()).double())
            best = searcher.gallery.best(direction, searcher.scope.candidates, 1)
            bar = searcher.gallery.unit(best) @ direction
            stream = self.query.stream.child("planted")
            self._made = victim, planter.craft(start, direction[None], bar, self.options.steps, stream)
        return self._made[1]

    @classmethod
    def cost(cls, options: AttackOptions, victim: VictimProfile) -> Cost:
        if not victim.has_scores:
            return Cost()
        crafting = Cost(plain_forwards=1, plain_gradients=0.2 * options.steps if victim.name == "plain" else 1)
        hub = victim.forwards({"plain": 1, "smoothed": GLANCE, "served": 2 * victim.request_samples}[victim.name])
        counts = options.planted or victim.k
        return (crafting + verdicts_cost(options, victim, counts - 1, 1)) * victim.share_right + hub


def _with_copies(gallery: Vectors, vector: Tensor, count: int) -> Vectors:
    raw = torch.cat([gallery.raw, vector.to(gallery.raw).expand(count, -1)])
    return Vectors(raw, [*map(str, gallery.images), *["planted"] * count])


def _showing(searcher: EmbeddingSearcher, gallery: Vectors, count: int) -> EmbeddingSearcher:
    """`gallery` is the searcher's own with planted rows after it, of which the first `count` take part."""
    candidates = np.concatenate([searcher.scope.candidates, len(searcher.gallery) + np.arange(count)])
    return replace(searcher, gallery=gallery, scope=Scope(candidates, searcher.scope.targets), index=None)


def _observing(victim: NoisyVictim, crowded: EmbeddingSearcher, target: int) -> Observe:
    def observe(image: Tensor, purpose: str, count: int) -> Observed:
        h = victim.front.sample(crowded.query, image, victim.front.stream(image, purpose), range(count))
        return Observed(Evidence(h, crowded.rivals(target), crowded.rivals(target, among_targets=True)))

    return observe
