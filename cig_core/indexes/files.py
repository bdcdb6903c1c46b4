"""Joins a user's files of vectors and of ids into one index, so that no id can land on another's vector."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from cig_core.errors import InputError, refusing, some_of
from cig_core.indexes import Index, SearchIndex, TableChoice, VectorFile, all_unit
from cig_core.indexes.ids import IdList, check_distinct, is_parquet, opened_parquet, read_ids

_NOT_UNIT = "The vectors in {} are not of unit length. The audit is of a search that ranks them by cosine."


def read_index(
    paths: Sequence[Path],
    id_paths: Sequence[Path] = (),
    parameters: Mapping[str, str] | None = None,
    choice: TableChoice = TableChoice(),  # noqa: B008 (it is frozen)
) -> Index:
    """Several `paths` are the shards of one gallery. `id_paths` has a file for each, or is one list for them all."""
    before = _file_states([*paths, *id_paths])
    vector_paths, beside = [], []
    for path in paths:
        found, found_ids = _vector_and_id_files(path)
        vector_paths += found
        beside += found_ids
    if (choice.id_column or choice.vector_column) and not any(map(is_parquet, [*vector_paths, *beside, *id_paths])):
        raise InputError("--index-id-column and --index-vector-column name the columns of parquet or of a database")
    files = [_read_vectors(path, choice.vector_column) for path in vector_paths]
    for file in files:
        if (width := file.vectors.shape[1]) != (first := files[0].vectors.shape[1]):
            raise InputError(f"{file.path} has dimension {width}, but {files[0].path} has {first}")
    lists = [read_ids(path, choice.id_column) for path in id_paths or beside]
    parts = [_named(file, ids) for file, ids in zip(files, _one_for_each(files, lists), strict=True)]
    ids = [name for part in parts for name in part.ids]
    check_distinct(ids, some_of([each.source for each in lists] or [str(path) for path in vector_paths]))
    shards = [range(*ends) for ends in pairwise(accumulate((len(file.vectors) for file in files), initial=0))]

    def read_if_changed() -> Index | None:
        if (state := _file_states([*paths, *id_paths])) == before:
            return None
        index = read_index(paths, id_paths, parameters, choice)
        if _file_states([*paths, *id_paths]) != state:
            raise InputError("its files are still being written")
        return index

    return Index(
        ids,
        files[0].vectors if len(files) == 1 else np.concatenate([file.vectors for file in files]),
        _searcher(files, shards, parameters or {}),
        lossy=any(file.lossy for file in files),
        notices=tuple(_NOT_UNIT.format(file.path.name) for file in files if not (file.lossy or all_unit(file.vectors))),
        shards=tuple(shards),
        unconfirmed=tuple(rows[i] for rows, part in zip(shards, parts, strict=True) for i in part.unconfirmed),
        read_if_changed=read_if_changed,
    )


def _file_states(paths: Sequence[Path]) -> list[tuple[object, ...]]:
    """Changes whenever a file does, or a file in a folder. FAISS may keep its vectors beside a file, as .ivfdata."""
    states: list[tuple[object, ...]] = []
    for path in paths:
        files = [*path.rglob("*"), *path.glob("*/*")] if path.is_dir() else [path, *path.parent.glob("*.ivfdata")]
        for file in sorted(files):
            with suppress(OSError):
                found = file.stat()
                states.append((file, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
    return states


def read_id_files(paths: Sequence[Path]) -> list[str]:
    """The ids of a gallery that comes without its vectors."""
    ids = [name for path in paths for name in read_ids(path).without_heading(None)]
    check_distinct(ids, some_of([str(path) for path in paths]))
    return ids


def _vector_and_id_files(path: Path) -> tuple[list[Path], list[Path]]:
    if is_parquet(path) and not (path / "img_emb").is_dir():
        return [path], [path]
    return _clip_retrieval_files(path) if path.is_dir() else ([path], [])


def _clip_retrieval_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """`clip-retrieval inference` writes img_emb/img_emb_N.npy, and the ids of each in metadata/metadata_N.parquet."""
    vectors, ids = _numbered(folder / "img_emb", ".npy"), _numbered(folder / "metadata", ".parquet")
    if not vectors:
        raise InputError(
            f"{folder}: is a folder, but has neither parquet files nor clip-retrieval's img_emb/img_emb_0.npy; "
            "give each file of vectors as --index"
        )
    for number in range(min(vectors.keys() | ids.keys()), max(vectors.keys() | ids.keys()) + 1):
        if number not in vectors:
            raise InputError(f"{folder}: img_emb lacks shard {number}, so a part of the gallery is missing")
        if ids and number not in ids:
            raise InputError(f"{folder}: metadata lacks shard {number}, which has the ids of {vectors[number].name}")
    return [vectors[number] for number in sorted(vectors)], [ids[number] for number in sorted(ids)]


def _numbered(folder: Path, suffix: str) -> dict[int, Path]:
    found: dict[int, Path] = {}
    for path in sorted(folder.glob(f"[!.]*{suffix}")):
        number = re.fullmatch(rf"{folder.name}_([0-9]+)", path.stem)
        if number is None or found.setdefault(int(number[1]), path) != path:
            raise InputError(f"{path}: is not named {folder.name}_N{suffix} with an N of its own; rename or remove it")
    return found


def _read_vectors(path: Path, parquet_column: str | None) -> VectorFile:
    if not path.exists():
        raise InputError(f"{path}: no such file")
    if is_parquet(path):
        vectors = _from_parquet(path, parquet_column)
    elif (suffix := path.suffix.lower()) in (".npy", ".safetensors"):
        with refusing(f"{path}: should hold one (items, d) array of floats"):
            vectors = np.load(path, allow_pickle=False) if suffix == ".npy" else _from_safetensors(path)
            if vectors.ndim != 2 or not vectors.size or vectors.dtype.kind != "f":
                raise ValueError(f"it holds {vectors.dtype} of shape {vectors.shape}")
    elif find_spec("faiss") is None:
        raise InputError(f"{path} is not .npy, .safetensors or .parquet; a FAISS index needs the faiss-cpu package")
    else:
        from cig_core.indexes.faiss_files import read_faiss

        return read_faiss(path)
    return VectorFile(np.ascontiguousarray(vectors, np.float32), np.arange(len(vectors)), path)


def _from_parquet(path: Path, column: str | None) -> Any:
    with opened_parquet(path, column) as table:
        found = [column] if column else [each.name for each in table.schema if _holds_floats(each.type)]
        if len(found) != 1:
            listed = some_of(found or table.schema.names, 20)
            raise InputError(
                f"{path}: has {len(found)} columns of vectors; give --index-vector-column, one of {listed}"
            )
        cells = table.read(found).column(0).to_numpy()
    if not len(cells):
        raise InputError(f"{path}: has no rows")
    vectors: list[Any] = []
    for number, cell in enumerate(cells, 1):
        with refusing(f'{path}, row {number}: "{found[0]}" holds no vector'):
            vector = np.asarray(json.loads(cell) if isinstance(cell, str) else cell, np.float32)
            if vector.ndim != 1 or not vector.size or not np.isfinite(vector).all():
                raise ValueError(f"it is {str(cell)[:40]}; export only the rows that have one")
        if vectors and len(vector) != len(vectors[0]):
            raise InputError(f"{path}, row {number}: has dimension {len(vector)}, but row 1 has {len(vectors[0])}")
        vectors.append(vector)
    return vectors


def _holds_floats(column_type: Any) -> bool:
    """Whether it is one of Arrow's kinds of list, of floats."""
    return str(getattr(column_type, "value_type", "")) in ("halffloat", "float", "double")


