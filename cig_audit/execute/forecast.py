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
from certify.methods.method import Claim
from certify.observed import Observed
from certify.rivals import Rivals, Vectors
from certify.sampling.noise import Stream
from cig_audit.audit.auditor import Auditor
from cig_audit.execute.prepared import PreparedRun
from cig_audit.prepare.certifying import voting_of
from cig_audit.progress import duration
from cig_core.errors import QueryError
from cig_core.models.kernels import cpu_has_bf16
from cig_core.retriever import Generators, Ranker
from reports.numbers import floor

_TIMING_SECONDS = 0.3  # a batch that takes this long is timed well enough
_ROUGH_QUERIES, _ROUGH_SAMPLES = 30, 16
_BACKWARD = 3  # forward passes that a gradient costs


def in_words(run: PreparedRun, todo: dict[int, float]) -> str:
    """`todo` has the expected seconds of each query that is left."""
    settings, planned = run.settings, run.context.planned
    queries = "1 query" if len(todo) == 1 else f"{len(todo):,} queries"
    resumed = f" ({planned - len(todo):,} are already done)" if len(todo) < planned else ""
    bound = "at most" if settings.certificates.stop_at_radius or run.inputs.shared_references else "about"
    emulated = settings.retriever.precision == "bf16" and run.device == "cpu" and not cpu_has_bf16()
    return (
        f"{queries}{resumed} over {len(run.context.ids):,} items, n = {settings.certificates.n:,}. "
        f"Expected duration: {bound} {duration(sum(todo.values()))}{' on one worker' if settings.machine.ray else ''}."
    ) + " This processor only emulates bf16, so --precision float32 is several times faster." * emulated


def expected_seconds(run: PreparedRun, positions: Sequence[int]) -> dict[int, float]:
    """Of each query, in one process. Stopping early, and sharing a reference, can only shorten it."""
    settings, differentiable = run.settings, run.context.differentiable["smoothed"]
    try:
        single, batched = _seconds_per_sample(run, positions[0])
    except QueryError:
        return dict.fromkeys(positions, 0.0)
    offsets = (
        sum(mode != "none" for mode in settings.certificates.offset)
        * settings.certificates.offset_steps
        * _BACKWARD
        * single
    )
    certifying = len(settings.certificates.sigma) * (
        len(settings.certificates.offset) * settings.certificates.n * batched + offsets
    )
    searching = MOST_TRIALS // 2 if settings.attacks.attack == "minimal" else 0
    descent = settings.attacks.attack_steps * (_BACKWARD if differentiable else 2 * PROBES if searching else 0)
    plain = (len(settings.budgets) + len(settings.attacks.attack_linf) + searching) * descent
    smoothed = (
        (4 + searching)
        * (descent * settings.attacks.attack_draws + min(settings.certificates.n, JUDGE_SAMPLES))
        * bool(descent)
    )
    attacking = (
        len(settings.certificates.k)
        * (plain + len(settings.certificates.sigma) * len(settings.certificates.offset) * smoothed)
        * batched
    )
    return {position: certifying + run.attacked(position) * attacking for position in positions}


@torch.no_grad()
def _seconds_per_sample(run: PreparedRun, position: int) -> tuple[float, float]:
    """Alone, and in a batch."""
    retriever, sigma = run.retriever, run.settings.certificates.sigma[0]
    model, front = retriever.smoothed, retriever.front(sigma)
    request = run.job(position).smoothed_request.to(model.device)
    bound = None if isinstance(model, Ranker) else retriever.bind_smoothed(request)

    def work(images: Tensor, generators: Generators) -> object:
        return (
            model.search(images, request.texts, 1)
            if isinstance(model, Ranker)
            else bound and bound.vectors(images, generators).cpu()
        )

    def timed(count: int) -> float:
        start = time.perf_counter()
        list(front.map(work, request.reference, Stream.of("timing"), range(count)))
        return (time.perf_counter() - start) / count

    single, most = timed(1), min(4 * front.batches.size, run.settings.certificates.n)
    single = single if single > 5 * _TIMING_SECONDS else timed(1)  # the first call pays for warming up
    count, each = 1, single
    while count < most and count * each < _TIMING_SECONDS:
        each = timed(count := min(most, 8 * count))
    return single, each


def outlook(run: PreparedRun) -> Iterator[str]:
    """The lines that --dry-run adds."""
    settings = run.settings
    quick = {"n": _ROUGH_SAMPLES, "offset": ("none",), "attack": "none", "stop_at_radius": None, "serve_samples": 1}
    rough = replace(run, context=replace(run.context, settings=settings.changed(**quick)))
    auditor = Auditor(rough.retriever, rough.context)
    results = [auditor.audit(rough.job(position)).result for position in run.inputs.order[:_ROUGH_QUERIES]]
    rankings = [ranking for result in results for ranking in result.rankings if ranking.scope == "gallery"]
    word = "recall" if any(result.query.targets for result in results) else "stability"

    def recall(sigma: float | None) -> str:
        ranks = [ranking.rank or np.inf for ranking in rankings if ranking.sigma == sigma] or [np.inf]
        return ", ".join(f"{fmean(rank <= k for rank in ranks):.0%} at K = {k}" for k in settings.certificates.k)

    yield f"Rough {word} on {len(results)} queries, with {_ROUGH_SAMPLES} samples each:"
    yield f"  plain: {recall(None)}"
    yield from (f"  smoothed, σ = {sigma:g}: {recall(sigma)}" for sigma in settings.certificates.sigma)
    own = settings.certificates
    yield f"The largest radius that n = {own.n:,} and α = {own.alpha:g} can give, unless the text alone decides:"
    best, claim = Observed(_ideal_evidence(own.n, run.findings.dimension or 2)), Claim(1, own.alpha, voting_of(own))
    for sigma in own.sigma:
        radii = (f"{name} {floor(sigma * METHODS[name](best, claim).rho)}" for name in run.context.methods)
        yield f"  σ = {sigma:g}: {', '.join(radii)}"


def _ideal_evidence(n: int, dimension: int) -> Evidence:
    """Every sample is the target, and the one rival is its opposite."""
    target = torch.eye(1, dimension)
    return Evidence(target.expand(n, -1), Rivals(Vectors(torch.cat([target, -target])), 0, np.array([1])))
