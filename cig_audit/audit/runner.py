"""The driver: it alone reads the user's files and writes the run."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from certify.noise import Stream
from cig_audit import thumbnails
from cig_audit.audit import forecast, provenance
from cig_audit.audit.cluster import spread
from cig_audit.audit.job import Done, Job, failed
from cig_audit.audit.prepared import PreparedRun
from cig_audit.audit.query import Auditor, work_for
from cig_audit.checks.fingerprint import answers_as_before
from cig_audit.pipeline.gallery import gallery_blobs
from cig_audit.pipeline.inputs import read_inputs
from cig_audit.progress import Progress, note, say
from cig_audit.settings.files import file_digests
from cig_audit.settings.plans import Plan
from cig_audit.settings.run import Settings
from cig_audit.settings.spec import with_student
from cig_audit.store import Store, locked, read_run, without_secrets
from cig_audit.store.outputs import REPORT, pages_digest, write_outputs
from cig_core.data.preprocessing import to_image
from cig_core.errors import InputError, QueryError, RunError
from reports import records
from reports.details.queries import weakest
from reports.measures.numbers import listed
from reports.records import Provenance, QueryRecord, QueryResult, Work

_SAMPLES_FOR_EACH_ASKED = 25  # so that the checks add at most 4% to a run
_WORKING_SHARE = 0.95  # of a time limit. The rest is for the report


def audit(asked: Settings, plan: Plan | None = None, report: bool = True) -> None:
    """Runs the audit, or what is left of it. `plan` tells how it was asked for, and when its time limit began."""
    folder = asked.machine.out
    assert folder is not None
    plan = plan or Plan([asked], folder)
    settings = with_student(asked)
    inputs = read_inputs(settings.data, settings.retriever.pseudo_targets)
    files = file_digests(asked)  # before they are loaded
    store = Store(folder)
    with locked(folder):
        if earlier := store.run():
            run, record = provenance.resumed(asked, inputs, earlier)
            if catalogue := run.context.catalogue.as_audited(earlier):
                run = replace(run, context=replace(run.context, catalogue=catalogue))
        else:
            run = PreparedRun.open(settings, inputs)
            record = provenance.with_fingerprint(run, provenance.describe(run))
        notices = tuple(dict.fromkeys((*plan.notices, *record.notices)))
        note(*notices)
        here, label = provenance.as_seen_from_here(folder), settings.machine.label or record.label
        record = record.model_copy(update={"flags": plan.flags, "folder": here, "label": label, "notices": notices})
        files = files if record.files is None else record.files
        record = record.model_copy(update={"files": files, "pages_digest": pages_digest()})
        driver = _Driver(run, asked, record, store, earlier.results if earlier else [])
        store.begin(*driver.header(), list(run.context.ids), without_secrets(asked.given("json"), plan.service_file))
        limit = settings.machine.seconds_allowed
        try:
            driver.work_until(limit and plan.started + _WORKING_SHARE * limit)
        except (KeyboardInterrupt, RunError, InputError) as error:
            if isinstance(error, InputError) and not (earlier or driver.results):
                store.discard()  # so that the folder takes the repaired input, which makes another run
            with suppress(RunError, InputError):  # or the files of an earlier attempt would stand
                write_outputs(read_run(folder), folder)
            raise
        write_outputs(read_run(folder), folder, report or (folder / REPORT).exists())  # as an interruption leaves it


def dry_run(asked: Settings) -> Iterator[str]:
    settings = with_student(asked)
    run = PreparedRun.open(settings, read_inputs(settings.data, settings.retriever.pseudo_targets))
    yield from (f"Note: {notice}" for notice in provenance.describe(run).notices)
    yield forecast.in_words(run, run.context.planned)
    if settings.attacks.attack != "none":
        yield forecast.of_attacks(run)
    yield from forecast.outlook(run)


class _Driver:
    def __init__(
        self, run: PreparedRun, asked: Settings, record: Provenance, store: Store, earlier: Sequence[QueryResult]
    ) -> None:
        self.run, self.asked, self.record, self.store = run, asked, record, store
        self.results = {result.query.position: result for result in earlier}
        self.failed_now: set[int] = set()  # an earlier failure is tried again, but only once
        self.watch = Watch(run, store, record)
        self.drawn: set[str] = set()  # the names of the pictures that are stored for the report

    def header(self) -> tuple[dict[str, Any], Provenance]:
        """The settings as they apply, and with the provenance those that were asked for otherwise."""
        applied, asked = self.run.settings.stored(), self.asked.stored()
        asked_for = {key: value for key, value in asked.items() if value != applied[key]}
        return applied, self.record.model_copy(update={"asked_for": asked_for})

    def work_until(self, end: float | None) -> None:
        left = [position for position in self.run.inputs.order if self._owed(position) is not None]
        say(forecast.in_words(self.run, len(left)) if left else "Every query is already done.")
        for work, deadline in forecast.passes(self.run.settings, end):
            if deadline and "certificates" in work:
                self._fit_samples(deadline)
            self._carry_out("Auditing", self._todo(work), deadline)
        if count := self.run.settings.weakest:
            chosen = [each for each in weakest(read_run(self.store.folder))[:count] if not self.results[each].attacks]
            self._carry_out("Attacking the weakest", dict.fromkeys(chosen, ("plain attacks", "other attacks")), end)
        self.watch.at_end()
        if end or self.record.given_up:
            self._record_what_was_left()

    def _owed(self, position: int) -> Sequence[Work] | None:
        """None if the query is done."""
        result = self.results.get(position)
        if result is not None and result.query.error is None:
            return result.query.pending or None
        return None if position in self.failed_now else work_for(self.run.context, self.run.attacked(position))

    def _todo(self, allowed: frozenset[Work]) -> dict[int, Sequence[Work]]:
        todo: dict[int, Sequence[Work]] = {}
        for position in self.run.inputs.order:
            if (owed := self._owed(position)) is None:
                continue
            work = [each for each in owed if each in allowed]
            waits = "other attacks" in work and "certificates" in owed and "certificates" not in work
            if (work and not waits) or not owed:  # one that is owed no work still needs its plain ranking
                todo[position] = work
        return todo

    def _fit_samples(self, deadline: float) -> None:
        """Only while there is no certificate, since all of a run's have the same n."""
        if not any(result.certificates for result in self.results.values()):
            n = forecast.affordable_samples(self.run, deadline - time.time())
            self.run = replace(self.run, context=self.run.context.with_effort(n=n))
            self.store.describe(*self.header())

    def _carry_out(self, title: str, todo: Mapping[int, Sequence[Work]], deadline: float | None) -> None:
        if not todo:
            return
        pace = forecast.Pace(todo.values())
        with Progress(title, len(todo), "queries") as progress:
            for done in self._execute(self._jobs(todo, deadline)):
                if done is not None:
                    self._save(done)
                    query = done.result.query
                    progress.advance(work_left=pace.after(todo[query.position], query))

    def _jobs(self, todo: Mapping[int, Sequence[Work]], deadline: float | None) -> Iterator[Job]:
        run = self.run
        for position, work in todo.items():
            if deadline and time.time() > deadline:
                return
            earlier = self.results.get(position)
            try:
                job = run.job(position, work)
            except (InputError, QueryError) as error:  # an image whose header was sound, but whose body is not
                self._save(Done(failed(run.query_record(position), error)))
                continue
            yield replace(job, earlier=earlier if earlier and not earlier.query.error else None, deadline=deadline)

    def _execute(self, jobs: Iterable[Job]) -> Iterator[Done | None]:
        if self.run.settings.machine.ray:
            return spread(self.run, jobs)
        return map(Auditor(self.run.models, self.run.context).audit, jobs)

    def _save(self, done: Done) -> None:
        query = done.result.query
        with suppress(InputError):  # by this, a gate tells whether a baseline was asked the same
            digest = self.run.inputs.task.queries[query.position].reference.digest()
            query = query.model_copy(update={"reference_digest": digest})
        blobs = dict(done.blobs)
        if self.run.context.keeps_vectors and not self.results:
            blobs |= gallery_blobs(self.run.context.catalogue, self.run.inputs.source.index)
        result = self.results[query.position] = done.result.model_copy(update={"query": query})
        self.store.save(result, blobs | self._new_pictures(result))
        if query.error:
            self.failed_now.add(query.position)
            say(f'Query "{query.id}" failed: {query.error}')
        self.watch.after(query)

    def _new_pictures(self, result: QueryResult) -> dict[str, bytes]:
        inputs, models, position = self.run.inputs, self.run.models, result.query.position
        gallery, reference = inputs.source.gallery, inputs.task.queries[position].reference
        wanted = {records.reference_picture(position): reference}
        if gallery.pictures:
            names = [*result.query.targets]
            names += [name for ranking in result.rankings for name in (ranking.target, *ranking.top)]
            names += [name for ranking in result.rankings for answers in ranking.served for name in answers.top]
            names += [name for attack in result.attacks for name in attack.top_after]
            for name in gallery.rows.keys() & names:
                wanted[records.item_picture(name)] = gallery.pictures[gallery.rows[name]]
        blobs = {}
        for name in wanted.keys() - self.drawn:
            with suppress(InputError, QueryError):  # the report does without a picture that cannot be read
                blobs[name] = thumbnails.encode(to_image(models.plain_input(wanted[name].load())))
        self.drawn.update(blobs)
        if position == inputs.order[0] and not result.query.error and self.run.pipeline.record.sampled:
            x = models.smoothed_input(reference.load())
            for sigma in (0.0, *self.run.settings.certificates.sigma):
                front = replace(models.front(sigma), denoiser=None)
                noisy = front.copies(x, Stream.of("shown"), range(1))[0]
                blobs[records.noise_picture(sigma)] = thumbnails.encode(to_image(noisy[0]), exact=True)
        return blobs

    def _record_what_was_left(self) -> None:
        if not self.results:
            self.store.discard()
            raise InputError("not even one query fits into --time-limit, after loading; give it longer")
        results, record = list(self.results.values()), self.record
        untried = record.planned + record.untried - len(results)
        n, asked_n = self.run.settings.certificates.n, self.asked.certificates.n
        given_up = tuple(forecast.given_up(results, untried, n, asked_n))
        self.record = record.model_copy(update={"planned": len(results), "untried": untried, "given_up": given_up})
        self.store.describe(*self.header())
        note(*given_up)


