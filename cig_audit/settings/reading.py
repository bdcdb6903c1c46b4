"""From flags and audit.toml to checked settings, with errors in the user's own terms."""

import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, ValidationError

from cig_audit.settings import Grouped, options_of
from cig_audit.settings.run import RetrieverSettings, Settings
from cig_core.data.text import read_text
from cig_core.errors import InputError, did_you_mean, refuse
from cig_core.indexes import is_database
from cig_core.objects import is_object
from cig_core.options import role
from cig_core.registry import kinds
from cig_core.service_spec import ServiceSpec
from cig_core.spec import ModelSpec

S = TypeVar("S", bound=BaseModel)

_GUARD_KEYS = (*ModelSpec.model_fields, "hardened")
_TABLES = ("gate", "runs")  # of audit.toml, which other readers take


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        values = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML ({error}){_toml_hint(text, error)}") from error
    return _with_underscores(values)


def read_variants(path: Path) -> dict[str, dict[str, Any]]:
    """The file's [[runs]] tables, by name. Empty if it describes one run."""
    if (tables := read_toml(path).get("runs")) is None:
        return {}
    if not isinstance(tables, list) or not tables or not all(isinstance(each, dict) for each in tables):
        raise InputError(f"{path.name}: runs should be a list of [[runs]] tables")
    names = [str(each.pop("name", "")) for each in tables]
    if len(set(names)) < len(names) or not all(re.fullmatch(r"\w[\w.-]*", name) for name in names):
        raise InputError(f"{path.name}: each [[runs]] needs a name of its own, made of letters, digits, - and _")
    if any("out" in each or "dry_run" in each or "dry-run" in each for each in tables):
        raise InputError(f"{path.name}: out and dry-run belong above the [[runs]]")
    return dict(zip(names, map(_with_underscores, tables), strict=True))


def _toml_hint(text: str, error: Exception) -> str:
    """The usual causes, which are hard to see in an editor."""
    if re.search("Unescaped|hex", str(error)):
        return "; write paths with / or in 'single quotes'"
    causes = {
        "\xa0": "it has no-break spaces; type plain ones",
        "[“”‘’]": "it has curly quotes; type straight ones",
        "\r(?!\n)": "its lines end in CR alone; save it with LF or CRLF",
        "(?m)^```": "remove the lines of ```",
    }
    return next((f"; {cause}" for pattern, cause in causes.items() if re.search(pattern, text)), "")


def _with_underscores(values: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {key.replace("-", "_"): value for key, value in values.items()}
    if len(renamed) < len(values):
        raise InputError("a key is given twice, once with - and once with _")
    return renamed


def combine(
    kind: type[S],
    file: Path | None,
    flags: Mapping[str, Any],
    table: Mapping[str, Any] = {},
    only: Collection[str] | None = None,
    not_from_file: Collection[str] = (),
) -> S:
    """Flags win over `table`, such as one of the [[runs]], and that over the file. Paths in those two start from the
    file's own folder.

    One audit.toml serves several commands, so a key of `run` that is not among `only` is passed over in the file and
    the table. As a flag, it is refused.
    """
    own = options_of(kind) if only is None else only
    known = options_of(Settings)
    refuse_others(flags, own, known | options_of(kind))
    in_file = read_toml(file) if file else {}
    values = {key: value for key, value in in_file.items() if key not in (*_TABLES, *not_from_file)} | given(table)
    values = {key: value for key, value in values.items() if key in own or key not in known}
    values = anchored(kind, values, file.parent if file else Path())
    return validated(kind, values | anchored(kind, given(flags), Path()), f"{file.name}: " if file else "")


def of_command(kind: type[S], file: Path | None, flags: Mapping[str, Any], **options: Any) -> S:
    """As `combine`, for a command that has one set of settings, on which each flag must then have an effect."""
    settings = combine(kind, file, flags, **options)
    refuse_idle(given(flags), settings)
    return settings


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}


def refuse_others(flags: Mapping[str, Any], own: Collection[str], known: Collection[str]) -> None:
    """A key that no command knows is left for `validated`, which can suggest one."""
    others = [key for key in _with_underscores(given(flags)) if key in known and key not in own]
    refuse([f"{key.replace('_', '-')} is a setting of `run`, and would have no effect here" for key in others])


