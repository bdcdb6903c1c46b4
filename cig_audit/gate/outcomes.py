"""Finds the retriever and the results that a rule speaks of, and counts how each query fared.

A rule that could mean several, or none, is refused. What was not tried counts against the retriever.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import isclose

from cig_audit.gate.rules import Rule
from cig_audit.settings.spec import choose
from cig_core.errors import InputError
from reports.export.gate import UNATTACKABLE, Check
from reports.measures.attacks import Trial, all_trials, in_whole_steps, select_trials
from reports.measures.numbers import counted, floor, in_steps, listed, reaching
from reports.measures.views import Hits, RetrieverKey, SmoothingKey, View, covered_steps, step_size, views
from reports.records import AttackRecord, PipelineRecord, Run
from reports.wording import change_size

_BUDGET_FLAGS = {"l2": "--attack-radius", "linf": "--attack-linf", "steps": "--attack-upload-steps"}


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

    def view(self, word: str, measure: str) -> View:
        """For the threshold --min-MEASURE-WORD."""
        for view in self.views:
            if view.word == word:
                return view
        which = "with" if word == "recall" else "without"
        raise InputError(f"{self.run.name} has no queries {which} targets; use --min-{measure}-{self.views[0].word}")

    @cached_property
    def k(self) -> int:
        return choose(self.run, "k", self.rule.k, self.run.options.k)

    @cached_property
    def smoothing(self) -> SmoothingKey:
        present = self.views[0].smoothings
        if not present:
            raise InputError(f"{self.run.name} has results of the plain retriever only; leave out --method")
        sigma = choose(self.run, "sigma", self.rule.sigma, (each.sigma for each in present))
        offset = choose(self.run, "offset", self.rule.offset, (each.offset for each in present))
        return SmoothingKey(sigma, offset)

    @property
    def size(self) -> str:
        return f"radius {self.rule.radius:g}" if self.rule.steps is None else in_steps(self.rule.steps)

    @cached_property
    def judged(self) -> PipelineRecord:
        """The retriever whose attacks count: the deployment, unless the rule names a method of the served one."""
        if self.rule.method is not None and self.certified_by(self.rule.method).takes_requests:
            return self.certified_by(self.rule.method)
        return self.run.deployed

    @property
    def asks_for_proof(self) -> bool:
        """Whether certificates are about what the rule judges. Of a plain deployment they say nothing."""
        return self.rule.method is not None or self.run.deployed.defended

    @cached_property
    def method(self) -> str:
        run = self.run
        default = self.method_of(run.deployed)
        stopped_by = run.headline_method if run.options.stop_at_radius else default
        if self.rule.method is None and stopped_by != default:
            raise InputError(f"{run.name} stopped early by the method {stopped_by}; say --method {stopped_by}")
        return choose(run, "method", self.rule.method or default, self.views[0].methods or run.provenance.methods)

    def method_of(self, retriever: PipelineRecord) -> str:
        """The run's first method that certifies it. The order was fixed before any sampling."""
        provenance = self.run.provenance
        in_order = [provenance.headline_method, *provenance.methods]
        found = [name for name in in_order if not retriever.defended or self.certified_by(name).name == retriever.name]
        if not found:
            raise InputError(f"no method of {self.run.name} certifies {retriever.words}; name one with --method")
        return found[0]

    def certified_by(self, method: str) -> PipelineRecord:
        choose(self.run, "method", method, self.run.provenance.methods_and_bounds)
        return self.run.pipeline_of(method)

    def key(self, retriever: PipelineRecord) -> RetrieverKey:
        return RetrieverKey(retriever.name, self.smoothing if retriever.defended else None)

    def label(self, retriever: PipelineRecord, name: str | None = None) -> str:
        """Tells its results from the run's others. `name` may be that of one of its methods."""
        if not retriever.defended:
            return self.views[0].label(None)
        parts = [name or retriever.name]
        if retriever.sampled:
            parts.append(self.views[0].label(self.smoothing))
        if retriever.keeps is not None:
            parts.append(f"keeping {retriever.keeps}")
        return ", ".join(parts)

    @property
    def certificate_label(self) -> str:
        return self.label(self.certified_by(self.method), self.method)


