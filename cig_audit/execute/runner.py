"""The driver: it alone reads the user's files and writes the run."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from cig_audit.audit.auditor import Auditor
from cig_audit.audit.job import Done, Job, query_record
from cig_audit.config.reading import of_stored_run
from cig_audit.config.settings import Settings
from cig_audit.execute import forecast, provenance
from cig_audit.execute.illustrator import Illustrator
from cig_audit.execute.prepared import PreparedRun
from cig_audit.execute.watch import Watch
from cig_audit.prepare.inputs import read_inputs
from cig_audit.progress import Progress, say
from cig_audit.storage.outputs import write_outputs
from cig_audit.storage.store import Store, read_run
from cig_core.errors import InputError, QueryError, RunError
from reports.records import QueryResult


def audit(settings: Settings, report: bool = True) -> None:
    """Runs the audit, or what is left of it."""
    folder = settings.machine.out
    assert folder is not None
    inputs = read_inputs(settings.data, settings.retriever.pseudo_targets)
    with Store(folder) as store:
        earlier = store.header()
        if earlier:
            _refuse_mixing(folder, settings.differences(of_stored_run(earlier.settings, {})))
        run = PreparedRun.open(settings, inputs)
        record = provenance.describe(run)
        if earlier:
            found = provenance.content_differences(earlier.provenance, record, run)
            _refuse_mixing(folder, found + provenance.version_differences(earlier.provenance, record))
            run, record = run.continuing(earlier.provenance), earlier.provenance
        else:
            record = provenance.with_fingerprint(run, record)
        for notice in record.notices:
            say(f"Note: {notice}")
        store.begin(settings.stored(), record)
        finished, watch = store.finished(), Watch(run, store, record)
        try:
            _work_through(run, store, watch, [position for position in inputs.order if position not in finished])
            watch.at_end()
        except (KeyboardInterrupt, RunError, InputError):  # or the files of an earlier attempt would stand
            with suppress(RunError):
                write_outputs(read_run(folder), folder)
            raise
        write_outputs(read_run(folder), folder, report)


def dry_run(settings: Settings) -> Iterator[str]:
    run = PreparedRun.open(settings, read_inputs(settings.data, settings.retriever.pseudo_targets))
    record = provenance.describe(run)
    yield from (f"Note: {notice}" for notice in record.notices)
    yield forecast.in_words(run, forecast.expected_seconds(run, run.inputs.order))
    yield from forecast.outlook(run)


def _refuse_mixing(folder: Path, differences: list[str]) -> None:
    if differences:
        raise InputError(f"{folder} holds another run: {'; '.join(differences)}. Choose another --out")


def _work_through(run: PreparedRun, store: Store, watch: Watch, todo: list[int]) -> None:
    if not todo:
        return say("Every query is already done.")
    seconds = forecast.expected_seconds(run, todo)
    say(forecast.in_words(run, seconds))
    illustrator, planned = Illustrator(run), run.context.planned
    with Progress("Auditing", planned, "queries", planned - len(todo), sum(seconds.values())) as progress:

        def save(done: Done) -> None:
            result = _with_index_agreement(run, done)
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

        for done in _execute(run, jobs()):
            save(done)


def _execute(run: PreparedRun, jobs: Iterable[Job]) -> Iterator[Done]:
    if run.settings.machine.ray:
        from cig_audit.execute.cluster import spread

        return spread(run, jobs)
    return map(Auditor(run.retriever, run.context).audit, jobs)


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
