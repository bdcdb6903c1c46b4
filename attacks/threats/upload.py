"""The attacker changes the uploaded file: at its own size, by whole 8-bit steps, before the real resize."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil, floor

import torch
from torch import Tensor

from attacks.canvas import Canvas, steps_between
from attacks.cost import Cost
from attacks.files import after_jpeg, as_png, decoded_afresh
from attacks.referee import Certified, Referee
from attacks.search.minimal import BudgetSearch
from attacks.search.slopes import Loss
from attacks.searchers import CLEAR_LEAD
from attacks.threats.image_attack import ImageAttack, JudgedChange, Surface, image_attack_cost
from attacks.threats.threat import (
    AttackedQuery,
    AttackOptions,
    AttackResult,
    Case,
    Change,
    EvidenceFile,
    Threat,
    VictimProfile,
)
from attacks.victims import Victim
from certify.retrievers import MEAN, SERVED

_GUESSED_FRAMING = "gradients follow the usual resize that is closest to the retriever's own preprocess"
_LUMA = (0.299, 0.587, 0.114)


class Upload(Threat):
    """The evidence is always a PNG. For the variant jpeg it wins both as it is and when saved again as a JPEG."""

    name = "upload"

    def __init__(self, options: AttackOptions, query: AttackedQuery) -> None:
        super().__init__(options, query)
        self._canvas: Canvas | None = None
        self._as_png: list[AttackResult] = []  # of the case before

    def cases(self, victim: Victim, k: int, certified: Certified | None) -> Iterator[Case]:
        for variant in ("png", "jpeg"):
            yield Case(victim, self._eviction(victim, k), "steps", certified, variant=variant)
        if promotion := self._promotion(victim, k):
            for variant in ("png", "jpeg"):
                yield Case(victim, promotion, "steps", aim="promote", variant=variant)

    def attack(self, case: Case) -> list[AttackResult]:
        if case.variant == "png":
            self._as_png = self._search(case, 1)
            return self._as_png
        # A file that survives JPEG wins as a PNG too, so it needs no fewer steps than were just found for that.
        carried = [replace(each, case=case, referee=None, witness=None) for each in self._as_png]
        open_questions = [each.change is not None and not _survives_jpeg(each) for each in carried]
        if not any(open_questions):
            return carried
        searched = self._search(case, min(each.change.steps or 1 for each in carried if each.change))
        return [new if is_open else old for old, new, is_open in zip(carried, searched, open_questions, strict=True)]

    def _search(self, case: Case, fewest_steps: int) -> list[AttackResult]:
        if self._canvas is None or self._canvas.intake is not case.victim.intake:
            self._canvas = Canvas(self.query.upload, case.victim.intake)
        surface = UploadSurface(case, self._canvas, self.options.upload_steps, fewest_steps)
        return ImageAttack(surface, self.options, self.query).results()

    @classmethod
    def cost(cls, options: AttackOptions, victim: VictimProfile) -> Cost:
        if victim.differentiable:
            failures = 1.5 if victim.name == "plain" else 3.0
            both_variants = image_attack_cost(replace(options, minimal=False), victim, failures, 2.5)
        else:
            both_variants = image_attack_cost(options, victim, options.upload_steps.bit_length() + 2, 1)
        return both_variants * (victim.share_right + (0 if options.promoted is None else 1.5))


class UploadSurface(Surface):
    norm = "linf"
    lead = CLEAR_LEAD

    def __init__(self, case: Case, canvas: Canvas, most_steps: int, fewest_steps: int = 1) -> None:
        self.case, self.canvas, self.origin = case, canvas, canvas.origin
        self.most_steps, self.fewest_steps = most_steps, fewest_steps
        self.as_jpeg = case.variant == "jpeg"
        self.searches, self.true_gradient = (2, False) if self.as_jpeg else (1, True)
        self.note = _GUESSED_FRAMING if canvas.intake.framing is None else ""

    @property
    def largest_budget(self) -> float:
        return self.most_steps / 255

    def in_unit(self, budget: float) -> float:
        return round(255 * budget)

    def below(self, size: float) -> float:
        return floor(255 * size) / 255

    def through(self, loss: Loss) -> Loss:
        def as_png(points: Tensor, step: int) -> Tensor:
            return loss(self.canvas.inputs(points), step)

        def as_both(points: Tensor, step: int) -> Tensor:
            """The JPEG is nearly always the harder of the two, so the PNG is searched only once that is won."""
            values = loss(self.canvas.inputs(_with_coarse_colour(points), after_jpeg), step)
            return torch.maximum(values, as_png(points, step)) if bool((values < 0).any()) else values

        return as_both if self.as_jpeg else as_png

    def trial(self, point: Tensor, budget: float, referee: Referee) -> JudgedChange:
        file = as_png(self.canvas.painted(point))
        upload, intake = decoded_afresh(file), self.canvas.intake
        image, steps = intake.input_of(upload), steps_between(upload, self.canvas.picture)
        change = Change(image, EvidenceFile(file, "png"), steps)
        if self.as_jpeg:
            # Its own steps are not the attacker's, and no certificate covers what a recoding adds beyond ℓ2.
            recoded = referee.judge(intake.input_of(after_jpeg(upload)))
            if not recoded.won:
                return JudgedChange(recoded, steps / 255, change)
        return JudgedChange(referee.judge(image, steps), steps / 255, change)

    def edges(self) -> list[float]:
        if self.as_jpeg or self.case.certified is None:
            return []
        largest = {each.retriever: 0 for each in self.case.certified.promises}
        for promise in self.case.certified.promises:
            largest[promise.retriever] = max(largest[promise.retriever], _covered(promise.upload_steps))
        if self.case.victim.name == "served" and MEAN in largest:
            largest = {SERVED: largest.get(SERVED, 0)}
        return sorted({steps / 255 for steps in largest.values() if steps})

    def explore(self, search: BudgetSearch[JudgedChange]) -> None:
        """Doubles the steps until some win, and then bisects."""
        failed = max(self.fewest_steps - 1, self._proved())
        steps = min(failed + 1, self.most_steps)
        while search.best is None and failed < self.most_steps and not search.wins_within(steps / 255):
            failed, steps = steps, min(2 * steps, self.most_steps)
        if search.best is not None:
            search.bisect([count / 255 for count in range(failed + 1, round(255 * search.best.size))])
        elif search.largest == 0:  # every budget is certified, which is no reason to leave it untried
            search.wins_within(self.largest_budget)

    def exhibit(self, change: Change) -> Change:
        assert change.file is not None
        recoded = self.canvas.intake.input_of(after_jpeg(decoded_afresh(change.file.data)))
        survives = self.as_jpeg or self.case.victim.confirm(recoded, self.case.goal).won
        return replace(change, survives_8bit=True, survives_jpeg=survives)

    def _proved(self) -> int:
        own = SERVED if self.case.victim.name == "served" else MEAN
        promises = self.case.certified.promises if self.case.certified else ()
        return max((_covered(each.upload_steps) for each in promises if each.retriever is own), default=0)


def _survives_jpeg(result: AttackResult) -> bool:
    return result.change is not None and bool(result.change.survives_jpeg)


def _covered(upload_steps: float | None) -> int:
    """The most whole steps that lie inside a certificate."""
    return max(0, ceil(upload_steps or 0) - 1)


def _with_coarse_colour(points: Tensor) -> Tensor:
    """The same values. Gradients see what a JPEG keeps: all of the brightness, but colour only for 2 × 2 pixels."""
    luma = (points * points.new_tensor(_LUMA)[:, None, None]).sum(dim=1, keepdim=True)
    colour = torch.nn.functional.avg_pool2d(points - luma, 2, ceil_mode=True)
    kept = luma + colour.repeat_interleave(2, 2).repeat_interleave(2, 3)[..., : points.shape[2], : points.shape[3]]
    return points.detach() + (kept - kept.detach())
