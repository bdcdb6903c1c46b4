"""Exactly what a certificate covers, and what each method is, for a reader who knows the field."""

from collections.abc import Iterator
from math import ceil

from reports.records import Run
from reports.statistics.views import View, step_size

_RETRIEVERS = {
    "mean": "the smoothed retriever, which ranks by the exact mean embedding",
    "majority": "the majority retriever, which returns what is in the top K for over half of the noise",
    "served": "the service, which returns the K items with the most votes among a few noisy copies",
}


def methods(view: View) -> dict[str, str]:
    """A line on each."""
    described = (view.run.provenance.method(name) for name in view.methods)
    return {method.name: f"{method.summary} It certifies {_RETRIEVERS[method.certifies]}." for method in described}


def limits(run: Run) -> Iterator[str]:
    options, provenance = run.options, run.provenance
    side = provenance.smoothed_image_size or provenance.image_size
    yield (
        f"Radii are ℓ2 norms at the model's input of {side}×{side} pixels, on the 0–1 scale. Moving every value by one "
        f"step (ℓ∞ 1/255) is a change of {step_size(run):.4g}."
    )
    if side != provenance.image_size:
        yield (
            f"The original retriever's input is {provenance.image_size}×{provenance.image_size}, where a step is "
            f"{step_size(run, smoothed=False):.4g}. Its ℓ2 sizes are not comparable with the hardened one's; steps are."
        )
    if not options.certify:
        yield "This run has no certificates. Attack results bound robustness from above, and prove nothing safe."
        return
    if provenance.resize_not_covered:
        yield f"The resize before that input is not covered: {provenance.resize_not_covered}."
    else:
        yield "The resize is linear, so a radius in steps covers any upload of the same width and height."
    yield from _of_retrievers(run)
    yield "The attacker changes the reference image only: not the text, the gallery or the noise."
    yield (
        f"Each certificate is wrong with probability at most α = {options.alpha:g}. Picking the best σ, method, "
        "offset, n, K, target or seed for each query afterwards voids that."
    )
    yield (
        "It assumes exact cosine search unless the ranks came from the search that serves, and ideal Gaussian noise, "
        f"which floating-point sampling only approximates. The model's precision ({options.precision}) is part of it."
    )
    yield from _conditions(run)


def _of_retrievers(run: Run) -> Iterator[str]:
    options, provenance = run.options, run.provenance
    certified = {provenance.method(name).certifies for name in provenance.methods}
    yield (
        "A radius covers the smoothed retriever, not the plain one. The plain one gets only attack results, which "
        "prove nothing safe."
    )
    if certified - {"served"}:
        yield "The mean and the majority are exact over the noise. A deployment that samples only approximates them."
    if "served" in certified:
        votes = ", ".join(f"{min(options.serve_votes or ceil(k / 2), k)} at K = {k}" for k in options.k)
        yield (
            f"The service takes m = {options.serve_samples} fresh noisy copies, each voting for its best j items "
            f"(j is {votes}). Inside the radius, a request loses the target with probability at most "
            f"β = {options.beta:g}, so an attacker who sends N requests wins with at most N·β."
        )
        if options.planted:
            yield f"The service's certificates, and no others, also allow for {options.planted} planted pictures."


def _conditions(run: Run) -> Iterator[str]:
    options = run.options
    if "query" in options.offset:
        yield (
            "Results with offset query are conditional: they hold only while the offset stays frozen, and a live "
            "service would recompute it."
        )
    if options.frozen_pseudo_target:
        yield (
            "All results are conditional: they hold only while the pseudo-target stays frozen, and a live service "
            "would generate it again."
        )
    if options.stop_at_radius:
        yield f"Sampling stopped early, so the run says nothing about radii above {options.stop_at_radius:g}."
