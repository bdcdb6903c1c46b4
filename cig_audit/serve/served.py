"""The served retriever of a run: the very function that its `served` certificates describe."""

import os
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from certify.rivals import Vectors
from certify.sampling.front import NoisyFront
from certify.sampling.noise import Stream
from certify.sampling.seeding import seeded
from certify.search import CopySearch, EmbeddingSearch, ExactSearch, IndexSearch, ServiceSearch, VectorSearch
from cig_audit.config.reading import of_stored_run
from cig_audit.config.settings import SERVING_KEYS, Settings
from cig_audit.prepare.certifying import search_depth, voting_of
from cig_audit.prepare.gallery_vectors import gallery_vectors
from cig_audit.prepare.unchanged import answers_as_before
from cig_audit.serve.audited import unchanged_gallery, unchanged_retriever
from cig_audit.serve.choice import CONDITIONAL, Choice
from cig_audit.serve.guarantee import guarantee_of
from cig_audit.serve.offsets import TextOffsets
from cig_audit.storage.store import read_run
from cig_core.data.pictures import PictureSource, read_picture
from cig_core.errors import InputError, NoDirectionError, RunError, did_you_mean
from cig_core.retriever import BoundQuery, Ranker, Request
from reports.records import Run

_REMEMBERED_TEXTS = 256
_GALLERY_CHANGED = "the gallery in the index has changed since the audit, so the certificates no longer hold"
_SERVICE_CHANGED = "the service has changed since the audit, so the certificates no longer hold"
_GLOBAL_GENERATORS = threading.RLock()  # they belong to the process, so all its retrievers take turns


class Match(NamedTuple):
    id: str
    votes: int


