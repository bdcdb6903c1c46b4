"""GeneCIS (Vaze et al., 2023). Each query has a small gallery of its own, of whole images or of crops."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cig_core.data.benchmarks import base
from cig_core.data.benchmarks.base import Benchmark, Entry, Rankings, as_captions, as_name
from cig_core.data.pictures import Picture
from cig_core.errors import InputError

TASKS = ("focus_attribute", "change_attribute", "focus_object", "change_object")
_DILATION = 0.7


def _name(image: dict[str, Any]) -> str:
    if "val_image_id" in image:
        return str(int(as_name(image["val_image_id"])))
    return f"{as_name(image['image_id'])}@{','.join(format(float(value), 'g') for value in image['instance_bbox'])}"


def _named(row: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The target, then the distractors. An image that is listed twice stays twice, so a repeated target ties."""
    images: dict[str, dict[str, Any]] = {}
    for image in (row["target"], *row["gallery"]):
        name = _name(image)
        while name in images:
            name += "+"
        images[name] = image
    return images


def entry_of(row: dict[str, Any], file: Path, number: int) -> Entry:
    return Entry(
        f"{file.stem}/{number}",
        _name(row["reference"]),
        as_captions([row["condition"]]),
        (_name(row["target"]),),
        {"gallery": list(_named(row))},
        file.stem,
        source=row,
    )


def read_split(root: Path, split: str, tasks: Sequence[str]) -> tuple[list[Entry], dict[str, Picture]]:
    if split not in ("val", "test"):
        raise InputError(f'GeneCIS has one split, and no "{split}"')
    coco = base.first_existing(root / "val2017", root / "coco" / "val2017")
    genome = [root / name for name in ("VG_100K", "VG_100K_2", "VG_100K_all")]

    def picture(image: dict[str, Any]) -> Picture:
        if "val_image_id" in image:
            return Picture(coco / f"{int(image['val_image_id']):012}.jpg")
        x, y, w, h = map(float, image["instance_bbox"])  # as published, the box grows only to the left and upwards
        box = (max(0.0, x - _DILATION * w), max(0.0, y - _DILATION * h), (1 + _DILATION) * w, (1 + _DILATION) * h)
        return Picture(base.first_existing(*(folder / f"{as_name(image['image_id'])}.jpg" for folder in genome)), box)

    files = [base.first_existing(root / "genecis" / f"{task}.json", root / f"{task}.json") for task in tasks]
    entries = [entry for file in files for entry in GENECIS.read_entries(file)]
    images: dict[str, dict[str, Any]] = {}
    for entry in entries:
        images |= {entry.reference: entry.source["reference"], **_named(entry.source)}
    return entries, {name: picture(image) for name, image in images.items()}


def score(entries: Sequence[Entry], rankings: Rankings) -> dict[str, float]:
    return base.by_category(entries, rankings["gallery"], (1, 2, 3))


def read_submission(content: Any, _: Sequence[Entry]) -> Rankings:
    return {"gallery": dict(content)}


def submissions(entries: Sequence[Entry], rankings: Rankings, _: str) -> dict[str, Any]:
    """GeneCIS has no server, so this form is ours."""
    return {
        f"genecis-{task}.json": {entry.id: rankings["gallery"][entry.id] for entry in entries if entry.group == task}
        for task in dict.fromkeys(entry.group for entry in entries)
    }


GENECIS = Benchmark("GeneCIS", entry_of, read_split, score, read_submission, submissions, True, TASKS)
