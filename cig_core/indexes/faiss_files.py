"""Takes the vectors and their labels out of a FAISS index.

FAISS's own reconstruct_n assumes that labels count from 0, and ends the process for some kinds of index. So the
wrappers and inverted lists are opened here, and only what is known to be safe is asked of each.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from cig_core.digests import digest, file_digest
from cig_core.errors import InputError
from cig_core.indexes import SearchIndex, VectorFile, all_unit, lengths


def read_faiss(path: Path) -> VectorFile:
    try:
        index = _opened(path)
        if not index.ntotal:
            raise InputError("the index is empty")
        contents = _contents(index)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (RuntimeError, MemoryError, ValueError, AssertionError) as error:
        cause = re.split(r"\.(?:cpp|h):\d+: ", str(error).strip())[-1][:200]  # without the place in FAISS's source
        raise InputError(
            f"{path}: not a FAISS index that gives its vectors back ({cause}); export its vectors as .npy"
        ) from error
    labels, counts = np.unique(contents.labels, return_counts=True)
    if counts.max() > 1:
        raise InputError(f"{path}: {counts.max()} vectors have the label {labels[counts.argmax()]}")
    if labels[0] < 0:
        raise InputError(f"{path}: has the label {labels[0]}, but FAISS uses negative labels for no result")
    if not contents.lossy and not all_unit(contents.vectors):
        metric = "ℓ2 distance" if index.metric_type == faiss.METRIC_L2 else "inner product"
        found = lengths(contents.vectors)
        raise InputError(
            f"{path} ranks vectors that are not of unit length ({found.min():.3g} to {found.max():.3g}) by {metric}; "
            "certificates assume cosine search"
        )
    return replace(contents, path=path, faiss_index=index)


def _opened(path: Path) -> Any:
    """Inverted lists that lie in a file of their own are copied into memory, so that the index is whole, and stays
    as it is. FAISS stores that file's name as it was given, often relative to a working folder that is long gone."""
    try:
        index = faiss.read_index(str(path), faiss.IO_FLAG_READ_ONLY | faiss.IO_FLAG_ONDISK_SAME_DIR)
    except RuntimeError as error:
        if not (missing := re.search(r"could not open (.*) in mode", str(error))):
            raise
        try:
            index = faiss.read_index(str(path), faiss.IO_FLAG_READ_ONLY)
        except RuntimeError:
            raise InputError(f"its vectors are in {Path(missing[1]).name}; put that file beside it") from error
    inverted = faiss.try_extract_index_ivf(index)
    lists = inverted and inverted.invlists and faiss.downcast_InvertedLists(inverted.invlists)
    if isinstance(lists, faiss.OnDiskInvertedLists):
        if Path(lists.filename).stat().st_size < lists.totsize:  # reading past its end would end the process
            raise InputError(f"{lists.filename} is cut short")
        copy = faiss.ArrayInvertedLists(lists.nlist, lists.code_size)
        for number in range(lists.nlist):
            copy.add_entries(number, lists.list_size(number), lists.get_ids(number), lists.get_codes(number))
        copy.this.disown()
        inverted.replace_invlists(copy, True)
    return index


def _contents(index: Any) -> VectorFile:
    if index.metric_type not in (faiss.METRIC_INNER_PRODUCT, faiss.METRIC_L2):
        raise InputError(f"it ranks by FAISS metric {index.metric_type}; certificates assume cosine search")
    if isinstance(index, faiss.IndexLSH):
        raise InputError("it ranks by the Hamming distance of hashes; certificates assume cosine search")
    if isinstance(index, faiss.IndexIDMap):
        return _through_id_map(index)
    if isinstance(index, faiss.IndexPreTransform):
        return _through_transforms(index)
    if isinstance(index, faiss.IndexRefine):
        return replace(_contents(faiss.downcast_index(index.refine_index)), exact=False)
    if isinstance(index, faiss.IndexHNSW | faiss.IndexNSG | faiss.IndexNNDescent):
        if index.storage is None:
            raise InputError("its graph was saved without its vectors")
        return replace(_contents(faiss.downcast_index(index.storage)), exact=False)
    if isinstance(index, faiss.IndexIVF):
        return _from_inverted_lists(index)
    index.reconstruct(0)  # for one vector, a kind that cannot do it raises an error
    flat = isinstance(index, faiss.IndexFlat)
    return VectorFile(index.reconstruct_n(0, index.ntotal), np.arange(index.ntotal), exact=flat, lossy=not flat)


