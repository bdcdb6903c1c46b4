"""Chooses and loads what a run audited, and refuses what has changed since: the certificates would not be about it."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from certify.noise import Stream, seeded
from certify.samples import WHOLE_GALLERY
from certify.voting import Voting
from cig_audit.checks import TOLERANCE
from cig_audit.checks.fingerprint import OTHER_ANSWERS, answers_as_before, digest_differences
from cig_audit.pipeline.base import voting_of
from cig_audit.pipeline.models import Models
from cig_audit.settings.run import RetrieverSettings
from cig_audit.settings.spec import PipelineSpec, choose, spec_of
from cig_core.digests import digest
from cig_core.embeddings import probe_images
from cig_core.errors import InputError, QueryError, RunError
from cig_core.objects import objects_named
from cig_core.retriever import Model, unit
from reports.measures.views import SmoothingKey, View, views
from reports.records import CertificateRecord, Run
from reports.summary.cautions import why_void

CONDITIONAL = "these certificates are conditional on a part computed from the clean image, which a service never has"
GLOBAL_GENERATORS = threading.RLock()  # they belong to the process, so all its retrievers take turns


@dataclass(frozen=True)
class Choice:
    """A run certifies one served retriever for each K, σ and offset."""

    run: Run = field(repr=False)
    k: int
    sigma: float
    offset: str

    @classmethod
    def of(cls, run: Run, k: int | None, sigma: float | None, offset: str | None) -> "Choice":
        """K defaults to the run's largest. Raises InputError where the run's certificates would not hold."""
        require_sound(run)
        if not any(view.served_method for view in views(run)):
            raise InputError(f"{run.name} certifies no retriever that takes requests; audit again, with another --out")
        k = choose(run, "k", max(run.options.k) if k is None else k, run.options.k)
        choice = cls(run, k, *smoothing_of(run, sigma, offset))
        if any(certificate.conditional for certificate in choice.certificates):
            raise InputError(CONDITIONAL)
        if not choice.certificates:
            raise InputError("no query of this run searches the whole gallery, as a request would")
        return choice

    @property
    def views(self) -> list[View]:
        """The queries that search the whole gallery, as a request does."""
        return [view for view in views(self.run) if view.scope == WHOLE_GALLERY]

    @cached_property
    def certificates(self) -> list[CertificateRecord]:
        smoothing = SmoothingKey(self.sigma, self.offset)
        of_views = (view.certificates(smoothing, self.k, view.served_method or "") for view in self.views)
        return [row for rows in of_views for row in rows if row]

    @property
    def voting(self) -> Voting:
        return voting_of(PipelineSpec.model_validate(self.run.provenance.spec))

    @property
    def identity(self) -> str:
        """Where the inputs lie, the queries and the sample size play no part."""
        provenance = self.run.provenance
        answers = provenance.fingerprint and provenance.fingerprint.model_dump_json()
        return digest(provenance.spec, provenance.hashes["weights"], answers, provenance.serving_index, repr(self))


def require_sound(run: Run) -> None:
    if not run.options.certify:
        raise InputError(f"{run.name} was made with --no-certify, so it proves nothing; audit again without that")
    if problem := why_void(run):
        raise InputError(f"{run.name} cannot be served. {problem}")
    if failed := len(run.failed):
        raise InputError(f"{run.name} is unfinished: {failed:,} of its queries failed. The same command resumes it")


def smoothing_of(run: Run, sigma: float | None, offset: str | None) -> tuple[float, str]:
    unconditional = [mode for mode in run.options.offset if mode != "query"]
    if offset == "query" or not unconditional or run.options.frozen_pseudo_target:
        raise InputError(CONDITIONAL)
    return choose(run, "sigma", sigma, run.options.sigma), choose(run, "offset", offset, unconditional)


class NotAsAudited(RunError):
    """The model or the search has changed. Nothing may be answered."""


def _uncapped(settings: RetrieverSettings | None) -> RetrieverSettings | None:
    """The cap on a service's requests is an audit's."""
    if settings is None or settings.service is None:
        return settings
    return settings.model_copy(update={"service": settings.service.model_copy(update={"max_requests": sys.maxsize})})


class AuditedModels:
    """A run's models, which threads may share, and the checks that they stay the ones that were audited."""

    def __init__(self, run: Run, moved: Mapping[str, Any]) -> None:
        """`moved` says where the run's inputs lie now, and may give its retriever as an object."""
        self.run, self._plain_turn = run, threading.RLock()
        with objects_named({"retriever": moved.get("retriever")}) as named:
            self.settings, spec = spec_of(run, {**moved, **named})
            uncapped = {"retriever": _uncapped(spec.retriever), "guard": _uncapped(spec.guard)}
            self.spec = spec = spec.model_copy(update=uncapped)
            loaded = Models.load(spec, self.settings.machine.batch_size)
        self.models = models = replace(loaded, one_at_a_time=self._turn)
        if differences := digest_differences(spec, models, run.provenance):
            raise InputError(self._has_changed(differences[0]))
        if models.defended.embeds and not self._answers_as_before():
            raise InputError(self._has_changed(OTHER_ANSWERS))
        if models.may_change and models.student is None:
            # Only up to this size did the audit check that no copy's answer depends on the others in its batch.
            batches = models.smoothed_batches
            batches.size = min(batches.size, run.provenance.fingerprint.batch_size)
        if spec.guard is not None and spec.retriever.service is not None:
            models.plain.thread_safe = True  # it gets each upload once, as it did before there was a guard
        self._plain_vectors: Tensor | None = None
        self._plain_embeds_as_before()

    @property
    def sides_take_turns(self) -> bool:
        """Whether the plain side runs the user's code under the lock that the guard needs: it is the same code, or
        the guard is random, and draws from generators that the plain side could seed."""
        return not self.models.plain.thread_safe and (self.spec.guard is None or self.run.provenance.fingerprint.random)

    def require_the_same_embedders(self) -> None:
        """Only a plug-in or a service can change while it runs."""
        models = self.models
        if models.defended.embeds and models.may_change and not self._answers_as_before():
            raise NotAsAudited(self._has_changed(OTHER_ANSWERS))
        if not self._plain_embeds_as_before():
            raise NotAsAudited("the plain model has changed since it embedded the gallery; audit it again")

    def require_the_same_ranker(self, same_gallery: bool) -> None:
        """One that returns only ids answers otherwise once its gallery has changed. Nothing is then claimed."""
        if not self.models.defended.embeds and same_gallery and not self._answers_as_before():
            raise NotAsAudited(self._has_changed(OTHER_ANSWERS))

    def _has_changed(self, how: str) -> str:
        what = "the model or its student" if self.spec.retriever.hardened else "the retriever"
        return f"{what} has changed since the audit ({how}), so the certificates are not about it"

    def _answers_as_before(self) -> bool:
        try:
            with GLOBAL_GENERATORS:
                return answers_as_before(self.spec, self.models, self.run.provenance)
        except InputError:  # it gives what an audit would refuse, such as votes
            return False

    @torch.no_grad()
    def _plain_embeds_as_before(self) -> bool:
        """No proof depends on a guard's plain side, but its queries must fit the vectors that it gave the gallery.
        While it is down or busy, the guard answers alone, and that is no change."""
        model = self.models.plain
        if self.spec.guard is None or not (model.embeds and model.may_change):
            return True
        turn = GLOBAL_GENERATORS if self.sides_take_turns else self._plain_turn
        if not turn.acquire(timeout=1):
            return True
        try:
            now = unit(model.embed_gallery(probe_images(model)))
        except QueryError:
            return True
        finally:
            turn.release()
        before = self._plain_vectors = now if self._plain_vectors is None else self._plain_vectors
        return now.shape == before.shape and bool((now - before).abs().max() <= TOLERANCE["bf16"])

    def _turn(self, model: Model) -> AbstractContextManager[object]:
        if self.spec.guard is not None and model is self.models.plain and not self.sides_take_turns:
            return self._plain_turn  # if it hangs, the guard goes on
        return _alone_with_fresh_generators()


@contextmanager
def _alone_with_fresh_generators() -> Iterator[None]:
    """For a user's code. It may keep state, and may draw from the global generators, which it or we once seeded."""
    with GLOBAL_GENERATORS, seeded(Stream.unpredictable()):
        yield
