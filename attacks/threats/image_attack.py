"""The search for a changed picture that wins, once for each kind of access that the attacker is given.

A surface is what the attacker changes: the model's input itself, or the file before its resize.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from math import inf

from torch import Tensor

from attacks import objectives
from attacks.apgd import Autograd, Descent, Differences, Loss, Slope
from attacks.budgets import BudgetSearch, Norm, Proposer
from attacks.objectives import Goal
from attacks.random_search import RandomSearch
from attacks.referee import Promise, Referee
from attacks.threats.threat import Access, AttackResult, Case, Change, EvidenceFile, Threat
from attacks.users_attack import UsersAttack
from attacks.victims import Intake, Verdict, Victim
from certify.retrievers import MEAN, CertifiedRetriever

_NO_GRADIENTS = "the retriever has no gradients; --attack minimal runs a gradient-free attack"
_TOO_FEW_REQUESTS = "--attack-requests is too small for the search to send anything"
_ESTIMATED = "gradients were estimated from the retriever's answers"
_MASKED = "an attack without gradients beat the one with them, so this retriever's gradients mislead"
_GUARD_ONLY = "the plain retriever gives no gradients, so the attack followed the guard's alone"
_CLEARLY_SMALLER = 0.9
_MASK_CHECK_STEPS = 4
_REQUESTS_KEPT_FOR_VERDICTS = 24


@dataclass(frozen=True)
class JudgedChange:
    verdict: Verdict
    size: float  # in the surface's norm
    change: Change


class Surface(ABC):
    """A point in [0, 1]^n near `origin`, from which the victim's input follows."""

    case: Case
    origin: Tensor
    norm: Norm
    largest_budget: float
    rounds: bool = False  # small moves do not show in the loss, so it cannot tell a good one from a bad one
    lead: float = 0.0  # in score, by which a win should clear its rival, to replay under other rounding
    true_gradient: bool = True  # where it is not, a failure is no sign that the retriever masks its own
    searches: int = 1  # the most that a loss takes of the victim's, for one point
    note: str = ""  # how its gradient differs from the true one

    def through(self, loss: Loss, intake: Intake) -> Loss:
        """A loss of one side's inputs, as one of points."""
        return loss

    @abstractmethod
    def trial(self, point: Tensor, budget: float, referee: Referee) -> JudgedChange:
        """Makes of a point what would really be sent, and has that judged."""

    @abstractmethod
    def covered_by(self, promise: Promise) -> float:
        """The largest budget that lies inside a certificate."""

    @abstractmethod
    def explore(self, search: BudgetSearch) -> None:
        """Tries the budgets beyond the edges."""

    def edges(self) -> list[float]:
        """The largest budget that is proved of each retriever. Where there is a mean, its attack tests the others'."""
        retrievers = {promise.method.retriever for promise in self._promises()}
        if MEAN in retrievers and (own := self.case.certified_side.certified_as) is not MEAN:
            retrievers &= {own}
        return sorted({edge for edge in map(self._proved_of, retrievers) if edge > 0})

    def proved(self) -> float:
        """The largest budget that is proved of the victim itself."""
        return self._proved_of(self.case.certified_side.certified_as)

    def in_unit(self, budget: float) -> float:
        return budget

    def below(self, size: float) -> float:
        """The largest budget that is at most this size."""
        return size

    def exhibit(self, change: Change) -> Change:
        """What is kept of a win."""
        return change

    def _promises(self) -> Iterable[Promise]:
        return self.case.certified.promises if self.case.certified else ()

    def _proved_of(self, retriever: CertifiedRetriever | None) -> float:
        own = [promise for promise in self._promises() if promise.method.retriever is retriever]
        return max(map(self.covered_by, own), default=0.0)


def attack_image(surface: Surface, threat: Threat) -> list[AttackResult]:
    case, victim = surface.case, surface.case.victim
    already, accesses = victim.already(case.goal), _accesses(threat, case)
    proved_side, its_goal = victim.sides(case.goal)[0]
    possible = objectives.possible(proved_side.ranker, its_goal)
    if accesses and possible:
        first, *others = (_Attempt(surface, threat, each) for each in accesses)
        found, *of_others = (each.run(already) for each in (first, *others))
        beaten = any(each.search.smallest < _CLEARLY_SMALLER * first.search.smallest for each in others)
        if beaten and not already and first.has_gradients and surface.true_gradient:
            found = replace(found, masked_gradients=True)
        return [found, *of_others, *first.inside_users_bounds()]
    if already:
        untried = AttackResult(case, "already")
    elif not possible:
        untried = AttackResult(case, "held", surface.in_unit(surface.largest_budget))
    else:
        untried = AttackResult(case, "not-run", note=_NO_GRADIENTS)
    return [replace(untried, access=access) for access in accesses] or [untried]


