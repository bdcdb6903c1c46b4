"""Runs of the kinds that a reviewer meets, made of records whose figures are plain to see."""

from reports.records import PLANTED
from tests.support.handmade import STEP, WRONG, attack, result, run_of, upload

KS = (1, 5)


def plain():
    """Smoothing is proved at small sizes, where the plain retriever loses nothing either. At 2 it loses more."""
    results = [result(f"untried-{i}", 0.3 + i / 100, ks=KS) for i in range(3)]
    for name, radius, at_1, at_5, smoothed_at_5 in (
        ("sturdy", 0.6, 1.0, None, 2.0),
        ("frail", 0.2, 0.0625, 1.0, 1.0),
        ("middling", 0.4, 0.5, 2.0, 2.0),
    ):
        attacks = [attack("plain", at_1, 1), attack("plain", at_5, 5), attack("smoothed", smoothed_at_5, 5)]
        results.append(result(name, radius, ks=KS, attacks=attacks))
    results.append(result("barely", 0.0001, ks=KS))
    return run_of(results, k=KS, composer="sum", captioner="unused/model", text_weight=2.0)


def hardened():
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
    return run_of(results, provenance=sizes, k=KS, hardened="/home/me/student", threat=["upload"])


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
    beaten = attack("smoothed", 0.1, contradicts=("quantile",), file="attacked/1-0.npy")
    return run_of([result("fine", 0.6), result("beaten", 0.6, attacks=[attack(broken_at=0.05), beaten])])
