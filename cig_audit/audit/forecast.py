"""What a run will cost and can hope to show, and what fits into --time-limit. It times some of the real work."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import log
from statistics import fmean
from typing import get_args

import numpy as np
import torch

from certify.evidence import Evidence, Observed
from certify.methods.method import Claim, Method
from certify.noise import Stream
from certify.rivals import Rivals, Vectors
from certify.voting import Copies
from cig_audit.audit.prepared import PreparedRun
from cig_audit.audit.query import Auditor
from cig_audit.pipeline.base import Question, TextReader, voting_of
from cig_audit.progress import duration
from cig_audit.settings.run import Settings
from cig_core.errors import InputError, QueryError
from cig_core.models.kernels import cpu_has_bf16
from reports.measures.numbers import floor
from reports.records import QueryRecord, QueryResult, Work

_ENOUGH_SECONDS = 0.1  # work that takes this long is timed well enough
_LONGEST_TRIAL_OF_ATTACKS = 30.0  # seconds
_ROUGH_QUERIES, _ROUGH_SAMPLES = 30, 16
_USUAL_LEAST_N = 100
_LARGEST_SOUGHT_N = 10_000
_SHARE_OF_ONE_PASS = 2 / 3  # of the time that is left, where other work waits
_QUERIES_WANTED = 20  # samples are given up before queries are, down to this many


class Pace:
    """How much of a pass through the queries is left. The attacked ones come first, and cost far more than the rest."""

    def __init__(self, todo: Iterable[Sequence[Work]]) -> None:
        self.left = Counter(map(tuple, todo))
        self.done: dict[tuple[Work, ...], list[QueryRecord]] = defaultdict(list)

    def after(self, work: Sequence[Work], query: QueryRecord) -> float:
        """What is left once this query is done, as a multiple of all that has been done."""
        self.left[tuple(work)] -= 1
        self.done[tuple(work)].append(query)
        queries = [each for done in self.done.values() for each in done]
        left = 0.0
        for kind, count in self.left.items():
            alike = [each.seconds for each in self.done.get(kind, ())]
            left += count * fmean(alike or [each.sampling_seconds for each in queries])
        return left / (sum(each.seconds for each in queries) or 1)


def seconds_for_a_sample(run: PreparedRun) -> float:
    """For one query, over all its σ and offsets. 0 where nothing is sampled, or the first query fails."""
    smoothing, parts = run.context.spec.smoothing, run.pipeline.parts
    if not (run.settings.draws_noise and run.pipeline.record.sampled):
        return 0.0
    with suppress(InputError, QueryError):
        job = run.job(run.inputs.order[0])
        ranker = parts.defended_ranker(Question(job.query.texts, TextReader(run.models)), parts.defended_index)
        front = run.models.front(smoothing.sigma[0])
        copies, count = Copies(front, run.models.smoothed_input(job.upload), Stream.of("timing")), 1
        copies.lists(ranker, range(1))  # the first call pays for warming up
        while True:
            start = time.perf_counter()
            copies.lists(ranker, range(count))
            seconds = time.perf_counter() - start
            if seconds >= _ENOUGH_SECONDS or count >= min(front.batches.size, run.settings.certificates.n):
                return seconds / count * len(smoothing.sigma) * len(smoothing.offset)
            count = min(8 * count, front.batches.size, run.settings.certificates.n)
    return 0.0


def passes(settings: Settings, end: float | None) -> Iterator[tuple[frozenset[Work], float | None]]:
    """The walks through the queries, each with its deadline. What is deployed comes first: a plain retriever's attacks,
    or else the certificates."""
    if end is not None and settings.attacks.attack != "none" and settings.draws_noise:
        of_plain: list[Work] = ["plain attacks", "certificates"]
        of_defended: list[Work] = ["certificates", "other attacks"]
        for work in of_plain if settings.deployed == "plain" else of_defended:
            now = time.time()
            yield frozenset({work}), now + _SHARE_OF_ONE_PASS * (end - now)
    yield frozenset(get_args(Work)), end


def affordable_samples(run: PreparedRun, seconds: float) -> int:
    """It rests on the time that copies take, and on no sample that a certificate will use."""
    asked, each = run.settings.certificates, seconds_for_a_sample(run)
    if not each or not asked.certify:
        return asked.n
    # With fewer, a query that every sample keeps could still not be certified.
    needed = max(voting_of(run.context.spec).needed_share(k) for k in asked.k)
    least = max(_USUAL_LEAST_N, 2 * int(log(asked.alpha) / log(max(needed, 0.5))))
    return min(asked.n, max(least, int(seconds / each / min(run.context.planned, _QUERIES_WANTED))))


def given_up(results: Sequence[QueryResult], untried: int, n: int, asked_n: int) -> list[str]:
    pending = [set(result.query.pending) for result in results]
    cuts = []
    if n < asked_n:
        cuts.append(f"each certificate has {n:,} samples, not {asked_n:,}, so radii are smaller")
    if untried:
        cuts.append(f"{len(results):,} of the {len(results) + untried:,} queries are audited, drawn by the seed")
    if uncertified := sum("certificates" in work for work in pending):
        cuts.append(f"{uncertified:,} queries have no certificate")
    if unattacked := sum(bool(work - {"certificates"}) for work in pending):
        cuts.append(f"{unattacked:,} queries lack some of their attacks")
    return [f"To keep to the time limit, {cut}." for cut in cuts]


def in_words(run: PreparedRun, left: int) -> str:
    """`left` queries are not done yet."""
    settings, planned = run.settings, run.context.planned
    words = "1 query" if left == 1 else f"{left:,} queries"
    if left < planned:
        words += f" ({planned - left:,} are already done)"
    words += f" over {len(run.context.ids):,} items"
    if not (settings.certificates.certify and run.pipeline.record.sampled):
        return f"{words}."
    seconds = left * settings.certificates.n * seconds_for_a_sample(run)
    bound = "at most" if settings.certificates.stop_at_radius or run.inputs.shared_references else "about"
    where = " on one worker" if settings.machine.ray else ""
    attacks = "" if settings.attacks.attack == "none" else ", and then the attacks"
    return (
        f"{words}, n = {settings.certificates.n:,}. "
        f"Expected duration: {bound} {duration(seconds)}{where}{attacks}.{_advice_on_precision(run)}"
    )


def of_attacks(run: PreparedRun) -> str:
    """It attacks the first query, for a short while at most."""
    attacked = sum(map(run.attacked, run.inputs.order))
    start = time.time()
    job = run.job(run.inputs.order[0], {"plain attacks", "other attacks"})
    auditor = Auditor(run.models, run.context.with_effort(certify=False))
    finished = auditor.audit(replace(job, deadline=start + _LONGEST_TRIAL_OF_ATTACKS)) is not None
    total = duration(attacked * (time.time() - start))
    return f"Attacks on {attacked:,} of them: {'about' if finished else 'more than'} {total}, judging by the first."


def _advice_on_precision(run: PreparedRun) -> str:
    if run.device != "cpu" or run.models.defended.may_change:  # --precision does not reach the user's own code
        return ""
    settings = run.context.spec.defended_model
    if settings.precision == "bf16":
        return "" if cpu_has_bf16() else " This processor only emulates bf16, so float32 is several times faster."
    if cpu_has_bf16() and run.models.student is None and settings.model != "demo":
        return " This processor has bf16: if you deploy in it, --precision bf16 is much faster."
    return ""


def outlook(run: PreparedRun) -> Iterator[str]:
    own, sampled = run.settings.certificates, run.pipeline.record.sampled
    auditor = Auditor(run.models, run.context.cheapest(_ROUGH_SAMPLES))
    finished = (auditor.audit(run.job(position, {"certificates"})) for position in run.inputs.order[:_ROUGH_QUERIES])
    results = [done.result for done in finished if done is not None]
    rankings = [ranking for result in results for ranking in result.rankings if ranking.scope == "gallery"]
    word = "recall" if any(result.query.targets for result in results) else "stability"

    def recall(sigma: float | None) -> str:
        ranks = [ranking.rank or np.inf for ranking in rankings if ranking.sigma == sigma] or [np.inf]
        return ", ".join(f"{fmean(rank <= k for rank in ranks):.0%} at K = {k}" for k in own.k)

    if not sampled:
        yield from (f"Rough {word} on {len(results)} queries:", f"  plain: {recall(None)}", f"  student: {recall(0)}")
        return
    yield f"Rough {word} on {len(results)} queries, with {_ROUGH_SAMPLES} samples each:"
    yield f"  plain: {recall(None)}"
    yield from (f"  smoothed, σ = {sigma:g}: {recall(sigma)}" for sigma in own.sigma)

    yield f"The largest radius that n = {own.n:,} and α = {own.alpha:g} can give, unless the text alone decides:"
    claim = Claim(run.settings.retriever.keep + 1, own.alpha, voting_of(run.context.spec))
    best = {method.name: best_rho(method, claim, own.n, run.findings.dimension or 2) for method in run.pipeline.methods}
    for sigma in own.sigma:
        radii = (f"{name} {floor(sigma * rho)}" for name, rho in best.items())
        yield f"  σ = {sigma:g}: {', '.join(radii)}"


def best_rho(method: Method, claim: Claim, n: int, dimension: int) -> float:
    """The radius, in units of σ, where every sample is the target and its K rivals are its opposite."""
    target = torch.eye(1, dimension)
    gallery = Vectors(torch.cat([target, -target.expand(claim.k, -1)]))
    evidence = Evidence(target.expand(n, -1), Rivals(gallery, 0, np.arange(1, claim.k + 1)))
    return method(Observed(evidence), claim).rho


def too_few_samples(claims: Sequence[Claim], n: int, method: Method, dimension: int) -> Iterator[str]:
    """A notice for each K at which n alone keeps `method` from proving anything."""

    def proves(claim: Claim, samples: int) -> bool:
        return best_rho(method, claim, samples, dimension) > 0

    for claim in claims:
        if n >= _LARGEST_SOUGHT_N or proves(claim, n):
            continue
        least = bisect_left(range(_LARGEST_SOUGHT_N), True, lo=n, key=partial(proves, claim))
        if least < _LARGEST_SOUGHT_N:  # otherwise more samples are no cure
            yield (
                f"n = {n} is too small for {method.name} to certify a radius at K = {claim.k} and "
                f"α = {claim.alpha:g}, unless the text decides. It takes n = {least:,} if every noisy copy is "
                f"perfect; use {max(_USUAL_LEAST_N, 2 * least):,} or more."
            )
