"""Runs attacks through their budgets, and records what they did."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from attacks.search import minimal
from attacks.search.pgd import Attack, Victim
from attacks.search.slopes import Loss, by_autograd, by_differences
from attacks.smoothed import Referee
from attacks.uploads import as_jpeg
from certify.methods import METHODS
from certify.retrievers import MEAN
from certify.sampling.noise import Stream
from cig_audit.audit import thumbnails
from cig_audit.audit.job import Job, RunContext, as_npy
from cig_audit.prepare.certifying import SHOWN
from cig_audit.prepare.retriever import AuditedRetriever
from cig_core.data.pixels import valid
from cig_core.data.preprocessing import to_image
from cig_core.digests import tensor_digest
from reports.records import AttackRecord, change_picture

_NO_GRADIENTS = "the retriever has no gradients; --attack minimal runs a gradient-free attack"
_ESTIMATED = "gradients were estimated from the retriever's answers"
_JUST_INSIDE = 0.999


@dataclass(frozen=True)
class Case:
    """One attack, before it runs."""

    fields: dict[str, Any]  # of its record
    x: Tensor  # the clean input
    loss: Loss
    judge: Callable[[Tensor], bool]
    top: Callable[[Tensor], Sequence[int]]  # the results for an image
    already: bool  # the clean image meets the goal
    possible: bool = True  # some image could
    approximation: str = ""
    referee: Referee | None = None


class Campaign:
    """The attacks on one query."""

    def __init__(self, context: RunContext, job: Job, retriever: AuditedRetriever) -> None:
        self.context, self.settings, self.job, self.retriever = context, context.settings.attacks, job, retriever
        self.x = x = job.request.reference.to(retriever.plain.device)
        self.stream = Stream.of(context.settings.seed, tensor_digest(x), "attack")
        self.records: list[AttackRecord] = []
        self.blobs: dict[str, bytes] = {}

    def run(self, case: Case) -> None:
        settings, fields, referee = self.settings, case.fields, case.referee
        linf = fields.get("norm") == "linf"
        budgets = [level / 255 for level in settings.attack_linf] if linf else list(self.context.settings.budgets)
        if not case.possible and not case.already:
            return self.record(fields, outcome="held", largest_budget=max(budgets))
        attack, note = self._attack(case)
        if attack and referee and case.possible:  # first, put the certificates themselves to the test
            largest_radius: dict[str, float] = {}
            for method, radius in referee.radii.items():
                kind = METHODS[method].retriever.name
                largest_radius[kind] = max(radius, largest_radius.get(kind, 0.0))
            by_mean = largest_radius.get(MEAN.name, 0.0)
            if edges := sorted({_JUST_INSIDE * radius for radius in largest_radius.values() if radius > 0}):
                attack.try_budgets(edges, judge_all=True)
            budgets = [budget for budget in budgets if budget >= by_mean]
        if case.already:
            return self.record(fields, referee, outcome="already", breaking_radius=0.0, breaking_linf=0.0)
        if not attack:
            return self.record(fields, outcome="not-run", note=note)
        # A plain budget is one image, so all go in one batch. Smoothed ones are dear, and a win saves the rest.
        at_once = len(budgets) if fields["retriever"] == "plain" else 2
        for start in range(0, len(budgets), at_once):
            if attack.best is None or attack.best.budget > budgets[start]:
                attack.try_budgets(budgets[start : start + at_once])
        if settings.attack == "minimal" and not linf:
            minimal.narrow(attack)
        largest = max(trial.budget for trial in attack.trials)
        found = {"largest_budget": largest, "note": note, "bad_gradient": attack.blind}
        if (best := attack.best) is None:
            return self.record(fields, referee, outcome="no-gradient" if attack.blind else "held", **found)
        found |= {} if linf else self._exhibit(case, best.image)
        self.record(fields, referee, outcome="broken", breaking_radius=best.l2, breaking_linf=best.linf, **found)

    def record(self, fields: dict[str, Any], referee: Referee | None = None, **found: Any) -> None:
        if referee:
            found |= {"contradicts": sorted(referee.contradicted), "unconfirmed": referee.unconfirmed}
            found["vote_breaking_radius"] = referee.vote_breaking_radius
            if referee.witness is not None:
                found["file"] = self._keep(referee.witness)
        self.records.append(AttackRecord(query=self.job.query.id, **fields, **found))

    def _attack(self, case: Case) -> tuple[Attack | None, str]:
        """The attack, if one can run, and the note for its record."""
        settings, retriever = self.settings, case.fields["retriever"]
        batches = self.retriever.batches if retriever == "plain" else self.retriever.smoothed_batches
        plain, exact = retriever == "plain", self.context.differentiable[retriever]
        cost = 1 if plain else settings.attack_draws
        if exact:
            slope, note = by_autograd(case.loss, batches, cost), case.approximation
        elif settings.attack == "minimal":
            slope, note = by_differences(case.loss, batches, self.stream.child("probes"), cost), _ESTIMATED
        else:
            return None, _NO_GRADIENTS
        victim = Victim(slope, case.judge, not (plain and exact), self.retriever.plain.pixels if plain else "float")
        norm = case.fields.get("norm", "l2")
        return Attack(victim, case.x, norm, settings.attack_steps, self.stream.child("start")), note

    def _exhibit(self, case: Case, image: Tensor) -> dict[str, Any]:
        """What the report shows of a win."""
        name, change = self._name(), image - case.x
        magnified = 0.5 + change / (2 * change.abs().max()).clamp(min=1e-12)
        self.blobs[name] = thumbnails.encode(to_image(image))
        self.blobs[change_picture(name)] = thumbnails.encode(to_image(magnified))
        top = [self.context.ids[row] for row in case.top(image) if row >= 0]
        shown: dict[str, Any] = {"picture": name, "top_after": top[:SHOWN]}
        if self.settings.attack == "minimal":
            # These images are judged for the record only, so they have no bearing on a certificate.
            judge = case.judge if case.referee is None else case.referee.quick_verdict
            shown |= {"survives_8bit": judge(valid(image, "8bit")), "survives_jpeg": judge(as_jpeg(image))}
            shown["file"] = self._keep(image)
        return shown

    def _name(self) -> str:
        return f"attacked/{self.job.position}-{len(self.records)}"

    def _keep(self, image: Tensor) -> str:
        self.blobs[file := f"{self._name()}.npy"] = as_npy(image)
        return file
