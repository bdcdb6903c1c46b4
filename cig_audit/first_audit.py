"""Plans `cig-audit try`: some of the user's pictures play new uploads, and the others are the gallery."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import tomli_w
from PIL import Image

from cig_audit.settings.commands import harden_settings
from cig_audit.settings.plans import Plan
from cig_audit.settings.reading import combine
from cig_audit.settings.run import Settings
from cig_audit.store import STORE, write_whole
from cig_core.data.gallery import Gallery, require_outside, scan
from cig_core.data.pictures import encoded, unreadable
from cig_core.errors import InputError, refuse
from cig_core.students import Thumbnails, thumbnail

CONFIG, STUDENT = "audit.toml", "student"
NEW_UPLOADS = (
    "The queries were taken out of the gallery, and the student never saw them, so they stand for new uploads."
)

_MOST_QUERIES = 60  # and as many again to tune on
_PICTURES_FOR_A_QUERY = 5
_FEWEST_PICTURES, _FEWEST_ITEMS = 8, 6
_FEWEST_FOR_TOP_FIVE = 40  # items. Below it, a guess would be right too often
_LONGEST_SIDE = 320  # an attack on an upload works on every one of its pixels
_SETTINGS = """\
# Made by `cig-audit try`. Change it, and go on with `cig-audit run audit.toml`.
{inputs}
out = "next"  # each changed audit needs a folder of its own

# The pictures in queries/ play new uploads, so gallery.json leaves them out of the gallery. To search all your
# pictures, delete `ids`, and name a folder of real uploads, or a CSV file with the columns reference, text and target.
# For texts, the composer is "sum".
ids = "gallery.json"
queries = "queries"
composer = "image"
k = {k}

# The student guards the places that are not kept. To train one on your uploads:
#   cig-audit harden audit.toml --images UPLOADS --out student-2
hardened = "student"
keep = {keep}

# What you run today is the plain retriever, so that is judged, and attacked. Without the last five lines, the attack
# is slower and stronger, and goes for the defended retriever too.
deployed = "plain"
threat = "upload"
attack-retriever = "plain"
attack-queries = 30
attack-weakest = 0
attack-upload-steps = 2
attack-steps = 5
"""


def first_audit(pictures: Path, out: Path, model: str) -> Plan:
    """Writes the queries and the settings into `out`. It loads no model, and changes no file that is there already."""
    folder = scan(pictures)
    require_outside(out / "queries", pictures)
    refuse(unreadable(folder.pictures))
    uploads, items = _divided(folder)
    if len(uploads) + len(items) < _FEWEST_PICTURES or len(items) < _FEWEST_ITEMS:
        count = len(uploads) + len(items)
        raise InputError(f"{pictures} holds {count} different picture(s); it takes {_FEWEST_PICTURES} or more")
    k = 5 if len(items) >= _FEWEST_FOR_TOP_FIVE else 1
    keep = min(1, k - 1)  # the first result, if that leaves a place to guard
    inputs = tomli_w.dumps({"model": model, "gallery": os.path.abspath(pictures)}).strip()
    settings = _SETTINGS.format(inputs=inputs, k=k, keep=keep)
    files = {
        CONFIG: settings.encode(),
        "gallery.json": _json_lines([[folder.ids[row] for row in sorted(items)]]),
        "tuning.jsonl": _json_lines({"reference": folder.ids[row]} for row in items[: len(uploads)]),
    }
    for number, row in enumerate(sorted(uploads), 1):
        files[f"queries/upload-{number:03}.png"] = _as_upload(folder.pictures[row].load())
    _write_new(out, files)
    config = out / CONFIG
    hardening = harden_settings(config, {"out": out / STUDENT, "tuning": out / "tuning.jsonl", "k": (k - keep,)})
    audit = combine(Settings, config, {"out": out})
    return Plan([audit], out, hardening, config, flags=("out",), notices=(NEW_UPLOADS,))


def _divided(folder: Gallery) -> tuple[list[int], list[int]]:
    """The rows of the uploads and of the gallery's items, each in an order that is random but always the same.

    Equal pixels are one picture, and a resized or recompressed copy of an upload is neither.
    """
    thumbnails = {row: thumbnail(folder.pictures[row].load()) for row, *_ in folder.copies()}
    rows = np.random.default_rng(0).permutation(list(thumbnails)).tolist()
    count = min(_MOST_QUERIES, max(1, len(rows) // _PICTURES_FOR_A_QUERY))
    of_uploads = Thumbnails(thumbnails[row] for row in rows[:count])
    return rows[:count], [row for row in rows[count:] if not of_uploads.has_copy_of(thumbnails[row])]


def _as_upload(picture: Image.Image) -> bytes:
    small = picture.copy()
    small.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return encoded(small, "PNG")


def _json_lines(values: Iterable[object]) -> bytes:
    return "".join(json.dumps(value) + "\n" for value in values).encode()


def _write_new(out: Path, files: Mapping[str, bytes]) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; --out needs a folder")
    others = [name for name, data in files.items() if (out / name).exists() and (out / name).read_bytes() != data]
    if not (out / CONFIG).exists():
        others += [name for name in (STORE, STUDENT, "report.html", "queries") if (out / name).exists()]
    if others:
        raise InputError(
            f"{out / others[0]} was changed, or is of another audit. Choose another --out, or go on from that folder "
            "with `cig-audit run`"
        )
    for name, data in files.items():
        write_whole(out / name, data)
