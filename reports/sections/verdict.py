"""What a run shows, and what it does not, in plain words."""

from collections.abc import Iterator
from dataclasses import dataclass

from reports.numbers import Share, ceiling, floor
from reports.records import Run
from reports.statistics.views import View, landmarks


@dataclass(frozen=True)
class Finding:
    heading: str
    sentences: list[str]


def findings(view: View) -> list[Finding]:
    """A plain deployment hears first what the attacks did to it, and only then what smoothing would give."""
    plain = list(_of_plain(view))
    smoothed = list(_of_smoothed(view)) if view.methods else ["Nothing was proved."]
    if view.run.options.deployed == "smoothed":
        return [
            Finding("The deployed, smoothed retriever", smoothed),
            Finding("Without smoothing, nothing is certified", plain),
        ]
    return [
        Finding("The deployed, plain retriever is not certified", plain),
        Finding("What smoothing would give, if you deployed it", smoothed),
    ]


def _subject(view: View) -> str:
    return "the right result" if view.word == "recall" else "the top result"


def _of_plain(view: View) -> Iterator[str]:
    k, run = max(view.ks), view.run
    if view.conditional(None):
        yield "These results are conditional: the pseudo-target stayed frozen under attack."
    budget = max(run.provenance.budgets)
    attacks = [attack for attack in view.attacks(None, k) if attack and attack.outcome not in ("already", "not-run")]
    blind = sum(attack.outcome == "no-gradient" for attack in attacks)
    if len(attacks) > blind:
        wins = sum(attack.breaking_radius is not None and attack.breaking_radius <= budget for attack in attacks)
        text = (
            f"Attacks of ℓ2 size up to {budget:g} pushed {_subject(view)} out of the top {k} for "
            f"{Share(wins, len(attacks) - blind).in_words()} attacked queries that started out right."
        )
        middle = view.median_breaking(None, k)
        yield text + (f" Half of them needed {ceiling(middle)} or less." if middle and middle < 0.99 * budget else "")
    elif not blind:
        yield "No attack ran on it, so this audit says nothing about its robustness."
    if blind:
        yield f"On {blind:,} of the queries the attack had no usable gradient, which says nothing about robustness."
    if view.word == "recall":
        yield (
            f"With no attacker, it has the right result in the top {k} for "
            f"{Share.of(view.plain_flags(k)).in_words()} queries."
        )


def _of_smoothed(view: View) -> Iterator[str]:
    k = max(view.ks)
    for smoothing in view.smoothings:
        radius = view.headline_radius(smoothing)
        share = view.certified(smoothing, k, view.method, radius)
        low, high = share.interval()
        proved = "conditionally proved" if view.conditional(smoothing) else "proved"
        voting = ", for a retriever that takes a majority vote over the noise" * (
            view.certifies(view.method) == "majority"
        )
        yield (
            f"With noise of {view.label(smoothing)}, {share.in_words()} queries ({share}; 95% interval {low:.0%} to "
            f"{high:.0%}) are {proved} to keep {_subject(view)} in the top {k} under any change of ℓ2 size below "
            f"{radius:g}{voting}."
        )
    attacks = (attack for smoothing in view.smoothings for each in view.ks for attack in view.attacks(smoothing, each))
    tested = [attack for attack in attacks if attack and attack.largest_budget and not attack.bad_gradient]
    if not tested:
        yield "No attack has tested these certificates."
    elif not view.run.contradictions:
        yield f"No certificate was contradicted in {len(tested):,} attacks on the smoothed retriever."


def scale(run: Run) -> str:
    sizes = landmarks(run)
    return (
        "For scale: rounding an image to 8 bits is a change of ℓ2 size about "
        f"{floor(sizes['8-bit rounding'])}, and moving "
        f"every pixel by one 8-bit step (ℓ∞ 1/255) is one of {floor(sizes['ℓ∞ 1/255'])}."
    )


def limits(run: Run) -> Iterator[str]:
    options, size = run.options, run.provenance.image_size
    yield (
        "A radius covers the smoothed retriever, not the plain one. The plain one gets only attack results, "
        "which prove nothing safe."
    )
    yield "It covers the exact mean over the noise. A deployment that averages a few samples only approximates that."
    yield "The attacker changes the reference image only: not the text, the gallery or the noise."
    yield (
        f"Sizes are ℓ2 norms at the model's input of {size}×{size} pixels, on the 0–1 scale; a radius r "
        "implies an ℓ∞ radius "
        f"of r/{(3 * size**2) ** 0.5:.4g}. The resize before that input is not covered."
    )
    yield (
        f"Each certificate is wrong with probability at most α = {options.alpha:g}. Picking the best σ, "
        "method, offset, "
        "n, K, target or seed for each query afterwards voids that."
    )
    yield (
        "It assumes exact cosine search, and ideal Gaussian noise, which floating-point sampling only approximates. "
        f"The model's precision ({options.precision}) is part of what is certified."
    )
    if "query" in options.offset:
        yield (
            "Results with offset query are conditional: they hold only while the offset stays frozen, and a live "
            "service would recompute it."
        )
    if options.composer == "cig-frozen":
        yield (
            "All results are conditional: they hold only while the pseudo-target stays frozen, and a live "
            "service would generate it again."
        )
    if options.stop_at_radius:
        yield f"Sampling stopped early, so the run says nothing about radii above {options.stop_at_radius:g}."
