"""The local files behind a run's models and code. They are found by reading, and none of them is run."""

import ast
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cig_audit.settings.reading import read_guard
from cig_audit.settings.run import DataSettings, Settings, locations
from cig_core.digests import digest, file_digest
from cig_core.errors import reading
from cig_core.objects import is_object

ABSOLUTE_PATH = re.compile(r"(?:^|(?<=[:@]))/[^@]*?(?=:\w+$|@|$)")  # settings hold them alone, or inside a name
WEIGHTS = {".safetensors", ".pt", ".pth", ".bin", ".onnx", ".npy", ".npz"}
_READ_BY_CODE = WEIGHTS | {".ckpt", ".pkl", ".json", ".yaml", ".yml"}
_OF_DATA = {*locations(DataSettings), "pseudo_targets"}  # a gate reads them again, unless that would call a database


def file_digests(settings: Settings) -> dict[str, str]:
    """For each setting that names local files, apart from the data, one digest of them all."""
    found = {}
    for label, values in model_locations(settings).items():
        if files := sorted({file for value in values for file in files_of(value, _READ_BY_CODE)}):
            found[label] = digest([_name_and_digest(file) for file in files])
    return found


def _name_and_digest(file: Path) -> tuple[str, str]:
    with reading(file):
        return file.name, file_digest(file)


def model_locations(settings: Settings) -> dict[str, list[str]]:
    """What the settings say of where models and code are, by flag. A guard's own are included."""
    given = settings.given()
    others = {"service", *(["index"] if settings.data.database else _OF_DATA)}
    named = {key: given.get(key) for key in locations(Settings) if key not in others}
    if (file := settings.retriever.guard) and file.is_file():
        own = read_guard(file, settings.retriever).model_dump(exclude_unset=True)
        named |= {f"guard's {key}": own.get(key) for key in named}
    return {key.replace("_", "-"): [str(each) for each in each_of(value)] for key, value in named.items() if value}


def each_of(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,) if value else ()


def files_of(location: str, suffixes: Collection[str], imported: Iterable[Path] = ()) -> set[Path]:
    """The files that one value names. For code, also the modules beside it that it imports or that are known to be
    `imported`, and the files with these suffixes that a string in any of them names."""
    found = {file for path in ABSOLUTE_PATH.findall(location) for file in files_under(Path(path))}
    if (root := import_root(location)) is None:
        return found
    unread = {*found, *imported, *_modules(root, location.rpartition(":")[0])}
    while unread:
        found |= unread
        unread = {each for file in unread if file.suffix == ".py" for each in _named_in(file, root, suffixes)} - found
    return found


def files_under(path: Path) -> list[Path]:
    files = path.rglob("*") if path.is_dir() else [path]
    return [file for file in files if file.is_file() and ".git" not in file.parts]


def import_root(location: str) -> Path | None:
    """The folder from which "file.py:name" or "module:name" is imported. None for an installed package."""
    source, _, name = location.rpartition(":")
    if source.endswith(".py"):
        return Path(source).parent
    if (
        is_object(location)
        or source == "__main__"
        or not all(part.isidentifier() for part in (*source.split("."), name))
    ):
        return None
    top = source.partition(".")[0]
    found = find_spec(top) or PathFinder.find_spec(top, [os.getcwd()])
    places = list(found.submodule_search_locations or [found.origin or ""]) if found else []
    return Path(places[0]).parent if places and "site-packages" not in places[0] else None


def _modules(folder: Path, dotted: str) -> Iterator[Path]:
    """The files under `folder` that importing this name runs."""
    for part in dotted.split(".") if "/" not in dotted else ():
        folder = folder / part
        yield from (file for file in (folder / "__init__.py", Path(f"{folder}.py")) if file.is_file())


def _named_in(module: Path, root: Path, suffixes: Collection[str]) -> Iterator[Path]:
    nodes: list[ast.AST] = []
    with suppress(OSError, SyntaxError, ValueError):  # running it will say what is wrong
        nodes = list(ast.walk(ast.parse(module.read_bytes())))
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (file for alias in node.names for file in _modules(root, alias.name))
        elif isinstance(node, ast.ImportFrom):
            start = module.parents[min(node.level, len(module.parents)) - 1] if node.level else root
            yield from (file for alias in node.names for file in _modules(start, f"{node.module or ''}.{alias.name}"))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and Path(node.value).suffix in suffixes:
            for folder in (root, module.parent):
                path = os.path.normpath(folder / node.value.lstrip("/"))  # the slash of f"{HERE}/weights.pt"
                if os.path.isfile(path) and Path(path).is_relative_to(root):
                    yield Path(path)
