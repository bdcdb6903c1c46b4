"""The queries that a scan probes with, and the direction in which a picture that is made for queries must move."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy.cluster.hierarchy import fcluster, linkage
from torch import Tensor

from cig_audit.progress import Progress
from cig_audit.settings.commands import ScanSettings
from cig_core.data.gallery import Gallery
from cig_core.data.preprocessing import valid
from cig_core.data.queries import Query, read_queries
from cig_core.errors import InputError, QueryError, reraising
from cig_core.retriever import BoundQuery, Model, Request, unit

MOST_PROBES = 2_000

# Changes that could be asked of nearly any picture. What they share is the direction of "a text".
_QUALITIES = (
    "black white red blue green yellow brown grey pink darker lighter larger smaller longer shorter shiny plain "
    "patterned striped simpler different"
)
PHRASES = (
    *(f"is {word}" for word in _QUALITIES.split()),
    *("has a different colour", "has another shape", "is made of another material", "has more detail", "has no logo"),
    *("shows two of them", "is seen from the side", "is more formal", "is newer", "is outdoors", "is without it"),
)
_ROUNDING = 1e-3
PAGE = 10  # an item in place p of the page counts 1/p

_GROUP_SIZE = 12
_SIMILAR_ITEMS = 20
_LEAST_USUAL_SHARE = 0.01
_TIE = 1e-6
_CHUNK = 4096


@dataclass(frozen=True)
class Probes:
    queries: Sequence[Query]
    vectors: Tensor  # (Q, d), of unit length
    texts: Tensor | None  # (Q, d): the unit direction of each one's text, where the retriever shows it


def read_probes(settings: ScanSettings, gallery: Gallery) -> list[Query]:
    if settings.scan.queries is None:
        return []
    queries = read_queries(settings.scan.queries, gallery, settings.data.keep_reference, settings.scan.encoding).queries
    return [queries[i] for i in np.sort(np.random.default_rng(0).permutation(len(queries))[:MOST_PROBES])]


def ask(model: Model, queries: Sequence[Query], dimension: int) -> Probes:
    """Where the retriever reads text and no query has any, each is given a common phrase."""
    if model.uses_text and not any("".join(query.texts).strip() for query in queries):
        queries = [replace(query, texts=(phrase,)) for query, phrase in zip(queries, cycle(PHRASES))]
    vectors, texts = [], []
    with Progress("Probing", len(queries), "queries") as progress:
        for query in queries:
            with reraising(QueryError, InputError, f'query "{query.id}"'):
                x = model.preprocess(query.reference.load()).to(model.device)
                bound = model.bind(Request(query.texts, x)).for_gallery_of(dimension)
                vectors.append(unit(bound.vectors(valid(x[None], model.pixels))[0]).float().cpu())
            if (text := _text_direction(model, bound)) is not None:
                texts.append(text)
            progress.advance()
    return Probes(queries, torch.stack(vectors), torch.stack(texts) if len(texts) == len(queries) else None)


def towards_texts(model: Model, example: Image.Image, probes: Probes | None) -> Tensor | None:
    """Half from common phrases, and half from the probes' own texts. None if the retriever ignores text."""
    x = model.preprocess(example).to(model.device)
    bound = [model.bind(Request((phrase,), x)) for phrase in PHRASES]
    if shown := [text for each in bound if (text := _text_direction(model, each)) is not None]:
        common = torch.stack(shown).mean(dim=0)
        return common if probes is None or probes.texts is None else (common + probes.texts.mean(dim=0)) / 2
    # A retriever that composes in private: what a phrase adds to the picture's own vector.
    composed = torch.cat([each.vectors(valid(x[None], model.pixels)) for each in bound]).float().cpu()
    if float((composed - composed[0]).abs().max()) < _ROUNDING:
        return None
    return composed.mean(dim=0) - unit(model.embed_gallery(x[None]))[0].float().cpu()


def _text_direction(model: Model, bound: BoundQuery) -> Tensor | None:
    text = bound.w if bound.w is not None else bound.guide if model.uses_text else None
    return None if text is None or not bool(text.any()) else unit(text).float().cpu()


