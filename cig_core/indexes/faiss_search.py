"""Searches FAISS indexes as their owner does, with each one's own approximations."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from cig_core.digests import digest
from cig_core.errors import InputError
from cig_core.indexes.search import directions


class Shard:
    """One FAISS index, with the label of each of its gallery rows."""

    def __init__(self, index: Any, labels: NDArray[np.int64], content: str) -> None:
        self.index, self.content = index, content
        self._rows = np.argsort(labels)
        self._sorted_labels = labels[self._rows]

    @classmethod
    def of_file(cls, path: Path, index: Any, labels: NDArray[np.int64]) -> "Shard":
        with path.open("rb") as file:
            return cls(index, labels, hashlib.file_digest(file, "sha256").hexdigest())

    @classmethod
    def of_vectors(cls, vectors: NDArray[np.float32]) -> "Shard":
        """Exact cosine search, for an array that is searched beside approximate shards."""
        index, unit_vectors = faiss.IndexFlatIP(vectors.shape[1]), vectors.copy()
        faiss.normalize_L2(unit_vectors)
        index.add(unit_vectors)
        return cls(index, np.arange(len(vectors)), hashlib.sha256(vectors.data).hexdigest())

    def search(self, queries: NDArray[np.float32], depth: int) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """The cosines as the index estimates them, and the rows. An empty place has the cosine -inf."""
        scores, labels = self.index.search(queries, min(depth, self.index.ntotal))
        cosines = scores.astype(np.float64)
        if self.index.metric_type == faiss.METRIC_L2:
            cosines = 1 - cosines / 2
        return np.where(labels < 0, -np.inf, cosines), self._rows[np.searchsorted(self._sorted_labels, labels)]


class FaissSearch:
    """Shards are searched one by one, and their results merged by score. Gallery rows run through them in order."""

    def __init__(self, shards: Sequence[Shard], parameters: Mapping[str, str]) -> None:
        self._shards, self._parameters = shards, dict(parameters)
        for name, value in parameters.items():
            took = [_set(shard.index, name, value) for shard in shards]
            if not any(took):
                raise InputError(
                    f'this index ({self._kinds()}) has no search parameter "{name}"; '
                    "IVF has nprobe, HNSW has efSearch, and a refining index has k_factor_rf"
                )

    def __reduce__(self) -> tuple[Any, ...]:
        """FAISS does not save every search parameter with an index, so they are set again."""
        return FaissSearch, (self._shards, self._parameters)

    @property
    def description(self) -> str:
        settings = {}
        for layer in (layer for shard in self._shards for layer in _layers(shard.index)):
            settings.update(dict.fromkeys(_search_settings(layer)))
        settings.update(dict.fromkeys(f"{name}={value}" for name, value in self._parameters.items()))
        shards = f" in {len(self._shards)} shards" if len(self._shards) > 1 else ""
        return f"FAISS {self._kinds()}{shards}" + (f", with {', '.join(settings)}" if settings else "")

    def search(self, queries: NDArray[np.float32], depth: int) -> list[list[int]]:
        results: list[list[int]] = [[] for _ in queries]
        positions, unit_queries = directions(queries)
        if not positions or depth < 1:
            return results
        all_cosines, all_rows, first_row = [], [], 0
        for shard in self._shards:
            cosines, rows = shard.search(unit_queries, depth)
            all_cosines.append(cosines)
            all_rows.append(first_row + rows)
            first_row += shard.index.ntotal
        for position, cosines, rows in zip(positions, np.hstack(all_cosines), np.hstack(all_rows), strict=True):
            best = np.argsort(-cosines, kind="stable")[:depth]
            results[position] = rows[best[cosines[best] > -np.inf]].tolist()
        return results

    def digest(self) -> str:
        return digest([shard.content for shard in self._shards], self._parameters)

    def _kinds(self) -> str:
        kinds = (" over ".join(type(layer).__name__ for layer in _layers(shard.index)) for shard in self._shards)
        return " and ".join(dict.fromkeys(kinds))


def _set(index: Any, name: str, value: str) -> bool:
    """Whether the index has such a parameter."""
    if not (value.isascii() and value.isdigit() and 0 < int(value) < 2**31):
        raise InputError(f"the search parameter {name}={value} should be a whole number above 0")
    try:
        faiss.ParameterSpace().set_index_parameter(index, name, int(value))
    except RuntimeError:
        return False
    return True


def _layers(index: Any) -> list[Any]:
    """An index, and those that it wraps."""
    if isinstance(index, faiss.IndexIDMap | faiss.IndexPreTransform):
        return [index, *_layers(faiss.downcast_index(index.index))]
    if isinstance(index, faiss.IndexRefine):
        return [index, *_layers(faiss.downcast_index(index.base_index))]
    return [index]


def _search_settings(index: Any) -> list[str]:
    if isinstance(index, faiss.IndexIVF):
        return [f"nprobe={index.nprobe}"]
    if isinstance(index, faiss.IndexHNSW):
        return [f"efSearch={index.hnsw.efSearch}"]
    if isinstance(index, faiss.IndexRefine):
        return [f"k_factor_rf={index.k_factor:g}"]
    return []
