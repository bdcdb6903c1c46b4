"""A user's gallery vectors, as the readers give them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cig_core.indexes.search import SearchIndex

_UNIT_WITHIN = 2e-3  # float16's rounding


@dataclass(frozen=True)
class Index:
    """Its rows are the gallery's rows."""

    ids: list[str]
    vectors: NDArray[np.float32]
    searcher: SearchIndex | None = None  # None where exact search over `vectors` is what serves
    lossy: bool = False  # it keeps only compressed vectors, and `vectors` are what they decode to
    notices: tuple[str, ...] = ()
    shards: tuple[range, ...] = ()  # the rows that came from each file, where there are several
    unconfirmed: tuple[int, ...] = ()  # rows whose id rests on a guess at the order of --ids, until their images agree


def lengths(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def all_unit(vectors: NDArray[np.float32]) -> bool:
    return bool(np.allclose(lengths(vectors), 1, rtol=0, atol=_UNIT_WITHIN))
