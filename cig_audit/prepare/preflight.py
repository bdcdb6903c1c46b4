"""Checks on a retriever before the first sample. Each finds something that would make certificates wrong or useless."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from certify.sampling.front import NoisyFront
from certify.sampling.noise import Stream
from certify.sampling.seeding import seeded
from cig_audit.config.settings import Settings
from cig_audit.prepare.retriever import AuditedRetriever
from cig_core.data.gallery import Gallery
from cig_core.errors import InputError, QueryError
from cig_core.models.composers.cig import Cig
from cig_core.retriever import BoundQuery, Embedder, Ranker, Request, unit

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


@dataclass(frozen=True)
class Example:
    """One of the run's queries, as each side of the retriever gets it."""

    plain: Request
    smoothed: Request


def check(retriever: AuditedRetriever, settings: Settings, requests: Sequence[Example], gallery: Gallery) -> Findings:
    """An error at one query is that query's own. An error at all of `requests` is the retriever's."""
    errors = []
    for request in requests:
        try:
            with torch.no_grad():
                checker = _check_service if isinstance(retriever.plain, Ranker) else _check_embedder
                return checker(retriever, settings, request, gallery)
        except QueryError as error:
            errors.append(error)
    raise InputError(f"the retriever fails on each of the first queries: {errors[0]}")


def _check_service(retriever: AuditedRetriever, settings: Settings, example: Example, gallery: Gallery) -> Findings:
    request = example.plain.to(retriever.plain.device)
    if settings.certificates.offset != ("none",) or settings.data.dataset or settings.data.index:
        raise InputError(
            "a service that returns only ranked ids gets vote and served alone, with no --offset, --dataset or --index"
        )
    depth = min(max(settings.certificates.k), len(gallery))

    def search(images: Tensor, depth: int) -> list[list[str]]:
        assert isinstance(retriever.plain, Ranker)
        return retriever.plain.search(images, request.texts, depth)

    x = request.reference[None]
    first, second = (search(retriever.as_plain_input(torch.cat([x, other])), depth)[0] for other in (x, 1 - x))
    if not any(gallery.find(name) is not None for name in first):
        raise InputError(f"the service returned ids that are not in the gallery: {list(first)[:3]}")
    repeatable = list(first) == list(second)
    again = (list(search(retriever.as_plain_input(torch.cat([x, x])), depth)[0]) for _ in range(3))
    if not repeatable and all(ids == list(first) for ids in again):
        raise InputError("the service's results for an image depend on the other images in its batch")
    return Findings({"plain": False, "smoothed": False}, None, repeatable, () if repeatable else (_UNREPEATABLE,))


def _check_embedder(retriever: AuditedRetriever, settings: Settings, example: Example, _: Gallery) -> Findings:
    request, small = (each.to(retriever.plain.device) for each in (example.plain, example.smoothed))
    reader = retriever.bind_smoothed(small)
    model, sigma = retriever.plain, max(settings.certificates.sigma)
    assert isinstance(model, Embedder)
    bound = model.bind(request)
    dimension = model.embed_gallery(request.reference[None]).shape[1]
    for name, vector in (("text_vector", bound.w), ("guide", bound.guide)):
        if vector is not None and len(vector) != dimension:
            raise InputError(f"{name} has dimension {len(vector)}, but gallery embeddings have {dimension}")
    if bound.h is None:
        return Findings({"plain": True, "smoothed": True}, dimension)

    front = NoisyFront(sigma, 0, retriever.batches)
    noisy = front.copies(small.reference, _STREAM, range(3))[0]
    smoothed = replace(reader, h=lambda images, g: reader.h(retriever.front(sigma).after_noise(images), g))

    def embed(images: Tensor) -> Tensor:
        return smoothed.embed(images, (_STREAM.generator() for _ in images))

    repeatable = _require_independence(embed, noisy, "query")
    _require_independence(
        lambda images: unit(model.embed_gallery(images)),
        front.copies(request.reference, _STREAM, range(3))[0].clamp(0, 1),
        "gallery",
    )
    sample = embed(noisy[:1])[0]
    if len(sample) != dimension:
        raise InputError(f"query embeddings have dimension {len(sample)}, but gallery embeddings have {dimension}")
    notices = [] if repeatable else [_UNREPEATABLE]

    gradients: dict[str, Tensor | None] = {"plain": None, "smoothed": None}
    if settings.attacks.attack != "none" or settings.certificates.offset != ("none",):
        gradients = {
            "plain": _gradient(retriever.behind_plain_front(bound), request.reference),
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
        if settings.attacks.attack == "pgd" and gradients["smoothed"] is None:
            notices.append(
                "The retriever has no gradients, so PGD cannot run; --attack minimal runs a gradient-free attack."
            )
    if settings.certificates.offset != ("none",):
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
