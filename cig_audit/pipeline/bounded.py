"""A student that is bounded outright. It searches its own exact copy of the vectors, and adds no noise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image
from torch import Tensor

from attacks.victims import AttackSetup, ExactVictim
from certify.deterministic import Proofs, Prover
from certify.evidence import Observed, Ranks, TargetProofs
from certify.methods import METHODS
from certify.noise import SharedStage, Stream
from certify.rankers import QueryRanker, VectorRanker, places
from certify.samples import CleanRanking, Samples
from cig_audit.pipeline.base import Answer, DefendedSearch, Parts, Pipeline, Question, Rankers, Result
from cig_core.errors import InputError
from reports.records import PipelineRecord


@dataclass(frozen=True, eq=False)
class BoundedSearch(DefendedSearch):
    ranker: VectorRanker
    prover: Prover

    def answer(self, upload: Image.Image, k: int, noise: Stream | None = None) -> Answer:
        guarded = k - self.parts.spec.retriever.keep
        rows = self.ranked(self.parts.models.smoothed_input(upload))[:k]
        return Answer(tuple(Result(row, guarded=place < guarded) for place, row in enumerate(rows)))

    def ranked(self, x: Tensor) -> list[int]:
        """By the very arithmetic whose rounding the proofs allow for."""
        candidates = self.ranker.scope.candidates
        scores = self._prover.scores(x[None], self.ranker.query.w)[0].cpu().numpy()[candidates]
        depth = min(self.ranker.depth, len(candidates))
        leaders = np.sort(np.argpartition(-scores, depth - 1)[:depth]) if depth else candidates
        return candidates[leaders[np.argsort(-scores[leaders], kind="stable")]].tolist()

    def proofs(self, x: Tensor) -> Proofs:
        return self._prover.at(x, self.ranker.query.w, self.ranker.scope.candidates)

    def searching(self, ranker: QueryRanker) -> "BoundedSearch":
        return replace(self, ranker=ranker.surely_scored)

    @property
    def _prover(self) -> Prover:
        """An attacker may have planted items in the ranker's gallery."""
        gallery = self.ranker.gallery
        return self.prover if gallery is self.prover.vectors else Prover(self.prover.student, gallery)

    def observe(self, x: Tensor, rankers: Rankers, shared: SharedStage | None, for_votes: bool) -> Samples:
        return _Evidence({scope: self.searching(ranker) for scope, ranker in rankers.items()}, x)

    def steps(self, upload: Image.Image, rows: Sequence[int], k: int, alpha: float) -> list[float]:
        known = [row for row in rows if row >= 0]
        proofs = self.proofs(self.parts.models.smoothed_input(upload))
        proved = dict(zip(known, proofs.steps_on_ladder(known, k - self.parts.spec.retriever.keep), strict=True))
        return [proved.get(row, 0.0) for row in rows]

    def victim(self, setup: AttackSetup) -> ExactVictim:
        def request(ranker: QueryRanker, x: Tensor, k: int) -> list[int]:
            return self.searching(ranker).ranked(x)[:k]

        return ExactVictim(self.intake(setup), self.ranker, self.ranker.scope.targets, request)


class _Evidence(Samples):
    """There is nothing to draw."""

    def __init__(self, search: Mapping[str, BoundedSearch], x: Tensor) -> None:
        self.x, self._search = x, search
        self._proofs = {
            scope: TargetProofs(each.proofs(x), each.ranker.scope.targets) for scope, each in search.items()
        }
        self.targets = {scope: min(each.targets, key=each.proofs.rank) for scope, each in self._proofs.items()}

    def draw_to(self, n: int) -> None:
        return

    def observed(self, scope: str, n: int) -> Observed:
        return Observed(proofs=self._proofs[scope])

    def observe(self, scope: str, ranker: QueryRanker, image: Tensor, purpose: str, count: int) -> Observed:
        ranked = self._search[scope].searching(ranker).ranked(image)
        of_targets = [places([ranked], row) for row in ranker.scope.targets]
        return Observed(listed=Ranks(np.min(of_targets, axis=0)))

    def ranking(self, scope: str) -> CleanRanking:
        own, target = self._proofs[scope], self.targets[scope]
        return CleanRanking(target, own.proofs.rank(target, own.targets), self._search[scope].ranked(self.x))


class Bounded(Pipeline):
    record = PipelineRecord(name="served", kind="bounded", words="the bounded student", takes_requests=True)

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.methods = (METHODS["deterministic"],)
        student, vectors = parts.models.student, parts.defended_vectors
        assert student is not None and vectors is not None
        if not parts.models.adds_text:
            raise InputError(
                "an mlp student stands in for the picture in --composer sum or image. To keep this retriever's results "
                "beside it, describe that model and the student in a file, and give --guard FILE --keep N"
            )
        if parts.models.copy_pixels != "float":
            raise InputError("the bound of an mlp student does not cover clipping or rounding; leave out --pixels")
        self._prover = Prover(student, vectors)

    def bind(self, question: Question, sigma: float, offset: Tensor | None = None) -> BoundedSearch:
        ranker = self.parts.defended_ranker(question, index=None).surely_scored
        return BoundedSearch(self.parts, ranker, self._prover)
