"""From a command's flags and file to the runs that it asks for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cig_audit.config.hardening import HardenSettings, harden_settings
from cig_audit.config.reading import combine, given, read_toml
from cig_audit.config.settings import Settings
from cig_core.demo import FILES
from cig_core.errors import InputError

_DEMO = {"model": "demo", "gallery": FILES / "gallery", "queries": FILES / "queries.csv", "subset": 40}
_DEMO |= {"attack_queries": 16, "attack_steps": 10, "attack_draws": 4}  # lighter attacks than a real audit's
_DEMO_CIG = {"subset": 12, "n": 1000, "k": 5, "attack_queries": 3}
_DEMO_SIGMA = 0.4
_DEMO_STUDENT = {"student": "tiny", "student_precision": "float32", "steps": 200, "sigma": _DEMO_SIGMA}
_DEMO_STUDENT |= {"augmentation": 0.15}  # the demo's pictures are all framed and lit alike
_DEMO_HARDENED = {"composer": "inversion", "sigma": (_DEMO_SIGMA,), "resize": "linear", "offset": ("none",)}
_DEMO_HARDENED |= {"deployed": "served"}


@dataclass(frozen=True)
class Plan:
    runs: list[Settings]
    folder: Path | None  # of the report
    names: list[str] | None = None
    hardening: HardenSettings | None = None  # makes the student that the last run needs


def run_plan(config: Path | None, flags: Mapping[str, Any]) -> Plan:
    """One run or, for a file with [[runs]], one for each in a folder of its name."""
    if config is None or "runs" not in read_toml(config):
        settings = _run_settings(config, flags)
        return Plan([settings], settings.machine.out)
    variants = read_toml(config)["runs"]
    if not isinstance(variants, list) or not variants or not all(isinstance(each, dict) for each in variants):
        raise InputError(f"{config.name}: runs should be a list of [[runs]] tables")
    names = [str(each.pop("name", "")) for each in variants]
    if len(set(names)) < len(names) or not all(re.fullmatch(r"\w[\w.-]*", name) for name in names):
        raise InputError(f"{config.name}: each [[runs]] needs a name of its own, made of letters, digits, - and _")
    if any("out" in each or "dry_run" in each or "dry-run" in each for each in variants):
        raise InputError(f"{config.name}: out and dry-run belong above the [[runs]]")
    runs = [_run_settings(config, flags, each) for each in variants]
    folder = runs[0].machine.out
    return Plan([run.changed(out=folder and folder / name) for run, name in zip(runs, names, strict=True)], folder)


def demo_plan(flags: Mapping[str, Any]) -> Plan:
    chosen = given(flags)
    composer = chosen.get("composer", "cig")
    folder = Path("runs", f"demo-{composer}" if "composer" in chosen else "demo")
    defaults = _DEMO | (_DEMO_CIG if composer == "cig" else {}) | {"out": folder, "composer": composer}
    first = _run_settings(None, defaults | chosen)
    out = first.machine.out
    assert out is not None
    if "composer" in chosen:
        return Plan([first], out)
    runs = [first, first.changed(composer="sum", out=out / "sum")]
    if first.machine.dry_run:  # there is no student yet to make a forecast with
        return Plan(runs, out, ["cig", "sum"])
    teacher = {"model": "demo", "gallery": _DEMO["gallery"], "precision": "float32", "device": first.retriever.device}
    hardening = harden_settings(None, teacher | _DEMO_STUDENT | {"out": out / "student"})
    hardened = first.changed(**_DEMO_HARDENED, hardened=out / "student", out=out / "hardened")
    return Plan([*runs, hardened], out, ["cig", "sum", "hardened"], hardening)


def _run_settings(config: Path | None, flags: Mapping[str, Any], variant: Mapping[str, Any] | None = None) -> Settings:
    settings = combine(Settings, config, flags, variant)
    settings.data.require_queries()
    if not settings.machine.out and not settings.machine.dry_run:
        raise InputError("give --out, a folder for the run")
    return _with_student(settings, flags) if settings.retriever.hardened else settings


def _with_student(settings: Settings, flags: Mapping[str, Any]) -> Settings:
    """A student's σ and resize win over the file's, so that one audit.toml serves before and after hardening."""
    from cig_core.models.students import read_card

    assert settings.retriever.hardened is not None
    sigma = read_card(settings.retriever.hardened).sigma
    if flags.get("sigma") and settings.certificates.sigma != (sigma,):
        raise InputError(f"the student was trained for σ = {sigma:g}; leave out --sigma, or harden for another")
    if flags.get("resize") == "stock":
        raise InputError("a student reads linearly resized pictures; leave out --resize")
    return settings.changed(sigma=(sigma,), resize="linear")
