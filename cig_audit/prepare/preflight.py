"""Checks on a retriever before the first sample. Each finds something that would make certificates wrong or useless."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from certify.sampling.noise import Stream
from certify.sampling.smoothing import Smoothing
from cig_audit.config.settings import Settings
from cig_audit.prepare.subject import Subject, seeded
from cig_core.data.gallery import Gallery
from cig_core.errors import InputError, QueryError
from cig_core.models.composers.cig import Cig
from cig_core.retriever import BoundQuery, Request, unit

_STREAM = Stream.of("preflight")
_SAME = 1e-4  # between unit vectors computed in batches of one shape
_CLOSE = 2e-2  # in batches of different shapes, where half precision may round differently
_UNREPEATABLE = "The retriever is random in a way that the seed does not reach, so this run cannot be repeated exactly."


@dataclass(frozen=True)
class Findings:
    differentiable: dict[str, bool]
    dimension: int | None = None
    repeatable: bool = True  # the seed fixes its results
    notices: tuple[str, ...] = ()


def check(subject: Subject, settings: Settings, requests: Sequence[Request], gallery: Gallery) -> Findings:
    """An error at one query is that query's own. An error at all of `requests` is the retriever's."""
    errors = []
    for request in requests:
        try:
            with torch.no_grad():
                checker = _check_service if subject.model.ranks_only else _check_embedder
                return checker(subject, settings, request.to(subject.model.device), gallery)
        except QueryError as error:
            errors.append(error)
    raise InputError(f"the retriever fails on each of the first queries: {errors[0]}")


def _check_service(subject: Subject, settings: Settings, request: Request, gallery: Gallery) -> Findings:
    if settings.offset != ("none",) or settings.dataset or settings.index or settings.stop_method not in (None, "vote"):
        raise InputError(
            "a service that returns only ranked ids gets vote alone, with no --offset, --dataset or --index"
        )
    depth = min(max(settings.k), len(gallery))
    search = subject.model.bind_search(request).search
    x = request.reference[None]
    first, second = (search(subject.front(torch.cat([x, other]), None), depth)[0] for other in (x, 1 - x))
    if not any(gallery.find(name) is not None for name in first):
        raise InputError(f"the service returned ids that are not in the gallery: {list(first)[:3]}")
    repeatable = list(first) == list(second)
    again = (list(search(subject.front(torch.cat([x, x]), None), depth)[0]) for _ in range(3))
    if not repeatable and all(ids == list(first) for ids in again):
        raise InputError("the service's results for an image depend on the other images in its batch")
    return Findings({"plain": False, "smoothed": False}, None, repeatable, () if repeatable else (_UNREPEATABLE,))


def _check_embedder(subject: Subject, settings: Settings, request: Request, _: Gallery) -> Findings:
    model, sigma = subject.model, max(settings.sigma)
    bound = model.bind(request)
    dimension = model.embed_gallery(request.reference[None]).shape[1]
    for name, vector in (("text_vector", bound.w), ("guide", bound.guide)):
        if vector is not None and len(vector) != dimension:
            raise InputError(f"{name} has dimension {len(vector)}, but gallery embeddings have {dimension}")
    if bound.h is None:
        return Findings({"plain": True, "smoothed": True}, dimension)

    smoothing = Smoothing(sigma, 0, subject.batches)
    noisy = smoothing.perturb(request.reference, _STREAM, range(3))[0]
    smoothed = subject.behind_front(bound, sigma)

    def embed(images: Tensor) -> Tensor:
        return smoothed.embed(images, (_STREAM.generator() for _ in images))

    repeatable = _require_independence(embed, noisy, "query")
    _require_independence(lambda images: unit(model.embed_gallery(images)), noisy.clamp(0, 1), "gallery")
    sample = embed(noisy[:1])[0]
    if len(sample) != dimension:
        raise InputError(f"query embeddings have dimension {len(sample)}, but gallery embeddings have {dimension}")
    notices = [] if repeatable else [_UNREPEATABLE]

    gradients: dict[str, Tensor | None] = {"plain": None, "smoothed": None}
    if settings.attack != "none" or settings.offset != ("none",):
        gradients = {
            "plain": _gradient(subject.behind_front(bound, None), request.reference),
            "smoothed": _gradient(smoothed, noisy[0]),
        }
        # CIG's own part can have a gradient while the composer under it has none, and attacks would then be feeble.
        base = model.base.bind(request) if isinstance(model, Cig) else None
        if base and base.h and _gradient(base, request.reference) is None:
            gradients = dict.fromkeys(gradients)
        for name, gradient in gradients.items():
            if gradient is not None and not (gradient.isfinite().all() and gradient.any()):
                notices.append(
                    f"The {name} retriever's gradient is zero or NaN. An attack that fails for that reason is "
                    "not counted as robustness."
                )
        if settings.attack == "pgd" and gradients["smoothed"] is None:
            notices.append(
                "The retriever has no gradients, so PGD cannot run; --attack minimal runs a gradient-free attack."
            )
    if settings.offset != ("none",):
        if bound.guide is None:
            raise InputError(
                "--offset needs a guide, and this retriever has no text embedding to give; use --offset none"
            )
        if gradients["smoothed"] is None:
            raise InputError("--offset needs gradients, and this retriever has none; use --offset none")
    differentiable = {name: gradient is not None for name, gradient in gradients.items()}
    return Findings(differentiable, dimension, repeatable, tuple(notices))


def _require_independence(embed: Callable[[Tensor], Tensor], images: Tensor, kind: str) -> bool:
    """Raises unless an image's embedding is independent of the rest of its batch. Returns whether a seed fixes it."""

    def run(batch: Tensor, seed: int = 0) -> Tensor:
        with seeded(_STREAM.child(seed)):
            return embed(batch)

    def apart(a: Tensor, b: Tensor) -> float:
        return float((a - b).norm())

    first = run(images)[0]
    wobble = apart(first, run(images)[0])
    is_random = apart(first, run(images, seed=1)[0]) > _SAME
    strangers = torch.stack([images[0], 1 - images[1], 0.25 + 0.1 * images[2]])
    try:
        mixed = apart(first, run(strangers)[0]) > max(_SAME, 4 * wobble)
    except QueryError:  # one of the odd images has no embedding, which no real sample need share
        mixed = apart(first, run(images[[0, 2, 2]])[0]) > max(_SAME, 4 * wobble)
    if mixed or (not is_random and apart(first, run(images[:1])[0]) > _CLOSE):
        raise InputError(
            f"a {kind} embedding depends on the other images in its batch, so samples would not be independent. "
            "Look for batch statistics, a model in training mode, or dynamic quantisation"
        )
    # Copies of one image, in several calls. Independent draws would differ in both directions or in neither.
    copies = torch.stack([run(images[[0, 0, 0]], seed) for seed in range(4)])
    within, across = (float((copies - like).norm(dim=2).max()) for like in (copies[:, :1], copies[:1]))
    if across > 10 * _SAME and within <= _SAME:
        raise InputError(f"the {kind} embeddings of one batch share their randomness; draw it for each image")
    if within > _CLOSE and across <= _SAME:
        raise InputError(f"a {kind} embedding depends on its place in the batch; do not reseed inside the retriever")
    return wobble <= _SAME


@torch.enable_grad()
def _gradient(query: BoundQuery, image: Tensor) -> Tensor | None:
    """None for a retriever that autograd cannot see through."""
    inputs = image[None].clone().requires_grad_()
    try:
        embedded = query.embed(inputs, [_STREAM.generator()])[0]
        direction = _STREAM.gaussian(range(1), (len(embedded),), embedded.device)[0]
        return torch.autograd.grad((embedded * direction).sum(), inputs)[0]
    except torch.OutOfMemoryError as error:
        raise InputError(
            "one gradient does not fit in memory; use --attack none, or --generator-gradient none"
        ) from error
    except RuntimeError:  # it detaches, or turns the images into NumPy arrays
        return None
