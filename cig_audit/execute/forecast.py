"""What a run will cost, and what it can hope to show."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from attacks.search.minimal import MOST_TRIALS
from attacks.search.slopes import PROBES
from attacks.smoothed import JUDGE_SAMPLES
from certify.evidence import Evidence
from certify.methods import METHODS
from certify.rivals import Rivals, Vectors
from certify.sampling.noise import Stream
from certify.sampling.smoothing import Smoothing
from cig_audit.audit.auditor import Auditor
from cig_audit.execute.session import Session
from cig_audit.progress import duration
from cig_core.errors import QueryError
from cig_core.models.encoders.shortcuts import cpu_has_bf16
from cig_core.retriever import Generators
from reports.numbers import floor

_TIMING_SECONDS = 0.3  # a batch that takes this long is timed well enough
_ROUGH_QUERIES, _ROUGH_SAMPLES = 30, 16
_BACKWARD = 3  # forward passes that a gradient costs


def in_words(session: Session, todo: dict[int, float]) -> str:
    """`todo` has the expected seconds of each query that is left."""
    settings, planned = session.context.settings, session.context.planned
    queries = "1 query" if len(todo) == 1 else f"{len(todo):,} queries"
    resumed = f" ({planned - len(todo):,} are already done)" if len(todo) < planned else ""
    bound = "at most" if settings.stop_at_radius or session.inputs.shared_references else "about"
    emulated = settings.precision == "bf16" and session.device == "cpu" and not cpu_has_bf16()
    return (
        f"{queries}{resumed} over {len(session.context.ids):,} items, n = {settings.n:,}. "
        f"Expected duration: {bound} {duration(sum(todo.values()))}{' on one worker' if settings.ray else ''}."
    ) + " This processor only emulates bf16, so --precision float32 is several times faster." * emulated


def expected_seconds(session: Session, positions: Sequence[int]) -> dict[int, float]:
    """Of each query, in one process. Stopping early, and sharing a reference, can only shorten it."""
    settings, differentiable = session.context.settings, session.context.differentiable["smoothed"]
    try:
        single, batched = _seconds_per_sample(session, positions[0])
    except QueryError:
        return dict.fromkeys(positions, 0.0)
    offsets = sum(mode != "none" for mode in settings.offset) * settings.offset_steps * _BACKWARD * single
    certifying = len(settings.sigma) * (len(settings.offset) * settings.n * batched + offsets)
    searching = MOST_TRIALS // 2 if settings.attack == "minimal" else 0
    descent = settings.attack_steps * (_BACKWARD if differentiable else 2 * PROBES if searching else 0)
    plain = (len(settings.budgets) + len(settings.attack_linf) + searching) * descent
    smoothed = (4 + searching) * (descent * settings.attack_draws + min(settings.n, JUDGE_SAMPLES)) * bool(descent)
    attacking = len(settings.k) * (plain + len(settings.sigma) * len(settings.offset) * smoothed) * batched
    return {position: certifying + session.attacked(position) * attacking for position in positions}


@torch.no_grad()
def _seconds_per_sample(session: Session, position: int) -> tuple[float, float]:
    """Alone, and in a batch."""
    subject, sigma = session.subject, session.context.settings.sigma[0]
    request = session.job(position).request.to(subject.model.device)
    search = subject.model.bind_search(request).search if subject.model.ranks_only else None
    bound = None if search else subject.behind_front(subject.model.bind(request), sigma)

    def run(images: Tensor, generators: Generators) -> object:
        return search(subject.front(images, sigma), 1) if search else bound and bound.vectors(images, generators).cpu()

    def timed(count: int) -> float:
        start = time.perf_counter()
        list(Smoothing(sigma, 0, subject.batches).map(run, request.reference, Stream.of("timing"), range(count)))
        return (time.perf_counter() - start) / count

    single, most = timed(1), min(4 * subject.batches.size, session.context.settings.n)
    single = single if single > 5 * _TIMING_SECONDS else timed(1)  # the first call pays for warming up
    count, each = 1, single
    while count < most and count * each < _TIMING_SECONDS:
        each = timed(count := min(most, 8 * count))
    return single, each


def outlook(session: Session, methods: Sequence[str]) -> Iterator[str]:
    """The lines that --dry-run adds."""
    settings = session.context.settings
    quick = {"n": _ROUGH_SAMPLES, "offset": ("none",), "attack": "none", "stop_at_radius": None}
    rough = replace(session, context=replace(session.context, settings=settings.model_copy(update=quick)))
    auditor = Auditor(rough.subject, rough.context)
    results = [auditor.audit(rough.job(position)).result for position in session.inputs.order[:_ROUGH_QUERIES]]
    rankings = [ranking for result in results for ranking in result.rankings if ranking.scope == "gallery"]
    word = "recall" if any(result.query.targets for result in results) else "stability"

    def recall(sigma: float | None) -> str:
        ranks = [ranking.rank or np.inf for ranking in rankings if ranking.sigma == sigma] or [np.inf]
        return ", ".join(f"{fmean(rank <= k for rank in ranks):.0%} at K = {k}" for k in settings.k)

    yield f"Rough {word} on {len(results)} queries, with {_ROUGH_SAMPLES} samples each:"
    yield f"  plain: {recall(None)}"
    yield from (f"  smoothed, σ = {sigma:g}: {recall(sigma)}" for sigma in settings.sigma)
    yield (
        f"The largest radius that n = {settings.n:,} and α = {settings.alpha:g} can give, unless the text alone "
        "decides:"
    )
    best = _ideal_evidence(settings.n, session.findings.dimension or 2)
    for sigma in settings.sigma:
        radii = (f"{name} {floor(sigma * METHODS[name](best, 1, settings.alpha).rho)}" for name in methods)
        yield f"  σ = {sigma:g}: {', '.join(radii)}"


def _ideal_evidence(n: int, dimension: int) -> Evidence:
    """Every sample is the target, and the one rival is its opposite."""
    target = torch.eye(1, dimension)
    return Evidence(target.expand(n, -1), Rivals(Vectors(torch.cat([target, -target])), 0, np.array([1])))
