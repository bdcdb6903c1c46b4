"""Whether a retriever still answers as it did when a stored run began."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from certify.sampling.noise import Stream
from certify.sampling.seeding import seeded
from cig_audit.config.settings import Settings
from cig_audit.prepare.answers import patiently
from cig_audit.prepare.fingerprint import TOLERANCE, Probe, has_changed
from cig_audit.prepare.retriever import AuditedRetriever
from cig_core.digests import digest
from cig_core.embeddings import probe_images
from cig_core.errors import NoDirectionError, QueryError, RunError
from cig_core.retriever import Embedder, Ranker, Request, fixed_generators, unit
from reports.records import Provenance


def answers_as_before(
    retriever: AuditedRetriever, settings: Settings, before: Provenance, references: Sequence[Tensor] = ()
) -> bool:
    """`references` are the plain inputs of the run's first queries, if they are at hand."""
    sigma, precision, fingerprint = settings.certificates.sigma[0], settings.retriever.precision, before.fingerprint
    try:
        if fingerprint is None:
            # A probe that met an error was stored up to there, so only that much of it counts.
            now = _probe_of_version_1(retriever, before.probe_texts, sigma, before.repeatable)[: len(before.probe)]
            return len(now) == len(before.probe) and np.allclose(before.probe, now, rtol=0, atol=TOLERANCE[precision])
        probe = Probe(before.probe_texts, sigma, fingerprint.batch_size, fingerprint.random, references)
        return not has_changed(retriever, probe, fingerprint, precision)
    except QueryError as error:
        raise RunError(f"could not check that the retriever is unchanged: {error}") from error


@patiently
@torch.no_grad()
def _probe_of_version_1(
    retriever: AuditedRetriever, texts: tuple[str, ...], sigma: float, repeatable: bool
) -> list[float]:
    """What runs without a fingerprint stored in its place."""
    model, front, values = retriever.plain, retriever.front(sigma), []
    images = probe_images(model)
    with seeded(Stream.of("probe")), suppress(NoDirectionError):
        if isinstance(model, Ranker):
            lists = model.search(front.after_noise(images), texts, 5) if repeatable else ()
            return [float(int(digest(name)[:6], 16)) for ids in lists for name in ids]
        assert isinstance(model, Embedder)
        values += unit(model.embed_gallery(images)).flatten().tolist()
        query = model.bind(Request(texts, images[0], pseudo_target=images[1]))
        if query.w is not None:
            values += query.w.tolist()
        if query.h is not None and repeatable:
            values += query.embed(front.after_noise(images[:1]), fixed_generators(1))[0].tolist()
    return values
