"""From a command's flags and file to the runs that it asks for."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cig_audit.settings.commands import HardenSettings, harden_settings
from cig_audit.settings.reading import combine, given, of_command, read_variants, refuse_idle
from cig_audit.settings.run import Settings
from cig_audit.settings.spec import PipelineSpec, with_student
from cig_core.demo import FILES
from cig_core.digests import digest
from cig_core.errors import InputError
from cig_core.objects import is_object

_DEMO = {"model": "demo", "gallery": FILES / "gallery", "queries": FILES / "queries.csv", "subset": 40}
_DEMO |= {"attack_queries": 16, "attack_steps": 10, "attack_draws": 4}  # lighter attacks than a real audit's
_DEMO_CIG = {"subset": 12, "n": 1000, "k": 5, "attack_queries": 3}
_DEMO_HARDENED = {"composer": "sum", "text_weight": 2, "k": 5, "threat": "upload", "attack_upload_steps": 4}
_DEMO_HARDENED |= {"attack_queries": 40}
DEMO_STUDENT = {"student": "mlp", "against_steps": 12, "steps": 500}
_OF_NOISE_OR_CIG = {"sigma", "offset", "resize", "stop_at_radius", "fusion", "fusion_weight", "dry_run"}


@dataclass(frozen=True)
class Plan:
    runs: list[Settings]
    folder: Path | None  # of the report
    hardening: HardenSettings | None = None  # makes the student that the runs need
    config: Path | None = None
    flags: tuple[str, ...] | None = None  # the settings that the command line gave, rather than that file
    service_file: Path | None = None  # where the [service] table is
    notices: tuple[str, ...] = ()  # for its reports, of how it came by its inputs
    started: float = field(default_factory=time.time)


def run_plan(config: Path | None, flags: Mapping[str, Any], table: Mapping[str, Any] = {}) -> Plan:
    """One run or, for a file with [[runs]], one for each in a folder of its name. `table` stands in for a file."""
    started = time.time()
    asked = given(flags)
    flags = given(table) | asked
    service = flags.get("service")
    service_file = Path(service).expanduser() if isinstance(service, str | Path) else None if service else config
    chosen = _with_demo_paths(config, flags)
    variants = read_variants(config) if config else {}
    runs = [_run_settings(config, chosen, variant) for variant in variants.values() or [{}]]
    folder = runs[0].machine.out
    if variants and folder:
        runs = [run.changed(out=folder / name) for name, run in zip(variants, runs, strict=True)]
    refuse_idle(asked, *map(with_student, runs))
    return Plan(runs, folder, config=config, flags=tuple(flags), service_file=service_file, started=started)


def search_settings(
    config: Path | None, flags: Mapping[str, Any], only: Collection[str], table: Mapping[str, Any] = {}
) -> Settings:
    """For a command that only searches. It passes over what the file, or the `table` in its place, has for `run`."""
    demo = _demo_data(config, given(table) | given(flags))
    return of_command(Settings, config, flags, table={**demo, **table}, only=only)


def _demo_data(config: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """--model demo by itself means the demo's gallery and queries too."""
    if config is None and flags.get("model") == "demo" and not flags.keys() & {"gallery", "index", "dataset"}:
        return {key: _DEMO[key] for key in ("gallery", "queries")}
    return {}


def _with_demo_paths(config: Path | None, flags: Mapping[str, Any]) -> Mapping[str, Any]:
    """The folder is named after the settings, so that the same ones resume a run and others start a new one."""
    demo = _demo_data(config, flags)
    if not demo:
        return flags
    name = digest(combine(Settings, None, flags, table=demo).stored())[:8]
    return {"out": Path("runs", f"demo-{name}"), **demo, **flags}


def demo_plan(flags: Mapping[str, Any]) -> Plan:
    chosen = given(flags)
    composer = chosen.get("composer", "cig" if chosen.keys() & _OF_NOISE_OR_CIG else None)
    if composer is not None:
        defaults = _DEMO | (_DEMO_CIG if composer == "cig" else {}) | {"out": Path("runs", f"demo-{composer}")}
        settings = _run_settings(None, defaults | chosen | {"composer": composer})
        refuse_idle(chosen, settings)
        return Plan([settings], settings.machine.out)
    settings = _run_settings(None, _DEMO | _DEMO_HARDENED | {"out": Path("runs", "demo")} | chosen)
    out = settings.machine.out
    assert out is not None
    teacher = {"model": "demo", "gallery": _DEMO["gallery"], "device": settings.retriever.device}
    hardening = harden_settings(None, teacher | DEMO_STUDENT | {"out": out / "student"})
    keep = min(1, min(settings.certificates.k) - 1)  # the first result, if that leaves a place to guard
    guarded = settings.changed(hardened=out / "student", keep=keep)
    refuse_idle(chosen, guarded.changed(sigma=(0.0,)))  # as its student will make it
    return Plan([guarded], out, hardening=hardening)


def _run_settings(config: Path | None, flags: Mapping[str, Any], variant: Mapping[str, Any] = {}) -> Settings:
    settings = combine(Settings, config, flags, variant)
    settings.data.require_queries()
    if settings.machine.ray and is_object(settings.retriever.retriever):
        raise InputError("Ray's workers load the retriever for themselves, so name it as file.py:factory")
    if not settings.machine.out and not settings.machine.dry_run:
        raise InputError("give --out, a folder for the run")
    _require_a_pipeline(settings, flags)
    return settings


def _require_a_pipeline(settings: Settings, flags: Mapping[str, Any]) -> None:
    """A student wins over the file, but a flag that contradicts it is a mistake."""
    spec = PipelineSpec.of(with_student(settings))
    if spec.retriever.hardened is None:
        return
    (sigma,) = spec.smoothing.sigma
    if flags.get("sigma") and settings.certificates.sigma != (sigma,):
        trained = f"was trained for σ = {sigma:g}" if sigma else "takes no noise"
        raise InputError(f"the student {trained}; leave out --sigma, or harden for another")
    if flags.get("resize") == "stock":
        raise InputError("a student reads linearly resized pictures; leave out --resize")
