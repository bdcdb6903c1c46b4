"""Sets up an audit of matching uploads against a catalogue, as one does to find stolen or banned pictures.

    python examples/matching_copies.py CATALOGUE runs/copies
    cig-audit harden runs/copies/audit.toml --tuning runs/copies/tuning.csv --against-steps 8 --steps 200 \
        --out runs/copies/student
    cig-audit run runs/copies/audit.toml

Each query is a copy of a catalogue picture, at half its size and JPEG quality 60, and must find the original first.
The attacker is whoever uploads the copy, and wants it not to be found. Change `copy_of` to what your uploads suffer:
the thumbnail, which `harden` picks for these copies, does not survive a crop or a mirror image.
"""

import csv
import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageOps

COUNTS = {"queries": 200, "tuning": 50}  # at most
SETTINGS = """\
model = "ViT-B-32"
composer = "image"
gallery = {gallery}
queries = "queries.csv"
hardened = "student"
out = "audit"
k = 1
threat = "upload"
attack-upload-steps = 8
attack-retriever = "served"
attack-queries = 10
"""


def copy_of(original: Path, file: Path) -> None:
    picture = ImageOps.exif_transpose(Image.open(original)).convert("RGB")
    picture.reduce(2).save(file, quality=60)


def main(catalogue: Path, out: Path) -> None:
    originals = sorted(file for file in catalogue.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
    chosen = random.Random(0).sample(originals, min(len(originals), sum(COUNTS.values())))
    tuned = len(chosen) * COUNTS["tuning"] // sum(COUNTS.values())
    for name, files in (("tuning", chosen[:tuned]), ("queries", chosen[tuned:])):
        (out / name).mkdir(parents=True, exist_ok=True)
        with (out / f"{name}.csv").open("w", newline="", encoding="utf-8") as table:
            rows = csv.writer(table)
            rows.writerow(["reference", "target"])
            for number, original in enumerate(files):
                copy_of(original, out / name / f"{number}.jpg")
                rows.writerow([f"{name}/{number}.jpg", original.relative_to(catalogue).as_posix()])
    gallery = json.dumps(str(catalogue.resolve()), ensure_ascii=False)
    (out / "audit.toml").write_text(SETTINGS.format(gallery=gallery), encoding="utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
