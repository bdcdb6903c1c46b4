"""Every bound needs independent samples, so no row of a batch may depend on another row, or on its own place.

The checks go from cheap to dear. A few pictures, asked twice, tell whether the retriever is random. A fixed one must
give each picture the same answer among other pictures, and at another place in the batch. For a random one, the same
is asked of the answers' distributions, and the rows of one batch must not share their randomness. Answers are taken as
points, so that the same checks serve a retriever that embeds and one that ranks.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import tenacity
import torch
from scipy import stats
from torch import Tensor

from certify.noise import Stream, seeded
from certify.rivals import Floats
from cig_core.errors import InputError, PictureError, QueryError
from cig_core.retriever import Model, Request, fixed_generators, unit

_LIST_DEPTH = 5
_LIST_DIMENSION = 16

# A passing fault, such as one HTTP 503, must neither refuse a retriever nor pass for its answer.
retried = tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: type(error) in (QueryError, PictureError)),
    stop=tenacity.stop_after_attempt(3),
    wait=tenacity.wait_exponential(0.1, exp_base=5),
    reraise=True,
)
SAME = 1e-4  # between unit vectors computed at one place in batches of one shape
_CLOSE = 2e-2  # at another place or in another shape, where half precision may round differently
_FALSE_REFUSAL = 1e-7  # for each test of a random retriever
_RANDOM_ROWS = 96  # behind such a test
_FEW, _FEW_LISTS = 3, 16  # rows for the quick tests
_HOPELESS = 16  # failures in a row, from the first picture on
_REPEATS_OF_LISTS = 24
_SWAPPED_SHARE = 0.1  # of result lists, that rounding may change
_STREAM = Stream.of("independence")

_MIXES = (
    "a {kind} depends on the other images in its batch, so samples would not be independent. "
    "Look for batch statistics, a model in training mode, dynamic quantisation, or one row given back for all"
)
_BY_PLACE = (
    "a {kind} depends on its place in the batch. Return the rows in the images' order, and do not reseed inside the "
    "retriever"
)


@dataclass(frozen=True)
class Answerer:
    kind: str  # what an answer is, for messages
    function: Callable[[Tensor], Tensor]  # (B, 3, S, S) -> (B, any)
    discrete: bool = False  # a list, in which rounding may now and then swap two near ties

    @retried
    @torch.no_grad()
    def __call__(self, images: Tensor, seed: object = 0) -> Floats:
        """`seed` is for a random retriever that draws from the global generators."""
        with seeded(Stream.of("checks", seed)):
            return self.function(images).double().cpu().numpy()


def query_answerer(model: Model, request: Request, before: Callable[[Tensor], Tensor]) -> Answerer | None:
    """`before` is what stands between the noise and the model. None where the image plays no part."""
    if not model.embeds:

        def lists(images: Tensor) -> Tensor:
            found = model.search(before(images), request.texts, _LIST_DEPTH)
            return torch.from_numpy(np.stack([_as_point(ids[:_LIST_DEPTH]) for ids in found]))

        return Answerer("result list", lists, discrete=True)
    query = retried(model.bind)(request)
    if query.h is None:
        return None
    return Answerer("query embedding", lambda images: query.embed(before(images), fixed_generators(len(images))))


def gallery_answerer(model: Model) -> Answerer:
    return Answerer("gallery embedding", lambda images: unit(model.embed_gallery(images)))


def distances(first: Floats, second: Floats) -> Floats:
    return np.linalg.norm(first - second, axis=-1)


def _as_point(ids: list[str]) -> Floats:
    """Each id has a direction of its own, and a higher place weighs more."""
    point = np.zeros(_LIST_DIMENSION)
    for place, name in enumerate(ids, 1):
        point += Stream.of("id", name).generator().standard_normal(_LIST_DIMENSION) / place
    return point / _LIST_DIMENSION**0.5


@dataclass(frozen=True)
class Behaviour:
    random: bool = False
    repeatable: bool = True  # the seed fixes its answers
    checked: bool = True  # False where its answers never differed, so that one row could stand for all unseen


class _Dependent(InputError):
    """A difference that only chance could excuse."""


def require_independence(answerer: Answerer, image: Tensor, sigma: float, batch_size: int) -> Behaviour:
    """Tries batches of `batch_size` different pictures like `image`, in several orders and among other pictures."""
    noise = sigma * _STREAM.gaussian(range(2 * batch_size), tuple(image.shape), image.device)
    with suppress(QueryError):  # one of the odd pictures may have no answer, which no real sample need share
        return _behaviour(answerer, *(_varied(image, batch_size) + noise).split(batch_size))
    with suppress(QueryError):  # and a rare noisy copy may fail, which costs only its vote
        return _behaviour(answerer, *(image + noise).split(batch_size))
    return _behaviour(answerer, *_answerable(answerer, image + noise).split(batch_size))


def _answerable(answerer: Answerer, pictures: Tensor) -> Tensor:
    """As many pictures, in which those that have an answer are repeated in place of those that have none."""
    kept: list[int] = []
    for index, picture in enumerate(pictures):
        try:
            with torch.no_grad():
                answerer.function(picture[None])
            kept.append(index)
        except QueryError:
            if not kept and index + 1 >= min(_HOPELESS, len(pictures)):
                raise
    return pictures[np.resize(kept, len(pictures))]


def _varied(image: Tensor, count: int) -> Tensor:
    """The image and its negative, turned and tinted, so that even a coarse retriever tells them apart. Then as many
    others that are darker, so that they move a batch's statistics."""
    rng, pictures = _STREAM.generator(), []
    for index in range(2 * count):
        base = (1 - image if index % 3 == 2 else image).rot90(index % 4, dims=(1, 2))
        tint = image.new_tensor(rng.uniform(0.1, 0.9) + rng.uniform(-0.1, 0.1, 3)).view(3, 1, 1)
        picture = torch.lerp(base, tint, 0.7 * rng.uniform() if index else 0.0)
        pictures.append(picture if index < count else 0.5 * picture)
    return torch.stack(pictures)


