"""Checks on a retriever before the first sample. Each finds something that would make certificates wrong or useless."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from PIL import Image
from torch import Tensor

from certify.sampling.noise import Stream
from cig_audit.config.settings import Settings
from cig_audit.prepare.answers import gallery_answerer, patiently, query_answerer
from cig_audit.prepare.gradients import gradient, is_usable
from cig_audit.prepare.independence import Behaviour, require_independence
from cig_audit.prepare.retriever import AuditedRetriever
from cig_core.data.gallery import Gallery
from cig_core.errors import InputError, QueryError
from cig_core.models.composers.cig import Cig
from cig_core.retriever import BoundQuery, Embedder, Ranker, Request

_GALLERY_BATCH = 3  # its vectors are fixed before any sample, so they need only the quick check
_UNREPEATABLE = "The retriever is random in a way that the seed does not reach, so this run cannot be repeated exactly."
_RANDOM = (
    "The retriever is random, so the checks that it is one fixed function compare distributions, and can miss a fault "
    "that is small beside its randomness."
)
_UNCHECKED = (
    "The retriever gave one answer for every test picture, so it could not be checked that no row of a batch depends "
    "on another."
)


@dataclass(frozen=True)
class Findings:
    differentiable: dict[str, bool]  # by retriever: plain, smoothed
    dimension: int | None = None
    repeatable: bool = True  # the seed fixes its results
    random: bool = False
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class CheckedQuery:
    """One of the run's queries, as each side of the retriever gets it."""

    upload: Image.Image
    plain: Request
    smoothed: Request


@torch.no_grad()
def check(
    retriever: AuditedRetriever, settings: Settings, examples: Sequence[CheckedQuery], gallery: Gallery
) -> Findings:
    """An error at one query is that query's own. An error at all of `examples` is the retriever's."""
    errors, device = [], retriever.plain.device
    for each in examples:
        example = replace(each, plain=each.plain.to(device), smoothed=each.smoothed.to(device))
        try:
            _require_fixed_preprocessing(retriever, example)
            if isinstance(retriever.plain, Ranker):
                return _check_service(retriever, retriever.plain, settings, example, gallery)
            assert isinstance(retriever.plain, Embedder)
            return _check_embedder(retriever, retriever.plain, settings, example)
        except QueryError as error:
            errors.append(error)
    raise InputError(f"the retriever fails on each of the first queries: {errors[0]}")


def _require_fixed_preprocessing(retriever: AuditedRetriever, example: CheckedQuery) -> None:
    if retriever.plain.preprocessing is None:
        again = (patiently(retriever.plain.preprocess)(example.upload) for _ in range(4))
        if not all(torch.equal(pixels, example.plain.reference.cpu()) for pixels in again):
            raise InputError("preprocess is random, as a training transform is; use the one for evaluation")


def _check_service(
    retriever: AuditedRetriever, service: Ranker, settings: Settings, example: CheckedQuery, gallery: Gallery
) -> Findings:
    if settings.certificates.offset != ("none",) or settings.data.dataset or settings.data.index:
        raise InputError("a service that returns only ranked ids takes no --offset, --dataset or --index")
    image, depth = retriever.as_plain_input(example.plain.reference[None]), max(settings.certificates.k)
    ids = patiently(service.search)(image, example.plain.texts, min(depth, len(gallery)))[0]
    if not any(gallery.find(name) is not None for name in ids):
        raise InputError(f"the service returned ids that are not in the gallery: {ids[:3]}")
    behaviour = _independent_queries(retriever, settings, example)
    notices = tuple(_notices_of(behaviour))
    return Findings({"plain": False, "smoothed": False}, None, behaviour.repeatable, behaviour.random, notices)


