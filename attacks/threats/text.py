"""The attacker, or a careless typist, edits the query's text. No certificate covers that."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, zip_longest

import torch
from torch import Tensor

from attacks import objectives
from attacks.objectives import CLEAR_LEAD, Goal
from attacks.threats.threat import AttackResult, Case, Change, Threat
from attacks.victims import Victim
from certify.rankers import QueryRanker, Texts
from cig_core.retriever import Staged

CANDIDATES = 48  # texts tried for each edit
_JUDGED = 2  # of those, the most that are put to the referee
_TOO_FEW_REQUESTS = "--attack-requests is too small for any text to be tried"
_NO_TEXT = "the query has no text"
_KEYBOARD = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
# Cyrillic letters, but for the digit and the capital that pass for an l.
_LOOK_ALIKES = dict(zip("acepsxyijoABCEHKMOPTXlI", "асерѕхуіјоАВСЕНКМОРТХ1l", strict=True))
_FILLERS = ("please", "the", "just", "really", "one", "some", "now", "thanks")  # they ask for nothing new


@dataclass(frozen=True)
class _Candidate:
    texts: Texts
    edits: tuple[str, ...] = ()


class Text(Threat):
    """A greedy search: of the texts one edit away, it goes on from the one that harms the target most."""

    name = "text"
    unit = "edits"

    def attack(self, case: Case) -> list[AttackResult]:
        if case.victim.already(case.goal):
            return [AttackResult(case, "already")]
        if not "".join(self.query.texts).strip():
            return [AttackResult(case, "not-run", note=_NO_TEXT)]
        scorer = _Scorer(case.victim, case.goal)
        current = _Candidate(self.query.texts)
        found = AttackResult(case, "held", self.options.edits)
        has_scores = case.victim.ranker.scored is not None
        most = CANDIDATES * self.options.edits if has_scores else self.options.requests // case.certified_side.copies
        for edits in range(1, self.options.edits + 1):
            candidates = islice(self._one_edit_from(current), min(CANDIDATES, most // self.options.edits))
            scored = scorer.best_first(candidates)
            if not has_scores:
                found = replace(found, access="ranks", requests=scorer.calls * case.certified_side.copies)
            if not scored:
                return [replace(found, outcome="not-run", largest_budget=0, note=_TOO_FEW_REQUESTS)]
            for place, (loss, candidate) in enumerate(scored[:_JUDGED]):
                if loss > 0 and place > 0:  # the best is judged whatever its loss, which may be noisy
                    break
                reworded = case.victim.reranked(partial(replace, texts=candidate.texts))
                verdict = reworded.verdict(reworded.intake.x, case.goal, picked=True)
                found = found.after(verdict, edits)
                if verdict.won:
                    words = ", then ".join(candidate.edits)
                    change = Change(text=" | ".join(candidate.texts), edits=edits, description=words)
                    return [replace(found, outcome="broken", change=change)]
            current = scored[0][1]
        return [found]

    def _one_edit_from(self, current: _Candidate) -> Iterator[_Candidate]:
        """In an order drawn by the seed, in which the kinds of edit take turns."""
        rng, turns = self.stream.child("text", current.texts).generator(), []
        for place, text in enumerate(current.texts):
            before, after = current.texts[:place], current.texts[place + 1 :]
            for kind, edit in _EDITS.items():
                edited = [each for each in dict.fromkeys(edit(text)) if each != text and each.strip()]
                order = rng.permutation(len(edited))
                turns.append([_Candidate((*before, edited[i], *after), (*current.edits, kind)) for i in order])
        return (each for each in chain.from_iterable(zip_longest(*turns)) if each is not None)


class _Scorer:
    """The attacker's loss for other words with the clean picture, always under the same noise."""

    def __init__(self, victim: Victim, goal: Goal) -> None:
        self.sides, self.goal, self.calls = victim.sides(goal), goal, 0
        self._features: dict[Victim, tuple[Tensor, Tensor]] = {}

    def best_first(self, candidates: Iterable[_Candidate]) -> list[tuple[float, _Candidate]]:
        """Without noise, one clear win is enough."""
        scored = []
        for each in candidates:
            scored.append((self.loss(each.texts), each))
            if scored[-1][0] < -CLEAR_LEAD and not self.sides[0][0].noisy:
                break
        return sorted(scored, key=lambda pair: pair[0])

    def loss(self, texts: Texts) -> float:
        self.calls += 1
        return float(objectives.together([self._loss_of(side, goal, texts) for side, goal in self.sides], self.goal))

    def _loss_of(self, side: Victim, goal: Goal, texts: Texts) -> Tensor:
        altered = side.reranked(lambda ranker: self._sharing_features(side, replace(ranker, texts=texts)))
        loss = altered.score_loss(goal) or altered.rank_loss(goal)
        return loss(side.intake.x[None], 0)

    def _sharing_features(self, side: Victim, ranker: QueryRanker) -> QueryRanker:
        """The image tower's output does not depend on the words, so it is computed for the first text alone."""
        if (scored := ranker.scored) is None or (h := scored.query.staged) is None:
            return ranker

        def remembered(images: Tensor) -> Tensor:
            if side not in self._features or not torch.equal(images, self._features[side][0]):
                self._features[side] = images, h.first(images)
            return self._features[side][1]

        query = replace(scored.query, h=Staged(remembered, h.rest))
        return replace(scored, bind=lambda _: query)


def slips(text: str) -> Iterator[str]:
    """A letter is left out, doubled, swapped with the next, or missed for the key beside it."""
    for i, letter in enumerate(text):
        if letter.isalpha():
            before, after = text[:i], text[i + 1 :]
            yield before + after
            yield before + 2 * letter + after
            if after[:1].isalpha():
                yield before + after[0] + letter + after[1:]
            yield from (before + key + after for key in _keys_beside(letter))


def _keys_beside(letter: str) -> str:
    for row in _KEYBOARD:
        if (place := row.find(letter.lower())) >= 0:
            keys = row[max(0, place - 1) : place] + row[place + 1 : place + 2]
            return keys.upper() if letter.isupper() else keys
    return ""


def _cases(text: str) -> Iterator[str]:
    for word in re.finditer(r"\w+", text):
        for changed in (word[0].upper(), word[0].capitalize(), word[0].lower()):
            yield text[: word.start()] + changed + text[word.end() :]


def _look_alikes(text: str) -> Iterator[str]:
    return (text[:i] + _LOOK_ALIKES[each] + text[i + 1 :] for i, each in enumerate(text) if each in _LOOK_ALIKES)


def _added_words(text: str) -> Iterator[str]:
    for filler in _FILLERS:
        yield from (f"{text[: word.start()]}{filler} {text[word.start() :]}" for word in re.finditer(r"\S+", text))
        yield f"{text} {filler}"


_EDITS = {
    "a typing slip": slips,
    "letter case": _cases,
    "a look-alike character": _look_alikes,
    "an added word": _added_words,
}
