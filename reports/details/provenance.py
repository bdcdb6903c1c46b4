"""How a run was made: only the settings that applied, and nothing about the author's disk."""

import re
from pathlib import PureWindowsPath
from typing import Any

from reports.records import Run

_ABSOLUTE = re.compile(r"/|[A-Za-z]:[\\/]|\\\\")
_FOLDERS_IN_TEXT = re.compile(r"(?<![\w/:.])(?:/|[A-Za-z]:\\)(?:[^\s/\\\"']+[/\\])+")


def applied_settings(run: Run) -> dict[str, str]:
    """By the name of its flag."""
    return {name.replace("_", "-"): _shown(value) for group in run.applied.values() for name, value in group.items()}


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    if isinstance(value, dict):
        return "; ".join(f"{name}: {_shown(each)}" for name, each in value.items() if each not in (None, [], {}, ""))
    return value if isinstance(value, str) else str(value).lower()


def without_folders(text: str) -> str:
    """The store has cut the paths of settings and errors. Those in gallery ids it must keep, to tell items apart."""
    text = re.sub(r'"([^"]*)"', lambda quoted: f'"{item_name(quoted[1])}"', text)
    return _FOLDERS_IN_TEXT.sub("", text)


def item_name(item: str) -> str:
    """An index may name its items by absolute paths or by URLs."""
    return PureWindowsPath(item).name if _ABSOLUTE.match(item) else re.sub(r"(://[^?]*)\?.*", r"\1", item)
