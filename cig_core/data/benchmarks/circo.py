"""CIRCO (Baldrati et al., 2023). A query has several targets, and its reference stays in the gallery."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cig_core.data.benchmarks import base
from cig_core.data.benchmarks.base import Benchmark, Entry, Rankings, as_captions, as_name, as_names
from cig_core.data.pictures import Picture

_KS = (5, 10, 25, 50)


def entry_of(row: dict[str, Any], file: Path, number: int) -> Entry:
    targets = (as_name(row["target_img_id"]), *as_names(row["gt_img_ids"])) if "gt_img_ids" in row else ()
    return Entry(
        as_name(row["id"]),
        as_name(row["reference_img_id"]),
        as_captions([row["relative_caption"]]),
        tuple(dict.fromkeys(targets)),
        aspects=as_names(row.get("semantic_aspects", [])),
    )


def read_split(root: Path, split: str, _: Sequence[str]) -> tuple[list[Entry], dict[str, Picture]]:
    entries = CIRCO.read_entries(root / "annotations" / f"{split}.json")
    coco = root / "COCO2017_unlabeled"
    listing = coco / "annotations" / "image_info_unlabeled2017.json"
    with base.published_json(listing, "COCO's image list") as content:
        images = content["images"]
        return entries, {as_name(image["id"]): Picture(coco / "unlabeled2017" / image["file_name"]) for image in images}


def score(entries: Sequence[Entry], rankings: Rankings) -> dict[str, float]:
    ranked = rankings["gallery"]
    scores = {f"mAP@{k}": base.mean_average_precision(entries, ranked, k) for k in _KS}
    scores |= base.recalls(entries, ranked, _KS)
    for aspect in sorted({aspect for entry in entries for aspect in entry.aspects}):
        with_aspect = [entry for entry in entries if aspect in entry.aspects]
        scores[f"{aspect}/mAP@10"] = base.mean_average_precision(with_aspect, ranked, 10)
    return scores


def read_submission(content: Any, _: Sequence[Entry]) -> Rankings:
    return {"gallery": {key: [str(int(name)) for name in as_names(names)] for key, names in content.items()}}


def submissions(entries: Sequence[Entry], rankings: Rankings, split: str) -> dict[str, Any]:
    return {
        f"circo-{split}.json": {e.id: [int(name) for name in rankings["gallery"][e.id][: max(_KS)]] for e in entries}
    }


CIRCO = Benchmark("CIRCO", entry_of, read_split, score, read_submission, submissions, keeps_reference=True)