def refuse_idle(asked: Collection[str], *of_runs: BaseModel) -> None:
    """Each flag must have an effect on one of the runs. --attack none and --no-certify turn a stage off with all its
    flags, so that a command line needs no other change."""
    stages_on = {"attack": "pgd", "certify": True, "draws_noise": True}
    every = [settings.model_dump() | stages_on for settings in of_runs]
    problems = []
    for key, field in options_of(type(of_runs[0])).items():
        need = role(field).needs
        if key in asked and not any(map(need.is_met, every)):
            problems.append(f"--{key.replace('_', '-')} would have no effect without {need.words}; leave it out")
    refuse(problems)


def read_guard(path: Path, deployed: RetrieverSettings) -> RetrieverSettings:
    """The guard's own model and student. It has the plain device, and text weight unless it gives another."""
    own = combine(RetrieverSettings, path, {"device": deployed.device}, only=_GUARD_KEYS)
    if own.composer == "cig-frozen":
        raise InputError(f"{path.name}: a frozen pseudo-target gives only conditional proofs, so it makes no guard")
    return validated(RetrieverSettings, {"text_weight": deployed.text_weight} | own.model_dump(exclude_unset=True))


def anchored(kind: type[BaseModel], values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    fields = options_of(kind)

    def anchor(key: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [anchor(key, item) for item in value]
        if key not in fields or not isinstance(value, str | Path) or is_database(value) or is_object(value):
            return value
        if key == "service":
            return _service_table(folder / os.path.expanduser(value))
        if "Path" in str(fields[key].annotation):
            if not str(value).strip():  # as an unset shell variable leaves it; it would mean the current folder
                raise InputError(f'{key.replace("_", "-")} is empty; give a path, or "." for the current folder')
            return os.path.abspath(folder / os.path.expanduser(value))
        return _anchor_inside(str(value), folder) if role(fields[key]).is_location else value

    return {key: anchor(key, value) for key, value in _with_underscores(values).items()}


def _service_table(path: Path) -> dict[str, Any]:
    table = read_toml(path).get("service")
    if isinstance(table, str):  # an audit.toml, which names the table's own file
        table = read_toml(path.parent / os.path.expanduser(table)).get("service")
    if not isinstance(table, dict):
        raise InputError(f"{path} has no [service] table")
    return table


def _anchor_inside(value: str, folder: Path) -> str:
    """Makes the path absolute in "folder", "diffusers:folder", "file.py:factory" or "NAME@file". Names stay."""
    scheme, colon, rest = value.partition(":")
    if colon and scheme in ("local-dir", *kinds("encoder"), *kinds("denoiser")):
        return f"{scheme}:{_anchor_inside(rest, folder)}"
    file, colon, factory = value.rpartition(":")
    if colon and file.endswith(".py"):
        return f"{os.path.abspath(folder / file)}:{factory}"
    if value not in ("", "demo", "random", "openai") and os.path.exists(folder / value):
        return os.path.abspath(folder / value)
    return "@".join(_anchor_inside(part, folder) for part in value.split("@")) if "@" in value else value


def validated(kind: type[S], values: Mapping[str, Any], where: str = "") -> S:
    values, fields = _with_underscores(values), options_of(kind)
    problems = [
        f'{where}unknown key "{key}"{did_you_mean(key, [*fields, *_TABLES])}' for key in values if key not in fields
    ]
    values = {key: value for key, value in values.items() if key in fields}
    for key, value in values.items():
        if get_origin(fields[key].annotation) is tuple and not isinstance(value, list | tuple):
            values[key] = [] if value is None else [value]
    try:
        settings = kind.model_validate(values)
    except ValidationError as error:
        refuse(problems + [problem for found in error.errors() if (problem := _in_words(kind, found, values))])
        raise
    refuse(problems)
    return settings


def _in_words(kind: type[BaseModel], error: Mapping[str, Any], values: Mapping[str, Any]) -> str | None:
    place = error["loc"][1:] if issubclass(kind, Grouped) else error["loc"]
    if not place:
        return str(error["msg"]).removeprefix("Value error, ")
    if place[0] == "service":  # its value is not repeated: it may be a credential in the wrong place
        key = ".".join(map(str, place[1:2])).replace("_", "-")
        if error["type"] == "extra_forbidden":
            known = [name.replace("_", "-") for name in ServiceSpec.model_fields]
            return f'[service]: unknown key "{key}"{did_you_mean(key, known)}'
        return f"{f'[service] {key}'.strip()}: {str(error['msg']).removeprefix('Value error, ')}"
    flag = place[0].replace("_", "-")
    if error["type"] == "missing":
        return f"--{flag} is needed"
    if error["type"] == "too_short" and values.get(place[0]):  # only because its one value is wrong, which is said
        return None
    return f"{flag} = {error['input']!r}: {error['msg']}"
