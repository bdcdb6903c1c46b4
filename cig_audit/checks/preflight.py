"""Checks on a retriever before the first sample. Each finds something that would make certificates wrong or useless."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from certify.noise import Stream
from cig_audit.checks.independence import Behaviour, gallery_answerer, query_answerer, require_independence, retried
from cig_audit.pipeline.models import Models
from cig_audit.settings.files import each_of
from cig_audit.settings.run import RetrieverSettings, Settings, locations
from cig_core import registry
from cig_core.data.gallery import Gallery
from cig_core.data.queries import Task
from cig_core.errors import InputError, QueryError, RunError, refuse
from cig_core.retriever import BoundQuery, Model, Request

_GALLERY_BATCH = 3  # its vectors are fixed before any sample, so they need only the quick check
_LEAST_DEPTH = 10  # of the list that must hold a known id. The first few may be rivals that the gallery lacks
_UNREPEATABLE = "The retriever is random in a way that the seed does not reach, so this run cannot be repeated exactly."
_RANDOM = (
    "The retriever is random, so the checks that it is one fixed function compare distributions, and can miss a fault "
    "that is small beside its randomness."
)
_UNCHECKED = (
    "The retriever gave one answer for every test picture, so it could not be checked that no row of a batch depends "
    "on another."
)
NO_TEXT = 'the queries have no "text" column, which this retriever reads; add it, or use --composer image'
_STREAM = Stream.of("preflight")


@dataclass(frozen=True)
class Findings:
    differentiable: dict[str, bool]  # by retriever: plain, smoothed
    dimension: int | None
    behaviour: Behaviour
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class CheckedQuery:
    """One of the run's queries."""

    upload: Image.Image
    texts: tuple[str, ...]
    pseudo_target: Image.Image | None = None

    def request(self, models: Models, smoothed: bool = False) -> Request:
        read = retried(models.smoothed_input if smoothed else models.plain_input)
        supplied = models.plain_input(self.pseudo_target) if self.pseudo_target else None
        return Request(self.texts, read(self.upload), supplied)


