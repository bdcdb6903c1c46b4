"""Judges a stored run against rules. Whatever is in doubt fails."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from cig_audit.gate import outcomes
from cig_audit.gate.baseline import against_baseline, compares_certificates
from cig_audit.gate.freshness import require_fresh
from cig_audit.gate.outcomes import Outcomes, Selection
from cig_audit.gate.rules import Rule
from cig_core.errors import InputError
from reports.details import tables
from reports.export.gate import UNATTACKABLE, Check, GateVerdict, Note
from reports.measures.frequent_winners import frequent_winners
from reports.measures.numbers import Share, listed
from reports.measures.views import View, guard_keeps, views
from reports.records import Run
from reports.summary.cautions import alarms, cautions, why_void
from reports.summary.scorecard import Scorecard


def judge(run: Run, rules: Sequence[Rule], config: Path | None = None) -> GateVerdict:
    """`config` is the file that the rules came from. The run must be the audit that it describes."""
    if problem := why_void(run):
        return GateVerdict.unjudged(run.name, problem)
    doubts = require_fresh(run, config)
    of_rules = (each for rule in rules for each in checks(Selection(run, rule)))
    found = dict.fromkeys([*doubts, *of_rules, *_left_out_of_recall(run, rules), *alarms(run), *cautions(run)])
    notes = [each for each in found if isinstance(each, Note)]
    if not run.options.certify:
        notes.append("Nothing is certified: the run was made with --no-certify, and a stronger attack could do more.")
    made = [each for each in found if isinstance(each, Check)]
    scorecards = [tables.scorecard(Scorecard(view)) for view in views(run)]
    return GateVerdict(run.name, sorted(made, key=lambda check: check.name != UNATTACKABLE), notes, scorecards)


def _left_out_of_recall(run: Run, rules: Sequence[Rule]) -> Iterator[Check]:
    """Merged cells in a spreadsheet leave rows with no target, which no threshold on recall would count."""
    judged = {rule.scope for rule in rules if rule.counts("stability")}
    scopes = {rule.scope for rule in rules if rule.counts("recall") and not rule.allow_missing_targets} - judged
    queries = (result.query for result in run.results)
    if names := [query.id for query in queries if not query.targets and scopes.intersection(query.scopes)]:
        detail = (
            f"Recall leaves out these queries, whose target is empty: {listed(names)}. Fill it in, judge them with "
            "--min-certified-stability or --min-attacked-stability, or accept that with --allow-missing-targets."
        )
        yield Check("every query has a target", False, detail)


def checks(chosen: Selection) -> Iterator[Check | Note]:
    rule = chosen.rule
    yield from _users_bound(chosen)
    yield from _users_attacks(chosen)
    yield from _meaningful_k(chosen)
    yield from _not_deployed(chosen)
    yield from _unconditional(chosen)
    yield from _held_out(chosen)
    yield from _nothing_planted(chosen)
    if rule.least("certified") or rule.max_abstention is not None:
        yield from _of_certificates(chosen)
    if rule.baseline is not None:
        yield from against_baseline(chosen, rule.baseline)
    for word, least in rule.least("clean").items():
        yield from _clean(chosen, chosen.view(word, "clean"), least)
    for word, least in rule.least("attacked").items():
        yield from _attacked(chosen, chosen.view(word, "attacked"), least)


def _users_bound(chosen: Selection) -> Iterator[Check | Note]:
    name = chosen.rule.method or ""
    if attacks := chosen.run.contradicted_bounds.get(name):
        queries = listed(list(dict.fromkeys(attack.query for attack in attacks)))
        yield Check(f"your bound {name} holds", False, f"An attack contradicts it, on these queries: {queries}.")
    elif name in chosen.run.provenance.users_bounds:
        yield f"{name} is a bound of your own, whose proof cig-audit has not checked."


def _users_attacks(chosen: Selection) -> Iterator[Check]:
    """One that exceeded its budget is in no figure, though inside it it might have won."""
    run, rule = chosen.run, chosen.rule
    if (rule.least("attacked") or rule.baseline) and rule.threat in (None, "pixels"):
        attacks = (attack for result in run.results for attack in result.attacks)
        for name in dict.fromkeys(attack.variant for attack in attacks if run.is_overspent(attack)):
            yield Check(f"your attack {name} keeps to its budget", False, "It exceeded it, and so tested nothing.")


def _meaningful_k(chosen: Selection) -> Iterator[Check]:
    names = [name for view in chosen.views for name in view.without_rivals(chosen.k)]
    cause = f"rank so few items that any retriever has the target in its top {chosen.k}"
    if len(names) == sum(len(view.results) for view in chosen.views):
        raise InputError(f"the queries of {chosen.run.name} {cause}; gate on a smaller K, or use a larger gallery")
    if names:
        yield Check(f"K = {chosen.k} can tell right from wrong", False, f"These queries {cause}: {listed(names)}.")


def _not_deployed(chosen: Selection) -> Iterator[Note]:
    deployed = chosen.run.deployed
    judged = [chosen.judged]
    if chosen.run.options.certify and _reads_certificates(chosen):
        judged.append(chosen.certified_by(chosen.method))
    for other in (each for each in judged if each != deployed):
        yield f"This judges {other.words}. The run's deployment is {deployed.words}, for which that proves nothing."


def _reads_certificates(chosen: Selection) -> bool:
    rule = chosen.rule
    return bool(rule.least("certified")) or rule.max_abstention is not None or compares_certificates(chosen)


def _judges_only_plain(chosen: Selection) -> bool:
    return not chosen.judged.defended and not _reads_certificates(chosen)


def _unconditional(chosen: Selection) -> Iterator[Check]:
    view = chosen.views[0]
    smoothing = None if _judges_only_plain(chosen) or not view.smoothings else chosen.smoothing
    if view.conditional(smoothing) and not chosen.rule.allow_conditional:
        name = f"results are unconditional ({view.label(smoothing)})"
        yield Check(name, False, "They are conditional; --allow-conditional accepts that.")


def _held_out(chosen: Selection) -> Iterator[Check]:
    names = [result.query.id for view in chosen.views for result in view.results if result.query.trained_on]
    if names and not _judges_only_plain(chosen) and not chosen.rule.allow_trained_on:
        detail = (
            f"The student was trained on the pictures of these queries, which flatters it: {listed(names)}. "
            "Use other pictures, or accept that with --allow-trained-on."
        )
        yield Check("the queries are new to the student", False, detail)


def _nothing_planted(chosen: Selection) -> Iterator[Check]:
    """An item that wins every query is the most stable result of all."""
    if chosen.rule.counts("stability") or chosen.rule.baseline:
        for winner in frequent_winners(chosen.run):
            if winner.protected_for:
                yield Check(f"{winner.item} is a result worth protecting", False, winner.warning)


def _of_certificates(chosen: Selection) -> Iterator[Check]:
    rule, run = chosen.rule, chosen.run
    if not run.options.certify:
        yield Check("the run has certificates", False, "It was made with --no-certify, so nothing was certified.")
        return
    for word, least in rule.least("certified").items():
        view = chosen.view(word, "certified")
        if not chosen.asks_for_proof:
            raise InputError(
                f"{run.name} deploys the plain retriever, which no certificate covers. Gate it on "
                f"--min-attacked-{word}; or audit what you will serve, with --deployed served; or add --method "
                f"{run.headline_method} to judge {chosen.certified_by(run.headline_method).words} all the same"
            )
        yield _at_least(outcomes.certified(chosen, view), least, rule)
    if rule.max_abstention is not None:
        yield from (_abstention(chosen, view, rule.max_abstention) for view in chosen.views)


def _abstention(chosen: Selection, view: View, most: float) -> Check:
    if view.stop_radius:
        raise InputError(f"{chosen.run.name} stopped at radius {view.stop_radius:g}, and says nothing of abstention")
    which = "" if view.word == "recall" else ", queries with no target"
    name = f"abstention at K = {chosen.k}{which} ({chosen.certificate_label})"
    return _within(name, view.abstention(chosen.smoothing, chosen.k, chosen.method), chosen.rule, most, at_most=True)


def _clean(chosen: Selection, view: View, least: float) -> Iterator[Check]:
    """So that the original's recall cannot stand in for a student's, nor the reverse, it may judge both."""
    run = chosen.run
    retrievers = [run.pipeline("plain")] if run.provenance.deployed_by_default else []
    retrievers += [run.deployed, chosen.judged]
    if run.provenance.student or guard_keeps(run) is not None:
        retrievers.append(run.pipeline("served"))
    if view.word == "stability":
        retrievers = [each for each in retrievers if each.defended]
    if not retrievers:
        raise InputError(
            f"{run.name} deploys the plain retriever, which always agrees with itself; use --min-attacked-stability"
        )
    for retriever in dict.fromkeys(retrievers):
        yield _at_least(outcomes.clean(chosen, view, retriever), least, chosen.rule)


def _attacked(chosen: Selection, view: View, least: float) -> list[Check]:
    if trial := outcomes.trial_of(chosen, view):
        check = _at_least(outcomes.attacked(chosen, view, trial), least, chosen.rule)
    else:
        name = f"{outcomes.attack_measure(chosen, view)}, {chosen.label(chosen.judged)}"
        check = Check(name, False, f"No such attack ran on the {chosen.judged.name} retriever.", threshold=least)
    return [check] if check.passed else [check, *outcomes.why_lost(chosen, view)]


def _at_least(found: Outcomes, least: float, rule: Rule) -> Check:
    return _within(found.name, Share.of(found.kept.values(), found.untried), rule, least, remark=found.remark)


def _within(name: str, tried: Share, rule: Rule, limit: float, at_most: bool = False, remark: str = "") -> Check:
    """What a time limit left out counts on the side that fails."""
    share = Share(tried.count + (tried.untried if at_most else 0), tried.total + tried.untried)
    if (value := share.value) is None:
        return Check(name, False, "No query counts towards it.", threshold=limit)
    detail = f"{share.in_words()} ({share})"
    if rule.lower_limit:
        low, high = share.interval()
        value = high if at_most else low
        detail += f", {'upper' if at_most else 'lower'} limit {value:.1%}"
    detail += f"; needs at {'most' if at_most else 'least'} {100 * limit:g}%."
    passed = value <= limit if at_most else value >= limit
    return Check(name, passed, detail + outcomes.untried_remark(tried.untried) + remark, value, limit)
