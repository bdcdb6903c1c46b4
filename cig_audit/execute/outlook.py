"""What a run can hope to show: the lines that --dry-run adds to the forecast."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

import numpy as np

from certify.methods import METHODS
from certify.methods.method import Claim
from cig_audit.audit.auditor import Auditor
from cig_audit.execute.prepared import PreparedRun
from cig_audit.prepare.certifying import voting_of
from cig_audit.prepare.sample_size import best_rho
from reports.numbers import floor

_ROUGH_QUERIES, _ROUGH_SAMPLES = 30, 16


def outlook(run: PreparedRun) -> Iterator[str]:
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
    claim, dimension = Claim(1, own.alpha, voting_of(own)), run.findings.dimension or 2
    best = {name: best_rho(METHODS[name], claim, own.n, dimension) for name in run.context.methods}
    for sigma in own.sigma:
        radii = (f"{name} {floor(sigma * rho)}" for name, rho in best.items())
        yield f"  σ = {sigma:g}: {', '.join(radii)}"
