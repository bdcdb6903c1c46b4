"""A benchmark's annotations in one common form, and the step from that form to a task."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from cig_core.data.gallery import Gallery
from cig_core.data.pictures import Picture
from cig_core.data.queries import Query, Rows, Task
from cig_core.data.tables import as_text, read_json
from cig_core.data.text import normalised
from cig_core.errors import InputError, refuse, some_of

Ranked = Mapping[str, Sequence[str]]  # query id -> names, best first
Rankings = Mapping[str, Ranked]  # by scope


@dataclass(frozen=True)
class Entry:
    """One annotated query, with images named as the benchmark names them."""

    id: str
    reference: str
    texts: tuple[str, ...]
    targets: tuple[str, ...]  # the main one first; none in a test split
    scopes: Mapping[str, Sequence[str] | None] = field(default_factory=lambda: {"gallery": None})
    group: str = ""
    aspects: tuple[str, ...] = ()
    source: Any = None  # the row as published


@dataclass(frozen=True)
class Benchmark:
    name: str
    entry: Callable[[Any, Path, int], Entry]  # from a row of annotations, its file, and its place there
    read_split: Callable[[Path, str, Sequence[str]], tuple[list[Entry], dict[str, Picture]]]  # root, split, categories
    score: Callable[[Sequence[Entry], Rankings], dict[str, float]]
    read_submission: Callable[[Any, Sequence[Entry]], Rankings]
    submissions: Callable[[Sequence[Entry], Rankings, str], dict[str, Any]]  # file name -> JSON, for a split
    keeps_reference: bool
    categories: tuple[str, ...] = ()

    def read_entries(self, path: Path) -> list[Entry]:
        """Rankings are kept by id, so a second query of the same id would be scored by the other's."""
        with published_json(path, f"{self.name}'s annotations") as rows:
            entries = [self.entry(row, path, number) for number, row in enumerate(rows)]
            for name, count in Counter(entry.id for entry in entries).items():
                if count > 1:
                    raise ValueError(f"{count} queries have the id {name}")
        return entries


@contextmanager
def published_json(path: Path, what: str) -> Iterator[Any]:
    """The file's JSON. The errors of reading JSON of another shape become one that names the file."""
    try:
        yield read_json(path)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        cause = f"it lacks the field {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: not {what} in the published form ({cause})") from error


def as_name(value: Any) -> str:
    """Of an image or a query. A number that a data frame has turned into 12.0 is still 12."""
    is_whole = type(value) is float and value.is_integer()
    return as_text(value if is_whole else _typed(value, "an id", str, int))


def as_names(values: Any) -> tuple[str, ...]:
    return tuple(as_name(value) for value in _typed(values, "a list", list))  # a text would be taken letter by letter


def as_captions(values: Any) -> tuple[str, ...]:
    return tuple(normalised(_typed(value, "a caption", str)) for value in _typed(values, "a list", list))


def _typed(value: Any, wanted: str, *types: type) -> Any:
    if type(value) not in types:
        raise ValueError(f"{str(value)[:40]} stands where {wanted} should")
    return value


def first_existing(*paths: Path) -> Path:
    """The first path that exists, or else the first, so that the error names the usual place."""
    return next((path for path in paths if path.exists()), paths[0])


def to_task(
    entries: list[Entry], pictures: dict[str, Picture], keeps_reference: bool, skip_missing: bool, background: str
) -> Task:
    pictures = {name: replace(picture, background=background) for name, picture in pictures.items()}
    named = {name for entry in entries for name in (entry.reference, *entry.targets)}
    named.update(name for names in _distinct_scopes(entries).values() for name in names)
    missing = {name: f'"{name}" is in the annotations but not in the split' for name in sorted(named - set(pictures))}
    missing |= {
        name: problem for name, picture in pictures.items() if (problem := picture.problem(decode=skip_missing))
    }
    if missing and not skip_missing:
        remedy = "--skip-missing leaves them out, which changes the benchmark"
        refuse([f"{len(missing)} images are missing or unreadable; {remedy}", *missing.values()])
    ids = [name for name in pictures if name not in missing]
    gallery = Gallery(ids, [pictures[name] for name in ids], background)
    rows = gallery.rows
    shared: dict[int, Rows] = {
        key: np.array([rows[name] for name in names if name in rows], dtype=np.intp)
        for key, names in _distinct_scopes(entries).items()
    }
    queries = [
        Query(
            entry.id,
            pictures[entry.reference],
            entry.reference,
            entry.texts,
            tuple(rows[name] for name in entry.targets),
            () if keeps_reference else (rows[entry.reference],),
            rows[entry.reference],
            {scope: None if names is None else shared[id(names)] for scope, names in entry.scopes.items()},
            entry.group,
        )
        for entry in entries
        if missing.keys().isdisjoint((entry.reference, *entry.targets))
    ]
    if not queries:
        raise InputError("no query has all its images; check --data-root")
    notices = []
    if missing:
        notices.append(
            f"Skipped {len(missing)} missing images and {len(entries) - len(queries)} queries, so the figures "
            f"are not the benchmark's: {some_of(list(missing), 50)}."
        )
    if not any(query.targets for query in queries):
        notices.append("This split has no targets.")
    return Task(gallery, queries, keeps_reference, notices=tuple(notices))


def _distinct_scopes(entries: Sequence[Entry]) -> dict[int, Sequence[str]]:
    """By identity, since thousands of queries share one list of thousands of names."""
    return {id(names): names for entry in entries for names in entry.scopes.values() if names is not None}


def recalls(entries: Sequence[Entry], ranked: Ranked, ks: Iterable[int], name: str = "Recall") -> dict[str, float]:
    """The share of queries whose main target is in the top K."""
    return {f"{name}@{k}": fmean(entry.targets[0] in ranked[entry.id][:k] for entry in entries) for k in ks}


def mean_average_precision(entries: Sequence[Entry], ranked: Ranked, k: int) -> float:
    def average_precision(entry: Entry) -> float:
        places = [place for place, name in enumerate(ranked[entry.id][:k], 1) if name in entry.targets]
        return sum(hits / place for hits, place in enumerate(places, 1)) / min(k, len(entry.targets))

    return fmean(map(average_precision, entries))


def by_category(entries: Sequence[Entry], ranked: Ranked, ks: Sequence[int]) -> dict[str, float]:
    """Recall in each category, and the categories' unweighted mean."""
    groups = dict.fromkeys(entry.group for entry in entries)
    each = {group: recalls([entry for entry in entries if entry.group == group], ranked, ks) for group in groups}
    mean = {f"Recall@{k}": fmean(scores[f"Recall@{k}"] for scores in each.values()) for k in ks}
    return mean | {f"{group}/{name}": value for group, scores in each.items() for name, value in scores.items()}
