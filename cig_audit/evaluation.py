"""Results with no attacker: metrics and submissions for a task, or one search."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from certify.noise import Stream
from certify.rankers import Texts, VectorRanker
from certify.rivals import TIE
from certify.samples import WHOLE_GALLERY
from cig_audit.audit.prepared import TEXT_IGNORED, require_text
from cig_audit.checks.preflight import check_before_loading
from cig_audit.pipeline import served_pipeline
from cig_audit.pipeline.base import Parts, Question, TextReader
from cig_audit.pipeline.gallery import Catalogue
from cig_audit.pipeline.inputs import GallerySource, Inputs, read_gallery, read_inputs, transparent_references
from cig_audit.pipeline.models import Models
from cig_audit.pipeline.plain import PlainSearch
from cig_audit.progress import Progress, note, say
from cig_audit.settings.plans import search_settings
from cig_audit.settings.reading import given, refuse_idle
from cig_audit.settings.run import EVALUATION_KEYS, STUDENT_KEYS, Settings
from cig_audit.settings.spec import PipelineSpec, depth_for, with_student
from cig_audit.store import write_whole
from cig_audit.store.outputs import METRICS
from cig_core.data.benchmarks import BENCHMARKS
from cig_core.data.benchmarks.base import Entry, mean_average_precision
from cig_core.data.pictures import Picture, file_named
from cig_core.data.preprocessing import resized, to_image
from cig_core.data.queries import Query, Rows, Task
from cig_core.errors import InputError, QueryError, RunError, did_you_mean, reraising
from cig_core.loading import usual_torch_modes
from cig_core.retriever import Request, unit
from reports.measures.numbers import Share

_RECALL_AT, _PRECISION_AT = (1, 5, 10, 50), (5, 10, 25, 50)
_DEPTH = 50  # of a submission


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
            if "Recall" in metric and (category or len(categories) < 2):  # a mean of categories is no share
                queries = sum(category in ("", entry.group) for entry in entries)
                shares[name] = Share(round(value * queries), queries)
        return cls(values, shares, standard)

    def as_json(self) -> dict[str, float]:
        found = dict(self.values)
        for name, share in () if self.standard else self.shares.items():
            low, high = share.interval()
            found |= {"queries": share.total, f"{name} hits": share.count, f"{name} low": low, f"{name} high": high}
        return found

    def as_text(self, in_json: bool) -> str:
        return json.dumps(self.as_json(), indent=2) if in_json else "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        for name, value in self.values.items():
            line = f"{name:<36}" + (f"{value:.4f}" if name == "CLIP score" else f"{value:.2%}")
            if share := self.shares.get(name):
                low, high = share.interval()
                line = f"{line:<45}{share.in_words()}; 95% interval {low:.1%} to {high:.1%}"
            yield line


def _load(settings: Settings, source: GallerySource, texts: Iterable[str], task: Task | None = None) -> Parts:
    """`texts` are those that will be searched with."""
    spec = PipelineSpec.of(settings)
    check_before_loading(spec.retriever, task)
    models = Models.load(spec, settings.machine.batch_size)
    if not models.plain.embeds:
        raise InputError("this command needs embeddings, and the retriever returns only ranked ids")
    if "".join(texts).strip() and not (models.plain.uses_text or spec.retriever.may_read_text):
        note(TEXT_IGNORED)
    return Parts(spec, models, Catalogue.of(spec, models, source, settings.machine.cache), settings.seed)


def _first_results(plain: PlainSearch, g: Tensor, ks: Collection[int]) -> dict[int, Rows]:
    """The first K results, for each K. An approximate index answers by how many are asked for, so it is asked for as
    many as an audit at that K would ask."""
    if plain.parts.catalogue.index is None:
        ranked = _ties_against(plain.listed(g, 2 * max(ks)), plain.ranker.surely_scored)
        return {k: ranked[:k] for k in ks}
    return {k: _ties_against(plain.listed(g, depth_for(k)), plain.ranker.surely_scored)[:k] for k in ks}


def _ties_against(rows: Sequence[int], ranker: VectorRanker) -> Rows:
    """The ranking with each target moved behind the items that it ties with."""
    if any(row < 0 for row in rows):
        raise RunError("the index gained items while it was being searched; give the command again")
    ranked = np.array(rows, dtype=np.intp)
    v, images = ranker.gallery.unit(ranked), ranker.gallery.images[ranked]
    order = np.arange(len(ranked), dtype=float)
    for place in np.flatnonzero(np.isin(ranked, ranker.scope.targets)):
        tied = ((v - v[place]).norm(dim=1) <= TIE).cpu().numpy() | (images == images[place])
        order[place] = np.flatnonzero(tied).max() + 0.5
    return ranked[np.argsort(order, kind="stable")]


class _Evaluation:
    """What each query returned."""

    def __init__(self, settings: Settings, inputs: Inputs, parts: Parts) -> None:
        self.settings, self.inputs, self.parts = settings, inputs, parts
        self.defended = served_pipeline(parts) if settings.retriever.hardened else None
        self.ks = {*_RECALL_AT, *_PRECISION_AT, *settings.certificates.k}
        self.rankings: dict[int, dict[str, dict[str, list[str]]]] = {k: {} for k in self.ks}  # by K, scope and query
        self.defended_hits: dict[int, list[bool]] = defaultdict(list)  # by K
        self.clip_scores: list[float] = []

    def add(self, query: Query) -> None:
        parts, ids = self.parts, self.inputs.source.gallery.ids
        upload, supplied = query.reference.load(), self.inputs.pseudo_targets.get(query.id)
        reader = TextReader(parts.models, upload, supplied.load() if supplied else None)
        question = Question.of(query, reader)
        plain = PlainSearch.of(parts, question)
        made = plain.ranker.surely_scored.query
        g = plain.image_part(upload)
        for scope in query.scopes:
            in_scope = PlainSearch.of(parts, Question.of(query, reader, scope))
            for k, rows in _first_results(in_scope, g, self.ks).items():
                self.rankings[k].setdefault(scope, {})[query.id] = [ids[row] for row in rows]
        if made.pseudo_target is not None:
            self.clip_scores.append(self._clip_score(upload, query.texts, made.pseudo_target))
        if self.defended and query.targets:
            defended = self.defended.bind(question, self.settings.certificates.sigma[0])
            for k in self.settings.certificates.k:
                answer = defended.answer(upload, k, Stream.of(self.settings.seed, query.id, "evaluate"))
                if answer.plain_error is not None:
                    raise answer.plain_error
                self.defended_hits[k].append(not set(answer.rows).isdisjoint(query.targets))

    def _clip_score(self, upload: Image.Image, texts: Texts, picture: Tensor) -> float:
        """The paper's Table 6a: the cosine between a picture and the composed embedding without CIG."""
        model, x = self.parts.models.plain, self.parts.models.plain_input(upload)
        assert model.inner is not None
        composed = unit(model.inner.bind(Request(texts, x)).vectors(x[None]))
        return float(composed[0] @ unit(model.embed_gallery(resized(picture[None], model.image_size)))[0])

    def own_scores(self, entries: Sequence[Entry], most_rivals: int) -> dict[str, float]:
        """A user's targets are all alike, so any of them is a hit. A K at which no query could miss is left out."""
        ranked = {k: by_scope[WHOLE_GALLERY] for k, by_scope in self.rankings.items()}
        scores = {
            f"Recall@{k}": fmean(not {*entry.targets}.isdisjoint(ranked[k][entry.id]) for entry in entries)
            for k in sorted({*_RECALL_AT, *self.settings.certificates.k})
            if k <= most_rivals
        }
        return scores | {f"mAP@{k}": mean_average_precision(entries, ranked[k], k) for k in _PRECISION_AT}


