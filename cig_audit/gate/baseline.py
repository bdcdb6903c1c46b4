"""Compares a run with an earlier one, query by query. Runs that were asked different things are not compared."""

from collections.abc import Iterator
from pathlib import Path

from cig_audit.gate.selection import Selection
from cig_audit.storage.store import read_run
from cig_core.errors import InputError
from reports.gate_files import Check, ShareChange
from reports.numbers import Share, listed
from reports.records import QueryRecord, Run
from reports.sections.cautions import why_void
from reports.statistics.paired import Paired
from reports.statistics.views import View, step_size


def against_baseline(chosen: Selection, view: View, which: str, folder: Path) -> Check:
    name = f"no worse than the baseline {which}, {chosen.size} ({chosen.certificate_label})"
    baseline = read_run(folder)
    if problem := _why_unusable(baseline):
        return Check(name, False, f"The baseline cannot be used. {problem}", voids_run=True)
    if differences := [*_other_inputs(baseline, chosen.run), *_weaker_claims(baseline, chosen)]:
        raise InputError(
            f"the baseline {baseline.name} and {chosen.run.name} cannot be paired: {'; '.join(differences)}. "
            "Audit the earlier retriever again with today's inputs and settings"
        )
    earlier = Selection(baseline, chosen.rule.model_copy(update={"k": chosen.k, "method": chosen.method}))
    before, after = earlier.certified(earlier.view(view.word)), chosen.certified(view)
    test = Paired.of(before, after, chosen.rule.significance)
    passed, reason = _decide(test, len(before))
    change = ShareChange(
        measure=f"Certified {view.word}@{chosen.k} at {chosen.size}",
        before=Share.of(before.values()),
        after=Share.of(after.values()),
        settings=tuple(_other_retriever(baseline, chosen.run)),
    )
    detail = f"{len(test.worse)} got worse and {test.better} got better; McNemar's p = {test.p:.3g}. {reason}"
    return Check(name, passed, detail, test.p, test.significance, test.worse, change=change)


def _decide(test: Paired, queries: int) -> tuple[bool, str]:
    if test.detectable is not None:
        smallest = f"{test.detectable} queries ({test.detectable / queries:.1%})"
        return test.p > test.significance, f"The smallest drop it could have detected is {smallest}."
    if test.could_detect_a_pure_loss:
        passed = test.better > len(test.worse)
        return passed, "With so many gains no drop could be significant, so the gains must outnumber the losses."
    if test.worse:
        return False, "The baseline certified too few queries to test against, so any loss fails."
    return True, "The baseline certified too few queries to test against, but no query got worse."


def _why_unusable(baseline: Run) -> str | None:
    if problem := why_void(baseline):
        return problem
    if not baseline.options.certify:
        return "It was made with --no-certify, so it has no certificates to lose."
    if baseline.failed:
        return f"{len(baseline.failed)} of its queries failed, which would hide a loss."
    return None


def _other_inputs(baseline: Run, run: Run) -> Iterator[str]:
    then, now = baseline.provenance, run.provenance
    # Another model brings other vectors in its index, so the ids and pictures decide wherever both runs have them.
    same_pictures = bool(then.gallery_digest) and then.gallery_digest == now.gallery_digest
    if then.gallery_size != now.gallery_size:
        yield f"the gallery had {then.gallery_size:,} items, and has {now.gallery_size:,}"
    elif then.hashes["gallery"] != now.hashes["gallery"] and not same_pictures:
        yield "the gallery's pictures or ids differ"
    before, after = ({result.query.id: result.query for result in each.results} for each in (baseline, run))
    if differences := list(_other_queries(before, after)):
        yield from differences
    elif then.hashes["queries"] != now.hashes["queries"] and not all(
        query.reference_digest for query in (*before.values(), *after.values())
    ):
        yield "the queries' reference pictures, exclusions or order (which the seed sets) differ"


def _other_queries(before: dict[str, QueryRecord], after: dict[str, QueryRecord]) -> Iterator[str]:
    if dropped := [name for name in before if name not in after]:
        yield f"only the baseline has the queries {listed(dropped)}"
    if added := [name for name in after if name not in before]:
        yield f"the baseline lacks the queries {listed(added)}"
    pairs = [(before[name], after[name]) for name in before if name in after]
    hashed = [(then, now) for then, now in pairs if then.reference_digest and now.reference_digest]
    for field, words, compared in (
        ("text", "text differs", pairs),
        ("targets", "targets differ", pairs),
        ("reference_digest", "reference picture differs", hashed),
        ("excluded", "excluded items differ", hashed),
    ):
        if names := [now.id for then, now in compared if getattr(then, field) != getattr(now, field)]:
            yield f"the {words} in the queries {listed(names)}"


def _weaker_claims(baseline: Run, chosen: Selection) -> Iterator[str]:
    """What would let a worse retriever reach the same radii."""
    run = chosen.run
    then, now = baseline.options, run.options
    if chosen.rule.steps is None and step_size(baseline) != step_size(run):
        yield "their image sizes differ, so equal radii are not equal changes (--steps can compare them)"
    if now.alpha > then.alpha:
        yield f"α was {then.alpha:g}, and is now a looser {now.alpha:g}"
    if run.provenance.method(chosen.method).certifies == "served":
        if now.beta > then.beta:
            yield f"β was {then.beta:g}, and is now a looser {now.beta:g}"
        if now.planted < then.planted:
            yield f"the certificates allowed for {then.planted} planted pictures, and now for {now.planted}"


def _other_retriever(baseline: Run, run: Run) -> Iterator[str]:
    """What a reader of a pull request would want to know had changed."""
    then, now = baseline.provenance, run.provenance
    if then.retriever != now.retriever:
        yield f"The retriever was {then.retriever}, and is now {now.retriever}."
    elif then.hashes["weights"] != now.hashes["weights"]:
        yield "The retriever's weights or code changed."
    for name in ("sigma", "n", "serve_samples", "serve_votes", "deployed"):
        before, after = (each.options.model_dump(mode="json")[name] for each in (baseline, run))
        if before != after:
            yield f"{name.replace('_', '-')} was {before}, and is now {after}."
