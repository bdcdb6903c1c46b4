"""Runs of the kinds that a reviewer meets, made of records whose figures are plain to see."""

from dataclasses import replace

from cig_audit.settings.run import applied
from reports.records import PLANTED, MethodRecord, PipelineRecord
from tests.support.handmade import STEP, WRONG, attack, result, run_of, upload

KS = (1, 5)
KINDS = {
    "bounded": {"words": "a small student whose results are bounded outright"},
    "guarded": {"words": "the plain retriever, guarded by a small student", "keeps": 2},
    "novel": {"words": "a kind that no report has heard of"},
}


def of_kind(run, kind):
    """The hardened run as if its served retriever were of this kind, which draws no noise."""
    served = PipelineRecord(name="served", kind=kind, takes_requests=True, **KINDS[kind])
    method = MethodRecord(name="deterministic", certifies="served", summary="Bounds every score.")
    facts = {"pipelines": (run.pipeline("plain"), served), "method_properties": (method,)}
    facts |= {"methods": (method.name,), "headline_method": method.name}

    def quiet(record, **changes):
        return record if record.sigma is None else record.model_copy(update={"sigma": 0.0} | changes)

    def converted(each):
        rows = (row for row in each.certificates if row.method == "served")
        plain, own = each.rankings
        answers = [one.model_copy(update={"put_back": 0.5 if served.keeps else None}) for one in own.served]
        records = {"certificates": [quiet(row, n=0, alpha=None, method=method.name) for row in rows]}
        records |= {"rankings": [plain, quiet(own, served=tuple(answers))], "attacks": list(map(quiet, each.attacks))}
        return each.model_copy(update=records)

    settings = run.settings | {"sigma": [0.0], "alpha": 0.001, "beta": 0.001, "serve_samples": 512}
    provenance = run.provenance.model_copy(update=facts)
    results = list(map(converted, run.results))
    return replace(run, settings=settings, provenance=provenance, results=results, applied=applied(settings, True))


def plain():
    """Smoothing is proved at small sizes, where the plain retriever loses nothing either. At 2 it loses more."""
    results = [result(f"untried-{i}", 0.3 + i / 100, ks=KS) for i in range(3)]
    for name, radius, at_1, at_5, smoothed_at_5 in (
        ("sturdy", 0.6, 1.0, None, 2.0),
        ("frail", 0.2, 0.0625, 1.0, 1.0),
        ("middling", 0.4, 0.5, 2.0, 2.0),
    ):
        attacks = [attack("plain", at_1, 1), attack("plain", at_5, 5), attack("smoothed", smoothed_at_5, 5)]
        results.append(result(name, radius, ks=KS, attacks=attacks, explanation={"Caption": f"a {name} shoe"}))
    results.append(result("barely", 0.0001, ks=KS))
    return run_of(results, k=KS, composer="sum", captioner="unused/model", text_weight=2.0)


def hardened(**settings):
    """The original loses 3 of 4 at one step. Hardened, 3 of 4 are proved there; the text alone gets 1 right."""
    results = [
        result(
            f"q{i}",
            steps * STEP,
            ks=KS,
            covered=True,
            hits=hits,
            text_rank=1 if i == 0 else 9,
            attacks=[each for k in KS for each in (upload("plain", plain, k=k), upload("served", served, k=k))],
        )
        for i, (steps, hits, plain, served) in enumerate([(3, 8, 2, 9), (1.5, 8, 1, 5), (1.2, 8, 1, 4), (0, 4, 1, 1)])
    ]
    sizes = {"image_size": 224, "smoothed_image_size": 64}
    return run_of(results, provenance=sizes, k=KS, hardened="/home/me/student", threat=["upload"], **settings)


def attack_only():
    """Of four queries, planted pictures break all, uploads three, texts one, and everyday changes none."""
    results = []
    for i in range(4):
        text = {"threat": "text", "norm": "edits", "text": "<b>txet</b>", "edits": 1, "picture": None}
        planted = {"threat": "gallery", "norm": "planted", "largest_budget": 1, "planted": 1}
        planted |= {"top_after": (PLANTED, *WRONG), "file": "attacked/0-1.png"}
        everyday = {"threat": "everyday", "norm": "none", "access": "none", "largest_budget": 0, "variant": "jpeg"}
        attacks = [
            upload(steps=i or None),
            upload(steps=8 if i == 1 else None, access="ranks", requests=500),
            attack(broken_at=0 if i == 0 else None, **text),
            attack(broken_at=0, **planted),
            attack(broken_at=0 if i % 2 else None, goal="hub", held_out=i > 1, **planted),
            attack(strength=75, description="JPEG at quality 75", change_radius=2 * STEP, **everyday),
        ]
        results.append(result(f"q{i}", methods=(), attacks=attacks))
    return run_of(results, certify=False, threat=["everyday", "gallery", "text", "upload"])


def contradicted():
    """Only at K = 1."""
    beaten = attack("smoothed", 0.1, contradicts=("quantile",), file="attacked/1-0.npy")
    attacks = [attack(broken_at=0.05), beaten, attack(k=5), attack("smoothed", k=5)]
    return run_of([result("fine", 0.6, ks=KS), result("beaten", 0.6, ks=KS, attacks=attacks)], k=KS)
