"""Upgrades an old store as it is read. No other code knows a run's age.

Version 1 gained fields while it was current, so each that may be missing is filled in with what held without it.
"""

import re
from typing import Any

import numpy as np

from cig_audit.checks import shortened
from cig_audit.settings.run import RetrieverSettings, Settings, SmoothingSettings, published_settings
from cig_audit.settings.spec import PLACES, PipelineSpec
from cig_core.credentials import published
from cig_core.data.pictures import WHITE

Json = dict[str, Any]

_METHODS = [
    {"name": "quantile", "certifies": "mean", "summary": "Uses how tightly the noisy scores cluster."},
    {"name": "text-margin", "certifies": "mean", "summary": "Uses the mean embedding's margin, with the text's."},
    {"name": "retrievalguard", "certifies": "mean", "summary": "The baseline. Uses the mean embedding's margin."},
    {"name": "vote", "certifies": "majority", "summary": "Counts the noisy copies that keep the right result."},
]
_PLAIN = {"name": "plain", "kind": "plain", "words": "the plain retriever"}
_MEAN = {"name": "smoothed", "kind": "mean", "words": "the mean over noisy copies", "sampled": True}
_VOTED = {"name": "served", "kind": "voted", "words": "the vote among noisy copies", "sampled": True}
_VOTED |= {"votes": True, "takes_requests": True}
_RESULTS_KEPT = 5  # of a ranking, at the least


def with_newer_settings(settings: Json) -> Json:
    """A setting that did not exist when a run was made had what is now its default."""
    return Settings.model_validate({}).stored() | settings


def with_doubt_about_the_index(provenance: Json) -> Json:
    """Until runs stored digests of their files, the plain retriever was ranked exactly, whatever its index did."""
    if "files" in provenance or not provenance.get("serving_index"):
        return provenance
    notice = "This run ranked the plain retriever by exact search, so your index may find less. Audit it again."
    return provenance | {"notices": [*provenance.get("notices", ()), notice]}


def with_deployed(settings: Json, provenance: Json, given: Json) -> tuple[Json, Json]:
    """`deployed` used to be stored as plain unless it named another, and a run with a student or a guard was then
    judged by what it serves, even if plain was spelled out. `given` has the settings that were not left to default."""
    if "deployed_by_default" in provenance or settings["deployed"] != "plain":
        return settings, provenance
    provenance = provenance | {"deployed_by_default": True}
    if not provenance.get("student") and all(each.get("keeps") is None for each in provenance["pipelines"]):
        return settings, provenance
    if "deployed" in given or "deployed" in (provenance.get("flags") or ()):  # its own command still describes it
        provenance["asked_for"] = provenance["asked_for"] | {"deployed": "plain"}
    return settings | {"deployed": "served"}, provenance


def from_version_1(settings: Json, provenance: Json, results: list[Json]) -> tuple[Json, Json, list[Json]]:
    asked_for = provenance.get("asked_for", {})
    if settings["attack"] == "none":  # a time limit dropped the attacks, and left their settings behind
        for key, off in (("ranks_only", False), ("transfer_from", None)):
            if settings.get(key):
                asked_for, settings = asked_for | {key: settings[key]}, settings | {key: off}
    if not provenance.get("draws_noise", True):  # resuming could name a deployment that was never audited
        settings = settings | {"deployed": "plain"}
    spec = _spec(settings)
    provenance = (
        provenance
        | _of_methods(settings, provenance)
        | {
            "spec": spec.stored(),
            "spec_digest": spec.digest(provenance["hashes"]["weights"]),
            "pixels": spec.copy_pixels or provenance["pixels"],
            "fingerprint": provenance.get("fingerprint") or _fingerprint(settings, provenance),
            "resize_not_covered": provenance.get(
                "resize_not_covered", "this run gives no radii in the upload's pixels"
            ),
            "asked_for": published_settings(asked_for),
            "untried": _untried(provenance),
            "unlabelled_target": "own" if any(map(_protects_its_own_result, results)) else "plain",
        }
    )
    shown = {key: published(provenance[key]) for key in provenance.keys() & {"retriever", "notices", "model_details"}}
    return published_settings(settings), provenance | shown, [_result(each, provenance) for each in results]


