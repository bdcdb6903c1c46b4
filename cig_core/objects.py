"""What Python code gives in place of a file: a retriever, pictures, queries, a bound or an attack.

Settings stay plain data. They hold a name such as "python:MyRetriever", which stands for the object only until the call
that gave it returns. So a stored run can never bring one back.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from PIL import Image

from cig_core.errors import InputError

_PREFIX = "python:"
_objects: ContextVar[dict[str, Any]] = ContextVar("objects")


def is_object(location: object) -> bool:
    return isinstance(location, str | Path) and str(location).startswith(_PREFIX)


def object_at(location: str | Path) -> Any:
    objects = _objects.get({})
    if str(location) not in objects:
        raise InputError(f"{location} was an object in Python; give it again, to cig_audit.run or cig_audit.verify")
    return objects[str(location)]


@contextmanager
def objects_named(keys: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The same settings, with a name in place of each object."""
    token = _objects.set({})
    try:
        yield {key: _named(key, value, keys.get("gallery")) for key, value in keys.items()}
    finally:
        _objects.reset(token)


def _named(key: str, value: Any, gallery: Any) -> Any:
    if value is None or isinstance(value, str | Path):
        return value
    if key in ("bound", "attack_with") and isinstance(value, list | tuple):
        return [_named(key, each, gallery) for each in value]
    if key in ("retriever", "bound", "attack_with"):
        function = getattr(value, "func", value)  # of a functools.partial
        return _kept(getattr(function, "__name__", type(value).__name__), value)
    if key == "gallery" and isinstance(value, Mapping):
        return _kept(key, value)
    if key == "queries" and isinstance(value, list | tuple):
        ids = {id(picture): name for name, picture in gallery.items()} if isinstance(gallery, Mapping) else {}
        return _kept(key, [_named_row(row, number, ids) for number, row in enumerate(value, 1)])
    return value


def _named_row(row: Any, number: int, gallery_ids: Mapping[int, Any]) -> Any:
    """A picture that is itself one of the gallery's stands for that item, as the path of a gallery's file does."""

    def named(heading: str, cell: Any) -> Any:
        if isinstance(cell, Image.Image | bytes):
            return gallery_ids[id(cell)] if id(cell) in gallery_ids else _kept(f"{heading}-{number}", cell)
        return cell.tolist() if hasattr(cell, "tolist") else cell  # NumPy's and torch's numbers

    return {str(heading): named(heading, cell) for heading, cell in row.items()} if isinstance(row, Mapping) else row


def _kept(name: str, value: Any) -> str:
    if _objects.get().setdefault(_PREFIX + name, value) is not value:
        raise InputError(f'two different objects are both called "{name}"; rename one')
    return _PREFIX + name
