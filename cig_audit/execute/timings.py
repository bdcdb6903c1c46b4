"""How long each kind of work takes for this retriever on this machine, and how many queries will need an attack."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from statistics import fmean

import torch
from torch import Tensor

from certify.evidence import Evidence
from certify.methods import METHODS
from certify.observed import Observed
from certify.rivals import Rivals, Vectors
from certify.samples import WHOLE_GALLERY
from certify.sampling.noise import Stream
from cig_audit.audit.attack_cost import USUAL_SHARE_RIGHT, SharesRight
from cig_audit.audit.auditor import Auditor
from cig_audit.audit.job import Job
from cig_audit.execute.prepared import PreparedRun
from cig_audit.prepare.certifying import claims_of
from cig_core.errors import InputError, QueryError
from cig_core.retriever import Embedder, Generators, Model, Ranker, Request, fixed_generators

_ENOUGH_SECONDS = 0.15  # work that takes this long is timed well enough for a forecast
_GLIMPSED_QUERIES, _GLIMPSED_SAMPLES, _GLIMPSE_TIMES = 12, 4, 4
_BOUND_SAMPLES = 1000
_STREAM = Stream.of("timing")


@dataclass(frozen=True)
class Timings:
    """In seconds. Passes and gradients are for one image: in a batch on the smoothed side, alone on the plain one."""

    query: float = 0.0  # what a query costs before any sample: its text, its plain ranking, its rivals
    text: float = 0.0
    bounds: float = 0.0  # for one sample
    smoothed_forward: float = 0.0
    smoothed_gradient: float = 0.0
    plain_forward: float = 0.0
    plain_gradient: float = 0.0
    shares_right: SharesRight = field(default_factory=dict)  # a query that is wrong with no attacker costs no attack


def measure(run: PreparedRun, position: int, seconds: float = _ENOUGH_SECONDS) -> Timings:
    """Times each kind of work that the run will do for about `seconds`. Raises QueryError if that query fails."""
    retriever, job, settings = run.retriever, run.job(position), run.settings
    front, differentiable = retriever.front(settings.certificates.sigma[0]), run.context.differentiable
    smoothed, plain = _Side(retriever.smoothed, job.smoothed_request), _Side(retriever.plain, job.request)

    def sample(count: int) -> None:
        list(front.map(smoothed.answer, smoothed.x, _STREAM, range(count)))

    timings = Timings(text=plain.binding_seconds)
    if settings.draws_noise:
        forward = _each(sample, min(4 * front.batches.size, settings.certificates.n), seconds)
        timings = replace(timings, smoothed_forward=forward)
    if settings.draws_noise and differentiable["smoothed"] and smoothed.reads_image:
        work = partial(smoothed.differentiate, partial(front.one_copy_each, stream=_STREAM))
        most = min(front.batches.size, settings.attacks.attack_draws)
        timings = replace(timings, smoothed_gradient=_each(work, most, seconds))
    if settings.attacks.attack != "none":
        timings = replace(timings, plain_forward=_each(partial(plain.repeat, retriever.as_plain_input), 1, seconds))
        if differentiable["plain"] and plain.reads_image:
            work = partial(plain.differentiate, retriever.as_plain_input)
            timings = replace(timings, plain_gradient=_each(work, 1, seconds))
        timings = replace(timings, shares_right=_shares_right(run, _GLIMPSE_TIMES * seconds))
    return replace(timings, query=_query_seconds(run, job), bounds=_bound_seconds(run, job))


class _Side:
    """One side of the retriever, bound to a query."""

    def __init__(self, model: Model, request: Request) -> None:
        self.model, self.texts, self.x = model, request.texts, request.reference.to(model.device)
        start = time.perf_counter()
        with torch.no_grad():
            self.query = model.bind(request.to(model.device)) if isinstance(model, Embedder) else None
        self.binding_seconds = time.perf_counter() - start
        self.reads_image = self.query is None or self.query.h is not None

    @torch.no_grad()
    def answer(self, images: Tensor, generators: Generators) -> object:
        if isinstance(self.model, Ranker):
            return self.model.search(images, self.texts, 1)
        assert self.query is not None
        return self.query.vectors(images, generators).cpu()

    def repeat(self, before: Callable[[Tensor], Tensor], count: int) -> None:
        self.answer(before(self.x.expand(count, -1, -1, -1)), fixed_generators(count))

    @torch.enable_grad()
    def differentiate(self, before: Callable[[Tensor], Tensor], count: int) -> None:
        assert self.query is not None
        images = self.x.repeat(count, 1, 1, 1).requires_grad_()
        torch.autograd.grad(self.query.embed(before(images), fixed_generators(count))[:, 0].sum(), images)[0].cpu()


def _each(work: Callable[[int], None], most: int, seconds: float) -> float:
    """The seconds for one image, in calls that grow to `most` images until they have taken `seconds`."""
    _seconds(work, 1)  # the first call pays for warming up
    count = 1
    taken = _seconds(work, count)
    while count < most and taken < seconds:
        count = min(most, 8 * count)
        taken = _seconds(work, count)
    done = count
    while taken < seconds / 2:
        taken, done = taken + _seconds(work, count), done + count
    return taken / done


def _seconds(work: Callable[[int], object], count: int) -> float:
    start = time.perf_counter()
    work(count)
    return time.perf_counter() - start


def _bare_auditor(run: PreparedRun, n: int) -> Auditor:
    """It only ranks, and on other noise than the certificates will have."""
    sides = ("smoothed",) if run.settings.draws_noise else ()
    bare = run.settings.changed(certify=False, n=n, serve_samples=1, serve_requests=1, offset=("none",), attack="none")
    return Auditor(
        run.retriever, replace(run.context, settings=bare.changed(seed=bare.seed + 1, attack_retriever=sides))
    )


def _query_seconds(run: PreparedRun, job: Job) -> float:
    return _bare_auditor(run, 1).audit(replace(job, attacked=False)).result.query.seconds


def _shares_right(run: PreparedRun, seconds: float) -> SharesRight:
    """From the first of the attacked queries, as many as fit the time. One more counts at the usual share."""
    auditor, until = _bare_auditor(run, _GLIMPSED_SAMPLES), time.perf_counter() + seconds
    hits: dict[tuple[str, int], list[float]] = defaultdict(lambda: [USUAL_SHARE_RIGHT])
    for position in run.inputs.order[: run.settings.attacks.attack_queries][:_GLIMPSED_QUERIES]:
        with suppress(InputError, QueryError):
            rankings = auditor.audit(replace(run.job(position), attacked=False)).result.rankings
            for ranking, k in product(rankings, run.settings.certificates.k):
                hits[ranking.retriever, k].append(ranking.rank is not None and ranking.rank <= k)
        if time.perf_counter() > until:
            break
    return {key: fmean(values) for key, values in hits.items()}


@torch.no_grad()
def _bound_seconds(run: PreparedRun, job: Job) -> float:
    """From made-up samples near one gallery item, whose bounds take about as long as real ones."""
    if run.context.vectors is None or not run.settings.certificates.certify:
        return 0.0
    gallery = Vectors(torch.as_tensor(run.context.vectors, device=run.retriever.plain.device))
    candidates = job.query.candidates(WHOLE_GALLERY, len(gallery))
    target, count = int(candidates[0]), min(_BOUND_SAMPLES, run.settings.certificates.n)
    centre = gallery.unit([target]).float()
    noise = _STREAM.gaussian(range(count), (centre.shape[1],), centre.device) / centre.shape[1] ** 0.5
    start = time.perf_counter()
    observed = Observed(Evidence(centre + 0.3 * noise, Rivals(gallery, target, candidates[1:])))
    for claim, name in product(claims_of(run.settings.certificates), run.context.methods):
        METHODS[name](observed, claim)
    return (time.perf_counter() - start) / count