@dataclass(frozen=True)
class Outcomes:
    measure: str  # such as "certified recall@5 at 1 step"
    name: str  # the measure, and whose it is
    kept: Hits
    untried: int  # further queries, which a time limit left out
    remark: str = ""
    blind: tuple[str, ...] = ()  # the queries that count as lost only because no attack on them could work


class NoAttackOfThatSize(InputError):
    """The run's attacks are smaller than the rule's size, or measured in another unit."""


def untried_remark(count: int) -> str:
    return f" The time limit left out {counted(count, 'query', 'queries')}, counted against it." if count else ""


def blind_attacks(chosen: Selection, view: View) -> list[AttackRecord]:
    """Those of the rule's attacks that could not work, as for want of a gradient. They show no robustness."""
    wanted = (chosen.key(chosen.judged), chosen.k, "evict")
    trials = (each for each in all_trials(view) if (each.retriever, each.k, each.goal) == wanted)
    records = (row for each in trials if chosen.rule.threat in (None, each.threat) for row in each.records())
    return [row for row in records if row.outcome in ("no-gradient", "not-run") and not row.weakest]


def why_lost(chosen: Selection, view: View) -> list[Check]:
    """Beside a failed check of attacks. If they could not work, that is the first thing to know."""
    if not (blind := blind_attacks(chosen, view)):
        return []
    queries = counted(len({row.query for row in blind}), "query counts", "queries count")
    reason = blind[0].note or "its gradient is zero or NaN"
    return [Check(UNATTACKABLE, False, f"{queries} as lost only because no attack could work: {reason}.")]


def certified(chosen: Selection, view: View) -> Outcomes:
    rule, case, remark = chosen.rule, (chosen.smoothing, chosen.k, chosen.method), ""
    view = view.defended
    rows = view.certificates(*case)
    _require_size_was_decided(chosen)
    if rule.steps is None:
        flags = reaching(view.radii(*case), rule.radius or 0.0)
    else:
        _require_covered_resize(chosen)
        flags = reaching(map(covered_steps, rows), rule.steps)
        if names := [row.query for row in rows if row and row.upload_steps is None]:
            remark = f" These count as not certified, since their resize is not covered: {listed(names)}."
    kept: Hits = {result.query.id: flag for result, flag in zip(view.results, flags, strict=True)}
    measure = f"certified {view.word}@{chosen.k} at {chosen.size}"
    found = Outcomes(measure, f"{measure} ({chosen.certificate_label})", kept, view.untried, remark)
    return _of_the_plain_first_result(found, view, chosen.smoothing)


def clean(chosen: Selection, view: View, retriever: PipelineRecord) -> Outcomes:
    key, k, rule = chosen.key(retriever), chosen.k, chosen.rule
    view = view.defended if retriever.defended else view
    method = rule.method if rule.method and chosen.certified_by(rule.method) == retriever else None
    measure = f"clean {view.word}@{k}"
    found = Outcomes(measure, f"{measure}, {chosen.label(retriever)}", view.clean_hits(key, k, method), view.untried)
    return _of_the_plain_first_result(found, view, key.smoothing)


def attacked(chosen: Selection, view: View, trial: Trial) -> Outcomes:
    budget, size = budget_of(chosen, trial)
    standings = trial.standings(budget)
    kept: Hits = {name: standing == "held" for name, standing in standings.items()}
    blind = tuple(row.query for row in blind_attacks(chosen, view) if standings.get(row.query) == "not tried")
    measure = attack_measure(chosen, view) + size
    found = Outcomes(measure, f"{measure}, {chosen.label(chosen.judged)}", kept, trial.unattacked, blind=blind)
    return _of_the_plain_first_result(found, view, trial.retriever.smoothing)