def _from_safetensors(path: Path) -> Any:
    from safetensors.torch import load_file

    tables = {name: each for name, each in load_file(path).items() if each.ndim == 2 and each.is_floating_point()}
    if len(tables) != 1:
        raise ValueError(f"it has {len(tables)} such tensors ({some_of(list(tables))})")
    return tables.popitem()[1].float().numpy()


def _one_for_each(files: Sequence[VectorFile], lists: Sequence[IdList]) -> Sequence[IdList | None]:
    if not lists:
        return [None] * len(files)
    if len(lists) == len(files):
        return lists
    if (len(files) > 1 and len(lists) > 1) or any(each.labels for each in lists):
        raise InputError(f"there are {len(files)} files of vectors and {len(lists)} of ids; give one --ids for each")
    source, sizes = some_of([each.source for each in lists]), [len(file.vectors) for file in files]
    names = [name for each in lists for name in each.without_heading(sum(sizes))]
    if len(files) == 1:
        return [IdList(source, names)]
    if any(file.has_own_labels for file in files) and max(file.labels.max() for file in files) < len(names):
        return [IdList(source, names, labels=list(range(len(names))))] * len(files)
    if len(names) != sum(sizes) or any(file.has_own_labels for file in files):
        raise InputError(f"{source} has {len(names)} ids for {sum(sizes)} vectors; give one --ids for each --index")
    return [IdList(source, names[start:end]) for start, end in pairwise(accumulate(sizes, initial=0))]


def _named(file: VectorFile, ids: IdList | None) -> Index:
    """A list of ids is in the order of the vectors, or is looked up by label. Where that is open, images must tell."""
    labels = file.labels.tolist()
    if ids is None:
        if not file.has_own_labels:
            raise InputError("--index needs --ids, the id of each row")
        return Index([str(label) for label in labels], file.vectors)
    if ids.labels is not None:
        by_label = dict(zip(ids.labels, ids.names, strict=True))
        if unnamed := [label for label in labels if label not in by_label]:
            raise InputError(f"{ids.source} has no id for the label {unnamed[0]} of {file.path}")
        return Index([by_label[label] for label in labels], file.vectors)
    names = ids.without_heading(len(labels))
    if not file.has_own_labels and len(names) == len(labels):
        return Index(names, file.vectors)
    if file.has_own_labels:
        own = [str(label) for label in labels]
        if names == own or (set(names) >= set(own) and max(labels) >= len(names)):
            return Index(own, file.vectors)
        if len(labels) <= max(labels) < len(names):  # the gaps in its labels show that some were removed
            return Index([names[label] for label in labels], file.vectors)
        if len(names) == len(labels):
            order_is_known = file.in_order_added and max(labels) >= len(names)
            out_of_place = tuple(row for row, label in enumerate(labels) if row != label)
            return Index(names, file.vectors, unconfirmed=() if order_is_known else out_of_place)
    raise InputError(f"{ids.source} has {len(names)} ids, but the index has {len(labels)} vectors ({file.path.name})")


def _searcher(files: list[VectorFile], shards: list[range], parameters: Mapping[str, str]) -> SearchIndex | None:
    if all(file.exact for file in files):
        if parameters:
            raise InputError(f'this index is searched exactly, and has no search parameter "{next(iter(parameters))}"')
        return None
    from cig_core.indexes.faiss_files import FaissSearch, Shard

    return FaissSearch([Shard(file, rows.start) for file, rows in zip(files, shards, strict=True)], parameters)
