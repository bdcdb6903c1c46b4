"""Judges every result on the true pipeline, and notices when one contradicts a certificate."""

from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, field, replace
from math import inf

from PIL import Image
from torch import Tensor

from attacks.budgets import distance
from attacks.noisy_victims import FIRST_LOOK, FIRST_SAMPLES, LEVEL
from attacks.objectives import Goal
from attacks.victims import Verdict, Victim
from certify.methods.method import Method
from certify.rankers import QueryRanker
from certify.retrievers import EXACT, FALSE_ALARM, MAJORITY, CertifiedRetriever
from certify.samples import Observe
from certify.voting import Voting

# For the certificates of one query, scope, σ, offset and K, whatever the threats. This is what bounds a run's checks.
MOST_CHECKS = 96


@dataclass(frozen=True)
class Promise:
    """What one certificate says."""

    method: Method
    radius: float
    upload_steps: float | None = None

    def covers(self, l2: float, steps: int | None = None) -> bool:
        """Steps are compared by themselves, so that a fault in the claim about the resize would show too."""
        if steps is not None and steps == self.upload_steps and self.method.retriever is EXACT:
            return steps > 0  # a bound on the student includes its own size, and smoothing's radius does not
        return l2 < self.radius or (steps is not None and steps < (self.upload_steps or 0))


@dataclass
class Certified:
    """The certificates of one query, scope, σ, offset and K, and their own retriever, target, e and w."""

    promises: Sequence[Promise]
    k: int
    voting: Voting
    observe: Observe
    n: int
    level: float  # of one check
    checks_left: int = MOST_CHECKS
    # One for each of the user's own bounds. They are kept apart, so that a wrong one cannot weaken the test of ours.
    users_bounds: Sequence["Certified"] = ()

    @staticmethod
    def level_for(groups: int, rivals: int) -> float:
        """`groups` is how many of these the whole run has."""
        return FALSE_ALARM / (groups * MOST_CHECKS * max(1, rivals))

    def dismisses(self, ranker: QueryRanker, image: Tensor, kinds: Set[CertifiedRetriever], voting: Voting) -> bool:
        """Most apparent losses are bad luck in the first look, which a quarter of the samples can show."""
        count = self.n // 4
        if count <= FIRST_SAMPLES:
            return False
        observed = self.observe(ranker, image, "dismiss", count)
        return all(kind.has_kept(observed, self.k, voting, LEVEL) for kind in kinds)


@dataclass
class Referee:
    """For one attack. An apparent loss inside a certified radius is dismissed, or checked on n fresh samples."""

    victim: Victim
    goal: Goal
    certified: Certified | None = None  # None where no certificate speaks of this victim and goal
    contradicted: set[str] = field(default_factory=set)  # methods
    unconfirmed: bool = False  # a loss inside a radius that n samples could neither confirm nor dismiss
    vote_breaking_radius: float | None = None

    def judge(
        self, image: Tensor, steps: int | None = None, upload: Image.Image | None = None, *, picked: bool = True
    ) -> Verdict:
        """Of an input that an attacker `picked`; the verdict on any other leans neither way. `steps` is the most by
        which a value of its `upload` was moved."""
        l2 = distance(image, self.victim.intake.x, "l2")
        if (certified := self.certified) is not None and self.victim.ranker.reads_image:
            covering = [each for each in certified.promises if each.covers(l2, steps)]
            self._check(self.victim.ranker, image, covering, certified.voting)
        verdict = self.victim.sent(upload).verdict(image, self.goal, picked=picked)
        if picked and l2 < (self.vote_breaking_radius or inf) and self._majority_lost(image):
            self.vote_breaking_radius = l2
        return verdict

    def check_planted(self, count: int, crowded: QueryRanker) -> None:
        """`crowded` searches a gallery with `count` planted items."""
        certified = self.certified
        if certified is not None and crowded.reads_image and count <= certified.voting.planted:
            covering = [each for each in certified.promises if each.radius and each.method.allows_for_planted]
            # The items now take their places themselves, so none is set aside for them.
            voting = replace(certified.voting, planted=0)
            self._check(crowded, self.victim.intake.x, covering, voting)

    def _check(self, ranker: QueryRanker, image: Tensor, covering: Collection[Promise], voting: Voting) -> None:
        certified = self.certified
        assert certified is not None
        kinds = {each.method.retriever for each in covering if each.method.name not in self.contradicted}
        if not kinds:
            return
        first = certified.observe(ranker, image, FIRST_LOOK, FIRST_SAMPLES)
        if not any(kind.seems_lost(first, certified.k, voting) for kind in kinds):
            return
        if certified.checks_left < len(kinds):
            self.unconfirmed = True
            return
        certified.checks_left -= len(kinds)
        if certified.dismisses(ranker, image, kinds, voting):
            return
        observed = certified.observe(ranker, image, "confirm", certified.n)
        for kind in kinds:
            if kind.has_lost(observed, certified.k, voting, certified.level):
                self.contradicted |= {each.method.name for each in covering if each.method.retriever is kind}
            elif kind.seems_lost(observed, certified.k, voting):
                self.unconfirmed = True

    def _majority_lost(self, image: Tensor) -> bool:
        """Confirmed as a win against the mean is, and on the same samples."""
        if (certified := self.certified) is None or not self.victim.sample_sizes:
            return False
        seen = certified.observe(self.victim.ranker, image, FIRST_LOOK, FIRST_SAMPLES)
        for count in self.victim.sample_sizes[:2]:  # it is only a side result, so it gets no long look
            if not MAJORITY.seems_lost(seen, certified.k, certified.voting):
                break
            seen = certified.observe(self.victim.ranker, image, f"win on {count}", count)
            if MAJORITY.has_lost(seen, certified.k, certified.voting, LEVEL / 2):
                return True
        return False
