"""The attacker sets the model's input itself, after the resize. That is what a radius speaks of."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from attacks.budgets import BudgetSearch, distance, settle, widest
from attacks.canvas import after_jpeg, as_npy
from attacks.objectives import CLEAR_LEAD
from attacks.referee import Promise, Referee
from attacks.threats.image_attack import JudgedChange, Surface, attack_image
from attacks.threats.threat import AttackOptions, AttackResult, Case, Change, EvidenceFile, Threat
from cig_core.data.preprocessing import to_image, to_tensor, valid

_JUST_INSIDE = 0.999
_LIVE_OFFSET = "gradients treat the recomputed offset as a constant"


class Pixels(Threat):
    name = "pixels"
    unit = "l2"
    tests_served_through_mean = True

    def cases(self, eviction: Case) -> Iterator[Case]:
        victim = eviction.victim
        if not victim.one_input:  # only an upload reaches both of its models
            return
        ours = list(self._with_promotion(eviction))
        if self.options.linf_budgets and not victim.noisy:
            ours.insert(1, replace(eviction, unit="linf"))
        if self.options.minimal and (live := victim.with_live_offset()):
            ours.append(Case(live, eviction.goal, "l2", aim="live-offset"))
        for case in ours:
            yield case
            yield from (replace(case, variant=each.name, users_attack=each) for each in self.options.users_attacks)

    def attack(self, case: Case) -> list[AttackResult]:
        return attack_image(InputSurface(case, self.options), self)


class InputSurface(Surface):
    def __init__(self, case: Case, options: AttackOptions) -> None:
        self.case = case
        self.options = options
        self.origin = case.victim.intake.x
        self.norm = "linf" if case.unit == "linf" else "l2"
        self.budgets = options.linf_budgets if self.norm == "linf" else options.l2_budgets
        self.largest_budget = max(self.budgets)
        self.rounds = case.victim.intake.pixels == "8bit"
        self.lead = 0.0 if options.minimal else CLEAR_LEAD
        self.note = _LIVE_OFFSET if case.aim == "live-offset" else ""

    def trial(self, point: Tensor, budget: float, referee: Referee) -> JudgedChange:
        image = settle(point, self.origin, budget, self.norm, self.case.victim.intake.pixels)
        change = Change(image, EvidenceFile(as_npy(image), "npy"))
        return JudgedChange(referee.judge(image), distance(image, self.origin, self.norm), change)

    def covered_by(self, promise: Promise) -> float:
        return _JUST_INSIDE * promise.radius if self.norm == "l2" else 0.0

    def explore(self, search: BudgetSearch) -> None:
        search.bisect([budget for budget in self.budgets if budget >= self.proved()])
        if self.options.minimal and self.norm == "l2":
            search.narrow(widest(self.origin, "l2"))

    def exhibit(self, change: Change) -> Change:
        if not self.options.minimal or self.norm == "linf":
            return change if self.options.keeps_inputs else Change(change.image)
        assert change.image is not None
        victim, goal = self.case.victim, self.case.goal
        jpeg = to_tensor(after_jpeg(to_image(change.image))).to(self.origin.device)
        survives_8bit = victim.verdict(valid(change.image, "8bit"), goal, picked=False).won
        survives_jpeg = victim.verdict(jpeg, goal, picked=False).won
        return replace(change, survives_8bit=survives_8bit, survives_jpeg=survives_jpeg)
