"""What a method is, what it is asked, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal

from certify.evidence import Observed
from certify.retrievers import CertifiedRetriever
from certify.rivals import Rivals
from certify.voting import Voting


@dataclass(frozen=True)
class Claim:
    """That the target stays in the top `k`. It may be wrong with probability `alpha`."""

    k: int
    alpha: float
    voting: Voting = field(default_factory=Voting)
    sigma: float = 1.0  # only a user's bound needs it: ours work in units of σ


@dataclass(frozen=True)
class RadiusBound:
    rho: float  # the radius: in units of σ, where there is noise
    margin: float | None  # the method's own margin against the K-th rival, estimated ...
    margin_lower: float | None  # ... and bounded from below
    retrieved: bool  # whether the samples, with no allowance for error, put the target in the top K
    steps: float | None = None  # of the upload, where they have a bound of their own


@dataclass(frozen=True)
class Method:
    name: str
    retriever: CertifiedRetriever  # the one that it certifies
    needs: Literal["embeddings", "ranks", "served_ranks", "proofs"]  # the member of Observed that `bound` is given
    bound: Callable[[Any, Claim], RadiusBound]  # a pure function
    summary: str  # one sentence for the report
    allows_for_planted: bool = False

    @property
    def needs_embeddings(self) -> bool:
        return self.needs == "embeddings"

    @property
    def covers_requests(self) -> bool:
        """Whether it certifies the retriever that `serve` runs, rather than an ideal one."""
        return self.retriever.name == "served"

    def __call__(self, observed: Observed, claim: Claim) -> RadiusBound:
        if observed.without_image is not None:
            return self._without_image(observed, *observed.without_image, claim)
        evidence = getattr(observed, self.needs)
        if evidence is None:  # some copy failed, so there is no mean
            return RadiusBound(0.0, margin=None, margin_lower=None, retrieved=False)
        return self.bound(evidence, claim)

    def _without_image(self, observed: Observed, of_mean: Rivals, of_vote: Rivals, claim: Claim) -> RadiusBound:
        """Every copy then ranks alike, and a hit cannot be lost."""
        if self.needs == "served_ranks" and observed.listed is not None and not observed.listed.within(claim.k):
            return RadiusBound(0.0, 0.0, 0.0, retrieved=False)  # the user's index misses it
        rivals = of_mean if self.needs_embeddings else of_vote
        depth = claim.k - claim.voting.planted if self.allows_for_planted else claim.k
        margin = rivals.kth_smallest(-rivals.tau, depth) if depth > 0 else 0.0
        return RadiusBound(inf if margin > 0 else 0.0, margin, margin, retrieved=margin > 0)
