"""The plain retriever keeps its first N results, and a defended one guards the other places.

Neither proof depends on what else is in the list, so the plain side may be anything, and may fail.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from PIL import Image
from torch import Tensor

from attacks.victims import AttackSetup, GuardedVictim, Request
from certify.noise import SharedStage, Stream
from certify.rankers import QueryRanker
from certify.samples import Samples
from cig_audit.pipeline.base import Answer, DefendedSearch, Parts, Pipeline, Question, Rankers, Result
from cig_audit.pipeline.plain import PlainSearch
from cig_core.errors import PictureError


@dataclass(frozen=True, eq=False)
class GuardedSearch(DefendedSearch):
    guard: DefendedSearch
    plain: PlainSearch

    def answer(self, upload: Image.Image, k: int, noise: Stream | None = None) -> Answer:
        plain = self.parts.start_plain(partial(self.plain.rows, upload, k))
        guard = self.guard.answer(upload, k, noise)
        try:
            listed = plain()
        except Exception as error:  # an attacker may aim at any failure of the plain side
            return replace(guard, plain_error=error)
        results = joined(guard.results, listed, self.parts.spec.retriever.keep, k)
        put_back = sum(result.guarded and result.row not in listed for result in results)
        return Answer(results, guard.copies, put_back, listed)

    def observe(self, x: Tensor, rankers: Rankers, shared: SharedStage | None, for_votes: bool) -> Samples:
        return self.guard.observe(x, rankers, shared, for_votes)

    def steps(self, upload: Image.Image, rows: Sequence[int], k: int, alpha: float) -> list[float] | None:
        return self.guard.steps(upload, rows, k, alpha)

    def victim(self, setup: AttackSetup) -> GuardedVictim:
        guard, keep = self.guard.victim(setup), self.parts.spec.retriever.keep
        plain = self.plain.victim(setup)
        return GuardedVictim(guard.intake, guard.ranker, guard.targets, guard, plain, keep, setup.upload, self._request)

    def _request(self, guard: QueryRanker, plain: QueryRanker, upload: Image.Image, k: int) -> Request:
        """The plain side is asked once, however often the request is sent."""
        try:
            listed = replace(self.plain, ranker=plain).rows(upload, k)
        except PictureError:  # the attacker has knocked it out
            listed = []

        def request(noise: Stream | None) -> list[int]:
            guards = replace(self.guard, ranker=guard).answer(upload, k, noise)
            return [result.row for result in joined(guards.results, listed, self.parts.spec.retriever.keep, k)]

        return request


def joined(guards: Sequence[Result], listed: Sequence[int], keep: int, k: int) -> tuple[Result, ...]:
    """The first `keep` of the plain list, every guarded item, and then the plain list's next results.

    They come in the plain order, and items that it lacks come last. If it is short, the guard's others fill up.
    """
    of_guard = {result.row: result for result in guards}
    guarded = [result.row for result in guards if result.guarded]
    chosen = list(dict.fromkeys([*listed[:keep], *guarded, *listed, *of_guard]))[:k]
    in_order = [row for row in listed if row in chosen] + [row for row in chosen if row not in listed]
    no_votes = None if any(result.votes is None for result in guards) else 0
    return tuple(replace(of_guard.get(row, Result(row, no_votes)), kept=row in listed[:keep]) for row in in_order)


class Guarded(Pipeline):
    def __init__(self, parts: Parts, guard: Pipeline) -> None:
        self.parts = parts
        self.guard = guard
        keep = parts.spec.retriever.keep
        words = f"the plain retriever, guarded by {guard.record.words}"
        self.record = guard.record.model_copy(update={"kind": "guarded", "words": words, "keeps": keep})
        # The guard's mean and majority answer no request here.
        self.methods = tuple(method for method in guard.methods if method.covers_requests)

    def bind(self, question: Question, sigma: float, offset: Tensor | None = None) -> GuardedSearch:
        guard = self.guard.bind(question, sigma, offset)
        return GuardedSearch(self.parts, guard.ranker, guard, PlainSearch.of(self.parts, question))
