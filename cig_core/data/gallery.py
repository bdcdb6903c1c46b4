"""The items that a retriever searches, and the names by which users call them."""

import hashlib
import mimetypes
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from cig_core.data.pictures import SUFFIXES, WHITE, Picture
from cig_core.data.tables import as_text
from cig_core.errors import InputError, refuse, some_of
from cig_core.objects import is_object, object_at

_SYSTEM_FOLDERS = {  # in lower case
    *("__macosx", "network trash folder", "temporary items", "lost+found"),  # macOS and Linux
    *("$recycle.bin", "recycler", "system volume information", "dfsrprivate"),  # Windows
    *("#recycle", "#snapshot", "@eadir", "@tmp"),  # Synology
    *("@recycle", "@recently-snapshot", "@transcode", "~snapshot"),  # QNAP and NetApp
}
_ABSOLUTE = re.compile(r"(\w+:)?/")  # also C:/ and s3://
_UNREADABLE_IMAGES = {".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw"}
_RARER_RAW_IMAGES = {".cr3", ".raf", ".orf", ".rw2", ".pef", ".srw"}  # not every system knows their types


@dataclass(eq=False)
class Gallery:
    ids: Sequence[str]  # in row order
    pictures: Sequence[Picture]  # in the same order; empty for an index that came without its images
    background: str = WHITE  # of its pictures, and of every picture that is searched with
    notices: tuple[str, ...] = ()
    by_file_name: "Gallery | None" = None  # the same rows under their names in the folder, where an index has others
    links: Mapping[str, str] = field(default_factory=dict)  # from "current/" to "winter/", the same folder in the ids

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.ids)}

    def find(self, name: str, *, typed: bool = True) -> int | None:
        """The row that `name` means. The closest spelling wins, and two equally close items are an error.

        A name that was not `typed` by a person or a spreadsheet may differ only by its suffix and kind of slash.
        """
        if name in self.rows:
            return self.rows[name]
        name = self._past_links(_portable(name))
        candidates = self._by_loose_stem.get(_loose(_stem(name)), [])
        for spell in (str, _loose) if typed else (str,):
            found = [row for row in candidates if spell(name) in map(spell, _spellings(self.ids[row]))]
            if len(found) > 1:
                options = " or ".join(f'"{self.ids[row]}"' for row in found[:4])
                raise InputError(f'"{name}" could be {options}; write the full name')
            if found:
                return found[0]
        return self.by_file_name.find(name, typed=typed) if self.by_file_name else None

    def _past_links(self, name: str) -> str:
        *folders, file = name.split("/")
        prefix = ""
        for folder in folders:
            prefix = self.links.get(f"{prefix}{folder}/", f"{prefix}{folder}/")
        return prefix + file

    def rows_of_results(self, names: Sequence[str]) -> list[int | None]:
        """The row of each id that a service returned, or None for another item: "007" is not "7". Of two ids that
        could both be one row, such as "7" and "7.png", the later is taken, so that no rank is better than it was."""
        rows = [self.find(name, typed=False) for name in names]
        last_name = dict(zip(rows, names, strict=True))
        return [row if last_name[row] == name else None for row, name in zip(rows, names, strict=True)]

    def copies(self) -> list[list[int]]:
        """The rows, in groups whose pixels are equal, whatever their files' formats. It decodes every picture."""
        images = (picture.load() for picture in self.pictures)
        return list(rows_by((image.size, hashlib.sha256(image.tobytes()).digest()) for image in images).values())

    def row_of_file(self, file: Path) -> int | None:
        return self._by_real_path.get(os.path.realpath(file))

    @cached_property
    def _by_real_path(self) -> dict[str, int]:
        return {os.path.realpath(picture.path): row for row, picture in enumerate(self.pictures)}

    @cached_property
    def _by_loose_stem(self) -> dict[Hashable, list[int]]:
        return rows_by(_loose(_stem(_portable(name))) for name in self.ids)


