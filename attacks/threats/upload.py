"""The attacker changes the uploaded file: at its own size, by whole 8-bit steps, before the real resize."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil, floor, inf

import torch
from torch import Tensor

from attacks.apgd import Loss
from attacks.budgets import BudgetSearch
from attacks.canvas import Canvas, after_jpeg, steps_between
from attacks.objectives import CLEAR_LEAD
from attacks.referee import Promise, Referee
from attacks.threats.image_attack import JudgedChange, Surface, attack_image
from attacks.threats.threat import AttackResult, Case, Change, EvidenceFile, Threat
from attacks.victims import Intake
from cig_core.data.pictures import as_png, read_picture

_GUESSED_FRAMING = "gradients follow the usual resize that is closest to the retriever's own preprocess"
_LUMA = (0.299, 0.587, 0.114)


class Upload(Threat):
    """The evidence is always a PNG. For the variant jpeg it wins both as it is and when saved again as a JPEG."""

    name = "upload"
    unit = "steps"
    _canvas: Canvas | None = None
    _as_png: Sequence[AttackResult] = ()  # of the case before

    def cases(self, eviction: Case) -> Iterator[Case]:
        for case in self._with_promotion(eviction):
            yield from (replace(case, variant=variant) for variant in ("png", "jpeg"))

    def attack(self, case: Case) -> Sequence[AttackResult]:
        if case.variant == "png":
            self._as_png = self._search(case, 1)
            return self._as_png
        # A file that survives JPEG wins as a PNG too, so it needs no fewer steps than were just found for that.
        carried = [replace(each, case=case, referee=None, witness=None) for each in self._as_png]
        open_questions = [each.change is not None and not each.change.survives_jpeg for each in carried]
        if not any(open_questions):
            return carried
        searched = self._search(case, min(each.change.steps or 1 for each in carried if each.change))
        return [new if is_open else old for old, new, is_open in zip(carried, searched, open_questions, strict=True)]

    def _search(self, case: Case, fewest_steps: int) -> list[AttackResult]:
        if self._canvas is None or self._canvas.intake is not case.victim.intake:
            self._canvas = Canvas(self.upload, case.victim.intake)
        return attack_image(UploadSurface(case, self._canvas, self.options.upload_steps, fewest_steps), self)


class UploadSurface(Surface):
    norm = "linf"
    lead = CLEAR_LEAD

    def __init__(self, case: Case, canvas: Canvas, most_steps: int, fewest_steps: int) -> None:
        self.case, self.canvas, self.origin = case, canvas, canvas.origin
        self.most_steps, self.fewest_steps = most_steps, fewest_steps
        self.largest_budget = most_steps / 255
        self.as_jpeg = case.variant == "jpeg"
        self.searches, self.true_gradient = (2, False) if self.as_jpeg else (1, True)
        self.note = _GUESSED_FRAMING if canvas.intake.framing is None else ""

    def in_unit(self, budget: float) -> float:
        return round(255 * budget)

    def below(self, size: float) -> float:
        return floor(255 * size) / 255

    def through(self, loss: Loss, intake: Intake) -> Loss:
        canvas = self.canvas.read_by(intake)

        def as_png(points: Tensor, step: int) -> Tensor:
            return loss(canvas.inputs(points), step)

        def as_both(points: Tensor, step: int) -> Tensor:
            """The JPEG is nearly always the harder of the two, so the PNG is searched only once that is won."""
            values = loss(canvas.inputs(_with_coarse_colour(points), after_jpeg), step)
            return torch.maximum(values, as_png(points, step)) if bool((values < 0).any()) else values

        return as_both if self.as_jpeg else as_png

    def trial(self, point: Tensor, budget: float, referee: Referee) -> JudgedChange:
        file = as_png(self.canvas.painted(point))
        upload, intake = read_picture(file), self.canvas.intake
        image, steps = intake.input_of(upload), steps_between(upload, self.canvas.picture)
        change = Change(image, EvidenceFile(file, "png"), steps)
        if self.as_jpeg:
            # Its own steps are not the attacker's, and no certificate covers what a recoding adds beyond ℓ2.
            jpeg = after_jpeg(upload)
            recoded = referee.judge(intake.input_of(jpeg), upload=jpeg)
            if not recoded.won:
                return JudgedChange(recoded, steps / 255, change)
        return JudgedChange(referee.judge(image, steps, upload), steps / 255, change)

    def covered_by(self, promise: Promise) -> float:
        """In whole steps."""
        return max(0, ceil(promise.upload_steps or 0) - 1) / 255

    def edges(self) -> list[float]:
        return [] if self.as_jpeg else super().edges()

    def explore(self, search: BudgetSearch) -> None:
        """Doubles the steps until some win, and then bisects."""
        failed = max(self.fewest_steps - 1, round(255 * self.proved()))
        steps = min(failed + 1, self.most_steps)
        while search.smallest == inf and failed < self.most_steps and not search.wins_within(steps / 255):
            failed, steps = steps, min(2 * steps, self.most_steps)
        if search.smallest < inf:
            search.bisect([count / 255 for count in range(failed + 1, round(255 * search.smallest))])
        elif search.largest == 0:  # every budget is certified, which is no reason to leave it untried
            search.wins_within(self.largest_budget)

    def exhibit(self, change: Change) -> Change:
        assert change.file is not None
        jpeg = after_jpeg(read_picture(change.file.data))
        victim = self.case.victim.sent(jpeg)
        survives = self.as_jpeg or victim.verdict(victim.intake.input_of(jpeg), self.case.goal, picked=True).won
        return replace(change, survives_8bit=True, survives_jpeg=survives)


def _with_coarse_colour(points: Tensor) -> Tensor:
    """The same values. Gradients see what a JPEG keeps: all of the brightness, but colour only for 2 × 2 pixels."""
    luma = (points * points.new_tensor(_LUMA)[:, None, None]).sum(dim=1, keepdim=True)
    colour = torch.nn.functional.avg_pool2d(points - luma, 2, ceil_mode=True)
    kept = luma + colour.repeat_interleave(2, 2).repeat_interleave(2, 3)[..., : points.shape[2], : points.shape[3]]
    return points.detach() + (kept - kept.detach())
