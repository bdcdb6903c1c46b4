"""The served retriever of a run: the very pipeline that its certificates describe, on the gallery as it is now."""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any, NamedTuple
from weakref import finalize

import torch

from cig_audit.audit.prepared import TEXT_IGNORED
from cig_audit.pipeline import served_pipeline
from cig_audit.pipeline.base import DefendedSearch, Parts, Pipeline, Question, TextReader
from cig_audit.serve import audited
from cig_audit.serve.examples import Example, examples
from cig_audit.serve.guarantee import Found, Guarantee, Reply, guarantee_of
from cig_audit.serve.live_gallery import LiveGallery
from cig_audit.serve.smoothed import TextOffsets
from cig_audit.settings.commands import DEPLOYED_SECONDS
from cig_audit.store import read_run
from cig_core.credentials import redact
from cig_core.data.gallery import Gallery
from cig_core.data.pictures import Picture, PictureSource, read_picture
from cig_core.errors import InputError, NoDirectionError, QueryError, RunError, in_brief, reraising
from cig_core.indexes import UnknownRow
from cig_core.loading import usual_torch_modes

_log = logging.getLogger("cig_audit")
_THREADS = 32
_MOST_LATE = 4
_EXAMPLES = 8


class Match(NamedTuple):
    id: str
    votes: int | None


@dataclass(frozen=True)
class _State:
    """All that depends on the gallery. A request takes it once, so its searches and its proof see one gallery."""

    pipeline: Pipeline
    offsets: TextOffsets | None
    guarantee: Guarantee

    @property
    def gallery(self) -> Gallery:
        return self.pipeline.parts.catalogue.gallery


