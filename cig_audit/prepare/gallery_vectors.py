"""The gallery's vectors: embedded by the model, or taken from the user's index and checked against it."""

from dataclasses import replace

import numpy as np
import torch

from cig_audit.config.settings import Settings
from cig_audit.prepare.inputs import GallerySource
from cig_audit.prepare.retriever import AuditedRetriever
from cig_audit.progress import Progress
from cig_core.embeddings import Cache, Embedded, embed
from cig_core.errors import InputError, QueryError
from cig_core.retriever import Embedder, unit

_SPOT_CHECKS = 8
_LEAST_COSINE = 0.999
_LEAST_COSINE_COMPRESSED = 0.7


def gallery_vectors(retriever: AuditedRetriever, source: GallerySource, settings: Settings) -> Embedded:
    try:
        return _gallery_vectors(retriever, source, settings)
    except QueryError as error:
        raise InputError(f"the gallery could not be embedded: {error}") from error


def _gallery_vectors(retriever: AuditedRetriever, source: GallerySource, settings: Settings) -> Embedded:
    model, index, pictures = retriever.plain, source.index, source.gallery.pictures
    assert isinstance(model, Embedder)
    if index is not None and pictures is not None:
        rows = np.random.default_rng(0).permutation(len(pictures))[:_SPOT_CHECKS].tolist()
        fresh = embed(model, [pictures[row] for row in rows], [], retriever.batches).vectors.cpu()
        if fresh.shape[1] != index.vectors.shape[1]:
            raise InputError(f"the index has dimension {index.vectors.shape[1]}, but the model gives {fresh.shape[1]}")
        cosines = (fresh * unit(torch.from_numpy(index.vectors[rows]), "a vector of the index")).sum(dim=1)
        if cosines.min() < (_LEAST_COSINE_COMPRESSED if index.lossy else _LEAST_COSINE):
            raise InputError(
                f'the index disagrees with the model on "{source.gallery.ids[rows[int(cosines.argmin())]]}" (cosine '
                f"{cosines.min():.4f}). Check the model, its preprocessing and the order of --ids"
            )
    if index is not None and not index.lossy:
        return Embedded(torch.from_numpy(index.vectors).to(model.device), source.files or None)
    if pictures is None:
        cause = "this index keeps only compressed vectors" if index else "--ids alone has no vectors"
        raise InputError(f"{cause}; give --gallery too, or the original vectors as --index")
    with Progress("Gallery", len(pictures), "images") as progress:
        cache = Cache(model, settings.retriever.precision) if settings.machine.cache else None
        return embed(model, pictures, source.files, replace(retriever.batches, progress=progress.advance), cache)
