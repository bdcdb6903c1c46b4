"""What a reader must know before trusting a run's figures."""

from collections import Counter
from collections.abc import Iterator

from reports.measures.attacks import select_trials
from reports.measures.frequent_winners import frequent_winners
from reports.measures.numbers import counted, listed
from reports.measures.views import views
from reports.records import AttackRecord, PipelineRecord, Run


def why_void(run: Run) -> str | None:
    """Why nothing may be concluded from the run, if that is so."""
    return next(_voiding(run), None)


def _voiding(run: Run) -> Iterator[str]:
    if run.contradictions:
        cases = [_case(attack) for attack in run.contradictions]
        yield (
            f"CONTRADICTION: {counted(len(cases), 'attack')} won inside a certified radius: {listed(cases, 3)}. Do not "
            "rely on any certificate of this run. Either the retriever is not one fixed function, or cig-audit has a "
            "bug."
        )
    if run.changed:
        yield f"Not to be relied on: {run.changed}."
    if run.missing:
        yield (
            f"Incomplete: {run.missing:,} of {run.provenance.planned:,} queries have not been audited. The same "
            "command resumes the run."
        )


def _case(attack: AttackRecord) -> str:
    noise = f", σ = {attack.sigma:g}" if attack.sigma else ""
    return f'query "{attack.query}" at K = {attack.k}{noise} ({", ".join(attack.contradicts)})'


def alarms(run: Run) -> Iterator[str]:
    """What a reader must see before anything else."""
    yield from _voiding(run)
    if run.failed:
        first = run.failed[0]
        count = len(run.failed)
        yield f'{count:,} of the queries failed, and count as not certified. Query "{first.id}": {first.error}'
    if untried := run.provenance.untried:
        asked = untried + run.provenance.planned
        yield f"The time limit left {untried:,} of {asked:,} queries untried. Nothing here says that they are safe."
    yield from (winner.warning for winner in frequent_winners(run))
    if run.provenance.weights == "random":
        yield "The model has random weights, so these figures say nothing about any trained model."


def cautions(run: Run) -> Iterator[str]:
    yield from run.provenance.notices
    yield from run.provenance.given_up
    yield from _of_queries(run)
    yield from _of_attacks(run)
    yield from of_users_bounds(run)


def of_users_bounds(run: Run) -> Iterator[str]:
    for name, attacks in run.contradicted_bounds.items():
        yield f"An attack contradicts your bound {name}, with the picture {attacks[0].file}."
    trials = (trial for view in views(run) for trial in select_trials(view, "pixels", norm="l2"))
    if run.provenance.users_bounds and not any(trial.retriever.kind == "smoothed" for trial in trials):
        yield "No attack tested your own bounds. That takes --threat pixels, against the smoothed retriever."


def _of_queries(run: Run) -> Iterator[str]:
    queries = [result.query for result in run.results]
    untargeted = [query.id for query in queries if not query.targets]
    if 0 < len(untargeted) < len(queries):
        yield f"These queries have no target, so only their top result's stability is audited: {listed(untargeted)}."
    if untargeted and run.provenance.unlabelled_target == "own" and run.provenance.draws_noise:
        yield (
            "For a query with no target, this run protected each retriever's own first result. That result need not "
            "be the plain retriever's, or a good one."
        )
    if seen := [query.id for query in queries if query.trained_on]:
        yield (
            f"The hardened model was trained on the pictures of {counted(len(seen), 'query', 'queries')}, which "
            f"flatters it: {listed(seen, 10)}."
        )
    for view in views(run):
        for k in view.ks:
            if names := view.without_rivals(k):
                yield (
                    f"At K = {k}, {len(names):,} of {len(view.results):,} queries rank so few items in the "
                    f"{view.scope} that any retriever gets them right. Their results there mean nothing."
                )
    for notice, count in Counter(query.notice for query in queries if query.notice).items():
        yield f"{notice} That concerns {count:,} of the queries."


def _of_attacks(run: Run) -> Iterator[str]:
    attacks = [attack for result in run.results for attack in result.attacks]
    kinds = Counter((attack.retriever, attack.outcome == "not-run", attack.note) for attack in attacks)
    for (retriever, not_run, note), count in kinds.items():
        which = f"{counted(count, 'attack')} on the {retriever} retriever"
        if not_run:
            yield f"{which} could not run: {note}."
        elif note:
            yield f"In {which}, {note}; success was judged on the true pipeline."
    if count := sum(attack.bad_gradient for attack in attacks):
        yield (
            f"{counted(count, 'attack')} met a zero or NaN gradient. Their queries are not counted as having "
            "withstood anything."
        )
    if count := sum(attack.masked_gradients for attack in attacks):
        yield (
            f"In {counted(count, 'case')}, an attack without the retriever's gradients beat the one with them. Its "
            "gradients are masked, so it is weaker than the gradient attacks make it look."
        )
    if count := sum(attack.unconfirmed for attack in attacks):
        yield (
            f"{counted(count, 'attack')} seemed to win inside a certified radius, but the samples could not confirm "
            "it. Repeat the audit with a larger n."
        )


def not_covered(run: Run, defended: PipelineRecord | None, audited: bool = True) -> Iterator[str]:
    """What a retriever's certificates say nothing of, for the report and for a server's guarantee.

    `defended` is None where there are none to believe. Without `audited`, only a request's own are meant."""
    options = run.options
    if defended is None:
        yield "Any attack that is stronger than ours."
        return
    yield "A larger change, a crop, a shift, a picture of another size, or a changed text."
    if audited:
        yield from _beyond_the_audit(run, defended)
    if defended.keeps is not None:
        yield "The order of the results, and those that the guard keeps: both come from the plain retriever."
    if defended.votes:
        yield (
            f"Many tries: of Q requests, one loses a certified result with a chance of up to Q × {options.beta:g}, and "
            f"one gets a false certificate with a chance of up to Q × {options.alpha:g}."
        )


def _beyond_the_audit(run: Run, defended: PipelineRecord) -> Iterator[str]:
    planted = run.options.planted if defended.takes_requests else 0
    added = f"more than {counted(planted, 'planted picture')}" if planted else "added items"
    yield f"Queries that were not audited, and a gallery with changed items or with {added}."
    if count := sum(bool(result.query.excluded) for result in run.results):
        yield (
            "A request that does not exclude what the audit left out of the results, such as the query's own picture "
            f"({counted(count, 'query', 'queries')})."
        )
    covered = {row.query: row.upload_steps is not None for result in run.results for row in result.certificates}
    if not any(covered.values()):
        yield "The resize: sizes are those of the model's input, and not of the uploaded file."
    elif count := sum(not each for each in covered.values()):
        yield f"The resize of {counted(count, 'query', 'queries')}, which count as not certified."