class ServedRetriever:
    """Answers requests with the pipeline that a run audited. Any noise comes from the system's entropy.

    `k` defaults to the run's largest; `sigma` and `offset` are needed where it has several. A guard waits
    `deployed_seconds` for the plain retriever. Further keywords, such as `gallery=` or `hardened=`, say where the
    run's inputs lie now. A plug-in or a service is used only if it is named again, as `retriever=`, `service=` or
    `guard=`. Raises ValueError for a run that cannot be served, and for a model or a search that has changed. The
    gallery may have. One object may be used from several threads.
    """

    @usual_torch_modes()
    def __init__(
        self,
        run: str | os.PathLike[str],
        *,
        k: int | None = None,
        sigma: float | None = None,
        offset: str | None = None,
        deployed_seconds: float = DEPLOYED_SECONDS,
        **moved: Any,
    ) -> None:
        self._choice = audited.Choice.of(read_run(Path(run)), k, sigma, offset)
        self._audited = audited.AuditedModels(self._choice.run, moved)
        models = self._audited.models
        self._reader = TextReader(models)
        self._plain_side = None
        if self._audited.spec.guarded:
            self._plain_side = PlainSide(deployed_seconds, models.plain.thread_safe, self._audited.sides_take_turns)
        self._rechecking, self._stopped = threading.Lock(), ""
        with reraising(audited.NotAsAudited, InputError, f"{self._choice.run.name} cannot be served"):
            self._gallery = LiveGallery(self._audited)
            self._state = self._present_state()
            self._audited.require_the_same_ranker(same_gallery=not self._gallery.why_stale)

    @property
    def guarantee(self) -> Guarantee:
        """What is promised, what is not, and the audit behind it."""
        return self._state.guarantee

    def search(
        self,
        image: PictureSource,
        text: str | Sequence[str] = "",
        *,
        exclude: str | Collection[str] = (),
        gallery_id: str | None = None,
    ) -> list[str]:
        """The ids of K items, best first. `image` is a path, a file's content or a PIL image.

        `exclude` names items to leave out, as the audit left out a reference that is in the gallery. It must not be
        worked out from the picture. `gallery_id` names that reference for a text offset, and has no other use.
        Raises ValueError for a bad request, and RuntimeError where the retriever or its index fails.
        """
        return [found.id for found in self.answer(image, text, exclude=exclude, gallery_id=gallery_id).results]

    def vote(self, image: PictureSource, text: str | Sequence[str] = "", **named: Any) -> list[Match]:
        """As `search`, with each item's votes."""
        return [Match(found.id, found.votes) for found in self.answer(image, text, **named).results]

    @usual_torch_modes()
    @torch.no_grad()
    def answer(
        self,
        image: PictureSource,
        text: str | Sequence[str] = "",
        *,
        exclude: str | Collection[str] = (),
        gallery_id: str | None = None,
        max_pixels: int | None = None,
        certify: bool = False,
    ) -> Reply:
        """As `search`, with all that is known of each result. With `certify`, within how many steps each one holds."""
        if self._stopped:
            raise RunError(self._stopped)
        state, k = self._state, self._choice.k
        question, notes = self._question(state, text, exclude, gallery_id)
        upload = read_picture(image, background=self._audited.spec.background, max_pixels=max_pixels)
        bound = self._bind(state, question, gallery_id)
        answer = bound.answer(upload, k)
        if not answer.results:
            raise QueryError("the search returned nothing")

        results = [
            Found(
                id=each.row.name if isinstance(each.row, UnknownRow) else state.gallery.ids[each.row],
                votes=each.votes,
                kept=each.kept,
                guarded=each.guarded,
                plain=None if answer.plain_rows is None else each.row in answer.plain_rows,
            )
            for each in answer.results
        ]
        if certify:
            steps = bound.steps(upload, answer.rows, k, self._audited.settings.certificates.alpha)
            for place, found in enumerate(results):
                found.steps = None if steps is None else steps[place]

        if (scored := bound.ranker.scored) and scored.query.notice:
            notes.append(scored.query.notice)
        if answer.plain_error:
            notes.append("The plain retriever failed or was late, so these are the guard's own results.")
        has_new_row = state.pipeline.parts.catalogue.in_database and min(answer.rows) < 0  # it is searched as it is now
        return Reply(
            results=results,
            copies=answer.copies,
            audit="stale" if has_new_row else state.guarantee.audit.state,
            gallery=state.guarantee.gallery.digest,
            put_back=answer.put_back,
            deployed_problem=redact(in_brief(answer.plain_error)) if answer.plain_error else None,
            notes=notes,
        )

    def recheck(self) -> None:
        """Takes up what was added to the gallery or removed from it, and probes a plug-in or a service.

        Raises RuntimeError if one of them cannot be read; searches then go on as before. If the model or the search
        has changed, each search raises it too, until a later check finds them as they were audited.
        """
        with self._rechecking:
            try:
                self._audited.require_the_same_embedders()  # before they embed anything
                self._gallery.look()
                if self._gallery.catalogue is not self._state.pipeline.parts.catalogue:
                    self._state = self._present_state()
                self._audited.require_the_same_ranker(same_gallery=not self._gallery.why_stale)
            except audited.NotAsAudited as error:
                self._stopped = str(error)
                raise
            except InputError as error:
                raise RunError(f"the gallery cannot be read now: {error}") from error
            self._stopped = ""

    def picture(self, name: str) -> Picture | None:
        """A gallery item's picture, or None where there is none."""
        gallery = self._state.gallery
        row = gallery.rows.get(name)
        return None if row is None or not gallery.pictures else gallery.pictures[row]

    def audited_queries(self) -> dict[str, tuple[Example, Picture]]:
        """The first few, to try."""
        state = self._state
        is_stale = state.guarantee.audit.state == "stale"
        found = examples(self._choice, self._audited.settings.data, state.gallery, is_stale)
        return {example.id: (example, picture) for example, picture in islice(found, _EXAMPLES)}

    def _present_state(self) -> _State:
        catalogue = self._gallery.catalogue
        left_out = [f"Left out for now: {why}" for why in catalogue.problems.values()]
        for notice in (*catalogue.gallery.notices, *left_out):
            _log.warning("%s", redact(notice))
        parts = Parts(self._audited.spec, self._audited.models, catalogue)
        if self._plain_side:
            parts = replace(parts, start_plain=self._plain_side.start)
        offsets = None
        if self._choice.offset == "text":
            offsets = TextOffsets(self._audited, catalogue.gallery, self._choice.sigma)
        return _State(served_pipeline(parts), offsets, guarantee_of(self._choice, self._gallery))

    def _question(
        self, state: _State, text: str | Sequence[str], exclude: str | Collection[str], gallery_id: str | None
    ) -> tuple[Question, list[str]]:
        spec, models, gallery = self._audited.spec, self._audited.models, state.gallery
        notes = []

        def row_of(name: str, what: str) -> int:
            """An id that the gallery lacks is a mistake, unless it may be an item that was just removed or added."""
            if (row := gallery.find(name)) is not None:
                return row
            if state.guarantee.audit.state == "current" and models.plain.embeds:
                raise InputError(f'the {what} "{name}" is not in the gallery')
            notes.append(f'The {what} "{name}" is not in the gallery.')
            return UnknownRow(name)

        rows = {row_of(name, "excluded id") for name in ([exclude] if isinstance(exclude, str) else exclude)}
        if gallery_id is not None:
            row_of(gallery_id, "gallery_id")
        if sum(row >= 0 for row in rows) == len(gallery):
            raise InputError("every item of the gallery is excluded")
        texts = (text,) if isinstance(text, str) else tuple(text) or ("",)
        sides = ((models.plain, spec.retriever), (models.defended, spec.defended_model))
        if "".join(texts).strip() and not any(model.uses_text or own.may_read_text for model, own in sides):
            notes.append(TEXT_IGNORED)
        return Question(texts, self._reader, rows), notes

    def _bind(self, state: _State, question: Question, gallery_id: str | None) -> DefendedSearch:
        """It is not given the upload: a certificate needs that nothing but the pipeline's input depends on that.

        The text is read here, before a guard's two sides run side by side and would each read it."""
        bound = state.pipeline.bind(question, self._choice.sigma)
        if (ranker := bound.ranker.scored) is None:
            return bound
        with reraising(NoDirectionError, InputError, "the retriever cannot read this text"):
            if ranker.query.conditional:
                raise InputError(audited.CONDITIONAL)
        if state.offsets is None or not ranker.reads_image:
            return bound
        own = gallery_id if gallery_id is not None and state.gallery.find(gallery_id) is not None else None
        with reraising(InputError, RunError, "the gallery has changed since its last check"), audited.GLOBAL_GENERATORS:
            offset = state.offsets.get(ranker.query, ranker.prepared_texts, own)
        return state.pipeline.bind(question, self._choice.sigma, offset)


