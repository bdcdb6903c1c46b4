"""Judges a stored run against rules. Whatever is in doubt fails."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, model_validator

from cig_audit.config.settings import Method, Offset, anchored, read_toml, validated
from cig_audit.storage.store import read_run
from cig_core.errors import InputError
from cig_core.options import option
from reports import verdict
from reports.gate_files import Check, Verdict
from reports.numbers import Share
from reports.paired import Paired
from reports.records import Run
from reports.views import Setting, View, views

T = TypeVar("T")


def _share(text: str) -> Any:
    return option(None, "Thresholds, from 0 to 1", text, ge=0, le=1)


class Rule(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    k: int | None = option(None, "Which results", "The K of top K.")
    radius: float | None = option(None, "Which results", "The ℓ2 size of the attacker's change.", ge=0)
    sigma: float | None = option(None, "Which results", "Needed if the run has several.")
    offset: Offset | None = option(None, "Which results", "Needed if the run has several.")
    method: Method | None = option(None, "Which results", "Default: quantile, or vote where the run has no other.")
    scope: str = option("gallery", "Which results", "gallery, or subset for CIRR's subsets.")
    min_certified_recall: float | None = _share("Queries certified at the radius.")
    min_certified_stability: float | None = _share("The same, for queries with no target.")
    max_abstention: float | None = _share("The abstention ratio.")
    min_clean_recall: float | None = _share("The deployed retriever's recall with no attacker.")
    min_attacked_recall: float | None = _share("The plain retriever's recall under attack at the radius.")
    lower_limit: bool = option(False, "Judging", "Judge the worse end of each 95% interval, not the share itself.")
    baseline: Path | None = option(
        None, "Judging", "An earlier run. Fails if significantly fewer queries are certified."
    )
    significance: float = option(0.05, "Judging", "The level of that test.", gt=0, lt=1)
    allow_conditional: bool = option(False, "Judging", "Accept conditional certificates.")

    @property
    def of_certified_share(self) -> bool:
        return any(
            each is not None for each in (self.min_certified_recall, self.min_certified_stability, self.baseline)
        )

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        at_radius = self.of_certified_share or self.min_attacked_recall is not None
        if not at_radius and self.max_abstention is None and self.min_clean_recall is None:
            raise ValueError("a rule needs a threshold such as --min-certified-recall, or --baseline")
        if at_radius and self.radius is None:
            raise ValueError("this rule needs --radius")
        return self


def read_rules(config: Path | None, flags: dict[str, Any]) -> list[Rule]:
    """Each [[gate]] of the file is a rule, and flags win in every one."""
    given = {key: value for key, value in flags.items() if value is not None}
    if config is None:
        return [validated(Rule, given)]
    listed = read_toml(config).get("gate")
    listed = [listed] if isinstance(listed, dict) else listed
    if not listed or not isinstance(listed, list) or not all(isinstance(rule, dict) for rule in listed):
        raise InputError(f"{config} has no [[gate]] rules")
    return [
        validated(Rule, anchored(Rule, rule, config.parent) | given, f"{config.name}, [[gate]]: ") for rule in listed
    ]


def judge(run: Run, rules: Sequence[Rule]) -> Verdict:
    if problem := _unusable(run):
        return Verdict(run.name, [Check("the run can be judged", False, problem, voids_run=True)], [])
    checks = [check for rule in rules for check in _checks(run, rule)]
    notes = [*verdict.alarms(run), *verdict.cautions(run)]
    if run.settings["deployed"] == "plain" and any(rule.of_certified_share for rule in rules):
        notes.append("Certificates cover the smoothed retriever. This run's deployment is plain, and is not certified.")
    return Verdict(run.name, checks, notes)


def _unusable(run: Run) -> str | None:
    return next(verdict.alarms(run)) if run.contradictions or run.missing else None


def _choose(flag: str, given: T | None, present: Sequence[T], run: Run) -> T:
    listed = ", ".join(map(str, present))
    if given is None and len(present) > 1:
        raise InputError(f"{run.name} has several values of {flag} ({listed}); choose one with --{flag}")
    if given is not None and given not in present:
        raise InputError(f"{run.name} has no results for {flag} {given}, only for {listed}")
    return present[0] if given is None else given


def _view(run: Run, rule: Rule, word: str | None) -> View:
    """With no `word`: the queries with targets, or else those without."""
    found = [view for view in views(run) if view.scope == rule.scope and word in (None, view.word)]
    if not found:
        kind = {"recall": " with targets", "stability": " without targets", None: ""}[word]
        hint = "; for stability, use --min-certified-stability" if word == "recall" and rule.scope == "gallery" else ""
        raise InputError(f'{run.name} has no queries{kind} in the scope "{rule.scope}"{hint}')
    return found[0]


def _smoothing(view: View, rule: Rule) -> tuple[Setting, str]:
    run = view.run
    sigma = _choose("sigma", rule.sigma, run.settings["sigma"], run)
    setting = Setting(sigma, _choose("offset", rule.offset, run.settings["offset"], run))
    if rule.method is None and view.method != run.provenance.methods[0]:
        raise InputError(f"{run.name} stopped early by the method {view.method}; say --method {view.method}")
    if view.stop_radius and (rule.max_abstention is not None or (rule.radius or 0) > view.stop_radius):
        raise InputError(
            f"{run.name} stopped at radius {view.stop_radius:g}, and says nothing of larger radii or of abstention"
        )
    return setting, _choose("method", rule.method or view.method, view.methods, run)


def _checks(run: Run, rule: Rule) -> Iterator[Check]:
    k, radius = _choose("k", rule.k, run.settings["k"], run), rule.radius or 0.0
    any_view = _view(run, rule, None)
    smoothed_clean = rule.min_clean_recall is not None and run.settings["deployed"] == "smoothed"
    setting, method, under = None, "", ""
    if rule.of_certified_share or rule.max_abstention is not None or smoothed_clean:
        setting, method = _smoothing(any_view, rule)
        under = f" ({method}, {any_view.label(setting)})"
    if any_view.conditional(setting) and not rule.allow_conditional:
        yield Check(
            f"results are unconditional{under}", False, "They are conditional; --allow-conditional accepts that."
        )
    if setting:
        for word, least in (("recall", rule.min_certified_recall), ("stability", rule.min_certified_stability)):
            if least is not None:
                share = _view(run, rule, word).certified(setting, k, method, radius)
                yield _threshold(f"certified {word}@{k} at radius {radius:g}{under}", share, least, rule)
        for view in (view for view in views(run) if view.scope == rule.scope):
            which = f"at K = {k}" + ", queries with no target" * (view.word == "stability")
            if rule.max_abstention is not None:
                share = view.abstention(setting, k, method)
                yield _threshold(f"abstention {which}{under}", share, rule.max_abstention, rule, at_most=True)
            if rule.baseline:
                name = f"no worse than the baseline {which}, radius {radius:g}{under}"
                yield _against_baseline(view, rule, k, radius, name)
    if rule.min_clean_recall is not None:
        view = _view(run, rule, "recall")
        name, share = f"clean recall@{k}, {view.label(None)}", Share.of(view.plain_flags(k))
        if setting and smoothed_clean:
            name, share = f"clean recall@{k}{under}", view.smoothed_recall(setting, k, method)
        yield _threshold(name, share, rule.min_clean_recall, rule)
    if rule.min_attacked_recall is not None:
        yield _under_attack(_view(run, rule, "recall"), rule, k, radius, rule.min_attacked_recall)


def _threshold(name: str, share: Share, limit: float, rule: Rule, at_most: bool = False) -> Check:
    if share.value is None:
        return Check(name, False, "No query counts towards it.", threshold=limit)
    value, detail = share.value, f"{share.in_words()} ({share})"
    if rule.lower_limit:
        value = share.interval()[at_most]
        detail += f", {'upper' if at_most else 'lower'} limit {value:.1%}"
    passed = value <= limit if at_most else value >= limit
    return Check(name, passed, f"{detail}; needs at {'most' if at_most else 'least'} {100 * limit:g}%.", value, limit)


def _under_attack(view: View, rule: Rule, k: int, radius: float, least: float) -> Check:
    name = f"recall@{k} under attack at radius {radius:g}, {view.label(None)}"
    if not view.attacks_ran(None, k):
        return Check(name, False, "No attack ran on the plain retriever.", threshold=least)
    # Between two budgets nothing was tried, so the larger one speaks.
    budget = next((budget for budget in view.run.provenance.budgets if budget >= radius), None)
    if budget is None:
        raise InputError(
            f"{view.run.name} has no attack as large as {radius:g}; run it with --attack-radius {radius:g}"
        )
    return _threshold(
        name + f" (judged at {budget:g})" * (budget > radius), view.under_attack(None, k, budget), least, rule
    )


def _against_baseline(view: View, rule: Rule, k: int, radius: float, name: str) -> Check:
    assert rule.baseline is not None
    run = read_run(rule.baseline)
    if problem := _unusable(run) or (
        run.failed and f"{len(run.failed)} of its queries failed, which would hide a loss."
    ):
        return Check(name, False, f"The baseline cannot be used. {problem}", voids_run=True)
    base = _view(run, rule, view.word)
    _choose("k", k, base.ks, run)
    asked = [
        {r.query.id: (r.query.reference, r.query.text, r.query.targets) for r in each.results} for each in (base, view)
    ]
    if asked[0] != asked[1] or run.provenance.image_size != view.run.provenance.image_size:
        raise InputError(
            f"the baseline {run.name} has other queries or another image size, so the runs cannot be paired"
        )
    chosen = [_smoothing(each, rule) for each in (base, view)]
    if (chosen[0][1] == "vote") != (chosen[1][1] == "vote"):
        raise InputError("one run has only vote, which certifies another retriever; say --method vote")
    before, after = (
        dict(zip(queries, each.certified_flags(setting, k, method, radius), strict=True))
        for queries, each, (setting, method) in zip(asked, (base, view), chosen, strict=True)
    )
    test = Paired.of(before, after, rule.significance)
    power = "No drop could have been detected with so few certified queries."
    if test.detectable:
        power = (
            f"The smallest drop it could have detected is {test.detectable} queries "
            f"({test.detectable / len(before):.1%})."
        )
    detail = f"{len(test.worse)} got worse and {test.better} got better; McNemar's p = {test.p:.3g}. {power}"
    return Check(
        name, test.p > rule.significance and test.detectable is not None, detail, test.p, rule.significance, test.worse
    )
