"""One check for each threshold of a rule, and for each thing that would make a threshold pass by accident."""

from collections.abc import Iterator

from cig_audit.gate.baseline import against_baseline
from cig_audit.gate.rules import Rule
from cig_audit.gate.selection import Selection
from cig_core.errors import InputError
from reports.gate_files import Check
from reports.numbers import Share, listed
from reports.sections.tables import label
from reports.statistics.attacks import PLAIN, RetrieverKey
from reports.statistics.views import View


def checks(chosen: Selection) -> Iterator[Check]:
    rule = chosen.rule
    if rule.method is not None:
        chosen.choose("method", rule.method, chosen.run.provenance.methods)
    yield from _meaningful_k(chosen)
    yield from _unconditional(chosen)
    yield from _held_out(chosen)
    if rule.of_certificates:
        yield from _of_certificates(chosen)
    if rule.min_clean_recall is not None:
        yield from _clean_recall(chosen, rule.min_clean_recall)
    if rule.min_attacked_recall is not None:
        yield _attacked_recall(chosen, rule.min_attacked_recall)


def _meaningful_k(chosen: Selection) -> Iterator[Check]:
    names = [name for view in chosen.views for name in view.without_rivals(chosen.k)]
    cause = f"rank so few items that any retriever has the target in its top {chosen.k}"
    if len(names) == sum(len(view.results) for view in chosen.views):
        raise InputError(f"the queries of {chosen.run.name} {cause}; gate on a smaller K, or use a larger gallery")
    if names:
        yield Check(f"K = {chosen.k} can tell right from wrong", False, f"These queries {cause}: {listed(names)}.")


def _judges_noise(chosen: Selection) -> bool:
    """Whether some threshold of the rule is about a smoothed or served retriever."""
    rule = chosen.rule
    of_clean = rule.min_clean_recall is not None and _clean_retrievers(chosen) != ["plain"]
    of_attacks = rule.min_attacked_recall is not None and _serves(chosen)
    return rule.of_certificates or of_clean or of_attacks


def _unconditional(chosen: Selection) -> Iterator[Check]:
    smoothing = chosen.smoothing if _judges_noise(chosen) else None
    view = chosen.views[0]
    if view.conditional(smoothing) and not chosen.rule.allow_conditional:
        name = f"results are unconditional ({view.label(smoothing)})"
        yield Check(name, False, "They are conditional; --allow-conditional accepts that.")


def _held_out(chosen: Selection) -> Iterator[Check]:
    names = [result.query.id for view in chosen.views for result in view.results if result.query.trained_on]
    if names and _judges_noise(chosen) and not chosen.rule.allow_trained_on:
        detail = (
            f"The student was trained on the pictures of these queries, which flatters it: {listed(names)}. "
            "Use other pictures, or accept that with --allow-trained-on."
        )
        yield Check("the queries are new to the student", False, detail)


def _of_certificates(chosen: Selection) -> Iterator[Check]:
    rule = chosen.rule
    if not chosen.run.options.certify:
        yield Check("the run has certificates", False, "It was made with --no-certify, so nothing was proved.")
        return
    if rule.min_certified_recall is not None:
        yield _certified_share(chosen, chosen.view("recall"), rule.min_certified_recall)
    if rule.min_certified_stability is not None:
        yield _certified_share(chosen, chosen.view("stability"), rule.min_certified_stability)
    for view in chosen.views:
        which = f"at K = {chosen.k}" if view.word == "recall" else f"at K = {chosen.k}, queries with no target"
        if rule.max_abstention is not None:
            yield _abstention(chosen, view, which, rule.max_abstention)
        if rule.baseline is not None:
            yield against_baseline(chosen, view, which, rule.baseline)


def _certified_share(chosen: Selection, view: View, least: float) -> Check:
    name = f"certified {view.word}@{chosen.k} at {chosen.size} ({chosen.certificate_label})"
    share, remark = Share.of(chosen.certified(view).values()), ""
    if chosen.rule.steps is not None and (names := chosen.uncovered(view)):
        remark = f" These count as not certified, since their resize is not covered: {listed(names)}."
    return _at_least(name, share, least, chosen.rule, remark)


def _abstention(chosen: Selection, view: View, which: str, most: float) -> Check:
    if view.stop_radius:
        raise InputError(f"{chosen.run.name} stopped at radius {view.stop_radius:g}, and says nothing of abstention")
    name = f"abstention {which} ({chosen.certificate_label})"
    share = view.abstention(chosen.smoothing, chosen.k, chosen.method)
    if share.value is None:
        return Check(name, False, "No query counts towards it.", threshold=most)
    value, detail = share.value, f"{share.in_words()} ({share})"
    if chosen.rule.lower_limit:
        value = share.interval()[1]
        detail += f", upper limit {value:.1%}"
    return Check(name, value <= most, f"{detail}; needs at most {100 * most:g}%.", value, most)


def _serves(chosen: Selection) -> bool:
    """Whether the served retriever is deployed, hardened, or named by the rule."""
    method = chosen.rule.method
    named = method is not None and chosen.run.provenance.method(method).certifies == "served"
    return named or chosen.run.options.deployed == "served" or chosen.run.options.hardened is not None


def _clean_retrievers(chosen: Selection) -> list[str]:
    """The deployed retriever and, so that the original's recall cannot stand in for it, a hardened one."""
    options = chosen.run.options
    if options.deployed != "served" and _serves(chosen):
        return [options.deployed, "served"]
    return [options.deployed]


def _clean_recall(chosen: Selection, least: float) -> Iterator[Check]:
    view, k = chosen.view("recall"), chosen.k
    for retriever in _clean_retrievers(chosen):
        if retriever == "plain":
            name, share = f"clean recall@{k}, {view.label(None)}", Share.of(view.plain_flags(k))
        elif retriever == "served":
            name = f"clean recall@{k} of served requests ({view.label(chosen.smoothing)})"
            share = view.served_recall(chosen.smoothing, k)
        else:
            method = chosen.method
            if view.certifies(method) == "served":
                method = chosen.run.provenance.methods[0]
            name = f"clean recall@{k} ({method}, {view.label(chosen.smoothing)})"
            share = view.smoothed_recall(chosen.smoothing, k, method)
        yield _at_least(name, share, least, chosen.rule)


def _attacked_recall(chosen: Selection, least: float) -> Check:
    view, rule = chosen.view("recall"), chosen.rule
    retriever = RetrieverKey("served", chosen.smoothing) if _serves(chosen) else PLAIN
    attack = f"the threat {rule.threat}" if rule.threat else "attack"
    name = f"recall@{chosen.k} under {attack}"
    trial = chosen.trial(view, retriever)
    if trial is None:
        detail = f"No such attack ran on the {retriever.kind} retriever."
        return Check(f"{name}, {label(view, retriever)}", False, detail, threshold=least)
    budget, size = chosen.budget(trial)
    return _at_least(f"{name}{size}, {label(view, retriever)}", trial.left(budget), least, rule)


def _at_least(name: str, share: Share, least: float, rule: Rule, remark: str = "") -> Check:
    if share.value is None:
        return Check(name, False, "No query counts towards it.", threshold=least)
    value, detail = share.value, f"{share.in_words()} ({share})"
    if rule.lower_limit:
        value = share.interval()[0]
        detail += f", lower limit {value:.1%}"
    return Check(name, value >= least, f"{detail}; needs at least {100 * least:g}%.{remark}", value, least)