def _accesses(threat: Threat, case: Case) -> list[Access]:
    victim = case.victim
    options = threat.options
    has_scores = victim.ranker.scored is not None
    if case.users_attack is not None:
        return ["white-box" if has_scores else "ranks"]
    accesses: list[Access] = []
    if has_scores and (victim.intake.differentiable or options.minimal):
        accesses.append("white-box")
    if options.ranks_only or (options.minimal and not has_scores):
        accesses.append("ranks")
    if threat.surrogate is not None:
        accesses.append("transfer")
    return accesses


class _Attempt:
    """One attacker, with one kind of access."""

    def __init__(self, surface: Surface, threat: Threat, access: Access) -> None:
        self.surface = surface
        self.threat = threat
        self.options = threat.options
        self.access = access
        self.victim, self.goal = surface.case.victim, surface.case.goal
        self.sides = self.victim.sides(self.goal)
        self.referee = surface.case.referee()
        self.holds_model = access == "white-box"
        self.has_gradients = self.holds_model and self.victim.intake.differentiable
        self.requests_sent = 0
        self.witness: EvidenceFile | None = None
        self.so_far = AttackResult(surface.case, "held")
        self.best: JudgedChange | None = None  # the smallest that won
        self.loss = self._loss_of_points()
        self.search = BudgetSearch(self._proposer(), surface.origin, self._judge, self._may_go_on)

    def run(self, already: bool) -> AttackResult:
        for edge in self.surface.edges():  # first, put the certificates themselves to the test
            self.search.wins_within(edge)
        found = AttackResult(self.surface.case, "already") if already else self._smallest_win()
        requests = None if self.has_gradients else self.requests_sent
        return replace(found, referee=self.referee, witness=self.witness, access=self.access, requests=requests)

    def inside_users_bounds(self) -> Iterator[AttackResult]:
        """After `run`: a win inside each bound of the user's that claims more than ours, if one can be confirmed."""
        surface, case = self.surface, self.surface.case
        if case.certified is None or case.unit != "l2" or self.victim.certified_as is not MEAN:
            return
        for bound in case.certified.users_bounds:
            (promise,) = bound.promises
            if (edge := surface.covered_by(promise)) <= surface.proved():
                continue
            referee = Referee(self.victim, self.goal, bound)
            for point in chain(self.search.best_within(edge), self.search.proposer.proposals(edge)):
                trial = surface.trial(point, edge, referee)
                if referee.contradicted:
                    words = f"ℓ2 = {trial.size:.4g}, inside the radius of {promise.radius:.4g} that your bound gave"
                    won = AttackResult(case, "broken", edge, replace(trial.change, description=words))
                    yield replace(won, verdict=trial.verdict, access=self.access, contradicts_bound=promise.method.name)
                    break

    def _smallest_win(self) -> AttackResult:
        self.surface.explore(self.search)
        proposer = self.search.proposer
        blind = proposer.blind
        masked = self.has_gradients and self.surface.true_gradient and self._beaten_without_gradients()
        best = self.best
        if best is None and isinstance(proposer, UsersAttack) and proposer.overspent:
            return AttackResult(self.surface.case, "not-run", note=f"{proposer.function.name} exceeded its budget")
        if best is None and self.access == "ranks" and self._searches_allowed() == 0:
            return AttackResult(self.surface.case, "not-run", note=_TOO_FEW_REQUESTS)
        found = replace(
            self.so_far,
            outcome="no-gradient" if blind else "held",
            largest_budget=self.surface.in_unit(self.search.largest),
            note=_MASKED if masked else self._note(),
            bad_gradient=blind,
            masked_gradients=masked,
        )
        if best is None:
            return found
        change = self.surface.exhibit(best.change)
        return replace(found, outcome="broken", change=change, verdict=best.verdict)

    def _proposer(self) -> Proposer:
        surface, stream = self.surface, self.threat.stream
        if (function := surface.case.users_attack) is not None:
            return UsersAttack(function, self.loss, surface.origin, surface.norm, stream.child("users"))
        if self.access == "ranks":
            calls = self._searches_allowed()
            return RandomSearch(self.loss, surface.origin, surface.norm, calls, stream.child("ranks"))
        if self.access == "transfer":
            return replace(self._descent(Autograd(self.loss), noisy=False), stops_early=False)
        if self.has_gradients:
            return self._descent(Autograd(self.loss), noisy=surface.case.certified_side.noisy or surface.rounds)
        return self._gradient_free()

    def _searches_allowed(self) -> int:
        for_verdicts = min(_REQUESTS_KEPT_FOR_VERDICTS, self.options.requests // 2 + 1)
        requests_for_a_point = self.surface.case.certified_side.copies * self.surface.searches
        return (self.options.requests - for_verdicts) // requests_for_a_point

    def _gradient_free(self) -> Descent:
        return self._descent(Differences(self.loss, self.threat.stream.child("probes")), noisy=True)

    def _descent(self, slope: Slope, noisy: bool) -> Descent:
        surface, stream = self.surface, self.threat.stream.child("start")
        return Descent(slope, surface.origin, surface.norm, self.options.steps, stream, noisy, lead=surface.lead)

    def _loss_of_points(self) -> Loss:
        """Over all the sides that have one."""
        found = ((self._loss_of_inputs(side, goal), side.intake) for side, goal in self.sides)
        losses = [self.surface.through(loss, intake) for loss, intake in found if loss is not None]
        return lambda points, step: objectives.together([loss(points, step) for loss in losses], self.goal)

    def _loss_of_inputs(self, side: Victim, goal: Goal) -> Loss | None:
        if self.access == "transfer":
            assert self.threat.surrogate is not None
            return self.threat.surrogate(side, goal)
        if self.access == "ranks":
            return self._counted(side, side.rank_loss(goal))
        loss = side.score_loss(goal) if side.intake.differentiable or not self.has_gradients else None
        return loss and self._counted(side, loss)

    def _counted(self, side: Victim, loss: Loss) -> Loss:
        """One request reaches all the sides, so only the first is counted."""

        def counted(images: Tensor, step: int) -> Tensor:
            self.requests_sent += len(images) * side.copies
            return loss(images, step)

        return counted if side is self.surface.case.certified_side else loss

    def _judge(self, point: Tensor, budget: float) -> float:
        self.requests_sent += 1
        trial = self.surface.trial(point, budget, self.referee)
        if self.referee.contradicted and self.witness is None:
            self.witness = trial.change.file
        self.so_far = self.so_far.after(trial.verdict, self.surface.in_unit(trial.size))
        if trial.verdict.won and trial.size < self.search.smallest:
            self.best = trial
        return trial.size if trial.verdict.won else inf

    def _may_go_on(self) -> bool:
        return self.holds_model or self.requests_sent < self.options.requests

    def _beaten_without_gradients(self) -> bool:
        """Tries briefly without gradients. If that wins where they did not, it takes the search over."""
        search, best = self.search, self.best
        budget = search.largest if best is None else self.surface.below(_CLEARLY_SMALLER * best.size)
        if budget <= 0 or not self._gradients_in_doubt():
            return False
        search.proposer = replace(self._gradient_free(), steps=_MASK_CHECK_STEPS)
        if not search.wins_within(budget):
            return False
        search.change_proposer(self._gradient_free())
        self.surface.explore(search)
        return True

    def _gradients_in_doubt(self) -> bool:
        """The check costs a noisy victim many samples, so there only the search for the smallest change makes it."""
        descent = self.search.proposer
        if not isinstance(descent, Descent):  # a user's attack is recorded with what it found itself
            return False
        stalled = descent.blind or (self.best is None and not descent.moves_loss)
        if self.surface.case.certified_side.noisy:
            return stalled and self.options.minimal
        return stalled or (self.options.minimal and self.surface.norm == "l2")

    def _note(self) -> str:
        if not self.holds_model or self.surface.case.users_attack:
            return self.surface.note
        if not self.has_gradients:
            return _ESTIMATED
        notes = []
        for side, _ in self.sides:
            if side.ranker.scored and side.intake.differentiable:
                notes.append(side.ranker.scored.query.approximation)
            else:
                notes.append(_GUARD_ONLY)
        return "; ".join(note for note in (*notes, self.surface.note) if note)
