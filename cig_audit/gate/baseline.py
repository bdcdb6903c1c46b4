"""Compares a run's certificates and attacks with an earlier run's, query by query, if both were asked the same."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cig_audit.gate import outcomes
from cig_audit.gate.outcomes import NoAttackOfThatSize, Outcomes, Selection
from cig_audit.settings.files import each_of
from cig_audit.settings.run import AttackSettings
from cig_audit.store import read_run
from cig_core.errors import InputError
from reports.export.gate import Check, Note, ShareChange
from reports.measures.attacks import Trial
from reports.measures.numbers import Paired, Share, counted, listed
from reports.measures.views import View, step_size
from reports.records import QueryRecord, Run
from reports.summary.cautions import why_void
from reports.wording import capital

# Runs that differ in any other setting of the attacks cannot be paired.
_CHOOSE_WHAT_IS_ATTACKED = {"threat", "attack_retriever", "attack_queries", "attack_weakest", "promote"}
_MORE_IS_STRONGER = {"attack_steps", "attack_draws", "attack_requests", "attack_samples", "attack_upload_steps"}
_MORE_IS_STRONGER |= {"attack_edits", "attack_planted"}
_EACH_ADDS_AN_ATTACK = {"attack_radius", "attack_linf", "attack_with", "ranks_only", "transfer_from"}
_NAME = "no worse than the baseline"


@dataclass(frozen=True)
class GalleryChange:
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    sentences: tuple[str, ...] = ()

    @classmethod
    def between(cls, baseline: Run, run: Run) -> "GalleryChange":
        then, now = baseline.gallery_ids(), run.gallery_ids()
        if then is None or now is None:
            return cls(sentences=("The gallery has changed. How is not known, as one of the runs does not list it.",))
        added, removed = tuple(sorted({*now} - {*then})), tuple(sorted({*then} - {*now}))
        sentences = [
            f"The gallery {verb} {counted(len(names), 'item')}: {listed(names)}."
            for verb, names in (("gained", added), ("lost", removed))
            if names
        ]
        return cls(added, removed, tuple(sentences or ["The gallery has the same ids, but other pictures."]))

    def retires(self, query: QueryRecord) -> bool:
        """Whether it can no longer be asked: its reference is gone, or all its targets are."""
        return query.reference in self.removed or (bool(query.targets) and {*query.targets} <= {*self.removed})

    def without(self, query: QueryRecord) -> QueryRecord:
        """The query, apart from the items that only one of the galleries has."""
        changed = {*self.added, *self.removed}
        kept = {field: sorted({*getattr(query, field)} - changed) for field in ("targets", "excluded")}
        return query.model_copy(update=kept)


def other_gallery(baseline: Run, run: Run) -> str | None:
    then, now = baseline.provenance, run.provenance
    # Another model brings other vectors in its index, so the ids and pictures decide wherever both runs have them.
    same_pictures = bool(then.gallery_digest) and then.gallery_digest == now.gallery_digest
    if then.gallery_size != now.gallery_size:
        return f"the gallery had {then.gallery_size:,} items, and has {now.gallery_size:,}"
    if then.hashes["gallery"] != now.hashes["gallery"] and not same_pictures:
        return "the gallery's pictures or ids differ"
    return None


def other_queries(baseline: Run, run: Run, change: GalleryChange) -> Iterator[str]:
    before, after = ({result.query.id: result.query for result in each.results} for each in (baseline, run))
    dropped = [name for name, query in before.items() if name not in after and not change.retires(query)]
    if len(dropped) > run.provenance.untried:  # those that a time limit left out count as lost instead
        yield f"only the baseline has the queries {listed(dropped)}"
    added = [name for name in after if name not in before]
    if added := [name for name in added if not {after[name].reference, *after[name].targets} & {*change.added}]:
        yield f"the baseline lacks the queries {listed(added)}"
    pairs = [(change.without(before[name]), change.without(after[name])) for name in before if name in after]
    hashed = [(then, now) for then, now in pairs if then.reference_digest and now.reference_digest]
    for field, words, compared in (
        ("text", "text differs", pairs),
        ("targets", "targets differ", pairs),
        ("reference_digest", "reference picture differs", hashed),
        ("excluded", "excluded items differ", hashed),
    ):
        if names := [now.id for then, now in compared if getattr(then, field) != getattr(now, field)]:
            yield f"the {words} in the queries {listed(names)}"
    if len(hashed) < len(pairs) and baseline.provenance.hashes["queries"] != run.provenance.hashes["queries"]:
        yield "the queries' reference pictures, exclusions or order (which the seed sets) differ"


def other_first_results(earlier: View, later: View) -> list[str]:
    """The queries with no target for which the two plain retrievers have other first results."""
    then, now = ({each.query: each.target for each in view.rankings(None) if each} for view in (earlier, later))
    return [name for name in then if name in now and then[name] != now[name]]


def weaker_certificates(earlier: Selection, chosen: Selection) -> Iterator[str]:
    """What would let a worse retriever reach the same radii."""
    then, now = earlier.run.options, chosen.run.options
    retrievers = [each.certified_by(each.method) for each in (earlier, chosen)]
    if chosen.rule.steps is None and step_size(earlier.run) != step_size(chosen.run):
        yield "their image sizes differ, so equal radii are not equal changes (--steps can compare them)"
    if all(each.sampled for each in retrievers) and now.alpha > then.alpha:
        yield f"α was {then.alpha:g}, and is now a looser {now.alpha:g}"
    if all(each.votes for each in retrievers) and now.beta > then.beta:
        yield f"β was {then.beta:g}, and is now a looser {now.beta:g}"
    if retrievers[0].takes_requests and now.planted < then.planted:
        yield f"the certificates allowed for {then.planted} planted pictures, and now for {now.planted}"


def weaker_attacks(earlier: Selection, then: Trial, chosen: Selection, now: Trial) -> Iterator[str]:
    """What would let a worse retriever withstand them."""
    before, after = _attack_settings(earlier), _attack_settings(chosen)
    for key in sorted(before.keys() - _CHOOSE_WHAT_IS_ATTACKED):
        flag = key.replace("_", "-")
        if key in _MORE_IS_STRONGER:
            if after[key] < before[key]:
                yield f"{flag} was {before[key]}, and is now only {after[key]}"
        elif key in _EACH_ADDS_AN_ATTACK:
            if lost := [each for each in each_of(before[key]) if each not in each_of(after[key])]:
                yield f"only the baseline was attacked with --{flag}{'' if lost == [True] else f' {lost[0]}'}"
        elif before[key] != after[key] and after[key] != "minimal":  # which searches on where pgd stops
            yield f"{flag} was {before[key]}, and is now {after[key]}"
    if earlier.run.provenance.surrogate_digest not in ("", chosen.run.provenance.surrogate_digest):
        yield "the model of --transfer-from changed"
    for name, digest in earlier.run.provenance.users_attacks.items():
        if chosen.run.provenance.users_attacks.get(name, digest) != digest:
            yield f"the attack {name} changed"
    (budget, size), (budget_now, size_now) = outcomes.budget_of(earlier, then), outcomes.budget_of(chosen, now)
    if then.in_steps and budget_now * (1 + 1e-9) < budget:
        yield f"the baseline was judged{size}, and this run{size_now}"
    kinds = [{(row.variant, row.strength, row.access) for row in trial.records()} for trial in (then, now)]
    if names := sorted({variant or access for variant, _, access in kinds[0] - kinds[1]}):
        yield f"only the baseline met the attacks {listed(names)}"
    elif then.norm == "none":  # a worst case falls with each further change, so more of them is no fair test either
        made, made_now = _changes_made(then), _changes_made(now)
        if names := [query for query in made if made_now.get(query, made[query]) != made[query]]:
            yield f"other everyday changes were made to the queries {listed(names)}"


def _changes_made(trial: Trial) -> dict[str, set[object]]:
    rows = {trial.view.results[i].query.id: trial.rows[i] for i in trial.sample if trial.rows[i]}
    return {query: {(row.variant, row.strength, row.text) for row in own} for query, own in rows.items()}


def _attack_settings(chosen: Selection) -> dict[str, Any]:
    """With the defaults that depend on other settings filled in."""
    options = chosen.run.options
    attacks = AttackSettings.model_construct(**{key: getattr(options, key) for key in AttackSettings.model_fields})
    return dict(attacks) | {
        "attack_samples": attacks.samples(options.n if chosen.judged.sampled else sys.maxsize),
        "attack_planted": attacks.attack_planted or options.planted or chosen.k,
    }


def other_retriever(earlier: Selection, chosen: Selection) -> Iterator[str]:
    """What a reader of a pull request would want to know had changed."""
    then, now = earlier.run.provenance, chosen.run.provenance
    if then.retriever != now.retriever:
        yield f"The retriever was {then.retriever}, and is now {now.retriever}."
    elif then.hashes["weights"] != now.hashes["weights"]:
        yield "The retriever's weights or code changed."
    if earlier.run.deployed.kind != chosen.run.deployed.kind:
        yield f"What is deployed was {earlier.run.deployed.words}, and is now {chosen.run.deployed.words}."
    names = ["keep"]
    if all(any(retriever.sampled for retriever in each.pipelines) for each in (then, now)):
        names += ["sigma", "n", "serve_samples", "serve_votes"]
    for name in names:
        before, after = (each.run.settings[name] for each in (earlier, chosen))
        if before != after:
            yield f"{name.replace('_', '-')} was {before}, and is now {after}."


def compares_certificates(chosen: Selection) -> bool:
    """Those of a plain deployment's run are compared too, where it has them in the rule's unit."""
    rule = chosen.rule
    if rule.baseline is None or not rule.has_size or not chosen.run.options.certify:
        return False
    return chosen.asks_for_proof or rule.steps is None or any(view.covers_uploads for view in chosen.views)


def against_baseline(chosen: Selection, folder: Path) -> Iterator[Check | Note]:
    baseline, run = read_run(folder), chosen.run
    if run.folder and folder.samefile(run.folder):
        raise InputError(f"{run.name} is its own baseline, and could never be worse; give an earlier run's folder")
    if problem := _why_unusable(baseline):
        yield _unusable(problem)
        return
    difference = other_gallery(baseline, run)
    if difference and not chosen.rule.allow_other_gallery:
        _refuse(baseline, run, [f"{difference} (--allow-other-gallery compares them all the same)"])
    change = GalleryChange.between(baseline, run) if difference else GalleryChange()
    _refuse(baseline, run, other_queries(baseline, run, change))
    earlier = Selection(baseline, chosen.rule.model_copy(update={"k": chosen.k}))
    for view in earlier.views:
        now = next((each for each in chosen.views if each.word == view.word), replace(view, run=run, results=[]))
        yield from _Comparison(earlier, view, chosen, now, change).checks()


@dataclass(frozen=True)
class _Comparison:
    """Of the queries with targets, or of those without."""

    earlier: Selection
    then: View
    chosen: Selection
    now: View
    change: GalleryChange

    def checks(self) -> Iterator[Check | Note]:
        of_certificates = self._of_certificates()
        if of_certificates:
            yield of_certificates
        yield from self._attack_checks(of_certificates)
        # Attacks may leave a plain retriever nothing to lose, and so may a size at which the baseline certified
        # nothing. A retriever that is simply broken would then pass.
        change = of_certificates.change if of_certificates else None
        if self.now.word == "recall" and (not self.chosen.asks_for_proof or (change and not change.before.count)):
            before = outcomes.clean(self.earlier, self.then, self.earlier.judged)
            yield self._paired(before, outcomes.clean(self.chosen, self.now, self.chosen.judged))

    def _attack_checks(self, of_certificates: Check | None) -> Iterator[Check | Note]:
        try:
            of_attacks = self._of_attacks()
        except InputError as error:
            # A proof of what is deployed is reason enough to pass, and its attacks only test it.
            if not (of_certificates and self.chosen.asks_for_proof) or self.chosen.rule.threat:
                raise
            yield f"Only certificates were compared, since {error}."
            return
        if of_attacks:
            yield from of_attacks
        elif self.chosen.rule.threat or not of_certificates:
            yield _unusable(
                "It has no such attack on its deployed retriever, and no certificate that can be compared, to lose."
            )
        elif not self.chosen.asks_for_proof:
            yield "The baseline has no attack of this size, so only clean recall was compared of what is deployed."

    def _of_certificates(self) -> Check | None:
        earlier, chosen = self.earlier, self.chosen
        if not chosen.rule.has_size:
            return None
        proved_then = earlier.asks_for_proof and earlier.run.options.certify
        if proved_then and not (chosen.asks_for_proof and chosen.run.options.certify):
            detail = f"The baseline certifies {earlier.judged.words}. Of what is deployed now, nothing was certified."
            return Check(f"{_NAME}: the deployed retriever has certificates", False, detail)
        if not compares_certificates(chosen):
            return None
        if not earlier.run.options.certify and chosen.asks_for_proof:
            return _unusable("It was made with --no-certify, so it has no certificates to lose.")
        if not earlier.asks_for_proof:  # of its retrievers, the one that is judged now
            if not compares_certificates(earlier) and not chosen.asks_for_proof:
                return None
            method = chosen.method
            if method not in earlier.run.provenance.methods_and_bounds:
                method = earlier.method_of(chosen.certified_by(method))
            earlier = Selection(earlier.run, earlier.rule.model_copy(update={"method": method}))
        _refuse(earlier.run, chosen.run, weaker_certificates(earlier, chosen))
        if self.then.defended.untried or None in self.then.certificates(earlier.smoothing, earlier.k, earlier.method):
            return _unusable("Some of its queries were never certified, which would hide a loss.")
        return self._paired(outcomes.certified(earlier, self.then), outcomes.certified(chosen, self.now))

    def _of_attacks(self) -> list[Check]:
        """Empty if the baseline has none. Raises InputError if today's are weaker."""
        earlier, chosen = self.earlier, self.chosen
        try:
            if (then := outcomes.trial_of(earlier, self.then)) is None:
                return []
            before = outcomes.attacked(earlier, self.then, then)
        except NoAttackOfThatSize:
            if chosen.rule.threat or not compares_certificates(chosen):
                raise
            return []
        baseline, run = earlier.run, chosen.run
        if before.untried or not all(then.rows[i] for i in then.sample):
            _refuse(baseline, run, ["some of the baseline's attacks were never tried, which would hide a loss"])
        now = outcomes.trial_of(chosen, self.now)
        if now is None and not chosen.asks_for_proof and (unattackable := outcomes.why_lost(chosen, self.now)):
            return unattackable
        if now is None or (now.threat, now.norm) != (then.threat, then.norm):
            _refuse(baseline, run, [f"only the baseline's deployed retriever met the threat {then.threat}"])
        assert now is not None
        if chosen.rule.radius is not None and now.unit != then.unit:
            _refuse(baseline, run, ["their image sizes differ (--steps can compare them)"])
        _refuse(baseline, run, weaker_attacks(earlier, then, chosen, now))
        after = outcomes.attacked(chosen, self.now, now)
        left_out = [name for name in before.kept if name not in after.kept and name not in self._retired]
        if len(left_out) > after.untried:
            _refuse(baseline, run, [f"only the baseline attacked the queries {listed(left_out)}"])
        check = self._paired(before, after)
        return [check] if check.passed else [check, *outcomes.why_lost(chosen, self.now)]

    @cached_property
    def _retired(self) -> list[str]:
        asked = {result.query.id for result in self.chosen.run.results}
        queries = (result.query for result in self.then.results)
        return [query.id for query in queries if query.id not in asked and self.change.retires(query)]

    def _paired(self, earlier: Outcomes, found: Outcomes) -> Check:
        before = {name: bool(kept) for name, kept in earlier.kept.items() if name not in self._retired}
        after = {name: bool(found.kept.get(name)) for name in before}
        name = f"{_NAME}: {found.name}"
        if not before:
            return Check(name, False, "No query counts towards it.")
        test = Paired(before, after, self.chosen.rule.significance)
        passed, reason = _decide(test, len(before))
        differences = [*other_retriever(self.earlier, self.chosen), *self.change.sentences]
        if self._retired:
            differences.append(f"These queries went with their items, and are left out: {listed(self._retired)}.")
        if self.now.word == "stability" and (names := other_first_results(self.then, self.now)):
            differences.append(f"The plain retriever's first result has changed for the queries {listed(names)}.")
        measure = capital(found.measure)
        shares = Share.of(before.values()), Share.of(after.values())
        change = ShareChange(measure, *shares, tuple(differences), self.change.added, self.change.removed)
        worse = tuple(each for each in test.worse if each not in found.blind)
        detail = f"{len(worse)} got worse and {test.better} got better"
        if blind := len(test.worse) - len(worse):
            detail = f"{blind} could not be attacked and count as lost, {detail}"
        detail += f"; McNemar's p = {test.p:.3g}. {reason}{outcomes.untried_remark(found.untried)}{found.remark}"
        return Check(name, passed, detail, test.p, test.significance, worse, change=change)


