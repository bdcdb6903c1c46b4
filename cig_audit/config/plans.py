"""From a command's flags and file to the runs that it asks for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cig_audit.config.settings import Settings, combine, read_toml
from cig_core.demo import FILES
from cig_core.errors import InputError

_DEMO = {"model": "demo", "gallery": FILES / "gallery", "queries": FILES / "queries.csv", "subset": 40}
_DEMO |= {"attack_queries": 16, "attack_steps": 10, "attack_draws": 4}  # lighter attacks than a real audit's
_DEMO_CIG = {"subset": 12, "n": 1000, "k": 5, "attack_queries": 3}


@dataclass(frozen=True)
class Plan:
    runs: list[Settings]
    folder: Path | None  # of the report
    names: list[str] | None = None


def run_plan(config: Path | None, flags: Mapping[str, Any]) -> Plan:
    """One run or, for a file with [[runs]], one for each in a folder of its name."""
    whole = combine(Settings, config, flags) if config is None or "runs" not in read_toml(config) else None
    if whole is not None:
        return Plan([whole], whole.out)
    assert config is not None
    variants = read_toml(config)["runs"]
    if not isinstance(variants, list) or not variants or not all(isinstance(each, dict) for each in variants):
        raise InputError(f"{config.name}: runs should be a list of [[runs]] tables")
    names = [str(each.pop("name", "")) for each in variants]
    if len(set(names)) < len(names) or not all(re.fullmatch(r"\w[\w.-]*", name) for name in names):
        raise InputError(f"{config.name}: each [[runs]] needs a name of its own, made of letters, digits, - and _")
    if any("out" in each or "dry_run" in each or "dry-run" in each for each in variants):
        raise InputError(f"{config.name}: out and dry-run belong above the [[runs]]")
    runs = [combine(Settings, config, flags, each) for each in variants]
    placed = [run.model_copy(update={"out": run.out and run.out / name}) for run, name in zip(runs, names, strict=True)]
    return Plan(placed, runs[0].out)


def demo_plan(flags: Mapping[str, Any]) -> Plan:
    given = {key: value for key, value in flags.items() if value is not None}
    composer = given.get("composer", "cig")
    folder = Path("runs", f"demo-{composer}" if "composer" in given else "demo")
    first = combine(
        Settings, None, _DEMO | (_DEMO_CIG if composer == "cig" else {}) | {"out": folder, "composer": composer} | given
    )
    if "composer" in given:
        return Plan([first], first.out)
    assert first.out is not None
    return Plan(
        [first, first.model_copy(update={"composer": "sum", "out": first.out / "sum"})], first.out, ["cig", "sum"]
    )
