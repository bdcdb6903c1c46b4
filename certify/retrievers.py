"""The retrievers that a certificate can be about, and when samples show that one has lost its target.

A run makes many checks for a contradiction, and one that fires says that a certificate is wrong. So each is held to a
level at which the whole run raises a false alarm less than once in a million.
"""

from abc import ABC, abstractmethod
from typing import Literal

import numpy as np
from scipy.special import ndtri

from certify.band import band
from certify.evidence import Observed, lower_share, upper_share
from certify.voting import Voting

RetrieverKind = Literal["mean", "majority", "served"]

FALSE_ALARM = 1e-6


class CertifiedRetriever(ABC):
    name: RetrieverKind

    @abstractmethod
    def seems_lost(self, observed: Observed, k: int, voting: Voting) -> bool:
        """The samples, with no allowance for error, deny what a certificate would promise."""

    def has_lost(self, observed: Observed, k: int, voting: Voting, level: float) -> bool:
        """They deny it beyond doubt: by chance, with probability at most `level` for each rival."""
        return self.seems_lost(observed, k, voting)

    def has_kept(self, observed: Observed, k: int, voting: Voting, level: float) -> bool:
        """They bear the promise out, at that level. It spares a longer check, and certifies nothing."""
        return not self.seems_lost(observed, k, voting)


class Mean(CertifiedRetriever):
    """Ranks the gallery by the exact mean of h over the noise, plus w."""

    name = "mean"

    def seems_lost(self, observed: Observed, k: int, voting: Voting) -> bool:
        evidence = observed.embeddings
        return evidence is not None and evidence.rivals.kth_smallest(evidence.mean_margins, k) <= 0

    def has_lost(self, observed: Observed, k: int, voting: Voting, level: float) -> bool:
        """K rivals are confirmed ahead: an upper bound on E s_j, the band's mirror image, is at most τ_j."""
        if (evidence := observed.embeddings) is None:
            return False
        rivals, b = evidence.rivals, band(evidence.n, level)
        suspects, confirmed = np.flatnonzero(evidence.mean_margins <= 0), rivals.tied
        for start in range(0, len(suspects), evidence.step):
            which = suspects[start : start + evidence.step]
            mirrored = -evidence.order_statistics(which, evidence.n + 1 - b.ranks)
            confirmed += int((-b.lower_mean(mirrored, 0) <= rivals.tau[which]).sum())
        return confirmed >= k

    def has_kept(self, observed: Observed, k: int, voting: Voting, level: float) -> bool:
        """By standard errors. A fault in the band must not dismiss the evidence against a bound that used it."""
        if (evidence := observed.embeddings) is None:
            return False
        doubt = -ndtri(level) * evidence.deviations / evidence.n**0.5
        return evidence.rivals.kth_smallest(evidence.mean_margins - doubt, k) > 0


class Majority(CertifiedRetriever):
    """Returns the items that are in the top K for more than half of the noise."""

    name: RetrieverKind = "majority"

    def seems_lost(self, observed: Observed, k: int, voting: Voting) -> bool:
        hits, copies, needed = self._tally(observed, k, voting)
        return hits <= needed * copies

    def has_lost(self, observed: Observed, k: int, voting: Voting, level: float) -> bool:
        hits, copies, needed = self._tally(observed, k, voting)
        return upper_share(hits, copies, level) < needed

    def has_kept(self, observed: Observed, k: int, voting: Voting, level: float) -> bool:
        hits, copies, needed = self._tally(observed, k, voting)
        return lower_share(hits, copies, level) > needed

    def _tally(self, observed: Observed, k: int, voting: Voting) -> tuple[int, int, float]:
        """How many copies kept the target, of how many, and the share that a certificate promises."""
        return observed.ranks.within(k), len(observed.ranks), 0.5


class Vote(Majority):
    """Takes a vote among fresh copies for each request; see `Voting`.

    Its certificate promises that a copy votes for the target with probability p* or more. Below that, the promise is
    void, though most requests may still return the target.
    """

    name = "served"

    def _tally(self, observed: Observed, k: int, voting: Voting) -> tuple[int, int, float]:
        ranks = observed.served_ranks
        return ranks.within(voting.counted_depth(k)), len(ranks), voting.needed_share(k)


class Exact(CertifiedRetriever):
    """Gives one picture one answer, so a single loss inside a certificate contradicts it."""

    name = "served"

    def seems_lost(self, observed: Observed, k: int, voting: Voting) -> bool:
        return not observed.served_ranks.within(voting.places(k) - voting.planted)


MEAN, MAJORITY, VOTE, EXACT = Mean(), Majority(), Vote(), Exact()