def attack_measure(chosen: Selection, view: View) -> str:
    rule, attack = chosen.rule, "attack"
    if rule.threat:
        attack = f"the threat {rule.threat}" + (f" ({', '.join(rule.variant)})" if rule.variant else "")
    return f"{view.word}@{chosen.k} under {attack}"


def trial_of(chosen: Selection, view: View) -> Trial | None:
    """The attacks on the judged retriever that the rule is about, if they ran."""
    trial, variants = _whole_trial(chosen, view), chosen.rule.variant
    if trial is None or not variants:
        return trial
    for name in variants:
        choose(chosen.run, "variant", name, (row.variant for row in trial.records()))
    return replace(trial, rows=[[row for row in rows if row.variant in variants] for rows in trial.rows])


def _whole_trial(chosen: Selection, view: View) -> Trial | None:
    rule, retriever = chosen.rule, chosen.key(chosen.judged)
    if rule.threat:
        choose(chosen.run, "threat", rule.threat, chosen.run.options.threat)
    found = select_trials(view, rule.threat, retriever, chosen.k)
    if rule.threat and not any(trial.in_steps for trial in found):
        return next(iter(found), None)
    if rule.steps is not None:
        return in_whole_steps(view, retriever, chosen.k, rule.threat)
    by_radius = [trial for trial in found if trial.norm == "l2"]
    if rule.radius is None or (not by_radius and any(trial.in_steps for trial in found)):
        raise NoAttackOfThatSize(f"give --steps, the size of change at which to judge the attacks of {chosen.run.name}")
    return next(iter(by_radius), None)


def budget_of(chosen: Selection, trial: Trial) -> tuple[float, str]:
    """The size at which to judge it, and that in words. Texts and planted pictures go as far as was asked."""
    rule, run = chosen.rule, chosen.run
    if trial.norm == "none":
        return 0, " in each query's worst case"
    if not trial.in_steps:
        return max(trial.budgets), f" within {change_size(trial, max(trial.budgets))}"
    unit = trial.unit if rule.steps is None else 1  # the rule's own measure of one step
    asked = (rule.steps or rule.radius or 0) / unit
    budget = trial.budget_for(asked)
    if budget is None:
        flag = _BUDGET_FLAGS[trial.norm]
        raise NoAttackOfThatSize(f"{run.name} has no attack as large as {chosen.size}; run it with a larger {flag}")
    if isclose(budget, asked):
        return budget, f" at {chosen.size}"
    return budget, f" at {chosen.size} (judged at {budget * unit:g})"


def _of_the_plain_first_result(found: Outcomes, view: View, smoothing: SmoothingKey | None) -> Outcomes:
    """With no target, keeping any other item proves nothing: a retriever with one answer for all would do that."""
    pairs = zip(view.rankings(None), view.rankings(smoothing), strict=True)
    others = [own.query for plain, own in pairs if plain and own and own.target != plain.target]
    if view.word == "recall" or not (others := [name for name in others if name in found.kept]):
        return found
    remark = f" These count against it, as their result is not the plain retriever's first: {listed(others)}."
    return replace(found, kept=found.kept | dict.fromkeys(others, 0), remark=found.remark + remark)


def _require_size_was_decided(chosen: Selection) -> None:
    run, rule = chosen.run, chosen.rule
    stop, step = run.options.stop_at_radius, step_size(run)
    asked = rule.radius if rule.steps is None else rule.steps * step
    if stop and asked and asked > stop:
        raise InputError(
            f"{run.name} stopped at radius {stop:g} ({floor(stop / step)} steps), and says nothing of larger radii"
        )


def _require_covered_resize(chosen: Selection) -> None:
    rows = [row for view in chosen.views for row in view.certificates(chosen.smoothing, chosen.k, chosen.method) if row]
    if rows and all(row.upload_steps is None for row in rows):
        reason = chosen.run.provenance.resize_not_covered or "no query has one"
        raise InputError(
            f"{chosen.run.name} has no certificate in steps of the upload ({reason}); run it with --resize linear, "
            "or gate on --radius"
        )
