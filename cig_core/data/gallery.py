"""The items that a retriever searches, and the names by which users call them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from cig_core.data.pictures import SUFFIXES, Picture
from cig_core.errors import InputError

_SYSTEM_FOLDERS = {"__MACOSX", "$RECYCLE.BIN", "@eaDir", "System Volume Information"}
_UNREADABLE_IMAGES = {".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw"}


class Gallery:
    """Item ids in row order. `pictures` is None for an index that came without its images."""

    def __init__(self, ids: Sequence[str], pictures: Sequence[Picture] | None) -> None:
        self.ids = ids
        self.pictures = pictures

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.ids)}

    def find(self, name: str) -> int | None:
        """The row that `name` means. The closest spelling wins, and two equally close items are an error."""
        if name in self.rows:
            return self.rows[name]
        name = _portable(name)
        candidates = self._by_loose_stem.get(_loose(_stem(name)), [])
        for spell in (str, _loose):
            found = [row for row in candidates if spell(name) in map(spell, _spellings(self.ids[row]))]
            if len(found) > 1:
                options = " or ".join(f'"{self.ids[row]}"' for row in found[:4])
                raise InputError(f'"{name}" could be {options}; write the full name')
            if found:
                return found[0]
        return None

    @cached_property
    def _by_loose_stem(self) -> dict[str, list[int]]:
        table = defaultdict(list)
        for row, name in enumerate(self.ids):
            table[_loose(_stem(_portable(name)))].append(row)
        return table


def _portable(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _stem(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in SUFFIXES else name


def _spellings(name: str) -> tuple[str, str]:
    return _portable(name), _stem(_portable(name))


def _loose(name: str) -> str:
    """Forgets what spreadsheets and Windows forget: letter case, and the difference between 007, 7 and 7.0."""
    number = re.fullmatch(r"0*(\d+)(\.0+)?", name)
    return number[1] if number else name.casefold()


def scan(folder: Path) -> Gallery:
    """Every image under `folder`, sorted by id. Hidden files, system folders and other files are passed over."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")

    def unreadable(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be read ({error.strerror})")

    ids, seen = [], set()
    for root, folders, files in os.walk(folder, onerror=unreadable, followlinks=True):
        real = os.path.realpath(root)
        if real in seen:  # a link back into the gallery
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _SYSTEM_FOLDERS)
        for path in (Path(root, name) for name in files if not name.startswith(".")):
            if path.suffix.lower() in _UNREADABLE_IMAGES:  # leaving it out would remove a rival
                raise InputError(f"{path}: {path.suffix} images are not supported; convert them to PNG or JPEG")
            if path.suffix.lower() in SUFFIXES:
                ids.append(path.relative_to(folder).as_posix())
    if not ids:
        raise InputError(f"{folder}: holds no images ({', '.join(sorted(SUFFIXES))})")
    if odd := next((name for name in ids if re.search("[\ud800-\udfff]", name)), None):
        raise InputError(
            f"{folder}: the file name {odd!a} is not text in this locale; use a UTF-8 locale, or rename it"
        )
    ids.sort()
    return Gallery(ids, [Picture(folder / name) for name in ids])