def _spec(settings: Json) -> PipelineSpec:
    """Every vote drew all its copies, and a student's were never clipped or rounded."""
    of_retriever = {key: settings[key] for key in settings.keys() & RetrieverSettings.model_fields.keys() - PLACES}
    smoothing = SmoothingSettings(**{key: settings[key] for key in settings.keys() & SmoothingSettings.model_fields})
    return PipelineSpec(
        retriever=RetrieverSettings(**of_retriever),
        smoothing=smoothing,
        background=settings.get("background", WHITE),
        offset_seed=settings["seed"] if "text" in smoothing.offset else None,
        early=False,
        copy_pixels="float" if settings.get("hardened") else settings["pixels"],
    )


def _of_methods(settings: Json, provenance: Json) -> Json:
    """A run that was resumed as a served deployment kept another method in the lead."""
    methods = provenance["methods"]
    has_vote = "served" in methods
    headline = "served" if has_vote and settings["deployed"] == "served" else provenance.get("headline_method")
    return {
        "method_properties": provenance.get("method_properties", _METHODS),
        "headline_method": headline or methods[0],
        "pipelines": [_PLAIN, _MEAN, _VOTED] if has_vote else [_PLAIN, _MEAN],
    }


def _fingerprint(settings: Json, provenance: Json) -> Json:
    """From the flat probe before it: two gallery embeddings, then the text's vector and one query embedding if any.

    A service's probe held only hashes of ids, from which no answers can be made.
    """
    probe, answers = np.array(provenance.get("probe", [])), {}
    for count in (4, 3, 2):
        vectors = probe.reshape(count, -1) if probe.size and probe.size % count == 0 else np.zeros((count, 1))
        if np.allclose(np.linalg.norm(vectors[:2], axis=1), 1, atol=1e-3):
            has_query = count > 2 and provenance.get("repeatable", True) and settings["composer"] != "text"
            names = ["gallery 0", "gallery 1", *["text"] * (count - 2 - has_query), *["fixed 0"] * has_query]
            answers = {name: shortened(vector[None]).tolist() for name, vector in zip(names, vectors, strict=True)}
            break
    return {"batch_size": 1, "random": False, "answers": answers}


def _untried(provenance: Json) -> int:
    found = re.search(r"of the ([\d,]+) queries are audited", " ".join(provenance.get("given_up", [])))
    return int(found[1].replace(",", "")) - provenance["planned"] if found else 0


def _protects_its_own_result(result: Json) -> bool:
    """Without a target, each retriever took its own first result for one."""
    targets = {(ranking["scope"], ranking["target"]) for ranking in result["rankings"]}
    return not result["query"]["targets"] and len(targets) > len(result["query"]["scopes"])


def _result(result: Json, provenance: Json) -> Json:
    query = result["query"]
    candidates = query.get("candidates") or {scope: _candidates(result, scope, provenance) for scope in query["scopes"]}
    shown = published({"reference": query["reference"], "error": query["error"]})
    return result | {"query": query | shown | {"candidates": candidates}}


def _candidates(result: Json, scope: str, provenance: Json) -> int:
    """A short ranking is stored whole. Of a longer one, the reference may have been left out."""
    plain = (each for each in result["rankings"] if each["scope"] == scope and each["retriever"] == "plain")
    listed = next((len(each["top"]) for each in plain), None)
    if listed is not None and (listed < _RESULTS_KEPT or scope != "gallery"):
        return listed
    return max(listed or 0, provenance["gallery_size"] - (0 if provenance["keeps_reference"] else 1))
