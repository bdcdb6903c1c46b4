"""The seam between a retriever and the audit: the protocols that users implement, and the forms used inside."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cig_core.data.preprocessing import Preprocessing
from cig_core.errors import InputError, NoDirectionError, QueryError


class Retriever(Protocol):
    """A user's retriever. Images are float32, (B, 3, S, S), on the [0, 1] scale; noisy ones stray outside it.

    Optional members: `text_vector(text) -> (d,)` is added to the unit query embedding; `guide(text) -> (d,)` steers
    offsets; `preprocess(pil_image) -> (3, S, S)` replaces the resize and centre crop; `pixels = "clip"` or `"8bit"`
    asks for valid images; `fingerprint` is a string that changes with weights that we cannot see.
    """

    image_size: int

    def embed_gallery(self, images: Tensor) -> Tensor: ...

    def embed_query(self, images: Tensor, text: str) -> Tensor: ...


class RankingService(Protocol):
    """A search service that returns only ids: for each image, its best `k` gallery ids, best first."""

    image_size: int

    def search(self, images: Tensor, text: str, k: int) -> Sequence[Sequence[str]]: ...


Generators = Iterable[np.random.Generator]  # one for each image, made lazily; a random h draws from these


def fixed_generators(count: int) -> Generators:
    """The plain retriever's randomness: the same for every image and every run."""
    return (np.random.Generator(np.random.Philox(1600)) for _ in range(count))


