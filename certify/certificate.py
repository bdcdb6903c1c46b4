"""A certificate, and the way to one for those who bring their own samples, ranks or bound."""

from dataclasses import dataclass
from functools import partial
from math import isnan
from numbers import Real
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt, validate_call
from torch import Tensor

from certify.evidence import Evidence, Observed, Ranks
from certify.methods import METHODS
from certify.methods.margins import retrieved_by_mean
from certify.methods.method import Claim, Method, RadiusBound
from certify.methods.votes import served_bound
from certify.noise import Stream, seeded
from certify.retrievers import MEAN
from certify.rivals import Rivals, Vectors
from certify.voting import Voting
from cig_core.errors import InputError, QueryError, refusing, reraising
from cig_core.factories import UsersFunction
from cig_core.retriever import unit

Status = Literal["certified", "abstain", "miss"]
Sigma = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Chance = Annotated[float, Field(gt=0, lt=1)]


@dataclass(frozen=True)
class Certificate:
    """With probability at least 1 − α over the sampling, no change of ℓ2 norm below `radius` brings K rivals level
    with the target or above it."""

    radius: float
    status: Status
    margin: float | None  # None for a method that has none
    margin_lower: float | None

    @classmethod
    def of(cls, bound: RadiusBound, sigma: float) -> "Certificate":
        if np.isnan([bound.rho, bound.margin or 0, bound.margin_lower or 0, bound.steps or 0]).any():
            raise FloatingPointError("a bound is NaN")
        if not bound.retrieved:
            return cls(0.0, "miss", bound.margin, bound.margin_lower)
        radius = sigma * bound.rho if sigma else bound.rho
        status: Status = "certified" if radius > 0 or bound.steps else "abstain"
        return cls(radius, status, bound.margin, bound.margin_lower)


@validate_call
def certify_samples(
    samples: Any,
    gallery: Any,
    target: int,
    *,
    sigma: Sigma,
    k: PositiveInt = 1,
    alpha: Chance = 0.001,
    text: Any = None,
    method: str = "quantile",
) -> Certificate:
    """Certify that `target` stays in the top `k` of the smoothed retriever.

    `samples` (n, d) are embeddings of the reference image under independent N(0, σ²I) noise, and must not have been
    used to choose anything here. `gallery` is (G, d), and every row but `target` is a rival. The rows of both are
    scaled to unit length. `text` (d,) is added to their mean as it is. Each may be a NumPy array or a tensor.

    The radius is infinite where nothing can be lost. Raises ValueError for arguments that do not fit.
    """
    sampled = [name for name, each in METHODS.items() if each.needs != "proofs"]
    if method not in sampled:
        raise InputError(f'unknown method "{method}"; choose from {", ".join(sampled)}')
    h = _tensor(samples, "samples", "(n, d)", 2)
    v = _tensor(gallery, "gallery", "(G, d)", 2).to(h.device)
    w = None if text is None else _tensor(text, "text", "(d,)", 1)
    for name, other in (("gallery", v), ("text", w)):
        if other is not None and other.shape[-1] != h.shape[1]:
            raise InputError(f"samples have dimension {h.shape[1]}, but {name} has {other.shape[-1]}")
    if w is not None and not w.isfinite().all():
        raise InputError("text is NaN or infinite")
    if not 0 <= target < len(v):
        raise InputError(f"target must be the number of a gallery row, from 0 to {len(v) - 1}, not {target!r}")
    with reraising(QueryError, InputError, "every sample must count, since dropping one would bias the estimate"):
        h = unit(h.double(), "a sample")
    rivals = Rivals(Vectors(v), target, np.delete(np.arange(len(v)), target), w)
    bound = METHODS[method](Observed(Evidence(h, rivals)), Claim(k, alpha))
    return Certificate.of(bound, sigma)


@validate_call
def certify_ranks(
    ranks: Any,
    *,
    sigma: Sigma,
    k: PositiveInt = 1,
    samples: PositiveInt = 32,
    votes: PositiveInt | None = None,
    beta: Chance = 0.001,
    alpha: Chance = 0.001,
    planted: NonNegativeInt = 0,
    keep: NonNegativeInt = 0,
    early: bool = False,
) -> Certificate:
    """Certify a service that searches `samples` noisy copies of each upload, gives a vote to each copy's best `votes`
    items (by default ⌈k/2⌉), and returns the `k` with the most.

    `ranks` has the target's rank, from 1, in each of n searches under independent N(0, σ²I) noise. Ties count against
    the target, and one that is missing from a list gets any rank above `votes`, such as infinity. Within the radius, a
    request returns the target with probability at least 1 − `beta`, even if the gallery gains `planted` items.

    With `keep`, that many places go to another retriever, and the vote fills the other k − keep. With `early`, a
    request stops after 16, 32, 64, … copies once the vote is settled.

    Raises ValueError for arguments that do not fit.
    """
    if keep >= k:
        raise InputError(f"keep must be less than k = {k}, not {keep}")
    if votes is not None and votes > k - keep:
        raise InputError(f"votes must be at most k − keep = {k - keep}, not {votes}")
    voting = Voting(samples, votes, beta, planted, keep, early)
    if voting.counted_depth(k) < 1:
        raise InputError(f"planted must be less than votes = {voting.votes_at(k)}, not {planted}")
    given = _tensor(ranks, "ranks", "(n,)", 1).cpu()
    values = given.double().numpy()
    if given.dtype == torch.bool or not ((values >= 1) & (values == np.floor(values))).all():
        raise InputError("ranks must be whole numbers from 1: the first place is 1, not 0")
    observed = Ranks(values.clip(max=k + 1).astype(np.intp))
    return Certificate.of(served_bound(observed, Claim(k, alpha, voting)), sigma)


def users_method(function: UsersFunction) -> Method:
    """A bound that a user wrote, for the mean retriever. It gets copies of what `certify_samples` takes."""
    summary = "Your own bound. cig-audit has not checked its proof; it only tries to break it."
    return Method(function.name, MEAN, "embeddings", partial(_users_bound, function), summary)


def _users_bound(function: UsersFunction, evidence: Evidence, claim: Claim) -> RadiusBound:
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


def _tensor(value: Any, name: str, shape: str, ndim: int) -> Tensor:
    with refusing(f"{name} must be an array of numbers"):
        tensor = value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.require(value, None, ["C", "W"]))
    if tensor.ndim != ndim or tensor.numel() == 0 or tensor.is_complex():
        raise InputError(f"{name} must be a real array of shape {shape}, not {tuple(tensor.shape)}")
    return tensor
