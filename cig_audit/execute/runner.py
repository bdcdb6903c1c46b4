"""The driver: it alone reads the user's files and writes the run."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cig_audit.audit.auditor import Auditor
from cig_audit.audit.job import Done, Job, query_record
from cig_audit.config.reading import of_stored_run
from cig_audit.config.settings import Settings
from cig_audit.execute import forecast, lanes, provenance, time_limit
from cig_audit.execute.illustrator import Illustrator
from cig_audit.execute.outlook import outlook
from cig_audit.execute.prepared import PreparedRun
from cig_audit.execute.timings import Timings
from cig_audit.execute.watch import Watch
from cig_audit.execute.weakest import weakest_left
from cig_audit.prepare.inputs import Inputs, read_inputs
from cig_audit.progress import Progress, say
from cig_audit.storage.outputs import write_outputs
from cig_audit.storage.store import Header, Store, read_run
from cig_core.errors import InputError, QueryError, RunError
from reports.records import Provenance, QueryResult


def audit(
    settings: Settings, report: bool = True, started: float | None = None, flags: tuple[str, ...] | None = None
) -> None:
    """Runs the audit, or what is left of it. A time limit counts from `started`, by time.monotonic().

    `flags` names the settings that the command line gave."""
    folder, started = settings.machine.out, started or time.monotonic()
    assert folder is not None
    inputs = read_inputs(settings.data, settings.retriever.pseudo_targets)
    with Store(folder) as store:
        timings = None
        if earlier := store.header():
            run, record = _resumed(settings, inputs, earlier), earlier.provenance
        else:
            fitted = time_limit.fit(PreparedRun.open(settings, inputs), started)
            run, timings = fitted.run, fitted.timings
            record = provenance.with_fingerprint(run, _described(fitted))
        for notice in (*record.notices, *record.given_up):
            say(f"Note: {notice}")
        store.begin(run.settings.stored(), record.model_copy(update={"flags": flags}))
        finished, watch = store.finished(), Watch(run, store, record)
        todo = [position for position in run.inputs.order if position not in finished]
        try:
            _work_through(run, store, watch, todo, timings)
            _attack_the_weakest(run, store, watch)
            watch.at_end()
        except (KeyboardInterrupt, RunError, InputError):  # or the files of an earlier attempt would stand
            with suppress(RunError):
                write_outputs(read_run(folder), folder)
            raise
        write_outputs(read_run(folder), folder, report)


def dry_run(settings: Settings, started: float | None = None) -> Iterator[str]:
    started = started or time.monotonic()
    inputs = read_inputs(settings.data, settings.retriever.pseudo_targets)
    fitted = time_limit.fit(PreparedRun.open(settings, inputs), started)
    run, record = fitted.run, _described(fitted)
    yield from (f"Note: {notice}" for notice in (*record.notices, *record.given_up))
    yield forecast.in_words(run, forecast.expected_seconds(run, run.inputs.order, fitted.timings))
    yield from outlook(run)


def _described(fitted: time_limit.Fitted) -> Provenance:
    cuts = {"asked_for": fitted.asked_for, "given_up": fitted.given_up}
    return provenance.describe(fitted.run).model_copy(update=cuts)


def _resumed(settings: Settings, inputs: Inputs, earlier: Header) -> PreparedRun:
    """Refuses anything but the same run. It keeps its methods, and what a time limit chose for it."""
    folder, before = settings.machine.out, earlier.provenance
    assert folder is not None
    _refuse_mixing(folder, settings.differences(of_stored_run(earlier.settings | before.asked_for, {})))
    run = PreparedRun.open(settings, inputs).cut_to({key: earlier.settings[key] for key in before.asked_for})
    now = provenance.describe(run)
    found = provenance.content_differences(before, now, run)
    if before.surrogate_digest != now.surrogate_digest:
        found.append("the model of --transfer-from changed")
    _refuse_mixing(folder, found + provenance.version_differences(before, now))
    return run.continuing(before)


def _refuse_mixing(folder: Path, differences: list[str]) -> None:
    if differences:
        raise InputError(f"{folder} holds another run: {'; '.join(differences)}. Choose another --out")


def _work_through(run: PreparedRun, store: Store, watch: Watch, todo: list[int], timings: Timings | None) -> None:
    if not todo:
        return say("Every query is already done.")
    seconds = forecast.expected_seconds(run, todo, timings)
    say(forecast.in_words(run, seconds))
    illustrator, planned = Illustrator(run), run.context.planned
    with Progress("Auditing", planned, "queries", planned - len(todo), sum(seconds.values())) as progress:

        def save(done: Done) -> None:
            result = _with_reference_digest(run, _with_index_agreement(run, done))
            store.save(result, done.blobs | illustrator.pictures(result))
            if result.query.error:
                say(f'Query "{result.query.id}" failed: {result.query.error}')
            watch.after(result.query)
            progress.advance(expected=seconds[result.query.position])

        def jobs() -> Iterator[Job]:
            for position in todo:
                try:
                    yield run.job(position)
                except (InputError, QueryError) as error:  # an image whose header was sound, but whose body is not
                    query, ids = run.inputs.task.queries[position], run.context.ids
                    record = query_record(query, position, run.attacked(position), ids)
                    save(Done(QueryResult(query=record.model_copy(update={"error": str(error)}))))

        for done in _execute(run, jobs(), len(todo)):
            save(done)


def _attack_the_weakest(run: PreparedRun, store: Store, watch: Watch) -> None:
    """Which they are is known only once every query has its certificates."""
    count = run.settings.weakest
    weakest = weakest_left(read_run(store.folder), count) if count else []
    if not weakest:
        return
    illustrator = Illustrator(run)
    jobs = (replace(run.job(result.query.position), earlier=result) for result in weakest)
    with Progress("Attacking the weakest", len(weakest), "queries") as progress:
        for done in _execute(run, jobs, len(weakest)):
            store.save(done.result, done.blobs | illustrator.pictures(done.result))
            if done.result.query.error:
                say(f'Query "{done.result.query.id}" failed: {done.result.query.error}')
            watch.after(done.result.query)
            progress.advance()


def _execute(run: PreparedRun, jobs: Iterable[Job], count: int) -> Iterator[Done]:
    if run.settings.machine.ray:
        from cig_audit.execute.cluster import spread

        return spread(run, jobs)
    if lanes.suit(run, count):
        return lanes.side_by_side(run, jobs)
    return map(Auditor(run.retriever, run.context).audit, jobs)


def _with_reference_digest(run: PreparedRun, result: QueryResult) -> QueryResult:
    """By it, a gate tells whether a baseline was asked the same. Only the driver reads the user's files."""
    try:
        digest = run.inputs.task.queries[result.query.position].reference.digest()
    except InputError:  # the file has gone since
        return result
    return result.model_copy(update={"query": result.query.model_copy(update={"reference_digest": digest})})


def _with_index_agreement(run: PreparedRun, done: Done) -> QueryResult:
    """Certificates assume exact search, so an approximate index is asked the plain query, and compared."""
    index, vector, vectors = run.context.index, done.plain_vector, run.context.vectors
    if index is None or vector is None or vectors is None:
        return done.result
    excluded, ks = run.inputs.task.queries[done.result.query.position].excluded, run.settings.certificates.k
    depth = max(ks) + len(excluded)
    exact, found = (
        [row for row in rows if row not in excluded]
        for rows in (
            (-(vectors @ vector)).argsort(kind="stable")[:depth].tolist(),
            index.search(vector[None], depth)[0],
        )
    )
    agrees = {"index_agrees": {k: set(exact[:k]) == set(found[:k]) for k in ks}}
    rankings = [each.model_copy(update=agrees) if each.retriever == "plain" else each for each in done.result.rankings]
    return done.result.model_copy(update={"rankings": tuple(rankings)})
