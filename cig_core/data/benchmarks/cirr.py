"""CIRR (Liu et al., 2021). The reference is removed, and each query is also ranked within its set of six."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cig_core.data.benchmarks import base
from cig_core.data.benchmarks.base import Benchmark, Entry, Rankings, as_captions, as_name, as_names
from cig_core.data.pictures import Picture

_METRICS = {"gallery": ("recall", (1, 5, 10, 50)), "subset": ("recall_subset", (1, 2, 3))}


def entry_of(row: dict[str, Any], file: Path, number: int) -> Entry:
    return Entry(
        as_name(row["pairid"]),
        as_name(row["reference"]),
        as_captions([row["caption"]]),
        (as_name(row["target_hard"]),) if "target_hard" in row else (),
        {"gallery": None, "subset": as_names(row["img_set"]["members"])},
    )


def read_split(root: Path, split: str, _: Sequence[str]) -> tuple[list[Entry], dict[str, Picture]]:
    split = "test1" if split == "test" else split
    home = root if (root / "captions").is_dir() else root / "cirr"
    entries = CIRR.read_entries(home / "captions" / f"cap.rc2.{split}.json")
    listing = home / "image_splits" / f"split.rc2.{split}.json"
    with base.published_json(listing, "CIRR's image split") as paths:
        top = Path(next(iter(paths.values()))).parts[0]
        images = base.first_existing(home / "img_raw" / top, root / top, home.parent / top).parent
        return entries, {name: Picture(images / path) for name, path in paths.items()}


def score(entries: Sequence[Entry], rankings: Rankings) -> dict[str, float]:
    scores: dict[str, float] = {}
    for scope, ranked in rankings.items():
        metric, ks = _METRICS[scope]
        without = {entry.id: [name for name in ranked[entry.id] if name != entry.reference] for entry in entries}
        scores |= base.recalls(entries, without, ks, metric.capitalize())
    return scores


def read_submission(content: Any, _: Sequence[Entry]) -> Rankings:
    scopes = {metric: scope for scope, (metric, _) in _METRICS.items()}
    if content["metric"] not in scopes:
        raise ValueError(f"its metric is {content['metric']!r}, and should be {' or '.join(scopes)}")
    return {
        scopes[content["metric"]]: {key: names for key, names in content.items() if key not in ("version", "metric")}
    }


def submissions(entries: Sequence[Entry], rankings: Rankings, split: str) -> dict[str, Any]:
    return {
        f"cirr-{split}-{metric}.json": {"version": "rc2", "metric": metric}
        | {entry.id: rankings[scope][entry.id][: max(ks)] for entry in entries}
        for scope, (metric, ks) in _METRICS.items()
    }


CIRR = Benchmark("CIRR", entry_of, read_split, score, read_submission, submissions, keeps_reference=False)
