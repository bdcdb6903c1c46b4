"""The attacker, or a careless typist, edits the query's text. No certificate covers that."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest

import torch
from torch import Tensor

from attacks.cost import Cost
from attacks.goals import Goal
from attacks.referee import Certified
from attacks.searchers import CLEAR_LEAD, EmbeddingSearcher, Texts
from attacks.threats.image_attack import verdicts_cost
from attacks.threats.text_edits import single_edits
from attacks.threats.threat import AttackOptions, AttackResult, Case, Change, Threat, VictimProfile
from attacks.victims import Victim
from cig_core.retriever import Staged

CANDIDATES = 48  # texts tried for each edit
_JUDGED = 2  # of those, the most that are put to the referee
_NO_TEXT = "the query has no text"


@dataclass(frozen=True)
class _Candidate:
    texts: Texts
    edits: tuple[str, ...] = ()


class Text(Threat):
    """A greedy search: of the texts one edit away, it goes on from the one that harms the target most."""

    name = "text"

    def cases(self, victim: Victim, k: int, certified: Certified | None) -> Iterator[Case]:
        yield Case(victim, self._eviction(victim, k), "edits")

    def attack(self, case: Case) -> list[AttackResult]:
        if case.victim.already(case.goal):
            return [AttackResult(case, "already")]
        if not "".join(self.query.texts).strip():
            return [AttackResult(case, "not-run", note=_NO_TEXT)]
        scorer, referee, current = _Scorer(case.victim, case.goal), case.referee(), _Candidate(self.query.texts)
        found = AttackResult(case, "held", self.options.edits)
        has_scores = isinstance(case.victim.searcher, EmbeddingSearcher)
        most = CANDIDATES * self.options.edits if has_scores else self.options.requests // case.victim.copies
        for edits in range(1, self.options.edits + 1):
            candidates = islice(self._one_edit_from(current), min(CANDIDATES, most // self.options.edits))
            scored = scorer.best_first(candidates)
            if not has_scores:
                found = replace(found, access="ranks", requests=scorer.calls * case.victim.copies)
            if not scored:
                return [replace(found, largest_budget=edits - 1)]
            for place, (loss, candidate) in enumerate(scored[:_JUDGED]):
                if loss > 0 and place > 0:  # the best is judged whatever its loss, which may be noisy
                    break
                verdict = referee.judge_altered(case.victim.searching(case.victim.searcher.with_texts(candidate.texts)))
                found = replace(found, verdict=verdict)
                if verdict.likely and found.likely_size is None:
                    found = replace(found, likely_size=edits)
                if verdict.won:
                    words = ", then ".join(candidate.edits)
                    change = Change(text=" | ".join(candidate.texts), edits=edits, description=words)
                    return [replace(found, outcome="broken", change=change)]
            current = scored[0][1]
        return [found]

    def _one_edit_from(self, current: _Candidate) -> Iterator[_Candidate]:
        """In an order drawn by the seed, in which the kinds of edit take turns."""
        rng, kinds = self.query.stream.child("text", current.texts).generator(), []
        for place, text in enumerate(current.texts):
            for edits in single_edits(text).values():
                shuffled = [edits[i] for i in rng.permutation(len(edits))]
                before, after = current.texts[:place], current.texts[place + 1 :]
                kinds.append([_Candidate((*before, e.text, *after), (*current.edits, e.kind)) for e in shuffled])
        return (each for each in chain.from_iterable(zip_longest(*kinds)) if each is not None)

    @classmethod
    def cost(cls, options: AttackOptions, victim: VictimProfile) -> Cost:
        rounds = victim.share_right * (1 + 0.7 * (options.edits - 1))
        copies = 1 if victim.name == "plain" else options.draws
        searches = copies * (1 if victim.shares_image_stage else CANDIDATES * rounds)
        verdicts = verdicts_cost(options, victim, rounds, 0.4 * victim.share_right)
        return Cost(text_bindings=0.6 * CANDIDATES * rounds) + victim.forwards(searches) + verdicts


class _Scorer:
    """The attacker's loss for other words with the clean picture, always under the same noise."""

    def __init__(self, victim: Victim, goal: Goal) -> None:
        self.victim, self.goal, self.calls = victim, goal, 0
        self._features: list[tuple[Tensor, Tensor]] = []

    def best_first(self, candidates: Iterable[_Candidate]) -> list[tuple[float, _Candidate]]:
        """Without noise, one clear win is enough."""
        scored = []
        for each in candidates:
            scored.append((self.loss(each.texts), each))
            if scored[-1][0] < -CLEAR_LEAD and not self.victim.noisy:
                break
        return sorted(scored, key=lambda pair: pair[0])

    def loss(self, texts: Texts) -> float:
        self.calls += 1
        searcher = self.victim.searcher.with_texts(texts)
        if isinstance(searcher, EmbeddingSearcher) and isinstance(h := searcher.query.h, Staged):
            searcher = replace(searcher, query=replace(searcher.query, h=Staged(self._once(h.first), h.rest)))
        altered = self.victim.searching(searcher)
        loss = altered.score_loss(self.goal) or altered.rank_loss(self.goal)
        return float(loss(self.victim.intake.x[None], 0)[0])

    def _once(self, first: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """The image tower's output does not depend on the words, so it is computed for the first text alone."""

        def remembered(images: Tensor) -> Tensor:
            if not self._features or not torch.equal(images, self._features[0][0]):
                self._features[:] = [(images, first(images))]
            return self._features[0][1]

        return remembered
