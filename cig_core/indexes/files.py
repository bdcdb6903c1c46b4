"""A user's own gallery vectors, as .npy, safetensors or FAISS, and the ids of their rows."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cig_core.data.tables import decode, read_bytes, read_json
from cig_core.data.task import Rows
from cig_core.errors import InputError
from cig_core.indexes.search import SearchIndex

_UNIT_WITHIN = 2e-3  # float16's rounding
_ID_HEADINGS = ("id", "ids", "name", "image", "path", "filename", "file_name")


@dataclass(frozen=True)
class Index:
    vectors: NDArray[np.float32]
    labels: list[str] | None = None  # the ids that the index itself holds
    search: Callable[[NDArray[np.float32], int], Rows] | None = None  # the index's own search, where it is approximate
    lossy: bool = False  # it keeps only compressed vectors
    notices: tuple[str, ...] = ()
    searcher: SearchIndex | None = None  # None where exact search over `vectors` is what serves


def read_index(path: Path) -> Index:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.suffix.lower() not in (".npy", ".safetensors"):
        return _from_faiss(path)
    try:
        vectors = np.load(path, allow_pickle=False) if path.suffix.lower() == ".npy" else _from_safetensors(path)
        if vectors.ndim != 2 or not vectors.size or vectors.dtype.kind != "f":
            raise ValueError(f"it holds {vectors.dtype} of shape {vectors.shape}")
    except Exception as error:  # safetensors has a type of its own
        raise InputError(f"{path}: should hold one (items, d) array of floats: {error}") from error
    vectors = np.ascontiguousarray(vectors, dtype=np.float32)
    notice = f"The vectors in {path.name} are not of unit length. The audit is of a search that ranks them by cosine."
    return Index(vectors, notices=() if _all_unit(vectors) else (notice,))


def _from_safetensors(path: Path) -> Any:
    from safetensors.torch import load_file

    tables = {
        name: tensor for name, tensor in load_file(path).items() if tensor.ndim == 2 and tensor.is_floating_point()
    }
    if len(tables) != 1:
        raise ValueError(f"it has {len(tables)} such tensors ({', '.join(list(tables)[:5])})")
    return tables.popitem()[1].float().numpy()


def _all_unit(vectors: NDArray[np.float32]) -> bool:
    return bool(np.allclose(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1, rtol=0, atol=_UNIT_WITHIN))


def _from_faiss(path: Path) -> Index:
    try:
        import faiss
    except ImportError as error:
        raise InputError(f"{path} is not .npy or .safetensors; a FAISS index needs the faiss-cpu package") from error
    try:
        whole = faiss.read_index(str(path))
        mapped = hasattr(whole, "id_map")
        index = faiss.downcast_index(whole.index) if mapped else whole
        if index.metric_type not in (faiss.METRIC_INNER_PRODUCT, faiss.METRIC_L2):
            raise InputError(f"{path} ranks by FAISS metric {index.metric_type}; certificates assume cosine search")
        vectors = index.reconstruct_n(0, index.ntotal)
    except (RuntimeError, MemoryError) as error:
        remedy = "export its vectors as .npy"
        raise InputError(
            f"{path}: not a FAISS index that gives its vectors back ({str(error)[-150:]}); {remedy}"
        ) from error
    exact = isinstance(index, faiss.IndexFlat)
    lossy = not (exact or isinstance(index, faiss.IndexIVFFlat | faiss.IndexHNSWFlat | faiss.IndexNSGFlat))
    if not len(vectors):
        raise InputError(f"{path}: the index is empty")
    if not (abs(np.linalg.norm(vectors, axis=1).mean() - 1) < 0.25 if lossy else _all_unit(vectors)):
        metric = "ℓ2 distance" if index.metric_type == faiss.METRIC_L2 else "inner product"
        raise InputError(
            f"{path} ranks vectors that are not of unit length by {metric}; certificates assume cosine search"
        )

    def search(query: NDArray[np.float32], count: int) -> Rows:
        assert whole is not None  # it owns the memory of `index`, so the closure must keep it
        return index.search(query[None] / np.linalg.norm(query), count)[1][0]

    labels = [str(label) for label in faiss.vector_to_array(whole.id_map)] if mapped else None
    return Index(vectors, labels, None if exact else search, lossy)


def read_ids(path: Path, expected: int | None = None) -> list[str]:
    """One id a line, a JSON list, or a .npy array."""
    if path.suffix.lower() in (".json", ".npy"):
        try:
            values = read_json(path) if path.suffix.lower() == ".json" else np.load(path, allow_pickle=False).tolist()
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{path}: cannot be read ({error})") from error
        if not isinstance(values, list) or not all(isinstance(value, str | int) for value in values):
            raise InputError(f"{path}: should be a list of ids")
        ids = [str(value) for value in values]
    else:
        lines = decode(path, read_bytes(path), None, []).splitlines()
        ids = [name for line in lines if (name := line.strip().strip('"'))]
        if ids and ids[0].lower() in _ID_HEADINGS and len(ids) != expected:
            del ids[0]
    if not ids or (expected is not None and len(ids) != expected):
        raise InputError(f"{path} has {len(ids)} ids" + (f", but the index has {expected} vectors" if expected else ""))
    name, count = Counter(ids).most_common(1)[0]
    if count > 1:
        raise InputError(f'{path}: the id "{name}" is there {count} times')
    return ids
