"""Finds the results that a rule speaks of. A rule that could mean several, or none, is refused."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isclose
from typing import TypeVar

from cig_audit.gate.rules import Rule
from cig_core.errors import InputError
from reports.numbers import floor, in_steps
from reports.records import Run
from reports.sections.wording import change_size
from reports.statistics.attacks import RetrieverKey, Trial, Trials
from reports.statistics.views import SmoothingKey, View, step_size, views

T = TypeVar("T")


@dataclass(frozen=True)
class Selection:
    """One rule, applied to one run. Each choice is made only if a threshold needs it."""

    run: Run
    rule: Rule

    @cached_property
    def views(self) -> list[View]:
        """The queries with targets, then those without."""
        found = [view for view in views(self.run) if view.scope == self.rule.scope]
        if not found:
            raise InputError(f'{self.run.name} has no queries in the scope "{self.rule.scope}"')
        return found

    def view(self, word: str) -> View:
        for view in self.views:
            if view.word == word:
                return view
        if word == "recall":
            raise InputError(f"{self.run.name} has no queries with targets; use --min-certified-stability")
        raise InputError(f"{self.run.name} has no queries without targets; use --min-certified-recall")

    @cached_property
    def k(self) -> int:
        return self.choose("k", self.rule.k, self.run.options.k)

    @cached_property
    def smoothing(self) -> SmoothingKey:
        sigma = self.choose("sigma", self.rule.sigma, self.run.options.sigma)
        return SmoothingKey(sigma, self.choose("offset", self.rule.offset, self.run.options.offset))

    @cached_property
    def method(self) -> str:
        run, headline = self.run, self.run.headline_method
        default = run.provenance.headline_method or run.provenance.methods[0]
        if self.rule.method is None and headline != default:
            raise InputError(f"{run.name} stopped early by the method {headline}; say --method {headline}")
        return self.choose("method", self.rule.method or headline, self.views[0].methods or run.provenance.methods)

    @property
    def size(self) -> str:
        return f"radius {self.rule.radius:g}" if self.rule.steps is None else in_steps(self.rule.steps)

    @property
    def certificate_label(self) -> str:
        return f"{self.method}, {self.views[0].label(self.smoothing)}"

    def certified(self, view: View) -> dict[str, bool]:
        """By query, whether it is certified at the rule's size."""
        self._require_size_was_decided()
        if self.rule.steps is None:
            flags = view.certified_flags(self.smoothing, self.k, self.method, self.rule.radius or 0.0)
        else:
            self._require_covered_resize()
            flags = view.step_flags(self.smoothing, self.k, self.method, self.rule.steps)
        return {result.query.id: flag for result, flag in zip(view.results, flags, strict=True)}

    def uncovered(self, view: View) -> list[str]:
        """The queries that have a certificate, but none in steps of their upload."""
        rows = view.certificates(self.smoothing, self.k, self.method)
        return [row.query for row in rows if row and row.upload_steps is None]

    def trial(self, view: View, retriever: RetrieverKey) -> Trial | None:
        """The attacks that --min-attacked-recall is about, if they ran."""
        rule, trials = self.rule, Trials(view)
        if rule.threat:
            self.choose("threat", rule.threat, self.run.options.threat)
        found = trials.select(rule.threat, retriever, self.k)
        if rule.threat and not any(trial.in_steps for trial in found):
            return next(iter(found), None)
        if rule.steps is not None:
            return trials.in_whole_steps(retriever, self.k, rule.threat)
        by_radius = [trial for trial in found if trial.norm == "l2"]
        if rule.radius is None or (not by_radius and any(trial.in_steps for trial in found)):
            raise InputError(f"give --steps, the size of the change at which to judge the attacks of {self.run.name}")
        return next(iter(by_radius), None)

    def budget(self, trial: Trial) -> tuple[float, str]:
        """The size at which to judge it, and that in words. Texts and planted pictures go as far as the run did."""
        if not trial.in_steps:
            largest = max(trial.budgets)
            return largest, f" within {change_size(trial, largest)}" if largest else ""
        unit = trial.unit if self.rule.steps is None else 1  # the rule's own measure of one step
        asked = (self.rule.steps or self.rule.radius or 0) / unit
        budget = trial.budget_for(asked)
        if budget is None:
            flag = {"l2": "--attack-radius", "linf": "--attack-linf", "steps": "--attack-upload-steps"}[trial.norm]
            raise InputError(f"{self.run.name} has no attack as large as {self.size}; run it with a larger {flag}")
        return budget, f" at {self.size}" if isclose(
            budget, asked
        ) else f" at {self.size} (judged at {budget * unit:g})"

    def choose(self, flag: str, given: T | None, present: Sequence[T]) -> T:
        listed = ", ".join(map(str, present))
        if given is None and len(present) > 1:
            raise InputError(f"{self.run.name} has several values of {flag} ({listed}); choose one with --{flag}")
        if given is not None and given not in present:
            raise InputError(f"{self.run.name} has no results for {flag} {given}, only for {listed}")
        return present[0] if given is None else given

    def _require_size_was_decided(self) -> None:
        stop, step = self.run.options.stop_at_radius, step_size(self.run)
        asked = self.rule.radius if self.rule.steps is None else self.rule.steps * step
        if stop and asked and asked > stop:
            raise InputError(
                f"{self.run.name} stopped at radius {stop:g} ({floor(stop / step)} steps), and says nothing of larger "
                "radii"
            )

    def _require_covered_resize(self) -> None:
        steps = (own for view in self.views for own in view.steps(self.smoothing, self.k, self.method))
        if all(own is None for own in steps):
            reason = self.run.provenance.resize_not_covered or "no query has one"
            raise InputError(
                f"{self.run.name} has no certificate in steps of the upload ({reason}); run it with --resize linear, "
                "or gate on --radius"
            )
