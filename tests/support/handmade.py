"""Runs made of records written by hand, so that a test knows every figure that a report or gate should give."""

import io
from functools import cache

from PIL import Image

from cig_audit.settings.run import applied
from cig_audit.store import Store, locked
from cig_audit.store.upgrade import with_newer_settings
from reports.records import (
    AttackRecord,
    CertificateRecord,
    MethodRecord,
    Provenance,
    QueryRecord,
    QueryResult,
    RankingRecord,
    Run,
    ServedAnswers,
    StudentRecord,
)

SIGMA = 0.25
SIDE = 64
STEP = (3 * SIDE**2) ** 0.5 / 255  # the ℓ2 size of one step
METHODS = (
    MethodRecord(name="quantile", certifies="mean", summary="Uses how tightly the noisy scores cluster."),
    MethodRecord(name="vote", certifies="majority", summary="Counts the noisy copies that keep the right result."),
    MethodRecord(name="served", certifies="served", summary="Covers each real request."),
)
STUDENT = StudentRecord(architecture="resnet18", training_pictures=900, summary="It matched 80% of held-out pictures.")
RIGHT, WRONG = ("target", "a", "b", "c", "d"), ("a", "b", "c", "d", "e")


def result(name, radius=0.3, *, ks=(1,), covered=False, hits=8, text_rank=None, attacks=(), methods=METHODS, **query):
    """One query. `radius` is every method's, or a dict by method; None is a miss, and 0 an abstention."""
    query = {"targets": ("target",), "text": f"text of {name}", "reference": f"{name}.png", "position": 0} | query
    query = {"reference_digest": name, "candidates": {"gallery": 100}, "attacked": bool(attacks)} | query
    common = {"query": name, "scope": "gallery", "target": "target", "conditional": False}
    noisy = common | {"sigma": SIGMA, "offset": "none"}
    certificates = []
    for method in methods:
        own = radius[method.name] if isinstance(radius, dict) else radius
        status = "miss" if own is None else "certified" if own else "abstain"
        row = {"method": method.name, "n": 1000, "alpha": 0.001, "status": status, "radius": own or 0.0}
        row |= {"margin": 0.2, "margin_lower": own or -0.1, "upload_steps": (own or 0) / STEP if covered else None}
        certificates += [CertificateRecord(k=k, **row, **noisy) for k in ks]
    served = [ServedAnswers(k=k, requests=8, hits=hits, top=(RIGHT if hits else WRONG)[:k]) for k in ks]
    rank, top = (20, WRONG) if radius is None else (1, RIGHT)
    return QueryResult(
        query=QueryRecord(id=name, scopes=("gallery",), **query),
        rankings=(
            RankingRecord(retriever="plain", rank=1, top=RIGHT, text_only_rank=text_rank, **common),
            RankingRecord(retriever="smoothed", rank=rank, top=top, served=served, **noisy),
        ),
        certificates=certificates,
        attacks=[AttackRecord(query=name, scope="gallery", **each) for each in attacks],
    )


def attack(retriever="plain", broken_at=None, k=1, **fields):
    """For `result`: an attack that won at this ℓ2 size, or held out to 2."""
    found = {"retriever": retriever, "k": k, "outcome": "held", "largest_budget": 2.0}
    if retriever != "plain":
        found |= {"sigma": SIGMA, "offset": "none"}
    if broken_at is not None:
        found |= {"outcome": "broken", "breaking_radius": broken_at, "top_after": WRONG, "picture": "attacked/0-0"}
    return found | fields


def upload(retriever="plain", steps=None, **fields):
    """An attack on the file that won at this many steps, or held out to 16."""
    found = {"threat": "upload", "norm": "steps", "variant": "png", "largest_budget": 16}
    if steps is not None:
        found |= {"steps": steps, "file": "attacked/0-0.png"}
    return attack(retriever, steps and steps * STEP, **found | fields)


PIPELINES = (
    {"name": "plain", "kind": "plain", "words": "the plain retriever"},
    {"name": "smoothed", "kind": "mean", "words": "the mean over noisy copies", "sampled": True},
    {"name": "served", "kind": "voted", "words": "the vote among noisy copies"}
    | {"sampled": True, "votes": True, "takes_requests": True},
)


def run_of(results, name="run", provenance=None, **settings):
    results = [
        each.model_copy(update={"query": each.query.model_copy(update={"position": position})})
        for position, each in enumerate(results)
    ]
    record = {
        "started": "2026-01-01T00:00:00+00:00",
        "retriever": "a test model with the sum composer",
        "weights": "named",
        "hashes": {"weights": "w", "gallery": "g", "queries": "q"},
        "versions": {"python": "3.11"},
        "device": "cpu",
        "hardware": "a CPU",
        "image_size": SIDE,
        "pixels": "float",
        "gallery_size": 100,
        "gallery_digest": "pictures",
        "planned": len(results),
        "keeps_reference": False,
        "methods": [method.name for method in METHODS],
        "method_properties": METHODS,
        "headline_method": METHODS[0].name,
        "pipelines": PIPELINES,
        "budgets": (0.0625, 0.125, 0.25, 0.5, 1.0, 2.0),
        "resize_not_covered": "the model's own resize rounds",
    }
    if settings.get("hardened"):
        record |= {"student": STUDENT, "headline_method": "served", "resize_not_covered": ""}
    if "deployed" not in settings:
        settings["deployed"] = "served" if (record | (provenance or {})).get("student") else "plain"
        record["deployed_by_default"] = True
    settings = {"model": "test", "gallery": "/home/me/photos", "queries": "/home/me/q.csv", "k": [1]} | settings
    settings = with_newer_settings({"sigma": [SIGMA], "n": 1000} | settings)
    described = Provenance(**record | (provenance or {}))
    return Run(name, settings, described, results, _blob, applied=applied(settings, described.draws_noise))


@cache
def _blob(name):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), tuple(name.encode()[-3:])).save(file, "WEBP")
    return file.getvalue()


def stored(run, root):
    """Gives the run's folder."""
    store = Store(root / run.name)
    with locked(store.folder):
        store.begin(run.settings, run.provenance, [], {})
        for each in run.results:
            store.save(each, {})
        store.confirm()
    return root / run.name
