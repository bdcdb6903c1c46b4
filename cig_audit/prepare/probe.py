"""A retriever's answers for fixed pictures. They reveal a change that no hash can see: weights in a closure, an edited
helper, a service that was deployed again."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from certify.sampling.noise import Stream
from certify.sampling.seeding import seeded
from cig_audit.prepare.retriever import AuditedRetriever
from cig_core.digests import digest
from cig_core.embeddings import probe_images
from cig_core.errors import QueryError
from cig_core.retriever import Embedder, Ranker, Request, fixed_generators, unit

_TOLERANCE = {"float32": 1e-4, "bf16": 2e-2}


@torch.no_grad()
def probe(
    retriever: AuditedRetriever, texts: tuple[str, ...], sigma: float, repeatable: bool = True
) -> tuple[float, ...]:
    """Where the retriever is not `repeatable`, only the parts that are not random."""
    model, front, values = retriever.plain, retriever.front(sigma), []
    images = probe_images(model)
    request = Request(texts, images[0], pseudo_target=images[1])
    with seeded(Stream.of("probe")), suppress(QueryError):  # it may have no answer for pictures this odd
        if isinstance(model, Ranker):
            lists = model.search(front.after_noise(images), texts, 5) if repeatable else ()
            return tuple(float(int(digest(name)[:6], 16)) for ids in lists for name in ids)
        assert isinstance(model, Embedder)
        values += unit(model.embed_gallery(images)).flatten().tolist()
        query = model.bind(request)
        values += [] if query.w is None else query.w.tolist()
        values += (
            query.embed(front.after_noise(images[:1]), fixed_generators(1))[0].tolist()
            if query.h and repeatable
            else []
        )
    return tuple(values)


def same_answers(before: Sequence[float], now: Sequence[float], precision: str) -> bool:
    return len(before) == len(now) and np.allclose(before, now, rtol=0, atol=_TOLERANCE[precision])