class ServedRetriever:
    """Each request draws m noisy copies from the system's entropy, searches with each, and returns the K items with
    the most votes. σ, m, j, the resize, the precision, the student and the index are the run's.

    It loads the model that the run's settings name, a plug-in's code included, so use only runs that you trust.
    `k` defaults to the run's largest; `sigma` and `offset` are needed where it has several. Further keywords, such as
    `gallery=` or `hardened=`, say where its inputs lie now. Raises ValueError for a run that cannot be served, and
    for inputs that have changed. One object may be used from several threads.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        *,
        k: int | None = None,
        sigma: float | None = None,
        offset: str | None = None,
        **moved: Any,
    ) -> None:
        stored = read_run(Path(run))
        choice = Choice.of(stored, k, sigma, offset)
        self._settings = settings = _settings_for_serving(stored, moved)
        source = unchanged_gallery(stored, settings)
        self._gallery, self._index = source.gallery, source.index.searcher if source.index else None
        self._audited, self._changed = stored.provenance, ""
        self._retriever = retriever = unchanged_retriever(stored, settings)
        self._vectors = None
        if self._index is None and not isinstance(retriever.plain, Ranker):
            self._vectors = Vectors(gallery_vectors(retriever, source, settings).vectors)
        self._front, self._voting = retriever.front(choice.sigma), voting_of(settings.certificates)
        self._offsets = None
        if choice.offset == "text":
            self._offsets = TextOffsets(stored, settings, retriever, source.gallery, choice.sigma)
        self._bound = lru_cache(_REMEMBERED_TEXTS)(self._bind)
        self.guarantee = guarantee_of(stored, settings, choice)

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
        return [match.id for match in self.vote(image, text, exclude=exclude, gallery_id=gallery_id)]

    @torch.no_grad()
    def vote(
        self,
        image: PictureSource,
        text: str | Sequence[str] = "",
        *,
        exclude: str | Collection[str] = (),
        gallery_id: str | None = None,
        max_pixels: int | None = None,
    ) -> list[Match]:
        """As `search`, with each item's votes."""
        if self._changed:
            raise RunError(self._changed)
        texts, excluded = (text,) if isinstance(text, str) else tuple(text) or ("",), self._rows(exclude)
        picture = read_picture(image, background=self._settings.data.background, max_pixels=max_pixels)
        retriever = self._retriever
        with _turn(retriever.plain.thread_safe):
            x = self._front.resize(picture).to(retriever.smoothed.device)
        front, search = self._for_request(texts, excluded, gallery_id)
        with _turn(retriever.smoothed.thread_safe and retriever.denoiser is None):
            lists = self._voting.lists(front, search, x, Stream.unpredictable())
        if self._index is not None and any(row < 0 for ranked in lists for row in ranked):
            self._changed = _GALLERY_CHANGED
            raise RunError(_GALLERY_CHANGED)
        strangers = {row: name for name, row in search.strangers.items()} if isinstance(search, ServiceSearch) else {}
        return [
            Match(strangers[row] if row < 0 else self._gallery.ids[row], votes)
            for row, votes in self._voting.tally(lists, self.guarantee.k)
        ]

    def recheck(self) -> None:
        """Reads a database's gallery again, and probes a [service]. Raises RuntimeError if one is down or has changed.
        After a change so does each search, until a later check finds all as it was audited."""
        changed = ""
        if self._index is not None and self._index.digest() != self._audited.hashes["index"]:
            changed = _GALLERY_CHANGED
        elif self._settings.retriever.service is not None and not self._service_is_unchanged():
            changed = _SERVICE_CHANGED
        self._changed = changed
        if changed:
            raise RunError(changed)

    def _service_is_unchanged(self) -> bool:
        try:
            with _GLOBAL_GENERATORS:
                return answers_as_before(self._retriever, self._settings, self._audited)
        except InputError:  # it gives what an audit would refuse, such as votes
            return False

    def picture(self, name: str) -> Image.Image | None:
        """A gallery item's picture, or None where there is none."""
        row, pictures = self._gallery.rows.get(name), self._gallery.pictures
        return None if row is None or pictures is None else pictures[row].load()

    def _rows(self, names: str | Collection[str]) -> frozenset[int]:
        rows = set()
        for name in [names] if isinstance(names, str) else names:
            if (row := self._gallery.find(name)) is None:
                raise InputError(f'"{name}" is not in the gallery, so it cannot be excluded')
            rows.add(row)
        return frozenset(rows)

    def _for_request(
        self, texts: tuple[str, ...], excluded: frozenset[int], gallery_id: str | None
    ) -> tuple[NoisyFront, CopySearch]:
        """It is not given the upload: a certificate needs that nothing but the noisy copies depends on that."""
        model, front, depth = self._retriever.smoothed, self._front, search_depth(self._settings.certificates)
        if isinstance(model, Ranker):
            return front, ServiceSearch(model, texts, self._gallery, excluded, depth)
        query = self._bound(texts)
        if self._offsets is not None and query.h is not None:
            with _GLOBAL_GENERATORS:
                front = replace(front, offset=self._offsets.get(query, texts, gallery_id))
        return front, EmbeddingSearch(query, self._vector_search(excluded, depth))

    def _vector_search(self, excluded: frozenset[int], depth: int) -> VectorSearch:
        if self._index is not None:
            return IndexSearch(self._index, excluded, depth)
        assert self._vectors is not None
        return ExactSearch(self._vectors, np.delete(np.arange(len(self._vectors)), list(excluded)), depth)

    def _bind(self, texts: tuple[str, ...]) -> BoundQuery:
        model = self._retriever.smoothed
        blank = torch.full((3, model.image_size, model.image_size), 0.5, device=model.device)
        try:
            with _turn(self._retriever.plain.thread_safe):
                query = self._retriever.bind_smoothed(Request(texts, blank, pseudo_target=blank))
        except NoDirectionError as error:
            raise InputError(f"the retriever cannot read this text: {error}") from error
        if query.conditional:
            raise InputError(CONDITIONAL)
        return query


def _settings_for_serving(run: Run, moved: dict[str, Any]) -> Settings:
    for key in moved.keys() - set(SERVING_KEYS):
        raise InputError(
            f'"{key}" is not a place of the run\'s inputs{did_you_mean(key, SERVING_KEYS)}; the run fixes the rest'
        )
    settings = of_stored_run(run.settings, moved, device="auto", deployed="plain")
    if (service := settings.retriever.service) is None:
        return settings
    return settings.changed(service=service.model_copy(update={"max_requests": sys.maxsize}))  # the cap is an audit's


def _turn(thread_safe: bool) -> AbstractContextManager[None]:
    return nullcontext() if thread_safe else _alone_with_fresh_generators()


@contextmanager
def _alone_with_fresh_generators() -> Iterator[None]:
    """For a user's code. It may keep state, and may draw from the global generators, which it or we once seeded."""
    with _GLOBAL_GENERATORS, seeded(Stream.unpredictable()):
        yield