def check(models: Models, settings: Settings, examples: Sequence[CheckedQuery], gallery: Gallery) -> Findings:
    """Where memory runs out, the batches halve and the checks start again: they must cover the batch that is used."""
    while True:
        try:
            return _check_any(models, settings, examples, gallery)
        except torch.OutOfMemoryError as error:
            if models.batches.size == models.smoothed_batches.size == 1:
                raise InputError("one picture does not fit in memory; free the device, or use --device cpu") from error
        for batches in (models.batches, models.smoothed_batches):
            batches.size = max(1, batches.size // 2)


@torch.no_grad()
def _check_any(models: Models, settings: Settings, examples: Sequence[CheckedQuery], gallery: Gallery) -> Findings:
    """An error at one query is that query's own. An error at all of `examples` is the retriever's."""
    errors = []
    for example in examples:
        try:
            findings = _check_defended(models.defended_side(), settings, example, gallery)
            if models.defended is models.plain:
                return findings
            of_plain = {"plain": _check_plain(models, settings, example, gallery)}
            return replace(findings, differentiable=findings.differentiable | of_plain)
        except QueryError as error:
            errors.append(error)
    raise InputError(f"the retriever fails on each of the first queries: {errors[0]}")


def _check_plain(models: Models, settings: Settings, example: CheckedQuery, gallery: Gallery) -> bool:
    """Beside a guard nothing is certified of it, so it need only answer. Returns whether attacks get its gradient."""
    model, request = models.plain, example.request(models)
    if not model.embeds:
        _require_known_ids(models, settings, request, gallery)
        return False
    if retried(model.bind)(request).h is None or settings.attacks.attack == "none":
        return True
    return _gradient_of(model, request, models.as_plain_input) is not None


def _check_defended(models: Models, settings: Settings, example: CheckedQuery, gallery: Gallery) -> Findings:
    model, request = models.plain, example.request(models)
    if model.preprocessing is None:
        again = (example.request(models).reference for _ in range(4))
        if not all(torch.equal(pixels, request.reference) for pixels in again):
            raise InputError("preprocess is random, as a training transform is; use the one for evaluation")
    if not model.embeds:
        _require_known_ids(models, settings, request, gallery)
        behaviour = _independent_queries(models, settings, example)
        return Findings({"plain": False, "smoothed": False}, None, behaviour, tuple(_notices_of(behaviour)))
    query, x = retried(model.bind)(request), request.reference
    dimension = gallery_answerer(model)(x[None]).shape[1]
    _require_fixed_text(model, query, request)
    query = query.for_gallery_of(dimension)
    if query.h is None:
        return Findings({"plain": True, "smoothed": True}, dimension, Behaviour())
    retried(query.embed)(models.as_plain_input(x[None]), [_STREAM.generator()])  # which fails unless it fits
    behaviour = _independent_queries(models, settings, example)
    _require_fixed_gallery(models, x)
    gradients = _gradients(models, settings, example)
    _require_what_offsets_need(settings, query, gradients["smoothed"])
    differentiable = {name: found is not None for name, found in gradients.items()}
    notices = (*_notices_of(behaviour), *_gradient_notices(settings, gradients))
    return Findings(differentiable, dimension, behaviour, notices)


def _require_known_ids(models: Models, settings: Settings, request: Request, gallery: Gallery) -> None:
    if settings.certificates.offset != ("none",) or settings.data.dataset or settings.data.index:
        raise InputError("a service that returns only ranked ids takes no --offset, --dataset or --index")
    image, depth = models.as_plain_input(request.reference[None]), max(_LEAST_DEPTH, *settings.certificates.k)
    ids = retried(models.plain.search)(image, request.texts, min(depth, len(gallery)))[0]
    if all(row is None for row in gallery.rows_of_results(ids)):
        raise InputError(f"the service returned ids that are not in the gallery: {ids[:3]}; give its spelling as --ids")


def _require_fixed_gallery(models: Models, x: Tensor) -> None:
    """A server embeds the gallery again, and must get the vectors that were certified."""
    answerer = gallery_answerer(models.plain)
    clipped = replace(answerer, function=lambda images: answerer.function(images.clamp(0, 1)))
    if require_independence(clipped, x, 0.05, min(_GALLERY_BATCH, models.batches.size)).random:
        raise InputError("embed_gallery is random, so a server would search other vectors than those certified")


def _require_fixed_text(model: Model, query: BoundQuery, request: Request) -> None:
    """w is computed once for a query's certificates, so it must be the same for every request."""
    if model.may_change and query.w is not None:
        again = retried(model.bind)(request).w
        if again is None or again.shape != query.w.shape or (again - query.w).norm() > 1e-3 * query.w.norm():
            raise InputError("text_vector is random; it must give one vector for one text")


def _independent_queries(models: Models, settings: Settings, example: CheckedQuery) -> Behaviour:
    own, request = settings.certificates, example.request(models, smoothed=True)
    front = models.front(max(own.sigma))
    if not front.sigma:  # nothing is sampled
        return Behaviour()
    answerer = query_answerer(models.smoothed, request, front.after_noise)
    assert answerer is not None
    largest_call = min(front.batches.size, max(own.n, own.serve_samples))
    return require_independence(answerer, request.reference, front.sigma, largest_call)


def _notices_of(behaviour: Behaviour) -> Iterator[str]:
    if not behaviour.repeatable:
        yield _UNREPEATABLE
    if behaviour.random:
        yield _RANDOM
    if not behaviour.checked:
        yield _UNCHECKED


def _gradients(models: Models, settings: Settings, example: CheckedQuery) -> dict[str, Tensor | None]:
    """They are looked for only where something will use them."""
    if settings.attacks.attack == "none" and settings.certificates.offset == ("none",):
        return {"plain": None, "smoothed": None}
    noisy = partial(models.front(max(settings.certificates.sigma)).one_copy_each, stream=_STREAM)
    return {
        "plain": _gradient_of(models.plain, example.request(models), models.as_plain_input),
        "smoothed": _gradient_of(models.smoothed, example.request(models, smoothed=True), noisy),
    }


def _gradient_of(model: Model, request: Request, before: Callable[[Tensor], Tensor]) -> Tensor | None:
    """CIG's own part can have a gradient while the composer under it has none, and attacks would then be feeble."""
    base = model.inner.bind(request) if model.inner else None
    if base and base.h and gradient(base, before, request.reference) is None:
        return None
    return gradient(retried(model.bind)(request), before, request.reference)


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


def check_before_loading(settings: RetrieverSettings, task: Task | None = None) -> None:
    refuse(list(_missing_files(settings)))
    if task and not task.has_text and _surely_reads_text(settings):
        raise InputError(NO_TEXT)


def _missing_files(settings: RetrieverSettings) -> Iterator[str]:
    for key in locations(RetrieverSettings):
        for each in each_of(getattr(settings, key)):
            if isinstance(each, str) and (file := each.rpartition(":")[0]).endswith(".py"):
                each = Path(file)
            if isinstance(each, Path) and not each.exists():
                yield f"--{key.replace('_', '-')} {each}: no such file or folder"


def _surely_reads_text(settings: RetrieverSettings) -> bool:
    """By its composer, or else by the model's configuration. The loaded model is asked again."""
    if settings.is_users_own:
        return False
    if settings.composer is not None:
        return settings.composer != "image"
    loader, files = registry.identify("encoder", settings.model)
    if loader is not None and loader.kind == "open_clip":
        return True
    return "text_config" in files.config()


@torch.enable_grad()
def gradient(query: BoundQuery, before: Callable[[Tensor], Tensor], image: Tensor) -> Tensor | None:
    """Of h behind `before`, along a random direction. None for a retriever that autograd cannot see through."""
    inputs = image[None].clone().requires_grad_()
    try:
        embedded = query.embed(before(inputs), [_STREAM.generator()])[0]
        direction = _STREAM.gaussian(range(1), (len(embedded),), embedded.device)[0]
        return torch.autograd.grad((embedded * direction).sum(), inputs)[0]
    except torch.OutOfMemoryError as error:
        raise InputError(
            "one gradient does not fit in memory; use --attack none, or --generator-gradient none"
        ) from error
    except RuntimeError as error:  # it detaches, or turns the images into NumPy arrays
        if isinstance(error, RunError):
            raise
        return None


def is_usable(found: Tensor) -> bool:
    return bool(found.isfinite().all() and found.any())
