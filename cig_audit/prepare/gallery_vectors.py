"""The gallery's vectors: embedded by the model, or taken from the user's index and checked against it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cig_audit.config.settings import Settings
from cig_audit.prepare.index_checks import check_compressed, spot_check
from cig_audit.prepare.inputs import GallerySource
from cig_audit.prepare.retriever import AuditedRetriever
from cig_audit.progress import Progress
from cig_core.data.pictures import Picture
from cig_core.embeddings import Cache, Embedded, embed
from cig_core.errors import InputError, QueryError
from cig_core.retriever import Embedder


def gallery_vectors(retriever: AuditedRetriever, source: GallerySource, settings: Settings) -> Embedded:
    try:
        return _gallery_vectors(retriever, source, settings)
    except QueryError as error:
        raise InputError(f"the gallery could not be embedded: {error}") from error


def _gallery_vectors(retriever: AuditedRetriever, source: GallerySource, settings: Settings) -> Embedded:
    model, index, pictures = retriever.plain, source.index, source.gallery.pictures
    assert isinstance(model, Embedder)

    def embed_some(some: Sequence[Picture]) -> Tensor:
        return embed(model, some, [], retriever.batches).vectors.cpu()

    if index is not None and pictures is not None:
        spot_check(index, source.gallery, embed_some)
    if index is not None and not index.lossy:
        return Embedded(torch.from_numpy(index.vectors).to(model.device), source.files or None)
    if pictures is None:
        cause = "this index keeps only compressed vectors" if index else "--ids alone has no vectors"
        raise InputError(f"{cause}; give --gallery too, or the original vectors as --index")
    with Progress("Gallery", len(pictures), "images") as progress:
        cache = Cache(model, settings.retriever.precision) if settings.machine.cache else None
        embedded = embed(model, pictures, source.files, replace(retriever.batches, progress=progress.advance), cache)
    if index is not None:
        check_compressed(index, source.gallery, embedded.vectors.cpu(), embed_some)
    return embedded