def _behaviour(answerer: Answerer, batch: Tensor, others: Tensor) -> Behaviour:
    """`others` are as many pictures as `batch`, to mix it with."""
    few = batch[: _FEW_LISTS if answerer.discrete else _FEW]
    first = answerer(few)
    repeatable = bool(distances(first, answerer(few)).max() <= SAME)
    random = not repeatable or bool(distances(first, answerer(few, seed=1)).max() > SAME)
    if len(batch) == 1:
        return Behaviour(random, repeatable)
    if repeatable:
        try:
            _require_same_among_others(answerer, few, others, first)
            if not random:
                return Behaviour(checked=_require_same_when_moved(answerer, batch, others))
        except _Dependent:
            if not _ever_varies(answerer, batch):
                raise
            repeatable = False
    _require_own_randomness(answerer, batch)
    _require_same_distribution(answerer, batch, others)
    return Behaviour(random=True, repeatable=repeatable)


def _ever_varies(answerer: Answerer, batch: Tensor) -> bool:
    """A retriever that is random only near a tie can pass for a fixed one on a few pictures."""
    first = answerer(batch)
    repeats = range(_REPEATS_OF_LISTS if answerer.discrete else 1)
    return any(distances(first, answerer(batch)).max() > SAME for _ in repeats)


def _require_same_among_others(answerer: Answerer, batch: Tensor, others: Tensor, expected: Floats) -> None:
    """The rows stay in their places, so nothing may differ beyond float32's rounding."""
    for kept in _halves(len(batch)):
        mixed = others[: len(batch)].clone()
        mixed[kept] = batch[kept]
        if _too_many(answerer, distances(expected[kept], answerer(mixed)[kept]) > SAME):
            raise _Dependent(_MIXES.format(kind=answerer.kind))


def _require_same_when_moved(answerer: Answerer, batch: Tensor, others: Tensor) -> bool:
    """Returns whether the answers differed enough for the test to mean something."""
    expected, moved = answerer(batch), _moved(answerer, batch, others, seed=0)
    alone = answerer(batch[-1:])
    spread = max(distances(expected, expected[0]).max(), distances(moved, expected[0]).max())
    tolerance = np.clip(0.2 * spread, SAME, _CLOSE)
    if _too_many(answerer, distances(expected, moved) > tolerance):
        _require_same_among_others(answerer, batch, others, expected)
        raise _Dependent(_BY_PLACE.format(kind=answerer.kind))
    if not answerer.discrete and distances(expected[-1], alone[0]) > _CLOSE:
        raise _Dependent(_MIXES.format(kind=answerer.kind))
    return bool(spread > SAME)


def _require_same_distribution(answerer: Answerer, batch: Tensor, others: Tensor) -> None:
    """A row's answer after a move must lie no further from its first answer than a plain repetition does. If rows are
    independent, the two are exchangeable, so each is the further one half of the time."""
    further = nearer = 0
    for attempt in range(-(-_RANDOM_ROWS // len(batch))):
        first, again = (answerer(batch, seed=(attempt, call)) for call in range(2))
        excess = distances(first, _moved(answerer, batch, others, seed=attempt)) - distances(first, again)
        further, nearer = further + int((excess > SAME).sum()), nearer + int((excess < -SAME).sum())
    if stats.binom.sf(further - 1, further + nearer, 0.5) < _FALSE_REFUSAL:
        raise InputError(_MIXES.format(kind=answerer.kind))


def _require_own_randomness(answerer: Answerer, batch: Tensor) -> None:
    """Two copies of one image in one call must differ as much as two in different calls."""
    copies = batch[[0, 0]]
    answers = [answerer(copies, seed=("copies", call)) for call in range(_RANDOM_ROWS)]
    within = np.array([distances(pair[0], pair[1]) for pair in answers[::2]])
    across = np.array([distances(pair[0], other[1]) for pair, other in zip(answers[::2], answers[1::2], strict=True)])
    nearer, further = int((within < across - SAME).sum()), int((within > across + SAME).sum())
    if stats.binom.sf(nearer - 1, nearer + further, 0.5) < _FALSE_REFUSAL:
        raise InputError(f"the {answerer.kind}s of one batch share their randomness; draw it for each image")


def _moved(answerer: Answerer, batch: Tensor, others: Tensor, seed: int) -> Floats:
    """Each row's answer at another place, among other pictures."""
    order, parts = _STREAM.child(seed).generator().permutation(len(batch)), []
    places = np.roll(order, 1)[np.argsort(order)]  # one cycle, so that no row stays where it was
    for half, kept in enumerate(_halves(len(batch))):
        mixed = others.clone()
        mixed[places[kept].tolist()] = batch[kept]
        parts.append(answerer(mixed, seed=("moved", seed, half))[places[kept]])
    return np.concatenate(parts)[np.argsort(np.concatenate(_halves(len(batch))))]


def _halves(count: int) -> tuple[list[int], list[int]]:
    return list(range(0, count, 2)), list(range(1, count, 2))


def _too_many(answerer: Answerer, differs: np.ndarray) -> bool:
    allowed = int(_SWAPPED_SHARE * len(differs)) if answerer.discrete else 0
    return int(differs.sum()) > allowed
