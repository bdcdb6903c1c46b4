"""What is audited: queries over a gallery."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cig_core.data.gallery import Gallery
from cig_core.data.pictures import Picture

Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Query:
    """Gallery items are named by row."""

    id: str
    reference: Picture
    reference_name: str
    texts: tuple[str, ...]  # FashionIQ has two
    targets: tuple[int, ...] = ()  # none: audit the stability of the top result
    excluded: tuple[int, ...] = ()  # includes the reference, unless it is kept
    reference_row: int | None = None
    # Each scope is ranked and certified on its own. None means the whole gallery.
    scopes: Mapping[str, Rows | None] = field(default_factory=lambda: {"gallery": None})
    group: str = ""  # a benchmark's category

    def candidates(self, scope: str, gallery_size: int) -> Rows:
        rows = self.scopes[scope]
        rows = np.arange(gallery_size) if rows is None else rows
        return rows[~np.isin(rows, self.excluded)]


@dataclass(frozen=True)
class Task:
    gallery: Gallery
    queries: list[Query]
    keeps_reference: bool
    has_text: bool = True
    notices: tuple[str, ...] = ()  # what the user should know about how the files were read
