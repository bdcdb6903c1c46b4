"""The driver: it alone reads the user's files and writes the run."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from cig_audit.audit.auditor import Auditor
from cig_audit.audit.job import Done, Job, query_record
from cig_audit.config.settings import Settings
from cig_audit.execute import forecast, provenance
from cig_audit.execute.illustrator import Illustrator
from cig_audit.execute.session import Session
from cig_audit.prepare.inputs import read_inputs
from cig_audit.progress import Progress, say
from cig_audit.storage.outputs import write_outputs
from cig_audit.storage.store import Store, read_run
from cig_core.errors import InputError, QueryError, RunError
from reports.records import QueryResult


def audit(settings: Settings, report: bool = True) -> None:
    """Runs the audit, or what is left of it."""
    assert settings.out is not None
    inputs = read_inputs(settings)
    with Store(settings.out) as store:
        earlier = store.header()
        if earlier:
            _refuse_mixing(settings.out, provenance.setting_differences(earlier[0], settings))
        session = Session.open(settings, inputs)
        record = provenance.describe(session)
        if earlier:
            found = provenance.content_differences(earlier[1], record, settings.precision)
            _refuse_mixing(settings.out, found + provenance.version_differences(earlier[1], record))
            record = earlier[1]
        for notice in record.notices:
            say(f"Note: {notice}")
        store.begin(provenance.stored_settings(settings), record)
        finished = store.finished()
        try:
            _work_through(session, store, [position for position in inputs.order if position not in finished])
        except KeyboardInterrupt:
            with suppress(RunError):
                write_outputs(read_run(settings.out), settings.out)
            raise
        write_outputs(read_run(settings.out), settings.out, report)


def dry_run(settings: Settings) -> Iterator[str]:
    session = Session.open(settings, read_inputs(settings))
    record = provenance.describe(session)
    yield from (f"Note: {notice}" for notice in record.notices)
    yield forecast.in_words(session, forecast.expected_seconds(session, session.inputs.order))
    yield from forecast.outlook(session, record.methods)


def _refuse_mixing(folder: Path, differences: list[str]) -> None:
    if differences:
        raise InputError(f"{folder} holds another run: {'; '.join(differences)}. Choose another --out")


def _work_through(session: Session, store: Store, todo: list[int]) -> None:
    if not todo:
        return say("Every query is already done.")
    seconds = forecast.expected_seconds(session, todo)
    say(forecast.in_words(session, seconds))
    illustrator, planned = Illustrator(session), session.context.planned
    with Progress("Auditing", planned, "queries", planned - len(todo), sum(seconds.values())) as progress:

        def save(done: Done) -> None:
            result = _with_index_agreement(session, done)
            store.save(result, done.blobs | illustrator.pictures(result))
            if result.query.error:
                say(f'Query "{result.query.id}" failed: {result.query.error}')
            progress.advance(expected=seconds[result.query.position])

        def jobs() -> Iterator[Job]:
            for position in todo:
                try:
                    yield session.job(position)
                except (InputError, QueryError) as error:  # an image whose header was sound, but whose body is not
                    query, ids = session.inputs.task.queries[position], session.context.ids
                    record = query_record(query, position, session.attacked(position), ids)
                    save(Done(QueryResult(query=record.model_copy(update={"error": str(error)}))))

        for done in _execute(session, jobs()):
            save(done)


def _execute(session: Session, jobs: Iterable[Job]) -> Iterator[Done]:
    if session.context.settings.ray:
        from cig_audit.execute.cluster import spread

        return spread(session, jobs)
    return map(Auditor(session.subject, session.context).audit, jobs)


def _with_index_agreement(session: Session, done: Done) -> QueryResult:
    """Certificates assume exact search, so an approximate index is asked the plain query, and compared."""
    index, vector, vectors = session.inputs.shelf.index, done.plain_vector, session.context.vectors
    if index is None or index.search is None or vector is None or vectors is None:
        return done.result
    excluded, ks = session.inputs.task.queries[done.result.query.position].excluded, session.context.settings.k
    depth = max(ks) + len(excluded)
    exact, found = (
        [row for row in rows.tolist() if row not in excluded]
        for rows in ((-(vectors @ vector)).argsort(kind="stable")[:depth], index.search(vector, depth))
    )
    agrees = {"index_agrees": {k: set(exact[:k]) == set(found[:k]) for k in ks}}
    rankings = [each.model_copy(update=agrees) if each.retriever == "plain" else each for each in done.result.rankings]
    return done.result.model_copy(update={"rankings": tuple(rankings)})
