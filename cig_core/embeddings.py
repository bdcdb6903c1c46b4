"""Embeds a gallery, and remembers each embedding by the image's content and the model."""

import copy
import hashlib
import logging
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from cig_core.batches import Batches
from cig_core.data.pictures import Picture
from cig_core.digests import digest, tensor_digest
from cig_core.errors import InputError, QueryError, refuse
from cig_core.retriever import Model, unit

_LOADER_VERSION = 3  # raise it when an entry changes, or a change to pictures.py or preprocessing.py changes pixels
_log = logging.getLogger("cig_audit")


@dataclass(frozen=True)
class Entry:
    pixels: str  # a digest of the preprocessed picture
    direction: NDArray[np.float32]  # of its embedding
    length: float  # which a voting student learns too


@dataclass(frozen=True)
class Embedded:
    vectors: Tensor  # (G, d) float32
    images: list[str]  # equal where the pixels are


def probe_images(model: Model) -> Tensor:
    """Two fixed pictures, one wide and one tall, after the model's preprocessing."""
    levels = np.random.Generator(np.random.Philox(0)).integers(256, size=(12, 12, 3), dtype=np.uint8)
    pictures = (Image.fromarray(levels).resize(size, Image.Resampling.NEAREST) for size in ((360, 240), (240, 360)))
    return torch.stack([model.preprocess(picture) for picture in pictures]).to(model.device)


def entry_of(pixels: Tensor, embedding: Tensor) -> Entry:
    direction = unit(embedding, "its embedding").float().cpu().numpy()
    return Entry(tensor_digest(pixels)[:24], direction, float(embedding.float().norm()))


def cache_file() -> Path:
    if folder := os.environ.get("CIG_AUDIT_CACHE"):
        return Path(folder, "embeddings.sqlite")
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if caches.startswith("~"):
        raise OSError("this user has no home folder; CIG_AUDIT_CACHE can name another")
    return Path(caches, "cig-audit", "embeddings.sqlite")


class Cache:
    """It only saves time, so a cache that cannot be used is passed over with a warning."""

    def __init__(self, model: Model, precision: str) -> None:
        # The probe tells apart models whose weights or preprocessing no digest can see, such as a service's.
        with torch.no_grad():
            probe = tensor_digest(model.embed_gallery(probe_images(model)))
        self.model = digest(model.gallery_digest(), probe, precision, version("pillow"), _LOADER_VERSION)
        self.usable = True

    def apart(self, *purpose: object) -> "Cache":
        """A cache for other vectors of the same model, which shares no entry with this one."""
        other = copy.copy(self)
        other.model = digest(self.model, *purpose)
        return other

    def get(self, files: Sequence[str]) -> Iterator[tuple[int, Entry]]:
        """The positions in `files` that are known, with their entries. A damaged entry is not known."""
        query = (  # damage can change a value's type too
            "SELECT CAST(pixels AS BLOB), CAST(vector AS BLOB), CAST(checksum AS BLOB) FROM checked_embeddings "
            "WHERE model = ? AND file = ?"
        )
        damaged = 0
        if not self.usable:
            return
        with self._if_possible(), closing(self._connect()) as database:
            for position, file in enumerate(files):
                if (row := database.execute(query, (self.model, file)).fetchone()) is None:
                    continue
                pixels, vector, checksum = (value or b"" for value in row)
                if checksum == self._checksum(file, pixels, vector):
                    values = np.frombuffer(vector, np.float32)
                    yield position, Entry(pixels.decode(), values[:-1], float(values[-1]))
                else:
                    damaged += 1
        if damaged:
            _log.warning("%d vector(s) in the cache %s were damaged, and are embedded again.", damaged, cache_file())

    def put(self, entries: dict[str, Entry]) -> None:
        rows = []
        for file, entry in entries.items():
            vector = np.append(entry.direction, np.float32(entry.length)).tobytes()
            rows.append((self.model, file, entry.pixels, vector, self._checksum(file, entry.pixels.encode(), vector)))
        if self.usable:
            with self._if_possible(), closing(self._connect()) as database, database:
                database.executemany("INSERT OR REPLACE INTO checked_embeddings VALUES (?, ?, ?, ?, ?)", rows)

    def _checksum(self, file: str, pixels: bytes, vector: bytes) -> bytes:
        """It covers the key too, so that a sound vector cannot be served for another picture."""
        return hashlib.sha256(b"\0".join([self.model.encode(), file.encode(), pixels, vector])).digest()

    def _connect(self) -> sqlite3.Connection:
        cache_file().parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(cache_file(), timeout=30)
        database.execute(
            "CREATE TABLE IF NOT EXISTS checked_embeddings "
            "(model, file, pixels, vector, checksum, PRIMARY KEY (model, file))"
        )
        return database

    @contextmanager
    def _if_possible(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError, sqlite3.Error) as error:
            self.usable = False
            _log.warning("Going on without the embedding cache (%s).", error)


@torch.no_grad()
def embed(
    model: Model, pictures: Sequence[Picture], files: Sequence[str], batches: Batches, cache: Cache | None = None
) -> Embedded:
    """`files` are the pictures' digests, or empty to have them taken now. Every picture that cannot be embedded, or
    that no longer has its digest, is named in one error."""
    files = files or [picture.digest() for picture in pictures]
    vectors: NDArray[np.float32] | None = None
    images = [""] * len(pictures)
    problems: list[str] = []

    def keep(row: int, entry: Entry) -> None:
        nonlocal vectors
        vectors = np.empty((len(pictures), len(entry.direction)), np.float32) if vectors is None else vectors
        images[row], vectors[row] = entry.pixels, entry.direction

    def compute(part: range) -> dict[int, Entry]:
        loaded = {}
        for row in (missing[i] for i in part):
            try:
                picture = pictures[row].in_memory()  # so that what is decoded is what is hashed
                if picture.digest() != files[row]:
                    raise InputError(f"{picture.path}: changed while it was being read; try again once it is at rest")
                loaded[row] = model.preprocess(picture.load())
            except InputError as error:
                problems.append(str(error))
        entries = {}
        embeddings = model.embed_gallery(torch.stack(list(loaded.values())).to(model.device)) if loaded else ()
        for (row, pixels), embedding in zip(loaded.items(), embeddings, strict=True):
            try:
                entries[row] = entry_of(pixels, embedding)
            except QueryError as error:
                problems.append(f"{pictures[row].path}: {error}")
        return entries

    for row, entry in cache.get(files) if cache else ():
        keep(row, entry)
    missing = [row for row, image in enumerate(images) if not image]
    batches.progress(len(pictures) - len(missing))
    for entries in batches.map(compute, range(len(missing))):
        for row, entry in entries.items():
            keep(row, entry)
        if cache:
            cache.put({files[row]: entry for row, entry in entries.items()})
    refuse(list(dict.fromkeys(problems)))
    assert vectors is not None
    return Embedded(torch.from_numpy(vectors).to(model.device), images)