def evaluation_settings(config: Path | None, flags: Mapping[str, Any], table: Mapping[str, Any] = {}) -> Settings:
    """With the student, if there is one. A file that names one also serves before it has been trained."""
    settings = search_settings(config, flags, EVALUATION_KEYS, table)
    asked = [f"--{key.replace('_', '-')}" for key in STUDENT_KEYS if flags.get(key) is not None]
    try:
        settings = with_student(settings)
    except InputError as error:
        if asked:
            raise
        note(f"only the plain retriever is scored, since {error}.")
    else:
        refuse_idle(given(flags), settings)
        if settings.retriever.hardened:
            return settings
    if asked:
        raise InputError(f"evaluate takes {', '.join(asked)} only with a student; give --hardened, or use `run`")
    return settings.changed(hardened=None, guard=None, keep=0, serve_votes=None)


@torch.no_grad()
@usual_torch_modes()
def evaluate(settings: Settings, out: Path | None) -> Scores:
    settings.data.require_queries()
    inputs = read_inputs(settings.data, settings.retriever.pseudo_targets)
    note(*inputs.task.notices)
    queries, ids = [inputs.task.queries[position] for position in sorted(inputs.order)], inputs.source.gallery.ids
    if not any(query.targets for query in queries) and not (out and settings.data.dataset):
        hint = "; --out writes the submission" if settings.data.dataset else ""
        raise InputError(f"no query has a target, so there is nothing to score{hint}")
    parts = _load(settings, inputs.source, (text for query in queries for text in query.texts), inputs.task)
    require_text(parts.models.plain, inputs)
    done = _Evaluation(settings, inputs, parts)
    with Progress("Evaluating", len(queries), "queries") as progress:
        for query in queries:
            with reraising(QueryError, InputError, f'query "{query.id}"'):
                done.add(query)
            progress.advance()

    rankings = done.rankings[_DEPTH]
    entries = [entry for entry in inputs.entries if entry.id in rankings["gallery"]]
    files, scores = {"rankings.json": rankings["gallery"]}, {}
    if settings.data.dataset:
        benchmark = BENCHMARKS[settings.data.dataset]
        files = benchmark.submissions(entries, rankings, settings.data.split)
        scores = benchmark.score(entries, rankings) if entries[0].targets else {}
        if out and len(entries) < len(inputs.entries):
            note("the submission lacks some queries, so a server will refuse it.")
    else:
        entries = [Entry(q.id, "", q.texts, tuple(ids[r] for r in q.targets)) for q in queries if q.targets]
        rivals = (len(q.candidates(WHOLE_GALLERY, len(ids))) - len(q.targets) for q in queries if q.targets)
        scores = done.own_scores(entries, max(rivals))
    scores |= {"CLIP score": fmean(done.clip_scores)} if done.clip_scores else {}
    scores |= {f"defended Recall@{k}": fmean(hits) for k, hits in done.defended_hits.items()}
    found = Scores.of(scores, entries, standard=bool(settings.data.dataset))
    if out:
        for name, content in (files | {METRICS: found.as_json()}).items():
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
        row = next((i for i, each in enumerate(pictures) if each.path.samefile(file)), None)
    elif row is not None and pictures:
        picture = pictures[row]
    else:
        raise InputError(
            f'the reference "{reference}" is neither a file nor in the gallery{did_you_mean(reference, ids)}'
        )
    if settings.retriever.pseudo_targets:
        raise InputError("search generates its own pseudo-target; leave out --pseudo-targets")
    image = picture.load()
    note(*transparent_references(source, {picture: reference}))
    parts = _load(settings, source, [text])
    excluded = () if settings.data.keep_reference or row is None else (row,)
    with reraising(QueryError, InputError, "the search failed"):
        plain = PlainSearch.of(parts, Question((text,), TextReader(parts.models, image), excluded))
        bound = plain.ranker.surely_scored.query
        g = plain.image_part(image)
        explanation = plain.explanation(image)
    if bound.notice:
        note(bound.notice)
    for name, made in explanation.items():
        say(f"{name}: {made}")
    best = _first_results(plain, g, [top])[top]
    cosines = (plain.ranker.surely_scored.gallery.unit(best) @ plain.direction(g)).tolist()
    results = [
        (ids[i], cosine, pictures[i].load() if pictures else None) for i, cosine in zip(best, cosines, strict=True)
    ]
    return SearchResults(image, None if bound.pseudo_target is None else to_image(bound.pseudo_target), results)
