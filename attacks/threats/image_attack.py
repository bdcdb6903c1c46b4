"""What the threats that change the query's picture share: each kind of access is tried on the same surface."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from torch import Tensor

from attacks import confirmation
from attacks.cost import Cost
from attacks.referee import Referee
from attacks.search.apgd import Descent
from attacks.search.budgets import Norm
from attacks.search.minimal import BudgetSearch, Proposer
from attacks.search.random_search import RandomSearch
from attacks.search.slopes import PROBES, Autograd, Differences, Loss, Slope
from attacks.searchers import EmbeddingSearcher
from attacks.threats.threat import (
    Access,
    AttackedQuery,
    AttackOptions,
    AttackResult,
    Case,
    Change,
    EvidenceFile,
    VictimProfile,
)
from attacks.victims import Verdict

_NO_GRADIENTS = "the retriever has no gradients; --attack minimal runs a gradient-free attack"
_ESTIMATED = "gradients were estimated from the retriever's answers"
_MASKED = "an attack without gradients beat the one with them, so this retriever's gradients mislead"
_CLEARLY_SMALLER = 0.9
_MASK_CHECK_STEPS = 4
_REQUESTS_KEPT_FOR_VERDICTS = 24


@dataclass(frozen=True)
class JudgedChange:
    verdict: Verdict
    size: float  # in the surface's norm
    change: Change

    @property
    def won(self) -> bool:
        return self.verdict.won


class Surface(ABC):
    """What the attacker changes: a point in [0, 1]^n near `origin`, from which the victim's input follows."""

    case: Case
    origin: Tensor
    norm: Norm
    rounds: bool = False  # small moves do not show in the loss, so it cannot tell a good one from a bad one
    lead: float = 0.0  # in score, by which a win should clear its rival, to replay under other rounding
    true_gradient: bool = True  # where it is not, a failure is no sign that the retriever masks its own
    searches: int = 1  # the most that a loss takes of the victim's, for one point
    note: str = ""  # how its gradient differs from the true one

    @property
    @abstractmethod
    def largest_budget(self) -> float: ...

    @abstractmethod
    def through(self, loss: Loss) -> Loss:
        """A loss of the victim's inputs, as one of points."""

    @abstractmethod
    def trial(self, point: Tensor, budget: float, referee: Referee) -> JudgedChange:
        """Makes of a point what would really be sent, and has that judged."""

    @abstractmethod
    def edges(self) -> list[float]:
        """The largest budgets that certificates cover."""

    @abstractmethod
    def explore(self, search: BudgetSearch[JudgedChange]) -> None:
        """Tries the budgets beyond the edges."""

    def in_unit(self, budget: float) -> float:
        return budget

    def below(self, size: float) -> float:
        """The largest budget that is at most this size."""
        return size

    def exhibit(self, change: Change) -> Change:
        """What is kept of a win."""
        return change


@dataclass
class _Meter:
    """Counts the requests of an attacker who does not hold the model."""

    spent: int = 0

    def counting(self, loss: Loss, copies: int) -> Loss:
        def counted(images: Tensor, step: int) -> Tensor:
            self.spent += len(images) * copies
            return loss(images, step)

        return counted


class ImageAttack:
    def __init__(self, surface: Surface, options: AttackOptions, query: AttackedQuery) -> None:
        self.surface, self.options, self.query = surface, options, query
        self.case, self.victim, self.goal = surface.case, surface.case.victim, surface.case.goal
        self.already = self.victim.already(self.goal)
        self.possible = self.victim.reads_image and self.victim.searcher.possible(self.goal)

    def results(self) -> list[AttackResult]:
        searcher = self.victim.searcher
        accesses = accesses_for(
            self.options, isinstance(searcher, EmbeddingSearcher), self.victim.intake.differentiable
        )
        found = [self._attempt(access) for access in accesses or (None,)]
        if accesses[:1] == ["white-box"] and self.victim.intake.differentiable and self.surface.true_gradient:
            beaten = any(_clearly_beats(other, found[0]) for other in found[1:])
            found[0] = replace(found[0], masked_gradients=beaten or found[0].masked_gradients)
        return found

    def _attempt(self, access: Access | None) -> AttackResult:
        if access is not None and self.possible:
            return _Attempt(self, access).run()
        named = AttackResult(self.case, "already", access=access or "white-box")
        if self.already:
            return named
        if not self.possible:
            return replace(named, outcome="held", largest_budget=self.surface.in_unit(self.surface.largest_budget))
        return replace(named, outcome="not-run", note=_NO_GRADIENTS)