def _through_id_map(index: Any) -> VectorFile:
    inner, labels = _contents(faiss.downcast_index(index.index)), faiss.vector_to_array(index.id_map)
    if not np.array_equal(inner.labels, np.arange(len(labels))):
        raise InputError(
            "its IDMap no longer matches the index inside it, as after remove_ids on IDMap over IVF, so its own "
            "search returns wrong ids; build it again"
        )
    return replace(inner, labels=labels, in_order_added=True)


def _through_transforms(index: Any) -> VectorFile:
    contents = _contents(faiss.downcast_index(index.index))
    for place in reversed(range(index.chain.size())):
        transform = faiss.downcast_VectorTransform(index.chain.at(place))
        if isinstance(transform, faiss.PCAMatrix) and transform.eigen_power:
            raise InputError("it whitens the vectors before it ranks them; certificates assume cosine search")
        if not (isinstance(transform, faiss.NormalizationTransform) and transform.norm == 2):
            contents = replace(contents, vectors=transform.reverse_transform(contents.vectors), exact=False, lossy=True)
    return contents


def _from_inverted_lists(index: Any) -> VectorFile:
    if index.invlists is None:
        raise InputError("it was saved without its inverted lists")
    if isinstance(index, faiss.IndexIVFPQFastScan):
        index.fine_quantizer = index.pq  # read_index leaves it null
    elif isinstance(index, faiss.IndexIVFAdditiveQuantizerFastScan):
        index.fine_quantizer = index.aq
    elif isinstance(index, faiss.IndexIVFFastScan):
        raise InputError(f"FAISS does not decode the vectors of {type(index).__name__} rightly; export them as .npy")
    sizes = [index.invlists.list_size(number) for number in range(index.nlist)]
    if sum(sizes) != index.ntotal:
        raise InputError(f"its lists hold {sum(sizes):,} of its {index.ntotal:,} vectors; export its vectors as .npy")
    labels = np.concatenate(
        [faiss.rev_swig_ptr(index.invlists.get_ids(number), size) for number, size in enumerate(sizes) if size]
    )
    order = np.argsort(labels, kind="stable")
    places = ((number, offset) for number, size in enumerate(sizes) for offset in range(size))
    vectors = np.empty((index.ntotal, index.d), np.float32)
    for row, (number, offset) in zip(np.argsort(order), places, strict=True):
        index.reconstruct_from_offset(number, offset, faiss.swig_ptr(vectors[row]))
    lossy = not isinstance(index, faiss.IndexIVFFlat)
    return VectorFile(vectors, labels[order], exact=False, lossy=lossy, in_order_added=False)


class Shard:
    """One FAISS index, with the label of each of its gallery rows."""

    def __init__(self, file: VectorFile, first_row: int) -> None:
        self._rows = first_row + np.argsort(file.labels)
        self._sorted_labels = np.sort(file.labels)
        if file.faiss_index is None:  # an array that is searched beside approximate shards, by exact cosine
            self.index = faiss.IndexFlatIP(file.vectors.shape[1])
            unit_vectors = file.vectors.copy()
            faiss.normalize_L2(unit_vectors)
            self.index.add(unit_vectors)
            self.content = hashlib.sha256(file.vectors.data).hexdigest()
        else:
            self.index = file.faiss_index
            self.content = file_digest(file.path)

    def search(self, queries: NDArray[np.float32], depth: int) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """The cosines as the index estimates them, and the rows. An empty place has the cosine -inf."""
        scores, labels = self.index.search(queries, min(depth, self.index.ntotal))
        cosines = scores.astype(np.float64)
        if self.index.metric_type == faiss.METRIC_L2:
            cosines = 1 - cosines / 2
        return np.where(labels < 0, -np.inf, cosines), self._rows[np.searchsorted(self._sorted_labels, labels)]


class FaissSearch(SearchIndex):
    """Shards are searched one by one, and their results merged by score."""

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

    def nearest(self, queries: NDArray[np.float32], depth: int) -> list[list[int]]:
        all_cosines, all_rows = zip(*(shard.search(queries, depth) for shard in self._shards), strict=True)
        results = []
        for cosines, rows in zip(np.hstack(all_cosines), np.hstack(all_rows), strict=True):
            best = np.argsort(-cosines, kind="stable")[:depth]
            results.append(rows[best[cosines[best] > -np.inf]].tolist())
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
