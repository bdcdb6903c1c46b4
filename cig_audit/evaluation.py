"""The plain retriever's results with no attacker: metrics and submissions for a task, or one search."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from certify.rankers import Texts, VectorRanker
from certify.rivals import TIE
from cig_audit.audit.prepared import TEXT_IGNORED, require_text
from cig_audit.checks.preflight import check_before_loading
from cig_audit.pipeline.gallery import Catalogue
from cig_audit.pipeline.inputs import GallerySource, read_gallery, read_inputs, transparent_references
from cig_audit.pipeline.models import Models
from cig_audit.pipeline.parts import Parts, Question, TextReader
from cig_audit.pipeline.plain import Plain, PlainBound
from cig_audit.progress import Progress, say
from cig_audit.settings.run import Settings
from cig_audit.settings.spec import PipelineSpec
from cig_audit.store import write_whole
from cig_audit.store.outputs import METRICS
from cig_core.data.benchmarks import BENCHMARKS
from cig_core.data.benchmarks.base import Entry, Ranked, mean_average_precision
from cig_core.data.pictures import Picture, file_named
from cig_core.data.preprocessing import resized, to_image
from cig_core.data.queries import Query, Rows, Task
from cig_core.errors import InputError, QueryError, did_you_mean
from cig_core.loading import usual_torch_modes
from cig_core.models.composers.cig import Cig
from cig_core.retriever import BoundQuery, Embedder, Request, unit
from reports.measures.numbers import Share

_DEPTH = 50


@dataclass(frozen=True)
class Scores:
    values: Mapping[str, float]
    shares: Mapping[str, Share] = field(default_factory=dict)  # of those values that count queries
    standard: bool = True  # a benchmark's, whose JSON has the benchmark's metrics and no others

    @classmethod
    def of(cls, values: Mapping[str, float], entries: Sequence[Entry], standard: bool) -> "Scores":
        categories = {name.partition("/")[0] for name in values if "/Recall" in name}
        shares = {}
        for name, value in values.items():
            category, _, metric = name.rpartition("/")
            if metric.startswith("Recall") and (category or len(categories) < 2):  # a mean of categories is no share
                queries = sum(category in ("", entry.group) for entry in entries)
                shares[name] = Share(round(value * queries), queries)
        return cls(values, shares, standard)

    def as_json(self) -> dict[str, float]:
        found = dict(self.values)
        for name, share in () if self.standard else self.shares.items():
            low, high = share.interval()
            found |= {"queries": share.total, f"{name} hits": share.count, f"{name} low": low, f"{name} high": high}
        return found

    def lines(self) -> Iterator[str]:
        for name, value in self.values.items():
            line = f"{name:<36}" + (f"{value:.4f}" if name == "CLIP score" else f"{value:.2%}")
            if share := self.shares.get(name):
                low, high = share.interval()
                line = f"{line:<45}{share.in_words()}; 95% interval {low:.1%} to {high:.1%}"
            yield line


class _Searcher:
    def __init__(self, settings: Settings, source: GallerySource, task: Task | None = None) -> None:
        spec = PipelineSpec.of(settings)
        check_before_loading(spec.retriever, task)
        self.models = Models.load(spec, settings.machine.batch_size)
        if not isinstance(self.models.plain, Embedder):
            raise InputError("this command needs embeddings, and the retriever returns only ranked ids")
        self.model = self.models.plain
        self.pipeline = Plain(Parts(spec, self.models, Catalogue.of(spec, self.models, source, settings.machine.cache)))
        assert self.pipeline.parts.vectors is not None
        self.gallery = self.pipeline.parts.vectors

    def ask(
        self, upload: Image.Image, texts: Texts, pseudo_target: Image.Image | None = None
    ) -> tuple[PlainBound, BoundQuery]:
        bound = self.pipeline.bind(Question(texts, TextReader(self.models, upload, pseudo_target)))
        assert isinstance(bound.ranker, VectorRanker)
        return bound, bound.ranker.query

    def clip_score(self, upload: Image.Image, texts: Texts, picture: Tensor) -> float:
        """The paper's Table 6a: the cosine between a picture and the composed embedding without CIG."""
        assert isinstance(self.model, Cig)
        request = Request(texts, self.models.plain_input(upload))
        composed = unit(self.model.base.bind(request).vectors(request.reference[None]))
        return float(composed[0] @ unit(self.model.embed_gallery(resized(picture[None], self.model.image_size)))[0])

    def ties_against(self, ranked: Rows, query: Query) -> Rows:
        """The ranking with each target moved behind the items that it ties with."""
        v, images, order = self.gallery.unit(ranked), self.gallery.images[ranked], np.arange(len(ranked), dtype=float)
        for place in np.flatnonzero(np.isin(ranked, query.targets)):
            tied = ((v - v[place]).norm(dim=1) <= TIE).cpu().numpy() | (images == images[place])
            order[place] = np.flatnonzero(tied).max() + 0.5
        return ranked[np.argsort(order, kind="stable")]


