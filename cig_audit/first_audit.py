"""Plans `cig-audit try`: queries made from the user's pictures, a student, and the audit.toml that uses both."""

import io
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from cig_audit.pipeline.inputs import GallerySource, unreadable
from cig_audit.settings.commands import harden_settings
from cig_audit.settings.plans import Plan
from cig_audit.settings.reading import combine
from cig_audit.settings.run import Settings
from cig_audit.store import STORE, write_whole
from cig_core.data.gallery import scan
from cig_core.errors import InputError, refuse

CONFIG, STUDENT = "audit.toml", "student"
CROPS_ARE_EASY = "Each query is a crop of a picture that the student has learned from, so real uploads will be harder."

_MOST_QUERIES = 60
_FEWEST_PICTURES = 8
_FEWEST_FOR_TOP_FIVE = 50  # below it, a guess would be right too often
_SETTINGS = """\
# Made by `cig-audit try`. Change it, and go on with `cig-audit run audit.toml`; `run --help` lists every key.
model = {model}
gallery = {gallery}
out = "next"  # each changed audit needs a folder of its own

# {crops_are_easy}
# Name a folder of those, or a CSV file with the columns reference, text and target. For texts, the composer is "sum".
queries = "{queries}"
composer = "image"
k = {k}

# For your own uploads, train another: cig-audit harden audit.toml --student mlp --images UPLOADS --out student-2
hardened = "{student}"

# A quick attack on a sample. Without the last four lines it is slower and stronger.
threat = "upload"
attack-queries = 8
attack-weakest = 0
attack-upload-steps = 4
attack-steps = 10
"""
QUERIES = "queries.jsonl"

_FOLDER = "queries"
_KEPT = (0.85, 0.95)  # of each side
_LONGEST_SIDE = 320  # an attack on an upload works on every one of its pixels
_QUALITY = 90


def first_audit(pictures: Path, out: Path, model: str) -> Plan:
    """Writes the queries and the settings into `out`. It loads no model, and changes no file that is there already."""
    source = GallerySource(scan(pictures))
    if out.resolve().is_relative_to(pictures.resolve()):
        raise InputError(f"{out} lies in {pictures}, so its files would join your pictures; give an --out outside it")
    refuse(unreadable(source.gallery.pictures or ()))
    if (distinct := len(set(source.files))) < _FEWEST_PICTURES:
        raise InputError(f"{pictures} holds {distinct} different picture(s); it takes {_FEWEST_PICTURES} or more")
    settings = _SETTINGS.format(
        model=_toml_text(model),
        gallery=_toml_text(str(pictures.resolve())),
        crops_are_easy=CROPS_ARE_EASY,
        queries=QUERIES,
        k=5 if distinct >= _FEWEST_FOR_TOP_FIVE else 1,
        student=STUDENT,
    )
    _write_new(out, {CONFIG: settings.encode()} | cropped_queries(source, _MOST_QUERIES))
    config = out / CONFIG
    hardening = harden_settings(config, {"student": "mlp", "out": out / STUDENT})
    audit = combine(Settings, config, {"out": out})
    return Plan([audit], out, hardening, config, flags=("out",), notices=(CROPS_ARE_EASY,))


def _toml_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _write_new(out: Path, files: Mapping[str, bytes]) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; --out needs a folder")
    others = [name for name, data in files.items() if (out / name).exists() and (out / name).read_bytes() != data]
    if not (out / CONFIG).exists():
        others += [name for name in (STORE, STUDENT, "report.html") if (out / name).exists()]
    if others:
        raise InputError(
            f"{out / others[0]} was changed, or is of another audit. Choose another --out, or go on from that folder "
            "with `cig-audit run`"
        )
    for name, data in files.items():
        write_whole(out / name, data)


def cropped_queries(source: GallerySource, most: int) -> dict[str, bytes]:
    """The queries file and its pictures, by their paths. The same gallery gives the same files."""
    gallery, rng = source.gallery, np.random.default_rng(0)
    assert gallery.pictures is not None
    copies = defaultdict(list)
    for row, content in enumerate(source.files):
        copies[content].append(row)
    distinct = list(copies.values())
    files, lines = {}, []
    for number, place in enumerate(sorted(rng.permutation(len(distinct))[:most]), 1):
        rows, name = distinct[place], f"{_FOLDER}/crop-{number:03}.jpg"
        files[name] = _as_jpeg(_cropped(gallery.pictures[rows[0]].load(), rng))
        query = {"id": f"crop-{number:03}", "reference": name, "target": [gallery.ids[row] for row in rows]}
        lines.append(json.dumps(query, ensure_ascii=False) + "\n")
    return files | {QUERIES: "".join(lines).encode()}


def _cropped(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    kept = rng.uniform(*_KEPT)
    width, height = (max(1, round(kept * side)) for side in picture.size)
    left, top = int(rng.integers(picture.width - width + 1)), int(rng.integers(picture.height - height + 1))
    crop = picture.crop((left, top, left + width, top + height))
    crop.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return crop


def _as_jpeg(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=_QUALITY)
    return file.getvalue()