def rows_by(keys: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    """Where each key occurs, in order."""
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return rows


def _portable(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _stem(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in SUFFIXES else name


def _spellings(name: str) -> tuple[str, str]:
    return _portable(name), _stem(_portable(name))


def _loose(name: str) -> str:
    """Forgets what spreadsheets and Windows forget: letter case, and the difference between 007, 7 and 7.0."""
    number = re.fullmatch(r"(\d+)(\.0+)?", name)
    return (number[1].lstrip("0") or "0") if number else name.casefold()


def _is_listed(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FOLDERS


class Tree:
    """The folders that belong to a gallery, each once. Links are followed last, so that a folder keeps its own name."""

    def __init__(self, top: Path, is_listed: Callable[[str], bool] = _is_listed) -> None:
        if not top.is_dir():
            raise InputError(f"{top}: no such folder")
        self.files: dict[Path, list[str]] = {}  # the names in each folder
        self.links: dict[str, str] = {}  # as a Gallery has them
        self.prefixes: dict[str, str] = {}  # of the ids in each folder, by its real path
        self.problems: list[str] = []
        starts = [top]
        for start in starts:
            for root, folders, files in os.walk(start, onerror=self._unreadable):
                folder = Path(root)
                prefix = "".join(f"{part}/" for part in folder.relative_to(top).parts)
                if (first := self.prefixes.setdefault(os.path.realpath(root), prefix)) != prefix:
                    self.links[_portable(prefix)] = _portable(first)
                    folders.clear()
                    continue
                folders[:] = sorted(filter(is_listed, folders))
                starts += [folder / name for name in folders if (folder / name).is_symlink()]
                self.files[folder] = list(filter(is_listed, files))

    def _unreadable(self, error: OSError) -> None:
        self.problems.append(f"{error.filename}: cannot be read ({error.strerror})")


def require_outside(written: Path, *folders: Path | str | None) -> None:
    """Refuses a file or folder to be written, if `scan` would then find it in one of these folders."""
    place = Path(os.path.realpath(written))
    while not place.is_dir() and _is_listed(place.name):
        place = place.parent
    for folder in folders:
        if folder and os.path.isdir(folder) and str(place) in Tree(Path(folder)).prefixes:
            raise InputError(f"what is written to {written} would join the pictures in {folder}; write outside it")


def scan(folder: Path, background: str = WHITE, strict: bool = True) -> Gallery:
    """Every image under `folder`, sorted by id. Hidden files, system folders and other files are passed over.

    A picture that is left out is one rival fewer, so what cannot be listed or read is an error. Where that does no
    harm, `strict=False` names it in a notice instead.
    """
    if is_object(folder):
        return _of_pictures(object_at(folder), background)
    tree = Tree(folder)
    problems = tree.problems
    ids, passed_over = [], []
    for parent, files in tree.files.items():
        readable = {_stem(file).casefold() for file in files if _stem(file) != file}
        for path in (parent / file for file in files):
            name = path.relative_to(folder).as_posix()
            suffix = path.suffix.lower()
            if suffix and suffix not in SUFFIXES and readable & {path.stem.casefold(), path.name.casefold()}:
                continue  # its twin is read, as where a camera saves a JPEG beside each RAW file
            if suffix in _UNREADABLE_IMAGES:
                problems.append(f"{path}: {path.suffix} images are not supported; convert them to PNG or JPEG")
            elif suffix in (".heic", ".heif") and find_spec("pi_heif") is None:
                problems.append(f"{path}: HEIC needs cig-audit[heif]")
            elif suffix in SUFFIXES and re.search("[\ud800-\udfff]", name):
                problems.append(
                    f"{folder}: the file name {name!a} is not text in this locale; use a UTF-8 locale, or rename it"
                )
            elif suffix in SUFFIXES:
                ids.append(name)
            elif _may_be_a_rival(path):
                passed_over.append(name)
    if strict or not ids:
        refuse(problems)
    if not ids:
        raise InputError(f"{folder}: holds no images ({', '.join(sorted(SUFFIXES))})")
    ids.sort()
    notices = [f"{len(problems):,} file(s) or folder(s) are passed over: {some_of(problems)}."] if problems else []
    if passed_over:
        notices.append(
            f"{len(passed_over):,} file(s) in {folder.name} may be pictures, but lack a suffix that is read, and are "
            f"not in the audit: {some_of(sorted(passed_over))}."
        )
    pictures = [Picture(folder / name, background=background) for name in ids]
    return Gallery(ids, pictures, background, tuple(notices), links=tree.links)


def _of_pictures(given: Mapping[object, object], background: str) -> Gallery:
    """A dict from id to picture. It is sorted as a folder is, so that its order changes no result."""
    sources = {as_text(key): source for key, source in given.items()}
    if not sources or "" in sources or len(sources) < len(given):
        raise InputError("the gallery needs pictures, each with an id that is not empty and differs as a text")
    ids = sorted(sources)
    return Gallery(ids, [Picture.of(sources[name], f"gallery[{name!r}]", background) for name in ids], background)


def scan_for(ids: Sequence[str], folder: Path, background: str = WHITE, strict: bool = True) -> Gallery:
    """The gallery that an index's `ids` make, with their pictures from `folder`. Ids may include the folder's path.

    With `strict=False`, an id that has no picture yet gets one whose file does not exist.
    """
    found = scan(folder, background, strict)
    rows = [found.find(name) for name in ids]
    shortened = None in rows
    if shortened:
        readings = [rows, *(_rows_below(prefixes, ids, found) for prefixes in _folder_prefixes(ids, folder))]
        rows = min(readings, key=lambda reading: reading.count(None))
    if strict:
        refuse([f'"{name}" has no image in {folder}' for name, row in zip(ids, rows, strict=True) if row is None])
    names = [name if row is None else found.ids[row] for name, row in zip(ids, rows, strict=True)]
    # An id from a database must not name a file outside the folder.
    absent = Picture(folder / ".absent", background=background)
    pictures = [absent if row is None else found.pictures[row] for row in rows]
    for row, (first, *others) in rows_by(rows).items():
        if row is not None and others:
            raise InputError(f'the ids "{ids[first]}" and "{ids[others[0]]}" both name {folder / names[first]}')
    notices = list(found.notices)
    if unlisted := sorted(set(found.ids) - set(names)):
        notices.append(
            f"{len(unlisted):,} image(s) in {folder.name} are not among the ids given, so they are not searched: "
            f"{some_of(unlisted)}. If an index has more shards, give them all."
        )
    by_file_name = Gallery(names, (), links=found.links) if shortened or found.links else None
    return Gallery(ids, pictures, background, tuple(notices), by_file_name)


def _folder_prefixes(ids: Sequence[str], folder: Path) -> list[list[str]]:
    """Ways to read the ids. Each is a list of beginnings that stand for `folder`, here or where the index was made."""
    parents = Counter(name[: slash.end()] for name in map(_portable, ids) for slash in re.finditer("/", name))
    own_names = {Path(os.path.abspath(folder)).name.casefold(), folder.resolve().name.casefold()}
    named = sorted((parent for parent in parents if Path(parent).name.casefold() in own_names), key=len)
    moved = sorted((parent for parent in parents if parents[parent] == len(ids) and _ABSOLUTE.match(parent)), key=len)
    return [named, *([parent] for parent in moved)]


def _rows_below(prefixes: Sequence[str], ids: Sequence[str], found: Gallery) -> list[int | None]:
    def row(name: str) -> int | None:
        rests = [name.removeprefix(prefix) for prefix in prefixes if name.startswith(prefix)]
        return next((row for row in map(found.find, rests or [name]) if row is not None), None)

    return [row(_portable(name)) for name in ids]


def _may_be_a_rival(path: Path) -> bool:
    """A picture in a format that is not read, one saved with no suffix, or a link to something that is gone."""
    is_image = (mimetypes.guess_type(path.name)[0] or "").startswith("image/")
    if is_image or path.suffix.lower() in _RARER_RAW_IMAGES or not path.exists():
        return True
    return not path.suffix and path.is_file() and Picture(path).problem() is None