class Watch:
    def __init__(self, run: PreparedRun, store: Store, began: Provenance) -> None:
        self.run, self.store, self.began = run, store, began
        self.since_check: list[QueryRecord] = []
        answers = began.fingerprint.answers.values()
        self.interval = _SAMPLES_FOR_EACH_ASKED * max(1, sum(map(len, answers)))
        self.index = run.context.catalogue.index and run.context.catalogue.index.digest()

    def after(self, query: QueryRecord) -> None:
        self.since_check.append(query)
        if sum(each.samples for each in self.since_check) >= self.interval:
            self._check_retriever()
            if self.index is None:  # an index is read whole to be checked, so that waits for the end
                self.store.confirm()
                self.since_check.clear()

    def at_end(self) -> None:
        if self.since_check:
            self._check_retriever()
        if self.run.context.catalogue.index is not None and self.run.context.catalogue.index.digest() != self.index:
            self._void("the index")
        self.store.confirm()

    def _check_retriever(self) -> None:
        models, spec = self.run.models, self.run.context.spec
        if models.may_change and not answers_as_before(spec, models, self.began, self.run.first_references):
            self._void("the retriever")

    def _void(self, what: str) -> None:
        names = [f'"{query.id}"' for query in self.since_check]
        reason = f"{what} changed during the run, which may affect the queries {listed(names, 20)}"
        self.store.void(self.since_check, f"{what} changed while this query may have been under audit", reason)
        raise RunError(f"{reason}. Put it back and run the same command, or audit the new one with another --out")