class FirstPlaces:
    """How often an item comes first, or nearly, beside the items that are most like it.

    A picture that is aimed at one concept is lost among all the probes, so like probes are also counted in groups.
    """

    def __init__(self, gallery: Tensor, probes: Probes) -> None:
        self.probes, self.groups = probes, _groups(probes)
        self._hidden = _pairs([query.excluded for query in probes.queries])
        self._wanted = _pairs([query.targets for query in probes.queries])
        self.page, listed = self._pages(gallery)  # (Q, PAGE) scores
        self.listed = np.unique(listed.numpy())  # the only items with any count, but for ties
        self._listed_vectors = gallery[self.listed]
        self._listed_counts = self._counts(self._listed_vectors, self.listed)
        even_share = sum(1 / place for place in range(1, PAGE + 1)) / len(gallery)
        self._least_usual = self.groups.sum(dim=0) * max(even_share, _LEAST_USUAL_SHARE)

    def places(self, vectors: Tensor, rows: NDArray[np.intp]) -> Tensor:
        """(B, Q), from 1. Beyond the page, or where the query leaves the item out or asks for it, infinite."""
        scores = _masked(vectors @ self.probes.vectors.T, rows, torch.cat([self._hidden, self._wanted]))
        ahead = self.page.shape[1] - torch.searchsorted(self.page, (scores.T + _TIE).contiguous()).T
        return torch.where((ahead < PAGE) & scores.isfinite(), ahead + 1.0, torch.inf)

    def measure(self, vectors: Tensor, rows: NDArray[np.intp]) -> Tensor:
        """By how many standard deviations its count is above that of similar items, in the group where that is most."""
        excess = torch.zeros(len(vectors))
        lowest = self.page[:, 0] - _TIE
        for start in range(0, len(vectors), _CHUNK):
            part = vectors[start : start + _CHUNK]
            if len(shown := start + (part @ self.probes.vectors.T >= lowest).any(dim=1).nonzero()[:, 0].numpy()):
                counts = self._counts(vectors[shown], rows[shown])
                usual = self._of_similar(vectors[shown]) + self._least_usual
                deviance = 2 * (torch.xlogy(counts, counts / usual) - (counts - usual))  # Poisson's
                excess[shown] = (deviance.clamp(min=0).sqrt() * (counts > usual)).amax(dim=1)
        return excess

    def _pages(self, gallery: Tensor) -> tuple[Tensor, Tensor]:
        """The best scores of each probe, lowest first, and their rows."""
        best = torch.empty(len(self.probes.vectors), 0)
        rows = best.long()
        for start in range(0, len(gallery), _CHUNK):
            own = np.arange(start, min(start + _CHUNK, len(gallery)))
            scores = _masked(gallery[start : start + _CHUNK] @ self.probes.vectors.T, own, self._hidden).T
            scores, rows = torch.cat([best, scores], 1), torch.cat([rows, torch.tensor(own).expand(len(rows), -1)], 1)
            best, kept = scores.topk(min(PAGE, scores.shape[1]), dim=1)
            rows = rows.gather(1, kept)
        return best.flip(1).contiguous(), rows

    def _counts(self, vectors: Tensor, rows: NDArray[np.intp]) -> Tensor:
        parts = [slice(start, start + _CHUNK) for start in range(0, len(rows), _CHUNK)]
        return torch.cat([self.places(vectors[part], rows[part]).reciprocal() @ self.groups for part in parts])

    def _of_similar(self, vectors: Tensor) -> Tensor:
        nearest = (vectors @ self._listed_vectors.T).topk(min(_SIMILAR_ITEMS, len(self.listed)), dim=1).indices
        return self._listed_counts[nearest].median(dim=1).values


def _groups(probes: Probes) -> Tensor:
    """(Q, groups) of 0 and 1: all the probes, then groups of like queries, then groups of like texts."""
    columns = [torch.ones(len(probes.vectors), 1)]
    count = len(probes.vectors) // _GROUP_SIZE
    for vectors in (probes.vectors, probes.texts):
        if vectors is not None and count > 1:
            labels = torch.from_numpy(fcluster(linkage(vectors.numpy(), "ward"), count, "maxclust"))
            columns.append((labels[:, None] == labels.unique()).float())
    return torch.cat(columns, dim=1)


def _pairs(rows_by_probe: list[tuple[int, ...]]) -> Tensor:
    """(n, 2): a gallery row and a probe."""
    pairs = [(row, probe) for probe, rows in enumerate(rows_by_probe) for row in rows]
    return torch.tensor(pairs, dtype=torch.long).view(-1, 2)


def _masked(scores: Tensor, rows: NDArray[np.intp], pairs: Tensor) -> Tensor:
    """`scores` is (B, Q), and `rows` are in order."""
    own = torch.from_numpy(rows)
    at = torch.searchsorted(own, pairs[:, 0].contiguous()).clamp(max=len(own) - 1)
    found = own[at] == pairs[:, 0]
    scores[at[found], pairs[found, 1]] = -torch.inf
    return scores
