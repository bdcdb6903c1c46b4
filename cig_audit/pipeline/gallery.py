"""One state of the gallery, as the pipelines search it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cig_audit.checks.index import check_compressed, spot_check
from cig_audit.pipeline.inputs import GallerySource
from cig_audit.pipeline.models import Models
from cig_audit.progress import Progress
from cig_audit.settings.spec import PipelineSpec
from cig_core.batches import Batches
from cig_core.data.gallery import Gallery
from cig_core.data.pictures import Picture
from cig_core.embeddings import Cache, Embedded, embed
from cig_core.errors import InputError, QueryError
from cig_core.indexes import SearchIndex
from cig_core.retriever import Embedder, Model


@dataclass(frozen=True, eq=False)
class Catalogue:
    """It never changes, and can be sent to a worker. Vectors are None for a model that returns only ids."""

    gallery: Gallery
    vectors: NDArray[np.float32] | None  # the plain model's
    proved_vectors: NDArray[np.float32] | None  # the same, unless a guard has a model of its own
    images: Sequence[str] | None  # equal where two items have the same picture
    index: SearchIndex | None = None  # the user's own search of `vectors`, where that is what serves
    in_database: bool = False  # that search may then see another state of the gallery
    # In a server: rows whose pictures could not be embedded. Their vectors only hold the place, and are not searched.
    lacking: frozenset[int] = frozenset()
    proved_lacking: frozenset[int] = frozenset()

    @classmethod
    def of(cls, spec: PipelineSpec, models: Models, source: GallerySource, cache: bool) -> "Catalogue":
        def embedded(model: Model, batches: Batches, source: GallerySource, precision: str) -> Embedded | None:
            return gallery_vectors(model, batches, source, precision, cache) if isinstance(model, Embedder) else None

        plain = proved = embedded(models.plain, models.batches, source, spec.retriever.precision)
        if spec.guard is not None:
            if source.gallery.pictures is None:
                raise InputError("a guard embeds the gallery's pictures with its own model; give --gallery")
            proved = embedded(
                models.proved, models.proved_side().batches, replace(source, index=None), spec.guard.precision
            )
        vectors = _as_array(plain)
        proved_vectors = vectors if proved is plain else _as_array(proved)
        images = proved.images if proved else source.files or None
        searcher = source.index.searcher if source.index else None
        return cls(source.gallery, vectors, proved_vectors, images, searcher, source.in_database)


def _as_array(embedded: Embedded | None) -> NDArray[np.float32] | None:
    return None if embedded is None else embedded.vectors.cpu().numpy()


def gallery_vectors(model: Embedder, batches: Batches, source: GallerySource, precision: str, cache: bool) -> Embedded:
    """Embedded by the model, or taken from the user's index and checked against it."""
    index, pictures = source.index, source.gallery.pictures

    def embed_some(some: Sequence[Picture]) -> Tensor:
        return embed(model, some, [], batches).vectors.cpu()

    try:
        if index is not None and pictures is not None:
            spot_check(index, source.gallery, embed_some)
        if index is not None and not index.lossy:
            return Embedded(torch.from_numpy(index.vectors), source.files or None)
        if pictures is None:
            cause = "this index keeps only compressed vectors" if index else "--ids alone has no vectors"
            raise InputError(f"{cause}; give --gallery too, or the original vectors as --index")
        with Progress("Gallery", len(pictures), "images") as progress:
            counted = replace(batches, progress=progress.advance)
            embedded = embed(model, pictures, source.files, counted, Cache(model, precision) if cache else None)
        if index is not None:
            check_compressed(index, source.gallery, embedded.vectors.cpu(), embed_some)
    except QueryError as error:
        raise InputError(f"the gallery could not be embedded: {error}") from error
    return embedded
