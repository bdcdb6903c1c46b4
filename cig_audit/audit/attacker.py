"""Says which attacks a query gets: their goals, losses and judges."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from attacks.goals import Evict, Goal, Promote
from attacks.search import minimal
from attacks.search.budgets import Norm
from attacks.search.slopes import Loss
from attacks.smoothed import Referee, averaged_loss, fresh_judge
from certify.rivals import Rivals
from certify.samples import EmbeddingSamples, Scope, Twins
from certify.sampling.front import NoisyFront
from certify.sampling.offsets import OffsetSearch
from certify.search import ServiceSearch, places
from cig_audit.audit.campaign import Campaign, Case
from cig_audit.prepare.certifying import SHOWN, voting_of
from cig_core.retriever import BoundQuery, fixed_generators
from reports.records import RankingRecord

_ONLY_RANKS = "the service returns only ranked ids, so its smoothed form cannot be attacked"
_OFFSET_EVERY = 10  # steps between recomputations of a live offset
_LOOKED_AT = 32  # samples behind the results shown after an attack on the smoothed retriever


class Attacker:
    def __init__(self, campaign: Campaign) -> None:
        self.campaign, self.context, self.settings, self.x = campaign, campaign.context, campaign.settings, campaign.x
        self.certificates = self.context.settings.certificates
        self.ks = self.certificates.k if campaign.job.attacked else ()

    def plain(self, scope: str, query: BoundQuery, targets: list[Rivals], ranked_among: Scope) -> None:
        def g(images: Tensor) -> Tensor:
            return (
                query.embed(images, fixed_generators(len(images))) if query.h else torch.zeros_like(targets[0].w)[None]
            )

        def top(image: Tensor) -> Sequence[int]:
            return targets[0].gallery.best(g(image[None])[0] + targets[0].w, ranked_among.candidates, SHOWN).tolist()

        def attack(name: str, goal: Goal, k: int, norm: Norm, possible: bool) -> None:
            def judge(image: Tensor) -> bool:
                return goal.reached(g(image[None])[0])

            fields = {"scope": scope, "retriever": "plain", "goal": name, "k": k, "norm": norm}
            fields["conditional"] = query.conditional
            case = Case(fields, self.x, lambda images, _: goal.loss(g(images)), judge, top, judge(self.x))
            self.campaign.run(
                replace(case, possible=possible and query.h is not None, approximation=query.approximation)
            )

        for k in self.ks:
            evict = Evict(targets, k)
            attack("evict", evict, k, "l2", evict.possible)
            if self.settings.attack_linf:
                attack("evict", evict, k, "linf", evict.possible)
            if promote := self._promotion(targets[0], ranked_among, k):
                attack("promote", promote, k, "l2", promote.rivals.tied < k)

    def smoothed(
        self,
        clean: RankingRecord,
        samples: EmbeddingSamples,
        ranked_among: Scope,
        radii: dict[int, dict[str, float]],
        search: OffsetSearch,
    ) -> None:
        query, front, n, draws = samples.query, samples.front, self.certificates.n, self.settings.attack_draws
        rivals, stream = samples.rivals[clean.scope], self.campaign.stream.child(front.sigma)

        def top(at: Callable[[Tensor], NoisyFront], image: Tensor) -> Sequence[int]:
            g = at(image).sample(query, image, stream.child("shown"), range(_LOOKED_AT)).mean(dim=0)
            return rivals.gallery.best(g + rivals.w, ranked_among.candidates, SHOWN).tolist()

        def case(name: str, goal: Goal, k: int, possible: bool, at: Callable[[Tensor], NoisyFront]) -> Case:
            fields = clean.model_dump(include={"scope", "retriever", "sigma", "offset", "conditional"})
            loss = averaged_loss(query, front, goal, stream, draws)
            already = goal.reached(samples.vector - rivals.w)
            return Case(
                fields | {"goal": name, "k": k},
                samples.x,
                loss,
                fresh_judge(query, at, goal, n),
                partial(top, at),
                already,
                possible and query.h is not None,
                query.approximation,
            )

        def frozen(_: Tensor) -> NoisyFront:
            return front

        def live(image: Tensor) -> NoisyFront:
            return replace(front, offset=search.for_query(query, front, image))

        for k in self.ks:
            evict = Evict([rivals], k)
            referee = Referee(samples, clean.scope, voting_of(self.certificates), k, radii[k], n, self._checks())
            self.campaign.run(
                replace(case("evict", evict, k, evict.possible, frozen), judge=referee.judge, referee=referee)
            )
            if promote := self._promotion(rivals, ranked_among, k):
                self.campaign.run(case("promote", promote, k, promote.rivals.tied < k, frozen))
            if clean.offset == "query" and self.settings.attack == "minimal":
                adaptive = case("live-offset", evict, k, evict.possible, live)
                loss = _following(live, lambda at: averaged_loss(query, at, evict, stream, draws))  # noqa: B023
                note = "gradients treat the recomputed offset as a constant"
                self.campaign.run(replace(adaptive, loss=loss, approximation=note))

    def service(self, service: ServiceSearch, twins: Twins, targets: Sequence[int], clean: Sequence[int]) -> None:
        def rank(ranked: Sequence[int], items: Sequence[int]) -> int:
            return min(service.depth + 1, *(int(places([ranked], item, twins(item))[0]) for item in items))

        def ranked(image: Tensor) -> list[int]:
            return service(self.campaign.retriever.as_plain_input(image[None]))[0]

        def attack(name: str, items: Sequence[int], k: int) -> None:
            sign = -1 if name == "evict" else 1

            def won(found: Sequence[int]) -> bool:
                return (rank(found, items) > k) == (name == "evict")

            def loss(images: Tensor, _: int) -> Tensor:
                return images.new_tensor(
                    [sign * rank(found, items) for found in service(self.campaign.retriever.as_plain_input(images))]
                )

            fields = {"scope": "gallery", "retriever": "plain", "goal": name, "k": k}
            self.campaign.run(Case(fields, self.x, loss, lambda image: won(ranked(image)), ranked, won(clean)))

        for k in self.ks:
            attack("evict", targets, k)
            if self.context.promoted is not None:
                attack("promote", [self.context.promoted], k)
            for sigma in self.certificates.sigma:
                fields = {"scope": "gallery", "retriever": "smoothed", "k": k, "sigma": sigma, "offset": "none"}
                self.campaign.record(fields, outcome="not-run", note=_ONLY_RANKS)

    def _promotion(self, like: Rivals, ranked_among: Scope, k: int) -> Promote | None:
        item = self.context.promoted
        if item is None or item not in ranked_among.candidates:
            return None
        return Promote(Rivals(like.gallery, item, ranked_among.rivals_of(item, among_targets=True), like.w), k)

    def _checks(self) -> int:
        """The most contradiction checks that the run can make: three retrievers at every trial of every attack."""
        settings, scopes = self.certificates, self.campaign.job.query.scopes
        attacks = self.context.planned * len(scopes) * len(settings.sigma) * len(settings.offset) * len(settings.k)
        return 3 * attacks * (3 + len(self.context.settings.budgets) + minimal.MOST_TRIALS)


def _following(live: Callable[[Tensor], NoisyFront], loss_at: Callable[[NoisyFront], Loss]) -> Loss:
    """The loss under an offset that is recomputed from the attacked image, as a live service would."""
    known: list[tuple[int, Tensor, Loss]] = []  # the step and the image at which each offset was computed

    def loss(images: Tensor, step: int) -> Tensor:
        known[:] = [entry for entry in known if step - entry[0] < _OFFSET_EVERY]
        values = []
        for image in images:
            if len(known) < len(images):
                known.append((step, image.detach(), loss_at(live(image.detach()))))
            nearest = int(np.argmin([float((image.detach() - seen).norm()) for _, seen, _ in known]))
            values.append(known[nearest][2](image[None], step))
        return torch.cat(values)

    return loss
