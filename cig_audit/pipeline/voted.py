"""Each request takes a vote among fresh noisy copies. The same samples certify their mean and their majority too."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

from PIL import Image
from torch import Tensor

from attacks.noisy_victims import VotingVictim
from attacks.victims import AttackSetup
from certify.certificate import Certificate
from certify.evidence import Ranks
from certify.methods import METHODS
from certify.methods.method import Claim
from certify.methods.votes import served_bound
from certify.noise import NoisyFront, SharedStage, Stream
from certify.rankers import QueryRanker, places
from certify.samples import EmbeddingSamples, RankSamples, Samples
from certify.voting import Copies, Voting
from cig_audit.pipeline.base import Answer, DefendedSearch, Parts, Pipeline, Question, Rankers, Result, voting_of
from cig_core.errors import InputError
from reports.records import PipelineRecord

PROOF_SAMPLES = 256  # behind one request's proof
SMOOTHED = PipelineRecord(name="smoothed", kind="mean", words="the mean over noisy copies", sampled=True)


@dataclass(frozen=True, eq=False)
class VotedSearch(DefendedSearch):
    front: NoisyFront
    voting: Voting

    def answer(self, upload: Image.Image, k: int, noise: Stream | None = None) -> Answer:
        return self._answer(self.parts.models.smoothed_input(upload), k, noise)

    def _answer(self, x: Tensor, k: int, noise: Stream | None) -> Answer:
        copies, models = Copies(self.front, x, noise or Stream.unpredictable()), self.parts.models
        with models.turn_of(models.smoothed):
            tally = self.voting.poll(partial(copies.lists, self.ranker), k)
        copies.require_an_answer()
        results = [Result(row, votes, guarded=row in tally.held) for row, votes in tally.votes.items()]
        return Answer(tuple(results[:k]), tally.copies)

    def observe(self, x: Tensor, rankers: Rankers, shared: SharedStage | None, for_votes: bool) -> Samples:
        if scored := {scope: ranker.scored for scope, ranker in rankers.items() if ranker.scored}:
            return EmbeddingSamples(scored, self.front, x, shared, for_votes)
        return RankSamples(self.ranker, self.front, x)

    def steps(self, upload: Image.Image, rows: Sequence[int], k: int, alpha: float) -> list[float] | None:
        """On copies of its own, which chose no row. Each row gets α/K, so all the proofs hold together."""
        models = self.parts.models
        if not (models.covers_resize(upload) and self._searches_one_state()):
            return None
        x = models.smoothed_input(upload)
        with models.turn_of(models.smoothed):
            lists = Copies(self.front, x, Stream.unpredictable()).lists(self.ranker, range(PROOF_SAMPLES))
        claim = Claim(k, alpha / k, replace(self.voting, planted=0))

        def radius(row: int, twins: bool) -> float:
            ranks = Ranks(places(lists, row, self.ranker.twins(row) if twins else ()))
            return Certificate.of(served_bound(ranks, claim), self.front.sigma).radius

        # Twins can only lower a radius, and finding them takes a pass over the gallery.
        radii = [row >= 0 and radius(row, twins=False) and radius(row, twins=True) for row in rows]
        return [_hundredths_below(255 * each / x.numel() ** 0.5) for each in radii]

    def _searches_one_state(self) -> bool:
        """A service or a database may change its gallery between two searches."""
        scored = self.ranker.scored
        return scored is not None and (scored.index is None or not self.parts.catalogue.in_database)

    def victim(self, setup: AttackSetup) -> VotingVictim:
        def request(ranker: QueryRanker, x: Tensor, k: int, noise: Stream | None) -> list[int]:
            return replace(self, ranker=ranker)._answer(x, k, noise).rows

        return VotingVictim(self.intake(setup), self.ranker, self.ranker.scope.targets, self.front, setup, request)


class Voted(Pipeline):
    record = PipelineRecord(
        name="served", kind="voted", words="the vote among noisy copies", sampled=True, votes=True, takes_requests=True
    )

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self._answered: deque[Tensor] = deque(maxlen=1)  # all its requests share it
        if parts.spec.smoothing.planted and (parts.defended_index is not None or parts.defended_vectors is None):
            raise InputError(
                "--planted holds only under our own exact search, not for an approximate index or a service"
            )
        usable = ("ranks", "served_ranks", *(() if parts.defended_vectors is None else ("embeddings",)))
        self.methods = tuple(method for method in METHODS.values() if method.needs in usable)

    def bind(self, question: Question, sigma: float, offset: Tensor | None = None) -> VotedSearch:
        parts = self.parts
        front = replace(parts.models.front(sigma, parts.seed), offset=offset, answered=self._answered)
        return VotedSearch(parts, parts.defended_ranker(question, parts.defended_index), front, voting_of(parts.spec))


def _hundredths_below(steps: float) -> float:
    """A radius is an open ball, and a request's proof speaks of a closed one."""
    return max(0, ceil(100 * min(steps, 255)) - 1) / 100
