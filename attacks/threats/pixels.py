"""The attacker sets the model's input itself, after the resize. That is what a radius speaks of."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from attacks.cost import Cost
from attacks.files import after_jpeg, as_npy
from attacks.referee import Certified, Referee
from attacks.search.budgets import distance, settle, widest
from attacks.search.minimal import BudgetSearch
from attacks.search.slopes import Loss
from attacks.searchers import CLEAR_LEAD
from attacks.threats.image_attack import ImageAttack, JudgedChange, Surface, image_attack_cost
from attacks.threats.threat import AttackOptions, AttackResult, Case, Change, EvidenceFile, Threat, VictimProfile
from attacks.victims import MeanVictim, Victim
from certify.retrievers import MEAN, SERVED, RetrieverKind
from cig_core.data.pixels import valid
from cig_core.data.preprocessing import to_image, to_tensor

_JUST_INSIDE = 0.999
_LIVE_OFFSET = "gradients treat the recomputed offset as a constant"
_NARROWING = 3.5  # budgets that fail in the search for the smallest change; about as many win


class Pixels(Threat):
    name = "pixels"
    tests_served_through_mean = True

    def cases(self, victim: Victim, k: int, certified: Certified | None) -> Iterator[Case]:
        eviction = self._eviction(victim, k)
        yield Case(victim, eviction, "l2", certified)
        if self.options.linf_budgets and not victim.noisy:
            yield Case(victim, eviction, "linf")
        if promotion := self._promotion(victim, k):
            yield Case(victim, promotion, "l2", aim="promote")
        if isinstance(victim, MeanVictim) and victim.recompute and self.options.minimal:
            yield Case(victim.with_live_offset(), eviction, "l2", aim="live-offset")

    def attack(self, case: Case) -> list[AttackResult]:
        return ImageAttack(InputSurface(case, self.options), self.options, self.query).results()

    @classmethod
    def cost(cls, options: AttackOptions, victim: VictimProfile) -> Cost:
        narrowing = _NARROWING if options.minimal else 0
        halvings = len(options.l2_budgets).bit_length()
        one_goal = image_attack_cost(options, victim, 0.5 * halvings + narrowing, 0.4 * halvings + narrowing)
        total = one_goal * victim.share_right + image_attack_cost(options, victim, victim.certificates, 0)
        if options.promoted is not None:
            total += one_goal
        if options.linf_budgets and victim.name == "plain":
            halvings, fixed = len(options.linf_budgets).bit_length(), replace(options, minimal=False)
            total += image_attack_cost(fixed, victim, 0.1 * halvings, 0.6 * halvings) * victim.share_right
        if options.minimal and victim.live_offset_steps:
            recomputations = (2 * narrowing + halvings) * (2 + options.steps / 10)
            total += (one_goal + victim.gradients(recomputations * victim.live_offset_steps)) * victim.share_right
        return total


class InputSurface(Surface):
    def __init__(self, case: Case, options: AttackOptions) -> None:
        self.case, self.options, self.origin = case, options, case.victim.intake.x
        self.norm = "linf" if case.unit == "linf" else "l2"
        self.budgets = options.linf_budgets if self.norm == "linf" else options.l2_budgets
        self.rounds = case.victim.intake.pixels == "8bit"
        self.lead = 0.0 if options.minimal else CLEAR_LEAD
        self.note = _LIVE_OFFSET if case.aim == "live-offset" else ""

    @property
    def largest_budget(self) -> float:
        return max(self.budgets)

    def through(self, loss: Loss) -> Loss:
        return loss

    def trial(self, point: Tensor, budget: float, referee: Referee) -> JudgedChange:
        image = settle(point, self.origin, budget, self.norm, self.case.victim.intake.pixels)
        change = Change(image, EvidenceFile(as_npy(image), "npy"))
        return JudgedChange(referee.judge(image), distance(image, self.origin, self.norm), change)

    def edges(self) -> list[float]:
        """One for each retriever that has a certificate. Where there is a mean, its attack tests the majority's."""
        radii = self._largest_radii()
        if self.case.victim.name == "served" and MEAN in radii:
            radii = {SERVED: radii.get(SERVED, 0.0)}
        return sorted({_JUST_INSIDE * radius for radius in radii.values() if radius > 0})

    def explore(self, search: BudgetSearch[JudgedChange]) -> None:
        proved = self._largest_radii().get(SERVED if self.case.victim.name == "served" else MEAN, 0.0)
        search.bisect([budget for budget in self.budgets if budget >= _JUST_INSIDE * proved])
        if self.options.minimal and self.norm == "l2":
            search.narrow(widest(self.origin, "l2"))

    def exhibit(self, change: Change) -> Change:
        if not self.options.minimal or self.norm == "linf":
            return change if self.options.keeps_inputs else Change(change.image)
        assert change.image is not None
        victim, goal = self.case.victim, self.case.goal
        jpeg = to_tensor(after_jpeg(to_image(change.image))).to(self.origin.device)
        survives_8bit, survives_jpeg = (victim.measure(each, goal).won for each in (valid(change.image, "8bit"), jpeg))
        return replace(change, survives_8bit=survives_8bit, survives_jpeg=survives_jpeg)

    def _largest_radii(self) -> dict[RetrieverKind, float]:
        radii: dict[RetrieverKind, float] = {}
        for promise in self.case.certified.promises if self.case.certified else ():
            radii[promise.retriever] = max(promise.radius, radii.get(promise.retriever, 0.0))
        return radii
