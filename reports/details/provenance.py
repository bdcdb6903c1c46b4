"""How a run was made: only the settings that applied, and nothing about the author's disk."""

import re
from collections.abc import Iterator
from pathlib import PureWindowsPath
from typing import Any

from reports.measures.views import is_sampled
from reports.records import Run

_PIXELS = {"float": "not clipped", "clip": "clipped to the 0–1 range", "8bit": "clipped and rounded to 8 bits"}
_ABSOLUTE = re.compile(r"/|[A-Za-z]:[\\/]|\\\\")
_FOLDERS_IN_TEXT = re.compile(r"(?<![\w/:.])(?:/|[A-Za-z]:\\)(?:[^\s/\\\"']+[/\\])+")


def facts(run: Run) -> Iterator[tuple[str, str]]:
    provenance, options = run.provenance, run.options
    yield "Started", provenance.started
    yield "Machine", f"{provenance.hardware} ({provenance.device}, {options.precision})"
    if provenance.label:
        yield "Label", provenance.label
    if is_sampled(run) and options.certify:
        yield "Sampling", f"n = {options.n:,}, α = {options.alpha:g}, seed {options.seed}"
    if is_sampled(run):
        yield "Noisy pictures", _PIXELS[provenance.pixels]
    role = "takes part in" if provenance.keeps_reference else "is left out of"
    yield "A reference in the gallery", f"{role} its own ranking"
    if student := provenance.student:
        yield "Student", f"{student.architecture}, trained on {student.training_pictures:,} pictures. {student.summary}"
    if provenance.serving_index:
        yield "Serving index", without_folders(provenance.serving_index)
    for name, value in provenance.model_details.items():
        yield f"Model's {name.replace('_', ' ')}", value
    for name, value in provenance.hashes.items():
        yield f"SHA-256 of the {name}", value
    yield "Versions", ", ".join(f"{name} {version}" for name, version in provenance.versions.items())


def applied_settings(run: Run) -> dict[str, str]:
    """By the name of its flag."""
    return {name.replace("_", "-"): shown(value) for group in run.applied.values() for name, value in group.items()}


def shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(shown, value))
    if isinstance(value, dict):
        return "; ".join(f"{name}: {shown(each)}" for name, each in value.items() if each not in (None, [], {}, ""))
    return value if isinstance(value, str) else str(value).lower()


def without_folders(text: str) -> str:
    """The store has cut the paths of settings and errors. Those in gallery ids it must keep, to tell items apart."""
    return _FOLDERS_IN_TEXT.sub("", text)


def item_name(item: str) -> str:
    """An index may name its items by absolute paths or by URLs."""
    return PureWindowsPath(item).name if _ABSOLUTE.match(item) else re.sub(r"(://[^?]*)\?.*", r"\1", item)
