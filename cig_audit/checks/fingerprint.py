"""A retriever's answers for fixed pictures. They reveal a change that no hash can see: weights in a closure, an edited
helper, a service that was deployed again. For a random retriever they are a sample, and distributions are compared."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from PIL import Image
from scipy import stats
from torch import Tensor

from certify.noise import Stream
from certify.rivals import Floats
from cig_audit.checks import TOLERANCE, shortened
from cig_audit.checks.independence import SAME, Answerer, distances, gallery_answerer, query_answerer, retried
from cig_audit.pipeline.models import Models
from cig_audit.settings.spec import PipelineSpec
from cig_core.batches import Batches
from cig_core.data.preprocessing import resized
from cig_core.embeddings import probe_images
from cig_core.errors import NoDirectionError, QueryError, RunError, reraising
from cig_core.retriever import Model, Request, unit
from reports.records import Fingerprint, Provenance

_TINTS = ((0.1, 0.1, 0.15), (0.85, 0.9, 0.9), (0.7, 0.3, 0.2), (0.2, 0.4, 0.6))
REFERENCES = 2  # of the run's own queries
_REPEATS = 32  # of each answer of a random retriever
_FOR_DIRECTION = 8  # of those, the ones that choose where to look
_FALSE_ALARM = 1e-7  # for each test of two samples
_SECOND_OPINIONS = 12
OTHER_ANSWERS = "the retriever gives other answers than before, so it has changed"


@dataclass(frozen=True)
class Probe:
    """What to ask. `references` are inputs of the run's own queries, for those who have them."""

    texts: tuple[str, ...]
    sigma: float
    batch_size: int
    random: bool
    references: Sequence[Tensor] = ()


def take_fingerprint(models: Models, probe: Probe) -> Fingerprint:
    """A picture for which the retriever has no answer is left out: an error is never a fingerprint."""
    asked = _answers(models, probe, None)
    found = {name: points for name, points in asked if points is not None and not name.startswith("stand-in")}
    if models.may_change and not probe.random:  # nor is an answer that hangs on a near tie
        again = dict(_answers(models, probe, None))
        found = {name: points for name, points in found.items() if _agree(points, again.get(name), SAME)}
    answers = {name: points.tolist() for name, points in found.items()}
    return Fingerprint(batch_size=probe.batch_size, random=probe.random, answers=answers)


def _answers(models: Models, probe: Probe, wanted: set[str] | None) -> Iterator[tuple[str, Floats | None]]:
    """(repeats, 16) for each named picture, or None where it has no answer. With `wanted`, only those count."""
    model, fixed = models.defended, _fixed_pictures(models.defended)
    request = Request(probe.texts, fixed[0], pseudo_target=fixed[1])
    if model.embeds:
        yield from _ask(gallery_answerer(model), _named("gallery", fixed[:2]), probe, wanted)
    if (student := models.student) is not None:
        answerer = Answerer("student's answer", lambda images: unit(student(images)))
        yield from _ask(answerer, _named("student", resized(fixed, student.size)), probe, wanted)
    try:
        of_queries = query_answerer(model, request, models.front(probe.sigma).after_noise)
        w = retried(model.bind)(request).w if model.embeds else None
    except QueryError:
        if wanted is None:
            return
        raise
    if w is not None and (wanted is None or "text" in wanted):
        yield "text", shortened(w[None].double().cpu().numpy())
    if of_queries is not None:
        references = [image.to(model.device) for image in probe.references]
        pictures = _named("fixed", fixed) | _named("reference", references)
        # The batch keeps its shape where the references are not at hand.
        pictures |= _named("stand-in", fixed[len(references) : REFERENCES])
        yield from _ask(of_queries, pictures, probe, wanted)


def _named(kind: str, images: Iterable[Tensor]) -> dict[str, Tensor]:
    return {f"{kind} {number}": image for number, image in enumerate(images)}


def _ask(
    answerer: Answerer, pictures: dict[str, Tensor], probe: Probe, wanted: set[str] | None
) -> Iterator[tuple[str, Floats | None]]:
    """All the pictures are asked whichever are wanted, since half precision rounds by the shape of the batch."""
    names = [name for name in pictures if wanted is None or name in wanted]
    if not names:
        return
    images = torch.stack(list(pictures.values())).repeat_interleave(_REPEATS if probe.random else 1, dim=0)
    calls = count()

    def answered(part: range) -> Floats:
        return answerer(images[part.start : part.stop], seed=next(calls))

    try:
        parts = list(Batches(probe.batch_size).map(answered, range(len(images))))
        answers = dict(zip(pictures, np.split(shortened(np.concatenate(parts)), len(pictures)), strict=True))
        yield from ((name, answers[name]) for name in names)
    except QueryError as error:
        if len(pictures) > 1:
            for name in names:
                yield from _ask(answerer, {name: pictures[name]}, probe, wanted)
        elif wanted is None or isinstance(error, NoDirectionError):
            yield names[0], None
        else:
            raise


def _fixed_pictures(model: Model) -> Tensor:
    """A wide and a tall one, which show a change of preprocessing, and four that differ in brightness and colour."""
    rng = Stream.of("fingerprint").generator()
    tinted = []
    for tint in _TINTS:
        levels = np.clip(np.array(tint) + rng.uniform(-0.1, 0.1, (6, 6, 3)), 0, 1)
        picture = Image.fromarray(np.uint8(255 * levels)).resize((96, 96), Image.Resampling.NEAREST)
        tinted.append(retried(model.preprocess)(picture))
    return torch.cat([retried(probe_images)(model), torch.stack(tinted).to(model.device)])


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


def digest_differences(spec: PipelineSpec, models: Models, before: Provenance) -> list[str]:
    weights = models.weights_digest()
    if weights != before.hashes["weights"]:
        return ["the weights changed"]
    if spec.digest(weights) != PipelineSpec.model_validate(before.spec).digest(weights):
        return ["the settings of the retriever or its guard changed"]
    return []


def answers_as_before(
    spec: PipelineSpec, models: Models, before: Provenance, references: Sequence[Tensor] = ()
) -> bool:
    """`references` are the defended model's inputs for the run's first queries, if they are at hand."""
    fingerprint = before.fingerprint
    probe = Probe(before.probe_texts, spec.smoothing.sigma[0], fingerprint.batch_size, fingerprint.random, references)

    def agrees(name: str, now: Floats | None) -> bool:
        answered_by = models.student if models.student and name.startswith("student") else spec.defended_model
        return _agree(np.array(fingerprint.answers[name]), now, TOLERANCE[answered_by.precision])

    doubtful = set(fingerprint.answers)
    for _ in range(1 if probe.random else 1 + _SECOND_OPINIONS):  # a service may swap two near ties once in a while
        with reraising(QueryError, RunError, "could not check that the retriever is unchanged"):
            doubtful = {name for name, now in _answers(models, probe, doubtful) if not agrees(name, now)}
        if not doubtful:
            return True
    return False
