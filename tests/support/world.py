"""A tiny gallery with queries, and ways to read a run of it."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

TOYS = Path(__file__).with_name("toys.py")
ROOT = Path(__file__).parents[2]
WORLDS_N = "--n=200"


class World:
    """Twelve random 8×8 images. Query i is image i, a little changed, and its target is image i."""

    def __init__(self, root, queries=4):
        self.root, self.gallery, self.queries = root, root / "gallery", root / "queries.csv"
        self.gallery.mkdir(parents=True)
        rng = np.random.default_rng(0)
        for i in range(12):
            pixels = rng.integers(60, 196, (8, 8, 3))
            save(pixels, self.gallery / f"item-{i:02}.png")
            save(pixels + rng.integers(-20, 21, (8, 8, 3)), root / f"ref-{i}.png")
        self.ask(*(f"q{i},ref-{i}.png,text {i},item-{i:02}" for i in range(queries)))

    def ask(self, *rows, header="id,reference,text,target"):
        self.queries.write_text("\n".join([header, *rows]) + "\n", encoding="utf-8")

    def flags(self, retriever="linear", out="run"):
        """Small and with no attack; later flags override these."""
        spec = retriever if ":" in retriever else f"{TOYS}:{retriever}"
        paths = ["--gallery", self.gallery, "--queries", self.queries, "--out", self.root / out]
        return [*map(str, paths), "--retriever", spec, WORLDS_N, "--attack", "none", "--attack-weakest", "0"]

    def results(self, out="run"):
        return results(self.root / out)


def save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels).astype(np.uint8)).save(path)


def results(folder):
    return json.loads((folder / "results.json").read_text(encoding="utf-8"))


def select(rows, **wanted):
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


def final(content, **wanted):
    """The result rows: of each query and setting, the one with the largest n."""
    rows = sorted(select(content["certificates"], **wanted), key=lambda row: row["n"])
    keys = ("query", "scope", "sigma", "offset", "k", "method")
    return list({tuple(row[key] for key in keys): row for row in rows}.values())


def radii(content, **wanted):
    return [row["radius"] for row in final(content, **wanted)]