def _check_embedder(
    retriever: AuditedRetriever, model: Embedder, settings: Settings, example: CheckedQuery
) -> Findings:
    query, x = patiently(model.bind)(example.plain), example.plain.reference
    dimension = gallery_answerer(model)(x[None]).shape[1]
    _require_fixed_text(model, query, example.plain)
    for name, vector in (("text_vector", query.w), ("guide", query.guide)):
        if vector is not None and len(vector) != dimension:
            raise InputError(f"{name} has dimension {len(vector)}, but gallery embeddings have {dimension}")
    if query.h is None:
        return Findings({"plain": True, "smoothed": True}, dimension)
    embedded = patiently(query.embed)(retriever.as_plain_input(x[None]), [Stream.of("preflight").generator()])
    if (width := embedded.shape[1]) != dimension:
        raise InputError(f"query embeddings have dimension {width}, but gallery embeddings have {dimension}")

    behaviour = _independent_queries(retriever, settings, example)
    answerer = gallery_answerer(model)
    clipped = replace(answerer, function=lambda images: answerer.function(images.clamp(0, 1)))
    of_gallery = require_independence(clipped, x, 0.05, min(_GALLERY_BATCH, retriever.batches.size))
    gradients = _gradients(retriever, settings, query, example)
    _require_what_offsets_need(settings, query, gradients["smoothed"])
    return Findings(
        differentiable={name: found is not None for name, found in gradients.items()},
        dimension=dimension,
        repeatable=behaviour.repeatable,
        random=behaviour.random or of_gallery.random,
        notices=(*_notices_of(behaviour), *_gradient_notices(settings, gradients)),
    )


def _require_fixed_text(model: Embedder, query: BoundQuery, request: Request) -> None:
    """w is computed once for a query's certificates, so it must be the same for every request."""
    if model.may_change and query.w is not None:
        again = patiently(model.bind)(request).w
        if again is None or again.shape != query.w.shape or (again - query.w).norm() > 1e-3 * query.w.norm():
            raise InputError("text_vector is random; it must give one vector for one text")


def _independent_queries(retriever: AuditedRetriever, settings: Settings, example: CheckedQuery) -> Behaviour:
    front = retriever.front(max(settings.certificates.sigma))
    answerer = query_answerer(retriever.smoothed, example.smoothed, front.after_noise)
    assert answerer is not None
    largest_call = max(settings.certificates.n, settings.certificates.serve_samples)
    return require_independence(
        answerer, example.smoothed.reference, front.sigma, min(front.batches.size, largest_call)
    )


def _notices_of(behaviour: Behaviour) -> Iterator[str]:
    if not behaviour.repeatable:
        yield _UNREPEATABLE
    if behaviour.random:
        yield _RANDOM
    if not behaviour.checked:
        yield _UNCHECKED


def _gradients(
    retriever: AuditedRetriever, settings: Settings, query: BoundQuery, example: CheckedQuery
) -> dict[str, Tensor | None]:
    """They are looked for only where something will use them."""
    none: dict[str, Tensor | None] = {"plain": None, "smoothed": None}
    if settings.attacks.attack == "none" and settings.certificates.offset == ("none",):
        return none
    # CIG's own part can have a gradient while the composer under it has none, and attacks would then be feeble.
    base = retriever.plain.base.bind(example.plain) if isinstance(retriever.plain, Cig) else None
    if base and base.h and gradient(base, retriever.as_plain_input, example.plain.reference) is None:
        return none
    front, x = retriever.front(max(settings.certificates.sigma)), example.smoothed.reference
    smoothed = query if retriever.student is None else retriever.bind_smoothed(example.smoothed)
    return {
        "plain": gradient(query, retriever.as_plain_input, example.plain.reference),
        "smoothed": gradient(smoothed, lambda images: front.one_copy_each(images, Stream.of("preflight")), x),
    }


def _gradient_notices(settings: Settings, gradients: dict[str, Tensor | None]) -> Iterator[str]:
    for name, found in gradients.items():
        if found is not None and not is_usable(found):
            yield (
                f"The {name} retriever's gradient is zero or NaN. An attack that fails for that reason is not counted "
                "as robustness."
            )
    if settings.attacks.attack == "pgd" and gradients["smoothed"] is None:
        yield "The retriever has no gradients, so PGD cannot run; --attack minimal runs a gradient-free attack."


def _require_what_offsets_need(settings: Settings, query: BoundQuery, smoothed_gradient: Tensor | None) -> None:
    if settings.certificates.offset == ("none",):
        return
    if query.guide is None:
        raise InputError("--offset needs a guide, and this retriever has no text embedding to give; use --offset none")
    if smoothed_gradient is None:
        raise InputError("--offset needs gradients, and this retriever has none; use --offset none")
