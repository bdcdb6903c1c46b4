"""A retriever's answers for fixed pictures. They reveal a change that no hash can see: weights in a closure, an edited
helper, a service that was deployed again. For a random retriever they are a sample, and distributions are compared."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from PIL import Image
from scipy import stats
from torch import Tensor

from certify.rivals import Floats
from certify.sampling.noise import Stream
from cig_audit.prepare.answers import Answerer, distances, gallery_answerer, patiently, query_answerer
from cig_audit.prepare.independence import SAME
from cig_audit.prepare.retriever import AuditedRetriever
from cig_core.embeddings import probe_images
from cig_core.errors import NoDirectionError, QueryError
from cig_core.retriever import Embedder, Request
from reports.records import Fingerprint

TOLERANCE = {"float32": 1e-4, "bf16": 2e-2}

_TINTS = ((0.1, 0.1, 0.15), (0.85, 0.9, 0.9), (0.7, 0.3, 0.2), (0.2, 0.4, 0.6))
_KEPT_DIMENSION = 16
_REPEATS = 32  # of each answer of a random retriever
_FOR_DIRECTION = 8  # of those, the ones that choose where to look
_FALSE_ALARM = 1e-7  # for each test of two samples
_SECOND_OPINIONS = 12


@dataclass(frozen=True)
class Probe:
    """What to ask. `references` are inputs of the run's own queries, for those who have them."""

    texts: tuple[str, ...]
    sigma: float
    batch_size: int
    random: bool
    references: Sequence[Tensor] = ()


def take_fingerprint(retriever: AuditedRetriever, probe: Probe) -> Fingerprint:
    """A picture for which the retriever has no answer is left out: an error is never a fingerprint."""
    found = {name: points for name, points in _answers(retriever, probe, None) if points is not None}
    if retriever.may_change and not probe.random:  # nor is an answer that hangs on a near tie
        again = dict(_answers(retriever, probe, None))
        found = {name: points for name, points in found.items() if _agree(points, again.get(name), SAME)}
    answers = {name: points.tolist() for name, points in found.items()}
    return Fingerprint(batch_size=probe.batch_size, random=probe.random, answers=answers)


def has_changed(retriever: AuditedRetriever, probe: Probe, before: Fingerprint, precision: str) -> bool:
    """Raises QueryError if the retriever cannot be asked."""
    doubtful = set(before.answers)
    for _ in range(1 if before.random else 1 + _SECOND_OPINIONS):  # a service may swap two near ties once in a while
        now = dict(_answers(retriever, probe, doubtful))
        doubtful = {name for name in now if not _agree(np.array(before.answers[name]), now[name], TOLERANCE[precision])}
        if not doubtful:
            return False
    return True


def _answers(retriever: AuditedRetriever, probe: Probe, wanted: set[str] | None) -> Iterator[tuple[str, Floats | None]]:
    """(repeats, 16) for each named picture, or None where it has no answer. With `wanted`, only those are asked."""
    model = retriever.plain
    fixed = _fixed_pictures(retriever)
    request = Request(probe.texts, fixed[0], pseudo_target=fixed[1])
    pictures = {f"fixed {number}": image for number, image in enumerate(fixed)}
    pictures |= {f"reference {number}": image.to(model.device) for number, image in enumerate(probe.references)}
    if isinstance(model, Embedder):
        items = {f"gallery {number}": image for number, image in enumerate(fixed[:2])}
        yield from _ask(gallery_answerer(model), items, probe, wanted)
    try:
        answerer = query_answerer(model, request, retriever.front(probe.sigma).after_noise)
        w = patiently(model.bind)(request).w if isinstance(model, Embedder) else None
    except QueryError:
        if wanted is None:
            return
        raise
    if w is not None and (wanted is None or "text" in wanted):
        yield "text", _shortened(w[None].double().cpu().numpy())
    if answerer is not None:
        yield from _ask(answerer, pictures, probe, wanted)


def _ask(
    answerer: Answerer, pictures: dict[str, Tensor], probe: Probe, wanted: set[str] | None
) -> Iterator[tuple[str, Floats | None]]:
    names = [name for name in pictures if wanted is None or name in wanted]
    if not names:
        return
    repeats = _REPEATS if probe.random else 1
    images = torch.stack([pictures[name] for name in names]).repeat_interleave(repeats, dim=0)
    try:
        parts = [answerer(part, seed=number) for number, part in enumerate(images.split(probe.batch_size))]
        yield from zip(names, np.split(_shortened(np.concatenate(parts)), len(names)), strict=True)
    except QueryError as error:
        if len(names) > 1:
            for name in names:
                yield from _ask(answerer, {name: pictures[name]}, probe, wanted)
        elif wanted is None or isinstance(error, NoDirectionError):
            yield names[0], None
        else:
            raise


def _fixed_pictures(retriever: AuditedRetriever) -> Tensor:
    """A wide and a tall one, which show a change of preprocessing, and four that differ in brightness and colour."""
    model, rng = retriever.plain, Stream.of("fingerprint").generator()
    tinted = []
    for tint in _TINTS:
        levels = np.clip(np.array(tint) + rng.uniform(-0.1, 0.1, (6, 6, 3)), 0, 1)
        picture = Image.fromarray(np.uint8(255 * levels)).resize((96, 96), Image.Resampling.NEAREST)
        tinted.append(patiently(model.preprocess)(picture))
    return torch.cat([patiently(probe_images)(model), torch.stack(tinted).to(model.device)])


def _shortened(points: Floats) -> Floats:
    return points @ _projection(points.shape[1])


@cache
def _projection(dimension: int) -> Floats:
    """A fixed random one, which keeps distances roughly, so that a run need not store whole embeddings."""
    rng = Stream.of("projection", dimension).generator()
    return rng.standard_normal((dimension, _KEPT_DIMENSION)) / _KEPT_DIMENSION**0.5


def _agree(before: Floats, now: Floats | None, tolerance: float) -> bool:
    if now is None:
        return False
    if len(before) == 1:
        return bool(np.abs(before - now).max() <= tolerance)
    centre = np.concatenate([before, now]).mean(axis=0)
    direction = now[:_FOR_DIRECTION].mean(axis=0) - before[:_FOR_DIRECTION].mean(axis=0)
    direction /= max(float(np.linalg.norm(direction)), tolerance)
    moved = _differ(before[_FOR_DIRECTION:] @ direction, now[_FOR_DIRECTION:] @ direction, tolerance)
    return not moved and not _differ(distances(before, centre), distances(now, centre), tolerance)


def _differ(first: Floats, second: Floats, tolerance: float) -> bool:
    if abs(first.mean() - second.mean()) <= tolerance:
        return False
    return bool(stats.mannwhitneyu(first, second).pvalue < _FALSE_ALARM)