class ImageTower(Protocol):
    """A network that can stand in for an encoder's image tower, such as a student."""

    size: int
    teacher: str  # the fingerprint of the tower that it stands in for

    def __call__(self, images: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Request:
    """One query as a model sees it. `reference` and `pseudo_target` are (3, S, S)."""

    texts: tuple[str, ...]
    reference: Tensor
    pseudo_target: Tensor | None = None
    image_tower: ImageTower | None = None  # reads the picture in the place of the model's teacher


def phrasings(texts: tuple[str, ...]) -> list[str]:
    """One text as it is. Several, as FashionIQ's two captions are usually read: trimmed, and joined in both orders."""
    if len(texts) == 1:
        return [texts[0]]
    parts = [part for text in texts if (part := text.strip(".?, "))]
    return list(dict.fromkeys([" and ".join(parts), " and ".join(reversed(parts))]))


@dataclass(frozen=True)
class Staged:
    """An h whose `first` stage is not random, and is the same function for every query of the model."""

    first: Callable[[Tensor], Tensor]  # (B, 3, S, S) -> (B, any)
    rest: Callable[[Tensor], Tensor] = lambda rows: rows

    def __call__(self, images: Tensor, _: Generators) -> Tensor:
        return self.rest(self.first(images))


@dataclass(frozen=True)
class BoundQuery:
    """A retriever bound to one query. It ranks the gallery by (unit h(x) + w)·v."""

    h: Callable[[Tensor, Generators], Tensor] | None  # None: the image plays no part, and embeds as zeros
    w: Tensor | None = None
    guide: Tensor | None = None  # never computed from the reference
    conditional: bool = False  # w was computed from the reference, and is held frozen
    approximation: str = ""  # how the gradient of h differs from the true one
    pseudo_target: Tensor | None = None  # for the report
    notice: str = ""
    dimension: int | None = None  # the gallery's, once that is known
    explain: Callable[[Tensor], dict[str, str]] = lambda image: {}  # named texts that h makes of a (3, S, S) picture
    normalised: bool = True  # False for a bounded student, whose h counts with its length

    @property
    def staged(self) -> Staged | None:
        """h, if it has a first stage that queries can share."""
        return self.h if isinstance(self.h, Staged) else None

    def for_gallery_of(self, dimension: int) -> "BoundQuery":
        """The same query, which now fails if one of its vectors does not fit the gallery's."""
        fitted = replace(self, dimension=dimension)
        for what, vector in (("the text vector", self.w), ("the guide", self.guide)):
            if vector is not None:
                fitted._require_fit(vector, what)
        return fitted

    def _require_fit(self, vectors: Tensor, what: str) -> Tensor:
        if self.dimension not in (None, vectors.shape[-1]):
            raise QueryError(f"{what} has dimension {vectors.shape[-1]}, but the gallery's have {self.dimension}")
        return vectors

    def embed(self, images: Tensor, generators: Generators) -> Tensor:
        """Unit h of each image. A sample that is not a direction fails the query: dropping it would bias the mean."""
        if self.h is None:
            assert self.w is not None
            return self.w.new_zeros(len(images), len(self.w))
        h = self._require_fit(self.h(images, generators), "a query embedding")
        return unit(h, "a query embedding") if self.normalised else h

    def vectors(self, images: Tensor, generators: Generators | None = None) -> Tensor:
        """unit h + w. Without generators, this is the plain retriever."""
        embedded = self.embed(images, fixed_generators(len(images)) if generators is None else generators)
        return embedded if self.w is None else embedded + self.w.to(embedded.dtype)


def unit(vectors: Tensor, what: str = "an embedding") -> Tensor:
    vectors = vectors if vectors.dtype == torch.float64 else vectors.float()
    # Dividing by the largest entry first keeps the norm from overflowing or underflowing.
    largest = vectors.detach().abs().amax(dim=-1, keepdim=True)
    if not bool((largest.isfinite() & (largest > 0)).all()):
        raise NoDirectionError(f"{what} is {'zero' if bool(largest.isfinite().all()) else 'NaN or infinite'}")
    vectors = vectors / largest
    return vectors / vectors.norm(dim=-1, keepdim=True)


@dataclass(frozen=True)
class Teacher:
    """The image tower that a student learns from."""

    features: Callable[[Tensor], Tensor]  # (B, 3, S, S) -> (B, d), not normalised
    fingerprint: str  # the same for every composer and precision
    framing: Preprocessing  # which part of a picture it looks at
    joined_by_text: bool  # whether a query's text is weighed against its feature


class Model:
    """Any retriever, ours or a user's. One that `embeds` gives vectors, and leaves the search to us or to an index.
    Any other has `search` instead, and gives only ids."""

    embeds: bool = True
    image_size: int
    device: torch.device
    preprocessing: Preprocessing | None = None  # what `preprocess` does; None where that is the user's own code
    pixels: str = "float"  # what the retriever accepts; see preprocessing.valid
    uses_text: bool = True
    one_tower: bool = False  # h is `embed_gallery`
    adds: bool = False  # a query is one tower's unit feature, plus at most a vector of the text alone
    inner: "Model | None" = None  # the composer that it adds a pseudo-target to, if it is CIG
    thread_safe: bool = False  # h may run in several threads at once
    may_change: bool = True  # it runs the user's code or calls a service, so it may not stay one function

    def preprocess(self, image: Image.Image) -> Tensor:
        assert self.preprocessing is not None
        return self.preprocessing(image)

    def weights_digest(self) -> str:
        """Changes whenever any weight does."""
        raise NotImplementedError

    def details(self) -> dict[str, str]:
        """What the loader settled on, for the report."""
        return {}

    def embed_gallery(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def bind(self, request: Request) -> BoundQuery:
        raise NotImplementedError

    def gallery_digest(self) -> str:
        """Changes whenever the weights behind `embed_gallery` do."""
        return self.weights_digest()

    def search(self, images: Tensor, texts: tuple[str, ...], depth: int) -> list[list[str]]:
        """For each image, its best `depth` ids, best first."""
        raise NotImplementedError

    def teacher(self) -> Teacher:
        """A model that has one must heed a request's `image_tower`. Any other raises InputError."""
        raise InputError(
            "this retriever has no image embedding for a student to learn. The composers image, sum, inversion and cig "
            "can be hardened, and so can a --retriever with embed_query"
        )