@torch.no_grad()
@usual_torch_modes()
def evaluate(settings: Settings, out: Path | None) -> Scores:
    settings.data.require_queries()
    inputs = read_inputs(settings.data, settings.retriever.pseudo_targets)
    for notice in inputs.task.notices:
        say(f"Note: {notice}")
    queries, ids = [inputs.task.queries[position] for position in sorted(inputs.order)], inputs.source.gallery.ids
    if not any(query.targets for query in queries) and not (out and settings.data.dataset):
        hint = "; --out writes the submission" if settings.data.dataset else ""
        raise InputError(f"no query has a target, so there is nothing to score{hint}")
    searcher = _Searcher(settings, inputs.source, inputs.task)
    require_text(searcher.model, inputs)
    if not (searcher.model.uses_text or settings.retriever.may_read_text) and any(
        "".join(q.texts).strip() for q in queries
    ):
        say(f"Note: {TEXT_IGNORED}")
    rankings: dict[str, dict[str, list[str]]] = {}
    clip_scores = []
    with Progress("Evaluating", len(queries), "queries") as progress:
        for query in queries:
            try:
                upload, supplied = query.reference.load(), inputs.pseudo_targets.get(query.id)
                plain, bound = searcher.ask(upload, query.texts, supplied.load() if supplied else None)
                vector = plain.direction(upload)
            except QueryError as error:
                raise InputError(f'query "{query.id}": {error}') from error
            for scope in query.scopes:
                ranked = searcher.gallery.best(vector, query.candidates(scope, len(ids)), 2 * _DEPTH)
                rankings.setdefault(scope, {})[query.id] = [
                    ids[row] for row in searcher.ties_against(ranked, query)[:_DEPTH]
                ]
            if bound.pseudo_target is not None:
                clip_scores.append(searcher.clip_score(upload, query.texts, bound.pseudo_target))
            progress.advance()

    entries = [entry for entry in inputs.entries if entry.id in rankings["gallery"]]
    files, scores = {"rankings.json": rankings["gallery"]}, {}
    if settings.data.dataset:
        benchmark = BENCHMARKS[settings.data.dataset]
        files = benchmark.submissions(entries, rankings, settings.data.split)
        scores = benchmark.score(entries, rankings) if entries[0].targets else {}
        if out and len(entries) < len(inputs.entries):
            say("Note: the submission lacks some queries, so a server will refuse it.")
    else:
        entries = [Entry(q.id, "", q.texts, tuple(ids[r] for r in q.targets)) for q in queries if q.targets]
        scores = own_scores(entries, rankings["gallery"])
    scores |= {"CLIP score": fmean(clip_scores)} if clip_scores else {}
    found = Scores.of(scores, entries, standard=bool(settings.data.dataset))
    for name, content in (files | {METRICS: found.as_json()}).items() if out else ():
        assert out is not None
        write_whole(out / name, json.dumps(content, separators=(",", ":")))  # CIRR's server takes 5 MB at most
    return found


@dataclass(frozen=True)
class SearchResults:
    reference: Image.Image
    pseudo_target: Image.Image | None
    results: list[tuple[str, float, Image.Image | None]]  # id, cosine, picture


@torch.no_grad()
def search(settings: Settings, reference: str, text: str, top: int) -> SearchResults:
    source = read_gallery(settings.data)
    ids, pictures, row = source.gallery.ids, source.gallery.pictures, source.gallery.find(reference)
    if (file := file_named(Path(), reference)).is_file():
        picture = Picture(file, background=settings.data.background)
        row = next((i for i, each in enumerate(pictures or ()) if each.path.samefile(file)), None)
    elif row is not None and pictures is not None:
        picture = pictures[row]
    else:
        raise InputError(
            f'the reference "{reference}" is neither a file nor in the gallery{did_you_mean(reference, ids)}'
        )
    if settings.retriever.pseudo_targets:
        raise InputError("search generates its own pseudo-target; leave out --pseudo-targets")
    image = picture.load()
    for notice in transparent_references(source, {picture: reference}):
        say(f"Note: {notice}")
    searcher = _Searcher(settings, source)
    try:
        plain, bound = searcher.ask(image, (text,))
        vector, explanation = plain.direction(image), plain.explanation(image)
    except QueryError as error:
        raise InputError(str(error)) from error
    if text.strip() and not (searcher.model.uses_text or settings.retriever.may_read_text):
        say(f"Note: {TEXT_IGNORED}")
    if bound.notice:
        say(f"Note: {bound.notice}")
    for name, made in explanation.items():
        say(f"{name}: {made}")
    candidates = np.flatnonzero(np.arange(len(ids)) != (-1 if settings.data.keep_reference or row is None else row))
    best = searcher.gallery.best(vector, candidates, top)
    cosines = (searcher.gallery.unit(best) @ vector).tolist()
    results = [
        (ids[i], cosine, pictures[i].load() if pictures else None) for i, cosine in zip(best, cosines, strict=True)
    ]
    return SearchResults(image, None if bound.pseudo_target is None else to_image(bound.pseudo_target), results)


def own_scores(entries: Sequence[Entry], ranked: Ranked) -> dict[str, float]:
    """A user's targets are all alike, so any of them is a hit. A K at which no query could miss is left out."""
    rivals = max(len({*ranked[entry.id]} - {*entry.targets}) for entry in entries)
    scores = {
        f"Recall@{k}": fmean(not {*entry.targets}.isdisjoint(ranked[entry.id][:k]) for entry in entries)
        for k in (1, 5, 10, 50)
        if k <= rivals
    }
    return scores | {f"mAP@{k}": mean_average_precision(entries, ranked, k) for k in (5, 10, 25, 50)}