def accesses_for(options: AttackOptions, has_scores: bool, differentiable: bool) -> list[Access]:
    accesses: list[Access] = []
    if has_scores and (differentiable or options.minimal):
        accesses.append("white-box")
    if options.ranks_only or (options.minimal and not has_scores):
        accesses.append("ranks")
    if options.transfer:
        accesses.append("transfer")
    return accesses


def _clearly_beats(black_box: AttackResult, white_box: AttackResult) -> bool:
    if black_box.outcome != "broken":
        return False
    return white_box.outcome != "broken" or _size(black_box) < _CLEARLY_SMALLER * _size(white_box)


def _size(result: AttackResult) -> float:
    assert result.size is not None
    return result.size


class _Attempt:
    """One attacker, with one kind of access."""

    def __init__(self, attack: ImageAttack, access: Access) -> None:
        self.attack, self.access = attack, access
        self.surface, self.options, self.victim = attack.surface, attack.options, attack.victim
        self.stream, self.referee, self.meter = attack.query.stream, attack.case.referee(), _Meter()
        self.holds_model = access == "white-box"
        self.exact = self.holds_model and self.victim.intake.differentiable
        self.witness: EvidenceFile | None = None
        self.likely: list[float] = []  # the sizes of unconfirmed wins
        self.search = BudgetSearch(self._proposer(), self.surface.origin, self._judge, self._may_go_on)

    def run(self) -> AttackResult:
        for edge in self.surface.edges():  # first, put the certificates themselves to the test
            self.search.wins_within(edge)
        if self.attack.already:
            return self._result(AttackResult(self.attack.case, "already"))
        self.surface.explore(self.search)
        blind = self.search.proposer.blind
        masked = self.exact and self.surface.true_gradient and self._beaten_without_gradients()
        best, last = self.search.best, self.search.last
        found = AttackResult(
            self.attack.case,
            "no-gradient" if blind else "held",
            self.surface.in_unit(self.search.largest),
            verdict=last.verdict if last else None,
            likely_size=min(self.likely, default=None),
            note=_MASKED if masked else self._note(),
            bad_gradient=blind,
            masked_gradients=masked,
        )
        if best is not None:
            change = self.surface.exhibit(best.change)
            found = replace(found, outcome="broken", change=change, verdict=best.verdict, size=best.size)
        return self._result(found)

    def _result(self, found: AttackResult) -> AttackResult:
        requests = None if self.exact else self.meter.spent
        return replace(found, referee=self.referee, witness=self.witness, access=self.access, requests=requests)

    def _proposer(self) -> Proposer:
        goal, surface = self.attack.goal, self.surface
        if self.access == "ranks":
            loss = surface.through(self.meter.counting(self.victim.rank_loss(goal), self.victim.copies))
            searching = self.options.requests - min(_REQUESTS_KEPT_FOR_VERDICTS, self.options.requests // 2 + 1)
            calls = searching // self.victim.copies
            return RandomSearch(
                loss, surface.origin, surface.norm, calls // surface.searches, self.stream.child("ranks")
            )
        if self.access == "transfer":
            assert self.attack.query.surrogate is not None
            descent = self._descent(Autograd(surface.through(self.attack.query.surrogate(self.victim, goal))), False)
            return replace(descent, stops_early=False)
        if self.exact:
            return self._descent(Autograd(self._score_loss()), self.victim.noisy or surface.rounds)
        return self._gradient_free()

    def _score_loss(self) -> Loss:
        loss = self.victim.score_loss(self.attack.goal)
        assert loss is not None
        return self.surface.through(self.meter.counting(loss, self.victim.copies))

    def _gradient_free(self) -> Descent:
        return self._descent(Differences(self._score_loss(), self.stream.child("probes")), noisy=True)

    def _descent(self, slope: Slope, noisy: bool) -> Descent:
        origin, norm = self.surface.origin, self.surface.norm
        return Descent(
            slope, origin, norm, self.options.steps, self.stream.child("start"), noisy, lead=self.surface.lead
        )

    def _judge(self, point: Tensor, budget: float) -> JudgedChange:
        self.meter.spent += 1
        before = len(self.referee.contradicted)
        trial = self.surface.trial(point, budget, self.referee)
        if len(self.referee.contradicted) > before and self.witness is None:
            self.witness = trial.change.file
        if trial.verdict.likely:
            self.likely.append(self.surface.in_unit(trial.size))
        return trial

    def _may_go_on(self) -> bool:
        return self.holds_model or self.meter.spent < self.options.requests

    def _beaten_without_gradients(self) -> bool:
        """Tries briefly without gradients. If that wins where they did not, it takes the search over."""
        search, best = self.search, self.search.best
        assert isinstance(search.proposer, Descent)
        suspicious = search.proposer.blind or (best is None and not search.proposer.moves_loss)
        thorough = self.options.minimal and self.surface.norm == "l2"
        worth_it = (suspicious and self.options.minimal) if self.victim.noisy else (suspicious or thorough)
        budget = search.largest if best is None else self.surface.below(_CLEARLY_SMALLER * best.size)
        if not worth_it or budget <= 0:
            return False
        search.proposer = replace(self._gradient_free(), steps=_MASK_CHECK_STEPS)
        if not search.wins_within(budget):
            return False
        search.change_proposer(self._gradient_free())
        self.surface.explore(search)
        return True

    def _note(self) -> str:
        if self.holds_model and not self.exact:
            return _ESTIMATED
        searcher = self.victim.searcher
        own = searcher.query.approximation if self.exact and isinstance(searcher, EmbeddingSearcher) else ""
        return "; ".join(note for note in (own, self.surface.note) if note)


def image_attack_cost(options: AttackOptions, victim: VictimProfile, failures: float, wins: float) -> Cost:
    """Of a search in which so many budgets fail and so many win. A descent that wins ends early."""
    noisy = victim.name != "plain"
    copies, total = options.draws if noisy else 1, Cost()
    until_won = min(options.steps, 3 + options.steps * (0.5 if noisy else 0.1))
    steps = failures * options.steps + wins * until_won
    for access in accesses_for(options, victim.has_scores, victim.differentiable):
        total += verdicts_cost(options, victim, failures, wins)
        if access == "ranks":
            total += victim.forwards(options.requests)
        elif access == "transfer":  # taken to cost what the plain retriever does
            total += Cost(plain_gradients=options.steps * (failures + wins))
        elif not victim.differentiable:
            total += victim.forwards(steps * copies * (2 * PROBES + 1))
        else:
            total += victim.gradients(steps * copies)
            if options.minimal and not noisy:
                total += victim.forwards(_MASK_CHECK_STEPS * (2 * PROBES + 1))
    return total


def verdicts_cost(options: AttackOptions, victim: VictimProfile, failures: float, wins: float) -> Cost:
    if victim.name == "plain":
        return victim.forwards(failures + wins)
    if victim.name == "served":
        return victim.forwards(victim.request_samples * (4 * failures + confirmation.FIRST_REQUESTS * wins))
    looks = confirmation.blocks(options.samples)
    close_calls = (failures + wins) * (0.3 if options.minimal else 0.1)  # they take every look
    return victim.forwards(confirmation.GLANCE * (failures + wins) + looks[0] * wins + sum(looks[1:]) * close_calls)