class PlainSide:
    """A call that is late cannot be stopped. While a few such calls still run, no new one is made, so that a
    side which hangs does not make every request wait for the whole deadline."""

    def __init__(self, seconds: float, thread_safe: bool, after_the_guard: bool) -> None:
        """`after_the_guard` is for two sides that take turns, where the guard must not wait for this one."""
        self._seconds, self._after_the_guard = seconds, after_the_guard
        self._most_late = _MOST_LATE if thread_safe else 1  # or else all would wait for its turn to end
        self._late: list[AsyncResult[Any]] = []
        self._lock = threading.Lock()
        self._threads = ThreadPool(_THREADS)  # daemon threads
        finalize(self, self._threads.close)

    def start(self, work: Callable[[], Any]) -> Callable[[], Any]:
        """Gives the way to wait for the result, which raises what `work` raised, or TimeoutError."""
        return (lambda: self._started(work)()) if self._after_the_guard else self._started(work)

    def _started(self, work: Callable[[], Any]) -> Callable[[], Any]:
        with self._lock:
            self._late = [job for job in self._late if not job.ready()]
            job = self._threads.apply_async(work) if len(self._late) < self._most_late else None
        deadline = time.monotonic() + self._seconds

        def result() -> Any:
            if job is None:
                raise TimeoutError("it was not asked, since it is busy with requests that are past their deadline")
            job.wait(max(0, deadline - time.monotonic()))
            if not job.ready():
                with self._lock:
                    self._late.append(job)
                raise TimeoutError(f"it gave no answer in {self._seconds:g} s")
            return job.get()

        return result