def _decide(test: Paired, queries: int) -> tuple[bool, str]:
    if test.detectable is not None:
        smallest = f"{test.detectable} queries ({test.detectable / queries:.1%})"
        return test.p > test.significance, f"The smallest drop it could have detected is {smallest}."
    if test.could_detect_a_pure_loss:
        passed = test.better > len(test.worse)
        return passed, "With so many gains no drop could be significant, so the gains must outnumber the losses."
    if test.worse:
        return False, "The baseline kept too few queries to test against, so any loss fails."
    return True, "The baseline kept too few queries to test against, but no query got worse."


def _why_unusable(baseline: Run) -> str | None:
    if problem := why_void(baseline):
        return problem
    if baseline.failed:
        return f"{len(baseline.failed)} of its queries failed, which would hide a loss."
    if untried := baseline.provenance.untried:
        return f"A time limit left out {untried:,} of its queries, which would hide a loss."
    return None


def _unusable(problem: str) -> Check:
    return Check(_NAME, False, f"The baseline cannot be used. {problem}", voids_run=True)


def _refuse(baseline: Run, run: Run, differences: Iterable[str]) -> None:
    if found := list(differences):
        raise InputError(
            f"the run {run.name!r} cannot be paired with {baseline.name!r}: {'; '.join(found)}. "
            "Audit both with the same inputs and settings"
        )
