"""FashionIQ (Wu et al., 2021). A query has two captions, and searches its category's split, reference included."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cig_core.data.benchmarks import base
from cig_core.data.benchmarks.base import Benchmark, Entry, Rankings, as_captions, as_name, as_names
from cig_core.data.pictures import Picture

CATEGORIES = ("dress", "shirt", "toptee")


def entry_of(row: dict[str, Any], file: Path, number: int) -> Entry:
    category = next((name for name in CATEGORIES if name in file.name), "all")
    return Entry(
        f"{category}/{number}",
        as_name(row["candidate"]),
        as_captions(row["captions"]),
        (as_name(row["target"]),) if "target" in row else (),
        group=category,
        source=row,
    )


def read_split(root: Path, split: str, categories: Sequence[str]) -> tuple[list[Entry], dict[str, Picture]]:
    entries: list[Entry] = []
    pictures = {}
    for category in categories:
        listing = root / "image_splits" / f"split.{category}.{split}.json"
        with base.published_json(listing, "FashionIQ's image split") as listed:
            names = list(dict.fromkeys(as_names(listed)))
            for name in names:
                files = (root / "images" / (name + end) for end in (".jpg", ".png"))
                pictures[name] = Picture(base.first_existing(*files))
        captions = root / "captions" / f"cap.{category}.{split}.json"
        entries += [replace(entry, scopes={"gallery": names}) for entry in FASHIONIQ.read_entries(captions)]
    return entries, pictures


def score(entries: Sequence[Entry], rankings: Rankings) -> dict[str, float]:
    return base.by_category(entries, rankings["gallery"], (10, 50))


def read_submission(content: Any, entries: Sequence[Entry]) -> Rankings:
    if [as_name(row["candidate"]) for row in content] != [entry.reference for entry in entries]:
        raise ValueError("its rows are not those of the annotations, in their order")
    return {"gallery": {entry.id: row["ranking"] for entry, row in zip(entries, content, strict=True)}}


def submissions(entries: Sequence[Entry], rankings: Rankings, split: str) -> dict[str, Any]:
    return {
        f"{group}.{split}.pred.json": [
            entry.source | {"ranking": rankings["gallery"][entry.id]} for entry in entries if entry.group == group
        ]
        for group in dict.fromkeys(entry.group for entry in entries)
    }


FASHIONIQ = Benchmark("FashionIQ", entry_of, read_split, score, read_submission, submissions, True, CATEGORIES)
