"""A bound that a user wrote, for the mean retriever. It gets what `certify_samples` takes, and only copies of that."""

from functools import partial
from math import isnan
from numbers import Real

import numpy as np

from certify.evidence import Evidence
from certify.methods.margins import retrieved_by_mean
from certify.methods.method import Claim, Method, RadiusBound
from certify.noise import Stream, seeded
from certify.retrievers import MEAN
from cig_core.errors import InputError
from cig_core.factories import UsersFunction


def users_method(function: UsersFunction) -> Method:
    summary = "Your own bound. cig-audit has not checked its proof; it only tries to break it."
    return Method(function.name, MEAN, "embeddings", partial(_bound, function), summary)


def _bound(function: UsersFunction, evidence: Evidence, claim: Claim) -> RadiusBound:
    """Its gallery has the target and the rivals, in their order. Each tied rival follows, as a copy of the target."""
    rivals = evidence.rivals
    rows = np.sort([rivals.target, *rivals.rows])
    gallery = rivals.gallery.unit([*rows, *[rivals.target] * rivals.tied])
    samples, vectors, text = (each.cpu().numpy().copy() for each in (evidence.samples, gallery, rivals.w))
    target = int(np.searchsorted(rows, rivals.target))
    with seeded(Stream.of("bound", evidence.n)):  # it may draw, and must neither vary nor move our own draws
        radius = function(samples, vectors, target, text=text, sigma=claim.sigma, k=claim.k, alpha=claim.alpha)
    if getattr(radius, "shape", None) == ():
        radius = radius.item()
    if not isinstance(radius, Real) or isinstance(radius, bool) or isnan(radius):
        raise InputError(
            f"your bound {function.name} returned {radius!r:.80} at n = {evidence.n}; return a radius, or 0 to abstain"
        )
    rho = max(0.0, float(radius)) / claim.sigma
    return RadiusBound(rho, margin=None, margin_lower=None, retrieved=retrieved_by_mean(evidence, claim.k))
